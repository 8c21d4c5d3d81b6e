"""The sink of `detect --http`: Prometheus metrics for each stage, by sensor."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from prometheus_client.core import GaugeMetricFamily, Metric

from chipnode.pipeline.pipeline import DetectionSink
from chipnode.pipeline.statistics import SensorStatistics, get_offline_reasons
from chipnode.sources.base import FrameSource
from chipnode.web.metrics import MetricsServer, build_counter

_COUNTERS = (
    ("frames", "Frames processed", "frame_count"),
    ("rejected_frames", "Frames that are not in the bundle's format", "rejected_frame_count"),
    ("candidates", "Boxes from the detector, in key frames and still images", "candidates.total"),
    ("tracks", "Tracks confirmed", "candidates.tracks"),
    ("detections", "Boxes reported, in all frames", "detection_count"),
    ("sent_chips", "Chips sent to a node", "sent_chip_count"),
    ("snapshots", "Snapshots sent to a node", "snapshot_count"),
)
"""Each counter's name, its help text, and its attribute of `SensorStatistics`."""
_COUNTERS_BY_REASON = (
    (
        "rejected_candidates",
        "Boxes from the detector that were not reported",
        {reason: f"candidates.{reason}" for reason in ("ignored", "low_score", "unconfirmed")},
    ),
    (
        "dropped",
        "Detections beyond a limit, and chips that no node was ready for",
        {"limit": "candidates.over_limit", "no_node": "unsent_chip_count"},
    ),
)
"""The same, with one attribute for each `reason`."""
_SOURCE_COUNTERS = {"skipped": "Live frames skipped while the detector was busy", "damaged": "Frames lost or damaged"}
"""The help text for keys of `FrameSource.counts`."""


class MetricsSink(DetectionSink):
    """A sink that serves `/metrics` and `/healthz`. It adds no cost to a frame, as the totals are read at each scrape.

    Args:
        address: The `[HOST:]PORT` to listen on.
        host_names: Additional names to accept in the `Host` header.
        sources: The sources of the frames.
        statistics: The pipeline's totals by sensor.

    Raises:
        ChipnodeError: `address` is invalid or cannot be bound.
    """

    def __init__(
        self,
        address: str,
        host_names: Sequence[str],
        sources: Sequence[FrameSource],
        statistics: Mapping[str, SensorStatistics],
    ) -> None:
        self._sources = sources
        self._statistics = statistics
        self._last_tick_at = time.monotonic()
        self._server = MetricsServer(self, self._get_stall_s, address, host_names)
        self.url = self._server.url

    def tick(self, now: float) -> None:
        self._last_tick_at = now

    def close(self) -> None:
        self._server.close()

    def collect(self) -> Iterator[Metric]:
        """Yield the metric families. `prometheus_client` calls this at each scrape."""
        # A camera that has never sent a frame still has its series, at zero.
        statistics = {source.sensor: SensorStatistics() for source in self._sources if source.is_single}
        statistics |= self._statistics
        for name, help_text, attribute in _COUNTERS:
            counts = {(sensor,): attrgetter(attribute)(totals) for sensor, totals in statistics.items()}
            yield build_counter(f"detect_{name}", help_text, ["sensor"], counts)
        for name, help_text, attributes in _COUNTERS_BY_REASON:
            counts_by_reason = {
                (sensor, reason): attrgetter(attribute)(totals)
                for sensor, totals in statistics.items()
                for reason, attribute in attributes.items()
            }
            yield build_counter(f"detect_{name}", help_text, ["sensor", "reason"], counts_by_reason)
        for key, help_text in _SOURCE_COUNTERS.items():
            source_counts = Counter[tuple[str]]()
            for source in self._sources:
                source_counts[(source.sensor,)] += source.counts[key]
            yield build_counter(f"detect_{key}_frames", help_text, ["sensor"], source_counts)
        reasons = get_offline_reasons(self._sources, statistics)
        offline_gauge = GaugeMetricFamily(
            "chipnode_detect_offline", "1 while the sensor is offline, with the reason", labels=["sensor", "reason"]
        )
        for sensor in statistics | reasons:
            offline_gauge.add_metric([sensor, reasons.get(sensor, "")], sensor in reasons)
        yield offline_gauge

    def _get_stall_s(self) -> float:
        # In a job on files, one large scene may take minutes.
        has_camera = any(source.is_live for source in self._sources)
        return time.monotonic() - self._last_tick_at if has_camera else 0.0
