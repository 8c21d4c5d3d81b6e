"""The loop of `chipnode fuse`, which fuses the decisions of several nodes into tracks."""

import logging
import time
from collections.abc import Iterator, Sequence

from chipnode.monitoring.drops import DropCounter
from chipnode.monitoring.health import HealthMonitor
from chipnode.monitoring.outages import GRACE_PERIOD_S, NODE_TIMEOUT_S, OutageMonitor
from chipnode.monitoring.status import StatusPublisher
from chipnode.protocol.messages import (
    DECISION_TOPIC,
    FEED_REPORT_TOPIC,
    HEALTH_TOPIC,
    STATUS_TOPIC,
    THUMBNAIL_TOPIC,
    DecisionMessage,
    FeedReport,
    Message,
    StatusMessage,
    ThumbnailMessage,
)
from chipnode.protocol.validation import MAX_NAME_LENGTH
from chipnode.recognition.decision import FRAME_KEY, OTHER_KEY, OUTCOMES
from chipnode.server.node import TICK_INTERVAL_S
from chipnode.server.tracks.publisher import TrackPublisher
from chipnode.transport.publisher_socket import PublisherSocket
from chipnode.transport.subscriber import Subscriber
from chipnode.utils.interval_timer import IntervalTimer
from chipnode.utils.systemd import Watchdog

log = logging.getLogger(__name__)

FUSION_TOPICS = (FEED_REPORT_TOPIC, DECISION_TOPIC, STATUS_TOPIC, HEALTH_TOPIC)
"""The topics that `fuse` always subscribes to. It adds `picture/` while its own `sighting/` has a subscriber."""
MAX_CLASSES = 1024
"""The maximum number of classes in a received decision."""
_RECEIVE_TIMEOUT_S = 0.05
"""The timeout for a message, which also bounds the delay before a new subscriber is detected."""
_MAX_BATCH_MESSAGES = 256
"""The maximum number of messages read after the first one in a loop iteration."""


class FusionService:
    """The `fuse` service. Like a node, it publishes tracks, confirmed tracks and a status, but no decisions.

    Args:
        name: The `node` field of the published messages.
        subscriber: A subscriber to the nodes' `FUSION_TOPICS`.
        endpoints: The endpoints of `subscriber`, which are monitored for outages.
        output: The socket to publish on.
        expiry_s: The time without an observation after which a track ends.
        min_observations: The number of observations with evidence that a track needs to be confirmed.
    """

    def __init__(
        self,
        name: str,
        subscriber: Subscriber,
        endpoints: Sequence[str],
        output: PublisherSocket,
        expiry_s: float,
        min_observations: int,
    ) -> None:
        self._subscriber = subscriber
        self._endpoints = endpoints
        self._output = output
        now = time.monotonic()
        self._status_publisher = StatusPublisher(output, name, now)
        self._drop_counter = DropCounter(name)
        self._reported_missed_count = 0
        self._track_publisher = TrackPublisher(output, name, expiry_s, min_observations, self._drop_counter, now)
        self._outage_monitor = OutageMonitor(endpoints, now)
        self._watchdog = Watchdog()
        self._outcome_counts: dict[str, int] = dict.fromkeys(OUTCOMES, 0)
        self._liveness = HealthMonitor[str](NODE_TIMEOUT_S)
        self._decision_error: str | None = None
        self._tick_timer = IntervalTimer(TICK_INTERVAL_S)

    def run(self) -> None:
        """Serve until an exception such as `KeyboardInterrupt` is raised, then send the pending track messages."""
        try:
            while True:
                self._process_messages()
        finally:
            self._track_publisher.tick(time.monotonic(), is_final=True)

    def _process_messages(self) -> None:
        decisions = []
        thumbnails = []
        reports = []
        for message in self._receive_messages():
            if isinstance(message, DecisionMessage):
                decisions.append(self._accept_decision(message))
            elif isinstance(message, ThumbnailMessage):
                thumbnails.append(message)
            elif isinstance(message, FeedReport):
                reports.append(message)
            else:
                self._outage_monitor.record_message(message, self._subscriber.endpoint, time.monotonic())
                if isinstance(message, StatusMessage):
                    self._liveness.record_heartbeat(message.node, time.monotonic())
        now = time.monotonic()
        self._output.read_subscriptions()
        self._track_publisher.publish_tracks(decisions, now)
        if confirmed_tracks := self._track_publisher.confirmed_tracks:
            for thumbnail in thumbnails:
                confirmed_tracks.add_thumbnail(
                    thumbnail.track, thumbnail.sensor, thumbnail.label, thumbnail.score, thumbnail.picture
                )
        for report in reports:
            self._track_publisher.apply_report(report, now)
        is_status_due = self._status_publisher.poll(now)
        # A new subscriber gets the retained confirmed tracks before its first status.
        if self._tick_timer.poll(now) or is_status_due:
            self._track_publisher.tick(now)
            self._subscriber.set_subscribed(
                THUMBNAIL_TOPIC,
                bool(self._track_publisher.confirmed_tracks and self._output.confirmed_track_subscription_count),
            )
            self._watchdog.tick(now)
        if is_status_due:
            self._publish_status(now)

    def _receive_messages(self) -> Iterator[Message]:
        if first_message := self._subscriber.receive(_RECEIVE_TIMEOUT_S):
            yield first_message
            yield from self._subscriber.receive_pending(_MAX_BATCH_MESSAGES)

    def _accept_decision(self, decision: DecisionMessage) -> DecisionMessage:
        """Count and sanitize `decision`, and return it. Only the first invalid decision is reported."""
        self._outcome_counts[decision.outcome] += 1
        if (error := sanitize_decision(decision)) and not self._decision_error:
            self._decision_error = f"a decision from {decision.node!r} could not be fused: {error}"
            log.warning("%s", self._decision_error)
        return decision

    def _publish_status(self, now: float) -> None:
        for node in self._liveness.get_stale_peers(now):
            self._liveness.remove(node)
        live_nodes = self._liveness.get_live_peers(now)
        problems = [problem for problem in (self._decision_error, self._track_publisher.get_problem(now)) if problem]
        self._drop_counter.add("lost", self._subscriber.missed - self._reported_missed_count, None, now)
        self._reported_missed_count = self._subscriber.missed
        upstream_drops = [total for node in live_nodes for total in self._subscriber.statuses[node].drops]
        if len(live_nodes) < len(self._endpoints):
            problems.append(f"only {len(live_nodes)} of {len(self._endpoints)} nodes are online")
        outages = self._outage_monitor.get_outages(now)
        self._status_publisher.publish(
            now,
            models=sorted({model for node in live_nodes for model in self._subscriber.statuses[node].models}),
            counts={
                "received": sum(self._outcome_counts.values()),
                **self._outcome_counts,
                "lost": self._subscriber.missed,
            },
            problems=problems,
            outages=outages if outages or now - self._status_publisher.started_at > GRACE_PERIOD_S else None,
            sensors=self._outage_monitor.get_sensors(now),
            nodes=self._outage_monitor.get_node_names(),
            finished_sensors=self._outage_monitor.get_finished_sensors(),
            # A node counts `overload` for its own tracks, whose chips are also those of this service's tracks.
            drops=[
                *self._drop_counter.get_totals(now),
                *(total for total in upstream_drops if total.reason != "overload"),
            ],
            end_cursor=self._track_publisher.end_cursor,
        )


def sanitize_decision(decision: DecisionMessage) -> str | None:
    """Validate `decision`, which may come from another program, and remove in place what cannot be fused.

    Returns:
        A description of the invalid field, or `None` if there is none.
    """
    track = decision.track
    masses = decision.masses or {}
    if track is None:
        return None
    if not isinstance(track, (str, int)) or max(len(str(track)), len(decision.sensor or "")) > MAX_NAME_LENGTH:
        decision.track = None
        return f"`track` or `sensor` is not a name of at most {MAX_NAME_LENGTH} characters"
    if not (isinstance(decision.time_ns, (int, float)) and abs(decision.time_ns) < 1 << 64):
        decision.time_ns = None
    if decision.box is not None and len(decision.box) != 4:
        decision.box = None
    if not masses and decision.reason:
        return None
    if error := _find_evidence_error(masses, decision.confidence):
        decision.masses = None
        decision.reason = "malformed"
        return error
    # A msgpack map has no guaranteed key order, and averaging needs a consistent one.
    special_masses = {key: masses.pop(key) for key in (OTHER_KEY, FRAME_KEY)}
    decision.masses = dict(sorted(masses.items())) | special_masses
    return None


def _find_evidence_error(masses: dict[str, float], confidence: float) -> str | None:
    if not (OTHER_KEY in masses and FRAME_KEY in masses and 2 <= len(masses) - 2 <= MAX_CLASSES):
        return f"`masses` needs 2 to {MAX_CLASSES} classes, {OTHER_KEY} and {FRAME_KEY}"
    if not (min(masses.values()) >= 0 and abs(sum(masses.values()) - 1) < 0.01):
        return "`masses` must be non-negative and sum to 1"
    return None if 0 <= confidence <= 1 else f"`confidence` is {confidence}, not between 0 and 1"
