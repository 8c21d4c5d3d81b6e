"""The centre crop of a radar chip, without target localization."""

import numpy as np

from chipnode.imaging.arrays import FloatArray, ImageArray
from chipnode.recognition.views.base import SideLength, View


class Crop(View, frozen=True):
    """A view of the chip's central pixels, without normalization: `[n, size, size]`."""

    size: SideLength = 64
    """The side of the square crop, in pixels."""

    def __call__(self, stack: ImageArray) -> FloatArray:
        return crop_center(stack, self.size).astype(np.float32)


def crop_center(stack: ImageArray, size: int) -> ImageArray:
    """Return the central `size` × `size` pixels of each chip in `stack`. Smaller chips are padded by reflection."""
    _, height, width = stack.shape
    if min(height, width) < size:
        row_padding, column_padding = (max(size - side + 1, 0) // 2 for side in (height, width))
        stack = np.pad(stack, ((0, 0), (row_padding, row_padding), (column_padding, column_padding)), mode="symmetric")
    top, left = ((side - size) // 2 for side in stack.shape[1:])
    return stack[:, top : top + size, left : left + size]
