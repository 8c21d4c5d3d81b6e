"""Thresholds by label, on predictions from a known distribution, so that they can be checked on new samples."""

import numpy as np
import pytest

from chipnode_export.calibration.label_thresholds import (
    MAX_THRESHOLD,
    ErrorModel,
    HeldOutPredictions,
    count_missing_objects,
)

MAX_WRONG = 0.05


def simulate_predictions(track_counts, error_scales, seed=0, track_length=1, group_count=None):
    """Return tracks of identical predictions. A label's error probability is its scale times (1 − confidence)²."""
    rng = np.random.default_rng(seed)
    predicted = np.arange(len(track_counts)).repeat(track_counts)
    confidence = rng.random(len(predicted))
    is_wrong = rng.random(len(predicted)) < np.array(error_scales)[predicted] * (1 - confidence) ** 2
    tracks = np.arange(len(predicted))
    groups = tracks % (group_count or len(tracks))
    predictions = HeldOutPredictions(confidence, predicted, (predicted + is_wrong) % len(track_counts), groups, tracks)
    return predictions.select(tracks.repeat(track_length))


def find_thresholds(predictions):
    return ErrorModel(predictions, predictions.predicted.max() + 1).find_thresholds(predictions, MAX_WRONG)


def select_accepted(predictions, thresholds):
    return predictions.select(predictions.confidence > thresholds[predictions.predicted])


def test_find_thresholds_limits_label_that_overall_rate_hides():
    error_scales = 0.02, 0.02, 0.9
    test_predictions = simulate_predictions([20_000, 20_000, 4000], error_scales, seed=99)
    assert test_predictions.is_wrong.mean() < MAX_WRONG
    error_rates = []
    for seed in range(10):
        thresholds = find_thresholds(simulate_predictions([1500, 1500, 300], error_scales, seed))
        assert thresholds[:2].tolist() == [0, 0]
        accepted = select_accepted(test_predictions, thresholds)
        error_rates.append(accepted.is_wrong[accepted.predicted == 2].mean())
    assert 0.02 < np.mean(error_rates) < 0.06


def test_find_thresholds_pools_rare_labels():
    predictions = simulate_predictions([5] * 70, [0.03] * 70)
    assert len(select_accepted(predictions, find_thresholds(predictions)).true) > 0.9 * 350


def test_find_thresholds_rejects_rare_label_that_is_less_reliable():
    predictions = simulate_predictions([500, 500, 12], [0.02, 0.02, 0])
    is_rare = predictions.predicted == 2
    predictions.true[is_rare & (predictions.confidence < np.median(predictions.confidence[is_rare]))] = 0
    assert find_thresholds(predictions).tolist() == [0, 0, MAX_THRESHOLD]


def test_find_thresholds_accepts_most_tracks_of_few_scenes():
    predictions = simulate_predictions([150, 150], [0.1, 0.1], track_length=10, group_count=9)
    assert len(select_accepted(predictions, find_thresholds(predictions)).true) > 0.6 * 3000


def test_error_model_counts_duplicates_as_one_sample():
    predictions = simulate_predictions([500, 500], [0.5, 0.5], track_length=20)
    correlation = ErrorModel(predictions, 2).correlation
    assert correlation.compute_effective_size(predictions.groups, predictions.tracks) == pytest.approx(1000, rel=0.1)


def test_count_missing_objects_suffices_to_give_labels():
    predictions = simulate_predictions([3, 3], [0, 0])
    assert (find_thresholds(predictions) == MAX_THRESHOLD).all()
    missing_counts = count_missing_objects(predictions, 2, MAX_WRONG, 0.3)
    assert max(missing_counts) < 20
    assert (find_thresholds(simulate_predictions(np.add(missing_counts, 3), [0, 0])) < 0.7).all()


def test_count_missing_objects_returns_none_for_random_label():
    predictions = simulate_predictions([300, 300], [0.01, 0])
    predictions.true[300::2] = 0
    assert count_missing_objects(predictions, 2, MAX_WRONG, 0.3) == [0, None]
