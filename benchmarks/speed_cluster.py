"""The speed of `detect --cluster` with one worker and with two, on a scheduler on loopback. It takes about 70 s.

Run `python -m benchmarks.speed_cluster BUNDLE DIRECTORY` on an idle host. Each time is the wall time of the whole
command, including its start-up. The exit status is 1 if the speedup is under `MIN_SPEEDUP` or the outputs differ.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

from distributed import Client

from benchmarks.utils import measure_cpu_s
from chipnode import Detector
from chipnode.pipeline.pipeline import PipelineOptions, write_to_sinks
from chipnode.sources.factory import open_sources
from chipnode.utils.allocator import keep_freed_memory
from tests.harness import TIMEOUT_S, find_free_port, run_cli

MIN_SPEEDUP = 1.7
WORK_S = 32
"""The CPU time of the archive in one process. The files of DIRECTORY are linked into it as often as that takes."""
SAMPLE_S = 3
"""The CPU time for which files are processed to estimate their mean cost. Only those files are in the archive."""


def build_archive(bundle_path, source_directory, archive):
    """Fill `archive` with links to files of `source_directory`, and return their number."""
    keep_freed_memory()
    detector = Detector.load(bundle_path)
    costs_s = {}
    for part in (part for source in open_sources([source_directory], (), 0) for part in source.split_into_parts()):
        costs_s[part.files[0]] = measure_cpu_s(
            write_to_sinks, detector.process(part, PipelineOptions(batched=True)), ()
        )
        if sum(costs_s.values()) > SAMPLE_S:
            break
    file_count = math.ceil(WORK_S / statistics.mean(costs_s.values()))
    archive.mkdir()
    for index, path in enumerate(islice(cycle(costs_s), file_count)):
        (archive / f"{index}{path.suffix}").symlink_to(path)
    return file_count


def start_dask(stack, *arguments):
    """Start a dask command on loopback, which `stack` kills."""
    command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
    command += ["--dashboard-address", "127.0.0.1:0"]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)


def import_task_module():
    """Import what a worker needs for its first task, as a worker of a standing cluster has already done."""
    import chipnode.pipeline.archive.worker  # noqa: F401


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("directory", help="scenes or videos")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(XDG_STATE_HOME=str(directory), DASK_TEMPORARY_DIRECTORY=str(directory), OMP_NUM_THREADS="1")
        port = find_free_port()
        address = f"tcp://127.0.0.1:{port}"
        start_dask(stack, "scheduler", "--port", str(port))
        file_count = build_archive(arguments.bundle, arguments.directory, directory / "archive")
        client = stack.enter_context(Client(address, timeout=TIMEOUT_S))
        durations_s = []
        outputs = []
        for worker_count in (1, 2):
            start_dask(stack, "worker", address, "--nthreads", "1", "--no-nanny")
            client.wait_for_workers(worker_count, TIMEOUT_S)
            client.run(import_task_module)
            started_at = time.perf_counter()
            options = "--model", arguments.bundle, "--fps", 0, "--json", "--cluster", address
            outputs.append(run_cli("detect", directory / "archive", *options).stdout)
            durations_s.append(time.perf_counter() - started_at)
            print(f"{worker_count} worker(s): {file_count} files in {durations_s[-1]:.1f} s")
    speedup = durations_s[0] / durations_s[1]
    print(f"speedup {speedup:.2f} (minimum {MIN_SPEEDUP}); {len(outputs[0].splitlines())} detections")
    if outputs[0] != outputs[1]:
        sys.exit("The outputs differ.")
    if speedup < MIN_SPEEDUP:
        sys.exit("The speedup is under the minimum.")


if __name__ == "__main__":
    main()
