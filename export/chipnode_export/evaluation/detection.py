"""Measuring a bundle on a box list, through the pipeline that `chipnode detect` runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from chipnode.files.annotations import LabelledFrame
from chipnode.pipeline.api import Detector
from chipnode.pipeline.classifier import ClassifiedDetection
from chipnode.pipeline.pipeline import PipelineOptions
from chipnode.recognition.recognizer import Recognizer
from chipnode.utils.progress import iter_with_progress
from chipnode_export.annotated_boxes import group_by_file, has_identities, stack_xywh
from chipnode_export.detection.scoring import DetectionMetrics, DetectionMetricsAccumulator
from chipnode_export.evaluation.box_metrics import EvaluatedFrame, compute_average_precision, compute_tracking_metrics
from chipnode_export.frame_loader import iter_clip_frames

AP_MIN_SCORE = 0.05
"""Average precision integrates over thresholds, so in still images it includes detections down to this score."""

_NO_PIXELS = np.empty((0, 0), np.uint8)


class ClipDetections(NamedTuple):
    """The detections in one file, without their chips."""

    by_frame: dict[int, list[ClassifiedDetection]]
    """The detections by frame index, for every frame that was decoded."""
    fps: float | None
    """The frame rate, or `None` for a still image."""


class DetectedFrame(NamedTuple):
    """An annotated frame with its detections. `detect` reports only those with at least `min_score`."""

    annotations: LabelledFrame
    boxes: EvaluatedFrame
    min_score: float


class DetectionEvaluation(NamedTuple):
    """A bundle's metrics on a box list."""

    metrics: DetectionMetrics
    net_true_positives: list[int]
    """For each file, the true positives minus the false positives."""
    frames: Sequence[DetectedFrame] = ()


def detect_clip(detector: Detector, clip: Sequence[LabelledFrame], min_score: float | None = None) -> ClipDetections:
    """Run `detector` on the file of `clip`, up to its last annotated frame. `min_score` applies to a still image."""
    frames = (frame for frame, _ in iter_clip_frames(clip))
    by_frame = {}
    fps = None
    for result in filter(None, detector.process(frames, PipelineOptions(min_score=min_score, batched=True))):
        by_frame[result.frame.index] = result.classified
        fps = result.frame.source.fps
        for detection in result.detections:
            # A chip is a view, which would keep its whole frame in memory.
            detection.chip = _NO_PIXELS
    return ClipDetections(by_frame, fps)


def evaluate_detection(recognizer: Recognizer, frames: Sequence[LabelledFrame]) -> DetectionEvaluation:
    """Measure the detector, the tracker and the levels of the bundle in `recognizer` on the annotated `frames`.

    Raises:
        ChipnodeError: A frame cannot be decoded or is not in the bundle's format, or two of its boxes share a `track`.
    """
    detector = Detector(recognizer)
    accumulator = DetectionMetricsAccumulator()
    detected_frames = []
    videos_with_identities = []
    for clip in iter_with_progress(group_by_file(frames), "Detecting"):
        by_frame, fps = detect_clip(detector, clip, min(AP_MIN_SCORE, detector.score_threshold))
        evaluated_clip = [_build_evaluated_frame(frame, by_frame.get(frame.frame or 0, [])) for frame in clip]
        min_score = 0 if fps else detector.score_threshold
        detected_frames += [DetectedFrame(*pair, min_score) for pair in zip(clip, evaluated_clip, strict=True)]
        if has_identities(clip) or (fps and not any(frame.boxes for frame in clip)):
            videos_with_identities.append(evaluated_clip)
        if not fps:
            by_frame[0] = [
                classified for classified in by_frame[0] if classified.detection.score >= detector.score_threshold
            ]
        accumulator.add_clip(clip, by_frame, fps)
    metrics = accumulator.compute_metrics()
    evaluated_frames = [frame.boxes for frame in detected_frames]
    for iou_metrics in compute_average_precision(evaluated_frames), compute_tracking_metrics(videos_with_identities):
        if iou_metrics:
            metrics = replace(metrics, **vars(iou_metrics))
    return DetectionEvaluation(metrics, accumulator.net_true_positives, detected_frames)


def _build_evaluated_frame(frame: LabelledFrame, detections: Sequence[ClassifiedDetection]) -> EvaluatedFrame:
    return EvaluatedFrame(
        true_xywh=stack_xywh(frame.boxes),
        true_labels=[box.label for box in frame.boxes],
        true_track_ids=[box.track for box in frame.boxes],
        ignored_xywh=stack_xywh(frame.ignored),
        detected_xywh=np.array([classified.detection.box for classified in detections], np.float64).reshape(-1, 4),
        detected_labels=[classified.decision.best for classified in detections],
        detected_track_ids=[classified.detection.track for classified in detections],
        scores=np.array([classified.detection.score for classified in detections], np.float64),
    )
