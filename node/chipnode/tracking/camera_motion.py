"""Estimation of the camera's pan and tilt by phase correlation."""

from collections.abc import Sequence

import cv2
import numpy as np

from chipnode.imaging.arrays import ImageArray
from chipnode.tracking.kalman import FloatBox, Point
from chipnode.tracking.template import to_finite_float32

_THUMBNAIL_SIDE = 72
"""Frames are reduced to about the area of a square of this side, so the cost does not depend on their size."""
_MIN_THUMBNAIL_SIDE = 8
_MIN_RESPONSE = 0.25
"""A lower correlation peak is noise, as in a clear sky, and the camera is assumed to be stationary."""
_REFRESH_RESPONSE = 0.6
_REFRESH_SHIFT = 0.05
"""Frames are compared with a reference frame, so that errors do not accumulate.

It is replaced when the peak is below `_REFRESH_RESPONSE`, or the shift exceeds `_REFRESH_SHIFT` of the frame.
"""
_MIN_SHIFT = 0.1
"""A smaller change of the estimate, in thumbnail pixels, is noise."""
_HIGH_PASS_KERNEL = 5, 5
_MASK_MARGIN = 2
"""The margin around a masked box, in thumbnail pixels: the high-pass filter spreads an object this far."""
_EPSILON = 1e-12


class CameraMotionEstimator:
    """An estimator of the scene's translation in a sequence of frames of one `shape`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.offset: Point = 0.0, 0.0
        """The x and y of the scene's translation since the first frame, in pixels."""
        height, width = shape
        factor = max((height * width) ** 0.5 / _THUMBNAIL_SIDE, 1)
        self._width, self._height = (
            2 * cv2.getOptimalDFTSize(max(round(side / factor), _MIN_THUMBNAIL_SIDE) // 2) for side in (width, height)
        )
        self._pixel_size = width / self._width, height / self._height
        self._window = np.sqrt(cv2.createHanningWindow((self._width, self._height), cv2.CV_32F))
        self._reference_spectrum: ImageArray | None = None
        self._reference_offset = self.offset

    def update(self, frame: ImageArray, object_xywh: Sequence[FloatBox]) -> None:
        """Update `offset` from the next frame.

        Args:
            frame: The frame.
            object_xywh: The boxes of objects that may move independently, which are masked.
        """
        spectrum = self._compute_spectrum(frame, object_xywh)
        if self._reference_spectrum is not None:
            cross_spectrum = cv2.mulSpectrums(spectrum, self._reference_spectrum, 0, conjB=True)
            response, dx, dy = _find_peak(cv2.idft(cross_spectrum, flags=cv2.DFT_REAL_OUTPUT))
            if response > _MIN_RESPONSE:
                pixel_width, pixel_height = self._pixel_size
                x = self._reference_offset[0] + pixel_width * dx
                y = self._reference_offset[1] + pixel_height * dy
                if max(abs(x - self.offset[0]) / pixel_width, abs(y - self.offset[1]) / pixel_height) > _MIN_SHIFT:
                    self.offset = x, y
                if response > _REFRESH_RESPONSE and max(abs(dx) / self._width, abs(dy) / self._height) < _REFRESH_SHIFT:
                    return
        self._reference_spectrum = spectrum
        self._reference_offset = self.offset

    def _compute_spectrum(self, frame: ImageArray, object_xywh: Sequence[FloatBox]) -> ImageArray:
        """Return the spectrum of the frame's background texture, normalized so that its autocorrelation peak is 1."""
        if frame.dtype not in (np.uint8, np.uint16):
            frame = to_finite_float32(frame)
        # Two bilinear steps average 16 pixels, at a fraction of the cost of area interpolation.
        thumbnail: ImageArray = cv2.resize(frame, (2 * self._width, 2 * self._height))
        thumbnail = cv2.resize(thumbnail.astype(np.float32), (self._width, self._height))
        thumbnail = cv2.subtract(thumbnail, cv2.blur(thumbnail, _HIGH_PASS_KERNEL))
        pixel_width, pixel_height = self._pixel_size
        for left, top, width, height in object_xywh:
            thumbnail[_to_mask_slice(top, height, pixel_height), _to_mask_slice(left, width, pixel_width)] = 0
        thumbnail *= self._window
        spectrum: ImageArray = cv2.dft(thumbnail, flags=cv2.DFT_COMPLEX_OUTPUT)
        # Partial whitening sharpens the peak without raising the noise to the level of the scene.
        coefficients = spectrum.view(np.complex64)
        magnitudes = np.abs(coefficients) + _EPSILON
        coefficients *= 1 / np.sqrt(magnitudes * magnitudes.sum())
        return spectrum


def _to_mask_slice(start: float, length: float, pixel_size: float) -> slice:
    """Return the thumbnail pixels that mask an interval of the frame, along an axis with this `pixel_size`."""
    stop = int((start + length) / pixel_size) + _MASK_MARGIN + 1
    return slice(max(int(start / pixel_size) - _MASK_MARGIN, 0), max(stop, 0))


def _find_peak(correlation: ImageArray) -> tuple[float, float, float]:
    """Return the maximum of a circular correlation, and its signed x and y with subpixel precision."""
    _, response, _, (column, row) = cv2.minMaxLoc(correlation)
    return response, _interpolate_peak(correlation[row], column), _interpolate_peak(correlation[:, column], row)


def _interpolate_peak(profile: ImageArray, index: int) -> float:
    length = len(profile)
    before: float = profile.item(index - 1)
    peak: float = profile.item(index)
    after: float = profile.item((index + 1) % length)
    fraction = (after - before) / (2 * (peak - min(before, after)) + _EPSILON)
    return (index + length // 2) % length - length // 2 + fraction
