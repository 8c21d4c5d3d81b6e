"""The console's state, in bounded memory, and its serialization for the page."""

import math
import time
from collections import deque
from collections.abc import Sequence

from chipnode.alerts.events import Event
from chipnode.alerts.generator import MAX_ACTIVE_OBJECTS, EventGenerator
from chipnode.monitoring.health import HealthMonitor
from chipnode.monitoring.outages import get_source_id
from chipnode.protocol.messages import (
    ConfirmedTrackMessage,
    FrameMessage,
    HealthMessage,
    Message,
    SampleMessage,
    StatusMessage,
    TrackMessage,
)
from chipnode.web.console.cameras import CameraFrames
from chipnode.web.console.event_history import EventHistory
from chipnode.web.console.fusion_overlap import FusionOverlap
from chipnode.web.console.node_statistics import NODE_TIMEOUT_S, NodeStatistics
from chipnode.web.console.recent_chips import ChipQuery, RecentChips
from chipnode.web.console.recent_tracks import RecentTracks
from chipnode.web.console.subscriber import ConsoleSubscriber
from chipnode.web.console.summary import build_summary
from chipnode.web.console.upstream_nodes import build_upstream_cards
from chipnode.web.server import JsonObject

MAX_NODES = 256
_PAGE_TIMEOUT_S = 3.0
"""No page counts as open after this long without a request. An open page polls twice per second."""


class DashboardState:
    """The nodes, chips, tracks, events and frames that the console has received.

    Args:
        subscribers: One subscriber per endpoint.
        history: The events to show.
        now: The start time. Every `now` argument is in seconds on one monotonic clock.
    """

    def __init__(self, subscribers: Sequence[ConsoleSubscriber], history: EventHistory, now: float) -> None:
        self.history = history
        self.chips = RecentChips()
        self._subscribers = subscribers
        self._nodes = {subscriber.name: NodeStatistics(subscriber.name, now) for subscriber in subscribers}
        """Each node's statistics, by endpoint if the console connects, or by node name if it binds."""
        self._liveness = HealthMonitor(NODE_TIMEOUT_S, dict.fromkeys(self._nodes.values(), now))
        self._tracks = RecentTracks()
        self._frames = CameraFrames()
        self._event_generator = EventGenerator(self._nodes, now)
        self._overlap = FusionOverlap(self._nodes)
        self._pending_tracks = deque[tuple[ConfirmedTrackMessage, str]](maxlen=MAX_ACTIVE_OBJECTS)
        """The confirmed tracks, with their endpoints, that arrived before each `fuse` could name its nodes."""
        self._startup_deadline = now + NODE_TIMEOUT_S if len(subscribers) > 1 else -math.inf
        self._last_request_at = -math.inf

    def poll_subscribers(self, now: float) -> None:
        """Process every subscriber's pending messages, as received at `now`, without blocking."""
        is_page_open = now - self._last_request_at < _PAGE_TIMEOUT_S
        events = []
        for subscriber in self._subscribers:
            subscriber.set_frames_enabled(is_page_open)
            for message in subscriber.read_messages(now):
                events += self._process_message(message, subscriber.name, now)
        if now < self._startup_deadline and all(node.has_reported for node in self._nodes.values()):
            self._startup_deadline = -math.inf
        for _ in range(len(self._pending_tracks)):
            events += self._process_message(*self._pending_tracks.popleft(), now)
        self._overlap.tick(now)
        if now >= self._startup_deadline:
            events += self._event_generator.tick(now)
        if events:
            self._record_events(events, now)
        if not is_page_open:
            self._frames.clear()

    def to_json(self, now: float, query: ChipQuery) -> JsonObject:
        """Serialize the state for the page. Frames stay subscribed for `_PAGE_TIMEOUT_S` after each call.

        Args:
            now: The current time.
            query: The page's filters, and the latest chip that it already has.

        Returns:
            The response body of `GET /state`.
        """
        self._last_request_at = now
        cards = self._build_node_cards(now)
        silent_names = {card["name"] for card in cards if card["state"] == "silent"}
        active_objects = [event for event in self._event_generator.active_objects if event.node not in silent_names]
        node_sensors = {
            sensor["name"]
            for card in cards
            if card["state"] == "live" and card["kind"] != "detect"
            for sensor in card["sensors"]
        }
        cameras = self._frames.to_json(
            now,
            {
                sensor: "unknown" if node.name in silent_names else state
                for node in self._nodes.values()
                for sensor, state in node.status.cameras.items()
            },
            {(sensor, str(event.track)): event.label for event in active_objects for sensor in event.sensors},
            node_sensors,
        )
        history_status = self.history.get_status()
        is_rate_limited = any(now - subscriber.rate_limited_at < NODE_TIMEOUT_S for subscriber in self._subscribers)
        return {
            "summary": build_summary(cards, cameras, bool(history_status["problem"])),
            "nodes": cards,
            **self.chips.to_json(query),
            "tracks": self._tracks.to_json(now, is_rate_limited, active_objects, silent_names, self._overlap.is_fused),
            "history": history_status,
            "cameras": cameras,
        }

    def _process_message(self, message: Message, endpoint: str, now: float) -> list[Event]:
        match message:
            case StatusMessage():
                statistics = self._get_or_create_statistics(endpoint, message.node, now)
                statistics.record_status(message)
                self._liveness.record_heartbeat(statistics, now)
                message = self._overlap.filter_status(message, now)
                if now < self._startup_deadline:
                    return []  # Its `ended_count` includes the pending tracks, which would count as missed.
            case HealthMessage():
                self._get_or_create_statistics(endpoint, message.node, now).record_health(message)
            case ConfirmedTrackMessage() if self._must_delay_tracks(endpoint, now):
                self._pending_tracks.append((message, endpoint))
                return []
            case ConfirmedTrackMessage():
                if not self._overlap.accept_track(message, get_source_id(endpoint, message.node), now):
                    return self._event_generator.count_track(message, endpoint)
            case SampleMessage():
                self.chips.add(message)
            case TrackMessage():
                self._tracks.add(message, now)
            case FrameMessage():
                self._frames.add(message, now)
        return self._event_generator.process_message(message, endpoint, now)

    def _must_delay_tracks(self, endpoint: str, now: float) -> bool:
        """Return `True` until statuses have shown whether another endpoint reports the objects of `endpoint` too."""
        node = self._nodes.get(endpoint)
        is_unidentified = len(self._subscribers) > 1 and node is not None and not node.has_reported
        return is_unidentified or now < self._startup_deadline

    def _build_node_cards(self, now: float) -> list[JsonObject]:
        outages: dict[str, dict[str, str]] = {}
        for outage in self._event_generator.outages:
            if outage.sensor is not None:
                outages.setdefault(outage.source, {})[outage.sensor] = outage.reason
        direct_nodes = {*self._nodes, *(node.name for node in self._nodes.values())}
        cards = []
        for source, node in self._nodes.items():
            is_stale = self._liveness.is_stale(node, now)
            cards.append(node.to_json(self._liveness.get_silence_s(node, now), is_stale, outages.get(source, {})))
            cards += build_upstream_cards(node.status, not is_stale, direct_nodes)
        return cards

    def _get_or_create_statistics(self, endpoint: str, name: str, now: float) -> NodeStatistics:
        """Return a node's statistics. The first node on a bound endpoint reuses that endpoint's placeholder."""
        source = get_source_id(endpoint, name)
        if source not in self._nodes and len(self._nodes) >= MAX_NODES:
            source = endpoint
        if source not in self._nodes:
            statistics = self._nodes.pop(endpoint, None)
            if statistics is None:
                statistics = NodeStatistics(endpoint, now)
                self._liveness.record_heartbeat(statistics, now)
            self._nodes[source] = statistics
        return self._nodes[source]

    def _record_events(self, events: Sequence[Event], now: float) -> None:
        """Add `events` to the history, with the start of each silence in `first_time_ns` if it is known."""
        for event in events:
            node = self._nodes.get(event.source or "")
            if event.event == "offline" and event.reason == "silent" and node and node.has_reported:
                sensor_silence_s = node.get_sensor_silence_s(event.sensors[0]) if event.sensors else 0.0
                if sensor_silence_s is not None:
                    silence_s = self._liveness.get_silence_s(node, now) + sensor_silence_s
                    event.first_time_ns = time.time_ns() - round(silence_s * 1e9)
        sensors = {key for source, node in self._nodes.items() for key in node.iter_sensor_keys(source)}
        self.history.add_events(events, sensors)
