"""Stored files of every format version still open, and give the same results."""

import json

import msgspec
import numpy as np
import pytest

from chipnode import Recognizer
from chipnode.recognition import bundle
from chipnode.recognition.batch import Batch
from chipnode.recording import entry
from chipnode.recording.reader import read_entries
from tests.harness import STORED_DIRECTORY

RECIPES_DIRECTORY = STORED_DIRECTORY / "recipes-v1"


def test_stored_files_cover_current_format_versions():
    assert (STORED_DIRECTORY / f"bundle-v{bundle.FORMAT_VERSION}.chipnode").exists()
    assert (STORED_DIRECTORY / f"recording-v{entry.FORMAT_VERSION}.mcap").exists()


def test_stored_bundle_reproduces_recorded_decisions():
    recognizer = Recognizer.load(STORED_DIRECTORY / "bundle-v1.chipnode")
    recorded = [
        chip
        for recorded_entry in read_entries(STORED_DIRECTORY / "recording-v1.mcap", pytest.fail)
        for chip in recorded_entry.iter_chips()
    ]
    [invalid_chip] = [chip for chip in recorded if chip.message.data is None]
    chips = [chip for chip in recorded if chip is not invalid_chip]
    assert recognizer.classes == ("carrier", "tank", "truck")
    assert (invalid_chip.decision.outcome, invalid_chip.decision.seq) == ("invalid", 4)
    assert len(chips) == 16
    decisions = recognizer.classify([chip.message.get_pixels()[0] for chip in chips])
    for (message, live_decision, *_), decision in zip(chips, decisions, strict=True):
        assert (decision.label, decision.level) == (live_decision.label, live_decision.level)
        assert decision.confidence == pytest.approx(live_decision.confidence, abs=1e-4)
        assert live_decision.model == recognizer.bundle.id
        if message.meta["kind"] in recognizer.classes:
            assert decision.label == message.meta["kind"]


def test_stored_decibel_bundle_matches_linear_bundle():
    linear, decibels = (Recognizer.load(STORED_DIRECTORY / f"bundle-v{version}.chipnode") for version in (1, 2))
    with np.load(RECIPES_DIRECTORY / "sar-chips.npz") as stored:
        chips = [chip + 1.0 for chip in stored.values()]
    decisions = decibels.classify([20 * np.log10(chip) for chip in chips])
    for decision, expected in zip(decisions, linear.classify(chips), strict=True):
        assert (decision.best, decision.level) == (expected.best, expected.level)
        assert decision.confidence == pytest.approx(expected.confidence, abs=1e-3)
    assert any(decision.label for decision in decisions)


def test_stored_class_thresholds_reject_one_label():
    plain, limited = (Recognizer.load(STORED_DIRECTORY / f"bundle-v{version}.chipnode") for version in (1, 3))
    with np.load(RECIPES_DIRECTORY / "sar-chips.npz") as stored:
        chips = list(stored.values())
    plain_labels = [decision.label for decision in plain.classify(chips)]
    assert {"carrier", "tank"} <= {*plain_labels}
    expected = [None if label == "tank" else label for label in plain_labels]
    assert [decision.label for decision in limited.classify(chips)] == expected


@pytest.fixture(params=["sar", "hpsmcf", "thermal", "svm-dtw"])
def stored_recipe(request):
    """A recipe's name, a recognizer for the bundle that the first release trained with it, and the stored chips."""
    recognizer = Recognizer.load(RECIPES_DIRECTORY / f"{request.param}.chipnode")
    with np.load(RECIPES_DIRECTORY / f"{recognizer.manifest.modality}-chips.npz") as chips:
        return request.param, recognizer, list(chips.values())


def test_views_match_stored_outputs(stored_recipe):
    recipe, recognizer, chips = stored_recipe
    with np.load(RECIPES_DIRECTORY / f"{recipe}-views.npz") as stored:
        assert set(stored) == set(recognizer.manifest.views)
        for name, view in recognizer.manifest.views.items():
            computed = np.concatenate([Batch([chip[None]]).get_view(view, np.arange(1)) for chip in chips])
            np.testing.assert_allclose(computed, stored[name], atol=1e-3)


def test_stored_bundle_keeps_id_and_decisions(stored_recipe):
    recipe, recognizer, chips = stored_recipe
    stored = json.loads((RECIPES_DIRECTORY / f"{recipe}-decisions.json").read_text())
    assert recognizer.bundle.id == stored["id"]
    decisions = msgspec.to_builtins(recognizer.classify(chips, masses=True))
    for decision, expected_decision in zip(decisions, stored["decisions"], strict=True):
        for key, value in expected_decision.items():
            assert decision[key] == (pytest.approx(value, abs=1e-3) if key in ("confidence", "masses") else value)
