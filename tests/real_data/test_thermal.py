"""Bounds on the thermal metrics of docs/reference/results.md, on real data."""

from functools import cache

import cv2
import numpy as np
import pytest

from benchmarks.thermal import (
    CAMERA_TRANSFORMS,
    DATASET_NAMES,
    SCENE_TRANSFORMS,
    iter_noise_rows,
    score_recognizer,
    score_transformed,
    train_at_fixed_coverage,
)
from benchmarks.utils import load_chips
from chipnode import read_chip
from chipnode.recognition.views.thermal.segmentation import segment_target

pytestmark = pytest.mark.usefixtures("data")


@cache
def score_recipe(name, recipe):
    test = load_chips(f"{name}-test")
    return score_recognizer(train_at_fixed_coverage(name, recipe), test.pixels, test.labels)


@pytest.mark.parametrize(("name", "min_accuracy"), [("shapes", 0.63), ("air", 0.50)])
def test_svm_dtw_reaches_min_accuracy(name, min_accuracy):
    assert score_recipe(name, "svm-dtw")[0] >= min_accuracy


@pytest.mark.parametrize(("name", "min_accuracy"), [("shapes", 0.935), ("air", 0.89)])
def test_thermal_reaches_min_accuracy_coverage_and_precision(name, min_accuracy):
    accuracy, coverage, precision = score_recipe(name, "thermal")
    assert accuracy >= min_accuracy
    assert coverage >= 0.92
    assert precision >= 0.92


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_thermal_is_invariant_to_camera_transforms(name):
    baseline_accuracy = score_recipe(name, "thermal")[0]
    differences = {
        title: abs(score_transformed(name, transform)[0] - baseline_accuracy)
        for title, transform in CAMERA_TRANSFORMS.items()
    }
    assert max(differences.values()) <= 0.015, differences


@pytest.mark.parametrize("scene", SCENE_TRANSFORMS)
def test_thermal_classifies_distorted_outlines(scene):
    assert score_transformed("shapes", SCENE_TRANSFORMS[scene], step=3)[0] >= 0.85


def test_thermal_rejects_noise():
    accepted_counts = {title: counts for title, *counts in iter_noise_rows()}
    assert max(accepted_counts.pop("Gaussian, blurred by 3 px")) <= 10
    assert not np.any([*accepted_counts.values()]), accepted_counts


def test_clip_average_is_more_accurate_than_single_frames():
    test = load_chips("air-test")
    recognizer = train_at_fixed_coverage("air", "thermal")
    masses = np.array([[*decision.masses.values()] for decision in recognizer.classify(test.pixels, masses=True)])
    best = [masses[test.groups == group, :-2].mean(axis=0).argmax() for group in test.groups]
    classes = np.array(recognizer.classes)
    assert np.mean(classes[best] == test.labels) > np.mean(classes[masses[:, :-2].argmax(axis=1)] == test.labels)


def test_segment_target_excludes_horizon_and_shore(data):
    frames = [read_chip(path) for path in sorted((data / "thermal-ships").glob("*.bmp"))]
    assert len(frames) == 6
    for frame in frames:
        target = segment_target(frame)
        height, width = target.silhouette.shape
        left, top, box_width, box_height = cv2.boundingRect(target.silhouette)
        assert target.is_salient
        assert 0 < left < width / 2 < left + box_width < width
        assert top > 0
        assert box_height < height / 2
