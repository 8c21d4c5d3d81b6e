"""Prediction of each level's duration: benchmarked at startup, and corrected from measured batches."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from chipnode.imaging.arrays import ImageArray
from chipnode.recognition.batch import MAX_BATCH_PIXELS, Batch
from chipnode.recognition.recognizer import Recognizer, make_probe_chips

Clock = Callable[[], float]
"""A monotonic clock, in seconds."""

SMALL_SIDE = 128
"""The side, in pixels, of the small chips in the startup benchmark."""
LARGE_SIDE = 512
"""The side, in pixels, of the large chip in the startup benchmark."""

MAX_BATCH_CHIPS = 256
"""The maximum batch size. The fixed cost, about that of 25 radar chips, is then a tenth of the batch's duration."""

_LEARNING_RATE = 0.3
"""The fraction of the prediction error, on a log scale, that one batch corrects."""
_ERROR_RATIO_RANGE = (0.25, 3.0)
"""The ratio of measured to predicted time is clipped to this range, so that one stall cannot disable a level."""
_MIN_TERM_FRACTION = 0.02
"""Each term's minimum initial fraction of a chip's duration. Updates are multiplicative, so 0 would stay 0."""
_DECAY_TIME_S = 5.0
"""After this long unused, a level's cost decays to its initial estimate, with this time constant."""
_EXIT_RATE_WINDOW_CHIPS = 500
"""A level's exit rate is an exponential moving average over about this many chips."""
_MIN_THROUGHPUT_GAIN = 1.2
"""Under overload, a deeper cascade is used only if it recognizes more chips per second by this factor."""


class LevelRun(Struct, gc=False):
    """The measurements of one level on one batch."""

    chip_count: int
    duration_s: float = 0.0
    recognized_count: int = 0


class LinearCost:
    """A linear cost model: a batch takes `fixed_s + chip_count * per_chip_s` seconds."""

    def __init__(self, fixed_s: float, per_chip_s: float) -> None:
        self.fixed_s = fixed_s
        self.per_chip_s = per_chip_s
        self._initial_fixed_s = fixed_s
        self._initial_per_chip_s = per_chip_s
        self._unused_s = 0.0

    def __call__(self, chip_count: float) -> float:
        """Return the predicted duration of a batch of `chip_count` chips, in seconds."""
        return self.fixed_s + chip_count * self.per_chip_s

    def update(self, chip_count: int, duration_s: float) -> None:
        """Adjust the model towards a batch of `chip_count` chips that took `duration_s`.

        Each term is corrected in proportion to its fraction of the prediction.
        """
        predicted_s = self.fixed_s + chip_count * self.per_chip_s
        error_ratio = min(max(duration_s / predicted_s, _ERROR_RATIO_RANGE[0]), _ERROR_RATIO_RANGE[1])
        fixed_fraction = self.fixed_s / predicted_s
        self.fixed_s *= error_ratio ** (_LEARNING_RATE * fixed_fraction)
        self.per_chip_s *= error_ratio ** (_LEARNING_RATE * (1 - fixed_fraction))
        self._unused_s = 0.0

    def decay(self, elapsed_s: float) -> None:
        """Advance time by `elapsed_s`, and lower an unused cost towards its initial estimate.

        A level whose predicted cost is too high never runs, so `update` would never correct it.
        """
        if self._unused_s > _DECAY_TIME_S:
            decay_fraction = elapsed_s / _DECAY_TIME_S
            self.fixed_s -= max(self.fixed_s - self._initial_fixed_s, 0) * decay_fraction
            self.per_chip_s -= max(self.per_chip_s - self._initial_per_chip_s, 0) * decay_fraction
        self._unused_s += elapsed_s


class LevelTiming(NamedTuple):
    """One level's startup benchmark: its cost per batch, per small chip, and per additional pixel."""

    fixed_s: float
    per_chip_s: float
    per_pixel_s: float

    def estimate_cost(self, pixel_count: int) -> LinearCost:
        """Return the initial cost estimate for chips of `pixel_count` pixels."""
        return LinearCost(self.fixed_s, self.per_chip_s + self.per_pixel_s * max(pixel_count - SMALL_SIDE**2, 0))


def measure_level_timings(recognizer: Recognizer, clock: Clock, cpu_clock: Clock) -> list[LevelTiming]:
    """Benchmark each level on one small chip, a batch of small chips, and one large chip.

    Args:
        recognizer: The cascade to benchmark.
        clock: Measures the costs per batch and per chip.
        cpu_clock: Measures the cost per pixel. That cost is extrapolated, and a chip that is predicted to be too slow
            never runs, so CPU contention at startup must not inflate it.

    Returns:
        One timing per level, in cascade order.
    """

    def time_levels(chips: ImageArray, clock: Clock) -> list[float]:
        durations = []
        rows = np.arange(len(chips))
        for _ in range(2):  # The first run fills caches.
            timestamps = [clock()]
            batch = Batch([chips])
            # With no chip admitted, this runs only the validation and preprocessing that precede level 1.
            recognizer.infer_batch(batch, lambda _, undecided_rows: undecided_rows[:0])
            for level_index in range(len(recognizer.views)):
                recognizer.compute_masses(level_index, batch, rows)
                timestamps.append(clock())
            durations.append(np.diff(timestamps))
        return [max(float(min_duration_s), 1e-6) for min_duration_s in np.min(durations, axis=0)]

    bands = recognizer.manifest.bands
    small_chips = make_probe_chips(8, SMALL_SIDE, bands)
    large_chip = make_probe_chips(1, LARGE_SIDE, bands).astype(np.uint16)
    pixel_costs_s = (
        np.subtract(time_levels(large_chip, cpu_clock), time_levels(small_chips[:1], cpu_clock)).clip(0).tolist()
    )
    timings = []
    for single_s, batch_s, pixel_cost_s in zip(
        time_levels(small_chips[:1], clock), time_levels(small_chips, clock), pixel_costs_s, strict=True
    ):
        per_chip_s = min(
            max((batch_s - single_s) / (len(small_chips) - 1), _MIN_TERM_FRACTION * single_s),
            (1 - _MIN_TERM_FRACTION) * single_s,
        )
        timings.append(LevelTiming(single_s - per_chip_s, per_chip_s, pixel_cost_s / (LARGE_SIDE**2 - SMALL_SIDE**2)))
    return timings


def get_size_class(pixel_count: int) -> int:
    """Return the representative pixel count for a chip of `pixel_count` pixels.

    Chips in the same size class share a cost model, and can share a batch.
    """
    if pixel_count >= LARGE_SIDE**2:
        return 3 << (pixel_count.bit_length() - 2)  # A class for each doubling of the pixels.
    # So that batches stay full, there is a class for each doubling of the side, and one for all small chips.
    return max(1 << (pixel_count.bit_length() & ~1), SMALL_SIDE**2)


class CostModel:
    """The predicted duration and exit rate of each level of a bundle, for one size class.

    Args:
        recognizer: The bundle's recognizer.
        timings: The result of `measure_level_timings`.
        pixel_count: The size class, from `get_size_class`.
    """

    def __init__(self, recognizer: Recognizer, timings: Sequence[LevelTiming], pixel_count: int) -> None:
        self.recognizer = recognizer
        self.costs = [timing.estimate_cost(pixel_count) for timing in timings]
        self.full_cost = LinearCost(0, 0)
        """The expected cost if every chip runs until it exits the cascade."""
        self.overload_depth = 1
        """The number of levels to run under overload: the depth that recognizes the most chips per second."""
        self.overload_cost = LinearCost(0, 0)
        """The expected cost of the first `overload_depth` levels."""
        self.large_chip_s = 0.0
        """The `full_cost` of one chip if the size class is large, and otherwise 0."""
        self._is_large = pixel_count > LARGE_SIDE**2
        self._max_batch_chips = min(MAX_BATCH_CHIPS, MAX_BATCH_PIXELS // pixel_count or 1)
        self._exit_rates = [
            0.0 if thresholds.alone is thresholds.fused is None else 0.5 for thresholds in recognizer.policy.exits
        ]
        self._update_plans()

    def get_batch_size(self, duration_s: float) -> int:
        """Return the number of chips whose `full_cost` fits in `duration_s`, from 1 to the maximum batch size."""
        chip_count = (duration_s - self.full_cost.fixed_s) / self.full_cost.per_chip_s
        return int(min(max(chip_count, 1), self._max_batch_chips))

    def update(self, runs: Sequence[LevelRun]) -> None:
        """Update the costs and exit rates from `runs`, which has one entry per level that ran, in order."""
        for level_index, run in enumerate(runs):
            self.costs[level_index].update(run.chip_count, run.duration_s)
            weight = -math.expm1(-run.chip_count / _EXIT_RATE_WINDOW_CHIPS)
            measured_rate = run.recognized_count / run.chip_count
            self._exit_rates[level_index] += weight * (measured_rate - self._exit_rates[level_index])
        self._update_plans()

    def decay(self, elapsed_s: float) -> None:
        """Apply `LinearCost.decay` for `elapsed_s` to every level."""
        for cost in self.costs:
            cost.decay(elapsed_s)
        self._update_plans()

    def _update_plans(self) -> None:
        fixed_s = 0.0
        per_chip_s = 0.0
        recognized_fraction = 0.0
        remaining_fraction = 1.0
        best_throughput = -1.0
        for level_index, cost in enumerate(self.costs):
            exit_rate = self._exit_rates[level_index]
            fixed_s += cost.fixed_s
            per_chip_s += remaining_fraction * cost.per_chip_s
            recognized_fraction += remaining_fraction * exit_rate
            remaining_fraction *= 1 - exit_rate
            if recognized_fraction / per_chip_s > best_throughput * _MIN_THROUGHPUT_GAIN:
                best_throughput = recognized_fraction / per_chip_s
                self.overload_depth = level_index + 1
                self.overload_cost.fixed_s = fixed_s
                self.overload_cost.per_chip_s = per_chip_s
        self.full_cost.fixed_s = fixed_s
        self.full_cost.per_chip_s = per_chip_s
        self.large_chip_s = fixed_s + per_chip_s if self._is_large else 0.0
