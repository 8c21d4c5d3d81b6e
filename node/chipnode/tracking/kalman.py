"""A constant-velocity Kalman filter for one track's box."""

import math

from msgspec import Struct

from chipnode.tracking.config import TrackerConfig

type Point = tuple[float, float]
type FloatBox = tuple[float, float, float, float]

SIZE_OFFSET_PX = 4.0
"""Added to a box's sides wherever they scale a noise: the error of a tiny box is set by the pixel grid."""

_MANEUVER_VARIANCE_RATIO = 9.0
"""A squared innovation above this many innovation variances is a maneuver, which the filter follows at once."""
_MERGED_NOISE = 0.5
"""The standard deviation of an object's centre within a box that covers two objects, in sizes of that box."""
_MIN_ELAPSED_S = 1e-3
"""Frames with equal capture times count as this far apart where time is a divisor."""


class BoxMeasurement(Struct, gc=False):
    """One detection: its centre and size in pixels, and the detector's score."""

    x: float
    y: float
    width: float
    height: float
    score: float

    def get_xywh(self) -> FloatBox:
        """Return the box's left, top, width and height."""
        return self.x - self.width / 2, self.y - self.height / 2, self.width, self.height


class AxisFilter(Struct, gc=False):
    """A box's state along x or y, in pixels and seconds, with the 2×2 covariance of its centre and velocity."""

    center: float
    size: float
    center_variance: float = 0.0
    velocity_variance: float = 0.0
    covariance: float = 0.0
    velocity: float = 0.0
    """Relative to the scene."""

    def predict(self, elapsed_s: float, velocity_noise: float) -> None:
        """Advance by `elapsed_s`, in which white-noise acceleration adds `velocity_noise` to `velocity_variance`."""
        self.center += self.velocity * elapsed_s
        self.center_variance += elapsed_s * (
            2 * self.covariance + elapsed_s * (self.velocity_variance + velocity_noise / 3)
        )
        self.covariance += elapsed_s * (self.velocity_variance + velocity_noise / 2)
        self.velocity_variance += velocity_noise

    def compute_measurement_variance(self, config: TrackerConfig) -> float:
        """Return the variance of a detection's centre around the object's."""
        return (config.position_noise * (self.size + SIZE_OFFSET_PX)) ** 2

    def correct(self, center: float, size: float, elapsed_s: float, is_merged: bool, config: TrackerConfig) -> None:
        """Update the state with a measured `center` and `size`. See `BoxKalmanFilter.correct`."""
        innovation = center - self.center
        size_change = size - self.size
        # An occlusion or a merger moves one edge of a box, which displaces the centre by half the change in size.
        noise = self.compute_measurement_variance(config) + size_change * size_change * 0.25
        if is_merged:
            noise += (_MERGED_NOISE * size) ** 2
        else:
            self.size += size_change * elapsed_s / (elapsed_s + config.size_time_constant_s)

        excess = innovation * innovation - _MANEUVER_VARIANCE_RATIO * (self.center_variance + noise)
        if excess > 0:
            self.center_variance += excess
            self.covariance += excess / elapsed_s
            self.velocity_variance += excess / (elapsed_s * elapsed_s)

        center_gain = self.center_variance / (self.center_variance + noise)
        velocity_gain = self.covariance / (self.center_variance + noise)
        self.center += center_gain * innovation
        self.velocity += velocity_gain * innovation
        self.velocity_variance -= velocity_gain * self.covariance
        self.center_variance *= 1 - center_gain
        self.covariance *= 1 - center_gain


class BoxKalmanFilter:
    """The position, velocity and size of a box that starts at `box` with an unknown velocity.

    The axes are independent, so each is updated in closed form.
    """

    __slots__ = ("x", "y")

    def __init__(self, box: BoxMeasurement, config: TrackerConfig) -> None:
        self.x = AxisFilter(box.x, box.width)
        self.y = AxisFilter(box.y, box.height)
        for axis in (self.x, self.y):
            axis.center_variance = axis.compute_measurement_variance(config)
            axis.velocity_variance = (config.initial_speed * self.compute_scale()) ** 2

    def compute_scale(self) -> float:
        """Return the box size, the unit of lengths: the geometric mean of the sides plus `SIZE_OFFSET_PX`."""
        return math.sqrt(self.x.size * self.y.size) + SIZE_OFFSET_PX

    def compute_relative_speed(self, other: BoxKalmanFilter) -> float:
        """Return the speed relative to `other`, in this box's sizes a second."""
        return math.hypot(self.x.velocity - other.x.velocity, self.y.velocity - other.y.velocity) / self.compute_scale()

    def get_xywh(self) -> FloatBox:
        """Return the box's left, top, width and height."""
        return self.x.center - self.x.size / 2, self.y.center - self.y.size / 2, self.x.size, self.y.size

    def is_outside(self, shape: tuple[int, ...]) -> bool:
        """Return `True` if no part of the box is in a frame of `shape`."""
        left, top, width, height = self.get_xywh()
        return not (-width <= left <= shape[1] and -height <= top <= shape[0])

    def translate(self, dx: float, dy: float) -> None:
        """Move the box without changing its velocity."""
        self.x.center += dx
        self.y.center += dy

    def predict(self, elapsed_s: float, config: TrackerConfig) -> None:
        """Advance by `elapsed_s`, with white-noise acceleration that grows with the box's size and speed."""
        deviation = config.acceleration_noise * self.compute_scale()
        deviation += config.maneuver_noise * math.hypot(self.x.velocity, self.y.velocity)
        velocity_noise = deviation * deviation * elapsed_s
        self.x.predict(elapsed_s, velocity_noise)
        self.y.predict(elapsed_s, velocity_noise)

    def scale_uncertainty(self, factor: float) -> None:
        """Multiply the standard deviations by `factor`."""
        for axis in (self.x, self.y):
            axis.center_variance *= factor * factor
            axis.covariance *= factor * factor
            axis.velocity_variance *= factor * factor

    def correct(self, box: BoxMeasurement, elapsed_s: float, is_merged: bool, config: TrackerConfig) -> None:
        """Update the state with a detection.

        Args:
            box: The detection.
            elapsed_s: The time since the previous one.
            is_merged: Whether `box` covers two objects, so that its centre is that of neither.
            config: The noise levels.
        """
        elapsed_s = max(elapsed_s, _MIN_ELAPSED_S)
        self.x.correct(box.x, box.width, elapsed_s, is_merged, config)
        self.y.correct(box.y, box.height, elapsed_s, is_merged, config)
