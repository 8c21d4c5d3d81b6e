"""Padding of differently sized chips into a few stacks, to reduce the number of calls to a view."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from chipnode.imaging.arrays import FloatArray, ImageArray

SizeArray = NDArray[np.intp]
"""`[n, 2]`: the height and width of each chip in a padded stack."""

_MAX_PADDED_PIXELS = 1 << 18
"""The pixel count from which copying a stack takes longer than a separate call to the view."""


def compute_padded_view(
    stacks: Sequence[ImageArray],
    compute_view: Callable[[ImageArray, SizeArray | None], FloatArray],
    multiple: int,
    min_side: int,
) -> FloatArray:
    """Compute a view with one call per group of stacks that have the same dtype and sides within a factor of two.

    Args:
        stacks: The chips, in stacks of any shape.
        compute_view: Maps a stack and its chips' unpadded sizes (`None` without padding) to their views.
        multiple: The sides of a padded stack are rounded up to a multiple of this.
        min_side: Chips are extended to at least this side before padding.

    Returns:
        The view of every chip, in input order.
    """
    groups: dict[object, list[int]] = defaultdict(list)
    for index, stack in enumerate(stacks):
        groups[_get_size_class(stack.shape, min_side) or index, stack.dtype].append(index)
    parts = [
        compute_view(*_pad_stacks([stacks[index] for index in group], multiple, min_side))
        if group[1:]
        else compute_view(stacks[group[0]], None)
        for group in groups.values()
    ]
    if len(parts) == 1:
        return parts[0]
    stack_offsets = [0, *accumulate(map(len, stacks))]
    rows = [
        row
        for group in groups.values()
        for index in group
        for row in range(stack_offsets[index], stack_offsets[index + 1])
    ]
    return np.concatenate(parts)[np.argsort(rows)]


def pad_to_min_side(stack: ImageArray, side: int) -> ImageArray:
    """Extend the chips of `stack` to a height and width of at least `side` by replicating their edges."""
    for axis in (1, 2):
        if (length := stack.shape[axis]) < side:
            stack = stack.take(np.arange(side) - (side - length) // 2, axis=axis, mode="clip")
    return stack


@lru_cache(maxsize=4096)
def _get_size_class(shape: tuple[int, ...], min_side: int) -> tuple[int, ...] | None:
    """Return a key that is equal for stacks that can share a call, or `None` if `shape` is too large to copy."""
    octaves = [(max(side, min_side) - 1).bit_length() for side in shape[1:3]]
    return (*octaves, *shape[3:]) if math.prod(shape) < _MAX_PADDED_PIXELS else None


def _pad_stacks(stacks: list[ImageArray], multiple: int, min_side: int) -> tuple[ImageArray, SizeArray]:
    counts, heights, widths, *_ = zip(*[stack.shape for stack in stacks], strict=True)
    if min(heights + widths) < min_side:
        return _pad_stacks([pad_to_min_side(stack, min_side) for stack in stacks], multiple, min_side)
    padded_shape = [-(-max(sides) // multiple) * multiple for sides in (heights, widths)]
    # Views ignore the padding, but uninitialized floats could be NaN and trigger NumPy warnings.
    allocate = np.zeros if stacks[0].dtype.kind == "f" else np.empty
    padded = allocate((sum(counts), *padded_shape, *stacks[0].shape[3:]), stacks[0].dtype)
    offset = 0
    for stack, count, height, width in zip(stacks, counts, heights, widths, strict=True):
        padded[offset : offset + count, :height, :width] = stack
        offset += count
    return padded, np.array([heights, widths]).T.repeat(counts, axis=0)
