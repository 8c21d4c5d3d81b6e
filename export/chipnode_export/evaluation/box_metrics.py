"""The standard detection and tracking metrics: COCO's average precision, IDF1 and HOTA.

Average precision comes from faster-coco-eval. IDF1 and HOTA come from motrics, which gives TrackEval's numbers;
TrackEval itself requires opencv-python, which cannot be installed beside opencv-python-headless.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import motrics
import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray

from chipnode.geometry.boxes import is_inside_any, xywh_to_cxcywh
from chipnode.utils.errors import ChipnodeError

type _Array = NDArray[np.float64]

_COCO_MAX_DETECTION_COUNT = 100
_MATCH_IOU = 0.5


@dataclass(frozen=True, kw_only=True)
class EvaluatedFrame:
    """The ground truth and the detections of one image. Boxes are `[n, 4]`: left, top, width and height."""

    true_xywh: _Array
    true_labels: Sequence[str]
    detected_xywh: _Array
    detected_labels: Sequence[str | None]
    """The most likely label of each detection. One without a label counts only where classes are ignored."""
    scores: _Array
    ignored_xywh: _Array = field(default_factory=lambda: np.empty((0, 4)))
    """Regions in which a detection that matches no true box is not a false positive."""
    true_track_ids: Sequence[Hashable] = ()
    """The identity of each true box within its video. Only `compute_tracking_metrics` uses track ids."""
    detected_track_ids: Sequence[Hashable] = ()


@dataclass(frozen=True)
class AveragePrecisionMetrics:
    """COCO's average precision, from 0 to 1."""

    ap50: float
    """At IoU 0.5, with classes ignored."""
    map50: float
    """At IoU 0.5, averaged over the classes of the ground truth."""
    map50_95: float
    """The same, averaged over IoU 0.5 to 0.95."""


@dataclass(frozen=True)
class TrackingMetrics:
    """Tracking accuracy with classes ignored, from 0 to 1."""

    idf1: float
    """The F1 score of boxes under the best one-to-one mapping of tracks to identities, at IoU 0.5."""
    hota: float
    """The geometric mean of detection and association accuracy, averaged over IoU 0.05 to 0.95."""


def compute_average_precision(frames: Sequence[EvaluatedFrame]) -> AveragePrecisionMetrics | None:
    """Compute average precision as COCO does.

    COCO's limit of 100 detections an image is lifted if an image has more true boxes than that.

    Args:
        frames: The images. Their detections should include low scores, as the metric integrates over all thresholds.

    Returns:
        The metrics, or `None` if there is no true box.
    """
    labels = sorted({label for frame in frames for label in frame.true_labels})
    if not labels:
        return None
    by_class = _compute_precisions(frames, {label: index + 1 for index, label in enumerate(labels)})
    all_labels = {*labels, *(label for frame in frames for label in frame.detected_labels)}
    class_agnostic = _compute_precisions(frames, dict.fromkeys(all_labels, 1))
    return AveragePrecisionMetrics(float(class_agnostic[0].mean()), float(by_class[0].mean()), float(by_class.mean()))


def compute_tracking_metrics(videos: Iterable[Sequence[EvaluatedFrame]]) -> TrackingMetrics | None:
    """Compute IDF1 and HOTA, combined over videos as TrackEval combines sequences.

    Args:
        videos: The labelled frames of each video, with track ids.

    Returns:
        The metrics, or `None` if there is no true box.

    Raises:
        ChipnodeError: A frame lacks one distinct track id for each box.
    """
    true_box_count = 0
    box_count = 0
    identity_match_count = 0
    match_counts = []
    association_accuracies = []
    for frames in videos:
        is_kept = [~_find_ignored_detections(frame) for frame in frames]
        true_ids = _encode_track_ids([(frame.true_track_ids, frame.true_xywh) for frame in frames])
        true_boxes = [frame.true_xywh.tolist() for frame in frames]
        all_detected_ids = _encode_track_ids([(frame.detected_track_ids, frame.detected_xywh) for frame in frames])
        detected_ids = [np.compress(mask, ids).tolist() for ids, mask in zip(all_detected_ids, is_kept, strict=True)]
        detected_boxes = [frame.detected_xywh[mask].tolist() for frame, mask in zip(frames, is_kept, strict=True)]
        identity = motrics.compute_identity(true_ids, true_boxes, detected_ids, detected_boxes, _MATCH_IOU, "xywh")
        hota = motrics.compute_hota(true_ids, true_boxes, detected_ids, detected_boxes, "xywh")
        true_box_count += identity.idtp + identity.idfn
        box_count += 2 * identity.idtp + identity.idfn + identity.idfp
        identity_match_count += identity.idtp
        match_counts.append(hota.hota_tp_alphas)
        association_accuracies.append(hota.assa_alphas)
    if not true_box_count:
        return None
    # HOTA² = DetA × AssA, where DetA = TP / (TP + FN + FP), and AssA is the videos' mean weighted by TP.
    association_sums = np.multiply(match_counts, association_accuracies).sum(axis=0)
    hota_by_iou = np.sqrt(association_sums / (box_count - np.sum(match_counts, axis=0)))
    return TrackingMetrics(2 * identity_match_count / box_count, float(hota_by_iou.mean()))


def _compute_precisions(frames: Sequence[EvaluatedFrame], category_ids: dict[str | None, int]) -> _Array:
    """Return COCO's interpolated precision, `[IoU thresholds, recalls, categories]`."""
    categories = sorted(set(category_ids.values()))
    truths: list[dict[str, Any]] = []
    detections: list[dict[str, Any]] = []
    for image_id, frame in enumerate(frames, 1):
        for xywh, true_label in zip(frame.true_xywh.tolist(), frame.true_labels, strict=True):
            truths.append({"image_id": image_id, "category_id": category_ids[true_label], "bbox": xywh, "iscrowd": 0})
        for xywh in frame.ignored_xywh.tolist():
            truths += [{"image_id": image_id, "category_id": id_, "bbox": xywh, "iscrowd": 1} for id_ in categories]
        rows = zip(frame.detected_xywh.tolist(), frame.detected_labels, frame.scores.tolist(), strict=True)
        detections += [
            {"image_id": image_id, "category_id": category_ids[label], "bbox": xywh, "score": score}
            for xywh, label, score in rows
            if label in category_ids
        ]
    evaluator = COCOeval_faster(
        _build_dataset(truths, len(frames), categories), _build_dataset(detections, len(frames), categories), "bbox"
    )
    evaluator.params.areaRng = [[0, np.inf]]
    evaluator.params.areaRngLbl = ["all"]
    is_crowded = any(len(frame.true_xywh) > _COCO_MAX_DETECTION_COUNT for frame in frames)
    evaluator.params.maxDets = [max(len(detections), 1) if is_crowded else _COCO_MAX_DETECTION_COUNT]
    evaluator.evaluate()
    evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"][..., 0, 0], np.float64)


def _build_dataset(annotations: list[dict[str, Any]], image_count: int, category_ids: list[int]) -> COCO:
    for annotation_id, annotation in enumerate(annotations, 1):
        annotation["id"] = annotation_id
        annotation["area"] = annotation["bbox"][2] * annotation["bbox"][3]
    return COCO(
        {
            "images": [{"id": index + 1} for index in range(image_count)],
            "categories": [{"id": category_id} for category_id in category_ids],
            "annotations": annotations,
        }
    )


def _encode_track_ids(frames: list[tuple[Sequence[Hashable], _Array]]) -> list[list[int]]:
    """Map the track ids of one video to integers. Each item of `frames` is a frame's ids and its boxes."""
    codes: dict[Hashable, int] = {}
    for track_ids, xywh in frames:
        if not len(set(track_ids)) == len(track_ids) == len(xywh):
            raise ChipnodeError(
                f"a frame with {len(xywh)} boxes has the track ids {list(track_ids)}; give each box a distinct `track`"
            )
    return [[codes.setdefault(track_id, len(codes)) for track_id in track_ids] for track_ids, _ in frames]


def _find_ignored_detections(frame: EvaluatedFrame) -> NDArray[np.bool_]:
    """Return a mask of the detections that match no true box, and are centred in an ignored region."""
    is_ignored = is_inside_any(xywh_to_cxcywh(frame.ignored_xywh), xywh_to_cxcywh(frame.detected_xywh))
    if is_ignored.any():
        matching = motrics.match_boxes(
            frame.true_xywh.tolist(), frame.detected_xywh.tolist(), _MATCH_IOU, box_format="xywh"
        )
        is_ignored[[detection_index for _, detection_index in matching.matches]] = False
    return is_ignored
