"""The report: an evaluation as one self-contained HTML page."""

import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jinja2
import msgspec
import numpy as np

from chipnode.recognition.cascade import ExitThresholds, replay_cascade
from chipnode.recognition.recognizer import reject_class
from chipnode.utils.percentages import compute_complement, format_percent
from chipnode_export.calibration.background import separate_background
from chipnode_export.calibration.data import CalibrationData
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.calibration.threshold_search import ThresholdSearch
from chipnode_export.calibration.threshold_selection import (
    AcceptanceMetrics,
    compute_acceptance_metrics,
    list_alternative_limits,
)
from chipnode_export.evaluation.detection import DetectionEvaluation
from chipnode_export.evaluation.evaluator import ChipMetrics, Evaluation
from chipnode_export.evaluation.report.chip_gallery import (
    ChipGallery,
    get_accepted_label,
    get_rejection_reason,
    get_wrong_class,
)
from chipnode_export.evaluation.report.detection import DetectionReport
from chipnode_export.metrics import ClassificationMetrics, PredictionOutcomes, TrackMetrics

_MAX_CONFUSION_ROWS = 8
"""The maximum number of rows in the report's table of most frequent confusions."""
_MAX_LISTED_BOXES = 1000
"""The maximum length of a list of detection errors. A video can have one in every frame."""

_DETECTION_DESCRIPTIONS = {
    "false_per_frame": "false detections per frame",
    "ap50": "average precision at IoU 0.5, with classes ignored",
    "map50": "average precision at IoU 0.5, averaged over classes",
    "map50_95": "the same, averaged over IoU 0.5 to 0.95",
    "objects_tracked": "the fraction of objects that have a track",
    "tracks_per_object": "tracks for each of those objects",
    "false_tracks_per_minute": "tracks that belong to no object",
    "idf1": "identity F1 at IoU 0.5",
    "hota": "higher-order tracking accuracy",
}
_BIDI_CONTROL = re.compile("[\u202a-\u202e\u2066-\u2069]")
"""The Unicode embeddings, overrides and isolates, which would reorder the text around a name."""


class LevelRow(NamedTuple):
    """One row of the report's table of levels."""

    name: str
    thresholds: ExitThresholds
    exit_fraction: float
    """The fraction of known chips that exit at this level."""
    reached_fraction: float
    """The fraction of known chips on which the level runs."""
    accuracy: float
    """The level's accuracy when it classifies every chip by itself."""
    cost_us: float
    """The processor time per chip in a batch, in microseconds."""


class UnknownClassRow(NamedTuple):
    """The unknown chips that share a label."""

    label: str
    chip_count: int
    rejected: float
    most_predicted_label: str | None
    """The most frequent label among the accepted chips."""


class AlternativeLimitsRow(NamedTuple):
    """The metrics that a bundle would have if `calibrate` set `limits`."""

    limits: ErrorLimits
    is_current: bool
    """Whether `limits` are the bundle's current limits."""
    held_out_metrics: AcceptanceMetrics
    """The metrics that `calibrate` would print."""
    test_metrics: ClassificationMetrics
    """The metrics that `evaluate` would measure on the test chips."""


def evaluate_alternative_limits(evaluation: Evaluation) -> list[AlternativeLimitsRow]:
    """Return a row for each choice of limits, strictest first; none if the bundle has no calibration data."""
    bundle = evaluation.recognizer.bundle
    if (held_out := CalibrationData.from_bundle(bundle)) is None:
        return []
    held_out = separate_background(held_out, bundle.manifest)
    search = ThresholdSearch.from_bundle(bundle, held_out)
    current = msgspec.convert(bundle.manifest.training["limits"], ErrorLimits)
    labels = np.array([bundle.manifest.classes.index(label) for label in evaluation.dataset.labels])

    def evaluate_limits(limits: ErrorLimits) -> AlternativeLimitsRow:
        policy = bundle.manifest.policy if limits == current else search.find_best_policy(limits).policy
        known_results = replay_cascade(policy, evaluation.known.evidence)
        unknown_results = replay_cascade(policy, evaluation.unknown.evidence)
        # A chip that is accepted as the background class gets no label.
        if background := bundle.manifest.background:
            for results in known_results, unknown_results:
                reject_class(results, bundle.manifest.classes.index(background))
        test_metrics = PredictionOutcomes.from_cascade_results(known_results, labels, unknown_results).compute_metrics()
        return AlternativeLimitsRow(
            limits, limits == current, compute_acceptance_metrics(policy, held_out), test_metrics
        )

    return [*map(evaluate_limits, list_alternative_limits(current))]


def render_report(
    evaluation: Evaluation, title: str, tracks: TrackMetrics | None = None, detection: DetectionEvaluation | None = None
) -> str:
    """Render an evaluation as an HTML page that needs no other file.

    Args:
        evaluation: The results on chips.
        title: The page's heading.
        tracks: The metrics of tracks, if they were measured.
        detection: The results on boxes, if there are any. They come first on the page.

    Returns:
        The page's source.

    Raises:
        ChipnodeError: A chip or frame that the page shows cannot be read again.
    """
    metrics = evaluation.compute_metrics()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        finalize=_escape_bidi_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": partial(format_percent, decimals=2),
        "complement": compute_complement,
        "thousands": "{:,}".format,
        "plural": _format_count,
    }
    confusion = Counter(
        zip(evaluation.dataset.labels, (decision.best for decision in evaluation.known.decisions), strict=True)
    )
    levels = _build_level_rows(evaluation, metrics)
    return environment.get_template("page.html").render(
        title=title,
        bundle=evaluation.recognizer.bundle,
        classes=evaluation.recognizer.classes,
        metrics=metrics,
        tracks=tracks,
        detection=DetectionReport(detection) if detection else None,
        detection_descriptions=_DETECTION_DESCRIPTIONS,
        max_listed_boxes=_MAX_LISTED_BOXES,
        confusion=confusion,
        confusion_columns=[*dict.fromkeys([*evaluation.recognizer.classes, *(best for _, best in confusion)])],
        top_confusions=[(*pair, count) for pair, count in confusion.most_common() if pair[0] != pair[1]][
            :_MAX_CONFUSION_ROWS
        ],
        alternatives=_group_equal_results(evaluate_alternative_limits(evaluation)),
        unknown_classes=_build_unknown_class_rows(evaluation),
        levels=levels,
        cost_us=sum(level.reached_fraction * level.cost_us for level in levels),
        known_errors=ChipGallery(evaluation.dataset, evaluation.known.decisions, get_wrong_class),
        rejections=ChipGallery(evaluation.dataset, evaluation.known.decisions, get_rejection_reason),
        unknown_errors=ChipGallery(evaluation.unknown_dataset, evaluation.unknown.decisions, get_accepted_label),
    )


def _escape_bidi_controls(value: object) -> object:
    if isinstance(value, str | Path) and _BIDI_CONTROL.search(text := str(value)):
        return _BIDI_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    return value


def _format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def _group_equal_results(rows: list[AlternativeLimitsRow]) -> list[list[AlternativeLimitsRow]]:
    """Group the `rows` whose displayed metrics are all equal. The bundle's own limits come first in their group."""
    groups: dict[object, list[AlternativeLimitsRow]] = {}
    for row in rows:
        key = tuple((part.accepted, part.precision, part.rejected) for part in (row.held_out_metrics, row.test_metrics))
        groups.setdefault(key, []).append(row)
    return [sorted(group, key=lambda row: not row.is_current) for group in groups.values()]


def _build_level_rows(evaluation: Evaluation, metrics: ChipMetrics) -> list[LevelRow]:
    exits = metrics.exit_fractions
    manifest = evaluation.recognizer.manifest
    costs_us = 1e6 * evaluation.known.level_times_s / metrics.chip_count
    return [
        LevelRow(
            level.name, thresholds, exits[index], sum(exits[index:]), metrics.level_accuracies[index], costs_us[index]
        )
        for index, (level, thresholds) in enumerate(zip(manifest.levels, manifest.policy.exits, strict=True))
    ]


def _build_unknown_class_rows(evaluation: Evaluation) -> list[UnknownClassRow]:
    label_counts: dict[str, Counter[str | None]] = {}
    for label, decision in zip(evaluation.unknown_dataset.labels, evaluation.unknown.decisions, strict=True):
        label_counts.setdefault(label, Counter())[decision.label] += 1
    rows = []
    for label, counts in label_counts.items():
        predicted_labels = (name for name, _ in counts.most_common() if name is not None)
        rows.append(UnknownClassRow(label, counts.total(), counts[None] / counts.total(), next(predicted_labels, None)))
    return sorted(rows, key=lambda row: row.rejected)
