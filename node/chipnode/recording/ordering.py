"""Sorting of a recording's entries by arrival time, in bounded memory."""

import heapq
from collections.abc import Iterable, Iterator

from chipnode.recording.entry import RecordingEntry

SORT_BUFFER_BYTES = 32 << 20
"""The size of the reorder buffer, which limits how far out of order an entry may be."""

_DECISION_BYTES = 2048
"""The approximate memory size of a decoded decision."""
_CLOCK_STEP_NS = 500_000_000
"""A write time that decreases by more than this indicates a clock step. `UnixClock` follows only steps of over 1 s."""


def sort_by_arrival(entries: Iterable[RecordingEntry]) -> Iterator[RecordingEntry]:
    """Reorder `entries` from write order to arrival order, within a buffer of `SORT_BUFFER_BYTES`.

    The orders differ because an overloaded node decides and writes the newest chips first.
    """
    heap: list[tuple[int, int, int, int, RecordingEntry]] = []
    buffered_bytes = 0
    for index, (epoch, entry) in enumerate(_assign_epochs(entries)):
        heapq.heappush(heap, (epoch, entry.arrival_ns, entry.seq or 0, index, entry))
        buffered_bytes += _estimate_memory_bytes(entry)
        while buffered_bytes > SORT_BUFFER_BYTES:
            buffered_bytes -= _estimate_memory_bytes(oldest_entry := heapq.heappop(heap)[-1])
            yield oldest_entry
    while heap:
        yield heapq.heappop(heap)[-1]


def _assign_epochs(entries: Iterable[RecordingEntry]) -> Iterator[tuple[int, RecordingEntry]]:
    """Yield each entry with its epoch: the number of backward clock steps before it.

    An entry is written when it is decided, at its arrival time plus its latency. That time decreases only at a clock
    step.
    """
    epoch = 0
    previous_written_ns = 0.0
    for entry in entries:
        written_ns = entry.arrival_ns + (entry.decisions[0].latency_ms * 1e6 if entry.decisions else 0)
        epoch += written_ns < previous_written_ns - _CLOCK_STEP_NS
        previous_written_ns = written_ns
        yield epoch, entry


def _estimate_memory_bytes(entry: RecordingEntry) -> int:
    return len(entry.data or b"") + _DECISION_BYTES * entry.chip_count
