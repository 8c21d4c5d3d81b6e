"""`make soak`: ten minutes of fault injection against two nodes, one of them lossless.

The counters must stay exact, memory must not grow or peak above 512 MB, and neither node may log a traceback.
"""

import argparse
import itertools
import re
import signal
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import msgpack
import numpy as np
import zmq

from benchmarks.flood import LARGE_META, MAX_RSS_BYTES, SHAPES, flood_node, read_memory_bytes
from benchmarks.utils import print_table
from chipnode import Publisher, Subscriber
from chipnode_export.dataset import ChipDataset
from chipnode_export.simulation import radar
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recipe import load_recipe
from tests.harness import NodeProcess, RawConsumer, RawFeed

MAX_GROWTH_MB = 16
"""The maximum growth of the baseline memory from the middle third of the run to the last third."""
BASELINE_QUANTILE = 0.2
"""The quantile taken as baseline memory. Floods raise the upper quantiles temporarily; a leak raises them all."""
TIMEOUT_S = 30


class FaultInjector:
    """Each public method injects a fault. `sent_count` counts the chips and invalid messages that `node` must count."""

    def __init__(self, node, lossless, path, chips):
        self._node = node
        self._lossless = lossless
        self._path = path
        self._chips = chips
        self._valid_bundle = path.read_bytes()
        self._context = zmq.Context()
        self._rng = np.random.default_rng(0)
        self._id_counter = itertools.count()
        self.sent_count = 0

    def flood_with_small_chips(self):
        self._send(itertools.islice(itertools.cycle(self._chips), 10_000), "flood", wait_s=0)

    def flood_with_stalled_consumer(self):
        stalled_consumer = RawConsumer(self._context, self._node.publish, ("", "sample/", "health/"), rcvhwm=10)
        with ThreadPoolExecutor() as pool:
            kinds = self._rng.choice([*SHAPES], (2, 2))
            self.sent_count += sum(
                pool.map(lambda index: flood_node(self._node.listen, f"large-{index}", kinds[index], 1), range(2))
            )
        stalled_consumer.socket.close(linger=0)

    def send_largest_chip(self):
        self._send([np.pad(self._chips[0], 2000)], "wide", budget_ms=self._rng.choice([20, 5000]))

    def send_new_tracks(self):
        for _ in range(5):
            boxes = self._rng.uniform(0, 500, (len(self._chips), 4))
            self._send([self._chips], "tracker", track=[f"t{next(self._id_counter)}" for _ in self._chips], box=boxes)

    def send_irregular_chips(self):
        sides = self._rng.integers(1, 700, (20, 2))
        chips = [self._rng.normal(size=side).astype(np.float32) for side in sides]
        self._send([*chips, chips[0] * np.nan, chips[1] * 0], f"odd-{next(self._id_counter) % 50}")

    def send_from_many_feeds(self):
        with ExitStack() as stack:
            feeds = [stack.enter_context(Publisher(self._node.listen, "shared", wait_s=TIMEOUT_S)) for _ in range(9)]
            for chip, feed in itertools.product(self._chips[:20], feeds):
                feed.send(chip)
                self.sent_count += 1

    def send_from_third_party_feed(self):
        """Send float `seq` values that start at the current time, with msgpack timestamps of varying age."""
        feed = RawFeed(self._context, self._node.listen)
        first_seq = time.time_ns() // 1000
        for index, chip in enumerate(self._chips[:50]):
            capture_time = msgpack.Timestamp.from_unix(time.time() - self._rng.uniform(0.1, 0.3))
            feed.send(
                chip,
                float(first_seq + index),
                "foreign",
                stream=first_seq,
                time_ns=capture_time,
                meta=[],
                last_seq=None,
            )
            self.sent_count += 1
        feed.socket.close(linger=TIMEOUT_S * 1000)

    def send_invalid_messages(self):
        feed = RawFeed(self._context, self._node.listen)
        for _ in range(200):
            feed.socket.send_multipart([b"chip/noise/", b"\xc1" + self._rng.bytes(self._rng.integers(5000))])
            self.sent_count += 1
        feed.socket.close(linger=TIMEOUT_S * 1000)

    def suspend_node(self):
        with Publisher(self._node.listen, "frozen", wait_s=TIMEOUT_S).wait_for_nodes(TIMEOUT_S) as feed:
            self._node.popen.send_signal(signal.SIGSTOP)
            for chip in self._chips:
                feed.send(chip, time_ns=time.time_ns())
                self.sent_count += 1
            time.sleep(0.3)
            self._node.popen.send_signal(signal.SIGCONT)

    def reload_bundle(self):
        self._path.write_bytes(self._valid_bundle[: self._rng.choice([1000, len(self._valid_bundle)])])
        self._node.popen.send_signal(signal.SIGHUP)
        self._send([self._chips] * 20, "reloaded")

    def run_lossless_job_with_late_consumer(self):
        chips = [*[self._chips] * 20, *[np.pad(self._chips[:1], ((0, 0), (500, 500), (500, 500)))] * 50]

        def push_chips():
            with Publisher(self._lossless.listen, push=True, wait_s=TIMEOUT_S) as feed:
                for stack in chips:
                    feed.send(stack, meta=LARGE_META)

        with ThreadPoolExecutor() as pool:
            push_future = pool.submit(push_chips)
            count = sum(map(len, chips))
            time.sleep(0.3)
            with Subscriber(self._lossless.publish).wait_for_nodes(TIMEOUT_S) as consumer:
                time.sleep(0.5)
                decisions = [consumer.receive(TIMEOUT_S) for _ in range(count)]
            push_future.result()
        assert sorted(decision.seq for decision in decisions if decision.level) == list(range(count))

    def _send(self, chips, sensor, wait_s=TIMEOUT_S, **fields):
        """Send `chips` as `sensor` from a new publisher, which is then closed. `fields` go to `Publisher.send`."""
        with Publisher(self._node.listen, sensor, wait_s=wait_s).wait_for_nodes(TIMEOUT_S) as feed:
            for chip in chips:
                feed.send(chip, time_ns=time.time_ns(), **fields)
                self.sent_count += len(chip) if chip.ndim == 3 else 1


def fetch_resident_mb(url):
    """Return a node's resident memory in MB, from its Prometheus metrics at `url`."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return float(re.search(r"^process_resident_memory_bytes (\S+)", response.read().decode(), re.M)[1]) / 1e6


def run_soak_test(directory, duration_s):
    """Inject faults for `duration_s`, with files in `directory`, and return the memory in MB after each fault."""
    chips = np.concatenate([radar.simulate_chips(class_name, 60) for class_name in radar.KNOWN_CLASSES])
    train_bundle(ChipDataset(chips, np.repeat(radar.KNOWN_CLASSES, 60)), load_recipe("sar")).save(
        path := directory / "soak.chipnode"
    )
    options = ("--budget-ms", 20, "--http", 0, "--record", directory / "recording", "--record-cap-mb", 300)
    with NodeProcess(path, *options) as node, NodeProcess(path, "--pull") as lossless, zmq.Context() as context:
        injector = FaultInjector(node, lossless, path, chips)
        url = node.wait_for_event("http_listening")["url"] + "metrics"
        fault_names = [name for name in vars(FaultInjector) if not name.startswith("_")]
        rng = np.random.default_rng(0)
        memory_mb = []
        deadline = time.monotonic() + duration_s
        while time.monotonic() < deadline:
            for name in rng.permutation(fault_names):
                getattr(injector, name)()
                memory_mb.append(fetch_resident_mb(url))
        status_consumer = RawConsumer(context, node.publish, topics=())
        status = status_consumer.wait_for_status(
            lambda current: current["counts"]["received"] + current["counts"]["lost"] >= injector.sent_count
        )
        status_consumer.socket.close(linger=0)
        peak_bytes = [read_memory_bytes(process, "VmHWM") for process in (node, lossless)]
    print(f"peak RSS: {peak_bytes[0] / 1e6:.0f} MB, and {peak_bytes[1] / 1e6:.0f} MB with --pull")
    print(f"{len(memory_mb):,} faults, {injector.sent_count:,} chips: {status['counts']}")
    for process in node, lossless:
        assert process.wait() == 0, "".join(process.log)
        assert "Traceback" not in "".join(process.log), "".join(process.log)
    assert status["counts"]["received"] + status["counts"]["lost"] == injector.sent_count
    assert max(peak_bytes) <= MAX_RSS_BYTES, f"the peak RSS of {max(peak_bytes):,} bytes exceeds {MAX_RSS_BYTES:,}"
    return memory_mb


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=600, help="the duration; every fault is injected at least once"
    )
    with tempfile.TemporaryDirectory() as directory:
        memory_mb = run_soak_test(Path(directory), parser.parse_args().seconds)
    print_table(
        ("Tenth of the run", "Baseline MB", "Peak MB"),
        (
            (index, f"{np.quantile(tenth, BASELINE_QUANTILE):.0f}", f"{tenth.max():.0f}")
            for index, tenth in enumerate(np.array_split(memory_mb, 10), 1)
        ),
    )
    _, middle, last = (np.quantile(third, BASELINE_QUANTILE) for third in np.array_split(memory_mb, 3))
    assert last - middle < MAX_GROWTH_MB, f"memory grew by {last - middle:.0f} MB"


if __name__ == "__main__":
    main()
