"""Image files as a frame source: one scene, a directory of scenes, or a video stored as one file a frame."""

import logging
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from chipnode.files.formats.bands import BandNumbers
from chipnode.files.georeferencing import read_georeference
from chipnode.files.images import read_scene
from chipnode.geometry.georeference import Georeference
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.thumbnails import compute_descriptor, make_thumbnail
from chipnode.imaging.windowed import WindowedImage
from chipnode.sources.base import Frame, FrameSource
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

_COMPARED_IMAGE_COUNT = 5
"""The number of a directory's first images that `is_frame_sequence` compares."""

_THUMBNAIL_SIDE = 80
"""The size in pixels at which images are compared. It suppresses noise and small movements."""

_MIN_CORRELATION = 0.9
"""The minimum correlation between two consecutive frames of a video."""


class ImageSource(FrameSource):
    """A sequence of image files.

    Args:
        name: The path of the file or directory.
        sensor: The sensor name of its frames.
        files: The images, in order.
        fps: Their frame rate if they are the frames of one video, or `None` if they are unrelated.
        bands: The bands to read from each file.
    """

    def __init__(
        self, name: str, sensor: str, files: Sequence[Path], fps: float | None, bands: BandNumbers = ()
    ) -> None:
        super().__init__(name, sensor)
        self.files = files
        self._bands = bands
        self.fps = fps
        self.is_single = bool(fps) or len(files) == 1

    def iter_frames(self) -> Iterator[Frame | None]:
        """Yield each image that can be read. Count the others as damaged, and finally set `problem`."""
        start_ns = time.time_ns()
        for index, file in enumerate(self.files):
            time_s = index / self.fps if self.fps else 0.0
            time_ns = start_ns + round(time_s * 1e9) if self.fps else time.time_ns()
            try:
                yield Frame(
                    self,
                    self.sensor,
                    index,
                    read_scene(file, self._bands),
                    file,
                    time_ns,
                    time_s,
                    try_read_georeference(file),
                )
            except ChipnodeError as error:
                self.counts["damaged"] += 1
                log.warning("%s", error)
        self._summarize_damage()

    def split_into_parts(self) -> list[Self]:
        return super().split_into_parts() if self.fps else [self._copy_with_files([file]) for file in self.files]

    def merge_part(self, part_index: int, counts: Counter[str], problem: str | None) -> None:
        self.counts.update(counts)
        if self.fps or part_index == len(self.files) - 1:
            self._summarize_damage()
            self.ended = True

    def _summarize_damage(self) -> None:
        if damaged_count := self.counts["damaged"]:
            self.problem = f"{damaged_count} of the {len(self.files)} images of {self.name} cannot be read"


def try_read_georeference(file: Path) -> Georeference | None:
    """Return the georeference of `file`, if any. An unusable one is logged, as detection does not need it."""
    try:
        return read_georeference(file)
    except ChipnodeError as error:
        log.warning("%s; until then, its detections have no location", error)
        return None


def sort_naturally(files: Sequence[Path]) -> list[Path]:
    """Return `files` sorted with numbers compared by value, so that `frame-9` precedes `frame-10`."""
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def is_frame_sequence(files: Sequence[Path], bands: BandNumbers = ()) -> bool:
    """Return `True` if the first few `files` have one size, and each is highly correlated with its predecessor.

    Scenes of one area are correlated too, so large or georeferenced images are never a sequence.
    """
    descriptors: list[tuple[tuple[int, ...], ImageArray]] = []
    for file in files[:_COMPARED_IMAGE_COUNT]:
        try:
            image = read_scene(file, bands)
        except ChipnodeError:
            continue
        if isinstance(image, WindowedImage) or _has_georeference(file):
            return False
        descriptors.append((image.shape, compute_descriptor(make_thumbnail(np.asarray(image), _THUMBNAIL_SIDE))))
    return (
        len(files) > 1
        and bool(descriptors)
        and all(
            shape == next_shape and np.vdot(descriptor, next_descriptor) > _MIN_CORRELATION
            for (shape, descriptor), (next_shape, next_descriptor) in pairwise(descriptors)
        )
    )


def _has_georeference(file: Path) -> bool:
    """Return `True` if `file` states a georeference, even one that cannot be used."""
    try:
        return read_georeference(file) is not None
    except ChipnodeError:
        return True
