"""The sink of `detect --to`, which reports each sensor's objects, health and completion to a node."""

from collections import defaultdict
from collections.abc import Sequence

from chipnode.geometry.zones import GeometrySettings
from chipnode.pipeline.pipeline import DetectionSink, FrameDetections
from chipnode.pipeline.sensor_feed import SensorFeed
from chipnode.pipeline.statistics import FORMAT_OFFLINE_REASON, SensorStatistics, get_offline_reasons
from chipnode.recognition.bundle import Bundle
from chipnode.sources.base import FrameSource
from chipnode.transport.publisher import HEARTBEAT_INTERVAL_S, Publisher
from chipnode.utils.interval_timer import IntervalTimer

_UNREADABLE_OFFLINE_REASON = "unreadable"
"""The offline reason of a sensor whose files could not be read completely."""


class NodeSink(DetectionSink):
    """A sink that feeds a node. Each sensor gets a status every second, until its files have ended.

    A camera's tracks are left open when the process stops, so that its objects continue after a restart.

    Args:
        publisher: The connection to the node.
        bundle: The bundle that detects the objects.
        sources: The sources of the frames.
        statistics: The pipeline's totals by sensor, to which this sink adds its own.
        geometry: The sensors' zones, whose names each status reports.
    """

    def __init__(
        self,
        publisher: Publisher,
        bundle: Bundle,
        sources: Sequence[FrameSource],
        statistics: defaultdict[str, SensorStatistics],
        geometry: GeometrySettings | None = None,
    ) -> None:
        self._publisher = publisher
        self._modality = bundle.manifest.modality
        self._model_id = bundle.id
        self._statistics = statistics
        self._geometry = geometry or GeometrySettings()
        self._feeds: dict[str, SensorFeed] = {}
        self._active_sources = defaultdict[str, list[FrameSource]](list)
        """By sensor, the sources whose end has not been reported. Images that are passed as files share one."""
        for source in sources:
            self._active_sources[source.sensor].append(source)
        self._ended_sensors: set[str] = set()
        self._status_timer = IntervalTimer(HEARTBEAT_INTERVAL_S)

    def write_frame(self, result: FrameDetections) -> None:
        frame = result.frame
        feed = self._feeds.get(frame.sensor)
        if feed is None or feed.offline_reason:
            reason = frame.source.get_offline_reasons().get(frame.sensor)
            if feed is None or feed.offline_reason != reason:
                feed = self._report_status(frame.sensor, reason)
            if reason:
                # A frozen image may still show an object, which is no evidence that it is there.
                return
        if frame.source.fps:
            feed.send_video_frame(result)
        else:
            feed.send_still(result)

    def set_bundle(self, bundle: Bundle) -> None:
        self._model_id = bundle.id

    def tick(self, now: float) -> None:
        if self._status_timer.poll(now):
            self.report_ended_sources()
            self._report_active_sensors()

    def report_ended_sources(self) -> None:
        """Report each sensor whose files have all ended: as finished, or as offline if one was not fully used."""
        for sensor, sources in list(self._active_sources.items()):
            if not all(source.ended for source in sources):
                continue
            reason = FORMAT_OFFLINE_REASON if self._statistics[sensor].rejected_frame_count else None
            if any(source.problem for source in sources):
                reason = _UNREADABLE_OFFLINE_REASON
            feed = self._report_status(sensor, reason)
            if reason is None:
                feed.finish()
            del self._active_sources[sensor]
            del self._feeds[sensor]
            self._ended_sensors.add(sensor)

    def _report_active_sensors(self) -> None:
        live_sources = [source for sources in self._active_sources.values() for source in sources if source.is_live]
        reasons = get_offline_reasons(live_sources, self._statistics)
        cameras = {source.sensor for source in live_sources if source.is_single}
        for sensor in {*self._feeds, *cameras, *reasons} - self._ended_sensors:
            feed = self._report_status(sensor, reasons.get(sensor))
            if sensor in cameras:
                feed.report_startup()
            if not (sensor in reasons or sensor in cameras or self._statistics[sensor].frame_count):
                # This name was a placeholder for an imagezmq endpoint until its first sender connected.
                feed.finish()
                del self._feeds[sensor]

    def _report_status(self, sensor: str, offline_reason: str | None) -> SensorFeed:
        """Send the status of `sensor`, and return its feed, which is created if necessary."""
        if sensor not in self._feeds:
            zones = self._geometry.select_sensor(sensor).zone_names
            self._feeds[sensor] = SensorFeed(self._publisher, sensor, self._modality, self._statistics[sensor], zones)
        self._feeds[sensor].report_status(offline_reason, self._model_id)
        return self._feeds[sensor]
