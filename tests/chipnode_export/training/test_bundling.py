"""Training a bundle from chips and a recipe: input validation, folds, and the resulting coverage."""

import re

import numpy as np
import pytest
from msgspec.structs import replace

from chipnode import ChipnodeError, Recognizer
from chipnode_export.dataset import ChipDataset
from chipnode_export.simulation import radar, thermal
from chipnode_export.training.bundling import build_bundle, train_bundle
from chipnode_export.training.cross_validation import assign_folds, assign_groups
from chipnode_export.training.fitting import fit_levels
from chipnode_export.training.recipe import list_built_in_recipes, load_recipe
from tests.harness import PROJECT_ROOT

CHIPS = list(radar.simulate_chips("tank", 12))
LABELS = ["a"] * 6 + ["b"] * 6


@pytest.mark.parametrize(
    ("chips", "labels", "expected"),
    [
        (CHIPS[:10], LABELS[:10], r"'b'.* 4 .* 5 "),
        (CHIPS[:6] + CHIPS[6:7] * 6, LABELS, r"'b'.* 6 .*\(1 "),
        (CHIPS, ["a"] * 12, r"\['a'\]"),
        (CHIPS[:10] + CHIPS[:2], LABELS, r"^4 .* chip 0 \(a\).* chip 10 \(b\).* chip 1 .* chip 11"),
        ([*CHIPS[:11], np.zeros((64, 64))], LABELS, "chip 11 "),
        ([*CHIPS[:11], np.where(CHIPS[11] > 250, np.nan, 1)], LABELS, "chip 11 "),
        (CHIPS, ["tank"] * 6 + ["Tank"] * 6, r"'Tank'.*'tank'"),
        (CHIPS, ["a"] * 6 + ["<other>"] * 6, "<other>"),
        (CHIPS, LABELS[:11], r"labels.* 11 .* 12 "),
    ],
)
def test_train_bundle_rejects_invalid_dataset(chips, labels, expected):
    with pytest.raises(ChipnodeError, match=expected):
        train_bundle(ChipDataset(chips, labels), load_recipe("sar"))


@pytest.mark.parametrize("name", list_built_in_recipes())
def test_train_bundle_accepts_five_chips_of_two_classes(name):
    chips = [*radar.simulate_chips("tank", 5), *radar.simulate_chips("truck", 5, side=128)]
    assert Recognizer(train_bundle(ChipDataset(chips, LABELS[1:11]), load_recipe(name))).classes == ("a", "b")


def test_assign_folds_keeps_groups_and_duplicates_together():
    chips = list(np.random.default_rng(0).normal(size=(60, 4, 4)))
    chips[59] = chips[50]
    groups = [f"clip {row % 7}" if row < 45 else "" for row in range(60)]
    labels = ["a"] * 30 + ["b"] * 30
    folds = assign_folds(labels, assign_groups(ChipDataset(chips, labels, groups)))
    for fold in set(folds):
        training_rows = np.flatnonzero(folds != fold)
        held_out_rows = np.flatnonzero(folds == fold)
        assert {groups[row] for row in training_rows} & {groups[row] for row in held_out_rows} <= {""}
        assert (50 in held_out_rows) == (59 in held_out_rows)
        assert {row // 30 for row in training_rows} == {0, 1}


def test_assign_folds_separates_groups_of_rare_class():
    labels = ["common"] * 30 + ["rare"] * 6
    for second_group in range(1, 10):
        groups = np.array([*np.arange(30) // 3, 0, 0, 0, second_group, second_group, second_group])
        folds = assign_folds(labels, groups)
        assert len(set(folds[30:])) == 2
        assert all(len(set(folds[groups == group])) == 1 for group in groups)


def simulate_known_chips(chips_per_class, seed):
    return np.concatenate([radar.simulate_chips(label, chips_per_class, seed) for label in radar.KNOWN_CLASSES])


@pytest.fixture(scope="module")
def chips():
    return simulate_known_chips(120, seed=0)


@pytest.fixture(scope="module")
def test_chips():
    return simulate_known_chips(150, seed=1)


@pytest.fixture(scope="module")
def sar_fit_result(chips):
    return fit_levels(ChipDataset(chips, np.repeat(radar.KNOWN_CLASSES, 120)), load_recipe("sar"))


@pytest.mark.parametrize("accept", [0.8, 0.97])
def test_build_bundle_coverage_matches_accept(sar_fit_result, test_chips, accept):
    bundle = build_bundle(sar_fit_result, replace(load_recipe("sar"), accept=accept))
    assert bundle.manifest.training["cross_validation"]["accepted"] == pytest.approx(accept, abs=0.01)
    accepted = np.mean([decision.label is not None for decision in Recognizer(bundle).classify(test_chips)])
    # The final fit uses more chips than a fold's, so coverage of new chips is slightly above the held-out one.
    assert accept - 0.05 < accepted < accept + 0.16


@pytest.fixture(scope="module")
def collect_exits(chips, test_chips):
    recipe = load_recipe("hpsmcf")
    recipe = replace(recipe, levels=[replace(level, search={"components": [20]}) for level in recipe.levels])
    fit_result = fit_levels(ChipDataset(chips[::3], np.repeat(radar.KNOWN_CLASSES, 40)), recipe)

    def collect_exits(policy):
        bundle = build_bundle(fit_result, replace(recipe, policy=policy))
        assert bundle.manifest.training["cross_validation"]["accepted"] == pytest.approx(0.97, abs=0.02)
        return {(decision.level, decision.fused) for decision in Recognizer(bundle).classify(test_chips)}

    return collect_exits


def test_series_policy_never_fuses(collect_exits):
    assert collect_exits("series") == {(1, False), (2, False), (3, False)}


def test_parallel_policy_runs_every_level(collect_exits):
    assert collect_exits("parallel") == {(3, True)}


def test_hierarchy_policy_exits_early_or_fuses(collect_exits):
    assert collect_exits("hierarchy") >= {(1, False), (3, True)}


@pytest.mark.parametrize("bundle", ["sar_bundle", "hpsmcf_bundle", "thermal_bundle"])
def test_built_in_recipes_reject_blank_and_noise(request, bundle):
    rng = np.random.default_rng(0)
    shape = (40, 96, 96)
    chips = [
        *(np.full((96, 96), value) for value in (0, 1, 255, 3e4)),
        *rng.integers(0, 256, shape, np.uint8),
        *rng.rayleigh(30, shape),
        *rng.normal(8000, 20, shape).astype(np.uint16),
    ]
    decisions = Recognizer.load(request.getfixturevalue(bundle)).classify(chips)
    assert {(decision.outcome, decision.label) for decision in decisions} == {("cannot_recognize", None)}


def test_documented_recipe_trains(tmp_path):
    text, *_ = re.findall(r"```toml\n(.*?)```", (PROJECT_ROOT / "docs/reference/recipes.md").read_text(), re.DOTALL)
    (tmp_path / "manual.toml").write_text(text)
    bundle = train_bundle(
        ChipDataset(simulate_known_chips(20, 0), np.repeat(radar.KNOWN_CLASSES, 20)),
        load_recipe(tmp_path / "manual.toml"),
    )
    assert bundle.manifest.training["cross_validation"]["accuracy"] > 0.8


RECIPE = """modality = "sar"
[views.middle]
kind = "crop"
[[levels]]
name = "first"
kind = "pca-svm"
view = "middle"
settings = { components = 8 }
"""


def test_load_recipe_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "mine.toml").write_text(RECIPE, encoding="utf-8-sig", newline="\r\n")
    recipe = load_recipe(tmp_path / "mine.toml")
    assert (recipe.name, recipe.levels[0].create_candidates()[0].components) == ("mine", 8)


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected"),
    [
        ('"sar"', "sar", "line 1"),
        ('"sar"', '"sonar"', "modality"),
        ('"sar"', '"sar"\naccept = 97', "accept"),
        ('"sar"', '"sar"\npolicie = "series"', "policie"),
        ('"crop"', '"corp"', "corp"),
        ('"pca-svm"', '"svm"', "'svm'.*pca-svm"),
        ('view = "middle"', 'view = "edge"', r"\[views.edge\]"),
        ("components", "component", "`component`.*components"),
        ("= 8", "= 0", "components"),
        ("settings = { components = 8", "search = { components = []", "search"),
        ('"pca-svm"\nview = "middle"\nsettings = { components = 8 }', '"onnx"\nview = "middle"', "file"),
    ],
)
def test_load_recipe_rejects_invalid_value_by_key(tmp_path, valid_text, invalid_text, expected):
    (tmp_path / "mine.toml").write_text(RECIPE.replace(valid_text, invalid_text))
    with pytest.raises(ChipnodeError, match=f"mine.toml .*{expected}"):
        load_recipe(tmp_path / "mine.toml")


@pytest.mark.parametrize(("recipe", "simulator"), [("sar", radar), ("thermal", thermal)])
def test_train_bundle_is_deterministic(recipe, simulator):
    chips = [chip for label in simulator.KNOWN_CLASSES for chip in simulator.simulate_chips(label, 6)]
    first, second = (
        train_bundle(ChipDataset(chips, np.repeat(simulator.KNOWN_CLASSES, 6)), load_recipe(recipe)) for _ in range(2)
    )
    assert first.id == second.id
