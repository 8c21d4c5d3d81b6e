"""A node's counters: each sensor's outcomes and lost chips, and the node's reasons, exits and latencies."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict

from chipnode.monitoring.streams import StreamTable
from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import DECISION_TOPIC, build_topic
from chipnode.protocol.sequence import MAX_COUNT, add_sequence_gap
from chipnode.recognition.decision import OUTCOMES

MAX_SENSORS = 1024
"""The capacity of the sensor table. Chips from any additional sensor are `invalid`."""
EVICTION_TIMEOUT_S = 600.0
"""When the sensor table is full, sensors without a message for this long are evicted."""

LATENCY_EDGES_MS = (0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 30.0, 50.0, 75.0, 100.0, 200.0, 500.0, 1000.0, 5000.0)
"""The inclusive upper bounds of the latency histogram's buckets. A final bucket has no bound."""

_SERVED_DECAY = 0.8
"""The factor by which `SensorCounters.served_s` decays at each tick, so that it covers about the last second."""


def update_latency_histogram(counts: list[int], latencies_ms: list[float]) -> None:
    """Add `latencies_ms` to `counts`, which has one item per bucket of `LATENCY_EDGES_MS`.

    A batch's latencies fall in few buckets, so they are sorted and counted a bucket at a time.
    """
    latencies_ms = sorted(latencies_ms)
    start = 0
    while start < len(latencies_ms):
        bucket = bisect_left(LATENCY_EDGES_MS, latencies_ms[start])
        is_bounded = bucket < len(LATENCY_EDGES_MS)
        stop = bisect_right(latencies_ms, LATENCY_EDGES_MS[bucket]) if is_bounded else len(latencies_ms)
        counts[bucket] += stop - start
        start = stop


class SensorCounters:
    """The counters and streams of the sensor `name`, whose first message arrived at `now`."""

    def __init__(self, name: str, now: float) -> None:
        self.name = name
        self.topic = build_topic(DECISION_TOPIC, name)
        self.counts = dict.fromkeys((*OUTCOMES, "lost"), 0)
        self.decision_seq = 0
        self.last_received_at = now
        self.served_s = 0.0
        """The predicted inference time recently spent on the sensor. The sensor with the lowest is served first."""
        self.streams = StreamTable()

    def add_lost(self, chip_count: int) -> None:
        """Add `chip_count` to the `lost` count, subject to the limits of `add_sequence_gap`."""
        self.counts["lost"] = add_sequence_gap(self.counts["lost"], chip_count)


class NodeCounters:
    """The sensor table, and the node-wide counters.

    Args:
        gaps_are_losses: Whether a gap in `seq` counts as `lost`. It must be false for PUSH feeds, which may distribute
            one sequence over several nodes.
    """

    def __init__(self, *, gaps_are_losses: bool = True) -> None:
        self.sensors: dict[str, SensorCounters] = {}
        self.unnamed_sensor = SensorCounters("", 0.0)
        """The counters for chips whose sensor name is unreadable or does not fit in the table."""
        self.reasons: Counter[str] = Counter()
        self.exits: defaultdict[str, defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))
        """By bundle id and level, the number of chips that exited the cascade there."""
        self.latency_counts = [0] * (len(LATENCY_EDGES_MS) + 1)
        self.latency_sum_ms = 0.0
        self.unrecorded_count = 0
        """The number of chips that the recorder dropped."""
        self._gaps_are_losses = gaps_are_losses
        self._evicted_counts: Counter[str] = Counter()

    def get_or_create_sensor(self, name: str, now: float) -> SensorCounters:
        """Return the counters of the sensor `name`, and set its `last_received_at` to `now`.

        Return `unnamed_sensor` instead if `name` is empty, or is new and the table is full.
        """
        sensor = self.sensors.get(name)
        if sensor is None:
            if not name or len(self.sensors) >= MAX_SENSORS:
                return self.unnamed_sensor
            sensor = SensorCounters(name, now)
            self.sensors[name] = sensor
        sensor.last_received_at = now
        return sensor

    def record_message(self, message: ChipMessage, now: float) -> SensorCounters:
        """Count the chips missing from the sequence before `message`, and return its sensor's counters."""
        sensor = self.get_or_create_sensor(message.sensor, now)
        missing_count = 0
        if sensor is not self.unnamed_sensor:
            if message.data is None and message.last_seq is not None:
                missing_count = sensor.streams.count_missing(message.stream, message.last_seq + 1, 0, now)
            elif message.seq is not None:
                missing_count = sensor.streams.count_missing(
                    message.stream, message.seq, message.chip_count, now, message.first_seq
                )
        if missing_count and self._gaps_are_losses:
            sensor.add_lost(missing_count)
        return sensor

    def add_latencies(self, latencies_ms: list[float]) -> None:
        """Add one sample to the latency histogram for each of `latencies_ms`."""
        update_latency_histogram(self.latency_counts, latencies_ms)
        self.latency_sum_ms += sum(latencies_ms)

    def get_totals(self) -> dict[str, int]:
        """Return the counts summed over all sensors, including evicted ones. `received` is the sum of the outcomes."""
        totals = self._evicted_counts.copy()
        for sensor in (self.unnamed_sensor, *self.sensors.copy().values()):
            totals.update(sensor.counts)
        totals["lost"] = min(totals["lost"], MAX_COUNT)
        return {"received": sum(totals[outcome] for outcome in OUTCOMES), **totals}

    def tick(self, now: float) -> None:
        """Decay each sensor's `served_s`. If the table is full, evict the sensors that have timed out at `now`."""
        for sensor in self.sensors.values():
            sensor.served_s *= _SERVED_DECAY
        if len(self.sensors) >= MAX_SENSORS:
            for name in [
                name for name, sensor in self.sensors.items() if now - sensor.last_received_at > EVICTION_TIMEOUT_S
            ]:
                self._evicted_counts.update(self.sensors.pop(name).counts)
