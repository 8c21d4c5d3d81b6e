"""Writing a recording in a background thread, so that no decision waits for the disk."""

import logging
import threading
from collections import deque

from chipnode.recording.writer import EncodedEntry, RotatingMcapWriter

log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 48 << 20
"""The maximum total size of the queued entries. An empty queue accepts one entry of any size."""
FLUSH_INTERVAL_S = 0.1
"""The interval between writes of the queue, which bounds what a killed process loses."""
CLOSE_TIMEOUT_S = 5.0
"""The maximum time that a blocked disk may delay a shutdown."""

_ALARM_DURATION_S = 60
"""How long a loss is reported as a problem."""
_OVERFLOW_CAUSE = "the disk or the processor is too slow"


class BackgroundWriter:
    """A bounded queue of entries, and the thread that writes them.

    Each counter is modified by only one thread, so no lock is needed.

    Args:
        writer: The writer to use from the background thread. `close` closes it.
    """

    def __init__(self, writer: RotatingMcapWriter) -> None:
        self.recorded_count = 0
        self._writer = writer
        self._queue: deque[EncodedEntry] = deque()
        self._added_chip_count = 0
        self._added_bytes = 0
        self._dropped_count = 0
        self._processed_bytes = 0
        self._failed_count = 0
        self._cause = _OVERFLOW_CAUSE
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_write_loop, daemon=True)
        self._thread.start()

    @property
    def unrecorded_count(self) -> int:
        """The number of chips that were dropped or failed to be written; after `close`, also those still queued."""
        return (
            self._added_chip_count - self.recorded_count
            if self._closing.is_set()
            else self._dropped_count + self._failed_count
        )

    @property
    def problem(self) -> str:
        """A status message with `unrecorded_count` and the latest cause."""
        return f"{self.unrecorded_count} chips were not recorded in {self._writer.path}: {self._cause}"

    def has_capacity(self, size_bytes: int) -> bool:
        """Return whether an entry of `size_bytes` would be queued."""
        queued_bytes = self._added_bytes - self._processed_bytes
        return not queued_bytes or queued_bytes + size_bytes <= MAX_QUEUED_BYTES

    def enqueue(self, entry: EncodedEntry) -> None:
        """Queue `entry` without blocking. If the queue is full, drop it and count its chips as unrecorded."""
        if self.has_capacity(entry.size_bytes):
            self._added_chip_count += entry.chip_count
            self._added_bytes += entry.size_bytes
            self._queue.append(entry)
        else:
            self.count_dropped(entry.chip_count)

    def count_dropped(self, chip_count: int) -> None:
        """Count `chip_count` chips as unrecorded because the queue is full."""
        self._added_chip_count += chip_count
        self._dropped_count += chip_count
        self._cause = _OVERFLOW_CAUSE

    def close(self) -> None:
        """Block up to `CLOSE_TIMEOUT_S` until the queued entries are written and the writer is closed."""
        self._closing.set()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run_write_loop(self) -> None:
        is_closing = False
        while not is_closing:
            is_closing = self._closing.wait(FLUSH_INTERVAL_S)
            # Write only what is queued now. Otherwise, a steady stream of entries would get one chunk each.
            target_bytes = self._added_bytes
            while self._queue and self._processed_bytes < target_bytes:
                self._write_chunk()
        self._writer.close()

    def _write_chunk(self) -> None:
        chunk = []
        size_bytes = 0
        while self._queue and size_bytes < self._writer.chunk_bytes:
            chunk.append(entry := self._queue.popleft())
            size_bytes += entry.size_bytes
        chip_count = sum(entry.chip_count for entry in chunk)
        try:
            self._writer.write_chunk(chunk)
            self.recorded_count += chip_count
        except OSError as error:
            self._cause = error.strerror or str(error)
            self._failed_count += chip_count
        self._processed_bytes += size_bytes


class LossAlarm:
    """An alarm that stays raised for `_ALARM_DURATION_S` after `writer` drops chips or fails to write them."""

    def __init__(self, writer: BackgroundWriter) -> None:
        self._writer = writer
        self._last_unrecorded_count = 0
        self._raised_until = 0.0

    def is_raised(self, now: float) -> bool:
        """Return whether the alarm is raised at `now`, in monotonic seconds. Log the cause when it is first raised."""
        if (unrecorded_count := self._writer.unrecorded_count) > self._last_unrecorded_count:
            if now >= self._raised_until:
                log.error("%s", self._writer.problem)
            self._last_unrecorded_count = unrecorded_count
            self._raised_until = now + _ALARM_DURATION_S
        return now < self._raised_until
