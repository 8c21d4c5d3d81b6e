"""The `chipnode calibrate` command."""

from pathlib import Path

from chipnode.cli.options import DEFAULT_LIMITS, BandOption, LimitOptions
from chipnode.cli.summary import print_saved_bundle
from chipnode.files.outputs import prepare_output
from chipnode.recognition.recognizer import Recognizer
from chipnode.utils.errors import ChipnodeError
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.dataset_loader import load_test_datasets
from chipnode_export.evaluation.evaluator import evaluate_chips
from chipnode_export.training.recalibration import recalibrate_bundle


def calibrate(
    bundle: Path, /, *data: Path, out: Path, limits: LimitOptions = DEFAULT_LIMITS, band: BandOption = ()
) -> None:
    """Select a bundle's thresholds for new error limits, without retraining.

    Args:
        bundle: A file from `chipnode train`.
        data: New labelled chips from the deployment site. Default: the held-out scores stored in the bundle.
        out: The bundle to write. It may be the same file as BUNDLE.
    """
    recognizer = Recognizer.load(bundle)
    prepare_output(out, *data, *limits.unknown)
    known_dataset, unknown_dataset = load_test_datasets(
        data, limits.unknown, recognizer.manifest.modality, recognizer.classes, recognizer.manifest.resolve_bands(band)
    )
    if data and not known_dataset:
        paths = ", ".join(map(str, data))
        raise ChipnodeError(f"no box in DATA ({paths}) has a class of {bundle}; check the labels")
    error_limits = ErrorLimits.from_options(limits.max_wrong, limits.max_unknown, limits.accept)
    calibrated_bundle = recalibrate_bundle(evaluate_chips(recognizer, known_dataset, unknown_dataset), error_limits)
    calibrated_bundle.save(out)
    print_saved_bundle(calibrated_bundle, out)
