"""Tests of the real node loop on a simulated clock that only the levels advance, so loads and deadlines are exact."""

import threading
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
from msgspec.structs import replace

from chipnode import ChipnodeError, Recognizer
from chipnode.protocol.chips import build_chip_message
from chipnode.protocol.messages import TRACK_TOPIC
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.cascade import ExitPolicy, ExitThresholds
from chipnode.server.decision_publisher import Observer
from chipnode.server.node import Node
from chipnode.server.router import ModelRouter, ServedModel
from chipnode.server.scheduling import queue
from chipnode.server.tracks.observer import TrackObserver
from chipnode.transport.publisher_socket import PublisherSocket
from chipnode.transport.sockets import Endpoint, SocketFactory
from tests.harness import EPHEMERAL_ENDPOINT, TIMEOUT_S

BUDGET_MS = 20
COSTS_MS = (0.1, 0.3, 1.0)
EXIT_LEVELS = (1, 1, 2, 1, 3, 1, 2, 1, 3, 1)
"""The level at which each successive chip is recognized. The sequence repeats."""
CHIPS_PER_S = 1000 * len(EXIT_LEVELS) / sum(sum(COSTS_MS[:exit_level]) for exit_level in EXIT_LEVELS)
SERIES_POLICY = ExitPolicy((ExitThresholds(alone=0.5),) * 3)
PARALLEL_POLICY = ExitPolicy((ExitThresholds(), ExitThresholds(), ExitThresholds(alone=0.5)))


class ScriptedRecognizer(Recognizer):
    """A recognizer whose levels take a known time, and recognize a chip from the level given by its first pixel."""

    now = 0.0
    costs_ms = COSTS_MS
    error = ZeroDivisionError("in a view")
    large_chip_gate = None

    def compute_masses(self, index, batch, rows):
        pixel_count = max(batch.stacks[0][0].size, 128 * 128)
        if self.large_chip_gate and pixel_count > 128 * 128:
            assert self.large_chip_gate.wait(TIMEOUT_S)
        self.now += (0.02 + self.costs_ms[index] * len(rows) * pixel_count / (128 * 128)) / 1000
        is_confident = np.concatenate([stack[:, 0, 0] for stack in batch.stacks])[rows] <= index + 1
        if 0 in [stack[:, 0, 1].min() for stack in batch.stacks if stack.size < 100]:
            raise self.error
        return np.where(is_confident[:, None], [1.0, 0, 0, 0, 0], [0.4, 0.3, 0.3, 0, 0])


class NodeHarness(Observer):
    max_wait_s = 0.0

    def __init__(self, bundle, sockets, policy=SERIES_POLICY, budget_ms=BUDGET_MS):
        manifest = replace(bundle.manifest, policy=policy, chip_side_range=None)
        self.recognizer = ScriptedRecognizer(Bundle(manifest, bundle.graphs))
        self.model = ServedModel("scripted", self.recognizer, self.get_time)
        output = PublisherSocket(sockets, Endpoint.parse(EPHEMERAL_ENDPOINT, True))
        self.node = Node("test", ModelRouter([self.model]), [], output, budget_ms, clock=self.get_time)
        self.node.decision_publisher.observers.append(self)
        self._next_seqs = Counter()

    def get_time(self):
        return self.recognizer.now

    def on_decisions(self, batch):
        self.decisions += batch.decisions

    def serve_arrivals(self, *streams):
        """Serve one chip for each `(offset_s, sensor, fields)` in `streams`, and return the decisions."""
        self.decisions = []
        started_at = self.get_time()
        pending_arrivals = sorted(
            (arrival for stream in streams for arrival in stream), key=lambda arrival: -arrival[0]
        )
        sent_count = len(pending_arrivals)
        while pending_arrivals or self.node.queued_chip_count:
            if not self.node.queued_chip_count:
                self.recognizer.now = max(self.get_time(), started_at + pending_arrivals[-1][0])
            while pending_arrivals and started_at + pending_arrivals[-1][0] <= self.get_time():
                offset_s, sensor, fields = pending_arrivals.pop()
                seq = self._next_seqs[sensor]
                self._next_seqs[sensor] += 1
                chip = np.array([[EXIT_LEVELS[seq % len(EXIT_LEVELS)], 9 * (sensor != "failing")]], np.uint8)
                self.node.request_receiver.enqueue_message(
                    build_chip_message(chip, sensor, seq, **fields), started_at + offset_s, self.max_wait_s
                )
            self.node.step(wait=False)
        assert (
            len({(decision.sensor, decision.seq) for decision in self.decisions}) == len(self.decisions) == sent_count
        )
        return self.decisions


@pytest.fixture
def make_harness(hpsmcf_bundle):
    with closing(SocketFactory()) as sockets:
        yield lambda **options: NodeHarness(Bundle.load(hpsmcf_bundle), sockets, **options)


def make_steady_load(rate, duration_s=1, sensor="radar", **fields):
    return [(index / rate, sensor, fields) for index in range(int(rate * duration_s))]


def make_burst(chip_count, **fields):
    return [(0, "radar", fields)] * chip_count


def count_outcomes(decisions):
    return Counter(decision.reason or decision.outcome for decision in decisions)


def get_max_latency_ms(decisions):
    return max(decision.latency_ms for decision in decisions if decision.outcome != "late")


def test_node_recognizes_every_chip_below_capacity(make_harness):
    decisions = make_harness().serve_arrivals(make_steady_load(0.9 * CHIPS_PER_S))
    assert count_outcomes(decisions).keys() == {"recognized"}
    assert get_max_latency_ms(decisions) < BUDGET_MS


def test_node_serves_burst_within_budget_in_order(make_harness):
    decisions = make_harness(budget_ms=1000 * 1000 / CHIPS_PER_S * 1.25).serve_arrivals(make_burst(1000))
    assert count_outcomes(decisions) == {"recognized": 1000}
    assert [decision.seq for decision in decisions] == list(range(1000))


def test_node_batches_small_chips_of_different_sizes(make_harness):
    harness = make_harness(budget_ms=50)
    harness.decisions = []
    for seq, side in enumerate(range(8, 128, 8)):
        harness.node.request_receiver.enqueue_message(
            build_chip_message(np.tri(side, k=-1, dtype=np.uint8) + 1, "camera", seq), harness.get_time()
        )
    harness.node.step(wait=False)
    assert count_outcomes(harness.decisions) == {"recognized": 15}


def test_admission_skips_levels_before_dropping_chips(make_harness):
    decisions = make_harness().serve_arrivals(make_steady_load(3 * CHIPS_PER_S))
    assert not any(decision.outcome == "late" for decision in decisions)
    assert count_outcomes(decisions)["recognized"] > CHIPS_PER_S
    assert get_max_latency_ms(decisions) < 1.25 * BUDGET_MS
    for decision in decisions:
        assert (decision.label is not None) == (decision.level >= EXIT_LEVELS[decision.seq % len(EXIT_LEVELS)])
        assert decision.best is not None


@pytest.mark.parametrize(
    ("policy", "capacity"), [(SERIES_POLICY, CHIPS_PER_S), (PARALLEL_POLICY, 1000 / sum(COSTS_MS))]
)
def test_node_keeps_throughput_under_overload_and_recovers(make_harness, policy, capacity):
    harness = make_harness(policy=policy)
    decisions = harness.serve_arrivals(make_steady_load(10 * capacity))
    assert count_outcomes(decisions)["recognized"] > 0.8 * capacity
    assert count_outcomes(decisions)["overload"] > capacity
    assert get_max_latency_ms(decisions) < 1.25 * BUDGET_MS
    assert count_outcomes(harness.serve_arrivals(make_steady_load(capacity / 2, 0.2))).keys() == {"recognized"}


@pytest.mark.parametrize(("age_ms", "min_batch_ms", "max_batch_ms"), [(0, 6, 8), (13, 3, 5)])
def test_scheduler_enlarges_overload_batch_only_within_every_deadline(make_harness, age_ms, min_batch_ms, max_batch_ms):
    harness = make_harness(policy=PARALLEL_POLICY)
    harness.serve_arrivals(make_steady_load(100))
    decisions = harness.serve_arrivals(make_burst(200), [(-age_ms / 1000, "slow", {})])
    (slow_decision,) = (decision for decision in decisions if decision.sensor == "slow")
    assert slow_decision.outcome == "recognized"
    assert min_batch_ms < slow_decision.latency_ms - age_ms <= max_batch_ms


def test_scheduler_prefers_new_batch_over_expiring_chips(make_harness):
    harness = make_harness()
    harness.serve_arrivals(make_steady_load(CHIPS_PER_S / 2))
    expiring_arrivals = [(-(BUDGET_MS - 0.3) / 1000, "radar", {"meta": {"old": True}})] * 5
    decisions = harness.serve_arrivals(expiring_arrivals, make_burst(20))
    assert decisions[0].meta is None
    assert [decision.meta is not None for decision in decisions if decision.outcome == "late"] == [True] * 5


def test_scheduler_is_fair_between_sensors(make_harness):
    overload_streams = [make_steady_load(4 * CHIPS_PER_S, sensor=name) for name in "ab"]
    decisions = make_harness().serve_arrivals(
        *overload_streams, [(0.1 + offset_s, *rest) for offset_s, *rest in make_steady_load(20, 0.8, "slow")]
    )
    assert count_outcomes(decision for decision in decisions if decision.sensor == "slow") == {"recognized": 16}
    served_counts = Counter(decision.sensor for decision in decisions if decision.level)
    assert served_counts["a"] == pytest.approx(served_counts["b"], rel=0.05)


def test_admission_skips_level_that_would_miss_deadline(make_harness):
    harness = make_harness()
    decisions = harness.serve_arrivals(make_steady_load(100, 0.1, budget_ms=1))
    assert count_outcomes(decisions) == {"recognized": 8, "budget": 2}
    assert get_max_latency_ms(decisions) < 1
    (late_decision,) = harness.serve_arrivals(make_burst(1, budget_ms=0.05))
    assert (late_decision.outcome, late_decision.reason, late_decision.level, late_decision.best) == (
        "late",
        "budget",
        0,
        None,
    )
    warning = harness.model.get_budget_warning(1)
    assert all(value in warning for value in ("'nmf'", "scripted", "--budget-ms"))
    assert harness.model.get_budget_warning(2) is None


def test_scheduler_prefers_chip_with_short_budget(make_harness):
    decisions = make_harness(budget_ms=1000).serve_arrivals(
        make_burst(500), [(0.02, "radar", {"budget_ms": 15, "meta": {}})]
    )
    (urgent_decision,) = (decision for decision in decisions if decision.meta is not None)
    assert urgent_decision.outcome == "recognized"
    assert urgent_decision.latency_ms < 15


def test_cost_model_adapts_to_slowdown_and_recovery(make_harness):
    harness = make_harness()
    harness.recognizer.costs_ms = (0.1, 0.3, 30)
    harness.serve_arrivals(make_steady_load(20, 4))
    assert count_outcomes(harness.serve_arrivals(make_steady_load(20, 0.5))) == {"recognized": 8, "budget": 2}
    harness.recognizer.costs_ms = COSTS_MS
    harness.serve_arrivals(make_steady_load(20, 15))
    assert count_outcomes(harness.serve_arrivals(make_steady_load(20, 0.5))) == {"recognized": 10}


@pytest.mark.parametrize(("max_wait_s", "expected_outcome"), [(0.001, "recognized"), (1, "late")])
def test_receiver_charges_delay_up_to_max_wait(make_harness, max_wait_s, expected_outcome):
    harness = make_harness()
    harness.max_wait_s = max_wait_s
    decisions = harness.serve_arrivals([(0, "radar", {"time_ns": 10**9}), (0.1, "radar", {"time_ns": 10**9 + 1})])
    assert [decision.outcome for decision in decisions] == ["recognized", expected_outcome]


def test_receiver_ignores_feed_batching_delay(make_harness):
    harness = make_harness()
    chips = np.array([[[1, 9]]] * 2, np.uint8)
    harness.serve_arrivals()
    harness.node.request_receiver.enqueue_message(
        build_chip_message(chips, "radar", 0, time_ns=[10**9, 2 * 10**9]), harness.get_time(), max_wait_s=5
    )
    harness.node.step(wait=False)
    assert count_outcomes(harness.decisions) == {"recognized": 2}


def test_queue_sheds_from_longest_lane(make_harness, monkeypatch):
    monkeypatch.setattr(queue, "MAX_QUEUED_CHIPS", 100)
    decisions = make_harness(budget_ms=10_000).serve_arrivals(make_burst(300), [(0, "slow", {})])
    assert {decision.sensor for decision in decisions if decision.outcome == "late"} == {"radar"}
    assert 80 <= count_outcomes(decisions)["recognized"] <= 100


@pytest.mark.parametrize(("shape", "late_count", "lost_count"), [((1024, 1024), 1, 0), ((1024, 32, 32), 0, 1024)])
def test_receiver_rejects_or_counts_dropped_large_message(make_harness, shape, late_count, lost_count):
    harness = make_harness()
    message = build_chip_message(np.zeros(shape, np.uint8), "radar", 0)
    harness.decisions = []
    harness.node.request_receiver.receive_message(
        SimpleNamespace(read_messages=lambda: [message], last_message_bytes=1 << 20), 0, drain_cpu_s=1
    )
    assert [(decision.outcome, decision.seq) for decision in harness.decisions] == [("late", 0)] * late_count
    assert harness.node.counters.get_totals()["lost"] == lost_count


@pytest.mark.parametrize(
    ("meta_length", "message_bytes", "late_count", "lost_count"),
    [(1, 1 << 20, 4096, 0), (4000, 1 << 18, 4096, 0), (4000, 1 << 20, 0, 4096)],
)
def test_receiver_counts_shed_message_as_lost_only_if_its_decisions_and_the_input_are_large(
    make_harness, monkeypatch, meta_length, message_bytes, late_count, lost_count
):
    monkeypatch.setattr(queue, "MAX_QUEUED_CHIPS", 5000)
    harness = make_harness()
    harness.decisions = []
    for seq in (0, 4096):
        message = build_chip_message(np.zeros((4096, 8, 8), np.uint8), "radar", seq, meta={"text": "x" * meta_length})
        source = SimpleNamespace(read_messages=[message].copy, last_message_bytes=message_bytes)
        harness.node.request_receiver.receive_message(source, 0)
    assert [(decision.outcome, decision.seq) for decision in harness.decisions] == [
        ("late", seq) for seq in range(late_count)
    ]
    assert harness.node.counters.get_totals()["lost"] == lost_count


def test_queue_expires_fewer_chips_per_call_if_their_meta_is_large(make_harness):
    node = make_harness().node
    message = build_chip_message(np.zeros((4096, 8, 8), np.uint8), "radar", 0, meta={"text": "x" * 4000})
    node.request_receiver.enqueue_message(message, 0)
    chip_counts = []
    while node.queued_chip_count:
        chip_counts.append(sum(request.chip_count for request in node.worker.queue.pop_expired(now=60)))
    assert sum(chip_counts) == 4096
    assert max(chip_counts) * 4000 <= 1 << 20


def test_worker_isolates_graph_failure(make_harness):
    harness = make_harness()
    harness.recognizer.error = ChipnodeError("onnxruntime cannot run the graph")
    assert count_outcomes(harness.serve_arrivals(make_burst(5), [(0, "failing", {})])) == {
        "recognized": 5,
        "unsupported": 1,
    }


def test_node_logs_internal_errors_once_and_continues(make_harness, caplog):
    class FailingObserver(Observer):
        def on_decisions(self, batch):
            raise KeyError("in an observer")

        def tick(self, now):
            raise KeyError("in a tick")

    harness = make_harness()
    assert count_outcomes(harness.serve_arrivals(make_burst(5), make_steady_load(100, 0.03, "failing"))) == {
        "recognized": 5,
        "internal": 3,
    }
    assert "ZeroDivisionError: in a view" in harness.node.problems["internal_error"]
    harness.node.decision_publisher.observers.insert(0, FailingObserver())
    assert count_outcomes(harness.serve_arrivals(make_steady_load(10))) == {"recognized": 10}
    assert [record.exc_info[1].args[0] for record in caplog.records] == ["in a view", "in an observer", "in a tick"]


def test_background_worker_rejects_chip_over_budget_without_inference(make_harness):
    harness = make_harness()
    harness.decisions = []
    started_at = harness.get_time()
    harness.node.request_receiver.enqueue_message(
        build_chip_message(np.eye(4096, dtype=np.uint8), "large", 0), started_at
    )
    harness.node.step(wait=False)
    (decision,) = harness.decisions
    assert (decision.outcome, decision.reason, harness.get_time()) == ("late", "budget", started_at)
    assert "`budget_ms`" in decision.detail


def test_background_worker_does_not_block_small_chips(make_harness):
    harness = make_harness()
    harness.recognizer.large_chip_gate = threading.Event()
    harness.decisions = []
    harness.node.request_receiver.enqueue_message(
        build_chip_message(np.eye(4096, dtype=np.uint8), "large", 0, budget_ms=9000), harness.get_time()
    )
    for seq in range(5):
        harness.node.request_receiver.enqueue_message(
            build_chip_message(np.array([[1, 9]], np.uint8), "small", seq), harness.get_time()
        )
        harness.node.step(wait=False)
    assert (count_outcomes(harness.decisions), harness.node.queued_chip_count) == ({"recognized": 5}, 1)
    harness.recognizer.large_chip_gate.set()
    harness.node.stopping = True
    harness.node.run()
    assert (harness.decisions[-1].sensor, harness.decisions[-1].outcome) == ("large", "recognized")


@pytest.mark.parametrize(("budget_ms", "expected_decision_count"), [(20, 0), (50, 1)])
def test_large_chip_runs_in_node_thread_only_if_it_fits_a_time_slice(make_harness, budget_ms, expected_decision_count):
    """A time slice is 5 ms or 10 ms at these budgets. A background job's decision comes in a later step."""
    harness = make_harness(budget_ms=budget_ms)
    harness.decisions = []
    message = build_chip_message(np.ones((512, 512), np.uint8), "large", 0, budget_ms=9000)
    cost_model = harness.node.request_receiver.router.get_cost_model(message)
    cost_model.large_chip_s = 0.007
    harness.node.request_receiver.enqueue_message(message, harness.get_time())
    harness.node.step(wait=False)
    assert len(harness.decisions) == expected_decision_count


def test_track_observer_withholds_label_while_earlier_observations_are_queued(make_harness, monkeypatch):
    harness = make_harness()
    messages = []
    harness.node.decision_publisher.observers.append(TrackObserver(harness.node, 60, 3))
    harness.node.output.subscriptions.add(TRACK_TOPIC)
    monkeypatch.setattr(
        harness.node.output,
        "publish",
        lambda frames: messages.extend(msgpack.unpackb(payload) for _, payload in frames),
    )
    harness.serve_arrivals(make_burst(1000, track="flooded"))
    assert {message["label"] for message in messages if "looks" in message} == {None}
    harness.serve_arrivals(make_burst(3, track="sparse"))
    assert messages[-1]["label"] is not None


def test_node_excludes_own_suspension_from_sensor_silence(make_harness):
    harness = make_harness()
    harness.serve_arrivals(make_burst(1))
    sensor = harness.node.counters.sensors["radar"]

    def measure_silence_after(*intervals_s):
        for interval_s in intervals_s:
            harness.recognizer.now += interval_s
            harness.node.step(wait=False)
        return harness.get_time() - sensor.last_received_at

    assert measure_silence_after(30) < 1
    assert measure_silence_after(*[0.5] * 60) == pytest.approx(30, abs=1)
