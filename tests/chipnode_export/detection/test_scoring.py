from pathlib import Path

import pytest
from msgspec.structs import asdict

from chipnode.detection.detector import Detection
from chipnode.files.annotations import LabelledBox, LabelledFrame
from chipnode.pipeline.classifier import ClassifiedDetection
from chipnode.recognition.decision import Decision
from chipnode_export.annotated_boxes import assign_object_ids
from chipnode_export.detection.scoring import DetectionMetricsAccumulator


def make_frame(index, *boxes, ignored=()):
    return LabelledFrame(Path("clip.mp4"), index, "clip", boxes, ignored)


def make_box(x, label="bird", track=""):
    return LabelledBox(x, 0, 20, 20, label, track)


def make_detection(x, track, label=None):
    return ClassifiedDetection(Detection((x, 8, 4, 4), 1.0, None, track), Decision("cannot_recognize"), label)


def compute_metrics(clip, detections, fps):
    accumulator = DetectionMetricsAccumulator()
    accumulator.add_clip(clip, detections, fps)
    return accumulator.compute_metrics()


def test_accumulator_matches_worked_example():
    clip = [
        make_frame(0, make_box(0), make_box(100, "drone")),
        make_frame(1, make_box(2), ignored=(make_box(200),)),
        make_frame(3),
    ]
    detections = {
        0: [make_detection(8, "a", "bird"), make_detection(15, "second in one box"), make_detection(108, "b", "bird")],
        1: [make_detection(10, "c"), make_detection(208, "ignored", "bird")],
        2: [make_detection(50, "in a frame without annotations", "bird")],
        3: [make_detection(50, "in no box", "drone")],
    }
    expected = {
        "frames": 3,
        "boxes": 3,
        "found_f1": 2 * 3 / (3 + 5),
        "found_recall": 1,
        "named_f1": 2 * 1 / (3 + 3),
        "named_precision": 1 / 3,
        "false_per_frame": 2 / 3,
        "objects": 2,
        "objects_tracked": 1,
        "tracks_per_object": 1.5,
        "false_tracks": 2,
        "false_tracks_per_minute": 2 / (3 / 30 / 60),
    }
    metrics = asdict(compute_metrics(clip, detections, fps=30))
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def test_accumulator_counts_identities_and_excuses_short_ones():
    clip = []
    detections = {}
    for index in range(60):
        short_object = [make_box(300, track="short")] * (index < 29)
        clip.append(make_frame(index, make_box(0, track="split"), make_box(100, track="missed"), *short_object))
        detections[index] = [make_detection(8, f"part {index // 30}"), make_detection(500, "false")]
        detections[index] += [make_detection(600, "short and false")] * (index < 29)
    metrics = compute_metrics(clip, detections, fps=10)
    assert (metrics.objects, metrics.objects_tracked, metrics.tracks_per_object) == (2, 0.5, 2)
    assert (metrics.false_tracks, metrics.false_tracks_per_minute) == (1, 10)


def test_assign_object_ids_links_one_label_across_gaps_under_a_second():
    clip = [
        make_frame(0, make_box(0), make_box(40)),
        make_frame(29, make_box(45), make_box(5)),
        make_frame(30, make_box(5, "drone")),
        make_frame(59, make_box(5)),
    ]
    assert assign_object_ids(clip, fps=30) == [[1, 2], [2, 1], [3], [4]]
    assert assign_object_ids(clip, fps=60) == [[1, 2], [2, 1], [3], [1]]
