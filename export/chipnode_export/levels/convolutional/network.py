"""The classifier network of a `convolutional` level: its architecture, training loop and export."""

from functools import partial

import jax
import numpy as np
import optax
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

from chipnode.imaging.arrays import FloatArray
from chipnode.utils.progress import iter_with_progress
from chipnode_export.levels.base import UNKNOWN_LABEL, LabelArray
from chipnode_export.network.layers import BatchStatistics, Layer, Parameters, apply_layers, draw_parameters
from chipnode_export.network.onnx_export import write_layers
from chipnode_export.network.optimizer import (
    apply_gradients,
    average_statistics,
    compute_learning_rate,
    initialize_optimizer,
)
from chipnode_export.onnx_graph import GraphBuilder

_BATCH_SIZE = 64

_LABEL_SMOOTHING = 0.1

_MAX_SHIFT_PIXELS = 2
"""Each training image is shifted by up to this many pixels along each axis."""

_HEAD_WIDTH_STEP = 16
"""The head's width is a multiple of this, so that a fit with a class left out reuses the compiled training step."""


class ClassifierNetwork:
    """A trained network: four convolutions, global average pooling, and a linear head.

    Args:
        images: The training images, `[n, channels, side, side]`.
        labels: Each image's class index. Images with `UNKNOWN_LABEL` form one more class, which is not exported.
        width: The number of channels of the first layer.
        step_count: The number of optimizer steps.
        flip: Whether to flip half of the training images horizontally.
    """

    def __init__(self, images: FloatArray, labels: LabelArray, width: int, step_count: int, flip: bool) -> None:
        self._layers = (
            Layer(width, kernel_size=4, stride=2),
            Layer(2 * width, kernel_size=4, stride=2),
            Layer(2 * width),
            Layer(4 * width, kernel_size=4, stride=2),
        )
        self._class_count = int(labels.max()) + 1
        rng = np.random.default_rng(0)
        sampler = _BatchSampler(images, np.where(labels == UNKNOWN_LABEL, self._class_count, labels), flip, rng)
        parameters = draw_parameters(self._layers, images.shape[1], np.zeros(sampler.targets.shape[1]), rng)
        optimizer_state = initialize_optimizer(parameters)
        update = partial(_update_parameters, self._layers)
        for step_index in iter_with_progress(range(step_count), "Training the network"):
            learning_rate = compute_learning_rate(step_index, step_count)
            parameters, optimizer_state, _ = update(parameters, optimizer_state, *sampler.sample_batch(), learning_rate)
        self._parameters = parameters
        self._statistics = average_statistics(
            lambda: update(parameters, optimizer_state, *sampler.sample_batch(), 0.0)[2]
        )

    def write_embedding(self, graph: GraphBuilder, images: str) -> str:
        """Add the nodes that compute the head's input from the tensor `images`. Return its name, `[n, 4 × width]`."""
        features = write_layers(graph, images, self._layers, self._parameters, self._statistics)
        return graph.add_node("Flatten", graph.add_node("GlobalAveragePool", features))

    def write_logits(self, graph: GraphBuilder, embedding: str) -> str:
        """Add the head's node to `graph`. Return the name of the logits, `[n, classes]`."""
        kernel = np.asarray(self._parameters.head_kernel)[:, : self._class_count]
        return graph.add_node("Gemm", embedding, kernel, np.asarray(self._parameters.head_bias)[: self._class_count])


class _BatchSampler:
    """A source of class-balanced batches of randomly shifted and flipped images."""

    def __init__(self, images: FloatArray, labels: LabelArray, flip: bool, rng: np.random.Generator) -> None:
        self._images = images
        self._labels = labels
        self._flip = flip
        self._rng = rng
        class_sizes = np.bincount(labels)
        self._probabilities = 1 / class_sizes[labels] / len(class_sizes)
        targets = np.eye(len(class_sizes)) * (1 - _LABEL_SMOOTHING) + _LABEL_SMOOTHING / len(class_sizes)
        self.targets = np.pad(targets, ((0, 0), (0, -len(class_sizes) % _HEAD_WIDTH_STEP))).astype(np.float32)

    def sample_batch(self) -> tuple[np.ndarray, np.ndarray]:
        """Return images `[batch, side, side, channels]`, and their target distributions."""
        rows = self._rng.choice(len(self._labels), _BATCH_SIZE, p=self._probabilities)
        padded = np.pad(self._images[rows], [(0, 0)] * 2 + [(_MAX_SHIFT_PIXELS,) * 2] * 2, mode="edge")
        top, left = self._rng.integers(2 * _MAX_SHIFT_PIXELS + 1, size=(2, _BATCH_SIZE))
        images = sliding_window_view(padded, self._images.shape[2:], (2, 3))[np.arange(_BATCH_SIZE), :, top, left]
        if self._flip:
            images[::2] = images[::2, ..., ::-1]
        return images.transpose(0, 2, 3, 1), self.targets[self._labels[rows]]


@partial(jax.jit, static_argnums=0)
def _update_parameters(
    layers: tuple[Layer, ...],
    parameters: Parameters,
    optimizer_state: optax.OptState,
    images: Array,
    targets: Array,
    learning_rate: Array,
) -> tuple[Parameters, optax.OptState, BatchStatistics]:
    def evaluate_loss(parameters: Parameters) -> tuple[Array, BatchStatistics]:
        features, statistics = apply_layers(layers, parameters, images)
        logits = features.mean((1, 2)) @ parameters.head_kernel + parameters.head_bias
        return optax.softmax_cross_entropy(logits, targets).mean(), statistics

    gradients, statistics = jax.grad(evaluate_loss, has_aux=True)(parameters)
    return *apply_gradients(parameters, optimizer_state, gradients, learning_rate), statistics
