"""Background estimation for thermal chips. Images are float32 in [0, 1]."""

import cv2
import numpy as np

from chipnode.imaging.arrays import ImageArray

MAX_TILT = 0.12
"""The maximum slope of a horizon, in rows per column."""

MAX_BAND_FRACTION = 0.12
"""The maximum thickness of a horizontal band, such as glint or a shore, as a fraction of the chip's height."""

_STRIP_WIDTH_DIVISOR = 32
"""The background is sampled in left and right strips of the chip's width divided by this, at least 2 columns."""

_MIN_SIDE_DIFFERENCE = 0.15
"""A strip contains an object if it differs from the opposite strip by this much more than the shading does."""

_MIN_OBJECT_DEVIATION = 0.8
"""A border pixel belongs to the object if it differs from the border's median by more than this."""

_BACKGROUND_TOLERANCE = 0.1
"""The maximum difference between values of the same background."""

_UNIFORM_BORDER = (0.03, 0.95)
"""The tolerance around the median, and the fraction of a uniform border that must be within it."""
_UNIFORM_BORDER_IF_TOUCHED = (_BACKGROUND_TOLERANCE, 0.65)
"""The looser tolerance and fraction that apply if the object touches the border."""

_INSET_DIVISOR = 20
"""A band's thickness is measured at the chip's edge, and at an inset of its width divided by this."""
_MAX_THICKNESS_RATIO = 1.3
"""The maximum ratio of a band's thickness at the inset to that at the edge. An object's ratio is larger."""


def estimate_background(image: ImageArray) -> ImageArray:
    """Estimate the background at both ends of each row.

    Sky, shore and sea span the chip, so they appear at its left and right edges at about the same height.

    Args:
        image: A normalized chip `[h, w]`.

    Returns:
        The left and right background values, `[h, 2]`.
    """
    height, width = image.shape
    border = np.sort(np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]))
    middle = len(border) // 2
    border_median = (border[middle - 1] + border[middle]) / 2
    if _is_uniform_background(image, np.abs(border - border_median), border_median):
        return np.full((height, 2), border_median)

    strip_width = max(2, width // _STRIP_WIDTH_DIVISOR)
    side_means = cv2.hconcat(
        [cv2.reduce(strip, 1, cv2.REDUCE_AVG) for strip in (image[:, :strip_width], image[:, -strip_width:])]
    )
    tilt_kernel = np.ones((2 * round(MAX_TILT * width) + 1, 1), np.uint8)
    opposite = cv2.flip(side_means, 1)
    common_means = cv2.min(cv2.max(side_means, cv2.erode(opposite, tilt_kernel)), cv2.dilate(opposite, tilt_kernel))
    # A deviation on only one side that exceeds the shading is an object truncated by the border.
    shading = min(abs(left - right) for left, right in side_means[:: height - 1].tolist())
    return np.where(
        np.abs(side_means - border_median) > np.abs(common_means - border_median) + (shading + _MIN_SIDE_DIFFERENCE),
        common_means,
        side_means,
    )


def _is_uniform_background(image: ImageArray, border_deviations: ImageArray, border_median: float) -> bool:
    """Return `True` if the whole background equals `border_median`, given the border's absolute deviations."""
    height, width = image.shape
    # In a tight crop the object touches the border. Sky or sea would also fill two corners.
    corners = image[:: height - 1, :: width - 1]
    touches_border = (
        border_deviations.max() > _MIN_OBJECT_DEVIATION
        and np.abs(corners - border_median).min(axis=1).max() < _BACKGROUND_TOLERANCE
    )
    tolerance, min_fraction = _UNIFORM_BORDER_IF_TOUCHED if touches_border else _UNIFORM_BORDER
    if np.count_nonzero(border_deviations < tolerance) <= min_fraction * len(border_deviations):
        return False
    # An object that touches both sides is thicker at the inset, and a band is not.
    inset = max(1, width // _INSET_DIVISOR)
    thickness = (np.abs(image[:, [0, -1, inset, -1 - inset]] - border_median) > _BACKGROUND_TOLERANCE).sum(axis=0)
    edge_thickness = thickness[:2]
    inset_thickness = thickness[2:]
    return not np.all(
        (edge_thickness > 0)
        & (edge_thickness <= MAX_BAND_FRACTION * height)
        & (inset_thickness <= _MAX_THICKNESS_RATIO * edge_thickness + 1)
    )
