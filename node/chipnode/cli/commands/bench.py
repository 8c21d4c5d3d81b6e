"""The `chipnode bench` command."""

import signal
from pathlib import Path
from typing import Annotated

from chipnode.cli.formatting import print_json
from chipnode.cli.options import POSITIVE_PARAMETER, JsonFlag, PositiveFloat
from chipnode.deployment.capacity.measurement import MAX_DEADLINE_MISS_RATE, CapacityReport, measure_capacity
from chipnode.recognition.session import CPU_PROVIDER

_HIGH_GENERATOR_UTILIZATION = 0.7
"""The utilization above which the load generator, not the node, may have limited the throughput."""


def bench(
    bundle: Path,
    data: Path | None = None,
    /,
    *,
    rate: Annotated[float | None, POSITIVE_PARAMETER] = None,
    seconds: PositiveFloat = 3.0,
    json: JsonFlag = False,
    threads: Annotated[int, POSITIVE_PARAMETER] = 1,
    provider: str = CPU_PROVIDER,
) -> None:
    """Measure throughput and latency on this host, and recommend a value for --budget-ms.

    It starts its own node and streams chips through it. Stop other workloads first.

    Args:
        bundle: A file from `chipnode train`.
        data: The chips to send: a directory, a CSV list or a file. Default: synthetic chips of no known class.
        rate: The expected load in chips per second. Default: 90% of the measured throughput.
        seconds: The duration of each measurement.
        threads: The number of inference threads.
        provider: An onnxruntime execution provider.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report = measure_capacity(bundle, data, rate, seconds, [f"--threads={threads}", f"--provider={provider}"])
    if json:
        print_json(report)
    else:
        print(format_capacity_report(report))


def format_capacity_report(report: CapacityReport) -> str:
    """Format `report` as text, with a warning for each condition that makes it unreliable."""
    throughput = report.throughput
    validation = report.validation
    exit_fractions = ", ".join(
        f"{fraction:.0%} at level {level}" for level, fraction in throughput.exit_fractions.items()
    )
    lines = [
        f"One node sustains {_format_rate(throughput.chips_per_s)} chips per second on this host, end to end.",
        f"Exits: {exit_fractions}.",
        "",
        "       chips/s   load    p50 ms    p99 ms",
        *(
            f"{_format_rate(trial.chips_per_s):>14} {trial.chips_per_s / throughput.chips_per_s:6.0%} "
            f"{trial.p50_ms:9.1f} {trial.p99_ms:9.1f}"
            for trial in report.latency_trials
        ),
        "",
        f"For {_format_rate(validation.chips_per_s)} chips per second, set --budget-ms {report.budget_ms}.",
        f"With it, p99 was {validation.p99_ms:.1f} ms, with {validation.deadline_miss_rate:.1%} deadline misses.",
    ]
    if validation.deadline_miss_rate > MAX_DEADLINE_MISS_RATE:
        lines.append("The miss rate is too high: stop other workloads and measure again, or pass a lower --rate.")
    if throughput.generator_utilization > _HIGH_GENERATOR_UTILIZATION:
        lines.append("The load generator was nearly saturated, so the node's throughput may be higher.")
    if not report.uses_user_chips:
        lines.append("These were synthetic chips. For representative results, pass your own chips as DATA.")
    return "\n".join(lines)


def _format_rate(chips_per_s: float) -> str:
    return f"{chips_per_s:.0f}" if chips_per_s >= 10 else f"{chips_per_s:.2g}"
