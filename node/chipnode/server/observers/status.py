"""A node's `status/` and `health/` messages."""

import logging
import time
from collections.abc import Collection, Iterator

from chipnode.monitoring.counters import LATENCY_EDGES_MS, SensorCounters, update_latency_histogram
from chipnode.monitoring.health import HealthMonitor
from chipnode.monitoring.status import StatusPublisher
from chipnode.monitoring.streams import FeedStatus
from chipnode.protocol.messages import HEALTH_TOPIC, HealthMessage, SensorHealth, encode_message
from chipnode.recognition.decision import OUTCOMES
from chipnode.server.decision_publisher import DecisionBatch, Observer
from chipnode.server.node import Node

log = logging.getLogger(__name__)

_UNKNOWN_FEED_STATUS = FeedStatus()


class StatusObserver(Observer):
    """An observer that publishes status and health each second, on each new subscription, and at shutdown.

    Args:
        node: The node to report on.
        stale_s: The time without a message after which a sensor is stale.
    """

    def __init__(self, node: Node, stale_s: float) -> None:
        self._node = node
        self._stale_s = stale_s
        self._started_ns = time.time_ns()
        self._publisher = StatusPublisher(node.output, node.name, node.clock())
        self._stale_sensors: list[str] = []
        self._chip_activity: dict[str, tuple[int, float]] = {}
        """By sensor: its number of decisions, and its `last_received_at` when that number last changed."""
        self._feed_statuses: dict[str, FeedStatus] = {}
        self._reported_drop_counts: dict[SensorCounters, tuple[int, int, int]] = {}
        """By sensor, the counts that have been added to the node's `drop_counter`."""
        self._rejected_latency_counts = [0] * (len(LATENCY_EDGES_MS) + 1)
        self._over_budget_count = 0

    def on_decisions(self, batch: DecisionBatch) -> None:
        """Add the `late` and `invalid` decisions of `batch` to their latency histogram, and count budget overruns."""
        if batch.results is not None and (budget_ms := self._node.budget_ms):
            now = batch.now
            for request in batch.requests:
                # The deadline is never after the end of the budget, so the first test excludes most requests.
                if now > request.deadline and (now - request.arrival) * 1000 > (request.message.budget_ms or budget_ms):
                    self._over_budget_count += request.chip_count
        if batch.results is None or 0 in batch.results.level.tolist():
            update_latency_histogram(
                self._rejected_latency_counts,
                [decision.latency_ms for decision in batch.decisions if decision.outcome in ("late", "invalid")],
            )

    def tick(self, now: float) -> None:
        """Publish the status if it is due at `now`."""
        if self._publisher.poll(now):
            self._publish_status(now)

    def close(self) -> None:
        """Publish the final status."""
        self._publish_status(self._node.clock())

    def build_health_message(self, now: float) -> HealthMessage:
        """Return the health message at `now`. Another thread may call this: tables are copied before iteration."""
        node = self._node
        counters = self._node.counters
        sensors = counters.sensors.copy()
        liveness = self._snapshot_liveness(sensors)
        feed_statuses = {name: self._feed_statuses.get(name, _UNKNOWN_FEED_STATUS) for name in sensors}
        return HealthMessage(
            node=node.name,
            started_ns=self._started_ns,
            budget_ms=node.budget_ms,
            waiting=node.queued_chip_count,
            sensors={
                name: SensorHealth(
                    counts=dict(sensor.counts),
                    silent_s=liveness.get_silence_s(name, now),
                    stale=_is_stale(liveness.is_stale(name, now), feed_statuses[name]),
                    idle_s=now - self._chip_activity.get(name, (0, now))[1],
                    offline_reason=feed_statuses[name].offline_reason,
                    finished=feed_statuses[name].finished,
                    zones=feed_statuses[name].zones,
                )
                for name, sensor in sensors.items()
            },
            exits={
                model.id: [counters.exits[model.id][index + 1] for index in range(len(model.recognizer.views))]
                for model in node.request_receiver.router.models
            },
            latency_edges_ms=list(LATENCY_EDGES_MS),
            latency_counts=list(counters.latency_counts),
            refused_latency_counts=list(self._rejected_latency_counts),
            over_budget_count=self._over_budget_count,
            classes=sorted(
                {name for model in node.request_receiver.router.models for name in model.recognizer.classes}
            ),
        )

    def _snapshot_liveness(self, sensors: dict[str, SensorCounters]) -> HealthMonitor[str]:
        """Return a monitor of `sensors`. It is built on demand, so that a chip costs only one timestamp assignment."""
        return HealthMonitor(self._stale_s, {name: sensor.last_received_at for name, sensor in sensors.items()})

    def _update_chip_activity(self) -> None:
        """Record which sensors have new decisions. Doing so once per status avoids a per-chip cost."""
        chip_activity = {}
        for name, sensor in self._node.counters.sensors.items():
            chip_count = sum(sensor.counts[outcome] for outcome in OUTCOMES)
            previous = self._chip_activity.get(name)
            chip_activity[name] = (
                previous if previous and previous[0] == chip_count else (chip_count, sensor.last_received_at)
            )
        self._chip_activity = chip_activity

    def _update_feed_statuses(self, now: float) -> None:
        feed_statuses = {
            name: sensor.streams.update_status(now, self._stale_s)
            for name, sensor in self._node.counters.sensors.items()
        }
        for name, status in feed_statuses.items():
            if status.offline_reason not in (None, self._feed_statuses.get(name, _UNKNOWN_FEED_STATUS).offline_reason):
                log.warning("a feed of the sensor %r is offline: %r", name, status.offline_reason)
        self._feed_statuses = feed_statuses

    def _update_drop_counter(self, now: float) -> None:
        """Add each sensor's new drops to the node's totals. Doing so once per status avoids a per-chip cost."""
        counters = self._node.counters
        reported_counts = {}
        for sensor in (counters.unnamed_sensor, *counters.sensors.values()):
            counts = sensor.streams.dropped_count, sensor.counts["lost"], sensor.counts["invalid"]
            previous_counts = self._reported_drop_counts.get(sensor, (0, 0, 0))
            for reason, count, previous_count in zip(("feed", "lost", "invalid"), counts, previous_counts, strict=True):
                self._node.drop_counter.add(reason, count - previous_count, sensor.name, now)
            reported_counts[sensor] = counts
        self._reported_drop_counts = reported_counts

    def _iter_bundle_problems(self, stale_sensors: Collection[str]) -> Iterator[str]:
        """Yield a problem for each bundle that can label nothing, and for the first feed that uses another bundle."""
        router = self._node.request_receiver.router
        for model in router.models:
            if warning := model.get_policy_warning():
                yield warning
        served_ids = {model.id for model in router.models}
        for name, status in self._feed_statuses.items():
            if (other_ids := status.models - served_ids) and name not in stale_sensors:
                yield (
                    f"the feed of the sensor {name!r} uses the bundle {min(other_ids)!r}, but this node serves "
                    f"{router}; give both the same bundle"
                )
                return

    def _publish_status(self, now: float) -> None:
        node = self._node
        self._update_chip_activity()
        self._update_feed_statuses(now)
        self._update_drop_counter(now)
        liveness = self._snapshot_liveness(node.counters.sensors)
        stale_sensors = [
            name for name, status in self._feed_statuses.items() if _is_stale(liveness.is_stale(name, now), status)
        ]
        for name in set(stale_sensors).difference(self._stale_sensors):
            log.warning("the sensor %r is stale: no message for %g s (--stale-s)", name, self._stale_s)
        self._stale_sensors = stale_sensors
        self._publisher.publish(
            now,
            models=[model.id for model in node.request_receiver.router.models],
            counts=node.counters.get_totals(),
            unrecorded=node.counters.unrecorded_count,
            stale=stale_sensors,
            problems=[*node.problems.copy().values(), *self._iter_bundle_problems({*stale_sensors})],
            drops=node.drop_counter.get_totals(now),
            end_cursor=node.end_cursor,
        )
        if node.output.has_explicit_subscriber(HEALTH_TOPIC):
            node.output.try_send(HEALTH_TOPIC, encode_message(self.build_health_message(now)))


def _is_stale(has_timed_out: bool, status: FeedStatus) -> bool:
    """Return `True` if an unfinished sensor has sent no message, or its feed reports that it has sent no frame."""
    return (has_timed_out and not status.finished) or status.offline_reason == "silent"
