"""`make bench`: chipnode against its baselines, on one inference thread each.

Each run restarts every process and reports the median of its rounds. The table shows the range over the runs.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import bundles, speed_detect, speed_radar, speed_thermal
from benchmarks.utils import exit_on_violations, print_table

SUITES = {"radar": speed_radar, "thermal": speed_thermal, "detect": speed_detect}


def run_suite(suite, round_count):
    """Return each benchmark's rate in every round. They are interleaved, so that drift affects them equally."""
    cv2.setNumThreads(1)
    with threadpool_limits(1), ExitStack() as stack:
        benchmarks = SUITES[suite].build_benchmarks(stack)
        rates = np.array([[measure_rate() for measure_rate in benchmarks.values()] for _ in range(round_count)])
    return dict(zip(benchmarks, rates.T, strict=True))


def print_report(runs, pairs):
    """Print the cost of both benchmarks in each of `pairs`, and the ratio of their rates over `runs`.

    Returns:
        By subject, the median ratio of its last pair.
    """
    rates = {name: np.array([run_rates[name] for run_rates in runs]) for name in runs[0]}
    costs_us = {name: f"{1e6 / np.median(values):,.1f}" for name, values in rates.items()}
    run_ratios = {
        (subject, baseline): np.median(rates[subject] / rates[baseline], axis=1) for subject, baseline in pairs
    }

    def format_row(subject, baseline):
        ratios = run_ratios[subject, baseline]
        spread = f"{np.median(ratios):.2f}× ({ratios.min():.2f} to {ratios.max():.2f})"
        return subject, costs_us[subject], baseline, costs_us[baseline], spread

    header = "Subject", "µs", "Baseline", "µs", f"Speedup: median (worst to best of {len(runs)} runs)"
    print_table(header, (format_row(*pair) for pair in pairs))
    return {subject: np.median(ratios) for (subject, _), ratios in run_ratios.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SUITES)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"Bundles are cached in {bundles.get_cache_directory()}.")
    speedups = {}
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for suite in [options.only] if options.only else SUITES:
            runs = [pool.submit(run_suite, suite, options.rounds).result() for _ in range(options.runs)]
            speedups |= print_report(runs, SUITES[suite].COMPARISONS)
    bounds = {title: (minimum, math.inf) for title, minimum in speed_detect.MIN_SPEEDUPS.items() if title in speedups}
    exit_on_violations("speedup", speedups, bounds)


if __name__ == "__main__":
    main()
