"""Result files: the base class of their writers, and their names."""

from itertools import count
from pathlib import Path
from typing import Self

from chipnode.utils.errors import translate_write_errors


class OutputFile:
    """A file that is created at once, flushed after each write, and closed as a context manager.

    Raises:
        ChipnodeError: From any method, if the file cannot be created or written.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_write_errors(self.path):
            self._file = path.open("wb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Complete and close the file. Further calls do nothing."""
        if not self._file.closed:
            with translate_write_errors(self.path), self._file:
                self._file.write(self._get_footer())

    def _get_footer(self) -> bytes:
        return b""

    def _write(self, data: bytes) -> None:
        with translate_write_errors(self.path):
            self._file.write(data)
            self._file.flush()


def reserve_file_name(stem: str, suffix: str, used_names: set[str]) -> str:
    """Return a file name that is not in `used_names`, and add it to them.

    Args:
        stem: The name's stem, which gains `-2`, `-3` and so on if necessary.
        suffix: The name's suffix, with its dot.
        used_names: The earlier names, case-folded, as some file systems ignore case.
    """
    candidates = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
    name = next(candidate for candidate in candidates if candidate.casefold() not in used_names)
    used_names.add(name.casefold())
    return name
