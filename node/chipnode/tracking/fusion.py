"""Track fusion: one estimate of an object's class from all of its observations.

Dempster's rule requires independent sources, and the observations of one sensor are correlated. Each sensor's masses
are therefore averaged over time, and only those means are fused. See docs/concepts/tracks.md.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from chipnode.imaging.arrays import BoolArray, FloatArray, IndexArray, MassArray
from chipnode.recognition.cascade import HIGH_CONFLICT
from chipnode.recognition.decision import FRAME_KEY, OTHER_KEY, Decision
from chipnode.recognition.evidence import CLASSES, OTHER, compute_conflict, compute_margin, discount_masses, fuse_masses
from chipnode.recognition.track_policy import TrackEvidence
from chipnode.tracking.clock import TrackClock
from chipnode.tracking.store import DEFAULT_TRACK_EXPIRY_S, MAX_TRACKS, TrackStore

MAX_SENSORS = 8
"""The maximum number of sensors per track. Beyond it, the least recently updated one is dropped."""
AVERAGING_WINDOW = 8
"""A sensor's mean is arithmetic for up to this many observations, and then exponential with a weight of 1/8."""
AVERAGING_WINDOW_S = 1.0
"""The averaging window in capture time, where that holds more observations. It makes the frame rate irrelevant."""
_MAX_TIMED_WINDOW_STEP_S = AVERAGING_WINDOW_S / AVERAGING_WINDOW
HALF_LIVES_PER_EXPIRY = 6
"""The number of times that an observation's weight halves within `expiry_s`, which leaves under 2% of it."""
MAX_OTHER_MASS = 0.5
"""A rejected track with more mass than this on `other` ("none of the classes") has the reason `unfamiliar`."""
_MIN_CONFLICT = 1e-6
"""The rounding error of the conflict between sensors that have the same best class."""
REJECTED_WEIGHT = 0.1
"""The weight of a track's log-odds if all its recent observations were rejected. It is 1 if all were accepted.

Repeats of one rejected chip therefore stay rejected under a threshold that labels tracks with some accepted chips.
"""
MAX_UNFAMILIAR_FRACTION = 0.5
"""A sensor that rejected more of a track's recent observations as `unfamiliar` cannot label it.

An unknown object may pass as one class in a minority of its chips, and confidently so in the mean of all of them.
"""
_EXCLUDED_MASS_FACTOR = 1e-9
"""Scales the class masses of a track whose best class is excluded. It is not 0, so that `best` is unchanged."""
DUPLICATE_MASS_TOLERANCE = 0.02
"""Two sensors whose mean masses all differ by less are treated as one feed under two names, and count once."""

DEADLINE_REASONS = ("budget", "overload")
"""The reasons of a decision that missed its deadline, and is therefore no evidence about the object."""

MassKeys = tuple[str, ...]
"""The keys of a decision's `masses`: its model's classes, then `OTHER_KEY` and `FRAME_KEY`."""


class Observation(Struct, gc=False):
    """The decision on one chip of a tracked object, from one sensor."""

    track_id: str
    sensor: str
    decision: Decision
    time_ns: float | None = None
    """The capture time, on the sensor's own clock."""


class TrackEstimate(Struct, gc=False):
    """A track's classification after an observation, from the fused evidence of all its observations so far."""

    observation_count: int
    sensors: list[str]
    reason: str | None
    """The reason for rejection, or `None` if the track is recognized."""
    time_s: float = 0.0
    """The time since the track's first observation, on its `TrackClock`."""
    is_timed: bool = False
    """Whether `time_s` comes from the observation's capture time, and not from its arrival."""
    best: str | None = None
    confidence: float = 0.0
    conflict: float = 0.0
    deadline_miss_rate: float = 0.0
    """The fraction of recent observations that missed their deadline, maximized over the sensors."""
    sensor_estimate: TrackEstimate | None = None
    """The estimate from the latest sensor's evidence alone, if the sensors have different best classes."""
    sensors_disagree: bool = False
    """Whether the sensors see different objects: they accept different classes, or their conflict is high."""
    threshold: float = 1.0
    """The confidence that the track had to exceed."""

    @property
    def label(self) -> str | None:
        """The accepted class, or `None` if the track is rejected."""
        return None if self.reason else self.best


class _RunningMean(Struct, gc=False):
    """A mean over one sensor's observations. It is never mutated, so a batch can hold one per observation."""

    keys: MassKeys
    values: Sequence[float]
    """The masses named by `keys`, then the vote or, with `evidence`, the accepted and unfamiliar fractions."""
    weight: float
    """The effective number of observations."""
    updated_at: float
    """The track time of the latest observation."""
    evidence: TrackEvidence | UnsetType = UNSET
    """The `track_evidence` of the latest observation's decision."""


class _TrackState(Struct, gc=False):
    """The accumulated evidence of one active track."""

    means: dict[tuple[str, MassKeys], _RunningMean]
    """The running mean for each sensor and class set, most recently updated last."""
    sensors: list[str]
    """The sensors in order of first observation. The list is replaced and never mutated, as estimates share it."""
    clock: TrackClock
    observation_count: int = 0
    miss_rates: dict[str, _RunningMean] = {}
    """The running deadline miss rate by sensor, from the sensor's first missed deadline."""


class TrackFusion:
    """The fused evidence of every active track.

    Evidence decays in capture time, on each track's own `TrackClock`. Every `now` argument is an arrival time, in
    seconds on any one clock. If that clock steps back, it is treated as stopped.

    Args:
        expiry_s: The time without an observation after which a track ends. It also sets the decay rate of evidence.
        max_tracks: The maximum number of active tracks.
    """

    def __init__(self, expiry_s: float = DEFAULT_TRACK_EXPIRY_S, max_tracks: int = MAX_TRACKS) -> None:
        self._expiry_s = expiry_s
        self._half_life_s = expiry_s / HALF_LIVES_PER_EXPIRY
        self._tracks = TrackStore[_TrackState](expiry_s, max_tracks)
        self._now = -math.inf

    def __len__(self) -> int:
        return len(self._tracks)

    def update(self, observations: Iterable[Observation], now: float) -> list[TrackEstimate]:
        """Add a batch of observations to their tracks.

        Args:
            observations: In chronological order. One without masses is counted, but adds no evidence.
            now: The arrival time of all the observations.

        Returns:
            For each observation, its track's estimate immediately after it.
        """
        self.expire(now)
        estimates = []
        by_layout: defaultdict[tuple[MassKeys, ...], list[tuple[TrackEstimate, list[_RunningMean]]]] = defaultdict(list)
        for observation in observations:
            track, is_timed = self._record_observation(observation)
            time_s = track.clock.time_s
            estimate = TrackEstimate(
                track.observation_count, track.sensors, observation.decision.reason, time_s, is_timed
            )
            estimates.append(estimate)
            if track.miss_rates:
                estimate.best = observation.decision.best
                estimate.deadline_miss_rate = max(
                    rate.values[0] * math.exp2((rate.updated_at - time_s) / self._half_life_s)
                    for rate in track.miss_rates.values()
                )
            if means := [*track.means.values()]:
                layout = (means[0].keys,) if len(means) == 1 else tuple([mean.keys for mean in means])
                by_layout[layout].append((estimate, means))
        for layout, group in by_layout.items():
            self._fill_estimates(layout, *zip(*group, strict=True))
        return estimates

    def expire(self, now: float) -> None:
        """Remove the tracks that have had no observation within `expiry_s` of `now`."""
        self._now = max(self._now, now)
        self._tracks.evict(self._now)

    def end_track(self, track_id: str, sensor: str) -> None:
        """Remove the evidence of `sensor` from the track `track_id`, which ends unless it has another sensor."""
        track = self._tracks.get(track_id)
        if track is None or sensor not in track.sensors:
            return
        if len(track.sensors) == 1:
            self._tracks.pop(track_id)
            return
        track.sensors = [name for name in track.sensors if name != sensor]
        track.means = {source: mean for source, mean in track.means.items() if source[0] != sensor}
        track.miss_rates.pop(sensor, None)
        track.clock.remove_sensor(sensor)

    def _record_observation(self, observation: Observation) -> tuple[_TrackState, bool]:
        """Add `observation` to its track's running means. Return the track, and whether capture time was used."""
        now = self._now
        expiry_s = self._expiry_s
        sensor = observation.sensor
        decision = observation.decision
        track = self._tracks.touch(observation.track_id, now)
        if track is None or (step_s := track.clock.advance(sensor, observation.time_ns, now, expiry_s)) == math.inf:
            track = self._tracks.start(observation.track_id, _TrackState({}, [], TrackClock(now, now)), now)
            step_s = track.clock.advance(sensor, observation.time_ns, now, expiry_s)
        track.observation_count += 1
        if sensor not in track.sensors:
            if len(track.sensors) == MAX_SENSORS:
                track.clock.remove_sensor(track.sensors[0])
            track.sensors = [*track.sensors, sensor][-MAX_SENSORS:]

        time_s = track.clock.time_s
        max_weight = AVERAGING_WINDOW_S / step_s if 0 < step_s < _MAX_TIMED_WINDOW_STEP_S else AVERAGING_WINDOW
        means = track.means
        missed_deadline = decision.reason in DEADLINE_REASONS
        if missed_deadline or sensor in track.miss_rates:
            self._update_miss_rate(track, sensor, missed_deadline, max_weight)
        if (masses := decision.masses) and not missed_deadline:
            source = sensor, tuple(masses)
            if (previous := means.pop(source, None)) is None:
                _drop_superseded_means(means, *source)
            evidence = decision.track_evidence
            if previous and (previous.evidence is UNSET) is not (evidence is UNSET):
                # The bundle was replaced, and a vote cannot be averaged with a fraction.
                previous = None
            if evidence:
                values = (*masses.values(), float(decision.label is not None), float(decision.reason == "unfamiliar"))
            else:
                values = (*masses.values(), _compute_vote(decision))
            mean = self._update_mean(previous, source[1], values, time_s, max_weight)
            mean.evidence = evidence
            means[source] = mean
            if len(means) == 1:
                return track, step_s > 0
        while means and (len(means) > MAX_SENSORS or next(iter(means.values())).updated_at < time_s - expiry_s):
            del means[next(iter(means))]
        return track, step_s > 0

    def _update_miss_rate(self, track: _TrackState, sensor: str, missed_deadline: bool, max_weight: float) -> None:
        """Add one observation to the running deadline miss rate of `sensor`."""
        previous = track.miss_rates.get(sensor)
        for (mean_sensor, _), mean in track.means.items():
            if previous is None and mean_sensor == sensor:
                previous = _RunningMean((), (0.0,), mean.weight, mean.updated_at)
        values = (float(missed_deadline),)
        track.miss_rates[sensor] = self._update_mean(previous, (), values, track.clock.time_s, max_weight)
        track.miss_rates = {name: rate for name, rate in track.miss_rates.items() if name in track.sensors}

    def _update_mean(
        self, previous: _RunningMean | None, keys: MassKeys, values: tuple[float, ...], time_s: float, max_weight: float
    ) -> _RunningMean:
        """Return the running mean `previous` with one observation's `values` added at the track time `time_s`."""
        if previous is None:
            return _RunningMean(keys, values, 1.0, time_s)
        weight = previous.weight * math.exp2((previous.updated_at - time_s) / self._half_life_s) + 1
        if weight > max_weight:
            weight = max_weight
        # `keys` is part of the mean's lookup key, so the lengths are equal, and `strict` would only add cost.
        updated = [mean + (value - mean) / weight for mean, value in zip(previous.values, values)]  # noqa: B905
        return _RunningMean(previous.keys, updated, weight, time_s)

    def _fill_estimates(
        self, layout: tuple[MassKeys, ...], estimates: Sequence[TrackEstimate], means: Sequence[list[_RunningMean]]
    ) -> None:
        """Fuse `means` into `estimates`. `layout` has each sensor's mass keys, which are equal across the batch."""
        classes, columns, is_missing = _merge_class_sets(layout)
        miss_rates = [estimate.deadline_miss_rate for estimate in estimates]
        if len(layout) == 1:
            values = _stack_values([track_means[0] for track_means in means])
            thresholds = values[:, -1]
            results = _classify_masses(values[:, :-1], thresholds, np.zeros(len(estimates)), miss_rates)
        else:
            mean_table = np.zeros((len(layout), len(estimates), len(classes) + 3))
            for sensor_index, sensor_means in enumerate(zip(*means, strict=True)):
                mean_table[sensor_index][:, columns[sensor_index]] = _stack_values(sensor_means)
            times = np.array([[mean.updated_at for mean in track_means] for track_means in means]).T
            weights = 0.5 ** ((times[-1] - times) / self._half_life_s) * ~_find_duplicates(mean_table[..., :-1])
            sources = discount_masses(mean_table[..., :-1], weights)
            thresholds = (mean_table[..., -1] * weights).sum(axis=0) / weights.sum(axis=0)
            fused_masses = fuse_masses(sources, is_missing)[0]
            conflicts = compute_conflict(sources, is_missing)
            results = _classify_masses(fused_masses, thresholds, conflicts, miss_rates)
            if rows := [row for row, conflict in enumerate(conflicts.tolist()) if conflict > _MIN_CONFLICT]:
                _compare_sensors([estimates[row] for row in rows], mean_table[:, rows], conflicts[rows], classes)
        for estimate, track_means, threshold, (best_index, confidence, conflict, reason) in zip(
            estimates, means, thresholds.tolist(), results, strict=True
        ):
            estimate.threshold = threshold
            estimate.best = classes[best_index]
            estimate.confidence = confidence
            estimate.conflict = conflict
            # With no other evidence, a first observation keeps the cascade's own reason.
            evidence = track_means[0].evidence
            if estimate.observation_count > 1 or (evidence and (evidence.masses or evidence.excluded)):
                estimate.reason = reason


def _stack_values(means: Sequence[_RunningMean]) -> FloatArray:
    """Return the masses and the threshold of `means`, which have equal keys, as rows. `np.array` is slower."""
    rows = [_apply_evidence(mean, mean.evidence) if mean.evidence else mean.values for mean in means]
    values = itertools.chain.from_iterable(rows)
    return np.fromiter(values, np.float64).reshape(len(means), -1)


def _compare_sensors(
    estimates: Sequence[TrackEstimate], mean_table: FloatArray, conflicts: FloatArray, classes: MassKeys
) -> None:
    """Set `sensor_estimate` and `sensors_disagree`, from the means in `[sensors, len(estimates), len(classes) + 3]`."""
    means = mean_table.reshape(-1, mean_table.shape[-1])
    results = list(_classify_masses(means[:, :-1], means[:, -1], np.zeros(len(means)), [0.0] * len(means)))
    for row, estimate in enumerate(estimates):
        sensor_results = results[row :: len(estimates)]
        best_index, confidence, _, reason = sensor_results[-1]
        estimate.sensor_estimate = TrackEstimate(
            estimate.observation_count, estimate.sensors, reason, best=classes[best_index], confidence=confidence
        )
        accepted_indices = {index for index, _, _, rejection in sensor_results if rejection is None}
        estimate.sensors_disagree = len(accepted_indices) > 1 or bool(conflicts[row] > HIGH_CONFLICT)


def _apply_evidence(mean: _RunningMean, evidence: TrackEvidence) -> list[float]:
    """Return the masses of `mean` combined with those of `evidence`, followed by the best class's threshold."""
    *masses, other_mass, frame_mass, accepted_fraction, unfamiliar_fraction = mean.values
    if motion_masses := evidence.masses:
        # Dempster's rule among the classes. The motion's masses assume a known class, so `other` keeps its mass.
        products = [mass * motion_masses.get(name, 0.0) for name, mass in zip(mean.keys[CLASSES], masses, strict=True)]
        if product_sum := sum(products):
            mass_sum = sum(masses)
            masses = [product / product_sum * mass_sum for product in products]
    best = mean.keys[masses.index(max(masses))]
    if best in evidence.excluded:
        return [*[mass * _EXCLUDED_MASS_FACTOR for mass in masses], 1.0, 0.0, 1.0]
    if unfamiliar_fraction > MAX_UNFAMILIAR_FRACTION:
        return [*masses, other_mass, frame_mass, 1.0]
    weight = REJECTED_WEIGHT + (1 - REJECTED_WEIGHT) * accepted_fraction
    return [*masses, other_mass, frame_mass, 1 - (1 - evidence.thresholds.get(best, 1.0)) ** (1 / weight)]


def _compute_vote(decision: Decision) -> float:
    """Return the vote on the track's threshold, for a decision whose bundle has no track thresholds.

    The vote is below the decision's confidence if it was accepted, and above it otherwise, so repeats of one
    observation reproduce its result. Under strict error limits a rejection weighs as much as an acceptance; otherwise
    a few accepted observations would label the track.
    """
    confidence = decision.confidence
    if decision.label is not None:
        return confidence / 2
    return confidence + min(max(1 - confidence, decision.threshold or 0), 1) / 2


def _drop_superseded_means(means: dict[tuple[str, MassKeys], _RunningMean], sensor: str, keys: MassKeys) -> None:
    """Drop the means of `sensor` from an earlier version of its bundle, which are not independent of the new one."""
    for mean_sensor, mean_keys in list(means):
        if mean_sensor == sensor and {*mean_keys[CLASSES]} & {*keys[CLASSES]}:
            del means[mean_sensor, mean_keys]


def _classify_masses(
    masses: MassArray, thresholds: FloatArray, conflicts: FloatArray, miss_rates: Sequence[float]
) -> Iterator[tuple[int, float, float, str | None]]:
    """Yield each row's best class index, confidence, conflict, and reason for rejection (`None` if accepted)."""
    for row, (best_index, class_margin, other_mass, threshold, conflict) in enumerate(
        zip(
            masses[:, CLASSES].argmax(axis=1).tolist(),
            compute_margin(masses).tolist(),
            masses[:, OTHER].tolist(),
            thresholds.tolist(),
            conflicts.tolist(),
            strict=True,
        )
    ):
        confidence = class_margin * (1 - other_mass) * (1 - conflict)
        if conflict > HIGH_CONFLICT:
            reason: str | None = "conflict"
        elif confidence > threshold:
            is_at_risk = miss_rates[row] and not _is_robust_to_misses(
                miss_rates[row], masses[row, best_index], class_margin, other_mass, conflict, threshold
            )
            reason = "budget" if is_at_risk else None
        elif other_mass > MAX_OTHER_MASS:
            reason = "unfamiliar"
        else:
            # The smallest of the three factors of the confidence gives the reason.
            reason = min((class_margin, "ambiguous"), (1 - other_mass, "unfamiliar"), (1 - conflict, "conflict"))[1]
        yield best_index, confidence, conflict, reason


def _is_robust_to_misses(
    miss_rate: float, best_mass: float, class_margin: float, other_mass: float, conflict: float, threshold: float
) -> bool:
    """Return `True` if the label would be accepted whatever the observations that missed their deadline had shown.

    In the worst case all their mass was on the runner-up class, with a threshold of 1, or on `other`.
    """
    hit_rate = 1 - miss_rate
    if hit_rate * other_mass + miss_rate > MAX_OTHER_MASS:
        return False
    min_margin = class_margin - miss_rate / (hit_rate * best_mass)
    return min_margin * (1 - hit_rate * other_mass) * (1 - conflict) > hit_rate * threshold + miss_rate


def _find_duplicates(masses: MassArray) -> BoolArray:
    """Return a mask of the means in `[sensors, n, classes + 2]` that equal a more recently updated sensor's."""
    is_equal = np.abs(masses[:, None] - masses).max(axis=-1) < DUPLICATE_MASS_TOLERANCE
    is_newer = ~np.tri(len(masses), dtype=np.bool_)
    is_duplicate: BoolArray = np.logical_or.reduce(is_equal & is_newer[..., None], axis=1)
    return is_duplicate


@lru_cache(256)
def _merge_class_sets(layout: tuple[MassKeys, ...]) -> tuple[MassKeys, list[IndexArray], BoolArray]:
    """Return the union of the sensors' classes, each sensor's column indices, and a mask of its missing classes."""
    classes = tuple(dict.fromkeys(name for keys in layout for name in keys[CLASSES]))
    column_by_key = {key: index for index, key in enumerate((*classes, OTHER_KEY, FRAME_KEY))}
    columns = [np.array([*(column_by_key[key] for key in keys), len(column_by_key)]) for keys in layout]
    is_missing = np.array([[key not in keys for key in column_by_key] for keys in layout])
    return classes, columns, is_missing[:, None]
