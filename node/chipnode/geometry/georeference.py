"""`Georeference`: the mapping between a scene's pixels and WGS 84.

Pixel coordinates are `[x, y]` from the top left corner of the image, so the first pixel's centre is `[0.5, 0.5]`.
Geographic coordinates are `[longitude, latitude]` in degrees.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from chipnode.imaging.arrays import FloatArray

_SEMI_MAJOR_AXIS_M = 6_378_137.0
_ECCENTRICITY_SQUARED = 6.694_379_990_14e-3

_EDGE_MIDPOINTS = np.array([[0, 0.5], [1, 0.5], [0.5, 0], [0.5, 1]])
"""The midpoints of a box's left, right, top and bottom edges, as fractions of its size."""


class Georeference(ABC):
    """The base class of a scene's georeference. An instance can be pickled."""

    @abstractmethod
    def project_to_wgs84(self, pixels: FloatArray) -> FloatArray:
        """Map `pixels`, `[n, 2]`, to longitudes within ±180 and latitudes. A point that is off the Earth is NaN."""

    @abstractmethod
    def project_to_pixels(self, lon_lat: FloatArray) -> FloatArray:
        """Invert `project_to_wgs84`, for `[n, 2]` points in or near the scene."""

    @abstractmethod
    def build_profile(self, size: tuple[int, int], scene_size: tuple[int, int]) -> dict[str, Any]:
        """Return the arguments of `rasterio.open` that georeference a resized copy of the scene.

        Args:
            size: The copy's width and height.
            scene_size: The scene's width and height.
        """

    def measure_boxes(self, xywh: FloatArray) -> FloatArray:
        """Return the ground distance in metres across the width and the height of each box in `xywh`, as `[n, 2]`."""
        midpoints = xywh[:, None, :2] + xywh[:, None, 2:] * _EDGE_MIDPOINTS
        cartesian = _convert_to_cartesian(self.project_to_wgs84(midpoints.reshape(-1, 2))).reshape(-1, 2, 2, 3)
        sizes_m: FloatArray = np.linalg.norm(cartesian[:, :, 1] - cartesian[:, :, 0], axis=2)
        return sizes_m


def wrap_longitudes(points: FloatArray, center_lon: float = 0.0) -> FloatArray:
    """Return `points`, `[n, 2]`, with each longitude moved by whole turns to within 180° of `center_lon`."""
    wrapped = points.copy()
    turns = (points[:, 0] - center_lon) / 360
    wrapped[:, 0] -= 360 * turns.round()
    return wrapped


def build_pixel_grid(size: tuple[int, int], side: int) -> FloatArray:
    """Return `[side², 2]` evenly spaced points that cover an image whose width and height are `size`."""
    grid: FloatArray = np.indices((side, side)).reshape(2, -1).T * np.divide(size, side - 1)
    return grid


def _convert_to_cartesian(lon_lat: FloatArray) -> FloatArray:
    """Return the Earth-centred coordinates in metres, `[n, 3]`, of points on the WGS 84 ellipsoid."""
    lon, lat = np.radians(lon_lat).T
    squared_scale = 1 - _ECCENTRICITY_SQUARED * np.sin(lat) ** 2
    radius = _SEMI_MAJOR_AXIS_M / np.sqrt(squared_scale)
    axes = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), (1 - _ECCENTRICITY_SQUARED) * np.sin(lat)
    cartesian: FloatArray = np.column_stack(axes) * radius[:, None]
    return cartesian
