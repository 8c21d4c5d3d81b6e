"""Segmentation of the object in a thermal chip, invariant to the camera's polarity, gain and offset."""

import math
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from chipnode.imaging.arrays import ImageArray
from chipnode.recognition.views.thermal.background import MAX_BAND_FRACTION, estimate_background
from chipnode.recognition.views.thermal.bad_pixels import MAX_VALUE_RANGE, NEIGHBOUR_KERNEL, repair_bad_pixels
from chipnode.recognition.views.vector import MIN_SIDE, downscale_image

WORKING_SIDE = 256
"""The maximum side of a chip during segmentation, in pixels. Downscaling to it bounds the cost."""

MIN_SALIENCE = 2.5
"""The minimum salience of an object. The brightest patch of white noise has about 0.5.

The minimum doubles for an object truncated by the border: less of its background is visible, and smooth noise has its
extrema there.
"""

MAX_BAD_PIXEL_FRACTION = 0.02
"""Above this fraction of bad pixels, a cluster of them can be mistaken for a small object."""

MIN_GREY_LEVELS = 10
"""The minimum value range of an integer chip. JPEG turns faint noise into smooth blobs of a few grey levels."""

MAX_GAP_FRACTION = 0.12
"""The maximum gap within one object, as a fraction of its width."""

_MIN_CONTRAST = 1e-3
"""The minimum contrast of an object, as a fraction of the chip's range. Less is rounding error."""

_MIN_ROW_CONTRAST = 0.4
"""A row is indistinct if its background differs from the object by less than this fraction of its contrast."""

_OTSU_CLIP_LEVEL = 1.2
"""The normalized contrast is clipped to this before Otsu's method, which would otherwise select only an exhaust."""

_MIN_BLUR_NOISE = 0.025
"""A chip is blurred if its mean absolute deviation from the 3×3 median is at least this fraction of its range."""
_BLUR_PER_NOISE = 20
"""The sigma of the denoising blur, in pixels, as a multiple of the relative noise."""
_MAX_BLUR_SIGMA = 1.2
"""The maximum sigma of the denoising blur, in pixels."""

_CENTRE_SIGMA = 1 / 3
"""The sigma of the Gaussian centre weighting, as a fraction of the chip's side."""

_MIN_COMPONENT_RATIO = 0.1
"""A second connected component is discarded if its weight is below this fraction of the main component's."""

_CLUTTER_WEIGHT = 1.5
"""The weight of clutter in the denominator of the salience. It exceeds that of noise, as clutter forms blobs."""
_NOISE_WEIGHT = 0.8
_NOISE_FLOOR = 0.01
"""The constant term in the denominator of the salience, as a fraction of the chip's range."""


class Segmentation(NamedTuple):
    """The separation of a chip's main object from its background."""

    contrast: ImageArray
    """The normalized contrast, float32 `[h, w]`: about 0 on the background and 1 on the object."""
    silhouette: ImageArray
    """The object's mask, uint8 `[h, w]`: 1 on the object and 0 elsewhere."""
    is_salient: bool
    """Whether the object is distinguishable from the brightest patch of noise or clutter."""


def segment_target(chip: ImageArray, threshold: float | None = None) -> Segmentation | None:
    """Segment the main object of a chip.

    Args:
        chip: A finite single-band chip.
        threshold: The silhouette's threshold, as a fraction of the object's contrast. By default Otsu's is used.

    Returns:
        The segmentation, at no more than `WORKING_SIDE` pixels per side, or `None` if there is only background.
    """
    if min(chip.shape) < MIN_SIDE:
        return None
    [(repaired, bad_fraction)] = repair_bad_pixels([chip])
    normalized = downscale_image(repaired, WORKING_SIDE)
    low, high, _, _ = cv2.minMaxLoc(normalized)
    if not 1e-30 < high - low < MAX_VALUE_RANGE:
        return None
    normalized -= low
    normalized /= high - low
    image = _denoise_image(normalized)
    background = estimate_background(image)
    weights = _compute_centre_weights(image.shape)
    background_min = np.minimum(background[:, :1], background[:, 1:])
    background_max = np.maximum(background[:, :1], background[:, 1:])
    # Any value between a row's two background values counts as background, which removes a tilted horizon.
    contrast = image - np.minimum(np.maximum(image, background_min), background_max)
    magnitude = np.abs(contrast)
    weighted_contrast = contrast * weights
    polarity = 1 if np.vdot(weighted_contrast, magnitude) >= 0 else -1
    weighted_contrast *= polarity
    core_weights = _compute_mean_weights(_threshold_otsu(weighted_contrast))
    if (object_contrast := float(np.vdot(contrast, core_weights)) * polarity) < _MIN_CONTRAST:
        return None

    # Normalize per row: a ship's contrast against the sky may be smaller than against the sea, or inverted.
    object_mean = float(np.vdot(image, core_weights))
    min_contrast = _MIN_ROW_CONTRAST * object_contrast
    row_background = np.maximum(object_mean, background_min)
    row_contrast = object_mean - np.minimum(row_background, background_max)
    is_indistinct = np.abs(row_contrast) < min_contrast
    normalized_contrast = _close_low_contrast_bands(
        contrast / np.where(is_indistinct, min_contrast * polarity, row_contrast), is_indistinct
    )
    mask = (
        _threshold_otsu(normalized_contrast, _OTSU_CLIP_LEVEL)
        if threshold is None
        else (normalized_contrast > threshold).view(np.uint8)
    )
    if not cv2.hasNonZero(mask):
        return None
    silhouette = _select_main_component(mask, normalized_contrast, weights)
    residual = normalized - background @ _compute_blend_weights(image.shape[1])
    residual *= np.where(is_indistinct, polarity, np.sign(row_contrast))
    salience = _compute_salience(residual, magnitude, silhouette)
    is_faint = is_low_contrast(chip, low, high)
    area = cv2.countNonZero(silhouette)
    has_many_bad_pixels = bad_fraction > max(MAX_BAD_PIXEL_FRACTION, area / silhouette.size)
    is_truncated = cv2.countNonZero(silhouette[1:-1, 1:-1]) < area
    return Segmentation(
        normalized_contrast,
        silhouette,
        salience >= MIN_SALIENCE * (1 + is_truncated) and not (is_faint or has_many_bad_pixels),
    )


def is_low_contrast(chip: ImageArray, low: float, high: float) -> bool:
    """Return `True` if the integer `chip`, with repaired range `low` to `high`, has too few grey levels."""
    # A binary mask also has a small range, but its background is zero.
    return chip.dtype.kind == "u" and low > 0 and high - low < MIN_GREY_LEVELS


def _denoise_image(image: ImageArray) -> ImageArray:
    """Blur `image` with a sigma proportional to its noise, unless that is below `_MIN_BLUR_NOISE`."""
    noise = cv2.norm(image, cv2.medianBlur(image, 3), cv2.NORM_L1) / image.size
    if noise < _MIN_BLUR_NOISE:
        return image
    return cv2.GaussianBlur(image, (0, 0), min(_BLUR_PER_NOISE * noise, _MAX_BLUR_SIGMA), borderType=cv2.BORDER_REFLECT)


@lru_cache(maxsize=64)
def _compute_centre_weights(shape: tuple[int, ...]) -> ImageArray:
    """Return Gaussian weights of `shape` that favour the centre, where a chip's object usually is."""
    rows, columns = (cv2.getGaussianKernel(side, side * _CENTRE_SIGMA, cv2.CV_32F) for side in shape)
    weights: ImageArray = rows * columns.T
    return weights


@lru_cache(maxsize=WORKING_SIDE)
def _compute_blend_weights(width: int) -> ImageArray:
    """Return the interpolation weights of the left and right background for each column, `[2, width]`."""
    return np.linspace((1, 0), (0, 1), width, axis=1, dtype=np.float32)


def _close_low_contrast_bands(normalized_contrast: ImageArray, is_indistinct: ImageArray) -> ImageArray:
    """Fill in the object across thin bands of indistinct rows, if it is visible above and below them."""
    if not is_indistinct.any():
        return normalized_contrast
    kernel = np.ones((2 * round(MAX_BAND_FRACTION * len(normalized_contrast) / 2) + 1, 1), np.uint8)
    band = cv2.morphologyEx(is_indistinct.view(np.uint8), cv2.MORPH_TOPHAT, kernel)
    return np.where(band, cv2.morphologyEx(normalized_contrast, cv2.MORPH_CLOSE, kernel), normalized_contrast)


def _compute_mean_weights(mask: ImageArray) -> ImageArray:
    """Return weights whose dot product with an image is its mean in `mask`. A masked `cv2.mean` is much slower."""
    weights = mask.astype(np.float32)
    weights *= 1 / max(cv2.countNonZero(mask), 1)
    return weights


def _threshold_otsu(image: ImageArray, clip_level: float = math.inf) -> ImageArray:
    """Return a uint8 mask of the pixels above Otsu's threshold, after clipping them to between 0 and `clip_level`."""
    clipped = image.clip(0, clip_level)
    grey = cv2.convertScaleAbs(clipped, alpha=255 / max(cv2.minMaxLoc(clipped)[1], 1e-20))
    return cv2.threshold(grey, 0, 1, cv2.THRESH_OTSU)[1]


def _select_main_component(mask: ImageArray, contrast: ImageArray, weights: ImageArray) -> ImageArray:
    """Return the component of `mask` with the most weighted `contrast`, merged with the second across a narrow gap."""
    label_count, labels = cv2.connectedComponents(mask)
    if label_count <= 2:
        return mask
    component_weights = np.bincount(np.asarray(labels, np.int32).ravel(), (contrast * weights).ravel())[1:]
    second, first = component_weights.argsort()[-2:]
    main_mask: ImageArray = (labels == first + 1).view(np.uint8)
    if component_weights[second] < _MIN_COMPONENT_RATIO * component_weights[first]:
        return main_mask
    # An occluding post or a cold section of hull can split a ship into two components.
    second_mask = (labels == second + 1).view(np.uint8)
    kernel = np.ones((1, 2 * round(MAX_GAP_FRACTION * cv2.boundingRect(main_mask | second_mask)[2] / 2) + 1), np.uint8)

    def close_gaps(component: ImageArray) -> ImageArray:
        return cv2.morphologyEx(component, cv2.MORPH_CLOSE, kernel, borderValue=0)

    bridge = close_gaps(main_mask | second_mask) > (close_gaps(main_mask) | close_gaps(second_mask))
    return main_mask | second_mask | bridge if bridge.any() else main_mask


def _compute_salience(residual: ImageArray, contrast: ImageArray, silhouette: ImageArray) -> float:
    """Return the contrast of `silhouette`, divided by a weighted sum of the clutter and noise outside it."""
    background_weights = _compute_mean_weights(1 - cv2.dilate(silhouette, NEIGHBOUR_KERNEL))
    object_weights = _compute_mean_weights(silhouette)
    smoothed = cv2.blur(residual, (3, 3))
    detail = residual - smoothed
    detail -= np.vdot(detail, background_weights)
    noise = math.sqrt(np.vdot(detail * detail, background_weights))
    smoothed -= np.vdot(smoothed, background_weights)
    clutter = np.vdot(np.abs(smoothed), background_weights)
    # Near a tilted horizon the residual is large but `contrast` is not, so use the smaller of the two.
    object_contrast = min(np.vdot(smoothed, object_weights), np.vdot(contrast, object_weights))
    return float(object_contrast / (_CLUTTER_WEIGHT * clutter + _NOISE_WEIGHT * noise + _NOISE_FLOOR))
