"""Boxes in a CSV list: `path`, `x`, `y`, `w`, `h`, `label`, and optionally `frame`, `group` and `track`."""

import re
from collections.abc import Iterator
from pathlib import Path

from chipnode.files.annotations.image_size import check_stated_size
from chipnode.files.annotations.model import Annotation, LabelledBox, normalize_track_id
from chipnode.files.csv_table import CsvTable, TableRow
from chipnode.files.images import is_chip_file
from chipnode.files.video import is_video_file
from chipnode.utils.errors import ChipnodeError

_XYWH_COLUMNS = (("x", "y", "w", "h"), ("x", "y", "width", "height"), ("left", "top", "width", "height"))
_CORNER_COLUMNS = (("xmin", "ymin", "xmax", "ymax"), ("x_min", "y_min", "x_max", "y_max"), ("x1", "y1", "x2", "y2"))
"""The names of a box's four columns, in a list that gives two corners instead of a corner and a size."""

_EMPTY_CELLS = {"", "na", "n/a", "nan", "none", "null"}
"""The spellings of an empty CSV cell."""


def get_box_columns(table: CsvTable) -> tuple[str, ...]:
    """Return the names of the four box columns of `table`, or an empty tuple for a list of chips.

    Three matching columns are enough, so that the missing one can be reported.
    """
    # Beside corners, `width` and `height` may be the image's, so corners take precedence over them.
    names = max(
        _XYWH_COLUMNS[:1] + _CORNER_COLUMNS + _XYWH_COLUMNS[1:], key=lambda names: len({*names} & {*table.columns})
    )
    return names if len({*names} & {*table.columns}) >= 3 else ()


def read_csv_boxes(path: Path) -> Iterator[Annotation]:
    """Yield an annotation for each row of the CSV list `path`. A row without a box marks an empty frame.

    Raises:
        ChipnodeError: A column is missing, or a cell is invalid or ambiguous, or a stated image size is wrong.
    """
    table = CsvTable(path)
    names = get_box_columns(table) or _XYWH_COLUMNS[0]
    if missing := [name for name in (*names, "label") if name not in table.columns]:
        raise ChipnodeError(f"{path} has no `{missing[0]}` column; a box list needs path, {', '.join(names)} and label")
    # In a number such as 1,000 or 1.000, the separator could be for either thousands or decimals.
    is_ambiguous = re.compile(r"[1-9]\d?[,.]\d{3}" if table.separator == ";" else r"[1-9]\d?,\d{3}").fullmatch
    still_frames: dict[Path, str] = {}
    has_size_columns = {"width", "height"} <= {*table.columns} - {*names}
    checked_images: set[Path] = set()
    for row in table.iter_rows(*names, "frame", "group", "track"):
        for name in (*names, "frame"):
            if is_ambiguous(cell := row.cells.get(name, "")):
                raise ChipnodeError(
                    f"{row.location}: `{name}` is {cell}, whose separator is ambiguous; "
                    "write it without thousands separators or with fewer decimals"
                )
        frame = _parse_frame_index(row)
        if frame is None and (cell := _get_cell(row, "frame")) and still_frames.setdefault(row.path, cell) != cell:
            raise ChipnodeError(
                f"{row.location}: `frame` is {cell} and earlier {still_frames[row.path]}, but {row.path.name} "
                "is read as one still image; convert it to a video, or list each frame's own file"
            )
        box = _parse_box(row, names)
        if has_size_columns and box and frame is None and row.path not in checked_images:
            checked_images.add(row.path)
            _check_image_size(row, box)
        yield Annotation(row.location, row.path, box, frame=frame, group=row.group)


def _check_image_size(row: TableRow, box: LabelledBox) -> None:
    """Check the `width` and `height` cells of `row` against its image, unless they describe the object in `box`."""
    try:
        width = float(row.cells.get("width", ""))
        height = float(row.cells.get("height", ""))
    except ValueError:
        return
    # Inclusive corners give a size that is 1 larger.
    is_box_size = abs(width - box.w) <= 1 and abs(height - box.h) <= 1
    if not is_box_size and box.x < width and box.y < height and row.path.is_file():
        check_stated_size(row.path, width, height, row.location)


def _parse_box(row: TableRow, names: tuple[str, ...]) -> LabelledBox | None:
    if not any(_get_cell(row, name) for name in names):
        if row.label.lower() not in _EMPTY_CELLS:
            raise ChipnodeError(f"{row.location}: the label {row.label!r} has no box; add the box or clear the label")
        return None
    x, y, w, h = (_parse_number(row, name) for name in names)
    size = (w - x, h - y) if names in _CORNER_COLUMNS else (w, h)
    return LabelledBox(x, y, *size, row.label, normalize_track_id(_get_cell(row, "track")))


def _get_cell(row: TableRow, name: str) -> str:
    cell = row.cells.get(name, "")
    return "" if cell.lower() in _EMPTY_CELLS else cell


def _parse_frame_index(row: TableRow) -> int | None:
    # FFmpeg decodes more containers than have a known suffix.
    if not is_video_file(row.path) and (not _get_cell(row, "frame") or is_chip_file(row.path)):
        return None
    number = _parse_number(row, "frame")
    if not number.is_integer() or number < 0:
        raise ChipnodeError(f"{row.location}: `frame` is {number:g}; expected an integer from 0")
    return int(number)


def _parse_number(row: TableRow, name: str) -> float:
    cell = row.cells.get(name, "")
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise ChipnodeError(
            f"{row.location}: `{name}` is {repr(cell) if cell else 'empty'}; expected a number"
        ) from None
