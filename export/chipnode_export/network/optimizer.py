"""The optimizer, its learning rate schedule, and the batch normalization statistics for inference."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from chipnode_export.network.layers import BatchStatistics, Parameters

_PEAK_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.05
_WARMUP_FRACTION = 0.03
_DECAY_FRACTION = 0.8
"""The learning rate falls linearly to zero over this last fraction of the steps."""

_STATISTICS_BATCH_COUNT = 16
"""The number of batches over which the batch normalization statistics for inference are averaged."""


def compute_learning_rate(step_index: int, step_count: int) -> float:
    """Return the learning rate of step `step_index`, counted from 0, in a schedule of `step_count` steps."""
    progress = (step_index + 0.5) / step_count
    return _PEAK_LEARNING_RATE * min(progress / _WARMUP_FRACTION, (1 - progress) / _DECAY_FRACTION, 1)


@jax.jit
def initialize_optimizer(parameters: Parameters) -> optax.OptState:
    """Return the optimizer's state before the first step."""
    return _create_optimizer(0.0).init(parameters)


def apply_gradients(
    parameters: Parameters, optimizer_state: optax.OptState, gradients: Parameters, learning_rate: Array
) -> tuple[Parameters, optax.OptState]:
    """Return the weights and the optimizer's state after one step along `gradients`."""
    updates, optimizer_state = _create_optimizer(learning_rate).update(gradients, optimizer_state, parameters)
    return jax.tree.map(jnp.add, parameters, updates), optimizer_state


def average_statistics(measure_batch: Callable[[], BatchStatistics]) -> BatchStatistics:
    """Return the statistics for inference: the mean over several calls of `measure_batch`, each on a new batch."""
    batch_statistics = [measure_batch() for _ in range(_STATISTICS_BATCH_COUNT)]
    statistics: BatchStatistics = jax.tree.map(lambda *moments: np.mean(moments, axis=0), *batch_statistics)
    return statistics


def _create_optimizer(learning_rate: float | Array) -> optax.GradientTransformation:
    """Return Muon for the convolution kernels, and Adam for the other parameters."""
    return optax.partition(
        {
            "muon": optax.contrib.muon(learning_rate, weight_decay=_WEIGHT_DECAY),
            "adam": optax.adam(learning_rate, b2=0.99),
        },
        lambda parameters: jax.tree.map(lambda _: "adam", parameters)._replace(
            kernels=["muon"] * len(parameters.kernels)
        ),
    )
