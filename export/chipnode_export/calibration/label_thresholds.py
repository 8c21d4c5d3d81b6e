"""Confidence thresholds that limit the error rate of each predicted label. See docs/concepts/error-limits.md.

Nothing here depends on the cascade, so the predictions may be those of chips or of tracks.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import betaln, expit, logit

from chipnode.imaging.arrays import BoolArray, FloatArray, IndexArray
from chipnode_export.confidence_intervals import (
    DEFAULT_CORRELATION,
    Correlation,
    compute_upper_bound,
    nest_ids,
)
from chipnode_export.levels.sampling import rank_within_key

MAX_THRESHOLD = 1.0
"""A threshold that no confidence exceeds."""

_POOLED_SAMPLE_SIZE = 20
"""The weight of the pooled error model in a label's error rate, as a number of independent samples."""

_POOLING_PRIOR = 0.8
"""The prior probability that a label is as reliable as the others, so that the pooled model applies to it."""

_PRIOR_STDS = (1.5, 0.5, 1.0)
"""The prior standard deviations of the error model's intercept, its slope, and each label's offset."""

_MODEL_BOUND_STDS = 0.84
"""The standard errors that the overall bound adds to the modelled error rate.

This is the normal quantile of 80%. It exceeds `CONFIDENCE_LEVEL` because a search selects thresholds that did well by
chance.
"""

_COMMON_QUANTILES = np.linspace(0, 1, 100, endpoint=False)
"""The fractions of predictions that the candidates for a common threshold reject."""

_SIZE_FACTORS = np.geomspace(1, 32, 11)
"""The multiples of the data at which `count_missing_objects` tests whether a label can be given."""


class HeldOutPredictions(NamedTuple):
    """Predictions for chips or tracks of known classes that the model was not fitted to."""

    confidence: FloatArray
    """From 0 to 1. A prediction with 0 is never accepted."""
    predicted: IndexArray
    """The index of the best class."""
    true: IndexArray
    groups: IndexArray
    """The id of the scene, clip or other set of related samples."""
    tracks: IndexArray
    """The id of the object. It must be unique across groups, as `nest_ids` makes it."""

    @property
    def is_wrong(self) -> BoolArray:
        """Whether each predicted class differs from the true one."""
        return np.not_equal(self.predicted, self.true)

    def find_accepted(self, thresholds: FloatArray) -> BoolArray:
        """Return whether each confidence exceeds the entry of its predicted class in `thresholds`."""
        return np.greater(self.confidence, thresholds[self.predicted])

    def select(self, rows: BoolArray | IndexArray) -> Self:
        """Return the predictions that the mask or the indices `rows` select."""
        return type(self)(
            self.confidence[rows], self.predicted[rows], self.true[rows], self.groups[rows], self.tracks[rows]
        )


class ErrorModel:
    """The errors of a classifier: how they correlate, and how their probability depends on confidence and label.

    The probability is a logistic regression with a common slope and a shrunk offset for each label. It pools the
    labels, so the error rate of a label with few predictions is estimated mostly from the others, and that of one
    with many from its own errors. A label that is wrong significantly more often than the others is not pooled.

    Args:
        predictions: All held-out predictions, whether or not they are accepted.
        class_count: The number of classes.
        size_factor: Multiplies every effective sample size, to extrapolate to more data.
    """

    def __init__(self, predictions: HeldOutPredictions, class_count: int, size_factor: float = 1.0) -> None:
        self._size_factor = size_factor
        self._class_count = class_count
        self.correlation = _estimate_error_correlation(predictions)
        self._zero_error_bound = compute_upper_bound(0, self._compute_effective_size(predictions))
        self._pooling_weights = self._compute_pooling_weights(predictions)
        self._coefficients, self._covariance = self._fit_regression(predictions)

    def compute_overall_bound(self, accepted: HeldOutPredictions) -> float:
        """Return an upper confidence bound on the error rate of all labels together; 1 if `accepted` is empty.

        It is the largest of three rates. The regression's upper bound changes smoothly with the thresholds, so one
        error cannot halve the coverage. The observed rate guards against a regression that fits badly. The Jeffreys
        bound for no errors in all predictions prevents a very small sample from meeting the limit.

        Args:
            accepted: The predictions that get a label.
        """
        if not len(accepted.true):
            return 1.0
        probabilities = expit(_compute_logits(self._coefficients, accepted))
        modelled_rate = probabilities.mean()
        # The delta method, for the logit of the modelled rate.
        gradient = self._sum_features(accepted, probabilities * (1 - probabilities))
        gradient /= probabilities.sum() * (1 - modelled_rate)
        standard_error = math.sqrt(gradient @ self._covariance @ gradient)
        modelled_bound = expit(logit(modelled_rate) + _MODEL_BOUND_STDS * standard_error)
        return float(max(modelled_bound, accepted.is_wrong.mean(), self._zero_error_bound))

    def find_label_thresholds(self, predictions: HeldOutPredictions, max_wrong: float) -> FloatArray:
        """Find each label's lowest threshold at which its posterior mean error rate is within `max_wrong`.

        Args:
            predictions: The predictions that may be accepted.
            max_wrong: The limit on each label's error rate.

        Returns:
            The confidence to exceed, by class index. It is 0 for a label that needs no threshold or is not among
            `predictions`, and `MAX_THRESHOLD` for one that never meets the limit.
        """
        prefixes = self._accumulate(predictions)
        sizes = prefixes.effective_size * self._size_factor
        errors = prefixes.error_rate * sizes
        pooled_rates = (errors + _POOLED_SAMPLE_SIZE * prefixes.expected_error_rate) / (sizes + _POOLED_SAMPLE_SIZE)
        jeffreys_rates = (errors + 0.5) / (sizes + 1)
        weights = self._pooling_weights[prefixes.label]
        is_feasible = weights * pooled_rates + (1 - weights) * jeffreys_rates <= max_wrong
        thresholds = np.where(np.bincount(prefixes.label, minlength=self._class_count), MAX_THRESHOLD, 0.0)
        np.minimum.at(thresholds, prefixes.label[is_feasible], prefixes.threshold[is_feasible])
        return thresholds

    def find_thresholds(self, predictions: HeldOutPredictions, max_wrong: float) -> FloatArray:
        """Find the lowest thresholds that meet `max_wrong` for each label and for all labels together.

        The arguments and the result are those of `find_label_thresholds`, but every threshold is at least the common
        one that `compute_overall_bound` requires.
        """
        if max_wrong == 1:
            return np.zeros(self._class_count)
        confidences = np.append(0, predictions.confidence)
        for common_threshold in np.unique(np.quantile(confidences, _COMMON_QUANTILES, method="lower")):
            candidates = predictions.select(predictions.confidence > common_threshold)
            thresholds = np.maximum(self.find_label_thresholds(candidates, max_wrong), common_threshold)
            accepted = candidates.select(candidates.find_accepted(thresholds))
            if not len(accepted.true):
                break
            if self.compute_overall_bound(accepted) <= max_wrong:
                return np.asarray(thresholds)
        return np.full(self._class_count, MAX_THRESHOLD)

    def _compute_effective_size(self, predictions: HeldOutPredictions) -> float:
        return self._size_factor * self.correlation.compute_effective_size(predictions.groups, predictions.tracks)

    def _compute_pooling_weights(self, predictions: HeldOutPredictions) -> FloatArray:
        """Return each label's posterior probability of being as reliable as the others, rather than unrelated."""
        weights = np.ones(self._class_count)
        total_error_count = predictions.is_wrong.sum()
        for label in np.unique(predictions.predicted):
            own = predictions.select(predictions.predicted == label)
            other_rate = (total_error_count - own.is_wrong.sum() + 0.5) / (len(predictions.true) - len(own.true) + 1)
            if (rate := own.is_wrong.mean()) > other_rate:
                counts = np.array([rate, 1 - rate]) * self._compute_effective_size(own)
                pooled_log_likelihood = counts @ np.log([other_rate, 1 - other_rate])
                jeffreys_log_likelihood = betaln(*(counts + 0.5)) - betaln(0.5, 0.5)
                weights[label] = expit(logit(_POOLING_PRIOR) + pooled_log_likelihood - jeffreys_log_likelihood)
        return weights

    def _fit_regression(self, predictions: HeldOutPredictions) -> tuple[FloatArray, FloatArray]:
        """Return the posterior mode of the coefficients of `_compute_logits`, and their covariance by Laplace's method.

        The prior is centred on 0, which describes a calibrated confidence.
        """
        weight = self._compute_effective_size(predictions) / len(predictions.true)
        precisions = np.repeat(_PRIOR_STDS, [1, 1, self._class_count]) ** -2.0

        def compute_loss(coefficients: FloatArray) -> tuple[float, FloatArray]:
            logits = _compute_logits(coefficients, predictions)
            loss = weight * (np.logaddexp(0, logits) - logits * predictions.is_wrong).sum()
            gradient = weight * self._sum_features(predictions, expit(logits) - predictions.is_wrong)
            return loss + precisions @ coefficients**2 / 2, gradient + precisions * coefficients

        coefficients = minimize(compute_loss, np.zeros(len(precisions)), jac=True, method="L-BFGS-B").x
        probabilities = expit(_compute_logits(coefficients, predictions))
        variances = weight * probabilities * (1 - probabilities)
        indicators = (predictions.predicted == label for label in range(self._class_count))
        features = 1, _compute_log_odds(predictions.confidence), *indicators
        information = np.array([self._sum_features(predictions, variances * feature) for feature in features])
        return coefficients, np.linalg.inv(information + np.diag(precisions))

    def _sum_features(self, predictions: HeldOutPredictions, weights: FloatArray) -> FloatArray:
        """Return the weighted sum of each feature of the regression: 1, the log-odds, and each label's indicator."""
        label_sums = np.bincount(predictions.predicted, weights, self._class_count)
        return np.append([weights.sum(), weights @ _compute_log_odds(predictions.confidence)], label_sums)

    def _accumulate(self, predictions: HeldOutPredictions) -> _Prefixes:
        """Return the statistics of each set of predictions that have one label and exceed one threshold."""
        predictions = predictions.select(np.lexsort((-predictions.confidence, predictions.predicted)))
        labels = predictions.predicted
        starts = np.searchsorted(labels, labels)
        counts = np.arange(len(labels)) - starts + 1

        def compute_running_mean(values: FloatArray | IndexArray | BoolArray) -> FloatArray:
            sums = np.append(0.0, np.cumsum(values))
            return np.asarray((sums[1:] - sums[starts]) / counts)

        # A sample's peers are the others in its cluster. Adding one with k earlier peers raises their total by 2k.
        track_peers, group_peers = (
            compute_running_mean(2 * rank_within_key(clusters * self._class_count + labels))
            for clusters in (predictions.tracks, predictions.groups)
        )
        is_last = np.diff(labels, append=-1) != 0
        next_confidence = np.roll(predictions.confidence, -1)
        prefixes = _Prefixes(
            labels,
            np.where(is_last, 0, (predictions.confidence + next_confidence) / 2),
            counts / self.correlation.compute_design_effect(track_peers, group_peers),
            compute_running_mean(predictions.is_wrong),
            compute_running_mean(expit(_compute_logits(self._coefficients, predictions))),
        )
        # No threshold separates tied confidences.
        is_separable = prefixes.threshold < predictions.confidence
        return _Prefixes._make(column[is_separable] for column in prefixes)


def count_missing_objects(
    predictions: HeldOutPredictions, class_count: int, max_wrong: float, min_coverage: float
) -> list[int | None]:
    """Estimate how many more objects of each class `max_wrong` requires, if they were classified like these.

    Args:
        predictions: All held-out predictions.
        class_count: The number of classes.
        max_wrong: The limit on each label's error rate.
        min_coverage: The fraction of a class's samples that must get its label.

    Returns:
        A number of tracks, by class index. It is 0 for a class that has enough or has no samples, and `None` for
        one whose label is wrong too often to meet the limit with any of `_SIZE_FACTORS` times the data.
    """
    first_rows = np.unique(nest_ids(predictions.tracks, predictions.true), return_index=True)[1]
    object_counts = np.bincount(predictions.true[first_rows], minlength=class_count)
    required_counts = min_coverage * np.bincount(predictions.true, minlength=class_count)
    missing_counts: dict[int, int] = {}
    for size_factor in _SIZE_FACTORS:
        thresholds = ErrorModel(predictions, class_count, size_factor).find_thresholds(predictions, max_wrong)
        is_labelled = predictions.find_accepted(thresholds) & ~predictions.is_wrong
        for label in np.flatnonzero(np.bincount(predictions.true, is_labelled, class_count) >= required_counts):
            missing_counts.setdefault(int(label), math.ceil((size_factor - 1) * object_counts[label]))
        if len(missing_counts) == class_count:
            break
    return [missing_counts.get(label) for label in range(class_count)]


class _Prefixes(NamedTuple):
    """One row for each set of predictions that have `label` and a confidence above `threshold`."""

    label: IndexArray
    threshold: FloatArray
    effective_size: FloatArray
    error_rate: FloatArray
    expected_error_rate: FloatArray
    """The mean error probability under the pooled model."""


def _estimate_error_correlation(predictions: HeldOutPredictions) -> Correlation:
    """Measure the correlation of the more confident half of the errors, as only confident errors are accepted."""
    if predictions.is_wrong.any():
        min_confidence = np.median(predictions.confidence[predictions.is_wrong])
        predictions = predictions.select(predictions.confidence >= min_confidence)
    return Correlation.estimate(predictions.is_wrong, predictions.groups, predictions.tracks, DEFAULT_CORRELATION)


def _compute_log_odds(confidence: FloatArray) -> FloatArray:
    """Return the log-odds of the best class against the runner-up, as a confidence is 1 − m₂ / m₁."""
    return np.asarray(-np.log(np.maximum(1 - confidence, 1e-6)))


def _compute_logits(coefficients: FloatArray, predictions: HeldOutPredictions) -> FloatArray:
    """Return the log-odds of each prediction's error. `coefficients` are the intercept, slope and offsets."""
    log_odds = _compute_log_odds(predictions.confidence)
    return np.asarray(coefficients[0] + (coefficients[1] - 1) * log_odds + coefficients[2:][predictions.predicted])
