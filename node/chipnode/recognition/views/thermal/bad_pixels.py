"""Repair of the dead and stuck pixels of thermal chips.

Call overhead dominates on a small chip, so the elementwise steps run once on the concatenated pixels of many chips.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import cv2
import numpy as np

from chipnode.imaging.arrays import BoolArray, ImageArray

MAX_VALUE_RANGE = 1e38
"""The maximum value range of a chip. A wider one would overflow float32."""

NEIGHBOUR_KERNEL = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)

_MAX_DEVIATION_RATIO = 4
"""A pixel is bad if it differs from its 3×3 median by more than this multiple of the scene's range."""

_MAX_GROUP_PIXELS = 1 << 16
"""The maximum pixel count of chips that are repaired together. A larger group exceeds the CPU cache."""

_STRIP_PIXELS = 1 << 19
"""A larger chip is tested in strips of this size, as temporary arrays take five times the input's memory."""


def repair_bad_pixels(chips: Iterable[ImageArray]) -> Iterator[tuple[ImageArray, float]]:
    """Replace bad pixels by their 3×3 median. Optical blur keeps every valid pixel close to some neighbour.

    Args:
        chips: Single-band chips of dtype uint8, uint16 or float32. They are not modified.

    Yields:
        A repaired float32 copy of each chip, and the fraction of its pixels that were replaced.
    """
    group: list[ImageArray] = []
    pixel_count = 0
    for chip in chips:
        if group and (pixel_count + chip.size > _MAX_GROUP_PIXELS or chip.dtype != group[0].dtype):
            yield from _repair_group(group)
            group = []
            pixel_count = 0
        group.append(np.ascontiguousarray(chip))
        pixel_count += chip.size
    if group:
        yield from _repair_group(group)


def _repair_group(chips: list[ImageArray]) -> list[tuple[ImageArray, float]]:
    offsets = [0, *accumulate([chip.size for chip in chips])]
    medians = [cv2.medianBlur(chip, 3) for chip in chips]
    # A median on the border can itself be a bad pixel, so medians are clipped to the range of the interior.
    scene_ranges = [cv2.minMaxLoc(median[1:-1, 1:-1])[:2] for median in medians]
    pixels = _concatenate_pixels(chips)
    bad_indices = _find_bad_pixels(chips, pixels, offsets, medians, scene_ranges).nonzero()[0]
    boundaries = bad_indices.searchsorted(offsets)
    bad_counts = boundaries[1:] - boundaries[:-1]
    limits = np.array(scene_ranges, np.float32).repeat(bad_counts, axis=0)
    replacements = _concatenate_pixels(medians)[bad_indices].clip(limits[:, 0], limits[:, 1])
    del medians  # The repaired copy of a large chip can then reuse their memory.
    repaired = pixels.astype(np.float32)
    repaired[bad_indices] = replacements
    return [
        (repaired[start:stop].reshape(chip.shape), bad_count / chip.size)
        for chip, (start, stop), bad_count in zip(chips, pairwise(offsets), bad_counts.tolist(), strict=True)
    ]


def _find_bad_pixels(
    chips: list[ImageArray],
    pixels: ImageArray,
    offsets: list[int],
    medians: Sequence[ImageArray],
    scene_ranges: list[tuple[float, float]],
) -> BoolArray:
    """Return a mask of the bad values in `pixels`, which has each of `chips` at its index in `offsets`."""
    if len(chips) > 1:
        bad_mask = _find_outliers(chips, pixels)
    else:
        [chip] = chips
        bad_mask = np.empty(chip.size, np.bool_)
        for rows in _split_rows(chip):
            # A strip needs one more row above and below, as its pixels' neighbours.
            top = max(rows.start - 1, 0)
            strip = chip[top : rows.stop + 1]
            strip_mask = _find_outliers([strip], strip.ravel()).reshape(strip.shape)
            bad_mask.reshape(chip.shape)[rows] = strip_mask[rows.start - top : rows.stop - top]
    # Adjacent bad pixels pass that test, but in raw counts their deviation far exceeds the scene's range.
    for chip, offset, median, (scene_min, scene_max) in zip(chips, offsets, medians, scene_ranges, strict=False):
        chip_min, chip_max, _, _ = cv2.minMaxLoc(chip)
        max_deviation = min(_MAX_DEVIATION_RATIO * (scene_max - scene_min), MAX_VALUE_RANGE)
        if chip_max - chip_min >= max_deviation:
            chip_mask = bad_mask[offset : offset + chip.size].reshape(chip.shape)
            for rows in _split_rows(chip):
                clipped = median[rows].clip(chip.dtype.type(scene_min), chip.dtype.type(scene_max))
                chip_mask[rows] |= cv2.absdiff(chip[rows], clipped) > max_deviation
    return bad_mask


def _find_outliers(images: list[ImageArray], pixels: ImageArray) -> BoolArray:
    """Return a mask of the `pixels` of `images` that are far outside the range of their neighbours."""
    low = _concatenate_pixels([cv2.erode(image, NEIGHBOUR_KERNEL) for image in images])[None]
    high = _concatenate_pixels([cv2.dilate(image, NEIGHBOUR_KERNEL) for image in images])[None]
    nearest = np.minimum(np.maximum(pixels, low), high)
    is_outlier: BoolArray = cv2.absdiff(pixels[None], nearest) > cv2.subtract(high, low)
    return is_outlier.ravel()


def _split_rows(chip: ImageArray) -> list[slice]:
    row_count = _STRIP_PIXELS // chip.shape[1] or 1
    return [slice(start, start + row_count) for start in range(0, len(chip), row_count)]


def _concatenate_pixels(images: Sequence[ImageArray]) -> ImageArray:
    """Return the pixels of all `images` as one vector, without copying a single image."""
    return images[0].ravel() if len(images) == 1 else np.concatenate([image.ravel() for image in images])
