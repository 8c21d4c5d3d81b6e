"""The socket on which a node publishes."""

from collections.abc import Iterable
from contextlib import suppress

import zmq

from chipnode.protocol.checkpoints import CHECKPOINT
from chipnode.protocol.messages import CONFIRMED_TRACK_TOPIC, THUMBNAIL_TOPIC
from chipnode.transport.send_backlog import MAX_BACKLOG_BYTES, SendBacklog
from chipnode.transport.sockets import SEND_MORE, Endpoint, SocketFactory, get_bound_address, send_frame

PUB_HIGH_WATER_MARK = 20_000
"""ZeroMQ's high-water mark for each consumer: 10 MB of plain decisions. `SendBacklog` bounds larger messages."""

Frames = tuple[bytes, bytes]
"""A message's topic and payload."""

_LINGER_MS = 1000
"""The time that closing waits for queued messages to be sent."""
_TCP_TIMEOUT_MS = 300_000
"""The time without an acknowledged byte after which TCP disconnects a consumer, which frees its queue."""
_MAX_SUBSCRIPTION_BYTES = 1 << 16
_TRACKER_INTERVAL_BYTES = 1 << 20
"""One message per this many bytes gets a ZeroMQ tracker, weighted by the bytes since the previous tracker."""
_MESSAGE_OVERHEAD_BYTES = 256
"""The memory of a queued message besides its payload: its topic, and ZeroMQ's structures."""


class PublisherSocket:
    """An XPUB socket that tracks subscriptions. It never blocks: a consumer with a full queue misses messages.

    Args:
        sockets: The factory that opens and owns the socket.
        endpoint: The endpoint to bind or connect to.
        max_backlog_bytes: The total size of queued messages above which the slowest consumer is disconnected.
        **options: ZeroMQ socket options, in lower case.
    """

    def __init__(
        self, sockets: SocketFactory, endpoint: Endpoint, max_backlog_bytes: int = MAX_BACKLOG_BYTES, **options: int
    ) -> None:
        defaults = {"sndhwm": PUB_HIGH_WATER_MARK, "linger": _LINGER_MS, "tcp_maxrt": _TCP_TIMEOUT_MS}
        self.socket = sockets.open(
            zmq.XPUB, endpoint, maxmsgsize=_MAX_SUBSCRIPTION_BYTES, xpub_verbose=True, **defaults | options
        )
        self.address = get_bound_address(self.socket)
        self.subscriptions: set[bytes] = set()
        self.subscription_count = 0
        """The number of subscriptions that the socket has ever received."""
        self.confirmed_track_subscription_count = 0
        """The number of subscriptions to confirmed tracks or thumbnails, which are resent to each new subscriber."""
        self._backlog = SendBacklog(max_backlog_bytes)
        self._unsampled_bytes = 0
        self._is_backlog_full = False

    def publish(self, messages: Iterable[Frames]) -> None:
        """Send `messages` to their subscribers.

        A burst is cheaper than single messages, as it shares TCP packets and wake-ups of ZeroMQ's I/O thread.
        """
        socket = self.socket
        unsampled_bytes = self._unsampled_bytes
        for topic, payload in messages:
            unsampled_bytes += len(payload) + _MESSAGE_OVERHEAD_BYTES
            send_frame(socket, topic, SEND_MORE)
            if unsampled_bytes < _TRACKER_INTERVAL_BYTES:
                send_frame(socket, payload)
            else:
                send_frame(socket, self._backlog.unsent.track(payload, unsampled_bytes))
                unsampled_bytes = 0
                self._is_backlog_full = not self._backlog.enforce_limit()
        self._unsampled_bytes = unsampled_bytes

    def try_send(self, topic: bytes, payload: bytes) -> bool:
        """Send one message immediately, bypassing a lossless node's queue.

        Returns:
            `False` if the backlog is full, and the message was dropped.
        """
        if self._is_backlog_full:
            self._is_backlog_full = not self._backlog.enforce_limit()
        if self._is_backlog_full:
            return False
        PublisherSocket.publish(self, [(topic, payload)])
        return True

    def read_subscriptions(self) -> None:
        """Process pending subscribe and unsubscribe messages, without blocking."""
        while self.socket.poll(0):
            frame = self.socket.recv(copy=False)
            action = frame.bytes[:1]
            prefix = frame.bytes[1:]
            if action == b"\x01":
                with suppress(zmq.ZMQError):
                    descriptor = int(frame.get(zmq.SRCFD))
                    self._backlog.add_connection(descriptor, is_protected=self._is_protected_prefix(prefix))
                self._add_subscription(prefix)
            elif action == b"\x00":
                self._remove_subscription(prefix)

    def has_subscriber(self, topic_prefix: bytes) -> bool:
        """Return whether any topic under `topic_prefix`, such as `track/`, has a subscriber."""
        return any(matches_topic(prefix, topic_prefix) for prefix in self.subscriptions)

    def has_explicit_subscriber(self, topic_prefix: bytes) -> bool:
        """Return whether a subscription starts with `topic_prefix`. A subscription to all topics does not count."""
        return any(prefix.startswith(topic_prefix) for prefix in self.subscriptions)

    def _is_protected_prefix(self, prefix: bytes) -> bool:
        """Return whether a subscriber to `prefix` must stay connected, however slow it is."""
        return False

    def _add_subscription(self, prefix: bytes) -> None:
        if not prefix.startswith(CHECKPOINT):
            self.subscriptions.add(prefix)
            self.subscription_count += 1
            self.confirmed_track_subscription_count += prefix.startswith((CONFIRMED_TRACK_TOPIC, THUMBNAIL_TOPIC))

    def _remove_subscription(self, prefix: bytes) -> None:
        self.subscriptions.discard(prefix)


def matches_topic(prefix: bytes, topic_prefix: bytes) -> bool:
    """Return whether a subscription to `prefix` matches any topic under `topic_prefix`."""
    return topic_prefix.startswith(prefix[: len(topic_prefix)])
