"""Writing a recording: a directory of MCAP files that are rotated by size, with an optional total size limit."""

import contextlib
import errno
import fcntl
import math
import os
import re
import secrets
import shutil
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from mcap.writer import CompressionType, Writer

from chipnode.protocol.messages import CHIP_TOPIC, build_topic, encode_message
from chipnode.recording.entry import FORMAT_NAME, FORMAT_VERSION, RecordingEntry
from chipnode.utils.errors import ChipnodeError

CHUNK_BYTES = 1 << 20
"""The target size of an MCAP chunk, which is the amount of data that one corrupt byte makes unreadable."""
RESERVE_FRACTION = 0.05
MAX_RESERVE_BYTES = 10**9
"""A recorder leaves `RESERVE_FRACTION` of the disk free for the rest of the system, up to `MAX_RESERVE_BYTES`."""

_LOCK_FILE_NAME = ".recorder"
"""The file that holds the recording's id, which prefixes its file names. It is locked while a recorder runs."""
_RECORD_OVERHEAD_BYTES = 200
"""The approximate MCAP overhead per entry, including indexes."""
_MAX_CHANNELS = 16_384
"""The sensor count at which a file is rotated, because MCAP channel ids have 16 bits."""


class EncodedEntry(NamedTuple):
    """An encoded entry, ready to be written."""

    sensor: str
    arrival_ns: int
    chip_count: int
    payload: bytes

    @classmethod
    def from_entry(cls, entry: RecordingEntry) -> EncodedEntry:
        """Encode `entry` as msgpack, which copies its pixels."""
        return cls(entry.sensor, entry.arrival_ns, entry.chip_count, encode_message(entry))

    @property
    def size_bytes(self) -> int:
        """The approximate size of the entry in an MCAP file."""
        return len(self.payload) + _RECORD_OVERHEAD_BYTES


class RotatingMcapWriter:
    """The writer of one recording directory. Every method blocks on disk I/O.

    Args:
        path: The directory, which is created if necessary.
        split_mb: The file size at which a new file is started.
        cap_mb: The total size above which the oldest files are deleted, or `None` for no limit. A file is limited to a
            quarter of it, so that deleting one keeps most of the recording.

    Raises:
        ChipnodeError: Another recorder has locked the directory, or it is not writable.
    """

    def __init__(self, path: Path, split_mb: float, cap_mb: float | None = None) -> None:
        self.path = path
        self._cap_bytes = math.inf if cap_mb is None else cap_mb * 1e6
        self._split_bytes = min(split_mb * 1e6, self._cap_bytes / 4)
        self.chunk_bytes = min(CHUNK_BYTES, self._split_bytes / 4)
        self._file: _McapFile | None = None
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock_file = (path / _LOCK_FILE_NAME).open("a+")
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._recording_id = self._read_or_create_id()
        except BlockingIOError:
            raise ChipnodeError(f"another recorder is writing to {path}; use a separate directory for each") from None
        except OSError as error:
            raise ChipnodeError(f"cannot record in {path}: {error.strerror}; choose another directory") from None

    def write_chunk(self, chunk: Sequence[EncodedEntry]) -> None:
        """Write the entries of `chunk` as one MCAP chunk.

        Raises:
            OSError: The write failed, or would use the disk's reserved space. The partial chunk is removed.
        """
        size_bytes = sum(entry.size_bytes for entry in chunk)
        if self._file and not self._file.has_capacity(size_bytes, self._split_bytes):
            self._finalize_file()
        if not self._file:
            self._delete_oldest_files(self._split_bytes)
        self._check_reserve(size_bytes)
        self._file = self._file or self._create_file()
        try:
            self._file.write_chunk(chunk)
        except OSError:
            self._file.close_and_truncate()
            self._file = None
            raise

    def close(self) -> None:
        """Finalize the current file, enforce `cap_mb` and release the lock. I/O errors are ignored."""
        with self._lock_file, contextlib.suppress(OSError):
            self._finalize_file()
            self._delete_oldest_files(0)

    def _check_reserve(self, size_bytes: int) -> None:
        disk_usage = shutil.disk_usage(self.path)
        reserve_bytes = min(RESERVE_FRACTION * disk_usage.total, MAX_RESERVE_BYTES)
        # Some network file systems report no size at all.
        if disk_usage.total and disk_usage.free - size_bytes < reserve_bytes:
            raise OSError(errno.ENOSPC, f"free disk space has reached the reserve of {reserve_bytes / 1e6:.0f} MB")

    def _read_or_create_id(self) -> str:
        self._lock_file.seek(0)
        if not re.fullmatch("[0-9a-f]{8}", recording_id := self._lock_file.read()):
            self._lock_file.truncate(0)
            print(recording_id := secrets.token_hex(4), end="", file=self._lock_file, flush=True)
        return recording_id

    def _list_own_files(self) -> list[tuple[int, Path]]:
        """Return the index and path of this recording's files, oldest first. Renamed and foreign files are excluded."""
        pattern = re.compile(rf"{self._recording_id}-(\d+)-\d{{8}}T\d{{6}}Z\.mcap")
        matches = ((pattern.fullmatch(path.name), path) for path in self.path.iterdir())
        return sorted((int(match[1]), path) for match, path in matches if match)

    def _create_file(self) -> _McapFile:
        # The index keeps the files in order after a backward clock step.
        index = max((index for index, _ in self._list_own_files()), default=0) + 1
        return _McapFile(self.path / f"{self._recording_id}-{index:08}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}.mcap")

    def _finalize_file(self) -> None:
        file = self._file
        self._file = None
        if file:
            file.finalize()

    def _delete_oldest_files(self, required_bytes: float) -> None:
        """Delete the oldest files, but never the newest, until `required_bytes` more bytes fit in the size limit."""
        if self._cap_bytes < math.inf:
            for age, (_, path) in enumerate(reversed(self._list_own_files())):
                required_bytes += path.stat().st_size
                if age and required_bytes > self._cap_bytes:
                    path.unlink()


class _McapFile:
    """One MCAP file that is open for writing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stream = path.open("xb")
        # Chunks end only at a flush, so a failed write loses a known set of chips. Compression is disabled, because
        # speckle compresses poorly and the node needs the CPU time.
        self._writer = Writer(self._stream, chunk_size=1 << 62, compression=CompressionType.NONE)
        self._writer.start()
        self._channel_id_by_sensor: dict[str, int] = {}
        self._entry_count = 0
        self._committed_bytes = 0

    def has_capacity(self, size_bytes: int, split_bytes: float) -> bool:
        """Return whether `size_bytes` more bytes may be appended without rotating the file."""
        is_within_limits = (
            self._committed_bytes + size_bytes <= split_bytes and len(self._channel_id_by_sensor) < _MAX_CHANNELS
        )
        # Data written to a deleted file would be lost silently.
        return is_within_limits and self._path.exists()

    def write_chunk(self, chunk: Sequence[EncodedEntry]) -> None:
        """Append the entries of `chunk`, and flush them as one MCAP chunk."""
        for sensor, arrival_ns, _, payload in chunk:
            if sensor not in self._channel_id_by_sensor:
                self._channel_id_by_sensor[sensor] = self._writer.register_channel(
                    build_topic(CHIP_TOPIC, sensor).decode(), "msgpack", 0, {FORMAT_NAME: str(FORMAT_VERSION)}
                )
            self._writer.add_message(
                self._channel_id_by_sensor[sensor], arrival_ns, payload, arrival_ns, self._entry_count
            )
            self._entry_count += 1
        self._writer.flush()  # type: ignore[no-untyped-call]
        self._committed_bytes = self._stream.tell()

    def finalize(self) -> None:
        """Write the summary and the footer. If that fails, the complete chunks remain readable."""
        try:
            self._writer.finish()  # type: ignore[no-untyped-call]
            self._stream.close()
        except OSError:
            self.close_and_truncate()

    def close_and_truncate(self) -> None:
        """Close the file and truncate it to its complete chunks. Delete it if it has none."""
        with contextlib.suppress(OSError):
            self._stream.close()
        with contextlib.suppress(OSError):
            if self._committed_bytes:
                os.truncate(self._path, self._committed_bytes)
            else:
                self._path.unlink()
