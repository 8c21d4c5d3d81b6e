"""The bundle summary that `train`, `calibrate` and `inspect` print."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from chipnode.cli.formatting import escape_control_characters, format_class_table, format_table
from chipnode.files.formats.bands import format_band_options
from chipnode.recognition.bundle import Bundle, Manifest
from chipnode.recognition.training_record import (
    AlternativeLimits,
    DetectorSummary,
    StoredChipMetrics,
    StoredMetrics,
    TrainingRecord,
)
from chipnode.utils.percentages import compute_complement, format_percent

_NOTE_WIDTH = 100
"""The column at which training notes are wrapped."""


def print_saved_bundle(bundle: Bundle, path: Path) -> None:
    """Print the size and the summary of `bundle`, which has been saved to `path`."""
    print(
        f"Wrote {escape_control_characters(path)} ({path.stat().st_size / 1e6:.1f} MB)\n{format_bundle_summary(bundle)}"
    )


def format_bundle_summary(bundle: Bundle) -> str:
    """Format the contents and held-out metrics of `bundle`. Sections that a 0.1 bundle lacks are omitted."""
    training = TrainingRecord.from_manifest(bundle.manifest)
    fields = [("id", f"{bundle.id} (format version {bundle.manifest.version})")]
    fields += _iter_content_fields(bundle.manifest, training)
    sections = []
    if training.metrics:
        fields += _iter_metric_fields(training, training.metrics)
    if training.metrics and training.limits:
        sections = [format_class_table(training.metrics.by_class), _format_other_limits(training.other_limits)]
        sections += [
            textwrap.fill(escape_control_characters(note), _NOTE_WIDTH, break_on_hyphens=False)
            for note in training.notes
        ]
    return "\n\n".join(["\n".join(f"{title:<10} {text}" for title, text in fields), *sections])


def _iter_content_fields(manifest: Manifest, training: TrainingRecord) -> Iterator[tuple[str, str]]:
    recipe = training.recipe
    input_format = f", scale {manifest.scale}" * (manifest.scale != "linear") + ", two bands" * (manifest.bands == 2)
    input_format += f", read with {format_band_options(manifest.source_bands)}" * bool(manifest.source_bands)
    yield "modality", manifest.modality + input_format
    yield (
        "recipe",
        f"{escape_control_characters(recipe.name)}, {escape_control_characters(recipe.policy)}, "
        f"mu {manifest.policy.mu:g}",
    )
    for subject, choice in training.choices.items():
        yield "selected", escape_control_characters(f"{subject}: {choice}")
    yield "classes", ", ".join(map(escape_control_characters, manifest.classes))
    if manifest.chip_side_range:
        yield "chip size", "longer side of {} to {} pixels".format(*manifest.chip_side_range)
    if training.detector:
        yield "detector", _format_detector(training.detector)
    for level_number, (level, thresholds) in enumerate(
        zip(manifest.levels, manifest.policy.exits, strict=True), start=1
    ):
        formatted_thresholds = [
            f"{name} {value:.4g}" for name, value in msgspec.structs.asdict(thresholds).items() if value is not None
        ]
        yield (
            f"level {level_number}",
            f"{escape_control_characters(level.name)} on {escape_control_characters(level.view)}: "
            f"{', '.join(formatted_thresholds)}",
        )
    class_thresholds = [
        f"{escape_control_characters(label)} {'never' if threshold == 1 else format(threshold, '.4g')}"
        for label, threshold in zip(manifest.classes, manifest.policy.class_thresholds, strict=False)
        if threshold
    ]
    if class_thresholds:
        yield "by class", ", ".join(class_thresholds)


def _format_detector(detector: DetectorSummary) -> str:
    clauses = []
    if detector.imported_from:
        clauses.append(f"imported from {escape_control_characters(detector.imported_from)}")
    if detector.box_count:
        clauses.append(f"trained on {detector.box_count} boxes")
    if detector.held_out_f1 is not None:
        clauses.append(f"F1 {detector.held_out_f1:.2f} on held-out boxes")
    return "; ".join(clauses)


def _iter_metric_fields(training: TrainingRecord, metrics: StoredChipMetrics) -> Iterator[tuple[str, str]]:
    unknown_suffix = f" and {training.unknown_chip_count} unknown samples" if training.unknown_chip_count else ""
    yield "trained on", f"{sum(training.chip_counts)} chips{unknown_suffix}"
    if limits := training.limits:
        values = {"max_wrong": limits.max_wrong, "max_unknown": limits.max_unknown, "accept": limits.accept}
        limit_options = [
            f"--{name.replace('_', '-')} {value:g}{' (binding)' * (name == limits.binding_limit)}"
            for name, value in values.items()
        ]
        yield "limits", ", ".join(limit_options)
        origin = "fresh" if metrics.is_recalibrated else "cross-validated"
        group_suffix = f" in {metrics.group_count} groups" * (metrics.group_count < metrics.chip_count)
        if group_suffix and metrics.effective_size:
            group_suffix += f"; effective sample size {metrics.effective_size:.0f}"
        yield "tuned on", f"{metrics.chip_count} {origin} chips{group_suffix}"
    elif training.recipe.accept is not None:
        yield "limits", f"--accept {training.recipe.accept:g}"
    yield "held out", _format_metrics(metrics)
    if metrics.tracks:
        yield "as tracks", f"{_format_metrics(metrics.tracks)} (from {metrics.tracks.observation_count} observations)"
    yield "exits", ", ".join(f"{fraction:.0%}" for fraction in metrics.exit_fractions)


def _format_metrics(metrics: StoredMetrics) -> str:
    """Format held-out `metrics` as one line. Accuracy counts the best class of every chip, accepted or not."""
    line = f"{format_percent(metrics.accuracy)} accuracy; {format_percent(metrics.accepted)} accepted"
    if metrics.precision is not None:
        line += f", {format_percent(1 - metrics.precision)} error rate"
    if metrics.rejected is not None:
        line += f"; {format_percent(1 - metrics.rejected)} of unknown objects accepted"
    return line


def _format_other_limits(rows: Sequence[AlternativeLimits]) -> str:
    def format_row(row: AlternativeLimits) -> list[str]:
        rates = [row.accepted, compute_complement(row.precision), compute_complement(row.rejected)]
        return [row.options, *map(format_percent, rates)]

    return format_table(
        ("with `chipnode calibrate`", "accepted", "error rate", "unknown accepted"), map(format_row, rows)
    )
