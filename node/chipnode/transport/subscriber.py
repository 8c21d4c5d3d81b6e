"""`Subscriber`, the client that receives decisions and other messages from nodes."""

import itertools
import logging
import math
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import zmq

from chipnode.protocol.checkpoints import CHECKPOINT, DRAIN_STEP, format_checkpoint_topic, is_lossless_prefix
from chipnode.protocol.messages import (
    DECISION_TOPIC,
    STATUS_TOPIC,
    DecisionMessage,
    Message,
    StatusMessage,
    TrackMessage,
    decode_message,
)
from chipnode.protocol.sequence import add_sequence_gap
from chipnode.transport.sockets import DEFAULT_PUBLISH_ENDPOINT, NOWAIT, Endpoint, Socket, SocketFactory
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

_READS_PER_POLL = 32
"""The maximum number of reads from each ready socket per poll. A poll costs as much as a read."""
_KERNEL_BUFFER_BYTES = 128 << 10
"""The socket's receive buffer. It is small, as the decisions in it are lost if this program dies."""
_DRAIN_TIMEOUT_S = 3.0
"""How long `drain` waits for messages, in total. The time that its caller spends on them does not count."""
_ACKNOWLEDGE_LINGER_MS = 1000
"""How long closing waits for the last acknowledgement to be sent."""


class Subscriber:
    """A consumer of one or more nodes. Iterating over it yields messages indefinitely.

    Example:
        >>> with Subscriber("tcp://127.0.0.1:5556") as subscriber:
        ...     for decision in subscriber:
        ...         print(decision.sensor, decision.label)

    Args:
        *endpoints: The nodes' `--publish` endpoints. The default is `tcp://127.0.0.1:5556`.
        topics: The topic prefixes to receive, such as `decision/radar-1/`, `track/` or `status/`.
        buffer: The maximum number of unread messages per node that are queued in this process; 0 is unlimited. They are
            lost if the process dies, so by default the rest are queued at the node.
        keys: The CURVE key directory, or `None` for no encryption.
        insecure: The endpoints that are exempt from CURVE.

    Raises:
        ChipnodeError: An endpoint or `keys` is invalid, or a socket cannot be opened.
    """

    def __init__(
        self,
        *endpoints: str,
        topics: Sequence[bytes | str] = (DECISION_TOPIC,),
        buffer: int = 1000,
        keys: str | Path | None = None,
        insecure: Sequence[str] = (),
    ) -> None:
        self.missed = 0
        """The number of published decisions that were never received, such as while this process stalled."""
        self.statuses: dict[str, StatusMessage] = {}
        """Each node's latest status."""
        self.endpoint = ""
        """The endpoint, as it was given, that the latest message came from."""
        self._topics = tuple(topic.encode() if isinstance(topic, str) else topic for topic in topics)
        self._next_decision_seq: dict[tuple[str, bytes], int] = {}
        self._buffered_messages: list[Message] = []
        self._sockets = SocketFactory(keys, insecure)
        self._poller = zmq.Poller()
        self._endpoints = endpoints or (DEFAULT_PUBLISH_ENDPOINT,)
        self._endpoint_by_socket: dict[zmq.Socket[bytes], str] = {}
        self._consumer_id = secrets.token_hex(8).encode()
        self._steps = (b"%d" % step for step in itertools.count())
        self._checkpoint_topics: dict[Socket, bytes] = {}
        """The current checkpoint request on each socket."""
        self._lossless_sockets: set[Socket] = set()
        """The sockets whose node has replied to a checkpoint request, as only a lossless node does."""
        self._unacknowledged_sockets: set[Socket] = set()
        """The sockets on which the reply to the current request has been read."""
        for endpoint_text in self._endpoints:
            endpoint = Endpoint.parse(endpoint_text, binds=False)
            socket = self._sockets.open(zmq.SUB, endpoint, rcvhwm=buffer, **self._get_socket_options(endpoint))
            if any(map(is_lossless_prefix, self._topics)):
                self._request_checkpoint(socket, next(self._steps))
            for prefix in dict.fromkeys((*self._topics, STATUS_TOPIC)):
                socket.subscribe(prefix)
            self._poller.register(socket, zmq.POLLIN)
            self._endpoint_by_socket[socket] = endpoint_text
        self._ready_sockets: list[zmq.Socket[bytes]] = []
        self._responding_sockets: set[zmq.Socket[bytes]] = set()

    def wait_for_nodes(self, timeout_s: float = 10.0) -> Self:
        """Block until every endpoint has sent a message, and return `self`. All later decisions are then subscribed to.

        Raises:
            ChipnodeError: An endpoint sent nothing within `timeout_s`.
        """
        deadline = time.monotonic() + timeout_s
        while len(self._responding_sockets) < len(self._endpoints):
            if not self._poll_until(deadline):
                raise ChipnodeError(
                    f"no node responded at {', '.join(self._endpoints)} within {timeout_s:g} s; "
                    "start one with `chipnode serve`, and check the endpoint and the keys"
                )
            if message := self._read_message():
                self._buffered_messages.append(message)
        return self

    def set_subscribed(self, prefix: bytes, subscribed: bool) -> None:
        """Subscribe to `prefix` if `subscribed` is true, and otherwise unsubscribe. The call is idempotent."""
        if subscribed != (prefix in self._topics):
            self._topics = tuple({*self._topics} ^ {prefix})
            for socket in self._endpoint_by_socket:
                (socket.subscribe if subscribed else socket.unsubscribe)(prefix)

    def receive(self, timeout_s: float = math.inf) -> Message | None:
        """Return the next message, or `None` if none arrives within `timeout_s`."""
        if self._buffered_messages:
            return self._buffered_messages.pop(0)
        deadline = time.monotonic() + timeout_s
        while self._poll_until(deadline):
            if message := self._read_message():
                return message
        return None

    def receive_pending(self, max_count: int) -> Iterator[Message]:
        """Yield the messages that have already arrived, without blocking.

        Args:
            max_count: The maximum number of reads, including those of messages that are skipped.
        """
        for _ in range(max_count):
            if not (self._buffered_messages or self._poll_until(0)):
                return
            if message := self._buffered_messages.pop(0) if self._buffered_messages else self._read_message():
                yield message

    def __iter__(self) -> Iterator[Message]:
        return iter(self.receive, None)

    def drain(self) -> Iterator[Message]:
        """Pause each lossless node, yield the messages that it has already sent, and close.

        A node keeps the rest for its next consumer. Nodes without `--pull` are not waited for.

        Yields:
            The remaining messages. They are acknowledged once the iterator is exhausted.
        """
        while self._buffered_messages:
            yield self._buffered_messages.pop(0)
        for socket in self._endpoint_by_socket.keys() - self._lossless_sockets:
            self._poller.unregister(socket)
        self._ready_sockets.clear()
        self._unacknowledged_sockets.clear()
        for socket in self._lossless_sockets:
            self._request_checkpoint(socket, DRAIN_STEP)
        timeout_s = _DRAIN_TIMEOUT_S
        while self._lossless_sockets - self._unacknowledged_sockets and timeout_s > 0:
            started_at = time.monotonic()
            is_ready = self._poll_sockets(timeout_s)
            timeout_s -= time.monotonic() - started_at
            if is_ready and (message := self._read_message()):
                yield message
        for socket in self._unacknowledged_sockets:
            socket.linger = _ACKNOWLEDGE_LINGER_MS
        self._acknowledge_checkpoints()
        self._disconnect()

    def close(self) -> None:
        """Disconnect. A lossless node reports a loss if decisions or tracks were unread: see `drain`."""
        try:
            for message in self.drain() if self._lossless_sockets else ():
                if isinstance(message, (DecisionMessage, TrackMessage)):
                    break
        finally:
            self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # After an exception the last message may be unprocessed, so it is not acknowledged.
        if error_type:
            self._disconnect()
        else:
            self.close()

    def _disconnect(self) -> None:
        self._lossless_sockets.clear()
        self._sockets.close()

    def _request_checkpoint(self, socket: Socket, step: bytes) -> None:
        previous_topic = self._checkpoint_topics.get(socket)
        self._checkpoint_topics[socket] = format_checkpoint_topic(self._consumer_id, step)
        socket.subscribe(self._checkpoint_topics[socket])
        if previous_topic:
            socket.unsubscribe(previous_topic)

    def _acknowledge_checkpoints(self) -> None:
        while self._unacknowledged_sockets:
            self._request_checkpoint(self._unacknowledged_sockets.pop(), next(self._steps))

    def _poll_until(self, deadline: float) -> bool:
        if self._ready_sockets:
            return True
        timeout_s = deadline - time.monotonic()
        # Acknowledge only before blocking. Data sent to a node that has exited resets the connection, which
        # discards what is still unread.
        if self._unacknowledged_sockets and timeout_s > 0 and not self._poll_sockets(0):
            self._acknowledge_checkpoints()
        return self._poll_sockets(timeout_s)

    def _poll_sockets(self, timeout_s: float) -> bool:
        if not self._ready_sockets:
            timeout_ms = None if timeout_s == math.inf else max(math.ceil(timeout_s * 1000), 0)
            self._ready_sockets = [socket for socket, _ in self._poller.poll(timeout_ms)] * _READS_PER_POLL
        return bool(self._ready_sockets)

    def _get_socket_options(self, endpoint: Endpoint) -> dict[str, int]:
        """Return the ZeroMQ options for the socket at `endpoint`."""
        # TCP keepalive detects a dead connection. ZeroMQ's heartbeats would also drop one whose reader has paused.
        return {"rcvbuf": _KERNEL_BUFFER_BYTES}

    def _report_malformed_message(self, error: ValueError) -> None:
        log.warning("skipping a malformed message: %s", error)

    def _read_message(self) -> Message | None:
        """Read from the next ready socket. Return `None` unless that gives a valid message on a requested topic."""
        socket = self._ready_sockets.pop()
        try:
            frames = socket.recv_multipart(NOWAIT)
        except zmq.Again:
            self._ready_sockets = [other for other in self._ready_sockets if other is not socket]
            return None
        if frames[0].startswith(CHECKPOINT):
            if frames[0] == self._checkpoint_topics.get(socket):
                self._lossless_sockets.add(socket)
                self._unacknowledged_sockets.add(socket)
            return None
        self._responding_sockets.add(socket)
        self.endpoint = self._endpoint_by_socket[socket]
        try:
            topic = frames[0]
            message = decode_message(frames)
        except ValueError as error:
            self._report_malformed_message(error)
            return None
        if isinstance(message, DecisionMessage):
            key = message.node, topic
            self.missed = add_sequence_gap(
                self.missed, message.decision_seq - self._next_decision_seq.get(key, message.decision_seq)
            )
            self._next_decision_seq[key] = message.decision_seq + 1
        elif isinstance(message, StatusMessage):
            self.statuses[message.node] = message
        return message if topic.startswith(self._topics) else None
