"""Batch scheduling: the selection of the chips for the next batch."""

import math

from chipnode.server.scheduling.cost_model import MAX_BATCH_CHIPS, CostModel
from chipnode.server.scheduling.queue import Request, RequestQueue

_MAX_TIME_SLICE_S = 0.01
"""The maximum of `get_time_slice_s`."""
_OVERLOAD_TIME_SLICES = 2
"""The number of time slices for which the node counts as overloaded after a chip expired behind other chips."""
_MAX_BATCH_BUDGET_FRACTION = 0.25
"""The maximum duration of a batch, as a fraction of the budget."""
_MAX_OVERLOAD_BATCH_BUDGET_FRACTION = 0.4
"""The same under overload. A chip that arrives during such a batch still has time for a batch of the usual size."""
_RESERVED_BUDGET_FRACTION = 0.15
"""The fraction of the budget that is reserved for delivery and for prediction errors."""
_FIXED_COST_MULTIPLIER = 20
"""A batch may exceed a time slice, up to this multiple of its fixed cost, to amortize that cost."""


def get_time_slice_s(budget_s: float) -> float:
    """Return the time for which a node reads, or serves a batch, before it switches to the other."""
    return min(_MAX_BATCH_BUDGET_FRACTION * budget_s, _MAX_TIME_SLICE_S)


class Scheduler:
    """A batch scheduler: earliest deadline first, or newest first under overload.

    Args:
        queue: The queue to take batches from.
        budget_s: The default latency budget; infinite on a lossless node.
    """

    def __init__(self, queue: RequestQueue, budget_s: float) -> None:
        self.queue = queue
        self._budget_s = budget_s
        self.time_slice_s = get_time_slice_s(budget_s)
        self.overtaken_at = -math.inf
        """The last time at which newer chips were served before older ones."""
        self._last_batch_at = -math.inf
        self._overloaded_until = -math.inf

    def pop_expired(self, now: float) -> tuple[list[Request], str]:
        """Remove requests whose deadline is before `now`.

        Returns:
            The requests, and their `reason`: `overload` if other batches used up their time, and otherwise `budget`.
        """
        expired_requests = self.queue.pop_expired(now)
        if expired_requests and any(
            request.arrival <= self._last_batch_at < request.deadline for request in expired_requests
        ):
            self._overloaded_until = now + _OVERLOAD_TIME_SLICES * self.time_slice_s
        return expired_requests, "overload" if now < self._overloaded_until else "budget"

    def pop_next_batch(self, now: float, max_chips: int = MAX_BATCH_CHIPS) -> tuple[CostModel, list[Request]]:
        """Remove the most urgent chips or, under overload, the newest, which can still be recognized in time.

        Args:
            now: The current time. The queue must not be empty.
            max_chips: The maximum batch size.

        Returns:
            The batch's cost model and its requests.
        """
        queue = self.queue
        self._last_batch_at = now
        if queue.chip_count == 1:
            return queue.pop_single_chip()
        cost_model = queue.select_cost_model()
        batch_size = min(self._get_batch_size(cost_model), max_chips)
        urgent_request = queue.peek_most_urgent()
        if queue.chip_count > batch_size:
            backlog_exceeds_deadline = cost_model.overload_cost(queue.chip_count) > queue.get_latest_deadline() - now
            # Chips close to their deadline would run in inefficiently small batches, and skip levels.
            is_about_to_expire = urgent_request.deadline - now < min(
                cost_model.overload_cost(batch_size / 2), now - urgent_request.arrival
            )
            if backlog_exceeds_deadline or is_about_to_expire or now < self._overloaded_until:
                self.overtaken_at = now
                batch_size = min(max(batch_size, self._get_overload_batch_size(cost_model, now)), max_chips)
                return cost_model, queue.pop_batch(cost_model, batch_size, newest_first=True)
        return cost_model, queue.pop_batch(
            cost_model, min(batch_size, cost_model.get_batch_size(urgent_request.deadline - now))
        )

    def is_overloaded(self, cost_model: CostModel, now: float) -> bool:
        """Return `True` if the levels beyond `cost_model.overload_depth` must be skipped.

        That is so if the queued chips, starting at `now`, have no time to spare even at `cost_model.overload_cost`.
        """
        queue = self.queue
        if not queue.chip_count or self._budget_s == math.inf:
            return False
        now += _RESERVED_BUDGET_FRACTION * self._budget_s
        next_batch_s = cost_model.overload_cost(min(queue.chip_count, self._get_batch_size(cost_model)))
        earliest_deadline = queue.peek_most_urgent().deadline
        latest_deadline = queue.get_latest_deadline()
        return (
            now + next_batch_s > earliest_deadline or now + cost_model.overload_cost(queue.chip_count) > latest_deadline
        )

    def _get_batch_size(self, cost_model: CostModel, budget_fraction: float = _MAX_BATCH_BUDGET_FRACTION) -> int:
        duration_s = max(_MAX_TIME_SLICE_S, _FIXED_COST_MULTIPLIER * cost_model.full_cost.fixed_s)
        return cost_model.get_batch_size(min(duration_s, budget_fraction * self._budget_s))

    def _get_overload_batch_size(self, cost_model: CostModel, now: float) -> int:
        """Return the largest batch size that meets the deadlines of every lane's newest chips.

        Those chips have most of their budget left, so a larger batch can amortize the fixed cost.
        """
        batch_size = self._get_batch_size(cost_model, _MAX_OVERLOAD_BATCH_BUDGET_FRACTION)
        lanes = self.queue.lanes.values()
        lane_quota = math.ceil(batch_size / len(lanes))
        deadline = min([lane[-min(math.ceil(lane_quota / lane[-1].chip_count), len(lane))].deadline for lane in lanes])
        return min(batch_size, cost_model.get_batch_size(deadline - now - _RESERVED_BUDGET_FRACTION * self._budget_s))
