"""The order of the classes in the palette, which is stored so that a class keeps its keyboard shortcut."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from chipnode.recognition.bundle import Modality
from chipnode.web.review.saved_lists import commit_file, stage_file

_FILE_NAME = ".palette.json"


class ClassOrder:
    """An append-only list of class names for each modality, in a review's output `directory`.

    The file holds no labels, so a failure to read or write it only resets the shortcuts at the next start.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / _FILE_NAME
        self._names_by_modality: dict[str, list[str]] = {}
        with suppress(OSError, msgspec.MsgspecError):
            self._names_by_modality = msgspec.json.decode(self._path.read_bytes(), type=dict[str, list[str]])

    def add_classes(self, modality: Modality | None, names: Iterable[str]) -> list[str]:
        """Append those of `names` that are new to the classes of `modality`, and return all its classes in order."""
        known_names = self._names_by_modality.get(modality or "", [])
        return self._save_names(modality, [*dict.fromkeys([*known_names, *names])])

    def rename_class(self, modality: Modality | None, name: str, new_name: str) -> None:
        """Give the index of the class `name` to `new_name`, unless that has one."""
        names = self._names_by_modality.get(modality or "", [])
        if new_name not in names:
            self._save_names(modality, [new_name if known_name == name else known_name for known_name in names])

    def _save_names(self, modality: Modality | None, names: list[str]) -> list[str]:
        if names != self._names_by_modality.get(modality or "", []):
            self._names_by_modality[modality or ""] = names
            with suppress(OSError):
                stage_file(self._path, msgspec.json.encode(self._names_by_modality))
                commit_file(self._path)
        return names
