"""Track publication: a message for each observation and, if subscribed to, confirmed tracks and thumbnails."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from chipnode.monitoring.drops import DropCounter
from chipnode.protocol.messages import (
    CONFIRMED_TRACK_TOPIC,
    SAMPLE_TRACK_TOPIC,
    THUMBNAIL_TOPIC,
    TRACK_TOPIC,
    DecisionMessage,
    FeedReport,
    TrackMessage,
    build_topic,
    encode_message,
)
from chipnode.server.tracks.confirmed_tracks import ConfirmedTrackQueue
from chipnode.server.tracks.message_builder import TrackMessageBuilder
from chipnode.tracking.store import MAX_TRACKS
from chipnode.transport.publisher_socket import PublisherSocket

LINGER_S = 3600.0
"""How long confirmed tracks are still collected after their last subscriber disconnects, so that it misses none."""
_STARTUP_LINGER_S = 2.0
"""How long confirmed tracks are collected after startup without a subscriber, while subscribers reconnect."""
_SEND_BUDGET_S = 0.01
"""The CPU time per tick for sending confirmed tracks and thumbnails: a fifth of the default latency budget."""
_OVERLOAD_PROBLEM_S = 60.0
"""How long the status reports an overload after the last object that it affected."""
_FINAL_SEND_BUDGET_S = 1.0
"""The CPU time of the final tick for sending confirmed tracks and thumbnails, when no chip is queued."""


class TrackPublisher:
    """The publisher of tracks, confirmed tracks and thumbnails, for a node or for `chipnode fuse`.

    Of these topics, a lossless node blocks only on the consumers of `track/`.

    Args:
        output: The socket to publish on.
        node_name: The `node` field of the messages.
        expiry_s: The time without an observation after which a track ends.
        min_observations: The number of observations with evidence that a track needs to be confirmed.
        drop_counter: Counts the objects that missed deadlines have kept from being confirmed.
        now: The current time, in seconds on the clock of all later calls.
    """

    def __init__(
        self,
        output: PublisherSocket,
        node_name: str,
        expiry_s: float,
        min_observations: int,
        drop_counter: DropCounter,
        now: float,
    ) -> None:
        self._create_queue = partial(ConfirmedTrackQueue, node_name, expiry_s, min_observations, drop_counter)
        self.confirmed_tracks: ConfirmedTrackQueue | None = self._create_queue()
        """`None` while confirmed tracks have no subscriber, which saves their cost."""
        self.paused_s = 0.0
        """The total time for which backpressure has held up observations. It does not count towards expiry."""
        self._output = output
        self._builder = TrackMessageBuilder(node_name, expiry_s)
        self._drop_counter = drop_counter
        self._linger_deadline = now + _STARTUP_LINGER_S
        self._subscription_count = 0

    @property
    def end_cursor(self) -> tuple[str | None, int | None]:
        """The `run` and `ended_count` of the status message."""
        queue = self.confirmed_tracks
        return (queue.table.run_id, queue.ended_count) if queue else (None, None)

    def get_problem(self, now: float) -> str | None:
        """Return the text for the status message's `problems` if alerts were dropped or delayed, or else `None`."""
        problems = [
            f"{total.count} tracks were not confirmed in time, because their chips missed their deadlines or over "
            f"{MAX_TRACKS:,} tracks were active; send fewer chips, or raise --budget-ms"
            for total in self._drop_counter.get_totals(now)
            if total.reason == "overload" and total.age_s < _OVERLOAD_PROBLEM_S
        ]
        if self.confirmed_tracks and (dropped_count := self.confirmed_tracks.dropped_count):
            problems.append(
                f"{dropped_count} alerts were dropped: tracks changed faster than their alerts could be sent"
            )
        return "; ".join(problems) or None

    def publish_tracks(
        self, decisions: Sequence[DecisionMessage], now: float, get_incomplete_tracks: Callable[[], set[str]] = set
    ) -> None:
        """Fuse decisions into their tracks, and publish a track message for each.

        Args:
            decisions: Those without a track are ignored.
            now: The current time.
            get_incomplete_tracks: Returns the ids of the tracks with earlier observations still queued. Their labels
                are withheld.
        """
        if not (tracked_decisions := [decision for decision in decisions if decision.track is not None]):
            return
        estimates = self._builder.fuse_decisions(tracked_decisions, now - self.paused_s)
        has_subscriber = self._output.has_subscriber(TRACK_TOPIC)
        has_sample_subscriber = self._output.has_explicit_subscriber(SAMPLE_TRACK_TOPIC)
        if has_subscriber or has_sample_subscriber:
            tracks = self._builder.convert_estimates(tracked_decisions, estimates)
            if incomplete_ids := get_incomplete_tracks():
                _withhold_labels(tracks, incomplete_ids)
            if has_subscriber:
                self._output.publish(
                    [(build_topic(TRACK_TOPIC, track.track), encode_message(track)) for track in tracks]
                )
            for track in tracks if has_sample_subscriber else ():
                self._output.try_send(build_topic(SAMPLE_TRACK_TOPIC, track.track), encode_message(track))
        if confirmed_tracks := self._refresh_confirmed_tracks(now):
            confirmed_tracks.add_observations(estimates, tracked_decisions, now)

    def apply_report(self, report: FeedReport, now: float) -> None:
        """Apply a feed's `report` at `now`. The decisions on the chips that preceded it must have been published."""
        sensor = report.sensor
        queue = self.confirmed_tracks
        ended_tracks = queue.table.get_ended_tracks(report) if queue else report.ended_tracks
        for track_id in ended_tracks:
            self._builder.fusion.end_track(track_id, sensor)
        if not queue:
            return
        if report.offline:
            queue.table.sensor_activity.record_offline(sensor, now - self.paused_s)
        else:
            queue.table.sensor_activity.record_activity(sensor, now - self.paused_s)
        if report.snapshot:
            queue.add_snapshot(report.track, sensor, report.snapshot)
        for track_id in ended_tracks:
            # `fuse` discards a thumbnail that arrives after the end of its track.
            if self._output.has_explicit_subscriber(THUMBNAIL_TOPIC):
                for thumbnail in queue.drain_track_thumbnails(track_id, sensor):
                    self._output.try_send(build_topic(THUMBNAIL_TOPIC, thumbnail.track), encode_message(thumbnail))
            queue.table.end_track(track_id, sensor, now - self.paused_s, is_finished=report.finished)

    def tick(self, now: float, *, is_final: bool = False) -> None:
        """Expire tracks and send what is due. Call it several times a second, and with `is_final` on shutdown."""
        self._builder.fusion.expire(now - self.paused_s)
        self._output.read_subscriptions()
        if not (confirmed_tracks := self._refresh_confirmed_tracks(now)):
            return
        confirmed_tracks.tick(now, is_final=is_final)
        if self._subscription_count != self._output.confirmed_track_subscription_count:
            self._subscription_count = self._output.confirmed_track_subscription_count
            confirmed_tracks.requeue_all()
        if not self._output.has_explicit_subscriber(CONFIRMED_TRACK_TOPIC):
            confirmed_tracks.skip_messages()
        deadline = time.thread_time() + (_FINAL_SEND_BUDGET_S if is_final else _SEND_BUDGET_S)
        thumbnails = (
            confirmed_tracks.drain_thumbnails() if self._output.has_explicit_subscriber(THUMBNAIL_TOPIC) else ()
        )
        for prefix, messages in (
            (CONFIRMED_TRACK_TOPIC, confirmed_tracks.drain_messages(now)),
            (THUMBNAIL_TOPIC, thumbnails),
        ):
            for message in messages:
                if time.thread_time() > deadline:
                    break
                if not self._output.try_send(build_topic(prefix, message.track), encode_message(message)):
                    break

    def _refresh_confirmed_tracks(self, now: float) -> ConfirmedTrackQueue | None:
        """Create or drop `confirmed_tracks` according to the current subscriptions, and return it."""
        if self._output.confirmed_track_subscription_count and any(
            map(self._output.has_explicit_subscriber, (CONFIRMED_TRACK_TOPIC, THUMBNAIL_TOPIC))
        ):
            self._linger_deadline = now + LINGER_S
            self.confirmed_tracks = self.confirmed_tracks or self._create_queue()
        elif now > self._linger_deadline:
            self.confirmed_tracks = None
        if self.confirmed_tracks:
            self.confirmed_tracks.paused_s = self.paused_s
        return self.confirmed_tracks


def _withhold_labels(tracks: Iterable[TrackMessage], track_ids: set[str]) -> None:
    for track in tracks:
        if track.label is not None and str(track.track) in track_ids:
            track.outcome = "cannot_recognize"
            track.label = None
            track.reason = "budget"
