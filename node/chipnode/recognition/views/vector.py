"""Views that output one feature vector per chip, made of named parts such as images and contours."""

from itertools import accumulate
from math import isqrt
from typing import Literal, get_args

import cv2
import numpy as np

from chipnode.imaging.arrays import FloatArray, ImageArray
from chipnode.recognition.views.base import View

GatePart = Literal["stands out", "is isolated", "has structure"]
"""The flags of the fixed gates, strictest first. Each is 1 if the chip passes a test that rejects noise."""

ImagePart = Literal["scene", "close-up", "halo", "portrait"]
"""The names of the parts that are square images, flattened in row-major order."""

Part = Literal[GatePart, ImagePart, "profile", "outline", "size"]

IMAGE_PARTS = get_args(ImagePart)

MIN_SIDE = 4
"""The minimum chip side, in pixels, that can contain both an object and its background."""

DEFAULT_SIDE = 24
"""The default side of an image part, in pixels."""

_CROP_WIDTH_SIGMAS = 7
"""The width of a crop, in standard deviations of its object."""
_VARIANCE_MIXING = 0.3
"""The fraction of each axis's variance that moves to the other axis, which limits a crop's anisotropy."""
_OPTICS_VARIANCE = 3
"""The variance of the optical blur, in square pixels. It limits the magnification of a point target."""


class VectorView(View, frozen=True):
    """The base of views with one vector per chip, `[n, values]`. All are invariant to gain, polarity and offset."""

    @property
    def part_lengths(self) -> dict[Part, int]:
        """The number of values in each part, in order."""
        raise NotImplementedError

    @property
    def part_slices(self) -> dict[Part, slice]:
        """The column slice of each part."""
        ends = accumulate(self.part_lengths.values())
        return {
            part: slice(end - length, end) for (part, length), end in zip(self.part_lengths.items(), ends, strict=True)
        }

    def mirror_views(self, views: FloatArray) -> FloatArray:
        """Return the views that the horizontally flipped chips would have, given the chips' `views`."""
        mirrored = views.copy()
        for part, columns in self.part_slices.items():
            if part in IMAGE_PARTS:
                mirrored[:, columns] = reshape_to_square(views[:, columns])[..., ::-1].reshape(len(views), -1)
            elif part == "outline":
                x, y = (points[:, -np.arange(points.shape[1])] for points in np.hsplit(views[:, columns], 2))
                mirrored[:, columns] = np.hstack([-x, y])
        return mirrored


def reshape_to_square(images: FloatArray) -> FloatArray:
    """Reshape flattened `images` from `[..., side²]` to `[..., side, side]`."""
    return images.reshape(*images.shape[:-1], -1, isqrt(images.shape[-1]))


def compute_sampling_step(variance: FloatArray) -> FloatArray:
    """Return a crop's sampling step in x and y, in pixels, given its object's `variance`. Both are `[..., 2]`."""
    mixed_variance = (1 - _VARIANCE_MIXING) * variance + _VARIANCE_MIXING * variance[..., ::-1]
    steps: FloatArray = _CROP_WIDTH_SIGMAS * np.sqrt(mixed_variance + _OPTICS_VARIANCE) / DEFAULT_SIDE
    return steps


def downscale_image(image: ImageArray, side: int) -> ImageArray:
    """Downscale `image` so that its longer side is at most `side` pixels. A smaller image is returned as is."""
    height, width = image.shape
    scale = side / max(height, width)
    if scale >= 1:
        return image
    size = max(MIN_SIDE, round(width * scale)), max(MIN_SIDE, round(height * scale))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def warp_image(
    image: ImageArray,
    warp: FloatArray,
    size: tuple[int, int],
    border: int = cv2.BORDER_CONSTANT,
    output: ImageArray | None = None,
) -> ImageArray:
    """Resample an image by an affine transform, with bilinear interpolation.

    Args:
        image: The source image.
        warp: The inverse map `[2, 3]`: output pixel (x, y) is sampled at `warp @ (x, y, 1)`.
        size: The output's width and height.
        border: The OpenCV border mode for samples outside `image`.
        output: An array of `size` and of the dtype of `image` to write to, instead of a new one.

    Returns:
        The resampled image.
    """
    return cv2.warpAffine(image, warp, size, output, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, border)
