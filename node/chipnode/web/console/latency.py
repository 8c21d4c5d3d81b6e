"""A node's latency histogram, and whether the node meets its budget."""

from bisect import bisect_left
from itertools import accumulate, zip_longest

from chipnode.protocol.messages import HealthMessage
from chipnode.web.console.counter_history import CounterHistory
from chipnode.web.server import JsonObject

LATENCY_WINDOW_S = 30.0
BUDGET_FRACTION = 0.99
"""The budget counts as met if this fraction of the chips is decided within it."""


def build_latency_histogram(health_history: CounterHistory[HealthMessage]) -> JsonObject:
    """Serialize the latencies of the last `LATENCY_WINDOW_S` of `health_history`, which must not be empty.

    Returns:
        `counts` has a bin up to each of `edges_ms`, one above the last edge, and one for late chips. `median_bin` and
        `tail_bin` index it. `on_time_fraction` is from the node's exact count, as a budget may lie within a bin; it is
        `None` if there is no budget, chip or count.
    """
    start_s, baseline = health_history.get_snapshot_before(LATENCY_WINDOW_S)
    end_s, health = health_history[-1]
    late_count = _count_late(health) - _count_late(baseline)
    counts = [*_subtract_counts(_get_decided_counts(health), _get_decided_counts(baseline)), late_count]
    cumulative_counts = list(accumulate(counts))
    total = cumulative_counts[-1]
    on_time_fraction = None
    if total and health.budget_ms is not None and health.over_budget_count is not None:
        over_budget_count = health.over_budget_count - (baseline.over_budget_count or 0)
        on_time_fraction = (total - late_count - over_budget_count) / total
    return {
        "span_s": end_s - start_s,
        "budget_ms": health.budget_ms,
        "edges_ms": health.latency_edges_ms,
        "counts": counts,
        "total": total,
        "median_bin": bisect_left(cumulative_counts, total / 2),
        "tail_bin": bisect_left(cumulative_counts, total * BUDGET_FRACTION),
        "on_time_fraction": on_time_fraction,
        "is_budget_met": None if on_time_fraction is None else on_time_fraction >= BUDGET_FRACTION,
    }


def _count_late(health: HealthMessage) -> int:
    return sum(sensor.counts.get("late", 0) for sensor in health.sensors.values())


def _get_decided_counts(health: HealthMessage) -> list[int]:
    """Return the histogram without late and invalid chips, whose fast rejections would bias it low."""
    return _subtract_counts(health.latency_counts, health.refused_latency_counts)


def _subtract_counts(counts: list[int], subtrahends: list[int]) -> list[int]:
    return [count - subtrahend for count, subtrahend in zip_longest(counts, subtrahends, fillvalue=0)]
