"""Bounds on the error-limit metrics of docs/reference/results.md, on real data."""

import pytest

from benchmarks.error_limits import (
    average_runs,
    measure_held_out_classes,
    measure_list,
    measure_recalibration_on_half,
    measure_ships_with_unknown_samples,
    measure_small_training_set,
    measure_swapped_lists,
)

pytestmark = pytest.mark.usefixtures("data")


def assert_within(results, min_coverage, max_wrong, max_unknown=None):
    """Assert the chips' coverage, and the same maximum error rates for chips and for tracks."""
    assert results[0].coverage >= min_coverage, results
    for result in results:
        assert result.wrong_rate <= max_wrong, results
        assert max_unknown is None or result.unknown_rate <= max_unknown, results


def test_limits_keep_coverage_with_large_training_set():
    assert_within(measure_list("ten", "sar"), 0.95, 0.001)
    assert_within(measure_list("three", "sar", "confusers"), 0.9, 0.005, 0.13)


@pytest.mark.parametrize(("count", "min_coverage"), [(25, 0.65), (60, 0.85)])
def test_limits_bound_unknown_rate_with_small_training_set(count, min_coverage):
    assert_within(measure_small_training_set(count, seed=0), min_coverage, 0.05, 0.35)


def test_limits_hold_on_thermal_aircraft():
    cases = (measure_list("air", "thermal"), 0.75, 0.05), (measure_swapped_lists(), 0.65, 0.07)
    for results, min_coverage, max_wrong in cases:
        assert_within(results, min_coverage, max_wrong)
        assert results[0].worst_label_rate <= 0.15


def test_strict_recalibration_on_few_clips_keeps_coverage():
    chip_rates, _ = measure_recalibration_on_half(seed=0)
    assert chip_rates.coverage >= 0.4
    assert chip_rates.wrong_rate <= 0.05


def test_limits_hold_on_held_out_aircraft_class():
    assert_within(average_runs([measure_held_out_classes("air", fold, 4) for fold in range(4)]), 0.62, 0.07, 0.3)


def test_limits_hold_on_held_out_shapes():
    """Check two of the five folds. `python -m benchmarks.error_limits` measures them all."""
    assert_within(average_runs([measure_held_out_classes("shapes", fold, 5) for fold in range(2)]), 0.85, 0.05, 0.3)


def test_accept_rejects_most_held_out_shapes():
    chip_rates, _ = measure_held_out_classes("shapes", 0, 5, accept=0.85)
    assert chip_rates.coverage >= 0.72
    assert 1 - chip_rates.unknown_rate >= 0.85


def test_accept_rejects_some_held_out_helicopters():
    chip_rates, _ = measure_held_out_classes("air", 3, 4, accept=0.97)
    assert chip_rates.coverage >= 0.88
    assert 1 - chip_rates.unknown_rate >= 0.3


@pytest.mark.parametrize(("name", "recipe"), [("aircraft", "sar"), ("ships", "sar"), ("ground", "thermal")])
def test_limits_bound_wrong_rate_on_similar_classes(name, recipe):
    chip_rates, _ = measure_list(name, recipe, "clutter" if recipe == "sar" else None)
    assert chip_rates.wrong_rate <= 0.1 or chip_rates.wrong_rate * chip_rates.coverage <= 0.01
    assert recipe != "sar" or chip_rates.unknown_rate <= 0.05


def test_unknown_samples_improve_clutter_rejection():
    chip_rates, _ = measure_ships_with_unknown_samples()
    assert chip_rates.coverage >= 0.8
    assert chip_rates.unknown_rate <= 0.02
