"""The threshold search, on masses from a known distribution, so that its limits can be checked on new samples."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from chipnode.recognition.cascade import ResultCode, replay_cascade
from chipnode_export.calibration.data import CalibrationData, CalibrationSample
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.calibration.threshold_search import LevelSearchConfig, SearchConfig, ThresholdSearch
from chipnode_export.confidence_intervals import CONFIDENCE_LEVEL

MAX_OTHER = 0.49


def simulate_sample(group_count, group_size, seed, separation=2.5, open_set_mean=3.0):
    """Return two levels' masses for three classes. The noise is strongly correlated within a group."""
    rng = np.random.default_rng(seed)
    group_ids = np.arange(group_count).repeat(group_size)

    def sample_noise(width):
        group_noise = rng.normal(size=(group_count, width))[group_ids]
        return 0.9 * group_noise + 0.45 * rng.normal(size=(2, len(group_ids), width))

    probabilities = softmax(2 * (separation * np.eye(3)[group_ids % 3] + sample_noise(3)), axis=2)
    other_mass = 0.999 * expit(-1.5 * (open_set_mean + sample_noise(1)))
    masses = np.concatenate(
        [0.98 * probabilities * (1 - other_mass), 0.98 * other_mass, np.full_like(other_mass, 0.02)], axis=2
    )
    return CalibrationSample(masses.astype(np.float32), group_ids % 3, group_ids, np.arange(len(group_ids)))


def simulate_unknown_sample(group_count, group_size, seed):
    return simulate_sample(group_count, group_size, seed, separation=0, open_set_mean=2.0)


def create_search(known, left_out=None, examples=None, policy="hierarchy"):
    return ThresholdSearch(
        SearchConfig(policy, 0.8, [LevelSearchConfig()] * 2),
        0.7,
        CalibrationData([MAX_OTHER] * 2, known, left_out, examples),
    )


def measure_policy(candidate, sample):
    """Return the coverage and the error rate among accepted chips, by replaying the cascade."""
    results = replay_cascade(candidate.policy, sample.evidence)
    is_accepted = results.code == ResultCode.RECOGNIZED
    return is_accepted.mean(), (results.best != sample.labels)[is_accepted].sum() / max(is_accepted.sum(), 1)


def test_max_wrong_holds_on_new_groups_and_is_tight():
    test_sample = simulate_sample(6000, 1, seed=99, separation=2)
    limits = ErrorLimits(0.05, 1)
    coverage, error_rate = np.transpose(
        [
            measure_policy(
                create_search(simulate_sample(90, 8, seed, separation=2)).find_best_policy(limits), test_sample
            )
            for seed in range(12)
        ]
    )
    assert np.mean(error_rate <= 0.05) >= CONFIDENCE_LEVEL
    assert 0.02 < error_rate.mean() < 0.05
    assert coverage.mean() > 0.55


@pytest.mark.parametrize("limit", [0.1, 0.3])
@pytest.mark.parametrize("source", ["left_out", "examples"])
def test_max_unknown_holds_on_new_unknown_samples(limit, source):
    search = create_search(simulate_sample(900, 1, 0), **{source: simulate_unknown_sample(900, 1, 1)})
    assert (
        limit - 0.06
        < measure_policy(search.find_best_policy(ErrorLimits(1, limit)), simulate_unknown_sample(6000, 1, 2))[0]
        < limit + 0.02
    )
    assert search.find_binding_limit(ErrorLimits(0.2, limit)) == "max_unknown"


def test_max_unknown_is_not_diluted_by_easy_examples():
    known = simulate_sample(600, 1, 0)
    hard_sample = simulate_unknown_sample(600, 1, 1)
    easy_sample = simulate_sample(3000, 1, 2, separation=0, open_set_mean=-9)
    assert (
        create_search(known, hard_sample, easy_sample).find_best_policy(ErrorLimits()).policy
        == create_search(known, hard_sample).find_best_policy(ErrorLimits()).policy
    )


def test_single_unknown_example_does_not_change_policy():
    known = simulate_sample(600, 1, 0, separation=6)
    example = simulate_sample(1, 1, 1, separation=0, open_set_mean=-9)
    assert (
        create_search(known, None, example).find_best_policy(ErrorLimits()).policy
        == create_search(known).find_best_policy(ErrorLimits()).policy
    )


@pytest.mark.parametrize("policy", ["hierarchy", "series", "parallel"])
def test_search_coverage_matches_cascade_replay(policy):
    known = simulate_sample(600, 1, 0)
    unknown = simulate_unknown_sample(600, 1, 1)
    search = create_search(known, unknown, policy=policy)
    coverages = []
    for limits in ErrorLimits(0.01, 0.1), ErrorLimits(0.02, 0.3), ErrorLimits(0.05, 0.6), ErrorLimits(1, 1, 0.97):
        candidate = search.find_best_policy(limits)
        coverage, error_rate = measure_policy(candidate, known)
        assert coverage == candidate.coverage
        assert error_rate <= limits.max_wrong
        assert measure_policy(candidate, unknown)[0] <= limits.max_unknown
        coverages.append(coverage)
    assert coverages == sorted(set(coverages))


def test_near_duplicates_reduce_coverage():
    known = simulate_sample(60, 10, 0, separation=2)
    groupings = np.arange(600), known.groups, known.groups % 3
    coverages = [
        create_search(known._replace(groups=groups)).find_best_policy(ErrorLimits(0.05, 1)).coverage
        for groups in groupings
    ]
    assert coverages[0] > coverages[1] > coverages[2] == 0


def test_random_scores_give_zero_coverage():
    search = create_search(simulate_sample(600, 1, 0, separation=0), simulate_unknown_sample(600, 1, 1))
    assert measure_policy(search.find_best_policy(ErrorLimits()), simulate_sample(600, 1, 2, separation=0))[0] == 0
    assert search.find_binding_limit(ErrorLimits()) == "max_wrong"


def test_conservative_gate_applies_without_unknown_samples():
    known = simulate_sample(600, 1, 0, separation=6)
    search = create_search(known)
    assert search.find_best_policy(ErrorLimits()).coverage == pytest.approx(0.75, abs=0.01)
    assert search.find_best_policy(ErrorLimits(0.05, 0.1)).coverage < 0.5
    assert search.find_best_policy(ErrorLimits(0.05, 1)).coverage == pytest.approx(0.97, abs=0.01)
    assert (
        measure_policy(
            search.find_best_policy(ErrorLimits()), simulate_sample(600, 1, 1, separation=6, open_set_mean=1.5)
        )[0]
        < 0.3
    )


def test_gate_loosens_for_shifted_chips_up_to_limit():
    shifted_sample = simulate_sample(600, 1, 0, open_set_mean=0)
    candidate = create_search(shifted_sample).find_best_policy(ErrorLimits(1, 1, 0.9))
    assert measure_policy(candidate, shifted_sample)[0] == pytest.approx(0.9, abs=0.01)
    assert (
        measure_policy(
            create_search(shifted_sample).find_best_policy(ErrorLimits(1, 1, 1)),
            simulate_sample(600, 1, 1, open_set_mean=-9),
        )[0]
        == 0
    )


def test_outliers_do_not_loosen_gate():
    inliers = simulate_sample(930, 1, 0, separation=6, open_set_mean=9)
    outliers = simulate_sample(70, 1, 1, separation=6, open_set_mean=0)
    known = CalibrationSample(
        np.hstack([inliers.evidence, outliers.evidence]),
        np.append(inliers.labels, outliers.labels),
        np.arange(1000),
        np.arange(1000),
    )
    search = create_search(known, simulate_sample(900, 1, 2, open_set_mean=-3))
    similar_unknown = simulate_sample(600, 1, 3, separation=6, open_set_mean=3)
    assert measure_policy(search.find_best_policy(ErrorLimits()), inliers)[0] > 0.98
    assert measure_policy(search.find_best_policy(ErrorLimits()), similar_unknown)[0] < 0.02
    assert measure_policy(search.find_best_policy(ErrorLimits(0.05, 1)), similar_unknown)[0] > 0.9


def test_accept_scales_with_fixed_gate_pass_fraction():
    known = simulate_sample(1000, 1, 0, separation=6)
    known.evidence[:, :100] = 0, 0, 0, 0.98, 0.02
    assert measure_policy(create_search(known).find_best_policy(ErrorLimits(1, 1, 0.97)), known)[0] == pytest.approx(
        0.97 * 0.9, abs=0.002
    )
    assert measure_policy(create_search(known).find_best_policy(ErrorLimits(1, 1, 0.8)), known)[0] == pytest.approx(
        0.8, abs=0.002
    )


def test_early_exits_are_accepted_when_last_level_gates_most_chips():
    known = simulate_sample(1000, 1, 0, separation=6)
    known.evidence[1, 50:] = 0, 0, 0, 0.98, 0.02
    assert create_search(known).max_coverage == 1
    assert create_search(known).find_best_policy(ErrorLimits(1, 1, 0.97)).coverage >= LevelSearchConfig().exit_fraction


def test_tied_confidences_are_accepted_unless_gate_is_conservative():
    known = simulate_sample(60, 1, 0)
    known = known._replace(evidence=np.eye(5, dtype=np.float32)[np.tile(known.labels, (2, 1))])
    assert measure_policy(create_search(known, policy="parallel").find_best_policy(ErrorLimits(0.05, 1)), known) == (
        1,
        0,
    )
    assert create_search(known, policy="parallel").find_best_policy(ErrorLimits()).coverage <= 0.75


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((None, None, None), ErrorLimits(0.05, 0.3, 0.97)),
        ((0.01, None, None), ErrorLimits(0.01, 0.3, 0.97)),
        ((None, None, 0.97), ErrorLimits(1, 1, 0.97)),
        ((None, 0.2, 0.9), ErrorLimits(1, 0.2, 0.9)),
    ],
)
def test_from_options_with_accept_disables_missing_limits(options, expected):
    assert ErrorLimits.from_options(*options) == expected


@pytest.mark.parametrize("policy", ["hierarchy", "series"])
def test_max_wrong_holds_for_each_label_in_cascade(policy):
    def simulate_confusable_classes(seed):
        """Return a sample in which a third of the chips that resemble class 2 are of class 0."""
        sample = simulate_sample(900, 1, seed, separation=4)
        return sample._replace(labels=np.where(sample.groups % 9 == 2, 0, sample.labels))

    known = simulate_confusable_classes(0)
    candidate = create_search(known, policy=policy).find_best_policy(ErrorLimits(0.15, 1))
    assert measure_policy(candidate, known)[0] == candidate.coverage > 0.55
    results = replay_cascade(candidate.policy, simulate_confusable_classes(1).evidence)
    label_counts = np.bincount(results.best[results.code == ResultCode.RECOGNIZED], minlength=3)
    assert label_counts[2] < 30 < 250 < label_counts[:2].min()


def test_max_unknown_holds_for_most_left_out_classes():
    left_out = simulate_sample(900, 1, 1, separation=0, open_set_mean=-9)
    is_similar = left_out.labels == 0
    left_out.evidence[:, is_similar] = simulate_sample(300, 1, 2).evidence
    candidate = create_search(simulate_sample(900, 1, 0), left_out).find_best_policy(ErrorLimits(1, 0.3))
    assert 0.5 < measure_policy(candidate, left_out.select(is_similar))[0] <= 0.6
