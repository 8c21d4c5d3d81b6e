"""The level kind `estimator`, which fits and exports a scikit-learn classifier that is given in Python."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA, FastICA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC, LinearSVC

from chipnode import ChipnodeError, Recognizer
from chipnode.recognition.views.resize import Resize
from chipnode_export import ChipClassifier, evaluate, train
from chipnode_export.levels.base import TrainingExamples
from chipnode_export.levels.estimator import EstimatorLevel
from chipnode_export.simulation import radar

CASCADE_RECIPE = """modality = "sar"
policy = "series"
copies = []
views.target = { kind = "target", size = 16, binning = 4 }
levels = [
    { name = "mine", kind = "estimator", view = "target" },
    { name = "pixels", kind = "pixel-match", view = "target" },
]
"""


def create_examples(class_count):
    points, labels = make_blobs(90, 6, centers=class_count, cluster_std=6, random_state=0)
    rows = np.arange(len(labels))
    return TrainingExamples(Resize(), points.astype(np.float32), labels, rows, rows % 3, rows >= 0)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "estimator", [make_pipeline(PCA(4), SVC()), LinearSVC(), RandomForestClassifier(9, random_state=0)], ids=str
)
def test_estimator_level_matches_scikit_learn_predictions(estimator, class_count):
    examples = create_examples(class_count)
    queries = examples.views + np.random.default_rng(0).normal(size=examples.views.shape).astype(np.float32)
    scores = EstimatorLevel(estimator).fit(examples).compute_scores(queries).class_scores
    expected = clone(estimator).fit(examples.views, examples.labels).predict(queries)
    assert np.mean(scores.argmax(axis=1) == expected) > 0.97


def test_estimator_level_cross_validates_as_scikit_learn_does():
    examples = create_examples(3)
    estimator = LogisticRegression()
    scores = EstimatorLevel(estimator).fit(examples).cross_validate(examples).class_scores
    expected = cross_val_predict(
        estimator, examples.views, examples.labels, cv=PredefinedSplit(examples.folds), method="predict_proba"
    )
    np.testing.assert_allclose(softmax(scores, axis=1), expected, atol=1e-4)
    assert not hasattr(estimator, "coef_")


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (make_pipeline(FunctionTransformer(np.abs), SVC()), "FunctionTransformer is not supported"),
        (SVC(decision_function_shape="ovo"), "6 scores for 4 classes"),
    ],
    ids=["custom_function", "pairwise_scores"],
)
def test_estimator_level_rejects_failed_export_on_first_fit(estimator, message):
    with pytest.raises(ChipnodeError, match=message):
        EstimatorLevel(estimator).fit(create_examples(4))


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (NearestCentroid(), "no converter for NearestCentroid"),
        (make_pipeline(FastICA(), SVC()), "no converter for FastICA"),
        (LinearRegression(), "pass an instance of a scikit-learn classifier"),
        (SVC, "pass an instance of a scikit-learn classifier"),
    ],
    ids=["classifier", "pipeline_step", "regressor", "class"],
)
def test_train_rejects_invalid_estimator_before_reading_data(tmp_path, estimator, message):
    with pytest.raises(ChipnodeError, match=message):
        train(tmp_path / "missing", estimator=estimator)


def test_train_inserts_estimator_in_cascade(tmp_path, radar_directory):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(CASCADE_RECIPE)
    with pytest.raises(ChipnodeError, match=r"'mine' has the kind `estimator`.*in Python"):
        train(radar_directory, recipe=recipe)

    path = tmp_path / "own.chipnode"
    train(radar_directory, recipe=recipe, estimator=make_pipeline(PCA(20), LogisticRegression()), out=path)
    assert [level.name for level in Recognizer.load(path).bundle.manifest.levels] == ["mine", "pixels"]
    assert evaluate(path, radar_directory).to_dict()["alone"][0] > 0.9


def test_chip_classifier_replaces_levels_with_estimator(radar_chips):
    chips = radar_chips[:40]
    labels = np.repeat(radar.KNOWN_CLASSES[:2], 20)
    classifier = clone(ChipClassifier("hpsmcf", estimator=SVC()).set_params(estimator__kernel="linear"))
    classifier.fit(chips[::2], labels[::2])
    assert [level.name for level in classifier.bundle_.manifest.levels] == ["SVC"]
    assert classifier.bundle_.manifest.training["settings"] == [{"estimator": "SVC(kernel='linear')"}]
    assert classifier.score(chips[::2], labels[::2]) == 1
