"""The measurements of `make sweep`, and the rows that compare two input sizes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.utils import Usage, get_child_cpu_s, get_child_peak_mb, measure_cpu_s

HEADER = "Size", "Start-up, s", "CPU, s", "µs a unit", "Peak MB", "Superlinear"
SCALES = 1, 10

_MAX_UNIT_COST_RATIO = 1.5
"""A cost per unit that grows by more than this factor is superlinear. CPU time varies by less on a loaded host."""


class Workspace(NamedTuple):
    """The directory that caches inputs and bundles, and the bundles that the user supplied."""

    directory: Path
    thermal_bundle: Path | None = None
    sar_bundle: Path | None = None


class Row(NamedTuple):
    """One job at each of `sizes`, which count `unit`, with the `Usage` of each."""

    title: str
    unit: str
    sizes: Sequence[float]
    usages: Sequence[Usage]

    def find_superlinear_costs(self):
        """Return the names of the costs that grow faster than the size."""
        small, large = self.usages
        max_ratio = _MAX_UNIT_COST_RATIO * self.sizes[1] / self.sizes[0]
        costs = zip(("CPU", "memory", "start-up"), small, large, strict=True)
        return [name for name, small_cost, large_cost in costs if small_cost and large_cost > max_ratio * small_cost]

    def format_cells(self):
        """Return the title and one cell for each column of `HEADER`."""
        cpu_s, peak_mb, startup_s = zip(*self.usages, strict=True)
        unit_costs_us = [1e6 * seconds / size for seconds, size in zip(cpu_s, self.sizes, strict=True)]
        return (
            self.title,
            f"{_format_values(self.sizes, 0)} {self.unit}",
            _format_values(startup_s, 1),
            _format_values(cpu_s, 2),
            _format_values(unit_costs_us, 0 if min(unit_costs_us) >= 10 else 2),
            _format_values(peak_mb, 0),
            ", ".join(self.find_superlinear_costs()),
        )


def _format_values(values, decimals):
    return "" if None in values else " → ".join(f"{value:,.{decimals}f}" for value in values)


def iter_rows(subject, unit, sizes, usages_by_size):
    """Yield a `Row` for each interface. `usages_by_size` has, for each of `sizes`, a `Usage` by interface."""
    small, large = usages_by_size
    for interface in small:
        yield Row(f"{subject}: {interface}", unit, sizes, (small[interface], large[interface]))


def measure_call(function, *arguments):
    """Return the `Usage` of `function(*arguments)` in this process, whose memory is not that of one call."""
    return Usage(measure_cpu_s(function, *arguments))


class ProcessMeter:
    """A meter of the `Usage` of the running process `child`, whose start-up is taken to end now."""

    def __init__(self, child):
        self._child = child
        self._startup_s = get_child_cpu_s(child)

    def read_usage(self):
        """Return the usage since this meter was created."""
        return Usage(get_child_cpu_s(self._child) - self._startup_s, get_child_peak_mb(self._child), self._startup_s)
