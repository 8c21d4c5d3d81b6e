"""The sweep of chips: training, the commands that read chips, and each chip format through each interface."""

import os
import tempfile
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path

import numpy as np

from benchmarks.artifacts import to_raw_counts
from benchmarks.client import pack_stream
from benchmarks.sweep import simulated_chips
from benchmarks.sweep.bundles import TRAINING_CASES, get_chip_bundle, write_training_chips
from benchmarks.sweep.measurement import SCALES, Row, iter_rows, measure_call
from benchmarks.sweep.node import measure_node
from benchmarks.sweep.simulated_chips import keep_unchanged, resize_chip, simulate_dataset, write_dataset
from benchmarks.utils import LONG_BUDGET_ARGS, Usage, measure_command, measure_cpu_s, start_node
from chipnode import Recognizer
from chipnode.cli.commands.classify import classify
from chipnode_export.simulation import radar, thermal

FORMAT_CASES = {
    # The bundle, the simulator and the transform. The cases of one bundle are adjacent, and share a node.
    "`sar`": ("sar", radar, keep_unchanged),
    "`sar`, complex": ("sar", radar, lambda chip: chip * np.complex64(1j)),
    "`sar`, padded": ("sar", radar, simulated_chips.add_padding),
    "`sar`, rotated": ("sar", radar, simulated_chips.rotate_chip),
    "`sar`, `--scale db`": ("db", radar, simulated_chips.to_decibels),
    "`sar`, two bands": ("dual", radar, simulated_chips.add_second_band),
    "`hpsmcf`": ("hpsmcf", radar, keep_unchanged),
    "`thermal`": ("thermal", thermal, keep_unchanged),
    "`thermal`, raw counts": ("thermal", thermal, to_raw_counts),
    "`thermal`, padded": ("thermal", thermal, simulated_chips.add_padding),
    "`thermal`, rotated": ("thermal", thermal, simulated_chips.rotate_chip),
    "`thermal`, dead pixels": ("thermal", thermal, simulated_chips.add_dead_pixels),
    "`thermal`, stripes": ("thermal", thermal, simulated_chips.add_raw_stripes),
    "`svm-dtw`": ("svm-dtw", thermal, keep_unchanged),
}
CHIP_SIDES = 96, 304
"""The second side has ten times the pixels of the first."""
CHIP_COUNT = 64


def iter_training_rows(workspace):
    for name, (recipe, *_, count) in TRAINING_CASES.items():
        counts = [count * scale for scale in SCALES]
        options = "--recipe", recipe, "--out", workspace.directory / "trained.chipnode"
        directories = [write_training_chips(workspace.directory, name, count) for count in counts]
        yield Row(
            f"`train`, {name}", "chips", counts, [measure_command("train", path, *options) for path in directories]
        )


def iter_command_rows(workspace):
    directory = workspace.directory

    def measure_commands(name, simulator, count):
        bundle = get_chip_bundle(workspace, name)
        chips, labels = simulate_dataset(simulator, count, seed=1)
        data_directory = write_dataset(directory / f"test-{name}-{count}", chips, labels)
        recording = tempfile.mkdtemp(dir=directory)
        with start_node(bundle, *LONG_BUDGET_ARGS, "--record", recording) as client:
            client.measure_throughput(pack_stream(chips))
        command_lines = [
            ("classify", bundle, data_directory),
            ("evaluate", bundle, data_directory, "--report", directory / "report.html"),
            ("calibrate", bundle, data_directory, "--out", directory / "calibrated.chipnode"),
            ("compare", bundle, directory / "calibrated.chipnode", data_directory),
            ("replay", recording, "--model", bundle),
        ]
        return {f"`{arguments[0]}`": measure_command(*arguments, check=False) for arguments in command_lines}

    for name, simulator, count in ("sar", radar, 500), ("thermal", thermal, 100):
        counts = [count * scale for scale in SCALES]
        yield from iter_rows(name, "chips", counts, [measure_commands(name, simulator, count) for count in counts])


def iter_format_rows(workspace):
    """Yield the cost of `CHIP_COUNT` chips of each format, by their total number of pixels."""

    def measure_interfaces(bundle, client, chips):
        recognizer = Recognizer.load(bundle)
        with tempfile.TemporaryDirectory() as directory, Path(os.devnull).open("w") as sink, redirect_stdout(sink):
            write_dataset(Path(directory), chips, ["chips"] * len(chips))
            load_s = measure_cpu_s(Recognizer.load, bundle)
            command_s = measure_cpu_s(classify, bundle, [directory])
        bands = {"bands": 2} if chips[0].ndim == 3 else {}
        return {
            "Python": min(measure_call(recognizer.classify, chips) for _ in range(2)),
            "`classify`": Usage(command_s, startup_s=load_s),
            "a node": min(measure_node(client, pack_stream(chips, **bands)) for _ in range(2)),
        }

    for name, cases in groupby(FORMAT_CASES.items(), lambda item: item[1][0]):
        with start_node(bundle := get_chip_bundle(workspace, name), *LONG_BUDGET_ARGS) as client:
            for title, (_, simulator, transform) in cases:
                chips, _ = simulate_dataset(simulator, CHIP_COUNT, seed=1)
                batches = [[transform(resize_chip(chip, side, simulator)) for chip in chips] for side in CHIP_SIDES]
                sizes = [sum(chip.size for chip in batch) / 1000 for batch in batches]
                yield from iter_rows(
                    title, "kpx", sizes, [measure_interfaces(bundle, client, batch) for batch in batches]
                )
