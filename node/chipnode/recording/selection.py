"""Selection of a recording's entries by sensor and arrival time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from chipnode.protocol.sensor_filter import SensorFilter
from chipnode.recording.entry import RecordingEntry
from chipnode.recording.ordering import sort_by_arrival
from chipnode.recording.reader import WarningCallback, read_entries
from chipnode.utils.errors import ChipnodeError


class EntrySelection(NamedTuple):
    """The sensors and the range of arrival times to read."""

    sensors: tuple[str, ...] = ()
    """`SensorFilter` patterns: names, or prefixes that end in `*`. If empty, every sensor is read."""
    start_ns: float = 0
    end_ns: float = math.inf

    def iter_entries(self, files: Iterable[Path], on_warning: WarningCallback) -> Iterator[RecordingEntry]:
        """Iterate over the selected entries, in arrival order.

        Args:
            files: The MCAP files, in write order.
            on_warning: Called for each corrupt or truncated file.
        """
        sensor_filter = SensorFilter(self.sensors)
        return sort_by_arrival(
            entry
            for path in files
            for entry in read_entries(path, on_warning, self.start_ns, self.end_ns)
            if entry.sensor in sensor_filter
        )


def parse_time_ns(text: str, files: Sequence[Path]) -> int:
    """Parse a time argument to Unix nanoseconds.

    Args:
        text: Seconds after the first chip, or an ISO 8601 time, which defaults to UTC.
        files: The recording's files, which give the arrival time of the first chip.

    Raises:
        ChipnodeError: `text` is in neither format.
    """
    try:
        offset_ns = round(float(text) * 1e9)
    except ValueError, OverflowError:
        try:
            timestamp = datetime.fromisoformat(text)
        except ValueError:
            raise ChipnodeError(
                f"{text!r} is not a valid time; pass seconds after the first chip, or e.g. 2030-05-17T14:30:00Z"
            ) from None
        return round(timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() * 1e6) * 1000
    first_entry = next(EntrySelection().iter_entries(files, lambda _: None), None)
    return offset_ns + (first_entry.arrival_ns if first_entry else 0)
