"""Atomic changes to the labels in a review's output directory, with conflict detection and undo."""

import hashlib
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from chipnode.files.text import normalize_label, read_text
from chipnode.protocol.validation import MAX_NAME_LENGTH
from chipnode.recognition.bundle import Modality
from chipnode.recognition.decision import FRAME_KEY, OTHER_KEY
from chipnode.recording.entry import RecordedChip
from chipnode.recording.extraction import CHIP_LIST_NAME, format_cell, save_chip
from chipnode.utils.directories import lock_directory
from chipnode.utils.errors import ChipnodeError
from chipnode.web.review.saved_lists import LabelKind, ListRow, SavedList, commit_file, stage_file, sync_path

UNKNOWN_LIST_NAME = "unknown.csv"
_LIST_NAMES: dict[LabelKind, str] = {"class": CHIP_LIST_NAME, "never": UNKNOWN_LIST_NAME, "skip": "skipped.txt"}
_PENDING_FILE_NAME = ".pending"
"""While a card moves between lists, this file holds its key and the kinds of the lists that it stays in."""
_REMOVED_DIRECTORY_NAME = ".removed"
"""The chip files that no list refers to any more. They are kept for undo, until the next start."""


class DirectoryLockedError(ChipnodeError):
    """Another process has locked the review's output directory."""


class LabelConflictError(ChipnodeError):
    """A card's rows on disk differ from those that a change was based on."""


class CardLabel(Struct, frozen=True):
    """A label for a card. `name` is the class, if `kind` is "class"."""

    kind: LabelKind
    name: str = ""


class _UndoRecord(NamedTuple):
    key: str
    previous_rows: list[ListRow]
    version: str
    """The card's version after the change."""


class LabelStore:
    """The card labels in a review's output directory. A change is either on disk when its call returns, or not made.

    A method that changes a card takes the `version` that the caller last read, from `compute_version`. It raises
    `LabelConflictError` if the card has changed since, and `OSError` if the directory cannot be written.

    Args:
        directory: Created if it is missing, and locked until the process exits.

    Raises:
        DirectoryLockedError: Another review has locked `directory`.
        ChipnodeError: `directory` is not a writable directory, or one of its lists is malformed.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._removed_directory = directory / _REMOVED_DIRECTORY_NAME
        self._changed_keys: set[str] = set()
        self._lists = {
            kind: SavedList(directory / name, kind, self._changed_keys) for kind, name in _LIST_NAMES.items()
        }
        self._undo_records: dict[str, _UndoRecord] = {}
        try:
            directory.mkdir(parents=True, exist_ok=True)
            lock_directory(directory)  # It is held until the process exits.
            self._finish_interrupted_move()
            shutil.rmtree(self._removed_directory, ignore_errors=True)
            self._refresh_lists()
        except BlockingIOError:
            raise DirectoryLockedError(
                f"another `chipnode review` is writing to {directory}; stop it, or pass a different --out"
            ) from None
        except OSError as error:
            cause = "it is a file" if directory.is_file() else error.strerror
            raise ChipnodeError(
                f"cannot save labels in --out {directory}: {cause}; pass a writable directory"
            ) from None

    def read_keys(self) -> set[str]:
        """Return the keys of the cards that have rows on disk now."""
        self._refresh_lists()
        return set[str]().union(*(saved_list.rows_by_key for saved_list in self._lists.values()))

    def read_card(self, key: str) -> list[ListRow]:
        """Return the rows of the card `key` that are on disk now."""
        self._refresh_lists()
        return self._get_rows(key)

    def drain_changed_cards(self) -> dict[str, list[ListRow]]:
        """Return the rows, by key, of each card that may have changed since the last call. The first returns all.

        A card that is no longer saved has no rows.
        """
        self._refresh_lists()
        rows_by_key = {key: self._get_rows(key) for key in self._changed_keys}
        self._changed_keys.clear()
        return rows_by_key

    def read_keys_by_chip_id(self) -> dict[str, str]:
        """Return the key of each saved chip's card."""
        rows = (row for saved_list in self._lists.values() for row in saved_list.read_rows())
        return {row.chip_id: row.key for row in rows if row.key and row.chip_id}

    def change_card(
        self,
        key: str,
        version: str,
        label: CardLabel | None,
        chip_ids: Collection[str],
        read_chip: Callable[[str], RecordedChip],
        modality: Modality | None = None,
    ) -> str:
        """Set a card's label and its saved chips. The rows of chips that stay saved keep their other cells.

        Args:
            key: The card's key.
            version: The version that the change is based on.
            label: The new label, or `None` to keep the label of each saved chip.
            chip_ids: The chips to save. They are ignored for a skip.
            read_chip: Returns a chip that is not saved yet, by its id.
            modality: The card's modality, if it is known.

        Returns:
            A token for `undo_change`.

        Raises:
            ChipnodeError: The class name is invalid, `chip_ids` is empty, or a new chip has no single label.
        """
        previous_rows = self._read_unchanged_card(key, version)
        if label and label.kind == "skip":
            return self._apply_change(key, previous_rows, [ListRow("skip", key, "", "", {})])
        if not chip_ids:
            raise ChipnodeError("a label needs at least one chip; include one, or skip or clear the card")
        rows = [row for row in previous_rows if row.chip_id in chip_ids and row.kind != "skip"]
        if label:
            label = CardLabel(label.kind, parse_class_name(label.name) if label.kind == "class" else "")
            rows = [_relabel_row(row, label, modality) for row in rows]
        saved_ids = {row.chip_id for row in rows}
        new_chips = {chip_id: read_chip(chip_id) for chip_id in chip_ids if chip_id not in saved_ids}
        try:
            for chip_id, chip in new_chips.items():
                label = label or get_common_label(previous_rows)
                if label is None or label.kind == "skip":
                    raise ChipnodeError("this card's chips have no common label for the new chip; label the card first")
                cells = save_chip(chip, self.directory, f"{key}-{chip_id}", modality) | {"group": key}
                sync_path(self.directory / cells["path"])
                rows.append(_relabel_row(ListRow(label.kind, key, chip_id, "", cells), label, modality))
            return self._apply_change(key, previous_rows, rows)
        except OSError:
            with suppress(OSError):
                for chip_id in new_chips.keys() - {row.chip_id for row in self.read_card(key)}:
                    for path in self.directory.glob(f"{key}-{chip_id}-*"):
                        path.unlink()
            raise

    def clear_card(self, key: str, version: str) -> str:
        """Remove the label and the saved chips of the card `key`, and return a token for `undo_change`."""
        return self._apply_change(key, self._read_unchanged_card(key, version), [])

    def undo_change(self, key: str, token: str) -> None:
        """Restore the rows and chip files that the card `key` had before the change that returned `token`.

        Raises:
            LabelConflictError: The card has changed since, or `token` is from an earlier run.
        """
        record = self._undo_records.get(token)
        if record is None or record.key != key:
            raise LabelConflictError("this change was made before `chipnode review` restarted, and cannot be undone")
        current_rows = self._read_unchanged_card(key, record.version)
        for name in _get_file_names(record.previous_rows) - _get_file_names(current_rows):
            with suppress(FileNotFoundError):
                (self._removed_directory / name).replace(self.directory / name)
        self._replace_rows(key, current_rows, record.previous_rows)
        del self._undo_records[token]

    def rename_class(self, name: str, new_name: str, is_selected: Callable[[ListRow], bool]) -> None:
        """Give the label `new_name` to the rows that have the label `name` and for which `is_selected` is true."""
        chip_list = self._lists["class"]
        label = CardLabel("class", new_name)
        rows = chip_list.read_rows()
        chip_list.stage_rows(
            [_relabel_row(row, label) if row.label == name and is_selected(row) else row for row in rows]
        )
        chip_list.commit_rows()

    def _refresh_lists(self) -> None:
        for saved_list in self._lists.values():
            saved_list.refresh()

    def _get_rows(self, key: str) -> list[ListRow]:
        return [row for saved_list in self._lists.values() for row in saved_list.rows_by_key.get(key, ())]

    def _read_unchanged_card(self, key: str, version: str) -> list[ListRow]:
        self._finish_interrupted_move()
        if compute_version(rows := self.read_card(key)) != version:
            raise LabelConflictError("this card was changed in another tab or in its list; it now shows what is saved")
        return rows

    def _apply_change(self, key: str, previous_rows: list[ListRow], rows: list[ListRow]) -> str:
        self._replace_rows(key, previous_rows, rows)
        token = secrets.token_hex(8)
        self._undo_records[token] = _UndoRecord(key, previous_rows, compute_version(rows))
        return token

    def _replace_rows(self, key: str, previous_rows: Sequence[ListRow], rows: Sequence[ListRow]) -> None:
        """Replace a card's rows in all the lists.

        Every file is staged before any is renamed, so a full disk changes nothing. The lists that gain rows are renamed
        first, so a kill leaves the card in both lists rather than in neither, and `_finish_interrupted_move` can
        remove the old rows.
        """
        target_kinds = dict.fromkeys(row.kind for row in rows)
        changed_kinds = target_kinds | dict.fromkeys(row.kind for row in previous_rows)
        for kind in changed_kinds:
            self._lists[kind].stage_card(key, [row for row in rows if row.kind == kind])
        pending_path = self.directory / _PENDING_FILE_NAME
        if target_kinds and len(changed_kinds) > len(target_kinds):
            stage_file(pending_path, " ".join([key, *target_kinds]).encode())
            commit_file(pending_path)
        for kind in changed_kinds:
            self._lists[kind].commit_rows()
        pending_path.unlink(missing_ok=True)
        for name in _get_file_names(previous_rows) - _get_file_names(rows):
            # The change is saved by now. A file that cannot be moved is harmless, as no list refers to it.
            with suppress(OSError):
                self._removed_directory.mkdir(exist_ok=True)
                (self.directory / name).replace(self._removed_directory / name)

    def _finish_interrupted_move(self) -> None:
        """If a card was left in both its old and its new list, remove it from the old one."""
        pending_path = self.directory / _PENDING_FILE_NAME
        if pending_path.exists():
            key, *target_kinds = read_text(pending_path).split()
            rows = self.read_card(key)
            if new_rows := [row for row in rows if row.kind in target_kinds]:
                self._replace_rows(key, rows, new_rows)
            pending_path.unlink(missing_ok=True)


def compute_version(rows: Iterable[ListRow]) -> str:
    """Return a hash of a card's `rows`, which changes with any of their cells. It is empty if there are no rows."""
    lines = sorted(repr((row.kind, sorted(cell for cell in row.cells.items() if cell[1]))) for row in rows)
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:16] if lines else ""


def get_common_label(rows: Iterable[ListRow]) -> CardLabel | None:
    """Return the label that all `rows` have, or `None` if there are no rows or their labels differ."""
    labels = {CardLabel(row.kind, row.label) for row in rows}
    return labels.pop() if len(labels) == 1 else None


def parse_class_name(text: str) -> str:
    """Return `text` as a class name, in Unicode form NFC and without outer whitespace.

    Raises:
        ChipnodeError: The name is empty, too long or reserved, or has an invisible character.
    """
    name = normalize_label(text.strip(), "the new class")
    # Unicode spaces and joiners are valid in a name, but `isprintable` rejects them.
    visible_text = re.sub(r"[\s\u200c\u200d]", "", name)
    if (
        not visible_text
        or not visible_text.isprintable()
        or len(name) > MAX_NAME_LENGTH
        or name in (OTHER_KEY, FRAME_KEY)
    ):
        raise ChipnodeError(f"{name[:40]!r} is not a valid class name; use 1 to {MAX_NAME_LENGTH} visible characters")
    return name


def _relabel_row(row: ListRow, label: CardLabel, modality: Modality | None = None) -> ListRow:
    cells = row.cells | {"label": format_cell(label.name), "modality": row.cells.get("modality") or modality or ""}
    return row._replace(kind=label.kind, label=label.name, cells=cells)


def _get_file_names(rows: Iterable[ListRow]) -> set[str]:
    return {row.cells["path"] for row in rows if row.kind != "skip"}
