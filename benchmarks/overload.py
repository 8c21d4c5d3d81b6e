"""`make overload`: latency against load at a budget of 20 ms, and a check of the budget that `chipnode bench` advises.

The consumer measures each chip's latency from its scheduled send time.
"""

import argparse
import gc
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.bundles import get_bundle_path
from benchmarks.client import pack_stream
from benchmarks.utils import LONG_BUDGET_ARGS, get_list_path, load_shuffled, print_table, start_node
from chipnode.recognition.views.vector import downscale_image
from tests.harness import run_cli

BUDGET_MS = 20
LOADS = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4)
DURATION_S = 5
MAX_SIDE = 128
"""Larger chips are downscaled, so that the sender is not the bottleneck."""
ADVISED_LOAD = 0.9
"""The fraction of the reported capacity at which the advised budget is tested."""
COLUMNS = "Median, ms", "p99, ms", "Late", "Lost", "Truncated"


class LoadResult(NamedTuple):
    """Latencies, and fractions of chips, at one load. A truncated chip skipped a level to meet its budget."""

    p50_ms: float
    p99_ms: float
    late: float
    lost: float
    truncated: float
    goodput: float


def build_schedule(*phases):
    """Return the send offsets in seconds for consecutive `phases` of `(chips per second, seconds)`."""
    return np.cumsum([1 / rate for rate, seconds in phases for _ in range(int(rate * seconds))]).tolist()


def measure_load(client, chips, rate, best_rate):
    """Send `chips` at `rate` per second, and return a `LoadResult` whose `goodput` is relative to `best_rate`."""
    decisions = client.send_on_schedule(chips, due_s := build_schedule((rate, DURATION_S)))
    delays_ms = [decision["delay_ms"] for decision in decisions if decision["outcome"] != "late"]
    return LoadResult(
        p50_ms=np.median(delays_ms),
        p99_ms=np.quantile(delays_ms, 0.99),
        late=1 - len(delays_ms) / len(decisions),
        lost=1 - len(decisions) / len(due_s),
        truncated=np.mean([bool(decision["level"]) and decision["reason"] == "budget" for decision in decisions]),
        goodput=sum(decision["outcome"] == "recognized" for decision in decisions) / DURATION_S / best_rate,
    )


def measure_recovery_s(client, chips, capacity):
    """Return the seconds from the end of an overload to the first 0.1 s without a late or degraded decision."""
    decisions = client.send_on_schedule(chips, build_schedule((3 * capacity, 2), (capacity / 2, 2)))
    degraded_times_s = [
        decision["due_s"] - 2
        for decision in decisions
        if decision["reason"] in ("budget", "overload") or decision["delay_ms"] > BUDGET_MS
    ]
    times = np.array([0, *sorted(time for time in degraded_times_s if time > 0), np.inf])
    return times[np.argmax(np.diff(times) > 0.1)]


def plot_results(loads, results, path):
    figure = Figure(figsize=(9, 4), layout="constrained")
    latency_axes, fraction_axes = figure.subplots(1, 2)
    for key, label in (("p99_ms", "99th percentile"), ("p50_ms", "median")):
        latency_axes.plot(loads, [getattr(result, key) for result in results], "o-", label=label)
    latency_axes.axhline(BUDGET_MS, color="grey", linestyle="--", label="budget")
    latency_axes.set(ylabel="Latency of classified chips (ms)", ylim=(0, None))
    labels = {
        "goodput": "recognized, of the rate at capacity",
        "truncated": "truncated, of all",
        "late": "late, of all",
    }
    for key, label in labels.items():
        fraction_axes.plot(loads, [100 * getattr(result, key) for result in results], "o-", label=label)
    fraction_axes.set(ylabel="Per cent", ylim=(-3, None))
    for axes in (latency_axes, fraction_axes):
        axes.set(xlabel="Load, in multiples of capacity")
        axes.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


def measure_capacity(client, chips):
    """Return the chips per second, and the recognized chips per second, in the fastest of three runs."""
    capacity, decisions = max(
        (client.measure_throughput(pack_stream(chips * 2)) for _ in range(3)), key=lambda run: run[0]
    )
    return capacity, capacity * np.mean([decision["outcome"] == "recognized" for decision in decisions])


def measure_load_curve(name, loads):
    """Print and return a `LoadResult` for each of `loads`. Capacity drifts, so it is measured before each."""
    bundle = get_bundle_path(name, "thermal")
    chips = [downscale_image(chip, MAX_SIDE) for chip in load_shuffled(f"{name}-test")[0]]
    results = []
    rows = []
    with start_node(bundle, *LONG_BUDGET_ARGS) as reference, start_node(bundle, "--budget-ms", BUDGET_MS) as client:
        for load in loads:
            capacity, best_rate = measure_capacity(reference, chips)
            results.append(result := measure_load(client, chips, load * capacity, best_rate))
            rows.append((f"{load:g}×", f"{capacity:,.0f}", *format_cells(result), f"{result.goodput:.0%}"))
        print(f"`{name}` is normal again {measure_recovery_s(client, chips, capacity):.2f} s after an overload.")
    print_table(("Load", "Capacity, chips a second", *COLUMNS, "Recognized, of the rate at capacity"), rows)
    return results


def check_advised_budget(name, recipe):
    """Run `chipnode bench` with its defaults, then test its advised budget on a new node with another feed."""
    bundle = get_bundle_path(name, recipe)
    chips, _ = load_shuffled(f"{name}-test")
    report = json.loads(run_cli("bench", bundle, get_list_path(f"{name}-test"), "--json").stdout)
    capacity = report["capacity"]["chips_per_s"]
    budget_ms = report["budget_ms"]
    with start_node(bundle, "--budget-ms", budget_ms) as client:
        result = measure_load(client, chips, ADVISED_LOAD * capacity, capacity)
    return f"`{recipe}` on `{name}-test`", f"{capacity:,.0f}", budget_ms, *format_cells(result)


def format_cells(result):
    """Format a `LoadResult` as the cells under `COLUMNS`."""
    return *(f"{getattr(result, key):.1f}" for key in ("p50_ms", "p99_ms")), *(
        f"{getattr(result, key):.2%}" for key in ("late", "lost", "truncated")
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("curve", "advice"))
    parser.add_argument("--plot", type=Path, default=Path("build/overload.png"))
    parser.add_argument("--loads", type=float, nargs="+", default=LOADS, help="multiples of the capacity")
    options = parser.parse_args()
    gc.disable()  # A full collection would stall the sender for several budgets.
    if options.only != "advice":
        # `shapes` has an expensive second level to skip. `air` has none, so the cost of dropping a chip dominates.
        plot_results(options.loads, measure_load_curve("shapes", options.loads), options.plot)
        measure_load_curve("air", options.loads)
    if options.only != "curve":
        print_table(
            (f"At {ADVISED_LOAD:.0%} of capacity", "Capacity, chips a second", "Advised budget, ms", *COLUMNS),
            (check_advised_budget(*case) for case in (("ten", "sar"), ("air", "thermal"))),
        )


if __name__ == "__main__":
    main()
