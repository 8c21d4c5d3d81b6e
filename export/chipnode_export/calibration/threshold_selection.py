"""Selection of a bundle's thresholds from error limits, and the record of the resulting metrics."""

import logging
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from chipnode.recognition.bundle import Bundle
from chipnode.recognition.cascade import ExitPolicy, ResultCode, replay_cascade
from chipnode.recognition.evidence import CLASSES
from chipnode.recognition.training_record import ClassMetrics
from chipnode_export.calibration.background import separate_background
from chipnode_export.calibration.data import MIN_UNKNOWN_GROUPS, CalibrationData
from chipnode_export.calibration.error_limits import DEFAULT_ACCEPT, ErrorLimits
from chipnode_export.calibration.threshold_search import ThresholdSearch, compute_conservative_coverage
from chipnode_export.calibration.track_thresholds import apply_track_limits
from chipnode_export.metrics import (
    ClassificationMetrics,
    PredictionOutcomes,
    TrackMetrics,
    compute_balanced_fraction,
    compute_exit_fractions,
)

log = logging.getLogger(__name__)


_LOW_COVERAGE = 0.3
"""A coverage below this fraction of `accept` gets a note that gives the cause."""

_LOW_ACCURACY = 0.7
"""An accuracy below this gets a note to check the labels and the recipe."""

_HIGH_GATED_FRACTION = 0.05
"""A fixed gate that rejects more than this fraction of the known chips gets a note."""

_SUGGESTED_LIMITS = [percent / 100 for percent in range(5, 101, 5)]
"""The values that a note may suggest for a limit that is too strict."""

_ALTERNATIVE_LIMITS = (
    ErrorLimits(0.01, 0.1),
    ErrorLimits(0.02, 0.2),
    ErrorLimits(),
    ErrorLimits(0.1, 0.5),
    ErrorLimits(0.2, 0.7),
    ErrorLimits(1, 1, DEFAULT_ACCEPT),
)


class AcceptanceMetrics(Struct, frozen=True):
    """The metrics that depend on the thresholds. `ClassificationMetrics` defines each."""

    accepted: float | None
    precision: float | None
    rejected: float | None


class HeldOutMetrics(ClassificationMetrics, frozen=True, kw_only=True):
    """A bundle's metrics on its calibration data, which it stores as `training.cross_validation`."""

    chip_count: int = field(name="chips")
    group_count: int = field(name="groups")
    effective_size: float
    """The number of independent chips that the correlated ones are worth, for measuring errors."""
    is_recalibrated: bool = field(name="fresh")
    """Whether new chips have replaced the cross-validated ones."""
    exit_fractions: list[float] = field(name="exits")
    level_accuracies: list[float] = field(name="alone")
    by_class: dict[str, ClassMetrics]
    tracks: TrackMetrics


def apply_limits(bundle: Bundle, held_out: CalibrationData, limits: ErrorLimits, *, log_warning: bool = True) -> Bundle:
    """Select the thresholds that maximize coverage of `held_out` subject to `limits`.

    With `log_warning`, a warning is logged if those thresholds accept no chip.

    Returns:
        A copy of `bundle` with those thresholds, their metrics, and `held_out` attached.

    Raises:
        ChipnodeError: `bundle` does not record its recipe.
    """
    held_out = separate_background(held_out, bundle.manifest)
    search = ThresholdSearch.from_bundle(bundle, held_out)
    selected = search.find_best_policy(limits)
    bundle = bundle.replace_manifest_fields(policy=selected.policy)
    bundle, track_metrics = apply_track_limits(bundle, held_out, limits)
    metrics = _compute_held_out_metrics(bundle, held_out, search.effective_size, track_metrics)
    if log_warning and not selected.coverage:
        log.warning("this bundle accepts no chip: no threshold meets its error limits (%s)", limits.format_options())
    missing_objects = _count_missing_objects(bundle, search, limits, metrics)
    record: dict[str, Any] = {
        "limits": msgspec.to_builtins(limits) | {"bound": search.find_binding_limit(limits)},
        "cross_validation": msgspec.to_builtins(metrics),
        "other_limits": [
            {"options": alternative.format_options()}
            | msgspec.to_builtins(compute_acceptance_metrics(search.find_best_policy(alternative).policy, held_out))
            for alternative in list_alternative_limits(limits)
        ],
        "missing_objects": missing_objects,
        "notes": [*_generate_notes(search, limits, held_out, metrics, missing_objects)],
    }
    return held_out.attach_to(bundle.replace_manifest_fields(training=bundle.manifest.training | record))


def list_alternative_limits(current: ErrorLimits) -> list[ErrorLimits]:
    """Return the standard choices of limits and `current`, strictest first."""
    return sorted({current, *_ALTERNATIVE_LIMITS}, key=msgspec.structs.astuple)


def compute_acceptance_metrics(policy: ExitPolicy, held_out: CalibrationData) -> AcceptanceMetrics:
    """Measure `policy` on `held_out`. `rejected` is the lower of the left-out classes' and the unknown examples'."""
    known = held_out.known
    metrics = PredictionOutcomes.from_cascade_results(
        replay_cascade(policy, known.evidence), known.labels
    ).compute_metrics()
    rejection_rates = [
        compute_balanced_fraction(replay_cascade(policy, sample.evidence).code != ResultCode.RECOGNIZED, sample.labels)
        or 0.0
        for sample in held_out.unknown_samples
    ]
    return AcceptanceMetrics(metrics.accepted, metrics.precision, min(rejection_rates, default=None))


def _compute_held_out_metrics(
    bundle: Bundle, held_out: CalibrationData, effective_size: float, track_metrics: TrackMetrics
) -> HeldOutMetrics:
    known = held_out.known
    policy = bundle.manifest.policy
    results = replay_cascade(policy, known.evidence)
    class_names = np.array(bundle.manifest.classes)
    outcomes = PredictionOutcomes.from_cascade_results(results, known.labels)._replace(
        labels=class_names[known.labels], best=class_names[results.best]
    )
    return HeldOutMetrics(
        **asdict(outcomes.compute_metrics()) | asdict(compute_acceptance_metrics(policy, held_out)),
        chip_count=len(known.labels),
        group_count=len(np.unique(known.groups)),
        effective_size=round(effective_size, 1),
        is_recalibrated=bool(held_out.calibration_fingerprints.size),
        exit_fractions=compute_exit_fractions(results.level, len(known.evidence)),
        level_accuracies=(known.evidence[..., CLASSES].argmax(axis=2) == known.labels).mean(axis=1).tolist(),
        by_class=outcomes.compute_class_metrics(),
        tracks=track_metrics,
    )


def _count_missing_objects(
    bundle: Bundle, search: ThresholdSearch, limits: ErrorLimits, metrics: HeldOutMetrics
) -> dict[str, int | None]:
    """Return the result of `count_missing_objects` by name, for the classes that rarely get their label."""
    min_coverage = _LOW_COVERAGE * limits.accept
    rare_labels = [
        label
        for label, row in metrics.by_class.items()
        if (row.predicted_count or 0) * (row.precision or 0) < min_coverage * row.chip_count
        and label != bundle.manifest.background
    ]
    if not rare_labels or limits.max_wrong == 1:
        return {}
    counts = dict(
        zip(bundle.manifest.classes, search.count_missing_objects(limits.max_wrong, min_coverage), strict=True)
    )
    return {label: counts[label] for label in rare_labels if counts[label] != 0}


def _generate_notes(
    search: ThresholdSearch,
    limits: ErrorLimits,
    held_out: CalibrationData,
    metrics: HeldOutMetrics,
    missing_objects: dict[str, int | None],
) -> Iterator[str]:
    """Yield notes on a bundle's thresholds. `metrics` are their held-out metrics under `limits`."""
    if (metrics.accepted or 0) < _LOW_COVERAGE * limits.accept and (
        binding_limit := search.find_binding_limit(limits)
    ) != "accept":
        yield _explain_low_coverage(search, limits, binding_limit, metrics)
    if counts := [f"{count} more of {label}" for label, count in missing_objects.items() if count]:
        yield (
            f"Some labels have too few objects to show that they meet --max-wrong {limits.max_wrong:g}, so few or no "
            f"chips get them. Add objects from new scenes: about {', '.join(counts)}."
        )
    if labels := [label for label, count in missing_objects.items() if count is None]:
        yield (
            f"Few or no chips get these labels, as they are too often wrong for --max-wrong {limits.max_wrong:g}: "
            f"{', '.join(labels)}. Add varied chips of them, and of the classes that they are confused with."
        )
    if (metrics.accuracy or 0) < _LOW_ACCURACY:
        yield (
            f"Only {metrics.accuracy:.0%} of the held-out chips have the correct best class. "
            "Check the labels, and that the recipe suits the sensor (--recipe sar or --recipe thermal)."
        )
    if limits.max_unknown < 1 and not held_out.left_out_classes:
        yield _explain_missing_estimate(limits, held_out)
    if (gated_fraction := 1 - search.max_coverage) > _HIGH_GATED_FRACTION:
        yield (
            f"{gated_fraction:.0%} of the known chips are rejected under any limits, as they have no salient object "
            "or are unlike every training chip. Inspect them with `chipnode classify --explain`."
        )


def _explain_low_coverage(
    search: ThresholdSearch, limits: ErrorLimits, binding_limit: str, metrics: HeldOutMetrics
) -> str:
    summary = "The bundle accepts few chips" if metrics.accepted else "The bundle accepts no chip"
    limit = f"{100 * getattr(limits, binding_limit):g}%"
    if binding_limit == "max_unknown":
        cause = f"at any lower threshold, over {limit} of unknown samples might be accepted"
        remedy = "Add chips, or examples with --unknown"
    elif 1 - (metrics.accuracy or 0) < limits.max_wrong:
        units = "chips" if metrics.group_count == metrics.chip_count else "groups"
        cause = f"{metrics.group_count} {units} are too few to show that under {limit} of its labels are wrong"
        remedy = f"Add {units}"
    else:
        cause = f"even at high confidence, over {limit} of the labels might be wrong"
        remedy = "Add chips of other objects and scenes, or merge the classes that `evaluate --report` shows confused"
    relaxed_limits = [
        replace(limits, **{binding_limit: value})
        for value in _SUGGESTED_LIMITS
        if value > getattr(limits, binding_limit)
    ]
    index = bisect_left(relaxed_limits, _LOW_COVERAGE, key=lambda relaxed: search.find_best_policy(relaxed).coverage)
    suggested_limits = [*relaxed_limits, ErrorLimits(1, 1, limits.accept)][index]
    return (
        f"{summary}, because {cause}. {remedy}. Or relax the limits: "
        f"`chipnode calibrate` with {suggested_limits.format_options()} "
        f"would accept {search.find_best_policy(suggested_limits).coverage:.0%}."
    )


def _explain_missing_estimate(limits: ErrorLimits, held_out: CalibrationData) -> str:
    cause = "with only two classes" if len(held_out.training_fingerprints) else "in a bundle of this version"
    summary = f"The acceptance rate of unknown samples cannot be estimated by leaving classes out {cause}."
    if held_out.can_estimate_unknown_rate:
        return f"{summary} It is measured on your examples, and holds only for objects like them."
    return (
        f"{summary} A conservative gate is used instead, which accepts at most "
        f"{compute_conservative_coverage(limits.max_unknown):.0%} of the "
        f"known chips. To measure the rate, pass {MIN_UNKNOWN_GROUPS} or more different objects with --unknown; "
        "to disable the gate, pass --max-unknown 1."
    )
