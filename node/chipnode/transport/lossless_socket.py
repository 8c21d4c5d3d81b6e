"""The publishing socket of a lossless node."""

import math
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from chipnode.protocol.checkpoints import CHECKPOINT, DRAIN_STEP, is_lossless_prefix, parse_checkpoint_topic
from chipnode.protocol.messages import DECISION_TOPIC, TRACK_TOPIC, encode_message
from chipnode.transport.publisher_socket import Frames, PublisherSocket
from chipnode.transport.sockets import SEND_MORE, Endpoint, SocketFactory, UnsentTracker, send_frame

MAX_IN_FLIGHT_MESSAGES = 1024
"""The maximum number of messages that `flush` queues in ZeroMQ for a consumer."""
_TRACKER_INTERVAL = 61
"""Every n-th message gets a ZeroMQ tracker with weight n. It is prime, so that alternating sensors are all sampled."""
_KERNEL_BUFFER_BYTES = 64 << 10
"""The socket's send buffer: about 400 decisions. The kernel's default would hold 15,000."""
_FINISH_TIMEOUT_S = 2.0
"""The time that `finish` waits for a consumer that makes no progress."""
_SUBSCRIPTION_DELAY_S = 0.05
"""The delay after a consumer's first subscription, for its other subscriptions to arrive."""
_CHECKPOINT_REPLY = encode_message({"v": 1})


@dataclass
class _Consumer:
    """A consumer that requests checkpoints. Its counts are values of `LosslessPublisherSocket.sent_count`."""

    topic: bytes
    """Its latest request."""
    acknowledged_count: int
    replied_count: int
    """The count at the last reply, which its next request acknowledges."""
    is_awaiting_reply: bool = False
    is_draining: bool = False


class LosslessPublisherSocket(PublisherSocket):
    """A publishing socket with backpressure: it queues messages while there is no consumer or any consumer lags.

    ZeroMQ's high-water mark is disabled. At that mark it either blocks a topic for every subscriber, or drops decisions
    along with the status. Decisions and tracks are bounded by `MAX_IN_FLIGHT_MESSAGES`, and other topics by
    `SendBacklog`.

    Args:
        sockets: The factory that opens and owns the socket.
        endpoint: The endpoint to bind or connect to.
    """

    def __init__(self, sockets: SocketFactory, endpoint: Endpoint) -> None:
        super().__init__(sockets, endpoint, sndhwm=0, tcp_maxrt=0, sndbuf=_KERNEL_BUFFER_BYTES)
        self.pending_messages: deque[Frames] = deque()
        self.sent_count = 0
        self.undelivered_count = 0
        """An upper bound on the number of decisions and track messages that a consumer did not receive."""
        self._unsent = UnsentTracker()
        self._is_open = False
        self._is_lagging = False
        self._sent_count_at_open = 0
        self._consumers: dict[bytes, _Consumer] = {}
        self._has_lost_subscriber = False

    @property
    def has_consumer(self) -> bool:
        """Whether decisions or tracks have a subscriber."""
        return super().has_subscriber(DECISION_TOPIC) or super().has_subscriber(TRACK_TOPIC)

    def has_subscriber(self, topic_prefix: bytes) -> bool:
        """Return whether any topic under `topic_prefix` has a subscriber. Always `True` while there is no consumer."""
        return not self._is_open or super().has_subscriber(topic_prefix)

    def publish(self, messages: Iterable[Frames]) -> None:
        """Append `messages` to `pending_messages`, for `flush` to send."""
        self.pending_messages.extend(messages)

    def flush(self, max_in_flight: float = MAX_IN_FLIGHT_MESSAGES) -> None:
        """Send pending messages until about `max_in_flight` are queued in ZeroMQ. Send none while a consumer drains."""
        # Measure capacity before reading subscriptions: a dead consumer frees capacity only after it has unsubscribed.
        capacity = max_in_flight - self._unsent.get_total_weight()
        self.read_subscriptions()
        if not self.has_consumer:
            return
        if not self._is_open:
            time.sleep(_SUBSCRIPTION_DELAY_S)
            self.read_subscriptions()
            self._is_open = self.has_consumer
            self._sent_count_at_open = self.sent_count
        if not self._is_open or any(consumer.is_draining for consumer in self._consumers.values()):
            return
        while self.pending_messages and capacity > 0:
            topic, payload = self.pending_messages.popleft()
            send_frame(self.socket, topic, SEND_MORE)
            send_frame(
                self.socket,
                payload if self.sent_count % _TRACKER_INTERVAL else self._unsent.track(payload, _TRACKER_INTERVAL),
            )
            self.sent_count += 1
            capacity -= 1
        self._is_lagging = bool(self.pending_messages)

    def send_checkpoints(self) -> None:
        """Reply to each pending checkpoint request of a consumer with unacknowledged messages."""
        for consumer in self._consumers.values():
            if consumer.is_awaiting_reply and consumer.acknowledged_count < self.sent_count:
                self._send_checkpoint(consumer)

    def read_subscriptions(self) -> None:
        """Process subscription changes, and add the losses of disconnected consumers to `undelivered_count`."""
        consumer_count = len(self._consumers)
        super().read_subscriptions()
        if self._has_lost_subscriber:
            # A consumer without checkpoints acknowledges nothing, so count a loss only if it was lagging.
            if self._is_lagging and len(self._consumers) >= consumer_count:
                self.undelivered_count += self.sent_count - self._sent_count_at_open
            self._has_lost_subscriber = False
            self._is_lagging = False

    def finish(self) -> None:
        """Send all pending messages while the consumers make progress, and add the rest to `undelivered_count`."""
        progress = None
        deadline = math.inf
        while True:
            self.flush(math.inf)
            self.send_checkpoints()
            unsent_count = len(self.pending_messages) + self._unsent.get_total_weight()
            unacknowledged_count = sum(
                self.sent_count - consumer.acknowledged_count for consumer in self._consumers.values()
            )
            if progress != (progress := (unsent_count, unacknowledged_count)):
                deadline = time.monotonic() + _FINISH_TIMEOUT_S
            if not any(progress) or not self.has_consumer or time.monotonic() > deadline:
                break
            time.sleep(0.001)
        self.undelivered_count += unsent_count if self.has_consumer else len(self.pending_messages)

    def _is_protected_prefix(self, prefix: bytes) -> bool:
        return is_lossless_prefix(prefix)

    def _add_subscription(self, prefix: bytes) -> None:
        super()._add_subscription(prefix)
        if not prefix.startswith(CHECKPOINT):
            return
        consumer_id, step = parse_checkpoint_topic(prefix)
        is_new = consumer_id not in self._consumers
        consumer = self._consumers.setdefault(consumer_id, _Consumer(prefix, self.sent_count, self.sent_count))
        consumer.topic = prefix
        consumer.is_awaiting_reply = True
        if step == DRAIN_STEP:
            consumer.is_draining = True
        else:
            consumer.acknowledged_count = consumer.replied_count
        if is_new or step == DRAIN_STEP:
            self._send_checkpoint(consumer)

    def _remove_subscription(self, prefix: bytes) -> None:
        super()._remove_subscription(prefix)
        self._is_open = self._is_open and self.has_consumer
        self._has_lost_subscriber |= is_lossless_prefix(prefix)
        if prefix.startswith(CHECKPOINT):
            consumer_id, _ = parse_checkpoint_topic(prefix)
            # A consumer subscribes to its next step first, so only a disconnection removes its latest one.
            if (consumer := self._consumers.get(consumer_id)) and consumer.topic == prefix:
                self.undelivered_count += self.sent_count - consumer.acknowledged_count
                del self._consumers[consumer_id]

    def _send_checkpoint(self, consumer: _Consumer) -> None:
        send_frame(self.socket, consumer.topic, SEND_MORE)
        send_frame(self.socket, _CHECKPOINT_REPLY)
        consumer.replied_count = self.sent_count
        consumer.is_awaiting_reply = False
