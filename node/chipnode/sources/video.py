"""A video file as a frame source."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from chipnode.files.video import DEFAULT_FPS
from chipnode.sources.base import Frame, FrameSource
from chipnode.utils.errors import ChipnodeError

if TYPE_CHECKING:
    from chipnode.files.video.reader import DecodedFrame, VideoReader

_READ_AHEAD_PIXELS = 1_500_000
"""Small frames are decoded in runs of this size, so that the decoder and the tracker evict each other from the
processor's caches less often. A run takes less than a frame interval, so it does not disturb real-time playback."""


class VideoFileSource(FrameSource):
    """A video file. None of its frames is skipped.

    Args:
        name: The file's path.
        sensor: The sensor name of its frames.
        fps: The frame rate, if the file has no timestamps. By default it is the declared rate.
    """

    def __init__(self, name: str, sensor: str, fps: float | None = None) -> None:
        super().__init__(name, sensor)
        self.fps = DEFAULT_FPS
        self.files = [Path(name)]
        self._requested_fps = fps

    def iter_frames(self) -> Iterator[Frame | None]:
        """Yield each frame that can be decoded. If the file is unreadable or damaged, set `problem`."""
        from chipnode.files.video.reader import open_video_file

        try:
            reader = open_video_file(Path(self.name), self._requested_fps)
        except ChipnodeError as error:
            self.report_problem(str(error))
            return
        with closing(reader):
            frames = reader.iter_frames()
            yield from iter_recorded_frames(self, reader, _read_ahead(frames) if reader.is_finite else frames)


def _read_ahead(frames: Iterable[DecodedFrame | None]) -> Iterator[DecodedFrame]:
    """Yield `frames`, decoding them in runs of `_READ_AHEAD_PIXELS`."""
    buffered_frames = []
    for frame in filter(None, frames):
        buffered_frames.append(frame)
        if len(buffered_frames) * frame.pixels.size >= _READ_AHEAD_PIXELS:
            yield from buffered_frames
            buffered_frames = []
    yield from buffered_frames


def iter_recorded_frames(
    source: FrameSource, reader: VideoReader, decoded_frames: Iterable[DecodedFrame | None]
) -> Iterator[Frame]:
    """Yield the frames of a recording, timed by its timestamps.

    Args:
        source: The source whose `fps`, `counts` and `problem` are updated.
        reader: The open recording.
        decoded_frames: The output of `reader.iter_frames`.
    """
    source.fps = reader.fps
    start_ns = time.time_ns()
    frame = None
    for frame in filter(None, decoded_frames):
        source.counts["damaged"] = reader.damaged_count
        time_ns = start_ns + round(frame.time_s * 1e9)
        yield Frame(source, source.sensor, frame.index, frame.pixels, None, time_ns, round(frame.time_s, 6))
    source.counts["damaged"] = reader.damaged_count
    if frame is None:
        source.report_problem(f"cannot read {source.name}: {reader.read_error or 'none of its frames can be decoded'}")
    elif reader.read_error:
        source.report_problem(f"cannot read {source.name} after frame {frame.index}: {reader.read_error}")
    elif reader.damaged_count:
        source.report_problem(
            f"{source.name} is damaged or truncated: {reader.damaged_count} of its frames are lost or have errors"
        )
