"""Capture times and pacing for the frames of a live stream."""

from collections import deque

_MAX_SPEED = 2.0
"""The speed, relative to real time, at which buffered frames are released. At full speed, most frames of an HLS segment
would be skipped. At real time, the delay after a stall would never shrink."""

_MAX_PAUSE_S = 1.0
"""The longest pause before a frame, which limits the effect of a jump in the timestamps."""

_MAX_BACKLOG_S = 30.0
"""If frames stay buffered for this long, their timestamps overstate the frame interval, and pacing stops."""

_MIN_UNBUFFERED_FRAMES = 4
"""The number of consecutive frames that were not buffered which shows that frames arrive as they are captured."""

_MIN_CATCH_UP_STEPS = 0.25
"""If the delay shrinks by this many frame intervals over those frames, a slow host is still reading a backlog."""

_CLOCK_GAIN = 0.2
"""The fraction of its lag behind the clock that such a frame's capture time makes up. It smooths network jitter."""


class CaptureClock:
    """The capture times of one connection's frames, in seconds on a monotonic clock.

    Timestamps space the frames of a burst. The clock times all others, as a camera's timestamps may drift or be false.
    """

    def __init__(self) -> None:
        self._timestamp_s: float | None = None
        self._captured_at = 0.0
        self._released_at = 0.0
        self._unbuffered_at = 0.0
        self._offsets_s: deque[float] = deque(maxlen=_MIN_UNBUFFERED_FRAMES)
        """The arrival time minus the timestamp of the latest consecutive frames that were not buffered."""
        self._trusts_timestamps = True

    def schedule_frame(self, now: float, timestamp_s: float | None) -> tuple[float, float]:
        """Time the next frame.

        Args:
            now: The time at which the frame was decoded.
            timestamp_s: Its time in the stream, which never decreases; `None` if the stream has no timestamps.

        Returns:
            Its capture time, and the time at which to release it. The capture time is never the later.
        """
        captured_at = now
        released_at = now
        if timestamp_s is not None and self._timestamp_s is not None and self._trusts_timestamps:
            step_s = timestamp_s - self._timestamp_s
            released_at = max(now, self._released_at + min(step_s / _MAX_SPEED, _MAX_PAUSE_S))
            captured_at = min(self._captured_at + step_s, released_at)
            if released_at > now:
                self._offsets_s.clear()
            else:
                self._offsets_s.append(now - timestamp_s)
            if self._is_real_time(step_s):
                # The first frame after a stall is late, but was captured on time. The smallest offset excludes it.
                captured_at += _CLOCK_GAIN * max(timestamp_s + min(self._offsets_s) - captured_at, 0)
            self._trusts_timestamps = now - self._unbuffered_at < _MAX_BACKLOG_S or released_at == now
        if released_at == now:
            self._unbuffered_at = now
        self._timestamp_s = timestamp_s
        self._captured_at = captured_at
        self._released_at = released_at
        return captured_at, released_at

    def _is_real_time(self, step_s: float) -> bool:
        """Return `True` if frames arrive as they are captured. `step_s` is the interval between their timestamps."""
        offsets_s = self._offsets_s
        return len(offsets_s) == offsets_s.maxlen and offsets_s[0] - offsets_s[-1] <= _MIN_CATCH_UP_STEPS * step_s
