"""Detection for one source: frames in; boxes, tracks and chips out."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import attrgetter

import numpy as np
from msgspec import Struct

from chipnode.detection.chips import crop_chip
from chipnode.detection.frames import check_frame_format, to_linear_plane
from chipnode.detection.storage import LoadedDetector
from chipnode.geometry.boxes import Box, compute_clearances, to_pixel_box, xywh_to_cxcywh
from chipnode.geometry.location import Location
from chipnode.geometry.polygons import Polygon
from chipnode.geometry.scene_polygons import mask_polygons
from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.imaging.arrays import BoolArray, FloatArray, ImageArray
from chipnode.imaging.windowed import Raster
from chipnode.recognition.bundle import Manifest
from chipnode.recognition.preprocessing.cleaning import ChipFormat
from chipnode.recognition.track_policy import Motion
from chipnode.tracking.keyframes import KeyframeTracker
from chipnode.tracking.motion_features import MotionMeter
from chipnode.tracking.tracker import MAX_DETECTION_COUNT, TrackedBoxes


class Detection(Struct, gc=False):
    """One object in one frame."""

    box: Box
    score: float
    """The detector's confidence, from 0 to 1. For a track, it is a moving average."""
    chip: ImageArray
    """The input of the bundle's levels. It is usually a view of the frame."""
    track: str | None = None
    """An id that is unique across sources and runs, or `None` in a still image."""
    time_s: float = 0.0
    """The frame's capture time."""
    is_moving: bool | None = None
    """Whether the object has moved in the last few seconds, or `None` in a still image."""
    zones: list[str] | None = None
    """The zones that contain the box's centre, or `None` if the sensor has no zone. The pipeline sets it."""
    location: Location | None = None
    size_m: tuple[float, float] | None = None
    """The ground distance across the box's width and its height, in a georeferenced scene."""
    motion: Motion | None = None
    """The track's motion, once it has been measured."""

    @property
    def track_number(self) -> int | None:
        """The track's number within its source, from 1."""
        return int(self.track.rpartition("-")[2]) if self.track else None


class CandidateCounts(Struct, gc=False):
    """The totals of a detector's boxes in key frames and still images, and of those that were not reported."""

    total: int = 0
    ignored: int = 0
    """In an ignored region."""
    low_score: int = 0
    """Too weak to start a track, and not needed to continue one."""
    unconfirmed: int = 0
    """Strong enough to start a track that is still too new, or too weak for a stationary one."""
    over_limit: int = 0
    """Beyond the detector's or the tracker's limit on the objects in one frame."""
    tracks: int = 0
    """The number of tracks that have been confirmed."""


class SourceDetector:
    """The detector and the tracker of one source.

    Args:
        detector: The bundle's detector, which several sources may share.
        manifest: The bundle's manifest, which gives the format of the frames.
        counts: The totals to add to. By default they start from zero.
        track_prefix: The start of each track id. The default is random.

    Attributes:
        ignored_regions: Polygons, in the pixels of the next frame. A detection whose centre lies in one is dropped, and
            in a still image their pixels are nodata.
        ended_tracks: The tracks that ended at the frame last passed to `track_frame`.
    """

    def __init__(
        self,
        detector: LoadedDetector,
        manifest: Manifest | ChipFormat,
        counts: CandidateCounts | None = None,
        track_prefix: str | None = None,
    ) -> None:
        self.counts = counts or CandidateCounts()
        self.ended_tracks: list[str] = []
        self._keyframe_scores: list[float] = []
        self._motion_meters = defaultdict[int, MotionMeter](MotionMeter)
        self._detector = detector
        self._manifest = manifest
        self.ignored_regions: Sequence[Polygon] = ()
        self._tracker = KeyframeTracker(self._detect_keyframe, detector.tracker_config)
        self._track_prefix = track_prefix or secrets.token_hex(6)

    def replace_detector(self, detector: LoadedDetector, manifest: Manifest) -> None:
        """Use another bundle's `detector` and `manifest` from the next frame. The tracks continue."""
        self._detector = detector
        self._manifest = manifest
        self._tracker.set_config(detector.tracker_config)

    def detect_still(self, image: Raster, min_score: float | None = None) -> list[Detection]:
        """Detect the objects in a still image or a scene of any size.

        Args:
            image: `[h, w]` or `[h, w, 2]`. NaN and masked pixels are nodata.
            min_score: The lowest score to return. The default is the bundle's threshold.

        Returns:
            The detections, in descending order of score.

        Raises:
            FrameFormatError: `image` has another band count or scale than the bundle takes.
            WindowReadError: A part of `image` cannot be decoded.
        """
        check_frame_format(image, self._manifest)
        image = mask_polygons(image, self.ignored_regions)
        min_score = self._detector.score_threshold if min_score is None else min_score
        boxes = self._drop_ignored(self._detector.still_detector.detect(image, min_score))
        return self._build_detections(image, boxes.xywh.tolist(), boxes.scores.tolist())

    def track_frame(self, image: ImageArray, time_s: float) -> list[Detection]:
        """Track the objects in the next frame of a video.

        Args:
            image: As for `detect_still`.
            time_s: Its capture time.

        Returns:
            The detection of each confirmed track, in descending order of score.

        Raises:
            FrameFormatError: `image` has another band count or scale than the bundle takes.
        """
        check_frame_format(image, self._manifest)
        tracks = self._tracker.update(image, time_s, to_linear_plane(image, self._manifest.scale))
        self.ended_tracks = [f"{self._track_prefix}-{number}" for number in tracks.ended_track_ids]
        for track_id in tracks.ended_track_ids:
            self._motion_meters.pop(track_id, None)
        if tracks.is_keyframe:
            self._count_unreported(tracks)
        if not len(tracks):
            return []
        boxes = sorted(tracks.boxes, key=attrgetter("score"), reverse=True)
        if self.ignored_regions:
            # Between key frames, a track can enter an ignored region.
            boxes = list(compress(boxes, ~self._find_ignored(np.array([box.xywh for box in boxes]))))
        detections = self._build_detections(image, [box.xywh for box in boxes], [box.score for box in boxes])
        for detection, box in zip(detections, boxes, strict=True):
            detection.track = f"{self._track_prefix}-{box.track_id}"
            detection.time_s = time_s
            detection.is_moving = box.is_moving
            meter = self._motion_meters[box.track_id]
            meter.add_box(box.xywh, time_s)
            detection.motion = meter.motion
        return detections

    def _detect_keyframe(self, image: ImageArray) -> ScoredBoxes:
        min_score = self._detector.tracker_config.candidate_threshold
        boxes = self._drop_ignored(self._detector.video_detector.detect(image, min_score))
        self._keyframe_scores = boxes.scores.tolist()
        return boxes

    def _count_unreported(self, tracks: TrackedBoxes) -> None:
        """Count the key frame's boxes in excess of `tracks`, which are taken to have used the highest scores."""
        counts = self.counts
        scores = self._keyframe_scores[len(tracks) :]
        if scores:
            high_score_count = sum(score >= self._detector.tracker_config.moving_threshold for score in scores)
            over_limit_count = max(len(tracks) + high_score_count - MAX_DETECTION_COUNT, 0)
            over_limit_count = min(over_limit_count, high_score_count)
            counts.low_score += len(scores) - high_score_count
            counts.unconfirmed += high_score_count - over_limit_count
            counts.over_limit += over_limit_count
        if len(tracks):
            counts.tracks = max(counts.tracks, *(box.track_id for box in tracks.boxes))

    def _drop_ignored(self, boxes: ScoredBoxes) -> ScoredBoxes:
        """Count the detector's `boxes`, and return those outside the ignored regions."""
        kept_boxes = boxes.select(~self._find_ignored(boxes.xywh)) if self.ignored_regions else boxes
        self.counts.total += len(boxes) + boxes.dropped_count
        self.counts.over_limit += boxes.dropped_count
        self.counts.ignored += len(boxes) - len(kept_boxes)
        return kept_boxes

    def _find_ignored(self, xywh: FloatArray) -> BoolArray:
        centers = xywh_to_cxcywh(xywh)
        is_ignored: BoolArray = np.any([region.contains_points(centers) for region in self.ignored_regions], axis=0)
        return is_ignored

    def _build_detections(
        self, image: Raster, xywh: Iterable[Sequence[float]], scores: Sequence[float]
    ) -> list[Detection]:
        cxcywh = [[x + width / 2, y + height / 2, width, height] for x, y, width, height in xywh]
        min_side = self._detector.min_chip_side
        min_sides = compute_clearances(cxcywh, min_side) if self._detector.isolates_chips else [min_side] * len(scores)
        boxes = [to_pixel_box(x, y, width, height, image.shape) for x, y, width, height in cxcywh]
        # From top to bottom, the chips of a scene that is read by windows share its decoded strips.
        crops = sorted(enumerate(min_sides), key=lambda crop: boxes[crop[0]][1])
        chips = {index: crop_chip(image, boxes[index], side) for index, side in crops}
        return [Detection(boxes[index], score, chips[index]) for index, score in enumerate(scores)]
