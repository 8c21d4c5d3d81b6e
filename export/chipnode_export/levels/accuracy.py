"""Balanced accuracy of held-out scores, and the significance of a difference between two models."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from chipnode.imaging.arrays import FloatArray
from chipnode_export.levels.base import UNKNOWN_LABEL, LabelArray

SIGNIFICANT_Z_SCORE = 2
"""A gain of this many standard errors counts as significant."""

_MIN_ERROR_COUNT = 20
"""With fewer held-out errors than this, cross-validation cannot distinguish two models."""

_SOFT_ACCURACY_SCALE = 0.2
"""The scale of soft accuracy, which has less variance than an error count.

A chip whose margin is this fraction of the median absolute margin counts as 73% correct; if negative, as 27%.
"""


class AccuracyGain(NamedTuple):
    """A difference in balanced accuracy, and its standard error over groups."""

    mean: float
    standard_error: float


class AccuracyScorer:
    """A scorer of held-out class scores, `[n, classes or more]`.

    Args:
        labels: Each chip's class index. Chips with `UNKNOWN_LABEL` are ignored.
        groups: Each chip's group id.
    """

    def __init__(self, labels: LabelArray, groups: LabelArray) -> None:
        self.is_known = labels != UNKNOWN_LABEL
        self.labels = labels[self.is_known]
        self.groups = groups[self.is_known]
        self.class_counts = np.bincount(self.labels)
        self.chip_weights = 1 / self.class_counts[self.labels] / len(self.class_counts)

    def compute_accuracy(self, scores: FloatArray) -> float:
        """Return the balanced accuracy of `scores`: the mean over classes of the fraction that is correct."""
        return float((self._compute_margins(scores) > 0) @ self.chip_weights)

    def has_enough_errors(self, scores: FloatArray) -> bool:
        """Return whether `scores` has at least `_MIN_ERROR_COUNT` errors, enough to measure a gain."""
        return bool(np.count_nonzero(self._compute_margins(scores) <= 0) >= _MIN_ERROR_COUNT)

    def compute_gain(self, baseline_scores: FloatArray, candidate_scores: FloatArray) -> AccuracyGain:
        """Return the gain in soft balanced accuracy from `baseline_scores` to `candidate_scores`."""
        differences = self._compute_soft_accuracies(candidate_scores) - self._compute_soft_accuracies(baseline_scores)
        class_means = np.bincount(self.labels, differences) / self.class_counts
        group_residuals = np.bincount(self.groups, (differences - class_means[self.labels]) * self.chip_weights)
        return AccuracyGain(float(class_means.mean()), float(np.linalg.norm(group_residuals)))

    def _compute_soft_accuracies(self, scores: FloatArray) -> FloatArray:
        margins = self._compute_margins(scores)
        accuracies: FloatArray = expit(margins / (_SOFT_ACCURACY_SCALE * np.median(np.abs(margins)) + 1e-12))
        return accuracies

    def _compute_margins(self, scores: FloatArray) -> FloatArray:
        class_scores = scores[self.is_known, : len(self.class_counts)]
        is_true_class = np.arange(len(self.class_counts)) == self.labels[:, None]
        margins: FloatArray = class_scores[is_true_class] - np.where(is_true_class, -np.inf, class_scores).max(axis=1)
        return margins
