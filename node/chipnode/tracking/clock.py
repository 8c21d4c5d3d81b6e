"""The time base of one track, on which its evidence decays and its label is debounced. See docs/concepts/tracks.md."""

import math

from msgspec import Struct

MIN_STEP_S = 0.001
"""A smaller change in `time_ns` is no time measurement: the value is constant, or is not in nanoseconds."""
MAX_REORDERING_S = 2.0
"""A chip up to this much older than its predecessor was reordered. A larger regression is a clock step."""
_MIN_LIVE_DURATION_S = 1.0
_LIVE_SPEED_TOLERANCE = 0.25
"""A track is live once its time has followed arrival time, within this fraction, for `_MIN_LIVE_DURATION_S`."""


class _SensorTime(Struct, gc=False):
    """A sensor's latest capture time, and the track time that corresponds to it."""

    capture_ns: float
    time_s: float


class TrackClock(Struct, gc=False):
    """The seconds since a track's first observation. They never decrease.

    Only differences between one sensor's capture times are used, so sensors' clocks need not agree. Arrival time is
    used across an observation without a capture time, and across a clock step.
    """

    first_arrival: float
    last_arrival: float
    time_s: float = 0.0
    _sensors: dict[str, _SensorTime] = {}

    def advance(self, sensor: str, capture_ns: float | None, now: float, expiry_s: float) -> float:
        """Update `time_s` for one observation.

        Args:
            sensor: The sensor that made the observation.
            capture_ns: Its capture time on that sensor's clock, if it has one.
            now: Its arrival time, in seconds on a non-decreasing clock.
            expiry_s: The capture time without an observation after which the track has ended.

        Returns:
            The capture time between this observation and the sensor's latest one; 0 if arrival time was used instead;
            or infinity if the track ended before this observation, in which case nothing is updated.
        """
        if capture_ns is not None and (previous := self._sensors.get(sensor)):
            step_s = (capture_ns - previous.capture_ns) * 1e-9
            if step_s >= MIN_STEP_S:
                time_s = previous.time_s + step_s
                if time_s - self.time_s <= expiry_s:
                    previous.capture_ns = capture_ns
                    previous.time_s = time_s
                    if time_s > self.time_s:
                        self.time_s = time_s
                    self.last_arrival = now
                    return step_s
                # A live track that had really paused for so long would have expired by arrival time.
                if not self._is_live():
                    return math.inf
            elif -MAX_REORDERING_S <= step_s <= -MIN_STEP_S:
                self.last_arrival = now
                return -step_s
        self.time_s += now - self.last_arrival
        self.last_arrival = now
        if capture_ns is not None:
            self._sensors[sensor] = _SensorTime(capture_ns, self.time_s)
        return 0.0

    def remove_sensor(self, sensor: str) -> None:
        """Discard the latest capture time of `sensor`, if it has one."""
        self._sensors.pop(sensor, None)

    def _is_live(self) -> bool:
        elapsed_s = self.last_arrival - self.first_arrival
        return elapsed_s >= _MIN_LIVE_DURATION_S and abs(self.time_s / elapsed_s - 1) <= _LIVE_SPEED_TOLERANCE
