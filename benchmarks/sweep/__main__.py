"""The cost of every feature through each interface, on simulated input of a typical size and of a larger one.

A cell "a → b" gives the values at both sizes. Times are CPU time on one thread, so the host need not be idle. The last
column names each cost that grows faster than its job.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import cv2
from threadpoolctl import threadpool_limits

from benchmarks.sweep import alerts, boxes, chips, history, jobs, node, polygons, review, scenes, video
from benchmarks.sweep.measurement import HEADER, Workspace
from benchmarks.utils import print_table

TOPICS = {
    "chip-commands": chips.iter_command_rows,
    "chip-formats": chips.iter_format_rows,
    "node": node.iter_feature_rows,
    "frames": video.iter_frame_size_rows,
    "objects": video.iter_object_count_rows,
    "cameras": video.iter_camera_count_rows,
    "outputs": video.iter_output_rows,
    "site": jobs.iter_site_rows,
    "cluster": jobs.iter_cluster_rows,
    "polygons": polygons.iter_polygon_rows,
    "scenes": scenes.iter_scene_rows,
    "sicd": scenes.iter_sicd_rows,
    "alerts": alerts.iter_alert_rows,
    "history": history.iter_history_rows,
    "review": review.iter_review_rows,
    "box-lists": boxes.iter_box_list_rows,
    "box-stages": boxes.iter_stage_rows,
}
SLOW_TOPICS = {
    "chip-training": chips.iter_training_rows,
    "full-scenes": scenes.iter_layout_rows,
    "full-review": partial(review.iter_review_rows, chip_count=100_000),
    "full-box-stages": partial(boxes.iter_stage_rows, box_count=10_000),
    "box-training": boxes.iter_training_rows,
    "full-box-training": partial(boxes.iter_training_rows, box_count=10_000),
}
"""The topics that take a minute or more each, and run only with `--only`."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=TOPICS | SLOW_TOPICS, default=[*TOPICS], help="the topics to measure"
    )
    parser.add_argument("--keep", type=Path, help="a directory that caches the inputs and bundles for the next run")
    parser.add_argument("--thermal-bundle", type=Path, help="a bundle for the clips; by default one is trained briefly")
    parser.add_argument("--sar-bundle", type=Path, help="a bundle for the scenes; by default it has the prescreener")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    logging.disable(logging.WARNING)  # `classify` warns that the large chips may be scenes.
    superlinear_titles = []

    def format_row(row):
        if row.find_superlinear_costs():
            superlinear_titles.append(row.title)
        return row.format_cells()

    with threadpool_limits(1), tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Workspace(options.keep or Path(temporary_directory), options.thermal_bundle, options.sar_bundle)
        workspace.directory.mkdir(parents=True, exist_ok=True)
        for topic in options.only:
            print_table((topic, *HEADER), map(format_row, (TOPICS | SLOW_TOPICS)[topic](workspace)))
    if superlinear_titles:
        print(f"\nSuperlinear costs: {'; '.join(superlinear_titles)}")


if __name__ == "__main__":
    main()
