"""The journal's directory: its lock, and the choice of a default among those of earlier runs."""

import hashlib
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from chipnode.alerts.journal.records import JOURNAL_FILE_NAME, JournalHeader
from chipnode.alerts.journal.recovery import read_any_header
from chipnode.alerts.journal.registration import describe_stranded_backlog
from chipnode.alerts.journal.store import JournalLockedError, RecordStore
from chipnode.alerts.stdout import StdoutSink
from chipnode.utils.directories import get_state_root, lock_directory
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)


def lock_journal_directory(directory: Path, *, blocking: bool = False) -> int:
    """Create `directory` if necessary, and lock it. Unlike SQLite's lock, this one survives a rebuild of the file.

    Args:
        directory: The directory to lock.
        blocking: Whether to wait for another process to release it.

    Returns:
        A file descriptor. Closing it releases the lock.

    Raises:
        JournalLockedError: Another process holds the lock, and `blocking` is false.
        OSError: `directory` cannot be created.
    """
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        return lock_directory(directory, blocking=blocking)
    except BlockingIOError:
        raise JournalLockedError(directory) from None


def get_named_directory(keys: Iterable[str]) -> Path:
    """Return the directory under `$XDG_STATE_HOME` whose name is a digest of `keys`, in any order."""
    digest = hashlib.sha256("\n".join(sorted(keys)).encode()).hexdigest()[:12]
    return get_state_root() / f"alerts-{digest}"


@contextmanager
def choose_default_directory(names_by_id: Mapping[str, str], stranded_ids: Collection[str]) -> Iterator[Path]:
    """Choose the default `--state` directory, and log the backlogs that remain in the other unused directories.

    Each `alerts` process needs its own directory, and must find it again after its receivers have changed. So the
    choice is the unused directory that shares the most receivers, or else one named after the receivers. Other
    processes cannot choose until the block exits, so open the journal within it.

    Args:
        names_by_id: The configured webhooks and broker.
        stranded_ids: The backlogs to reassign. A directory that has one is preferred.

    Yields:
        The directory, which may not exist yet.
    """
    named_directory = get_named_directory(names_by_id.values())
    with _hold_lock(get_state_root(), blocking=True):
        headers = dict(_read_unused_headers())
        scores = {
            directory: _score_header(header, names_by_id, stranded_ids)
            for directory, header in headers.items()
            if header
        }
        matches = [directory for directory, score in scores.items() if any(score[:2])]
        chosen_directory = max(matches, key=scores.__getitem__, default=named_directory)
        for directory, header in headers.items():
            if directory != chosen_directory:
                _log_backlogs(directory, header, names_by_id)
        yield chosen_directory


@contextmanager
def _hold_lock(directory: Path, *, blocking: bool = False) -> Iterator[None]:
    descriptor = lock_journal_directory(directory, blocking=blocking)
    try:
        yield
    finally:
        os.close(descriptor)


def _read_unused_headers() -> Iterator[tuple[Path, JournalHeader | None]]:
    """Yield each default directory that no process is using, with its header, or `None` if that is unreadable."""
    for path in sorted(get_state_root().glob(f"alerts-*/{JOURNAL_FILE_NAME}")):
        with suppress(ChipnodeError, PermissionError), _hold_lock(path.parent), closing(RecordStore(path)) as store:
            yield path.parent, read_any_header(store)


def _score_header(
    header: JournalHeader, names_by_id: Mapping[str, str], stranded_ids: Collection[str]
) -> tuple[int, int, int, float]:
    """Return a sort key: stranded backlogs found, receivers shared, receivers not shared (negated), and recency."""
    is_shared = [
        receiver_id in names_by_id or (receiver.is_origin_only and receiver.name in names_by_id.values())
        for receiver_id, receiver in header.receivers.items()
        if receiver.name != StdoutSink.name
    ]
    return len(header.receivers.keys() & stranded_ids), sum(is_shared), -is_shared.count(False), header.opened_s


def _log_backlogs(directory: Path, header: JournalHeader | None, names_by_id: Mapping[str, str]) -> None:
    if not header:
        log.error("the journal in %s is damaged, so its undelivered events are lost; remove that directory", directory)
        return
    for receiver_id, receiver in header.receivers.items():
        if not receiver.backlog or receiver.name == StdoutSink.name:
            continue
        if receiver_id in names_by_id:
            message = "%d more events for %s are in another journal; run once with --state %s to deliver them"
            log.warning(message, len(receiver.backlog), receiver.name, directory)
        else:
            log.warning("in %s, %s", directory, describe_stranded_backlog(receiver_id, receiver))
