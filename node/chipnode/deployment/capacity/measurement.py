"""Capacity planning for a node: throughput, latency at several loads, and a recommended budget."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, field

from chipnode.deployment.capacity.load_generator import LatencyResult, ThroughputResult, start_node_with_load
from chipnode.files.datasets import list_chips, read_chips
from chipnode.files.formats.bands import BandNumbers
from chipnode.imaging.arrays import ImageArray
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.recognizer import make_probe_chips
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

MAX_DEADLINE_MISS_RATE = 0.01
"""The maximum deadline miss rate at which a recommended budget passes validation."""

_MAX_SAMPLE_SIZE = 512
"""The maximum number of user chips to sample: enough to estimate each level's exit fraction to about 2%."""
_LOAD_FRACTIONS = (0.1, 0.5, 0.9)
"""The fractions of the throughput at which latency is measured. The last is the default planned load."""
_MAX_VALIDATION_ATTEMPTS = 3
"""The maximum number of budgets to validate. Each is at least twice the previous one."""
_LONG_BUDGET_MS = 600_000
"""A budget that never expires during a measurement."""
_ROUND_BUDGETS_MS: list[int] = [multiplier * 10**exponent for exponent in range(1, 7) for multiplier in (1, 2, 3, 5)]


class CapacityReport(Struct):
    """The results of `chipnode bench`."""

    bundle_id: str = field(name="model")
    uses_user_chips: bool = field(name="own_chips")
    throughput: ThroughputResult = field(name="capacity")
    latency_trials: list[LatencyResult] = field(name="unhurried")
    """The latency at each load, measured with no deadline."""
    budget_ms: int
    """The recommended `--budget-ms`."""
    validation: LatencyResult = field(name="check")
    """The latency at the planned rate, on a node with a budget of `budget_ms`."""


def measure_capacity(
    bundle: Path, data: Path | None, rate: float | None, seconds: float, options: Sequence[str]
) -> CapacityReport:
    """Measure a node's throughput and latency, then recommend a budget and validate it.

    Args:
        bundle: The bundle to serve.
        data: The chips to sample from, or `None` for synthetic chips.
        rate: The planned load in chips per second, or `None` for 90% of the throughput.
        seconds: The duration of each measurement.
        options: Additional arguments of `chipnode serve`.

    Raises:
        ChipnodeError: `rate` is not below the measured throughput, an input is invalid, or the node failed.
    """
    loaded_bundle = Bundle.load(bundle)
    chips = (
        _sample_chips(data, loaded_bundle.manifest.source_bands)
        if data
        else list(make_probe_chips(64, bands=loaded_bundle.manifest.bands))
    )
    arguments = [str(bundle.absolute()), *options]

    with start_node_with_load(arguments, _LONG_BUDGET_MS, chips) as generator:
        generator.measure_throughput(seconds / 4)  # Warm up the node's cost model.
        throughput = generator.measure_throughput(seconds)
        max_rate = throughput.chips_per_s
        if rate and rate >= max_rate:
            raise ChipnodeError(
                f"--rate {rate:g} exceeds one node's throughput of {max_rate:.0f} chips per second on this host; "
                "distribute the sensors over several nodes, or increase --threads"
            )
        log.info("throughput is %.0f chips per second; measuring latency at constant rates", max_rate)
        rate = rate or max_rate * _LOAD_FRACTIONS[-1]
        trial_rates = sorted({rate, *(max_rate * fraction for fraction in _LOAD_FRACTIONS)})
        trials = [generator.measure_latency(trial_rate, seconds) for trial_rate in trial_rates]
    # A low rate gives too few samples for a p99, so the trial at the lowest load fraction is always included.
    relevant_trials = [trial for trial in trials if trial.chips_per_s <= max(rate, max_rate * _LOAD_FRACTIONS[0])]
    latency_bound_ms = max(trial.p99_ms for trial in relevant_trials)
    for _ in range(_MAX_VALIDATION_ATTEMPTS):
        budget_ms = recommend_budget_ms(latency_bound_ms)
        with start_node_with_load(arguments, budget_ms, chips) as generator:
            generator.measure_latency(rate, seconds / 4)
            validation = generator.measure_latency(rate, seconds)
        if validation.deadline_miss_rate <= MAX_DEADLINE_MISS_RATE:
            break
        latency_bound_ms = budget_ms
    return CapacityReport(loaded_bundle.id, bool(data), throughput, trials, budget_ms, validation)


def recommend_budget_ms(p99_ms: float) -> int:
    """Return the smallest round budget of at least `2 * p99_ms`. The margin covers stalls that a short run misses."""
    return next(budget_ms for budget_ms in _ROUND_BUDGETS_MS if budget_ms >= 2 * p99_ms)


def _sample_chips(data: Path, bands: BandNumbers) -> list[ImageArray]:
    """Read a shuffled sample of `data`. Lists are sorted by class, and classes exit at different levels."""
    entries = list_chips(data, bands)
    return read_chips(random.Random(0).sample(entries, min(len(entries), _MAX_SAMPLE_SIZE)))
