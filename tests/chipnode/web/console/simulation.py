"""A simulated node and clock for a real `DashboardState`, so that no test waits for real time."""

import math
from collections import Counter

import cv2
import numpy as np

from chipnode.alerts.history.queries import EventQuery
from chipnode.imaging.thumbnails import encode_thumbnail
from chipnode.protocol.messages import (
    ConfirmedTrackMessage,
    DecisionMessage,
    FrameMessage,
    HealthMessage,
    SampleMessage,
    SensorHealth,
    StatusMessage,
    TrackMessage,
)
from chipnode.web.console.event_history import EventHistory
from chipnode.web.console.recent_chips import ChipQuery
from chipnode.web.console.state import DashboardState

NODE_ENDPOINT = "tcp://127.0.0.1:1"
THUMBNAIL = encode_thumbnail(np.eye(8))
JPEG = cv2.imencode(".jpg", np.zeros((48, 64), np.uint8))[1].tobytes()


class FakeSubscriber:
    rate_limited_at = -math.inf

    def __init__(self, name):
        self.name = name
        self.pending_messages = []

    def set_frames_enabled(self, enabled):
        pass

    def read_messages(self, now):
        messages = self.pending_messages
        self.pending_messages = []
        return messages


class SimulatedNode(FakeSubscriber):
    """A fake subscriber that feeds a real `DashboardState` with the messages of a simulated node."""

    def __init__(self, alerts_directory=None, other_subscribers=()):
        super().__init__(NODE_ENDPOINT)
        self.now = 0.0
        self.problems = []
        self.budget_ms = 12
        self.over_budget_count = 0
        self.history = EventHistory(alerts_directory)
        self.dashboard = DashboardState([self, *other_subscribers], self.history, self.now)
        self.restart()

    def get_state(self):
        return self.dashboard.to_json(self.now, ChipQuery())

    def get_events(self):
        """Return the page's event rows, oldest first."""
        return self.history.to_json(EventQuery())["rows"][::-1]

    def advance_silently(self, seconds):
        """Let `seconds` pass without a message from the node."""
        for _ in range(seconds):
            self.now += 1
            self.dashboard.poll_subscribers(self.now)

    def restart(self):
        self.started_at = self.now
        self.counts = {}
        self.last_chip_at = {}
        self.last_message_at = {}

    def advance_time(self, seconds, sensors, is_polled=True):
        """Simulate `seconds` status intervals. `sensors` gives each sensor's chips per second, as counts by outcome."""
        for _ in range(seconds):
            self.now += 1
            for name, chips in sensors.items():
                self.counts.setdefault(name, Counter()).update(chips)
                self.last_message_at[name] = self.now
                if chips:
                    self.last_chip_at[name] = self.now
            self.pending_messages += self._make_status_and_health()
            if is_polled:
                self.dashboard.poll_subscribers(self.now)

    def publish_messages(self, *messages):
        self.pending_messages += messages
        self.dashboard.poll_subscribers(self.now)

    def _make_status_and_health(self):
        totals = sum(self.counts.values(), Counter())
        counts = {"received": totals.total(), **totals}
        status = StatusMessage(
            node="north", models=[], counts=counts, problems=self.problems, uptime_s=self.now - self.started_at
        )
        sensors = {
            name: SensorHealth(
                dict(self.counts[name]), self.now - received_at, self.now - received_at > 5, self._get_idle_s(name)
            )
            for name, received_at in self.last_message_at.items()
        }
        health = HealthMessage(
            node="north",
            started_ns=int(self.started_at),
            budget_ms=self.budget_ms,
            over_budget_count=self.over_budget_count,
            waiting=0,
            sensors=sensors,
            exits={},
            latency_edges_ms=[1.0, 20.0],
            latency_counts=[totals["late"] + totals["invalid"], totals["recognized"], 0],
            refused_latency_counts=[totals["late"] + totals["invalid"], 0, 0],
        )
        return [status, health]

    def _get_idle_s(self, name):
        return self.now - self.last_chip_at.get(name, self.started_at)


def make_sample(seq, label="tank", sensor="radar", **fields):
    outcome, reason = ("recognized", None) if label else ("cannot_recognize", "unfamiliar")
    decision = DecisionMessage(outcome, label, reason=reason, sensor=sensor, seq=seq, **fields)
    return SampleMessage(decision=decision, thumbnail=THUMBNAIL, levels=[])


def make_track_message(name, sensor="radar", node="north", **fields):
    return TrackMessage(
        track=name,
        outcome="recognized",
        label="tank",
        best="tank",
        confidence=1,
        conflict=0,
        looks=1,
        sensors=[sensor],
        node=node,
        **fields,
    )


def make_confirmed_track(name, label, second, **fields):
    fields = {
        "confidence": 1,
        "looks": 3,
        "sensors": ["radar"],
        "box": None,
        "picture": THUMBNAIL,
        "node": "north",
        "id": f"run-{name}",
        "first_time_ns": second * 10**9,
    } | fields
    return ConfirmedTrackMessage(track=name, label=label, time_ns=second * 10**9, **fields)


def make_frame(sensor="gate", **fields):
    return FrameMessage(
        **{"sensor": sensor, "time_ns": 0, "width": 640, "height": 480, "picture": JPEG, "boxes": []} | fields
    )


def make_detect_status(cameras):
    return StatusMessage(node="detect", models=[], counts={"frames": 0}, cameras=cameras)


def make_fuse_status(nodes, **fields):
    return StatusMessage(node="fuse", models=[], counts={"received": 0}, nodes=nodes, **fields)
