"""The zones, ignored regions and camera pose of each sensor, and the parsing of the options that set them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chipnode.geometry.camera_pose import CameraPose
from chipnode.geometry.polygons import Polygon, parse_numbers, parse_polygon
from chipnode.imaging.arrays import FloatArray
from chipnode.utils.errors import ChipnodeError

MAX_ZONE_COUNT = 64
"""The maximum number of zone names for one sensor or one chip."""
MAX_ZONE_NAME_LENGTH = 64
_MAX_QUOTED_LENGTH = 200
"""The length to which an option's value is cut in an error message."""


class Zone(NamedTuple):
    """A named polygon. Several polygons may share one name."""

    name: str
    polygon: Polygon


@dataclass(frozen=True)
class SensorGeometry:
    """The zones, the ignored regions and the pose of one sensor."""

    zones: Sequence[Zone] = ()
    ignored: Sequence[Polygon] = ()
    pose: CameraPose | None = None

    @property
    def zone_names(self) -> list[str]:
        """The distinct names of `zones`, in order."""
        return [*dict.fromkeys(zone.name for zone in self.zones)]

    def find_zones(self, points: FloatArray) -> list[list[str]]:
        """Return the names of the zones that contain each of `points`, whose first two columns are x and y."""
        names_by_point: list[list[str]] = [[] for _ in points]
        for name, polygon in self.zones:
            for index in np.flatnonzero(polygon.contains_points(points)).tolist():
                if name not in names_by_point[index]:
                    names_by_point[index].append(name)
        return names_by_point


@dataclass(frozen=True)
class GeometrySettings:
    """The values of `--zone`, `--ignore` and `--camera-pose`, each with its sensor, or `None` for all sensors."""

    zones: Sequence[tuple[str | None, Zone]] = ()
    ignored: Sequence[tuple[str | None, Polygon]] = ()
    poses: Sequence[tuple[str | None, CameraPose]] = ()

    def select_sensor(self, sensor: str) -> SensorGeometry:
        """Return the settings that apply to `sensor`. Its own pose overrides the one for all sensors."""
        poses = dict(self.poses)
        return SensorGeometry(
            [zone for owner, zone in self.zones if owner in (None, sensor)],
            [polygon for owner, polygon in self.ignored if owner in (None, sensor)],
            poses.get(sensor, poses.get(None)),
        )


def parse_geometry_settings(
    zones: Sequence[str] = (),
    ignored: Sequence[str] = (),
    poses: Sequence[str] = (),
    sensors: Collection[str] | None = None,
) -> GeometrySettings:
    """Parse the values of `--zone`, `--ignore` and `--camera-pose`. Each may start with `SENSOR=`.

    Args:
        zones: Each `NAME=POLYGON`.
        ignored: Each `POLYGON` or `X,Y,W,H`.
        poses: Each `HEADING,TILT,HFOV`.
        sensors: The sensors that a prefix may name, or `None` if they are not known in advance.

    Raises:
        ChipnodeError: A value is invalid, or names an unknown sensor; or a sensor has two poses or too many zones.
    """
    parsed_zones = []
    for text in zones:
        with _quote_option("--zone", text):
            prefix, value = split_prefix(text)
            if not prefix:
                raise ChipnodeError("the zone has no NAME; pass NAME=POLYGON")
            sensor, _, name = prefix.rpartition("=")
            parsed_zones.append((_check_sensor(sensor, sensors), Zone(check_zone_name(name), parse_polygon(value))))
    parsed_regions = []
    for text in ignored:
        with _quote_option("--ignore", text):
            sensor, value = split_prefix(text)
            parsed_regions.append((_check_sensor(sensor, sensors), parse_polygon(value, allow_box=True)))
    parsed_poses: dict[str | None, CameraPose] = {}
    for text in poses:
        with _quote_option("--camera-pose", text):
            sensor, _, value = text.rpartition("=")
            if len(angles := parse_numbers(value) or []) != 3:
                raise ChipnodeError("expected three angles in degrees, as HEADING,TILT,HFOV")
            if (sensor or None) in parsed_poses:
                raise ChipnodeError("a sensor has only one pose; prefix each pose with a different SENSOR=")
            parsed_poses[_check_sensor(sensor, sensors)] = CameraPose(*angles)
    settings = GeometrySettings(parsed_zones, parsed_regions, [*parsed_poses.items()])
    for sensor in {owner or "" for owner, _ in parsed_zones}:
        if (zone_count := len(settings.select_sensor(sensor).zone_names)) > MAX_ZONE_COUNT:
            raise ChipnodeError(f"--zone gives one sensor {zone_count} names; pass at most {MAX_ZONE_COUNT}")
    return settings


def split_prefix(text: str, base_directory: Path = Path()) -> tuple[str, str]:
    """Split `PREFIX=POLYGON`, in which both a sensor's name and a path may contain `=`.

    Args:
        text: A value of `--zone` or `--ignore`.
        base_directory: The directory against which a relative path is resolved.

    Returns:
        The prefix, which may be empty; and the longest remainder that is a file, or else the text after the last `=`.
    """
    parts = text.split("=")
    index = next(
        (index for index in range(len(parts) - 1) if (base_directory / "=".join(parts[index:])).is_file()),
        len(parts) - 1,
    )
    return "=".join(parts[:index]), "=".join(parts[index:])


def check_zone_name(name: str) -> str:
    """Return `name` if it is a valid zone name.

    Raises:
        ChipnodeError: It is empty, too long or not printable, or has `=` or a space at either end.
    """
    if not (0 < len(name) <= MAX_ZONE_NAME_LENGTH and name.isprintable() and "=" not in name and name == name.strip()):
        raise ChipnodeError(
            f"the zone's NAME is {name[:_MAX_QUOTED_LENGTH]!r}; expected 1 to {MAX_ZONE_NAME_LENGTH} printable "
            "characters, without `=` or surrounding spaces"
        )
    return name


def _check_sensor(sensor: str, sensors: Collection[str] | None) -> str | None:
    if sensor and sensors is not None and sensor not in sensors:
        raise ChipnodeError(f"the sensor {sensor!r} is unknown; expected one of {', '.join(sensors)}")
    return sensor or None


@contextmanager
def _quote_option(option: str, text: str) -> Iterator[None]:
    """Prefix each `ChipnodeError` of the block with `option` and its value `text`."""
    try:
        yield
    except ChipnodeError as error:
        quoted_text = text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]}..."
        raise ChipnodeError(f"{option} {quoted_text!r}: {error}") from None
