"""Exceptions for user errors and invalid input, as opposed to bugs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class ChipnodeError(ValueError):
    """A user error or an invalid input. Its message is one line that states the cause and the remedy."""


class TooLargeError(ChipnodeError):
    """The error for an image over the size limit. A decision gives it the reason `too_large`."""


_MODULE_BY_EXTRA = {
    "cluster": "distributed",
    "geo": "rasterio",
    "mat": "scipy",
    "mqtt": "paho",
    "sicd": "sarkit",
    "train": "onnx",
}


def is_extra_installed(extra: str) -> bool:
    """Return whether the optional dependency that pyproject.toml names `extra` is installed."""
    return find_spec(_MODULE_BY_EXTRA[extra]) is not None


def require_extra(extra: str, purpose: str) -> None:
    """Check that an optional dependency is installed.

    Args:
        extra: The name of the extra in pyproject.toml.
        purpose: The feature that needs it, for the error message.

    Raises:
        ChipnodeError: The extra is not installed. The message gives the install command.
    """
    if not is_extra_installed(extra):
        raise ChipnodeError(f'{purpose} needs the extra `{extra}`; in a clone, run: pip install ".[{extra}]"')


@contextmanager
def translate_write_errors(output: object) -> Iterator[None]:
    """Name `output` in any `OSError` of the block, as the error of a failed `write` or `close` names no file.

    Args:
        output: The path or stream that the block writes to.

    Raises:
        ChipnodeError: The block raised an `OSError`, other than `BrokenPipeError`.
    """
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ChipnodeError(f"cannot write {output}: {error.strerror}; free disk space or change the output") from None
