"""The lists in a review's output directory. They are the only copy of the labels, so external edits are preserved."""

import io
import os
import re
from collections.abc import Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Literal, NamedTuple

from chipnode.files.csv_table import CsvTable, unescape_cell
from chipnode.files.text import read_text
from chipnode.recording.extraction import CHIP_LIST_COLUMNS, CsvRow, write_chip_list
from chipnode.web.review.cards import compute_chip_id

LabelKind = Literal["class", "never", "skip"]
"""A class, an unknown sample that should never get a label, or a skipped card."""

_CHIP_FILE_NAME = re.compile(r"((?:alike|track-\w*)-[0-9a-f]{12})-(?:([0-9a-f]{12})|\d)-[\w-]+\.(?:png|npy)")
"""The name of a saved chip: its card's key, its id, its sensor and its `seq`. Release 0.2.0 has an index for the id."""


class ListRow(NamedTuple):
    """One row of a list."""

    kind: LabelKind
    key: str | None
    """The key of the row's card, or `None` for a row that no review wrote."""
    chip_id: str
    label: str
    cells: CsvRow

    @classmethod
    def from_cells(cls, kind: LabelKind, label: str, cells: CsvRow) -> ListRow:
        """Create a chip's row. Its identity comes from its file name, which survives edits of the other cells."""
        if not (match := _CHIP_FILE_NAME.fullmatch(cells["path"])):
            return cls(kind, None, "", label, cells)
        if "time" in cells and "seq" in cells and not match[2]:
            chip_id = compute_chip_id(unescape_cell(cells.get("sensor", "")), cells["seq"], cells["time"])
        else:
            chip_id = match[2] or cells["path"]
        return cls(kind, match[1], chip_id, label if kind == "class" else "", cells)


class _Content(NamedTuple):
    """The rows of a list, each with its encoded line, so that a change encodes only the rows that it adds."""

    columns: list[str]
    header: bytes
    rows: list[ListRow]
    lines: list[bytes]


class _LineBuffer(io.StringIO):
    """A text file that stores each write as one item of `lines`. A CSV writer makes one write per row."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[bytes] = []

    def write(self, text: str) -> int:
        self.lines.append(text.encode())
        return len(text)


class SavedList:
    """The list of one kind of label: a chip list, or the keys of the skipped cards.

    Args:
        path: The list's file.
        kind: The kind of its rows.
        changed_keys: A set to which the key of a card is added whenever its rows may have changed.

    Attributes:
        rows_by_key: The rows of each card, as of the last `refresh` or `commit_rows`.
    """

    def __init__(self, path: Path, kind: LabelKind, changed_keys: set[str]) -> None:
        self.rows_by_key: dict[str, list[ListRow]] = {}
        self._path = path
        self._kind = kind
        self._changed_keys = changed_keys
        self._content = self._encode_rows([])
        self._staged_content = self._content
        self._staged_card: tuple[str, list[ListRow]] | None = None
        """The key and the rows of the only card that `_staged_content` changes, or `None` if it may change any."""
        self._version: tuple[int, int, int] | None = None

    def refresh(self) -> None:
        """Parse the file again if another program has changed it. Create it if it is missing.

        Raises:
            ChipnodeError: The file is unreadable or malformed.
        """
        if not self._path.exists():
            self.stage_rows([])
            self.commit_rows()
        if self._version != (version := self._read_file_version()):
            if self._kind == "skip":
                rows = [ListRow("skip", key, "", "", {}) for key in read_text(self._path).split()]
            else:
                table_rows = CsvTable(self._path).iter_rows("group")
                rows = [ListRow.from_cells(self._kind, row.label, row.cells) for row in table_rows]
            self._content = self._encode_rows(rows)
            self._replace_index([*self.rows_by_key], rows)
            self._version = version

    def read_rows(self) -> list[ListRow]:
        """Return the rows that are on disk now. It raises as `refresh` does."""
        self.refresh()
        return self._content.rows

    def stage_rows(self, rows: list[ListRow]) -> None:
        """Write `rows` to a temporary file. The list is unchanged until `commit_rows`."""
        self._stage_content(self._encode_rows(rows), None)

    def stage_card(self, key: str, card_rows: list[ListRow]) -> None:
        """Stage the rows that are on disk now, without those of the card `key`, and followed by `card_rows`."""
        self.refresh()
        columns, header, rows, lines = self._content
        if key in self.rows_by_key:
            is_kept = [row.key != key for row in rows]
            rows = [*compress(rows, is_kept)]
            lines = [*compress(lines, is_kept)]
        card = self._encode_rows(card_rows, columns)
        if card.columns == columns:
            self._stage_content(_Content(columns, header, rows + card.rows, lines + card.lines), (key, card_rows))
        else:
            self.stage_rows(rows + card_rows)

    def commit_rows(self) -> None:
        """Replace the list with the staged rows, atomically."""
        commit_file(self._path)
        self._content = self._staged_content
        if self._staged_card:
            key, card_rows = self._staged_card
            self._replace_index([key], card_rows)
        else:
            self._replace_index([*self.rows_by_key], self._content.rows)
        self._version = self._read_file_version()

    def _stage_content(self, content: _Content, card: tuple[str, list[ListRow]] | None) -> None:
        stage_file(self._path, b"".join([content.header, *content.lines]))
        self._staged_content = content
        self._staged_card = card

    def _encode_rows(self, rows: list[ListRow], first_columns: Sequence[str] = CHIP_LIST_COLUMNS) -> _Content:
        """Encode `rows`, with `first_columns` followed by any other column that they have."""
        if self._kind == "skip":
            return _Content([], b"", rows, [f"{row.key}\n".encode() for row in rows])
        cell_rows = [row.cells for row in rows]
        columns = list(dict.fromkeys(chain(first_columns, *cell_rows)))
        buffer = _LineBuffer()
        write_chip_list(buffer, cell_rows, columns)
        return _Content(columns, buffer.lines[0], rows, buffer.lines[1:])

    def _replace_index(self, removed_keys: Sequence[str], added_rows: Sequence[ListRow]) -> None:
        for key in removed_keys:
            self.rows_by_key.pop(key, None)
            self._changed_keys.add(key)
        for row in added_rows:
            if row.key:
                self.rows_by_key.setdefault(row.key, []).append(row)
                self._changed_keys.add(row.key)

    def _read_file_version(self) -> tuple[int, int, int]:
        file_status = self._path.stat()
        return file_status.st_ino, file_status.st_mtime_ns, file_status.st_size


def stage_file(path: Path, content: bytes) -> None:
    """Write `content` to disk under a temporary name, from which `commit_file` moves it to `path`."""
    _get_staging_path(path).write_bytes(content)
    sync_path(_get_staging_path(path))


def commit_file(path: Path) -> None:
    """Atomically replace `path` with the content that `stage_file` wrote for it."""
    _get_staging_path(path).replace(path)
    sync_path(path.parent)


def sync_path(path: Path) -> None:
    """Block until the file or directory `path` is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _get_staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")
