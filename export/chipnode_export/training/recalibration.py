"""Applying new error limits to a trained bundle, from its stored held-out masses or from new chips."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from chipnode.detection.storage import load_detector
from chipnode.imaging.arrays import BoolArray
from chipnode.recognition.bundle import Bundle
from chipnode.utils.errors import ChipnodeError
from chipnode_export.calibration import track_data
from chipnode_export.calibration.data import CalibrationData, CalibrationSample
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.calibration.threshold_selection import apply_limits
from chipnode_export.dataset import ChipDataset, encode_groups
from chipnode_export.detection.track_mining import mine_tracked_chips
from chipnode_export.evaluation.evaluator import Evaluation, Predictions, evaluate_chips
from chipnode_export.training.motion_model import build_held_out_tracks

log = logging.getLogger(__name__)


def recalibrate_bundle(evaluation: Evaluation, limits: ErrorLimits) -> Bundle:
    """Return the evaluated bundle with thresholds for `limits`.

    Args:
        evaluation: The bundle's results on new chips, if any. Known and unknown ones each replace the stored held-out
            chips of their kind. Training chips are ignored.
        limits: The constraints on threshold selection.

    Raises:
        ChipnodeError: There are neither known chips nor stored scores, or every known chip is a training chip.
    """
    bundle = evaluation.recognizer.bundle
    labels = [bundle.manifest.classes.index(label) for label in evaluation.dataset.labels]
    known_sample = _build_sample(evaluation.known, labels, evaluation.dataset)
    held_out = CalibrationData.from_bundle(bundle)
    if held_out is None:
        if not labels:
            raise ChipnodeError("the bundle's version stores no held-out scores; pass labelled chips as DATA")
        held_out = CalibrationData([thresholds.max_other for thresholds in bundle.manifest.policy.exits], known_sample)

    if labels and not held_out.training_fingerprints.size:
        log.warning("the bundle's version does not record its training chips; ensure that none of them is in DATA")
    if labels and np.isin(evaluation.known.fingerprints, held_out.training_fingerprints).all():
        raise ChipnodeError(
            "the bundle was trained on every chip of DATA; pass new chips, or omit DATA to use its held-out scores"
        )
    if (is_unseen := _find_unseen_chips(evaluation.known, held_out, "DATA")).any():
        held_out = replace(
            held_out,
            known=known_sample.select(is_unseen),
            calibration_fingerprints=evaluation.known.fingerprints[is_unseen],
        )
        bundle = _replace_held_out_tracks(evaluation, is_unseen)
        if missing_classes := sorted(
            {*bundle.manifest.classes}
            - {bundle.manifest.background or "", *np.array(evaluation.dataset.labels)[is_unseen].tolist()}
        ):
            log.warning(
                "DATA has no new chip of the class %r, so the limits will not cover its chips", missing_classes[0]
            )
    if (is_unseen := _find_unseen_chips(evaluation.unknown, held_out, "--unknown")).any():
        held_out = replace(
            held_out,
            unknown_examples=_build_sample(evaluation.unknown, [0] * len(is_unseen), evaluation.unknown_dataset).select(
                is_unseen
            ),
        )
    return apply_limits(bundle, held_out, limits)


def _replace_held_out_tracks(evaluation: Evaluation, is_unseen: BoolArray) -> Bundle:
    """Return the evaluated bundle with the tracks in the videos of `evaluation.dataset`, or with none if it has none.

    A group is skipped if any of its chips is not marked in `is_unseen`, because the bundle was trained on it.
    """
    recognizer = evaluation.recognizer
    classes = recognizer.classes
    bundle = recognizer.bundle.without_attachment(track_data.ATTACHMENT_NAME)
    seen_groups = set(compress(evaluation.dataset.groups, ~is_unseen))
    frames = [
        frame for frame in evaluation.dataset.frames if frame.frame is not None and frame.group not in seen_groups
    ]
    if not frames:
        return bundle
    dataset, detections = mine_tracked_chips(frames, load_detector(bundle), recognizer.chip_format, classes)
    if not detections:
        return bundle
    labels = [classes.index(label) for label in dataset.labels]
    tracks = build_held_out_tracks(
        detections, _build_sample(evaluate_chips(recognizer, dataset).known, labels, dataset)
    )
    if policy := bundle.manifest.tracks:
        for row, detection in enumerate(detections):
            evidence = policy.build_evidence(classes, detection.motion)
            tracks.motion_masses[row] = [*evidence.masses.values()] if evidence.masses else 0
            tracks.is_excluded[row] = [name in evidence.excluded for name in classes]
    return tracks.attach_to(bundle)


def _build_sample(predictions: Predictions, labels: Sequence[int], dataset: ChipDataset) -> CalibrationSample:
    """Convert `predictions` to a calibration sample. Duplicates get the same group id, as in training."""
    _, first_indices, inverse = np.unique(predictions.fingerprints, return_index=True, return_inverse=True)
    return CalibrationSample(
        predictions.evidence,
        np.array(labels, np.intp),
        encode_groups(dataset.groups)[first_indices[inverse]],
        encode_groups(dataset.tracks),
    )


def _find_unseen_chips(predictions: Predictions, held_out: CalibrationData, source: str) -> BoolArray:
    """Return the mask of the chips that the levels were not fitted to. The others would bias the thresholds."""
    is_seen = np.isin(predictions.fingerprints, held_out.training_fingerprints)
    if is_seen.any():
        log.warning("ignoring %d chips of %s, as the bundle was trained on them", is_seen.sum(), source)
    return ~is_seen
