"""Scoring detections and tracks against annotated boxes, by containment of centres.

Annotated boxes are often loose, so a detection is correct if its centre lies in a box, whatever their IoU.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from chipnode.files.annotations import LabelledFrame
from chipnode.files.video import DEFAULT_FPS
from chipnode.geometry.boxes import (
    Box,
    compute_containment,
    is_inside_any,
    xywh_to_cxcywh,
)
from chipnode.imaging.arrays import FloatArray
from chipnode.pipeline.classifier import ClassifiedDetection
from chipnode_export.annotated_boxes import (
    assign_object_ids,
    compare_labels,
    has_identities,
    match_nearest,
    stack_cxcywh,
)

MIN_TRACK_FRAME_COUNT = 30
"""Where identities are annotated, an object or a track in fewer annotated frames is neither missed nor false."""


class DetectionMetrics(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The metrics of `evaluate` on boxes. A metric is `None` if the data has nothing to measure it on."""

    frames: int
    """The number of frames that were scored."""
    boxes: int
    """The number of annotated boxes in them."""
    found_f1: float | None
    """F1 with classes ignored. A detection is correct if its centre lies in an annotated box."""
    found_recall: float | None
    """Recall with classes ignored."""
    named_f1: float | None
    """F1 where the label must be correct too."""
    named_precision: float | None
    """Precision where the label must be correct too."""
    false_per_frame: float | None
    """The mean number of false detections in a frame."""
    objects: int
    """The number of distinct annotated objects in video."""
    objects_tracked: float | None
    """The fraction of those objects that have a track."""
    tracks_per_object: float | None
    """The mean number of tracks of an object that has any."""
    false_tracks: int
    """The number of tracks that belong to no object."""
    false_tracks_per_minute: float | None
    """`false_tracks`, divided by the total duration of the annotated video frames."""
    ap50: float | None
    """Average precision at IoU 0.5, with classes ignored."""
    map50: float | None
    """Average precision at IoU 0.5, averaged over classes."""
    map50_95: float | None
    """Average precision, averaged over classes and over IoU 0.5 to 0.95."""
    idf1: float | None = None
    """Identity F1, if the boxes have identities."""
    hota: float | None = None
    """Higher-order tracking accuracy, if the boxes have identities."""


class TrackMatch(NamedTuple):
    """The object that a track belongs to, or `None` for a false track, and the track's annotated frames."""

    object_id: Hashable | None
    frame_count: int


def match_tracks(
    clip: Sequence[LabelledFrame], detections: Iterable[tuple[int, Box, str]], fps: float = DEFAULT_FPS
) -> dict[str, TrackMatch]:
    """Assign each track to the object that holds most of its detections. It is false if more of them lie in no box.

    If the boxes have identities, a detection counts for every box that contains its centre, as objects may overlap.
    Otherwise it counts only for the box that `match_frame` assigns to it.

    Args:
        clip: One video's annotations.
        detections: The frame index, box and track id of each detection.
        fps: The video's frame rate.

    Returns:
        The match of each track that has a detection in an annotated frame, outside the ignored regions.
    """
    detections_by_frame = defaultdict(list)
    for frame_index, box, track_id in detections:
        detections_by_frame[frame_index].append((box, track_id))
    is_one_to_one = not has_identities(clip)
    votes: defaultdict[str, Counter[Hashable | None]] = defaultdict(Counter)
    frame_counts: Counter[str] = Counter()
    for frame, object_ids in zip(clip, assign_object_ids(clip, fps), strict=True):
        frame_detections = detections_by_frame[frame.frame or 0]
        points = xywh_to_cxcywh([box for box, _ in frame_detections])
        containment = compute_containment(stack_cxcywh(frame.boxes), points)
        for index, box_index in match_frame(frame, points).items():
            track_id = frame_detections[index][1]
            box_indices = np.flatnonzero(containment[:, index]).tolist()
            if is_one_to_one:
                box_indices = [] if box_index is None else [box_index]
            votes[track_id].update([object_ids[voted_index] for voted_index in box_indices] or [None])
            frame_counts[track_id] += 1
    return {
        track_id: TrackMatch(counts.most_common(1)[0][0], frame_counts[track_id]) for track_id, counts in votes.items()
    }


@dataclass
class DetectionMetricsAccumulator:
    """Running counts of boxes, detections and tracks, over the clips that have been scored."""

    frame_count: int = 0
    box_count: int = 0
    detection_count: int = 0
    true_positive_count: int = 0
    label_count: int = 0
    correct_label_count: int = 0
    object_count: int = 0
    false_track_count: int = 0
    video_duration_s: float = 0.0
    track_counts: list[int] = field(default_factory=list)
    """The number of tracks of each object that has any."""
    net_true_positives: list[int] = field(default_factory=list)
    """For each file, the true positives minus the false positives."""

    def add_clip(
        self, clip: Sequence[LabelledFrame], detections: Mapping[int, Sequence[ClassifiedDetection]], fps: float | None
    ) -> None:
        """Score one file. A detection in a frame without annotations, or in an ignored region, does not count.

        Args:
            clip: The file's annotations.
            detections: Its detections, by frame index.
            fps: Its frame rate, or `None` for a still image.
        """
        self.net_true_positives.append(
            sum(self._add_frame(frame, detections.get(frame.frame or 0, ())) for frame in clip)
        )
        if not fps:
            return
        min_frame_count = MIN_TRACK_FRAME_COUNT if has_identities(clip) else 1
        frame_counts = Counter(object_id for object_ids in assign_object_ids(clip, fps) for object_id in object_ids)
        scored_ids = {object_id for object_id, count in frame_counts.items() if count >= min_frame_count}
        tracked_boxes = (
            (frame_index, classified.detection.box, classified.detection.track or "")
            for frame_index, frame_detections in detections.items()
            for classified in frame_detections
        )
        matches = match_tracks(clip, tracked_boxes, fps).values()
        self.object_count += len(scored_ids)
        self.false_track_count += sum(
            match.object_id is None and match.frame_count >= min_frame_count for match in matches
        )
        self.track_counts += Counter(match.object_id for match in matches if match.object_id in scored_ids).values()
        self.video_duration_s += len(clip) / fps

    def compute_metrics(self) -> DetectionMetrics:
        """Return the metrics so far, with `None` for those that match by IoU."""
        return DetectionMetrics(
            frames=self.frame_count,
            boxes=self.box_count,
            found_f1=_compute_ratio(2 * self.true_positive_count, self.box_count + self.detection_count),
            found_recall=_compute_ratio(self.true_positive_count, self.box_count),
            named_f1=_compute_ratio(2 * self.correct_label_count, self.box_count + self.label_count),
            named_precision=_compute_ratio(self.correct_label_count, self.label_count),
            false_per_frame=_compute_ratio(self.detection_count - self.true_positive_count, self.frame_count),
            objects=self.object_count,
            objects_tracked=_compute_ratio(len(self.track_counts), self.object_count),
            tracks_per_object=_compute_ratio(sum(self.track_counts), len(self.track_counts)),
            false_tracks=self.false_track_count,
            false_tracks_per_minute=_compute_ratio(60 * self.false_track_count, self.video_duration_s),
            ap50=None,
            map50=None,
            map50_95=None,
        )

    def _add_frame(self, frame: LabelledFrame, detections: Sequence[ClassifiedDetection]) -> int:
        """Score one frame, and return its true positives minus its false positives."""
        cxcywh = stack_cxcywh(frame.boxes)
        points = xywh_to_cxcywh([classified.detection.box for classified in detections])
        labels = [classified.label for classified in detections]
        matches = match_frame(frame, points)
        true_positive_count = sum(box_index is not None for box_index in matches.values())
        is_correct = compute_containment(cxcywh, points) & compare_labels(frame.boxes, labels)
        self.frame_count += 1
        self.box_count += len(cxcywh)
        self.detection_count += len(matches)
        self.true_positive_count += true_positive_count
        self.label_count += sum(labels[index] is not None for index in matches)
        self.correct_label_count += len(match_nearest(cxcywh, points, is_correct))
        return 2 * true_positive_count - len(matches)


def match_frame(frame: LabelledFrame, points: FloatArray) -> dict[int, int | None]:
    """Return each point's box index, or `None` for a false positive. One in an ignored region is omitted."""
    cxcywh = stack_cxcywh(frame.boxes)
    matches = match_nearest(cxcywh, points, compute_containment(cxcywh, points))
    is_ignored = is_inside_any(stack_cxcywh(frame.ignored), points)
    return {index: matches.get(index) for index in range(len(points)) if index in matches or not is_ignored[index]}


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
