"""Object crops that are normalized by image moments, without segmentation. Most steps are vectorized per batch."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress
from typing import Annotated, NamedTuple

import cv2
import numpy as np
from msgspec import Meta

from chipnode.imaging.arrays import BoolArray, FloatArray, ImageArray, unstack_chips
from chipnode.recognition.views.vector import (
    DEFAULT_SIDE,
    MIN_SIDE,
    Part,
    VectorView,
    compute_sampling_step,
    warp_image,
)

WORKING_SIDE = 96
"""The maximum side of a prepared chip, in pixels. Downscaling to it bounds the cost of later steps."""

_CENTRE_SIGMA = 0.25
"""The sigma of the Gaussian centre weighting, as a fraction of the side. A chip is centred on its object."""

_MIN_PEAK_CONTRAST = 1e-3
"""The minimum peak contrast of an object, as a fraction of the chip's range. Less is rounding error."""

_MIN_PEAK_TO_CLUTTER = 3.5
"""The minimum ratio of an isolated object's peak to the clutter on the chip's border. Noise rarely reaches it."""


class PreparedChip(NamedTuple):
    """A normalized chip from which the crops are sampled."""

    image: ImageArray
    """The chip as float32 in [0, 1], with sides of at most `WORKING_SIDE` pixels."""
    has_structure: bool
    """Whether the chip is distinguishable from white noise."""
    noise: float
    """Noise that resampling removes, as a fraction of the object's peak. It is added to the clutter."""


class CropConfig(NamedTuple):
    """The parameters of one crop.

    A pixel's weight in the moments rises linearly from 0 at `low` to 1 at `high`, both fractions of the peak contrast.
    `zoom` magnifies the object.
    """

    low: float
    high: float
    zoom: float = 1.0


_EMPTY_CHIP = PreparedChip(np.zeros((MIN_SIDE, MIN_SIDE), np.float32), False, 1.0)


class MomentCropView(VectorView, frozen=True):
    """The base of views with a resized chip and crops of its object, scaled to a background of 0 and a peak near 1.

    Each vector starts with two gate flags and the object's size: the logarithms of its radius of gyration and of the
    square root of its area, in chip pixels.
    """

    size: Annotated[int, Meta(ge=12, le=64)] = DEFAULT_SIDE
    """The side of each output image, in pixels."""
    zoom: Annotated[float, Meta(ge=0.25, le=4)] = 1.0
    """The magnification of the crops. Above 1, the object fills more of each crop."""

    def prepare_chips(self, chips: Sequence[ImageArray]) -> list[PreparedChip]:
        """Denoise, downscale and normalize each of `chips`, whose sides are at least `MIN_SIDE` pixels."""
        raise NotImplementedError

    @property
    def crop_configs(self) -> dict[Part, CropConfig]:
        """The parameters of each crop, by part name. The first also determines the object's measured size."""
        raise NotImplementedError

    @property
    def part_lengths(self) -> dict[Part, int]:
        image_parts: list[Part] = ["scene", *self.crop_configs]
        return {"is isolated": 1, "has structure": 1, "size": 2, **dict.fromkeys(image_parts, self.size**2)}

    def __call__(self, stack: ImageArray) -> FloatArray:
        return self.compute_batch([stack])

    def compute_batch(self, stacks: Sequence[ImageArray]) -> FloatArray:
        chips = unstack_chips(stacks)
        image_sizes = _get_image_sizes(chips)
        is_usable = (image_sizes.min(axis=1) >= MIN_SIDE).tolist()
        prepared = iter(self.prepare_chips([*compress(chips, is_usable)]))
        images, has_structure, noise = zip(
            *[next(prepared) if usable else _EMPTY_CHIP for usable in is_usable], strict=True
        )
        grid = _get_grid(self.size)
        scenes = grid.resize_images(images)
        polarity = grid.estimate_polarity(scenes)
        scenes = grid.normalize_peaks(scenes, polarity)
        moments = grid.compute_moments(scenes, self.crop_configs.values())
        prepared_sizes = _get_image_sizes(images)
        crops = [
            grid.normalize_peaks(
                grid.crop_objects(images, prepared_sizes, centre, variance, self.zoom * config.zoom), polarity
            )
            for config, (_, centre, variance) in zip(self.crop_configs.values(), moments, strict=True)
        ]
        area, _, variance = moments[0]
        size = np.log1p([(variance * np.square(image_sizes)).sum(axis=1), area * image_sizes.prod(axis=1)]) / 2
        gate_flags = np.array([grid.is_isolated(scenes, noise), has_structure], np.float32)
        return np.hstack([gate_flags.T, size.T, scenes, *crops])


def _get_image_sizes(images: Sequence[ImageArray]) -> FloatArray:
    return np.array([[image.shape[axis] for image in images] for axis in (1, 0)], np.float32).T


class _CropGrid:
    """Operations on a batch of square images, each flattened to a row: `[n, side²]`."""

    def __init__(self, side: int) -> None:
        self.side = side
        y, x = (np.indices((side, side), np.float32).reshape(2, -1) + 0.5) / side - 0.5
        self.centre_weights = np.exp(-(x * x + y * y) / (2 * _CENTRE_SIGMA**2))
        self.wide_weights = np.sqrt(self.centre_weights)
        self.moment_terms = np.array([np.ones_like(x), x, y, x * x, y * y])
        self.border = np.flatnonzero(np.pad(np.zeros((side - 2,) * 2), 1, constant_values=1))

    def resize_images(self, images: Sequence[ImageArray]) -> FloatArray:
        """Resize each of `images` to the grid and subtract its background."""
        size = 2 * self.side, 2 * self.side
        oversampled = np.empty((len(images), *size), np.float32)
        for image, output in zip(images, oversampled, strict=True):
            cv2.resize(image, size, output)
        return self._compute_contrast(oversampled)

    def crop_objects(
        self,
        images: Sequence[ImageArray],
        image_sizes: FloatArray,
        centre: FloatArray,
        variance: FloatArray,
        zoom: float,
    ) -> FloatArray:
        """Sample the region of each image given by its object's `centre` and `variance`, minus the background."""
        warps = np.zeros((len(images), 2, 3))
        oversampled_side = 2 * self.side
        warps[:, (0, 1), (0, 1)] = steps = compute_sampling_step(variance * np.square(image_sizes)) * (
            DEFAULT_SIDE / oversampled_side / zoom
        )
        warps[..., 2] = (centre + 0.5) * image_sizes - 0.5 - steps * ((oversampled_side - 1) / 2)
        size = oversampled_side, oversampled_side
        oversampled = np.empty((len(images), *size), np.float32)
        for image, warp, output in zip(images, warps, oversampled, strict=True):
            warp_image(image, warp, size, cv2.BORDER_REPLICATE, output)
        return self._compute_contrast(oversampled)

    def estimate_polarity(self, contrast: FloatArray) -> FloatArray:
        """Return `[n, 1]`: 1 for an object that is brighter than its background, otherwise −1."""
        signed_energy = contrast * np.abs(contrast)
        weighted_energy = np.vecdot(signed_energy, np.square(self.centre_weights))
        polarity: FloatArray = np.copysign(1, weighted_energy)
        return polarity[:, None]

    def normalize_peaks(self, contrast: FloatArray, polarity: FloatArray) -> FloatArray:
        """Scale `contrast` in place, so that the object's centre-weighted peak is 1."""
        contrast *= polarity
        contrast /= _compute_peaks(contrast * self.wide_weights)
        return contrast

    def compute_moments(
        self, scenes: FloatArray, configs: Iterable[CropConfig]
    ) -> list[tuple[FloatArray, FloatArray, FloatArray]]:
        """Return, for each of `configs`, the objects' areas `[n]`, and offsets from the centre and variances `[n, 2]`.

        All are relative to the chip size.
        """
        contrast = scenes * self.centre_weights
        contrast /= _compute_peaks(contrast)
        results = []
        for config in configs:
            mass = contrast.clip(config.low, config.high)
            mass -= config.low
            mass += 1e-9
            # A separate product per chip makes the rounding independent of the batch.
            moments = np.matvec(self.moment_terms, mass)
            area = moments[:, 0] / ((config.high - config.low) * self.side**2)
            moments /= moments[:, :1]
            centre = moments[:, 1:3]
            results.append((area, centre, np.maximum(moments[:, 3:] - np.square(centre), 0)))
        return results

    def is_isolated(self, scenes: FloatArray, noise: Sequence[float]) -> BoolArray:
        """Return a mask of the objects whose peak exceeds the border clutter. A 2×2 mean denoises the peak."""
        weighted = scenes * self.wide_weights
        row_sums = weighted[:, self.side :] + weighted[:, : -self.side]
        block_sums = row_sums[:, 1:] + row_sums[:, :-1]
        block_sums[:, self.side - 1 :: self.side] = -np.inf  # These blocks would span both ends of a row.
        clutter = np.abs(scenes.take(self.border, axis=1)).sum(axis=1) / len(self.border)
        is_isolated: BoolArray = block_sums.max(axis=1) / 4 > _MIN_PEAK_TO_CLUTTER * (clutter + noise)
        return is_isolated

    def _compute_contrast(self, oversampled: FloatArray) -> FloatArray:
        """Downsample `oversampled` by 2 to limit aliasing, and subtract each image's border median."""
        downsampled: ImageArray = cv2.resize(
            oversampled.reshape(-1, 2 * self.side), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA
        )
        images: FloatArray = downsampled.reshape(len(oversampled), -1)
        border = np.sort(images.take(self.border, axis=1))
        middle = len(self.border) // 2
        images -= (border[:, middle - 1, None] + border[:, middle, None]) / 2
        return images


_get_grid = cache(_CropGrid)


def _compute_peaks(images: FloatArray) -> FloatArray:
    peaks: FloatArray = images.max(axis=1, keepdims=True, initial=_MIN_PEAK_CONTRAST)
    return peaks
