"""The default radar recipe and its view, on simulated chips."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from chipnode import Recognizer
from chipnode.recognition.views.radar.target import Target
from chipnode.recognition.views.thermal.shape import Portrait
from chipnode.utils.errors import ChipnodeError
from chipnode_export.dataset import ChipDataset
from chipnode_export.levels.base import TrainingExamples
from chipnode_export.levels.matching.prototypes import PrototypeRidge
from chipnode_export.simulation.radar import KNOWN_CLASSES, UNKNOWN_CLASS, simulate_chips
from chipnode_export.training.augmentation import find_mirror_axis
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recipe import load_recipe


@pytest.fixture(scope="module")
def recognizer(sar_bundle):
    return Recognizer.load(sar_bundle)


def predict_labels(recognizer, chips):
    return np.array([decision.label for decision in recognizer.classify(chips)])


def select_confident_chip(recognizer, label):
    chips = simulate_chips(label, 5, seed=4)
    return chips[np.argmax([decision.confidence for decision in recognizer.classify(chips)])]


def simulate_ground(shape, level=12):
    return np.random.default_rng(0).rayleigh(level, shape).astype(np.uint8)


def test_sar_recipe_accepts_known_classes_mostly_at_level_one(recognizer):
    for label in KNOWN_CLASSES:
        decisions = recognizer.classify(simulate_chips(label, 100, seed=3))
        assert {decision.best for decision in decisions} == {label}
        assert np.mean([decision.label == label for decision in decisions]) >= 0.9
        assert np.mean([decision.level == 1 for decision in decisions]) >= 0.6


def test_sar_recipe_rejects_unknown_class_with_lower_confidence(recognizer):
    unknown = recognizer.classify(simulate_chips(UNKNOWN_CLASS, 100))
    known = recognizer.classify(simulate_chips(KNOWN_CLASSES[0], 100, seed=3))
    assert np.mean([decision.reason == "unfamiliar" for decision in unknown]) >= 0.9
    assert max(decision.confidence for decision in unknown) < np.quantile(
        [decision.confidence for decision in known], 0.1
    )


@pytest.mark.parametrize(("dtype", "gain"), [("uint16", 250), ("float32", 1e-20), ("float32", 1e20)])
def test_target_view_is_invariant_to_gain_and_dtype(radar_chips, dtype, gain):
    expected = Target()(radar_chips.astype(np.float32))
    assert np.abs(Target()(radar_chips.astype(dtype) * gain) - expected).mean() < 1e-3
    assert np.abs(Target()(radar_chips) - expected).mean() < 0.01


def test_target_view_is_independent_of_batch(radar_chips):
    stack = np.roll(radar_chips[:12, :95, :91], 40, axis=1)
    stack[1::2] = 255 - simulate_ground(stack[1::2].shape)
    assert np.array_equal(Target()(stack), np.concatenate([Target()(chip[None]) for chip in stack]))


@pytest.mark.parametrize("corner", [(0, 0), (37, 901), (928, 411)])
def test_target_view_locates_target_in_large_chip(recognizer, corner):
    scenes = simulate_ground((3, 1024, 1024))
    scenes[:, corner[0] :, corner[1] :][:, :96, :96] = [
        select_confident_chip(recognizer, label) for label in KNOWN_CLASSES
    ]
    assert predict_labels(recognizer, scenes).tolist() == list(KNOWN_CLASSES)


def test_target_view_prefers_vehicle_to_bright_field(recognizer):
    scene = simulate_ground((256, 256))
    scene[:96, :96] = select_confident_chip(recognizer, KNOWN_CLASSES[1])
    scene[140:] = 75
    assert predict_labels(recognizer, [scene]).tolist() == [KNOWN_CLASSES[1]]


def test_target_view_binning_compensates_for_pixel_size(radar_chips):
    upsampled = radar_chips.repeat(2, axis=1).repeat(2, axis=2)
    assert np.abs(Target(binning=4)(upsampled) - Target()(radar_chips)).mean() < 0.01


@given(
    arrays(
        np.float32,
        st.tuples(st.integers(1, 2), st.integers(1, 70), st.integers(1, 70)),
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
    ),
    st.sampled_from([Target(), Target(size=4, binning=1), Target(size=9, binning=3)]),
)
def test_target_view_is_in_unit_interval(stack, view):
    stack.flags.writeable = False
    views = view(stack)
    assert views.shape == (len(stack), view.size, view.size)
    assert ((views >= 0) & (views <= 1)).all()


def test_sar_recipe_rejects_speckle_with_few_dissimilar_chips():
    # Each chip is another vehicle, so held-out chips are no nearer to a prototype than speckle is.
    chips = [simulate_chips(f"vehicle {index}", 1)[0] for index in range(10)]
    recognizer = Recognizer(train_bundle(ChipDataset(chips, ["a", "b"] * 5), load_recipe("sar")))
    assert set(predict_labels(recognizer, simulate_ground((200, 96, 96), level=40))) == {None}


def find_axis_of_classes(views_by_class):
    class_indices = np.repeat(range(len(views_by_class)), len(views_by_class[0]))
    return find_mirror_axis(np.concatenate(views_by_class), class_indices)


@pytest.mark.parametrize("axis", [1, 2])
def test_find_mirror_axis_returns_symmetry_axis(axis):
    one_side = [Target()(simulate_chips(label, 20)) for label in KNOWN_CLASSES]
    both_sides = [np.concatenate([views[:10], views[10:, :, ::-1]]).swapaxes(axis, 2) for views in one_side]
    assert find_axis_of_classes(both_sides) == axis - 3


def test_find_mirror_axis_returns_none_for_mirror_image_classes():
    views = Target()(simulate_chips(KNOWN_CLASSES[0], 40))
    assert find_axis_of_classes([views[:20], views[20:, :, ::-1]]) is None


def test_sar_recipe_trains_on_32_pixel_chips():
    def simulate_small_chips(label, seed):
        return simulate_chips(label, 40, seed)[:, 32:64, 32:64]

    chips = np.concatenate([simulate_small_chips(label, 0) for label in KNOWN_CLASSES])
    recognizer = Recognizer(train_bundle(ChipDataset(chips, np.repeat(KNOWN_CLASSES, 40)), load_recipe("sar")))
    assert (
        np.mean([predict_labels(recognizer, simulate_small_chips(label, 1)) == label for label in KNOWN_CLASSES]) >= 0.9
    )


def test_texture_match_rejects_small_view(radar_chips):
    recipe = load_recipe("sar")
    recipe.views["target"] = Target(size=8)
    with pytest.raises(ChipnodeError, match=r"`size`.* 8.* 9"):
        train_bundle(ChipDataset(radar_chips[:40], np.repeat(KNOWN_CLASSES[:2], 20)), recipe)


def test_pixel_match_rejects_thermal_view(radar_chips):
    recipe = load_recipe("sar")
    recipe.views["target"] = Portrait()
    with pytest.raises(ChipnodeError, match="`target`"):
        train_bundle(ChipDataset(radar_chips[:40], np.repeat(KNOWN_CLASSES[:2], 20)), recipe)


def test_prototype_ridge_size_is_bounded():
    features = np.random.default_rng(0).normal(size=(6000, 8))
    rows = np.arange(6000)
    classifier = PrototypeRidge(
        TrainingExamples(Target(), features, rows % 2, rows, rows % 5, rows < 3000),
        prototypes_per_class=10,
        basis_size=60,
    )
    assert (len(classifier.prototypes), len(classifier.vectors)) == (20, 60)
