"""Tiled detection, against the same detector run on the whole scene."""

import cv2
import numpy as np
import pytest

from chipnode.detection.tiling import detect_tiled
from chipnode.geometry.scored_boxes import ScoredBoxes

TILE_SIZE = 100
MARGIN = 24


def detect_components(image):
    """Box each connected component. A truncated object gives a wrong box, as it does with a real detector."""
    statistics = cv2.connectedComponentsWithStats(np.ascontiguousarray(image))[2][1:]
    boxes = ScoredBoxes(statistics[:, :4].astype(float), 1 / statistics[:, 4])
    return boxes.select(np.argsort(-boxes.scores))


def draw_scene(seed):
    rng = np.random.default_rng(seed)
    scene = np.zeros((400, 531), np.uint8)
    for _ in range(1500):
        x, y = rng.integers((531, 400))
        width, height = rng.integers(3, MARGIN + 1, 2)
        if not scene[max(y - 1, 0) : y + height + 1, max(x - 1, 0) : x + width + 1].any():
            scene[y : y + height, x : x + width] = 1
    return scene


@pytest.mark.parametrize("seed", range(4))
def test_detect_tiled_equals_untiled_detection(seed):
    scene = draw_scene(seed)
    boxes = detect_tiled(detect_components, scene, TILE_SIZE, MARGIN)
    assert sorted(boxes.xywh.tolist()) == sorted(detect_components(scene).xywh.tolist())
    assert (np.diff(boxes.scores) <= 0).all()


@pytest.mark.parametrize("seed", range(4))
def test_detect_tiled_reports_each_object_once_when_tiles_disagree(seed):
    rng = np.random.default_rng(seed)

    def detect_with_jitter(tile):
        boxes = detect_components(tile)
        return ScoredBoxes(boxes.xywh + rng.uniform(-0.7, 0.7, boxes.xywh.shape) * (1, 1, 0, 0), boxes.scores)

    scene = draw_scene(seed)
    expected = detect_components(scene).xywh
    actual = detect_tiled(detect_with_jitter, scene, TILE_SIZE, MARGIN).xywh
    assert len(actual) == len(expected)
    assert np.abs(expected[:, None] - actual).max(axis=2).min(axis=1).max() <= 0.7


def test_detect_tiled_passes_views_of_bounded_size():
    scene = np.zeros((1000, 333), np.uint8)
    tiles = []

    def record_tile(tile):
        tiles.append(tile)
        return detect_components(tile)

    assert len(detect_tiled(record_tile, scene, TILE_SIZE, MARGIN)) == 0
    assert max(max(tile.shape) for tile in tiles) <= TILE_SIZE + 2 * MARGIN
    assert all(tile.base is scene for tile in tiles)
