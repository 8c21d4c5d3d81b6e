"""The georeferences of GDAL's rasters: an affine transform or control points, in any CRS. It needs the extra `geo`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from rasterio import Affine, Env, warp
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import GCPTransformer

from chipnode.geometry.georeference import Georeference, wrap_longitudes
from chipnode.imaging.arrays import FloatArray

WGS84 = CRS.from_epsg(4326)

_REFINEMENT_COUNT = 3
"""GDAL fits its inverse polynomial separately, so it misses by pixels. Each refinement divides that by about 100."""


@dataclass(frozen=True, eq=False)
class AffineGeoreference(Georeference):
    """A map-projected scene.

    Attributes:
        crs: The coordinate reference system.
        matrix: The 3×3 matrix from a pixel's `[x, y, 1]` to its coordinates in `crs`.
        center_x: The first coordinate in `crs` of the scene's centre.
    """

    crs: CRS
    matrix: FloatArray
    center_x: float

    def project_to_wgs84(self, pixels: FloatArray) -> FloatArray:
        return _convert_to_wgs84(apply_matrix(self.matrix, pixels), self.crs)

    def project_to_pixels(self, lon_lat: FloatArray) -> FloatArray:
        return apply_matrix(np.linalg.inv(self.matrix), _convert_from_wgs84(lon_lat, self.crs, self.center_x))

    def build_profile(self, size: tuple[int, int], scene_size: tuple[int, int]) -> dict[str, Any]:
        matrix = self.matrix * [*np.divide(scene_size, size), 1]
        return {"crs": self.crs, "transform": Affine(*matrix[:2].ravel().tolist())}


class ControlPointGeoreference(Georeference):
    """A scene with ground control points, through which GDAL's default polynomial is fitted, as a GIS does.

    Args:
        crs: The coordinate reference system.
        pixels: The points in the scene, `[n, 2]`.
        coordinates: The same points in `crs`, `[n, 2]`.
    """

    def __init__(self, crs: CRS, pixels: FloatArray, coordinates: FloatArray) -> None:
        self._crs = crs
        self._pixels = pixels
        self._center_x = float(coordinates[0, 0])
        # A polynomial cannot fit the step from 180° to -180°.
        self._coordinates = wrap_longitudes(coordinates, self._center_x) if crs.is_geographic else coordinates

    def project_to_wgs84(self, pixels: FloatArray) -> FloatArray:
        with Env(), GCPTransformer(self._build_points(self._pixels)) as transformer:
            return _convert_to_wgs84(_apply_polynomial(transformer, pixels), self._crs)

    def project_to_pixels(self, lon_lat: FloatArray) -> FloatArray:
        targets = _convert_from_wgs84(lon_lat, self._crs, self._center_x)
        with Env(), GCPTransformer(self._build_points(self._pixels)) as transformer:
            estimates = _apply_inverse_polynomial(transformer, targets)
            pixels = estimates
            for _ in range(_REFINEMENT_COUNT):
                pixels = (
                    pixels + estimates - _apply_inverse_polynomial(transformer, _apply_polynomial(transformer, pixels))
                )
        return pixels

    def build_profile(self, size: tuple[int, int], scene_size: tuple[int, int]) -> dict[str, Any]:
        return {"crs": self._crs, "gcps": self._build_points(self._pixels * np.divide(size, scene_size))}

    def _build_points(self, pixels: FloatArray) -> list[GroundControlPoint]:
        rows = np.hstack([pixels[:, ::-1], self._coordinates]).tolist()
        return [GroundControlPoint(*row, z=0.0, id=str(number)) for number, row in enumerate(rows, start=1)]


def apply_matrix(matrix: FloatArray, points: FloatArray) -> FloatArray:
    """Apply the 3×3 affine `matrix` to `points`, `[n, 2]`."""
    transformed: FloatArray = points @ matrix[:2, :2].T + matrix[:2, 2]
    return transformed


def _apply_polynomial(transformer: GCPTransformer, pixels: FloatArray) -> FloatArray:
    return np.column_stack(transformer.xy(pixels[:, 1], pixels[:, 0], offset="ul"))


def _apply_inverse_polynomial(transformer: GCPTransformer, coordinates: FloatArray) -> FloatArray:
    # The default `op` rounds down to whole pixels.
    return np.column_stack(transformer.rowcol(coordinates[:, 0], coordinates[:, 1], op=np.positive)[::-1])


def _convert_to_wgs84(coordinates: FloatArray, crs: CRS) -> FloatArray:
    lon_lat = _convert_crs(coordinates, crs, WGS84)
    is_valid = np.isfinite(lon_lat[:, :1]) & (np.abs(lon_lat[:, 1:]) <= 90)
    return wrap_longitudes(np.where(is_valid, lon_lat, np.nan))


def _convert_from_wgs84(lon_lat: FloatArray, crs: CRS, center_x: float) -> FloatArray:
    coordinates = _convert_crs(lon_lat, WGS84, crs)
    if crs.is_geographic:
        return wrap_longitudes(coordinates, center_x)
    return coordinates


def _convert_crs(points: FloatArray, source: CRS, target: CRS) -> FloatArray:
    """Convert `points`, `[n, 2]`. One that is outside the domain of the projection is not finite."""
    try:
        return np.column_stack(warp.transform(source, target, points[:, 0], points[:, 1]))
    except CPLE_BaseError:
        # One such point fails the whole call.
        if len(points) == 1:
            return np.full((1, 2), np.nan)
        return np.concatenate([_convert_crs(half, source, target) for half in np.array_split(points, 2)])
