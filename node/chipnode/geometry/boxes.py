"""Boxes: their conversions, containment, greedy assignment and non-maximum suppression."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.geometry.spatial_hash import SpatialHash
from chipnode.imaging.arrays import BoolArray, FloatArray

Box = tuple[int, int, int, int]
"""Left, top, width and height, in whole pixels. An array of such rows is called `xywh`."""

CENTER = slice(0, 2)
SIZE = slice(2, 4)
"""The columns of a `cxcywh` array, whose rows are a box's centre, width and height."""


def xywh_to_cxcywh(xywh: object) -> NDArray[np.float64]:
    """Convert an array or a sequence of boxes from left, top, width and height to `[n, 4]` centres and sizes."""
    cxcywh = np.array(xywh, np.float64).reshape(-1, 4)
    cxcywh[:, CENTER] += cxcywh[:, SIZE] / 2
    return cxcywh


def cxcywh_to_xywh(cxcywh: object) -> NDArray[np.float64]:
    """Invert `xywh_to_cxcywh`."""
    xywh = np.array(cxcywh, np.float64).reshape(-1, 4)
    xywh[:, :2] -= xywh[:, SIZE] / 2
    return xywh


def to_pixel_box(center_x: float, center_y: float, width: float, height: float, shape: tuple[int, ...]) -> Box:
    """Round a centre and a size to a `Box` of at least one pixel, clipped to an image of `shape`."""
    left = min(max(round(center_x - width / 2), 0), shape[1] - 1)
    top = min(max(round(center_y - height / 2), 0), shape[0] - 1)
    right = min(round(center_x + width / 2), shape[1])
    bottom = min(round(center_y + height / 2), shape[0])
    return left, top, max(right - left, 1), max(bottom - top, 1)


def compute_containment(cxcywh: FloatArray, points: FloatArray) -> BoolArray:
    """Return `[boxes, points]`: whether each box contains each point. Only two columns of `points` are read."""
    is_inside = np.abs(cxcywh[:, None, CENTER] - points[:, CENTER]) * 2 <= cxcywh[:, None, SIZE]
    containment: BoolArray = is_inside[..., 0] & is_inside[..., 1]
    return containment


def is_inside_any(cxcywh: FloatArray, points: FloatArray) -> BoolArray:
    """Return a mask of the `points` that lie in at least one box of `cxcywh`."""
    is_inside: BoolArray = np.logical_or.reduce(compute_containment(cxcywh, points))
    return is_inside


def assign_greedily(edges: Iterable[tuple[float, int, int]]) -> dict[int, int]:
    """Match rows to columns one to one, in ascending order of cost.

    Args:
        edges: The cost, row and column of each permitted pair.

    Returns:
        The row of each matched column.
    """
    row_by_column: dict[int, int] = {}
    matched_rows = set()
    for _, row, column in sorted(edges):
        if column not in row_by_column and row not in matched_rows:
            row_by_column[column] = row
            matched_rows.add(row)
    return row_by_column


def suppress_non_maxima(boxes: ScoredBoxes) -> ScoredBoxes:
    """Sort `boxes` by descending score, and drop each that contains, or lies under, a retained box's centre.

    Unlike IoU, this test also merges boxes of very different sizes, as the octaves of a pyramid give for one object.
    """
    boxes = boxes.select(np.argsort(-boxes.scores, kind="stable"))
    retained_indices = []
    retained_boxes: SpatialHash[list[float]] = SpatialHash()
    for index, box in enumerate(xywh_to_cxcywh(boxes.xywh).tolist()):
        x, y, width, height = box
        for other_x, other_y, other_width, other_height in retained_boxes.query(*box):
            doubled_dx = 2 * abs(other_x - x)
            doubled_dy = 2 * abs(other_y - y)
            if (doubled_dx <= other_width and doubled_dy <= other_height) or (
                doubled_dx <= width and doubled_dy <= height
            ):
                break
        else:
            retained_indices.append(index)
            retained_boxes.add(box, *box)
    return boxes.select(np.array(retained_indices, np.intp))


def compute_clearances(cxcywh: Iterable[list[float]], max_side: int) -> Iterator[float]:
    """Yield the side of the largest square around each box's centre that overlaps no earlier box, up to `max_side`."""
    earlier_boxes: SpatialHash[list[float]] = SpatialHash()
    for box in cxcywh:
        x, y = box[CENTER]
        clearances = (
            max(2 * abs(x - other_x) - width, 2 * abs(y - other_y) - height)
            for other_x, other_y, width, height in earlier_boxes.query(x, y, max_side, max_side)
        )
        yield min([max_side, *clearances])
        earlier_boxes.add(box, *box)
