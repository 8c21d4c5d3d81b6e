"""Training chips from the tracks that `detect` finds in annotated video, with the keys that it sends with them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chipnode.detection.detector import Detection, SourceDetector
from chipnode.detection.storage import LoadedDetector
from chipnode.files.annotations import LabelledBox, LabelledFrame
from chipnode.geometry.boxes import xywh_to_cxcywh
from chipnode.pipeline.schedule import ChipSchedule
from chipnode.recognition.preprocessing.cleaning import ChipFormat
from chipnode.utils.progress import iter_with_progress
from chipnode_export.annotated_boxes import assign_tracks, group_by_file, match_detections
from chipnode_export.dataset import ChipDataset
from chipnode_export.frame_loader import iter_clip_frames, sample_class

MAX_TRACKED_CHIP_COUNT = 2000
"""The approximate limit on the chips from tracks, which bounds the time to fit the levels."""


class TrackedChips(NamedTuple):
    """Labelled chips of the tracker's tracks. The chips of each track are in order of time."""

    dataset: ChipDataset
    detections: list[Detection]
    """The detection of each chip of `dataset`."""


class _MatchedDetection(NamedTuple):
    detection: Detection
    frame: LabelledFrame
    box: LabelledBox


def mine_tracked_chips(
    frames: Sequence[LabelledFrame], detector: LoadedDetector, chip_format: ChipFormat, classes: Collection[str]
) -> TrackedChips:
    """Detect and track in each video, and collect the chips that `detect` would classify.

    Args:
        frames: The annotations. Still images are skipped.
        detector: The detector to run.
        chip_format: The format of the frames.
        classes: A chip is kept if it matches an annotated box with one of these labels.

    Returns:
        An evenly spaced sample of each class's chips.

    Raises:
        ChipnodeError: A frame cannot be decoded, or is not in `chip_format`.
    """
    clips = group_by_file(assign_tracks([frame for frame in frames if frame.frame is not None]))
    matches_by_label = defaultdict(list)
    for index, clip in enumerate(iter_with_progress(clips, "Tracking")):
        for match in _match_clip(clip, SourceDetector(detector, chip_format, track_prefix=f"clip{index}")):
            if match.box.label in classes:
                matches_by_label[match.box.label].append(match)
    matches = _sort_by_track_and_time(
        match
        for class_matches in matches_by_label.values()
        for match in sample_class(_sort_by_track_and_time(class_matches), MAX_TRACKED_CHIP_COUNT, len(classes))
    )
    dataset = ChipDataset(
        [match.detection.chip for match in matches],
        [match.box.label for match in matches],
        [match.frame.group for match in matches],
        [f"{match.frame.path}#{match.frame.frame}" for match in matches],
        tracks=[match.box.track for match in matches],
    )
    return TrackedChips(dataset, [match.detection for match in matches])


def _sort_by_track_and_time(matches: Iterable[_MatchedDetection]) -> list[_MatchedDetection]:
    return sorted(matches, key=lambda match: (match.detection.track, match.detection.time_s))


def _match_clip(clip: Sequence[LabelledFrame], detector: SourceDetector) -> Iterator[_MatchedDetection]:
    """Yield each detection in an annotated frame that matches a box, and whose chip is due and not blank."""
    schedules: dict[str | None, ChipSchedule] = {}
    for frame, annotations in iter_clip_frames(clip):
        detections = detector.track_frame(frame.pixels[:, :], frame.time_s)
        if not (annotations and detections):
            continue
        is_due = [schedules.setdefault(item.track, ChipSchedule(item.time_s)).poll(item) for item in detections]
        if not any(is_due):
            continue
        cxcywh = xywh_to_cxcywh([detection.box for detection in detections])
        for index, box in match_detections(annotations.boxes, cxcywh).items():
            detection = detections[index]
            if is_due[index] and np.ptp(detection.chip):
                # A view would keep its whole frame in memory.
                detection.chip = detection.chip.copy()
                yield _MatchedDetection(detection, annotations, box)
