"""The console's server-side rules, without a browser."""

import time
from collections import Counter
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest

from chipnode.alerts.journal.journal import EventJournal
from chipnode.detection.detector import Detection
from chipnode.monitoring.counters import NodeCounters
from chipnode.pipeline.classifier import ClassifiedDetection
from chipnode.pipeline.pipeline import FrameDetections
from chipnode.pipeline.preview import PreviewSink
from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import Outage, decode_message
from chipnode.recognition.decision import Decision
from chipnode.server.decision_publisher import DecisionBatch
from chipnode.server.observers.status import StatusObserver
from chipnode.server.scheduling.queue import Request
from chipnode.sources.base import Frame, FrameSource
from tests.chipnode.alerts.helpers import make_events
from tests.chipnode.web.console.simulation import (
    FakeSubscriber,
    SimulatedNode,
    make_confirmed_track,
    make_fuse_status,
    make_track_message,
)

HEALTHY_RADAR = {"radar": {"recognized": 1}}


@pytest.fixture
def create_node():
    with ExitStack() as stack:

        def create_node(*args, **options):
            node = SimulatedNode(*args, **options)
            stack.enter_context(closing(node.history))
            return node

        yield create_node


def test_restarted_console_shows_true_times(create_node):
    node = create_node()
    node.counts = {"radar": Counter()}
    node.last_message_at = {"radar": -599}
    node.publish_messages(make_confirmed_track("a", "drone", 900, first_time_ns=100 * 10**9))
    node.advance_time(1, {})
    start, offline = node.get_events()
    assert (start["time_ms"], start["time_bound"], offline["time_bound"]) == (100_000, None, None)
    assert offline["time_ms"] / 1000 == pytest.approx(time.time() - 600, abs=60)


def test_silence_of_node_that_never_reported_has_upper_bound(create_node):
    node = create_node()
    node.advance_silently(7)
    assert [(event["event"], event["time_bound"]) for event in node.get_events()] == [("offline", "before")]
    assert not node.get_state()["nodes"][0]["has_reported"]


def test_stale_sensor_that_resumes_with_late_chips_is_failing(create_node):
    node = create_node()
    node.advance_time(1, HEALTHY_RADAR)
    node.advance_time(20, {})
    assert node.get_state()["summary"]["items"][1] == "1 stale sensor: radar"
    node.advance_time(1, {"radar": {"late": 1}})
    assert node.get_state()["summary"]["items"][1] == "1 failing sensor: radar"


@pytest.mark.parametrize(("fuse_delay_s", "expected_source"), [(1, "fuse"), (5, "north")])
def test_console_deduplicates_objects_and_outages_of_node_and_its_fuse(create_node, fuse_delay_s, expected_source):
    fuse = FakeSubscriber("tcp://127.0.0.1:2")
    node = create_node(other_subscribers=[fuse])
    status = make_fuse_status({"tcp://alias": "north"}, sensors={"tcp://alias": ["radar"]}, outages=[])
    node.publish_messages(make_confirmed_track("a", "drone", 1), make_track_message("a"))
    node.advance_time(fuse_delay_s, HEALTHY_RADAR)
    for second in range(2, 22):
        if second > 9:
            status.outages = [Outage("tcp://alias", "north", "radar", "silent")]
        fields = {"ended": True, "end_seq": 0} if second == 3 else {}
        if second <= 3:
            fuse.pending_messages.append(make_confirmed_track("a", "drone", second, id="f-1", node="fuse", **fields))
            node.pending_messages.append(make_confirmed_track("a", "drone", second, **fields))
        fuse.pending_messages += [status, make_track_message("a", node="fuse")]
        node.advance_time(1, HEALTHY_RADAR if second <= 3 else {})
    assert [(event["event"], event["node"]) for event in node.get_events()] == [
        ("start", expected_source),
        ("end", expected_source),
        ("offline", "north"),
    ]
    state = node.get_state()
    assert [card["name"] for card in state["nodes"]] == ["north", "fuse"]
    assert [track["node"] for track in state["tracks"]["rows"]] == ["fuse"]


def test_console_reports_when_history_of_alerts_is_not_current(create_node, tmp_path):
    node = create_node(tmp_path)
    node.advance_time(1, HEALTHY_RADAR)
    assert "--alerts-state" in node.get_state()["history"]["problem"]
    with closing(EventJournal(tmp_path, {}, max_history_bytes=1e6)) as journal:
        journal.append(make_events(2))
        node.publish_messages(make_confirmed_track("filtered by alerts", "bird", 1))
        assert node.get_state()["summary"] == {"level": "ok", "items": ["1 node live"]}
    assert node.get_state()["summary"] == {"level": "warning", "items": ["1 node live", "events may be missing"]}
    assert [event["id"] for event in create_node(tmp_path).get_events()] == ["0", "1"]


def test_preview_sink_publishes_labels_and_cameras_without_frames():
    messages = []
    output = SimpleNamespace(
        subscription_count=0,
        has_explicit_subscriber=lambda topic: True,
        read_subscriptions=lambda: None,
        try_send=lambda *frames: messages.append(decode_message(frames)),
    )
    gate, yard, clip = (FrameSource(name, name) for name in ("gate", "yard", "clip"))
    yard.get_offline_reasons = lambda: {"yard": "silent"}
    clip.ended = True
    detection = Detection((1, 2, 3, 4), 1, np.eye(2), "t")
    classified = ClassifiedDetection(detection, Decision("recognized", "bird"), "drone")
    sink = PreviewSink(output, "detect", "id", [gate, yard, clip], needs_labels=True)
    sink.write_frame(FrameDetections(Frame(gate, "gate", 0, np.eye(9)), [detection], [classified]))
    sink.tick(time.monotonic() + 2)
    frame, status = messages
    assert (frame.has_labels, frame.boxes[0].label) == (True, "drone")
    assert status.cameras == {"gate": None, "yard": "silent", "clip": "finished"}


def test_status_observer_counts_chips_decided_after_their_budget():
    node = SimpleNamespace(
        output=None, name="north", clock=lambda: 0, budget_ms=12, counters=NodeCounters(), queued_chip_count=0
    )
    node.request_receiver = SimpleNamespace(router=SimpleNamespace(models=[]))
    observer = StatusObserver(node, 5)
    requests = [
        Request(ChipMessage(v=1, sensor="radar", budget_ms=budget_ms), chip_count, None, -latency_s, -0.001)
        for chip_count, budget_ms, latency_s in ((1, None, 0.011), (2, None, 0.013), (4, 50, 0.013), (8, 5, 0.011))
    ]
    observer.on_decisions(DecisionBatch(requests, [], 0, results=SimpleNamespace(level=np.ones(15))))
    assert observer.build_health_message(0).over_budget_count == 10
