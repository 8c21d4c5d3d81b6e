"""`chipnode.Detector`, and the outputs of the `detect` command that wraps it."""

import json

import cv2
import msgspec
import numpy as np
import pytest

from chipnode import ChipnodeError, Detector
from chipnode.files.video import read_frames
from chipnode_export.simulation.video import Trajectory, render_frames, write_video
from tests.harness import PROJECT_ROOT, run_cli

RELEASE_DIRECTORY = PROJECT_ROOT / "tests/stored/release-0.2.0"
BUNDLE_PATH = RELEASE_DIRECTORY / "detector.chipnode"
SOURCE_KEYS = "path", "sensor", "file", "track"


@pytest.fixture(scope="module")
def detector():
    return Detector.load(BUNDLE_PATH)


def run_detect(*arguments, **options):
    result = run_cli("detect", *arguments, "--model", BUNDLE_PATH, "--json", **options)
    return [json.loads(line) for line in result.stdout.splitlines()], result


def render_image(label):
    return next(render_frames([Trajectory(label, (60, 80), length=24)], 1))[0]


def assert_records_match_lines(records, lines):
    assert lines
    for record, line in zip(records, lines, strict=True):
        values = json.loads(msgspec.json.encode(record))
        assert values.keys() == line.keys()
        for key in line.keys() - SOURCE_KEYS:
            assert values[key] == pytest.approx(line[key], abs=1e-4), key


def test_detect_matches_command(detector):
    lines, _ = run_detect(RELEASE_DIRECTORY / "still.png")
    assert_records_match_lines(detector.detect(cv2.imread(str(RELEASE_DIRECTORY / "still.png"))), lines)
    assert all(0 < line["score"] < 1 and line["time_s"] == 0 and line["time_ns"] is None for line in lines)


def test_track_matches_command_and_its_result_files(detector, tmp_path):
    images = [image for _, image in read_frames(RELEASE_DIRECTORY / "clip.mkv")]
    clip_path = write_video(tmp_path / "clip.mkv", images, fps=20)
    lines, _ = run_detect(clip_path, "--coco", tmp_path / "coco.json", "--mot", tmp_path / "mot.txt")
    records_by_frame = list(detector.track(images, fps=20))
    assert len(records_by_frame) == len(images)
    assert_records_match_lines([record for records in records_by_frame for record in records], lines)
    assert [line["time_s"] for line in lines] == pytest.approx([line["frame"] / 20 for line in lines])

    coco_results = json.loads((tmp_path / "coco.json").read_text())
    assert [(result["image_id"], result["bbox"], result["category_id"]) for result in coco_results] == [
        (line["frame"] + 1, line["box"], detector.recognizer.classes.index(line["best"]) + 1) for line in lines
    ]
    mot_rows = np.loadtxt(tmp_path / "mot.txt", delimiter=",")[:, :6] - (1, 0, 1, 1, 0, 0)
    assert mot_rows.tolist() == [[line["frame"], int(line["track"].rpartition("-")[2]), *line["box"]] for line in lines]


def test_detect_undoes_rainbow_palette(detector):
    image = render_image("airplane")
    [expected] = detector.detect(image)
    [record] = detector.detect(cv2.applyColorMap(image, cv2.COLORMAP_JET))
    assert record.box == pytest.approx(expected.box, abs=2)


@pytest.mark.parametrize("fps", [0, -1, float("nan")])
def test_track_rejects_invalid_fps(detector, fps):
    with pytest.raises(ChipnodeError, match=rf"fps\b.*{fps}"):
        detector.track([], fps)


def test_command_reports_empty_and_rejected_scenes_and_continues(detector, tmp_path):
    image = render_image("airplane")
    records = detector.detect(image, min_score=0.01)
    labels = [record.label for record in records if record.label]
    assert 0 < len(labels) < len(records)
    np.save(tmp_path / "1-two-bands.npy", np.dstack([image, image]))
    np.save(tmp_path / "2-empty.npy", np.zeros_like(image))
    np.save(tmp_path / "3-objects.npy", image)

    lines, result = run_detect(tmp_path, "--fps", 0, "--min-score", 0.01, "--recognized-only", check=False)
    assert [line["label"] for line in lines] == labels
    assert result.returncode == 1
    assert "1-two-bands.npy" in result.stderr.splitlines()[-1]
    assert "2-empty.npy" in result.stderr

    lines, _ = run_detect(tmp_path, "--fps", 0, "--min-score", 0.01, "--include-empty", check=False)
    assert [line["file"] for line in lines if line["box"] is None] == [str(tmp_path / "2-empty.npy")]
    assert len(lines) == 1 + len(records)


def test_detector_applies_zones_ignored_regions_and_pose(detector):
    image = render_image("drone")
    [plain] = detector.detect(image)
    assert (plain.zones, plain.location) == (None, None)
    zones = {"near": [(40, 60), (80, 60), (60, 120)], "far": "200,0,300,0,300,100"}
    [located] = Detector.load(BUNDLE_PATH, zones=zones, camera_pose=(0, 0, 90)).detect(image)
    assert located.zones == ["near"]
    assert located.location["bearing_deg"] == pytest.approx(360 - np.degrees(np.arctan(100 / 160)), abs=0.5)
    assert Detector.load(BUNDLE_PATH, ignore=[np.array(zones["near"])]).detect(image) == []
