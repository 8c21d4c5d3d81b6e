"""A thermal view without segmentation, which makes it fast and robust to clutter."""

from collections.abc import Sequence

import cv2

from chipnode.imaging.arrays import ImageArray
from chipnode.recognition.views.moment_crops import WORKING_SIDE, CropConfig, MomentCropView, PreparedChip
from chipnode.recognition.views.thermal.bad_pixels import repair_bad_pixels
from chipnode.recognition.views.thermal.segmentation import is_low_contrast
from chipnode.recognition.views.vector import Part, downscale_image

_CORE_CROP = CropConfig(0.35, 0.65, zoom=1.15)
"""The crop around an object's highest-contrast region, which is its most stable part."""
_HALO_CROP = CropConfig(0.15, 0.4)
"""The crop that also includes low-contrast parts, such as wings and rotors."""

_LAG = 3
"""The lag, in pixels, of the structure test. A scene's variogram increases with lag, and white noise's does not."""

_MIN_VARIOGRAM_INCREASE = 0.35
"""The minimum relative increase of the variogram from lag 1 to `_LAG` in a chip with structure."""
_SAMPLING_ERROR_WEIGHT = 5
"""This value, divided by the square root of the pixel count, is added to the minimum increase."""
_BAD_PIXEL_WEIGHT = 20
"""This multiple of the bad pixel fraction is added to the minimum increase, as clusters remain after repair."""

_BAD_PIXEL_NOISE = 8
"""This multiple of the bad pixel fraction counts as noise, as an unrepaired cluster resembles a small object."""


class Thumbnail(MomentCropView, frozen=True):
    """A view of a thermal chip with its bad pixels repaired: the resized chip, and crops of its object."""

    halo: bool = True
    """Whether to add a second crop that includes the object's low-contrast parts."""

    @property
    def crop_configs(self) -> dict[Part, CropConfig]:
        return {"close-up": _CORE_CROP, "halo": _HALO_CROP} if self.halo else {"close-up": _CORE_CROP}

    def prepare_chips(self, chips: Sequence[ImageArray]) -> list[PreparedChip]:
        # Downscaling first would blur bad pixels and make them undetectable.
        return [
            _prepare_chip(chip, repaired, bad_fraction)
            for chip, (repaired, bad_fraction) in zip(chips, repair_bad_pixels(chips), strict=True)
        ]


def _prepare_chip(chip: ImageArray, repaired: ImageArray, bad_fraction: float) -> PreparedChip:
    image = downscale_image(repaired, WORKING_SIDE)
    low, high, _, _ = cv2.minMaxLoc(image)
    image = cv2.normalize(image, image, 0, 1, cv2.NORM_MINMAX)
    if is_low_contrast(chip, low, high):
        return PreparedChip(image, False, 1.0)
    min_increase = _MIN_VARIOGRAM_INCREASE + _SAMPLING_ERROR_WEIGHT / image.size**0.5 + _BAD_PIXEL_WEIGHT * bad_fraction
    return PreparedChip(
        image,
        _compute_variogram(image, _LAG) > _compute_variogram(image, 1) * (1 + min_increase),
        _BAD_PIXEL_NOISE * bad_fraction,
    )


def _compute_variogram(image: ImageArray, lag: int) -> float:
    """Return the squared difference of pixels `lag` columns apart, per column. A level horizon has no effect."""
    return cv2.norm(image[:, lag:], image[:, :-lag], cv2.NORM_L2SQR) / (int(image.shape[1]) - lag)
