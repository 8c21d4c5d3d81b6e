"""Per-class offsets on class scores and on the open-set score."""

import numpy as np
import pytest
from msgspec.structs import replace

from chipnode.recognition.views.thermal import Thumbnail
from chipnode_export.dataset import ChipDataset
from chipnode_export.levels.class_offsets import estimate_class_means, fit_balancing_offsets
from chipnode_export.levels.feature_ridge.level import FeatureRidge
from chipnode_export.simulation import thermal
from chipnode_export.training.cross_validation import CrossValidationSplit

LEVEL = FeatureRidge(("gradients",), components=16)


@pytest.fixture(scope="module")
def examples():
    """A compact class of 30 noisy copies of one chip, and two varied classes of 30 and 10 chips."""
    compact, large, small = (thermal.simulate_chips(label, 30) for label in thermal.KNOWN_CLASSES)
    compact = compact[0] + np.random.default_rng(0).normal(0, 0.02 * np.ptp(compact[0]), np.shape(compact))
    dataset = ChipDataset(
        [chip.astype(np.float32) for chip in (*compact, *large, *small[:10])], np.repeat(range(3), [30, 30, 10])
    )
    return CrossValidationSplit.from_dataset(dataset).compute_examples(Thumbnail(), ())


def test_estimate_class_means_shrinks_small_classes_most():
    means = estimate_class_means(np.repeat([1.0, -98.0], [98, 1]), np.repeat([0, 1], [98, 1]), 3)
    assert means == pytest.approx([98 / 148, -98 / 51, 0])


def test_fit_balancing_offsets_removes_bias_despite_class_sizes():
    labels = np.repeat(range(3), [6000, 2000, 1000])
    bias = np.array([0.8, 0, -0.5])
    scores = np.eye(3)[labels] + np.random.default_rng(0).normal(size=(len(labels), 3)) + bias
    assert np.ptp(fit_balancing_offsets(scores, labels) + bias) < 0.1


def test_feature_ridge_penalizes_only_compact_class(examples):
    level = replace(LEVEL).fit(examples)
    scores = level.cross_validate(examples).open_set_scores
    level.class_scales_ = np.ones(3)
    penalties = level.cross_validate(examples).open_set_scores - scores
    assert np.median(penalties[:30]) > np.median(penalties[30:]) + 0.05


def test_feature_ridge_balance_offsets_held_out_and_exported_scores_alike(examples):
    plain, balanced = (replace(LEVEL, balance=balance).fit(examples) for balance in (False, True))
    plain_scores = plain.cross_validate(examples).class_scores
    expected = np.tile(fit_balancing_offsets(plain_scores, examples.labels), (len(plain_scores), 1))
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(balanced.cross_validate(examples).class_scores - plain_scores, expected, atol=1e-3)
    exported_difference = balanced.compute_scores(examples.views)[0] - plain.compute_scores(examples.views)[0]
    np.testing.assert_allclose(exported_difference, expected, atol=1e-3)
