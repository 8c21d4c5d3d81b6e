"""Fitting the model of motion to the tracks in annotated video. See docs/concepts/tracks.md."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from chipnode.detection.detector import Detection
from chipnode.imaging.arrays import FloatArray, IndexArray
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.evidence import CLASSES
from chipnode.recognition.track_policy import TURNING, TrackPolicy, transform_motion
from chipnode_export.calibration.data import CalibrationData, CalibrationSample
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.calibration.label_thresholds import MAX_THRESHOLD
from chipnode_export.calibration.threshold_selection import apply_limits
from chipnode_export.calibration.track_data import HeldOutTracks
from chipnode_export.confidence_intervals import compute_mean_interval
from chipnode_export.dataset import encode_groups
from chipnode_export.training.cross_validation import FOLD_COUNT

_L2_PENALTY = 100.0
"""The penalty on standardized coefficients. It is high, as the observations of one track are near duplicates."""
_GAIN_CONFIDENCE = 0.68
"""The regression is kept if its gain in log-likelihood exceeds about one standard error over the groups."""
_MIN_PROBABILITY = 1e-4
_TURNING_QUANTILE = 0.98
"""A class's limit on turning is this quantile of its observations. The rest are mostly camera or tracker jumps."""
_MIN_TURNING_LIMIT = 3.0
"""The lowest limit, in box sizes a second, so that a class that was only seen at rest may still start and stop."""


def add_motion_model(bundle: Bundle, detections: Sequence[Detection], limits: ErrorLimits) -> Bundle:
    """Fit the model of motion, and select the track thresholds on the held-out tracks.

    Args:
        bundle: A newly trained bundle, whose first training chips are those of `detections`.
        detections: The observations, in order of time within each track.
        limits: The bundle's error limits.

    Returns:
        A copy of `bundle` with the model, the thresholds and the held-out tracks.
    """
    held_out = CalibrationData.from_bundle(bundle)
    assert held_out is not None
    class_count = len(bundle.manifest.classes)
    is_tracked = np.arange(len(held_out.known.labels)) < len(detections)
    tracks = build_held_out_tracks(detections, held_out.known.select(is_tracked))
    if held_out.left_out_classes and not bundle.manifest.background:
        tracks = tracks._replace(left_out_evidence=held_out.left_out_classes.select(is_tracked).evidence)
    policy = TrackPolicy(thresholds=(MAX_THRESHOLD,) * class_count)

    motions = [detection.motion for detection in detections if detection.motion]
    if motions:
        rows = np.flatnonzero([detection.motion is not None for detection in detections])
        labels = tracks.labels[rows]
        folds = np.unique(tracks.groups[rows], return_inverse=True)[1] % FOLD_COUNT
        turning = np.array(motions)[:, TURNING]
        for fold in np.unique(folds):
            is_held_out = folds == fold
            fold_limits = _compute_turning_limits(turning[~is_held_out], labels[~is_held_out], class_count)
            tracks.is_excluded[rows[is_held_out]] = turning[is_held_out, None] > fold_limits
        policy = replace(policy, max_turning=tuple(_compute_turning_limits(turning, labels, class_count).tolist()))
        inputs = np.array([transform_motion(motion) for motion in motions])
        if fit := _cross_validate(inputs, labels, tracks.groups[rows], folds, _compute_level_logits(tracks)[rows]):
            coefficients, tracks.motion_masses[rows] = fit
            policy = replace(policy, motion_coefficients=tuple(map(tuple, coefficients.tolist())))

    training = bundle.manifest.training
    choice = "used" if policy.motion_coefficients else "left out, as it gains too little"
    training = training | {"choices": training["choices"] | {"motion as evidence of class": choice}}
    bundle = tracks.attach_to(bundle.replace_manifest_fields(tracks=policy, training=training))
    # Only the track thresholds change, so any warning on the chip thresholds has already been logged.
    return apply_limits(bundle, held_out, limits, log_warning=False)


def build_held_out_tracks(detections: Sequence[Detection], sample: CalibrationSample) -> HeldOutTracks:
    """Combine `detections` with the masses of their chips in `sample`, into tracks without motion."""
    shape = len(detections), sample.evidence.shape[-1] - 2
    return HeldOutTracks(
        evidence=sample.evidence,
        labels=sample.labels,
        groups=sample.groups,
        objects=sample.get_object_ids(),
        tracks=encode_groups(detection.track for detection in detections),
        times_s=np.array([detection.time_s for detection in detections]),
        motion_masses=np.zeros(shape),
        is_excluded=np.zeros(shape, np.bool_),
    )


def _compute_level_logits(tracks: HeldOutTracks) -> FloatArray:
    """Return, for each observation, the log of the last level's class masses, averaged over its track."""
    masses = np.zeros((tracks.tracks.max() + 1, tracks.motion_masses.shape[1]))
    np.add.at(masses, tracks.tracks, tracks.evidence[-1][:, CLASSES])
    masses /= masses.sum(axis=1, keepdims=True).clip(min=_MIN_PROBABILITY)
    return np.asarray(np.log(masses[tracks.tracks] + _MIN_PROBABILITY))


def _cross_validate(
    inputs: FloatArray, labels: IndexArray, groups: IndexArray, folds: IndexArray, level_logits: FloatArray
) -> tuple[FloatArray, FloatArray] | None:
    """Cross-validate a regression on `inputs`, and fit its weight beside `level_logits`.

    Returns:
        The weighted coefficients of a fit to all rows, and each row's held-out masses. `None` if a fold's training rows
        lack a class, or the gain is too small.
    """
    logits = np.zeros_like(level_logits)
    for fold in np.unique(folds):
        is_held_out = folds == fold
        if len(np.unique(labels[~is_held_out])) < logits.shape[1]:
            return None
        coefficients = _fit_regression(inputs[~is_held_out], labels[~is_held_out])
        logits[is_held_out] = inputs[is_held_out] @ coefficients[:, :-1].T + coefficients[:, -1]

    def compute_log_likelihoods(weight: float) -> FloatArray:
        return np.asarray(log_softmax(level_logits + weight * logits, axis=1)[np.arange(len(labels)), labels])

    weight = float(minimize_scalar(lambda weight: -compute_log_likelihoods(weight).mean(), bounds=(0, 1)).x)
    gains = compute_log_likelihoods(weight) - compute_log_likelihoods(0)
    if compute_mean_interval(gains, groups, _GAIN_CONFIDENCE).low <= 0:
        return None
    return weight * _fit_regression(inputs, labels), softmax(weight * logits, axis=1)


def _fit_regression(inputs: FloatArray, labels: IndexArray) -> FloatArray:
    """Fit a class-balanced logistic regression. Return `[classes, features + 1]`, with the intercept last."""
    scaler = StandardScaler().fit(inputs)
    regression = LogisticRegression(alpha=_L2_PENALTY, class_weight="balanced", max_iter=1000)
    regression.fit(scaler.transform(inputs), labels)
    slopes = regression.coef_ / scaler.scale_
    coefficients = np.column_stack((slopes, regression.intercept_ - slopes @ scaler.mean_))
    # With two classes, scikit-learn gives the logit of the second against the first.
    return coefficients if len(coefficients) > 1 else np.vstack((-coefficients, coefficients)) / 2


def _compute_turning_limits(turning: FloatArray, labels: IndexArray, class_count: int) -> FloatArray:
    """Return each class's limit on `turning`. A class that is not in `labels` gets the highest."""
    limits = np.zeros(class_count)
    for label in np.unique(labels):
        limits[label] = np.quantile(turning[labels == label], _TURNING_QUANTILE)
    return np.asarray(np.maximum(np.where(limits, limits, limits.max()), _MIN_TURNING_LIMIT))
