import math

import numpy as np
import pytest

from chipnode import ChipnodeError, Recognizer
from chipnode_export.simulation.radar import KNOWN_CLASSES


@pytest.fixture(scope="module", params=["hpsmcf_bundle", "sar_bundle", "thermal_bundle"])
def any_recognizer(request):
    return Recognizer.load(request.getfixturevalue(request.param))


@pytest.fixture(scope="module")
def recognizer(hpsmcf_bundle):
    return Recognizer.load(hpsmcf_bundle)


def summarize_decisions(decisions):
    return [(decision.outcome, decision.label, decision.best, decision.level) for decision in decisions]


def test_classify_predicts_known_classes(recognizer, radar_chips):
    best = [decision.best for decision in recognizer.classify(radar_chips[:60])]
    assert np.mean(best == np.repeat(KNOWN_CLASSES, 20)) > 0.95


def test_classify_is_independent_of_batch(any_recognizer, radar_chips):
    conversions = (lambda chip: chip, lambda chip: np.pad(chip, 9), lambda chip: chip.astype(">u2"), np.complex64)
    chips = [conversions[index % 4](chip) for index, chip in enumerate(np.tile(radar_chips, (2, 1, 1)))]
    assert summarize_decisions(any_recognizer.classify(chips)) == summarize_decisions(
        any_recognizer.classify([chip])[0] for chip in chips
    )
    assert summarize_decisions(any_recognizer.classify(radar_chips)) == summarize_decisions(
        any_recognizer.classify(list(radar_chips))
    )


def test_classify_rejects_degenerate_chips_in_isolation(any_recognizer, radar_chips):
    rng = np.random.default_rng(0)
    valid_chip = radar_chips[0].astype(np.float32)
    non_finite_chips = [
        np.where(np.eye(len(valid_chip), dtype=bool), value, valid_chip) for value in (np.nan, np.inf, -np.inf)
    ]
    degenerate_chips = [
        *(np.full_like(valid_chip, value) for value in (0, 255)),
        *(rng.integers(0, 256, shape, np.uint8) for shape in ((96, 96), (1, 1), (1, 300), (300, 2), (5, 5))),
        *(rng.normal(size=(64, 64)) * scale for scale in (1e-38, 1, 1e37)),
        np.pad([[255]], 40).astype(np.uint8),
    ]
    first, *decisions = any_recognizer.classify([valid_chip, *non_finite_chips, *degenerate_chips], masses=True)
    assert summarize_decisions([first]) == summarize_decisions(any_recognizer.classify([valid_chip]))
    assert [decision.outcome for decision in decisions] == ["invalid"] * 3 + ["cannot_recognize"] * len(
        degenerate_chips
    )
    for decision in decisions:
        assert 0 <= decision.confidence <= 1
        assert not decision.masses or math.isclose(sum(decision.masses.values()), 1, abs_tol=1e-4)


@pytest.mark.parametrize(
    ("chips", "expected_pattern"),
    [
        (np.zeros((64, 64)), r"\(64, 64\)"),
        (np.zeros((64, 64, 3)), r"\(64, 64, 3\)"),
        ([np.zeros(64)], r"\(64,\)"),
        ([np.zeros((0, 64))], r"\(0, 64\)"),
        (["chip.png"], "U8"),
        ([np.zeros((4097, 4096), np.uint8)], "4,097×4,096"),
    ],
)
def test_classify_raises_for_invalid_arrays(recognizer, chips, expected_pattern):
    with pytest.raises(ChipnodeError, match=expected_pattern):
        recognizer.classify(chips)


def test_classify_accepts_empty_input(recognizer):
    assert recognizer.classify([]) == recognizer.classify(np.zeros((0, 64, 64))) == []


def test_load_rejects_unavailable_provider(hpsmcf_bundle):
    with pytest.raises(ChipnodeError, match="AbacusExecutionProvider"):
        Recognizer.load(hpsmcf_bundle, provider="AbacusExecutionProvider")


def test_classify_accepts_iff_confidence_exceeds_threshold(any_recognizer, radar_chips):
    for decision in any_recognizer.classify(radar_chips, masses=True):
        assert (decision.confidence > decision.threshold) == (decision.label is not None)
