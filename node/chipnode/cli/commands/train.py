"""The `chipnode train` command."""

from pathlib import Path

from chipnode.cli.options import DEFAULT_LIMITS, BandOption, LimitOptions
from chipnode.cli.summary import print_saved_bundle
from chipnode.recognition.bundle import Scale


def train(
    data: Path,
    /,
    *more: Path,
    out: Path,
    recipe: str = "sar",
    limits: LimitOptions = DEFAULT_LIMITS,
    scale: Scale | None = None,
    band: BandOption = (),
    detector: Path | None = None,
    detector_effort: float = 1.0,
) -> None:
    """Train a bundle on labelled chips or boxes. Its thresholds maximize coverage within two error limits.

    Args:
        data: A directory with one subdirectory per class, or a CSV list with path, label and optionally group.
            Boxes in frames (CSV, COCO, YOLO, Pascal VOC or MOT) train a detector too.
        more: Further DATA, to train on together with the first.
        out: The bundle to write.
        recipe: sar, thermal, hpsmcf, svm-dtw, or a TOML file of your own.
        scale: The unit of a radar chip's values: amplitude (linear, unless the recipe sets another), power or decibels.
        detector: Use this detector instead of training one: an ONNX export of YOLOv8, YOLO11 or YOLO26, or a bundle.
        detector_effort: Multiplies the detector's training steps. A lower value is faster, and less accurate.
    """
    # scikit-learn takes a second to import, which `--help` and a mistyped option need not wait for.
    from chipnode_export.training import workflow

    bundle = workflow.train(
        data,
        *more,
        out=out,
        recipe=recipe,
        scale=scale,
        band=band,
        detector=detector,
        detector_effort=detector_effort,
        **vars(limits),
    )
    print_saved_bundle(bundle, out)
