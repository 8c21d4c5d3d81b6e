"""Estimation of the time that a chip waited in the node's socket buffers before it was read.

ZeroMQ does not report it, so the smaller of two upper bounds is subtracted from the chip's budget. As a result, neither
an upstream delay nor a clock offset makes a chip late.
"""

import math

BASELINE_WINDOW_S = 30.0
"""The window length of `DelayBaseline`: longer than an overload, and too short for significant clock drift."""

_CATCH_UP_SPEED = 10
"""The minimum speed, as a multiple of real time, at which the kernel's buffers drain into ZeroMQ's after a stall."""
_MAX_CATCH_UP_S = 0.5
"""The maximum time for the kernel's buffers to drain. They are small, so it holds after a stall of any length."""


class DelayBaseline:
    """The baseline of a stream's delay from `time_ns` to arrival: its minimum over the last one or two windows.

    The baseline is transit time and clock offset, and only the excess can be queueing.
    """

    __slots__ = ("_baseline_s", "_current_min_s", "_window_end")

    def __init__(self) -> None:
        self._baseline_s = math.inf
        self._current_min_s = math.inf
        self._window_end = -math.inf

    def compute_excess_s(self, delay_s: float, now: float) -> float:
        """Record the `delay_s` of a chip that arrived at `now`, and return its excess over the baseline."""
        if now > self._window_end:
            self._baseline_s = min(self._current_min_s, delay_s)
            self._current_min_s = delay_s
            self._window_end = now + BASELINE_WINDOW_S
        elif delay_s < self._current_min_s:
            self._baseline_s = min(self._baseline_s, delay_s)
            self._current_min_s = delay_s
        return delay_s - self._baseline_s


class SocketWaitEstimator:
    """An upper bound on a message's wait in one socket: the time since the socket was last empty, initially `now`."""

    def __init__(self, now: float) -> None:
        self._empty_at = now
        self._caught_up_at = now

    def mark_empty(self, now: float) -> None:
        """Record that a read or poll at `now` found the socket empty."""
        # After a stall, a socket may be briefly empty while older messages are still in the kernel's buffers.
        caught_up_at = now + min((now - self._empty_at) / _CATCH_UP_SPEED, _MAX_CATCH_UP_S)
        if caught_up_at > self._caught_up_at:
            self._caught_up_at = caught_up_at
        self._empty_at = now

    def mark_empty_until(self, end_time: float) -> None:
        """Record that a blocking poll found the socket continuously empty until `end_time`."""
        self._empty_at = end_time

    def get_max_wait_s(self, now: float) -> float:
        """Return the maximum time that a message read at `now` can have waited."""
        return max(now - self._empty_at, (self._caught_up_at - now) * _CATCH_UP_SPEED)
