"""The effect of padding, stripes and colormaps on real thermal chips: `python -m benchmarks.artifacts`."""

import cv2
import numpy as np

from benchmarks.bundles import load_recognizer
from benchmarks.utils import load_chips, print_table


def to_raw_counts(chip):
    """Convert an 8-bit `chip` to 16-bit raw counts with a sensor's typical offset."""
    return chip.astype(np.uint16) + 7900


def add_stripes(chip, rng):
    """Add a random offset to each column of `chip`, with a standard deviation of 10% of its range."""
    return chip + rng.normal(0, np.ptp(chip) / 10, chip.shape[1])


def recompress_jpeg(image):
    return cv2.imdecode(cv2.imencode(".jpg", image)[1], cv2.IMREAD_COLOR)


ARTIFACTS = {
    "None": lambda chip, rng: chip,
    "Raw counts in a one-pixel ring of zeros": lambda chip, rng: np.pad(to_raw_counts(chip), 1),
    "Grey bars above and below": lambda chip, rng: np.pad(chip, ((5, 5), (0, 0)), constant_values=114),
    "Column stripes at 10% of the range": add_stripes,
    "Row stripes at 10% of the range": lambda chip, rng: add_stripes(chip.T, rng).T,
    "The Jet colormap": lambda chip, rng: cv2.applyColorMap(chip, cv2.COLORMAP_JET),
    "The Jet colormap, as JPEG": lambda chip, rng: recompress_jpeg(cv2.applyColorMap(chip, cv2.COLORMAP_JET)),
}


def count_outcomes(recognizer, chips, labels, artifact):
    """Apply `ARTIFACTS[artifact]` to `chips`, and return the counts of correct, wrong and rejected decisions."""
    rng = np.random.default_rng(0)
    predictions = [
        decision.label for decision in recognizer.classify([ARTIFACTS[artifact](chip, rng) for chip in chips])
    ]
    correct_count = sum(prediction == label for prediction, label in zip(predictions, labels, strict=True))
    rejected_count = predictions.count(None)
    return correct_count, len(predictions) - correct_count - rejected_count, rejected_count


if __name__ == "__main__":
    recognizer = load_recognizer("air", "thermal")
    test = load_chips("air-test")
    rows = ((artifact, *count_outcomes(recognizer, test.pixels, test.labels, artifact)) for artifact in ARTIFACTS)
    print_table(("Artifact", "Correct", "Wrong", "Rejected"), rows)
