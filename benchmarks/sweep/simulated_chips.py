"""Simulated chips for `make sweep`, and transforms that imitate the output formats of sensors."""

from functools import cache

import cv2
import numpy as np

from benchmarks.artifacts import add_stripes, to_raw_counts
from chipnode_export.simulation import radar, thermal

_CHIPS_PER_CLASS = 60
"""Thermal chips simulated per class; radar gets ten times as many. Simulation is slow, so chips are reused."""

_MAX_TRIM = 12
"""The exclusive upper bound on the pixels cropped from each edge of a chip."""


def simulate_dataset(simulator, count, seed):
    """Return `count` randomly cropped chips of the known classes of `simulator`, and their labels."""
    rng = np.random.default_rng(seed)
    chips_by_class = _simulate_classes(simulator, seed)
    labels = np.resize(simulator.KNOWN_CLASSES, count)
    trims = rng.integers(1, _MAX_TRIM, (count, 4))
    chips = [
        rng.choice(chips_by_class[label])[top:-bottom, left:-right].copy()
        for label, (top, bottom, left, right) in zip(labels, trims, strict=True)
    ]
    return chips, labels


@cache
def _simulate_classes(simulator, seed):
    return {
        class_name: simulator.simulate_chips(class_name, _CHIPS_PER_CLASS * (10 if simulator is radar else 1), seed)
        for class_name in simulator.KNOWN_CLASSES
    }


def write_dataset(directory, chips, labels):
    """Save `chips` as .npy files in one subdirectory of `directory` per label, and return `directory`."""
    for index, (chip, label) in enumerate(zip(chips, labels, strict=True)):
        (directory / label).mkdir(parents=True, exist_ok=True)
        np.save(directory / label / f"{index}.npy", chip)
    return directory


def resize_chip(chip, side, simulator):
    """Pad a radar `chip` with background to `side` pixels, or scale a thermal one by `side / 96`."""
    if simulator is thermal:
        return cv2.resize(chip, None, fx=side / 96, fy=side / 96, interpolation=cv2.INTER_AREA)
    background = np.random.default_rng(0).choice(chip[-8:].ravel(), (side, side))
    top, left = (side - np.array(chip.shape)) // 2
    background[top : top + chip.shape[0], left : left + chip.shape[1]] = chip
    return background


def keep_unchanged(chip):
    return chip


def add_second_band(chip):
    return np.dstack([chip, chip // 3 + 1]).astype(np.float32)


def to_decibels(chip):
    return 20 * np.log10((chip + np.float32(1)) / 256)


def rotate_chip(chip):
    return cv2.warpAffine(chip, cv2.getRotationMatrix2D(np.divide(chip.shape[::-1], 2), 20, 1), chip.shape[::-1])


def add_dead_pixels(chip):
    return to_raw_counts(chip) * (np.random.default_rng(0).random(chip.shape) > 0.01)


def add_raw_stripes(chip):
    return add_stripes(to_raw_counts(chip), np.random.default_rng(0)).astype(np.uint16)


def add_padding(chip):
    return np.pad(chip, 4)
