"""Early exit for frames: the detector runs on key frames only, and tracks are carried through the frames between."""

import math
from collections.abc import Callable, Container

from msgspec.structs import replace

from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.imaging.arrays import ImageArray
from chipnode.tracking.config import TrackerConfig
from chipnode.tracking.kalman import Point
from chipnode.tracking.template import MIN_CORRELATION, Template
from chipnode.tracking.tracker import TrackedBox, TrackedBoxes, Tracker

_MAX_TEMPLATE_COUNT = 3
"""With more reported tracks than this, extrapolation with more key frames costs less than template matching."""
_MIN_SEARCH_RADIUS_PX = 2.0
_SEARCH_RADIUS = 0.12
"""A template is searched within this many box sizes of its prediction, plus `_MIN_SEARCH_RADIUS_PX`."""


class KeyframeTracker:
    """A tracker for one source that decides in which frames to run the detector, and reports tracks in all of them.

    Between key frames, a few tracks are located by template matching, and a failed match makes the frame a key frame.
    Tracks are extrapolated by their Kalman filters instead if they are many, hidden or crossing. Key frames are more
    frequent while a new track awaits confirmation. Intervals are in capture time, so at a low frame rate every frame
    is a key frame.

    Args:
        detect: The detector. It must return boxes down to the `candidate_threshold` of `config`.
        config: The thresholds, noise levels and intervals.
    """

    def __init__(self, detect: Callable[[ImageArray], ScoredBoxes], config: TrackerConfig) -> None:
        self._detect = detect
        self._config = config
        self._tracker = Tracker(config)
        self._shape: tuple[int, ...] = ()
        self._time_s = -math.inf
        self._next_keyframe_s = -math.inf
        self._template_tracks: list[_TemplateTrack] = []

    def update(self, frame: ImageArray, time_s: float, plane: ImageArray | None = None) -> TrackedBoxes:
        """Track the objects in the next frame.

        Args:
            frame: The detector's input. A change of shape ends all tracks.
            time_s: The frame's capture time. A time before the previous frame's ends all tracks.
            plane: `frame` as `[height, width]`, for template matching and camera motion. By default, its first band.

        Returns:
            The confirmed tracks whose centres are inside the frame, and the tracks that have ended.

        Raises:
            ChipnodeError: `frame` has another number of dimensions, or `time_s` is not finite.
        """
        if plane is None:
            plane = frame[..., 0] if frame.ndim == 3 else frame
        elapsed_s = time_s - self._time_s
        if elapsed_s < 0:
            # The tracker knows only the time of the last key frame, which may be earlier than `time_s`.
            ended_track_ids = self.end_all_tracks()
            return replace(self.update(frame, time_s, plane), ended_track_ids=ended_track_ids)
        self._time_s = time_s
        located_centers = {}
        if plane.shape == self._shape and elapsed_s < self._config.template_interval_s:
            located_centers = {
                track.track_id: (track.x, track.y) for track in self._template_tracks if track.locate(plane, elapsed_s)
            }
            if time_s + elapsed_s / 2 < self._next_keyframe_s and len(located_centers) == len(self._template_tracks):
                boxes = [track.get_box() for track in self._template_tracks] or self._tracker.extrapolate(plane, time_s)
                return TrackedBoxes(self._drop_outside_frame(boxes), is_keyframe=False)
        self._shape = plane.shape
        tracks = self._tracker.update(plane, time_s, self._detect(frame), located_centers)
        self._schedule_keyframe(tracks.boxes, plane, located_centers)
        return TrackedBoxes(self._drop_outside_frame(tracks.boxes), tracks.ended_track_ids)

    def set_config(self, config: TrackerConfig) -> None:
        """Use `config` from the next frame, without ending any track."""
        self._config = config
        self._tracker.config = config

    def end_all_tracks(self) -> tuple[int, ...]:
        """End every track, as at the end of a source, and return the ids of the confirmed ones."""
        self._time_s = -math.inf
        return self._tracker.end_all_tracks()

    def _schedule_keyframe(self, boxes: list[TrackedBox], plane: ImageArray, located_track_ids: Container[int]) -> None:
        interval_s = self._config.keyframe_interval_s
        previous_velocities = {track.track_id: track.velocity for track in self._template_tracks}
        self._template_tracks = []
        has_few_tracks = interval_s and len(boxes) <= _MAX_TEMPLATE_COUNT
        if has_few_tracks and any(box.is_missed and box.track_id not in located_track_ids for box in boxes):
            # A template of a hidden object would follow the background.
            interval_s /= 2
        elif has_few_tracks and not self._tracker.predict_crossing(self._config.template_interval_s):
            interval_s = self._config.template_interval_s
            # The filter's velocity excludes camera motion, and lags; the previous template's does neither.
            self._template_tracks = [
                _TemplateTrack(box, plane, previous_velocities.get(box.track_id) or box.velocity) for box in boxes
            ]
        self._next_keyframe_s = self._time_s + min(interval_s, self._tracker.get_max_keyframe_interval_s())

    def _drop_outside_frame(self, boxes: list[TrackedBox]) -> list[TrackedBox]:
        height, width = self._shape
        return [
            box
            for box in boxes
            if 0 <= box.xywh[0] + box.xywh[2] / 2 <= width and 0 <= box.xywh[1] + box.xywh[3] / 2 <= height
        ]


class _TemplateTrack:
    """One track between two key frames."""

    def __init__(self, box: TrackedBox, frame: ImageArray, velocity: Point) -> None:
        left, top, self._width, self._height = box.xywh
        self.track_id = box.track_id
        self.x = left + self._width / 2
        self.y = top + self._height / 2
        self.velocity: Point | None = velocity
        """The velocity in the image, in pixels a second; `None` after a failed match."""
        self._box = box
        self._radius = _MIN_SEARCH_RADIUS_PX + _SEARCH_RADIUS * math.sqrt(self._width * self._height)
        self._template = Template(frame, self.x, self.y, self._width, self._height)

    def locate(self, frame: ImageArray, elapsed_s: float) -> bool:
        """Move the box to the best match in the next frame. Return `False` if the correlation there is too low."""
        vx, vy = self.velocity or (0.0, 0.0)
        correlation, x, y = self._template.locate(frame, self.x + vx * elapsed_s, self.y + vy * elapsed_s, self._radius)
        if correlation < MIN_CORRELATION:
            self.velocity = None
            return False
        if elapsed_s:
            self.velocity = (x - self.x) / elapsed_s, (y - self.y) / elapsed_s
        self.x = x
        self.y = y
        return True

    def get_box(self) -> TrackedBox:
        """Return the key frame's box at the latest match."""
        return self._box.move_to(self.x - self._width / 2, self.y - self._height / 2)
