"""Validation of a command's output path."""

import os
from pathlib import Path

from chipnode.utils.errors import ChipnodeError


def prepare_output(path: Path, *inputs: Path) -> None:
    """Create the parent directory of `path` and check that it is writable, before any long computation.

    Args:
        path: The output file.
        *inputs: The command's input paths, which must not be overwritten.

    Raises:
        ChipnodeError: `path` is one of `inputs`, is a directory, or is in a read-only directory.
    """
    if path.resolve() in [source.resolve() for source in inputs if source.is_file()]:
        raise ChipnodeError(f"{path} is an input, and would be overwritten; choose another output path")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ChipnodeError(f"cannot write {path}; pass a file path in a writable directory")
