"""Detection of node and sensor outages from the nodes' status and health messages."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from chipnode.monitoring.health import HealthMonitor
from chipnode.protocol.messages import HealthMessage, Message, Outage, SensorHealth, StatusMessage

NODE_TIMEOUT_S = 5.0
"""The time without a message after which a node is offline. A node publishes its status each second."""
GRACE_PERIOD_S = 10.0
"""How long a sensor may be missing from a restarted node, or have only `late` and `invalid` chips."""
MAX_NODES = 1024
MAX_SENSORS = 4096
"""The maximum number of sensors stored per node. A node's own table holds 1,024, but it evicts idle sensors."""

SensorKey = tuple[str, str]
"""A node's source id, and the name of one of its sensors."""


def get_source_id(endpoint: str, node: str) -> str:
    """Return an id for the node named `node` that is stable across its restarts.

    The id is `endpoint`, or `node` if the endpoint is bound (`@`), since several nodes may then connect to it.
    """
    return node if endpoint.startswith("@") else endpoint


@dataclass
class _SensorState:
    """A sensor's chip counts in the previous health message, and the reason for its outage, if any."""

    usable_count: int = 0
    unusable_count: int = 0
    outage_reason: str | None = None
    failing_since: float | None = None
    missing_since: float | None = None
    is_unusable: bool = False

    def update(self, health: SensorHealth | None, now: float) -> None:
        if health is None:
            self.missing_since = now if self.missing_since is None else self.missing_since
            if now - self.missing_since >= GRACE_PERIOD_S:
                self.outage_reason = "silent"
            return
        usable_count = health.counts.get("recognized", 0) + health.counts.get("cannot_recognize", 0)
        unusable_count = health.counts.get("late", 0) + health.counts.get("invalid", 0)
        if health.stale or health.finished or usable_count not in (0, self.usable_count):
            self.is_unusable = False
            self.failing_since = None
        elif unusable_count not in (0, self.unusable_count):
            self.failing_since = now if self.failing_since is None else self.failing_since
            if now - self.failing_since >= GRACE_PERIOD_S:
                self.is_unusable = True
        self.outage_reason = (
            "silent" if health.stale else health.offline_reason or ("unusable" if self.is_unusable else None)
        )
        self.usable_count = usable_count
        self.unusable_count = unusable_count
        self.missing_since = None


@dataclass
class _NodeState:
    name: str
    first_received_at: float = math.inf
    sensors: dict[str, _SensorState] = field(default_factory=dict)
    upstream_outages: list[Outage] = field(default_factory=list)
    """The outages that the node itself reports, if it is a `chipnode fuse`."""


class OutageMonitor:
    """The current outages of a set of nodes and their sensors. Times are seconds on any monotonic clock.

    An outage ends only on evidence of recovery, so a restart does not clear it.

    Args:
        endpoints: The endpoints of the nodes to monitor.
        now: The start time, from which the nodes' timeouts run.
        open_outages: The outages that were open when a previous run ended.
        sensors: The sensors that a previous run had seen.
        finished_sensors: The `finished_sensors` of a previous run.
    """

    def __init__(
        self,
        endpoints: Iterable[str],
        now: float,
        open_outages: Iterable[Outage] = (),
        sensors: Iterable[SensorKey] = (),
        finished_sensors: Iterable[SensorKey] = (),
    ) -> None:
        self.finished_sensors = {*finished_sensors}
        """The sensors whose feeds have finished. They are not expected to reappear after a restart."""
        self._expected_sensors: dict[str, dict[str, _SensorState]] = {}
        for source, name in sensors:
            self._expected_sensors.setdefault(source, {})[name] = _SensorState()
        self._nodes = {endpoint: _NodeState(endpoint) for endpoint in endpoints}
        self._liveness = HealthMonitor(NODE_TIMEOUT_S, dict.fromkeys(self._nodes, now))
        self._unconfirmed_outages = list(open_outages)
        self._confirmation_deadline = now + GRACE_PERIOD_S

    def record_message(self, message: Message, endpoint: str, now: float) -> None:
        """Record a status or health `message` received from `endpoint` at `now`. Other types are ignored."""
        if not isinstance(message, (StatusMessage, HealthMessage)):
            return
        if (source := get_source_id(endpoint, message.node)) not in self._nodes and len(self._nodes) >= MAX_NODES:
            return
        if source != endpoint:
            self._nodes.pop(endpoint, None)
            self._liveness.remove(endpoint)
        node = self._nodes.setdefault(source, _NodeState(message.node))
        node.name = message.node
        node.first_received_at = min(node.first_received_at, now)
        self._liveness.record_heartbeat(source, now)
        node.sensors |= self._expected_sensors.pop(source, {})
        for outage in self._unconfirmed_outages:
            if outage.source == source and outage.sensor is not None:
                node.sensors[outage.sensor] = _SensorState(
                    outage_reason=outage.reason, is_unusable=outage.reason == "unusable"
                )
        self._unconfirmed_outages = [
            outage for outage in self._unconfirmed_outages if outage.source not in (source, endpoint)
        ]
        if isinstance(message, HealthMessage):
            for name in list(dict.fromkeys((*message.sensors, *node.sensors)))[:MAX_SENSORS]:
                if health := message.sensors.get(name):
                    self._set_finished((source, name), health.finished)
                if health or (source, name) not in self.finished_sensors:
                    node.sensors.setdefault(name, _SensorState()).update(health, now)
        elif message.outages is not None:
            for upstream_source, names in message.sensors.items():
                finished_names = {*message.finished_sensors.get(upstream_source, ())}
                for name in names:
                    self._set_finished((upstream_source, name), name in finished_names)
            node.upstream_outages = [*message.outages, *self._find_missing_upstream_sensors(message.sensors)]

    def get_sensors(self, now: float) -> dict[str, list[str]]:
        """Return the sensor names by source id, for the nodes first seen at least `GRACE_PERIOD_S` before `now`."""
        return {
            source: [*node.sensors]
            for source, node in self._nodes.items()
            if now - node.first_received_at >= GRACE_PERIOD_S
        }

    def get_node_names(self) -> dict[str, str]:
        """Return the name of each node by source id. A node that has never reported has its endpoint as its name."""
        return {source: node.name for source, node in self._nodes.items()}

    def get_finished_sensors(self) -> dict[str, list[str]]:
        """Return the names of `finished_sensors` by source id."""
        names_by_source: dict[str, list[str]] = {}
        for source, name in sorted(self.finished_sensors):
            names_by_source.setdefault(source, []).append(name)
        return names_by_source

    def get_outages(self, now: float) -> list[Outage]:
        """Return the outages that are open at `now`, including those reported by an upstream `chipnode fuse`."""
        if now > self._confirmation_deadline and not self._liveness.get_stale_peers(now):
            # Every node has reported, so the remaining outages belong to nodes that are no longer monitored.
            self._unconfirmed_outages = []
        outages = list(self._unconfirmed_outages)
        for source, node in self._nodes.items():
            if self._liveness.is_stale(source, now):
                outages.append(Outage(source, node.name, None, "silent"))
            outages += [
                Outage(source, node.name, name, sensor.outage_reason)
                for name, sensor in node.sensors.items()
                if sensor.outage_reason
            ]
            outages += node.upstream_outages
        return outages

    def _set_finished(self, sensor: SensorKey, is_finished: bool) -> None:
        if not is_finished:
            self.finished_sensors.discard(sensor)
        elif len(self.finished_sensors) < MAX_SENSORS:
            self.finished_sensors.add(sensor)

    def _find_missing_upstream_sensors(self, reported_sensors: dict[str, list[str]]) -> Iterator[Outage]:
        """Yield an outage for each sensor that `chipnode fuse` reported before a restart and no longer reports."""
        for source in reported_sensors.keys() - self._nodes.keys():
            expected_sensors = self._expected_sensors.setdefault(source, {})
            expected_sensors |= {name: _SensorState() for name in reported_sensors[source]}
            yield from (
                Outage(source, source, name, "silent")
                for name in sorted(expected_sensors.keys() - reported_sensors[source])
                if (source, name) not in self.finished_sensors
            )
