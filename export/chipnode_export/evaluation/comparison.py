"""A paired comparison of two bundles, from their decisions on the same chips. See docs/how-to/review-and-retrain.md."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from chipnode.detection.storage import has_detector
from chipnode.imaging.arrays import BoolArray, FloatArray
from chipnode_export.confidence_intervals import ConfidenceInterval, compute_mean_interval
from chipnode_export.dataset import encode_groups
from chipnode_export.evaluation.detection import DetectionEvaluation
from chipnode_export.evaluation.evaluator import Evaluation
from chipnode_export.metrics import PredictionOutcomes

ComparisonOutcome = Literal["better", "same", "worse"]

WRONG_LABEL_COST = 3.0
"""The cost of a wrong label in the score, where a correct one gains 1. The break-even precision is 75%."""

_MIN_CHANGE = 0.01
"""A change in score or accuracy below this counts as "same", even if it is statistically significant."""

_SEVERE_REGRESSION = 0.1
"""The new bundle is worse if the score has fallen by this much in every group, or significantly in one class."""

_SIGNIFICANCE_LEVEL = 0.05
"""The significance level: the probability that a confidence interval excludes the true change."""


class Comparison(NamedTuple):
    """The outcome of a comparison, and the changes from the old bundle to the new one that determine it."""

    outcome: ComparisonOutcome
    reason: str
    changes: dict[str, ConfidenceInterval]
    """The change in the score and its components, as fractions of the chips; and in `detection`, if measured."""
    by_class: dict[str, ConfidenceInterval]
    """The change in each class's score."""


def compare_evaluations(
    old: Evaluation,
    new: Evaluation,
    groups: Sequence[str],
    unknown_groups: Sequence[str],
    detection_metrics: Sequence[DetectionEvaluation] = (),
) -> Comparison:
    """Compare two evaluations on the chips that neither bundle was trained on, or on all if there are none.

    Args:
        old: The baseline bundle's evaluation.
        new: The candidate bundle's evaluation, on the same chips.
        groups: Each known chip's group.
        unknown_groups: Each unknown chip's group.
        detection_metrics: The old and the new detector's metrics, if the chips are boxes in frames.
    """
    known_count = len(groups)
    is_unseen = np.ones(known_count + len(unknown_groups), np.bool_)
    for is_seen in old.find_seen_chips(), new.find_seen_chips():
        is_unseen &= True if is_seen is None else ~is_seen
    has_unseen_chips = bool(is_unseen[:known_count].any())
    known_mask, unknown_mask = np.split(is_unseen | (not has_unseen_chips), [known_count])
    old_outcomes = old.get_outcomes()
    new_outcomes = new.get_outcomes()
    group_ids = encode_groups(groups)
    scores = (_score_outcomes(old_outcomes), _score_outcomes(new_outcomes))

    def compute_change(
        old_values: BoolArray | FloatArray,
        new_values: BoolArray | FloatArray,
        mask: BoolArray = known_mask,
        significance: float = _SIGNIFICANCE_LEVEL,
    ) -> ConfidenceInterval:
        return compute_mean_interval((new_values.astype(float) - old_values)[mask], group_ids[mask], 1 - significance)

    changes = {
        "score": compute_change(*scores),
        "right_names": compute_change(
            old_outcomes.is_accepted & old_outcomes.is_correct, new_outcomes.is_accepted & new_outcomes.is_correct
        ),
        "wrong_names": compute_change(
            old_outcomes.is_accepted & ~old_outcomes.is_correct, new_outcomes.is_accepted & ~new_outcomes.is_correct
        ),
        "accuracy": compute_change(old_outcomes.is_correct, new_outcomes.is_correct),
    }
    if unknown_mask.any():
        differences = new_outcomes.is_unknown_accepted.astype(float) - old_outcomes.is_unknown_accepted
        unknown_change = changes["unknown_named"] = compute_mean_interval(
            differences[unknown_mask], encode_groups(unknown_groups)[unknown_mask]
        )
        score = changes["score"]
        changes["score"] = ConfidenceInterval(
            score.mean - unknown_change.mean, math.hypot(score.margin, unknown_change.margin)
        )
    # Bonferroni correction: with many classes, one would otherwise be worse by chance.
    classes = np.unique(old_outcomes.labels[known_mask]).tolist()
    by_class = {
        name: compute_change(*scores, known_mask & (old_outcomes.labels == name), _SIGNIFICANCE_LEVEL / len(classes))
        for name in classes
    }
    outcome, reason = _decide_outcome(changes, by_class)
    # With two or three groups, the interval is too wide to show even a severe regression.
    excess_losses = np.bincount(group_ids[known_mask], (scores[0] - scores[1] - _SEVERE_REGRESSION)[known_mask])
    if outcome != "worse" and changes["score"].mean < -_SEVERE_REGRESSION and (excess_losses >= 0).all():
        outcome = "worse"
        reason = "its score is far lower in every group"
    if detection_metrics:
        changes["detection"], detection_outcome = _compare_detection(*detection_metrics)
        if outcome != "worse" and detection_outcome not in ("same", outcome):
            outcome = detection_outcome
            reason = f"it is {detection_outcome} at detection"
    elif outcome != "worse" and has_detector(old.recognizer.bundle) and not has_detector(new.recognizer.bundle):
        outcome = "worse"
        reason = "it has no detector, and the old bundle has one; train it with --detector and the old bundle"
    if outcome == "better" and not has_unseen_chips:
        outcome = "same"
        reason = "every chip was trained on, so a gain is not valid"
    return Comparison(outcome, reason, changes, by_class)


def _compare_detection(
    old: DetectionEvaluation, new: DetectionEvaluation
) -> tuple[ConfidenceInterval, ComparisonOutcome]:
    """Return the change in (true − false detections) per box, and its outcome. Each file is a group."""
    per_file_changes = (
        np.subtract(new.net_true_positives, old.net_true_positives) * len(old.net_true_positives) / old.metrics.boxes
    )
    change = compute_mean_interval(per_file_changes, np.arange(len(per_file_changes)), 1 - _SIGNIFICANCE_LEVEL)
    is_severe = change.mean < -_SEVERE_REGRESSION and (per_file_changes <= 0).all()
    return change, "worse" if is_severe else _classify_change(change)


def _score_outcomes(outcomes: PredictionOutcomes) -> FloatArray:
    """Return each known chip's score: 1 if correct, 0 if rejected, and −`WRONG_LABEL_COST` if wrong."""
    return np.where(outcomes.is_correct, 1, -WRONG_LABEL_COST) * outcomes.is_accepted


def _decide_outcome(
    changes: dict[str, ConfidenceInterval], by_class: dict[str, ConfidenceInterval]
) -> tuple[ComparisonOutcome, str]:
    score_outcome = _classify_change(changes["score"])
    regressed_classes = [name for name, change in by_class.items() if change.high < -_SEVERE_REGRESSION]
    # Lower coverage of every class, in exchange for rejecting more unknown samples, is no class regression.
    outlier_classes = [
        name
        for name in regressed_classes
        if by_class[name].high < np.median([change.mean for change in by_class.values()])
    ]
    if score_outcome == "worse":
        return score_outcome, "its score is lower"
    if outlier_classes:
        return "worse", f"its score is far lower on {', '.join(outlier_classes)}"
    if score_outcome == "better":
        return score_outcome, "its score is higher"
    # Two bundles with low coverage have similar scores, however much their accuracy differs.
    if (accuracy := _classify_change(changes["accuracy"])) != "same":
        return accuracy, f"its score is similar, and its accuracy is {'higher' if accuracy == 'better' else 'lower'}"
    return "same", "these chips show no significant difference"


def _classify_change(change: ConfidenceInterval) -> ComparisonOutcome:
    if abs(change.mean) <= max(change.margin, _MIN_CHANGE):
        return "same"
    return "better" if change.mean > 0 else "worse"
