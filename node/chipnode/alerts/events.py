"""The events of `chipnode alerts`, and the state that is stored with them. See docs/reference/events.md."""

import time
import uuid
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from chipnode.geometry.location import Location
from chipnode.monitoring.drops import Drop
from chipnode.monitoring.outages import SensorKey
from chipnode.protocol.messages import ConfirmedTrackMessage, Outage, WireBox

EventKind = Literal["start", "update", "end", "offline", "online", "dropped"]


class Event(Struct, kw_only=True):
    """An object or outage notification. The journal stores its fields."""

    id: str
    event: EventKind
    track: str | int | None = None
    label: str | None = None
    time_ns: int
    sensors: list[str] = []
    box: WireBox | None = None
    object: str | None = None
    confidence: float | None = None
    looks: int | None = None
    reason: str | None = None
    node: str | None = None
    source: str | None = None
    count: int | UnsetType | None = UNSET
    picture: bytes | UnsetType | None = UNSET
    model: str | None = None
    first_time_ns: int | None = None
    moving: bool | None = None
    snapshot: bytes | UnsetType | None = UNSET
    zones: list[str] | UnsetType = UNSET
    location: Location | UnsetType = UNSET


class GeneratorState(Struct):
    """The state of an `EventGenerator` that its events do not show, and that must survive a restart."""

    reported_totals: dict[str, int] = {}
    sources: set[str] = set()
    """The attributes of `DropMonitor` with these names."""
    finished_sensors: set[SensorKey] = set()


def create_drop_event(drop: Drop) -> Event:
    """Return the `dropped` event for `drop`."""
    return Event(
        id=f"{drop.id}-dropped",
        event="dropped",
        time_ns=time.time_ns(),
        sensors=drop.sensors,
        reason=drop.reason,
        node=drop.node,
        source=drop.source,
        count=drop.dropped_count,
    )


def create_track_event(message: ConfirmedTrackMessage, source: str) -> Event:
    """Convert a confirmed track message to an event whose `id` and `object` are not yet set."""
    return Event(
        id="",
        event="update",
        track=message.track,
        label=message.label,
        time_ns=message.time_ns,
        sensors=message.sensors,
        box=message.box,
        confidence=message.confidence,
        looks=message.looks,
        node=message.node,
        source=source,
        picture=message.picture,
        model=message.model,
        first_time_ns=message.first_time_ns,
        moving=message.moving,
        zones=message.zones,
        location=message.location,
    )


def create_outage_event(kind: EventKind, outage: Outage) -> Event:
    """Return the event of `kind`, which is `offline` or `online`, for `outage`."""
    return Event(
        id=f"{uuid.uuid4().hex}-{kind}",
        event=kind,
        time_ns=time.time_ns(),
        sensors=[] if outage.sensor is None else [outage.sensor],
        reason=outage.reason,
        node=outage.node,
        source=outage.source,
    )
