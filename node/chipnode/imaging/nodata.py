"""Detection and removal of no-data pixels: padding margins, dead or stuck pixels, and masked pixels."""

import math
from collections.abc import Iterable
from itertools import combinations

import cv2
import numpy as np

from chipnode.imaging.arrays import BoolArray, ImageArray, get_min_max

FULL_SCALE = (1 << 14) - 1
"""The maximum count of a 14-bit sensor. A chip's maximum may be a no-data value if it is at least this."""

MAX_AMPLITUDE = 1e15
"""A larger magnitude in a frame is nodata, such as the float32 minimum in GIS files. Its square might overflow."""

_MAX_COUNT = (1 << 16) - 1
"""The maximum count of a 16-bit sensor. A higher value cannot be a saturated object."""

_MIN_CONSTANT_RUN = 6
"""The minimum run of equal pixels from a corner that indicates a margin. Speckle has one in 1 chip of 500."""

_MIN_SIDE = 4
"""The minimum height and width that must remain after a margin is cropped."""

_MIN_STEP_FRACTION = 0.015
"""The minimum step at a margin's edge, as a fraction of the scene's range. Uniform sky has a smaller step."""

_MIN_STEP_COUNTS = 4
"""The minimum step at a margin's edge in an integer-valued image. Rounding cannot produce this many counts."""

_MIN_EDGE_FRACTION = 0.75
"""The fraction of a margin's edge that must have the step. An object touches its box at only a few points."""

_MIN_EDGE_SHARPNESS = 0.8
"""The minimum ratio of the first to the second layer of scene pixels, both relative to the margin's value.

A linear gradient has a ratio of 0.5.
"""

_MAX_NEAR_VALUE_FRACTION = 0.12
"""A value is not a margin if over this fraction of the differing samples are within `_MIN_STEP_COUNTS` of it."""

_MIN_SCENE_FRACTION = 0.4
"""The minimum fraction of a chip inside a slanted margin. A square rotated by 45° fills half of its box."""

_MIN_GAP_RATIO = 4
"""The minimum distance from the scene to a no-data value, in scene ranges. Optical blur leaves no such gap."""

_SOLID_SILHOUETTE_FRACTION = 0.9
"""A solid silhouette fills this fraction of its box, and this fraction of its interior has a single value."""

_SPARSE_SILHOUETTE_FRACTION = 0.5
"""The single-valued fraction of any other silhouette. It is low because resizing interpolates across gaps."""

_SILHOUETTE_VALUES = (0, 1, 255, 65535)
"""The foreground values of binary masks."""

_INTERPOLATION_WIDTH = 3
"""The distance in pixels from a slanted edge within which interpolation may have mixed scene and margin."""

_KERNEL_3X3 = np.ones((3, 3), np.uint8)


def screen_for_margins(runs: ImageArray) -> BoolArray:
    """Flag the corner runs that may belong to a margin.

    A run is flagged if it is constant and few other samples are near its value, as they would be in uniform sky or a
    dark field. A constant chip is flagged too.

    Args:
        runs: Pixels sampled along the edges from each corner, `[n, runs, length]`.

    Returns:
        A mask `[n, runs]`.
    """
    is_constant: BoolArray = np.logical_and.reduce(runs[..., 1:_MIN_CONSTANT_RUN] == runs[..., :1], 2)
    if np.count_nonzero(is_constant):
        with np.errstate(over="ignore", invalid="ignore"):
            samples = runs.reshape(len(runs), -1)[is_constant.nonzero()[0]]
            differences = np.abs(np.subtract(samples, runs[is_constant][:, :1], dtype=np.float32))
        is_near = (differences > 0) & (differences < _MIN_STEP_COUNTS) & (differences == np.rint(differences))
        is_constant[is_constant.copy()] = is_near.sum(axis=1) <= _MAX_NEAR_VALUE_FRACTION * (differences > 0).sum(
            axis=1
        )
    return is_constant


def find_margin(image: ImageArray, values: Iterable[float]) -> BoolArray | None:
    """Find a constant margin caused by padding, rotation or the sensor's edge.

    Args:
        image: A single-band chip.
        values: Candidate margin values, tested in order. NaN is allowed.

    Returns:
        A mask of the margin's pixels, or `None` if there is no margin.
    """
    for value in values:
        scene_mask = (~np.isnan(image) if math.isnan(value) else image != image.dtype.type(value)).view(np.uint8)
        left, top, width, height = cv2.boundingRect(scene_mask)
        low, high = get_min_max(image)
        touched_side_count = (left == 0) + (top == 0) + (left + width == image.shape[1]) + (top + height == len(image))
        may_be_straight = width * height < image.size
        may_be_slanted = touched_side_count >= 3 and not low < value < high
        if not (may_be_straight or may_be_slanted) or min(width, height) < _MIN_SIDE:
            continue
        if _is_silhouette(image, low if high == value else high, scene_mask, width * height):
            continue
        if may_be_straight:
            interior_mask = np.zeros_like(scene_mask)
            interior_mask[top : top + height, left : left + width] = 1
            if _has_step_edge(image, value, interior_mask):
                return ~interior_mask.view(np.bool_)
        if may_be_slanted and (margin := _find_slanted_margin(image, value, scene_mask)) is not None:
            return margin
    return None


def _find_slanted_margin(image: ImageArray, value: float, scene_mask: ImageArray) -> BoolArray | None:
    """Return the mask outside the scene's convex hull if it is a margin, as in a rotated or geocoded image."""
    contours, _ = cv2.findContours(scene_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    hull = cv2.fillConvexPoly(np.zeros_like(scene_mask), cv2.convexHull(np.concatenate(contours)), 1)
    area = cv2.countNonZero(hull)
    if not _MIN_SCENE_FRACTION * image.size <= area <= image.size - _MIN_SIDE**2:
        return None
    core_mask = cv2.erode(hull, _KERNEL_3X3, iterations=_INTERPOLATION_WIDTH, borderValue=0).view(
        np.bool_
    ) & np.isfinite(image)
    if not core_mask.any() or not _has_step_edge(image, value, cv2.erode(hull, _KERNEL_3X3)):
        return None
    # A pixel that was interpolated with the margin is outside the core's value range.
    low, high = get_min_max(image[core_mask])
    margin: BoolArray = ~(hull.view(np.bool_) & (image >= low) & (image <= high))
    return margin


def _has_step_edge(image: ImageArray, value: float, interior_mask: ImageArray) -> bool:
    """Return `True` if the boundary pixels of `interior_mask` differ sharply from the margin's `value`."""
    eroded = cv2.erode(interior_mask, _KERNEL_3X3)
    layers = interior_mask > eroded, eroded > cv2.erode(eroded, _KERNEL_3X3)
    edge, inner_edge = (image[layer].astype(np.float64) for layer in layers)
    if not len(inner_edge):
        return False
    if not np.isfinite(value):
        return bool(np.isfinite(edge).mean() > _MIN_EDGE_FRACTION)
    low, high, _, _ = cv2.minMaxLoc(image, interior_mask)
    min_step = max(
        _MIN_STEP_FRACTION * (high - low),
        _MIN_STEP_COUNTS - 1 if (edge == edge.round()).all() and high - low > 1 else 0,
    )
    steps = np.abs(edge - value)
    if np.count_nonzero(steps > min_step) <= _MIN_EDGE_FRACTION * len(steps):
        return False
    return bool(steps.mean() > _MIN_EDGE_SHARPNESS * np.abs(inner_edge - value).mean())


def _is_silhouette(image: ImageArray, value: float, scene_mask: ImageArray, box_area: int) -> bool:
    """Return `True` if `scene_mask` is a shape of constant `value`. Grey sky that fills its box is excluded."""
    area = cv2.countNonZero(scene_mask)
    eroded_area = cv2.countNonZero(cv2.erode(scene_mask, _KERNEL_3X3, borderValue=0))
    match_count = np.count_nonzero(image == value)
    fills_box = area >= _SOLID_SILHOUETTE_FRACTION * box_area
    if value in _SILHOUETTE_VALUES or 2 * area < image.size:
        return bool(
            match_count >= (_SOLID_SILHOUETTE_FRACTION if fills_box else _SPARSE_SILHOUETTE_FRACTION) * eroded_area
        )
    return bool(match_count >= eroded_area and not fills_box)


def find_nodata(image: ImageArray) -> BoolArray | None:
    """Find pixels with a sentinel value far outside the scene's range, such as 0, full scale or -9999.

    Args:
        image: A single-band chip or frame.

    Returns:
        A mask of those pixels, or `None` if there are none.
    """
    low, high = get_min_max(image)
    if not math.isfinite(high - low):
        return None
    candidates = [low] * (low <= 0) + [high] * (high >= FULL_SCALE)
    # Test the pair first: if dead and stuck pixels both occur, each value masks the other's gap.
    for values in (*combinations(candidates, 2), *combinations(candidates, 1)):
        nodata_mask: BoolArray = (image == values[0]) | (image == values[-1])
        scene_min, scene_max, _, _ = cv2.minMaxLoc(image, (~nodata_mask).view(np.uint8))
        gap = min(max(scene_min - value, value - scene_max) for value in values)
        if 0 < _MIN_GAP_RATIO * (scene_max - scene_min) < gap and 2 * np.count_nonzero(nodata_mask) < nodata_mask.size:
            return nodata_mask
    return None


def find_saturated_objects(image: ImageArray, nodata_mask: BoolArray) -> BoolArray:
    """Find the pixels at 0 or full scale that belong to an object, and not to a defect or a margin.

    An object contains a 3×3 block, for which defective pixels, rows and columns are too thin. A margin contains one
    too, but it reaches at least two sides of the image.

    Args:
        image: A single-band chip or frame.
        nodata_mask: Its pixels with a sentinel value, as from `find_nodata`.

    Returns:
        A subset of `nodata_mask`.
    """
    is_extreme: BoolArray = nodata_mask & (image >= 0) & (image <= _MAX_COUNT)
    cores = cv2.erode(is_extreme.view(np.uint8), _KERNEL_3X3, borderValue=0)
    if not cv2.countNonZero(cores):
        return np.zeros_like(is_extreme)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(cv2.dilate(cores, _KERNEL_3X3))
    top_left = statistics[:, :2]
    bottom_right = top_left + statistics[:, 2:4]
    is_object = (top_left == 0).sum(axis=1) + (bottom_right == is_extreme.shape[::-1]).sum(axis=1) < 2
    is_object[0] = False
    object_mask = is_object.view(np.uint8).take(np.asarray(labels, np.intp))
    # The second dilation restores the tips that the erosion removed from a rounded outline.
    return cv2.dilate(object_mask, _KERNEL_3X3).view(np.bool_) & is_extreme


def remove_masked_pixels(chip: ImageArray, mask: BoolArray) -> ImageArray:
    """Crop or fill the pixels that a file or a caller has masked.

    Args:
        chip: The unmasked data.
        mask: `[h, w]`, `True` for masked pixels.

    Returns:
        The cleaned chip, or zeros if all pixels are masked. An 8-bit cutout that is surrounded by transparency is
        returned unchanged, as the transparent area is its background.
    """
    if mask.all():
        return np.zeros_like(chip)
    left, top, width, height = cv2.boundingRect((~mask).view(np.uint8))
    is_surrounded = min(left, top, mask.shape[1] - left - width, len(mask) - top - height) > 0
    is_cutout = chip.dtype == np.uint8 and is_surrounded and mask[top : top + height, left : left + width].any()
    return chip if is_cutout else remove_nodata(chip, mask)


def remove_nodata(chip: ImageArray, nodata_mask: BoolArray) -> ImageArray:
    """Crop `chip` to the bounding box of its valid pixels, and fill the pixels of `nodata_mask` that remain."""
    left, top, width, height = cv2.boundingRect((~nodata_mask).view(np.uint8))
    chip, nodata_mask = (array[top : top + height, left : left + width] for array in (chip, nodata_mask))
    return fill_nodata(chip, nodata_mask) if nodata_mask.any() else chip


def fill_nodata(image: ImageArray, nodata_mask: BoolArray) -> ImageArray:
    """Return a copy of `image` with the pixels of `nodata_mask` filled from their nearest valid neighbours."""
    _, nearest_labels = cv2.distanceTransformWithLabels(
        nodata_mask.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    filled: ImageArray = image[~nodata_mask][nearest_labels.astype(np.intp) - 1]
    if filled.dtype in (np.uint8, np.uint16, np.float32):
        filled[nodata_mask] = cv2.blur(filled, (5, 5))[nodata_mask]
    return filled
