"""The workflow of `chipnode evaluate`: load the data, measure chips, tracks and detection, and write the report."""

import logging
from collections.abc import Sequence
from pathlib import Path

from chipnode.files.outputs import prepare_output
from chipnode.recognition.recognizer import Recognizer
from chipnode.utils.errors import translate_write_errors
from chipnode_export.dataset_loader import DataPaths, load_test_datasets, to_path_list
from chipnode_export.evaluation.detection import evaluate_detection
from chipnode_export.evaluation.evaluator import ChipMetrics, EvaluationResult, evaluate_chips

log = logging.getLogger(__name__)


def evaluate(
    bundle: str | Path,
    data: str | Path,
    /,
    *,
    unknown: DataPaths = (),
    band: Sequence[int] = (),
    looks: int | None = None,
    report: str | Path | None = None,
) -> EvaluationResult:
    """Measure a bundle on labelled chips or boxes that it was not trained on, as `chipnode evaluate` does.

    Args:
        bundle: A file from `train`.
        data: Chips of the bundle's classes: class directories or a CSV list. Boxes measure detection too.
        unknown: Chips of other classes, which should be rejected.
        band: The bands to read from each file, numbered from 1. The default is the bands of training.
        looks: Also measure tracks of this many observations of one group, or of one class if there are no groups.
        report: An HTML page to write. It is not written if `data` has no chip of a class of the bundle.

    Returns:
        The metrics. Their `to_dict()` is what `chipnode evaluate --json` prints.

    Raises:
        ChipnodeError: A file cannot be read, `report` cannot be written, a chip's label is not a class of the bundle,
            or `looks` is less than 1.
    """
    bundle = Path(bundle)
    data = Path(data)
    unknown_sources = to_path_list(unknown)
    recognizer = Recognizer.load(bundle)
    if report:
        prepare_output(Path(report), bundle, data, *unknown_sources)
    dataset, unknown_dataset = load_test_datasets(
        [data],
        unknown_sources,
        recognizer.manifest.modality,
        recognizer.classes,
        recognizer.manifest.resolve_bands(band),
    )
    detection = evaluate_detection(recognizer, dataset.frames) if dataset.frames else None
    detection_metrics = detection.metrics if detection else None
    if not dataset:
        no_report = ", and no report is written" if report else ""
        log.warning("no box of %s is of a class of the bundle, so only detection is measured%s", data, no_report)
        return EvaluationResult(detection=detection_metrics)
    evaluation = evaluate_chips(recognizer, dataset, unknown_dataset, masses=looks is not None)
    metrics = evaluation.compute_metrics()
    warn_if_trained_on(bundle, metrics)
    tracks = None if looks is None else evaluation.compute_track_metrics(looks)
    if report:
        # Only a report needs jinja2.
        from chipnode_export.evaluation.report import render_report

        page = render_report(evaluation, f"{bundle.name} on {data.resolve().name}", tracks, detection)
        with translate_write_errors(Path(report)):
            Path(report).write_text(page, encoding="utf-8", errors="replace")
    return EvaluationResult(metrics, tracks, detection_metrics)


def warn_if_trained_on(bundle: Path, metrics: ChipMetrics) -> None:
    """Log a warning if `bundle` was trained or calibrated on any of the chips that `metrics` were measured on."""
    if metrics.seen_chip_count:
        log.warning(
            "%s was trained on (or calibrated on) %d of these %d chips, so its metrics are too optimistic; "
            "evaluate it on other chips",
            *(bundle, metrics.seen_chip_count, metrics.chip_count + metrics.unknown_chip_count),
        )
