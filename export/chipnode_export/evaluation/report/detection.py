"""The report's detection section: a precision-recall curve, and images of missed boxes and false detections.

Detections are matched as in `DetectionMetricsAccumulator`, so the counts and the curve agree with its metrics.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chipnode.files.annotations import LabelledFrame
from chipnode.geometry.boxes import xywh_to_cxcywh
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.windowed import Raster
from chipnode_export.detection.scoring import match_frame
from chipnode_export.evaluation.detection import DetectedFrame, DetectionEvaluation
from chipnode_export.evaluation.report.sampling import MAX_THUMBNAILS, encode_data_url, interleave_by_key
from chipnode_export.frame_loader import iter_annotated_frames

_CURVE_THRESHOLD_COUNT = 60
"""The number of score quantiles at which the curve is computed. It bounds the matchings for each frame."""
_CONTEXT_RATIO = 3
"""The side of an image of an error, relative to the longer side of its box."""
_MIN_CONTEXT_SIDE = 64

type _Xywh = Sequence[float]


class CurvePoint(NamedTuple):
    """The recall and precision of the detections with at least the score `threshold`."""

    threshold: float
    recall: float
    precision: float


class BoxError(NamedTuple):
    """An annotated box that no detection matches, or a detection that matches no box."""

    frame: DetectedFrame
    xywh: _Xywh
    label: str | None
    """The true class of a missed box, or the best class of a false detection."""
    track: object
    score: float | None = None


class ErrorImage(NamedTuple):
    """The surroundings of a `BoxError`. The boxes are in the frame's pixels, like `crop_xywh`."""

    error: BoxError
    url: str
    crop_xywh: _Xywh
    true_boxes: list[_Xywh]
    detected_boxes: list[_Xywh]


class DetectionReport:
    """The errors and the precision-recall curve of `evaluation`.

    Raises:
        ChipnodeError: A frame with an error cannot be decoded again.
    """

    def __init__(self, evaluation: DetectionEvaluation) -> None:
        self.metrics = evaluation.metrics
        self.missed_boxes: list[BoxError] = []
        self.false_detections: list[BoxError] = []
        """By descending score."""
        for frame in evaluation.frames:
            self._add_errors(frame)
        self.false_detections.sort(key=lambda error: -(error.score or 0))
        self.matched_count = self.metrics.boxes - len(self.missed_boxes)
        self.detection_count = self.matched_count + len(self.false_detections)
        self.precision = self.matched_count / self.detection_count if self.detection_count else None
        self.has_video = any(frame.annotations.frame is not None for frame in evaluation.frames)
        self.curve = compute_curve(evaluation.frames)
        # In frame order, the first missed boxes of a video would be near duplicates.
        shuffled_boxes = random.Random(0).sample(self.missed_boxes, len(self.missed_boxes))
        self.missed_images, self.false_images = _crop_images(
            _select_errors(shuffled_boxes), _select_errors(self.false_detections)
        )

    def _add_errors(self, frame: DetectedFrame) -> None:
        boxes = frame.boxes
        indices = np.flatnonzero(boxes.scores >= frame.min_score).tolist()
        matches = match_frame(frame.annotations, xywh_to_cxcywh(boxes.detected_xywh[indices].tolist()))
        matched_indices = {*matches.values()}
        self.missed_boxes += [
            BoxError(frame, box[:4], box.label, box.track)
            for box_index, box in enumerate(frame.annotations.boxes)
            if box_index not in matched_indices
        ]
        for index in (indices[position] for position, box_index in matches.items() if box_index is None):
            xywh = boxes.detected_xywh[index].tolist()
            label = boxes.detected_labels[index]
            score = float(boxes.scores[index])
            self.false_detections.append(BoxError(frame, xywh, label, boxes.detected_track_ids[index], score))


def compute_curve(frames: Sequence[DetectedFrame]) -> list[CurvePoint]:
    """Return the precision-recall curve of `frames`, by descending threshold. It needs boxes and detections."""
    box_count = sum(len(frame.annotations.boxes) for frame in frames)
    scores = np.concatenate([np.empty(0), *(frame.boxes.scores for frame in frames)])
    if not (box_count and len(scores)):
        return []
    # Low scores far outnumber the boxes, so ranks are spaced quadratically, which resolves the top of the curve.
    quantiles = np.quantile(scores, 1 - np.linspace(0, 1, _CURVE_THRESHOLD_COUNT) ** 2, method="lower")
    thresholds = np.union1d(quantiles, [frame.min_score for frame in frames if frame.min_score])
    counts = np.zeros((2, len(thresholds)))
    for frame in frames:
        points = xywh_to_cxcywh(frame.boxes.detected_xywh.tolist())
        is_kept = frame.boxes.scores >= thresholds[:, None]
        kept_counts = is_kept.sum(axis=1)
        for kept_count in {*kept_counts.tolist()} - {0}:
            is_same = kept_counts == kept_count
            matches = match_frame(frame.annotations, points[is_kept[is_same.argmax()]])
            counts[0, is_same] += sum(box_index is not None for box_index in matches.values())
            counts[1, is_same] += len(matches)
    rows = zip(thresholds.tolist(), *counts.tolist(), strict=True)
    return [CurvePoint(score, hits / box_count, hits / total) for score, hits, total in rows if total][::-1]


def _select_errors(errors: Sequence[BoxError]) -> list[BoxError]:
    """Return up to `MAX_THUMBNAILS` of `errors`, round-robin over files, and within each file over tracks."""
    by_track = interleave_by_key(errors, lambda error: (error.frame.annotations.path, error.track or id(error)))
    return interleave_by_key(by_track, lambda error: error.frame.annotations.path)[:MAX_THUMBNAILS]


def _crop_images(*galleries: Sequence[BoxError]) -> list[list[ErrorImage]]:
    """Return the image of each error of each gallery. Each frame is decoded once."""
    errors_by_frame = defaultdict[LabelledFrame, list[BoxError]](list)
    for errors in galleries:
        for error in errors:
            errors_by_frame[error.frame.annotations].append(error)
    images = {
        id(error): _crop_image(error, pixels)
        for annotations, pixels in iter_annotated_frames([*errors_by_frame], "Cropping detection errors")
        for error in errors_by_frame[annotations]
    }
    # A box that is annotated on a frame past the end of its video has no image.
    return [[images[id(error)] for error in errors if id(error) in images] for errors in galleries]


def _crop_image(error: BoxError, pixels: Raster) -> ErrorImage:
    x, y, box_width, box_height = error.xywh
    side = round(max(_CONTEXT_RATIO * max(box_width, box_height), _MIN_CONTEXT_SIDE))
    height, width = np.minimum(pixels.shape[:2], side).tolist()
    left = min(max(round(x + (box_width - width) / 2), 0), pixels.shape[1] - width)
    top = min(max(round(y + (box_height - height) / 2), 0), pixels.shape[0] - height)

    def select_visible(xywh: ImageArray) -> list[_Xywh]:
        overlaps = (xywh[:, :2] < (left + width, top + height)) & (xywh[:, :2] + xywh[:, 2:] > (left, top))
        return [*xywh[overlaps.all(axis=1)].tolist()]

    boxes = error.frame.boxes
    return ErrorImage(
        error,
        encode_data_url(np.ma.filled(pixels[top : top + height, left : left + width], 0)),
        (left, top, width, height),
        select_visible(boxes.true_xywh),
        select_visible(boxes.detected_xywh[boxes.scores >= error.frame.min_score]),
    )
