"""Inference with a user's ONNX export of an Ultralytics YOLOv8, YOLO11 or YOLO26 detection model."""

import ast
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnxruntime
from msgspec.structs import replace
from numpy.typing import NDArray

from chipnode.detection.tiling import detect_tiled
from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.imaging.chips import amplitude
from chipnode.imaging.windowed import Raster, convert_mask_to_nan
from chipnode.recognition.session import create_session
from chipnode.utils.errors import ChipnodeError

DEFAULT_MIN_SCORE = 0.25
"""Ultralytics' default confidence threshold for prediction."""

_DEFAULT_INPUT_SIZE = 640, 640
_DEFAULT_STRIDE = 32
_PADDING_VALUE = 114
_INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_RAW_MAX_IOU = 0.5
"""Ultralytics' default IoU threshold for non-maximum suppression in prediction."""
_DECODED_MAX_IOU = 0.7
"""A graph that selects its own boxes can still return one object under several classes. This threshold merges them."""
_MAX_CANDIDATE_COUNT = 30_000
_MAX_BOX_COUNT = 1000
_STRETCH_PERCENTILES = 0.05, 99.95
"""The percentiles of an image that is not 8-bit that map to 0 and 255. They exclude isolated defective pixels."""
_YOLOV5_ANCHORS_PER_CELL = 3
_MAX_LETTERBOXED_SIDE = 4096
"""A longer image is a scene, and is tiled at its own resolution: resized whole, it would lose its objects."""
_TILE_MARGIN_FRACTION = 1 / 8


class _Letterbox(NamedTuple):
    """The position and size of the resized image within the network's input, and the size of that input."""

    left: int
    top: int
    width: int
    height: int
    input_width: int
    input_height: int


class YoloDetector:
    """A detector that runs a YOLO graph on one thread. It ignores the graph's classes, as the cascade assigns labels.

    The output is either raw, `[batch, 4 + classes, anchors]` with centres and sizes, or decoded by an end-to-end head
    or by `nms=True`, `[batch, boxes, 6]` with corners, score and class.

    Args:
        model: The serialized ONNX graph, or a session of it, for example with another execution provider.

    Raises:
        ChipnodeError: `model` cannot be loaded or run, or has another layout. The message gives its shapes.
    """

    def __init__(self, model: bytes | onnxruntime.InferenceSession) -> None:
        self._session = (
            create_session(model, remedy="export it with `yolo export format=onnx`", plan_memory=True)
            if isinstance(model, bytes)
            else model
        )
        metadata = self._session.get_modelmeta().custom_metadata_map
        inputs = self._session.get_inputs()
        if metadata.get("task", "detect") != "detect":
            raise self._create_layout_error(f"its task is {metadata['task']!r}")
        if "RTDETR" in metadata.get("head", "") or "RT-DETR" in metadata.get("description", ""):
            raise self._create_layout_error("it is an RT-DETR model")
        if len(inputs) != 1 or len(self._session.get_outputs()) != 1:
            raise self._create_layout_error("it must have one input and one output")
        if len(inputs[0].shape) != 4 or inputs[0].shape[1] not in (1, 3) or inputs[0].type not in _INPUT_DTYPES:
            raise self._create_layout_error("its input must be float32 or float16 [batch, 1 or 3, height, width]")

        batch_size, self._channel_count, height, width = inputs[0].shape
        self._input_name = inputs[0].name
        self._input_dtype = _INPUT_DTYPES[inputs[0].type]
        self._batch_size = batch_size if isinstance(batch_size, int) else 1
        self._is_dynamic = not (isinstance(height, int) and isinstance(width, int))
        try:
            if self._is_dynamic:
                height, width = ast.literal_eval(metadata.get("imgsz", str(_DEFAULT_INPUT_SIZE)))
            self.input_size = int(height), int(width)
            """The height and width that images are resized to fit."""
            self._stride = int(metadata.get("stride", _DEFAULT_STRIDE))
            class_count = len(ast.literal_eval(metadata.get("names", "{}")))
        except ValueError, SyntaxError, TypeError:
            raise self._create_layout_error("its metadata `imgsz`, `stride` or `names` is malformed") from None

        # A dynamic graph does not declare its output shape, so the layout is read from one run.
        output = self._run(np.full((*self.input_size, self._channel_count), _PADDING_VALUE, np.uint8))
        anchor_counts = _count_anchors(*self.input_size)
        self._is_raw = _is_raw_output(output, anchor_counts, class_count)
        if not self._is_raw and not _is_decoded_output(output, anchor_counts):
            raise self._create_layout_error(f"it returned an output of shape {[self._batch_size, *output.shape]}")
        self._min_anchor_count = 0 if self._is_raw else len(output)

    def detect(self, image: Raster, min_score: float = DEFAULT_MIN_SCORE) -> ScoredBoxes:
        """Detect the objects in an image, which is letterboxed to `input_size` as Ultralytics does.

        Args:
            image: Grey `[h, w]`, BGR, BGRA, or two SAR bands, which are averaged. Any type but uint8 is stretched to
                8 bits, and NaN and masked pixels become black.
            min_score: The score that a box must exceed.

        Returns:
            The boxes after class-agnostic non-maximum suppression, clipped to `image`.

        Raises:
            ChipnodeError: The shape of `image` is not one of the above, or the graph fails.
        """
        if not image.size or image.ndim < 2 or image.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
            raise ChipnodeError(f"a YOLO detector cannot take an image of shape {image.shape}; pass grey, BGR or BGRA")
        if max(image.shape[:2]) <= _MAX_LETTERBOXED_SIDE:
            return self._detect_tile(image[:, :], min_score)
        margin = round(_TILE_MARGIN_FRACTION * min(self.input_size))
        detect_tile = partial(self._detect_tile, min_score=min_score)
        return detect_tiled(detect_tile, image, min(self.input_size) - 2 * margin, margin)

    def _detect_tile(self, image: NDArray[Any], min_score: float) -> ScoredBoxes:
        image = amplitude(convert_mask_to_nan(image))
        if image.shape[2:] == (2,):
            image = image.mean(axis=2, dtype=np.float32)
        height, width = image.shape[:2]
        letterbox = self._fit_letterbox(height, width)
        output = self._run(self._apply_letterbox(image, letterbox))
        boxes = self._decode_boxes(output, min_score)

        gain = letterbox.width / width, letterbox.height / height
        top_left = boxes.xywh[:, :2] - (letterbox.left, letterbox.top)
        bottom_right = np.clip((top_left + boxes.xywh[:, 2:]) / gain, 0, (width, height))
        top_left = np.clip(top_left / gain, 0, (width, height))
        sizes = bottom_right - top_left
        return replace(boxes, xywh=np.hstack([top_left, sizes])).select(np.all(sizes > 0, axis=1))

    def _fit_letterbox(self, height: int, width: int) -> _Letterbox:
        input_height, input_width = self.input_size
        gain = min(input_height / height, input_width / width)
        height = max(round(height * gain), 1)
        width = max(round(width * gain), 1)
        if self._is_dynamic:
            minimal_height = height + (input_height - height) % self._stride
            minimal_width = width + (input_width - width) % self._stride
            # An end-to-end head selects a fixed number of anchors, and fails on an input that has fewer.
            if min(_count_anchors(minimal_height, minimal_width)) >= self._min_anchor_count:
                input_height = minimal_height
                input_width = minimal_width
        return _Letterbox(
            (input_width - width) // 2, (input_height - height) // 2, width, height, input_width, input_height
        )

    def _apply_letterbox(self, image: NDArray[Any], letterbox: _Letterbox) -> NDArray[np.uint8]:
        """Return the network's input as `[height, width, channels]`, in RGB order."""
        left, top, width, height, input_width, input_height = letterbox
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
        if image.ndim == 3:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB if self._channel_count == 3 else cv2.COLOR_BGR2GRAY)
        padded = np.full((input_height, input_width, self._channel_count), _PADDING_VALUE, np.uint8)
        padded[top : top + height, left : left + width] = np.atleast_3d(_stretch_to_uint8(image))
        return padded

    def _run(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        batch: NDArray[Any] = np.empty((self._batch_size, self._channel_count, *pixels.shape[:2]), self._input_dtype)
        np.divide(pixels.transpose(2, 0, 1), np.float32(255), out=batch)
        try:
            output = self._session.run(None, {self._input_name: batch})[0]
        except Exception as error:  # onnxruntime's errors share no base class.
            raise self._create_layout_error(f"onnxruntime failed: {' '.join(str(error).split())}") from None
        return np.atleast_1d(np.asarray(output, np.float32))[0, ...]

    def _decode_boxes(self, output: NDArray[np.float32], min_score: float) -> ScoredBoxes:
        """Return the boxes in pixels of the network's input, after non-maximum suppression."""
        scores = output[4:].max(axis=0) if self._is_raw else output[:, 4]
        indices = np.flatnonzero(scores > min_score)
        xywh = (output[:4].T if self._is_raw else output[:, :4])[indices].astype(np.float64)
        if self._is_raw:
            xywh[:, :2] -= xywh[:, 2:] / 2
        else:
            xywh[:, 2:] -= xywh[:, :2]
        boxes = ScoredBoxes(xywh, scores[indices].astype(np.float64))
        max_iou = _RAW_MAX_IOU if self._is_raw else _DECODED_MAX_IOU
        kept = cv2.dnn.NMSBoxes(xywh.tolist(), boxes.scores.tolist(), 0, max_iou, top_k=_MAX_CANDIDATE_COUNT)
        boxes = replace(boxes, dropped_count=max(len(kept) - _MAX_BOX_COUNT, 0))
        return boxes.select(np.asarray(kept, np.intp)[:_MAX_BOX_COUNT])

    def _create_layout_error(self, reason: str) -> ChipnodeError:
        inputs, outputs = (
            ", ".join(f"{tensor.name} {tensor.shape}" for tensor in tensors)
            for tensors in (self._session.get_inputs(), self._session.get_outputs())
        )
        return ChipnodeError(
            f"cannot use the detector with input {inputs} and output {outputs}: {reason}; export a YOLOv8, YOLO11 or "
            "YOLO26 detection model, whose output is [1, 4 + classes, anchors] or [1, boxes, 6]"
        )


def _count_anchors(height: int, width: int) -> set[int]:
    """Return the possible anchor counts for an input size: strides 8 to 32, and the variants that add 4 or 64."""
    totals = list(accumulate(-(-height // stride) * -(-width // stride) for stride in (4, 8, 16, 32, 64)))
    return {totals[3] - totals[0], totals[3], totals[4] - totals[0]}


def _is_raw_output(output: NDArray[np.float32], anchor_counts: set[int], class_count: int) -> bool:
    """Check for `[4 + classes, anchors]`. `class_count` is 0 if the metadata does not state it."""
    if output.ndim != 2 or output.shape[1] not in anchor_counts or len(output) < 5:
        return False
    return class_count in (0, len(output) - 4) and _are_probabilities(output[4:])


def _is_decoded_output(output: NDArray[np.float32], anchor_counts: set[int]) -> bool:
    """Check for `[boxes, 6]`. A one-class YOLOv5 also has six columns, but the last is not a class index."""
    if output.ndim != 2 or output.shape[1] != 6 or len(output) / _YOLOV5_ANCHORS_PER_CELL in anchor_counts:
        return False
    return _are_probabilities(output[:, 4]) and not np.any(output[:, 5] % 1)


def _are_probabilities(values: NDArray[np.float32]) -> bool:
    # onnxruntime's approximation of the sigmoid can leave the range by a rounding error.
    return bool(np.all(np.abs(values - 0.5) < 0.501))


def _stretch_to_uint8(image: NDArray[Any]) -> NDArray[np.uint8]:
    if image.dtype == np.uint8:
        return image
    finite_values = image[np.isfinite(image)]
    if not finite_values.size:
        return np.zeros(image.shape, np.uint8)
    low, high = np.percentile(finite_values, _STRETCH_PERCENTILES)
    if low == high:
        low = finite_values.min()
        high = finite_values.max()
    stretched = (image - np.float32(low)) * np.float32(255 / (float(high - low) or 1))
    return np.asarray(np.rint(np.nan_to_num(stretched).clip(0, 255)), np.uint8)
