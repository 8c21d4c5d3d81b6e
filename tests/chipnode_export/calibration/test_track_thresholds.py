"""Track thresholds and evidence, on simulated masses. They are checked on fresh tracks, through the node's fusion."""

import numpy as np
import pytest
from scipy.special import softmax

from chipnode import Decision, Recognizer
from chipnode.detection.detector import Detection
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.cascade import replay_cascade
from chipnode.tracking.fusion import Observation, TrackFusion
from chipnode_export.calibration.data import CalibrationData, CalibrationSample
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.calibration.threshold_selection import apply_limits
from chipnode_export.calibration.track_thresholds import apply_track_limits
from chipnode_export.training.motion_model import add_motion_model

LIMITS = ErrorLimits(max_wrong=0.05, max_unknown=1)
TRACK_LENGTH = 6


@pytest.fixture(scope="module")
def bundle(thermal_bundle):
    return Bundle.load(thermal_bundle)


def simulate_tracks(bundle, seed, correlation, track_count=240, speed_gain=0.0):
    """Return a sample and its detections. `correlation` is that of the noise in the logits of one track."""
    rng = np.random.default_rng(seed)
    class_count = len(bundle.manifest.classes)
    tracks = np.repeat(np.arange(track_count), TRACK_LENGTH)
    labels = tracks % class_count
    one_hot = np.eye(class_count)[labels]
    noise = np.sqrt(correlation) * rng.normal(size=(track_count, class_count))[tracks]
    noise += np.sqrt(1 - correlation) * rng.normal(size=one_hot.shape)
    masses = np.pad(softmax(1.7 * (1.7 * one_hot + noise), axis=1), ((0, 0), (0, 2)))
    speeds = np.exp(speed_gain * labels + rng.normal(size=track_count)[tracks])
    detections = [
        Detection(
            (0, 0, 1, 1),
            1.0,
            np.empty(0),
            str(track),
            row % TRACK_LENGTH / 10,
            motion=(float(speeds[row]), rng.uniform(0, 4), 0.1),
        )
        for row, track in enumerate(tracks)
    ]
    evidence = np.stack([masses] * len(bundle.manifest.levels)).astype(np.float32)
    return CalibrationSample(evidence, labels, tracks, tracks), detections


def build_held_out(bundle, sample, **samples):
    return CalibrationData([None] * len(bundle.manifest.levels), sample, **samples)


@pytest.fixture(scope="module")
def chip_bundle(bundle):
    return apply_limits(bundle, build_held_out(bundle, simulate_tracks(bundle, 0, correlation=0)[0]), LIMITS)


def fuse_tracks(bundle, sample, detections):
    """Return the label index after each observation, or -1 for a rejection, as `[tracks, TRACK_LENGTH]`."""
    recognizer = Recognizer(bundle)
    results = replay_cascade(recognizer.policy, sample.evidence)
    decisions = recognizer.build_decisions(results, Decision, range(len(detections)))
    observations = []
    for decision, detection in zip(decisions, detections, strict=True):
        recognizer.add_motion_evidence(decision, detection.motion)
        observations.append(Observation(detection.track, "mast", decision, detection.time_s * 1e9))
    labels = [estimate.label for estimate in TrackFusion().update(observations, 0.0)]
    return np.array([recognizer.classes.index(label) if label else -1 for label in labels]).reshape(-1, TRACK_LENGTH)


def compute_wrong_fraction(predicted, sample):
    is_accepted = predicted.ravel() >= 0
    return (predicted.ravel() != sample.labels)[is_accepted].mean()


def test_track_thresholds_from_chips_raise_coverage_with_observations(bundle, chip_bundle):
    sample, detections = simulate_tracks(bundle, 1, correlation=0)
    predicted = fuse_tracks(chip_bundle, sample, detections)
    coverages = (predicted >= 0).mean(axis=0)
    assert min(coverages[2], coverages[5]) > coverages[0] + 0.1
    assert compute_wrong_fraction(predicted, sample) < 0.05


def test_track_thresholds_from_chips_keep_result_of_repeated_chip(bundle, chip_bundle):
    predicted = fuse_tracks(chip_bundle, *simulate_tracks(bundle, 1, correlation=1))
    assert 0.2 < (predicted[:, 0] >= 0).mean() < 0.9
    assert (predicted[:, 0] == predicted[:, -1]).mean() > 0.97


def test_track_thresholds_limit_unknown_tracks(bundle, chip_bundle):
    known, _ = simulate_tracks(bundle, 0, correlation=0)
    unknown, _ = simulate_tracks(bundle, 1, correlation=0)
    calibrated, _ = apply_track_limits(
        chip_bundle, build_held_out(bundle, known, unknown_examples=unknown), ErrorLimits()
    )
    predicted = fuse_tracks(calibrated, *simulate_tracks(bundle, 2, correlation=0))
    assert 0.1 < (predicted[:, 2] >= 0).mean() < 0.35


@pytest.fixture(scope="module")
def tracked_bundle(bundle):
    sample, detections = simulate_tracks(bundle, 0, correlation=0.8)
    return add_motion_model(build_held_out(bundle, sample).attach_to(bundle), detections, LIMITS)


def test_add_motion_model_limits_errors_of_correlated_tracks(bundle, tracked_bundle):
    sample, detections = simulate_tracks(bundle, 1, correlation=0.8, track_count=900)
    predicted = fuse_tracks(tracked_bundle, sample, detections)
    assert (predicted >= 0).mean() > 0.4
    assert compute_wrong_fraction(predicted, sample) < 0.06


def test_add_motion_model_leaves_out_noise(tracked_bundle):
    assert tracked_bundle.manifest.tracks.motion_coefficients == ()


def test_add_motion_model_excludes_turning_beyond_training(bundle, tracked_bundle):
    sample, detections = simulate_tracks(bundle, 1, correlation=0.8)
    for detection in detections:
        detection.motion = 8.0, 5.0, 0.0
    assert (fuse_tracks(tracked_bundle, sample, detections) < 0).all()


def test_add_motion_model_uses_informative_motion(bundle, tracked_bundle):
    sample, detections = simulate_tracks(bundle, 0, correlation=0.8, speed_gain=3)
    calibrated = add_motion_model(build_held_out(bundle, sample).attach_to(bundle), detections, LIMITS)
    sample, detections = simulate_tracks(bundle, 1, correlation=0.8, speed_gain=3)
    baseline, predicted = (fuse_tracks(candidate, sample, detections) for candidate in (tracked_bundle, calibrated))
    assert (predicted >= 0).mean() > (baseline >= 0).mean() + 0.1
    assert compute_wrong_fraction(predicted, sample) < 0.06


def test_apply_limits_redoes_track_thresholds_from_stored_tracks(tracked_bundle):
    calibrated = tracked_bundle
    held_out = CalibrationData.from_bundle(calibrated)
    strict = apply_limits(calibrated, held_out, ErrorLimits(0.02, 1))
    assert np.greater(strict.manifest.tracks.thresholds, calibrated.manifest.tracks.thresholds).all()
