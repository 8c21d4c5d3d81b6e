"""The training targets of a batch of crops, and the loss against them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from chipnode.detection.convolutional import OUTPUT_STRIDE

_SIGMA_RATIO = 0.15
"""The standard deviation of an object's Gaussian, as a fraction of its box's side."""

_MIN_SIGMA_CELLS = 0.6
_MIN_SIZE_CELLS = 0.25
_MIN_GAUSSIAN = 0.02


class Targets(NamedTuple):
    """What the network should output in each cell of each crop."""

    heatmap: NDArray[np.float32]
    """`[n, rows, columns]`: a Gaussian around each box's center, and 1 in the 2×2 cells nearest to it."""
    center_counts: NDArray[np.float32]
    """`[n, rows + 1, columns + 1]`: for each corner of a cell, the number of box centers that are nearest to it."""
    boxes: NDArray[np.float32]
    """`[n, rows, columns, 4]`: the offset from the cell's center to the box's center, and the log size, in cells."""
    box_weights: NDArray[np.float32]
    """`[n, rows, columns]`: the weight of the box loss, which sums to about 1 over an object of any size."""


def encode_targets(crop_boxes: Sequence[NDArray[np.float64]], crop_size: int) -> Targets:
    """Build the targets of a batch. Where objects overlap, a cell belongs to the one whose Gaussian is higher.

    Args:
        crop_boxes: For each crop, its boxes `[k, 4]` as center and size in pixels. A center may be outside the crop.
        crop_size: The side of the crops in pixels.

    Returns:
        The targets, at `OUTPUT_STRIDE`.
    """
    cell_count = crop_size // OUTPUT_STRIDE
    cell_centers = np.arange(cell_count, dtype=np.float32) + 0.5
    shape = (len(crop_boxes), cell_count, cell_count)
    targets = Targets(
        heatmap=np.zeros(shape, np.float32),
        center_counts=np.zeros((len(crop_boxes), cell_count + 1, cell_count + 1), np.float32),
        boxes=np.zeros((*shape, 4), np.float32),
        box_weights=np.zeros(shape, np.float32),
    )
    for heatmap, center_counts, boxes, box_weights, cxcywh in zip(*targets, crop_boxes, strict=True):
        for x, y, width, height in (cxcywh / OUTPUT_STRIDE).tolist():
            if 0 <= x < cell_count and 0 <= y < cell_count:
                center_counts[round(y), round(x)] += 1
            x_sigma = max(_SIGMA_RATIO * width, _MIN_SIGMA_CELLS)
            y_sigma = max(_SIGMA_RATIO * height, _MIN_SIGMA_CELLS)
            x_profile = np.exp(np.square(cell_centers - x) * (-0.5 / x_sigma**2))
            y_profile = np.exp(np.square(cell_centers - y) * (-0.5 / y_sigma**2))
            gaussian = y_profile[:, None] * x_profile
            rows, columns = np.nonzero(gaussian > np.maximum(heatmap, _MIN_GAUSSIAN))
            values = gaussian[rows, columns]
            heatmap[rows, columns] = values
            box_weights[rows, columns] = np.square(values) / (math.pi * x_sigma * y_sigma)
            boxes[rows, columns, 0] = x - 0.5 - columns
            boxes[rows, columns, 1] = y - 0.5 - rows
            boxes[rows, columns, 2:] = math.log(max(width, _MIN_SIZE_CELLS)), math.log(max(height, _MIN_SIZE_CELLS))
        for row, column in np.argwhere(center_counts).tolist():
            heatmap[max(row - 1, 0) : row + 1, max(column - 1, 0) : column + 1] = 1
    return targets


def compute_loss(maps: Array, targets: Targets) -> tuple[Array, Array]:
    """Compute CenterNet's focal loss on objectness, plus an L1 loss on the boxes.

    An object's positive sample is the highest of the 2×2 cells nearest to its center. With one fixed cell, the score of
    an object near a cell's edge would be divided between two peaks.

    Args:
        maps: The network's output, `[n, rows, columns, MAP_COUNT]`.
        targets: The result of `encode_targets`.

    Returns:
        The mean loss of the crops, and `[n]` difficulties: each crop's objectness loss over 1 plus its object count.
    """
    logits = maps[..., 0]
    padded = jnp.pad(logits, ((0, 0), (1, 1), (1, 1)), mode="edge")
    row_maxima = jnp.maximum(padded[:, :-1], padded[:, 1:])
    peaks = jnp.maximum(row_maxima[..., :-1], row_maxima[..., 1:])
    positive_loss = targets.center_counts * jnp.square(jax.nn.sigmoid(-peaks)) * jax.nn.softplus(-peaks)
    negative_loss = (1 - targets.heatmap) ** 4 * jnp.square(jax.nn.sigmoid(logits)) * jax.nn.softplus(logits)
    objectness_losses = positive_loss.sum((1, 2)) + negative_loss.sum((1, 2))
    errors = jnp.abs(maps[..., 1:] - targets.boxes)
    # An offset error matters in proportion to the box's half size, as a log size error does.
    offset_weights = jnp.minimum(2 * jnp.exp(-targets.boxes[..., 2:]), 1)
    box_losses = (targets.box_weights * (offset_weights * errors[..., :2] + errors[..., 2:]).sum(axis=-1)).sum((1, 2))
    object_counts = targets.center_counts.sum((1, 2))
    return jnp.mean(objectness_losses + box_losses), jnp.divide(objectness_losses, 1 + object_counts)
