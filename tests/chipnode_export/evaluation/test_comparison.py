"""The outcome of `compare_evaluations`, on synthetic decisions."""

from types import SimpleNamespace

import numpy as np
import pytest

from chipnode_export.detection.scoring import DetectionMetricsAccumulator
from chipnode_export.evaluation.comparison import compare_evaluations
from chipnode_export.evaluation.detection import DetectionEvaluation
from chipnode_export.metrics import PredictionOutcomes

LABELS = np.tile([*"abcdefghij"], 100)
INDICES = np.arange(len(LABELS))
NO_GROUPS = [""] * len(LABELS)


def simulate_evaluation(accuracy=0.95, coverage=0.9, unknown_rate=0.2, seed=0, is_seen=None, rejected_class=None):
    """Return a stub evaluation whose outcomes are drawn with these probabilities."""
    draws = np.random.default_rng(seed).random((3, len(LABELS)))
    outcomes = PredictionOutcomes(
        LABELS,
        draws[0] < accuracy,
        (draws[1] < coverage) & (rejected_class != LABELS),
        draws[2] < unknown_rate,
        best=LABELS,
    )
    return SimpleNamespace(
        recognizer=SimpleNamespace(bundle=SimpleNamespace(attachments={})),
        get_outcomes=lambda: outcomes,
        find_seen_chips=lambda: None if is_seen is None else np.append(is_seen, INDICES < 0),
    )


def compare_outcome(old, new, groups=NO_GROUPS):
    return compare_evaluations(old, new, groups, NO_GROUPS).outcome


@pytest.mark.parametrize("change", [{"accuracy": 0.85}, {"coverage": 0.7}, {"coverage": 0}, {"unknown_rate": 0.5}])
def test_compare_detects_regression_in_each_score_component(change):
    assert compare_outcome(simulate_evaluation(), simulate_evaluation(seed=1, **change)) == "worse"
    assert compare_outcome(simulate_evaluation(seed=1, **change), simulate_evaluation()) == "better"


def test_compare_reports_same_for_sampling_noise():
    outcomes = [compare_outcome(simulate_evaluation(), simulate_evaluation(seed=seed)) for seed in range(40)]
    assert outcomes[0] == "same"
    assert outcomes.count("same") >= 34


def test_compare_ignores_regression_in_one_of_few_groups():
    regressed = simulate_evaluation()
    regressed.get_outcomes().is_correct[:200] = False
    assert compare_outcome(simulate_evaluation(), regressed) == "worse"
    assert compare_outcome(simulate_evaluation(), regressed, [*map(str, INDICES // 200)]) == "same"


@pytest.mark.parametrize("count", [1, 2])
def test_compare_detects_severe_regression_in_every_group(count):
    groups = [*map(str, INDICES * count // len(INDICES))]
    regressed = simulate_evaluation(coverage=0.5)
    regressed.get_outcomes().is_accepted[:500] = False
    assert compare_outcome(simulate_evaluation(), regressed, groups) == "worse"
    assert compare_outcome(regressed, simulate_evaluation(), groups) == "same"


def test_compare_detects_single_class_regression_despite_overall_gain():
    comparison = compare_evaluations(
        simulate_evaluation(coverage=0.7), simulate_evaluation(coverage=0.99, rejected_class="c"), NO_GROUPS, NO_GROUPS
    )
    assert comparison.changes["score"].low > 0
    assert (comparison.outcome, comparison.reason.split()[-1]) == ("worse", "c")


def test_compare_uses_accuracy_at_zero_coverage():
    assert compare_outcome(simulate_evaluation(0.6, 0, 0), simulate_evaluation(0.4, 0, 0)) == "worse"


def test_compare_ignores_gains_on_training_chips():
    new = simulate_evaluation(accuracy=0.8, is_seen=INDICES < 500)
    new.get_outcomes().is_correct[:500] = True
    assert compare_outcome(simulate_evaluation(accuracy=0.8), new) == "same"
    assert (
        compare_outcome(simulate_evaluation(accuracy=0.5), simulate_evaluation(accuracy=1, is_seen=INDICES >= 0))
        == "same"
    )
    assert compare_outcome(simulate_evaluation(), simulate_evaluation(accuracy=0.5, is_seen=INDICES >= 0)) == "worse"


@pytest.mark.parametrize(
    ("net_true_positives", "expected"),
    [([80, 81, 79, 80], "same"), ([70, 74, 72, 71], "worse"), ([80, 80, 0, 0], "worse"), ([90, 94, 92, 91], "better")],
)
def test_compare_includes_detection_metrics(net_true_positives, expected):
    metrics = DetectionMetricsAccumulator(box_count=400).compute_metrics()
    detection_metrics = DetectionEvaluation(metrics, [80] * 4), DetectionEvaluation(metrics, net_true_positives)
    assert (
        compare_evaluations(
            simulate_evaluation(), simulate_evaluation(), NO_GROUPS, NO_GROUPS, detection_metrics
        ).outcome
        == expected
    )
    assert (
        compare_evaluations(
            simulate_evaluation(), simulate_evaluation(accuracy=0.7), NO_GROUPS, NO_GROUPS, detection_metrics
        ).outcome
        == "worse"
    )
