"""`make soak`: ten minutes of RTSP through `chipnode run`, while each part is killed or frozen at random.

Every object must get one `start` at the MQTT subscriber, unless a reported gap covers it. No process's memory may keep
growing, and none may log a traceback. It needs mediamtx, ffmpeg and Mosquitto.
"""

import argparse
import itertools
import json
import math
import mmap
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.camera_rig import LANE_ROWS, OBJECT_INTERVAL_S, VISIBLE_S, CameraRig
from benchmarks.soak import BASELINE_QUANTILE, MAX_GROWTH_MB
from benchmarks.utils import print_table
from chipnode_export.simulation import video
from tests.harness import run_cli

FAULT_DURATION_RANGE_S = 1, 12
FAULT_PAUSE_RANGE_S = 3, 8
REPORT_DELAY_S = 15
"""A gap may be reported this long after the object that it covers has left."""
LANE_TOLERANCE = 15
"""The maximum distance in pixels from a lane's row to the centre of its object's box."""
MIN_MEMORY_SAMPLES = 45
"""The lifetime in seconds below which a process's memory is still warming up, and is not checked."""


def train_bundle(directory):
    box_list = video.write_clips(directory, range(12), 30)
    run_cli("train", box_list, "--recipe", "thermal", "--detector-effort", 0.6, "--out", directory / "sky.chipnode")
    return directory / "sky.chipnode"


def inject_faults(rig, duration_s, seed):
    """Inject one fault at a time, each kind once per round. Return the memory samples in MB, by name and pid."""
    rng = random.Random(seed)
    memory_mb = defaultdict(list)

    def sample_memory(sampling_s):
        deadline = time.monotonic() + sampling_s
        while (remaining_s := deadline - time.monotonic()) > 0:
            pids = {"run": rig.site.popen.pid} | {name: child.get_pid() for name, child in rig.children.items()}
            for name, pid in pids.items():
                with suppress(OSError):
                    if page_count := int(Path(f"/proc/{pid}/statm").read_text().split()[1]):
                        memory_mb[name, pid].append(page_count * mmap.PAGESIZE / 1e6)
            time.sleep(min(1, remaining_s))

    faults = list(itertools.product(rig.targets, (signal.SIGKILL, signal.SIGSTOP)))
    for name, fault_signal in itertools.chain.from_iterable(rng.sample(faults, len(faults)) for _ in itertools.count()):
        sample_memory(rng.uniform(*FAULT_PAUSE_RANGE_S))
        if (elapsed_s := time.time() - rig.camera.started_s) > duration_s:
            break
        fault_s = rng.uniform(*FAULT_DURATION_RANGE_S)
        print(f"{elapsed_s:6.1f} s: {fault_signal.name} to the {name}, for {fault_s:.1f} s", flush=True)
        rig.targets[name].send_signal(fault_signal)
        sample_memory(fault_s)
        rig.targets[name].recover()
    sample_memory(REPORT_DELAY_S)
    return memory_mb


def count_starts(events):
    """Return the number of `start` events by object index. Those outside every lane are counted under `None`."""
    start_counts = Counter()
    for event in events:
        if event["event"] == "start":
            _, top, _, height = event["box"]
            lanes = [lane for lane, row in enumerate(LANE_ROWS) if abs(top + height / 2 - row) < LANE_TOLERANCE]
            # The object is the latest one that entered the lane.
            latest_index = math.floor(event["time_s"] / OBJECT_INTERVAL_S)
            start_counts[latest_index - (latest_index - lanes[0]) % len(LANE_ROWS) if lanes else None] += 1
    return start_counts


def find_gaps(events):
    """Return each reported gap as `(first_s, last_s)`: from `offline` to `online`, or the time of a `dropped`."""
    gaps = []
    offline_since = {}
    for event in events:
        key = event["source"], *event["sensors"]
        if event["event"] == "offline":
            offline_since[key] = event["time_s"]
        elif event["event"] == "online":
            gaps.append((offline_since.pop(key, event["time_s"]), event["time_s"]))
        elif event["event"] == "dropped":
            gaps.append((event["time_s"], event["time_s"]))
    return gaps + [(first_s, math.inf) for first_s in offline_since.values()]


def check_objects(events, object_count):
    """Print each object that did not get exactly one `start`, and return a description of each failure."""
    start_counts = count_starts(events)
    gaps = find_gaps(events)
    failures = [f"the outage from {first_s:.0f} s never ended" for first_s, last_s in gaps if last_s == math.inf]
    rows = []
    for index in range(object_count):
        entered_s = index * OBJECT_INTERVAL_S
        if start_counts[index] != 1:
            is_covered = any(
                first_s <= entered_s + VISIBLE_S + REPORT_DELAY_S and last_s >= entered_s for first_s, last_s in gaps
            )
            rows.append((f"{entered_s} to {entered_s + VISIBLE_S}", start_counts[index], "yes" if is_covered else "no"))
            if not is_covered:
                failures.append(f"the object at {entered_s} s got {start_counts[index]} starts, and no gap covers it")
    print(f"{object_count - len(rows)} of {object_count} objects got one start; {start_counts[None]} starts were false")
    print_table(("In view, s", "Starts", "Reported gap"), rows)
    # A site that reported gaps all the time would otherwise pass.
    if len(rows) > object_count / 2:
        failures.append(f"only {object_count - len(rows)} of {object_count} objects got exactly one start")
    return failures


def check_memory(memory_mb):
    """Print the baseline memory of each long-lived process, and return a description of each that grew."""
    baselines = {
        key: [np.quantile(third, BASELINE_QUANTILE) for third in np.array_split(samples, 3)]
        for key, samples in memory_mb.items()
        if len(samples) >= MIN_MEMORY_SAMPLES
    }
    print_table(
        ("Process", "Samples", "First third, MB", "Middle", "Last"),
        ((key[0], len(memory_mb[key]), *(f"{mb:.0f}" for mb in thirds)) for key, thirds in baselines.items()),
    )
    return [
        f"the memory of {name} grew by {last_mb - middle_mb:.0f} MB"
        for (name, _), (_, middle_mb, last_mb) in baselines.items()
        if last_mb - middle_mb >= MAX_GROWTH_MB
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="how long faults are injected")
    parser.add_argument("--seed", type=int, default=0, help="selects the order and the durations of the faults")
    parser.add_argument("--bundle", type=Path, help="a bundle trained on simulated video; by default one is trained")
    parser.add_argument("--log", type=Path, help="write the site's log and the events to this file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, CameraRig() as rig:
        rig.start(Path(directory), (arguments.bundle or train_bundle(Path(directory))).absolute())
        rig.camera.started_s = time.time()
        memory_mb = inject_faults(rig, arguments.seconds, arguments.seed)
        object_count = int((time.time() - rig.camera.started_s - REPORT_DELAY_S) / OBJECT_INTERVAL_S) + 1
        events = [event | {"time_s": event["time_ns"] / 1e9 - rig.camera.started_s} for event in [*rig.events.values()]]
        exit_status = rig.site.stop()
    if arguments.log:
        arguments.log.write_text("".join([*rig.site.log, *(f"{json.dumps(event)}\n" for event in events)]))
    failures = check_objects(events, object_count) + check_memory(memory_mb)
    if exit_status or any("Traceback" in line for line in rig.site.log):
        failures.append(f"the site logged a traceback, or its exit status {exit_status} is not 0")
    assert not failures, "; ".join(failures)


if __name__ == "__main__":
    main()
