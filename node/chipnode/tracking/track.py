"""The state of one track."""

from msgspec import Struct

from chipnode.tracking.config import TrackerConfig
from chipnode.tracking.kalman import BoxKalmanFilter, BoxMeasurement, Point
from chipnode.tracking.motion import MotionClassifier

_TIME_TOLERANCE_S = 1e-3
"""Capture times are rounded to the time base of their container."""
_EDGE_DISTANCE = 1.5
"""An object is at the frame's edge if its centre is within this many of its widths or heights."""


class Track(Struct, eq=False):
    """One object's box, score and history. Times are capture times."""

    filter: BoxKalmanFilter
    motion: MotionClassifier
    score: float
    """The moving average of the detections' scores."""
    started_at_s: float
    detected_at_s: float
    camera_offset: Point
    """The scene's translation when the centre was last measured."""
    first_box: BoxMeasurement
    last_box: BoxMeasurement
    """The first and the latest detection, at their positions in those frames."""
    id: int = 0
    """0 until the track is confirmed."""
    hit_count: int = 1
    miss_count: int = 0
    """The number of consecutive key frames without a detection."""
    missed_at_s: float | None = None
    """The time of the first of those frames."""
    is_located: bool = False
    """Whether the centre in this frame was measured without the detector."""

    def add_detection(
        self, box: BoxMeasurement, time_s: float, camera_offset: Point, is_merged: bool, config: TrackerConfig
    ) -> None:
        """Update the track with `box`, detected at `time_s`. With `is_merged`, it also covers another object."""
        elapsed_s = time_s - self.detected_at_s
        self.filter.correct(box, elapsed_s, is_merged, config)
        self.hit_count += 1
        weight = max(1 / self.hit_count, elapsed_s / (elapsed_s + config.score_time_constant_s))
        self.score += weight * (box.score - self.score)
        self.miss_count = 0
        self.missed_at_s = None
        self.last_box = box
        self.detected_at_s = time_s
        self.camera_offset = camera_offset

    def add_miss(self, time_s: float) -> None:
        """Record that the key frame at `time_s` has no detection for the track."""
        if not self.miss_count:
            self.missed_at_s = time_s
        self.miss_count += 1

    def has_left(self, time_s: float, shape: tuple[int, ...], config: TrackerConfig) -> bool:
        """Return `True` if the object was lost at the edge of a frame of `shape`, and is predicted outside it."""
        # The wait lets a new track continue this one, if a jolt of the camera has misled the prediction.
        if self.missed_at_s is None or time_s - self.missed_at_s <= config.coast_s or not self.filter.is_outside(shape):
            return False
        box = self.last_box
        return min(min(box.x, shape[1] - box.x) / box.width, min(box.y, shape[0] - box.y) / box.height) < _EDGE_DISTANCE

    def should_report(self, time_s: float, config: TrackerConfig) -> bool:
        """Return `True` if the track's score and age qualify it for the frame at `time_s`."""
        coast_s = config.located_coast_s if self.is_located else config.coast_s
        if self.detected_at_s < time_s - coast_s - _TIME_TOLERANCE_S:
            return False
        score = self.score
        if self.id:
            # Hysteresis: a confirmed track needs a lower score, so that it is reported without gaps.
            hysteresis = config.located_hysteresis if self.is_located else config.hysteresis
            score += hysteresis * (config.moving_threshold - config.candidate_threshold)
        elif (
            self.miss_count
            or self.hit_count < 2
            or self.started_at_s > time_s - config.confirmation_s + _TIME_TOLERANCE_S
        ):
            return False
        if config.stationary_threshold is not None and score >= config.stationary_threshold:
            return True
        return score >= config.moving_threshold and (self.motion.is_moving(time_s) or self.motion.has_traveled())
