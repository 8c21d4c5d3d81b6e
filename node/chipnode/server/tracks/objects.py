"""The objects that tracks represent: their debounced labels, their identity across tracks, and their ends.

A track is usually one object. It is several if its sensors disagree on the class, and an object continues in a new
track after an interruption. See docs/concepts/tracks.md. This module has no sockets.
"""

import itertools
import math
import time
import uuid
from collections.abc import Callable

from msgspec import UNSET

from chipnode.monitoring.drops import DropCounter
from chipnode.protocol.messages import DecisionMessage, FeedReport
from chipnode.server.tracks.sensor_activity import SensorActivity
from chipnode.server.tracks.tracked_object import TrackedObject
from chipnode.tracking.debouncing import CONFIRMATION_TIMEOUT_S, LabelDebouncer
from chipnode.tracking.fusion import DEADLINE_REASONS, MAX_SENSORS, TrackEstimate
from chipnode.tracking.reidentification import MAX_CANDIDATES, MAX_INTERRUPTION_S, find_nearest_object
from chipnode.tracking.store import MAX_TRACKS, TrackStore
from chipnode.tracking.zone_presence import ZonePresence
from chipnode.utils.expiring_dict import ExpiringDict

END_DELAY_S = 2.0
"""How long the end of an interrupted track waits for a new track of the same object to be confirmed."""


class ObjectTable:
    """The active objects. Every `now` argument is an arrival time, in seconds on any one non-decreasing clock.

    Args:
        expiry_s: The time without an observation after which an object ends.
        min_observations: The number of observations with evidence that an object needs to be confirmed.
        drop_counter: Counts, as `overload`, the objects left unconfirmed by missed deadlines or by a full table.
        on_change: Called with a confirmed object when its label, track or zones change, and when it ends.
        on_discard: Called with an object that is removed without a reported end, and the one it was merged into.
    """

    def __init__(
        self,
        expiry_s: float,
        min_observations: int,
        drop_counter: DropCounter,
        on_change: Callable[[TrackedObject], None],
        on_discard: Callable[[TrackedObject, TrackedObject | None], None],
    ) -> None:
        self.run_id = uuid.uuid4().hex[:12]
        """The prefix of the object ids."""
        self.objects = TrackStore[TrackedObject](expiry_s, on_end=self._finalize_object)
        """The objects, by object id."""
        self.sensor_activity = SensorActivity()
        """The caller records each sensor's chips and reports here."""
        self._min_observations = min_observations
        self._drop_counter = drop_counter
        self._on_change = on_change
        self._on_discard = on_discard
        self._object_numbers = itertools.count(1)
        self._tracks: dict[str, dict[str, TrackedObject]] = {}
        """By track id and then by sensor, the object that the sensor observes."""
        self._confirmed_by_sensor: dict[str, dict[str, TrackedObject]] = {}
        self._pending_objects: dict[str, TrackedObject] = {}
        """The objects whose debouncer has a pending label, by object id."""
        self._end_reported_at: dict[str, float] = {}
        """By object id, when the feed ended the track of each object that waits for a new track."""
        self._delayed_objects = ExpiringDict[str, TrackedObject](timeout_s=CONFIRMATION_TIMEOUT_S)
        """The objects that recently missed their first deadline, before they were confirmed."""

    def get_object(self, track_id: str, sensor: str) -> TrackedObject | None:
        """Return the object that `sensor` observes as `track_id`. An empty `sensor` matches any of the track's."""
        members = self._tracks.get(track_id)
        return (members.get(sensor) if sensor else next(iter(members.values()))) if members else None

    def add_observation(self, estimate: TrackEstimate, decision: DecisionMessage, now: float) -> TrackedObject:
        """Record a tracked chip's `decision`, and the `estimate` that resulted from it. Return the chip's object."""
        sensor = decision.sensor or ""
        time_ns = decision.time_ns
        if type(time_ns) is not int or not 0 <= time_ns < 1 << 63:
            time_ns = int(time_ns) if isinstance(time_ns, float) and 0 <= time_ns < 1 << 63 else time.time_ns()
        members = self._tracks.get(str(decision.track))
        tracked_object = members.get(sensor) if members and estimate.observation_count > 1 else None
        if tracked_object is None or estimate.sensors_disagree:
            tracked_object = self._assign_object(estimate, decision, time_ns, now)
        time_s = estimate.time_s
        if tracked_object.id in self._pending_objects:
            # The previous label has held until now. A live feed's `tick` would have confirmed it, so a replay must.
            tracked_object = self._confirm_label(tracked_object, time_s, now)
        self.objects.touch(tracked_object.id, now)
        tracked_object.observation_count += 1
        tracked_object.last_observed_at = now
        tracked_object.time_ns = time_ns
        tracked_object.time_s = time_s
        tracked_object.stream = decision.stream
        tracked_object.model = decision.model or tracked_object.model
        tracked_object.box = decision.box or tracked_object.box
        tracked_object.first_box = tracked_object.first_box or decision.box
        if decision.moving is not UNSET and not tracked_object.moving:
            tracked_object.moving = decision.moving
        tracked_object.location = decision.location or tracked_object.location
        if decision.zones is not UNSET or tracked_object.zone_presence:
            self._update_zones(tracked_object, decision.zones or [])
        if decision.reason in DEADLINE_REASONS:
            self._record_missed_deadline(tracked_object, decision, now)
            return tracked_object
        if not decision.masses:
            return tracked_object

        tracked_object.evidence_count += 1
        is_timed = estimate.is_timed
        if estimate.sensor_estimate and self._is_split(decision.track):
            estimate = estimate.sensor_estimate
        if estimate.reason == "budget" and tracked_object.truncated_count > tracked_object.evidence_count:
            # The deadline stops only doubtful chips, so the few that were accepted do not represent the object.
            return tracked_object
        # Fusion gives `budget` for a label that the evidence supports, and that the missed chips could overturn.
        debouncer = tracked_object.debouncer
        label = estimate.best if estimate.reason in (None, "budget") else None
        debouncer.update(label, time_s, is_timed)
        tracked_object.latest_confidence = estimate.confidence
        if debouncer.is_confirmed and label == debouncer.label:
            tracked_object.confidence = estimate.confidence
        elif debouncer.is_pending:
            self._pending_objects[tracked_object.id] = tracked_object
            return self._confirm_label(tracked_object, time_s, now)
        return tracked_object

    def get_ended_tracks(self, report: FeedReport) -> list[str]:
        """Return the ids of the tracks that `report` ends: all those of its stream, if the feed has finished."""
        if not report.finished:
            return report.ended_tracks
        return [
            track_id
            for track_id, members in self._tracks.items()
            if report.sensor in members and members[report.sensor].stream == report.stream
        ]

    def end_track(self, track_id: str, sensor: str, now: float, *, is_finished: bool = False) -> None:
        """Record that `sensor` has ended its track `track_id`. The object ends unless another sensor observes it.

        Args:
            track_id: The id of the track. An unknown one is ignored.
            sensor: The sensor whose feed reported the end.
            now: The current time.
            is_finished: Whether the feed has finished, so that no new track can continue the object.
        """
        members = self._tracks.get(track_id, {})
        if (tracked_object := members.get(sensor)) is None:
            return
        if sum(member is tracked_object for member in members.values()) == 1:
            tracked_object = self._confirm_label(tracked_object, tracked_object.time_s, now, is_final=True)
        self._remove_member(track_id, sensor)
        if any(member is tracked_object for member in self._tracks.get(track_id, {}).values()):
            return
        debouncer = tracked_object.debouncer
        is_interrupted = self._was_offline(tracked_object)
        # An object in a still image has one observation, and the next image shows other objects.
        can_continue = tracked_object.box and tracked_object.observation_count > 1 and not is_finished
        if debouncer.confirm_short_track():
            tracked_object.confidence = tracked_object.latest_confidence
            self._on_change(tracked_object)
        elif debouncer.is_confirmed and is_interrupted and can_continue:
            self._end_reported_at[tracked_object.id] = now
            return
        self._end_object(tracked_object)

    def tick(self, now: float, *, is_final: bool = False) -> None:
        """Confirm pending labels, and end the objects that are due. `is_final` skips the waits for more chips."""
        for tracked_object in list(self._pending_objects.values()):
            self._confirm_label(tracked_object, tracked_object.estimate_time_s(now), now, is_final=is_final)
        for object_id, reported_at in list(self._end_reported_at.items()):
            tracked_object = self.objects[object_id]
            online_at = self.sensor_activity.get_online_at(tracked_object.sensors[-1])
            deadline = min(max(reported_at, online_at), tracked_object.last_observed_at + MAX_INTERRUPTION_S)
            if is_final or now >= deadline + END_DELAY_S:
                self._end_object(tracked_object)
        self.objects.expire(now)
        for tracked_object in self._delayed_objects.evict(math.inf if is_final else now):
            if not tracked_object.debouncer.is_confirmed:
                self._drop_counter.add("overload", 1, tracked_object.sensors[-1], now)

    def _assign_object(
        self, estimate: TrackEstimate, decision: DecisionMessage, time_ns: int, now: float
    ) -> TrackedObject:
        """Return the object for an observation that starts a track, adds a sensor, or disagrees with other sensors."""
        track_id = str(decision.track)
        sensor = decision.sensor or ""
        if estimate.observation_count == 1:
            # The id has been reused after a gap in capture time.
            while ended_members := self._tracks.get(track_id):
                self._end_object(next(iter(ended_members.values())))
        members = self._tracks.get(track_id, {})
        if tracked_object := members.get(sensor):
            if not self._must_detach(members, sensor, estimate):
                return tracked_object
            tracked_object.sensors = [name for name in tracked_object.sensors if name != sensor] or [sensor]
        elif len(members) >= MAX_SENSORS:
            del members[next(iter(members))]
        if members and not estimate.sensors_disagree:
            tracked_object = next(iter(members.values()))
            tracked_object.sensors = [*dict.fromkeys((*tracked_object.sensors, sensor))][-MAX_SENSORS:]
        else:
            object_id = f"{self.run_id}-{next(self._object_numbers)}"
            debouncer = LabelDebouncer(self._min_observations)
            absence_cutoff = self.sensor_activity.get_absence_cutoff(sensor)
            tracked_object = TrackedObject(
                object_id, debouncer, decision.track, [sensor], time_ns, estimate.time_s, now, absence_cutoff
            )
            if len(self.objects) >= MAX_TRACKS:
                self._evict_oldest_object(now)
            self.objects.start(object_id, tracked_object, now)
        self._tracks.setdefault(track_id, {})[sensor] = tracked_object
        return tracked_object

    def _evict_oldest_object(self, now: float) -> None:
        """End the least recently observed object. Unless it is confirmed, its alert may be lost, so count it."""
        oldest_object = self.objects.pop_oldest()[1]
        self._finalize_object(oldest_object)
        if not (oldest_object.debouncer.is_confirmed or oldest_object.has_missed_deadline):
            self._drop_counter.add("overload", 1, oldest_object.sensors[-1], now)

    @staticmethod
    def _must_detach(members: dict[str, TrackedObject], sensor: str, estimate: TrackEstimate) -> bool:
        """Return `True` if `sensor` shares its object with other sensors, and is the one that deviates."""
        tracked_object = members[sensor]
        sharing_sensors = [name for name, member in members.items() if member is tracked_object]
        if len(sharing_sensors) == 1 or estimate.sensor_estimate is None:
            return False
        if tracked_object.debouncer.is_confirmed:
            return estimate.sensor_estimate.label != tracked_object.debouncer.label
        return sensor != sharing_sensors[0]

    def _update_zones(self, tracked_object: TrackedObject, zones: list[str]) -> None:
        tracked_object.zone_presence = tracked_object.zone_presence or ZonePresence()
        if tracked_object.zone_presence.update(zones, tracked_object.time_s) and tracked_object.debouncer.is_confirmed:
            self._on_change(tracked_object)

    def _is_split(self, track: str | int) -> bool:
        return len({member.id for member in self._tracks[str(track)].values()}) > 1

    def _record_missed_deadline(self, tracked_object: TrackedObject, decision: DecisionMessage, now: float) -> None:
        tracked_object.truncated_count += decision.level > 0
        if not (tracked_object.has_missed_deadline or tracked_object.debouncer.is_confirmed):
            tracked_object.has_missed_deadline = True
            self._delayed_objects.put(tracked_object.id, tracked_object, now)

    def _confirm_label(
        self, tracked_object: TrackedObject, time_s: float, now: float, *, is_final: bool = False
    ) -> TrackedObject:
        """Confirm the pending label if it is due at `time_s`. Return the object, or the one it was merged into."""
        debouncer = tracked_object.debouncer
        was_confirmed = debouncer.is_confirmed
        is_changed = debouncer.try_confirm(time_s, is_final=is_final)
        if not debouncer.is_pending:
            self._pending_objects.pop(tracked_object.id, None)
        if not is_changed:
            return tracked_object
        tracked_object.confidence = tracked_object.latest_confidence
        if not was_confirmed:
            if sibling := self._find_sibling(tracked_object):
                return self._merge_object(tracked_object, sibling, now)
            if predecessor := self._find_predecessor(tracked_object):
                return self._continue_object(predecessor, tracked_object, now)
            if tracked_object.box:
                sensor = tracked_object.sensors[-1]
                tracked_object.indexed_sensor = sensor
                self._confirmed_by_sensor.setdefault(sensor, {})[tracked_object.id] = tracked_object
        self._on_change(tracked_object)
        return tracked_object

    def _find_sibling(self, tracked_object: TrackedObject) -> TrackedObject | None:
        """Return another sensor's confirmed object with the same track id and label, if there is one."""
        label = tracked_object.debouncer.label
        for member in self._tracks.get(str(tracked_object.track), {}).values():
            if member is not tracked_object and member.debouncer.is_confirmed and member.debouncer.label == label:
                return member
        return None

    def _find_predecessor(self, tracked_object: TrackedObject) -> TrackedObject | None:
        """Return the interrupted object with the sensor, label and position of a newly confirmed one, if any."""
        recent_objects = reversed(self._confirmed_by_sensor.get(tracked_object.sensors[-1], {}).values())
        started_at = tracked_object.first_observed_at
        candidates = (
            (box, other)
            for other in itertools.islice(recent_objects, MAX_CANDIDATES)
            if self._may_have_stayed(other, tracked_object)
            and 0 <= started_at - other.last_observed_at <= MAX_INTERRUPTION_S
            and other.debouncer.label == tracked_object.debouncer.label
            for box in (other.box, other.extrapolate_box(tracked_object.time_ns))
        )
        return find_nearest_object(tracked_object.box, candidates)

    def _may_have_stayed(self, predecessor: TrackedObject, successor: TrackedObject) -> bool:
        """Return `True` if an interruption explains why `predecessor` was not observed until `successor` appeared."""
        if predecessor.id in self._end_reported_at:
            return True
        is_interrupted = predecessor.stream != successor.stream or self._was_offline(predecessor)
        return is_interrupted and predecessor.last_observed_at >= successor.absence_cutoff

    def _was_offline(self, tracked_object: TrackedObject) -> bool:
        """Return `True` if the object's sensor has been reported offline since its latest observation.

        An observation just after the report does not count: a camera may send a stale frame before it skips ahead.
        """
        return self.sensor_activity.get_online_at(tracked_object.sensors[-1]) >= tracked_object.last_observed_at

    def _continue_object(self, predecessor: TrackedObject, successor: TrackedObject, now: float) -> TrackedObject:
        """Move `predecessor` from its own track to the track of `successor`, which it replaces, and return it."""
        self._unlink_object(predecessor)
        gap_s = successor.first_observed_at - predecessor.last_observed_at
        predecessor.first_time_s = successor.first_time_s - gap_s - predecessor.duration_s
        predecessor.track = successor.track
        predecessor.stream = successor.stream
        predecessor.model = successor.model
        predecessor.debouncer = successor.debouncer
        predecessor.confidence = successor.confidence
        predecessor.box = successor.box
        predecessor.time_ns = successor.time_ns
        predecessor.time_s = successor.time_s
        self._on_change(self._merge_object(successor, predecessor, now))
        return predecessor

    def _merge_object(self, source: TrackedObject, target: TrackedObject, now: float) -> TrackedObject:
        """Assign the sensors and observations of `source` to `target`, remove `source`, and return `target`."""
        members = self._tracks.get(str(source.track), {})
        members |= {sensor: target for sensor, member in members.items() if member is source}
        target.sensors = [*dict.fromkeys((*target.sensors, *source.sensors))][-MAX_SENSORS:]
        target.observation_count += source.observation_count
        target.last_observed_at = max(target.last_observed_at, source.last_observed_at)
        target.moving = target.moving or source.moving
        target.location = source.location or target.location
        if source.zone_presence:
            self._update_zones(target, source.zone_presence.names)
        self.objects.pop(source.id)
        self.objects.touch(target.id, now)
        self._on_discard(source, target)
        return target

    def _end_object(self, tracked_object: TrackedObject) -> None:
        self.objects.pop(tracked_object.id)
        self._finalize_object(tracked_object)

    def _finalize_object(self, tracked_object: TrackedObject) -> None:
        """Report the end of an object that has been removed from `objects`."""
        debouncer = tracked_object.debouncer
        if debouncer.try_confirm(tracked_object.time_s, is_final=True):
            tracked_object.confidence = tracked_object.latest_confidence
            self._on_change(tracked_object)
        self._unlink_object(tracked_object)
        if (sensor := tracked_object.indexed_sensor) is not None:
            del self._confirmed_by_sensor[sensor][tracked_object.id]
            if not self._confirmed_by_sensor[sensor]:
                del self._confirmed_by_sensor[sensor]
        tracked_object.ended = True
        if debouncer.is_confirmed:
            self._on_change(tracked_object)
        else:
            self._on_discard(tracked_object, None)

    def _unlink_object(self, tracked_object: TrackedObject) -> None:
        """Remove the object from its track, and cancel its pending label and end."""
        track_id = str(tracked_object.track)
        for sensor in [name for name, member in self._tracks.get(track_id, {}).items() if member is tracked_object]:
            self._remove_member(track_id, sensor)
        self._pending_objects.pop(tracked_object.id, None)
        self._end_reported_at.pop(tracked_object.id, None)

    def _remove_member(self, track_id: str, sensor: str) -> None:
        del self._tracks[track_id][sensor]
        if not self._tracks[track_id]:
            del self._tracks[track_id]
