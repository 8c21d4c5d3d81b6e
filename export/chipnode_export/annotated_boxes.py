"""Annotated boxes as arrays, and the identity of each box's object."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from chipnode.files.annotations import LabelledBox, LabelledFrame
from chipnode.files.video import DEFAULT_FPS
from chipnode.geometry.boxes import CENTER, SIZE, assign_greedily, compute_containment, xywh_to_cxcywh
from chipnode.imaging.arrays import BoolArray, FloatArray

_MAX_LINK_DISTANCE = 3
"""The maximum distance, in box sizes, from an object's previous box to its next. Each elapsed frame adds one."""
_MAX_LINK_GAP_S = 1.0


def stack_xywh(boxes: Iterable[LabelledBox]) -> NDArray[np.float64]:
    """Return the left, top, width and height of `boxes` as `[n, 4]`."""
    return np.array([box[:4] for box in boxes], np.float64).reshape(-1, 4)


def compare_labels(boxes: Sequence[LabelledBox], labels: Sequence[str | None]) -> BoolArray:
    """Return whether each box has each of `labels`, as `[len(boxes), len(labels)]`."""
    is_equal = np.array([[box.label == label for label in labels] for box in boxes], np.bool_)
    return is_equal.reshape(len(boxes), len(labels))


def stack_cxcywh(boxes: Iterable[LabelledBox]) -> FloatArray:
    """Return the centre and the size of `boxes` as `[n, 4]`."""
    return xywh_to_cxcywh(stack_xywh(boxes))


def group_by_file(frames: Sequence[LabelledFrame]) -> list[list[LabelledFrame]]:
    """Group `frames` into clips, each with one file's frames in order. A still image is a clip of one frame.

    A frame that several box lists annotate occurs once, with the boxes of all of them.
    """
    merged_frames: dict[tuple[Path, int], LabelledFrame] = {}
    for frame in frames:
        key = frame.path, frame.frame or 0
        if (first := merged_frames.setdefault(key, frame)) is not frame:
            boxes = tuple(dict.fromkeys(first.boxes + frame.boxes))
            merged_frames[key] = first._replace(boxes=boxes, ignored=first.ignored + frame.ignored)
    ordered_frames = [merged_frames[key] for key in sorted(merged_frames)]
    return [list(clip) for _, clip in groupby(ordered_frames, lambda frame: frame.path)]


def match_nearest(cxcywh: FloatArray, points: FloatArray, is_allowed: BoolArray) -> dict[int, int]:
    """Match `points` to boxes one to one, nearest first, where `is_allowed[box, point]`. Return each point's box."""
    box_indices, point_indices = is_allowed.nonzero()
    distances = np.hypot(*(cxcywh[box_indices, CENTER] - points[point_indices, CENTER]).T)
    return assign_greedily(zip(distances.tolist(), box_indices.tolist(), point_indices.tolist(), strict=True))


def match_detections(boxes: Sequence[LabelledBox], detected_cxcywh: FloatArray) -> dict[int, LabelledBox]:
    """Return the box of each detection that has one, by index. Each must contain the other's centre."""
    true_cxcywh = stack_cxcywh(boxes)
    is_allowed = compute_containment(true_cxcywh, detected_cxcywh) & compute_containment(detected_cxcywh, true_cxcywh).T
    matches = match_nearest(true_cxcywh, detected_cxcywh, is_allowed)
    return {detection_index: boxes[box_index] for detection_index, box_index in matches.items()}


def has_identities(clip: Sequence[LabelledFrame]) -> bool:
    """Return `True` if `clip` is a video with boxes, all of which have a `track`."""
    track_ids = {box.track for frame in clip for box in frame.boxes}
    return clip[0].frame is not None and bool(track_ids) and "" not in track_ids


def assign_object_ids(clip: Sequence[LabelledFrame], fps: float = DEFAULT_FPS) -> list[list[Hashable]]:
    """Return the object id of each box in each frame of `clip`, whose frame rate is `fps`.

    That is its `track`. Without identities, boxes of one label are linked by nearest centre, across gaps under 1 s.
    """
    if has_identities(clip):
        return [[box.track for box in frame.boxes] for frame in clip]
    latest_boxes: dict[Hashable, tuple[int, LabelledBox]] = {}
    object_count = 0
    object_ids_by_frame = []
    for frame in clip:
        frame_index = frame.frame or 0
        latest_boxes = {
            object_id: (index, box)
            for object_id, (index, box) in latest_boxes.items()
            if frame_index - index < _MAX_LINK_GAP_S * fps
        }
        previous_boxes = [box for _, box in latest_boxes.values()]
        previous_cxcywh = stack_cxcywh(previous_boxes)
        cxcywh = stack_cxcywh(frame.boxes)
        max_distances = np.sqrt(previous_cxcywh[:, SIZE].prod(axis=1))
        max_distances *= [_MAX_LINK_DISTANCE + frame_index - index for index, _ in latest_boxes.values()]
        distances = np.linalg.norm(previous_cxcywh[:, None, CENTER] - cxcywh[:, CENTER], axis=2)
        is_same_label = compare_labels(previous_boxes, [box.label for box in frame.boxes])
        matches = match_nearest(previous_cxcywh, cxcywh, (distances <= max_distances[:, None]) & is_same_label)
        previous_ids = list(latest_boxes)
        object_ids: list[Hashable] = []
        for box_index, box in enumerate(frame.boxes):
            object_count += box_index not in matches
            object_ids.append(previous_ids[matches[box_index]] if box_index in matches else object_count)
            latest_boxes[object_ids[-1]] = frame_index, box
        object_ids_by_frame.append(object_ids)
    return object_ids_by_frame


def assign_tracks(frames: Sequence[LabelledFrame]) -> list[LabelledFrame]:
    """Return `frames` in the order of `group_by_file`, each box of a video with a `track` unique to its object."""
    tracked_frames = []
    for clip in group_by_file(frames):
        for frame, object_ids in zip(clip, assign_object_ids(clip), strict=True):
            boxes = (
                box._replace(track="" if frame.frame is None else f"{frame.path}:{box.label}:{object_id}")
                for box, object_id in zip(frame.boxes, object_ids, strict=True)
            )
            tracked_frames.append(frame._replace(boxes=tuple(boxes)))
    return tracked_frames
