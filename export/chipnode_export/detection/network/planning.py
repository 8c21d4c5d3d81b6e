"""The input scale and the step count, derived from the boxes before any image is loaded."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from chipnode_export.detection.network.dataset import AnnotatedFrame

MAX_STEP_COUNT = 12_000
MIN_STEP_COUNT = 300

_SMALL_OBJECT_INPUT_SIZE = 8.0
"""The short side that small objects should have after resizing: two output cells."""

_DOWNSCALING_EXPONENT = 0.75
"""Under 1, so that large objects keep more detail than the minimum: 200 px becomes 18 px, not 8."""

_LARGE_OBJECT_INPUT_SIZE = 112.0
"""The long side up to which an object fits in a training crop and in the receptive field."""

_MIN_INPUT_SIZE = 4.5
"""A short side under this after resizing is upsampled, even though that multiplies the cost of a frame."""

_MAX_INPUT_SCALE = 2.0

_FULL_TRAINING_OBJECT_COUNT = 800
"""The number of distinct objects from which training takes `MAX_STEP_COUNT` steps."""

_REPEATED_BOX_WEIGHT = 1 / 30
"""A box that continues one in the preceding frame adds little information: about one object a second in video."""


def select_input_scale(sizes: NDArray[np.float64]) -> float:
    """Select the smallest, and therefore fastest, input scale at which the small objects are still resolved.

    Args:
        sizes: `[n, 2]`: the width and height of every box.

    Returns:
        A multiple of 1/64. If small and large objects cannot both be suited, it is a compromise between them.
    """
    small_size = float(np.percentile(sizes.min(axis=1), 10))
    large_size = float(np.percentile(sizes.max(axis=1), 95))
    scale = max(min(_SMALL_OBJECT_INPUT_SIZE / small_size, 1) ** _DOWNSCALING_EXPONENT, _MIN_INPUT_SIZE / small_size)
    scale = min(scale, math.sqrt(scale * _LARGE_OBJECT_INPUT_SIZE / large_size), _MAX_INPUT_SCALE)
    return max(round(scale * 64), 1) / 64


def select_step_count(frames: Sequence[AnnotatedFrame]) -> int:
    """Select the default number of optimizer steps, which grows with the number of distinct objects in `frames`."""
    object_count = 0.0
    previous_boxes: dict[str, NDArray[np.float64]] = {}
    for frame in frames:
        previous = previous_boxes.get(frame.group, np.empty((0, 4)))
        differences = np.abs(frame.xywh[:, None] - previous) / np.tile(frame.xywh[:, None, 2:], 2)
        is_repeated = (differences < 0.5).all(axis=2).any(axis=1)
        object_count += np.where(is_repeated, _REPEATED_BOX_WEIGHT, 1).sum()
        previous_boxes[frame.group] = frame.xywh
    fraction = min(object_count / _FULL_TRAINING_OBJECT_COUNT, 1)
    return max(round(MAX_STEP_COUNT * math.pow(fraction, 1.3)), MIN_STEP_COUNT)
