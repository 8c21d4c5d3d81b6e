"""Boxes in COCO's JSON."""

import logging
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
from msgspec import Struct

from chipnode.files.annotations.image_size import check_stated_size
from chipnode.files.annotations.model import (
    Annotation,
    LabelledBox,
    enclose_points,
    enclose_rotated,
    normalize_track_id,
)
from chipnode.files.text import read_text, resolve_listed_path
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

Id = int | str

_PEEK_BYTES = 1 << 16
"""The number of bytes at each end of a JSON file that are searched for COCO's keys."""


class _Image(Struct):
    id: Id
    file_name: str = ""
    filename: str = ""
    """Some data sets' spelling of `file_name`."""
    video_id: Id | None = None
    width: float | None = None
    height: float | None = None


class _CocoAnnotation(Struct):
    image_id: Id
    category_id: Id
    bbox: list[float] | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    """Decoded only for an annotation with no `bbox`."""
    track_id: Id | None = None
    attributes: Any = None
    """CVAT stores `rotation`, in degrees, and `track_id` here."""
    iscrowd: bool | int | None = False
    ignore: bool | int | None = False


class _Category(Struct):
    id: Id
    name: Id


class _CocoFile(Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_CocoAnnotation] = []
    annotation: list[_CocoAnnotation] = []
    """Some data sets' spelling of `annotations`."""


def is_coco(path: Path) -> bool:
    """Return whether `path` is a COCO JSON file. Its keys come in any order, so both of its ends are searched."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        head_and_tail = file.read(_PEEK_BYTES)
        file.seek(max(path.stat().st_size - _PEEK_BYTES, 0))
        head_and_tail += file.read()
    return b'"categories"' in head_and_tail and (b'"images"' in head_and_tail or b'"image_id"' in head_and_tail)


def read_coco(path: Path) -> Iterator[Annotation]:
    """Yield an annotation for each image of the COCO file `path`, and then one for each box.

    Raises:
        ChipnodeError: The file is malformed, has duplicate ids, or refers to a missing image or category.
    """
    try:
        content = msgspec.json.decode(read_text(path), type=_CocoFile, strict=False)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ChipnodeError(f"{path} is not a COCO file of boxes: {error}") from None
    labels_by_id: dict[str, str] = {}
    for category in content.categories:
        name = str(category.name).strip()
        if labels_by_id.setdefault(str(category.id), name) != name:
            raise ChipnodeError(f"{path} gives two categories the id {category.id}; make each id unique")
    stated_names: dict[Path, str] = {}
    directories = _list_image_directories(path)
    frames: dict[str, Annotation] = {}
    for image in content.images:
        if str(image.id) in frames:
            raise ChipnodeError(f"{path} gives two images the id {image.id}; make each id unique")
        name = image.file_name or image.filename
        image_path = _find_image(name, directories, path)
        if stated_names.setdefault(image_path, name) != name:
            raise ChipnodeError(
                f"{path} lists {stated_names[image_path]!r} and {name!r}, and only {image_path} matches either; "
                "put each image at its `file_name`"
            )
        check_stated_size(image_path, image.width or 0, image.height or 0, path)
        frames[str(image.id)] = Annotation(
            path, image_path, group="" if image.video_id is None else f"video {image.video_id}"
        )
    yield from frames.values()
    annotations = content.annotations or content.annotation
    skipped_count = 0
    for position, annotation in enumerate(annotations, start=1):
        location = f"{path}, annotation {position}"
        frame = frames.get(str(annotation.image_id))
        label = labels_by_id.get(str(annotation.category_id))
        if frame is None or label is None:
            missing = f"image {annotation.image_id}" if frame is None else f"category {annotation.category_id}"
            raise ChipnodeError(f"{location}: the file lists no {missing}; add it, or remove the annotation")
        if (box := _parse_box(annotation, label, location)) is None:
            skipped_count += 1
        else:
            yield frame._replace(location=location, box=box, ignore=bool(annotation.iscrowd or annotation.ignore))
    if annotations and skipped_count == len(annotations):
        raise ChipnodeError(f"no annotation of {path} has a `bbox` or a polygon; export the data set with boxes")
    if skipped_count:
        log.warning("skipping %d annotations of %s that have no `bbox` and no polygon", skipped_count, path)


def _parse_box(annotation: _CocoAnnotation, label: str, location: str) -> LabelledBox | None:
    """Return the box of `bbox`, or else the bounds of `segmentation`; `None` if both are empty."""
    attributes = annotation.attributes if isinstance(annotation.attributes, dict) else {}
    track_id = attributes.get("track_id", annotation.track_id)
    track = "" if track_id is None else normalize_track_id(str(track_id))
    if not annotation.bbox:
        try:
            polygons = msgspec.json.decode(annotation.segmentation, type=list[list[float]] | None)
        except msgspec.ValidationError:
            raise ChipnodeError(
                f"{location}: `bbox` is empty and `segmentation` is not a polygon; add `bbox`"
            ) from None
        points = [point for polygon in polygons or () for point in zip(polygon[::2], polygon[1::2], strict=False)]
        if not points:
            return None
        return enclose_points([x for x, _ in points], [y for _, y in points], label)._replace(track=track)
    try:
        x, y, width, height = annotation.bbox
    except ValueError:
        raise ChipnodeError(f"{location}: `bbox` is {annotation.bbox}; expected left, top, width and height") from None
    try:
        rotation = float(attributes.get("rotation") or 0)
    except TypeError, ValueError:
        raise ChipnodeError(f"{location}: `rotation` is {attributes['rotation']!r}; expected degrees") from None
    return enclose_rotated(LabelledBox(x, y, width, height, label, track), rotation)


def _list_image_directories(path: Path) -> list[Path]:
    """Return the conventional image directories of the annotation file `path`. COCO does not specify one."""
    split = path.stem.rpartition("_")[2]
    names = (path.stem, split, f"images/{path.stem}", f"images/{split}", f"{split}/images", "images", "JPEGImages")
    roots = path.parent, path.absolute().parent.parent
    return [directory for root in roots for name in (*names, "data", "") if (directory := root / name).is_dir()]


def _find_image(name: str, directories: list[Path], annotation_path: Path) -> Path:
    # `name` may be a path on the annotator's host, so its base name is tried too.
    for candidate in name, PureWindowsPath(name).name:
        for directory in directories:
            if (file := resolve_listed_path(directory, candidate)).is_file():
                return file
    raise ChipnodeError(
        f"{annotation_path} lists the image {name!r}, which is not in its directory or in images/; move it there"
    )
