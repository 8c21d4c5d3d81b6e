"""Validation of whole frames against a bundle's input format, and their conversion to one linear band."""

import cv2
import numpy as np

from chipnode.imaging.arrays import BoolArray, ImageArray
from chipnode.imaging.chips import combine_bands
from chipnode.imaging.nodata import MAX_AMPLITUDE, fill_nodata, find_nodata, find_saturated_objects
from chipnode.imaging.windowed import Raster, convert_mask_to_nan
from chipnode.recognition.bundle import Manifest, Scale
from chipnode.recognition.preprocessing.cleaning import ChipFormat, to_linear
from chipnode.utils.errors import ChipnodeError

_MAX_DECIBELS = 300
"""`MAX_AMPLITUDE` in decibels."""
_MIN_DECIBEL_DEVIATION = 0.25
"""Speckle alone gives a scene in decibels a far higher standard deviation than this."""
_MAX_NEGATIVE_MEAN = 0.25
"""Values are decibels if their mean is this many standard deviations below 0. That of a standardized scene is 0."""
_SAMPLE_SIDE = 128
"""A scene's scale is checked on a grid of about this many pixels along each axis."""

_FILL_RADIUS = 2
"""The radius of the blur in `fill_nodata`."""


class FrameFormatError(ChipnodeError):
    """A frame has another band count or scale than the bundle was trained on."""


def check_frame_format(image: Raster, manifest: Manifest | ChipFormat) -> None:
    """Raise `FrameFormatError` if `image` is not in the format of `manifest`, and so would seem to be empty."""
    band_count = 1 if image.ndim == 2 else image.shape[2]
    if band_count != manifest.bands:
        raise FrameFormatError(
            f"the image has {band_count} band(s), and the bundle takes {manifest.bands}; select the polarisations "
            "that it was trained on with --band, and store I and Q as complex numbers"
        )
    if manifest.modality != "sar" or image.dtype.kind == "c" or (image.dtype.kind == "u" and manifest.scale != "db"):
        return
    row_step, column_step = (max(side // _SAMPLE_SIDE, 1) for side in image.shape[:2])
    sample = convert_mask_to_nan(image[::row_step, ::column_step]).astype(np.float64)
    sample = sample[np.abs(sample) < MAX_AMPLITUDE]
    # Either extreme, or 0, may be undeclared nodata that covers most of the scene.
    sample = sample[(sample > sample.min(initial=np.inf)) & (sample < sample.max(initial=-np.inf)) & (sample != 0)]
    if len(sample) < _SAMPLE_SIDE:
        return
    if manifest.scale != "db" and sample.mean() < -_MAX_NEGATIVE_MEAN * sample.std():
        raise FrameFormatError(
            f"the image's values are negative (mean {sample.mean():.3g}), as decibels are, and the bundle's scale is "
            f"{manifest.scale}; convert the image, or train with --scale db"
        )
    is_narrow = sample.min() > 0 and sample.std() < _MIN_DECIBEL_DEVIATION
    if manifest.scale == "db" and (is_narrow or sample.mean() > _MAX_DECIBELS):
        raise FrameFormatError(
            f"the image's values ({sample.min():.3g} to {sample.max():.3g}) cannot be decibels, and the bundle's "
            "scale is db; convert the image, or train with its --scale"
        )


def to_linear_plane(image: ImageArray, scale: Scale) -> ImageArray:
    """Convert `image`, whose values are in `scale`, to one band of finite amplitudes with its nodata filled in.

    Among raw counts, the contrast of a border of zeros would otherwise hide every object in the frame.
    """
    return split_linear_plane(image, scale)[0]


def split_linear_plane(image: ImageArray, scale: Scale) -> tuple[ImageArray, BoolArray | None]:
    """Return `to_linear_plane(image, scale)`, and a mask of its valid pixels if any is masked or not finite."""
    is_valid = None
    plane = to_linear(convert_mask_to_nan(image), scale)
    if plane.ndim == 3:
        plane = combine_bands(plane)
    if plane.dtype.kind == "f" and not -MAX_AMPLITUDE < plane.min() <= plane.max() < MAX_AMPLITUDE:
        is_valid = np.abs(plane) < MAX_AMPLITUDE
        plane = np.where(is_valid, plane, np.median(plane[is_valid]) if is_valid.any() else 0).astype(np.float32)
    if plane.dtype == np.uint8 or (is_nodata := find_nodata(plane)) is None:
        return plane, is_valid
    is_nodata &= ~find_saturated_objects(plane, is_nodata)
    return _fill_frame(plane, is_nodata) if is_nodata.any() else plane, is_valid


def _fill_frame(plane: ImageArray, is_nodata: BoolArray) -> ImageArray:
    """Apply `fill_nodata` to only the rows and columns near nodata, which are few in most frames."""
    kernel = np.ones((2 * _FILL_RADIUS + 1, 1), np.uint8)
    rows, columns = (
        np.flatnonzero(cv2.dilate(is_nodata.max(axis).astype(np.uint8)[:, None], kernel)) for axis in (1, 0)
    )
    if 2 * len(rows) * len(columns) > plane.size:
        return fill_nodata(plane, is_nodata)
    region = np.ix_(rows, columns)
    filled = plane.copy()
    filled[region] = fill_nodata(plane[region], is_nodata[region])
    return filled
