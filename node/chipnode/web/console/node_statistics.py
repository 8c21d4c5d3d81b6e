"""The recent status and health of a node, and its card on the page."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise

from chipnode.monitoring.outages import SensorKey
from chipnode.protocol.messages import HealthMessage, StatusMessage
from chipnode.web.console.counter_history import HISTORY_DURATION_S, CounterHistory
from chipnode.web.console.latency import build_latency_histogram
from chipnode.web.console.sensor_rows import (
    ERROR_WINDOW_S,
    RATE_WINDOW_S,
    build_sensor_rows,
    build_unmeasured_sensor_row,
)
from chipnode.web.server import JsonObject

NODE_TIMEOUT_S = 3.0
"""A node's state becomes `silent` after this long without a status. It normally sends one per second."""


class NodeStatistics:
    """The recent status and health of one node. `fuse` and `detect` count as nodes without health messages.

    Rates use the sender's clock, so they stay correct when its messages are read late, in a burst.

    Args:
        endpoint: The endpoint that the node's messages arrive on.
        now: The timestamp for any health message that precedes the first status.
    """

    def __init__(self, endpoint: str, now: float) -> None:
        self._endpoint = endpoint
        self._time_s = now
        self.status = StatusMessage(node="", models=[], counts={})
        self.has_reported = False
        self._count_history: CounterHistory[Counter[str]] = CounterHistory()
        self._health_history: CounterHistory[HealthMessage] = CounterHistory()

    @property
    def name(self) -> str:
        """The node's name, or its endpoint until it has reported."""
        return self.status.node or self._endpoint

    def get_sensor_silence_s(self, name: str) -> float | None:
        """Return how long the sensor `name` had been silent at the latest status, or `None` if that is unknown."""
        sensor = self._health_history[-1].totals.sensors.get(name) if self._health_history else None
        # A feed that reports its camera as offline keeps sending heartbeats, so its `silent_s` does not apply.
        return sensor.silent_s if sensor and sensor.stale and not sensor.offline_reason else None

    def iter_sensor_keys(self, source: str) -> Iterator[SensorKey]:
        """Yield the sensors of this node, whose source id is `source`; or, for `fuse`, those of its nodes."""
        if self._health_history:
            yield from ((source, name) for name in self._health_history[-1].totals.sensors)
        for upstream_source, names in self.status.sensors.items():
            yield from ((upstream_source, name) for name in names)

    def record_status(self, status: StatusMessage) -> None:
        """Store `status` and a snapshot of its counters. Clear the history if the node has restarted."""
        self.status = status
        self.has_reported = True
        self._time_s = status.uptime_s
        counts = Counter(status.counts)
        if self._count_history:
            last_s, last_counts = self._count_history[-1]
            if self._time_s < last_s or _count_processed(counts) < _count_processed(last_counts):
                self._count_history.clear()  # The node has restarted.
        self._count_history.add_snapshot(self._time_s, counts)

    def record_health(self, health: HealthMessage) -> None:
        """Store `health`, timestamped with the uptime of the preceding status."""
        if self._health_history and self._health_history[-1].totals.started_ns != health.started_ns:
            self._health_history.clear()
        self._health_history.add_snapshot(self._time_s, health)

    def to_json(self, silent_s: float, is_stale: bool, outages: Mapping[str, str]) -> JsonObject:
        """Return the node's card, as JSON.

        Args:
            silent_s: The time since the node's latest status.
            is_stale: Whether the node has timed out.
            outages: The reason for each of its sensors that is offline, by sensor name.
        """
        status = self.status
        state = "silent" if is_stale else "live" if self.has_reported else "connecting"
        rates = [*self._compute_rates(), *_create_gap_samples(silent_s)][-HISTORY_DURATION_S:]
        sensors = [build_unmeasured_sensor_row(name, "silent") for name in status.stale]
        if self._health_history:
            sensors = build_sensor_rows(self._health_history, outages, silent_s)
        return {
            "kind": "detect" if "frames" in status.counts else "fuse" if status.nodes else "node",
            "endpoint": self._endpoint,
            "name": self.name,
            "state": state,
            "has_reported": self.has_reported,
            "silent_s": silent_s,
            "counts": status.counts,
            "problems": [*status.problems, *(self._describe_recent_errors() if state == "live" else ())],
            "rates": rates,
            "rate": _compute_mean_rate(rates[-round(RATE_WINDOW_S) :]),
            "has_sensor_list": bool(self._health_history),
            "sensors": sensors,
            "health": self._serialize_health() if self._health_history else None,
        }

    def _compute_rates(self) -> list[float | None]:
        """Return the throughput for each second, with `None` for a second without a status."""
        rates: list[float | None] = []
        for (start_s, start_counts), (end_s, end_counts) in pairwise(self._count_history):
            rates += _create_gap_samples(end_s - start_s) or [
                (_count_processed(end_counts) - _count_processed(start_counts)) / (end_s - start_s)
            ]
        return rates

    def _describe_recent_errors(self) -> list[str]:
        """Describe the late, invalid and lost chips within `ERROR_WINDOW_S`, which cumulative totals would hide."""
        start_s, start_counts = self._count_history.get_snapshot_before(ERROR_WINDOW_S)
        end_s, end_counts = self._count_history[-1]
        count_deltas = end_counts - start_counts
        duration_s = max(end_s - start_s, ERROR_WINDOW_S)
        return [
            f"{count_deltas[key]:,} {key} in {duration_s:.0f} s"
            for key in ("late", "invalid", "lost")
            if count_deltas[key]
        ]

    def _serialize_health(self) -> JsonObject:
        health = self._health_history[-1].totals
        return {
            "waiting": health.waiting,
            "exits": list(health.exits.items()),
            "latency": build_latency_histogram(self._health_history),
        }


def _count_processed(counts: Counter[str]) -> int:
    """Return the number of chips that a node has decided, or of frames that `detect` has read."""
    return counts["recognized"] + counts["cannot_recognize"] + counts["frames"]


def _create_gap_samples(duration_s: float) -> list[None]:
    """Return one `None` per second of `duration_s` if it exceeds `NODE_TIMEOUT_S`, and otherwise an empty list."""
    return [None] * min(round(duration_s), HISTORY_DURATION_S) if duration_s > NODE_TIMEOUT_S else []


def _compute_mean_rate(rates: list[float | None]) -> float | None:
    """Return the mean of `rates`, or `None` if there is none, or one is unknown."""
    return sum(filter(None, rates)) / len(rates) if rates and None not in rates else None
