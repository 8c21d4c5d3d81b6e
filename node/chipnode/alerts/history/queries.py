"""Queries of a history. Every function raises `sqlite3.Error` if the database cannot be read."""

import sqlite3
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, msgpack

from chipnode.alerts.history.store import HistoryRecord

MAX_ROWS = 1000
MAX_HOURS = 24
_HOUR_S = 3600
_TAG_KEYS = ("sensor", "label", "zone")

ImageKind = Literal["snapshot", "thumbnail"]


class EventQuery(Struct):
    """The filters of a query. An empty filter matches every event."""

    sensor: str = ""
    label: str = ""
    zone: str = ""
    limit: Annotated[int, Meta(ge=1, le=MAX_ROWS)] = 30
    utc_offset_s: Annotated[int, Meta(ge=-86_400, le=86_400)] = 0
    """The offset of the time zone in which hours start. Some zones are offset by a fraction of an hour."""


class EventRow(NamedTuple):
    """A stored event, and the best kind of image that is still stored for it."""

    record: HistoryRecord
    image_kind: ImageKind | None


def read_version(database: sqlite3.Connection) -> str:
    """Return a value that changes whenever an event is added."""
    row = database.execute("SELECT id FROM events ORDER BY number DESC LIMIT 1").fetchone()
    return str(row[0]) if row else ""


def read_events(database: sqlite3.Connection, query: EventQuery) -> list[EventRow]:
    """Return the newest `query.limit` events that match `query`, newest first."""
    condition, parameters = _build_condition(query)
    rows = database.execute(
        "SELECT record, (SELECT iif(length(snapshot), 'snapshot', 'thumbnail') FROM images "
        f"WHERE images.number = events.number) FROM events WHERE {condition} ORDER BY time_s DESC, number DESC LIMIT ?",
        [*parameters, query.limit],
    )
    return [EventRow(msgpack.decode(data, type=HistoryRecord), image_kind) for data, image_kind in rows]


def count_events(database: sqlite3.Connection, query: EventQuery) -> int:
    """Return the number of events that match `query`, whatever its `limit`."""
    condition, parameters = _build_condition(query)
    return int(database.execute(f"SELECT count(*) FROM events WHERE {condition}", parameters).fetchone()[0])


def count_objects(database: sqlite3.Connection, query: EventQuery) -> dict[int, dict[str, int]]:
    """Count the objects of the events that match `query`.

    Each object counts once: in the hour of its first matching event, and under the label of its last.

    Returns:
        The counts by label, largest first, for the newest `MAX_HOURS` hours that have any. An hour's key is its start
        in Unix seconds.
    """
    condition, parameters = _build_condition(query)
    rows = database.execute(
        "SELECT CAST((first_s + ?) / ? AS INTEGER) AS hour, label, count(*) AS object_count FROM events JOIN ("
        f"SELECT min(time_s) AS first_s, max(number) AS number FROM events WHERE object NOT NULL AND {condition} "
        "GROUP BY object) USING (number) GROUP BY hour, label ORDER BY hour DESC, object_count DESC, label",
        [query.utc_offset_s, _HOUR_S, *parameters],
    )
    counts: dict[int, dict[str, int]] = {}
    for hour, label, object_count in rows:
        counts.setdefault(hour * _HOUR_S - query.utc_offset_s, {})[label] = object_count
    return dict(list(counts.items())[:MAX_HOURS])


def read_filter_values(database: sqlite3.Connection) -> dict[str, list[str]]:
    """Return the stored values of the filters `sensor`, `label` and `zone`, up to `MAX_ROWS` of each."""
    statement = "SELECT DISTINCT value FROM tags WHERE key = ? LIMIT ?"
    return {key: [value for (value,) in database.execute(statement, [key, MAX_ROWS])] for key in _TAG_KEYS}


def read_image(database: sqlite3.Connection, event_id: str, kind: ImageKind) -> bytes | None:
    """Return the JPEG snapshot or the PNG thumbnail of the event `event_id`, or `None` if it is not stored."""
    row = database.execute(f"SELECT {kind} FROM images JOIN events USING (number) WHERE id = ?", [event_id]).fetchone()
    return row[0] if row else None


def _build_condition(query: EventQuery) -> tuple[str, list[str]]:
    """Return an SQL condition on `events` for the filters of `query`, and its parameters."""
    filters = [(key, value) for key in _TAG_KEYS if (value := getattr(query, key))]
    clauses = ["number IN (SELECT number FROM tags WHERE key = ? AND value = ?)"] * len(filters)
    return " AND ".join(clauses) or "TRUE", [text for pair in filters for text in pair]
