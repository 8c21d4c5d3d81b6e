"""Numbered, checksummed records in one SQLite file.

SQLite detects damage to its own structures, but not a changed byte within a value. So each record has a CRC.
"""

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any

from chipnode.alerts.database_size import measure_used_bytes
from chipnode.utils.errors import ChipnodeError

_ENVIRONMENT_ERROR_CODES = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_PERM,
)
"""The primary result codes that indicate a problem with the host, which rebuilding the file would not solve."""
_CREATE_TABLE = "CREATE TABLE {} (number INTEGER PRIMARY KEY, checksum INTEGER, data BLOB)"
_MAX_LOG_BYTES = 4_000_000
"""The size to which the write-ahead log is truncated after a large transaction."""


class JournalLockedError(ChipnodeError):
    """Another process has the journal in `directory` open."""

    def __init__(self, directory: Path | None) -> None:
        super().__init__(f"another `chipnode alerts` is using {directory}; stop it, or pass a different --state DIR")


class JournalDamagedError(ChipnodeError):
    """The journal's file does not contain what was written to it."""


class Table(StrEnum):
    """The tables of the file. Each maps a number to a record."""

    HEADER = "header"
    HEADER_COPY = "header_copy"
    """A copy in another page, so that one damaged page cannot lose the receivers' backlogs."""
    EVENTS = "event_records"
    THUMBNAILS = "thumbnail_records"
    SNAPSHOTS = "snapshot_records"
    SENSORS = "sensor_records"


class RecordStore:
    """An open SQLite file, which is locked to this process. It is not thread-safe.

    Every method raises `JournalDamagedError` if the file is damaged, `JournalLockedError` if another process has it
    open, and `ChipnodeError` if it cannot be written, as on a full disk.

    Args:
        path: The file, or `None` for an in-memory store.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        with self._translate_errors():
            self._database = sqlite3.connect(path or ":memory:", timeout=0, check_same_thread=False, autocommit=True)
        self.execute("PRAGMA locking_mode = EXCLUSIVE")

    def create_tables(self) -> None:
        """Initialize an empty file."""
        self.execute("PRAGMA journal_mode = WAL")
        with self.open_transaction():
            for table in Table:
                self.execute(_CREATE_TABLE.format(table))

    def check_schema(self) -> None:
        """Verify the tables' definitions. SQLite accepts a damaged one that is still valid SQL."""
        if not {(_CREATE_TABLE.format(table),) for table in Table} <= {*self.execute("SELECT sql FROM sqlite_master")}:
            raise JournalDamagedError("a table's definition is missing or changed")

    def check_integrity(self) -> None:
        """Verify SQLite's own structures, and that the file is writable. Records are verified when they are read."""
        if self.execute("PRAGMA integrity_check(1)") != [("ok",)]:
            raise JournalDamagedError("SQLite's integrity check failed")
        with self.open_transaction():
            self.execute(f"PRAGMA journal_size_limit = {_MAX_LOG_BYTES}")

    @contextmanager
    def open_transaction(self, *, durable: bool = True) -> Iterator[None]:
        """Commit the block's writes atomically. Unless `durable`, a power failure may undo the commit."""
        self.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            if self._database.in_transaction:
                self.execute("ROLLBACK")

    def put(self, table: Table, number: int, data: bytes) -> None:
        """Store `data` under `number` in `table`, replacing any previous record."""
        self.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", number, _compute_checksum(table, number, data), data)

    def get(self, table: Table, number: int) -> bytes | None:
        """Return the verified record `number` of `table`, or `None` if there is none."""
        if not (rows := self.execute(f"SELECT checksum, data FROM {table} WHERE rowid = ?", number)):
            return None
        checksum, data = rows[0]
        if not isinstance(data, bytes) or checksum != _compute_checksum(table, number, data):
            raise JournalDamagedError(f"record {number} of {table} has a wrong checksum")
        return data

    def delete(self, table: Table, number: int) -> None:
        """Delete the record `number` of `table`, if it exists."""
        self.execute(f"DELETE FROM {table} WHERE number = ?", number)

    def iter_numbers(self, table: Table, after: int = -1) -> Iterator[int]:
        """Yield the record numbers of `table` that exceed `after`, in increasing order."""
        statement = f"SELECT rowid FROM {table} WHERE rowid > ? ORDER BY rowid"
        with self._translate_errors():
            for (number,) in self._database.execute(statement, [after]):
                yield number

    def get_used_bytes(self) -> int:
        """Return the size of the pages in use."""
        with self._translate_errors():
            return measure_used_bytes(self._database)

    def execute(self, statement: str, *parameters: object) -> list[Any]:
        """Execute one SQL `statement` with positional `parameters`, and return all rows."""
        with self._translate_errors():
            return self._database.execute(statement, parameters).fetchall()

    def close(self) -> None:
        """Close the file, which releases its lock."""
        self._database.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:  # SQLite's error message quotes the damaged schema.
            raise JournalDamagedError("malformed database schema") from None
        except sqlite3.DatabaseError as error:
            directory = self._path.parent if self._path else None
            extended_code = getattr(error, "sqlite_errorcode", 0)
            code = extended_code & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                raise JournalLockedError(directory) from None
            is_bad_sector = extended_code in (sqlite3.SQLITE_IOERR_READ, sqlite3.SQLITE_IOERR_CORRUPTFS)
            # A damaged version byte also makes a file read-only.
            is_read_only = code == sqlite3.SQLITE_READONLY and not (self._path and os.access(self._path, os.W_OK))
            if is_read_only or (code in _ENVIRONMENT_ERROR_CODES and not is_bad_sector):
                raise ChipnodeError(
                    f"cannot store events in {directory}: {error}; check its free space and permissions, "
                    "or pass a different --state DIR"
                ) from None
            raise JournalDamagedError(str(error)) from None


def _compute_checksum(table: Table, number: int, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(f"{table}/{number}".encode()))
