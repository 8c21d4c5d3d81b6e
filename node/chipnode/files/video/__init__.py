"""Video decoding. This module imports PyAV only on use, so commands that read no video do not load FFmpeg."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from chipnode.imaging.arrays import ImageArray

_VIDEO_SUFFIXES = {
    *(".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
}

DEFAULT_FPS = 30.0
"""The frame rate of a source that declares none."""


def is_video_file(path: Path) -> bool:
    """Return `True` if `path` has the suffix of a video format."""
    return path.suffix.lower() in _VIDEO_SUFFIXES


def read_frames(path: str | Path) -> Iterator[tuple[int, ImageArray]]:
    """Decode a video file, as `detect` does.

    Args:
        path: The file.

    Yields:
        Each frame's index from 0, which skips frames lost to damage, and its grey pixels.

    Raises:
        ChipnodeError: The file cannot be opened as a video.
    """
    from chipnode.files.video.reader import open_video_file

    with closing(open_video_file(Path(path))) as reader:
        yield from ((frame.index, frame.pixels) for frame in reader.iter_frames() if frame)


def count_video_packets(path: Path) -> int:
    """Return the number of encoded frames in the file at `path`, without decoding them; 0 if it cannot be read."""
    import av

    try:
        with av.open(path.absolute()) as container:
            return sum(packet.size > 0 and not packet.is_corrupt for packet in container.demux(video=0))
    except av.FFmpegError, IndexError:
        return 0
