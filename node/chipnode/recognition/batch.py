"""Batches of chips, with cached views."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from chipnode.imaging.arrays import BoolArray, FloatArray, ImageArray, IndexArray, group_into_stacks
from chipnode.imaging.chips import amplitude as amplitude
from chipnode.imaging.chips import combine_bands, to_chip
from chipnode.recognition.bundle import Modality, Scale
from chipnode.recognition.cascade import ResultCode
from chipnode.recognition.decision import UNSCORED_OUTCOME_BY_CODE
from chipnode.recognition.preprocessing.cleaning import ChipFormat, clean_stacks
from chipnode.recognition.views import View
from chipnode.utils.errors import ChipnodeError

MAX_BATCH_CHIPS = 128
"""The maximum number of chips in a batch. A larger batch exceeds the CPU cache."""
MAX_BATCH_PIXELS = 1 << 22
"""The maximum number of pixels in a batch. A larger batch exceeds the CPU cache."""


class Batch:
    """Chips that are classified together, with a cache of their views.

    A row is a chip's index in the concatenation of all the stacks.

    Args:
        stacks: Arrays `[n, h, w]` or `[n, h, w, 2]`, which may differ in shape and dtype.
    """

    def __init__(self, stacks: Sequence[ImageArray]) -> None:
        self.stacks = list(stacks)
        self.stack_offsets = [0, *accumulate(map(len, stacks))]
        self._error_codes: dict[int, ResultCode] | None = None
        self._views: dict[View, tuple[IndexArray, FloatArray]] = {}

    def __len__(self) -> int:
        return self.stack_offsets[-1]

    def clean(self, chip_format: ChipFormat) -> dict[int, ResultCode]:
        """Clean the chips. Later calls return the cached result.

        Args:
            chip_format: The format that the bundle expects.

        Returns:
            The error code of each row that cannot be classified.
        """
        if self._error_codes is None:
            self.stacks, self._error_codes = clean_stacks(self.stacks, chip_format)
            self.stack_offsets = [0, *accumulate(map(len, self.stacks))]
            self._views.clear()
        return self._error_codes

    def find_size_outliers(self, min_side: int, max_side: int) -> list[int]:
        """Return the rows whose longer side is under `min_side` or over `max_side` pixels."""
        return [
            row
            for stack, offset in zip(self.stacks, self.stack_offsets, strict=False)
            if not min_side <= max(stack.shape[1:3]) <= max_side
            for row in range(offset, offset + len(stack))
        ]

    def get_usable_mask(self) -> BoolArray:
        """Return a mask of the chips that are finite and not constant, which views require."""
        chips = [amplitude(stack).reshape(len(stack), -1) for stack in self.stacks]
        low, high = (np.concatenate([reduce(pixels, axis=1) for pixels in chips]) for reduce in (np.min, np.max))
        is_usable: BoolArray = (low < high) & np.isfinite(low) & np.isfinite(high)
        return is_usable

    def get_view(self, view: View, rows: IndexArray) -> FloatArray:
        """Return a view of some rows, computing it on the first call only.

        Args:
            view: The view to compute.
            rows: Ascending row indices. After the first call for `view`, they must be a subset of that call's rows.

        Returns:
            One item for each of `rows`.
        """
        if view not in self._views:
            stacks = self._select_rows(rows)
            if self._error_codes is None:  # `clean` has not converted the dtype.
                stacks = [amplitude(stack) for stack in stacks]
            if not view.takes_bands:
                stacks = [stack if stack.ndim == 3 else combine_bands(stack) for stack in stacks]
            self._views[view] = rows, view.compute_batch(stacks)
        cached_rows, cached_view = self._views[view]
        return cached_view if len(cached_rows) == len(rows) else cached_view[np.searchsorted(cached_rows, rows)]

    def split(self, part_count: int) -> list[Batch]:
        """Return `part_count` new batches of consecutive rows, with nearly equal numbers of chips."""
        boundaries = [len(self) * index // part_count for index in range(part_count + 1)]
        return [Batch(self._select_rows(np.arange(start, stop))) for start, stop in pairwise(boundaries)]

    def _select_rows(self, rows: IndexArray) -> list[ImageArray]:
        if len(rows) == len(self):
            return self.stacks
        boundaries = np.searchsorted(rows, self.stack_offsets).tolist()
        return [
            stack if stop - start == len(stack) else stack[rows[start:stop] - offset]
            for stack, offset, start, stop in zip(
                self.stacks, self.stack_offsets, boundaries, boundaries[1:], strict=False
            )
            if start < stop
        ]


def iter_batches(chips: Sequence[ImageArray] | ImageArray) -> Iterator[tuple[Sequence[int], Batch]]:
    """Split chips into batches.

    Args:
        chips: A sequence of chips, or one stack `[n, h, w]` or `[n, h, w, 2]`.

    Yields:
        The indices into `chips` of a batch's rows, and the batch.

    Raises:
        ChipnodeError: `chips` is a single image, or contains an invalid chip.
    """
    if isinstance(chips, np.ndarray) and chips.dtype != object:
        if chips.ndim == 2 or (chips.ndim == 3 and chips.shape[2] in (2, 3, 4)):
            raise ChipnodeError(
                f"an array of shape {chips.shape} is one image, not a stack of chips; pass it in a list"
            )
        if chips.ndim > 2 and chips.shape[3:] in ((), (2,)) and len(chips) and not np.ma.isMaskedArray(chips):
            batch_size = get_batch_size(to_chip(chips[0]).size)
            for start in range(0, len(chips), batch_size):
                stack = chips[start : start + batch_size]
                yield range(start, start + len(stack)), Batch([stack])
            return
    images = [to_chip(chip) for chip in chips]
    sizes = [image.size for image in images]
    # Sorting by size lets chips share a view's calls with little padding.
    order = sorted(range(len(images)), key=sizes.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        indices = order[start : start + get_batch_size(sizes[order[start]])]
        yield indices, Batch(group_into_stacks([images[index] for index in indices]))
        start += len(indices)


def get_batch_size(pixel_count: int) -> int:
    """Return the number of chips in a full batch, if each has `pixel_count` pixels."""
    return max(1, min(MAX_BATCH_CHIPS, MAX_BATCH_PIXELS // pixel_count))


def clean_chips(
    chips: Sequence[ImageArray], names: Sequence[str], modality: Modality, scale: Scale
) -> tuple[list[ImageArray], ChipFormat]:
    """Clean training chips as a node cleans its input.

    Args:
        chips: The training chips.
        names: A name for each chip, for error messages.
        modality: The sensor type.
        scale: The unit of the pixel values.

    Returns:
        The cleaned chips, and their format. Its band count is that of the majority.

    Raises:
        ChipnodeError: A chip is constant or not finite, or does not match the format.
    """
    cleaned = [to_chip(chip) for chip in chips]
    chip_format = ChipFormat(modality, scale, 2 if 2 * sum(chip.ndim == 3 for chip in cleaned) > len(cleaned) else 1)
    for indices, batch in iter_batches(cleaned):
        for row, error_code in batch.clean(chip_format).items():
            if error_code in (ResultCode.UNFAMILIAR, ResultCode.NOT_FINITE):
                raise ChipnodeError(f"{names[indices[row]]} is blank or not finite; remove it")
            raise ChipnodeError(f"cannot train on {names[indices[row]]}: {UNSCORED_OUTCOME_BY_CODE[error_code][2]}")
        for index, chip in zip(indices, (chip for stack in batch.stacks for chip in stack), strict=True):
            # Reuse an unchanged input array, so that training does not store every chip twice.
            if chip.dtype != cleaned[index].dtype or not np.array_equal(chip, cleaned[index]):
                cleaned[index] = chip
    return cleaned, chip_format
