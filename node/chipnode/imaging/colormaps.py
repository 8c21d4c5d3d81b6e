"""Greyscale conversion, including the inversion of false-colour colormaps."""

from functools import cache

import cv2
import numpy as np

from chipnode.imaging.arrays import FloatArray, ImageArray, IndexArray
from chipnode.utils.errors import ChipnodeError

_RAINBOW_COLORMAPS = (cv2.COLORMAP_JET, cv2.COLORMAP_TURBO, cv2.COLORMAP_RAINBOW, cv2.COLORMAP_HSV)
"""Colormaps with non-monotonic luminance. Others, such as Iron and Inferno, keep their order in greyscale."""

_SAMPLE_SIDE = 12
"""The side length of the pixel grid that is sampled to detect a colormap."""

_MAX_COLOUR_ERROR = 16
"""The maximum median distance, in 8-bit steps, from pixels to their colormap. It allows for JPEG compression."""

_MIN_CHROMA = 24
"""A pixel counts as coloured if its channels differ by at least this many 8-bit steps."""

_MIN_COLOURED_FRACTION = 0.75
"""The minimum fraction of coloured pixels in an image with a rainbow colormap."""

_HIGH_SATURATION = 200
"""The saturation, out of 255, above which a pixel counts towards `_MIN_SATURATED_FRACTION`."""
_MIN_SATURATED_FRACTION = 0.9
"""The fraction of highly saturated pixels above which an image is in false colour."""

_TABLE_BITS = 6
"""The bits per channel that index the inverse lookup table. Adjacent colormap entries are 4 steps apart."""


def to_grayscale(image: ImageArray) -> ImageArray:
    """Convert a colour image to greyscale, inverting a rainbow colormap if one is detected.

    Args:
        image: An array `[h, w, 3]` or `[h, w, 4]` in BGR order.

    Returns:
        An array `[h, w]` of luminance or of colormap indices.

    Raises:
        ChipnodeError: `image` has an unknown rainbow colormap.
    """
    return apply_inverse_colormap(image, detect_rainbow_colormap(image))


def apply_inverse_colormap(image: ImageArray, colormap: int | None) -> ImageArray:
    """Return the indices of the BGR `image` in the OpenCV `colormap`, or its luminance if that is `None`."""
    if colormap is not None:
        blue, green, red = (image[..., channel] >> (8 - _TABLE_BITS) for channel in range(3))
        values: ImageArray = _build_inverse_table(colormap)[blue, green, red]
        return values
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def detect_rainbow_colormap(image: ImageArray) -> int | None:
    """Return the OpenCV id of the rainbow colormap of `image`, or `None` if luminance is a valid conversion."""
    if image.dtype != np.uint8:
        return None
    sample = cv2.resize(image, (_SAMPLE_SIDE, _SAMPLE_SIDE), interpolation=cv2.INTER_NEAREST)[..., :3]
    colours = sample.reshape(-1, 3)
    if np.count_nonzero(np.ptp(colours, axis=1) >= _MIN_CHROMA) < _MIN_COLOURED_FRACTION * len(colours):
        return None
    errors = {colormap: _find_nearest_entries(colours, colormap)[1] for colormap in _RAINBOW_COLORMAPS}
    colormap = min(errors, key=lambda colormap: errors[colormap].mean())
    if np.median(errors[colormap]) <= _MAX_COLOUR_ERROR and errors[colormap].mean() <= 2 * _MAX_COLOUR_ERROR:
        return colormap
    saturation = cv2.cvtColor(sample, cv2.COLOR_BGR2HSV)[..., 1]
    if np.mean(saturation > _HIGH_SATURATION) > _MIN_SATURATED_FRACTION and len(set(colours.argmax(axis=1))) == 3:
        raise ChipnodeError("image has a rainbow palette that cannot be inverted; use raw counts or white-hot frames")
    return None


def _find_nearest_entries(colours: ImageArray, colormap: int) -> tuple[IndexArray, FloatArray]:
    """Return the index of the nearest entry of `colormap`, and the distance to it, for each of `colours`."""
    entries = _get_colormap_entries(colormap)
    colours = colours.astype(np.float32)
    relative_distances = colours @ (-2 * entries.T) + (entries**2).sum(axis=1)
    indices = relative_distances.argmin(axis=1)
    return indices, np.linalg.norm(colours - entries[indices], axis=1)


@cache
def _get_colormap_entries(colormap: int) -> FloatArray:
    return cv2.applyColorMap(np.arange(256, dtype=np.uint8), colormap).reshape(-1, 3).astype(np.float32)


@cache
def _build_inverse_table(colormap: int) -> ImageArray:
    """Build a lookup table from the high bits of blue, green and red to the nearest index in `colormap`."""
    side = 1 << _TABLE_BITS
    step = 1 << (8 - _TABLE_BITS)
    planes = np.indices((side,) * 3, np.uint8).reshape(3, side, -1).transpose(1, 2, 0) * step + step // 2
    return np.array([_find_nearest_entries(plane, colormap)[0] for plane in planes], np.uint8).reshape((side,) * 3)
