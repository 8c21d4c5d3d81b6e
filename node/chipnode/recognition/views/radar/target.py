"""Target localization in radar chips. Every step except the final crop is vectorized over the stack."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, ClassVar

import cv2
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from chipnode.imaging.arrays import FloatArray, ImageArray
from chipnode.imaging.chips import combine_bands
from chipnode.recognition.views.base import SideLength, View
from chipnode.recognition.views.padding import SizeArray, compute_padded_view, pad_to_min_side

_CELL_SIDE = 4
"""The side of a cell of the search grid, in binned pixels."""

_CENTRE_SURROUND_KERNEL = np.pad(np.full((3, 3), 32, np.float32), 1, constant_values=-9)
"""The mean of 3×3 cells minus half the mean of their surround, which ranks a vehicle above a bright field.

Integer weights make the sums exact, so that ties resolve identically in any batch.
"""

_WINDOW_FRACTION = 0.75
"""The side of the window in which the centroid and the gain are measured, as a fraction of the view's side."""

_CLIPPED_FRACTION = 1 / 24
"""The fraction of the window's pixels that are clipped. Glints vary much more than the target's shape."""

_EPSILON = np.float32(1e-35)
_MAX_AMPLITUDE = np.float32(1e35)


class Target(View, frozen=True):
    """A view of the brightest compact object in the chip, centred and scaled to [0, 1]: `[n, size, size]`.

    Two polarisations give `[n, 2, size, size]`. They use the same centre and scale, which preserves their ratio.
    """

    takes_bands: ClassVar[bool] = True

    size: SideLength = 32
    """The side of the view, in pixels after binning."""
    binning: Annotated[int, Meta(ge=1, le=16)] = 2
    """The downsampling factor: each pixel of the view is the mean of a square of this side in the chip."""

    def __call__(self, stack: ImageArray) -> FloatArray:
        return self._compute_stacks([stack], None)

    def compute_batch(self, stacks: Sequence[ImageArray]) -> FloatArray:
        """Return the views of `stacks`. Similar sizes are padded into one stack, as call overhead dominates."""
        if len({(stack.shape[1:], stack.dtype) for stack in stacks}) == 1:
            return self._compute_stacks(stacks, None)
        return compute_padded_view(
            stacks,
            lambda stack, sizes: self._compute_stacks([stack], sizes),
            _CELL_SIDE * self.binning,
            self._window_side * self.binning,
        )

    @property
    def _window_side(self) -> int:
        return max(int(self.size * _WINDOW_FRACTION), _CELL_SIDE)

    def _compute_stacks(self, stacks: Sequence[ImageArray], sizes: SizeArray | None) -> FloatArray:
        """Return the views of `stacks` of one chip shape. With padding, `sizes` has each chip's extent within it."""
        has_bands = stacks[0].ndim == 4
        side = self._window_side
        sizes = None if sizes is None else sizes // self.binning
        binned = self._bin_pixels([*map(combine_bands, stacks)] if has_bands else stacks, side)
        corners, windows = _extract_windows(binned, sizes, _find_peaks(binned, sizes), side)
        clip_levels = _compute_clip_levels(windows)
        centres = corners + _compute_centroids(_clip_and_normalize(windows, clip_levels))
        if not has_bands:
            view = _clip_and_normalize(_crop_subpixel(binned, sizes, centres, self.size), clip_levels)
        else:
            bands = [
                _crop_subpixel(
                    self._bin_pixels([stack[..., band].copy() for stack in stacks], side), sizes, centres, self.size
                )
                for band in range(stacks[0].shape[-1])
            ]
            view = _clip_and_normalize(np.stack(bands, axis=1), clip_levels[:, None])
        # The square root raises the shadow's contrast. `abs` removes negative interpolation error.
        return np.sqrt(np.abs(view, out=view), out=view)

    def _bin_pixels(self, stacks: Sequence[ImageArray], side: int) -> ImageArray:
        parts = [_downsample_stack(pad_to_min_side(stack, side * self.binning), self.binning) for stack in stacks]
        binned = parts[0] if len(parts) == 1 else np.concatenate(parts)
        # Clamp the amplitudes, so that they are non-negative and their sums are finite.
        return binned if binned.dtype == np.uint8 else np.fmin(np.fmax(binned, 0, dtype=np.float32), _MAX_AMPLITUDE)


def _downsample_stack(stack: ImageArray, factor: int) -> ImageArray:
    """Downsample `stack` by block means, in one OpenCV call on the vertically concatenated chips."""
    chip_count = len(stack)
    height = stack.shape[1] // factor
    width = stack.shape[2] // factor
    concatenated = stack[:, : height * factor, : width * factor].reshape(-1, width * factor)
    return cv2.resize(concatenated, (width, chip_count * height), interpolation=cv2.INTER_AREA).reshape(
        -1, height, width
    )


def _find_peaks(stack: ImageArray, sizes: SizeArray | None) -> NDArray[np.intp]:
    """Return the centre of each chip's cell with the highest filter response, as rows and columns `[n, 2]`."""
    # In OpenCV, two downsamplings by 2 are much faster than one by 4.
    cells = _downsample_stack(_downsample_stack(stack, 2), 2)
    chip_count, height, width = cells.shape
    # Filtering is fastest on long rows, so concatenate the chips horizontally, with replicated edges.
    column_indices = np.arange(-2, width + 2)
    if sizes is None:
        mosaic = cells.swapaxes(0, 1).take(column_indices, axis=2, mode="clip")
    else:
        # Replicate each chip's last row and column of cells over its padding, as the filter does at a border.
        chip_indices = np.arange(chip_count)
        row_indices = np.arange(height)[:, None]
        last_row, last_column = sizes.T // _CELL_SIDE - 1
        rows = np.minimum(row_indices, last_row) + chip_indices * height
        columns = np.minimum(np.maximum(column_indices, 0)[:, None], last_column) + chip_indices * width
        mosaic = cells.reshape(-1, width).take(rows, axis=0).reshape(height, -1).take(columns.T, axis=1)
    contrast = cv2.filter2D(
        mosaic.reshape(height, -1).astype(np.float32), -1, _CENTRE_SURROUND_KERNEL, borderType=cv2.BORDER_REPLICATE
    )
    contrast = contrast.reshape(mosaic.shape)
    if sizes is not None:
        contrast[row_indices > last_row] = -np.inf
        contrast -= np.where(column_indices > last_column[:, None], np.float32(np.inf), np.float32(0))
    peak_indices = contrast[..., 2:-2].swapaxes(0, 1).reshape(chip_count, -1).argmax(axis=1)
    peaks: NDArray[np.intp] = np.array(divmod(peak_indices, width)).T * _CELL_SIDE + _CELL_SIDE // 2
    return peaks


def _extract_windows(
    stack: ImageArray, sizes: SizeArray | None, peaks: NDArray[np.intp], side: int
) -> tuple[NDArray[np.intp], FloatArray]:
    """Return the top left corners and the pixels of the windows centred on `peaks`, shifted to fit the chips."""
    chip_count, *chip_shape = stack.shape
    max_corner = [length - side for length in chip_shape]
    corners = np.maximum(peaks - side // 2, 0)
    np.minimum(corners, max_corner if sizes is None else sizes - side, out=corners)
    # Equivalent to `sliding_window_view`, whose checks would take a fifth of the time for one chip.
    shape = (chip_count, max_corner[0] + 1, max_corner[1] + 1, side, side)
    windows = np.ndarray(shape, stack.dtype, stack, strides=stack.strides + stack.strides[1:])
    return corners, windows[np.arange(chip_count), corners[:, 0], corners[:, 1]].astype(np.float32, copy=False)


def _compute_clip_levels(windows: FloatArray) -> FloatArray:
    """Return the amplitude above which glints are clipped, `[n, 1, 1]`. It estimates each chip's gain."""
    # Positive floats sort like their bit patterns, and NumPy partitions integers twice as fast.
    bits = windows.reshape(len(windows), -1).view(np.int32).copy()
    rank = int((bits.shape[1] - 1) * (1 - _CLIPPED_FRACTION))
    bits.partition(rank)
    clip_levels: FloatArray = np.maximum(bits.view(np.float32)[:, rank, None, None], _EPSILON)
    return clip_levels


def _clip_and_normalize(windows: FloatArray, clip_levels: FloatArray) -> FloatArray:
    """Clip `windows` at `clip_levels` and divide by them, in place."""
    np.minimum(windows, clip_levels, out=windows)
    windows /= clip_levels
    return windows


def _compute_centroids(windows: FloatArray) -> FloatArray:
    """Return the centroid of the intensity above half the clip level, as rows and columns `[n, 2]`."""
    _, mass = cv2.threshold(windows.reshape(len(windows), -1) - 0.5, 0, 0, cv2.THRESH_TOZERO)
    # A separate matrix product per chip makes the rounding independent of the batch.
    moments = (mass[:, None] @ _build_moment_basis(windows.shape[1]))[:, 0]
    centroids: FloatArray = moments[:, :2] / (moments[:, 2:] + _EPSILON)
    return centroids


@cache
def _build_moment_basis(side: int) -> FloatArray:
    """Return the row, the column and 1 for each pixel of a window, `[side², 3]`."""
    return np.array([*np.indices((side, side)).reshape(2, -1), np.ones(side**2)], np.float32).T


def _crop_subpixel(stack: ImageArray, sizes: SizeArray | None, centres: FloatArray, side: int) -> FloatArray:
    """Crop `side` × `side` pixels around each of the fractional `centres`, replicating the chip's edges."""
    windows = np.empty((len(stack), side, side), np.float32)
    chips: ImageArray | list[ImageArray] = stack
    if sizes is not None:
        chips = [*stack]
        # Only a window near its chip's last row or column could include padding.
        for index in np.flatnonzero((centres + (side / 2 + 2) > sizes).any(axis=1)).tolist():
            chips[index] = stack[index, : sizes[index, 0], : sizes[index, 1]]
    for chip, (row, column), window in zip(chips, centres.tolist(), windows, strict=True):
        cv2.getRectSubPix(chip, (side, side), (column, row), window, cv2.CV_32F)
    return windows
