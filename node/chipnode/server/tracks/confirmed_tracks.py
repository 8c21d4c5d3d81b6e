"""The `sighting/` and `picture/` messages: confirmed tracks, each with its images, from start to end.

This module decides what to send and when. It has no sockets.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from msgspec import UNSET, Struct
from msgspec.structs import replace

from chipnode.imaging.arrays import ImageArray
from chipnode.monitoring.drops import DropCounter
from chipnode.protocol.messages import ConfirmedTrackMessage, DecisionMessage, ThumbnailMessage
from chipnode.server.tracks.objects import ObjectTable
from chipnode.server.tracks.thumbnail_cache import ThumbnailCache
from chipnode.server.tracks.tracked_object import TrackedObject
from chipnode.tracking.fusion import TrackEstimate
from chipnode.tracking.store import MAX_TRACKS
from chipnode.utils.bytes_cache import BytesCache
from chipnode.utils.interval_timer import IntervalTimer

REPEAT_INTERVAL_S = 5.0
"""The interval at which an unchanged confirmed track is resent, to show consumers that the object is still present."""
MAX_ENDED = 1000
"""The maximum number of ended tracks retained for a consumer that reconnects."""
MAX_UNSENT = 2 * MAX_TRACKS
"""The maximum number of queued state changes: enough for every track to start and end at once."""
MAX_SNAPSHOT_CACHE_BYTES = 16 << 20
"""The capacity of the snapshot cache: over 100 snapshots of the maximum size."""
_THUMBNAIL_TIMEOUT_S = 1.0
"""How long after its observation a state change waits for a first thumbnail, which reaches `fuse` later."""
_NEW_OBJECT_DURATION_S = 10.0
"""Until its `duration_s` reaches this, an object is resent once per second, so that `--min-duration-s` is precise."""


class _StateChange(Struct, gc=False):
    """The state of an object when its label was confirmed or changed, or its track ended."""

    tracked_object: TrackedObject
    message: ConfirmedTrackMessage
    observed_at: float
    """The arrival time of the object's latest observation before the change."""


class ConfirmedTrackQueue:
    """The debounced state of every track, and the messages that are due. Times are seconds on any one clock.

    Args:
        node_name: The `node` field of the messages.
        expiry_s: The time without an observation after which a track ends.
        min_observations: The number of observations with evidence that a track needs to be confirmed.
        drop_counter: Counts the objects that missed deadlines have kept from being confirmed.
    """

    def __init__(self, node_name: str, expiry_s: float, min_observations: int, drop_counter: DropCounter) -> None:
        self.table = ObjectTable(expiry_s, min_observations, drop_counter, self._enqueue_change, self._discard_images)
        """The objects. Its clock excludes `paused_s`."""
        self.dropped_count = 0
        """The number of state changes dropped because the queue exceeded `MAX_UNSENT`."""
        self.paused_s = 0.0
        """The total time for which backpressure has held up observations. It does not count towards expiry."""
        self._node_name = node_name
        self._thumbnails = ThumbnailCache()
        self._unsent_thumbnails: dict[str, TrackedObject] = {}
        self._snapshots = BytesCache[str](MAX_SNAPSHOT_CACHE_BYTES)
        self._changes: deque[_StateChange] = deque()
        self._announced_changes: dict[str, _StateChange] = {}
        """The last state change sent for each object whose end has not been sent, by object id."""
        self._ended_changes: deque[_StateChange] = deque(maxlen=MAX_ENDED)
        self._enqueued_end_count = 0
        self._dequeued_end_count = 0
        self._repeats: deque[_StateChange] = deque()
        self._is_resending = False
        """Whether `_repeats` is for a new subscriber, and so includes ended tracks and snapshots."""
        self._repeat_timer = IntervalTimer(REPEAT_INTERVAL_S)
        self._observed_ids: set[str] = set()
        """The objects that have been observed since the previous tick."""
        self._updated_ids: dict[str, bool] = {}
        """The announced objects that are due before their next repeat, and whether each has a new snapshot."""

    @property
    def ended_count(self) -> int | None:
        """The number of ended tracks that have been sent or discarded, or `None` while they are being resent."""
        return None if self._is_resending and self._repeats else self._dequeued_end_count

    def add_observations(
        self, estimates: Sequence[TrackEstimate], decisions: Sequence[DecisionMessage], now: float
    ) -> None:
        """Record tracked chips' `decisions`, and the `estimates` that resulted from them."""
        add_observation = self.table.add_observation
        now -= self.paused_s
        for sensor in {decision.sensor for decision in decisions}:
            self.table.sensor_activity.record_activity(sensor or "", now)
        self._observed_ids.update(
            [
                add_observation(estimate, decision, now).id
                for estimate, decision in zip(estimates, decisions, strict=True)
            ]
        )

    def add_thumbnail(
        self, track_id: str, sensor: str, label: str | None, score: float, image: ImageArray | bytes
    ) -> None:
        """Cache `image` for the object of an active track if it has the highest `score` for the chip's own `label`."""
        tracked_object = self.table.get_object(track_id, sensor)
        if tracked_object and self._thumbnails.try_add(tracked_object.id, label, score, image):
            self._unsent_thumbnails[tracked_object.id] = tracked_object

    def add_snapshot(self, track_id: str, sensor: str, snapshot: bytes) -> None:
        """Cache `snapshot` for the object of an active track, replacing its previous one."""
        if tracked_object := self.table.get_object(track_id, sensor):
            self._snapshots.put(tracked_object.id, snapshot)
            if tracked_object.id in self._announced_changes:
                self._updated_ids[tracked_object.id] = True

    def tick(self, now: float, *, is_final: bool = False) -> None:
        """Confirm pending labels, end expired tracks and schedule repeats. `is_final` skips first labels' hold time."""
        self.table.tick(now - self.paused_s, is_final=is_final)
        for object_id in self._observed_ids & self._announced_changes.keys():
            if _has_progressed(self._announced_changes[object_id]):
                self._updated_ids.setdefault(object_id, False)
        self._observed_ids.clear()
        if not self._repeats and self._repeat_timer.poll(now):
            self._repeats = deque(self._announced_changes.values())
            self._is_resending = False

    def requeue_all(self) -> None:
        """Queue every retained confirmed track and image again, for a new subscriber."""
        self._repeats = deque((*self._ended_changes, *self._announced_changes.values()))
        self._is_resending = True
        self._unsent_thumbnails = dict(self.table.objects)

    def skip_messages(self) -> None:
        """Discard the due messages, for use while there is no subscriber. `requeue_all` restores the current state."""
        while self._changes:
            self._dequeue_change()
        self._repeats.clear()
        self._updated_ids.clear()

    def drain_messages(self, now: float) -> Iterator[ConfirmedTrackMessage]:
        """Yield the messages that are due at `now`. Each stays queued until the caller requests the next.

        Repeats come first: behind a long queue of state changes, consumers would time their objects out.
        """
        while self._repeats:
            change = self._repeats[0]
            if change.message.ended or change.tracked_object.id in self._announced_changes:
                yield self._finalize_message(self._refresh_message(change), change, now, self._is_resending)
            self._repeats.popleft()
            self._repeat_timer.restart(now)
        while self._changes:
            change = self._changes[0]
            has_thumbnail = bool(self._thumbnails.get_thumbnails(change.tracked_object.id))
            if not has_thumbnail and now - self.paused_s < change.observed_at + _THUMBNAIL_TIMEOUT_S:
                break
            yield self._finalize_message(change.message, change, now, True)
            self._dequeue_change()
        for object_id, has_new_snapshot in list(self._updated_ids.items()):
            change = self._announced_changes[object_id]
            if has_new_snapshot or _has_progressed(change):
                yield self._finalize_message(self._refresh_message(change), change, now, has_new_snapshot)
            del self._updated_ids[object_id]

    def drain_thumbnails(self) -> Iterator[ThumbnailMessage]:
        """Yield the thumbnails of each track that has a new one. Each stays queued until the next is requested."""
        for tracked_object in list(self._unsent_thumbnails.values()):
            yield from self._drain_object_thumbnails(tracked_object)

    def drain_track_thumbnails(self, track_id: str, sensor: str) -> Iterator[ThumbnailMessage]:
        """Yield the thumbnails of the object that `sensor` observes as `track_id`, if it has a new one."""
        if (tracked_object := self.table.get_object(track_id, sensor)) and tracked_object.id in self._unsent_thumbnails:
            yield from self._drain_object_thumbnails(tracked_object)

    def _drain_object_thumbnails(self, tracked_object: TrackedObject) -> Iterator[ThumbnailMessage]:
        for label, cached in list(self._thumbnails.get_thumbnails(tracked_object.id).items()):
            if png := self._thumbnails.get_png(tracked_object.id, label):
                yield ThumbnailMessage(
                    track=str(tracked_object.track),
                    label=label,
                    score=cached.score,
                    picture=png,
                    sensor=tracked_object.sensors[-1],
                )
        del self._unsent_thumbnails[tracked_object.id]

    def _discard_images(self, tracked_object: TrackedObject, merged_into: TrackedObject | None) -> None:
        self._unsent_thumbnails.pop(tracked_object.id, None)
        self._thumbnails.discard(tracked_object.id)
        if (snapshot := self._snapshots.pop(tracked_object.id)) and merged_into:
            self._snapshots.put(merged_into.id, snapshot)

    def _enqueue_change(self, tracked_object: TrackedObject) -> None:
        message = self._build_message(tracked_object)
        if tracked_object.ended:
            self._unsent_thumbnails.pop(tracked_object.id, None)
            message.end_seq = self._enqueued_end_count
            self._enqueued_end_count += 1
        self._changes.append(_StateChange(tracked_object, message, tracked_object.last_observed_at))
        if len(self._changes) > MAX_UNSENT:
            self.dropped_count += 1
            self._dequeue_change()

    def _dequeue_change(self) -> None:
        """Remove the oldest state change from the queue, and make it the state that its object's repeats report."""
        change = self._changes.popleft()
        if change.message.ended:
            del self._announced_changes[change.tracked_object.id]
            self._updated_ids.pop(change.tracked_object.id, None)
            self._ended_changes.append(change)
            self._dequeued_end_count += 1
        else:
            self._announced_changes[change.tracked_object.id] = change
            self._observed_ids.add(change.tracked_object.id)

    def _refresh_message(self, change: _StateChange) -> ConfirmedTrackMessage:
        """Update the message of a sent `change` from its object, except for what a queued change reports."""
        if not change.message.ended:
            change.message = replace(
                self._build_message(change.tracked_object),
                label=change.message.label,
                zones=change.message.zones,
                ended=False,
            )
        return change.message

    def _finalize_message(
        self, message: ConfirmedTrackMessage, change: _StateChange, now: float, includes_snapshot: bool
    ) -> ConfirmedTrackMessage:
        """Return `message` with the fields that are set at send time."""
        return replace(
            message,
            silent_s=now - self.paused_s - change.tracked_object.last_observed_at,
            picture=self._thumbnails.get_png(message.id, message.label),
            snapshot=self._snapshots.get(message.id) if includes_snapshot else None,
        )

    def _build_message(self, tracked_object: TrackedObject) -> ConfirmedTrackMessage:
        return ConfirmedTrackMessage(
            id=tracked_object.id,
            track=tracked_object.track,
            label=tracked_object.debouncer.label,
            confidence=tracked_object.confidence,
            looks=tracked_object.observation_count,
            sensors=tracked_object.sensors,
            box=tracked_object.box,
            time_ns=tracked_object.time_ns,
            ended=tracked_object.ended,
            node=self._node_name,
            model=tracked_object.model,
            first_time_ns=tracked_object.first_time_ns,
            duration_s=tracked_object.duration_s,
            moving=tracked_object.moving,
            stream=tracked_object.stream,
            in_view_at_start=tracked_object.absence_cutoff == -math.inf,
            zones=tracked_object.zone_presence.names if tracked_object.zone_presence else UNSET,
            location=tracked_object.location,
        )


def _has_progressed(change: _StateChange) -> bool:
    """Return `True` if an object may now pass a consumer's motion or duration filter that its last message failed."""
    message = change.message
    tracked_object = change.tracked_object
    if tracked_object.moving != message.moving:
        return True
    return message.duration_s < _NEW_OBJECT_DURATION_S and int(tracked_object.duration_s) > int(message.duration_s)
