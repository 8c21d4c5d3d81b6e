"""Bounds on the track fusion metrics, on real data."""

import pytest

from benchmarks.tracks import classify_test_lists, evaluate_clips, evaluate_vehicles
from chipnode_export.metrics import fuse_observations

pytestmark = pytest.mark.usefixtures("data")


def test_fusion_of_three_observations_reaches_min_accuracy():
    result = evaluate_vehicles(observation_count=3)
    assert result.accuracy >= 0.997
    assert result.accepted >= 0.92
    assert result.rejected >= 0.97


def test_fusion_of_clip_is_more_accurate_than_single_frames():
    frame_metrics, track_metrics, _ = evaluate_clips(accept=0.97).values()
    assert track_metrics.balanced_accuracy > frame_metrics.balanced_accuracy
    assert track_metrics.precision > frame_metrics.precision


@pytest.mark.parametrize("recipe", ["sar", "thermal"])
def test_fusion_of_repeated_chip_keeps_its_label(recipe):
    for decisions, _, _ in classify_test_lists(recipe):
        assert [fuse_observations([decision] * 10)[-1].label for decision in decisions] == [
            decision.label for decision in decisions
        ]
