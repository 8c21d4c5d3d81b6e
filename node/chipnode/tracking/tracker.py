"""The multi-object tracker: detections in, boxes with identities out.

Tracks are objects with Python floats, not rows of arrays. The detector evicts NumPy's code from the processor's caches
before every update, so a hundred calls on short arrays cost several times as much as these loops.
"""

import math
from collections.abc import Mapping, Sequence

import cv2
from msgspec import Struct

from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.imaging.arrays import ImageArray
from chipnode.tracking.association import CandidatePair, find_candidate_pairs, solve_assignment
from chipnode.tracking.camera_motion import CameraMotionEstimator
from chipnode.tracking.config import TrackerConfig
from chipnode.tracking.kalman import AxisFilter, BoxKalmanFilter, BoxMeasurement, FloatBox, Point
from chipnode.tracking.motion import MotionClassifier
from chipnode.tracking.reidentification import MAX_CANDIDATES, find_nearest_object
from chipnode.tracking.track import Track
from chipnode.utils.errors import ChipnodeError

MAX_DETECTION_COUNT = 3000
"""The maximum number of a frame's detections that are tracked, by descending score. It bounds time and memory."""

_MIN_TIMEOUT_FRAMES = 2.5
"""The minimum timeout of a track in frame intervals, so that it survives one missed detection at any frame rate."""
_TENTATIVE_COST = 2.0
"""Added to the cost of an unconfirmed track, so that a duplicate cannot take a confirmed track's detection."""
_LOW_SCORE_COST = 2.0
"""Added to the cost of a low-score detection, which must therefore be close to a track's prediction."""
_MAX_START_IOU = 0.25
"""A detection that overlaps a higher-scoring one by more than this is usually a duplicate, so it starts no track."""
_FAST_SPEED_FACTOR = 4.0
"""A new track without a second detection is tried again with this multiple of `initial_speed`."""
_FAST_MAX_COST = 9.0
"""The maximum cost in that attempt, which only has to beat leaving both the track and the detection unmatched."""
_MERGED_DISTANCE = 0.7
"""A detection covers a second object if that object's track is within this many box sizes of its centre."""
_MIN_CROSSING_SPEED = 1.0
"""Two tracks are crossing above this relative speed, in box sizes a second. Slower ones may be of one object."""
_PENDING_S = 0.5
"""For how long after its confirmation time an unconfirmed track with a high score counts as pending."""


class TrackedBox(Struct, gc=False):
    """A confirmed track in one frame."""

    track_id: int
    """The identity, from 1 in order of confirmation. A tracker never gives it to another object."""
    xywh: FloatBox
    """Left, top, width and height in pixels. The box may extend beyond the frame's edge."""
    score: float
    """The moving average of the track's detection scores."""
    is_moving: bool
    """Whether the object has moved in the last few seconds, relative to both the scene and the image."""
    velocity: Point
    """The velocity relative to the scene at the last key frame, in pixels a second."""
    is_missed: bool
    """Whether the detector missed the object in the last key frame."""

    def move_to(self, left: float, top: float) -> TrackedBox:
        """Return a copy whose box has this top-left corner."""
        xywh = left, top, self.xywh[2], self.xywh[3]
        return TrackedBox(self.track_id, xywh, self.score, self.is_moving, self.velocity, self.is_missed)


class TrackedBoxes(Struct, frozen=True, gc=False):
    """The tracker's result for one frame."""

    boxes: list[TrackedBox]
    """The confirmed tracks, oldest first."""
    ended_track_ids: tuple[int, ...] = ()
    """The confirmed tracks that ended at this frame. Each is listed once, and never reported again."""
    is_keyframe: bool = True
    """Whether the boxes come from detections in this frame."""

    def __len__(self) -> int:
        return len(self.boxes)


class Tracker:
    """A tracker for one source, with ByteTrack's two association stages and camera-motion compensation.

    Example:
        >>> tracker = Tracker(TrackerConfig())
        >>> for index, frame in enumerate(frames):
        ...     tracks = tracker.update(frame, index / 30, detect(frame))
    """

    def __init__(self, config: TrackerConfig) -> None:
        self.config = config
        """The parameters, which may be replaced between frames."""
        self._tracks: list[Track] = []
        self._reported_tracks: list[Track] = []
        self._reported_boxes: list[TrackedBox] = []
        self._shape: tuple[int, ...] = (1, 1)
        self._camera = CameraMotionEstimator(self._shape)
        self._camera_offset = self._camera.offset
        self._is_camera_moving = False
        self._time_s = -math.inf
        self._interval_s = math.inf
        self._track_count = 0

    def update(
        self,
        frame: ImageArray,
        time_s: float,
        detections: ScoredBoxes,
        located_centers: Mapping[int, Point] | None = None,
    ) -> TrackedBoxes:
        """Associate the detections of the next frame with the tracks.

        Args:
            frame: `[height, width]` pixels. A change of shape ends all tracks.
            time_s: The frame's capture time. A time before the previous frame's ends all tracks.
            detections: The detector's boxes in `frame`, down to `candidate_threshold` or lower.
            located_centers: By track id, centres in `frame` that were measured by other means than the detector.

        Returns:
            The tracks to report in `frame`, and those that have ended.

        Raises:
            ChipnodeError: `frame` is not two-dimensional, or `time_s` is not finite.
        """
        if frame.ndim != 2 or not frame.size or not math.isfinite(time_s):
            raise ChipnodeError(
                f"cannot track a frame of shape {frame.shape} at time_s={time_s}; "
                "pass [height, width] pixels and a finite time"
            )
        if frame.shape != self._shape or time_s < self._time_s:
            ended_track_ids = self.end_all_tracks()
            self._shape = frame.shape
            self._camera = CameraMotionEstimator(frame.shape)
        else:
            ended_track_ids = self._expire_tracks(time_s)

        config = self.config
        boxes: list[BoxMeasurement] = []
        high_score_xywh = []
        for (left, top, width, height), score in zip(detections.xywh.tolist(), detections.scores.tolist(), strict=True):
            if score >= config.candidate_threshold and width > 0 and height > 0 and len(boxes) < MAX_DETECTION_COUNT:
                boxes.append(BoxMeasurement(left + width / 2, top + height / 2, width, height, score))
                if score >= config.moving_threshold:
                    high_score_xywh.append((left, top, width, height))
        self._camera.update(frame, high_score_xywh)
        self._predict(time_s)
        for track in self._tracks:
            track.is_located = bool(located_centers and self._apply_location(track, located_centers.get(track.id)))

        matches = self._associate(boxes)
        # The boxes are in descending order of score.
        new_indices = set(range(len(high_score_xywh))) - {pair.box_index for pair in matches}
        if new_indices:
            matches += self._associate_fast(boxes, new_indices, matches)
            new_indices -= {pair.box_index for pair in matches}
        self._correct(frame, boxes, matches)
        if new_indices and len(high_score_xywh) > 1:
            scores = [box.score for box in boxes[: len(high_score_xywh)]]
            new_indices &= set(cv2.dnn.NMSBoxes(high_score_xywh, scores, 0, _MAX_START_IOU))
        self._tracks += [self._create_track(frame, boxes[index]) for index in sorted(new_indices)]
        self._report_tracks()
        return TrackedBoxes(self._reported_boxes, ended_track_ids)

    def extrapolate(self, frame: ImageArray, time_s: float) -> list[TrackedBox]:
        """Predict the boxes that `update` last returned, for a later frame of the same shape without detections."""
        elapsed_s = time_s - self._time_s
        boxes = [
            box.move_to(box.xywh[0] + box.velocity[0] * elapsed_s, box.xywh[1] + box.velocity[1] * elapsed_s)
            for box in self._reported_boxes
        ]
        if not (self._is_camera_moving and boxes):
            return boxes
        self._camera.update(frame, [box.xywh for box in boxes])
        dx, dy = self._compute_camera_shift(self._camera_offset)
        return [box.move_to(box.xywh[0] + dx, box.xywh[1] + dy) for box in boxes]

    def predict_crossing(self, duration_s: float) -> bool:
        """Return `True` if a track that `update` last returned crosses a confirmed track now or after `duration_s`."""

        def is_near(axis: AxisFilter, other: AxisFilter) -> bool:
            offset = axis.center - other.center
            return min(abs(offset), abs(offset + (axis.velocity - other.velocity) * duration_s)) < axis.size

        return any(
            is_near(track.filter.x, other.filter.x)
            and is_near(track.filter.y, other.filter.y)
            and track.filter.compute_relative_speed(other.filter) > _MIN_CROSSING_SPEED
            for track in self._reported_tracks
            for other in self._tracks
            if other.id and other is not track
        )

    def get_max_keyframe_interval_s(self) -> float:
        """Return how soon the detector must run to confirm a new track, or to resume a lost one; or infinity."""
        config = self.config
        pending_since_s = self._time_s - config.confirmation_s - _PENDING_S
        pending_tracks = [
            track
            for track in self._tracks
            if not track.id and track.score >= config.moving_threshold and track.started_at_s > pending_since_s
        ]
        if pending_tracks:
            return 0.0 if any(track.motion.vote_count for track in pending_tracks) else config.confirmation_s / 2
        are_all_lost = not self._reported_tracks and any(track.id for track in self._tracks)
        return config.keyframe_interval_s if are_all_lost else math.inf

    def end_all_tracks(self) -> tuple[int, ...]:
        """End every track, as at the end of a source, and return the ids of the confirmed ones."""
        track_ids = tuple(track.id for track in self._tracks if track.id)
        self._time_s = -math.inf
        self._interval_s = math.inf
        self._tracks = []
        self._report_tracks()
        return track_ids

    def _expire_tracks(self, time_s: float) -> tuple[int, ...]:
        # One long interval is a gap in the source; two in a row are its frame rate.
        interval_s = time_s - self._time_s
        timeout_s = max(self.config.lost_timeout_s, _MIN_TIMEOUT_FRAMES * min(interval_s, self._interval_s))
        self._interval_s = interval_s
        ended_track_ids = []
        kept_tracks = []
        for track in self._tracks:
            is_recent = track.detected_at_s >= time_s - timeout_s and (track.id or track.miss_count <= track.hit_count)
            # The wide gate of an object that has left would take the next object that enters.
            if is_recent and not track.has_left(time_s, self._shape, self.config):
                kept_tracks.append(track)
            elif track.id:
                ended_track_ids.append(track.id)
        self._tracks = kept_tracks
        return tuple(ended_track_ids)

    def _compute_camera_shift(self, earlier_offset: Point) -> Point:
        return self._camera.offset[0] - earlier_offset[0], self._camera.offset[1] - earlier_offset[1]

    def _predict(self, time_s: float) -> None:
        dx, dy = self._compute_camera_shift(self._camera_offset)
        for track in self._tracks:
            track.filter.predict(time_s - self._time_s, self.config)
            track.filter.translate(dx, dy)
        self._is_camera_moving = bool(dx or dy)
        self._camera_offset = self._camera.offset
        self._time_s = time_s

    def _apply_location(self, track: Track, center: Point | None) -> bool:
        """Move `track` to the `center` at which its template was located, if any. Return whether it was moved."""
        if center is None:
            return False
        x, y = center
        for other in self._tracks:
            box = other.filter
            is_near = abs(box.x.center - x) < box.x.size and abs(box.y.center - y) < box.y.size
            # Where objects overlap, a template may have followed the other one, and the prediction is more reliable.
            if is_near and other.id and other is not track:
                return False
        track.filter.x.center = x
        track.filter.y.center = y
        track.camera_offset = self._camera_offset
        return True

    def _associate(self, boxes: Sequence[BoxMeasurement]) -> list[CandidatePair]:
        """Match high-score detections first, then low-score ones to the remaining tracks."""
        config = self.config
        high_score_pairs: list[CandidatePair] = []
        low_score_pairs: list[CandidatePair] = []
        for pair in find_candidate_pairs(self._tracks, boxes, self._camera_offset, config):
            if not pair.track.id:
                pair.cost += _TENTATIVE_COST
            is_high_score = boxes[pair.box_index].score >= config.moving_threshold
            (high_score_pairs if is_high_score else low_score_pairs).append(pair)
        matches = solve_assignment(high_score_pairs, config.max_association_cost)
        matched_tracks = {pair.track for pair in matches}
        low_score_pairs = [pair for pair in low_score_pairs if pair.track not in matched_tracks]
        matches += solve_assignment(low_score_pairs, config.max_association_cost - _LOW_SCORE_COST)
        for pair in matches:
            if pair.is_uncompensated:
                dx, dy = self._compute_camera_shift(pair.track.camera_offset)
                pair.track.filter.translate(-dx, -dy)
        return matches

    def _associate_fast(
        self, boxes: Sequence[BoxMeasurement], available_indices: set[int], matches: Sequence[CandidatePair]
    ) -> list[CandidatePair]:
        """Match the available detections to unmatched tracks of one detection, as objects that are unusually fast."""
        matched_tracks = {pair.track for pair in matches}
        tracks = [
            track
            for track in self._tracks
            if track.hit_count == 1 and not track.miss_count and track not in matched_tracks
        ]
        for track in tracks:
            track.filter.scale_uncertainty(_FAST_SPEED_FACTOR)
        pairs = find_candidate_pairs(tracks, boxes, self._camera_offset, self.config)
        return solve_assignment([pair for pair in pairs if pair.box_index in available_indices], _FAST_MAX_COST)

    def _correct(self, frame: ImageArray, boxes: Sequence[BoxMeasurement], matches: Sequence[CandidatePair]) -> None:
        matched_tracks = {pair.track for pair in matches}
        occluded_boxes = []
        for track in self._tracks:
            if track not in matched_tracks:
                track.add_miss(self._time_s)
                if track.id and track.motion.is_moving(self._time_s):
                    occluded_boxes.append(track.filter)
        for pair in matches:
            track = pair.track
            box = boxes[pair.box_index]
            is_merged = any(
                abs(box.x - other.x.center) < _MERGED_DISTANCE * box.width
                and abs(box.y - other.y.center) < _MERGED_DISTANCE * box.height
                and track.filter.compute_relative_speed(other) > _MIN_CROSSING_SPEED
                for other in occluded_boxes
            )
            track.add_detection(box, self._time_s, self._camera_offset, is_merged, self.config)
            track.motion.update(frame, self._time_s, track.filter, self._camera_offset)

    def _create_track(self, frame: ImageArray, box: BoxMeasurement) -> Track:
        kalman_filter = BoxKalmanFilter(box, self.config)
        motion = MotionClassifier(frame, kalman_filter, self._camera_offset)
        return Track(kalman_filter, motion, box.score, self._time_s, self._time_s, self._camera_offset, box, box)

    def _report_tracks(self) -> None:
        """Select the tracks to report, and confirm those that qualify for the first time."""
        for track in [track for track in self._tracks if not track.id]:
            if track.should_report(self._time_s, self.config):
                self._confirm_track(track)
        self._reported_tracks = [
            track for track in self._tracks if track.id and track.should_report(self._time_s, self.config)
        ]
        self._reported_boxes = [
            TrackedBox(
                track.id,
                track.filter.get_xywh(),
                track.score,
                track.motion.is_moving(self._time_s),
                (track.filter.x.velocity, track.filter.y.velocity),
                track.miss_count > 0,
            )
            for track in self._reported_tracks
        ]

    def _confirm_track(self, track: Track) -> None:
        """Give `track` the id of the track that it continues, or a new id."""
        if predecessor := self._find_predecessor(track):
            track.id = predecessor.id
            self._tracks.remove(predecessor)
        else:
            self._track_count += 1
            track.id = self._track_count

    def _find_predecessor(self, track: Track) -> Track | None:
        """Return the confirmed track whose object has jumped to the new `track`, if there is one.

        A jolt of the camera, or frames that are missing from a recording, move every object outside its gate. All
        tracks are then lost in the very frame in which new ones start nearby. The last and the first detection are
        compared, as neither velocity nor camera motion holds across such a jump.
        """
        if len(self._tracks) > MAX_CANDIDATES:
            # The cost would be quadratic, and in such a crowd a start nearby is no evidence.
            return None
        height, width = self._shape
        candidates = []
        for other in self._tracks:
            if not other.id:
                continue
            if other.started_at_s < track.started_at_s <= other.detected_at_s:
                # The scene is continuous, so this is another object, or one that was occluded.
                return None
            left, top, box_width, box_height = xywh = other.last_box.get_xywh()
            # An object at the frame's edge may have left, while another entered.
            is_inside = min(left, top, width - left - box_width, height - top - box_height) >= 1
            if is_inside and other.missed_at_s == track.started_at_s:
                candidates.append((xywh, other))
        return find_nearest_object(track.first_box.get_xywh(), candidates)
