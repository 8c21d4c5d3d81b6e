"""Concurrent reading of sources, so that none blocks another and no live source builds a backlog."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain

from chipnode.sources.base import Frame, FrameSource

TICK_S = 0.2
"""The maximum time between two items of `multiplex_frames`, if any source is live or paced."""

_JOIN_TIMEOUT_S = 1.0
"""The time that readers have to stop. One that is still blocked on the network is a daemon thread, and is abandoned."""


def multiplex_frames(sources: Sequence[FrameSource], paced: bool) -> Generator[Frame | None]:
    """Read all `sources`. Close the generator to stop their threads.

    Args:
        sources: The sources. Each live one is read in a thread of its own.
        paced: Whether recorded videos play concurrently in real time. Otherwise they are read in order, at full speed.

    Yields:
        Each frame, and `None` after `TICK_S` without one.
    """
    concurrent_sources = [source for source in sources if source.is_live or (paced and source.fps)]
    sequential_frames = chain.from_iterable(source for source in sources if source not in concurrent_sources)
    if not concurrent_sources:
        yield from sequential_frames
        return
    readers = [_pace_frames(source) if paced else source for source in concurrent_sources]
    buffer = _LatestFrameBuffer([*readers, sequential_frames])
    try:
        yield from buffer
    finally:
        buffer.close()


def _pace_frames(source: FrameSource) -> Iterator[Frame | None]:
    """Yield the frames of a recorded `source` in real time. A stall is not followed by a burst."""
    due_at = time.monotonic()
    previous_time_s = 0.0
    for frame in source:
        if frame and not source.is_live:
            due_at = max(due_at + frame.time_s - previous_time_s, time.monotonic())
            previous_time_s = frame.time_s
            time.sleep(max(due_at - time.monotonic(), 0))
        yield frame


class _LatestFrameBuffer:
    """A buffer of one frame for each sensor, filled by one thread for each of `readers`. Iteration is in FIFO order."""

    def __init__(self, readers: Sequence[Iterable[Frame | None]]) -> None:
        self._frame_by_sensor: dict[str, Frame] = {}
        self._condition = threading.Condition()
        self._active_reader_count = len(readers)
        self._is_closed = False
        self._error: Exception | None = None
        self._threads = [threading.Thread(target=self._run_reader, args=(reader,), daemon=True) for reader in readers]
        for thread in self._threads:
            thread.start()

    def __iter__(self) -> Iterator[Frame | None]:
        frames = self._frame_by_sensor
        while self._active_reader_count or frames or self._error:
            with self._condition:
                self._condition.wait_for(lambda: frames or not self._active_reader_count, TICK_S)
                frame = frames.pop(next(iter(frames))) if frames else None
                self._condition.notify_all()
            if self._error:
                raise self._error
            yield frame

    def close(self) -> None:
        """Stop the readers, and wait up to `_JOIN_TIMEOUT_S` for them to close their sources."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        deadline = time.monotonic() + _JOIN_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _run_reader(self, reader: Iterable[Frame | None]) -> None:
        try:
            for frame in reader:
                if frame:
                    self._put_frame(frame)
                if self._is_closed:
                    break
        except Exception as error:  # Sources handle bad input, so this is a bug. The main thread raises it.
            self._error = error
        with self._condition:
            self._active_reader_count -= 1
            self._condition.notify_all()

    def _put_frame(self, frame: Frame) -> None:
        """Store `frame`. A live frame replaces its sensor's buffered frame; a recorded one blocks until it is taken.

        A recorded source has therefore not `ended` while its last frame is buffered.
        """
        frames = self._frame_by_sensor
        with self._condition:
            if skipped_frame := frames.get(frame.sensor):
                skipped_frame.source.counts["skipped"] += 1
            frames[frame.sensor] = frame
            self._condition.notify_all()
            self._condition.wait_for(lambda: frame.source.is_live or self._is_closed or frame.sensor not in frames)
