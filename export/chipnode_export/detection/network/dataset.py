"""The annotated frames that training takes, and their normalized copies in a cache of bounded size."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chipnode.detection.convolutional import ConvolutionalConfig
from chipnode.detection.normalization import MAX_MAGNITUDE, normalize_image
from chipnode.detection.tiling import plan_tiles
from chipnode.imaging.arrays import ImageArray

MAX_CACHE_BYTES = 1 << 30

QUANTIZATION_ZERO = 1 << 15
"""The cached value of a normalized 0. Pixels are cached as uint16, which OpenCV warps fast, at half float32's size."""

_QUANTIZATION_STEP = MAX_MAGNITUDE / (QUANTIZATION_ZERO - 2)

_MAX_FRAME_COUNT = 12_000
"""A larger data set is sampled down to this many frames, which bounds the time to load it."""

_EMPTY_TILE_PRIORITY = 0.25
"""The relative chance that a tile without objects stays in a full cache."""


class AnnotatedFrame(NamedTuple):
    """One training image, with a box for every object in it."""

    load_image: Callable[[], ImageArray]
    """Returns the pixels. It is called at most once, in frame order, so it may read a video sequentially."""
    xywh: NDArray[np.float64]
    """`[n, 4]`: left, top, width and height in pixels. `n` may be 0."""
    group: str
    """Frames that resemble each other, such as those of one clip, share a group, and are held out together."""


class TrainingTile(NamedTuple):
    """A frame, or one tile of a large frame, normalized and resized exactly as at inference."""

    pixels: NDArray[np.uint16]
    cxcywh: NDArray[np.float64]
    """`[n, 4]`: the center and size of each box, in pixels of this tile."""
    group: str


def dequantize_pixels(pixels: ImageArray) -> NDArray[np.float32]:
    """Convert cached pixels back to normalized values."""
    return (pixels.astype(np.float32) - np.float32(QUANTIZATION_ZERO)) * np.float32(_QUANTIZATION_STEP)


def load_tiles(
    frames: Sequence[AnnotatedFrame],
    config: ConvolutionalConfig,
    rng: np.random.Generator,
    report_progress: Callable[[int, int], None],
    max_bytes: int = MAX_CACHE_BYTES,
) -> list[TrainingTile]:
    """Load, tile and normalize the frames, keeping a random sample if they exceed `max_bytes`.

    Args:
        frames: The data set.
        config: Gives the pixel scale, the input scale and the tile geometry.
        rng: Selects the sample.
        report_progress: Called with the number of frames loaded, and the number to load.
        max_bytes: The limit on the total size of the returned pixels.

    Returns:
        The tiles in frame order, without the featureless ones, which never reach the network.
    """
    frame_indices = np.sort(rng.permutation(len(frames))[:_MAX_FRAME_COUNT])
    heap: list[tuple[float, tuple[int, int], TrainingTile]] = []
    byte_count = 0
    for loaded_count, frame_index in enumerate(frame_indices.tolist(), 1):
        for tile_index, tile in enumerate(_split_frame(frames[frame_index], config)):
            priority = rng.random() ** (1 if len(tile.cxcywh) else 1 / _EMPTY_TILE_PRIORITY)
            heapq.heappush(heap, (priority, (frame_index, tile_index), tile))
            byte_count += tile.pixels.nbytes
            while byte_count > max_bytes:
                byte_count -= heapq.heappop(heap)[2].pixels.nbytes
        report_progress(loaded_count, len(frame_indices))
    return [tile for _, _, tile in sorted(heap, key=lambda entry: entry[1])]


def _split_frame(frame: AnnotatedFrame, config: ConvolutionalConfig) -> Iterator[TrainingTile]:
    image = frame.load_image()
    xywh = frame.xywh
    for rows, columns in plan_tiles(image.shape, config.tile_size, config.tile_margin):
        region = image[rows.pixels, columns.pixels]
        normalized = normalize_image(region, config.pixel_scale, config.input_scale, config.robust_deviation)
        if normalized is None:
            continue
        region_size = np.array(region.shape[1::-1])
        top_left = xywh[:, :2] - (columns.pixels.start, rows.pixels.start)
        bottom_right = (top_left + xywh[:, 2:]).clip(0, region_size)
        top_left = top_left.clip(0, region_size)
        cxcywh = np.hstack(((top_left + bottom_right) / 2, bottom_right - top_left))
        cxcywh *= np.tile(normalized.shape[::-1] / region_size, 2)
        pixels = (normalized / _QUANTIZATION_STEP + (QUANTIZATION_ZERO + 0.5)).astype(np.uint16)
        is_visible = (bottom_right > top_left).all(axis=1)
        yield TrainingTile(pixels, cxcywh[is_visible], frame.group)
