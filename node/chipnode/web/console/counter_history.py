"""A one-minute history of cumulative counters, from which the console computes rates."""

from collections import deque
from typing import NamedTuple

HISTORY_DURATION_S = 60
_MIN_SNAPSHOT_INTERVAL_S = 0.75
"""The minimum interval between stored snapshots.

A node sends an extra status when a subscriber connects, and a rate over so short an interval would be noisy.
"""


class Snapshot[T](NamedTuple):
    """Cumulative counters, and the time at which they were sampled."""

    time_s: float
    totals: T


class CounterHistory[T](deque[Snapshot[T]]):
    """A bounded series of snapshots, about one second apart and oldest first."""

    def __init__(self) -> None:
        super().__init__(maxlen=HISTORY_DURATION_S + 1)

    def add_snapshot(self, time_s: float, totals: T) -> None:
        """Append a snapshot of `totals`, unless `time_s` is within `_MIN_SNAPSHOT_INTERVAL_S` of the previous one."""
        if not self or time_s - self[-1].time_s >= _MIN_SNAPSHOT_INTERVAL_S:
            self.append(Snapshot(time_s, totals))

    def get_snapshot_before(self, duration_s: float) -> Snapshot[T]:
        """Return the newest snapshot that is about `duration_s` or more older than the latest, or else the oldest."""
        start_s = self[-1].time_s - duration_s + _MIN_SNAPSHOT_INTERVAL_S / 2
        return next((snapshot for snapshot in reversed(self) if snapshot.time_s <= start_s), self[0])
