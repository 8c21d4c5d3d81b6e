"""The radar suite of `make bench`: `sar` against a baseline model, a CNN and two other servers."""

import http.client
import select
import socket
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import imagezmq
import numpy as np
from msgspec.structs import replace

from benchmarks import baselines, bundles, networks
from benchmarks.client import Client, pack_stream
from benchmarks.utils import LONG_BUDGET_ARGS, load_shuffled, measure_batch_rate, measure_wall_s, start_node
from chipnode import Recognizer
from chipnode.recognition.views.radar.crop import crop_center
from chipnode.utils.child_process import ChildProcess
from tests.harness import find_free_port, wait_until

PASS_COUNT = 4
"""The number of times that a round sends the test list to a node."""
ROUND_TRIP_COUNT = 150
"""The number of round trips in a round."""
BASELINE_COMMAND = sys.executable, "-m", "benchmarks.baselines"


class MosecClient:
    """A minimal HTTP client, with enough open connections to fill mosec's batches."""

    def __init__(self, port):
        wait_until(lambda: self._is_ready(port), "mosec")
        self._sockets = [socket.create_connection(("127.0.0.1", port)) for _ in range(128)]
        for connection in self._sockets:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def classify(self, chips):
        header = b"POST /inference HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n" % chips[0].nbytes
        idle = list(self._sockets)
        busy = set()
        pending = list(chips)
        while pending or busy:
            while pending and idle:
                busy.add(connection := idle.pop())
                connection.sendall(header + pending.pop().tobytes())
            for connection in select.select(busy, [], [])[0]:
                assert connection.recv(4096).startswith(b"HTTP/1.1 200")
                busy.remove(connection)
                idle.append(connection)

    @staticmethod
    def _is_ready(port):
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("POST", "/inference", bytes(128 * 128))
                return connection.getresponse().status == 200
        except OSError:
            return False


def disable_early_exits(bundle):
    """Return `bundle` without early exits, so that every level runs and their masses are fused once."""
    *early_exits, last_exit = bundle.manifest.policy.exits
    last_exit = replace(last_exit, alone=None, fused=last_exit.alone if last_exit.fused is None else last_exit.fused)
    exits = (*(replace(level_exit, alone=None, fused=None) for level_exit in early_exits), last_exit)
    return bundle.replace_manifest_fields(policy=replace(bundle.manifest.policy, exits=exits))


def measure_tcp_rate(client, chips, per_message, expected=None):
    """Return chips per second over TCP. If `expected` decisions are given, assert that the node's equal them."""
    rate, decisions = client.measure_throughput(pack_stream(np.concatenate([chips] * PASS_COUNT), per_message))
    for decision in decisions if expected else ():
        expected_decision = expected[decision["seq"] % len(chips)]
        assert (decision["outcome"], decision["best"], decision["level"]) == (
            expected_decision.outcome,
            expected_decision.best,
            expected_decision.level,
        )
    return rate


def measure_round_trip_rate(send_request, requests, pause_s):
    """Return the inverse of the median round-trip time. A `pause_s` before each request adds thread wake-up time."""
    round_trips = []
    for request in requests:
        if pause_s:
            time.sleep(pause_s)
        round_trips.append(measure_wall_s(send_request, request))
    return 1 / np.median(round_trips)


def build_benchmarks(stack):
    """Start the servers on the `ExitStack` `stack`. Return, by title, functions that measure chips per second."""
    bundle = bundles.get_bundle_path("ten")
    chips, labels = load_shuffled("ten-test")
    directory = bundles.get_cache_directory()
    chips = crop_to_square(chips)
    mixed_size_chips = crop_randomly(chips)
    chip_list = [chip.copy() for chip in chips]
    if not (baseline_path := directory / "baseline.onnx").exists():
        training_chips, training_labels = load_shuffled("ten-train")
        baseline_path.write_bytes(baselines.train_baseline_model(crop_to_square(training_chips), training_labels))
    baseline = baselines.load_predictor(baseline_path)
    cnn = baselines.load_predictor(networks.build_a_convnets(len(set(labels))))
    recognizer = Recognizer.load(bundle)
    disable_early_exits(recognizer.bundle).save(full_path := directory / "every-level.chipnode")
    full_recognizer = Recognizer.load(full_path)
    expected = recognizer.classify(chips)
    baseline_inputs = baselines.build_baseline_input(chips)
    cnn_inputs = baselines.crop_and_scale(chips[:640], 88)[:, None]
    print(f"Accuracy: chipnode {np.mean([decision.best for decision in expected] == labels):.2%}", end=", ")
    print(f"the baseline model {np.mean(baseline(baseline_inputs) == labels):.2%}.")

    node, full_node = (stack.enter_context(start_node(path, *LONG_BUDGET_ARGS)) for path in (bundle, full_path))
    mosec_port, hub_port, *ports = (find_free_port() for _ in range(4))
    endpoints = [f"tcp://127.0.0.1:{port}" for port in ports]
    for arguments in (
        ("mosec", baseline_path, mosec_port),
        ("imagezmq", baseline_path, hub_port),
        ("null", *endpoints),
    ):
        stack.enter_context(ChildProcess(*arguments, program=BASELINE_COMMAND, stdout=subprocess.DEVNULL))
    null_client = stack.enter_context(closing(Client(*endpoints)))
    mosec = MosecClient(mosec_port)
    hub = stack.enter_context(imagezmq.ImageSender(f"tcp://127.0.0.1:{hub_port}"))
    round_trip_chips = chips[:ROUND_TRIP_COUNT]
    requesters = {
        "sar": (lambda message: node.request_decisions(*message), pack_stream(round_trip_chips)),
        "imagezmq hub": (lambda chip: hub.send_image("bench", chip), round_trip_chips),
        "mosec": (mosec.classify, round_trip_chips[:, None]),
        "null server": (lambda message: null_client.request_decisions(*message), pack_stream(round_trip_chips)),
    }
    round_trips = {
        f"{kind}, {name}": partial(measure_round_trip_rate, *requester, pause_s)
        for kind, pause_s in (("round trip", 0), ("round trip after 1 ms idle", 0.001))
        for name, requester in requesters.items()
    }
    return {
        "baseline model, in process": lambda: measure_batch_rate(baseline, baseline_inputs),
        "A-ConvNets, in process": lambda: measure_batch_rate(cnn, cnn_inputs),
        "mosec with the baseline model": lambda: len(chips) / measure_wall_s(mosec.classify, chips),
        "sar, in process": lambda: len(chips) / measure_wall_s(recognizer.classify, chips),
        "sar, in process, sizes all differ": lambda: len(chips) / measure_wall_s(recognizer.classify, mixed_size_chips),
        "sar, in process, a list of one size": lambda: len(chips) / measure_wall_s(recognizer.classify, chip_list),
        "sar, in process, every level": lambda: len(chips) / measure_wall_s(full_recognizer.classify, chips),
        "sar, 32 a message": lambda: measure_tcp_rate(node, chips, 32, expected),
        "sar, 32 a message, every level": lambda: measure_tcp_rate(full_node, chips, 32),
        "sar, 1 a message": lambda: measure_tcp_rate(node, chips, 1, expected),
        "null server, 32 a message": lambda: measure_tcp_rate(null_client, chips, 32),
        "null server, 1 a message": lambda: measure_tcp_rate(null_client, chips, 1),
        **round_trips,
    }


COMPARISONS = [
    ("sar, 32 a message", "baseline model, in process"),
    ("sar, 32 a message", "A-ConvNets, in process"),
    ("sar, 32 a message, every level", "A-ConvNets, in process"),
    ("sar, 1 a message", "baseline model, in process"),
    ("sar, 1 a message", "mosec with the baseline model"),
    ("sar, in process", "sar, in process, every level"),
    ("round trip, sar", "round trip, imagezmq hub"),
    ("round trip, sar", "round trip, mosec"),
    ("round trip after 1 ms idle, sar", "round trip after 1 ms idle, imagezmq hub"),
    ("round trip after 1 ms idle, sar", "round trip after 1 ms idle, mosec"),
    ("sar, in process, sizes all differ", "sar, in process"),
    ("sar, in process, sizes all differ", "sar, in process, a list of one size"),
    ("sar, 32 a message", "null server, 32 a message"),
    ("sar, 1 a message", "null server, 1 a message"),
    ("round trip, sar", "round trip, null server"),
    ("round trip after 1 ms idle, sar", "round trip after 1 ms idle, null server"),
]


def crop_to_square(chips):
    return np.concatenate([crop_center(chip[None], 128) for chip in chips])


def crop_randomly(chips):
    """Crop up to 32 rows and columns from each of `chips`, so that their sizes vary as a detector's do."""
    trims = np.random.default_rng(0).integers(0, 33, (len(chips), 2))
    return [
        chip[rows // 2 : 128 - (rows + 1) // 2, columns // 2 : 128 - (columns + 1) // 2].copy()
        for chip, (rows, columns) in zip(chips, trims, strict=True)
    ]
