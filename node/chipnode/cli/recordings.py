"""Recording input and chip selection options, shared by `chipnode replay` and `chipnode extract`."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

from chipnode.cli.formatting import format_table
from chipnode.cli.options import StringList
from chipnode.recording.changes import TransitionCounter
from chipnode.recording.entry import RecordingEntry
from chipnode.recording.reader import DataLossMessage, list_recording_files
from chipnode.recording.selection import EntrySelection, parse_time_ns
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.progress import iter_with_progress

log = logging.getLogger(__name__)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SelectionOptions:
    """The options that select chips from a recording."""

    sensor: StringList = ()
    """Select only this sensor; a name that ends in * is a prefix. Repeatable."""
    start: str | None = None
    """Select chips from this time on: seconds after the first chip, or a timestamp such as 2030-05-17T14:30:00Z."""
    end: str | None = None
    """Select chips before this time, in the same format as --start."""


DEFAULT_SELECTION = SelectionOptions()


class RecordingInput:
    """A reader of the selected entries of a recording, which keeps track of unreadable data.

    Args:
        recording: A recording file, or a directory of them.
        options: The sensor and time filters.

    Raises:
        ChipnodeError: The recording is missing, or the time range is invalid or empty.
    """

    def __init__(self, recording: Path, options: SelectionOptions) -> None:
        self.files = list_recording_files(recording)
        start_ns = 0 if options.start is None else parse_time_ns(options.start, self.files)
        end_ns = math.inf if options.end is None else parse_time_ns(options.end, self.files)
        if end_ns <= start_ns:
            raise ChipnodeError(
                f"--end is not after --start ({options.start or 0} to {options.end}); pass a later --end"
            )
        self.selection = EntrySelection(options.sensor, start_ns, end_ns)
        self._recording = recording
        self._warnings: set[str] = set()

    def iter_entries(self) -> Iterator[RecordingEntry]:
        """Return a new iterator over the selected entries."""
        return self.selection.iter_entries(self.iter_files_with_progress(), self.warn_once)

    def iter_files_with_progress(self) -> Iterable[Path]:
        """Iterate over `files`, with a progress bar if standard error is a terminal."""
        return iter_with_progress(self.files, "Reading the recording")

    def warn_once(self, message: str) -> None:
        """Log the warning `message` once, even if the recording is read several times."""
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

    def require_chips(self, chip_count: int) -> None:
        """Check that the selection matched a chip, so that an empty result is not reported as a success.

        Args:
            chip_count: The number of chips that were read.

        Raises:
            ChipnodeError: `chip_count` is 0.
        """
        if not chip_count:
            remedy = "see the warnings above" if self._warnings else "check the path"
            raise ChipnodeError(f"{self._recording} holds no chip that matches; {remedy} and the selection options")

    @property
    def is_damaged(self) -> bool:
        """Whether a file that has been read so far has unreadable messages."""
        return any(isinstance(warning, DataLossMessage) for warning in self._warnings)

    def check_complete(self) -> None:
        """Check that every message in the files was read. Call it once all output is written.

        Raises:
            ChipnodeError: A file has unreadable messages.
        """
        if self.is_damaged:
            raise ChipnodeError(f"{self._recording} is damaged, as logged above; only its readable chips were used")


def format_transition_table(transitions: TransitionCounter) -> str:
    """Format the chip count of each (recorded, replayed) outcome pair in `transitions`, and the total changed."""
    rows = [
        (recorded, replayed, count, "changed" * is_changed)
        for recorded, replayed, count, is_changed in transitions.get_rows()
    ]
    summary = f"{transitions.changed_count} of {transitions.counts.total()} decisions would change"
    return f"{format_table(('recorded', 'replayed', 'chips', ''), rows, left_column_count=2)}\n{summary}"
