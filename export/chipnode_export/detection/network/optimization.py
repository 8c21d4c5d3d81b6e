"""The loop that applies the optimizer to batches of crops."""

import jax
import numpy as np
import optax
from jax import Array

from chipnode_export.detection.network.loss import Targets, compute_loss, encode_targets
from chipnode_export.detection.network.model import apply_network
from chipnode_export.detection.network.sampling import CROP_SIZE, Crop, CropSampler
from chipnode_export.network.layers import BatchStatistics, Parameters
from chipnode_export.network.optimizer import (
    apply_gradients,
    average_statistics,
    compute_learning_rate,
    initialize_optimizer,
)

BATCH_SIZE = 16


class Trainer:
    """The weights and the optimizer's state, on JAX's default device, which is a GPU if there is one.

    Args:
        parameters: The initial weights.
        step_count: The length of the learning rate schedule.
    """

    def __init__(self, parameters: Parameters, step_count: int) -> None:
        self.parameters = parameters
        self._step_count = step_count
        self._step_index = 0
        self._optimizer_state = initialize_optimizer(parameters)
        self._previous_crops: list[Crop] = []
        self._previous_difficulties: Array | np.ndarray = np.empty(0, np.float32)

    def run_step(self, sampler: CropSampler) -> None:
        """Update the weights on one batch. The update runs asynchronously, while the next batch is sampled."""
        learning_rate = compute_learning_rate(self._step_index, self._step_count)
        crops = _sample_crops(sampler)
        images, targets = _encode_batch(crops)
        # This waits for the previous update, so queued batches cannot accumulate in memory.
        sampler.record_difficulties(self._previous_crops, np.asarray(self._previous_difficulties))
        self.parameters, self._optimizer_state, _, self._previous_difficulties = _update_parameters(
            self.parameters, self._optimizer_state, images, targets, learning_rate
        )
        self._previous_crops = crops
        self._step_index += 1

    def estimate_statistics(self, sampler: CropSampler) -> BatchStatistics:
        """Return the batch normalization statistics of the current weights, which stay unchanged."""

        def measure_batch() -> BatchStatistics:
            # Discarding the update costs less than compiling a second function for the forward pass.
            batch = _encode_batch(_sample_crops(sampler))
            statistics: BatchStatistics = _update_parameters(self.parameters, self._optimizer_state, *batch, 0.0)[2]
            return statistics

        return average_statistics(measure_batch)


def _sample_crops(sampler: CropSampler) -> list[Crop]:
    return [sampler.sample_crop() for _ in range(BATCH_SIZE)]


def _encode_batch(crops: list[Crop]) -> tuple[np.ndarray, Targets]:
    return np.stack([crop.pixels for crop in crops]), encode_targets([crop.cxcywh for crop in crops], CROP_SIZE)


@jax.jit
def _update_parameters(
    parameters: Parameters, optimizer_state: optax.OptState, images: Array, targets: Targets, learning_rate: Array
) -> tuple[Parameters, optax.OptState, BatchStatistics, Array]:
    def evaluate_loss(parameters: Parameters) -> tuple[Array, tuple[BatchStatistics, Array]]:
        maps, statistics = apply_network(parameters, images)
        loss, difficulties = compute_loss(maps, targets)
        return loss, (statistics, difficulties)

    gradients, (statistics, difficulties) = jax.grad(evaluate_loss, has_aux=True)(parameters)
    return *apply_gradients(parameters, optimizer_state, gradients, learning_rate), statistics, difficulties
