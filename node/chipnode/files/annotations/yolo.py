"""Boxes in a YOLO data set: one text file per image, whose rows have a class index and normalized coordinates."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from chipnode.files.annotations.image_size import read_image_size
from chipnode.files.annotations.model import Annotation, LabelledBox, enclose_points
from chipnode.files.annotations.splits import Split, exclude_training_files
from chipnode.files.annotations.yolo_rows import BOX_LENGTH, LabelRow, Shape, parse_shapes, read_rows
from chipnode.files.directories import walk_files
from chipnode.files.images import IMAGE_SUFFIXES
from chipnode.files.text import read_text, resolve_listed_path
from chipnode.utils.errors import ChipnodeError, require_extra

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
"""The suffixes of Ultralytics' data.yaml and of darknet's obj.data."""

_ROW_PATTERN = re.compile(rb"\W*\d+(\.0*)?([ \t]+(-?[01]?\.\d+|[01]|\d\.?\d*e[-+]\d+)){4}\b")
"""The start of a label file: a class index and four normalized coordinates."""

_NAMES_PATTERNS = ("classes.txt", "*.names", "_darknet.labels")
"""Files with one class name per line, from labelImg, darknet and Roboflow."""

_IMAGE_DIRECTORIES = ("images", "jpegimages")
_LABEL_DIRECTORIES = ("labels", "Labels", "LABELS")

_YAML_NULLS = ("", "~", "null", "Null", "NULL")

_NAMES_DEPTH = 3
"""The number of directory levels above an image's directory that are searched for class names."""


class _Config(Struct):
    names: list[str] | dict[int, str] = []
    nc: int | None = None
    """The number of classes."""
    kpt_shape: tuple[int, int] | None = None
    """The number of keypoints in a row, and of values in a keypoint."""
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    valid: str | list[str] = ""
    validation: str | list[str] = ""
    test: str | list[str] = ""


class _Schema(NamedTuple):
    """What a data set declares about the rows of its label files."""

    names: dict[int, str] | None = None
    """Without names, a class's label is its index."""
    keypoint_length: int | None = None
    """The number of keypoint values in a row; `None` if the data set does not declare it."""


def is_config(path: Path) -> bool:
    """Return whether `path` is a YOLO or darknet data set configuration, by its suffix and its keys."""
    if path.suffix.lower() not in CONFIG_SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        keys = {*re.findall(rb"(?m)^\W*(names|nc|train|val)\W? *[:=]", file.read(1 << 20))}
    # A model's YAML file has `nc` too, but no split.
    return b"names" in keys or (b"nc" in keys and len(keys) > 1)


def has_labels(image: Path) -> bool:
    """Return whether `image` has a label file that starts with a box."""
    if not (label_path := _find_label_file(image)).is_file():
        return False
    with label_path.open("rb") as file:
        return _ROW_PATTERN.match(file.read(256)) is not None


def read_config(path: Path, split: Split) -> Iterator[Annotation]:
    """Yield the annotations of one split of a YOLO data set.

    Args:
        path: The data.yaml, or darknet's obj.data.
        split: The split to read. `test` falls back to the validation images, and excludes any training image.

    Raises:
        ChipnodeError: The configuration is invalid, `split` has no images or no label files, or a row is invalid.
    """
    config = _load_config(path)
    parts = config.train if split == "train" else config.test or config.val or config.valid or config.validation
    if not parts:
        raise ChipnodeError(f"{path} has no `{split}` images; add them, or pass a directory of images")
    images = _list_split(path, config.path, parts)
    if split == "test":
        try:
            training_images = _list_split(path, config.path, config.train)
        except ChipnodeError:  # A copy for testing may lack the training images.
            training_images = []
        images = exclude_training_files(images, training_images, path)
    if images and not any(_find_label_file(image).is_file() for image in images):
        raise ChipnodeError(
            f"no `{split}` image of {path} has a label file; put that of {images[0]} beside it, "
            "or under labels/ as the image is under images/"
        )
    yield from read_yolo(images, _build_schema(config, path))


def read_yolo(images: Sequence[Path], schema: _Schema | None = None) -> Iterator[Annotation]:
    """Yield the annotations of `images`. An image with no label file has no objects.

    Args:
        images: Every image of one split.
        schema: The data set's declarations. By default, they are searched for near the first image.

    Raises:
        ChipnodeError: A row is malformed or ambiguous, or an annotated image is unreadable.
    """
    schema = schema or (_find_schema(images[0]) if images else _Schema())
    rows: list[LabelRow] = []
    for image in images:
        label_path = _find_label_file(image)
        yield Annotation(label_path, image)
        if label_path.is_file():
            rows += read_rows(label_path, image)
    shapes = parse_shapes(rows, schema.keypoint_length)
    for image, image_rows in groupby(rows, lambda row: row.image):
        size = read_image_size(image)
        for row in image_rows:
            yield Annotation(row.location, image, _build_box(row, next(shapes), size, schema.names))


def _build_box(row: LabelRow, shape: Shape, size: tuple[int, int], names: dict[int, str] | None) -> LabelledBox:
    if names is not None and row.class_index not in names:
        raise ChipnodeError(f"{row.location}: the class {row.class_index} has no name; add it to the data set's names")
    label = str(row.class_index) if names is None else names[row.class_index]
    xs, ys = ([value * length for value in shape.coordinates[axis::2]] for axis, length in enumerate(size))
    if len(shape.coordinates) > BOX_LENGTH:
        return enclose_points(xs, ys, label)._replace(track=shape.track)
    return LabelledBox(xs[0] - xs[1] / 2, ys[0] - ys[1] / 2, xs[1], ys[1], label, shape.track)


def _find_label_file(image: Path) -> Path:
    """Return the first that exists: under labels/ as `image` is under images/, beside it, or in labels/ beside it."""
    adjacent_path = image.with_suffix(".txt")
    parts = adjacent_path.absolute().parts
    indices = [index for index, part in enumerate(parts) if part.lower() in _IMAGE_DIRECTORIES]
    separate_paths = [
        Path(*parts[:index], name, *parts[index + 1 :]) for index in indices[-1:] for name in _LABEL_DIRECTORIES
    ]
    return next(
        filter(Path.is_file, (*separate_paths, adjacent_path, adjacent_path.parent / "labels" / adjacent_path.name)),
        adjacent_path,
    )


def _list_split(config_path: Path, root: str, parts: str | list[str]) -> list[Path]:
    """Return the images of a split, each once. A part is a directory, an image, or a text file that lists images."""
    images: list[Path] = []
    for part in filter(None, [parts] if isinstance(parts, str) else parts):
        path = _resolve_entry(config_path, root, part)
        if path.is_dir():
            images += (file for file in walk_files(path) if file.suffix.lower() in IMAGE_SUFFIXES)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            images.append(path)
        else:
            lines = filter(None, map(str.strip, read_text(path).splitlines()))
            images += (_find_listed_image(path, config_path.parent, line) for line in lines)
    return list(dict.fromkeys(images))


def _find_listed_image(list_path: Path, root: Path, name: str) -> Path:
    # darknet's paths start at its working directory, so CVAT prefixes them with data/.
    for candidate in name, name.removeprefix("data/"):
        for directory in list_path.parent, root:
            if (image := resolve_listed_path(directory, candidate)).is_file():
                return image
    raise ChipnodeError(f"{list_path} lists the image {name!r}, which does not exist relative to it; correct the path")


def _resolve_entry(path: Path, root: str, part: str) -> Path:
    """Resolve the entry `part` of the configuration file `path`, whose `path` key is `root`.

    `root` is often a directory on another host, and Roboflow writes ../train for a directory next to the file.
    """
    for directory in resolve_listed_path(path.parent, root), path.parent:
        for name in part, part.removeprefix("../"), part.removeprefix("data/"):
            if (candidate := resolve_listed_path(directory, name)).exists():
                return candidate
    raise ChipnodeError(f"{path} names {part}, which is not in its directory or under its `path`; correct either")


def _find_schema(image: Path) -> _Schema:
    for directory in _find_label_file(image).parent, *image.absolute().parents[: _NAMES_DEPTH + 1]:
        candidates = sorted(directory.glob("*.y*ml"), key=lambda path: (path.name != "data.yaml", path))
        if config_path := next(filter(is_config, candidates), None):
            return _build_schema(_load_config(config_path), config_path)
        if names := _find_names(directory):
            return _Schema(names)
    return _Schema()


def _build_schema(config: _Config, path: Path) -> _Schema:
    if config.names and config.nc not in (None, len(config.names)):
        raise ChipnodeError(f"{path} has {len(config.names)} `names`, but `nc` is {config.nc}; correct either")
    if not config.names and not config.nc:
        raise ChipnodeError(f"{path} has neither `names` nor `nc`; list the classes under `names`")
    keypoint_length = math.prod(config.kpt_shape) if config.kpt_shape else None
    return _Schema(_index_names(config.names) or _find_names(path.parent), keypoint_length)


def _find_names(directory: Path) -> dict[int, str] | None:
    paths = [path for pattern in _NAMES_PATTERNS for path in directory.glob(pattern)]
    return _index_names(_read_names(min(paths))) if paths else None


def _read_names(path: Path) -> list[str]:
    return read_text(path).strip().splitlines()


def _load_config(path: Path) -> _Config:
    if path.suffix.lower() == ".data":
        return _load_darknet_config(path)
    require_extra("train", "a YOLO data set")
    import yaml

    try:
        # This loader leaves every value as text, so that the classes `no` and `007` keep their names.
        content = msgspec.convert(yaml.load(read_text(path), yaml.BaseLoader), dict[str, object])
        settings = {key.lower(): value for key, value in content.items() if value not in _YAML_NULLS}
        return msgspec.convert(settings, _Config, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise ChipnodeError(f"{path} is not a YOLO data set: {' '.join(str(error).split())}") from None


def _load_darknet_config(path: Path) -> _Config:
    settings = dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*\S)", read_text(path)))
    if "names" not in settings:
        raise ChipnodeError(f"{path} is not a darknet data set: it has no line `names = FILE`")
    names = _read_names(_resolve_entry(path, "", settings["names"]))
    return _Config(names, train=settings.get("train", ""), valid=settings.get("valid", ""))


def _index_names(names: list[str] | dict[int, str]) -> dict[int, str]:
    return {index: name.strip() for index, name in (names.items() if isinstance(names, dict) else enumerate(names))}
