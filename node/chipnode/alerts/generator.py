"""Event generation from node messages: one `start` and one `end` per object, outages, and drops.

See docs/reference/events.md. This module does no I/O, so the console and `chipnode alerts` share it.
"""

import math
import uuid
from collections.abc import Iterable

from msgspec import UNSET
from msgspec.structs import replace

from chipnode.alerts.active_objects import (
    OBJECT_TIMEOUT_S,
    OFFLINE_OBJECT_TIMEOUT_S,
    ActiveObject,
    ObjectKey,
    PreviousRunObjects,
    get_run_id,
)
from chipnode.alerts.events import (
    Event,
    EventKind,
    GeneratorState,
    create_drop_event,
    create_outage_event,
    create_track_event,
)
from chipnode.alerts.filters import ObjectFilter
from chipnode.alerts.zones import ZoneMonitor
from chipnode.monitoring.drops import DropMonitor
from chipnode.monitoring.outages import OutageMonitor, SensorKey, get_source_id
from chipnode.protocol.messages import (
    CONFIRMED_TRACK_TOPIC,
    HEALTH_TOPIC,
    STATUS_TOPIC,
    ConfirmedTrackMessage,
    Message,
    Outage,
    StatusMessage,
)
from chipnode.utils.bytes_cache import BytesCache
from chipnode.utils.expiring_dict import ExpiringDict

EVENT_TOPICS = (CONFIRMED_TRACK_TOPIC, STATUS_TOPIC, HEALTH_TOPIC)
"""The topics that `EventGenerator` requires. A lossless node does not block on a subscriber to only these."""

MAX_ACTIVE_OBJECTS = 20_000
"""The active object limit: twice one node's track limit. Above it, the least recently updated ends as `lost`."""
_MAX_RECENT_IDS = 50_000
"""The number of event ids kept for deduplication. It covers all that twenty nodes resend to a new subscriber."""
_MAX_SNAPSHOT_CACHE_BYTES = 16 << 20
"""The capacity of the cache of snapshots, which a node does not repeat."""


class EventGenerator:
    """A state machine that converts messages on `EVENT_TOPICS` to events.

    Every `now` argument is in seconds, and all must come from the same clock.
    """

    def __init__(
        self,
        endpoints: Iterable[str],
        now: float,
        *,
        object_filter: ObjectFilter | None = None,
        previous_events: Iterable[Event] = (),
        sensors: Iterable[SensorKey] = (),
        state: GeneratorState | None = None,
        since: float = -math.inf,
    ) -> None:
        """Restore the state of previous runs.

        Args:
            endpoints: The subscribed endpoints. One that sends nothing is reported as `offline`.
            now: The start time.
            object_filter: The objects that start. By default, all do.
            previous_events: The events of previous runs, oldest first.
            sensors: The sensors of previous runs. One that does not reappear is reported as `offline`.
            state: The result of the previous run's last `get_state` call.
            since: Tracks that ended before this time, and drops before it, are ignored.
        """
        self._filter = object_filter or ObjectFilter()
        self._since = since
        self._active_objects = ExpiringDict[ObjectKey, ActiveObject](
            timeout_s=OBJECT_TIMEOUT_S, max_size=MAX_ACTIVE_OBJECTS
        )
        self._recent_ids = ExpiringDict[str, None](max_size=_MAX_RECENT_IDS)
        self._outages: dict[tuple[str, str | None], Outage] = {}
        self._previous_runs: dict[str, PreviousRunObjects] = {}
        self._snapshots = BytesCache[ObjectKey](_MAX_SNAPSHOT_CACHE_BYTES)
        self._offline_sources = ExpiringDict[str, None](timeout_s=OBJECT_TIMEOUT_S)
        """The sources that are offline, or were within the last `OBJECT_TIMEOUT_S`."""
        for event in previous_events:
            self._replay_event(event, now)
        state = state or GeneratorState()
        self._outage_monitor = OutageMonitor(endpoints, now, self._outages.values(), sensors, state.finished_sensors)
        self._zone_monitor = ZoneMonitor(self._filter.zones, self._outages.values())
        self._drop_monitor = DropMonitor(state.reported_totals, state.sources, since)

    @property
    def active_objects(self) -> list[Event]:
        """The latest state of each object that has started and not ended."""
        return [active_object.event for active_object in self._active_objects.values()]

    @property
    def outages(self) -> list[Outage]:
        """The outages that have an `offline` event and no `online` event yet."""
        return list(self._outages.values())

    def get_state(self) -> GeneratorState:
        """Return the state for the next run. Store it only after the events that have been returned so far."""
        drop_monitor = self._drop_monitor
        return GeneratorState(
            dict(drop_monitor.reported_totals), {*drop_monitor.sources}, {*self._outage_monitor.finished_sensors}
        )

    def process_message(self, message: Message, endpoint: str, now: float) -> list[Event]:
        """Update the state from one message.

        Args:
            message: Any message. Only a `ConfirmedTrackMessage` or a `StatusMessage` can produce events here.
            endpoint: The endpoint that it was received from.
            now: The time of receipt.

        Returns:
            The new events, in order. Usually there are none.
        """
        self._outage_monitor.record_message(message, endpoint, now)
        self._zone_monitor.record_message(message, endpoint)
        if not isinstance(message, (ConfirmedTrackMessage, StatusMessage)):
            return []
        source = get_source_id(endpoint, message.node)
        if isinstance(message, StatusMessage):
            return [*map(create_drop_event, self._drop_monitor.record_status(message, source, now))]
        return [*self.count_track(message, endpoint), *self._process_confirmed_track(message, source, now)]

    def count_track(self, message: ConfirmedTrackMessage, endpoint: str) -> list[Event]:
        """Count `message` from `endpoint` as received, and return only the `dropped` events for any gap before it."""
        if message.end_seq is None:
            return []
        source = get_source_id(endpoint, message.node)
        drops = self._drop_monitor.record_end(source, message.node, get_run_id(message.id), message.end_seq)
        return [*map(create_drop_event, drops)]

    def tick(self, now: float) -> list[Event]:
        """Check the timeouts. Call this several times per second, after processing all pending messages.

        Args:
            now: The current time.

        Returns:
            The `offline`, `online` and `dropped` events that are due, and an `end` event for each lost object.
        """
        current_outages = *self._outage_monitor.get_outages(now), *self._zone_monitor.get_outages(now)
        outages = {(outage.source, outage.sensor): outage for outage in current_outages}
        events = [create_outage_event("offline", outage) for key, outage in outages.items() if key not in self._outages]
        events += [create_outage_event("online", outage) for key, outage in self._outages.items() if key not in outages]
        self._outages = outages
        events += map(create_drop_event, self._drop_monitor.pop_drops(now))
        for source, sensor in outages:
            if sensor is None:
                self._offline_sources.put(source, None, now)
        self._offline_sources.evict(now)
        for active_object in self._active_objects.evict(now):
            key = active_object.key
            may_return = OBJECT_TIMEOUT_S < now - active_object.last_received_at < OFFLINE_OBJECT_TIMEOUT_S
            if may_return and key[0] in self._offline_sources:
                self._active_objects.put(key, active_object, now)
            else:
                events.append(self._emit_event(active_object.event, "end", key[1], key, reason="lost"))
                self._remove_object(key)
        return events

    def _process_confirmed_track(self, message: ConfirmedTrackMessage, source: str, now: float) -> list[Event]:
        key = source, message.id
        previous = self._active_objects.get(key)
        if message.ended and not previous:
            is_duplicate = f"{message.id}-end" in self._recent_ids
            if is_duplicate or now - message.silent_s < self._since:
                return []
        if message.snapshot:
            self._snapshots.put(key, message.snapshot)
        if not previous and (previous := self._find_previous_run_object(message, source)):
            self._remove_object(previous.key)
        if not previous and not self._filter.accepts_track(message):
            return []

        track_event = create_track_event(message, source)
        events = []
        if not previous:
            track_event.object = self._make_unique_id(f"{message.id}-start").removesuffix("-start")
            events.append(self._emit_event(track_event, "start", track_event.object, key))
        else:
            track_event.object = previous.event.object
            track_event.first_time_ns = previous.event.first_time_ns or message.first_time_ns
            has_changed = (message.label, message.zones or []) != (previous.event.label, previous.event.zones or [])
            if has_changed and self._filter.is_in_zones(message):
                events.append(self._emit_event(track_event, "update", f"{message.id}.{message.looks}", key))
        if message.ended or not self._filter.is_in_zones(message):
            events.append(self._emit_event(track_event, "end", message.id, key, "gone" if message.ended else "left"))
            self._remove_object(key)
        else:
            self._active_objects.put(key, ActiveObject(track_event, key, now, message.stream), now)
        return events

    def _find_previous_run_object(self, message: ConfirmedTrackMessage, source: str) -> ActiveObject | None:
        """Return the active object that `message` continues after a restart of its node, if there is one."""
        run_id = get_run_id(message.id)
        previous_runs = self._previous_runs.get(source)
        if previous_runs is None or previous_runs.run_id != run_id:
            objects = (other for other in self._active_objects.values() if other.key[0] == source)
            previous_runs = PreviousRunObjects(run_id, objects)
            self._previous_runs[source] = previous_runs
        return previous_runs.find_object(message)

    def _remove_object(self, key: ObjectKey) -> None:
        self._active_objects.pop(key)
        self._snapshots.pop(key)
        if previous_runs := self._previous_runs.get(key[0]):
            previous_runs.discard(key)

    def _emit_event(
        self, track_event: Event, kind: EventKind, id_prefix: str, key: ObjectKey, reason: str | None = None
    ) -> Event:
        event_id = self._make_unique_id(f"{id_prefix}-{kind}")
        event = replace(track_event, id=event_id, event=kind, reason=reason, snapshot=self._snapshots.get(key) or UNSET)
        self._record_event_id(event)
        return event

    def _make_unique_id(self, event_id: str) -> str:
        """Return `event_id`, with a random prefix if it is already in use.

        A lost object that reappears must not reuse its ids, or consumers would discard its events as duplicates.
        """
        return f"{uuid.uuid4().hex[:8]}.{event_id}" if event_id in self._recent_ids else event_id

    def _record_event_id(self, event: Event) -> None:
        self._recent_ids.put(event.id, None)
        self._recent_ids.evict()

    def _replay_event(self, event: Event, now: float) -> None:
        self._record_event_id(event)
        source = event.source or ""
        # `object` is the message id of the `start` event, after any prefix from `_make_unique_id`.
        key = source, (event.object or "").rpartition(".")[2]
        if event.event in ("start", "update"):
            self._active_objects.put(key, ActiveObject(replace(event, snapshot=UNSET), key, now), now)
            if isinstance(event.snapshot, bytes):
                self._snapshots.put(key, event.snapshot)
        elif event.event == "end":
            self._remove_object(key)
        elif event.event != "dropped":
            sensor = event.sensors[0] if event.sensors else None
            if event.event == "offline":
                self._outages[source, sensor] = Outage(source, event.node or "", sensor, event.reason or "")
            else:
                self._outages.pop((source, sensor), None)
