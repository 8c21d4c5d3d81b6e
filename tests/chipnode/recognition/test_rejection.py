import numpy as np
import pytest

from chipnode import Recognizer
from chipnode.recognition.batch import Batch
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.cascade import ExitPolicy, ExitThresholds
from chipnode.recognition.rejection import explain_rejection
from chipnode_export.simulation import radar

TANK = radar.simulate_chips("tank", 1, seed=1)


def classify_and_explain(path, last_thresholds, chips=TANK, class_thresholds=()):
    """Return the first chip's explanation and the results, with exit tests on only the second of two levels."""
    recognizer = Recognizer(
        Bundle.load(path).replace_manifest_fields(
            policy=ExitPolicy((ExitThresholds(), last_thresholds), 1.0, class_thresholds)
        )
    )
    results = recognizer.infer_batch(Batch([chips]))
    return explain_rejection(recognizer, results, 0), results


def test_explain_rejection_returns_none_for_accepted_chip(sar_bundle):
    assert classify_and_explain(sar_bundle, ExitThresholds(alone=0))[0] is None


def test_explain_rejection_distinguishes_close_values(sar_bundle):
    confidence = classify_and_explain(sar_bundle, ExitThresholds(alone=0))[1].confidence[0]
    explanation, _ = classify_and_explain(sar_bundle, ExitThresholds(alone=confidence + 1e-5))
    assert f"is {confidence:.5f}, and level 2 needs over {confidence + 1e-5:.5f}" in explanation


@pytest.mark.parametrize(
    ("last_thresholds", "chips", "expected_text"),
    [
        (ExitThresholds(alone=0, max_other=0.25), radar.simulate_chips(radar.UNKNOWN_CLASS, 1), "the limit is 0.25"),
        (ExitThresholds(alone=1), TANK, "Level 2 accepts no chip"),
        (ExitThresholds(alone=0), np.zeros((1, 64, 64), np.uint8), "blank"),
    ],
)
def test_explain_rejection_describes_cause(sar_bundle, last_thresholds, chips, expected_text):
    assert expected_text in classify_and_explain(sar_bundle, last_thresholds, chips)[0]


@pytest.mark.parametrize(("threshold", "expected_text"), [(1, "never allow"), (1 - 1e-9, "the label tank needs over")])
def test_explain_rejection_describes_class_threshold(sar_bundle, threshold, expected_text):
    assert expected_text in classify_and_explain(sar_bundle, ExitThresholds(alone=0), TANK, (threshold,) * 3)[0]
