"""Boxes in Pascal VOC's XML, with one file per image."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from chipnode.files.annotations.image_size import check_stated_size
from chipnode.files.annotations.model import (
    Annotation,
    LabelledBox,
    enclose_points,
    enclose_rotated,
    normalize_track_id,
)
from chipnode.files.annotations.splits import Split, exclude_training_files
from chipnode.files.images import IMAGE_SUFFIXES
from chipnode.files.text import read_text
from chipnode.utils.errors import ChipnodeError

_IMAGE_DIRECTORIES = ("JPEGImages", "images", "Images")
_CANDIDATE_SUFFIXES = (*sorted(IMAGE_SUFFIXES), *map(str.upper, sorted(IMAGE_SUFFIXES)))

_TRAINING_SETS = ("train", "trainval")
_TEST_SETS = ("test", "val", "valid", "validation")
"""The names of image sets, in order of precedence."""


def is_voc(path: Path) -> bool:
    """Return whether `path` is an XML file with an `<annotation>` tag in its first 512 bytes."""
    if path.suffix.lower() != ".xml" or not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(512)
    return b"<annotation>" in header or b"<annotation " in header


def is_image_set(path: Path) -> bool:
    """Return whether `path` is a text file in an ImageSets directory or one of its direct subdirectories."""
    return path.suffix.lower() == ".txt" and "imagesets" in map(str.lower, path.absolute().parts[-3:])


def read_image_set(path: Path) -> Iterator[Annotation]:
    """Yield the annotations of the images listed in `path`, such as ImageSets/Main/train.txt.

    Raises:
        ChipnodeError: The list is unreadable, or `read_voc` rejects one of its files.
    """
    yield from read_voc(_list_annotation_files(path))


def find_image_sets(directory: Path) -> dict[str, Path]:
    """Return the non-empty image sets that divide the data set in `directory`, by lower-case name."""
    return {
        path.stem.lower(): path
        for path in directory.glob("ImageSets/Main/*.txt", case_sensitive=False)
        if path.stem.lower() in _TRAINING_SETS + _TEST_SETS and read_text(path).strip()
    }


def read_split(directory: Path, split: Split) -> Iterator[Annotation]:
    """Yield the annotations of one split of the data set in `directory`. No image is in both splits.

    Raises:
        ChipnodeError: The data set has no image set for `split`, or a file is invalid.
    """
    paths = find_image_sets(directory)
    files = {name: _list_annotation_files(path) for name, path in paths.items()}
    test_files = next((files[name] for name in _TEST_SETS if name in files), [])
    # `trainval` includes the validation set, so it is used whole only if a `test` set exists.
    if "trainval" in files and ("test" in files or "train" not in files):
        excluded = {*test_files}
        training_files = [path for path in files["trainval"] if path not in excluded]
    else:
        training_files = files.get("train", [])
    selected = training_files if split == "train" else exclude_training_files(test_files, training_files, directory)
    if not selected:
        raise ChipnodeError(
            f"{directory} has no `{split}` images of its own in ImageSets/Main; add {split}.txt, "
            f"or pass an image set such as {min(paths.values())}"
        )
    yield from read_voc(selected)


def _list_annotation_files(image_set: Path) -> list[Path]:
    root = next(parent for parent in image_set.absolute().parents if parent.name.lower() == "imagesets").parent
    directory = min(root.glob("Annotations", case_sensitive=False), default=root / "Annotations")
    paths = []
    for line in filter(None, map(str.strip, read_text(image_set).splitlines())):
        # A per-class set follows each id with 1, 0 or -1. The devkit detects in all its images, whatever the flag.
        stem = line if (directory / f"{line}.xml").is_file() else re.sub(r"\s+-?\d+$", "", line)
        paths.append(directory / f"{stem}.xml")
    return list(dict.fromkeys(paths))


def read_voc(paths: Sequence[Path]) -> Iterator[Annotation]:
    """Yield, for each XML file of `paths`, an annotation for its image and then one for each object.

    Raises:
        ChipnodeError: A file is malformed, or its image is missing or differs from the stated size.
    """
    list_directories = cache(_list_image_directories)
    for path in paths:
        try:
            root = ElementTree.parse(path).getroot()
        except (ElementTree.ParseError, LookupError, OSError, ValueError) as error:
            raise ChipnodeError(f"cannot read {path} as Pascal VOC: {error}") from None
        if root.tag != "annotation":
            raise ChipnodeError(f"{path} is not Pascal VOC: its root element is <{root.tag}>, not <annotation>")
        image = _find_image(path, root.findtext("filename", "").strip(), list_directories(path.parent))
        check_stated_size(image, *_parse_size(root), path)
        # Only CVAT's exporter fills <source> like this. Its corners are pixel edges, counted from 0.
        is_cvat_export = all(root.findtext(f"source/{tag}") == "Unknown" for tag in ("database", "annotation", "image"))
        yield Annotation(path, image)
        for element in root.findall("object"):
            is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
            yield Annotation(path, image, _parse_box(element, path, is_cvat_export), is_difficult)


def _parse_size(root: ElementTree.Element) -> tuple[float, float]:
    """Return the stated width and height, or zeros if the file states none."""
    try:
        return float(root.findtext("size/width", "")), float(root.findtext("size/height", ""))
    except ValueError:
        return 0, 0


def _parse_box(element: ElementTree.Element, path: Path, is_cvat_export: bool) -> LabelledBox:
    try:
        left, right, top, bottom = (
            float(element.findtext(f"bndbox/{name}", "")) for name in ("xmin", "xmax", "ymin", "ymax")
        )
    except ValueError:
        raise ChipnodeError(f"{path}: an object has no <bndbox> with numbers for xmin, ymin, xmax and ymax") from None
    box = enclose_points((left, right), (top, bottom), element.findtext("name", "").strip())
    if not is_cvat_export:  # The devkit's corners are the first and last pixel of the object, counted from 1.
        box = box._replace(x=box.x - 1, y=box.y - 1, w=box.w + 1, h=box.h + 1)
    attributes = {node.findtext("name"): node.findtext("value", "") for node in element.findall("attributes/attribute")}
    try:
        rotation = float(attributes.get("rotation") or 0)
    except ValueError:
        raise ChipnodeError(f"{path}: an object's `rotation` is {attributes['rotation']!r}; expected degrees") from None
    return enclose_rotated(box._replace(track=normalize_track_id(attributes.get("track_id", ""))), rotation)


def _list_image_directories(directory: Path) -> list[Path]:
    """Return the conventional image directories for the XML files in `directory`."""
    absolute = directory.absolute()
    siblings = [absolute.parent / name for name in _IMAGE_DIRECTORIES]
    by_split = [absolute.parent.parent / name / absolute.name for name in _IMAGE_DIRECTORIES]
    return [candidate for candidate in (directory, *siblings, *by_split) if candidate.is_dir()]


def _find_image(path: Path, filename: str, directories: list[Path]) -> Path:
    """Find the image of `path`. Its own stem takes precedence, as `<filename>` is stale after a rename."""
    stated_path = PureWindowsPath(filename)
    stem = path.stem
    for name in (
        *(stem + suffix for suffix in (stated_path.suffix, *_CANDIDATE_SUFFIXES) if suffix),
        stated_path.name,
    ):
        for directory in directories:
            if (directory / name).is_file():
                return directory / name
    raise ChipnodeError(f"the image of {path} is not in its directory or in ../JPEGImages; move it there")
