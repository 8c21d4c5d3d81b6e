"""A parser for the CSV lists of chips and of boxes, which accepts hand-written files and spreadsheet exports."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from chipnode.files.text import normalize_label, read_text, resolve_listed_path
from chipnode.utils.errors import ChipnodeError

_MAX_HEADER_LINES = 20
"""The number of lines searched for the header. Title lines may precede it."""

_SEPARATORS = ",;\t|"

_COLUMN_SYNONYMS = {
    "path": ("filename", "file_name", "file name", "filepath", "file_path", "file", "image", "image_path"),
    "label": ("class", "class_name", "class name", "category"),
    "track": ("track_id", "track id"),
}
"""Other tools' names for a column. They apply only to a header that lacks the column's own name."""


class TableRow(NamedTuple):
    """One row of a CSV list. It refers to the file `path`."""

    location: str
    """The list's path and the line number, for error messages."""
    path: Path
    label: str
    cells: dict[str, str]
    """Every cell, by lower-case column name."""
    group: str
    """Groups that differ only in letter case or Unicode form get their first spelling, so that they stay in one fold.
    """


class CsvTable:
    """A CSV list with a `path` column.

    Attributes:
        path: The list's file.
        separator: Whichever of comma, semicolon, tab and `|` yields a `path` column.
        columns: The lower-case column names, with synonyms resolved.
    """

    def __init__(self, path: Path) -> None:
        """Read the file `path` and parse its header.

        Raises:
            ChipnodeError: The file is unreadable, is not UTF-8, or has no `path` column.
        """
        self.path = path
        lines = io.StringIO(read_text(path)).readlines()
        header_index, self.separator, self._header = self._find_header(lines[:_MAX_HEADER_LINES])
        self.columns = _resolve_synonyms(self._header)
        self._rows = self._split_rows(lines[header_index + 1 :], header_index + 2)

    def iter_rows(self, *used_columns: str) -> Iterator[TableRow]:
        """Yield the rows below the header. The rows can be iterated only once.

        Args:
            *used_columns: The columns that the caller reads besides `path` and `label`. Each must be unique, and its
                cells must not contain a line break.

        Raises:
            ChipnodeError: A used column is duplicated, or a row is malformed.
        """
        if duplicates := [name for name in ("path", "label", *used_columns) if self.columns.count(name) > 1]:
            names = {name for name, column in zip(self._header, self.columns, strict=True) if column == duplicates[0]}
            raise ChipnodeError(
                f"{self.path} has two columns named `{'` or `'.join(sorted(names))}`; "
                f"keep one, and name it `{duplicates[0]}`"
            )
        # A list of boxes names each file many times, and building a `Path` costs as much as parsing the row.
        resolve_path = cache(partial(resolve_listed_path, self.path.parent))
        group_spellings: dict[str, str] = {}
        for line_number, row in self._rows:
            location = f"{self.path}, line {line_number}"
            if any(row[len(self.columns) :]):
                raise ChipnodeError(
                    f"{location}: {len(row)} cells, but the header has {len(self.columns)} columns; "
                    "quote any cell with a comma"
                )
            cells = dict(zip(self.columns, row, strict=False))
            self._check_line_breaks(cells, ("path", *used_columns), location)
            label = cells.get("label", "")
            if not cells.get("path"):
                if label:
                    raise ChipnodeError(f"{location}: the label {label!r} has no `path`; add it or remove the row")
            elif [cell.lower() for cell in row] != self._header:
                group = cells.get("group", "")
                group = group_spellings.setdefault(unicodedata.normalize("NFKC", group).casefold(), group)
                yield TableRow(
                    location, resolve_path(cells["path"]), normalize_label(unescape_cell(label), location), cells, group
                )

    def _find_header(self, lines: list[str]) -> tuple[int, str, list[str]]:
        """Return the header's line index, its separator, and its cells in lower case."""
        candidates = []
        for index, line in enumerate(lines):
            for separator in _SEPARATORS:
                cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
                header = [cell.strip().lower() for cell in cells]
                if "path" in (columns := _resolve_synonyms(header)):
                    # A title such as "Image" is a column's synonym too, so candidate headers are ranked.
                    rank = ("label" in columns, "path" in header, sum(map(bool, header)) > 1)
                    candidates.append((rank, (index, separator, header)))
        if not candidates:
            raise ChipnodeError(f"{self.path} has no header with a `path` column; start it with the line path,label")
        return max(candidates, key=lambda candidate: candidate[0])[1]

    def _split_rows(self, lines: list[str], first_line_number: int) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's first line number and its cells."""
        # Strict parsing detects an unclosed quote, but would also reject a space typed after a closing quote.
        padding = re.compile(rf'(?<=[^"]") +(?={re.escape(self.separator)}|$)')
        unpadded = (padding.sub("", line) if '" ' in line else line for line in lines)
        reader = csv.reader(unpadded, delimiter=self.separator, skipinitialspace=True, strict=True)
        line_number = first_line_number
        try:
            for row in reader:
                yield line_number, [cell.strip() for cell in row]
                line_number = first_line_number + reader.line_num
        except csv.Error as error:
            raise ChipnodeError(
                f'{self.path}, line {line_number}: invalid CSV ({error}); remove a stray ", or close the quoted cell'
            ) from None

    def _check_line_breaks(self, cells: dict[str, str], used_columns: tuple[str, ...], location: str) -> None:
        """Reject rows that two stray quotes have merged into one cell. A note may span several lines."""
        for column, cell in cells.items():
            if "\n" in cell and (column in used_columns or cell.count(self.separator) >= len(self.columns) - 1):
                raise ChipnodeError(
                    f'{location}: the quoted cell in column `{column}` spans several rows; remove the stray ", '
                    "or the line break"
                )


def _resolve_synonyms(header: list[str]) -> list[str]:
    renames = {synonym: name for name in _COLUMN_SYNONYMS.keys() - {*header} for synonym in _COLUMN_SYNONYMS[name]}
    return [renames.get(cell, cell) for cell in header]


_FORMULA = re.compile(r"'*[=+@-]")
"""The start of a spreadsheet formula. Leading apostrophes match too, which makes the escape reversible."""

_SIGNED_INTEGER = re.compile(r"[+-][0-9]+")


def escape_cell(text: str) -> str:
    """Escape `text` so that a spreadsheet does not evaluate it and `unescape_cell` restores it.

    Args:
        text: Any text. Control characters, which no label contains, are irreversibly replaced by backslash escapes.

    Returns:
        `text` between apostrophes if it has outer whitespace, after an apostrophe if it starts like a formula, and
        otherwise unchanged.
    """
    text = re.sub(r"[\x00-\x1f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)
    if _has_outer_whitespace(text):
        return f"'{text}'"
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_INTEGER.fullmatch(text) else text


def unescape_cell(cell: str) -> str:
    """Return the text that `escape_cell` wrote as `cell`. A cell that is not escaped is returned unchanged."""
    if cell.startswith("'") and cell.endswith("'") and _has_outer_whitespace(cell):
        return cell[1:-1]
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _has_outer_whitespace(text: str) -> bool:
    unquoted = text.strip("'")
    return unquoted != unquoted.strip()
