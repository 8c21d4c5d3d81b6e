"""A sequence of convolutions with a 1×1 head: its weights, and its forward pass in JAX."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

BATCH_NORM_EPSILON = 1e-4


class Layer(NamedTuple):
    """A convolution, followed by batch normalization and ReLU."""

    channel_count: int
    kernel_size: int = 3
    stride: int = 1
    dilation: int = 1
    skip_index: int | None = None
    """If set, the result is upsampled by 2 and added to the output of the layer with this index."""

    @property
    def padding(self) -> int:
        """The zeros on each side that make the output's size the input's divided by `stride`."""
        return (self.dilation * (self.kernel_size - 1) + 2 - self.stride) // 2


class Parameters(NamedTuple):
    """The trainable weights. Each list has one entry for each layer."""

    kernels: list[Array]
    """`[kernel_size² × input channels, output channels]`: HWIO, flattened to the matrix that the optimizer needs."""
    gains: list[Array]
    biases: list[Array]
    head_kernel: Array
    head_bias: Array


class BatchStatistics(NamedTuple):
    """The per-channel moments of each layer's convolution output."""

    means: list[Array]
    variances: list[Array]


def draw_parameters(
    layers: Sequence[Layer], input_channel_count: int, head_bias: np.ndarray, rng: np.random.Generator
) -> Parameters:
    """Draw He-normal kernels for `layers`, and a head whose outputs start near `head_bias`."""
    kernels = []
    for layer in layers:
        fan_in = layer.kernel_size**2 * input_channel_count
        kernels.append(rng.normal(0, math.sqrt(2 / fan_in), (fan_in, layer.channel_count)))
        input_channel_count = layer.channel_count

    def to_device(values: np.ndarray) -> Array:
        array: Array = jax.device_put(values.astype(np.float32))
        return array

    return Parameters(
        kernels=[to_device(kernel) for kernel in kernels],
        gains=[to_device(np.ones(layer.channel_count)) for layer in layers],
        biases=[to_device(np.zeros(layer.channel_count)) for layer in layers],
        head_kernel=to_device(rng.normal(0, 0.02, (input_channel_count, head_bias.size))),
        head_bias=to_device(head_bias.ravel()),
    )


def apply_layers(layers: Sequence[Layer], parameters: Parameters, features: Array) -> tuple[Array, BatchStatistics]:
    """Run `layers`, normalizing each by the statistics of this batch.

    Args:
        layers: The architecture.
        parameters: The weights.
        features: The input, `[n, h, w, channels]`.

    Returns:
        The last layer's output, which is the head's input, and the statistics that were used.
    """
    outputs: list[Array] = []
    statistics = BatchStatistics([], [])
    for layer, kernel, gain, bias in zip(layers, parameters.kernels, parameters.gains, parameters.biases, strict=True):
        features = _convolve(features, kernel, layer)
        mean = features.mean((0, 1, 2))
        variance = jnp.maximum(jnp.square(features).mean((0, 1, 2)) - jnp.square(mean), 0)
        statistics.means.append(mean)
        statistics.variances.append(variance)
        multiplier = gain * lax.rsqrt(variance + BATCH_NORM_EPSILON)
        features = jax.nn.relu(features * multiplier + (bias - mean * multiplier))
        if layer.skip_index is not None:
            features = features.repeat(2, axis=1).repeat(2, axis=2) + outputs[layer.skip_index]
        outputs.append(features)
    return features, statistics


def _convolve(features: Array, kernel: Array, layer: Layer) -> Array:
    if layer.kernel_size == 1:
        return features @ kernel
    kernel = kernel.reshape(layer.kernel_size, layer.kernel_size, -1, layer.channel_count)
    padding = [(layer.padding, layer.padding)] * 2
    stride = layer.stride
    if stride > 1 and layer.kernel_size % stride == 0:
        # XLA's CPU convolution is slow with few channels or a stride. Moving pixel blocks into channels is equivalent.
        features = _move_blocks_to_channels(jnp.pad(features, [(0, 0), *padding, (0, 0)]), stride)
        kernel = _move_blocks_to_channels(kernel.transpose(3, 0, 1, 2), stride).transpose(1, 2, 3, 0)
        padding = [(0, 0)] * 2
        stride = 1
    return lax.conv_general_dilated(
        features,
        kernel,
        (stride, stride),
        padding,
        rhs_dilation=(layer.dilation, layer.dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


def _move_blocks_to_channels(images: Array, block_size: int) -> Array:
    """Space-to-depth: `[n, h, w, c]` to `[n, h // block_size, w // block_size, block_size² × c]`."""
    count, height, width, _ = images.shape
    row_count = height // block_size
    column_count = width // block_size
    blocks = images[:, : row_count * block_size, : column_count * block_size]
    blocks = blocks.reshape(count, row_count, block_size, column_count, -1)
    return blocks.transpose(0, 1, 3, 2, 4).reshape(count, row_count, column_count, -1)
