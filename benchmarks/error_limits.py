"""The error-limit metrics of docs/reference/results.md: `python -m benchmarks.error_limits`, with CHIPNODE_DATA set.

Every case is trained at the default limits unless its title says otherwise, and measured on a test list.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from benchmarks.bundles import load_recognizer, recalibrate_to_coverage
from benchmarks.utils import ChipList, load_chips, print_table
from chipnode import Recognizer
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.dataset import ChipDataset
from chipnode_export.evaluation.evaluator import evaluate_chips
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recalibration import recalibrate_bundle
from chipnode_export.training.recipe import load_recipe

OBSERVATION_COUNT = 3
MIN_PREDICTED_COUNT = 20


class ErrorRates(NamedTuple):
    """The fractions of known chips accepted, of accepted labels that are wrong, and of unknown chips accepted."""

    coverage: float
    wrong_rate: float
    unknown_rate: float
    worst_label_rate: float
    """The highest error rate of a label that is given at least `MIN_PREDICTED_COUNT` times. NaN for tracks."""


NO_CHIPS = ChipList([], np.array([], str), np.array([], str))


def train_recognizer(chips, recipe, unknown=NO_CHIPS, **limits):
    """Train `recipe` on `chips` and the `unknown` samples. `limits` override the recipe's error limits."""
    limited_recipe = replace(load_recipe(recipe), **limits)
    return Recognizer(
        train_bundle(ChipDataset(chips.pixels, chips.labels, chips.groups), limited_recipe, ChipDataset(unknown.pixels))
    )


def measure_error_rates(recognizer, known, unknown=NO_CHIPS):
    """Return the `ErrorRates` for single chips, and for tracks of `OBSERVATION_COUNT` observations."""
    evaluation = evaluate_chips(recognizer, ChipDataset(*known), ChipDataset(*unknown), masses=True)
    chip_metrics = evaluation.compute_metrics()
    label_rates = [
        1 - row.precision for row in chip_metrics.by_class.values() if row.predicted_count >= MIN_PREDICTED_COUNT
    ]

    def get_rates(metrics, worst_label_rate):
        wrong_rate = 1 - (metrics.precision or 1 - metrics.accepted)
        return ErrorRates(metrics.accepted, wrong_rate, 1 - np.float64(metrics.rejected), worst_label_rate)

    return [
        get_rates(chip_metrics, max(label_rates, default=np.nan)),
        get_rates(evaluation.compute_track_metrics(OBSERVATION_COUNT), np.nan),
    ]


def measure_list(name, recipe, unknown=None):
    return measure_error_rates(
        load_recognizer(name, recipe), load_chips(f"{name}-test"), load_chips(unknown) if unknown else NO_CHIPS
    )


def measure_swapped_lists():
    return measure_error_rates(train_recognizer(load_chips("air-test"), "thermal"), load_chips("air-train"))


def measure_recalibration_on_half(seed, max_wrong=0.03):
    """Return the error rates of `air` on half the clips of `air-test`, after `calibrate` on the other half."""
    chips = load_chips("air-test")
    rng = np.random.default_rng(seed)
    clips = [rng.permutation(np.unique(chips.groups[chips.labels == label]))[::2] for label in np.unique(chips.labels)]
    is_calibration = np.isin(chips.groups, np.concatenate(clips))
    evaluation = evaluate_chips(load_recognizer("air", "thermal"), ChipDataset(*chips.select(is_calibration)))
    bundle = recalibrate_bundle(evaluation, ErrorLimits(max_wrong, max_unknown=1))
    return measure_error_rates(Recognizer(bundle), chips.select(~is_calibration))


def measure_small_training_set(count, seed):
    """Return the error rates after training on `count` random chips of each class of `three-train`."""
    chips = load_chips("three-train")
    rng = np.random.default_rng(seed)
    indices = [rng.permutation(np.flatnonzero(chips.labels == label))[:count] for label in np.unique(chips.labels)]
    recognizer = train_recognizer(chips.select(np.isin(np.arange(len(chips.labels)), indices)), "sar")
    return measure_error_rates(recognizer, load_chips("three-test"), load_chips("confusers"))


@cache
def train_without_classes(name, classes):
    training = load_chips(f"{name}-train")
    return train_recognizer(training.select(~np.isin(training.labels, classes)), "thermal")


def measure_held_out_classes(name, fold, fold_count, accept=None):
    """Return the error rates with the classes `[fold::fold_count]` held out of training and tested as unknown."""
    test = load_chips(f"{name}-test")
    classes = tuple(np.unique(test.labels)[fold::fold_count])
    recognizer = train_without_classes(name, classes)
    is_unknown = np.isin(test.labels, classes)
    return measure_error_rates(
        recalibrate_to_coverage(recognizer, accept) if accept else recognizer,
        test.select(~is_unknown),
        test.select(is_unknown),
    )


def measure_ships_with_unknown_samples():
    clutter = load_chips("clutter")
    is_training = np.arange(len(clutter.labels)) % 2 == 0
    recognizer = train_recognizer(load_chips("ships-train"), "sar", clutter.select(is_training), accept=0.9)
    return measure_error_rates(recognizer, load_chips("ships-test"), clutter.select(~is_training))


def average_runs(runs):
    return [ErrorRates(*rates) for rates in np.mean(runs, axis=0)]


CASES = {
    "`ten`": lambda: [measure_list("ten", "sar")],
    "`three`, against `confusers`": lambda: [measure_list("three", "sar", "confusers")],
    "The same from 60 chips a class, 3 draws": lambda: [measure_small_training_set(60, seed) for seed in range(3)],
    "The same from 25, 10 draws": lambda: [measure_small_training_set(25, seed) for seed in range(10)],
    "`air`": lambda: [measure_list("air", "thermal")],
    "`air`, lists swapped": lambda: [measure_swapped_lists()],
    "`air`, calibrated on half of `air-test` with `--max-wrong 0.03 --max-unknown 1`, 5 draws": lambda: [
        measure_recalibration_on_half(seed) for seed in range(5)
    ],
    "`air`, each class left out": lambda: [measure_held_out_classes("air", fold, 4) for fold in range(4)],
    "The same with `--accept 0.97`": lambda: [measure_held_out_classes("air", fold, 4, 0.97) for fold in range(4)],
    "`shapes`, each fifth left out": lambda: [measure_held_out_classes("shapes", fold, 5) for fold in range(5)],
    "`ground`, against `ground-other`": lambda: [measure_list("ground", "thermal", "ground-other")],
    "`aircraft`, against `clutter`": lambda: [measure_list("aircraft", "sar", "clutter")],
    "`ships`, against `clutter`": lambda: [measure_list("ships", "sar", "clutter")],
    "`ships`, `--accept 0.9`, half of `clutter` as `--unknown`": lambda: [measure_ships_with_unknown_samples()],
}


def format_cell(fractions):
    """Format the mean of `fractions` as a percentage, with their range if there are several."""
    if np.isnan(fractions).any():
        return ""
    spread = f" ({100 * min(fractions):.0f} to {100 * max(fractions):.0f})" * (len(fractions) > 1)
    return f"{100 * np.mean(fractions):.1f}{spread}"


def iter_rows():
    for title, case in CASES.items():
        yield title, *map(format_cell, np.transpose([chip_rates for chip_rates, _ in case()]))


if __name__ == "__main__":
    print_table(
        ("Case", "Coverage", "Wrong", "Unknown accepted", "Worst label wrong"),
        iter_rows(),
    )
