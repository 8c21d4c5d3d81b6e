"""The measurement of a track's speed, turning and change of shape, which are evidence of its class."""

import math
from collections.abc import Sequence

from msgspec import Struct

from chipnode.recognition.track_policy import MAX_MOTION, Motion

_MIN_STEP_S = 0.095
"""The time over which a velocity is measured: three frames at 30 a second. A shorter step mostly measures jitter."""
_MAX_STEP_S = 0.26
"""A longer step gives no sample, as it hides turns. A source under four frames a second therefore has no motion."""
_MOTION_WINDOW_S = 1.0
"""Each mean is arithmetic until it spans this much capture time, and exponential from then on."""


class MotionMeter(Struct, gc=False):
    """The running motion of one track. A point or a velocity in the image is the complex number x + yj."""

    motion: Motion | None = None
    """`None` until two velocities have been measured."""
    _step_started_at_s: float = -math.inf
    _center: complex = 0j
    _log_aspect_ratio: float = 0.0
    _step_count: int = 0
    _velocity: complex = 0j
    _speed: float = 0.0
    _turning: float = 0.0
    _shape_change: float = 0.0

    def add_box(self, xywh: Sequence[float], time_s: float) -> None:
        """Update `motion` with the track's box in the frame captured at `time_s`."""
        step_s = time_s - self._step_started_at_s
        if step_s < _MIN_STEP_S:
            return
        left, top, width, height = xywh
        center = complex(left + width / 2, top + height / 2)
        width = max(width, 1.0)
        height = max(height, 1.0)
        log_aspect_ratio = math.log(width / height)
        if step_s <= _MAX_STEP_S:
            velocity = (center - self._center) / (step_s * math.sqrt(width * height))
            self._add_step(velocity, abs(log_aspect_ratio - self._log_aspect_ratio) / step_s, step_s)
        self._step_started_at_s = time_s
        self._center = center
        self._log_aspect_ratio = log_aspect_ratio

    def _add_step(self, velocity: complex, shape_change: float, step_s: float) -> None:
        min_weight = step_s / _MOTION_WINDOW_S
        if self._step_count:
            self._turning += max(1 / self._step_count, min_weight) * (abs(velocity - self._velocity) - self._turning)
        self._step_count += 1
        weight = max(1 / self._step_count, min_weight)
        self._velocity += weight * (velocity - self._velocity)
        self._speed += weight * (abs(velocity) - self._speed)
        self._shape_change += weight * (shape_change - self._shape_change)
        if self._step_count > 1:
            self.motion = min(self._speed, MAX_MOTION), min(self._turning, MAX_MOTION), self._shape_change
