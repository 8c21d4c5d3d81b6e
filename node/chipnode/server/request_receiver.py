"""Message reception: each message is validated, counted, routed, given a deadline and queued."""

import math
import time
from collections.abc import Sequence

import zmq
from msgspec import Raw

from chipnode.monitoring.counters import MAX_SENSORS, NodeCounters
from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import encode_message
from chipnode.protocol.sensor_filter import SensorFilter
from chipnode.protocol.validation import InvalidMessageError, validate_chip_message
from chipnode.recognition.batch import MAX_BATCH_CHIPS
from chipnode.server.decision_publisher import DecisionPublisher
from chipnode.server.router import ModelRouter, RoutingError
from chipnode.server.scheduling.cost_model import Clock
from chipnode.server.scheduling.queue import MIN_QUEUE_BYTES, Request, RequestQueue
from chipnode.server.scheduling.scheduler import get_time_slice_s
from chipnode.transport.input_socket import LARGE_MESSAGE_BYTES, SUB_HIGH_WATER_MARK, InputSocket

_DRAIN_BUDGET_FRACTION = 0.2
"""The fraction of the budget after which `drain_input` drops large messages, which can outpace queueing."""
_MAX_DRAIN_READS = 4 * SUB_HIGH_WATER_MARK
"""The maximum number of messages that one `drain_input` call reads, so that batches are still served."""
_MAX_SHED_BYTES = 3 << 20
"""The size of one shed request's decisions. While more were published, ZeroMQ would buffer large messages unread.

Only a message of hundreds of chips with a large `meta` exceeds it.
"""
_LARGE_INPUT_WINDOW_S = 1.0
"""For how long after a large message more of them are expected, so that `_MAX_SHED_BYTES` applies."""


class RequestReceiver:
    """The first stage for every chip: it validates the message, routes it to a bundle and queues it.

    Args:
        router: Selects the bundle for each message.
        counters: The node's counters, updated for each message.
        decision_publisher: Publishes the decisions for rejected messages.
        queues: The queue for ordinary chips, and the queue for heavy chips: large ones that take longer than a time
            slice, and so would delay the others.
        budget_s: The default latency budget; infinite on a lossless node.
        sensors: Sensor names or patterns. If there are any, chips from other sensors are ignored.
    """

    def __init__(
        self,
        router: ModelRouter,
        counters: NodeCounters,
        decision_publisher: DecisionPublisher,
        queues: tuple[RequestQueue, RequestQueue],
        budget_s: float,
        sensors: Sequence[str] = (),
    ) -> None:
        self.router = router
        self._counters = counters
        self._decision_publisher = decision_publisher
        self._queues = queues
        self._budget_s = budget_s
        self._time_slice_s = get_time_slice_s(budget_s)
        self._sensor_filter = SensorFilter(sensors) if sensors else None
        self._last_large_message_at = -math.inf

    def receive_message(self, source: InputSocket, now: float, *, drain_cpu_s: float | None = None) -> bool:
        """Read one message without blocking, and queue or reject its chips.

        Args:
            source: The socket to read.
            now: The arrival time, in seconds on the node's clock.
            drain_cpu_s: The CPU time that `drain_input` has used so far. If given, a message that is large or has many
                chips is queued only if its budget and the queue's capacity allow.

        Returns:
            `False` if `source` had no message.
        """
        try:
            for message in source.read_messages():
                if source.last_message_bytes > LARGE_MESSAGE_BYTES:
                    self._last_large_message_at = now
                if self._sensor_filter and message.sensor not in self._sensor_filter:
                    continue
                if drain_cpu_s is not None and self._should_drop(message, source.last_message_bytes, drain_cpu_s):
                    self._drop_message(message, now)
                else:
                    max_wait_s = 0.0 if message.time_ns is None else source.wait_estimator.get_max_wait_s(now)
                    self.enqueue_message(message, now, max_wait_s, source.last_message_bytes)
        except zmq.Again:
            source.wait_estimator.mark_empty(now)
            return False
        except InvalidMessageError as error:
            message = error.message
            if not (self._sensor_filter and message.sensor and message.sensor not in self._sensor_filter):
                request = Request(message, message.chip_count, self._counters.record_message(message, now), now)
                if (
                    request.chip_count > MAX_BATCH_CHIPS
                    and (drain_cpu_s or 0) > _DRAIN_BUDGET_FRACTION * self._budget_s
                ):
                    request.sensor.add_lost(request.chip_count)
                else:
                    self._decision_publisher.publish_rejections(
                        request.split_per_chip_values(), "invalid", error.reason, str(error)
                    )
        except Exception as error:
            placeholder_request = Request(ChipMessage(1, ""), 1, self._counters.unnamed_sensor, now)
            self._decision_publisher.publish_rejections(
                [placeholder_request], "invalid", "internal", self._decision_publisher.error_log.log_error(error)
            )
        return True

    def drain_input(self, source: InputSocket, clock: Clock) -> None:
        """Drain `source` if it recently had large messages, which would accumulate in ZeroMQ's buffer.

        Messages that exceed the time or memory limit are dropped. `clock` gives their arrival times.
        """
        started_at = time.thread_time()
        for _ in range(_MAX_DRAIN_READS):
            if source.reads_since_large >= SUB_HIGH_WATER_MARK:
                return
            if not self.receive_message(source, clock(), drain_cpu_s=time.thread_time() - started_at):
                return

    def enqueue_message(self, message: ChipMessage, now: float, max_wait_s: float = 0.0, size_bytes: int = 0) -> None:
        """Queue the chips of `message`, or publish their rejection if they cannot be served.

        Args:
            message: A chip message or a heartbeat.
            now: The arrival time, in seconds on the node's clock.
            max_wait_s: An upper bound on the time that the message waited in the socket.
            size_bytes: The length of the encoded message.

        Raises:
            InvalidMessageError: `message` fails validation.
        """
        validate_chip_message(message)
        sensor = self._counters.record_message(message, now)
        if message.data is None:
            if sensor is not self._counters.unnamed_sensor:
                sensor.streams.record_heartbeat(message)
                self._decision_publisher.notify_heartbeat(message, now)
            return
        # The header is in memory twice: encoded and decoded.
        pixel_byte_count = len(message.data)
        retained_bytes = 2 * size_bytes - pixel_byte_count if size_bytes > pixel_byte_count else pixel_byte_count
        request = Request(message, message.chip_count, sensor, now, math.inf, retained_bytes)
        if sensor is self._counters.unnamed_sensor:
            detail = f"the node has reached its limit of {MAX_SENSORS} sensors; reuse an existing `sensor` name"
            self._decision_publisher.publish_rejections(request.split_per_chip_values(), "invalid", "too_large", detail)
            return
        try:
            cost_model = self.router.get_cost_model(message)
        except RoutingError as error:
            self._decision_publisher.publish_rejections(
                request.split_per_chip_values(), "invalid", "unsupported", str(error)
            )
            return
        is_heavy = cost_model.large_chip_s > self._time_slice_s
        if has_deadline := self._budget_s < math.inf:
            budget_s = self._budget_s if message.budget_ms is None else message.budget_ms / 1000
            request.deadline = now + budget_s
            if isinstance(time_ns := message.time_ns, list):
                # The newest chip's capture time is used, so that the feed's batching delay is not charged.
                time_ns = max([chip_time_ns for chip_time_ns in time_ns if chip_time_ns is not None], default=None)
            if time_ns is not None:
                excess_s = sensor.streams.latest.delay_baseline.compute_excess_s(now - time_ns * 1e-9, now)
                request.deadline -= excess_s if excess_s < max_wait_s else max_wait_s
            # A queue under `MIN_QUEUE_BYTES` is within any limit, so small messages rarely need a resize.
            if message.budget_ms is not None or self._queues[is_heavy].used_bytes + size_bytes > MIN_QUEUE_BYTES:
                self._resize_queue(is_heavy, budget_s, size_bytes)
        queue = self._queues[has_deadline and is_heavy]
        for part in request.split_per_chip_values():
            if part.message.meta is not None:
                # Decoded into Python objects, a map can take 60 times its encoded size.
                part.message.meta = Raw(encode_message(part.message.meta))
            if part.message.zones:
                part.size_bytes += part.zone_bytes
            queue.add(part, cost_model)
        while has_deadline and queue.is_full:
            self._reject_shed_requests(queue.shed_oldest(), now)

    def _reject_shed_requests(self, requests: list[Request], now: float) -> None:
        """Publish `late` decisions for `requests`, except those that `_MAX_SHED_BYTES` requires to count as lost."""
        has_large_input = now - self._last_large_message_at < _LARGE_INPUT_WINDOW_S
        late_requests = []
        for request in requests:
            if has_large_input and request.chip_count * request.bytes_per_decision > _MAX_SHED_BYTES:
                request.sensor.add_lost(request.chip_count)
            else:
                late_requests.append(request)
        if late_requests:
            self._decision_publisher.publish_rejections(late_requests, "late", "overload")

    def _resize_queue(self, is_heavy: bool, budget_s: float, size_bytes: int) -> RequestQueue:
        queue = self._queues[is_heavy]
        queue.resize(budget_s, size_bytes, self._queues[not is_heavy])
        return queue

    def _should_drop(self, message: ChipMessage, size_bytes: int, drain_cpu_s: float) -> bool:
        """Return `True` if `drain_input` has too little time or memory to queue `message`."""
        if size_bytes <= LARGE_MESSAGE_BYTES and message.chip_count <= MAX_BATCH_CHIPS:
            return False
        budget_s = max((message.budget_ms or 0) / 1000, self._budget_s)
        if drain_cpu_s > _DRAIN_BUDGET_FRACTION * budget_s:
            return True
        validate_chip_message(message.clear_per_chip_keys())
        try:
            large_chip_s = 0.0 if message.data is None else self.router.get_cost_model(message).large_chip_s
        except RoutingError:
            return False
        queue = self._resize_queue(large_chip_s > self._time_slice_s, budget_s, size_bytes)
        return not queue.has_capacity(message.chip_count, size_bytes)

    def _drop_message(self, message: ChipMessage, now: float) -> None:
        """Publish `late` decisions for `message` if that is cheap. Otherwise only count its chips as lost."""
        is_cheap_to_reject = message.chip_count <= MAX_BATCH_CHIPS and not message.has_per_chip_values
        validate_chip_message(message if is_cheap_to_reject else message.clear_per_chip_keys())
        sensor = self._counters.record_message(message, now)
        if is_cheap_to_reject:
            self._decision_publisher.publish_rejections(
                [Request(message, message.chip_count, sensor, now)], "late", "overload"
            )
        else:
            sensor.add_lost(message.chip_count)
