"""The search for thresholds within the error limits. See docs/concepts/error-limits.md.

The search runs the node's own exit rule on held-out masses, under many candidate policies.
"""

from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple, Self

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from scipy.special import expit, logit, ndtr, ndtri

from chipnode.imaging.arrays import BoolArray, FloatArray, IndexArray
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.cascade import ExitPolicy, ExitThresholds, replay_cascade
from chipnode.recognition.evidence import CLASSES, OTHER
from chipnode.utils.errors import ChipnodeError
from chipnode_export.calibration.data import CalibrationData, CalibrationSample
from chipnode_export.calibration.error_limits import DEFAULT_ACCEPT, ErrorLimits
from chipnode_export.calibration.label_thresholds import (
    MAX_THRESHOLD,
    ErrorModel,
    HeldOutPredictions,
    count_missing_objects,
)
from chipnode_export.confidence_intervals import CONFIDENCE_LEVEL, DEFAULT_CORRELATION, Correlation, compute_upper_bound
from chipnode_export.metrics import compute_class_fractions

_MU_CANDIDATES = (0.1, 0.25, 0.5, 0.7, 0.85, 0.95, 1.0)
"""The candidate values of `mu`, the discount on earlier levels in a fusion."""
_TARGET_COVERAGES = [percent / 100 for percent in range(100, 0, -1)]
"""The target coverages of the candidate policies."""

_EXIT_SCALES = (1.0, 0.5, 0.0)
"""The candidate factors on each level's `exit_fraction`. Fewer early exits are slower, but rank chips better."""
_EARLY_EXIT_BONUS = 0.02
"""The relative gain in coverage at which a policy with no early exits is preferred."""

_MAX_GATE_FACTOR = 1.99
"""The maximum factor by which an open-set gate's `max_other` is raised. At 2, every chip would pass."""

_FENCE_FACTOR = 1.5
"""Tukey's fence for outliers such as bad crops, in interquartile ranges above the upper quartile of logit(`other`)."""
_MAX_OUTLIER_FRACTION = 0.1
"""The maximum fraction of known chips that count as outliers."""

_CONSERVATIVE_SEPARATION = 1.2
"""The assumed distance of unknown from known scores, in standard deviations, if it cannot be measured."""


class LevelSearchConfig(Struct):
    """A recipe's settings for one level's exit tests."""

    exit_fraction: float = msgspec.field(default=0.7, name="exit_share")


class SearchConfig(Struct):
    """A recipe's settings for the threshold search. They are read from the copy of the recipe in a bundle."""

    policy: Literal["hierarchy", "parallel", "series"]
    open_set_fraction: float = msgspec.field(name="unfamiliar_share")
    levels: list[LevelSearchConfig]

    def list_exit_tests(self) -> list[tuple[int, str]]:
        """Return the policy's exit tests in order, each as a level index and a field of `ExitThresholds`."""
        last_index = len(self.levels) - 1
        if self.policy == "parallel" and last_index:
            return [(last_index, "fused")]
        kinds = ("alone", "fused") if self.policy == "hierarchy" else ("alone",)
        return [(0, "alone")] + [(index, kind) for index in range(1, last_index + 1) for kind in kinds]


class CandidatePolicy(NamedTuple):
    """A candidate policy, and the fraction of known chips that it accepts."""

    policy: ExitPolicy
    exit_scale: float
    coverage: float


def fit_mu(known: CalibrationSample) -> float:
    """Return the `mu` that maximizes the fused accuracy on `known`. Ties go to the highest log-likelihood."""
    exits = (*[ExitThresholds()] * (len(known.evidence) - 1), ExitThresholds(fused=MAX_THRESHOLD))

    def score_mu(mu: float) -> tuple[float, float]:
        results = replay_cascade(ExitPolicy(exits, mu), known.evidence)
        class_masses = results.masses[:, CLASSES] + 1e-12
        true_class_probabilities = class_masses[np.arange(len(class_masses)), known.labels] / class_masses.sum(axis=1)
        return (results.best == known.labels).mean(), np.log(true_class_probabilities).mean()

    return max(_MU_CANDIDATES, key=score_mu)


def compute_conservative_coverage(max_unknown: float) -> float:
    """Return the coverage at which a pessimistic ROC curve meets `max_unknown`.

    It applies if the acceptance rate of unknown samples cannot be estimated.
    """
    return float(ndtr(ndtri(max_unknown) + _CONSERVATIVE_SEPARATION))


def compute_max_gate(gate: float) -> float:
    """Return the highest value to which a level's `max_other`, `gate`, may be raised.

    A `gate` that would exceed 1 is returned unchanged.
    """
    return gate if gate * _MAX_GATE_FACTOR > 1 else gate * _MAX_GATE_FACTOR


class _ExitTestScores(NamedTuple):
    """Each exit test's confidence, mass on `other` and best class for each chip of a sample, `[tests, n]`."""

    sample: CalibrationSample
    confidence: FloatArray
    other: FloatArray
    best: IndexArray
    tracks: IndexArray
    """Each chip's track id, `[n]`."""

    def get_predictions(self, tests: int | IndexArray) -> HeldOutPredictions:
        """Return the predictions of one test for all chips, or of one test for each chip."""
        rows = np.arange(len(self.tracks))
        return HeldOutPredictions(
            self.confidence[tests, rows], self.best[tests, rows], self.sample.labels, self.sample.groups, self.tracks
        )


class ThresholdSearch:
    """A search over candidate policies, from the strictest to the most lenient, for the best within given limits.

    Args:
        config: The recipe's search settings.
        mu: The discount on earlier levels in a fusion.
        held_out: The masses on which candidates are measured.
    """

    def __init__(self, config: SearchConfig, mu: float, held_out: CalibrationData) -> None:
        self._config = config
        self._mu = mu
        self._gates = held_out.gates
        self._tests = config.list_exit_tests()
        self._known = self._score_exit_tests(held_out.known)
        self._unknown = [*map(self._score_exit_tests, held_out.unknown_samples)]
        self._can_estimate_unknown_rate = held_out.can_estimate_unknown_rate
        self._is_wrong = self._known.best != held_out.known.labels
        self._class_count = held_out.known.evidence[..., CLASSES].shape[-1]
        self._error_model = ErrorModel(self._known.get_predictions(-1), self._class_count)
        self._fences = [self._compute_fence(index) for index in range(len(self._gates))]
        self._get_candidates = cache(self._build_candidates)
        self._get_limited_candidate = cache(self._apply_max_wrong)

    @classmethod
    def from_bundle(cls, bundle: Bundle, held_out: CalibrationData) -> Self:
        """Create a search on `held_out` with the recipe and the `mu` of `bundle`.

        Raises:
            ChipnodeError: `bundle` does not record a valid recipe.
        """
        try:
            config = msgspec.convert(bundle.manifest.training.get("recipe"), SearchConfig)
        except msgspec.ValidationError as error:
            raise ChipnodeError(f"the bundle does not record its recipe ({error}); train it again") from None
        return cls(config, bundle.manifest.policy.mu, held_out)

    @property
    def max_coverage(self) -> float:
        """The fraction of known chips that pass the maximum open-set gate of at least one exit test."""
        loosest_policy = ExitPolicy(
            tuple(ExitThresholds(max_other=gate and compute_max_gate(gate)) for gate in self._gates)
        )
        gates = [[loosest_policy.get_thresholds(index + 1, False)[1]] for index, _ in self._tests]
        return float((self._known.other <= np.array(gates)).any(axis=0).mean())

    def find_best_policy(self, limits: ErrorLimits) -> CandidatePolicy:
        """Return the candidate with the highest coverage subject to `limits`. Its coverage may be 0."""
        if limits.max_wrong == limits.max_unknown == 1:
            gates = [self._compute_gate(index, limits.accept) for index in range(len(self._gates))]
            return self._build_candidate(_clamp_coverage(limits.accept, self.max_coverage), 1, gates)
        is_conservative = not self._can_estimate_unknown_rate and limits.max_unknown < 1
        max_target = min(limits.accept, compute_conservative_coverage(limits.max_unknown) if is_conservative else 1)
        # Tied confidences can exceed the target coverage by far, which a conservative gate must not allow.
        coverage_limit = max_target + 1 / len(self._known.sample.labels) if is_conservative else 1
        best = self._build_candidate(0, 1, self._gates)
        for target_coverage in (max_target, *(target for target in _TARGET_COVERAGES if target < max_target)):
            if target_coverage * (1 + _EARLY_EXIT_BONUS) < _score_candidate(best):
                break
            for unlimited in self._get_candidates(target_coverage, is_conservative, limits.max_unknown < 1):
                # Class thresholds only lower the coverage, so they need not be found for a candidate that cannot win.
                if _score_candidate(unlimited) <= _score_candidate(best):
                    continue
                candidate = self._get_limited_candidate(unlimited, limits.max_wrong)
                if (
                    candidate
                    and candidate.coverage <= coverage_limit
                    and _score_candidate(candidate) > _score_candidate(best)
                    and all(
                        self._compute_unknown_bound(candidate.policy, scores) <= limits.max_unknown
                        for scores in self._unknown
                    )
                ):
                    best = candidate
        return best

    def count_missing_objects(self, max_wrong: float, min_coverage: float) -> list[int | None]:
        """Apply `label_thresholds.count_missing_objects` to the predictions of the last exit test."""
        return count_missing_objects(self._known.get_predictions(-1), self._class_count, max_wrong, min_coverage)

    @property
    def effective_size(self) -> float:
        """The number of independent samples that the known chips are worth."""
        return self._error_model.correlation.compute_effective_size(self._known.sample.groups, self._known.tracks)

    def find_binding_limit(self, limits: ErrorLimits) -> str:
        """Return the name of the binding constraint: the field of `limits` that lowers coverage most."""
        single_limits = {
            "accept": replace(limits, max_wrong=1, max_unknown=1),
            "max_wrong": replace(limits, max_unknown=1),
            "max_unknown": replace(limits, max_wrong=1),
        }
        return min(single_limits, key=lambda name: self.find_best_policy(single_limits[name]).coverage)

    def _build_candidates(
        self, target_coverage: float, is_conservative: bool, rejects_outliers: bool
    ) -> list[CandidatePolicy]:
        """Return the candidate policies for `target_coverage`, from the most early exits to the fewest.

        By default, open-set gates are only loosened, and only as far as `target_coverage` requires: confidence ranks
        chips better, and is more robust to a change of scene. With `is_conservative` they are only tightened, as
        nothing else then limits unknown samples. With `rejects_outliers` they reject outliers, as a gate that passed
        those would pass most unknown samples.
        """
        select_gate = min if is_conservative else max
        gates = [
            default_gate and select_gate(default_gate, self._compute_gate(index, target_coverage) or 0.0)
            for index, default_gate in enumerate(self._gates)
        ]
        if rejects_outliers:
            gates = [gate and min(gate, fence) for gate, fence in zip(gates, self._fences, strict=True)]
        return [
            self._build_candidate(target_coverage, exit_scale, gates)
            for exit_scale in (_EXIT_SCALES if len(self._tests) > 1 else _EXIT_SCALES[:1])
        ]

    def _select_passing_masses(self, index: int) -> FloatArray:
        """Return the mass on `other` of the known chips that pass level `index`'s maximum gate; none if it is fixed."""
        default_gate = self._gates[index]
        other_masses = self._known.sample.evidence[index, :, OTHER]
        return (
            other_masses[:0]
            if default_gate is None or compute_max_gate(default_gate) == default_gate
            else other_masses[other_masses <= compute_max_gate(default_gate)]
        )

    def _compute_fence(self, index: int) -> float:
        """Return the `max_other` of level `index` above which known chips are outliers."""
        if not len(other_masses := self._select_passing_masses(index)):
            return 1.0
        lower_quartile, upper_quartile, min_fence = logit(
            np.quantile(other_masses, [0.25, 0.75, 1 - _MAX_OUTLIER_FRACTION]).clip(min=1e-30)
        )
        return float(expit(max(upper_quartile + _FENCE_FACTOR * (upper_quartile - lower_quartile), min_fence)))

    def _compute_gate(self, index: int, target_coverage: float) -> float | None:
        """Return the `max_other` at which level `index`'s gate causes `open_set_fraction` of all rejections."""
        if not len(other_masses := self._select_passing_masses(index)):
            return self._gates[index]
        pass_fraction = len(other_masses) / len(self._known.sample.labels)
        rejected_fraction = 1 - _clamp_coverage(target_coverage, pass_fraction) / pass_fraction
        return float(
            np.quantile(other_masses, min(1 - rejected_fraction * self._config.open_set_fraction, 1), method="weibull")
        )

    def _build_candidate(
        self, target_coverage: float, exit_scale: float, gates: Sequence[float | None]
    ) -> CandidatePolicy:
        """Build a policy for `target_coverage` by setting each exit test's threshold in order.

        An early test accepts the most confident chips, as long as accuracy does not fall. The last test accepts enough
        to reach `target_coverage`.
        """
        known = self._known
        exits = [ExitThresholds(max_other=gate) for gate in gates]
        chip_count = len(known.sample.labels)
        is_undecided = np.ones(chip_count, np.bool_)
        for test_index, (index, kind) in enumerate(self._tests):
            confidence = known.confidence[test_index]
            gate = ExitPolicy(tuple(exits)).get_thresholds(index + 1, False)[1]
            rows = np.flatnonzero(is_undecided & (known.other[test_index] <= gate))
            rows = rows[np.argsort(-confidence[rows])]
            exit_count = round(target_coverage * chip_count) - int((~is_undecided).sum())
            if test_index < len(self._tests) - 1:
                remaining_count = is_undecided.sum() - max(DEFAULT_ACCEPT - target_coverage, 0) * chip_count
                max_exit_count = int(exit_scale * self._config.levels[index].exit_fraction * remaining_count)
                top_rows = rows[: max(min(exit_count, max_exit_count), 0)]
                added_errors = np.cumsum(
                    self._is_wrong[test_index, top_rows].astype(int) - self._is_wrong[-1, top_rows]
                )
                exit_count = int(np.flatnonzero(np.append(0, added_errors) <= 0)[-1])
            threshold = _compute_threshold(confidence[rows], exit_count)
            exits[index] = replace(exits[index], **{kind: threshold})
            is_undecided[rows[confidence[rows] > threshold]] = False
        return CandidatePolicy(ExitPolicy(tuple(exits), self._mu), exit_scale, float((~is_undecided).mean()))

    def _apply_max_wrong(self, candidate: CandidatePolicy, max_wrong: float) -> CandidatePolicy | None:
        """Add the class thresholds that `max_wrong` requires. Return `None` if the overall bound still exceeds it."""
        if max_wrong == 1:
            return candidate
        policy = candidate.policy
        class_thresholds = np.zeros(self._class_count)
        # A chip that fails its class threshold may pass a later test, even with another label, so repeat until stable.
        while True:
            is_passed = self._run_exit_tests(policy, self._known)
            is_accepted = is_passed.any(axis=0)
            accepted = self._known.get_predictions(is_passed.argmax(axis=0)).select(is_accepted)
            required_thresholds = self._error_model.find_label_thresholds(accepted, max_wrong)
            if not required_thresholds.any():
                break
            class_thresholds = np.maximum(class_thresholds, required_thresholds)
            policy = replace(policy, class_thresholds=tuple(class_thresholds.tolist()))
        if self._error_model.compute_overall_bound(accepted) > max_wrong:
            return None
        return CandidatePolicy(policy, candidate.exit_scale, float(is_accepted.mean()))

    def _run_exit_tests(self, policy: ExitPolicy, scores: _ExitTestScores) -> BoolArray:
        """Return whether each chip of `scores` passes each exit test of `policy`, `[tests, n]`."""
        limits = np.array([policy.get_thresholds(index + 1, kind == "fused") for index, kind in self._tests])
        is_passed: BoolArray = (scores.confidence > limits[:, :1]) & (scores.other <= limits[:, 1:])
        if policy.class_threshold_array is not None:
            is_passed &= scores.confidence > policy.class_threshold_array[scores.best]
        return is_passed

    def _compute_unknown_bound(self, policy: ExitPolicy, scores: _ExitTestScores) -> float:
        """Return an upper bound on the fraction of `scores` that `policy` accepts."""
        is_accepted = np.asarray(self._run_exit_tests(policy, scores).any(axis=0))
        return compute_acceptance_bound(is_accepted, scores.sample.labels, scores.sample.groups, scores.tracks)

    def _score_exit_tests(self, sample: CalibrationSample) -> _ExitTestScores:
        test_results = []
        for index, kind in self._tests:
            exits = [ExitThresholds(max_other=gate) for gate in self._gates[: index + 1]]
            exits[index] = replace(exits[index], **{kind: MAX_THRESHOLD})
            test_results.append(replay_cascade(ExitPolicy(tuple(exits), self._mu), sample.evidence))
        return _ExitTestScores(
            sample,
            np.array([results.confidence for results in test_results]),
            np.array([results.other for results in test_results]),
            np.array([results.best for results in test_results]),
            sample.get_object_ids(),
        )


def compute_acceptance_bound(
    is_accepted: BoolArray, labels: IndexArray, groups: IndexArray, tracks: IndexArray
) -> float:
    """Return an upper bound on the fraction of unknown samples that is accepted, balanced over their `labels`.

    A site meets only a few unknown classes, so the result is also at least the rate of the class just below the
    quantile `CONFIDENCE_LEVEL`, and half that of the class just above it.
    """
    if not is_accepted.any():
        # A confidence bound here would reduce coverage to 0 for a user with a single unknown example.
        return 0.0
    class_rates = compute_class_fractions(is_accepted, labels)
    correlation = Correlation.estimate(is_accepted, groups, tracks, DEFAULT_CORRELATION)
    mean_bound = compute_upper_bound(float(class_rates.mean()), correlation.compute_effective_size(groups, tracks))
    lower_rate = float(np.quantile(class_rates, CONFIDENCE_LEVEL, method="lower"))
    higher_rate = float(np.quantile(class_rates, CONFIDENCE_LEVEL, method="higher"))
    return max(mean_bound, lower_rate, higher_rate / 2)


def _clamp_coverage(target_coverage: float, pass_fraction: float) -> float:
    """Return `target_coverage`, limited so that the thresholds still reject some of the `pass_fraction` of chips."""
    return min(target_coverage, max(target_coverage, DEFAULT_ACCEPT) * pass_fraction)


def _score_candidate(candidate: CandidatePolicy) -> float:
    return candidate.coverage * (1 + _EARLY_EXIT_BONUS * candidate.exit_scale)


def _compute_threshold(confidences: FloatArray, accept_count: int) -> float:
    """Return a threshold midway between the first `accept_count` of `confidences` and the rest.

    `confidences` are in descending order. Tied values all go to the side that is nearer to `accept_count`.
    """
    if accept_count <= 0 or not len(confidences):
        return MAX_THRESHOLD
    bounds = np.concatenate([[MAX_THRESHOLD], confidences, [0]])
    split_indices = np.flatnonzero(np.append(True, bounds[1:-1] > bounds[2:]))
    split_index = split_indices[np.abs(split_indices - accept_count).argmin()]
    return float(bounds[split_index : split_index + 2].mean()) if split_index else MAX_THRESHOLD
