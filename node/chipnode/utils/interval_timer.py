"""A polled timer for periodic work in an event loop."""

import math


class IntervalTimer:
    """A timer that is due immediately, and then once per interval. `now` is in seconds on any monotonic clock.

    Args:
        interval_s: The time between two expirations.
        fixed_rate: Whether `poll` schedules from the previous deadline instead of from `now`, so that polling delay
            does not accumulate. Missed intervals are skipped, and expirations are at least half an interval apart.
    """

    def __init__(self, interval_s: float, *, fixed_rate: bool = False) -> None:
        self._interval_s = interval_s
        self._fixed_rate = fixed_rate
        self._deadline = -math.inf

    def is_due(self, now: float) -> bool:
        """Return `True` if the interval has elapsed, without restarting it."""
        return now >= self._deadline

    def restart(self, now: float) -> None:
        """Start a new interval at `now`."""
        self._deadline = now + self._interval_s

    def poll(self, now: float) -> bool:
        """Return `True` and start the next interval if the current one has elapsed."""
        if not self.is_due(now):
            return False
        if self._fixed_rate:
            self._deadline = max(self._deadline + self._interval_s, now + self._interval_s / 2)
        else:
            self.restart(now)
        return True
