"""The console's events: those that `alerts` has stored, or else its own, in memory."""

import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec import structs

from chipnode.alerts.events import Event
from chipnode.alerts.history import queries
from chipnode.alerts.history.file import HISTORY_FILE_NAME, is_history_current, open_history
from chipnode.alerts.history.queries import EventQuery, EventRow, ImageKind
from chipnode.alerts.history.store import HistoryStore
from chipnode.monitoring.outages import SensorKey
from chipnode.utils.errors import ChipnodeError
from chipnode.web.server import JsonObject

_MAX_MEMORY_BYTES = 20e6
"""The size limit of a history in memory: 10,000 events, and about 100 snapshots."""


class EventHistory:
    """The events that the page shows.

    Args:
        alerts_directory: The `--state` directory of `alerts`, or `None` to show the events passed to `add_events`.
    """

    def __init__(self, alerts_directory: Path | None) -> None:
        self._directory = alerts_directory
        self._memory_database = sqlite3.connect(":memory:")
        self._memory_store = HistoryStore(self._memory_database, _MAX_MEMORY_BYTES)
        self._started_ms = time.time() * 1000

    def add_events(self, events: Sequence[Event], sensors: Collection[SensorKey]) -> None:
        """Pass `events` and `sensors` to `HistoryStore.add_events`, unless the history is that of `alerts`."""
        if not self._directory:
            with self._memory_database:
                self._memory_store.add_events(events, sensors)

    def get_status(self) -> JsonObject:
        """Return `version`, which changes with each new event; and `problem`, if events may be missing."""
        version = None
        problem = None
        try:
            with self._open_database() as database:
                version = queries.read_version(database)
        except ChipnodeError as error:
            problem = str(error)
        if self._directory and not problem and not is_history_current(self._directory):
            problem = "New events are unknown: chipnode alerts has stopped, or cannot write its history."
        return {"version": version, "problem": problem, "started_ms": None if self._directory else self._started_ms}

    def to_json(self, query: EventQuery) -> JsonObject:
        """Return the response body of `GET /events`. Raise `ChipnodeError` if the history is unreadable."""
        with self._open_database() as database:
            event_count = queries.count_events(database, query)
            return {
                "rows": [*map(_serialize_row, queries.read_events(database, query))],
                "count": event_count,
                "max_limit": queries.MAX_ROWS,
                "hours": [
                    {"start_ms": start_s * 1000, "total": sum(counts.values()), "counts": [*counts.items()]}
                    for start_s, counts in queries.count_objects(database, query).items()
                ],
                "filter_values": queries.read_filter_values(database),
            }

    def read_image(self, event_id: str, kind: ImageKind) -> bytes | None:
        """Return the result of `queries.read_image`. Raise `ChipnodeError` if the history is unreadable."""
        with self._open_database() as database:
            return queries.read_image(database, event_id, kind)

    def close(self) -> None:
        """Free the events in memory."""
        self._memory_database.close()

    @contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        """Yield the database. The file is opened each time, because `alerts` may create or replace it at any time."""
        if not self._directory:
            yield self._memory_database
            return
        try:
            with closing(open_history(self._directory)) as database:
                database.execute("BEGIN")  # The rows and the counts then agree.
                yield database
        except (sqlite3.Error, ValueError) as error:
            raise ChipnodeError(
                f"The events are unknown: cannot read {self._directory / HISTORY_FILE_NAME} ({error}). "
                "Check that --alerts-state is the --state of chipnode alerts, and that it has started."
            ) from None


def _serialize_row(row: EventRow) -> JsonObject:
    record = row.record
    event = record.event
    return {
        key: value or None
        for key, value in structs.asdict(event).items()
        if key in ("id", "event", "label", "node", "source", "reason", "count", "location")
    } | {
        "track": None if event.track is None else str(event.track),
        "sensors": event.sensors,
        "zones": event.zones or [],
        "time_ms": record.time_s * 1000,
        "time_bound": record.time_bound,
        "cause": record.cause and {key: getattr(record.cause, key) for key in ("node", "sensors", "reason")},
        "previous_label": record.previous_label,
        "image_kind": row.image_kind,
    }
