"""Per-class offsets on a level's scores, fitted to its held-out scores."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from chipnode.imaging.arrays import FloatArray
from chipnode_export.levels.base import LabelArray

_PRIOR_CHIP_COUNT = 50
"""A class's mean is shrunk as if this many more of its chips had the mean of all chips.

The mean of a few chips is mostly noise, which would make the open-set score worse.
"""


def estimate_class_means(values: FloatArray, classes: LabelArray, class_count: int) -> FloatArray:
    """Return the mean of `values` in each class, shrunk towards the overall mean.

    Args:
        values: One value per chip.
        classes: Each chip's class index. A class with no chips gets the overall mean.
        class_count: The length of the result.
    """
    sums = np.bincount(classes, values, class_count) + _PRIOR_CHIP_COUNT * values.mean()
    means: FloatArray = sums / (np.bincount(classes, minlength=class_count) + _PRIOR_CHIP_COUNT)
    return means


def fit_balancing_offsets(scores: FloatArray, labels: LabelArray) -> FloatArray:
    """Return the offsets on class scores with which every class is predicted about equally often.

    Where classes overlap, class weights alone leave the larger classes favoured on new chips. The offsets minimize the
    cross-entropy with equal class weights, at the temperature of the median margin between the two best classes.

    Args:
        scores: Held-out class scores, `[n, classes]`.
        labels: Each chip's class index.
    """
    class_count = scores.shape[1]
    temperature = max(float(np.median(np.diff(np.sort(scores)[:, -2:]))), 1e-6)
    weights = 1 / np.bincount(labels)[labels, None]
    targets = np.eye(class_count)[labels]

    def compute_loss(offsets: FloatArray) -> tuple[float, FloatArray]:
        log_probabilities = log_softmax(scores / temperature + offsets, axis=1)
        gradient = (weights * (np.exp(log_probabilities) - targets)).sum(axis=0)
        return -(weights * targets * log_probabilities).sum(), gradient

    offsets: FloatArray = temperature * minimize(compute_loss, np.zeros(class_count), jac=True, method="L-BFGS-B").x
    return offsets
