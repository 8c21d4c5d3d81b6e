"""Removal of fixed-pattern noise: the per-column or per-row offsets of a thermal sensor.

The ripple of a row is its second difference.
"""

from functools import cache

import cv2
import numpy as np

from chipnode.imaging.arrays import BoolArray, FloatArray, ImageArray, get_min_max

_MIN_SIDE = 8
"""The minimum chip side for destriping. In a smaller chip, stripes are indistinguishable from the object."""

_MIN_EDGE_CORRELATION = 1.75
"""The minimum ratio of the dot product of opposite edges' ripples to the energy of their difference.

Stripes span the chip, so they correlate its opposite edges.
"""

_MIN_RIPPLE_FRACTION = 0.02
"""The minimum ripple of a significant stripe, as a fraction of the chip's value range."""

_MIN_RIPPLE_COUNTS = 2.5
"""The minimum ripple of a stripe in an integer image. Rounding cannot produce this many counts."""

_MIN_STRIPED_FRACTION = 0.25
"""The minimum fraction of columns in or adjacent to a stripe. A pole or a mast covers fewer."""

_MIN_SIGNAL_TO_CLUTTER = 2
"""The minimum ratio of a stripe's ripple to its variation between rows. A fence or a road varies more."""

_MAX_VALUE_RANGE = 1e15
"""The maximum value range of a chip. The squares of larger values could overflow float32."""

_HIGH_PASS_SIGMA = 6
"""The sigma, in pixels, of the high-pass filter on the offsets. Lower frequencies may belong to the scene."""


def screen_for_stripes(runs: ImageArray) -> BoolArray:
    """Flag the chips that may have stripes.

    Args:
        runs: Pixels sampled along opposite edges, `[n, axes, 2, runs, length]`.

    Returns:
        A mask `[n, axes]`.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        ripples = (runs.reshape(-1, runs.shape[-1]) @ _build_second_difference_matrix(runs.shape[-1])).reshape(
            *runs.shape[:-1], -1
        )
        first_edge = ripples[:, :, 0]
        second_edge = ripples[:, :, 1]
        excess_correlation = np.vecdot(first_edge, second_edge) - _MIN_EDGE_CORRELATION * np.vecdot(
            first_edge - second_edge, first_edge - second_edge
        )
        is_striped: BoolArray = np.logical_or.reduce(excess_correlation > 0, 2)
    return is_striped


@cache
def _build_second_difference_matrix(length: int) -> FloatArray:
    return np.diff(np.eye(length, dtype=np.float32), 2)


def remove_stripes(chip: ImageArray, axis: int) -> ImageArray:
    """Subtract per-row or per-column offsets from a chip.

    Args:
        chip: The chip, which is not modified.
        axis: 0 for row offsets, or 1 for column offsets.

    Returns:
        A corrected copy with the same dtype, or `chip` itself if no stripes are detected.
    """
    if chip.ndim != 2 or min(chip.shape) < _MIN_SIDE:
        return chip
    low, high = get_min_max(chip)
    if not high - low < _MAX_VALUE_RANGE:
        return chip
    min_ripple = max(_MIN_RIPPLE_FRACTION * (high - low), _MIN_RIPPLE_COUNTS if chip.dtype.kind == "u" else 0)
    gradients = _compute_differences(chip.swapaxes(axis, 1).astype(np.float32, order="C"))
    top_mask, bottom_mask = np.abs(_compute_differences(gradients[:: len(gradients) - 1])) > min_ripple
    if not np.count_nonzero(top_mask & bottom_mask):  # No stripe crosses the whole chip.
        return chip
    # The object would bias the offsets, so estimate them from the third of the rows nearest to the median row.
    inlier_rows = (
        np.abs(gradients - _compute_column_medians(gradients)).sum(axis=1).argsort()[: max(len(gradients) // 3, 3)]
    )
    offsets = np.zeros(chip.shape[axis], np.float32)
    _compute_column_medians(gradients[inlier_rows]).cumsum(out=offsets[1:])
    ripple = _compute_differences(_compute_differences(offsets))
    magnitudes = np.abs(ripple)
    min_column_count = _MIN_STRIPED_FRACTION * len(ripple)
    # Optical blur makes the scene's own ripple positively correlated between adjacent columns.
    if np.count_nonzero(magnitudes > min_ripple) < min_column_count or ripple[1:] @ ripple[:-1] > 0:
        return chip
    clutter = _compute_column_medians(np.abs(_compute_differences(gradients) - ripple))
    if np.count_nonzero(magnitudes > np.maximum(_MIN_SIGNAL_TO_CLUTTER * clutter, min_ripple)) < min_column_count:
        return chip
    stripes = offsets - cv2.GaussianBlur(offsets[None], (0, 0), _HIGH_PASS_SIGMA)
    cleaned: ImageArray = chip - stripes.swapaxes(axis, 1)
    # Preserve the dtype, as `Resize` derives its white level from it.
    return cleaned.round().clip(0, np.iinfo(chip.dtype).max).astype(chip.dtype) if chip.dtype.kind == "u" else cleaned


def _compute_differences(values: FloatArray) -> FloatArray:
    """Compute `np.diff(values)` without its argument checks, which dominate the run time on a small chip."""
    return values[..., 1:] - values[..., :-1]


def _compute_column_medians(rows: FloatArray) -> FloatArray:
    """Return the median of each column of `rows`, several times faster than `np.median` on a small chip."""
    sorted_columns: ImageArray = cv2.transpose(rows)
    sorted_columns.sort()
    medians: FloatArray = (sorted_columns[:, (len(rows) - 1) // 2] + sorted_columns[:, len(rows) // 2]) / 2
    return medians
