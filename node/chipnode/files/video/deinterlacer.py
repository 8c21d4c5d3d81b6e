"""Deinterlacing with FFmpeg's `yadif` filter."""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction

import av
import av.filter

_PARITY_BY_FIELD_ORDER = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}
"""The `parity` of `yadif` for each interlaced value of `AVFieldOrder`."""


def is_interlaced(frame: av.VideoFrame, field_order: int) -> bool:
    """Return `True` if `frame`, or its stream's `field_order`, declares interlacing."""
    return frame.interlaced_frame or field_order in _PARITY_BY_FIELD_ORDER


class Deinterlacer[T]:
    """A filter for frames of one size and format. It outputs one frame for each input, one frame late.

    Args:
        first_frame: The first interlaced frame.
        field_order: The stream's `AVFieldOrder`, which applies if the frames have no flags of their own.
    """

    def __init__(self, first_frame: av.VideoFrame, field_order: int) -> None:
        has_flags = first_frame.interlaced_frame
        arguments = "deint=interlaced" if has_flags else f"parity={_PARITY_BY_FIELD_ORDER[field_order]}"
        self._graph = av.filter.Graph()
        self._graph.threads = 1
        source = self._graph.add_buffer(first_frame, time_base=Fraction(1, 1000))
        self._graph.link_nodes(source, self._graph.add("yadif", arguments), self._graph.add("buffersink")).configure()
        self._metadata = deque[T]()

    def push(self, frame: av.VideoFrame, metadata: T) -> Iterator[tuple[av.VideoFrame, T]]:
        """Add `frame`, and yield each finished frame with the `metadata` that it was added with."""
        self._metadata.append(metadata)
        self._graph.vpush(frame)
        return self._pull_frames()

    def flush(self) -> Iterator[tuple[av.VideoFrame, T]]:
        """End the input, and yield the remaining frame with its metadata."""
        self._graph.vpush(None)
        return self._pull_frames()

    def _pull_frames(self) -> Iterator[tuple[av.VideoFrame, T]]:
        while self._metadata:
            try:
                yield self._graph.vpull(), self._metadata.popleft()
            except av.BlockingIOError, av.EOFError:
                return
