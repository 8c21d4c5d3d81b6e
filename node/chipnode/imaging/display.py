"""The conversion of a whole frame or scene to 8-bit grey, for previews, snapshots and drawings."""

import math

import cv2
import numpy as np

from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import amplitude, combine_bands
from chipnode.imaging.thumbnails import make_thumbnail, shrink_image, stretch_contrast, subsample
from chipnode.imaging.windowed import BLOCK_PIXELS, Raster, convert_mask_to_nan


def make_frame_thumbnail(pixels: Raster, max_side: int) -> ImageArray:
    """Return a contrast-stretched uint8 image of the whole of `pixels`, masked or not, at most `max_side` long."""
    return make_thumbnail(convert_mask_to_nan(subsample(pixels, max_side)), max_side)


def to_display_image(pixels: Raster, max_side: int) -> ImageArray:
    """Return `pixels` as a uint8 image at most `max_side` long. Only a frame that is not 8-bit grey is stretched."""
    if pixels.dtype != np.uint8 or pixels.ndim != 2:
        return make_frame_thumbnail(pixels, max_side)
    return shrink_image(np.asarray(subsample(pixels, max_side)), max_side)


def reduce_scene(pixels: Raster, max_side: int) -> ImageArray:
    """Return `pixels` as a uint8 image at most `max_side` long, by averaging one block of rows at a time."""
    height, width = pixels.shape[:2]
    factor = math.ceil(max(height, width) / max_side)
    reduced = np.empty((math.ceil(height / factor), math.ceil(width / factor)), np.float32)
    row_count = max(BLOCK_PIXELS // (width * factor), 1)
    for top in range(0, len(reduced), row_count):
        output = reduced[top : top + row_count]
        start, stop = (round(row * height / len(reduced)) for row in (top, top + len(output)))
        block = amplitude(convert_mask_to_nan(pixels[start:stop, :]))
        block = block if block.ndim == 2 else combine_bands(block)
        output[:] = cv2.resize(block, output.shape[::-1], interpolation=cv2.INTER_AREA)
    if pixels.dtype == np.uint8 and pixels.ndim == 2:
        return np.nan_to_num(reduced, copy=False).astype(np.uint8)
    sample = subsample(reduced)
    if len(values := sample[np.isfinite(sample)]):
        # The brightest of a whole scene's targets would otherwise make the rest of it black.
        low, high = np.percentile(values, (1, 99)).tolist()
        reduced = reduced.clip(low, 2 * high - low) if low < high else reduced
    return stretch_contrast(reduced)
