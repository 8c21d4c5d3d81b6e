import numpy as np
from sklearn.metrics import roc_auc_score

from chipnode.recognition.evidence import CLASSES, compute_margin
from chipnode.recognition.session import OnnxSession
from chipnode_export.calibration.calibrated_level import CalibratedLevel
from chipnode_export.levels.base import Level, LevelScores
from chipnode_export.onnx_graph import export_model


class IdentityLevel(Level):
    """A level whose view is its class scores."""

    def write_nodes(self, graph, view):
        return graph.add_node("Identity", view), None


def simulate_scores(seed, count=900):
    """Return scores and labels of three classes. Class 0 also wins a fifth of the other chips, by the same margin."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    predicted_classes = np.where(rng.random(count) < 0.2, 0, labels)
    return (np.eye(3)[predicted_classes] + rng.normal(0, 0.2, (count, 3))).astype(np.float32), labels


def test_calibration_lowers_confidence_of_imprecise_class_and_keeps_best_class():
    (scores, labels) = simulate_scores(0)
    (test_scores, test_labels) = simulate_scores(1)
    level = CalibratedLevel(IdentityLevel(), 0.02, 4).fit(LevelScores(scores), labels, np.arange(len(labels)))
    masses = OnnxSession(export_model(level, (3,), 5))(test_scores)
    np.testing.assert_allclose(masses, level.transform(test_scores), atol=1e-5)
    best_classes = masses[:, CLASSES].argmax(axis=1)
    assert (best_classes == test_scores.argmax(axis=1)).all()
    # Class 0's true and false positives are indistinguishable, so the maximum AUC is 0.81.
    assert roc_auc_score(best_classes == test_labels, compute_margin(masses)) > 0.75
    assert roc_auc_score(best_classes == test_labels, np.diff(np.sort(test_scores))[:, -1]) < 0.6
