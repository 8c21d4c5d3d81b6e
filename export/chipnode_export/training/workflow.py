"""The workflow of `chipnode train`: load the data, train a bundle, and attach a detector."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
from sklearn.base import BaseEstimator

from chipnode.detection.chips import DEFAULT_MIN_CHIP_SIDES, select_min_chip_side
from chipnode.detection.storage import has_detector
from chipnode.files.formats.bands import validate_band_numbers
from chipnode.files.outputs import prepare_output
from chipnode.recognition.batch import clean_chips
from chipnode.recognition.bundle import Bundle, Manifest, Scale
from chipnode.utils.errors import ChipnodeError
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.dataset import ChipDataset
from chipnode_export.dataset_loader import (
    DataPaths,
    drop_rare_box_classes,
    load_known_dataset,
    load_unknown_dataset,
    to_path_list,
)
from chipnode_export.detection.chip_mining import CLUTTER_LABEL, crop_detected_chips, mine_clutter_boxes
from chipnode_export.detection.importing import import_detector
from chipnode_export.detection.track_mining import mine_tracked_chips
from chipnode_export.detection.training import DetectorResult, train_box_detector
from chipnode_export.frame_loader import crop_labelled_chips
from chipnode_export.training.bundling import build_bundle, train_bundle
from chipnode_export.training.cross_validation import MIN_CHIPS_PER_CLASS, assign_groups
from chipnode_export.training.fitting import fit_levels
from chipnode_export.training.motion_model import add_motion_model
from chipnode_export.training.recipe import Recipe, load_recipe

log = logging.getLogger(__name__)


def train(
    data: DataPaths,
    /,
    *more: str | Path,
    out: str | Path | None = None,
    recipe: str | Path = "sar",
    estimator: BaseEstimator | None = None,
    max_wrong: float | None = None,
    max_unknown: float | None = None,
    accept: float | None = None,
    unknown: DataPaths = (),
    scale: Scale | None = None,
    band: Sequence[int] = (),
    detector: str | Path | None = None,
    detector_effort: float = 1.0,
) -> Bundle:
    """Train a bundle on labelled chips or boxes, as `chipnode train` does.

    Args:
        data: A directory with one subdirectory per class, or a CSV chip list. Boxes (CSV, COCO, YOLO, Pascal VOC
            or MOT) train a detector too.
        more: Further data, to train on together with `data`.
        out: The file to save the bundle to, if any.
        recipe: The name of a built-in recipe, or a TOML file.
        estimator: A scikit-learn classifier for the recipe's level of kind `estimator`. If the recipe has none, it
            replaces the recipe's levels. The command has no such option.
        max_wrong: The maximum error rate of each predicted label, on chips of known classes.
        max_unknown: The maximum fraction of unknown objects that get a label.
        accept: The maximum fraction of known chips that get a label. It disables the limits that are not given.
        unknown: Examples that should be rejected, such as clutter. They need no labels.
        scale: The unit of a radar chip's values. This and the three limits default to the recipe's.
        band: The bands to read from each file, numbered from 1. The bundle stores them. By default, all are read.
        detector: A YOLO ONNX export, or a bundle, whose detector is used instead of training one.
        detector_effort: Multiplies the detector's training steps, and so its training time.

    Returns:
        The trained bundle, which `chipnode.Recognizer` takes.

    Raises:
        ChipnodeError: An argument is invalid, `out` cannot be written, or the data is unreadable or insufficient.
    """
    if not 0 < detector_effort < math.inf:
        raise ChipnodeError(f"--detector-effort is {detector_effort}; pass a positive number, such as 0.5")
    bands = validate_band_numbers(band)
    sources = [*to_path_list(data), *to_path_list(more)]
    unknown_sources = to_path_list(unknown)
    if out is not None:
        prepare_output(Path(out), *sources, *unknown_sources, Path(recipe), *to_path_list(detector or ()))
    config = load_recipe(recipe).apply_overrides(max_wrong, max_unknown, accept, scale).apply_estimator(estimator)
    modality = config.modality
    detector_result = None if detector is None else import_detector(Path(detector), modality)
    dataset = drop_rare_box_classes(load_known_dataset(sources, modality, "train", bands), MIN_CHIPS_PER_CLASS)
    unknown_dataset = load_unknown_dataset(unknown_sources, modality, dataset.labels, "train", bands)
    if out is not None and not (detector_result or dataset.frames) and _is_bundle_with_detector(Path(out)):
        log.warning("--out %s has a detector, and the new bundle has none; pass a copy of it as --detector", out)
    if dataset.frames:
        bundle = _train_on_boxes(dataset, unknown_dataset, config, detector_result, detector_effort)
    else:
        bundle = train_bundle(dataset, config, unknown_dataset)
        if detector_result:
            bundle = _reuse_motion_model(bundle, detector_result.source)
            bundle = _attach_detector(bundle, detector_result, select_min_chip_side(bundle.manifest))
    bundle = bundle.replace_manifest_fields(source_bands=bands)
    if out is not None:
        bundle.save(out)
    return bundle


def _train_on_boxes(
    dataset: ChipDataset,
    unknown: ChipDataset,
    recipe: Recipe,
    imported_detector: DetectorResult | None,
    detector_effort: float,
) -> Bundle:
    """Train the detector unless one is imported, then the levels, and then the model of motion."""
    frames = dataset.frames
    modality = recipe.modality
    classes = set(dataset.labels)
    # Reject unsuitable chips and limits before the detector's minutes of training.
    limits = ErrorLimits.from_options(recipe.max_wrong, recipe.max_unknown, recipe.accept)
    _, chip_format = clean_chips(dataset.load_chips(), dataset.names, modality, recipe.scale)
    assign_groups(dataset)
    detector_result = imported_detector or train_box_detector(frames, modality, recipe.scale, detector_effort)
    detector = detector_result.detector.load(modality, recipe.scale)
    detector = replace(detector, min_chip_side=DEFAULT_MIN_CHIP_SIDES[modality])
    tracked = mine_tracked_chips(frames, detector, chip_format, classes)
    detected_dataset = tracked.dataset
    if imported_detector:
        still_frames = [frame for frame in frames if frame.frame is None]
        detected_dataset += crop_detected_chips(still_frames, modality, detector).select_labels(classes)
        if not detected_dataset:
            log.warning("--detector finds none of the annotated objects; check that it suits this data")
    dataset = detected_dataset + dataset
    background = CLUTTER_LABEL if len(classes) == 1 else None
    if background:
        log.info("all boxes have one label, so a background class %r is added, which is never reported", background)
        clutter_frames = mine_clutter_boxes(frames, modality, recipe.scale)
        dataset += ChipDataset.from_entries(*crop_labelled_chips(clutter_frames, modality))
    bundle = build_bundle(fit_levels(dataset, recipe, unknown), recipe, background)
    if tracked.detections:
        bundle = add_motion_model(bundle, tracked.detections, limits)
    else:
        bundle = _reuse_motion_model(bundle, detector_result.source)
    return _attach_detector(bundle, detector_result, detector.min_chip_side)


def _is_bundle_with_detector(path: Path) -> bool:
    """Return whether `path` is a readable bundle with a detector."""
    try:
        return has_detector(Bundle.load(path))
    except ChipnodeError:
        return False


def _reuse_motion_model(bundle: Bundle, source: Manifest | None) -> Bundle:
    """Return `bundle` with the motion model in `source`, the manifest of `--detector`, if it has the same classes."""
    if not (source and source.tracks and source.tracks.max_turning and bundle.manifest.tracks):
        return bundle
    if source.classes != bundle.manifest.classes:
        log.warning("the classes differ from those of --detector, so its motion model is dropped; add annotated video")
        return bundle
    policy = msgspec.structs.replace(source.tracks, thresholds=bundle.manifest.tracks.thresholds)
    return bundle.replace_manifest_fields(tracks=policy)


def _attach_detector(bundle: Bundle, result: DetectorResult, min_chip_side: int) -> Bundle:
    bundle = result.detector.attach_to(bundle, min_chip_side)
    return bundle.replace_manifest_fields(
        training=bundle.manifest.training | {"detector": msgspec.to_builtins(result.summary)}
    )
