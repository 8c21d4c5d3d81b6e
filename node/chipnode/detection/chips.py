"""Cropping the chip around a box. Training and detection share this code, so the levels see the same kind of chip."""

import numpy as np

from chipnode.geometry.boxes import Box, to_pixel_box
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import MAX_PIXELS, to_chip
from chipnode.imaging.windowed import Raster
from chipnode.recognition.bundle import Manifest, Modality
from chipnode.recognition.views.radar.target import Target

CHIP_MARGIN = 0.15
"""The background that a chip includes on each side of its box, as a fraction of the box. Views need some."""

DEFAULT_MIN_CHIP_SIDES: dict[Modality, int] = {"thermal": 16, "sar": 56}
"""The minimum side of a chip in pixels. A radar chip must include the object's shadow."""

_VIEW_FRACTION = 7 / 8
"""The minimum side of a radar chip, as a fraction of the view that was fitted to the objects. More adds clutter."""


def select_min_chip_side(manifest: Manifest) -> int:
    """Return the minimum chip side for a bundle that was trained on chips, whose views give the objects' size."""
    radar_views = [view for view in manifest.views.values() if isinstance(view, Target)]
    sides = [round(_VIEW_FRACTION * view.size * view.binning) for view in radar_views]
    return max([DEFAULT_MIN_CHIP_SIDES[manifest.modality], *sides])


def crop_chip(image: Raster, box: Box, min_side: float) -> ImageArray:
    """Crop the chip around a box.

    Args:
        image: The frame. NaN, infinite and masked pixels are nodata.
        box: The object, to which `CHIP_MARGIN` is added.
        min_side: The chip's minimum width and height, before it is clipped to `image`.

    Returns:
        A view of `image`; or, if the region has nodata, a copy in which that is cropped or filled in.
    """
    left, top, width, height = box
    chip_width = max(width * (1 + 2 * CHIP_MARGIN), min_side)
    chip_height = max(height * (1 + 2 * CHIP_MARGIN), min_side)
    left, top, width, height = to_pixel_box(left + width / 2, top + height / 2, chip_width, chip_height, image.shape)
    chip = image[top : top + height, left : left + width]
    if chip.dtype.kind in "fc" and not np.isfinite(np.asarray(chip)).all():
        chip = np.ma.masked_invalid(chip)
    return to_chip(chip, max(chip.size, MAX_PIXELS)) if np.ma.is_masked(chip) else np.asarray(chip)
