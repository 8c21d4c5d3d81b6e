import pytest

from chipnode.monitoring.queueing_delay import DelayBaseline, SocketWaitEstimator


def compute_excesses(get_delay_s, duration_s):
    """Return the excess delay of one chip every 0.1 s, where `get_delay_s(now)` is each chip's delay."""
    baseline = DelayBaseline()
    return [baseline.compute_excess_s(get_delay_s(step / 10), step / 10) for step in range(duration_s * 10)]


@pytest.mark.parametrize("offset_s", [-1e9, 0, 3600])
def test_delay_baseline_ignores_clock_offset(offset_s):
    excesses_s = compute_excesses(lambda now: offset_s + (0.03 if now == 1 else 0), 2)
    assert excesses_s == pytest.approx([0] * 10 + [0.03] + [0] * 9, abs=1e-6)


def test_delay_baseline_covers_last_two_windows():
    excesses_s = compute_excesses(lambda now: 0 if now == 0 else 0.004, 70)
    assert (excesses_s[550], excesses_s[-1]) == (0.004, 0)


def test_wait_estimator_excludes_idle_poll():
    estimator = SocketWaitEstimator(0)
    estimator.mark_empty_until(10)
    assert estimator.get_max_wait_s(10.001) == pytest.approx(0.001)


def test_wait_estimator_keeps_bound_after_stall():
    estimator = SocketWaitEstimator(0)
    assert estimator.get_max_wait_s(2) == 2
    for now in (2, 2.001, 2.002):
        estimator.mark_empty(now)
    assert estimator.get_max_wait_s(2.003) > 1.9
    estimator.mark_empty_until(2.3)
    assert estimator.get_max_wait_s(2.3) == 0
