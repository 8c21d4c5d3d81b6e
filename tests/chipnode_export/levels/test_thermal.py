import io

import cv2
import numpy as np
import onnx
import pytest
import tifffile
from dtaidistance import dtw
from scipy.special import expit
from sklearn.svm import SVC

from chipnode import Recognizer, read_chip
from chipnode.recognition.batch import Batch
from chipnode.recognition.evidence import CLASSES, OTHER
from chipnode.recognition.views.thermal import Thumbnail
from chipnode.recognition.views.thermal.shape import DESCRIPTOR_SLICE, Profile
from chipnode.utils.errors import ChipnodeError
from chipnode_export.dataset import ChipDataset
from chipnode_export.levels.base import TrainingExamples
from chipnode_export.levels.baselines.svm_dtw import ProfileSvm
from chipnode_export.levels.open_set import select_fixed_gate
from chipnode_export.simulation.thermal import KNOWN_CLASSES, UNKNOWN_CLASS, simulate_chips
from chipnode_export.training.bundling import build_bundle, train_bundle
from chipnode_export.training.fitting import fit_levels
from chipnode_export.training.recipe import load_recipe


def simulate_ships(count, seed, classes=KNOWN_CLASSES):
    return np.concatenate([simulate_chips(label, count, seed) for label in classes]), np.repeat(classes, count)


TRAINING_DATA = simulate_ships(5, 0)
TEST_DATA = simulate_ships(12, 1)
UNKNOWN_CHIPS = simulate_chips(UNKNOWN_CLASS, 20)


def load_paper_recipe(svm_settings=None, dtw_settings=None):
    recipe = load_recipe("svm-dtw")
    recipe.levels[0].search = {}
    recipe.levels[0].settings |= svm_settings or {}
    recipe.levels[1].settings |= dtw_settings or {}
    return recipe


def compute_coverage(recognizer, chips, labels=None):
    """Return the fraction of `chips` that is accepted; with `labels`, accepted with the correct label."""
    predicted = np.array([decision.label or "" for decision in recognizer.classify(chips)])
    return np.mean(predicted != "" if labels is None else predicted == labels)


def compute_level_masses(recognizer, index, chips):
    return recognizer.compute_masses(index, Batch([chips]), np.arange(len(chips)))


@pytest.fixture(scope="module", params=["thermal", "svm-dtw"])
def recognizer(request):
    """A recognizer for each thermal recipe, trained on five chips per class."""
    return Recognizer(train_bundle(ChipDataset(*TRAINING_DATA), load_recipe(request.param)))


def test_thermal_recipes_train_on_five_chips_per_class(recognizer):
    assert compute_coverage(recognizer, *TEST_DATA) >= 0.85


def test_graphs_are_valid_onnx(recognizer):
    for graph in recognizer.bundle.graphs:
        onnx.checker.check_model(onnx.load(io.BytesIO(graph)), full_check=True)


def test_masses_are_invariant_to_heading_and_polarity(recognizer):
    for index in 0, 1:
        flipped_masses = compute_level_masses(recognizer, index, 255 - TEST_DATA[0][:, :, ::-1])
        assert np.abs(flipped_masses - compute_level_masses(recognizer, index, TEST_DATA[0])).mean() < 0.005


def test_thermal_recipes_reject_blank_and_noise(recognizer):
    rng = np.random.default_rng(0)
    noise = [rng.normal(7900, 20, (side, side)) for side in (3, 16, 32, 96, 300) for _ in range(20)]
    noise += [rng.integers(0, 256, (48, 64), np.uint8) for _ in range(50)]
    noise += list(rng.random((200, 64, 64)) < 0.05)
    horizon = np.repeat([8000.0, 7900.0], 32)[:, None] + rng.normal(0, 5, (20, 64, 96))
    one_hot_pixel = np.pad([[255]], 20)
    decisions = recognizer.classify([*noise, *horizon, one_hot_pixel, np.zeros((64, 64))])
    assert {(decision.outcome, decision.reason) for decision in decisions} == {("cannot_recognize", "unfamiliar")}


def create_examples(view, views, labels):
    return TrainingExamples(view, views, labels, labels, labels, np.ones(len(labels), bool))


@pytest.mark.parametrize(("clutter", "gate"), [(0.01, "is isolated"), (2.0, "has structure")])
def test_select_fixed_gate_returns_strictest_passing_gate(clutter, gate):
    rng = np.random.default_rng(0)
    view = Thumbnail()
    blurred = np.array([cv2.GaussianBlur(rng.normal(size=(48, 48)), (0, 0), 2) for _ in range(40)], np.float32)
    objects = np.pad(np.full((12, 12), 0.5, np.float32), 18) + np.float32(clutter) * blurred
    assert select_fixed_gate(create_examples(view, view(objects), np.zeros(40, int)), 0.9) == gate
    passed = view(blurred)[:, view.part_slices[gate]]
    assert passed.mean() == pytest.approx(float(gate == "has structure"), abs=0.05)


def test_select_fixed_gate_respects_worst_class():
    view = Thumbnail()
    labels = np.repeat([0, 1], [90, 10])
    views = np.ones((100, 2))
    assert select_fixed_gate(create_examples(view, views, labels), 0.8) == "is isolated"
    views[94:, view.part_slices["is isolated"]] = 0
    assert select_fixed_gate(create_examples(view, views, labels), 0.8) == "has structure"
    views[94:, view.part_slices["has structure"]] = 0
    assert select_fixed_gate(create_examples(view, views, labels), 0.8) is None


def test_thermal_recipe_classifies_textures_without_object():
    def simulate_textures(seed):
        noise = np.random.default_rng(seed).normal(size=(3, 25, 40, 40))
        sigmas = (0.5, 3), (3, 0.5), (2, 2)
        return [
            cv2.GaussianBlur(image, (0, 0), sigma_x, sigmaY=sigma_y)
            for images, (sigma_x, sigma_y) in zip(noise, sigmas, strict=True)
            for image in images
        ]

    labels = np.repeat(["columns", "rows", "spots"], 25)
    recipe = load_recipe("thermal")
    recipe.accept = 0.97
    assert (
        compute_coverage(
            Recognizer(train_bundle(ChipDataset(simulate_textures(0), labels), recipe)), simulate_textures(1), labels
        )
        >= 0.85
    )


def test_decision_is_independent_of_16_bit_format(recognizer, tmp_path):
    counts = np.where(simulate_chips("frigate", 1, seed=5)[0] > 130, 8200, 7900).astype(np.uint16)
    cv2.imwrite(str(tmp_path / "ship.png"), counts)
    tifffile.imwrite(tmp_path / "little.tif", counts, byteorder="<")
    tifffile.imwrite(tmp_path / "big.tif", counts, byteorder=">")
    chips = [*map(read_chip, tmp_path.iterdir()), counts, counts.astype(">u2"), counts.astype(float)]
    decisions = recognizer.classify(chips)
    assert [decision.label for decision in decisions] == ["frigate"] * 6
    assert np.ptp([decision.confidence for decision in decisions]) < 1e-4


def test_thermal_recipe_rejects_unknown_ships(thermal_bundle):
    recognizer = Recognizer.load(thermal_bundle)
    assert compute_coverage(recognizer, *TEST_DATA) >= 0.9
    assert compute_coverage(recognizer, UNKNOWN_CHIPS) <= 0.1
    assert {decision.level for decision in recognizer.classify(TEST_DATA[0])} == {1, 2}


def test_thermal_recipe_classifies_warped_and_occluded_ships(thermal_bundle):
    y, x = np.mgrid[:96, :96].astype(np.float32)
    warped = [
        cv2.remap(chip, x, y + (x - 48) ** 2 / 400, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        for chip in TEST_DATA[0]
    ]
    occluded = TEST_DATA[0].copy()
    occluded[..., :22] = occluded[..., :1]
    for chips in warped, occluded:
        best_classes = [decision.best for decision in Recognizer.load(thermal_bundle).classify(chips)]
        assert np.mean(best_classes == TEST_DATA[1]) >= 0.9


def test_feature_ridge_weights_discriminative_feature():
    """Both classes have the same contour, and differ in the position of their warmest region."""
    rng = np.random.default_rng(0)
    chips = []
    for top in [22] * 20 + [34] * 20:
        chip = rng.normal(0, 0.02, (64, 64))
        chip[20:44, 12 : rng.integers(48, 54)] += 1
        chip[top : top + 8, 20:44] += 0.3
        chips.append(chip)
    fit_result = fit_levels(ChipDataset(chips, np.repeat(["high", "low"], 20)), load_recipe("thermal"))
    grey_weight, outline_weight = fit_result.levels[1].level.weights_
    assert grey_weight > 3 * outline_weight


def test_augmentations_stay_in_fold_of_original():
    """Leakage between folds would give a high accuracy on random labels."""
    labels = np.random.default_rng(0).permutation(np.repeat(["a", "b", "c", "d"], 10))
    chips = [simulate_chips(f"kind {index}", 1)[0] for index in range(40)]
    assert (
        train_bundle(ChipDataset(chips, labels), load_recipe("thermal")).manifest.training["cross_validation"][
            "accuracy"
        ]
        < 0.5
    )


def test_training_requires_distinct_chips():
    chips = TRAINING_DATA[0].copy()
    chips[1] = chips[0]
    assert (
        compute_coverage(
            Recognizer(train_bundle(ChipDataset(chips, TRAINING_DATA[1]), load_recipe("thermal"))), *TEST_DATA
        )
        >= 0.8
    )
    chips[:5] = chips[0]
    with pytest.raises(ChipnodeError, match="'ferry'"):
        train_bundle(ChipDataset(chips, TRAINING_DATA[1]), load_recipe("thermal"))


def test_feature_ridge_rejects_incompatible_view():
    recipe = load_recipe("thermal")
    recipe.views["thumbnail"] = Profile()
    with pytest.raises(ChipnodeError, match="`thumbnail`"):
        train_bundle(ChipDataset(*TRAINING_DATA), recipe)


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid"])
@pytest.mark.parametrize("strategy", ["one-against-all", "one-against-one"])
def test_profile_svm_learns_with_every_strategy_and_kernel(strategy, kernel):
    recognizer = Recognizer(
        train_bundle(
            ChipDataset(*TRAINING_DATA),
            load_paper_recipe(svm_settings={"strategy": strategy, "kernel": kernel}, dtw_settings={"band": 0}),
        )
    )
    best_classes = compute_level_masses(recognizer, 0, TEST_DATA[0])[:, CLASSES].argmax(axis=1)
    assert np.mean(np.array(KNOWN_CLASSES)[best_classes] == TEST_DATA[1]) >= 0.85


def test_profile_svm_masses_match_sklearn():
    views = Profile()(TRAINING_DATA[0])
    labels = np.repeat([0, 1, 2], 5)
    level = ProfileSvm(kernel="rbf").fit(TrainingExamples(Profile(), views, labels, labels, labels, labels >= 0))
    test_views = Profile()(np.concatenate([TEST_DATA[0], UNKNOWN_CHIPS]))
    training_features, test_features = (
        (part[:, DESCRIPTOR_SLICE] - level.centre_) * level.scale_ for part in (views, test_views)
    )
    svms = [SVC(gamma=1, class_weight="balanced").fit(training_features, labels == label) for label in range(3)]
    values = np.column_stack([svm.decision_function(test_features) for svm in svms])
    masses = level.compute_scores(test_views).class_scores
    is_accepted = values.max(axis=1) > 0
    assert 0 < is_accepted.sum() < len(is_accepted)
    probabilities = expit(values) / expit(values).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(masses[is_accepted, CLASSES], probabilities[is_accepted], atol=1e-3)
    np.testing.assert_array_equal(masses[:, OTHER] > level.max_other, ~is_accepted)


@pytest.mark.parametrize("prototype_count", [1, 3])
def test_profile_dtw_masses_match_dtaidistance(prototype_count):
    recipe = load_paper_recipe(dtw_settings={"patterns": prototype_count})
    fit_result = fit_levels(ChipDataset(*TRAINING_DATA), recipe)
    level = fit_result.levels[1].level
    assert np.bincount(level.labels_).tolist() == [prototype_count] * 3
    series, references = (
        part[:, DESCRIPTOR_SLICE].astype(float) for part in (Profile()(UNKNOWN_CHIPS), level.prototypes_)
    )
    distances = np.array(
        [[dtw.distance(query, reference, window=33, use_c=True) for reference in references] for query in series]
    )
    probabilities = np.exp(-distances.reshape(-1, 3, prototype_count).min(axis=2) / level.tau_)
    masses = compute_level_masses(Recognizer(build_bundle(fit_result, recipe)), 1, UNKNOWN_CHIPS)
    np.testing.assert_allclose(masses[:, CLASSES], probabilities / probabilities.sum(axis=1, keepdims=True), atol=1e-3)


def test_profile_dtw_extended_rejects_beyond_delta():
    learned, wide, narrow = (
        Recognizer(
            train_bundle(
                ChipDataset(*simulate_ships(12, 0)), load_paper_recipe(dtw_settings={"extended": True, "delta": delta})
            )
        )
        for delta in (None, 1e3, 1e-3)
    )
    assert compute_coverage(learned, *TEST_DATA) >= 0.8
    assert compute_coverage(learned, UNKNOWN_CHIPS) == 0
    assert compute_level_masses(wide, 1, UNKNOWN_CHIPS)[:, OTHER].max() == 0
    assert {decision.reason for decision in narrow.classify(TEST_DATA[0])} == {"unfamiliar"}


def test_svm_dtw_recipe_fuses_by_dempsters_rule():
    recognizer = Recognizer(train_bundle(ChipDataset(*TRAINING_DATA), load_paper_recipe()))
    product = compute_level_masses(recognizer, 0, TEST_DATA[0]) * compute_level_masses(recognizer, 1, TEST_DATA[0])
    results = recognizer.infer_batch(Batch([TEST_DATA[0]]))
    assert results.fused.all()
    np.testing.assert_allclose(results.masses, product / product.sum(axis=1, keepdims=True), atol=1e-6)
