"""Chip cleaning: conversion to linear amplitude, and removal of margins, no-data pixels and stripes.

Few chips need cleaning. Vectorized tests on the corner pixels of a whole batch flag the candidates, and only those are
processed individually. Other chips are returned unchanged.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate, compress
from operator import is_not
from typing import Literal, NamedTuple

import numpy as np

from chipnode.imaging.arrays import BoolArray, ImageArray, IndexArray, get_min_max, group_into_stacks, unstack_chips
from chipnode.imaging.chips import amplitude
from chipnode.imaging.nodata import (
    FULL_SCALE,
    find_margin,
    find_nodata,
    find_saturated_objects,
    remove_nodata,
    screen_for_margins,
)
from chipnode.recognition.bundle import Modality, Scale
from chipnode.recognition.cascade import ResultCode
from chipnode.recognition.preprocessing.destriping import remove_stripes, screen_for_stripes

_RUN_LENGTH = 10
"""The number of pixels in a corner run, which is sampled along an edge from a corner to screen a chip."""

_MARGIN_FLAGS = slice(0, 8)
"""The columns of the screening flags that indicate a margin: one per corner run."""
_STRIPE_FLAGS = slice(8, 10)
"""The columns that indicate stripes: one per axis."""
_NODATA_FLAG = 10
"""The column that indicates possible no-data values or a wrong band count."""
_FLAG_COUNT = 11
"""The number of screening flags per chip."""

_MAX_PASSES = 4
"""The maximum number of nested margins and no-data values that are removed from a chip."""

_MAX_AMPLITUDE_BITS = np.float32(1e30).view(np.uint32)
"""The bit pattern of the amplitude above which a radar pixel is a no-data value.

As unsigned integers, NaN and negative values also exceed it, so one comparison detects all three.
"""


class ChipFormat(NamedTuple):
    """The sensor type, pixel unit and band count of the chips that a bundle expects."""

    modality: Modality
    scale: Scale = "linear"
    bands: Literal[1, 2] = 1


def clean_stacks(
    input_stacks: Sequence[ImageArray], chip_format: ChipFormat
) -> tuple[list[ImageArray], dict[int, ResultCode]]:
    """Clean and validate stacks of chips.

    Args:
        input_stacks: Arrays `[n, h, w]` or `[n, h, w, 2]`. They are not modified.
        chip_format: The format that the bundle expects.

    Returns:
        The cleaned chips in input order, possibly regrouped into other stacks, and the error code of each unusable row.
    """
    scale = chip_format.scale
    stacks = (
        [*map(amplitude, input_stacks)] if scale == "linear" else [to_linear(stack, scale) for stack in input_stacks]
    )
    corner_runs, flags = _screen_stacks(stacks, chip_format)
    if not np.count_nonzero(flags):
        return stacks, {}
    rows = np.flatnonzero(flags.any(axis=1))
    stack_offsets = np.array([0, *accumulate(map(len, stacks))])
    stack_indices = stack_offsets.searchsorted(rows, "right") - 1
    flagged_chips = [
        stacks[index][offset] for index, offset in zip(stack_indices, rows - stack_offsets[stack_indices], strict=True)
    ]
    cleaned = dict(
        zip(rows.tolist(), _clean_chips(flagged_chips, corner_runs[rows], flags[rows], chip_format), strict=True)
    )
    if any(map(is_not, flagged_chips, cleaned.values(), strict=True)):
        stacks = group_into_stacks([cleaned.get(row, chip) for row, chip in enumerate(unstack_chips(stacks))])
    return stacks, {
        row: error_code for row, chip in cleaned.items() if (error_code := _get_error_code(chip, chip_format))
    }


def to_linear(pixels: ImageArray, scale: Scale) -> ImageArray:
    """Convert `pixels` from `scale` to linear amplitude. Complex values are linear regardless of `scale`."""
    if scale == "linear" or pixels.dtype.kind == "c":
        return amplitude(pixels)
    with np.errstate(over="ignore", invalid="ignore"):
        values = amplitude(pixels).astype(np.float32, copy=False)
        # A negative power keeps its sign, so that decibels and no-data values remain detectable.
        linear: ImageArray = np.exp(values * np.float32(np.log(10) / 20)) if scale == "db" else np.sqrt(np.abs(values))
    return linear if scale == "db" else np.copysign(linear, values, out=linear)


def _screen_stacks(stacks: Sequence[ImageArray], chip_format: ChipFormat) -> tuple[ImageArray, BoolArray]:
    """Return the corner runs `[n, 8, _RUN_LENGTH]` and the screening flags `[n, _FLAG_COUNT]` of all chips."""
    stack_samples = [
        stack.ravel()[_get_corner_indices(stack.shape)]
        if len(stack) == 1
        else stack.reshape(len(stack), -1).take(_get_corner_indices((1, *stack.shape[1:])), axis=1).ravel()
        for stack in stacks
    ]
    corner_runs = (stack_samples[0] if len(stack_samples) == 1 else np.concatenate(stack_samples)).reshape(
        -1, 8, _RUN_LENGTH
    )
    flags = np.zeros((len(corner_runs), _FLAG_COUNT), np.bool_)
    flags[:, _MARGIN_FLAGS] = screen_for_margins(corner_runs)
    if chip_format.modality == "thermal":
        flags[:, _STRIPE_FLAGS] = screen_for_stripes(corner_runs.reshape(-1, 2, 2, 2, _RUN_LENGTH))
    # A dtype narrower than `min_itemsize` has no no-data values.
    expected_ndim = 2 + chip_format.bands
    min_itemsize = 4 if chip_format.modality == "sar" else 2
    stop = 0
    for stack in stacks:
        start = stop
        stop += len(stack)
        if stack.ndim != expected_ndim:
            flags[start:stop, _NODATA_FLAG] = True
        elif stack.itemsize >= min_itemsize:
            flags[start:stop, _NODATA_FLAG] = _screen_for_nodata(stack, chip_format.modality)
    return corner_runs, flags


@lru_cache(maxsize=4096)
def _get_corner_indices(shape: tuple[int, ...]) -> IndexArray:
    """Return the flat indices of the corner runs in a one-chip stack of `shape`: two runs along each edge."""
    height, width, bands = (*shape, 1)[1:4]
    indices: IndexArray = (
        _get_corner_coordinates(height)[0] * (width * bands) + _get_corner_coordinates(width)[1] * bands
    )
    return indices


@cache
def _get_corner_coordinates(side: int) -> tuple[IndexArray, IndexArray]:
    """Return the corner runs' row indices for a chip of height `side`, and column indices for one of width `side`."""
    first = np.zeros(_RUN_LENGTH, np.intp)
    last = np.full(_RUN_LENGTH, side - 1)
    inward = np.minimum(np.arange(_RUN_LENGTH), side - 1)
    run_coordinates = [inward, last - inward] * 2
    edge_coordinates = [first, first, last, last]
    return np.concatenate(edge_coordinates + run_coordinates), np.concatenate(run_coordinates + edge_coordinates)


def _screen_for_nodata(stack: ImageArray, modality: Modality) -> BoolArray | bool:
    """Return a mask of the chips in `stack` that may contain no-data values."""
    if modality == "thermal" and len(stack) == 1:  # The common case. Python compares scalars faster than NumPy.
        low, high = get_min_max(stack)
        return not 0 < low <= high < FULL_SCALE
    values = stack.reshape(len(stack), -1)
    if modality == "sar":
        is_flagged: BoolArray = np.maximum.reduce(values.view(np.uint32), 1) > _MAX_AMPLITUDE_BITS
    else:
        is_flagged = ~((np.minimum.reduce(values, 1) > 0) & (np.maximum.reduce(values, 1) < FULL_SCALE))
    return is_flagged


def _clean_chips(
    chips: list[ImageArray],
    corner_runs: ImageArray,
    flags: BoolArray,
    chip_format: ChipFormat,
    remaining_passes: int = _MAX_PASSES,
) -> list[ImageArray]:
    """Clean flagged chips. Those with pixels removed are screened again, as margins may be nested."""
    cleaned = list(chips)
    cropped = {}
    for index, (chip, chip_flags) in enumerate(zip(chips, flags.tolist(), strict=True)):
        if remaining_passes and (nodata_mask := _find_invalid_pixels(chip, corner_runs[index], chip_flags)) is not None:
            cropped[index] = remove_nodata(chip, nodata_mask)
        else:
            for axis in compress((1, 0), chip_flags[_STRIPE_FLAGS]):
                cleaned[index] = remove_stripes(cleaned[index], axis)
    if cropped:
        screened = _screen_stacks([chip[None] for chip in cropped.values()], chip_format)
        for index, chip in zip(
            cropped, _clean_chips([*cropped.values()], *screened, chip_format, remaining_passes - 1), strict=True
        ):
            cleaned[index] = chip
    return cleaned


def _find_invalid_pixels(chip: ImageArray, corner_runs: ImageArray, flags: list[bool]) -> BoolArray | None:
    """Return a mask of the first band's margin, or else of its no-data pixels, or `None` if it has neither."""
    band = chip if chip.ndim == 2 else np.ascontiguousarray(chip[..., 0])
    values = sorted(set(compress(corner_runs[:, 0].tolist(), flags[_MARGIN_FLAGS])))
    if flags[_NODATA_FLAG] and np.isnan(corner_runs[:, :2]).all(axis=1).any():
        values.append(np.nan)
    nodata_mask = find_margin(band, values)
    if nodata_mask is None and flags[_NODATA_FLAG] and chip.dtype != np.uint8:
        return _find_nodata_outside_object(band)
    return nodata_mask


def _find_nodata_outside_object(band: ImageArray) -> BoolArray | None:
    """Apply `find_nodata`, but keep a saturated region in the central third of `band`: it is the chip's object."""
    if (nodata_mask := find_nodata(band)) is None:
        return None
    object_mask = find_saturated_objects(band, nodata_mask)
    if object_mask[tuple(slice(side // 3, side - side // 3) for side in band.shape)].any():
        nodata_mask &= ~object_mask
    return nodata_mask if nodata_mask.any() else None


def _get_error_code(chip: ImageArray, chip_format: ChipFormat) -> ResultCode | None:
    if chip.ndim != 1 + chip_format.bands:
        return ResultCode.ONE_BAND if chip.ndim == 2 else ResultCode.TWO_BANDS
    low, high = get_min_max(chip)
    if not (math.isfinite(low) and math.isfinite(high)):
        return ResultCode.NOT_FINITE
    if low == high or (chip.ndim == 3 and (chip == chip[0, 0]).all()):
        return ResultCode.UNFAMILIAR
    # Decibels have a mean below zero by over one standard deviation. A standardized chip does not.
    if chip_format.modality == "sar" and low < 0 and (high <= 0 or chip.mean(dtype=float) < -chip.std(dtype=float)):
        return ResultCode.DECIBELS
    return None
