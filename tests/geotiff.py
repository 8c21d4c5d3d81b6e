"""Georeferenced scenes for tests, written by rasterio."""

import numpy as np
import rasterio
from rasterio import Affine, warp
from rasterio.control import GroundControlPoint
from rasterio.transform import GCPTransformer

SIDE = 400


def build_control_points(lon, lat):
    """Return a rotated and curved grid of control points, about 10 m a pixel, centred on `lon` and `lat`."""
    points = []
    for row, column in np.indices((5, 5)).reshape(2, -1).T * (SIDE / 4):
        y, x = np.array([row, column]) / SIDE - 0.5
        point_lon = (lon + 0.04 * x + 0.01 * y + 0.002 * x * x + 180) % 360 - 180
        points.append(GroundControlPoint(row, column, point_lon, lat - 0.035 * y + 0.008 * x))
    return points


PROFILES = {
    "rotated utm": {"crs": "EPSG:32631", "transform": Affine(8, 6, 593_000, 6, -8, 5_749_000)},
    "feet": {"crs": "EPSG:2263", "transform": Affine(30, 0, 980_000, 0, -30, 200_000)},
    "degrees across 180": {"crs": "EPSG:4326", "transform": Affine(1e-4, 0, 179.98, 0, -1e-4, -17)},
    "utm across 180": {"crs": "EPSG:32760", "transform": Affine(10, 0, 817_500, 0, -10, 8_120_000)},
    "pole": {"crs": "EPSG:3413", "transform": Affine(10, 0, -1900, 0, -10, 2100)},
    "control points": {"crs": "EPSG:4326", "gcps": build_control_points(4, 52)},
    "control points across 180": {"crs": "EPSG:4326", "gcps": build_control_points(180, -17)},
}


def write_geotiff(path, pixels, driver="GTiff", **profile):
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    with rasterio.open(path, "w", driver, *pixels.shape[1::-1], len(bands), dtype=pixels.dtype, **profile) as dataset:
        dataset.write(bands)
    return path


def locate_with_rasterio(path, points):
    """Return the longitudes and latitudes of `points`, which are `[x, y]` in the pixels of the file `path`."""
    columns, rows = np.transpose(points)
    with rasterio.open(path) as dataset:
        control_points, _ = dataset.gcps
        if not control_points:
            return np.transpose(warp.transform(dataset.crs, "EPSG:4326", *dataset.xy(rows, columns, offset="ul")))
    unwrapped = [GroundControlPoint(point.row, point.col, point.x % 360, point.y) for point in control_points]
    with GCPTransformer(unwrapped) as transformer:
        return np.transpose(transformer.xy(rows, columns, offset="ul"))


def measure_distances_m(points, other_points):
    """Return the distances on the ellipsoid between two lists of longitudes and latitudes, as PROJ computes them."""
    return np.array(
        [
            np.hypot(*warp.transform("EPSG:4326", f"+proj=aeqd +lon_0={lon} +lat_0={lat} +datum=WGS84", [x], [y]))[0]
            for (lon, lat), (x, y) in zip(points, other_points, strict=True)
        ]
    )
