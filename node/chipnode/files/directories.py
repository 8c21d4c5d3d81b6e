"""Directory traversal for data sets."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from chipnode.utils.errors import ChipnodeError

SPLITS = {"test", "testing", "train", "training", "val", "valid", "validation"}
"""Directory names that denote a split of a data set, not a class."""

_IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
"""Prefixes of the names to skip: hidden files, and metadata from an archiver, a NAS or a file manager."""


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield every file under `directory` in name order, following symlinks and skipping hidden and system files.

    Raises:
        ChipnodeError: A directory cannot be listed.
    """
    for parent, subdirectories, names in os.walk(directory, onerror=_raise_listing_error, followlinks=True):
        parent_path = Path(parent)
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(_IGNORED_PREFIXES) and not _is_symlink_cycle(parent_path / name, directory)
        )
        yield from (parent_path / name for name in sorted(names) if not name.startswith(_IGNORED_PREFIXES))


def is_split_name(name: str) -> bool:
    """Return whether a directory's name denotes a split, also as COCO's `val2017` or CVAT's `obj_train_data`."""
    return re.sub(r"^obj_|_data$|\d{4}$", "", name.lower()) in SPLITS


def _raise_listing_error(error: OSError) -> None:
    """Raise for an unreadable directory. By default, `os.walk` would skip it and silently drop a class."""
    raise ChipnodeError(f"cannot list {error.filename}: {error.strerror}; repair or remove it")


def _is_symlink_cycle(path: Path, root: Path) -> bool:
    """Return whether `path` is a symlink whose target contains a directory on the walk from `root` to `path`."""
    if not path.is_symlink():
        return False
    target = path.resolve()
    return any((root / parent).resolve().is_relative_to(target) for parent in path.relative_to(root).parents)
