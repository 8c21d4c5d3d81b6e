"""From decisions and heartbeats to events, through `TrackObserver` and `EventGenerator`, on a simulated clock."""

import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from chipnode.alerts.filters import ObjectFilter
from chipnode.alerts.generator import EventGenerator
from chipnode.monitoring.drops import DropCounter
from chipnode.monitoring.status import StatusPublisher
from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import CONFIRMED_TRACK_TOPIC, ConfirmedTrackMessage, DecisionMessage, decode_message
from chipnode.server.decision_publisher import DecisionBatch
from chipnode.server.node import TICK_INTERVAL_S
from chipnode.server.tracks import confirmed_tracks, objects
from chipnode.server.tracks.feed_reports import MAX_SNAPSHOT_QUEUE_BYTES, FeedReportQueue
from chipnode.server.tracks.observer import TrackObserver

ENDPOINT = "ipc://node"
EPOCH_NS = 1_800_000_000 * 10**9
BOX = [100, 100, 20, 20]
CLASSES = ("car", "drone", "person")


def make_decision(label):
    """Return a clear decision for a class or for unknown (`None`), or one that is `late` or `truncated`."""
    if label == "late":
        return DecisionMessage("late", reason="budget")
    masses = dict.fromkeys((*CLASSES, "<other>", "<frame>"), 0.01) | {label if label in CLASSES else "<other>": 0.96}
    if label in CLASSES:
        return DecisionMessage("recognized", label, label, 0.97, 1, masses=masses, model="bundle")
    reason = "budget" if label == "truncated" else "unfamiliar"
    return DecisionMessage("cannot_recognize", None, "car", 0.0, 1, reason=reason, masses=masses, model="bundle")


class Site:
    """A node's track observer and status, connected to an event generator. It is also the node's output socket."""

    subscription_count = 1
    confirmed_track_subscription_count = 1

    def __init__(self, **generator_options):
        self.now = 0.0
        self.events = []
        self.messages = []
        self.is_connected = True
        self.earliest_arrivals = {}
        self.generator = EventGenerator([ENDPOINT], 0, **generator_options)
        self._next_tick_at = 0.0
        self.restart_node()

    def restart_node(self):
        self.node = SimpleNamespace(
            name="north",
            output=self,
            drop_counter=DropCounter("north"),
            clock=lambda: self.now,
            paused_s=0.0,
            problems={},
            get_incomplete_tracks=set,
            get_earliest_arrivals=lambda: self.earliest_arrivals,
        )
        self.observer = TrackObserver(self.node, 60, 3)
        self._status_publisher = StatusPublisher(self, "north", self.now)

    def reconnect(self):
        self.is_connected = True
        self.confirmed_track_subscription_count += 1

    def restart_generator(self):
        self.generator = EventGenerator(
            [ENDPOINT], self.now, previous_events=self.events, state=self.generator.get_state()
        )
        self.reconnect()

    def read_subscriptions(self):
        pass

    def has_subscriber(self, prefix):
        return self.is_connected and prefix == CONFIRMED_TRACK_TOPIC

    has_explicit_subscriber = has_subscriber

    def try_send(self, topic, payload):
        if self.is_connected:
            self.messages.append(message := decode_message([topic, payload]))
            self.events += self.generator.process_message(message, ENDPOINT, self.now)
        return True

    def advance(self, duration_s):
        stop_at = self.now + duration_s
        while self._next_tick_at <= stop_at:
            self.now = self._next_tick_at
            self._next_tick_at += TICK_INTERVAL_S
            self.observer.tick(self.now)
            if self._status_publisher.poll(self.now):
                totals = self.node.drop_counter.get_totals(self.now)
                self._status_publisher.publish(
                    self.now, models=[], counts={}, problems=[], drops=totals, end_cursor=self.node.end_cursor
                )
            self.events += self.generator.tick(self.now)
        self.now = stop_at

    def observe(self, label, track="a", sensor="mast", **keys):
        decision = make_decision(label)
        keys = {"time_ns": EPOCH_NS + round(self.now * 1e9), "box": BOX, "stream": "first"} | keys
        ChipMessage(1, sensor, 0, track=track, **keys).copy_keys_to([decision], "north")
        self.observer.on_decisions(DecisionBatch([], [decision], self.now))

    def observe_for(self, duration_s, label, **keys):
        for _ in range(round(duration_s * 10)):
            self.observe(label, **keys)
            self.advance(0.1)

    def send_heartbeat(self, sensor="mast", stream="first", **keys):
        self.observer.on_heartbeat(ChipMessage(1, sensor, stream=stream, last_seq=0, **keys), self.now)

    def get_history(self):
        return [(event.event, event.label) for event in self.events if event.object]

    def get_drops(self):
        return [(event.reason, event.count) for event in self.events if event.event == "dropped"]


@pytest.fixture(autouse=True)
def no_thumbnail_wait(monkeypatch):
    """The decisions have no pixels, so no thumbnail would follow them."""
    monkeypatch.setattr(confirmed_tracks, "_THUMBNAIL_TIMEOUT_S", 0)


@pytest.fixture
def site():
    return Site()


@pytest.mark.parametrize("speed", [0.2, 1, 1000])
@pytest.mark.parametrize("rate_hz", [9, 30, 60])
def test_events_do_not_depend_on_frame_rate_or_replay_speed(site, rate_hz, speed):
    scene = [(0.3, "car"), (3, "drone"), (1.5, "car"), (3, "drone"), (5, "person"), (100, "absent"), (2, "car")]
    capture_s = 0.0
    for duration_s, label in scene:
        if label == "absent":
            capture_s += duration_s
            continue
        for _ in range(round(duration_s * rate_hz)):
            site.observe(label, time_ns=EPOCH_NS + round(capture_s * 1e9))
            capture_s += 1 / rate_hz
            site.advance(1 / rate_hz / speed)
        if label == "person":
            site.advance(100 / speed)
    site.advance(1)
    assert site.get_history() == [("start", "drone"), ("update", "person"), ("end", "person"), ("start", "car")]


@pytest.mark.parametrize("speed", [1, 1000])
def test_sparse_chips_give_same_events_live_and_replayed(site, speed):
    for capture_s, step_s, label in (0, 0.03, "drone"), (0.03, 0.03, "drone"), (0.06, 50, "drone"), (50.06, 1, "car"):
        site.observe(label, time_ns=EPOCH_NS + round(capture_s * 1e9))
        site.advance(step_s / speed)
    site.advance(1)
    assert site.get_history() == [("start", "drone")]


@pytest.mark.parametrize("step_s", [-86_400, -1, 86_400])
def test_clock_step_keeps_object_and_its_duration(step_s):
    site = Site(object_filter=ObjectFilter(min_duration_s=3))
    for index in range(60):
        site.observe("drone", time_ns=EPOCH_NS + index * 10**8 + (index >= 20) * step_s * 10**9)
        site.advance(0.1)
        assert index >= 29 or not site.events
    assert site.get_history() == [("start", "drone")]


@pytest.mark.parametrize("time_ns", [None, 5])
def test_chips_without_advancing_capture_time_use_arrival_time(site, time_ns):
    site.observe_for(0.4, "drone", time_ns=time_ns)
    assert site.get_history() == []
    site.observe_for(0.5, "drone", time_ns=time_ns)
    assert site.get_history() == [("start", "drone")]


def test_sensors_with_skewed_clocks_fuse_into_one_object(site):
    for index in range(20):
        site.observe("drone", sensor="north")
        site.observe("drone", sensor="south", time_ns=index * 10**8)
        site.advance(0.1)
    site.send_heartbeat("north", ended_tracks=["a"])
    site.advance(1)
    assert site.get_history() == [("start", "drone")]
    site.send_heartbeat("south", ended_tracks=["a"])
    site.advance(0.3)
    assert [(event.event, event.sensors) for event in site.events] == [
        ("start", ["north", "south"]),
        ("end", ["north", "south"]),
    ]


@pytest.mark.parametrize("head_start_s", [0, 0.2, 2])
def test_equal_track_ids_with_different_classes_are_separate_objects(site, head_start_s):
    site.observe_for(head_start_s, "person", track=1, sensor="gate")
    for _ in range(50):
        site.observe("car", track=1, sensor="road")
        site.observe("person", track=1, sensor="gate")
        site.advance(0.1)
    site.send_heartbeat("road", ended_tracks=[1])
    site.observe_for(3, "person", track=1, sensor="gate")
    assert sorted((event.event, event.label, event.sensors) for event in site.events) == [
        ("end", "car", ["road"]),
        ("start", "car", ["road"]),
        ("start", "person", ["gate"]),
    ]


def test_brief_disagreement_between_sensors_is_one_object(site):
    for index in range(30):
        site.observe("drone", sensor="north")
        site.observe("drone" if index else "car", sensor="south")
        site.advance(0.1)
    assert site.get_history() == [("start", "drone")]


def test_ended_track_gives_prompt_end_and_its_successor_is_new_object(site):
    for track in "a", "b":
        site.observe_for(1, "car", track=track)
        site.advance(1)
        site.send_heartbeat(ended_tracks=[track])
        site.advance(TICK_INTERVAL_S)
        assert site.events[-1].reason == "gone"
    assert site.get_history() == [("start", "car"), ("end", "car")] * 2


def test_finished_job_that_keeps_its_tracks_fuses_with_next_job(site):
    site.observe_for(1, "car", sensor="radar")
    site.send_heartbeat("radar", finished=True, keep_tracks=True)
    site.advance(2)
    site.observe_for(1, "car", sensor="camera", stream="second")
    assert site.get_history() == [("start", "car")]


def test_track_ends_only_after_its_queued_chips(site):
    site.earliest_arrivals = {"mast": site.now}
    site.send_heartbeat(track="a", snapshot=b"jpeg", ended_tracks=["a"])
    site.advance(1)
    site.observe("car")
    site.earliest_arrivals = {}
    site.advance(1)
    assert [(event.event, event.snapshot) for event in site.events] == [("start", b"jpeg"), ("end", b"jpeg")]


def test_still_starts_each_labelled_object_and_no_clutter(site):
    for track, label in enumerate(["car", None, "car", None]):
        site.observe(label, track=track)
    site.observe("car", track="other job", stream="second")
    site.send_heartbeat(ended_tracks=[0, 1])
    site.send_heartbeat(finished=True)
    site.advance(1)
    assert [(event.event, event.track) for event in site.events] == [("start", 0), ("end", 0), ("start", 2), ("end", 2)]


@pytest.mark.parametrize("interruption", ["camera", "offline camera", "feed", "node", "feed and node"])
@pytest.mark.parametrize(
    ("label", "box", "start_count"),
    [("drone", [110, 95, 22, 20], 1), ("drone", [300, 100, 20, 20], 2), ("car", BOX, 2)],
)
def test_object_keeps_identity_through_interruption(site, interruption, label, box, start_count):
    site.observe_for(2, "drone")
    if interruption == "offline camera":
        site.send_heartbeat(offline_reason="black", ended_tracks=["a"])
        for _ in range(10):
            site.advance(1)
            site.send_heartbeat(offline_reason="black")
    else:
        site.advance(3)
    if interruption == "camera":
        site.send_heartbeat(interrupted=True, ended_tracks=["a"])
    if "node" in interruption:
        site.restart_node()
    stream = "second" if "feed" in interruption else "first"
    site.observe_for(2, label, track="b", box=box, stream=stream)
    site.send_heartbeat(stream=stream, ended_tracks=["b"])
    site.advance(70)
    events = [event for event in site.events if event.object]
    assert sorted(event.event for event in events) == ["end"] * start_count + ["start"] * start_count
    assert len({(event.object, event.first_time_ns) for event in events}) == start_count


@pytest.mark.parametrize("has_later_outage", [False, True])
@pytest.mark.parametrize(
    ("restarted", "track"), [("node", "b"), ("feed", "b"), ("feed and node", "b"), ("feed and node", "a")]
)
def test_object_that_appears_in_empty_view_after_restart_is_new(site, restarted, track, has_later_outage):
    site.observe_for(2, "drone")
    site.advance(2)
    if "node" in restarted:
        site.restart_node()
    stream = "second" if "feed" in restarted else "first"
    for offline_reason in [None] * 5 + ["silent"] * 3 * has_later_outage:
        site.send_heartbeat(stream=stream, offline_reason=offline_reason)
        site.advance(1)
    site.observe_for(2, "drone", track=track, stream=stream)
    assert site.get_history().count(("start", "drone")) == 2


@pytest.mark.parametrize("restarts_node", [False, True])
def test_object_keeps_identity_while_restarted_feed_waits_for_first_frame(site, restarts_node):
    site.observe_for(2, "drone")
    if restarts_node:
        site.restart_node()
    for _ in range(8):
        site.send_heartbeat(stream="second")
        site.send_heartbeat(stream="second", interrupted=True)
        site.advance(1)
    site.observe_for(2, "drone", track="b", stream="second")
    assert site.get_history() == [("start", "drone")]


def test_reused_track_id_after_long_power_failure_is_new_object(site):
    site.observe_for(2, "drone")
    site.restart_node()
    site.restart_generator()
    site.observe_for(2, "drone", stream="second", time_ns=EPOCH_NS + 3600 * 10**9)
    assert site.get_history() == [("start", "drone")] * 2


@pytest.mark.parametrize(("x", "start_count"), [(300, 1), (40, 2), (450, 2)])
def test_moving_object_keeps_identity_through_gap_only_on_its_course(site, x, start_count):
    for index in range(20):
        site.observe("car", box=[50 + 5 * index, 100, 20, 20])
        site.advance(0.1)
    site.advance(3)
    site.send_heartbeat(interrupted=True, ended_tracks=["a"])
    site.observe_for(2, "car", track="b", box=[x, 100, 20, 20])
    assert site.get_history().count(("start", "car")) == start_count


def test_object_keeps_identity_if_stale_frame_follows_gap(site):
    site.observe_for(2, "drone")
    site.advance(2)
    site.send_heartbeat(interrupted=True)
    site.advance(0.3)
    site.observe_for(0.1, "drone")
    site.observe_for(2, "drone", track="b")
    assert site.get_history() == [("start", "drone")]


def test_late_end_without_interruption_does_not_merge_objects(site):
    site.observe_for(2, "drone")
    site.advance(3)
    site.send_heartbeat(ended_tracks=["a"])
    site.observe_for(2, "drone", track="b")
    assert [event.event for event in site.events if event.object] == ["start", "end", "start"]


@pytest.mark.parametrize(("outage_s", "start_count"), [(16, 1), (40, 1), (80, 2)])
def test_object_keeps_identity_while_link_to_node_is_cut(site, outage_s, start_count):
    site.observe_for(4, "drone")
    site.is_connected = False
    site.observe_for(outage_s, "drone")
    site.reconnect()
    site.observe_for(20, "drone")
    assert site.get_history().count(("start", "drone")) == start_count
    assert [event.event for event in site.events if not event.object] == ["offline", "online"]


@pytest.mark.parametrize("late_rate", [0.3, 0.7])
def test_late_chips_do_not_hide_label(site, late_rate):
    rng = np.random.default_rng(0)
    for _ in range(150):
        for track in range(10):
            site.observe("late" if rng.random() < late_rate else "drone", track=track)
        site.advance(1 / 30)
    assert site.get_history() == [("start", "drone")] * 10


@pytest.mark.parametrize("labels", [["late"], ["truncated"], ["truncated"] * 3 + ["drone"]])
def test_missed_deadlines_are_reported_as_overload_and_never_as_object(site, labels):
    for index in range(50):
        site.observe(labels[index % len(labels)])
        site.advance(0.1)
    assert (site.get_history(), site.get_drops()) == ([], [("overload", 1)])
    assert site.events[0].sensors == ["mast"]
    assert "--budget-ms" in site.node.problems["confirmed_tracks"]
    site.advance(70)
    assert (site.get_history(), site.node.problems) == ([], {})


def test_unconfirmed_object_evicted_from_full_table_is_reported(site, monkeypatch):
    monkeypatch.setattr(objects, "MAX_TRACKS", 10)
    for track in range(25):
        site.observe("car", track=track)
    site.send_heartbeat(finished=True)
    site.advance(2)
    assert (site.get_history().count(("start", "car")), site.get_drops()) == (10, [("overload", 15)])


def test_drop_totals_are_rate_limited_and_reported_once_across_restart(site):
    for _ in range(15):
        site.node.drop_counter.add("lost", 2, "mast", site.now)
        site.advance(1)
    assert len(site.get_drops()) == 2
    site.restart_generator()
    site.advance(30)
    assert sum(count for _, count in site.get_drops()) == 30
    assert len({event.id for event in site.events}) == 3


def test_drops_before_first_run_are_ignored():
    site = Site(since=0)
    site.node.drop_counter.add("lost", 2, "mast", -5)
    site.advance(2)
    site.node.drop_counter.add("lost", 3, "mast", site.now)
    site.advance(2)
    assert site.get_drops() == [("lost", 3)]


def test_node_restart_while_generator_is_down_is_reported(site):
    site.advance(2)
    site.restart_generator()
    site.advance(2)
    assert site.events == []
    site.restart_node()
    site.restart_generator()
    site.advance(2)
    assert site.get_drops() == [("restart", None)]


@pytest.mark.parametrize("is_connected", [True, False])
def test_every_object_gets_start_or_is_counted_as_missed(monkeypatch, is_connected):
    monkeypatch.setattr(confirmed_tracks, "MAX_UNSENT", 20)
    monkeypatch.setattr(confirmed_tracks, "MAX_ENDED", 5)
    site = Site()
    site.advance(1)
    site.is_connected = is_connected
    for track in range(50):
        site.observe("car", track=track)
    site.send_heartbeat(finished=True)
    site.advance(2)
    if not is_connected:
        site.restart_generator()
    site.advance(3)
    ((reason, missed_count),) = site.get_drops()
    assert (reason, missed_count + site.get_history().count(("start", "car"))) == ("missed", 50)


def test_ends_lost_in_transit_are_reported_without_later_track(site):
    site.advance(1)
    site.observe("car")
    site.send_heartbeat(ended_tracks=["a"])
    site.try_send = lambda topic, payload: (
        topic.startswith(CONFIRMED_TRACK_TOPIC) or Site.try_send(site, topic, payload)
    )
    site.advance(3)
    assert site.get_drops() == [("missed", 1)]


def test_filtered_object_starts_promptly_with_evidence_that_is_sent_once():
    site = Site(object_filter=ObjectFilter(moving_only=True))
    site.observe("car", moving=False)
    site.send_heartbeat(track="a", snapshot=b"jpeg")
    site.observe_for(12, "car", moving=False)
    assert site.events == []
    site.observe_for(0.3, "car", moving=True)
    (start,) = site.events
    assert (start.snapshot, start.model, start.first_time_ns, start.moving) == (b"jpeg", "bundle", EPOCH_NS, True)
    assert sum(isinstance(message, ConfirmedTrackMessage) and bool(message.snapshot) for message in site.messages) == 1


def test_feed_report_queue_discards_snapshots_before_ends():
    queue = FeedReportQueue()
    for track in range(200):
        queue.add_heartbeat(ChipMessage(1, "mast", track=track, snapshot=bytes(150_000), ended_tracks=[track]), 0)
    assert queue.size_bytes < MAX_SNAPSHOT_QUEUE_BYTES + 400_000
    assert list(queue.drain_reports({"mast": 0})) == []
    assert sum(len(report.ended_tracks) for report in queue.drain_reports({"mast": 1})) == 200
    assert queue.size_bytes == 0


def test_feed_report_queue_accepts_heartbeat_after_interrupted_drain():
    queue = FeedReportQueue()
    queue.add_heartbeat(ChipMessage(1, "mast"), 0)
    next(queue.drain_reports({}))
    queue.add_heartbeat(ChipMessage(1, "mast"), 1)
    assert [report.sensor for report in queue.drain_reports({})] == ["mast"]


@pytest.mark.parametrize("seed", range(4))
def test_random_feeds_give_one_start_and_one_end_per_object(site, seed):
    rng = random.Random(seed)
    for _ in range(500):
        track = rng.randrange(3)
        keys = {"sensor": rng.choice(["north", "south", "east"]), "stream": rng.choice(["first", "second"])}
        if rng.random() < 0.3:
            reports = {"ended_tracks": [track]}, {"offline_reason": "black"}, {"finished": True}
            site.send_heartbeat(**keys, **rng.choice(reports), track=track, snapshot=b"jpeg")
        else:
            label = rng.choice(["car", "car", "car", "drone", None, "late", "truncated"])
            offset_s = rng.choice([0] * 10 + [-1, -100, 100])
            for _ in range(rng.randrange(1, 8)):
                site.observe(label, track, time_ns=EPOCH_NS + round((site.now + offset_s) * 1e9), **keys)
                site.advance(0.05)
        site.advance(rng.choice([0, 0, 0, 0.5, 3]))
    site.advance(70)
    kinds_by_object = defaultdict(list)
    for event in site.events:
        if event.event in ("start", "end"):
            kinds_by_object[event.object].append(event.reason or event.event)
    assert len(kinds_by_object) > 20
    assert {tuple(kinds) for kinds in kinds_by_object.values()} == {("start", "gone")}
    assert {reason for reason, _ in site.get_drops()} <= {"overload"}
