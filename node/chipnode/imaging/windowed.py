"""`WindowedImage`, an image that is too large for memory and is read one window at a time; and pixel masks."""

import math
from collections.abc import Callable

import numpy as np

from chipnode.imaging.arrays import BoolArray, ImageArray
from chipnode.utils.errors import ChipnodeError

BLOCK_PIXELS = 1 << 22
"""The approximate number of pixels that a pass over a whole image holds at once."""

type WindowReader = Callable[[slice, slice], ImageArray]
"""A function from rows and columns, as non-empty slices within the image and without a step, to their pixels."""

type Raster = ImageArray | WindowedImage
"""A frame or a scene. `raster[rows, columns]` gives an array for any two slices."""


class WindowReadError(ChipnodeError):
    """A part of a `WindowedImage` cannot be decoded."""


class WindowedImage:
    """A read-only image with an array's `shape`, `ndim`, `size` and `dtype`. Slicing it reads the pixels.

    Args:
        height: The number of rows.
        width: The number of columns.
        read_window: The source of the pixels. Its results may be masked arrays.

    Raises:
        WindowReadError: The first pixel, which gives the dtype and the band count, cannot be decoded.
    """

    def __init__(self, height: int, width: int, read_window: WindowReader) -> None:
        self._read_window = read_window
        first_pixel = self._read(range(1), range(1))
        self.shape: tuple[int, ...] = (height, width, *first_pixel.shape[2:])
        self.dtype = first_pixel.dtype
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)

    def __getitem__(self, key: tuple[slice, slice]) -> ImageArray:
        """Read the rows and columns of `key`, whose steps must be positive.

        Raises:
            WindowReadError: The file is corrupt or unreadable there.
        """
        rows = range(self.shape[0])[key[0]]
        columns = range(self.shape[1])[key[1]]
        if not (rows and columns):
            return np.empty((len(rows), len(columns), *self.shape[2:]), self.dtype)
        if rows.step == columns.step == 1:
            return self._read(rows, columns)
        row_count = max(BLOCK_PIXELS // (len(columns) * columns.step * rows.step), 1)
        blocks = [
            self._read(rows[start : start + row_count], columns)[:: rows.step, :: columns.step].copy()
            for start in range(0, len(rows), row_count)
        ]
        return np.ma.concatenate(blocks) if any(map(np.ma.is_masked, blocks)) else np.concatenate(blocks)

    def _read(self, rows: range, columns: range) -> ImageArray:
        try:
            return self._read_window(slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1))
        except ChipnodeError:
            raise
        except Exception as error:  # Corrupt data can make a codec raise any exception.
            raise WindowReadError(f"the file is corrupt in rows {rows[0]} to {rows[-1]} ({error!r})") from None


def mask_pixels(image: ImageArray, is_masked: BoolArray) -> ImageArray:
    """Return `image` with the pixels of `is_masked`, `[h, w]`, masked in every band, besides any that already are."""
    if not is_masked.any():
        return image
    return np.ma.masked_array(image, np.broadcast_to(is_masked.T, image.shape[::-1]).T)


def convert_mask_to_nan(image: ImageArray) -> ImageArray:
    """Return `image` as a plain array. If any pixel is masked, it is a floating-point copy with NaN there."""
    if not np.ma.is_masked(image):
        return np.asarray(image)
    return np.ma.filled(image.astype(np.result_type(image.dtype, np.float32)), np.nan)
