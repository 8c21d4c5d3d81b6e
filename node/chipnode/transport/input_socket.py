"""The sockets on which a node receives chips."""

import contextlib
import time
from collections.abc import Sequence
from urllib.parse import unquote

import zmq

from chipnode.monitoring.queueing_delay import SocketWaitEstimator
from chipnode.protocol import validation
from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import CHIP_TOPIC
from chipnode.protocol.sensor_filter import SensorFilter
from chipnode.protocol.validation import InvalidMessageError
from chipnode.transport.sockets import HEARTBEAT_OPTIONS, NOWAIT, Endpoint, SocketFactory, get_bound_address

SUB_HIGH_WATER_MARK = 128
"""ZeroMQ's high-water mark per connection. A lower value would limit the batch size for single-chip messages."""

PULL_HIGH_WATER_MARK = 32
"""ZeroMQ's high-water mark for a PULL socket. It is small, as a lossless node lets the buffer fill."""

LARGE_MESSAGE_BYTES = 512 << 10
"""ZeroMQ counts messages and not bytes, so messages above this size must not be left to fill its buffer."""

MAX_FRAME_BYTES = 2 * validation.MAX_MESSAGE_BYTES
"""The frame size above which ZeroMQ disconnects the peer. Up to this size, the node can publish a rejection."""

_CONNECT_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_CONNECTED


class InputSocket:
    """A socket that receives chip messages. An adapter for another format overrides `decode`.

    Args:
        sockets: The factory that opens and owns the socket.
        endpoint: The endpoint to bind or connect to.
        socket_type: The ZeroMQ socket type.
        sensors: The `SensorFilter` patterns that a SUB socket subscribes to. If empty, it subscribes to everything.
        lossless: Whether the node may stop reading to apply backpressure. This disables ZeroMQ heartbeats.
    """

    def __init__(
        self,
        sockets: SocketFactory,
        endpoint: Endpoint,
        socket_type: int = zmq.SUB,
        sensors: Sequence[str] = (),
        *,
        lossless: bool = False,
    ) -> None:
        self._endpoint = endpoint
        self.socket = sockets.open(
            socket_type,
            endpoint,
            events=0 if endpoint.binds else _CONNECT_EVENTS,
            rcvhwm=PULL_HIGH_WATER_MARK if socket_type == zmq.PULL else SUB_HIGH_WATER_MARK,
            maxmsgsize=MAX_FRAME_BYTES,
            **({} if lossless or endpoint.binds else HEARTBEAT_OPTIONS),
        )
        self.address = get_bound_address(self.socket)
        self._receive_frame = self.socket.recv
        if socket_type == zmq.SUB:
            for prefix in SensorFilter(sensors).get_topic_prefixes():
                self.socket.subscribe(prefix)
        self.wait_estimator = SocketWaitEstimator(time.monotonic())
        self.last_message_bytes = 0
        """The size of the last frame of the most recently read message."""
        self.reads_since_large = SUB_HIGH_WATER_MARK
        """The number of messages read since the last one larger than `LARGE_MESSAGE_BYTES`."""
        self._monitor = None if endpoint.binds else self.socket.get_monitor_socket()
        self._disconnected_ticks: int | None = None
        self._connection_count = 0

    def read_messages(self) -> Sequence[ChipMessage]:
        """Read one ZeroMQ message without blocking, and return the chip messages in it.

        Raises:
            zmq.Again: No message is queued.
            InvalidMessageError: The message cannot be decoded.
        """
        frames = [frame := self._receive_frame(NOWAIT, False)]
        while frame.more:
            frames.append(frame := self._receive_frame(NOWAIT, False))
        self.last_message_bytes = size_bytes = len(frame)
        self.reads_since_large = 0 if size_bytes > LARGE_MESSAGE_BYTES else self.reads_since_large + 1
        return self.decode(frames)

    def decode(self, frames: list[zmq.Frame]) -> Sequence[ChipMessage]:
        """Return the chip messages in `frames`, or none if the topic is not a chip topic.

        Raises:
            InvalidMessageError: The frame count is not 2, or the payload cannot be decoded.
        """
        topic = frames[0].bytes
        if len(frames) > 1 and not topic.startswith(b"chip"):
            return ()
        try:
            if len(frames) != 2:
                raise InvalidMessageError("malformed", f"the message has {len(frames)} frames; expected 2")
            return (validation.decode_chip_message(memoryview(frames[1])),)  # type: ignore[arg-type]
        except InvalidMessageError as error:
            if not error.message.sensor and topic.startswith(CHIP_TOPIC):
                error.message.sensor = unquote(
                    topic[len(CHIP_TOPIC) :][: validation.MAX_NAME_LENGTH].removesuffix(b"/")
                )
            raise

    def count_connections(self) -> int:
        """Process pending monitor events, and return the number of times that the socket has connected to its feed."""
        while self._monitor and self._monitor.poll(0):
            event = int.from_bytes(self._monitor.recv_multipart()[0][:2], "little")
            self._disconnected_ticks = 0 if event == zmq.EVENT_DISCONNECTED else None
            self._connection_count += event == zmq.EVENT_CONNECTED
        return self._connection_count

    def tick(self) -> None:
        """Reconnect if ZeroMQ has stopped retrying, as it does after a frame larger than `MAX_FRAME_BYTES`."""
        self.count_connections()
        # Wait one tick for ZeroMQ to report its own retry, because `disconnect` discards unread messages.
        if self._disconnected_ticks is not None and not self.socket.poll(0):
            self._disconnected_ticks += 1
            if self._disconnected_ticks > 1:
                self._disconnected_ticks = None
                with contextlib.suppress(zmq.ZMQError):
                    self.socket.disconnect(self._endpoint.address)
                self.socket.connect(self._endpoint.address)
