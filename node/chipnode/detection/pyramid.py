"""The image pyramid that the prescreener and the discriminator share."""

import cv2
import numpy as np

from chipnode.imaging.arrays import BoolArray, ImageArray

CONTEXT_OCTAVES = 2
"""An object's background is sampled this many octaves above its own."""

EPSILON = 1e-20
"""Added to denominators, so that ratios are defined in a blank image."""


class ImagePyramid:
    """A float32 image pyramid: full size at octave 0, and halved at each further octave.

    Args:
        plane: One band of finite values.
        last_octave: The highest octave in which objects are searched.
        is_valid: The pixels that are not filled-in nodata, or `None` for all.
    """

    def __init__(self, plane: ImageArray, last_octave: int, is_valid: BoolArray | None = None) -> None:
        self._is_valid = is_valid
        self.images: list[ImageArray] = [plane.astype(np.float32)]
        self.blurred_images: list[ImageArray] = []
        """Each octave's image, blurred by about a pixel."""
        for _ in range(last_octave + CONTEXT_OCTAVES):
            self.blurred_images.append(cv2.GaussianBlur(self.images[-1], (3, 3), 0))
            height, width = self.images[-1].shape
            self.images.append(cv2.resize(self.blurred_images[-1], ((width + 1) // 2, (height + 1) // 2)))
        self.pixel_sizes = np.array(
            [(plane.shape[1] / image.shape[1], len(plane) / len(image)) for image in self.images]
        )
        """The width and height of each octave's pixels, in pixels of octave 0."""
        self._residuals: dict[int, tuple[ImageArray, ImageArray]] = {}

    def compute_weights(self, octave: int) -> ImageArray | None:
        """Return the valid fraction of each pixel of `octave`, or `None` if all pixels are valid."""
        if self._is_valid is None:
            return None
        size = self.images[octave].shape[::-1]
        return cv2.resize(self._is_valid.astype(np.float32), size, interpolation=cv2.INTER_AREA)

    def get_residuals(self, octave: int) -> tuple[ImageArray, ImageArray]:
        """Return each pixel's absolute difference from its background, and that map `CONTEXT_OCTAVES` higher."""
        if octave not in self._residuals:
            blurred = self.blurred_images[octave]
            background = self.images[octave + CONTEXT_OCTAVES]
            residual = cv2.absdiff(blurred, cv2.resize(background, blurred.shape[::-1]))
            # In OpenCV, two reductions by 2 are much faster than one by 4.
            half_size_residual = cv2.resize(residual, self.images[octave + 1].shape[::-1])
            self._residuals[octave] = residual, cv2.resize(half_size_residual, background.shape[::-1])
        return self._residuals[octave]
