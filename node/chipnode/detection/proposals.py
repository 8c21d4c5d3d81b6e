"""Proposals: the local maxima of contrast in an image pyramid, by a cheap test of every pixel."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from chipnode.detection.pyramid import CONTEXT_OCTAVES, EPSILON, ImagePyramid
from chipnode.imaging.arrays import BoolArray, FloatArray, ImageArray, IndexArray
from chipnode.recognition.bundle import Modality

_CLUTTER_SIDE = 5
"""Thermal clutter is averaged over this many pixels of the context's octave, which are 20 of the object's."""
_CLUTTER_FLOOR = 0.1
"""The fraction of the frame's mean clutter that is added to the local one, to suppress ripples in a clear sky."""

_GUARD_SIDE = 11
_RING_SIDE = 17
"""The CFAR ring lies between squares of these two sides, in pixels of the octave. The guard excludes the object."""
_TEST_CELL_SIDE = 3
"""The side of the CFAR's cell under test, in pixels of the octave. Its mean reduces speckle."""
_DEVIATION_FLOOR = 0.3
"""The fraction of the ring's mean that is added to its standard deviation, to suppress speckle on a smooth sea."""

_MIN_VALID_FRACTION = 0.02
"""Clutter is not estimated from less than this fraction of its window: about three pixels of the CFAR ring."""

_MIN_OCTAVE_SIDE = 8
"""An octave with fewer pixels along a side cannot contain an object and its background."""
_BASE_PROPOSAL_LIMIT = 512
_PIXELS_PER_PROPOSAL = 1024
"""To bound the cost, an octave gives at most `_BASE_PROPOSAL_LIMIT` proposals, plus one per this many pixels."""

_PEAK_KERNEL = np.ones((3, 3), np.uint8)


class Proposals(NamedTuple):
    """The n positions in a pyramid that may hold an object."""

    octaves: IndexArray
    positions: IndexArray
    """`[n, 2]`: each proposal's column and row, in its octave."""
    contrasts: FloatArray
    """Each proposal's signal-to-clutter ratio."""
    octave_slices: dict[int, slice]
    """The slice of these arrays for each octave that has proposals."""
    excess_contrasts: list[FloatArray]
    """For each octave that exceeded its limit, the contrasts of the local maxima that were discarded."""


def find_proposals(pyramid: ImagePyramid, modality: Modality, octaves: range, min_contrast: float) -> Proposals | None:
    """Return the local maxima of contrast in `octaves` that reach `min_contrast`, or `None` if there are none."""
    octave_results = []
    octave_slices = {}
    excess_contrasts = []
    proposal_count = 0
    for octave in octaves:
        if min(pyramid.images[octave].shape) < _MIN_OCTAVE_SIDE:
            break
        contrast_map = _CONTRAST_FUNCTIONS[modality](pyramid, octave)
        indices = _find_peaks(contrast_map, min_contrast)
        if len(indices) > (max_count := _BASE_PROPOSAL_LIMIT + contrast_map.size // _PIXELS_PER_PROPOSAL):
            indices, excess_indices = np.split(indices[np.argsort(-contrast_map.take(indices))], [max_count])
            excess_contrasts.append(contrast_map.take(excess_indices))
        if len(indices):
            rows, columns = np.divmod(indices, contrast_map.shape[1])
            octave_results.append((np.full(len(indices), octave), rows, columns, contrast_map.take(indices)))
            octave_slices[octave] = slice(proposal_count, proposal_count + len(indices))
            proposal_count += len(indices)
    if not octave_results:
        return None
    proposal_octaves, rows, columns, contrasts = map(np.concatenate, zip(*octave_results, strict=True))
    return Proposals(proposal_octaves, np.array([columns, rows]).T, contrasts, octave_slices, excess_contrasts)


def _find_peaks(contrast_map: ImageArray, min_contrast: float) -> IndexArray:
    """Return the flat indices of the pixels that reach `min_contrast` and have no higher neighbour."""
    indices = (contrast_map.ravel() >= min_contrast).nonzero()[0]
    is_peak: BoolArray = contrast_map.take(indices) >= cv2.dilate(contrast_map, _PEAK_KERNEL).take(indices)
    return indices[is_peak]


def _compute_local_contrast(pyramid: ImagePyramid, octave: int) -> ImageArray:
    """Divide each pixel's absolute difference from its background by the local mean of that difference."""
    residual, mean_residual = pyramid.get_residuals(octave)
    weights = pyramid.compute_weights(octave + CONTEXT_OCTAVES)
    clutter_floor = _CLUTTER_FLOOR * _compute_mean(mean_residual, weights) + EPSILON
    clutter = _compute_local_mean(_blur_clutter, mean_residual, weights) + clutter_floor
    contrast_map: ImageArray = cv2.resize(1 / clutter, residual.shape[::-1])
    contrast_map *= residual
    return _clear_nodata(contrast_map, pyramid.compute_weights(octave))


def _compute_cfar_contrast(pyramid: ImagePyramid, octave: int) -> ImageArray:
    """Compute two-parameter CFAR: a cell's amplitude, standardized by the mean and deviation of a ring around it."""
    # An amplitude is never negative, so such a value is nodata.
    amplitude = cv2.blur(np.maximum(pyramid.images[octave], 0), (_TEST_CELL_SIDE, _TEST_CELL_SIDE))
    weights = pyramid.compute_weights(octave)
    mean = _compute_local_mean(_compute_ring_mean, amplitude, weights)
    mean_square = _compute_local_mean(_compute_ring_mean, amplitude * amplitude, weights)
    variance = mean_square - mean * mean
    deviation = np.sqrt(variance.clip(min=0))
    # A ring of zeros, as on calm water in 8 bits, would give any nonzero pixel an infinite contrast.
    deviation_floor = _DEVIATION_FLOOR * np.maximum(mean, _CLUTTER_FLOOR * _compute_mean(amplitude, weights) + EPSILON)
    contrast_map: ImageArray = (amplitude - mean) / (deviation + deviation_floor)
    return _clear_nodata(contrast_map, weights)


def _compute_mean(image: ImageArray, weights: ImageArray | None) -> float:
    return cv2.mean(image)[0] if weights is None else cv2.mean(image * weights)[0] / (cv2.mean(weights)[0] + EPSILON)


def _compute_local_mean(
    average: Callable[[ImageArray], ImageArray], image: ImageArray, weights: ImageArray | None
) -> ImageArray:
    """Apply the linear filter `average` to the valid pixels alone. Where it covers none, return `image`."""
    if weights is None:
        return average(image)
    valid_fraction = average(weights)
    means: ImageArray = np.divide(
        average(image * weights), valid_fraction, out=image.copy(), where=valid_fraction > _MIN_VALID_FRACTION
    )
    return means


def _clear_nodata(contrast_map: ImageArray, weights: ImageArray | None) -> ImageArray:
    if weights is not None:
        contrast_map[weights == 0] = 0
    return contrast_map


def _blur_clutter(image: ImageArray) -> ImageArray:
    return cv2.blur(image, (_CLUTTER_SIDE, _CLUTTER_SIDE))


def _compute_ring_mean(image: ImageArray) -> ImageArray:
    outer_sum = cv2.boxFilter(image, -1, (_RING_SIDE, _RING_SIDE), normalize=False)
    guard_sum = cv2.boxFilter(image, -1, (_GUARD_SIDE, _GUARD_SIDE), normalize=False)
    return (outer_sum - guard_sum) / (_RING_SIDE**2 - _GUARD_SIDE**2)


_CONTRAST_FUNCTIONS: dict[Modality, Callable[[ImagePyramid, int], ImageArray]] = {
    "thermal": _compute_local_contrast,
    "sar": _compute_cfar_contrast,
}
