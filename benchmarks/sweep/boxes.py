"""The sweep of annotated boxes: reading each format, and training."""

import json
import tempfile
from pathlib import Path

import cv2
import numpy as np

from benchmarks.sweep.bundles import get_video_bundle
from benchmarks.sweep.measurement import SCALES, iter_rows, measure_call
from benchmarks.sweep.simulated_frames import repeat_annotated_images, write_annotated_images
from benchmarks.utils import measure_command
from chipnode import Detector
from chipnode.files.annotations import read_boxes
from chipnode_export.annotated_boxes import stack_xywh
from chipnode_export.calibration.data import CalibrationData, CalibrationSample
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.calibration.threshold_selection import apply_limits
from chipnode_export.dataset_loader import load_known_dataset
from chipnode_export.detection.chip_mining import crop_detected_chips, mine_clutter_boxes
from chipnode_export.detection.network.dataset import AnnotatedFrame
from chipnode_export.detection.network.planning import select_step_count

DISTINCT_BOX_COUNT = 2_000
BOXES_PER_IMAGE = 10
LIST_NAMES = {"CSV": "boxes.csv", "COCO": "coco.json", "YOLO": "images", "VOC": "voc"}
DETECTOR_EFFORT = 0.001
"""The number of optimizer steps has a fixed limit, so a few steps suffice to measure how the rest grows."""


def write_box_lists(directory, count):
    """Write the same boxes in each annotation format to `directory`, for `count` blank images."""
    for name in "images", "labels", "voc":
        (directory / name).mkdir(parents=True)
    blank_png = cv2.imencode(".png", np.zeros((100, 100), np.uint8))[1].tobytes()
    boxes = [(x, 10) for x in range(BOXES_PER_IMAGE)]
    corners = "<xmin>{0}</xmin><ymin>{1}</ymin><xmax>50</xmax><ymax>50</ymax>"
    objects_xml = "".join(f"<object><name>ship</name><bndbox>{corners.format(*box)}</bndbox></object>" for box in boxes)
    for image_id in range(count):
        (directory / f"images/{image_id}.png").write_bytes(blank_png)
        (directory / f"labels/{image_id}.txt").write_text("".join(f"0 0.5{x} 0.{y} 0.1 0.1\n" for x, y in boxes))
        (directory / f"voc/{image_id}.xml").write_text(f"<annotation>{objects_xml}</annotation>")
    rows = [(image_id, *box) for image_id in range(count) for box in boxes]
    lines = (f"images/{image_id}.png,{x},{y},20,20,ship\n" for image_id, x, y in rows)
    (directory / "boxes.csv").write_text("path,x,y,w,h,label\n" + "".join(lines))
    coco = {
        "images": [{"id": image_id, "file_name": f"{image_id}.png"} for image_id in range(count)],
        "categories": [{"id": 1, "name": "ship"}],
        "annotations": [{"image_id": image_id, "category_id": 1, "bbox": [x, y, 20, 20]} for image_id, x, y in rows],
    }
    (directory / "coco.json").write_text(json.dumps(coco))


def iter_box_list_rows(workspace):
    counts = [3_000 * scale for scale in SCALES]

    def measure_formats(box_count):
        if not (directory := workspace.directory / f"boxes-{box_count}").exists():
            write_box_lists(directory, box_count // BOXES_PER_IMAGE)
        return {title: measure_call(read_boxes, directory / name) for title, name in LIST_NAMES.items()}

    yield from iter_rows("Reading", "boxes", counts, map(measure_formats, counts))


def resample_calibration_data(calibration, count):
    """Return `count` perturbed chips of `calibration`, in groups of `BOXES_PER_IMAGE`."""
    rng = np.random.default_rng(0)

    def resample(sample):
        rows = rng.integers(len(sample.labels), size=count)
        evidence = sample.evidence[:, rows]
        evidence *= rng.uniform(0.8, 1.2, evidence.shape)
        evidence /= evidence.sum(axis=2, keepdims=True)
        return CalibrationSample(evidence, sample.labels[rows], np.arange(count) // BOXES_PER_IMAGE, np.arange(count))

    left_out_classes = calibration.left_out_classes and resample(calibration.left_out_classes)
    return CalibrationData(calibration.gates, resample(calibration.known), left_out_classes)


def iter_stage_rows(workspace, box_count=DISTINCT_BOX_COUNT):
    """Yield the stages of `train` on still images, except the fitting of the levels and of the detector."""
    detector = Detector.load(get_video_bundle(workspace))
    bundle = detector.recognizer.bundle
    distinct_list_path = write_annotated_images(workspace.directory, DISTINCT_BOX_COUNT)

    def measure_stages(box_count):
        calibration = resample_calibration_data(CalibrationData.from_bundle(bundle), box_count)
        with tempfile.TemporaryDirectory(dir=workspace.directory) as directory:
            list_path = repeat_annotated_images(distinct_list_path, box_count // DISTINCT_BOX_COUNT, Path(directory))
            frames = read_boxes(list_path)
            planned_frames = [AnnotatedFrame(None, stack_xywh(frame.boxes), "one group") for frame in frames]
            return {
                "loading": measure_call(load_known_dataset, [list_path], "thermal", "train"),
                "planning": measure_call(select_step_count, planned_frames),
                "mining clutter": measure_call(mine_clutter_boxes, frames, "thermal", "linear"),
                "mining detections": measure_call(crop_detected_chips, frames, "thermal", detector.loaded_detector),
                "calibration": measure_call(
                    apply_limits, bundle, calibration, ErrorLimits.from_options(None, None, None)
                ),
            }

    counts = [box_count * scale for scale in SCALES]
    yield from iter_rows("Still images", "boxes", counts, map(measure_stages, counts))


def iter_training_rows(workspace, box_count=200):
    def measure_training(count):
        list_path = write_annotated_images(workspace.directory, count)
        options = "--recipe", "thermal", "--detector-effort", DETECTOR_EFFORT
        output_path = workspace.directory / "trained.chipnode"
        return {"`train`": measure_command("train", list_path, *options, "--out", output_path)}

    counts = [box_count * scale for scale in SCALES]
    yield from iter_rows("Still images", "boxes", counts, map(measure_training, counts))
