from chipnode.utils.interval_timer import IntervalTimer

POLL_TIMES = [0, 0.5, 1.25, 2, 2.25, 3, 10, 10.25, 10.5, 11]


def test_poll_schedules_from_poll_time():
    assert list(filter(IntervalTimer(1).poll, POLL_TIMES)) == [0, 1.25, 2.25, 10, 11]


def test_poll_with_fixed_rate_keeps_phase_and_skips_missed_intervals():
    timer = IntervalTimer(1, fixed_rate=True)
    assert list(filter(timer.poll, [0, 0.5, 1.75, 2.25, 2.5, 10, 10.25, 10.5])) == [0, 0.5, 1.75, 2.5, 10, 10.5]


def test_restart_postpones_expiration():
    timer = IntervalTimer(1)
    timer.restart(5)
    assert [timer.is_due(now) for now in (5.5, 6, 6)] == [False, True, True]
