"""Boxes in MOTChallenge's gt.txt, which annotates a directory of numbered images as one clip."""

import configparser
import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from chipnode.files.annotations.image_size import check_stated_size
from chipnode.files.annotations.model import Annotation, LabelledBox, normalize_track_id
from chipnode.files.directories import walk_files
from chipnode.files.images import IMAGE_SUFFIXES
from chipnode.files.text import read_text, resolve_listed_path
from chipnode.utils.errors import ChipnodeError

_DEFAULT_LABEL = "pedestrian"
"""The format's class 1, which is also the class of a row that states none."""

_MOT15_COLUMN_COUNT = 10
"""A row of this length ends with world coordinates, where a shorter row has its class."""


class _Row(NamedTuple):
    location: str
    frame_number: int
    box: LabelledBox
    is_ignored: bool
    class_id: int


def is_ground_truth(path: Path) -> bool:
    """Return whether `path` has the name of a MOTChallenge annotation file."""
    return path.name.lower() == "gt.txt"


def read_mot(paths: Sequence[Path]) -> Iterator[Annotation]:
    """Yield the annotations of the sequences whose gt.txt files are `paths`.

    An annotation's `path` is its sequence's image directory, and its `frame` counts from 0.

    Raises:
        ChipnodeError: A row is malformed, or refers to a missing image or class.
    """
    for path in paths:
        directory, images = _find_sequence(path)
        yield from (Annotation(path, directory, frame=index) for index in images)
        labels_path = path.with_name("labels.txt")
        labels = dict(enumerate(read_text(labels_path).splitlines(), start=1)) if labels_path.is_file() else {}
        rows = [_parse_row(cells, location, bool(labels)) for location, cells in _split_rows(path)]
        has_own_classes = any(row.class_id != 1 and not row.is_ignored for row in rows)
        for row in rows:
            if row.frame_number - 1 not in images:
                raise ChipnodeError(
                    f"{row.location}: {directory} has no image for frame {row.frame_number}; "
                    "frames and image names count from 1"
                )
            if labels and row.class_id not in labels:
                raise ChipnodeError(f"{row.location}: the class {row.class_id} has no line in {labels_path}; add it")
            default_label = str(row.class_id) if has_own_classes or row.class_id != 1 else _DEFAULT_LABEL
            box = row.box._replace(label=labels.get(row.class_id, default_label).strip())
            yield Annotation(row.location, directory, box, row.is_ignored, row.frame_number - 1)


def list_sequence_images(directory: Path) -> dict[int, Path]:
    """Return the images of a sequence by ascending frame index: 000001.jpg has the index 0.

    Raises:
        ChipnodeError: The name of an image in `directory` is not a unique frame number.
    """
    images: dict[int, Path] = {}
    for path in walk_files(directory):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            index = int(path.stem) - 1 if path.stem.isdecimal() else -1
            if index < 0 or index in images:
                raise ChipnodeError(f"{path} is not named by a unique frame number from 1, as 000001.jpg; rename it")
            images[index] = path
    return dict(sorted(images.items()))


def _find_sequence(path: Path) -> tuple[Path, dict[int, Path]]:
    """Return the image directory of a gt.txt and its images, checked against seqinfo.ini if there is one."""
    parent = path.absolute().parent
    root = parent.parent if parent.name.lower() == "gt" else parent
    info_path = root / "seqinfo.ini"
    info = configparser.ConfigParser(interpolation=None)
    try:
        info.read_string(read_text(info_path) if info_path.is_file() else "")
        width, height, frame_count = (
            info.getint("Sequence", key, fallback=0) for key in ("imWidth", "imHeight", "seqLength")
        )
    except (configparser.Error, ValueError) as error:
        raise ChipnodeError(f"{info_path} is not a MOT sequence file: {' '.join(str(error).split())}") from None
    directory = resolve_listed_path(root, info.get("Sequence", "imDir", fallback="img1"))
    if not directory.is_dir() or not (images := list_sequence_images(directory)):
        raise ChipnodeError(f"{path} has no images in {directory}; put its frames there, as 000001.jpg and so on")
    check_stated_size(next(iter(images.values())), width, height, info_path)
    return directory, {index: image for index, image in images.items() if not frame_count or index < frame_count}


def _split_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the cells of each non-empty row, with any decimal comma as a point."""
    text = read_text(path)
    separator = next((candidate for candidate in ";\t," if candidate in text), " ")
    for line_number, line in enumerate(text.splitlines(), start=1):
        if content := line[: csv.field_size_limit()].strip().rstrip(separator):
            cells = next(csv.reader([content], delimiter=separator, skipinitialspace=True))
            yield f"{path}, line {line_number}", [cell.replace(",", ".") for cell in cells]


def _parse_row(cells: list[str], location: str, is_cvat_export: bool) -> _Row:
    """Parse `frame, id, left, top, width, height[, flag[, class, visibility]]`. A flag of 0 marks an ignored box."""
    try:
        frame_number, _, left, top, width, height, *extra = map(float, cells)
    except ValueError:
        raise ChipnodeError(
            f"{location}: expected numbers for frame, id, left, top, width and height, got {', '.join(cells)[:60]!r}"
        ) from None
    class_id = extra[1] if len(extra) > 1 and len(cells) != _MOT15_COLUMN_COUNT else -1.0
    if not (frame_number.is_integer() and class_id.is_integer()):
        raise ChipnodeError(f"{location}: the frame {frame_number:g} and the class {class_id:g} must be integers")
    # MOTChallenge's top left pixel is (1, 1). CVAT, which writes labels.txt, keeps it at (0, 0).
    origin = 0 if is_cvat_export else 1
    box = LabelledBox(left - origin, top - origin, width, height, "", normalize_track_id(cells[1]))
    return _Row(location, int(frame_number), box, extra[:1] == [0], 1 if class_id == -1 else int(class_id))
