"""The `chipnode compare` command."""

import logging
import math
import sys
from pathlib import Path

from chipnode.cli.formatting import escape_control_characters, format_table, print_json
from chipnode.cli.options import BandOption, JsonFlag, PathList
from chipnode.recognition.recognizer import Recognizer
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.percentages import compute_complement, format_percent
from chipnode_export.confidence_intervals import ConfidenceInterval
from chipnode_export.dataset_loader import load_test_datasets
from chipnode_export.evaluation.comparison import WRONG_LABEL_COST, Comparison, compare_evaluations
from chipnode_export.evaluation.detection import evaluate_detection
from chipnode_export.evaluation.evaluator import ChipMetrics, EvaluationResult, evaluate_chips
from chipnode_export.evaluation.workflow import warn_if_trained_on

log = logging.getLogger(__name__)

_RATE_TITLES = {
    "accuracy": "accuracy",
    "right_names": "correct labels",
    "wrong_names": "wrong labels",
    "unknown_named": "unknown accepted",
}
_SCORE_TITLES = {
    "score": f"score (correct − {WRONG_LABEL_COST:g} × wrong − unknown)",
    "detection": "true − false detections",
}


def compare(
    old: Path, new: Path, data: Path, /, *, unknown: PathList = (), band: BandOption = (), json: JsonFlag = False
) -> None:
    """Compare a new bundle with an old one. The exit status is 1 if the new one is worse.

    Args:
        old: The deployed bundle.
        new: The candidate replacement.
        data: Labelled chips that neither bundle was trained on: class directories or a CSV list. With box annotations,
            the detectors are compared too.
        unknown: Chips of other classes, which should be rejected. Repeatable.
    """
    recognizers = Recognizer.load(old), Recognizer.load(new)
    if len({recognizer.manifest.modality for recognizer in recognizers}) > 1:
        raise ChipnodeError(f"{old} and {new} have different modalities; pass two bundles of the same modality")
    bands, new_bands = (recognizer.manifest.resolve_bands(band) for recognizer in recognizers)
    if bands != new_bands:
        raise ChipnodeError(
            f"{old} and {new} were trained on different bands; pass --band to give both the same bands, "
            "or run `chipnode evaluate` on each"
        )
    classes = {name for recognizer in recognizers for name in recognizer.classes}
    known_dataset, unknown_dataset = load_test_datasets(
        [data], unknown, recognizers[0].manifest.modality, classes, bands
    )
    if not known_dataset:
        raise ChipnodeError(f"no box in {data} has a class of either bundle; check the labels")
    evaluations = [
        evaluate_chips(recognizer, known_dataset, unknown_dataset, other_classes=classes) for recognizer in recognizers
    ]
    detection_evaluations = [
        evaluate_detection(recognizer, known_dataset.frames) for recognizer in recognizers if known_dataset.frames
    ]
    old_metrics, new_metrics = (evaluation.compute_metrics() for evaluation in evaluations)
    for path, metrics in (old, old_metrics), (new, new_metrics):
        warn_if_trained_on(path, metrics)
        if metrics.seen_chip_count is None:
            log.warning("%s does not record its training chips; make sure that DATA contains none of them", path)
    comparison = compare_evaluations(
        evaluations[0], evaluations[1], known_dataset.groups, unknown_dataset.groups, detection_evaluations
    )
    if json:
        print_json(
            {
                "old": EvaluationResult(
                    old_metrics, detection=detection_evaluations[0].metrics if detection_evaluations else None
                ).to_dict(),
                "new": EvaluationResult(
                    new_metrics, detection=detection_evaluations[1].metrics if detection_evaluations else None
                ).to_dict(),
                "verdict": comparison.outcome,
                "reason": comparison.reason,
                "changes": _serialize_intervals(comparison.changes),
                "by_class": _serialize_intervals(comparison.by_class),
            }
        )
    else:
        print(
            _format_overall_table(old_metrics, new_metrics, comparison),
            _format_class_changes(old_metrics, new_metrics, comparison),
            sep="\n\n",
        )
        print(f"\nverdict: {comparison.outcome} ({escape_control_characters(comparison.reason)})")
    if comparison.outcome == "worse":
        sys.exit(1)


def _serialize_intervals(changes: dict[str, ConfidenceInterval]) -> dict[str, dict[str, float]]:
    return {
        name: {"change": interval.mean, "low": interval.low, "high": interval.high}
        for name, interval in changes.items()
    }


def _format_overall_table(old_metrics: ChipMetrics, new_metrics: ChipMetrics, comparison: Comparison) -> str:
    def compute_rates(metrics: ChipMetrics) -> dict[str, float | None]:
        correct_rate = (metrics.accepted or 0) * (metrics.precision or 0)
        return {
            "accuracy": metrics.accuracy,
            "right_names": correct_rate,
            "wrong_names": (metrics.accepted or 0) - correct_rate,
            "unknown_named": compute_complement(metrics.rejected),
        }

    old_rates = compute_rates(old_metrics)
    new_rates = compute_rates(new_metrics)
    rows = [
        (title, format_percent(old_rates[key]), format_percent(new_rates[key]), _format_change(comparison.changes[key]))
        for key, title in _RATE_TITLES.items()
        if key in comparison.changes
    ]
    rows += [
        (title, "", "", _format_change(comparison.changes[key]))
        for key, title in _SCORE_TITLES.items()
        if key in comparison.changes
    ]
    return format_table(("metric", "old", "new", "change (95% interval)"), rows)


def _format_class_changes(old_metrics: ChipMetrics, new_metrics: ChipMetrics, comparison: Comparison) -> str:
    def format_row(name: str) -> list[object]:
        class_metrics = old_metrics.by_class[name], new_metrics.by_class[name]
        coverages = " -> ".join(format_percent(metrics.accepted) for metrics in class_metrics)
        precisions = " -> ".join(format_percent(metrics.precision) for metrics in class_metrics)
        return [name, class_metrics[0].chip_count, coverages, precisions, _format_change(comparison.by_class[name])]

    return format_table(
        ("class", "chips", "accepted", "precision", "change in score"), map(format_row, comparison.by_class)
    )


def _format_change(change: ConfidenceInterval) -> str:
    """Format `change` in percentage points, with its confidence interval."""
    bounds = f"{100 * change.low:+.1f} to {100 * change.high:+.1f}" if math.isfinite(change.margin) else "one group"
    return f"{100 * change.mean:+.1f} ({bounds})"
