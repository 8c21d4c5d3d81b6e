"""Windows of an uncompressed array in a file."""

import os
from typing import Any, BinaryIO

import numpy as np

from chipnode.imaging.arrays import ImageArray


def read_raw_window(
    file: BinaryIO, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], rows: slice, columns: slice
) -> ImageArray:
    """Read a window of a row-major array.

    A memory map would be simpler, but a file that shrinks or a network share that fails would then kill the process.

    Args:
        file: A file with a descriptor. Its position is not used.
        offset: The position of the array's first byte.
        shape: The array's shape, `[h, w]` or `[h, w, bands]`.
        dtype: The stored type, with its byte order.
        rows: The rows, with a start and a stop.
        columns: The columns, likewise.

    Returns:
        The window, in native byte order.

    Raises:
        EOFError: The file ends before the window does.
    """
    window = np.empty((rows.stop - rows.start, columns.stop - columns.start, *shape[2:]), dtype)
    pixel_bytes = window[0, 0].nbytes
    for row, buffer in enumerate(window.reshape(len(window), -1).view(np.uint8), start=rows.start):
        position = offset + (row * shape[1] + columns.start) * pixel_bytes
        if os.preadv(file.fileno(), [buffer], position) < len(buffer):
            raise EOFError(f"the file ends in row {row}")
    return window.astype(dtype.newbyteorder("="), copy=False)
