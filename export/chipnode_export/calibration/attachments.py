"""Storage of named arrays as an `.npz` attachment of a bundle."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chipnode.recognition.bundle import Bundle


def attach_arrays(bundle: Bundle, name: str, arrays: Mapping[str, Any]) -> Bundle:
    """Return a copy of `bundle` with `arrays` as its attachment `name`. A value of `None` is omitted."""
    np.savez(file := io.BytesIO(), **{key: array for key, array in arrays.items() if array is not None})
    return bundle.with_attachment(name, file.getvalue())


def load_arrays(bundle: Bundle, name: str) -> dict[str, NDArray[Any]] | None:
    """Return the arrays of the attachment `name`, or `None` if `bundle` has no such attachment."""
    if name not in bundle.attachments:
        return None
    with np.load(io.BytesIO(bundle.attachments[name])) as archive:
        return dict(archive)
