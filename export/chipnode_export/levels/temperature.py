"""Temperature scaling: factors on class scores that calibrate their softmax."""

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

from chipnode.imaging.arrays import FloatArray, IndexArray

_LOG_FACTOR_PRIOR_STD = 0.7
"""The prior's standard deviation of the logarithm of a class's factor: with few errors, the factors stay near 1."""


def fit_inverse_temperature(scores: FloatArray, labels: IndexArray) -> float:
    """Return the factor on `scores`, `[n, classes]`, that minimizes their cross-entropy with `labels`."""
    targets = _smooth_targets(scores, labels)
    score_scale = max(scores.std(axis=1).mean(), 1e-12)

    def compute_loss(exponent: float) -> float:
        return float(-(targets * log_softmax(scores * np.exp(exponent) / score_scale, axis=1)).sum())

    return float(np.exp(minimize_scalar(compute_loss, bounds=(-4, 6), method="bounded").x) / score_scale)


def fit_class_factors(logits: FloatArray, labels: IndexArray, groups: IndexArray) -> FloatArray:
    """Fit a further inverse temperature per predicted class. It is low for a class with low precision.

    The factors change no chip's best class, only the ranking of chips by confidence.

    Args:
        logits: Temperature-scaled scores, `[n, classes]`.
        labels: Each chip's class index.
        groups: Each chip's group id.
    """
    targets = _smooth_targets(logits, labels)
    predicted_classes = logits.argmax(axis=1)
    class_count = logits.shape[1]
    # A group of n near duplicates carries more information than one chip, and less than n independent ones.
    weights = np.bincount(groups)[groups, None] ** -0.5

    def compute_loss(exponents: FloatArray) -> tuple[float, FloatArray]:
        scaled = logits * np.exp(exponents)[predicted_classes, None]
        log_probabilities = log_softmax(scaled, axis=1)
        chip_gradients = (weights * (np.exp(log_probabilities) - targets) * scaled).sum(axis=1)
        prior_gradient = exponents / _LOG_FACTOR_PRIOR_STD**2
        return prior_gradient @ exponents / 2 - (
            weights * targets * log_probabilities
        ).sum(), prior_gradient + np.bincount(predicted_classes, chip_gradients, class_count)

    factors: FloatArray = np.exp(minimize(compute_loss, np.zeros(class_count), jac=True, method="L-BFGS-B").x)
    return factors


def _smooth_targets(scores: FloatArray, labels: IndexArray) -> FloatArray:
    """Return Platt's smoothed targets. They keep a factor finite with no errors, so confidences do not tie at 1."""
    chip_count, class_count = scores.shape
    smoothing = 1 / (chip_count / class_count + 2)
    targets: FloatArray = np.eye(class_count)[labels] * (1 - smoothing) + smoothing / class_count
    return targets
