"""The history's file, which is beside the journal. No reader can block its writer."""

import fcntl
import logging
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError

from chipnode.alerts.events import Event
from chipnode.alerts.history.store import HistoryStore
from chipnode.monitoring.outages import SensorKey

log = logging.getLogger(__name__)

HISTORY_FILE_NAME = "history.sqlite"
DEFAULT_MAX_HISTORY_MEGABYTES = 100
"""The default size limit. It holds 50,000 events, and at least 400 snapshots."""
_LOCK_FILE_NAME = "history.lock"
"""The writer holds a lock on this file, from which a reader can tell that the history is current."""
_LOCK_ATTEMPT_COUNT = 10
_LOCK_RETRY_DELAY_S = 0.005
_SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA journal_size_limit = 4000000;
CREATE TABLE IF NOT EXISTS journal_offset (journal_id TEXT, number INTEGER);
"""


class HistoryWriter:
    """A copy of a journal's events. Its errors are logged and never raised, so that they cannot stop an alert.

    Args:
        directory: The journal's directory, which the caller has locked.
        max_bytes: The size limit of the database, without its write-ahead log.
    """

    def __init__(self, directory: Path, max_bytes: float) -> None:
        self._path = directory / HISTORY_FILE_NAME
        self._max_bytes = max_bytes
        self._connection: tuple[sqlite3.Connection, HistoryStore] | None = None
        self._has_failed = False
        self._lock_file = (directory / _LOCK_FILE_NAME).open("a")

    def copy_events(
        self,
        journal_id: str,
        last_number: int,
        read_events: Callable[[int], Iterable[Event]],
        sensors: Collection[SensorKey],
    ) -> None:
        """Add the journal's events that have not been copied yet. A damaged file is replaced.

        Args:
            journal_id: The journal's id, which changes if its numbers restart.
            last_number: The number of its latest event.
            read_events: Returns the events whose numbers exceed its argument, with their images.
            sensors: The journal's sensors.
        """
        for _ in range(2):
            try:
                database, store = self._connection or self._open_database()
                with database:
                    row = database.execute("SELECT number FROM journal_offset WHERE journal_id = ?", [journal_id])
                    store.add_events(read_events((row.fetchone() or [0])[0]), sensors)
                    store.enforce_limit()
                    database.execute(
                        "REPLACE INTO journal_offset (rowid, journal_id, number) VALUES (0, ?, ?)",
                        [journal_id, last_number],
                    )
            except (sqlite3.DatabaseError, DecodeError) as error:
                if not self._handle_error(error):
                    return
            else:
                self._has_failed = False
                self._acquire_lock()
                return

    def close(self) -> None:
        """Close the file."""
        self._close_database()
        self._lock_file.close()

    def _acquire_lock(self) -> None:
        """Lock the lock file. A reader holds it only for an instant, but a suspended one must not block this call."""
        for _ in range(_LOCK_ATTEMPT_COUNT):
            with suppress(BlockingIOError):
                fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(_LOCK_RETRY_DELAY_S)

    def _open_database(self) -> tuple[sqlite3.Connection, HistoryStore]:
        database = sqlite3.connect(self._path, timeout=0.1, check_same_thread=False)
        try:
            # A reader without write access, as in a sandboxed service, needs the write-ahead log to exist.
            database.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            store = HistoryStore(database, self._max_bytes)
            database.executescript(_SETUP)
            if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("SQLite's integrity check failed")
        except BaseException:
            database.close()
            raise
        self._connection = database, store
        return self._connection

    def _close_database(self) -> None:
        if self._connection:
            self._connection[0].close()
        self._connection = None

    def _handle_error(self, error: Exception) -> bool:
        """Log `error`. Delete the file and return `True` if it is damaged, as opposed to busy or on a full disk."""
        fcntl.flock(self._lock_file, fcntl.LOCK_UN)
        if isinstance(error, sqlite3.OperationalError):
            if not self._has_failed:
                log.warning("cannot write %s, so the console lacks new events: %s", self._path, error)
            self._has_failed = True
            return False
        log.error("%s is damaged (%s), so it is rebuilt from the journal, without older images", self._path, error)
        self._close_database()
        for suffix in "-wal", "-shm", "":
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        return True


def open_history(directory: Path) -> sqlite3.Connection:
    """Open the history in `directory`, read-only. Raise `sqlite3.Error` if it is missing or unreadable."""
    return sqlite3.connect(f"{(directory / HISTORY_FILE_NAME).absolute().as_uri()}?mode=ro", timeout=0.1, uri=True)


def is_history_current(directory: Path) -> bool:
    """Return `True` if a running `alerts` has written all of its events to the history in `directory`."""
    try:
        with (directory / _LOCK_FILE_NAME).open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
