"""The interface of a frame source, and its frames."""

import copy
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from chipnode.geometry.georeference import Georeference
from chipnode.imaging.windowed import Raster

log = logging.getLogger(__name__)

SILENCE_TIMEOUT_S = 5.0
"""The time without a frame after which a disconnected camera is offline. A shorter loss is not an outage."""


@dataclass
class Frame:
    """One image from a source.

    Attributes:
        source: The source that produced it.
        sensor: The sensor's name, which differs from `source.sensor` for an imagezmq sender.
        index: The frame's index in its source, from 0. It skips frames that were lost.
        pixels: The image. It may be read-only. Only a large scene is a `WindowedImage`.
        file: The image file that it was read from, if any.
        time_ns: The Unix capture time: from the clock for a live source; for a file, its start plus `time_s`.
        time_s: The capture time in seconds from the source's start. It never decreases, and is 0 for a still image.
        georeference: The mapping of its pixels to WGS 84, if its file has one.
    """

    source: FrameSource
    sensor: str
    index: int
    pixels: Raster
    file: Path | None = None
    time_ns: int = field(default_factory=time.time_ns)
    time_s: float = 0.0
    georeference: Georeference | None = None


class FrameSource:
    """The base class of frame sources. Iterate over a source once, in one thread.

    Args:
        name: The address as the user gave it, redacted if it is a URL.
        sensor: The sensor name of its frames.

    Attributes:
        is_live: Whether frames arrive in real time. A live frame is skipped if the detector is busy.
        fps: The nominal frame rate, or `None` for unrelated still images.
        is_single: Whether the source is one video or one still image, rather than several.
        files: The files that it reads, in order. A camera or a URL has none.
        counts: The numbers of `frames` processed, frames `skipped`, frames `damaged`, and `detections`.
        problem: The message for the current outage of a live source, or for an incompletely read file.
        ended: Whether iteration has reached the end.
    """

    is_live = False
    fps: float | None = None
    is_single = True
    files: Sequence[Path] = ()

    def __init__(self, name: str, sensor: str) -> None:
        self.name = name
        self.sensor = sensor
        self.counts = Counter(frames=0, skipped=0, damaged=0, detections=0)
        self.problem: str | None = None
        self.ended = False

    def __iter__(self) -> Iterator[Frame | None]:
        yield from self.iter_frames()
        self.ended = True

    def iter_frames(self) -> Iterator[Frame | None]:
        """Yield each frame. A live source yields `None` while it has no frame, so that the caller can stop."""
        raise NotImplementedError

    def split_into_parts(self) -> list[Self]:
        """Return a source for each scene or video of `files`, with absolute paths, for another process to read."""
        return [self._copy_with_files(self.files)]

    def merge_part(self, part_index: int, counts: Counter[str], problem: str | None) -> None:
        """Record the final `counts` and `problem` of the item of `split_into_parts` at `part_index`, in order."""
        self.counts.update(counts)
        self.problem = problem
        self.ended = True

    def _copy_with_files(self, files: Sequence[Path]) -> Self:
        part = copy.copy(self)
        part.name = str((files[0] if len(files) == 1 else Path(self.name)).absolute())
        part.files = [file.absolute() for file in files]
        part.counts = self.counts.copy()
        part.is_single = True
        return part

    def get_offline_reasons(self) -> dict[str, str]:
        """Return the reason for each sensor of this source that is offline. Any thread may call this.

        Returns:
            `silent`, `black`, `saturated`, `frozen` or `covered`, by sensor name. A file has none.
        """
        return {}

    def report_problem(self, problem: str | None) -> None:
        """Set `self.problem`, and log it if it has changed. `None` reports a recovery."""
        if problem and problem != self.problem:
            log.warning("%s", problem)
        elif self.problem and not problem:
            log.info("%s is sending frames again", self.name)
        self.problem = problem


def sum_counts(sources: Sequence[FrameSource]) -> dict[str, int]:
    """Return the total of each of `FrameSource.counts` over `sources`, which must not be empty."""
    return {key: sum(source.counts[key] for source in sources) for key in sources[0].counts}
