"""Array type aliases, and functions that stack and reduce arrays."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

ImageArray = NDArray[Any]
"""One chip or frame `[h, w]`, or a stack of chips `[n, h, w]`. Two polarisations add a last axis of 2."""

FloatArray = NDArray[np.floating[Any]]
BoolArray = NDArray[np.bool_]

IndexArray = NDArray[np.intp]
"""Indices into a batch, ascending."""

MassArray = FloatArray
"""`[..., classes + 2]`: a mass for each class, then for `other`, then for the frame of discernment."""

_MIN_STACK_LENGTH = 4
"""The minimum mean number of chips per shape. Below it, copying into stacks costs more time than it saves."""

_SMALL_ARRAY_SIZE = 1 << 13
"""Below this element count `argmin` is faster than `min`, whose call overhead is four times as large."""


def group_into_stacks(chips: Sequence[ImageArray]) -> list[ImageArray]:
    """Group consecutive chips of equal shape and dtype into stacks, preserving their order.

    Args:
        chips: Arrays `[h, w]` or `[h, w, 2]`.

    Returns:
        Contiguous stacks `[n, ...]`. If the shapes are too diverse for stacking to save time, `n` is always 1.
    """
    if len({chip.shape for chip in chips}) * _MIN_STACK_LENGTH > len(chips):
        return [np.ascontiguousarray(chip)[None] for chip in chips]
    return [np.array([*group]) for _, group in groupby(chips, attrgetter("shape", "dtype"))]


def unstack_chips(stacks: Sequence[ImageArray]) -> list[ImageArray]:
    """Return a view of every chip in `stacks`, in order."""
    # Indexing is several times faster than iterating over a stack of one chip.
    return [stack[index] for stack in stacks for index in range(len(stack))]


def get_min_max(pixels: ImageArray) -> tuple[float, float]:
    """Return the minimum and maximum of `pixels` as Python numbers. Both are NaN if any pixel is NaN."""
    if pixels.size < _SMALL_ARRAY_SIZE:
        return pixels.item(pixels.argmin()), pixels.item(pixels.argmax())
    return pixels.min().item(), pixels.max().item()
