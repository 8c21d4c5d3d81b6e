"""Text in users' files: reading it, and converting its paths and labels."""

import os
import re
import unicodedata
from pathlib import Path

from chipnode.utils.errors import ChipnodeError


def read_text(path: Path) -> str:
    """Return the text of the UTF-8 file `path`, without any byte order mark.

    Raises:
        ChipnodeError: The file is unreadable or is not UTF-8.
    """
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ChipnodeError(f"{path} is not a list in UTF-8 ({error}); save it as CSV UTF-8, or as UTF-8") from None
    except OSError as error:
        raise ChipnodeError(f"cannot read {path}: {error.strerror}") from None


def resolve_listed_path(directory: Path, name: str) -> Path:
    """Return the path of `name` relative to `directory`, expanding `~` and accepting Windows separators."""
    # Path.expanduser would fail on a file named ~1.png.
    return directory / os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111


def normalize_label(label: str, location: str | Path) -> str:
    """Return `label` in Unicode form NFC. macOS stores file names with decomposed accents.

    Args:
        label: A class label.
        location: The label's source, for the error message.

    Raises:
        ChipnodeError: `label` contains a control character.
    """
    if re.search(r"[\x00-\x1f]", label):
        raise ChipnodeError(f"{location}: the label {label!r} contains a control character; remove it")
    return unicodedata.normalize("NFC", label)


def path_to_text(name: str | Path) -> str:
    """Return `name` as valid Unicode, for JSON or HTML. Undecodable bytes become U+FFFD."""
    return os.fsencode(name).decode(errors="replace")
