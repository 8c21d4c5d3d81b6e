"""The Prometheus metrics of a node."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from chipnode.recognition.decision import OUTCOMES
from chipnode.server.decision_publisher import Observer
from chipnode.server.node import Node
from chipnode.server.observers.status import StatusObserver
from chipnode.web.metrics import MetricsServer, build_counter


class MetricsObserver(Observer):
    """A node's HTTP server. Its thread reads the node's counters at each scrape, which adds no per-chip cost.

    Args:
        node: The node to report on.
        status_observer: Provides the per-sensor metrics.
        address: The `[HOST:]PORT` to listen on.
        host_names: Additional names to accept in the `Host` header.

    Raises:
        ChipnodeError: `address` is invalid or cannot be bound.
    """

    def __init__(
        self, node: Node, status_observer: StatusObserver, address: str, host_names: Sequence[str] = ()
    ) -> None:
        self._node = node
        self._status_observer = status_observer
        self._server = MetricsServer(self, lambda: node.clock() - node.last_tick_at, address, host_names)
        self.url = self._server.url

    def close(self) -> None:
        """Stop the HTTP server."""
        self._server.close()

    def collect(self) -> Iterator[Metric]:
        """Yield the node's metric families. `prometheus_client` calls this at each scrape."""
        node = self._node
        counters = self._node.counters
        health = self._status_observer.build_health_message(node.clock())
        counts_by_sensor = {"": counters.unnamed_sensor.counts} | {
            name: sensor.counts for name, sensor in health.sensors.items()
        }
        yield build_counter(
            "chips",
            "Chips with a published decision",
            ("sensor", "outcome"),
            {
                (name, outcome): outcome_counts[outcome]
                for name, outcome_counts in counts_by_sensor.items()
                for outcome in OUTCOMES
            },
        )
        lost_counts = {(name,): sensor.counts["lost"] for name, sensor in health.sensors.items()}
        yield build_counter("lost", "Chips that were sent but lost before a decision", ("sensor",), lost_counts)
        yield CounterMetricFamily("chipnode_unrecorded", "Chips omitted from the recording", counters.unrecorded_count)
        reason_counts = {(reason,): count for reason, count in dict(counters.reasons).items()}
        yield build_counter("reasons", "Chips not recognized, by reason", ("reason",), reason_counts)
        exit_counts = {
            (model_id, str(level)): count
            for model_id, level_counts in health.exits.items()
            for level, count in enumerate(level_counts, start=1)
        }
        yield build_counter("exits", "Chips that exited the cascade at each level", ("model", "level"), exit_counts)

        silence_gauge = GaugeMetricFamily(
            "chipnode_silent_seconds", "Time since the sensor's last message", labels=["sensor"]
        )
        for name, sensor in health.sensors.items():
            silence_gauge.add_metric([name], sensor.silent_s)
        yield silence_gauge
        yield GaugeMetricFamily("chipnode_queue_chips", "Chips in the queue", health.waiting)
        yield GaugeMetricFamily("chipnode_problems", "Problems listed in the status message", len(node.problems))
        yield GaugeMetricFamily("chipnode_budget_seconds", "The default latency budget", node.budget_s)
        bucket_bounds = [*(str(edge_ms / 1000) for edge_ms in health.latency_edges_ms), "+Inf"]
        yield HistogramMetricFamily(
            "chipnode_latency_seconds",
            "Latency from arrival to decision",
            buckets=list(zip(bucket_bounds, accumulate(health.latency_counts), strict=True)),
            sum_value=counters.latency_sum_ms / 1000,
        )
