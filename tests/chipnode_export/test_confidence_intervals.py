import numpy as np
import pytest
from scipy.stats import beta, ttest_1samp

from chipnode_export.confidence_intervals import (
    CONFIDENCE_LEVEL,
    DEFAULT_CORRELATION,
    Correlation,
    compute_mean_interval,
    compute_upper_bound,
)


def simulate_events(rng, groups, tracks, track_copy_rate, group_copy_rate):
    """Return events at a rate of 20%. A track may copy its group's event, and a sample its track's."""
    group_events, track_events, events = rng.random((3, len(groups))) < 0.2
    track_copies_group = rng.random(len(groups))[tracks] < group_copy_rate
    inherited_events = np.where(track_copies_group, group_events[groups], track_events[tracks])
    return np.where(rng.random(len(groups)) < track_copy_rate, inherited_events, events)


def test_bounds_match_scipy_for_independent_chips():
    values = np.random.default_rng(0).normal(size=200)
    assert compute_upper_bound(0.1, 200) == pytest.approx(beta.ppf(CONFIDENCE_LEVEL, 20.5, 180.5))
    interval = compute_mean_interval(values, np.arange(200))
    assert (interval.low, interval.high) == pytest.approx(ttest_1samp(values, 0).confidence_interval())


def test_compute_mean_interval_is_unchanged_by_duplicates():
    values = np.random.default_rng(0).normal(size=50)
    assert compute_mean_interval(values.repeat(20), np.arange(50).repeat(20)) == pytest.approx(
        compute_mean_interval(values, np.arange(50))
    )


@pytest.mark.parametrize(("track_copy_rate", "group_copy_rate"), [(0, 0), (0.8, 0), (0.8, 0.5), (1, 1)])
def test_correlation_estimate_recovers_both_levels(track_copy_rate, group_copy_rate):
    groups = np.arange(40_000) // 40
    tracks = np.arange(40_000) // 8
    events = simulate_events(np.random.default_rng(0), groups, tracks, track_copy_rate, group_copy_rate)
    expected = track_copy_rate**2, (track_copy_rate * group_copy_rate) ** 2
    assert Correlation.estimate(events, groups, tracks, DEFAULT_CORRELATION) == pytest.approx(expected, abs=0.03)


def test_correlation_estimate_returns_prior_without_events():
    rows = np.arange(100)
    assert Correlation.estimate(rows < 0, rows // 50, rows // 10, DEFAULT_CORRELATION) == DEFAULT_CORRELATION


def test_compute_effective_size_predicts_variance_of_rate():
    rng = np.random.default_rng(0)
    tracks = np.arange(90).repeat(rng.integers(1, 20, 90))
    groups = tracks // 10
    rates = [simulate_events(rng, groups, tracks, 0.8, 0.5).mean() for _ in range(1000)]
    effective_size = Correlation(0.8**2, 0.4**2).compute_effective_size(groups, tracks)
    assert effective_size == pytest.approx(0.2 * 0.8 / np.var(rates), rel=0.15)
