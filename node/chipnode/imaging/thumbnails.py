"""Contrast stretching and thumbnails, for displaying chips and frames."""

import cv2
import numpy as np

from chipnode.imaging.arrays import FloatArray, ImageArray
from chipnode.imaging.chips import amplitude, to_single_band
from chipnode.imaging.windowed import Raster

THUMBNAIL_SIDE = 96
"""The default length of a thumbnail's longer side, in pixels. It keeps objects distinguishable in about 5 kB."""
_MIN_OUTLIER_MARGIN = 0.1
"""The range that outliers keep on each side of the scene's range, as a fraction of that range."""
_MIN_RANGE_IN_NOISE = 16
"""Outliers extend the range of a featureless scene to this multiple of its median difference between neighbours."""
_NOISE_ROW_COUNT = 16


def stretch_contrast(image: ImageArray) -> ImageArray:
    """Convert an image to 8-bit greyscale with a contrast stretch that is robust to bad pixels.

    Percentile clipping is unsuitable, because a dead column has more pixels than a small target.

    Args:
        image: Any array that `to_chip` accepts. Non-finite pixels are replaced by the median.

    Returns:
        A uint8 array `[h, w]`.
    """
    pixels = np.ascontiguousarray(amplitude(to_single_band(image)))
    if pixels.dtype.kind == "f" and not (is_finite := np.isfinite(pixels)).all():
        pixels = np.where(is_finite, pixels, np.median(pixels[is_finite]) if is_finite.any() else 0)
    pixels = _clip_outliers(pixels)
    stretched = _normalize_to_uint8(pixels)
    # Gap compression requires a sort, and has no effect unless a gap spans a third of the output range.
    occupied_bins = np.flatnonzero(cv2.calcHist([stretched], [0], None, [256], [0, 256]))
    return (
        _normalize_to_uint8(_compress_histogram_gaps(pixels))
        if np.diff(occupied_bins).max(initial=0) >= 255 // 3
        else stretched
    )


def subsample(image: Raster, side: int = THUMBNAIL_SIDE) -> ImageArray:
    """Return a strided view of `image` with enough resolution for a thumbnail of `side` pixels."""
    step = max(1, max(image.shape[:2]) // (2 * side))
    return image[::step, ::step]


def make_thumbnail(image: ImageArray, side: int) -> ImageArray:
    """Return `image` contrast-stretched and at most `side` pixels long. The cost is independent of its size."""
    return shrink_image(stretch_contrast(subsample(image, side)), side)


def shrink_image(image: ImageArray, side: int) -> ImageArray:
    """Reduce the single-band `image` by averaging, if it is more than `side` pixels long."""
    if (scale := side / max(image.shape)) >= 1:
        return image
    size = [max(1, round(length * scale)) for length in reversed(image.shape)]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def encode_thumbnail(chip: ImageArray, side: int = THUMBNAIL_SIDE) -> bytes:
    """Encode `chip` as a contrast-stretched PNG that is at most `side` pixels long."""
    return cv2.imencode(".png", make_thumbnail(chip, side))[1].tobytes()


def _normalize_to_uint8(pixels: ImageArray) -> ImageArray:
    low, high, _, _ = cv2.minMaxLoc(pixels)
    gain = 255 / (high - low or 1)
    return cv2.convertScaleAbs(pixels, alpha=gain, beta=-low * gain)


def _clip_outliers(pixels: ImageArray) -> ImageArray:
    """Limit the range that single pixels, rows and columns take, by clipping near the extremes of the 2×2 blocks.

    A one-pixel object cannot be told from a bad pixel. So a margin remains, in which it stands out from the scene.
    """
    if min(pixels.shape) < 2:
        return pixels
    kernel = np.ones((2, 2), np.uint8)
    low = cv2.dilate(pixels, kernel)[1:, 1:].min()
    high = cv2.erode(pixels, kernel)[1:, 1:].max()
    if low >= high:
        return pixels
    span = float(high) - float(low)
    rows = pixels[:: len(pixels) // _NOISE_ROW_COUNT + 1].astype(np.float64)
    differences = np.abs(np.diff(rows))
    noise = float(np.median(differences))
    margin = max(span * _MIN_OUTLIER_MARGIN, noise * _MIN_RANGE_IN_NOISE - span)
    minimum, maximum, _, _ = cv2.minMaxLoc(pixels)
    bounds = np.array([max(float(low) - margin, minimum), min(float(high) + margin, maximum)]).astype(pixels.dtype)
    return pixels.clip(bounds[0], bounds[1])


def _compress_histogram_gaps(pixels: ImageArray) -> FloatArray:
    """Limit each of the histogram's two widest gaps to the span of the remaining values.

    The scene then keeps a third of the output range, even with both a dead and a saturated patch.
    """
    levels = np.unique(pixels).astype(np.float64)
    gaps = np.diff(levels)
    if len(gaps) <= 2:
        return np.searchsorted(levels, pixels).astype(np.float64)
    widest_indices = np.argpartition(gaps, -2)[-2:]
    remaining_span = np.delete(gaps, widest_indices).sum()
    # The only float64 copy is modified in place, because a scene's has over 100 MB.
    compressed = pixels.astype(np.float64)
    for index in sorted(widest_indices[gaps[widest_indices] > remaining_span], reverse=True):
        is_above = compressed > levels[index]
        np.subtract(compressed, gaps[index], out=compressed, where=is_above)
        np.add(compressed, remaining_span, out=compressed, where=is_above)
    return compressed


def compute_descriptor(image: ImageArray) -> FloatArray:
    """Flatten a thumbnail to zero mean and unit norm, so that the dot product of two is their correlation.

    A constant `image` gives a zero vector.
    """
    values = image.astype(np.float64).ravel()
    values -= values.mean()
    descriptor: FloatArray = values / (np.linalg.norm(values) or 1)
    return descriptor
