"""The standard metrics on cases that are small enough to compute from their definitions."""

import numpy as np
import pytest

from chipnode.utils.errors import ChipnodeError
from chipnode_export.evaluation.box_metrics import (
    AveragePrecisionMetrics,
    EvaluatedFrame,
    TrackingMetrics,
    compute_average_precision,
    compute_tracking_metrics,
)


def make_frame(truths, detections, ignored=()):
    """Each box is `(left, name)` and 100 px square. A name is both label and track id. Scores descend."""

    def to_xywh(boxes):
        return np.array([(left, 0, 100, 100) for left, _ in boxes], float).reshape(-1, 4)

    return EvaluatedFrame(
        true_xywh=to_xywh(truths),
        true_labels=[name for _, name in truths],
        true_track_ids=[name for _, name in truths],
        detected_xywh=to_xywh(detections),
        detected_labels=[name for _, name in detections],
        detected_track_ids=[name for _, name in detections],
        scores=np.linspace(0.9, 0.5, len(detections)),
        ignored_xywh=to_xywh(ignored),
    )


def test_compute_average_precision_ignores_classes_only_in_ap50():
    # An offset of 16 px is an IoU of 0.72, which passes five of the ten thresholds.
    metrics = compute_average_precision([make_frame([(0, "car"), (200, "bus")], [(16, "car"), (200, None)])])
    assert (metrics.ap50, metrics.map50, metrics.map50_95) == pytest.approx((1, 0.5, 0.25))


def test_compute_average_precision_counts_false_positives_outside_ignored_regions():
    frame = make_frame([(0, "car")], [(300, "car"), (600, "car"), (0, "car")], ignored=[(300, "")])
    assert compute_average_precision([frame]).ap50 == pytest.approx(0.5)


def test_compute_average_precision_scores_more_than_100_objects_in_an_image():
    boxes = [(200 * index, "car") for index in range(150)]
    assert compute_average_precision([make_frame(boxes, boxes)]).map50_95 == pytest.approx(1)


def test_metrics_are_zero_without_detections_and_none_without_ground_truth():
    missed = make_frame([(0, "car")], [])
    assert compute_average_precision([missed]) == AveragePrecisionMetrics(0, 0, 0)
    assert compute_tracking_metrics([[missed]]) == TrackingMetrics(0, 0)
    assert compute_average_precision([make_frame([], [(0, "car")])]) is None
    assert compute_tracking_metrics([[make_frame([], [(0, "car")])]]) is None


def test_compute_tracking_metrics_combines_videos_with_an_identity_switch():
    switched = [make_frame([(0, "a")], [(0, track_id)]) for track_id in "xxyy"]
    with_false_track = [make_frame([(0, "a")], [(0, "x"), (300, "y"), (600, "z")], [(0, ""), (600, "")])] * 2
    metrics = compute_tracking_metrics([switched, with_false_track])
    assert metrics.idf1 == pytest.approx(2 * (2 + 2) / (6 + 8))
    assert metrics.hota == pytest.approx(np.sqrt(6 / 8 * (4 * 0.5 + 2 * 1) / 6))


def test_compute_tracking_metrics_rejects_a_repeated_track_id():
    with pytest.raises(ChipnodeError, match=r"\['a', 'a'\]"):
        compute_tracking_metrics([[make_frame([(0, "a"), (200, "a")], [])]])
