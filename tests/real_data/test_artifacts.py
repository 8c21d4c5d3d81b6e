"""Preprocessing on real chips: it removes artifacts, and does not modify chips that have none."""

import pytest

from benchmarks.artifacts import ARTIFACTS, count_outcomes
from benchmarks.bundles import load_recognizer
from benchmarks.utils import load_chips
from chipnode.files.datasets import list_chips, read_chips
from chipnode.recognition.batch import clean_chips


@pytest.mark.parametrize(
    ("name", "modality"),
    [*((name, "thermal") for name in ("air", "ground", "shapes")), *((name, "sar") for name in ("ten", "aircraft"))],
)
def test_clean_chips_keeps_ordinary_chips(data, name, modality):
    entries = list_chips(data / f"lists/{name}-test.csv")
    chips = read_chips(entries)
    cleaned, _ = clean_chips(chips, entries, modality, "linear")
    assert [
        entry.path
        for entry, chip, cleaned_chip in zip(entries, chips, cleaned, strict=True)
        if cleaned_chip is not chip
    ] == []


@pytest.mark.usefixtures("data")
def test_artifacts_barely_change_correct_and_wrong_counts():
    recognizer = load_recognizer("air", "thermal")
    test = load_chips("air-test")
    chips = test.pixels[::3]
    labels = test.labels[::3]
    baseline_correct, baseline_wrong, _ = count_outcomes(recognizer, chips, labels, "None")
    for artifact in ARTIFACTS.keys() - {"None", "The Jet colormap, as JPEG"}:
        correct_count, wrong_count, _ = count_outcomes(recognizer, chips, labels, artifact)
        assert wrong_count <= baseline_wrong + 0.01 * len(chips), artifact
        assert correct_count >= baseline_correct - 0.05 * len(chips), artifact
