"""Data augmentation, which makes a level invariant to changes that preserve the class.

Most augmentations transform the chip, before its view is computed. A radar view centres its target, which would undo a
shift, so `shifted`, `turned` and `mirrored` transform the view, as `rotated` does if the view is an image.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from sklearn.metrics import confusion_matrix
from sklearn.preprocessing import normalize

from chipnode.imaging.arrays import FloatArray, ImageArray, IndexArray
from chipnode.imaging.chips import amplitude, to_single_band
from chipnode.recognition.views import View
from chipnode.recognition.views.radar.crop import Crop
from chipnode.recognition.views.resize import Resize
from chipnode.recognition.views.thermal.segmentation import segment_target
from chipnode.recognition.views.vector import downscale_image
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.progress import iter_with_progress
from chipnode_export.levels.base import LabelArray

Augmentation = Literal[
    "bent",
    "hidden",
    "tilted",
    "rotated",
    "cropped",
    "distant",
    "cloudy",
    "noisy",
    "mixed",
    "shifted",
    "turned",
    "mirrored",
]

_SHIFT_PIXELS = 0.75
"""The offset of `shifted`, in pixels of the view: approximately the centring error."""

_TURN_DEGREES = (5, -5, 10, -10)
"""The rotations of `turned`, in degrees. They are small, as a radar image changes with aspect."""
_MIRROR_DEGREES = (0, 7, -7)
"""The rotations of `mirrored`, in degrees."""

_DENSE_CLASS_SIZE = 150
"""A class with this many chips covers its aspects densely, so `turned` and `mirrored` skip it."""

_MAX_MIRROR_CHIPS = 1000
"""The approximate maximum number of chips on which `find_mirror_axis` tests a flip."""

_MAX_MIRROR_CONFUSION = 0.5
"""A flip is not used if it raises the fraction of one class that is misclassified as another by more than this."""
_MAX_SIDE = 192
"""A larger chip is first downscaled to this many pixels: no thermal view keeps more detail."""

_MIN_OBJECT_SIZE = 24
"""An object of fewer pixels across is not warped or occluded, which would destroy its few details."""

_CHUNK_SIZE = 256
"""The maximum number of chips whose augmentations are in memory at once."""

_WARP_AMPLITUDE = 0.05
"""The amplitude of the sine wave of `bent`, as a fraction of the object's size."""
_WARP_PHASE_RANGE = 4
"""The phase range of that wave across the object, in radians."""

_VISIBLE_RANGE = (0.8, 0.96)
"""The range of the fraction of an occluded object that stays visible."""

_TILT_RANGE = (4, 15)
"""The range of the rotation of `tilted`, in degrees."""

_MAX_CROP_FRACTION = 0.1
"""The maximum fraction that `cropped` removes from each side: approximately a detector's box error."""

_DOWNSCALED_WIDTH_RANGE = (19, 43)
"""The range of the object's width after `distant`, in pixels."""
_DOWNSCALE_RANGE = (0.35, 0.7)
"""The range of the upper limit on the scale factor of `distant`."""
_MIN_SIDE = 8
"""The minimum width and height of a chip after `distant`, in pixels."""

_SHADING_RANGE = (0.03, 0.15)
"""The range of the standard deviation of `cloudy`, as a fraction of the chip's value range."""
_SHADING_GRID_SIZE = 3
"""The width and height of the random grid that `cloudy` upsamples."""

_NOISE_RANGE = (0.02, 0.08)
"""The range of the standard deviation of `noisy`, as a fraction of the chip's value range."""


def generate_augmented_views(
    names: Sequence[str],
    chips: Sequence[ImageArray],
    view: View,
    views: FloatArray,
    labels: LabelArray,
    compute_views: Callable[[Sequence[ImageArray]], FloatArray],
) -> Iterator[tuple[IndexArray, FloatArray]]:
    """Generate the views of augmented chips, from a fixed seed.

    Args:
        names: The augmentations. One that is listed twice is applied twice.
        chips: The original chips.
        view: The view that the level takes.
        views: The views of `chips`.
        labels: Each chip's class index.
        compute_views: Computes `view` for a list of chips.

    Yields:
        The indices of some original chips, and the views of one augmentation of each.

    Raises:
        ChipnodeError: An augmentation does not support `view`.
    """
    rng = np.random.default_rng(0)
    rows = np.arange(len(chips))
    view_augmentations = [
        name for name in names if name not in _CHIP_AUGMENTATIONS or (name == "rotated" and views.ndim > 2)
    ]
    if chip_augmentations := [name for name in names if name not in view_augmentations]:
        if view.takes_bands:
            raise ChipnodeError(
                f"`{chip_augmentations[0]}` does not support a view of kind `target`; remove it from `copies`"
            )
        needs_segmentation = bool({"bent", "hidden"} & {*chip_augmentations})
        # Other views normalize a chip's intensity and size themselves.
        prepare = _PreparedChip.from_raw_chip if isinstance(view, Crop | Resize) else _PreparedChip.from_chip
        for chunk in iter_with_progress(np.split(rows, range(_CHUNK_SIZE, len(rows), _CHUNK_SIZE)), "Augmenting"):
            prepared_chips = [prepare(chips[row], needs_segmentation) for row in chunk.tolist()]
            for name in chip_augmentations:
                yield chunk, compute_views([prepared.augment(name, rng) for prepared in prepared_chips])
    for name in view_augmentations:
        yield from _augment_views(name, views, labels, rng)


def _augment_views(
    name: str, views: FloatArray, labels: LabelArray, rng: Generator
) -> Iterator[tuple[IndexArray, FloatArray]]:
    if views.ndim < 3:
        raise ChipnodeError(
            f"the radar augmentation `{name}` requires a view of kind `target`; change the view or `copies`"
        )
    _, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    sparse_rows = np.flatnonzero(counts[class_indices] < _DENSE_CLASS_SIZE)
    if name == "shifted":
        for shift in (_SHIFT_PIXELS, 0), (-_SHIFT_PIXELS, 0), (0, _SHIFT_PIXELS), (0, -_SHIFT_PIXELS):
            yield np.arange(len(views)), _transform_views(views, 0, shift)
    elif name == "rotated":
        yield np.arange(len(views)), np.array([_transform_views(view, rng.uniform(0, 360)) for view in views])
    elif sparse_rows.size and name == "turned":
        yield from ((sparse_rows, _transform_views(views[sparse_rows], degrees)) for degrees in _TURN_DEGREES)
    elif sparse_rows.size and (axis := find_mirror_axis(views, labels)):
        yield from (
            (sparse_rows, _transform_views(np.flip(views[sparse_rows], axis), degrees)) for degrees in _MIRROR_DEGREES
        )


def _transform_views(views: FloatArray, degrees: float, shift: tuple[float, float] = (0, 0)) -> FloatArray:
    side = views.shape[-1]
    warp = cv2.getRotationMatrix2D(((side - 1) / 2,) * 2, degrees, 1)
    warp[:, 2] += np.array(shift)
    images = np.ascontiguousarray(views).reshape(-1, side, side)
    transformed = [cv2.warpAffine(image, warp, (side, side), borderMode=cv2.BORDER_REPLICATE) for image in images]
    return np.reshape(transformed, views.shape)


def find_mirror_axis(views: FloatArray, labels: LabelArray) -> int | None:
    """Find the flip that shows a symmetric vehicle at another aspect, without moving its shadow.

    Args:
        views: Radar views, `[n, ..., side, side]`.
        labels: Each view's class index.

    Returns:
        The axis, −2 or −1, whose flip changes the mean view least. `None` if it confuses one class with another.
    """
    mean = views.mean(axis=0, keepdims=True)
    stride = len(views) // _MAX_MIRROR_CHIPS + 1
    axis = min(-2, -1, key=lambda axis: np.square(np.flip(mean, axis) - mean).sum())
    views = views[::stride] - mean
    labels = labels[::stride]
    points = normalize(views.reshape(len(views), -1))

    def compute_confusion(queries: FloatArray) -> FloatArray:
        similarities = queries.reshape(len(views), -1) @ points.T
        np.fill_diagonal(similarities, -np.inf)
        rates: FloatArray = confusion_matrix(labels, labels[similarities.argmax(axis=1)], normalize="true")
        return rates

    confusion_increase = compute_confusion(np.flip(views, axis)) - compute_confusion(views)
    np.fill_diagonal(confusion_increase, 0)
    return axis if confusion_increase.max() <= _MAX_MIRROR_CONFUSION else None


class _IntensityScale(NamedTuple):
    """The map from normalized contrast, 0 on the background and 1 on the object, to a chip's own pixel values."""

    background: float
    contrast: float
    dtype: np.dtype[Any]

    def restore(self, image: ImageArray) -> ImageArray:
        pixels: ImageArray = self.background + self.contrast * image
        if self.dtype.kind == "u":
            pixels = pixels.round().clip(0, np.iinfo(self.dtype).max)
        return pixels.astype(self.dtype)


class _PreparedChip(NamedTuple):
    """A chip that is prepared for augmentation."""

    chip: ImageArray
    cutout: ImageArray | None
    """The segmented object on a background of 0, for warping. `None` if it is small or not salient."""
    size: int
    """The width of the object in pixels, or of the chip if no object was found."""
    scale: _IntensityScale | None = None
    """The scale to restore, if augmented chips must keep the original's value range and dtype."""

    @classmethod
    def from_chip(cls, chip: ImageArray, needs_segmentation: bool) -> _PreparedChip:
        chip = downscale_image(to_single_band(amplitude(chip)).astype(np.float32), _MAX_SIDE)
        target = segment_target(chip) if needs_segmentation else None
        if target is None or not target.is_salient:
            return cls(chip, None, max(chip.shape))
        left, top, width, height = cv2.boundingRect(target.silhouette)
        size = max(width, height)
        margin = min(left, top, chip.shape[1] - left - width, len(chip) - top - height)
        return cls(
            chip, np.pad(target.contrast, max(size // 8 - margin, 0)) if size >= _MIN_OBJECT_SIZE else None, size
        )

    @classmethod
    def from_raw_chip(cls, chip: ImageArray, needs_segmentation: bool) -> _PreparedChip:
        """Prepare `chip` for a view that reads raw pixels: keep its resolution, intensity scale and type."""
        chip = to_single_band(amplitude(chip))
        pixels = chip.astype(np.float32)
        target = segment_target(pixels) if needs_segmentation else None
        if target is None or not target.is_salient:
            return cls(pixels, None, max(chip.shape), _IntensityScale(0, 1, chip.dtype))
        mask = cv2.resize(target.silhouette, chip.shape[::-1], interpolation=cv2.INTER_NEAREST)
        background = float(np.median(pixels[mask == 0]))
        contrast = float(pixels[mask > 0].mean()) - background or 1.0
        pixels = (pixels - background) / contrast
        size = max(cv2.boundingRect(mask)[2:])
        cutout = pixels if size >= _MIN_OBJECT_SIZE else None
        return cls(pixels, cutout, size, _IntensityScale(background, contrast, chip.dtype))

    def augment(self, name: str, rng: Generator) -> ImageArray:
        """Apply the augmentation `name`. Return the chip unchanged if the result is constant, which no view accepts."""
        restore: Callable[[ImageArray], ImageArray] = self.scale.restore if self.scale else lambda chip: chip
        augmented: ImageArray = restore(_CHIP_AUGMENTATIONS[name](self, rng))
        return augmented if augmented.min() < augmented.max() else restore(self.chip)

    @property
    def image(self) -> ImageArray:
        return self.chip if self.cutout is None else self.cutout


def _warp_object(prepared: _PreparedChip, rng: Generator) -> ImageArray:
    """Warp rows and columns along a sine wave, to imitate a flexing object or another aspect."""
    if prepared.cutout is None:
        return _crop_chip(prepared, rng)
    y, x = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in prepared.cutout.shape), indexing="ij")
    x_phase, y_phase = rng.uniform(0, 2 * np.pi, 2).tolist()
    displacement = _WARP_AMPLITUDE * min(prepared.size, *prepared.cutout.shape)
    frequency = _WARP_PHASE_RANGE / prepared.size
    sources = x + displacement * np.sin(frequency * y + x_phase), y + displacement * np.sin(frequency * x + y_phase)
    return cv2.remap(prepared.cutout, *sources, cv2.INTER_LINEAR)


def _occlude_object(prepared: _PreparedChip, rng: Generator) -> ImageArray:
    """Occlude part of the object behind a straight edge."""
    if prepared.cutout is None:
        return _crop_chip(prepared, rng)
    grid: ImageArray = np.indices(prepared.cutout.shape)
    y, x = grid
    angle = rng.uniform(0, 2 * np.pi)
    depth: ImageArray = x * np.cos(angle) + y * np.sin(angle)
    max_depth = np.quantile(depth[prepared.cutout >= min(0.5, prepared.cutout.max())], rng.uniform(*_VISIBLE_RANGE))
    occluded: ImageArray = prepared.cutout * (depth <= max_depth)
    return occluded


def _tilt_chip(prepared: _PreparedChip, rng: Generator) -> ImageArray:
    return _rotate_image(prepared.image, rng.choice((-1, 1)) * rng.uniform(*_TILT_RANGE))


def _rotate_chip(prepared: _PreparedChip, rng: Generator) -> ImageArray:
    return _rotate_image(prepared.image, rng.uniform(0, 360))


def _rotate_image(image: ImageArray, degrees: float) -> ImageArray:
    """Rotate an image on a canvas that grows to fit, so that a long object stays whole."""
    height, width = image.shape
    warp = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    size = np.hypot(*(warp[:, :2] * (width, height)).T).round().astype(int)
    warp[:, 2] += (size - (width, height)) / 2
    return cv2.warpAffine(image, warp, size.tolist(), borderMode=cv2.BORDER_REPLICATE)


def _crop_chip(prepared: _PreparedChip, rng: Generator) -> ImageArray:
    height, width = prepared.image.shape
    (top, left), (bottom, right) = (rng.uniform(0, _MAX_CROP_FRACTION, (2, 2)) * (height, width)).round().astype(int)
    return prepared.image[top : height - bottom, left : width - right]


def _downscale_chip(prepared: _PreparedChip, rng: Generator) -> ImageArray:
    factor = min(rng.uniform(*_DOWNSCALED_WIDTH_RANGE) / prepared.size, rng.uniform(*_DOWNSCALE_RANGE))
    size = [max(round(factor * side), min(side, _MIN_SIDE)) for side in prepared.image.shape[::-1]]
    return cv2.resize(prepared.image, size, interpolation=cv2.INTER_AREA)


def _add_shading(prepared: _PreparedChip, rng: Generator) -> ImageArray:
    """Add a smooth, uneven background, like clouds or shading."""
    shading = rng.standard_normal((_SHADING_GRID_SIZE,) * 2, np.float32) * _sample_noise_std(
        prepared, rng, _SHADING_RANGE
    )
    shaded: ImageArray = prepared.chip + cv2.resize(shading, prepared.chip.shape[::-1], interpolation=cv2.INTER_CUBIC)
    return shaded


def _add_noise(prepared: _PreparedChip, rng: Generator) -> ImageArray:
    noise = rng.standard_normal(prepared.chip.shape, np.float32) * _sample_noise_std(prepared, rng, _NOISE_RANGE)
    noisy: ImageArray = prepared.chip + noise
    return noisy


def _sample_noise_std(prepared: _PreparedChip, rng: Generator, fraction_range: tuple[float, float]) -> float:
    return rng.uniform(*fraction_range) * float(np.ptp(prepared.chip))


def _apply_random_pair(prepared: _PreparedChip, rng: Generator) -> ImageArray:
    """Apply two random augmentations that need no segmentation, in sequence."""
    augmentations = _downscale_chip, _tilt_chip, _add_shading, _add_noise
    first, second = (augmentations[index] for index in rng.permutation(len(augmentations))[:2])
    return second(_PreparedChip.from_chip(first(prepared, rng), needs_segmentation=False), rng)


_CHIP_AUGMENTATIONS: dict[str, Callable[[_PreparedChip, Generator], ImageArray]] = {
    "bent": _warp_object,
    "hidden": _occlude_object,
    "tilted": _tilt_chip,
    "rotated": _rotate_chip,
    "cropped": _crop_chip,
    "distant": _downscale_chip,
    "cloudy": _add_shading,
    "noisy": _add_noise,
    "mixed": _apply_random_pair,
}
