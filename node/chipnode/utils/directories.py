"""The default directory for persistent state, and locks that keep a directory to one process."""

import fcntl
import os
from pathlib import Path


def get_state_root() -> Path:
    """Return chipnode's directory under `$XDG_STATE_HOME`, which may not exist yet."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "chipnode"


def lock_directory(directory: Path, *, blocking: bool = False) -> int:
    """Take an exclusive lock on a directory.

    Args:
        directory: An existing directory.
        blocking: Whether to wait for another process to release it.

    Returns:
        A file descriptor. Closing it releases the lock.

    Raises:
        BlockingIOError: Another process holds the lock, and `blocking` is false.
        OSError: `directory` cannot be opened.
    """
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
