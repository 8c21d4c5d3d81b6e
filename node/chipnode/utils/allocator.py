"""Control over when glibc retains freed memory and when it returns it to the operating system."""

import ctypes
import mmap
from pathlib import Path

from chipnode.utils.interval_timer import IntervalTimer

_LIBC = ctypes.CDLL(None)

# Parameter numbers for `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_TRIM_THRESHOLD_BYTES = 256 << 20
"""The free memory that glibc retains: enough for all the arrays of one detector tile."""
_MMAP_THRESHOLD_BYTES = 32 << 20
"""The largest block allocated from the heap: enough for the largest array of a detector tile."""

_TRIM_INTERVAL_S = 2.0
"""The interval between trims. It is longer than a tick, because reusing released pages causes page faults."""
_PRESSURE_BYTES = 256 << 20
"""The resident size above which every tick trims, so that the memory of consecutive bursts does not accumulate."""


def keep_freed_memory() -> None:
    """Configure glibc to reuse large freed blocks, for the whole process.

    By default it unmaps them after each frame or batch, and page faults then take up to a third of the run time.
    """
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


class HeapTrimmer:
    """A periodic `malloc_trim`.

    glibc keeps freed memory in each thread's heap, so a node would grow to the sum of its past peaks.
    """

    def __init__(self) -> None:
        self._malloc_trim = getattr(_LIBC, "malloc_trim", None)
        self._timer = IntervalTimer(_TRIM_INTERVAL_S)

    def tick(self, now: float) -> None:
        """Trim the heap if the interval has elapsed at `now`, or if the resident size exceeds `_PRESSURE_BYTES`."""
        if self._malloc_trim and (self._timer.poll(now) or _read_resident_bytes() > _PRESSURE_BYTES):
            self._malloc_trim(0)


def _read_resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
