"""Translation- and scale-invariant views of a segmented thermal object."""

from collections.abc import Sequence
from typing import Annotated

import cv2
import numpy as np
from msgspec import Meta

from chipnode.imaging.arrays import FloatArray, ImageArray, unstack_chips
from chipnode.recognition.views.base import SideLength
from chipnode.recognition.views.thermal.segmentation import Segmentation, segment_target
from chipnode.recognition.views.vector import DEFAULT_SIDE, Part, VectorView, compute_sampling_step, warp_image

SALIENCY_INDEX = slice(0, 1)
"""The column of a segmented view's salience flag: 1 for a salient object, or 0 for possible noise."""
DESCRIPTOR_SLICE = slice(1, None)

CONTOUR_POINT_COUNT = 128
"""The number of points sampled along a contour."""

_PROFILE_ROWS = 128
"""The number of samples per column of a profile."""

_CONTRAST_RANGE = (-0.5, 1.5)
"""The clipping range of a portrait's contrast, so that an exhaust or a cold patch does not dominate the shape."""

_ALIASING_STEP = 1.2
"""The sampling step, in pixels, above which a portrait is blurred to prevent aliasing."""
_BLUR_PER_STEP = 0.4
"""The sigma of the anti-aliasing blur, as a multiple of the sampling step."""

_CONTOUR_MASK_SIDE = 64
"""A small silhouette is upscaled to about this many pixels, to smooth its contour."""
_CONTOUR_THRESHOLD = 100
"""The threshold, out of 255, that binarizes the upscaled silhouette."""


class SegmentedView(VectorView, frozen=True):
    """The base of views of a segmented object: a salience flag, then a descriptor. All are 0 without an object."""

    threshold: Annotated[float, Meta(gt=0, lt=1)] | None = None
    """The segmentation threshold, as a fraction of the object's contrast. `None` selects Otsu's threshold."""

    def __call__(self, stack: ImageArray) -> FloatArray:
        return self.compute_batch([stack])

    def compute_batch(self, stacks: Sequence[ImageArray]) -> FloatArray:
        chips = unstack_chips(stacks)
        views = np.zeros((len(chips), sum(self.part_lengths.values())), np.float32)
        for row, chip in enumerate(chips):
            if target := segment_target(chip, self.threshold):
                views[row, SALIENCY_INDEX] = target.is_salient
                views[row, DESCRIPTOR_SLICE] = self.compute_descriptor(target)
        return views

    def compute_descriptor(self, target: Segmentation) -> FloatArray:
        """Return the feature vector of `target`, without the salience flag."""
        raise NotImplementedError


class Profile(SegmentedView, frozen=True):
    """A view of the silhouette's column heights, after aligning its principal axis and resampling to `length`."""

    length: SideLength = 640
    """The number of columns in the profile."""

    @property
    def part_lengths(self) -> dict[Part, int]:
        return {"stands out": 1, "profile": self.length}

    def compute_descriptor(self, target: Segmentation) -> FloatArray:
        """Return the heights of `target` divided by the square root of its area, with the larger end first."""
        moments = cv2.moments(target.silhouette, binaryImage=True)
        tilt = np.arctan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"]) / 2
        axes = np.array([[np.cos(tilt), -np.sin(tilt)], [np.sin(tilt), np.cos(tilt)]])
        aligned_contour = _find_longest_contour(target.silhouette) @ axes
        start = aligned_contour.min(axis=0) - 0.5
        extent = np.ptp(aligned_contour, axis=0) + 1
        step = extent / (self.length, _PROFILE_ROWS)
        warp = np.column_stack([axes * step, axes @ (start + step / 2)])
        aligned_mask = warp_image(target.silhouette.astype(np.float32), warp, (self.length, _PROFILE_ROWS))
        heights: FloatArray = aligned_mask.mean(axis=0) * extent[1] / moments["m00"] ** 0.5
        return heights if heights @ np.linspace(-1, 1, self.length) <= 0 else heights[::-1]


class Portrait(SegmentedView, frozen=True):
    """A view with a crop of the object, then the x and the y coordinates of points on its contour.

    Both descriptors are in one view because segmentation costs more than computing them.
    """

    @property
    def part_lengths(self) -> dict[Part, int]:
        return {"stands out": 1, "portrait": DEFAULT_SIDE * DEFAULT_SIDE, "outline": 2 * CONTOUR_POINT_COUNT}

    def compute_descriptor(self, target: Segmentation) -> FloatArray:
        contour = self._sample_contour(target.silhouette)
        return np.concatenate([self._crop_object(target).ravel(), contour.real, contour.imag])

    def _crop_object(self, target: Segmentation) -> FloatArray:
        """Resample the contrast of `target` around its centroid, at a scale given by its second moments."""
        contrast = target.contrast.clip(*_CONTRAST_RANGE)
        moments = cv2.moments(contrast.clip(0, _CONTRAST_RANGE[1]) * target.silhouette)
        mass = moments["m00"]
        step_x, step_y = compute_sampling_step(np.array([moments["mu20"] / mass, moments["mu02"] / mass])).tolist()
        if max(step_x, step_y) > _ALIASING_STEP:
            contrast = cv2.GaussianBlur(
                contrast, (0, 0), _BLUR_PER_STEP * step_x, sigmaY=_BLUR_PER_STEP * step_y, borderType=0
            )
        half_side = (DEFAULT_SIDE - 1) / 2
        left = moments["m10"] / mass - half_side * step_x
        top = moments["m01"] / mass - half_side * step_y
        return warp_image(contrast, np.array([[step_x, 0, left], [0, step_y, top]]), (DEFAULT_SIDE, DEFAULT_SIDE))

    def _sample_contour(self, silhouette: ImageArray) -> ImageArray:
        """Return equidistant contour points as complex numbers, with zero mean and unit mean square."""
        left, top, width, height = cv2.boundingRect(silhouette)
        mask = cv2.copyMakeBorder(silhouette[top : top + height, left : left + width] * 255, 1, 1, 1, 1, 0)
        if (zoom := _CONTOUR_MASK_SIDE // max(width, height)) > 1:
            mask = cv2.threshold(cv2.resize(mask, None, fx=zoom, fy=zoom), _CONTOUR_THRESHOLD, 1, cv2.THRESH_BINARY)[1]
        contour = _find_longest_contour(mask).astype(np.float32).view(np.complex64).ravel()
        # Starting at the point farthest from the centroid makes the order invariant to rotation.
        start = np.abs(contour - contour.sum() / len(contour)).argmax()
        # Smooth the contour with a five-point moving average.
        closed_contour: ImageArray = contour.take(np.arange(start - 2, start + len(contour) + 3), mode="wrap")
        closed_contour = np.convolve(closed_contour, [0.2] * 5, "valid")
        arc_lengths = np.concatenate([[0], np.abs(closed_contour[1:] - closed_contour[:-1]).cumsum()])
        points: ImageArray = np.interp(
            np.arange(CONTOUR_POINT_COUNT) * (arc_lengths[-1] / CONTOUR_POINT_COUNT), arc_lengths, closed_contour
        )
        points -= points.sum() / CONTOUR_POINT_COUNT
        points /= (np.vdot(points, points).real / CONTOUR_POINT_COUNT + 1e-12) ** 0.5
        return points


def _find_longest_contour(mask: ImageArray) -> ImageArray:
    """Return the x and y coordinates, `[m, 2]`, of the longest external contour in `mask`."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return max(contours, key=len).reshape(-1, 2)
