"""When each sensor was online and offline, which decides whether an object can have stayed in view."""

import math

from msgspec import Struct

from chipnode.monitoring.outages import MAX_SENSORS
from chipnode.utils.expiring_dict import ExpiringDict

REACQUISITION_S = 4
"""A working sensor observes an object that is in view within this many seconds, counted as whole seconds with a chip or
a heartbeat. It allows for the interval between an old track's chips, and for the confirmation of a new track."""
_OFFLINE_REPORT_INTERVAL_S = 1.5
"""The time for which one report that a sensor is offline holds. A feed repeats it about once a second."""


class _SensorState(Struct, gc=False):
    offline_at: float = -math.inf
    active_at: tuple[float, ...] = (-math.inf,) * REACQUISITION_S
    """The time of the first activity in each of the latest seconds that had any, oldest first."""


class SensorActivity:
    """The recent activity of each sensor. Times are arrival times, in seconds on any one non-decreasing clock."""

    def __init__(self) -> None:
        self._sensors = ExpiringDict[str, _SensorState](max_size=MAX_SENSORS)

    def record_offline(self, sensor: str, now: float) -> None:
        """Record a report that `sensor` is offline at `now`."""
        self._touch_state(sensor).offline_at = now

    def record_activity(self, sensor: str, now: float) -> None:
        """Record a chip or a heartbeat from `sensor`. It is ignored while a report that the sensor is offline holds."""
        state = self._touch_state(sensor)
        if now >= state.offline_at + _OFFLINE_REPORT_INTERVAL_S and state.active_at[-1] < math.floor(now):
            state.active_at = (*state.active_at[1:], now)

    def get_online_at(self, sensor: str) -> float:
        """Return the time at which the latest report that `sensor` is offline expires, or minus infinity."""
        state = self._sensors.get(sensor)
        return state.offline_at + _OFFLINE_REPORT_INTERVAL_S if state else -math.inf

    def get_absence_cutoff(self, sensor: str) -> float:
        """Return the time since which `sensor` has worked for `REACQUISITION_S`, or minus infinity if it has not yet.

        An object whose latest observation precedes that time has left the sensor's view.
        """
        state = self._sensors.get(sensor)
        return state.active_at[0] if state else -math.inf

    def _touch_state(self, sensor: str) -> _SensorState:
        if (state := self._sensors.touch(sensor)) is None:
            state = _SensorState()
            self._sensors.put(sensor, state)
            self._sensors.evict()
        return state
