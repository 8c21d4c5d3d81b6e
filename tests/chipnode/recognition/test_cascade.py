import numpy as np
import pytest

from chipnode.recognition.cascade import CascadeResults, ExitPolicy, ExitThresholds, ResultCode, run_cascade

CONFIDENT_A = [0.98, 0.01, 0, 0.01]
CONFIDENT_B = [0.01, 0.98, 0, 0.01]
WEAK_A = [0.7, 0.29, 0, 0.01]
AMBIGUOUS = [0.45, 0.45, 0, 0.1]
UNFAMILIAR_A = [0.2, 0, 0.79, 0.01]


def run_on_masses(exits, *chips, mu=1.0, class_thresholds=(), admit=None):
    """Run a cascade on `chips`, each a list of masses by level. Return the results and each level's input rows."""
    evidence = np.array(chips, float).transpose(1, 0, 2)
    rows_by_level = []

    def get_masses(index, rows):
        rows_by_level.append(rows.tolist())
        return evidence[index, rows]

    results = CascadeResults(len(chips), 2, len(exits))
    run_cascade(ExitPolicy(tuple(exits), mu, class_thresholds), results, np.arange(len(chips)), get_masses, admit)
    return results, rows_by_level


def test_run_cascade_forwards_only_undecided_rows():
    exits = [ExitThresholds(alone=0.9), ExitThresholds(alone=0.9, fused=0.7)]
    results, rows_by_level = run_on_masses(
        exits, [CONFIDENT_A, AMBIGUOUS], [AMBIGUOUS, CONFIDENT_B], [WEAK_A, WEAK_A], [AMBIGUOUS, AMBIGUOUS]
    )
    assert rows_by_level == [[0, 1, 2, 3], [1, 2, 3]]
    assert results.code.tolist() == [ResultCode.RECOGNIZED] * 3 + [ResultCode.AMBIGUOUS]
    assert results.best.tolist()[:3] == [0, 1, 0]
    assert results.level.tolist() == [1, 2, 2, 2]
    assert results.fused.tolist() == [False, False, True, True]


def test_run_cascade_supports_series_and_parallel_policies():
    series, _ = run_on_masses([ExitThresholds(alone=0.7), ExitThresholds(alone=0.7)], [WEAK_A, WEAK_A])
    assert (series.code[0], series.fused[0]) == (ResultCode.AMBIGUOUS, False)
    parallel, _ = run_on_masses([ExitThresholds(), ExitThresholds(fused=0.0)], [CONFIDENT_A, CONFIDENT_A])
    assert (parallel.code[0], parallel.level[0], parallel.fused[0]) == (ResultCode.RECOGNIZED, 2, True)


@pytest.mark.parametrize(("mu", "best"), [(1.0, 0), (0.2, 1)])
def test_run_cascade_discounts_earlier_level_by_mu(mu, best):
    results, _ = run_on_masses(
        [ExitThresholds(), ExitThresholds(fused=0.0)], [CONFIDENT_A, [0.29, 0.7, 0, 0.01]], mu=mu
    )
    assert results.best[0] == best


def test_run_cascade_reports_conflicting_levels():
    results, _ = run_on_masses([ExitThresholds(), ExitThresholds(fused=0.0)], [[1, 0, 0, 0], [0, 1, 0, 0]])
    assert (results.code[0], results.confidence[0]) == (ResultCode.CONFLICT, 0)


def test_run_cascade_keeps_open_set_rejection_through_ungated_level():
    results, _ = run_on_masses(
        [ExitThresholds(alone=0.0, max_other=0.5), ExitThresholds(alone=0.0, fused=0.0)], [UNFAMILIAR_A, CONFIDENT_A]
    )
    assert results.code[0] == ResultCode.UNFAMILIAR


def test_run_cascade_uses_deepest_open_set_score():
    exits = [ExitThresholds(max_other=0.5), ExitThresholds(alone=0.1, fused=0.0, max_other=0.5)]
    results, _ = run_on_masses(exits, [UNFAMILIAR_A, CONFIDENT_A], [CONFIDENT_A, UNFAMILIAR_A])
    assert results.code.tolist() == [ResultCode.RECOGNIZED, ResultCode.UNFAMILIAR]


def test_run_cascade_rejects_over_budget_chip_and_keeps_best_class():
    exits = [ExitThresholds(alone=0.9), ExitThresholds(alone=0.1)]
    results, rows_by_level = run_on_masses(exits, *[[WEAK_A, CONFIDENT_A]] * 3, admit=lambda index, rows: rows[1:])
    assert rows_by_level == [[1, 2], [2]]
    assert results.code.tolist() == [ResultCode.BUDGET, ResultCode.BUDGET, ResultCode.RECOGNIZED]
    assert results.level.tolist() == [0, 1, 2]
    assert results.best[1] == 0


def test_run_cascade_applies_class_thresholds_at_every_level():
    weak_b = [0.29, 0.7, 0, 0.01]
    results, rows_by_level = run_on_masses(
        [ExitThresholds(alone=0.1), ExitThresholds(alone=0.1, fused=0.1)],
        *([WEAK_A, WEAK_A], [weak_b, CONFIDENT_B], [weak_b, weak_b]),
        class_thresholds=(0, 0.9),
    )
    assert rows_by_level == [[0, 1, 2], [1, 2]]
    assert results.code.tolist() == [ResultCode.RECOGNIZED, ResultCode.RECOGNIZED, ResultCode.AMBIGUOUS]
