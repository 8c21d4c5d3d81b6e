"""Accuracy of the recipes on data unlike MSTAR: `python -m benchmarks.adaptation`, with CHIPNODE_DATA set.

Each case uses a built-in recipe at its default settings. The command fails if a case is below its minimum accuracy.
"""

import sys
import time

import cv2
import numpy as np

from benchmarks.bundles import load_recognizer
from benchmarks.error_limits import train_recognizer
from benchmarks.utils import load_chips, print_table
from chipnode_export.metrics import compute_balanced_fraction

RARE_CHIP_COUNT = 10


def compute_accuracy(recognizer, test):
    """Return the balanced accuracy of `Decision.best` on the `ChipList` `test`."""
    best_labels = np.array([decision.best for decision in recognizer.classify(test.pixels)])
    return compute_balanced_fraction(best_labels == test.labels, test.labels)


def measure_list(name, recipe):
    return compute_accuracy(load_recognizer(name, recipe), load_chips(f"{name}-test"))


def measure_swapped_lists():
    return compute_accuracy(train_recognizer(load_chips("air-test"), "thermal"), load_chips("air-train"))


def measure_resampled(factor):
    """Return the accuracy on `ten` with the width and height of every chip scaled by `factor`."""

    def resize_chips(chips):
        interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR
        pixels = [cv2.resize(chip, None, fx=factor, fy=factor, interpolation=interpolation) for chip in chips.pixels]
        return chips._replace(pixels=pixels)

    return compute_accuracy(
        train_recognizer(resize_chips(load_chips("ten-train")), "sar"), resize_chips(load_chips("ten-test"))
    )


def measure_rare_class(class_index):
    """Return the recall of class `class_index` of `ten` when only `RARE_CHIP_COUNT` of its chips are trained on."""
    training = load_chips("ten-train")
    test = load_chips("ten-test")
    label = np.unique(training.labels)[class_index]
    dropped = np.random.default_rng(0).permutation(np.flatnonzero(training.labels == label))[RARE_CHIP_COUNT:]
    recognizer = train_recognizer(training.select(~np.isin(np.arange(len(training.labels)), dropped)), "sar")
    return compute_accuracy(recognizer, test.select(test.labels == label))


CASES = {
    "`ground`": (lambda: measure_list("ground", "thermal"), 0.86),
    "`air`": (lambda: measure_list("air", "thermal"), 0.925),
    "`air`, lists swapped": (measure_swapped_lists, 0.83),
    "`shapes`": (lambda: measure_list("shapes", "thermal"), 0.945),
    "`aircraft`": (lambda: measure_list("aircraft", "sar"), 0.42),
    "`ships`": (lambda: measure_list("ships", "sar"), 0.62),
    "`ten`, half the pixels each way": (lambda: measure_resampled(0.5), 0.99),
    "`ten`, twice the pixels each way": (lambda: measure_resampled(2), 0.99),
    "A class of `ten` cut to ten chips, mean of three": (lambda: np.mean([*map(measure_rare_class, (1, 4, 7))]), 0.55),
}
"""Maps a case's title to a function that measures it and to its minimum accuracy."""


def main():
    cv2.setNumThreads(1)
    failed_titles = []

    def iter_rows():
        for title, (measure_case, min_accuracy) in CASES.items():
            start = time.process_time()
            if (balanced_accuracy := measure_case()) < min_accuracy:
                failed_titles.append(title)
            yield title, f"{100 * balanced_accuracy:.1f}", f"{time.process_time() - start:.0f}"

    print_table(("Set", "Balanced accuracy", "Training and test, s"), iter_rows())
    sys.exit(f"below the minimum accuracy: {', '.join(failed_titles)}" if failed_titles else 0)


if __name__ == "__main__":
    main()
