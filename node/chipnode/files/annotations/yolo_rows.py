"""The rows of YOLO label files.

A row is a class index and a shape: a box, a box with keypoints, or a polygon. Ultralytics appends a confidence, a track
id or both to predictions, and CVAT appends a track id. No row states its layout, so a split's rows are read together.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from chipnode.files.text import read_text
from chipnode.utils.errors import ChipnodeError

BOX_LENGTH = 4
"""The values of a box: its centre and its size."""

_QUADRILATERAL_LENGTHS = (8, 9, 10)
"""The lengths of an oriented box, with up to two trailing values."""

_MAX_OVERHANG = 0.5
"""How far a shape may extend past its image, as a fraction of the image's size. A larger value is in pixels."""


class LabelRow(NamedTuple):
    """A row of a label file, before its layout is known."""

    location: str
    """The file and the line, for error messages."""
    image: Path
    class_index: int
    values: list[float]


class Shape(NamedTuple):
    """The geometry and the identity in a row."""

    coordinates: list[float]
    """A centre and a size, or three or more points, as fractions of the image's size."""
    track: str


def read_rows(path: Path, image: Path) -> Iterator[LabelRow]:
    """Yield the rows of the label file `path`, which annotates `image`.

    Raises:
        ChipnodeError: A row is not an integer and at least four numbers.
    """
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        try:
            class_index, *values = map(float, line.split())
        except ValueError:
            values = []
        if len(values) < BOX_LENGTH or not class_index.is_integer() or class_index < 0:
            raise ChipnodeError(
                f"{location}: expected a class index, x, y, width and height, separated by spaces, got {line[:60]!r}"
            )
        yield LabelRow(location, image, int(class_index), values)


def parse_shapes(rows: Sequence[LabelRow], keypoint_length: int | None) -> Iterator[Shape]:
    """Yield the shape in each row.

    Args:
        rows: Every row of a split.
        keypoint_length: The number of keypoint values in a row, by `kpt_shape`, or `None` if it is not declared.

    Raises:
        ChipnodeError: A row fits no layout, or fits two that give different boxes.
    """
    # A last value of 0 or 1 is either a track id or a point on the image's edge. Other values tell which.
    track_evidence = {
        row.values[-1] > 1 + _MAX_OVERHANG
        for row in rows
        if len(row.values) > BOX_LENGTH and len(row.values) % 2 == 0 and row.values[-1] not in (0, 1)
    }
    layouts = [_split_row(row, keypoint_length, track_evidence) for row in rows]
    if keypoint_length is None and _may_have_keypoints(rows, [coordinates for coordinates, _ in layouts]):
        raise ChipnodeError(
            f"{rows[0].location}: every row has {len(rows[0].values)} values after the class, which are either a "
            "polygon or a box with keypoints; set `kpt_shape` in data.yaml, to [0, 0] if they are polygons"
        )
    # One trailing value is a confidence or a track id, and 1 can be both.
    single_values = {trailing[0] for _, trailing in layouts if len(trailing) == 1}
    are_track_ids = single_values != {1} and all(value.is_integer() for value in single_values)
    for row, (coordinates, trailing) in zip(rows, layouts, strict=True):
        if not all(-_MAX_OVERHANG <= value <= 1 + _MAX_OVERHANG for value in coordinates):
            raise ChipnodeError(
                f"{row.location}: coordinates span {min(coordinates):g} to {max(coordinates):g}; give fractions of "
                "the image's size from 0 to 1, and declare any keypoints with `kpt_shape` in data.yaml"
            )
        has_track = len(trailing) == 2 or (len(trailing) == 1 and (are_track_ids or not 0 <= trailing[0] <= 1))
        confidences = trailing[:-1] if has_track else trailing
        if (has_track and not trailing[-1].is_integer()) or not all(0 <= value <= 1 for value in confidences):
            raise ChipnodeError(
                f"{row.location}: the trailing values {trailing} are not a confidence from 0 to 1, an integer "
                "track id, or both; remove them, and write a rotated box as its four corners"
            )
        yield Shape(coordinates, f"{trailing[-1]:.0f}" if has_track and trailing[-1] >= 0 else "")


def _may_have_keypoints(rows: Sequence[LabelRow], shapes: Sequence[list[float]]) -> bool:
    """Return whether `rows`, whose coordinates are `shapes`, may be boxes with keypoints instead of polygons."""
    # Polygons vary in length, and keypoints do not.
    if len({len(row.values) for row in rows}) != 1 or all(len(shape) == BOX_LENGTH for shape in shapes):
        return False
    if len(rows[0].values) not in _QUADRILATERAL_LENGTHS:
        return True
    # Oriented boxes have one length too, so only their geometry distinguishes them.
    return 2 * sum(map(_has_keypoint_geometry, shapes)) > len(shapes)


def _has_keypoint_geometry(coordinates: list[float]) -> bool:
    """Return whether `coordinates`, read as a box, contain every later point but not the point (width, height).

    Keypoints lie in their box, or at (0, 0) if they are hidden. A polygon's second vertex is as close to its first as
    the later ones are, but a box's size is unrelated to its centre.
    """
    x, y, width, height = coordinates[:BOX_LENGTH]
    is_second_inside, *are_later_inside = (
        point == (0, 0) or (abs(point[0] - x) <= width / 2 and abs(point[1] - y) <= height / 2)
        for point in zip(coordinates[2::2], coordinates[3::2], strict=True)
    )
    return not is_second_inside and all(are_later_inside)


def _split_row(
    row: LabelRow, keypoint_length: int | None, track_evidence: set[bool]
) -> tuple[list[float], list[float]]:
    """Return a row's coordinates, less any keypoints, and its trailing values."""
    values = row.values
    length = len(values)
    if length <= BOX_LENGTH + 1:
        return values[:BOX_LENGTH], values[BOX_LENGTH:]
    if keypoint_length:
        if not 0 <= length - BOX_LENGTH - keypoint_length <= 2:
            raise ChipnodeError(
                f"{row.location}: {length} values follow the class, and `kpt_shape` requires "
                f"{BOX_LENGTH + keypoint_length}; correct either"
            )
        return values[:BOX_LENGTH], values[BOX_LENGTH + keypoint_length :]
    if length % 2:
        trailing_count = 1
    elif values[-1] not in (0, 1):
        trailing_count = 2 if values[-1] > 1 + _MAX_OVERHANG else 0
    elif len(track_evidence) == 1:
        trailing_count = 2 if True in track_evidence else 0
    else:
        raise ChipnodeError(
            f"{row.location}: the last two values, {values[-2]:g} and {values[-1]:g}, are either a confidence and a "
            "track id or a polygon's last point; remove them, or repeat the polygon's first point at its end"
        )
    coordinates = values[: length - trailing_count]
    return coordinates, values[len(coordinates) :]
