"""Classification of tracks as moving or stationary.

A track is stationary if it is fixed in the scene, as a lamp is, or in the image, as burned-in text is. Boxes alone
cannot decide this, because a detector's box slides along an edge or a line of text. So a displacement counts only if
the pixels have moved with the box.
"""

import math

from chipnode.imaging.arrays import ImageArray
from chipnode.tracking.kalman import BoxKalmanFilter, Point
from chipnode.tracking.template import MIN_CORRELATION, Template

_MIN_DISPLACEMENT_PX = 1.5
_MIN_DISPLACEMENT = 0.06
"""A track's pixels are compared once it is this many box sizes, and `_MIN_DISPLACEMENT_PX`, from its anchor."""
_CENTER_CAMERA_ERROR = 0.03
_EDGE_CAMERA_ERROR = 0.15
"""The error of the estimated camera motion as a fraction of that motion, at the frame's centre and at its edge.

Under perspective, a pan shifts the edges further than the centre, by a fraction that is quadratic in the distance.
"""
_MAX_CAMERA_ERROR_PX = 8.0
_MIN_SEARCH_RADIUS_PX = 2.0
_SEARCH_RADIUS = 0.2
"""A young track's box lags its object, so a template is searched this many box sizes further from the box."""
_MISMATCH_RATIO = 1.5
_MISMATCH_MARGIN = 0.03
"""Pixels have moved if 1 − correlation at the anchor exceeds the ratio times that at the box, plus the margin."""
_VACATED_CORRELATION = 0.4
_VACATED_DISPLACEMENT = 0.75
"""An object that changes shape has moved if it is this many box sizes from an anchor with a lower correlation."""
_MIN_VOTE_COUNT = 2
"""The number of consecutive comparisons that must show movement."""
_RECHECK_INTERVAL_S = 1.0
"""The time for which a track that has just moved is not compared again."""
_BACKOFF_S = 0.1
"""Each comparison that shows no movement adds this to the delay before the next, up to `_RECHECK_INTERVAL_S`."""
_MAX_DRIFT = 0.3
"""Below this displacement in box sizes, such a comparison keeps the anchor, so that a slow drift accumulates."""
_STATIONARY_AFTER_S = 5.0
"""The time after its last movement at which a track becomes stationary."""
_MIN_TRAVEL = 2.0
"""A track that has moved this many box sizes in total is a mobile object, even after it has stopped."""


class MotionClassifier:
    """The evidence that one track moves. The track starts as stationary.

    Args:
        frame: The frame of the track's first detection.
        box: The track's box in it.
        camera_offset: The scene's translation since the first frame.

    Attributes:
        vote_count: The number of consecutive comparisons that showed movement, which further ones must confirm.
    """

    vote_count: int
    _anchor: Point
    _camera_offset: Point
    _template: Template

    def __init__(self, frame: ImageArray, box: BoxKalmanFilter, camera_offset: Point) -> None:
        self._backoff_s = 0.0
        self._next_comparison_s = -math.inf
        self._moved_at_s = -math.inf
        self._travel = 0.0
        self._set_anchor(frame, box, camera_offset)

    def is_moving(self, time_s: float) -> bool:
        """Return `True` if the track moved shortly before `time_s`."""
        return self._moved_at_s > time_s - _STATIONARY_AFTER_S

    def has_traveled(self) -> bool:
        """Return `True` if the track has moved several box sizes since it started."""
        return self._travel > _MIN_TRAVEL

    def update(self, frame: ImageArray, time_s: float, box: BoxKalmanFilter, camera_offset: Point) -> None:
        """Compare the track's pixels with those at its anchor, if it is displaced from there.

        Args:
            frame: A frame in which the track was detected.
            time_s: Its capture time.
            box: The track's box in it.
            camera_offset: The scene's translation since the first frame.
        """
        if time_s < self._next_comparison_s:
            return
        x, y = center = box.x.center, box.y.center
        x_shift = camera_offset[0] - self._camera_offset[0]
        y_shift = camera_offset[1] - self._camera_offset[1]
        scene_anchor = self._anchor[0] + x_shift, self._anchor[1] + y_shift
        eccentricity = max(abs(2 * x / frame.shape[1] - 1), abs(2 * y / frame.shape[0] - 1)) ** 2
        relative_error = _CENTER_CAMERA_ERROR + (_EDGE_CAMERA_ERROR - _CENTER_CAMERA_ERROR) * eccentricity
        camera_error = relative_error * math.hypot(x_shift, y_shift)
        distance = min(math.dist(center, self._anchor), math.dist(center, scene_anchor) - camera_error)
        displacement = distance / box.compute_scale()
        if distance <= _MIN_DISPLACEMENT_PX or displacement <= _MIN_DISPLACEMENT:
            return
        if self._have_pixels_moved(frame, box, scene_anchor, camera_error, displacement):
            self.vote_count += 1
            if self.vote_count < _MIN_VOTE_COUNT and displacement < _MIN_TRAVEL:
                return
            self._moved_at_s = time_s
            self._travel += displacement
            self._backoff_s = 0.0
            self._next_comparison_s = time_s + _RECHECK_INTERVAL_S
        else:
            self._next_comparison_s = time_s + self._backoff_s
            self._backoff_s = min(self._backoff_s + _BACKOFF_S, _RECHECK_INTERVAL_S)
            if displacement < _MAX_DRIFT and self._backoff_s < _RECHECK_INTERVAL_S:
                self.vote_count = 0
                return
        self._set_anchor(frame, box, camera_offset)

    def _have_pixels_moved(
        self, frame: ImageArray, box: BoxKalmanFilter, scene_anchor: Point, camera_error: float, displacement: float
    ) -> bool:
        template = self._template
        at_anchor = template.locate(frame, *self._anchor, 0)[0]
        if camera_error:
            radius = min(camera_error, _MAX_CAMERA_ERROR_PX)
            at_anchor = max(at_anchor, template.locate(frame, *scene_anchor, radius)[0])
        if at_anchor > 1 - _MISMATCH_MARGIN:
            return False
        if at_anchor < _VACATED_CORRELATION and displacement > _VACATED_DISPLACEMENT:
            return True
        radius = _MIN_SEARCH_RADIUS_PX + _SEARCH_RADIUS * box.compute_scale()
        at_box = template.locate(frame, box.x.center, box.y.center, radius)[0]
        return at_box > MIN_CORRELATION and 1 - at_anchor > _MISMATCH_RATIO * (1 - at_box) + _MISMATCH_MARGIN

    def _set_anchor(self, frame: ImageArray, box: BoxKalmanFilter, camera_offset: Point) -> None:
        """Copy the template at `box`, and record its centre and the camera's offset."""
        self.vote_count = 0
        self._anchor = box.x.center, box.y.center
        self._camera_offset = camera_offset
        self._template = Template(frame, *self._anchor, box.x.size, box.y.size)
