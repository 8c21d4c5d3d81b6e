"""Detection in a large scene, one overlapping tile at a time."""

import math
from collections.abc import Callable
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chipnode.geometry.boxes import CENTER, SIZE, xywh_to_cxcywh
from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.geometry.spatial_hash import SpatialHash
from chipnode.imaging.windowed import Raster

_SEAM_TOLERANCE = 0.25
"""A tile reports centers up to this fraction of the margin outside its core.

Two tiles may each locate an object on the other's side of their seam, and without a tolerance both would drop it.
"""


class TileSpan(NamedTuple):
    """A tile's extent along one axis. The cores of all tiles partition the axis."""

    pixels: slice
    core_start: int
    core_stop: int


def plan_tiles(shape: tuple[int, ...], tile_size: int, margin: int) -> list[tuple[TileSpan, TileSpan]]:
    """Divide an image into tiles of nearly equal size.

    Args:
        shape: The image's shape, starting with its height and width.
        tile_size: The maximum side of a tile's core. An axis up to `tile_size + 2 * margin` long is not divided.
        margin: The pixels that a tile includes on each side of its core.

    Returns:
        The row span and the column span of each tile.
    """
    return list(product(_plan_axis(shape[0], tile_size, margin), _plan_axis(shape[1], tile_size, margin)))


def detect_tiled(
    detect: Callable[[NDArray[Any]], ScoredBoxes], image: Raster, tile_size: int, margin: int
) -> ScoredBoxes:
    """Run a detector on each tile of an image, and merge the results.

    Args:
        detect: Called with a view of each tile in turn, so its memory use depends on the tile's size only.
            It is not called for a tile that is entirely masked.
        image: The scene, `[h, w]` or `[h, w, bands]`.
        tile_size: The maximum side of a tile's core, in pixels.
        margin: The overlap on each side of a core. Objects up to this size are reported whole and exactly once.

    Returns:
        The boxes in the coordinates of `image`.
    """
    tiles = plan_tiles(image.shape, tile_size, margin)
    if len(tiles) == 1:
        return _detect_unless_masked(detect, image[:, :])
    tolerance = _SEAM_TOLERANCE * margin
    tile_results = []
    seam_masks = []
    for rows, columns in tiles:
        boxes = _detect_unless_masked(detect, image[rows.pixels, columns.pixels])
        xywh = boxes.xywh + np.array([columns.pixels.start, rows.pixels.start, 0, 0])
        centers = xywh_to_cxcywh(xywh)[:, CENTER]
        core_start = np.array([columns.core_start, rows.core_start])
        core_stop = np.array([columns.core_stop, rows.core_stop])
        depth_in_core = np.minimum(centers - core_start, core_stop - centers).min(axis=1)
        is_reported = depth_in_core >= -tolerance
        tile_results.append(ScoredBoxes(xywh, boxes.scores, boxes.dropped_count).select(is_reported))
        seam_masks.append(depth_in_core[is_reported] <= 2 * tolerance)
    merged = ScoredBoxes(
        np.concatenate([boxes.xywh for boxes in tile_results]),
        np.concatenate([boxes.scores for boxes in tile_results]),
        sum(boxes.dropped_count for boxes in tile_results),
    )
    tile_indices = np.repeat(np.arange(len(tiles)), [len(boxes) for boxes in tile_results])
    order = np.argsort(-merged.scores, kind="stable")
    seam_indices = order[np.concatenate(seam_masks)[order]]
    duplicate_indices = seam_indices[_find_duplicates(merged.xywh[seam_indices], tile_indices[seam_indices])]
    return merged.select(order[~np.isin(order, duplicate_indices)])


def _detect_unless_masked(detect: Callable[[NDArray[Any]], ScoredBoxes], tile: NDArray[Any]) -> ScoredBoxes:
    return ScoredBoxes.create_empty() if np.ma.getmask(tile).all() else detect(tile)


def _plan_axis(length: int, tile_size: int, margin: int) -> list[TileSpan]:
    tile_count = 1 if length <= tile_size + 2 * margin else math.ceil(length / tile_size)
    edges = [length * index // tile_count for index in range(tile_count + 1)]
    return [TileSpan(slice(max(start - margin, 0), stop + margin), start, stop) for start, stop in pairwise(edges)]


def _find_duplicates(xywh: NDArray[np.float64], tile_indices: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Mark the boxes, given in descending order of score, that repeat an earlier box from another tile.

    Two boxes match if each contains the other's center. A box absorbs only its nearest match from each other tile,
    so adjacent objects that one tile separates stay separate.
    """
    cxcywh = xywh_to_cxcywh(xywh)
    centers = cxcywh[:, CENTER]
    half_sizes = cxcywh[:, SIZE] / 2
    indices_by_cell: SpatialHash[int] = SpatialHash()
    for index, (x, y, width, height) in enumerate(cxcywh.tolist()):
        indices_by_cell.add(index, x, y, width + 1, height + 1)  # The extra pixel allows for rounding.
    is_duplicate = np.zeros(len(xywh), np.bool_)
    for index, (x, y) in enumerate(centers.tolist()):
        if is_duplicate[index]:
            continue
        others = np.array(indices_by_cell.query(x, y, 0, 0), np.intp)
        others = others[(others > index) & ~is_duplicate[others] & (tile_indices[others] != tile_indices[index])]
        offsets = np.abs(centers[others] - centers[index])
        is_match = (offsets <= np.minimum(half_sizes[others], half_sizes[index])).all(axis=1)
        distances = offsets[is_match].sum(axis=1)
        matches = others[is_match][np.argsort(distances)]
        _, nearest_per_tile = np.unique(tile_indices[matches], return_index=True)
        is_duplicate[matches[nearest_per_tile]] = True
    return is_duplicate
