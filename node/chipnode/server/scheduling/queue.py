"""The request queue. It has one lane, a list sorted by deadline, for each pair of sensor and cost model."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np
from msgspec import Raw, Struct

from chipnode.imaging.arrays import ImageArray
from chipnode.monitoring.counters import SensorCounters
from chipnode.protocol.chips import DTYPES, ChipMessage
from chipnode.server.scheduling.cost_model import CostModel

MAX_QUEUED_CHIPS = 65_536
MIN_QUEUE_BYTES = 40 << 20
MAX_QUEUE_BYTES = 256 << 20
BYTES_PER_BUDGET_S = 800 << 20
"""A queue's capacity per second of budget, which exceeds a node's throughput.

The capacity is clipped to between `MIN_QUEUE_BYTES` and `MAX_QUEUE_BYTES`.
"""
_WORKING_BYTES_PER_PIXEL = 12
"""The cascade's working memory for a running chip, excluding its message."""
_IN_TRANSIT_MESSAGES = 4
"""The number of large messages that ZeroMQ buffers for two feeds: one complete and one partial each."""

_REQUEST_BYTES = 2048
"""The memory overhead of a request, excluding its message: its Python and ZeroMQ objects."""
_SHED_DIVISOR = 8
"""A full queue sheds a lane's length divided by this, to amortize the search for the largest lane."""
_DECISION_BYTES = 512
"""The approximate size of a decision without its `meta`."""
_ZONE_NAME_BYTES = 64
_MAX_EXPIRED_BYTES = 1 << 20
"""The size of the decisions for one `pop_expired` call. They take about 6 ms, in which no socket is read."""

_MIN_UNCOPIED_BYTES = 1 << 18
"""The mean request size from which copying requests into one stack costs more time than it saves."""

_get_deadline = attrgetter("deadline")


class Request(Struct, gc=False):
    """Consecutive chips of one message that await decisions. Times are seconds on the node's clock."""

    message: ChipMessage
    chip_count: int
    sensor: SensorCounters
    arrival: float
    deadline: float = math.inf
    size_bytes: int = 0
    """The bytes of the message that this request keeps in memory."""

    @property
    def bytes_per_decision(self) -> int:
        """The approximate size of each chip's decision, which repeats the `meta` that was encoded for queueing."""
        meta = self.message.meta
        return _DECISION_BYTES + (len(meta) if isinstance(meta, Raw) else 0) + self.zone_bytes

    @property
    def zone_bytes(self) -> int:
        """The approximate memory of the decoded `zones`, which is many times their encoded size if they are short."""
        return _ZONE_NAME_BYTES * len(self.message.zones or ())

    def slice_chips(self, start: int, stop: int) -> Request:
        """Return a request for the chips at indices `start` to `stop`, excluding `stop`."""
        chip_count = stop - start
        size_bytes = self.size_bytes // self.chip_count * chip_count
        return Request(
            self.message.slice_chips(start, stop), chip_count, self.sensor, self.arrival, self.deadline, size_bytes
        )

    def split_per_chip_values(self) -> list[Request]:
        """Return one request per chip if a key such as `track` has per-chip values, and otherwise `[self]`."""
        return self.split_into_chips() if self.message.has_per_chip_values else [self]

    def split_into_chips(self) -> list[Request]:
        """Return one request per chip."""
        return [self.slice_chips(row, row + 1) for row in range(self.chip_count)]


def stack_requests(requests: list[Request]) -> tuple[list[Request], list[ImageArray]]:
    """Stack the chips of `requests`, usually with one array for each combination of shape and dtype.

    Returns:
        The requests, reordered to match the rows of the stacks, and the stacks.
    """
    if len(requests) == 1:
        return requests, [requests[0].message.get_pixels()]
    groups: dict[tuple[str, tuple[int, ...]], list[Request]] = {}
    for request in requests:
        message = request.message
        groups.setdefault((message.dtype, message.chip_shape), []).append(request)
    if len(groups) == 1 and sum([request.size_bytes for request in requests]) >= _MIN_UNCOPIED_BYTES * len(requests):
        return requests, [request.message.get_pixels() for request in requests]
    stacks = []
    for (dtype, shape), group in groups.items():
        pixel_bytes = b"".join([request.message.data or b"" for request in group])
        stacks.append(np.frombuffer(pixel_bytes, DTYPES[dtype]).reshape(-1, *shape))
    return [request for group in groups.values() for request in group], stacks


class RequestQueue:
    """A queue of requests, which is bounded only if its owner calls `shed_oldest` while `is_full`.

    Args:
        max_bytes: The initial memory limit. `resize` changes it.
        max_chips: The limit on the number of chips.
    """

    def __init__(self, max_bytes: float, max_chips: int) -> None:
        self.lanes: dict[tuple[SensorCounters, CostModel], list[Request]] = {}
        self.chip_count = 0
        self._max_bytes = max_bytes
        self._max_chips = max_chips
        self.used_bytes = 0
        self._max_budget_s = 0.0
        """The longest budget passed to `resize` since the queue was last empty."""
        self._running_bytes = 0

    @classmethod
    def for_budget(cls, budget_s: float) -> RequestQueue:
        """Return a queue whose memory limit is derived from the latency budget `budget_s`."""
        return cls(min(max(budget_s * BYTES_PER_BUDGET_S, MIN_QUEUE_BYTES), MAX_QUEUE_BYTES), MAX_QUEUED_CHIPS)

    def resize(self, budget_s: float, message_bytes: int, other_queue: RequestQueue) -> None:
        """Set the limit in bytes for a message that is about to be added.

        Args:
            budget_s: The message's budget. The limit follows the longest budget among the waiting requests.
            message_bytes: The message's size. Memory is reserved for more of that size in ZeroMQ.
            other_queue: The node's other queue. The two share `MAX_QUEUE_BYTES`, with any running chip.
        """
        self._max_budget_s = max(budget_s, self._max_budget_s if self.lanes else 0.0)
        reserved_bytes = other_queue.used_bytes + other_queue._running_bytes + self._running_bytes
        available_bytes = MAX_QUEUE_BYTES - reserved_bytes - _IN_TRANSIT_MESSAGES * message_bytes
        self._max_bytes = max(min(self._max_budget_s * BYTES_PER_BUDGET_S, available_bytes), MIN_QUEUE_BYTES)

    def set_running(self, requests: Sequence[Request]) -> None:
        """Count the memory of `requests`, which have left the queue and are running in another thread."""
        self._running_bytes = sum(
            request.size_bytes + _WORKING_BYTES_PER_PIXEL * math.prod(request.message.chip_shape)
            for request in requests
        )

    def __iter__(self) -> Iterator[Request]:
        return (request for lane in self.lanes.values() for request in lane)

    def add(self, request: Request, cost_model: CostModel) -> None:
        """Insert `request`, in deadline order, into the lane of its sensor and `cost_model`."""
        if not (lane := self.lanes.get((request.sensor, cost_model))):
            self.lanes[request.sensor, cost_model] = [request]
        elif request.deadline >= lane[-1].deadline:
            lane.append(request)
        else:
            insort(lane, request, key=_get_deadline)
        self.chip_count += request.chip_count
        self.used_bytes += request.size_bytes + _REQUEST_BYTES

    @property
    def is_full(self) -> bool:
        """Whether a limit is exceeded. A single request may exceed the memory limit unless another is running."""
        if self.used_bytes > self._max_bytes:
            return not self._fits_alone(self.used_bytes) or sum(map(len, self.lanes.values())) > 1
        return self.chip_count > self._max_chips

    def has_capacity(self, chip_count: int, size_bytes: int) -> bool:
        """Return `True` if a request of `chip_count` chips and `size_bytes` bytes is within the limits."""
        if not self.lanes:
            return self._fits_alone(size_bytes)
        return self.chip_count + chip_count <= self._max_chips and self.used_bytes + size_bytes <= self._max_bytes

    def peek_most_urgent(self) -> Request:
        """Return the request with the earliest deadline. The queue must not be empty."""
        return min([lane[0] for lane in self.lanes.values()], key=_get_deadline)

    def get_latest_deadline(self) -> float:
        """Return the latest deadline of any request. The queue must not be empty."""
        return max([lane[-1].deadline for lane in self.lanes.values()])

    def select_cost_model(self) -> CostModel:
        """Return the cost model to serve next: that of the least served sensor's most urgent lane."""
        return min(self.lanes, key=lambda key: (key[0].served_s, self.lanes[key][0].deadline))[1]

    def pop_expired(self, now: float) -> list[Request]:
        """Remove and return requests whose deadline is before `now`, up to `_MAX_EXPIRED_BYTES` of decisions."""
        expired_requests = []
        remaining_bytes = _MAX_EXPIRED_BYTES
        for lane in self.lanes.values():
            if lane[0].deadline < now and (max_chips := remaining_bytes // lane[0].bytes_per_decision) > 0:
                overdue_count = sum(
                    [request.chip_count for request in lane[: bisect_left(lane, now, key=_get_deadline)]]
                )
                requests, popped_count = self._pop_chips(lane, min(overdue_count, max_chips), from_end=False)
                expired_requests += requests
                remaining_bytes -= popped_count * requests[0].bytes_per_decision
        return self._record_removal(expired_requests) if expired_requests else expired_requests

    def drain(self) -> list[Request]:
        """Remove and return every request."""
        return self._record_removal(
            [request for lane in self.lanes.values() for request in _pop_slice(lane, slice(None))]
        )

    def shed_oldest(self) -> list[Request]:
        """Remove and return the oldest requests of the largest lane, measured by the limit that is exceeded."""
        exceeds_max_chips = self.chip_count > self._max_chips
        lane = max(
            self.lanes.values(),
            key=lambda lane: sum(
                [request.chip_count if exceeds_max_chips else request.size_bytes + _REQUEST_BYTES for request in lane]
            ),
        )
        return self._record_removal(_pop_slice(lane, slice(len(lane) // _SHED_DIVISOR or 1)))

    def pop_batch(self, cost_model: CostModel, max_chips: int, newest_first: bool = False) -> list[Request]:
        """Remove and return a batch, divided evenly between sensors, and add its cost to their `served_s`.

        Args:
            cost_model: Selects the lanes to take from.
            max_chips: The maximum number of chips in the batch.
            newest_first: Whether to take the latest deadlines instead of the earliest.
        """
        batch: list[Request] = []
        sensors = sorted(
            [sensor for sensor, lane_cost_model in self.lanes if lane_cost_model is cost_model],
            key=attrgetter("served_s"),
        )
        for index, sensor in enumerate(sensors[:max_chips]):
            sensor_quota = math.ceil(max_chips / (len(sensors) - index))
            requests, popped_count = self._pop_chips(self.lanes[sensor, cost_model], sensor_quota, newest_first)
            sensor.served_s += popped_count * cost_model.full_cost.per_chip_s
            max_chips -= popped_count
            batch += requests
        return self._record_removal(batch)

    def pop_single_chip(self) -> tuple[CostModel, list[Request]]:
        """Remove the queue's only chip, and return its cost model and request. It is a fast path for `pop_batch`."""
        (sensor, cost_model), lane = self.lanes.popitem()
        sensor.served_s += cost_model.full_cost.per_chip_s
        self.chip_count = 0
        self.used_bytes = 0
        return cost_model, lane

    def _fits_alone(self, size_bytes: int) -> bool:
        return not self._running_bytes or size_bytes <= self._max_bytes

    def _pop_chips(self, lane: list[Request], max_chips: int, from_end: bool) -> tuple[list[Request], int]:
        """Remove up to `max_chips` chips from one end of `lane`, and return their requests and their count.

        A request is split only if it is the first one taken.
        """
        end_index = -1 if from_end else 0
        if (end_request := lane[end_index]).chip_count > max_chips:
            lane[end_index] = end_request.slice_chips(max_chips, end_request.chip_count)
            head = end_request.slice_chips(0, max_chips)
            # The remainder of a split request keeps the whole message in memory.
            lane[end_index].size_bytes = end_request.size_bytes
            head.size_bytes = 0
            self.used_bytes += _REQUEST_BYTES
            return [head], max_chips
        request_count = 0
        popped_count = 0
        for request in reversed(lane) if from_end else lane:
            if popped_count + request.chip_count > max_chips:
                break
            request_count += 1
            popped_count += request.chip_count
        return _pop_slice(lane, slice(-request_count, None) if from_end else slice(request_count)), popped_count

    def _record_removal(self, requests: list[Request]) -> list[Request]:
        for request in requests:
            self.chip_count -= request.chip_count
            self.used_bytes -= request.size_bytes + _REQUEST_BYTES
        self.lanes = {key: lane for key, lane in self.lanes.items() if lane}
        return requests


def _pop_slice(lane: list[Request], lane_slice: slice) -> list[Request]:
    requests = lane[lane_slice]
    del lane[lane_slice]
    return requests
