"""A fixed camera's pose, and the direction of a pixel by the pinhole model."""

import math
from dataclasses import dataclass

from chipnode.geometry.location import Location
from chipnode.utils.errors import ChipnodeError

_DECIMAL_COUNT = 3


@dataclass(frozen=True)
class CameraPose:
    """The orientation of a camera without roll or distortion, whose optical axis passes through the frame's centre.

    Attributes:
        heading_deg: The bearing of the optical axis, clockwise from true north.
        tilt_deg: Its elevation, up from level.
        hfov_deg: The horizontal field of view.

    Raises:
        ChipnodeError: An angle is out of range.
    """

    heading_deg: float
    tilt_deg: float
    hfov_deg: float

    def __post_init__(self) -> None:
        if not -360 <= self.heading_deg <= 360:
            raise ChipnodeError(f"HEADING is {self.heading_deg:g}; expected -360 to 360 degrees, clockwise from north")
        if not -90 <= self.tilt_deg <= 90:
            raise ChipnodeError(f"TILT is {self.tilt_deg:g}; expected -90 to 90 degrees, up from level")
        if not 0 < self.hfov_deg < 180:
            raise ChipnodeError(f"HFOV is {self.hfov_deg:g}; expected more than 0 and less than 180 degrees")

    def compute_location(self, x: float, y: float, frame_shape: tuple[int, ...]) -> Location:
        """Return the bearing and the elevation of a point.

        Args:
            x: The point's distance from the frame's left edge, in pixels.
            y: Its distance from the top edge.
            frame_shape: The frame's height and width.
        """
        height, width = frame_shape[:2]
        focal_length = width / 2 / math.tan(math.radians(self.hfov_deg) / 2)
        tilt = math.radians(self.tilt_deg)
        right = x - width / 2
        image_up = height / 2 - y
        forward = focal_length * math.cos(tilt) - image_up * math.sin(tilt)
        up = focal_length * math.sin(tilt) + image_up * math.cos(tilt)
        bearing_deg = (self.heading_deg + math.degrees(math.atan2(right, forward))) % 360
        elevation_deg = math.degrees(math.atan2(up, math.hypot(right, forward)))
        # Rounding can give 360.
        return Location(
            bearing_deg=round(bearing_deg, _DECIMAL_COUNT) % 360, elevation_deg=round(elevation_deg, _DECIMAL_COUNT)
        )
