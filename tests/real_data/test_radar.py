"""Bounds on the radar metrics of docs/reference/results.md, on real data."""

import numpy as np
import pytest

from benchmarks.bundles import load_recognizer, recalibrate_to_coverage
from benchmarks.radar import (
    DEGRADING_TRANSFORMS,
    INVARIANT_TRANSFORMS,
    compute_rejection_rate,
    evaluate_list,
    measure_confidence_ranking,
    train_on_subset,
)
from chipnode import read_chip

pytestmark = pytest.mark.usefixtures("data")


def test_sar_trains_on_sixty_chips_per_class():
    recognizer = train_on_subset(60, seed=0)
    assert evaluate_list(recognizer, "three-test").accuracy >= 0.97
    assert compute_rejection_rate(recognizer, "confusers") >= 0.35
    assert min(compute_rejection_rate(recognizer, "clutter"), compute_rejection_rate(recognizer, "slicy")) >= 0.95


def test_sar_classifies_ten_classes():
    result = evaluate_list(load_recognizer("ten"), "ten-test")
    assert result.accuracy >= 0.995
    assert result.accepted >= 0.95
    assert result.precision >= 0.999
    assert result.exit_fractions[0] >= 0.6
    assert sum(map(len, load_recognizer("ten").bundle.graphs)) <= 20e6


@pytest.mark.parametrize(("name", "min_accuracy"), [("three", 0.987), ("depression", 0.97), ("versions", 0.988)])
def test_sar_generalizes_to_other_serials_depressions_and_versions(name, min_accuracy):
    result = evaluate_list(load_recognizer(name), f"{name}-test")
    assert result.accuracy >= min_accuracy
    assert result.precision >= 0.995


def test_default_thresholds_accept_known_vehicles_and_reject_confusers():
    assert compute_rejection_rate(load_recognizer("three"), "three-test") <= 0.1
    assert compute_rejection_rate(load_recognizer("three"), "confusers") >= 0.87


def test_confidence_ranks_known_vehicles_above_confusers():
    rejection_rate, auc = measure_confidence_ranking(load_recognizer("three"))
    assert rejection_rate >= 0.87
    assert auc >= 0.96


@pytest.mark.parametrize("model", ["three", "ten"])
@pytest.mark.parametrize("name", ["clutter", "slicy"])
def test_sar_rejects_non_vehicles(model, name):
    assert compute_rejection_rate(load_recognizer(model), name) >= 0.995


@pytest.mark.parametrize("title", INVARIANT_TRANSFORMS)
def test_sar_is_invariant_to_gain_dtype_size_and_position(title):
    result = evaluate_list(load_recognizer("ten"), "ten-test", INVARIANT_TRANSFORMS[title])
    assert result.accuracy >= 0.99
    assert result.accepted >= 0.92


@pytest.mark.parametrize("title", DEGRADING_TRANSFORMS)
def test_sar_rarely_mislabels_degraded_chips(title):
    result = evaluate_list(load_recognizer("ten"), "ten-test", DEGRADING_TRANSFORMS[title])
    assert result.accepted * (1 - (result.precision or 0)) <= 0.015


@pytest.mark.parametrize("model", ["three", "ten"])
def test_sar_trained_on_8_bit_chips_classifies_phoenix_floats(data, model):
    chips = [read_chip(path) for path in sorted((data / "formats" / "phoenix").glob("HB*"))]
    complex_chips = [chip * np.exp(1j * np.arange(chip.size)).reshape(chip.shape) for chip in chips]
    labels = [decision.label for decision in load_recognizer(model).classify(chips + complex_chips)]
    assert labels == ["BMP2", "BMP2", "BMP2", "BTR70", "T72", None] * 2


@pytest.mark.parametrize(("name", "min_accuracy"), [("three", 0.93), ("ten", 0.95)])
def test_hpsmcf_reaches_min_accuracy(name, min_accuracy):
    """Use a fixed coverage, because the paper has no error limits."""
    result = evaluate_list(recalibrate_to_coverage(load_recognizer(name, "hpsmcf"), 0.97), f"{name}-test")
    assert result.accuracy >= min_accuracy
    assert len(result.exit_fractions) == 3
    assert min(result.exit_fractions) > 0
