"""The thermal metrics of docs/reference/results.md: `python -m benchmarks.thermal`, with CHIPNODE_DATA set."""

from functools import cache

import cv2
import numpy as np
from dtaidistance import dtw
from msgspec.structs import replace

from benchmarks import bundles
from benchmarks.utils import format_percentages, load_chips, measure_cpu_s, print_table
from chipnode import Recognizer
from chipnode.recognition.batch import iter_batches
from chipnode.recognition.evidence import CLASSES
from chipnode.recognition.views.thermal.shape import DESCRIPTOR_SLICE, Profile
from chipnode_export.dataset import ChipDataset
from chipnode_export.levels.baselines.dtw import write_dtw
from chipnode_export.metrics import compute_balanced_fraction
from chipnode_export.onnx_graph import run_nodes
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.cross_validation import compute_view
from chipnode_export.training.recipe import load_recipe

DATASET_NAMES = ("shapes", "air")


@cache
def train_at_fixed_coverage(name, recipe, **last_level):
    """Train `recipe` on `NAME-train` with `--accept 0.97`, to measure the levels and not the error limits.

    `last_level` overrides settings of the recipe's last level.
    """
    if not last_level:
        return bundles.load_recognizer(name, recipe, 0.97)
    chips = load_chips(f"{name}-train")
    modified_recipe = replace(load_recipe(recipe), accept=0.97)
    modified_recipe.levels[-1].settings |= last_level
    return Recognizer(train_bundle(ChipDataset(chips.pixels, chips.labels, chips.groups), modified_recipe))


def score_recognizer(recognizer, chips, labels):
    """Return the balanced accuracy, the coverage and the precision of `recognizer` on `chips`."""
    decisions = recognizer.classify(chips)
    best = np.array([decision.best for decision in decisions])
    accepted = np.array([decision.label is not None for decision in decisions])
    return compute_balanced_fraction(best == labels, labels), accepted.mean(), (best == labels)[accepted].mean()


def score_level(recognizer, index, chips):
    """Return the balanced accuracy of level `index` on all `chips`, without the cascade."""
    best = np.zeros(len(chips.labels), int)
    for positions, batch in iter_batches(chips.pixels):
        best[positions] = recognizer.compute_masses(index, batch, np.arange(len(batch)))[:, CLASSES].argmax(axis=1)
    return compute_balanced_fraction(np.array(recognizer.classes)[best] == chips.labels, chips.labels)


def to_raw_counts(chip, offset=7900, span=300):
    return (offset + np.rint(chip * (span / 255))).astype(np.uint16)


def add_defective_pixels(chip, max_value, rng):
    """Return a copy of `chip` with five random pixels set to 0 or `max_value`."""
    chip = chip.copy()
    chip.flat[rng.integers(chip.size, size=5)] = rng.choice((0, max_value), 5)
    return chip


def bend_shape(chip, rng):
    """Bend the shape in `chip` parabolically along a random direction, by a tenth of its size."""
    side = max(chip.shape)
    chip = np.pad(chip, side // 6)
    y, x = np.indices(chip.shape, np.float32)
    angle = rng.uniform(0, 2 * np.pi)
    cos = float(np.cos(angle))
    sin = float(np.sin(angle))
    displacement = 0.4 / side * ((x - x.mean()) * cos + (y - y.mean()) * sin) ** 2
    return cv2.remap(chip, x - displacement * sin, y + displacement * cos, cv2.INTER_LINEAR)


def occlude_shape(chip, rng):
    """Erase the tenth of the shape's pixels that are nearest to its extreme point in a random direction."""
    points = np.argwhere(chip > 127)
    edge = points[(points @ rng.normal(size=2)).argmax()]
    chip = chip.copy()
    chip[*points[np.square(points - edge).sum(axis=1).argsort()[: len(points) // 10]].T] = 0
    return chip


def occlude_with_post(chip, rng):
    left, _, width, _ = cv2.boundingRect(chip // 128)
    start = left + int(width * rng.uniform(0.25, 0.7))
    chip = chip.copy()
    chip[:, start : start + max(1, width // 16)] = 0
    return chip


def add_horizon(chip, rng):
    """Return `chip` as noisy raw counts, under a tilted sky at half the shape's intensity."""
    object_mask = np.pad(chip / 255, max(chip.shape) // 8)
    y, x = np.indices(object_mask.shape)
    sky = y < len(object_mask) * rng.uniform(0.3, 0.7) + rng.uniform(-0.05, 0.05) * x
    return to_raw_counts(255 * (object_mask + (1 - object_mask) * sky / 2) + rng.normal(0, 4, object_mask.shape))


CAMERA_TRANSFORMS = {
    "Black-hot": lambda chip, _: 255 - chip,
    "Heading the other way": lambda chip, _: chip[:, ::-1],
    "14-bit counts, 7,900 to 8,200": lambda chip, _: to_raw_counts(chip),
    "16-bit counts, 30,000 to 30,050": lambda chip, _: to_raw_counts(chip, 30_000, 50),
    "Five defective pixels, 8 bits": lambda chip, rng: add_defective_pixels(chip, 255, rng),
    "Five defective pixels, 14 bits": lambda chip, rng: add_defective_pixels(to_raw_counts(chip), 16_383, rng),
    "Black-hot, mirrored, 16 bits, defective": lambda chip, rng: add_defective_pixels(
        to_raw_counts(255 - chip[:, ::-1]), 65_535, rng
    ),
}
SCENE_TRANSFORMS = {
    "Bent": bend_shape,
    "A tenth occluded": occlude_shape,
    "Cut in two by a post": occlude_with_post,
    "On a tilted horizon": add_horizon,
}
"""These transforms need the object's mask, so they apply only to `shapes`."""


def score_transformed(name, transform, step=1):
    """Return `score_recognizer` for `thermal` on every `step`-th chip of `NAME-test`, after `transform`."""
    test = load_chips(f"{name}-test")
    rng = np.random.default_rng(0)
    chips = [transform(chip, rng) for chip in test.pixels[::step]]
    return score_recognizer(train_at_fixed_coverage(name, "thermal"), chips, test.labels[::step])


def iter_comparison_rows():
    for title, recipe, settings in (
        ("`svm-dtw`", "svm-dtw", {}),
        ("`svm-dtw`, extended", "svm-dtw", {"extended": True}),
        ("`thermal`", "thermal", {}),
    ):
        for name in DATASET_NAMES:
            recognizer = train_at_fixed_coverage(name, recipe, **settings)
            test = load_chips(f"{name}-test")
            levels = (score_level(recognizer, index, test) for index in range(len(recognizer.views)))
            yield (
                title,
                name,
                *format_percentages(*score_recognizer(recognizer, test.pixels, test.labels)),
                " / ".join(format_percentages(*levels)),
            )


def iter_transform_rows():
    for title, transform in ({"As given": lambda chip, _: chip} | CAMERA_TRANSFORMS).items():
        yield (
            title,
            *(cell for name in DATASET_NAMES for cell in format_percentages(*score_transformed(name, transform)[:2])),
        )
    for title, transform in SCENE_TRANSFORMS.items():
        yield title, *format_percentages(*score_transformed("shapes", transform)[:2]), "", ""


def iter_noise_rows():
    rng = np.random.default_rng(0)
    generators = {
        "Gaussian": lambda side: rng.normal(size=(side, side)),
        "Uniform": lambda side: rng.integers(0, 256, (side, side)),
        "An empty horizon": lambda side: rng.normal(size=(side, side)) + 20 * (np.indices((side, side))[0] > side / 2),
        "Salt on 5% of pixels": lambda side: rng.random((side, side)) < 0.05,
        "Gaussian, blurred by 3 px": lambda side: cv2.GaussianBlur(rng.normal(size=(side, side)), (0, 0), 3),
    }
    for title, generate_noise in generators.items():
        chips = [generate_noise(side) for side in (24, 32, 64, 128) for _ in range(250)]
        yield (
            title,
            *(
                sum(decision.label is not None for decision in train_at_fixed_coverage(name, "thermal").classify(chips))
                for name in DATASET_NAMES
            ),
        )


def iter_dtw_rows():
    pixels = load_chips("shapes-test").pixels[::2]
    profiles = compute_view(Profile(), pixels, [""] * len(pixels))[:, DESCRIPTOR_SLICE].astype(np.float64)
    for band in 32, 64:
        for chip_count, prototype_count in (1, 35), (16, 35), (128, 35), (16, 350):
            yield (
                band,
                chip_count,
                prototype_count,
                *compare_dtw_speed(profiles[:chip_count], profiles[-prototype_count:], band),
            )


def compare_dtw_speed(series, prototypes, band):
    """Return cells: µs per pair for dtaidistance and for the ONNX graph, their ratio, and the maximum difference."""
    all_series = np.vstack([series, prototypes])
    block = ((0, len(series)), (len(series), len(series) + len(prototypes)))

    def run_reference():
        return dtw.distance_matrix(all_series, window=band + 1, block=block, compact=True, use_c=True)

    def run_graph():
        return run_nodes(lambda graph, view: write_dtw(graph, view, prototypes, band), series).ravel()

    reference_us, graph_us = (
        min(measure_cpu_s(function) for _ in range(3)) * 1e6 / len(series) / len(prototypes)
        for function in (run_reference, run_graph)
    )
    return (
        f"{reference_us:.0f}",
        f"{graph_us:.0f}",
        f"{reference_us / graph_us:.1f}",
        f"{np.abs(run_graph() - run_reference()).max():.0e}",
    )


def main():
    cv2.setNumThreads(1)
    print_table(("Recipe", "Set", "Accuracy", "Accepted", "Precision", "Each level alone"), iter_comparison_rows())
    print_table(("Test chips", "shapes: accuracy", "accepted", "air: accuracy", "accepted"), iter_transform_rows())
    print_table(("Noise, 1,000 chips", "Accepted by shapes", "Accepted by air"), iter_noise_rows())
    print_table(
        ("Band", "Chips", "Prototypes", "dtaidistance, µs", "Graph, µs", "Ratio", "Difference"), iter_dtw_rows()
    )


if __name__ == "__main__":
    main()
