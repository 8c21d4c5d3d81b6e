"""Frame indices and times, from timestamps that may be missing, irregular or discontinuous."""

_ERROR_WINDOW_FRAMES = 300
"""The number of frames after a read error in which a timestamp gap is a loss. An error can precede its gap by this
much, because FFmpeg reads ahead while it opens a file, and decoders reorder frames."""

_MIN_MEASURED_FRAMES = 30
"""The number of frames from which the measured frame interval replaces the declared one."""


class Timeline:
    """The index and time of each decoded frame of one stream.

    A gap in the timestamps is a loss only if it follows a read error. Otherwise the frame rate is variable, and frames
    are numbered consecutively, as annotation tools number them.

    Args:
        fps: The declared frame rate.
        start_s: The declared first timestamp, if any.
        duration_s: The declared duration, if any.

    Attributes:
        index: The latest frame's index, from 0.
        time_s: The latest frame's time from the start. It never decreases.
        lost_count: The number of frames lost so far.
    """

    def __init__(self, fps: float, start_s: float | None, duration_s: float | None) -> None:
        self.index = -1
        self.time_s = 0.0
        self.lost_count = 0
        self._declared_interval_s = 1 / fps
        self._start_s = start_s
        self._duration_s = duration_s
        self._previous_timestamp_s: float | None = None
        self._window_frames_left = 0
        self._failed_packet_count = 0

    def record_error(self, failed_packet_count: int = 0) -> None:
        """Record a read error, in which `failed_packet_count` packets could not be decoded."""
        self._window_frames_left = _ERROR_WINDOW_FRAMES
        self._failed_packet_count += failed_packet_count

    def advance(self, timestamp_s: float | None) -> None:
        """Update `index` and `time_s` for the next decoded frame, whose timestamp is `timestamp_s`."""
        step_s = self._measure_step_s(timestamp_s)
        lost_count = 0
        if step_s is None:
            lost_count = self._failed_packet_count
            step_s = (lost_count + (self.index >= 0)) * self._get_interval_s()
        elif self._window_frames_left:
            lost_count = max(round(step_s / self._get_interval_s()) - (self.index >= 0), 0)
        self.index += 1 + lost_count
        self.time_s += step_s
        self.lost_count += lost_count
        self._previous_timestamp_s = timestamp_s
        self._failed_packet_count = 0
        if self._window_frames_left:
            self._window_frames_left -= 1

    def finish(self) -> None:
        """Count the frames lost at the end. Without a read error none is, as containers often overstate a duration."""
        if self._window_frames_left:
            declared_count = round(((self._duration_s or 0) - self.time_s) / self._get_interval_s()) - 1
            self.lost_count += max(declared_count, self._failed_packet_count)

    def _get_interval_s(self) -> float:
        is_measured = self.index >= _MIN_MEASURED_FRAMES and self.time_s > 0
        return self.time_s / self.index if is_measured else self._declared_interval_s

    def _measure_step_s(self, timestamp_s: float | None) -> float | None:
        """Return the time since the previous frame, or `None` if the timestamps are missing or discontinuous."""
        previous_s = self._previous_timestamp_s
        if self.index < 0:
            previous_s = self._start_s if self._failed_packet_count else timestamp_s
        if timestamp_s is None or previous_s is None:
            return None
        step_s = timestamp_s - previous_s
        is_beyond_end = self._window_frames_left and self._duration_s and step_s > self._duration_s
        return step_s if step_s > 0 and not is_beyond_end else None
