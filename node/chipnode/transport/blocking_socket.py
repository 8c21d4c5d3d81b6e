"""The socket of a `Publisher`."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress

import zmq

from chipnode.transport.sockets import (
    SEND_MORE,
    Endpoint,
    SocketFactory,
    UnsentTracker,
    get_bound_address,
    has_unsent_bytes,
    send_frame,
)

MAX_UNSENT_BYTES = 128 << 20
"""The maximum total size of the large messages that are queued for sending."""
_MAX_UNTRACKED_BYTES = MAX_UNSENT_BYTES // 1000
"""Messages up to this size are bounded by ZeroMQ's default high-water mark of 1,000, and need no tracking."""
_POLL_INTERVAL_S = 0.001

_CONNECTION_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
_READABLE_EVENTS = (int(zmq.POLLIN), int(zmq.POLLIN | zmq.POLLOUT))


class BlockingSendSocket:
    """A sending socket that blocks until a node is connected and has capacity, where PUB would drop silently.

    Args:
        make_sockets: Creates the `SocketFactory`. It is called again when the socket is reopened.
        endpoint: The endpoint to bind or connect to.
        push: Whether to use a PUSH socket instead of XPUB.
        node_count: The number of subscribers that the first message waits for.
    """

    def __init__(
        self, make_sockets: Callable[[], SocketFactory], endpoint: Endpoint, push: bool, node_count: int
    ) -> None:
        self.started = False
        """Whether any message has been sent."""
        self.interrupted = False
        """Whether an exception, such as `KeyboardInterrupt`, interrupted `send`.

        The socket may then hold a partial message, which would corrupt the next one. Only closing the socket discards
        it.
        """
        self._subscriber_counts: Counter[bytes] = Counter()
        self._unsent = UnsentTracker()
        self._send_mode: tuple[float, bool] | None = None
        self._make_sockets = make_sockets
        self._is_push = push
        self._node_count = node_count
        self._open_socket(endpoint)
        self.address = get_bound_address(self._socket)
        self._endpoint = Endpoint(self.address, True) if endpoint.binds else endpoint

    def send(self, topic: bytes, payload: bytes, timeout_s: float) -> bool:
        """Send one message.

        Args:
            topic: The first frame.
            payload: The second frame.
            timeout_s: The timeout of each wait: for a subscriber, and then for queue capacity.

        Returns:
            `False` if a wait timed out, and the message was not sent.
        """
        if self.interrupted:
            self.close(max(timeout_s, 1))
            self._open_socket(self._endpoint)
            self.interrupted = False
            self._subscriber_counts = Counter()
            self._send_mode = None
        if not self.wait_for_subscriber(topic, timeout_s):
            return False
        # Dropping is enabled only so that one full subscriber does not block another. After a drop, ZeroMQ skips that
        # subscriber temporarily, even for a blocking send.
        if (send_mode := (timeout_s, timeout_s > 0 or self._subscriber_counts.total() == 1)) != self._send_mode:
            self._send_mode = send_mode
            self._socket.sndtimeo = _to_timeout_ms(timeout_s)
            if not self._is_push:
                self._socket.xpub_nodrop = send_mode[1]
        # Where dropping is allowed, a limit for all subscribers would let a stalled one block the others.
        is_tracked = len(payload) > _MAX_UNTRACKED_BYTES and (self._is_push or send_mode[1])
        if is_tracked and not self._wait_for_capacity(timeout_s):
            return False
        self.interrupted = True
        try:
            send_frame(self._socket, topic, SEND_MORE)
        except zmq.Again:
            self.interrupted = False
            return False
        send_frame(self._socket, self._unsent.track(payload, len(payload)) if is_tracked else payload)
        self.started = True
        self.interrupted = False
        return True

    def wait_for_subscriber(self, topic: bytes, timeout_s: float) -> bool:
        """Block up to `timeout_s` for a subscriber to `topic`, or for `node_count` of them before the first message.

        Returns:
            `False` on timeout. A PUSH socket has no subscriptions, and returns `True` immediately.
        """
        deadline = time.monotonic() + timeout_s
        required_count = 1 if self.started else self._node_count
        while not self._is_push and self._count_subscribers(topic) < required_count:
            if (remaining_s := deadline - time.monotonic()) <= 0:
                return False
            self._socket.poll(_to_timeout_ms(remaining_s))
        return True

    def close(self, timeout_s: float) -> bool:
        """Block up to `timeout_s` until queued messages are sent, and close. Return `False` on timeout."""
        self._socket.linger = _to_timeout_ms(timeout_s)
        deadline = time.monotonic() + timeout_s
        # If the node is applying backpressure, data in the kernel buffer is lost when the connection closes:
        # immediately over ipc, and after a few minutes over TCP. A duplicate descriptor keeps the connection open.
        with ExitStack() as cleanup:
            duplicates = self._duplicate_descriptors(cleanup) if self._is_push else []
            self._sockets.close()
            while any(map(has_unsent_bytes, duplicates)) and time.monotonic() < deadline:
                time.sleep(0.002)
        # ZeroMQ does not report messages dropped after the linger period, so infer that from the elapsed time.
        return time.monotonic() < deadline

    def _wait_for_capacity(self, timeout_s: float) -> bool:
        """Block up to `timeout_s` until fewer than `MAX_UNSENT_BYTES` are queued. Return whether they are."""
        deadline = time.monotonic() + timeout_s
        while self._unsent.get_total_weight() >= MAX_UNSENT_BYTES:
            self._socket.get(zmq.EVENTS)  # Processes disconnections, which free their queues.
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_INTERVAL_S)
        return True

    def _open_socket(self, endpoint: Endpoint) -> None:
        self._sockets = self._make_sockets()
        if self._is_push:
            self._socket = self._sockets.open(zmq.PUSH, endpoint, _CONNECTION_EVENTS, immediate=True)
        else:
            self._socket = self._sockets.open(zmq.XPUB, endpoint, xpub_verboser=True)

    def _count_subscribers(self, topic: bytes) -> int:
        while self._socket.get(zmq.EVENTS) in _READABLE_EVENTS:
            subscription = self._socket.recv()
            self._subscriber_counts[subscription[1:]] += 1 if subscription[:1] == b"\x01" else -1
        return sum([count for prefix, count in self._subscriber_counts.items() if topic.startswith(prefix)])

    def _duplicate_descriptors(self, cleanup: ExitStack) -> list[int]:
        """Duplicate the file descriptor of each open connection. `cleanup` closes the duplicates."""
        monitor = self._socket.get_monitor_socket()
        last_events = {}
        duplicates = []
        while monitor.poll(0):
            event = monitor.recv_multipart()[0]
            last_events[int.from_bytes(event[2:], "little")] = int.from_bytes(event[:2], "little")
        for descriptor, last_event in last_events.items():
            if last_event != zmq.EVENT_DISCONNECTED:
                with suppress(OSError):
                    duplicates.append(os.dup(descriptor))
                    cleanup.callback(os.close, duplicates[-1])
        return duplicates


def _to_timeout_ms(seconds: float) -> int:
    return -1 if seconds == math.inf else math.ceil(seconds * 1000) + (seconds > 0)
