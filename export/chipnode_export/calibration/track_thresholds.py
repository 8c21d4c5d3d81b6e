"""Selection of a bundle's track thresholds from its error limits. See docs/concepts/tracks.md.

Held-out tracks run through the node's own fusion once. A track's score is the class threshold below which it would
be accepted, so any thresholds can then be evaluated by comparing them with the scores.
"""

import bisect
import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from chipnode.imaging.arrays import BoolArray, FloatArray
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.cascade import replay_cascade
from chipnode.recognition.decision import Decision
from chipnode.recognition.recognizer import Recognizer
from chipnode.recognition.track_policy import TrackEvidence, TrackPolicy
from chipnode.tracking.debouncing import MIN_OBSERVATIONS
from chipnode.tracking.fusion import Observation, TrackEstimate, TrackFusion
from chipnode_export.calibration.data import CalibrationData, CalibrationSample
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.calibration.label_thresholds import MAX_THRESHOLD, ErrorModel, HeldOutPredictions
from chipnode_export.calibration.threshold_search import compute_acceptance_bound
from chipnode_export.calibration.track_data import HeldOutTracks
from chipnode_export.metrics import PredictionOutcomes, TrackMetrics, compute_balanced_fraction, sample_tracks

_MAX_SAMPLED_TRACKS = 2000
"""The maximum number of chips from which tracks are drawn. That many take about 0.3 s."""
_PROBE_THRESHOLD = 0.5
"""Every label's threshold t while tracks are scored.

The fusion raises it to 1 − (1 − t) ^ (1 / w), from which `_score_estimates` recovers each track's weight w.
"""


class _ScoredTracks(NamedTuple):
    """Track estimates, with each one's score as its `confidence`."""

    predictions: HeldOutPredictions
    is_mature: BoolArray
    """Whether the estimate counts in the recorded metrics. That of a real track needs `MIN_OBSERVATIONS`."""


def apply_track_limits(bundle: Bundle, held_out: CalibrationData, limits: ErrorLimits) -> tuple[Bundle, TrackMetrics]:
    """Select each label's lowest track threshold within `limits`.

    Args:
        bundle: A bundle with its chip thresholds for `limits`. Its `HeldOutTracks` are used if it has any.
        held_out: Otherwise, tracks are drawn from these chips.
        limits: The constraints, which apply to tracks as they do to chips.

    Returns:
        A copy of `bundle` with the thresholds, and the held-out metrics of its tracks.
    """
    class_count = len(bundle.manifest.classes)
    policy = replace(bundle.manifest.tracks or TrackPolicy(()), thresholds=(_PROBE_THRESHOLD,) * class_count)
    recognizer = Recognizer(bundle.replace_manifest_fields(tracks=policy))
    thresholds, chip_thresholds = _compute_repeat_thresholds(recognizer, held_out.known)
    tracks = HeldOutTracks.from_bundle(bundle)
    if tracks is None:
        known = _score_sampled_tracks(recognizer, held_out.known)
    else:
        known = _score_real_tracks(recognizer, tracks, tracks.get_sample(tracks.evidence))
    unknown = [_score_sampled_tracks(recognizer, held_out.unknown_examples)] if held_out.unknown_examples else []
    if tracks is not None and tracks.left_out_evidence is not None:
        unknown.append(_score_real_tracks(recognizer, tracks, tracks.get_sample(tracks.left_out_evidence)))
    elif held_out.left_out_classes:
        unknown.append(_score_sampled_tracks(recognizer, held_out.left_out_classes))

    predictions = known.predictions
    accept_threshold = np.quantile(predictions.confidence, 1 - limits.accept)
    if tracks is None:
        # A threshold far below the known tracks' scores gains no coverage, and only passes unknown objects. Half of
        # the score at `accept` leaves a margin for new tracks.
        thresholds = np.maximum(thresholds, np.minimum(accept_threshold / 2, chip_thresholds))
    elif limits.max_unknown == 1 or held_out.can_estimate_unknown_rate:
        # Real tracks show how their errors correlate, so only `accept` keeps a threshold from falling further.
        is_tracked = np.bincount(tracks.labels, minlength=class_count) > 0
        thresholds[is_tracked] = np.minimum(thresholds[is_tracked], accept_threshold)
    error_model = ErrorModel(predictions, class_count)
    # Each label meets `max_wrong` on chips at its entry of `chip_thresholds`. Tracks are fewer than chips, so they may
    # raise a threshold above that entry only if their observed error rate there exceeds the limit.
    confident = predictions.select(predictions.find_accepted(chip_thresholds))
    excess_errors = np.bincount(confident.predicted, confident.is_wrong - limits.max_wrong, class_count)
    max_thresholds = np.where(excess_errors > 0, MAX_THRESHOLD, chip_thresholds)
    previous_thresholds = None
    # Each limit may remove samples on which the other one relied.
    while previous_thresholds is None or (thresholds > previous_thresholds).any():
        previous_thresholds = thresholds
        accepted = predictions.select(predictions.find_accepted(thresholds))
        required_thresholds = np.minimum(error_model.find_thresholds(accepted, limits.max_wrong), max_thresholds)
        thresholds = np.maximum(thresholds, required_thresholds)
        for sample in unknown:
            thresholds = _limit_unknown_rate(sample.predictions, thresholds, limits.max_unknown)
    policy = replace(policy, thresholds=tuple(thresholds.tolist()))
    return bundle.replace_manifest_fields(tracks=policy), _compute_metrics(known, unknown, thresholds)


def _compute_repeat_thresholds(recognizer: Recognizer, sample: CalibrationSample) -> tuple[FloatArray, FloatArray]:
    """Return the lowest and highest thresholds at which repeats of one chip get each label as often as the chips do.

    Repeats are the worst case, as they add no evidence. So these thresholds are safe however errors correlate.
    """
    decisions = _decide_chips(recognizer, sample)
    observations = [Observation(str(index), "", decision) for index, decision in enumerate(decisions)]
    scores = _score_estimates(recognizer, TrackFusion().update(observations, now=0.0), sample).predictions
    lowest, highest = np.full((2, len(recognizer.classes)), MAX_THRESHOLD)
    for index, name in enumerate(recognizer.classes):
        if accepted_count := sum(decision.label == name for decision in decisions):
            descending_scores = np.sort(scores.confidence[scores.predicted == index])[::-1]
            # If no chip with this label was rejected, half the lowest score leaves a margin for new chips.
            lowest[index] = np.append(descending_scores, descending_scores[-1] / 2)[accepted_count]
            highest[index] = np.nextafter(descending_scores[accepted_count - 1], 0)
    return lowest, highest


def _limit_unknown_rate(unknown: HeldOutPredictions, thresholds: FloatArray, max_unknown: float) -> FloatArray:
    """Raise `thresholds` to the lowest common minimum at which the acceptance rate of `unknown` is within its limit."""

    def is_within_limit(minimum: float) -> bool:
        is_accepted = unknown.find_accepted(np.maximum(thresholds, minimum))
        return compute_acceptance_bound(is_accepted, unknown.true, unknown.groups, unknown.tracks) <= max_unknown

    candidates = np.unique([0, *unknown.confidence, MAX_THRESHOLD]).tolist()
    return np.asarray(np.maximum(thresholds, candidates[bisect.bisect_left(candidates, True, key=is_within_limit)]))


def _decide_chips(recognizer: Recognizer, sample: CalibrationSample) -> list[Decision]:
    results = replay_cascade(recognizer.policy, sample.evidence)
    return recognizer.build_decisions(results, Decision, range(len(sample.labels)))


def _score_sampled_tracks(recognizer: Recognizer, sample: CalibrationSample) -> _ScoredTracks:
    """Score one track of `MIN_OBSERVATIONS` for each chip, whose other observations are of its class and group."""
    # Chips without near duplicates form one object per class.
    groups = np.where(np.bincount(sample.groups)[sample.groups] > 1, sample.groups, -1)
    is_sampled = np.arange(len(groups)) % math.ceil(len(groups) / _MAX_SAMPLED_TRACKS) == 0
    sample = sample.select(is_sampled)
    labels = [recognizer.classes[label] for label in sample.labels]
    estimates = sample_tracks(_decide_chips(recognizer, sample), labels, groups[is_sampled].tolist(), MIN_OBSERVATIONS)
    return _score_estimates(recognizer, estimates, sample)


def _score_real_tracks(recognizer: Recognizer, tracks: HeldOutTracks, sample: CalibrationSample) -> _ScoredTracks:
    """Score the estimate after each observation of `tracks`, with the levels' masses in `sample`."""
    classes = recognizer.classes
    thresholds = dict.fromkeys(classes, _PROBE_THRESHOLD)
    observations = []
    for row, decision in enumerate(_decide_chips(recognizer, sample)):
        motion_masses = dict(zip(classes, tracks.motion_masses[row].tolist(), strict=True))
        excluded = tuple(compress(classes, tracks.is_excluded[row]))
        decision.track_evidence = TrackEvidence(
            thresholds, motion_masses if any(motion_masses.values()) else None, excluded
        )
        observations.append(Observation(str(tracks.tracks[row]), "", decision, float(tracks.times_s[row]) * 1e9))
    estimates = TrackFusion().update(observations, now=0.0)
    is_mature = np.array([estimate.observation_count >= MIN_OBSERVATIONS for estimate in estimates])
    return _ScoredTracks(_score_estimates(recognizer, estimates, sample).predictions, is_mature)


def _score_estimates(
    recognizer: Recognizer, estimates: Sequence[TrackEstimate], sample: CalibrationSample
) -> _ScoredTracks:
    confidences, thresholds = np.array([(estimate.confidence, estimate.threshold) for estimate in estimates]).T
    with np.errstate(divide="ignore"):
        weights = np.log1p(-_PROBE_THRESHOLD) / np.log1p(-thresholds)
    scores = 1 - (1 - confidences).clip(0, 1) ** weights
    # A track with no evidence has no best class, and a score of 0.
    predicted = np.array([recognizer.classes.index(estimate.best or recognizer.classes[0]) for estimate in estimates])
    predictions = HeldOutPredictions(scores, predicted, sample.labels, sample.groups, sample.get_object_ids())
    return _ScoredTracks(predictions, np.ones(len(scores), np.bool_))


def _compute_metrics(known: _ScoredTracks, unknown: Sequence[_ScoredTracks], thresholds: FloatArray) -> TrackMetrics:
    predictions, *unknown_predictions = (tracks.predictions.select(tracks.is_mature) for tracks in (known, *unknown))
    rejection_rates = [
        compute_balanced_fraction(~sample.find_accepted(thresholds), sample.true) or 0.0
        for sample in unknown_predictions
    ]
    outcomes = PredictionOutcomes(
        labels=predictions.true,
        best=predictions.predicted,
        is_correct=~predictions.is_wrong,
        is_accepted=predictions.find_accepted(thresholds),
        is_unknown_accepted=np.zeros(0, np.bool_),
    )
    metrics = replace(outcomes.compute_metrics(), rejected=min(rejection_rates, default=None))
    return TrackMetrics(MIN_OBSERVATIONS, **asdict(metrics))
