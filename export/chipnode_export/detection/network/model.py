"""The detector's architecture, and its forward pass in JAX."""

import numpy as np
from jax import Array

from chipnode.detection.convolutional import MAP_COUNT, OUTPUT_STRIDE
from chipnode_export.network.layers import BatchStatistics, Layer, Parameters, apply_layers, draw_parameters

_INITIAL_OBJECTNESS_LOGIT = -4.0
"""Nearly every cell is background, so starting there keeps the first gradients small."""

_INITIAL_LOG_SIZE = 1.5


LAYERS = (
    Layer(16, kernel_size=8, stride=4),
    Layer(16),
    Layer(32, stride=2),
    Layer(32),
    Layer(64, stride=2),
    Layer(64),
    Layer(64, dilation=2),
    Layer(32, kernel_size=1, skip_index=3),
    Layer(32),
)
"""Channel counts are multiples of 16, the widest block of onnxruntime's NCHWc layout."""

HEAD_BLOCK_SIZE = 8 // OUTPUT_STRIDE
"""The last layer has stride 8, and a 1×1 head predicts a square of this many output cells from each position."""


def initialize_parameters(rng: np.random.Generator) -> Parameters:
    """Draw He-normal kernels, and a head whose objectness starts near zero."""
    head_bias = np.zeros((MAP_COUNT, HEAD_BLOCK_SIZE**2))
    head_bias[0] = _INITIAL_OBJECTNESS_LOGIT
    head_bias[3:] = _INITIAL_LOG_SIZE
    return draw_parameters(LAYERS, 1, head_bias, rng)


def apply_network(parameters: Parameters, images: Array) -> tuple[Array, BatchStatistics]:
    """Run the network, normalizing each layer by the statistics of this batch.

    Args:
        parameters: The weights.
        images: `[n, h, w]`, normalized.

    Returns:
        The output maps `[n, h / OUTPUT_STRIDE, w / OUTPUT_STRIDE, MAP_COUNT]`, and the statistics that were used.
    """
    features, statistics = apply_layers(LAYERS, parameters, images[..., None])
    maps = features @ parameters.head_kernel + parameters.head_bias
    count, height, width, _ = maps.shape
    blocks = maps.reshape(count, height, width, MAP_COUNT, HEAD_BLOCK_SIZE, HEAD_BLOCK_SIZE)
    maps = blocks.transpose(0, 1, 4, 2, 5, 3).reshape(count, height * HEAD_BLOCK_SIZE, width * HEAD_BLOCK_SIZE, -1)
    return maps, statistics
