"""The `chipnode evaluate` command."""

from pathlib import Path
from typing import Annotated

from chipnode.cli.formatting import escape_control_characters, format_class_table, print_json
from chipnode.cli.options import POSITIVE_PARAMETER, BandOption, JsonFlag, PathList
from chipnode.recognition.bundle import Bundle
from chipnode.utils.allocator import keep_freed_memory
from chipnode.utils.errors import ChipnodeError
from chipnode_export.detection.scoring import DetectionMetrics
from chipnode_export.evaluation import workflow
from chipnode_export.evaluation.evaluator import ChipMetrics, EvaluationResult
from chipnode_export.metrics import TrackMetrics


def evaluate(
    bundle: Path,
    data: Path,
    /,
    *,
    unknown: PathList = (),
    band: BandOption = (),
    looks: Annotated[int | None, POSITIVE_PARAMETER] = None,
    json: JsonFlag = False,
    report: Path | None = None,
) -> None:
    """Measure a bundle on labelled chips that it was not trained on.

    Args:
        bundle: A bundle from `chipnode train`.
        data: Chips of the bundle's classes: class directories or a CSV list. Boxes in frames measure detection too.
        unknown: Chips of other classes, which should be rejected. Repeatable.
        looks: Also measure tracks of this many observations of one group, or of one class if there are no groups.
        report: An HTML page to write: detection, confusion, error limits, cost, and images of the errors.
    """
    keep_freed_memory()
    result = workflow.evaluate(bundle, data, unknown=unknown, band=band, looks=looks, report=report)
    if json:
        print_json(result.to_dict())
    else:
        print(_format_result(result, bundle))
    if report and not result.chips:
        raise ChipnodeError(f"--report {report} was not written, as it needs boxes of the bundle's classes")


def _format_result(result: EvaluationResult, bundle: Path) -> str:
    tables = []
    if result.chips:
        level_names = [level.name for level in Bundle.load(bundle).manifest.levels]
        tables.append(_format_chip_table(result.chips, result.tracks, level_names))
    if result.detection:
        tables.append(_format_detection_table(result.detection))
    return "\n\n".join(tables)


def _format_chip_table(metrics: ChipMetrics, tracks: TrackMetrics | None, level_names: list[str]) -> str:
    descriptions = {
        "accuracy": f"of {metrics.chip_count} known chips have the correct best class",
        "balanced_accuracy": "the same, averaged over classes",
        "accepted": "of known chips are recognized",
        "precision": "of those have the correct label",
        "rejected": f"of {metrics.unknown_chip_count} unknown chips are not recognized",
    }
    rows = [(key, value, text) for key, text in descriptions.items() if (value := getattr(metrics, key)) is not None]
    levels = zip(level_names, metrics.exit_fractions, metrics.level_accuracies, strict=True)
    for level_number, (name, exit_fraction, accuracy) in enumerate(levels, start=1):
        rows.append(
            (
                f"level {level_number} {escape_control_characters(name)}",
                exit_fraction,
                f"exit here; its accuracy alone is {accuracy:.2%}",
            )
        )
    width = max(len(name) for name, _, _ in rows)
    lines = [f"{name:<{width}}  {value:7.2%}  {text}" for name, value, text in rows]
    if tracks:
        values = ", ".join(f"{key} {value:.2%}" for key in descriptions if (value := getattr(tracks, key)) is not None)
        lines.append(f"tracks of {tracks.observation_count} observations: {values}")
    return "\n".join([*lines, "", format_class_table(metrics.by_class)])


def _format_detection_table(metrics: DetectionMetrics) -> str:
    descriptions = {
        "found_f1": f"F1 for detecting the objects in {metrics.boxes} boxes",
        "named_f1": "F1 for detecting and labelling them",
        "false_per_frame": f"false detections per frame, over {metrics.frames} frames",
        "ap50": "average precision at IoU 0.5, with classes ignored",
        "map50": "the same for each class, averaged",
        "map50_95": "the same, averaged over IoU 0.5 to 0.95",
        "objects_tracked": f"of {metrics.objects} objects have a track",
        "tracks_per_object": "for each of those",
        "false_tracks_per_minute": f"{metrics.false_tracks} tracks belong to no object",
        "idf1": "identity F1 at IoU 0.5",
        "hota": "higher-order tracking accuracy",
    }
    rows = [(key, value, text) for key, text in descriptions.items() if (value := getattr(metrics, key)) is not None]
    width = max(len(key) for key, _, _ in rows)
    return "\n".join(f"{key:<{width}}  {value:7.3f}  {text}" for key, value, text in rows)
