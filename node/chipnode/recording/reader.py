"""Reading the entries of a recording, with warnings about corrupt or truncated files."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path

from mcap.records import Channel, Message
from mcap.writer import MCAP0_MAGIC

from chipnode.recording import mcap_scanner
from chipnode.recording.entry import FORMAT_NAME, FORMAT_VERSION, RecordingEntry, decode_entry
from chipnode.recording.mcap_scanner import RecordPosition
from chipnode.utils.errors import ChipnodeError

WarningCallback = Callable[[str], None]
"""A callback that receives a warning about a corrupt or truncated file."""


class DataLossMessage(str):
    """A warning that a file contains unreadable messages. A file that lacks only its footer gets a plain `str`."""


def list_recording_files(recording: Path) -> list[Path]:
    """Return the MCAP files of a recording, sorted by path, which is the write order within a directory.

    Args:
        recording: An MCAP file, or a directory that is searched recursively.

    Raises:
        ChipnodeError: `recording` does not exist, is not an MCAP file, or contains none.
    """
    if recording.is_dir():
        files = sorted(path for path in recording.rglob("[!.]*.mcap") if path.is_file())
        if not files:
            raise ChipnodeError(f"{recording} contains no .mcap file; pass a recorder's output directory")
        return files
    if not recording.is_file():
        raise ChipnodeError(f"{recording} does not exist; pass an .mcap file, or a directory of them")
    with recording.open("rb") as file:
        header = file.read(1024)
    if not MCAP0_MAGIC.startswith(header[: len(MCAP0_MAGIC)]) and FORMAT_NAME.encode() not in header:
        raise ChipnodeError(f"{recording} is not a recording; pass an .mcap file, or a directory of them")
    return [recording]


def read_entries(
    path: Path, on_warning: WarningCallback, start_ns: float = 0, end_ns: float = float("inf")
) -> Iterator[RecordingEntry]:
    """Iterate over the readable entries of one file, in write order.

    Args:
        path: The MCAP file.
        on_warning: Called after the last entry if the file is corrupt or truncated.
        start_ns: The inclusive lower bound on `arrival_ns`.
        end_ns: The exclusive upper bound on `arrival_ns`.

    Raises:
        ChipnodeError: The file cannot be opened, or has an unsupported format version.
    """
    return (entry for _, entry in read_entries_with_positions(path, on_warning, start_ns, end_ns))


def read_entries_with_positions(
    path: Path, on_warning: WarningCallback, start_ns: float = 0, end_ns: float = float("inf")
) -> Iterator[tuple[RecordPosition, RecordingEntry]]:
    """Yield the same entries as `read_entries`, each preceded by its position for `read_entry_at`."""
    with _open_file(path) as file:
        statistics = mcap_scanner.read_statistics(file)
        is_finalized = mcap_scanner.is_finalized(file)
        if statistics and (statistics.message_end_time < start_ns or statistics.message_start_time >= end_ns):
            return
        foreign_channel_ids: set[int] = set()
        intact_count = 0
        expected_count = 0
        last_read_offset = 0
        last_data_offset = 0 if statistics else mcap_scanner.find_last_data_offset(file)
        for position, record in mcap_scanner.iter_records(file):
            last_read_offset = position.offset
            if isinstance(record, Channel) and not _is_chip_channel(record, path):
                foreign_channel_ids.add(record.id)
            elif isinstance(record, Message):
                expected_count = max(expected_count, record.sequence + 1)
                if record.channel_id not in foreign_channel_ids and start_ns <= record.log_time < end_ns:
                    try:
                        entry = decode_entry(record.data)
                    except ValueError:
                        continue
                    yield position, entry
                intact_count += 1
    if (lost_count := (statistics.message_count if statistics else expected_count) - intact_count) > 0:
        on_warning(DataLossMessage(f"{path} is corrupt: {lost_count} messages are lost, and {intact_count} are intact"))
    if not is_finalized:
        warning = (
            f"{path} has no footer, so it is truncated or still being written: "
            f"{intact_count} messages are intact, and any later ones are lost"
        )
        on_warning(DataLossMessage(warning) if last_read_offset < last_data_offset else warning)


def read_entry_at(path: Path, position: RecordPosition) -> RecordingEntry:
    """Read one entry, by reading only the chunk that contains it.

    Args:
        path: The MCAP file.
        position: A position from `read_entries_with_positions`.

    Raises:
        ChipnodeError: The file cannot be opened, or no longer has a message at `position`.
    """
    with _open_file(path) as file:
        actual_position, record = next(
            (item for item in mcap_scanner.iter_records(file, position.offset) if item[0] >= position), (None, None)
        )
    if actual_position != position or not isinstance(record, Message):
        raise ChipnodeError(f"{path} has changed since it was indexed; run the command again")
    return decode_entry(record.data)


def _open_file(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise ChipnodeError(f"cannot read {path}: {error.strerror}; check that it is still there") from None


def _is_chip_channel(channel: Channel, path: Path) -> bool:
    version = channel.metadata.get(FORMAT_NAME)
    if version not in (None, str(FORMAT_VERSION)):
        raise ChipnodeError(
            f"{path} has format version {version!r:.20}, but this chipnode reads {FORMAT_VERSION}; upgrade chipnode"
        )
    return version is not None
