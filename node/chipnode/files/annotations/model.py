"""Labelled boxes and frames: the types that every format of box list is read into."""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from chipnode.files.formats.bands import BandNumbers
from chipnode.files.text import normalize_label
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

_IGNORED_LABELS = {"dontcare", "ignore", "ignored", "ignoredregion", "ignoredregions"}
"""Labels that mark a region as not annotated, in lower case and without separators."""


class LabelledBox(NamedTuple):
    """An object's left, top, width and height in pixels, and its class."""

    x: float
    y: float
    w: float
    h: float
    label: str
    track: str = ""
    """The object's identity within its clip, or empty if the annotation states none."""


class LabelledFrame(NamedTuple):
    """A still image or one frame of a video, with all its annotations."""

    path: Path
    """An image, a video, or the image directory of a MOT sequence."""
    frame: int | None
    """The frame's index in its video, from 0; `None` for a still image."""
    group: str
    """Frames of one group are near duplicates. By default, each file is a group."""
    boxes: tuple[LabelledBox, ...]
    ignored: tuple[LabelledBox, ...] = ()
    """Regions that count as neither objects nor background, such as a crowd."""
    bands: BandNumbers = ()
    """The bands to read from an image file."""


class Annotation(NamedTuple):
    """One record of a box list: a box in a frame or, if `box` is `None`, a marker that the frame is annotated."""

    location: str | Path
    """The record's file, and its line or position, for error messages."""
    path: Path
    box: LabelledBox | None = None
    ignore: bool = False
    frame: int | None = None
    group: str = ""


def enclose_points(xs: Sequence[float], ys: Sequence[float], label: str) -> LabelledBox:
    """Return the smallest axis-aligned box that contains the points with coordinates `xs` and `ys`."""
    return LabelledBox(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys), label)


def enclose_rotated(box: LabelledBox, degrees: float) -> LabelledBox:
    """Return the axis-aligned box that encloses `box` after a rotation about its centre, which is how CVAT rotates."""
    if not degrees:
        return box
    # The remainder of an infinite angle is NaN, which `group_into_frames` rejects.
    cosine = abs(math.cos(math.radians(degrees % 360)))
    sine = abs(math.sin(math.radians(degrees % 360)))
    width = box.w * cosine + box.h * sine
    height = box.w * sine + box.h * cosine
    return box._replace(x=box.x + (box.w - width) / 2, y=box.y + (box.h - height) / 2, w=width, h=height)


def normalize_track_id(text: str) -> str:
    """Return a track id in one spelling: `7.0` is `7`, and -1, which trackers write for no track, is empty."""
    track = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text.strip())
    return "" if track == "-1" else track


def group_into_frames(annotations: Iterable[Annotation]) -> list[LabelledFrame]:
    """Validate `annotations` and group them by frame. Files keep their order, and a file's frames ascend.

    Raises:
        ChipnodeError: A box has a non-finite coordinate, a negative size, or a missing or invalid label.
    """
    annotations_by_file: dict[Path, dict[int | None, list[Annotation]]] = {}
    for annotation in annotations:
        annotations_by_file.setdefault(annotation.path, {}).setdefault(annotation.frame, []).append(annotation)
    return [
        _build_frame(frames[frame_index])
        for frames in annotations_by_file.values()
        for frame_index in sorted(frames, key=lambda index: index or 0)
    ]


def _build_frame(annotations: list[Annotation]) -> LabelledFrame:
    """Build one frame from all its `annotations`, dropping duplicate boxes and boxes with no area."""
    boxes: dict[tuple[float, float, float, float, str], tuple[LabelledBox, bool]] = {}
    for location, _, box, ignore, *_ in annotations:
        if box is None:
            continue
        if not all(map(math.isfinite, box[:4])) or min(box.w, box.h) < 0:
            raise ChipnodeError(f"{location}: {list(box[:4])} is not a box's left, top, width and height; correct it")
        if not box.label:
            raise ChipnodeError(f"{location}: the box {list(box[:4])} has no label; add one")
        if not box.w * box.h:
            log.warning("%s: skipping a box with no area", location)
            continue
        ignore = ignore or re.sub(r"[\W_]", "", box.label.lower()) in _IGNORED_LABELS
        box = box._replace(label=normalize_label(box.label, location))
        boxes[box[:5]] = box, ignore
    first = annotations[0]
    # Roboflow exports each augmented copy of an image as NAME.rf.HASH.jpg.
    group = next(
        (annotation.group for annotation in annotations if annotation.group), str(first.path).partition(".rf.")[0]
    )
    objects = tuple(box for box, is_ignored in boxes.values() if not is_ignored)
    ignored = tuple(box for box, is_ignored in boxes.values() if is_ignored)
    return LabelledFrame(first.path, first.frame, group, objects, ignored)
