"""Migration of a journal that release 0.2.0 wrote."""

import math
from collections.abc import Iterator
from contextlib import suppress

from msgspec import DecodeError, ValidationError, convert, msgpack

from chipnode.alerts.credentials import compute_receiver_id
from chipnode.alerts.events import Event
from chipnode.alerts.journal.records import Backlog, JournalHeader, Receiver, write_event
from chipnode.alerts.journal.store import JournalDamagedError, RecordStore, Table

_MIN_EVENT_BYTES = 100
"""A lower bound on an event's stored size. Its keys alone take more."""


def needs_migration(store: RecordStore) -> bool:
    """Return `True` if `store` has the tables of release 0.2.0."""
    return bool(store.execute("SELECT 1 FROM sqlite_master WHERE name IN ('journal', 'events', 'receivers')"))


def read_legacy_header(store: RecordStore) -> JournalHeader:
    """Build the header of a journal of release 0.2.0, which stored one offset per receiver.

    Raises:
        JournalDamagedError: The journal's id, its receivers or its last event number cannot be read.
    """
    try:
        [(journal_id, created_s)] = convert(store.execute("SELECT id, created FROM journal"), list[tuple[str, float]])
        rows = convert(
            store.execute("SELECT name, done, dropped, reported FROM receivers"), list[tuple[str, int, int, int]]
        )
    except (ValidationError, ValueError) as error:
        raise JournalDamagedError(str(error)) from None
    [(last_number,)] = store.execute("SELECT coalesce(max(rowid), 0) FROM events")
    header = JournalHeader(journal_id, created_s, created_monotonic_s=-math.inf, last_number=last_number)
    for name, offset, dropped_count, reported_count in rows:
        if not 0 <= last_number - offset <= _estimate_max_event_count(store):
            raise JournalDamagedError(f"the offset {offset} is implausible for the last event number {last_number}")
        backlog = Backlog([(offset + 1, last_number + 1)] if offset < last_number else [])
        receiver = Receiver(name, is_origin_only=True, backlog=backlog, dropped_count=dropped_count)
        if dropped_count > reported_count:
            receiver.record_loss("overflow", dropped_count - reported_count)
        header.receivers[compute_receiver_id(f"0.2.0 {name}")] = receiver
    return header


def copy_legacy_records(source: RecordStore, target: RecordStore, header: JournalHeader) -> bool:
    """Copy the readable events and sensors of a journal of release 0.2.0.

    Args:
        source: The old journal.
        target: An empty store.
        header: The result of `read_legacy_header`. Its `trimmed_number` is set.

    Returns:
        Whether every record was readable.
    """
    numbers = [*_iter_event_numbers(source, header)]
    header.trimmed_number = min(numbers, default=header.last_number + 1) - 1
    copied_count = 0
    for number in numbers:
        with suppress(JournalDamagedError, DecodeError, ValueError, TypeError):
            [(data,)] = source.execute("SELECT event FROM events WHERE rowid = ?", number)
            write_event(target, number, msgpack.decode(data, type=Event))
            copied_count += 1
    with suppress(JournalDamagedError, ValidationError):
        sensors = convert(source.execute("SELECT source, name FROM sensors"), list[tuple[str, str]])
        for index, sensor in enumerate(sensors):
            target.put(Table.SENSORS, index, msgpack.encode(sensor))
        return copied_count == len(numbers)
    return False


def _iter_event_numbers(store: RecordStore, header: JournalHeader) -> Iterator[int]:
    """Yield each number from the oldest retained event, or from the oldest pending one if that is unreadable."""
    first_numbers = [receiver.backlog.find_next() for receiver in header.receivers.values()]
    with suppress(JournalDamagedError):
        first_numbers += store.execute("SELECT min(rowid) FROM events")[0]
    stop = header.last_number + 1
    start = min(filter(None, first_numbers), default=stop)
    yield from range(max(start, stop - _estimate_max_event_count(store)), stop)


def _estimate_max_event_count(store: RecordStore) -> int:
    """Return an upper bound on the number of stored events, so that a damaged number cannot cause a huge loop."""
    return store.get_used_bytes() // _MIN_EVENT_BYTES
