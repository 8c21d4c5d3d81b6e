"""The history's tables, and the addition and eviction of events.

The journal cannot serve as the history: it is locked to one process, and deletes each image after its delivery.
"""

import sqlite3
from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import UNSET, Struct, msgpack
from msgspec.structs import replace

from chipnode.alerts.database_size import measure_used_bytes
from chipnode.alerts.events import Event
from chipnode.alerts.zones import UNKNOWN_ZONE_REASON
from chipnode.monitoring.outages import SensorKey
from chipnode.recognition.decision import OTHER_KEY

UNKNOWN_LABEL = OTHER_KEY
"""The stored label of an unknown object."""
_LIMIT_BYTES_PER_EVENT = 2000
"""The size limit divided by this is the maximum event count. Events then leave most of the space to images."""
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA foreign_keys = ON;
CREATE TABLE IF NOT EXISTS events (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, time_s REAL, object TEXT, label TEXT, record BLOB
);
CREATE INDEX IF NOT EXISTS events_by_time ON events (time_s);
CREATE INDEX IF NOT EXISTS events_by_object ON events (object, time_s, label);
CREATE TABLE IF NOT EXISTS tags (
    key TEXT, value TEXT, number INTEGER REFERENCES events ON DELETE CASCADE, PRIMARY KEY (key, value, number)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS tags_by_number ON tags (number);
CREATE TABLE IF NOT EXISTS images (
    number INTEGER PRIMARY KEY REFERENCES events ON DELETE CASCADE, thumbnail BLOB, snapshot BLOB
);
CREATE TABLE IF NOT EXISTS outages (
    sensor TEXT, source TEXT, number INTEGER REFERENCES events ON DELETE CASCADE, PRIMARY KEY (sensor, source)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS outages_by_number ON outages (number);
"""


class HistoryRecord(Struct):
    """A stored event, and the time at which the change that it reports happened."""

    event: Event
    """It has no images."""
    time_s: float
    time_bound: Literal["before", "after"] | None = None
    """Set if the exact time is unknown, and is at or before `time_s`, or after it."""
    cause: Event | None = None
    """For an `end`, the `offline` event of the outage that hid the object."""
    previous_label: str | None = None
    """For an `update`, the stored label of the object's previous event, if that is still stored."""


class HistoryStore:
    """The writer of a history. Every method raises `sqlite3.Error` if the database cannot be written.

    Args:
        database: An open database, in which missing tables are created. The caller commits.
        max_bytes: The size above which the oldest images are deleted, and then the oldest events.
    """

    def __init__(self, database: sqlite3.Connection, max_bytes: float) -> None:
        self._database = database
        self._max_bytes = max_bytes
        database.executescript(_SCHEMA)

    def add_events(self, events: Iterable[Event], sensors: Collection[SensorKey]) -> None:
        """Store each of `events` whose id is new.

        Args:
            events: The events, oldest first.
            sensors: The known sensors. Behind `fuse`, only they relate an object to the outage of its node.
        """
        for event in events:
            self._add_event(event, sensors)
            self.enforce_limit()

    def enforce_limit(self) -> None:
        """Delete the oldest images and events that exceed the size limit."""
        execute = self._database.execute
        max_event_count = self._max_bytes // _LIMIT_BYTES_PER_EVENT
        execute("DELETE FROM events WHERE number <= (SELECT max(number) FROM events) - ?", [max_event_count])
        for table in "images", "events":
            statement = f"DELETE FROM {table} WHERE number = (SELECT min(number) FROM {table})"
            while measure_used_bytes(self._database) > self._max_bytes and execute(statement).rowcount:
                pass

    def _add_event(self, event: Event, sensors: Collection[SensorKey]) -> None:
        execute = self._database.execute
        record = self._create_record(replace(event, picture=UNSET, snapshot=UNSET), sensors)
        label = None if event.object is None else event.label or UNKNOWN_LABEL
        cursor = execute(
            "INSERT OR IGNORE INTO events VALUES (NULL, ?, ?, ?, ?, ?)",
            [event.id, record.time_s, event.object, label, msgpack.encode(record)],
        )
        if not cursor.rowcount:
            return
        number = cursor.lastrowid
        for key, values in ("sensor", event.sensors), ("zone", event.zones or ()), ("label", [label] if label else ()):
            for value in {*values}:
                execute("INSERT INTO tags VALUES (?, ?, ?)", [key, value, number])
        if event.picture or event.snapshot:
            execute("INSERT INTO images VALUES (?, ?, ?)", [number, event.picture or None, event.snapshot or None])
        outage_key = [event.sensors[0] if event.sensors else "", event.source or ""]
        if event.event == "offline" and event.reason != UNKNOWN_ZONE_REASON:
            execute("REPLACE INTO outages VALUES (?, ?, ?)", [*outage_key, number])
        elif event.event == "online":
            execute("DELETE FROM outages WHERE sensor = ? AND source = ?", outage_key)

    def _create_record(self, event: Event, sensors: Collection[SensorKey]) -> HistoryRecord:
        time_s = event.time_ns / 1e9
        if event.event in ("start", "offline") and event.first_time_ns is not None:
            return HistoryRecord(event, event.first_time_ns / 1e9)
        if event.event in ("start", "offline", "dropped"):
            return HistoryRecord(event, time_s, "before")  # `time_ns` is the time of detection.
        if event.event == "update":
            statement = "SELECT label, max(number) FROM events WHERE object = ?"
            return HistoryRecord(
                event, time_s, previous_label=self._database.execute(statement, [event.object]).fetchone()[0]
            )
        if event.event == "end" and event.reason != "left" and (outage := self._find_outage(event, sensors)):
            return HistoryRecord(event, outage.time_s, outage.time_bound, outage.event)
        # A lost object's `time_ns` is that of its last report.
        return HistoryRecord(event, time_s, "after" if event.event == "end" and event.reason == "lost" else None)

    def _find_outage(self, event: Event, sensors: Collection[SensorKey]) -> HistoryRecord | None:
        """Return the latest open outage that hides the object of `event`, or `None` if a sensor can still see it."""
        hiding_outages = []
        for sensor in event.sensors or [""]:
            rows = self._database.execute(
                "SELECT sensor, source, record FROM outages JOIN events USING (number) WHERE sensor IN (?, '')",
                [sensor],
            )
            outages = [
                msgpack.decode(data, type=HistoryRecord)
                for outage_sensor, source, data in rows
                if source == event.source
                or ((event.source, sensor) not in sensors and (outage_sensor or (source, sensor) in sensors))
            ]
            if not outages:
                return None
            hiding_outages.append(min(outages, key=lambda outage: outage.time_s))
        return max(hiding_outages, key=lambda outage: outage.time_s)
