"""Export of recorded chips as lossless files, with a CSV chip list for `train`. Used by `extract` and `review`."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import cv2
import msgspec
import numpy as np

from chipnode.files.csv_table import escape_cell
from chipnode.files.datasets import ListedChip
from chipnode.imaging.arrays import ImageArray
from chipnode.recognition.bundle import Modality
from chipnode.recording.entry import RecordedChip
from chipnode.recording.modality import ModalityResolver
from chipnode.utils.errors import ChipnodeError, translate_write_errors

CHIP_LIST_NAME = "chips.csv"

_DECISION_COLUMNS = ("outcome", "reason", "best", "confidence", "model")
CHIP_LIST_COLUMNS = (
    "path",
    "label",
    "group",
    "sensor",
    "seq",
    "time",
    *_DECISION_COLUMNS,
    "track",
    "box",
    "meta",
    "modality",
)
"""The columns of a chip list. `box` is one column, because `x`, `y`, `w` and `h` would make it a box list."""

CsvRow = dict[str, str]
"""One row of a chip list, keyed by column name."""


def require_empty_directory(directory: Path) -> None:
    """Check that `directory` is absent or empty, because an earlier export may contain manual labels.

    Raises:
        ChipnodeError: `directory` is a file, or is not empty.
    """
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ChipnodeError(f"{directory} exists and is not an empty directory; pass a new or empty directory")


def extract_chips(chips: Iterable[RecordedChip], directory: Path, labelled: Sequence[ListedChip] = ()) -> int:
    """Write one file per chip, and the chip list `CHIP_LIST_NAME`.

    Args:
        chips: The chips to write.
        directory: The output directory, which is created if necessary.
        labelled: Existing chip files to append to the list. They are not copied.

    Returns:
        The number of chip files written.

    Raises:
        ChipnodeError: A write failed, or the chip list already exists.
    """
    directory.mkdir(parents=True, exist_ok=True)
    modalities = ModalityResolver()
    saved_rows = (
        save_chip(chip, directory, f"{index:06}", modalities.resolve_chip(chip))
        for index, chip in enumerate(chips, start=1)
    )
    labelled_rows = (
        {
            "path": str(chip.path.resolve()),
            "label": format_cell(chip.label),
            "group": format_cell(chip.group),
            "modality": chip.modality,
        }
        for chip in labelled
    )
    with (
        translate_write_errors(directory),
        (directory / CHIP_LIST_NAME).open("x", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        return write_chip_list(file, chain(saved_rows, labelled_rows)) - len(labelled)


def write_chip_list(file: TextIO, rows: Iterable[Mapping[str, str]], columns: Sequence[str] = CHIP_LIST_COLUMNS) -> int:
    """Write `rows` to `file` as CSV with the header `columns`, and return the row count, excluding the header."""
    writer = csv.DictWriter(file, columns)
    row_count = 0
    writer.writeheader()
    for row in rows:
        writer.writerow(row)
        row_count += 1
    return row_count


def save_chip(chip: RecordedChip, directory: Path, prefix: str, modality: Modality | None) -> CsvRow:
    """Write one chip to a file named `<prefix>-<sensor>-<seq>`, as PNG or NPY.

    Args:
        chip: A chip that has pixels.
        directory: An existing output directory.
        prefix: The start of the file name, which makes it unique.
        modality: The value of the `modality` column, if it is known.

    Returns:
        The chip's row for the chip list, without `label`.
    """
    message = chip.message
    values = {
        "path": _save_pixels(message.get_pixels()[0], directory / f"{prefix}-{slugify(message.sensor)}-{message.seq}"),
        "group": message.track,
        "sensor": message.sensor,
        "seq": message.seq,
        "time": format_arrival_time(chip.arrival_ns),
        **{key: getattr(chip.decision, key, None) for key in _DECISION_COLUMNS},
        "track": message.track,
        "box": _encode_json(message.box),
        "meta": _encode_json(message.meta),
        "modality": modality,
    }
    return {column: format_cell(value) for column, value in values.items()}


def format_arrival_time(arrival_ns: int) -> str:
    """Format `arrival_ns` for the `time` column: ISO 8601 in UTC, to the millisecond."""
    return datetime.fromtimestamp(arrival_ns / 1e9, UTC).isoformat(timespec="milliseconds")


def slugify(name: str) -> str:
    """Convert an untrusted `name` to at most 40 ASCII letters, digits and underscores, for use in a file name."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name)[:40]


def format_cell(value: object) -> str:
    """Format `value` as a CSV cell that a spreadsheet cannot evaluate as a formula, and that cannot break its row."""
    if isinstance(value, float):
        return f"{value:.3f}"
    return "" if value is None else escape_cell(str(value))


def _encode_json(value: Any) -> str | None:
    """Encode `value` as JSON, with bytes in base64. If JSON cannot represent it, encode `str(value)` instead."""
    if value is None:
        return None
    try:
        return json.dumps(msgspec.to_builtins(value, str_keys=True))
    except TypeError, RecursionError:
        return json.dumps(str(value))


def _save_pixels(pixels: ImageArray, stem: Path) -> str:
    """Save `pixels` as a PNG if that is lossless, and otherwise as NPY. Return the file name."""
    if pixels.dtype in (np.uint8, np.uint16) and pixels.ndim == 2:
        path = stem.with_suffix(".png")
        path.write_bytes(cv2.imencode(".png", pixels)[1].data)
    else:
        np.save(path := stem.with_suffix(".npy"), pixels)
    return path.name
