"""Node observers that write every decided chip to disk, or republish it for an external recorder."""

import logging
import time
from collections.abc import Iterator
from typing import override

from chipnode.detection.storage import has_detector
from chipnode.protocol.messages import CHIP_TOPIC, build_topic, encode_message
from chipnode.recognition.batch import MAX_BATCH_CHIPS
from chipnode.recognition.recognizer import Recognizer
from chipnode.recording.background_writer import BackgroundWriter, LossAlarm
from chipnode.recording.entry import BundleSummary, RecordingEntry
from chipnode.recording.writer import EncodedEntry, RotatingMcapWriter
from chipnode.server.decision_publisher import DecisionBatch, Observer
from chipnode.server.node import Node
from chipnode.transport.publisher_socket import PublisherSocket
from chipnode.transport.sockets import Endpoint, SocketFactory

log = logging.getLogger(__name__)

REPUBLISH_HIGH_WATER_MARK = 1024
"""ZeroMQ's high-water mark per consumer of republished chips. It is small, because each message holds pixels."""
MAX_UNSENT_BYTES = 96 << 20
"""The backlog limit for the consumers of republished chips. It exceeds the maximum message size."""


class UnixClock:
    """A converter from monotonic time to Unix time. It follows only steps of over 1 s, so jitter reorders nothing."""

    def __init__(self) -> None:
        self._offset_ns = 0

    def to_unix_ns(self, monotonic_s: float) -> int:
        """Convert `monotonic_s`, a value of `time.monotonic`, to Unix nanoseconds."""
        offset_ns = time.time_ns() - time.monotonic_ns()
        if abs(offset_ns - self._offset_ns) > 1e9:
            self._offset_ns = offset_ns
        return round(monotonic_s * 1e9) + self._offset_ns


class RecordingObserver(Observer):
    """An observer that records each decided chip, and reports unrecorded chips in the node's status.

    Args:
        node: The node whose counters and problems it updates.
        writer: The recording's writer, which it uses from a background thread.
    """

    def __init__(self, node: Node, writer: RotatingMcapWriter) -> None:
        self._node = node
        self._writer = BackgroundWriter(writer)
        self._clock = UnixClock()
        self._alarm = LossAlarm(self._writer)

    @override
    def on_decisions(self, batch: DecisionBatch) -> None:
        for entry in _iter_entries(batch, self._clock):
            # Check capacity before encoding, which copies the pixels. Under overload, that is slower than receiving
            # them, so the input queue would grow.
            if self._writer.has_capacity(len(entry.data or b"")):
                self._writer.enqueue(EncodedEntry.from_entry(entry))
            else:
                self._writer.count_dropped(entry.chip_count)

    @override
    def tick(self, now: float) -> None:
        self._node.counters.unrecorded_count = self._writer.unrecorded_count
        if self._alarm.is_raised(now):
            self._node.problems["record"] = self._writer.problem
        else:
            self._node.problems.pop("record", None)

    @override
    def close(self) -> None:
        self._writer.close()
        self.tick(self._node.clock())
        log.info("recorded %d chips; unrecorded %d", self._writer.recorded_count, self._writer.unrecorded_count)


class RepublishingObserver(Observer):
    """An observer that publishes each decided chip on a separate socket, so that pixels never delay decisions.

    Args:
        sockets: The factory that opens and owns the socket.
        endpoint: The `--republish` endpoint.
    """

    def __init__(self, sockets: SocketFactory, endpoint: Endpoint) -> None:
        self.output = PublisherSocket(sockets, endpoint, MAX_UNSENT_BYTES, sndhwm=REPUBLISH_HIGH_WATER_MARK)
        self._clock = UnixClock()

    @override
    def on_decisions(self, batch: DecisionBatch) -> None:
        self.output.read_subscriptions()
        if self.output.subscriptions:
            self.output.publish(
                (build_topic(CHIP_TOPIC, entry.sensor), encode_message(entry))
                for entry in _iter_entries(batch, self._clock)
            )

    @override
    def tick(self, now: float) -> None:
        self.output.read_subscriptions()


def _iter_entries(batch: DecisionBatch, clock: UnixClock) -> Iterator[RecordingEntry]:
    """Yield the entries for `batch`. Split a large request, so that its decisions stay within `MAX_HEADER_BYTES`."""
    bundle = _summarize_bundle(batch.recognizer) if batch.recognizer else None
    for request, decisions in batch.iter_by_request():
        arrival_ns = clock.to_unix_ns(request.arrival)
        for start in range(0, request.chip_count, MAX_BATCH_CHIPS):
            stop = min(start + MAX_BATCH_CHIPS, request.chip_count)
            message = (
                request.message if stop - start == request.chip_count else request.message.slice_chips(start, stop)
            )
            yield RecordingEntry.from_message(message, arrival_ns, decisions[start:stop], bundle)


def _summarize_bundle(recognizer: Recognizer) -> BundleSummary:
    manifest = recognizer.manifest
    classes = manifest.classes
    if manifest.background:
        classes = tuple(name for name in classes if name != manifest.background)
    return BundleSummary(manifest.modality, classes, manifest.scale, has_detector(recognizer.bundle))
