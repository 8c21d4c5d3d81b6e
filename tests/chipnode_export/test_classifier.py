"""`ChipClassifier`, used with scikit-learn's model selection tools."""

import pickle

import numpy as np
import pytest
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score

from chipnode import ChipnodeError, Recognizer
from chipnode_export import ChipClassifier
from chipnode_export.simulation import radar

CHIPS = np.concatenate([radar.simulate_chips(label, 20, seed=3) for label in radar.KNOWN_CLASSES])
INTEGER_LABELS = np.repeat([10, 2, 7], 20)
"""Labels whose string order differs from their numeric order."""
BLANK_CHIP = np.zeros((64, 64))


@pytest.fixture(scope="module")
def fitted_classifier():
    return ChipClassifier().fit(CHIPS, INTEGER_LABELS)


def test_predict_keeps_integer_label_dtype(fitted_classifier, radar_chips):
    predicted = fitted_classifier.predict(radar_chips[:60])
    assert predicted.dtype == INTEGER_LABELS.dtype
    assert (predicted == INTEGER_LABELS).mean() > 0.9
    assert list(fitted_classifier.classes_) == [2, 7, 10]


def test_predict_proba_columns_follow_classes(fitted_classifier, radar_chips):
    probabilities = fitted_classifier.predict_proba([*radar_chips, BLANK_CHIP])
    assert probabilities.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert list(fitted_classifier.classes_[probabilities[:-1].argmax(axis=1)]) == list(
        fitted_classifier.predict(radar_chips)
    )
    assert probabilities[-1] == pytest.approx(1 / 3)


def test_cross_val_score_accepts_mixed_chip_sizes():
    chips = [chip[index % 3 :, index % 5 :] for index, chip in enumerate(CHIPS)]
    scores = cross_val_score(ChipClassifier(), chips, np.repeat(radar.KNOWN_CLASSES, 20), cv=2, error_score="raise")
    assert scores.min() > 0.8


def test_grid_search_sets_parameters():
    search = GridSearchCV(ChipClassifier(unknown_label=-1), {"accept": [0.2, 0.99]}, cv=2, refit=False)
    assert search.fit(CHIPS, INTEGER_LABELS).best_params_ == {"accept": 0.99}


def test_clone_keeps_parameters_and_is_unfitted(fitted_classifier, tmp_path):
    cloned = clone(fitted_classifier)
    assert is_classifier(cloned)
    assert cloned.get_params() == fitted_classifier.get_params()
    with pytest.raises(NotFittedError):
        cloned.predict(CHIPS)
    with pytest.raises(NotFittedError):
        cloned.save(tmp_path / "unfitted.chipnode")


@pytest.mark.parametrize("unknown", [-1, "unknown"])
def test_predict_returns_unknown_label_for_rejected_chip(fitted_classifier, unknown):
    classifier = pickle.loads(pickle.dumps(fitted_classifier)).set_params(unknown_label=unknown)
    predicted = classifier.predict([*CHIPS, BLANK_CHIP])
    assert predicted[-1] == unknown
    assert classifier.score(CHIPS, INTEGER_LABELS) == (predicted[:-1] == INTEGER_LABELS).mean() > 0.9
    assert classifier.score([BLANK_CHIP, BLANK_CHIP], [2, unknown], sample_weight=[1, 3]) == 0.75


def test_predict_raises_for_blank_chip_without_unknown_label(fitted_classifier):
    with pytest.raises(ChipnodeError, match=r"chip 1 .*unknown_label"):
        fitted_classifier.predict([CHIPS[0], BLANK_CHIP])


def test_save_writes_loadable_bundle(fitted_classifier, radar_chips, tmp_path):
    fitted_classifier.save(tmp_path / "saved.chipnode")
    decisions = Recognizer.load(tmp_path / "saved.chipnode").classify(radar_chips)
    assert [int(decision.best) for decision in decisions] == list(fitted_classifier.predict(radar_chips))


def test_fit_receives_groups_by_metadata_routing(caplog):
    groups = np.arange(len(CHIPS)) % 2
    with config_context(enable_metadata_routing=True):
        cross_val_score(
            ChipClassifier(), CHIPS, INTEGER_LABELS, params={"groups": groups}, cv=GroupKFold(2), error_score="raise"
        )
    # Each training half is a single group, which training warns of for each class.
    assert "'10'" in caplog.text


def test_fit_passes_limits_scale_and_unknown_chips_to_bundle():
    decibels, unknown_chips = (
        20 * np.log10((chips + 1.0) / 256) for chips in (CHIPS, radar.simulate_chips(radar.UNKNOWN_CLASS, 20))
    )
    classifier = ChipClassifier(max_wrong=0.2, max_unknown=0.25, scale="dB").fit(
        decibels, INTEGER_LABELS, unknown=unknown_chips
    )
    manifest = classifier.bundle_.manifest
    limits = manifest.training["limits"]
    assert (manifest.scale, limits["max_wrong"], limits["max_unknown"]) == ("db", 0.2, 0.25)
    assert manifest.training["unknown_chips"] == 20
    assert classifier.score(decibels, INTEGER_LABELS) > 0.9


@pytest.mark.parametrize(("key", "value"), [("accept", 97), ("max_wrong", 5), ("max_unknown", 0), ("scale", "log")])
def test_fit_rejects_invalid_parameter_by_name(key, value):
    with pytest.raises(ChipnodeError, match=f"{key}.*{value}"):
        ChipClassifier(**{key: value}).fit(CHIPS, INTEGER_LABELS)
