"""Adaptation: training selects a recipe's options by cross-validation."""

import cv2
import msgspec
import numpy as np
import pytest

from chipnode import ChipnodeError, Recognizer
from chipnode.cli.summary import format_bundle_summary
from chipnode_export.dataset import ChipDataset
from chipnode_export.levels.accuracy import AccuracyScorer
from chipnode_export.simulation import radar
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.fitting import fit_levels
from chipnode_export.training.recipe import Recipe, load_recipe

SMALL_LEVEL = {"name": "small", "kind": "likeness", "view": "v", "settings": {"cues": ["gradients"], "patterns": 60}}
SIZE_CHOICE = {"name": "size", "default": "ignored", "options": {"counts": {"settings": {"size_weight": 1}}}}


def create_recipe(levels=(SMALL_LEVEL,), choices=(SIZE_CHOICE,)):
    table = {"modality": "thermal", "views": {"v": {"kind": "thumbnail"}}, "levels": levels, "choices": choices}
    return msgspec.convert(table | {"accept": 0.97}, Recipe)


def simulate_ellipses(radii, seed=0):
    """Return chips of random sizes and their labels. The ellipses' classes differ only in `radii`."""
    rng = np.random.default_rng(seed)
    chips = []
    for radius in np.repeat(radii, 60):
        side = rng.integers(72, 90)
        axes = (radius * rng.uniform(0.75, 1.25, 2)).round().astype(int)
        chip = cv2.ellipse(np.zeros((side, side)), (side // 2,) * 2, axes, rng.uniform(0, 180), 0, 360, 1, -1)
        chip = cv2.GaussianBlur(chip, (0, 0), radius * rng.uniform(0.05, 0.3))
        chips.append(100 + chip + rng.normal(0, radius * rng.uniform(0.001, 0.015), chip.shape))
    return chips, np.repeat(["a", "b"], 60)


def test_adaptation_selects_and_records_better_option():
    bundle = train_bundle(ChipDataset(*simulate_ellipses([13, 16])), create_recipe())
    assert bundle.manifest.training["choices"]["size"] == "counts"
    assert bundle.manifest.training["settings"][0]["size_weight"] == 1
    assert "size: counts" in format_bundle_summary(bundle)


def test_adaptation_ignores_insignificant_gain():
    assert fit_levels(ChipDataset(*simulate_ellipses([14, 14])), create_recipe()).choices["size"] == "ignored"


def test_optional_level_is_kept_only_with_significant_gain():
    better_level = SMALL_LEVEL | {
        "name": "better",
        "optional": True,
        "settings": SMALL_LEVEL["settings"] | {"size_weight": 1},
    }
    fit_result = fit_levels(
        ChipDataset(*simulate_ellipses([13, 16])),
        create_recipe([SMALL_LEVEL, SMALL_LEVEL | {"name": "same", "optional": True}, better_level], []),
    )
    assert [level.name for level in fit_result.recipe.levels] == ["small", "better"]
    assert "level `same`" in fit_result.choices


def test_get_augmentations_appends_level_list_to_recipe_list():
    recipe = create_recipe([SMALL_LEVEL, SMALL_LEVEL | {"copies": ["bent"]}])
    recipe.augmentations = ["noisy"]
    assert [recipe.get_augmentations(level) for level in recipe.levels] == [["noisy"], ["noisy", "bent"]]


def test_compute_gain_standard_error_accounts_for_groups():
    labels = np.arange(200) % 2
    baseline_scores = np.eye(2)[np.where(np.arange(200) < 20, 1 - labels, labels)]
    candidate_scores = np.eye(2)[labels]
    grouped_gain, independent_gain = (
        AccuracyScorer(labels, np.arange(200) // size).compute_gain(baseline_scores, candidate_scores)
        for size in (20, 1)
    )
    assert grouped_gain.mean == independent_gain.mean == pytest.approx(0.1, abs=0.002)
    # The binomial standard errors of a proportion of 0.1, with 10 and with 200 samples.
    assert (grouped_gain.standard_error, independent_gain.standard_error) == pytest.approx((0.095, 0.021), abs=0.002)


def test_compute_accuracy_is_balanced_over_classes():
    labels = np.repeat([0, 1], [95, 5])
    assert AccuracyScorer(labels, np.arange(100)).compute_accuracy(np.eye(2)[np.zeros(100, int)]) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("option", "expected"),
    [("settings = { sise = 1 }", "`sise`"), ("views.v = { size = 0 }", "size")],
)
def test_load_recipe_rejects_invalid_option(tmp_path, option, expected):
    (tmp_path / "mine.toml").write_text(f"""modality = "sar"
views.v.kind = "target"
levels = [{{ name = "only", kind = "pixel-match", view = "v" }}]
choices = [{{ name = "c", options.o = {{ {option} }} }}]""")
    with pytest.raises(ChipnodeError, match=f"mine.toml .*{expected}"):
        load_recipe(tmp_path / "mine.toml")


def test_sar_recipe_separates_classes_by_polarisation():
    def simulate_dual_polarisation(seed):
        chips = radar.simulate_chips("tank", 40, seed).astype(np.float32)
        return [*(chips[..., None] * np.repeat([[0.3, 1], [1, 0.3]], 20, axis=0)[:, None, None])]

    labels = np.repeat(["a", "b"], 20)
    recognizer = Recognizer(train_bundle(ChipDataset(simulate_dual_polarisation(0), labels), load_recipe("sar")))
    assert [decision.best for decision in recognizer.classify(simulate_dual_polarisation(1))] == [*labels]
