"""Opening of a journal's file: creation, verification, migration, and rebuilding after damage."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from chipnode.alerts.journal.migration import copy_legacy_records, needs_migration, read_legacy_header
from chipnode.alerts.journal.records import DAMAGED_REASON, JournalHeader, read_header, write_header
from chipnode.alerts.journal.store import JournalDamagedError, RecordStore, Table

log = logging.getLogger(__name__)

_RECORD_TABLES = (Table.EVENTS, Table.THUMBNAILS, Table.SNAPSHOTS, Table.SENSORS)


def open_store(path: Path | None) -> RecordStore:
    """Open a journal's file, whatever its condition. The caller must hold the directory's lock.

    Args:
        path: The file, which is created if it is missing; or `None` for an in-memory journal.

    Returns:
        A store in the current format, in which every record is intact and every pending event exists.

    Raises:
        JournalLockedError: Another process has the file open.
        ChipnodeError: The file cannot be written.
    """
    if path and not path.exists() and _get_replacement_path(path).exists():
        _get_replacement_path(path).rename(path)  # A power failure interrupted `rebuild_store`.
    is_new = not (path and path.exists())
    store = RecordStore(path)
    if is_new or not path:
        store.create_tables()
        with store.open_transaction():
            write_header(store, JournalHeader())
        return store
    try:
        store.check_integrity()
        if not needs_migration(store):
            _verify_records(store)
            return store
    except JournalDamagedError as error:
        return rebuild_store(store, path, error)
    except BaseException:
        store.close()
        raise
    return rebuild_store(store, path, None)


def rebuild_store(store: RecordStore, path: Path, damage: JournalDamagedError | None) -> RecordStore:
    """Replace a journal's file by one in the current format that has all of its readable records.

    Each lost event is counted against the receivers that were waiting for it. A damaged file is kept beside the new
    one, in place of any earlier damaged file.

    Args:
        store: The open file. It is closed.
        path: Its location.
        damage: The damage that was detected, or `None` for a migration.

    Returns:
        The new file's store.
    """
    replacement_path = _get_replacement_path(path)
    with closing(store), _create_store(replacement_path) as target:
        header = read_any_header(store) or JournalHeader(has_unknown_loss=True)
        is_intact = not header.has_unknown_loss
        with suppress(JournalDamagedError):
            if needs_migration(store):
                is_intact &= copy_legacy_records(store, target, header)
                # That format has no checksums, so after any damage its offsets cannot be trusted.
                header.has_unknown_loss |= bool(damage)
            else:
                _copy_records(store, target, header)
        lost_counts = _drop_missing_events(target, header)
        header.has_unknown_loss &= not lost_counts
        write_header(target, header)
    if damage or not is_intact:
        damaged_path = path.with_name(f"{path.name}.damaged")
        _move_database(path, damaged_path)
        losses = ", ".join(f"{count} for {name}" for name, count in lost_counts.items()) or "none"
        log.error(
            "%s is damaged (%s), so it was moved to %s and rebuilt; undelivered events that were lost: %s",
            path,
            damage or "unreadable records",
            damaged_path.name,
            "an unknown number" if header.has_unknown_loss else losses,
        )
    _move_database(replacement_path, path)
    new_store = RecordStore(path)
    new_store.check_integrity()
    return new_store


def read_any_header(store: RecordStore) -> JournalHeader | None:
    """Return the header of `store` in any format, from any intact copy, or `None` if there is none."""
    with suppress(JournalDamagedError):
        store.execute("PRAGMA writable_schema = ON")  # SQLite then skips a damaged definition, and reads the others.
    for table in Table.HEADER, Table.HEADER_COPY:
        with suppress(JournalDamagedError):
            return read_legacy_header(store) if needs_migration(store) else read_header(store, table)
    return None


def _get_replacement_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


@contextmanager
def _create_store(path: Path) -> Iterator[RecordStore]:
    """Yield a new store at `path` within one transaction, and then close it."""
    path.unlink(missing_ok=True)
    with closing(RecordStore(path)) as store:
        store.create_tables()
        with store.open_transaction():
            yield store


def _move_database(source: Path, target: Path) -> None:
    """Rename a closed database with its write-ahead log, which SQLite would otherwise apply to the next file."""
    with suppress(FileNotFoundError):
        Path(f"{source}-wal").replace(f"{target}-wal")
    source.replace(target)


def _verify_records(store: RecordStore) -> None:
    store.check_schema()
    header = read_header(store)
    read_header(store, Table.HEADER_COPY)
    for table in _RECORD_TABLES:
        for number in store.iter_numbers(table):
            store.get(table, number)
    if _drop_missing_events(store, header):
        raise JournalDamagedError("undelivered events are missing")


def _copy_records(source: RecordStore, target: RecordStore, header: JournalHeader) -> None:
    for table in _RECORD_TABLES:
        # A scan stops at a damaged page, so the numbers after it must be looked up individually.
        numbers = set(range(header.trimmed_number + 1, header.last_number + 1))
        with suppress(JournalDamagedError):
            numbers.update(source.iter_numbers(table))
        for number in sorted(numbers):
            with suppress(JournalDamagedError):
                if (data := source.get(table, number)) is not None:
                    target.put(table, number, data)
                    if table is Table.EVENTS:
                        header.last_number = max(header.last_number, number)


def _drop_missing_events(store: RecordStore, header: JournalHeader) -> Counter[str]:
    """Remove the events that `store` lacks from the backlogs in `header`. Return their counts by receiver name."""
    stored_numbers = {*store.iter_numbers(Table.EVENTS)}
    lost_counts = Counter[str]()
    for receiver in header.receivers.values():
        for number in sorted({*receiver.backlog} - stored_numbers):
            receiver.backlog.discard(number)
            receiver.dropped_count += 1
            receiver.record_loss(DAMAGED_REASON, 1)
            lost_counts[receiver.name] += 1
    return lost_counts
