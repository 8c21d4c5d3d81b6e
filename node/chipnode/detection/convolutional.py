"""Inference with the anchor-free convolutional detector that training learns from boxes."""

import math
from functools import partial
from typing import Annotated

import cv2
import numpy as np
import onnxruntime
from msgspec import Meta, Struct
from numpy.typing import NDArray

from chipnode.detection.normalization import normalize_image
from chipnode.detection.tiling import detect_tiled
from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.windowed import Raster
from chipnode.recognition.bundle import Scale
from chipnode.recognition.session import create_session
from chipnode.utils.errors import ChipnodeError

INPUT_NAME = "image"
"""The graph's input: `[1, 1, h, w]`, normalized, with `h` and `w` multiples of `INPUT_MULTIPLE`."""

OUTPUT_NAME = "maps"
"""The graph's output: `[1, MAP_COUNT, h / OUTPUT_STRIDE, w / OUTPUT_STRIDE]`."""

MAP_COUNT = 5
"""Per cell: the objectness logit, the x and y offsets of the center, and the log width and height, all in cells."""

INPUT_MULTIPLE = 16
OUTPUT_STRIDE = 4

_TILE_INPUT_SIZE = 1024
"""The side of a tile's core after resizing."""

_MAX_TILE_SIZE = 4096
"""The maximum side of a tile's core before resizing, which bounds the memory of normalization."""

_MIN_MARGIN_INPUT_SIZE = 64
"""The minimum tile margin after resizing, which gives small objects the context that the network uses."""

_MAX_LOG_SIZE = 8.0
_PEAK_KERNEL = np.ones((3, 3), np.uint8)


class ConvolutionalConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The parameters that are stored as JSON beside the detector's graph."""

    input_scale: Annotated[float, Meta(gt=0, le=8)]
    """The factor by which a frame is resized for the network."""
    max_object_size_px: Annotated[int, Meta(gt=0)]
    """The longest box side to expect, in pixels of the frame. It sets the overlap of tiles."""
    score_threshold: Annotated[float, Meta(gt=0, lt=1)]
    """The score from which a single-frame detection counts as an object."""
    pixel_scale: Scale = "linear"
    """Whether pixel values are amplitudes, powers or decibels."""
    robust_deviation: bool = True
    """Whether normalization ignores a few extreme pixels. See `normalize_image`."""
    max_iou: Annotated[float, Meta(ge=0, le=1)] = 0.4
    """Non-maximum suppression drops a box whose IoU with a higher-scoring box exceeds this."""

    @property
    def tile_size(self) -> int:
        """The side of a tile's core, in pixels of the frame."""
        return min(round(_TILE_INPUT_SIZE / self.input_scale), _MAX_TILE_SIZE)

    @property
    def tile_margin(self) -> int:
        """The overlap on each side of a tile's core, in pixels of the frame."""
        return max(self.max_object_size_px, round(_MIN_MARGIN_INPUT_SIZE / self.input_scale))


class ConvolutionalDetector:
    """Detects objects in frames of any size, on one thread.

    Args:
        model: The serialized ONNX graph, or a session of it, for example with another execution provider.
        config: The parameters that training stored with the graph.

    Raises:
        ChipnodeError: `model` cannot be loaded, or is not a graph of this detector.
    """

    def __init__(self, model: bytes | onnxruntime.InferenceSession, config: ConvolutionalConfig) -> None:
        self.config = config
        self._session = create_session(model, remedy="train the bundle again") if isinstance(model, bytes) else model
        names = [tensor.name for tensor in (*self._session.get_inputs(), *self._session.get_outputs())]
        if names != [INPUT_NAME, OUTPUT_NAME]:
            raise ChipnodeError(
                f"the detector's graph has the inputs and outputs {names}, not {[INPUT_NAME, OUTPUT_NAME]}; "
                "train the bundle again"
            )

    def detect(self, image: Raster, min_score: float | None = None) -> ScoredBoxes:
        """Detect the objects in a frame, a crop or a scene. A large image is processed in tiles.

        Args:
            image: `[h, w]`, two SAR bands `[h, w, 2]`, or BGR or BGRA, of any numeric type. NaN is nodata.
            min_score: The lowest score to return. The default is `config.score_threshold`.

        Returns:
            The boxes, clipped to `image`.

        Raises:
            ChipnodeError: The shape of `image` is not one of the above.
        """
        if image.ndim < 2:
            raise ChipnodeError(f"image has shape {image.shape}; pass [h, w] or [h, w, bands]")
        detect_tile = partial(self._detect_tile, min_score=min_score)
        return detect_tiled(detect_tile, image, self.config.tile_size, self.config.tile_margin)

    def detect_normalized(self, normalized: NDArray[np.float32], min_score: float | None = None) -> ScoredBoxes:
        """Detect the objects in the output of `normalize_image`, or in a region of it.

        Args:
            normalized: The network's input, of any size. It is not tiled.
            min_score: The lowest score to return. The default is `config.score_threshold`.

        Returns:
            The boxes in pixels of `normalized`, clipped to it.
        """
        height, width = normalized.shape
        padded: ImageArray = normalized
        if height % INPUT_MULTIPLE or width % INPUT_MULTIPLE:
            padded = cv2.copyMakeBorder(
                normalized, 0, -height % INPUT_MULTIPLE, 0, -width % INPUT_MULTIPLE, cv2.BORDER_CONSTANT
            )
        maps = self._session.run([OUTPUT_NAME], {INPUT_NAME: padded[None, None]})[0][0]
        maps = maps[:, : math.ceil(height / OUTPUT_STRIDE), : math.ceil(width / OUTPUT_STRIDE)]
        min_score = self.config.score_threshold if min_score is None else min_score
        xywh, scores = _decode_peaks(maps, min_score, width, height)
        indices = cv2.dnn.NMSBoxes(xywh, scores, 0, self.config.max_iou) if len(scores) > 1 else range(len(scores))
        return ScoredBoxes(
            np.array([xywh[index] for index in indices], np.float64).reshape(-1, 4),
            np.array([scores[index] for index in indices], np.float64),
        )

    def _detect_tile(self, tile: ImageArray, min_score: float | None) -> ScoredBoxes:
        normalized = normalize_image(
            tile, self.config.pixel_scale, self.config.input_scale, self.config.robust_deviation
        )
        if normalized is None:
            return ScoredBoxes.create_empty()
        boxes = self.detect_normalized(normalized, min_score)
        x_scale = tile.shape[1] / normalized.shape[1]
        y_scale = tile.shape[0] / normalized.shape[0]
        return ScoredBoxes(boxes.xywh * (x_scale, y_scale, x_scale, y_scale), boxes.scores)


def _decode_peaks(
    maps: NDArray[np.float32], min_score: float, width: int, height: int
) -> tuple[list[tuple[float, float, float, float]], list[float]]:
    """Return the box, clipped to `width` and `height`, and the score of each objectness peak from `min_score`."""
    logits = maps[0]
    probability = min(max(min_score, 1e-9), 1 - 1e-9)
    min_logit = math.log(probability / (1 - probability))
    xywh = []
    scores = []
    # Peaks are few, so a loop is faster than array operations, whose code the network has evicted from the caches.
    for index in (logits >= np.maximum(cv2.dilate(logits, _PEAK_KERNEL), min_logit)).ravel().nonzero()[0].tolist():
        row, column = divmod(index, logits.shape[1])
        logit, x_offset, y_offset, log_width, log_height = maps[:, row, column].tolist()
        left, box_width = _decode_interval(column + x_offset, log_width, width)
        top, box_height = _decode_interval(row + y_offset, log_height, height)
        xywh.append((left, top, box_width, box_height))
        scores.append(1 / (1 + math.exp(-logit)))
    return xywh, scores


def _decode_interval(position: float, log_size: float, length: int) -> tuple[float, float]:
    """Convert a box's `position` and `log_size` along one axis, in cells, to its start and size within `length`."""
    center = min(max((position + 0.5) * OUTPUT_STRIDE, 0), length)
    half_size = math.exp(min(log_size, _MAX_LOG_SIZE)) * OUTPUT_STRIDE / 2
    start = max(center - half_size, 0)
    return start, min(center + half_size, length) - start
