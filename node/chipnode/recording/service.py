"""The standalone recorder, which records feeds, or nodes that republish their chips."""

import logging
import time
from collections.abc import Sequence

import zmq

from chipnode.monitoring.counters import NodeCounters
from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import DECISION_TOPIC, STATUS_TOPIC
from chipnode.protocol.validation import InvalidMessageError, validate_chip_message
from chipnode.recording.background_writer import BackgroundWriter, LossAlarm
from chipnode.recording.entry import RecordingEntry, decode_entry
from chipnode.recording.observers import UnixClock
from chipnode.recording.writer import EncodedEntry
from chipnode.server.node import SHUTDOWN_GRACE_S, TICK_INTERVAL_S
from chipnode.transport.input_socket import InputSocket
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)


class EntryInput(InputSocket):
    """An input that returns a `RecordingEntry` for a republished chip, and a `ChipMessage` for a feed's chip."""

    def decode(self, frames: list[zmq.Frame]) -> Sequence[ChipMessage]:
        """Return the entry or the chip message in `frames`.

        Raises:
            InvalidMessageError: The message cannot be decoded.
            ChipnodeError: The peer is a node's `--publish` endpoint, which sends no chips.
        """
        if frames[0].bytes.startswith((STATUS_TOPIC, DECISION_TOPIC)):
            raise ChipnodeError(
                f"{self.address} publishes decisions, not chips; start the node with --republish EP, and connect there"
            )
        messages = super().decode(frames)
        try:
            if messages and (entry := decode_entry(frames[1].buffer)).decisions:
                return (entry,)
        except ValueError:
            pass  # If the chip message itself is invalid, `_record_message` reports the cause.
        return messages


class RecorderService:
    """The main loop of `chipnode record`: it reads the inputs, counts losses, and queues entries for writing.

    Args:
        inputs: The sockets to read.
        writer: The queue for the entries. The caller closes it.
    """

    def __init__(self, inputs: Sequence[EntryInput], writer: BackgroundWriter) -> None:
        self.stopping = False
        self.invalid_count = 0
        self._inputs = inputs
        self._writer = writer
        self._counters = NodeCounters()
        self._clock = UnixClock()

    @property
    def lost_count(self) -> int:
        """The number of chips that were sent but not received, from gaps in their sequence numbers."""
        return self._counters.get_totals()["lost"]

    def run(self) -> None:
        """Record until `stopping` is set, as a signal handler may do."""
        poller = zmq.Poller()
        alarm = LossAlarm(self._writer)
        for input_socket in self._inputs:
            poller.register(input_socket.socket, zmq.POLLIN)
        while not self.stopping:
            poller.poll(int(TICK_INTERVAL_S * 1000))
            self._read_inputs(TICK_INTERVAL_S)
            alarm.is_raised(time.monotonic())  # It logs the cause of a new loss.
            for input_socket in self._inputs:
                input_socket.tick()
        self._read_inputs(SHUTDOWN_GRACE_S)

    def _read_inputs(self, max_duration_s: float) -> None:
        inputs = self._inputs
        deadline = time.monotonic() + max_duration_s
        while inputs and (now := time.monotonic()) < deadline:
            inputs = [input_socket for input_socket in inputs if self._read_message(input_socket, now)]

    def _read_message(self, input_socket: InputSocket, now: float) -> bool:
        try:
            for message in input_socket.read_messages():
                self._record_message(message, now)
        except zmq.Again:
            return False
        except InvalidMessageError as error:
            if not self.invalid_count:
                log.warning("skipping an invalid chip message: %s", error)
            self.invalid_count += error.message.chip_count
            self._counters.record_message(error.message, now)
        return True

    def _record_message(self, message: ChipMessage, now: float) -> None:
        if isinstance(message, RecordingEntry):
            # An overloaded node decides out of order, so losses are counted by `decision_seq`, not `seq`.
            first_decision = message.decisions[0]
            sensor = self._counters.get_or_create_sensor(f"{first_decision.node}/{first_decision.sensor}", now)
            sensor.add_lost(sensor.streams.count_missing(None, first_decision.decision_seq, message.chip_count, now))
            self._writer.enqueue(EncodedEntry.from_entry(message))
            return
        validate_chip_message(message)
        self._counters.record_message(message, now)
        if message.data is not None:
            self._writer.enqueue(
                EncodedEntry.from_entry(RecordingEntry.from_message(message, self._clock.to_unix_ns(now)))
            )
