"""A radar view for objects without a stable signature, such as aircraft and ships at any heading."""

from collections.abc import Sequence

import cv2
import numpy as np

from chipnode.imaging.arrays import ImageArray
from chipnode.recognition.views.moment_crops import WORKING_SIDE, CropConfig, MomentCropView, PreparedChip
from chipnode.recognition.views.vector import Part, downscale_image

_BLUR_SIGMA = 0.7
"""The sigma of the despeckling blur, in pixels."""

_CLIP_QUANTILE = 0.999
"""The quantile at which glints are clipped."""

_MIN_CONTRAST = 2.5
"""The minimum ratio of an object's peak to the median, after smoothing. Speckle stays below it."""

_BODY_CROP = CropConfig(0.02, 0.1)
"""The crop's parameters. Its thresholds are low, as most of an object is much fainter than its glints."""

_EPSILON = 1e-30


class Overview(MomentCropView, frozen=True):
    """A view of a radar chip's despeckled amplitude: the resized chip, and a crop of its object."""

    @property
    def crop_configs(self) -> dict[Part, CropConfig]:
        return {"close-up": _BODY_CROP}

    def prepare_chips(self, chips: Sequence[ImageArray]) -> list[PreparedChip]:
        return [self._prepare_chip(chip) for chip in chips]

    @staticmethod
    def _prepare_chip(chip: ImageArray) -> PreparedChip:
        image: ImageArray = np.fmax(chip, 0, dtype=np.float32)
        image = cv2.GaussianBlur(downscale_image(image / max(image.max(), _EPSILON), WORKING_SIDE), (0, 0), _BLUR_SIGMA)
        sorted_values = np.sort(image, None)
        median = sorted_values[len(sorted_values) // 2]
        clip_level = sorted_values[int(len(sorted_values) * _CLIP_QUANTILE)]
        is_speckle = bool(sorted_values[-1] <= _MIN_CONTRAST * median)
        return PreparedChip(
            np.minimum(image, clip_level) / max(clip_level, _EPSILON), not is_speckle, noise=float(is_speckle)
        )
