"""Shared benchmark utilities: data loading, node processes, timing and Markdown tables."""

import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.client import Client
from chipnode.files.datasets import list_chips, read_chips
from tests.harness import NodeProcess

LONG_BUDGET_ARGS = ("--budget-ms", 600_000)
"""Node options with a budget so long that no chip is late or exits the cascade for lack of time."""

_MEASURED_PROGRAM = """
import atexit, importlib, pathlib, sys, time
from chipnode.cli.commands import main

def report_usage():
    print(startup_s, time.process_time(), pathlib.Path("/proc/self/status").read_text(), file=sys.stderr)

def end_startup(*_):
    global startup_s
    startup_s = time.process_time()

command = importlib.import_module(f"chipnode.cli.commands.{sys.argv[1]}")
if sys.argv[1] == "detect":
    command.notify_systemd = end_startup
else:
    end_startup()
atexit.register(report_usage)
main()
"""
"""Runs `chipnode` and reports its CPU time and memory. `getrusage` is unusable: a child inherits its parent's peak."""


class Usage(NamedTuple):
    """The resources that a job used. `cpu_s` excludes `startup_s`, and `None` means not measured."""

    cpu_s: float
    peak_mb: float | None = None
    startup_s: float | None = None


class ChipList(NamedTuple):
    """The pixels, labels and groups of a chip list, as parallel sequences."""

    pixels: list
    labels: np.ndarray
    groups: np.ndarray

    def select(self, mask):
        """Return the chips for which the boolean array `mask` is true."""
        return ChipList([self.pixels[index] for index in np.flatnonzero(mask)], self.labels[mask], self.groups[mask])


def get_list_path(name):
    """Return the path of the list `name` under CHIPNODE_DATA. Exit if that variable is unset."""
    if not os.environ.get("CHIPNODE_DATA"):
        sys.exit("Set CHIPNODE_DATA to the directory of the evaluation data.")
    return Path(os.environ["CHIPNODE_DATA"]) / "lists" / f"{name}.csv"


@cache
def load_chips(name):
    """Read the list `name` into a cached `ChipList`."""
    entries = list_chips(get_list_path(name))
    return ChipList(read_chips(entries), *np.array([(chip.label, chip.group) for chip in entries]).T)


def load_shuffled(name):
    """Return the chips and the labels of the list `name`, in a fixed random order."""
    chips = load_chips(name)
    order = np.random.default_rng(0).permutation(len(chips.labels))
    return [chips.pixels[index] for index in order], chips.labels[order]


@contextmanager
def start_node(*arguments, **options):
    """Start `chipnode serve` and yield a connected `Client`, whose `node` attribute is the process.

    Args:
        *arguments: The command's arguments.
        **options: ZeroMQ socket options for the client.
    """
    with NodeProcess(*arguments) as node, closing(Client(node.listen, node.publish, **options)) as client:
        client.node = node
        yield client


def measure_wall_s(function, *arguments):
    """Return the wall-clock seconds that `function(*arguments)` takes."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_cpu_s(function, *arguments):
    """Return the CPU seconds that `function(*arguments)` takes in this process."""
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def get_child_cpu_s(child):
    """Return the CPU seconds that the running process `child` has used, summed over its threads."""
    return get_process_cpu_s(child.popen.pid)


def get_process_cpu_s(pid):
    """Return the CPU seconds that the running process with the id `pid` has used, summed over its threads."""
    return time.clock_gettime(~pid << 3 | 2)  # This is Linux's `clock_getcpuclockid`, which Python lacks.


def get_child_peak_mb(child):
    """Return the peak resident memory of the running process `child`, in MB."""
    return parse_peak_mb(Path(f"/proc/{child.popen.pid}/status").read_text())


def parse_peak_mb(status):
    """Return the peak resident memory in MB from `status`, the text of `/proc/PID/status`."""
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure_command(*arguments, check=True, output=None):
    """Run `chipnode`, and return its `Usage`. The start-up is the command's import, or for `detect` its whole setup.

    Args:
        *arguments: The command's name and arguments.
        check: Require the exit status 0. Otherwise only an error message fails the measurement.
        output: A list to which the lines of the standard output are appended.
    """
    command = [sys.executable, "-c", _MEASURED_PROGRAM, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OPENCV_FOR_THREADS_NUM": "1"})
    assert not (check and process.returncode) and "chipnode: error" not in process.stderr, process.stderr
    if output is not None:
        output += process.stdout.splitlines()
    log, _, status = process.stderr.rpartition(" Name:")
    startup_s, total_s = map(float, log.split()[-2:])
    return Usage(total_s - startup_s, parse_peak_mb(status), startup_s)


def measure_batch_rate(predict, inputs):
    """Return the inputs per second that `predict` processes in batches of 64."""
    return len(inputs) / measure_wall_s(
        lambda: [predict(inputs[start : start + 64]) for start in range(0, len(inputs), 64)]
    )


def format_percentages(*fractions, decimals=1):
    """Format `fractions` as percentages without a percent sign. `None` becomes an empty cell."""
    return ["" if fraction is None else f"{100 * fraction:.{decimals}f}" for fraction in fractions]


def exit_on_violations(title, metrics, bounds):
    """Exit with status 1, naming each metric that is outside its bounds.

    Args:
        title: What was measured.
        metrics: The values by name. `None` violates any bounds.
        bounds: `(minimum, maximum)` by name.
    """
    violations = [
        f"{title}: {name} is {metrics[name]}, outside [{minimum}, {maximum}]"
        for name, (minimum, maximum) in bounds.items()
        if metrics[name] is None or not minimum <= metrics[name] <= maximum
    ]
    if violations:
        sys.exit("\n".join(violations))


def print_table(header, rows):
    """Print `header` and `rows` as a Markdown table, flushing after each row."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
