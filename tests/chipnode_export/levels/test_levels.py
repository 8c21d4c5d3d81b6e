"""The contract that every level kind implements."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

from chipnode import Recognizer
from chipnode.recognition.session import OnnxSession
from chipnode_export.dataset import ChipDataset
from chipnode_export.levels import LEVEL_KINDS
from chipnode_export.simulation import radar, thermal
from chipnode_export.training.bundling import build_bundle
from chipnode_export.training.fitting import fit_levels
from chipnode_export.training.recipe import LevelConfig, list_built_in_recipes, load_recipe

CHIPS_PER_CLASS = 15
LABELS = np.repeat(range(3), CHIPS_PER_CLASS)


def create_single_level_recipe(kind):
    """Return a recipe with one level of `kind`, with default settings and a built-in recipe's view."""
    if kind == "estimator":
        return load_recipe("sar").apply_estimator(LogisticRegression())
    if kind == "convolutional":
        level = LevelConfig("network", kind, "thumbnail", {"width": 8, "steps": 40, "size": True})
        return replace(load_recipe("thermal"), augmentations=None, choices=[], levels=[level])
    for recipe in map(load_recipe, list_built_in_recipes()):
        for level in recipe.levels[:: -1 if kind == "likeness" else 1]:
            if level.kind == kind or (kind, recipe.name) == ("onnx", "sar"):
                return replace(recipe, augmentations=None, choices=[], levels=[replace(level, settings={}, search={})])
    pytest.fail(f"no built-in recipe has a level of kind {kind}")


@pytest.fixture(scope="module", params=LEVEL_KINDS)
def level(request, tmp_path_factory):
    recipe = create_single_level_recipe(request.param)
    simulator = radar if recipe.modality == "sar" else thermal
    view = recipe.views[recipe.levels[0].view]

    def simulate_known_chips(seed):
        return np.concatenate(
            [simulator.simulate_chips(label, CHIPS_PER_CLASS, seed) for label in simulator.KNOWN_CLASSES]
        )

    if request.param == "onnx":
        file = tmp_path_factory.mktemp("own") / "model.onnx"
        views = view(simulate_known_chips(2)).reshape(len(LABELS), -1)
        file.write_bytes(to_onnx(LogisticRegression().fit(views, LABELS), views).SerializeToString())
        recipe.levels[0] = replace(recipe.levels[0], kind="onnx", settings={"file": str(file)})
    chips = simulate_known_chips(0)
    fit = fit_levels(
        ChipDataset(chips, LABELS),
        recipe,
        ChipDataset(simulator.simulate_chips(simulator.UNKNOWN_CLASS, CHIPS_PER_CLASS)),
    )
    bundle = build_bundle(fit, replace(recipe, accept=0.97))
    return SimpleNamespace(
        recipe=recipe,
        chips=chips,
        unknown=simulator.simulate_chips(simulator.UNKNOWN_CLASS, CHIPS_PER_CLASS),
        bundle=bundle,
        fitted=fit.levels[0],
        run=OnnxSession(bundle.graphs[0]),
        views=view(simulate_known_chips(1)),
    )


def assert_masses(masses, count):
    assert masses.shape == (count, 3 + 2)
    assert masses.min() >= 0
    assert masses.sum(axis=1) == pytest.approx(1, abs=1e-4)


def test_level_outputs_valid_masses(level):
    assert_masses(level.run(level.views), len(LABELS))


def test_level_scores_follow_class_order(level):
    for scores in level.run(level.views), level.fitted.held_out_scores.class_scores[: len(LABELS)]:
        assert (scores[:, :3].argmax(axis=1) == LABELS).mean() > 0.7


def test_level_scores_unknown_examples_without_adding_class(level):
    assert len(level.fitted.held_out_scores.class_scores) == len(LABELS) + CHIPS_PER_CLASS
    assert len(level.bundle.manifest.classes) == 3


def test_left_out_class_is_never_best_and_has_lower_open_set_score(level):
    left_out_scores = level.fitted.left_out_class_scores
    held_out = level.fitted.held_out_scores
    assert (left_out_scores.class_scores[:, :3].argmax(axis=1) != LABELS).all()
    if left_out_scores.open_set_scores is not None:
        assert np.mean(left_out_scores.open_set_scores < held_out.open_set_scores[: len(LABELS)]) > 0.8


def test_level_masses_are_independent_of_batch(level):
    single_masses = np.vstack([level.run(view[None]) for view in level.views])
    np.testing.assert_allclose(single_masses, level.run(level.views), atol=1e-3)


def test_level_outputs_valid_masses_for_zero_view(level):
    assert_masses(level.run(np.zeros_like(level.views[:1])), 1)


def test_level_classifies_chips_in_bundle(level):
    decisions = Recognizer(level.bundle).classify(level.chips)
    assert np.mean([decision.label == str(label) for decision, label in zip(decisions, LABELS, strict=True)]) > 0.7


def test_level_fit_is_deterministic(level):
    refitted = fit_levels(ChipDataset(level.chips, LABELS), level.recipe, ChipDataset(level.unknown)).levels[0].level
    np.testing.assert_allclose(
        refitted.compute_scores(level.views)[0], level.fitted.level.compute_scores(level.views)[0], atol=1e-4
    )
