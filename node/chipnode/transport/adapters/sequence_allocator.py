"""Sequence numbers for chips whose sender assigns none."""

import secrets

from chipnode.monitoring.counters import MAX_SENSORS
from chipnode.utils.expiring_dict import ExpiringDict


class SequenceAllocator:
    """A `seq` counter per sensor. Chips are numbered on arrival, so a loss in transit leaves no gap."""

    def __init__(self) -> None:
        self.stream = secrets.token_hex(4)
        self._next_seq = ExpiringDict[str, int](max_size=MAX_SENSORS)

    def allocate(self, sensor: str, count: int = 1) -> int:
        """Reserve `count` consecutive sequence numbers for `sensor`, and return the first."""
        seq = self._next_seq.get(sensor, 0)
        self._next_seq.put(sensor, seq + count)
        self._next_seq.evict()
        return seq
