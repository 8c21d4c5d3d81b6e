"""Random augmented crops of the training tiles."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from chipnode.detection.normalization import compress_range
from chipnode_export.detection.network.dataset import QUANTIZATION_ZERO, TrainingTile, dequantize_pixels

CROP_SIZE = 128

_OBJECT_CROP_RATE = 0.6
_FEATURELESS_CROP_RATE = 0.02
_INVERSION_RATE = 0.15
_ROTATION_RATE = 0.15
"""The fraction of crops rotated by a random multiple of 90°. Overhead views gain from it, and upright views do not."""

_MAX_ZOOM = 1.4
_MAX_STRETCH = 1.15
_MAX_GAIN = 1.6
_MAX_OFFSET = 0.5
_MAX_NOISE = 0.2
_NOISE_FIELD_SIZE = 512

_MIN_JITTER_PX = 12
"""A crop's center can move at least this far each way, even in a tile that is smaller than the crop."""

_REPLAY_RATE = 0.3
"""Hard example mining: the fraction of crops that repeat a recent location, selected by its squared difficulty."""

_REPLAY_BUFFER_SIZE = 2048
_MAX_DIFFICULTY = 3.0
"""A higher difficulty is clipped, so that a few wrong annotations cannot take every replay."""


class CropLocation(NamedTuple):
    """A point of a tile, around which a crop is taken."""

    tile: TrainingTile
    center: NDArray[np.float64]


class Crop(NamedTuple):
    """One augmented training sample."""

    pixels: NDArray[np.float32]
    """`[CROP_SIZE, CROP_SIZE]`, normalized."""
    cxcywh: NDArray[np.float64]
    """`[n, 4]`: the center and size of each box that overlaps the crop."""
    location: CropLocation | None
    """`None` for a crop that must not be replayed: a synthetic one, or a replay."""


class CropSampler:
    """Draws crops, most of them around an object. A group's weight is the square root of its tile count.

    Args:
        tiles: At least one has a box.
        rng: The only source of randomness.
        both_polarities: Whether to invert some crops.
    """

    def __init__(self, tiles: Sequence[TrainingTile], rng: np.random.Generator, both_polarities: bool) -> None:
        self._tiles = tiles
        self._rng = rng
        self._inversion_rate = _INVERSION_RATE if both_polarities else 0
        self._noise_field = rng.standard_normal((_NOISE_FIELD_SIZE, _NOISE_FIELD_SIZE), np.float32)
        group_sizes = Counter(tile.group for tile in tiles)
        weights = np.array([group_sizes[tile.group] ** -0.5 for tile in tiles])
        self._cumulative_area_weights = np.cumsum(weights * [tile.pixels.size for tile in tiles])
        self._cumulative_object_weights = np.cumsum(weights * np.sqrt([len(tile.cxcywh) for tile in tiles]))
        self._recent_locations: deque[CropLocation] = deque(maxlen=_REPLAY_BUFFER_SIZE)
        self._replay_weights = np.empty(0)

    def sample_crop(self) -> Crop:
        """Return a crop at a new location, or at a difficult one once `record_difficulties` has filled the buffer."""
        rng = self._rng
        if rng.random() < _FEATURELESS_CROP_RATE:
            return Crop(self._create_featureless_crop(), np.empty((0, 4)), None)
        is_replay = len(self._recent_locations) == _REPLAY_BUFFER_SIZE and rng.random() < _REPLAY_RATE
        if is_replay:
            location = self._recent_locations[self._sample_index(self._replay_weights.cumsum())]
        else:
            location = self._sample_location()
        pixels, cxcywh = self._warp_tile(*location)
        gain = _MAX_GAIN ** rng.uniform(-1, 1) * (-1 if rng.random() < self._inversion_rate else 1)
        noise_gain = _MAX_NOISE * rng.random() ** 2
        offset = _MAX_OFFSET * rng.uniform(-1, 1)
        pixels = np.asarray(cv2.addWeighted(pixels, gain, self._sample_noise(), noise_gain, offset), np.float32)
        return Crop(pixels, cxcywh, None if is_replay else location)

    def record_difficulties(self, crops: Sequence[Crop], difficulties: NDArray[np.float32]) -> None:
        """Add the locations of `crops` to the replay buffer, each with its difficulty from `compute_loss`."""
        weights = []
        for crop, difficulty in zip(crops, difficulties.tolist(), strict=True):
            if crop.location is not None:
                self._recent_locations.append(crop.location)
                weights.append(min(difficulty, _MAX_DIFFICULTY) ** 2)
        self._replay_weights = np.append(self._replay_weights, weights)[-_REPLAY_BUFFER_SIZE:]

    def _sample_index(self, cumulative_weights: NDArray[np.float64]) -> int:
        return int(cumulative_weights.searchsorted((1 - self._rng.random()) * cumulative_weights[-1]))

    def _sample_location(self) -> CropLocation:
        rng = self._rng
        is_object_crop = rng.random() < _OBJECT_CROP_RATE
        cumulative_weights = self._cumulative_object_weights if is_object_crop else self._cumulative_area_weights
        tile = self._tiles[self._sample_index(cumulative_weights)]
        if is_object_crop:
            center = tile.cxcywh[rng.integers(len(tile.cxcywh)), :2]
            return CropLocation(tile, center + rng.uniform(-0.4, 0.4, 2) * CROP_SIZE)
        return CropLocation(tile, rng.random(2) * tile.pixels.shape[::-1])

    def _sample_linear_transform(self, zoom: float) -> NDArray[np.float64]:
        rng = self._rng
        stretch = _MAX_STRETCH ** rng.uniform(-1, 1)
        x_scale = zoom * stretch * (-1 if rng.random() < 0.5 else 1)
        y_scale = zoom / stretch
        angle = rng.integers(4) * math.pi / 2 if rng.random() < _ROTATION_RATE else 0
        cosine = math.cos(angle)
        sine = math.sin(angle)
        return np.array([[cosine * x_scale, -sine * y_scale], [sine * x_scale, cosine * y_scale]])

    def _warp_tile(
        self, tile: TrainingTile, center: NDArray[np.float64]
    ) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
        zoom = _MAX_ZOOM ** self._rng.uniform(-1, 1)
        linear = self._sample_linear_transform(zoom)
        # Most of the crop stays inside the tile. The rest is 0, like nodata and the network's own padding.
        tile_center = np.array(tile.pixels.shape[::-1]) / 2
        max_offset = np.maximum(tile_center - 0.4 * CROP_SIZE / zoom, 0)
        center = tile_center + np.minimum(np.maximum(center - tile_center, -max_offset), max_offset)
        center += self._rng.uniform(-_MIN_JITTER_PX, _MIN_JITTER_PX, 2)
        # OpenCV puts pixel centers at integer coordinates, whereas boxes put pixel edges there.
        matrix = np.column_stack((linear, CROP_SIZE / 2 - 0.5 - linear @ (center - 0.5)))
        pixels = cv2.warpAffine(tile.pixels, matrix, (CROP_SIZE, CROP_SIZE), borderValue=(QUANTIZATION_ZERO,))
        centers = (tile.cxcywh[:, :2] - center) @ linear.T
        sizes = tile.cxcywh[:, 2:] @ np.abs(linear.T)
        is_visible = (np.abs(centers) < (CROP_SIZE + sizes) / 2).all(axis=1)
        return dequantize_pixels(pixels), np.hstack((centers + CROP_SIZE / 2, sizes))[is_visible]

    def _sample_noise(self) -> NDArray[np.float32]:
        top, left = self._rng.integers(_NOISE_FIELD_SIZE - CROP_SIZE, size=2)
        return self._noise_field[top : top + CROP_SIZE, left : left + CROP_SIZE]

    def _create_featureless_crop(self) -> NDArray[np.float32]:
        """Return sensor noise or speckle, as normalization amplifies it in a frame with no other content."""
        rng = self._rng
        noise = self._sample_noise()
        if rng.random() < 0.5:
            noise = np.hypot(noise, self._sample_noise())
        blurred = np.asarray(cv2.GaussianBlur(noise, (0, 0), 0.2 + 1.3 * rng.random() ** 2), np.float32)
        return compress_range(blurred, float(blurred.mean()), float(blurred.std()) * rng.uniform(0.75, 2))
