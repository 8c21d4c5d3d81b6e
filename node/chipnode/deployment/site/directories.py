"""A site's private directory, which holds its ipc sockets."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chipnode.utils.directories import lock_directory
from chipnode.utils.errors import ChipnodeError

_MAX_PARENT_PATH_BYTES = 60
"""A longer `$TMPDIR` is not used, because the path of a Unix socket is limited to 107 bytes."""


def compute_site_id(site_path: Path) -> str:
    """Return an id that differs between site files, and is the same in every run of the file at `site_path`."""
    return hashlib.sha256(os.fsencode(site_path.absolute().parent.resolve() / site_path.name)).hexdigest()[:12]


@contextmanager
def lock_runtime_directory(site_path: Path) -> Iterator[Path]:
    """Create and lock a site's runtime directory, and delete it on exit.

    Its path is the same in every run, because the alerts journal identifies a node by its endpoint.

    Args:
        site_path: The site file.

    Yields:
        An empty directory that only this user can access.

    Raises:
        ChipnodeError: The site is already running, or the directory exists and is not private.
    """
    is_short = len(tempfile.gettempdirb()) <= _MAX_PARENT_PATH_BYTES
    directory = (
        Path(tempfile.gettempdir() if is_short else "/tmp") / f"chipnode-{os.geteuid()}-{compute_site_id(site_path)}"
    )
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise ChipnodeError(f"other users can access {directory}; delete it, or set TMPDIR to another directory")
    try:
        descriptor = lock_directory(directory)
    except BlockingIOError:
        raise ChipnodeError(f"{site_path} is already running; stop that `chipnode run` first") from None
    try:
        # A run that was killed leaves its files.
        for path in directory.iterdir():
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        os.close(descriptor)
