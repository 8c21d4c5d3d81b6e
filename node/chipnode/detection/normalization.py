"""Conversion of any supported image to the input of the convolutional detector, for training and inference alike."""

import cv2
import numpy as np
from numpy.typing import NDArray

from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import combine_bands
from chipnode.imaging.nodata import FULL_SCALE, MAX_AMPLITUDE, find_saturated_objects
from chipnode.recognition.bundle import Scale
from chipnode.recognition.preprocessing.cleaning import to_linear
from chipnode.utils.errors import ChipnodeError

MAX_MAGNITUDE = 8.0
"""Normalized values approach this bound asymptotically, so a saturated object keeps its outline."""

_SAMPLE_SIZE = 2048
"""The approximate number of pixels from which the statistics are estimated."""

_NODATA_DEVIATIONS = 20
"""A non-positive minimum this many deviations below the median is nodata, such as 0 among raw counts, or -9999."""

_MAX_TARGET_DEVIATIONS = 255
"""Brighter pixels are clipped in a deviation that includes targets, so that one corrupt value cannot dominate it."""

_UINT8_VALUES = np.arange(256, dtype=np.float32)


def normalize_image(
    image: ImageArray, pixel_scale: Scale, input_scale: float, robust_deviation: bool = True
) -> NDArray[np.float32] | None:
    """Convert an image to one band with median 0 and a deviation near 1, and resize it.

    Args:
        image: `[h, w]`, two SAR bands `[h, w, 2]`, or BGR or BGRA. NaN, infinite and masked pixels are nodata.
        pixel_scale: Whether the values are amplitudes, powers or decibels. Complex values are always amplitudes.
        input_scale: The factor by which to resize.
        robust_deviation: Whether the deviation ignores a few extreme pixels, such as a fire in a thermal frame. Without
            it, calm sea's speckle stays faint beside a ship, as SAR needs.

    Returns:
        The normalized image, in which nodata is 0, or `None` if the valid pixels are all equal or there are none.

    Raises:
        ChipnodeError: The shape of `image` is not one of the above.
    """
    if not (image.ndim == 2 or (image.ndim == 3 and 1 <= image.shape[2] <= 4)) or not image.size:
        raise ChipnodeError(f"image has shape {image.shape}; pass a non-empty [h, w] or [h, w, bands] of 1 to 4 bands")
    amplitude = _reduce_to_one_band(image, pixel_scale)
    if amplitude.dtype == np.uint8:
        normalized = _normalize_uint8(amplitude, robust_deviation)
    else:
        is_quantized = image.dtype.kind in "iu" and pixel_scale == "linear"
        normalized = _normalize_float(amplitude, is_quantized, robust_deviation)
    if normalized is None or input_scale == 1:
        return normalized
    size = [max(round(side * input_scale), 1) for side in normalized.shape[::-1]]
    # Bilinear interpolation is several times as fast as area averaging, and skips no pixel down to half size.
    interpolation = cv2.INTER_LINEAR if input_scale >= 0.5 else cv2.INTER_AREA
    return np.asarray(cv2.resize(normalized, size, interpolation=interpolation), np.float32)


def _reduce_to_one_band(image: ImageArray, pixel_scale: Scale) -> ImageArray:
    """Return one band of linear values: uint8 if `image` is linear uint8, otherwise float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        if image.dtype.kind == "c":
            image = np.abs(image)
            pixel_scale = "linear"
        if isinstance(image, np.ma.MaskedArray):
            image = image.astype(np.float32).filled(np.nan)
        band_count = image.shape[2] if image.ndim == 3 else 1
        if image.dtype != np.uint8 or pixel_scale != "linear":
            image = image.astype(np.float32, copy=False)
    if band_count >= 3:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    image = to_linear(image, pixel_scale)
    return combine_bands(image) if band_count == 2 else image.reshape(image.shape[:2])


def _normalize_uint8(image: ImageArray, robust_deviation: bool) -> NDArray[np.float32] | None:
    min_value, max_value, _, _ = cv2.minMaxLoc(image)
    if min_value == max_value:
        return None
    median, deviation = _estimate_statistics(image)
    if not robust_deviation:
        deviation = float(cv2.meanStdDev(image)[1].item())
    return np.asarray(cv2.LUT(image, compress_range(_UINT8_VALUES, median, max(deviation, 1.0))), np.float32)


def _normalize_float(
    image: NDArray[np.float32], is_quantized: bool, robust_deviation: bool
) -> NDArray[np.float32] | None:
    valid = None
    values = image
    min_value = float(image.min())
    max_value = float(image.max())
    if not -MAX_AMPLITUDE < min_value <= max_value < MAX_AMPLITUDE:
        valid = np.abs(image) < MAX_AMPLITUDE
    elif is_quantized and max_value >= FULL_SCALE:
        # A stuck line or a margin at full scale would dominate the deviation.
        is_valid_row = image.min(axis=1) < max_value
        is_valid_column = image.min(axis=0) < max_value
        if not (is_valid_row.all() and is_valid_column.all()):
            valid = is_valid_row[:, None] & is_valid_column
    if valid is not None:
        values = image[valid]
        min_value = float(values.min(initial=np.inf))
        max_value = float(values.max(initial=-np.inf))
    if min_value >= max_value:
        return None
    # A non-positive minimum may be undeclared nodata that covers most of the image.
    data_values = values[values > min_value] if min_value <= 0 else values
    median, deviation = _estimate_statistics(data_values)
    if min_value <= 0 < deviation and median - min_value > _NODATA_DEVIATIONS * deviation:
        is_minimum = image == min_value
        is_data = ~is_minimum | find_saturated_objects(image, is_minimum)
        valid = is_data if valid is None else valid & is_data
    if deviation == 0:
        median, _ = _estimate_statistics(values)
        deviation = (max_value - min_value) / (4 * MAX_MAGNITUDE)
    elif not robust_deviation:
        limit = _MAX_TARGET_DEVIATIONS * deviation
        deviation = float(cv2.meanStdDev((data_values - np.float32(median)).clip(-limit, limit))[1].item())
    if valid is not None:
        image = np.where(valid, image, np.float32(median))
    return compress_range(image, median, max(deviation, 1.0) if is_quantized else deviation)


def _estimate_statistics(values: ImageArray) -> tuple[float, float]:
    """Return the median and the winsorized standard deviation, which outliers in under 10% of `values` barely move."""
    step = max(round((values.size / _SAMPLE_SIZE) ** (1 / values.ndim)), 1)
    sample = values[(slice(None, None, step),) * values.ndim].astype(np.float32).ravel()
    sample.sort()
    low, median, high = (float(sample[len(sample) * decile // 10]) for decile in (1, 5, 9))
    limit = 2 * (high - low)
    _, deviation = cv2.meanStdDev((sample - median).clip(-limit, limit))
    return median, float(deviation.item())


def compress_range(values: NDArray[np.float32], median: float, deviation: float) -> NDArray[np.float32]:
    """Standardize `values`, and bound them to ±`MAX_MAGNITUDE` with a softsign."""
    centered = values - np.float32(median)
    denominator = np.abs(centered)
    denominator *= np.float32(1 / MAX_MAGNITUDE)
    denominator += np.float32(deviation)
    centered /= denominator
    return centered
