"""Template matching: locating an object by normalized cross-correlation with its pixels in an earlier frame."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from chipnode.imaging.arrays import ImageArray

MIN_CORRELATION = 0.7
"""A correlation above this indicates the same object."""

_BOX_FRACTION = 0.7
"""The fraction of a box's width and height that its template covers. The rest is mostly background."""
_MIN_SIDE = 7
_MAX_SIDE = 24
"""A larger template is subsampled, so that matching costs the same for objects of any size."""


class Template:
    """The pixels at the centre of a box.

    Args:
        frame: The `[height, width]` pixels to copy them from, of any numeric type. NaN is nodata.
        x: The box's centre column.
        y: The box's centre row.
        width: The box's width.
        height: The box's height.
    """

    def __init__(self, frame: ImageArray, x: float, y: float, width: float, height: float) -> None:
        self._step = max(math.ceil(_BOX_FRACTION * max(width, height) / _MAX_SIDE), 1)
        self._column_count = max(round(_BOX_FRACTION * width / self._step), _MIN_SIDE)
        self._row_count = max(round(_BOX_FRACTION * height / self._step), _MIN_SIDE)
        self._center_dx = x - round(x - self._column_count * self._step / 2)
        self._center_dy = y - round(y - self._row_count * self._step / 2)
        pixels = self._crop(frame, round(x - self._center_dx), round(y - self._center_dy), 0)
        # Without the offset, the float32 sums of raw 16-bit counts would lose a faint object's contrast.
        self._offset = cv2.mean(pixels)[0]
        self._pixels = pixels - self._offset
        self._norm = cv2.norm(self._pixels)

    def locate(self, frame: ImageArray, x: float, y: float, radius: float) -> tuple[float, float, float]:
        """Search `frame` within `radius` pixels of (`x`, `y`).

        Returns:
            The highest correlation, from −1 to 1, and the x and y of the box's centre there.
        """
        # OpenCV gives a constant template a correlation of 1 at every position.
        if not self._norm:
            return 0.0, x, y
        margin = math.ceil(radius / self._step)
        left = round(x - self._center_dx) - margin * self._step
        top = round(y - self._center_dy) - margin * self._step
        region = self._crop(frame, left, top, margin)
        region -= self._offset
        if not margin:
            # A single position needs no FFT, which is most of the cost of `matchTemplate`.
            region -= cv2.mean(region)[0]
            norms = cv2.norm(region) * self._norm
            return float(np.vdot(region, self._pixels)) / (norms or 1), left + self._center_dx, top + self._center_dy
        _, correlation, _, (column, row) = cv2.minMaxLoc(cv2.matchTemplate(region, self._pixels, cv2.TM_CCOEFF_NORMED))
        return correlation, left + column * self._step + self._center_dx, top + row * self._step + self._center_dy

    def _crop(self, frame: ImageArray, left: int, top: int, margin: int) -> NDArray[np.float32]:
        """Copy a region `margin` samples larger than the template on each side, repeating the frame's edges."""
        right = left + (self._column_count + 2 * margin) * self._step
        bottom = top + (self._row_count + 2 * margin) * self._step
        if left >= 0 and top >= 0 and right <= frame.shape[1] and bottom <= frame.shape[0]:
            return to_finite_float32(frame[top : bottom : self._step, left : right : self._step])
        rows = frame.take(np.arange(top, bottom, self._step), axis=0, mode="clip")
        return to_finite_float32(rows.take(np.arange(left, right, self._step), axis=1, mode="clip"))


def to_finite_float32(pixels: ImageArray) -> NDArray[np.float32]:
    """Return a float32 copy of `pixels`, with the mean of the finite values in place of NaN and infinity."""
    result = pixels.astype(np.float32, order="C")
    if pixels.dtype.kind == "f" and not (is_finite := np.isfinite(result)).all():
        result[~is_finite] = result[is_finite].mean() if is_finite.any() else 0
    return result
