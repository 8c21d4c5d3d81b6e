import msgspec

from chipnode.recognition.decision import Decision
from chipnode.recognition.training_record import ClassMetrics
from chipnode_export.metrics import PredictionOutcomes


def test_compute_class_metrics_gives_precision_of_predicted_label():
    true_labels = ["bird", "bird", "drone", "drone", "drone", "drone"]
    decisions = [Decision("recognized", label, label) for label in ("bird", "kite", "bird", "bird", "drone")]
    decisions.append(Decision("cannot_recognize", None, "bird"))
    assert PredictionOutcomes.from_predictions(decisions, true_labels).compute_class_metrics() == {
        "bird": ClassMetrics(chip_count=2, accuracy=0.5, accepted=1, precision=1 / 3, predicted_count=3),
        "drone": ClassMetrics(chip_count=4, accuracy=0.25, accepted=0.75, precision=1, predicted_count=1),
        "kite": ClassMetrics(chip_count=0, accuracy=None, accepted=None, precision=0, predicted_count=1),
    }


def test_class_metrics_drops_precision_stored_without_predicted_count():
    stored = {"chips": 40, "accuracy": 0.9, "accepted": 0.8, "precision": 0.95}
    assert msgspec.convert(stored, ClassMetrics).precision is None
