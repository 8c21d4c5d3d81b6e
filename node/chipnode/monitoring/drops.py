"""Accounting of dropped data: a service publishes totals in its status, and a consumer reports their increases."""

import math
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

from chipnode.monitoring.outages import MAX_NODES
from chipnode.protocol.messages import DropTotal, StatusMessage
from chipnode.protocol.sequence import MAX_COUNT
from chipnode.utils.expiring_dict import ExpiringDict

REPORT_INTERVAL_S = 10.0
"""The minimum time between two reports of one total, so that a sustained overload does not flood the receivers."""
MAX_DROP_SENSORS = 16
"""The maximum length of `DropTotal.sensors`."""
_MAX_TOTALS = 2048
"""The number of totals that a consumer stores: five for each run of a node."""


class DropCounter:
    """The drop totals of the service named `node_name`, by reason. Times are seconds on any monotonic clock."""

    def __init__(self, node_name: str) -> None:
        self._node_name = node_name
        self._run_id = uuid.uuid4().hex[:12]
        self._counts: Counter[str] = Counter()
        self._last_dropped_at: dict[str, float] = {}
        self._recent_sensors: defaultdict[str, ExpiringDict[str, None]] = defaultdict(
            partial(ExpiringDict, timeout_s=REPORT_INTERVAL_S, max_size=MAX_DROP_SENSORS)
        )

    def add(self, reason: str, count: int, sensor: str | None, now: float) -> None:
        """Add `count`, if it is positive, to the total for `reason`. `sensor` is `None` or empty if it is unknown."""
        if count > 0:
            self._counts[reason] += count
            self._last_dropped_at[reason] = now
            if sensor:
                self._recent_sensors[reason].put(sensor, None, now)
            self._recent_sensors[reason].evict(now)

    def get_totals(self, now: float) -> list[DropTotal]:
        """Return the non-zero totals, with their ages at `now`."""
        return [
            DropTotal(
                id=f"{self._run_id}.{reason}",
                node=self._node_name,
                reason=reason,
                count=min(count, MAX_COUNT),
                sensors=sorted(self._recent_sensors[reason]),
                age_s=now - self._last_dropped_at[reason],
            )
            for reason, count in self._counts.items()
        ]


class Drop(NamedTuple):
    """Data that was dropped since the previous report. The fields are those of its `dropped` event."""

    id: str
    source: str
    node: str
    reason: str
    dropped_count: int | None
    """`None` if it is unknown."""
    sensors: list[str]


class DropMonitor:
    """A consumer's view of the nodes' drop totals, and of its own gaps in their ended tracks.

    Args:
        reported_totals: The `reported_totals` of the previous run.
        sources: The `sources` of the previous run.
        since: A total that last increased before this time is not reported. All times are seconds on one clock.
    """

    def __init__(
        self, reported_totals: Mapping[str, int] = {}, sources: Collection[str] = (), since: float = -math.inf
    ) -> None:
        self.reported_totals = ExpiringDict[str, int](max_size=_MAX_TOTALS)
        """By `DropTotal.id`, the count that has been reported; by run id, the next expected `end_seq`."""
        self.sources = {*sources}
        """The sources from which a run id has been received."""
        self._since = since
        self._unreported_totals: dict[str, tuple[str, DropTotal]] = {}
        self._recently_reported_ids = ExpiringDict[str, None](timeout_s=REPORT_INTERVAL_S)
        self._ended_counts: dict[str, int] = {}
        """By source, the `ended_count` of its previous status."""
        for total_id, count in reported_totals.items():
            self._store_total(total_id, count)

    def record_status(self, status: StatusMessage, source: str, now: float) -> list[Drop]:
        """Record a `status` from `source`, and return the gaps that it reveals. `pop_drops` returns its totals."""
        for total in status.drops:
            reported_count = self.reported_totals.touch(total.id)
            if reported_count is None and now - total.age_s < self._since:
                self._store_total(total.id, total.count)
            elif total.count > (reported_count or 0):
                self._unreported_totals[total.id] = source, total
        previous_count = self._ended_counts.pop(source, 0)
        if status.run is None or status.ended_count is None:
            return []
        self._ended_counts[source] = status.ended_count
        if source not in self.sources:
            return self._advance_end_seq(source, status.node, status.run, status.ended_count)
        if status.run not in self.reported_totals:
            self._ended_counts[source] = 0
            return self._advance_end_seq(source, status.node, status.run, 0)
        # The first status can reach a new subscriber before the tracks that are resent to it.
        return self._advance_end_seq(source, status.node, status.run, min(previous_count, status.ended_count))

    def record_end(self, source: str, node: str, run_id: str, end_seq: int) -> list[Drop]:
        """Record an ended track's `end_seq` within the run `run_id` of `source`, and return the gaps before it."""
        drops = self._advance_end_seq(source, node, run_id, end_seq)
        self._store_total(run_id, max(self.reported_totals[run_id], end_seq + 1))
        return drops

    def pop_drops(self, now: float) -> list[Drop]:
        """Return the unreported increase of each total that has not been reported for `REPORT_INTERVAL_S`."""
        self._recently_reported_ids.evict(now)
        drops = []
        for total_id in [key for key in self._unreported_totals if key not in self._recently_reported_ids]:
            source, total = self._unreported_totals.pop(total_id)
            increase = total.count - self.reported_totals.get(total_id, 0)
            drops.append(Drop(f"{total_id}.{total.count}", source, total.node, total.reason, increase, total.sensors))
            self._store_total(total_id, total.count)
            self._recently_reported_ids.put(total_id, None, now)
        return drops

    def _advance_end_seq(self, source: str, node: str, run_id: str, end_seq: int) -> list[Drop]:
        """Skip the ended tracks before `end_seq`. Report those that were not received, and a restart of `source`."""
        drops = []
        expected_seq = self.reported_totals.get(run_id)
        if expected_seq is None and source in self.sources:
            drops.append(Drop(f"{run_id}.restart", source, node, "restart", None, []))
            expected_seq = 0
        if expected_seq is not None and end_seq > expected_seq:
            drops.append(Drop(f"{run_id}.missed.{end_seq}", source, node, "missed", end_seq - expected_seq, []))
        if len(self.sources) < MAX_NODES:
            self.sources.add(source)
        self._store_total(run_id, max(end_seq, expected_seq or 0))
        return drops

    def _store_total(self, total_id: str, count: int) -> None:
        self.reported_totals.put(total_id, count)
        self.reported_totals.evict()
