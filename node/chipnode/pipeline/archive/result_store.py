"""The results of a job's finished files, on disk, so that an interrupted job resumes without repeating them."""

import logging
import os
import pickle
import shutil
import tempfile
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from chipnode.sources.base import FrameSource
from chipnode.utils.directories import get_state_root, lock_directory
from chipnode.utils.errors import translate_write_errors

log = logging.getLogger(__name__)

_RETENTION_S = 30 * 24 * 3600
"""The time without progress after which an unfinished job's results are deleted."""
_INCOMPLETE_SUFFIX = ".incomplete"
"""The suffix of a result that this run reads, and that a later run does not reuse."""


class ResultStore:
    """One job's results, as one file for each key in `directory`. Create it with `open_result_store`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def has_complete_result(self, key: str) -> bool:
        """Return whether this run or an earlier one has stored a complete result for `key`."""
        return (self.directory / key).exists()

    def write_result(self, key: str, payload: bytes, is_complete: bool) -> None:
        """Store `payload` under `key`. Only if `is_complete` does a later run reuse it.

        Raises:
            ChipnodeError: The directory cannot be written.
        """
        path = self.directory / f"{key}{_INCOMPLETE_SUFFIX}"
        with translate_write_errors(path), path.open("wb") as file:
            file.write(payload)
            file.flush()
            os.fsync(file.fileno())
        if is_complete:
            path.replace(self.directory / key)

    def read_result(self, key: str) -> bytes:
        """Return the payload that was last stored under `key`."""
        return (self.directory / (key if self.has_complete_result(key) else key + _INCOMPLETE_SUFFIX)).read_bytes()

    def delete_results(self, keys: Iterable[str]) -> None:
        """Delete the complete results for `keys`, and the directory unless a job on other files has results in it."""
        for key in keys:
            (self.directory / key).unlink(missing_ok=True)
        with suppress(OSError):
            self.directory.rmdir()


@contextmanager
def open_result_store(job_key: str) -> Iterator[ResultStore]:
    """Lock the store of the job `job_key`. If it is in use or cannot be written, use a temporary one instead."""
    root = get_state_root() / "detect-jobs"
    try:
        descriptor = _lock_job_directory(root / job_key)
    except OSError as error:
        cause = "another process is running the same job" if isinstance(error, BlockingIOError) else error
        log.warning("this job cannot be resumed if it is interrupted: %s", cause)
        descriptor = None
    if descriptor is None:
        with tempfile.TemporaryDirectory(prefix="chipnode-detect-") as directory:
            yield ResultStore(Path(directory))
        return
    try:
        _delete_abandoned_jobs(root)
        yield ResultStore(root / job_key)
    finally:
        os.close(descriptor)


def compute_key(*values: object) -> str:
    """Return a file name that is a hash of `values`."""
    return sha256(pickle.dumps(values)).hexdigest()[:32]


def compute_source_keys(sources: Iterable[FrameSource]) -> list[str]:
    """Return a key for each of `sources`, which changes with its settings, its files and their sidecar files."""
    names_by_directory: dict[Path, list[str]] = {}

    def iter_related_files(path: Path) -> Iterator[Path]:
        """Yield `path`, and the files beside it that may hold its mask or georeferencing, such as `NAME.tfw`."""
        yield path
        if path.parent not in names_by_directory:
            names_by_directory[path.parent] = []
            with suppress(OSError):
                names_by_directory[path.parent] = sorted(sibling.name for sibling in path.parent.iterdir())
        names = names_by_directory[path.parent]
        # `/` is the character after `.`.
        start = bisect_left(names, f"{path.stem}.")
        yield from map(path.with_name, names[start : bisect_left(names, f"{path.stem}/")])

    return [
        compute_key(source, [_get_file_version(path) for file in source.files for path in iter_related_files(file)])
        for source in sources
    ]


def _get_file_version(path: Path) -> tuple[object, ...]:
    """Return values that change with the content of `path`. A program can restore its mtime, but not its ctime."""
    try:
        status = path.stat()
    except OSError:
        return (path.name,)
    return path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _lock_job_directory(directory: Path) -> int:
    # The results are pickles, so no other user may write them.
    directory.parent.mkdir(0o700, parents=True, exist_ok=True)
    directory.mkdir(0o700, exist_ok=True)
    os.utime(directory)
    return lock_directory(directory)


def _delete_abandoned_jobs(root: Path) -> None:
    for directory in root.iterdir():
        with suppress(OSError):
            if time.time() - directory.stat().st_mtime > _RETENTION_S:
                shutil.rmtree(directory)
