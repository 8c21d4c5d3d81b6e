"""The COCO and MOT writers, read back by the evaluation libraries."""

import json
from pathlib import Path

import motrics
import numpy as np
import pytest
from faster_coco_eval import COCO

from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.pipeline.coco import CocoResultsWriter
from chipnode.pipeline.mot import MotWriter, build_mot_paths
from chipnode.utils.errors import ChipnodeError

BOXES = ScoredBoxes(np.array([(0, 2.5, 10, 20), (30, 40, 5, 6)]), np.array([0.9, 0.5]))
NO_BOXES = BOXES.select(BOXES.scores > 1)


def test_coco_results_writer_output_loads_against_an_annotation_file(tmp_path):
    path = tmp_path / "results.json"
    with CocoResultsWriter(path, {"car": 3}) as writer:
        writer.write_image("70.png", None, NO_BOXES, [])
        writer.write_image('b "é".png', None, BOXES, ["car", None])
    dataset = COCO({"images": [{"id": 70}, {"id": 1}], "categories": [{"id": 3, "name": "car"}], "annotations": []})
    results = dataset.loadRes(str(path)).imgToAnns[1]
    assert [(result["category_id"], result["bbox"], result["score"]) for result in results] == [
        (3, [0, 2.5, 10, 20], 0.9),
        (0, [30, 40, 5, 6], 0.5),
    ]


def test_coco_results_writer_assigns_distinct_image_ids_across_sources(tmp_path):
    images = [("a/0002.jpg", None), ("a.mp4", 0), ("b.mp4", 0), ("b/2.jpg", None), ("1.jpg", None), ("90.jpg", None)]
    with CocoResultsWriter(tmp_path / "results.json", {}) as writer:
        for file_name, frame_index in images:
            writer.write_image(file_name, frame_index, BOXES.select(np.array([0])), ["car"])
    results = json.loads(writer.path.read_text())
    assert [result["image_id"] for result in results] == [2, 1, 3, 4, 5, 90]
    assert [(result["file_name"], result["frame"]) for result in results] == images


def test_coco_results_writer_leaves_valid_json_after_an_interrupt(tmp_path):
    with pytest.raises(KeyboardInterrupt), CocoResultsWriter(tmp_path / "results.json", {}) as writer:
        raise KeyboardInterrupt
    assert json.loads(writer.path.read_text()) == []


def test_mot_writer_counts_frames_and_pixels_from_one(tmp_path):
    with MotWriter(tmp_path / "tracks.txt") as writer:
        writer.write_frame(0, BOXES, [1, 2])
        writer.write_frame(1, NO_BOXES, [])
        writer.write_frame(4, BOXES, [7, 1])
    assert writer.path.read_text().splitlines()[0] == "1,1,1.00,3.50,10.00,20.00,0.9000,-1,-1,-1"
    frames = motrics.load_motchallenge(writer.path)
    assert {number: list(ids) for number, (ids, _) in frames.items()} == {1: [1, 2], 5: [7, 1]}


def test_build_mot_paths_returns_distinct_paths():
    path = Path("out/run.txt")
    assert build_mot_paths(path, ["a.mp4"]) == [path]
    paths = build_mot_paths(path, ["x/a.mp4", "y/A.mp4", "../gate 1"])
    assert paths == [Path("out/run-a.txt"), Path("out/run-A-2.txt"), Path("out/run-gate_1.txt")]


def test_mot_writer_reports_a_missing_directory(tmp_path):
    with pytest.raises(ChipnodeError, match=r"tracks\.txt: No such file"):
        MotWriter(tmp_path / "missing" / "tracks.txt")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_writers_report_a_full_disk():
    with pytest.raises(ChipnodeError, match="No space"), MotWriter(Path("/dev/full")) as writer:
        writer.write_frame(0, BOXES, None)
    with pytest.raises(ChipnodeError, match="No space"), CocoResultsWriter(Path("/dev/full"), {}) as writer:
        writer.write_image("a.png", None, BOXES, ["car", "car"])
