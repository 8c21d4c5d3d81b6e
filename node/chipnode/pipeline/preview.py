"""The sink of `detect --publish`: a status, and each camera's latest frame, for a console."""

import time
from collections.abc import Sequence
from itertools import zip_longest

import cv2

from chipnode.imaging.display import make_frame_thumbnail
from chipnode.monitoring.status import StatusPublisher
from chipnode.pipeline.pipeline import DetectionSink, FrameDetections
from chipnode.protocol.messages import FRAME_TOPIC, FrameBox, FrameMessage, FrameZone, build_topic, encode_message
from chipnode.recognition.bundle import Bundle
from chipnode.sources.base import FrameSource, sum_counts
from chipnode.sources.imagezmq import ImagezmqSource
from chipnode.transport.publisher_socket import PublisherSocket
from chipnode.utils.interval_timer import IntervalTimer

_PREVIEW_SIDE = 640
"""The maximum length of a published frame's longer side, in pixels."""
_PREVIEW_INTERVAL_S = 0.5


class PreviewSink(DetectionSink):
    """A sink that publishes a status every second and, while a consumer subscribes to them, the latest frames.

    Args:
        output: The socket to publish on.
        name: The `node` of the status messages.
        model_id: The bundle's id.
        sources: The sources whose counts and problems the status reports.
        needs_labels: Whether the boxes are labelled here, because no node receives their chips.
    """

    def __init__(
        self, output: PublisherSocket, name: str, model_id: str, sources: Sequence[FrameSource], *, needs_labels: bool
    ) -> None:
        self.needs_labels = needs_labels
        self._output = output
        self._model_id = model_id
        self._sources = sources
        self._status = StatusPublisher(output, name, time.monotonic(), publish_on_subscribe=False)
        self._latest_results: dict[str, FrameDetections] = {}
        self._preview_timer = IntervalTimer(_PREVIEW_INTERVAL_S)

    def write_frame(self, result: FrameDetections) -> None:
        if self._output.has_explicit_subscriber(FRAME_TOPIC):
            self._latest_results[result.frame.sensor] = result

    def set_bundle(self, bundle: Bundle) -> None:
        self._model_id = bundle.id

    def tick(self, now: float) -> None:
        self._output.read_subscriptions()
        if self._preview_timer.poll(now):
            while self._latest_results:
                sensor, result = self._latest_results.popitem()
                message = _build_message(result, self.needs_labels)
                self._output.try_send(build_topic(FRAME_TOPIC, sensor), encode_message(message))
        if self._status.poll(now):
            problems = [source.problem for source in self._sources if source.problem]
            self._status.publish(
                now,
                models=[self._model_id],
                counts=sum_counts(self._sources),
                problems=problems,
                cameras=self._get_camera_states(),
            )

    def _get_camera_states(self) -> dict[str, str | None]:
        """Return the `cameras` of the status. Several files may share a sensor, which has finished once all have."""
        states: dict[str, str | None] = {source.sensor: "finished" for source in self._sources if source.ended}
        for source in self._sources:
            # An imagezmq source's senders name their sensors, so those are known only from frames and outages.
            if not (source.ended or isinstance(source, ImagezmqSource)):
                states[source.sensor] = None
            states |= source.get_offline_reasons()
        return states


def _build_message(result: FrameDetections, has_labels: bool) -> FrameMessage:
    labels = [classified.label for classified in result.classified] if has_labels else []
    frame = result.frame
    tolerance = max(frame.pixels.shape) / _PREVIEW_SIDE / 2
    return FrameMessage(
        sensor=frame.sensor,
        time_ns=frame.time_ns,
        width=frame.pixels.shape[1],
        height=frame.pixels.shape[0],
        picture=cv2.imencode(".jpg", make_frame_thumbnail(frame.pixels, _PREVIEW_SIDE))[1].tobytes(),
        boxes=[
            FrameBox(detection.box, detection.track, label)
            for detection, label in zip_longest(result.detections, labels)
        ],
        has_labels=has_labels,
        zones=[FrameZone(name, polygon.compute_rings(tolerance)) for name, polygon in result.geometry.zones],
        ignored=[polygon.compute_rings(tolerance) for polygon in result.geometry.ignored],
    )
