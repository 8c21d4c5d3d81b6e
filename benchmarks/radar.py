"""The radar metrics of docs/reference/results.md: `python -m benchmarks.radar`, with CHIPNODE_DATA set."""

import dataclasses
import time
from functools import cache, partial

import cv2
import numpy as np
from msgspec.structs import replace
from sklearn.metrics import roc_auc_score

from benchmarks import utils
from benchmarks.bundles import load_recognizer
from benchmarks.speed_radar import crop_to_square
from benchmarks.utils import load_chips, load_shuffled, measure_cpu_s, print_table
from chipnode import Recognizer
from chipnode_export.dataset import ChipDataset
from chipnode_export.evaluation.evaluator import evaluate_chips
from chipnode_export.training.bundling import build_bundle, train_bundle
from chipnode_export.training.fitting import fit_levels
from chipnode_export.training.recipe import load_recipe

format_percentages = partial(utils.format_percentages, decimals=2)

EXPERIMENTS = ("ten", "three", "depression", "versions")
UNKNOWN_LISTS = ("confusers", "clutter", "slicy")
CONDITIONS = ("set2-other-depression", "set3-other-serials", "set4-both")


def get_recipe(name):
    """Return the built-in recipe `name` or, for "paper", `hpsmcf` without its open-set gate (`familiarity`)."""
    recipe = load_recipe("hpsmcf" if name == "paper" else name)
    if name == "paper":
        recipe.levels[0].settings["familiarity"] = False
    return recipe


@cache
def fit_recipe(list_name, recipe):
    """Fit `recipe` on `LIST_NAME-train` in the list's order, which reproduces the folds of `chipnode train`."""
    chips = load_chips(f"{list_name}-train")
    return fit_levels(ChipDataset(chips.pixels, chips.labels.tolist()), get_recipe(recipe))


def evaluate_list(recognizer, name, transform=None):
    """Return the metrics of `recognizer` on the list `name`, after `transform(chip, rng)` on each chip if given."""
    chips, labels = load_shuffled(name)
    rng = np.random.default_rng(0)
    chips = [transform(chip, rng) for chip in chips] if transform else chips
    return evaluate_chips(recognizer, ChipDataset(chips, labels.tolist())).compute_metrics()


def compute_rejection_rate(recognizer, name):
    return np.mean([decision.label is None for decision in recognizer.classify(load_shuffled(name)[0])])


def measure_confidence_ranking(recognizer):
    """Return the confuser rejection rate at the confidence that accepts 90% of `three-test`, and the ROC AUC."""
    known, unknown = (
        np.array([decision.confidence for decision in recognizer.classify(load_shuffled(name)[0])])
        for name in ("three-test", "confusers")
    )
    is_known = np.repeat([1, 0], [len(known), len(unknown)])
    return np.mean(unknown < np.quantile(known, 0.1)), roc_auc_score(is_known, np.append(known, unknown))


def shift_and_scale(chip, rng):
    return np.roll(chip, rng.integers(-8, 9, 2), (0, 1)) * np.float32(10 ** rng.uniform(-2, 2))


def paste_into_scene(chip, rng, side=512):
    """Paste `chip` at a random position in a `side`×`side` background sampled from its top and bottom rows."""
    scene = rng.choice(np.append(chip[:8], chip[-8:]), (side, side))
    top, left = rng.integers(0, np.subtract(side, chip.shape))
    scene[top : top + chip.shape[0], left : left + chip.shape[1]] = chip
    return scene


def make_center_crop(side):
    return lambda chip, _: chip[(len(chip) - side) // 2 :, (len(chip) - side) // 2 :][:side, :side]


def add_noise(chip, rng):
    return np.abs(chip + 0.2 * chip.max() * (rng.normal(size=(*chip.shape, 2)) @ [1, 1j]))


INVARIANT_TRANSFORMS = {
    "Shifted up to 8 px, gains from 0.01 to 100": shift_and_scale,
    "uint16": lambda chip, _: chip.astype(np.uint16) * 200,
    "Complex, random phase": lambda chip, rng: chip * np.exp(2j * np.pi * rng.random(chip.shape)),
    "Anywhere in 512×512": paste_into_scene,
    "Cropped to 64×64": make_center_crop(64),
    "Cropped to 48×48": make_center_crop(48),
}
DEGRADING_TRANSFORMS = {
    "Cropped to 32×32": make_center_crop(32),
    "Noise at a fifth of the peak": add_noise,
    "In decibels": lambda chip, _: 20 * np.log10(chip + 1.0),
    "Pixels 1.5 times as fine": lambda chip, _: cv2.resize(chip, None, fx=1.5, fy=1.5),
    "Upside down": lambda chip, _: chip[::-1],
}


def iter_methods(list_name):
    """Yield a title and a factory for each of the paper's methods and for `sar`.

    A factory takes the coverage `accept` and returns a recognizer. The paper's methods share their fitted levels.
    """

    def build_recognizer(levels, recipe, accept=0.97):
        return Recognizer(build_bundle(levels, replace(recipe, accept=accept)))

    paper_fit = fit_recipe(list_name, "paper")
    recipe = get_recipe("paper")
    for level, level_config in zip(paper_fit.levels, recipe.levels, strict=True):
        single_level_fit = dataclasses.replace(paper_fit, levels=[level], recipe=replace(recipe, levels=[level_config]))
        yield (
            f"{level_config.name.upper()} alone",
            partial(build_recognizer, single_level_fit, replace(recipe, levels=[level_config])),
        )
    for policy in "parallel", "series", "hierarchy":
        yield policy.capitalize(), partial(build_recognizer, paper_fit, replace(recipe, policy=policy))
    yield "`sar`", partial(build_recognizer, fit_recipe(list_name, "sar"), get_recipe("sar"))


def find_strictest_recognizer(factory, coverage):
    """Return the recognizer from `factory` with the strictest thresholds that accept `coverage` of `three-test`."""
    low = 0.5
    high = 1.0
    for _ in range(10):
        middle = (low + high) / 2
        if 1 - compute_rejection_rate(factory(middle), "three-test") >= coverage:
            high = middle
        else:
            low = middle
    return factory(high)


def measure_cost_us(classify, chips, batch_size=64):
    def run_batches():
        for start in range(0, len(chips), batch_size):
            classify(chips[start : start + batch_size])

    return min(measure_cpu_s(run_batches) for _ in range(5)) * 1e6 / len(chips)


def format_exit_fractions(result):
    return " / ".join(format_percentages(*result.exit_fractions, decimals=0))


def format_metrics(result):
    return *format_percentages(result.accuracy, result.accepted, result.precision), format_exit_fractions(result)


def iter_recipe_rows():
    for recipe, experiments in ("sar", EXPERIMENTS), ("hpsmcf", EXPERIMENTS[:2]):
        for list_name in experiments:
            result = evaluate_list(load_recognizer(list_name, recipe), f"{list_name}-test")
            yield (
                f"`{recipe}`",
                f"`{list_name}-test`",
                *format_metrics(result),
                " / ".join(format_percentages(*result.level_accuracies)),
            )


def iter_unknown_rows():
    for recipe in "sar", "hpsmcf":
        recognizer = load_recognizer("three", recipe)
        rejection_rate, auc = measure_confidence_ranking(recognizer)
        yield (
            f"`{recipe}`",
            *format_percentages(*(compute_rejection_rate(recognizer, name) for name in UNKNOWN_LISTS), rejection_rate),
            f"{auc:.3f}",
        )


def iter_order_rows():
    """Yield a row per random order of the training chips, which determines the folds, prototypes and thresholds."""
    chips, labels = load_shuffled("three-train")
    for seed in range(8):
        order = np.random.default_rng(seed).permutation(len(chips))
        recognizer = Recognizer(
            train_bundle(ChipDataset([chips[index] for index in order], labels[order]), get_recipe("sar"))
        )
        yield (
            seed,
            *format_percentages(
                1 - compute_rejection_rate(recognizer, "three-test"), compute_rejection_rate(recognizer, "confusers")
            ),
        )


def train_on_subset(count, seed):
    """Train `sar` on `count` random chips of each class of `three-train`."""
    chips, labels = load_shuffled("three-train")
    rng = np.random.default_rng(seed)
    indices = [
        index for label in np.unique(labels) for index in rng.permutation(np.flatnonzero(labels == label))[:count]
    ]
    return Recognizer(
        train_bundle(ChipDataset([chips[index] for index in indices], labels[indices]), get_recipe("sar"))
    )


def iter_transform_rows():
    for title, transform in (INVARIANT_TRANSFORMS | DEGRADING_TRANSFORMS).items():
        yield title, *format_metrics(evaluate_list(load_recognizer("ten"), "ten-test", transform))


def iter_first_experiment_rows():
    for title, factory in iter_methods("three"):
        result = evaluate_list(factory(), "three-test")
        strict_recognizer = find_strictest_recognizer(factory, 0.9)
        cells_at_ninety = format_percentages(
            1 - compute_rejection_rate(strict_recognizer, "three-test"),
            compute_rejection_rate(strict_recognizer, "confusers"),
        )
        cost = measure_cost_us(factory().classify, crop_to_square(load_shuffled("three-test")[0]))
        yield (
            title,
            *format_percentages(result.accuracy),
            format_exit_fractions(result),
            f"{cost:.0f}",
            *cells_at_ninety,
        )


def iter_second_experiment_rows():
    for title, factory in iter_methods("set1"):
        recognizer = factory()
        results = [evaluate_list(recognizer, name) for name in CONDITIONS]
        cost = measure_cost_us(
            recognizer.classify, crop_to_square([chip for name in CONDITIONS for chip in load_shuffled(name)[0]])
        )
        yield (
            title,
            *(f"{100 * metrics.accuracy:.1f} ({format_exit_fractions(metrics)})" for metrics in results),
            f"{cost:.0f}",
        )


def iter_training_rows():
    for recipe in "sar", "hpsmcf":
        start = time.process_time()
        size = sum(map(len, build_bundle(fit_recipe("ten", recipe), get_recipe(recipe)).graphs))
        yield f"`{recipe}`", f"{time.process_time() - start:.0f}", f"{size / 1e6:.1f}"


def main():
    cv2.setNumThreads(1)
    metric_columns = ("Accuracy", "Accepted", "Precision", "Exits")
    print_table(("Recipe", "Training, s", "Graphs, MB"), iter_training_rows())
    print_table(("Recipe", "List", *metric_columns, "Each level alone"), iter_recipe_rows())
    print_table(("Recipe", *(f"`{name}`" for name in UNKNOWN_LISTS), "Confusers at 90%", "AUC"), iter_unknown_rows())
    print_table(("Order", "`three-test` accepted", "`confusers` rejected"), iter_order_rows())
    print_table(("`ten-test`, changed", *metric_columns), iter_transform_rows())
    print_table(("Method", "Accuracy", "Exits", "µs", "Accepted", "Confusers rejected"), iter_first_experiment_rows())
    print_table(("Method", "Other depression", "Other serials", "Both", "µs"), iter_second_experiment_rows())


if __name__ == "__main__":
    main()
