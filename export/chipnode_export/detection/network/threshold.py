"""Selection of the score threshold from the training data."""

import math
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chipnode.detection.convolutional import ConvolutionalDetector
from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode_export.detection.network.dataset import TrainingTile, dequantize_pixels

THRESHOLDS = np.linspace(0.1, 0.8, 71)

_PRIOR_GROUP_COUNT = 3
"""The number of held-out groups at which half of their shift is applied. That of one or two is mostly noise."""

_MAX_EVALUATED_PIXELS = 50_000_000
"""More tiles than this are subsampled, which bounds an evaluation to a few seconds."""

_HELD_OUT_FRACTION = 0.15

_F1_TOLERANCE = 0.03
"""Thresholds with an F1 within this fraction of the best are averaged: the position of a flat maximum is noisy."""


class ThresholdEstimate(NamedTuple):
    """The best score threshold on some tiles, its F1 there, and the number of groups that they come from."""

    threshold: float
    f1: float
    group_count: int


def split_tiles(
    tiles: Sequence[TrainingTile], rng: np.random.Generator
) -> tuple[list[TrainingTile], list[TrainingTile]]:
    """Hold out whole groups with about 15% of the annotated tiles.

    If no group is small enough, the last annotated tiles are held out instead: in a video, they are the least similar
    to the rest.

    Args:
        tiles: In frame order. At least one has a box.
        rng: Selects the groups.

    Returns:
        The tiles to train on, and the held-out tiles. The latter are empty if only one tile has a box.
    """
    annotated_indices = [index for index, tile in enumerate(tiles) if len(tile.cxcywh)]
    if len(annotated_indices) == 1:
        return list(tiles), []
    groups, group_indices = np.unique([tile.group for tile in tiles], return_inverse=True)
    group_fractions = np.bincount(group_indices[annotated_indices], minlength=len(groups)) / len(annotated_indices)
    is_held_out = np.zeros(len(tiles), np.bool_)
    held_out_fraction = 0.0
    for group_index in rng.permutation(len(groups)):
        new_fraction = held_out_fraction + group_fractions[group_index]
        if held_out_fraction < _HELD_OUT_FRACTION and new_fraction <= 2 * _HELD_OUT_FRACTION:
            is_held_out |= group_indices == group_index
            held_out_fraction = new_fraction
    if held_out_fraction < _HELD_OUT_FRACTION / 3:
        is_held_out[annotated_indices[-max(round(_HELD_OUT_FRACTION * len(annotated_indices)), 1)] :] = True
    return list(compress(tiles, ~is_held_out)), list(compress(tiles, is_held_out))


def compute_f1_curve(results: Iterable[tuple[ScoredBoxes, NDArray[np.float64]]]) -> NDArray[np.float64]:
    """Compute F1 at each of `THRESHOLDS`. A detection matches the nearest unmatched box that contains its center.

    Args:
        results: For each image, its detections and its true boxes as center and size.

    Returns:
        One F1 for each threshold.
    """
    detection_counts = np.zeros(len(THRESHOLDS))
    match_counts = np.zeros(len(THRESHOLDS))
    box_count = 0
    for detections, cxcywh in results:
        is_unmatched = np.ones(len(cxcywh), np.bool_)
        box_count += len(cxcywh)
        for xywh, score in zip(detections.xywh, detections.scores, strict=True):
            detection_counts += score >= THRESHOLDS
            distances = np.abs((xywh[:2] + xywh[2:] / 2 - cxcywh[:, :2]) / cxcywh[:, 2:]).max(axis=1)
            candidates = np.flatnonzero(is_unmatched & (distances <= 0.5))
            if len(candidates):
                is_unmatched[candidates[distances[candidates].argmin()]] = False
                match_counts += score >= THRESHOLDS
    return 2 * match_counts / np.maximum(detection_counts + box_count, 1)


def estimate_threshold(detector: ConvolutionalDetector, tiles: Sequence[TrainingTile]) -> ThresholdEstimate:
    """Return the middle of the range of thresholds where the F1 of `detector` on `tiles` is near its maximum."""
    stride = math.ceil(sum(tile.pixels.size for tile in tiles) / _MAX_EVALUATED_PIXELS)
    f1_curve = compute_f1_curve(
        (detector.detect_normalized(dequantize_pixels(tile.pixels), float(THRESHOLDS[0])), tile.cxcywh)
        for tile in tiles[::stride]
    )
    threshold = float(THRESHOLDS[f1_curve >= (1 - _F1_TOLERANCE) * f1_curve.max()].mean())
    f1 = float(np.interp(threshold, THRESHOLDS, f1_curve))
    return ThresholdEstimate(threshold, f1, len({tile.group for tile in tiles}))


def compute_threshold_shift(training: ThresholdEstimate, held_out: ThresholdEstimate) -> float:
    """Estimate by how much the best threshold on unseen data exceeds that on training data. It is usually negative.

    The scale of the scores changes during training, so the shift carries over to the final weights, whereas the
    held-out threshold itself does not.

    Args:
        training: From intermediate weights, on tiles that they were trained on.
        held_out: From the same weights, on unseen tiles.

    Returns:
        The difference of the two thresholds, shrunk towards 0 if `held_out` has few groups.
    """
    weight = held_out.group_count / (held_out.group_count + _PRIOR_GROUP_COUNT)
    return weight * (held_out.threshold - training.threshold)
