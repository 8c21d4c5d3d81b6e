"""Polygons on a scene: their projection from WGS 84 to its pixels, and masking one window at a time.

shapely is imported on demand, so that a process without polygons does not load it.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from chipnode.geometry.georeference import Georeference, build_pixel_grid, wrap_longitudes
from chipnode.geometry.polygons import Polygon
from chipnode.imaging.arrays import BoolArray, ImageArray
from chipnode.imaging.windowed import Raster, WindowedImage, mask_pixels

_FOOTPRINT_GRID_SIDE = 17
_FOOTPRINT_PADDING = 0.05
"""The fraction by which the bounds of the grid are extended, to include the scene's curved edges between its points."""
_SEGMENTS_PER_SIDE = 256
"""An edge that is straight in degrees is curved in pixels, so it is cut into pieces of this fraction of the scene."""
_SUBPIXEL_BITS = 4


def mask_polygons(image: Raster, polygons: Sequence[Polygon]) -> Raster:
    """Mask the pixels of a still image that lie in any of `polygons`, to within a pixel.

    Args:
        image: The image or scene.
        polygons: The areas to mask, in pixels.

    Returns:
        `image` if no polygon touches it, and otherwise a `WindowedImage` that reads no fully masked window.
    """
    if not polygons:
        return image
    import shapely

    height, width = image.shape[:2]
    area = _clip_union(tuple(polygons), width, height)
    if area.is_empty:
        return image

    def read_window(rows: slice, columns: slice) -> ImageArray:
        window = shapely.box(columns.start, rows.start, columns.stop, rows.stop)
        if area.contains(window):
            shape = (rows.stop - rows.start, columns.stop - columns.start, *image.shape[2:])
            return np.ma.masked_array(np.zeros(shape, image.dtype), True)
        pixels = image[rows, columns]
        return mask_pixels(pixels, _rasterize_area(area, rows, columns)) if area.intersects(window) else pixels

    return WindowedImage(height, width, read_window)


@lru_cache(maxsize=1)
def _clip_union(polygons: tuple[Polygon, ...], width: int, height: int) -> Any:
    """Return the prepared union of `polygons` within an image. A sensor's still images share the cached result."""
    import shapely

    union = shapely.union_all([polygon.geometry for polygon in polygons])
    area = _extract_polygons(union.intersection(shapely.box(-1, -1, width + 1, height + 1)))
    shapely.prepare(area)
    return area


def _rasterize_area(area: Any, rows: slice, columns: slice) -> BoolArray:
    """Return the mask of `area` in a window."""
    import shapely

    clipped = shapely.clip_by_rect(area, columns.start - 1, rows.start - 1, columns.stop + 1, rows.stop + 1)
    # OpenCV's coordinates refer to pixel centres.
    origin = (columns.start + 0.5, rows.start + 0.5)
    scaled = shapely.transform(clipped, lambda points: ((points - origin) * (1 << _SUBPIXEL_BITS)).round())
    rings = [shapely.get_coordinates(ring).astype(np.int32) for ring in shapely.get_rings(shapely.get_parts(scaled))]
    mask = np.zeros((rows.stop - rows.start, columns.stop - columns.start), np.uint8)
    return cv2.fillPoly(mask, rings, 1, shift=_SUBPIXEL_BITS).view(np.bool_) if rings else mask.view(np.bool_)


def project_polygon(polygon: Polygon, georeference: Georeference, size: tuple[int, int]) -> Polygon:
    """Return the part of the WGS 84 `polygon` near a scene of width and height `size`, in its pixels.

    It is clipped first, because a scene's projection is not defined on the other side of the Earth. The result
    may be empty.
    """
    import shapely

    west, south, east, north = _compute_footprint_bounds(georeference, size)
    max_segment_length = max(east - west, north - south) / _SEGMENTS_PER_SIDE
    parts = []
    for turn in (-360, 0, 360):
        part = _extract_polygons(polygon.geometry.intersection(shapely.box(west + turn, south, east + turn, north)))
        if not part.is_empty:
            projected = shapely.transform(part.segmentize(max_segment_length), georeference.project_to_pixels)
            parts.append(shapely.make_valid(projected, method="structure", keep_collapsed=False))
    return Polygon(_extract_polygons(shapely.union_all(parts)))


def has_swapped_axes(polygon: Polygon, georeference: Georeference, size: tuple[int, int]) -> bool:
    """Return whether the bounds of the WGS 84 `polygon` reach a scene of `size` only if read as latitude, longitude."""
    import shapely

    west, south, east, north = _compute_footprint_bounds(georeference, size)
    bounds = polygon.geometry.envelope
    footprint = shapely.box(west, south, east, north)
    swapped_footprint = shapely.box(south, west, north, east)
    return bool(bounds.intersects(swapped_footprint) and not bounds.intersects(footprint))


def _compute_footprint_bounds(georeference: Georeference, size: tuple[int, int]) -> tuple[float, float, float, float]:
    """Return the scene's west, south, east and north bounds. Across the antimeridian, one is beyond ±180."""
    points = georeference.project_to_wgs84(build_pixel_grid(size, _FOOTPRINT_GRID_SIDE))
    points = points[np.isfinite(points[:, 0])]
    center_lon = points.item(len(points) // 2, 0)
    points = wrap_longitudes(points, center_lon)
    padding = _FOOTPRINT_PADDING * np.ptp(points, axis=0)
    west, south = np.maximum(points.min(axis=0) - padding, (center_lon - 180, -90)).tolist()
    east, north = np.minimum(points.max(axis=0) + padding, (center_lon + 180, 90)).tolist()
    if east - west < 180:
        return west, south, east, north
    # The scene may contain a pole.
    return center_lon - 180, south if north > -south else -90, center_lon + 180, 90 if north > -south else north


def _extract_polygons(geometry: Any) -> Any:
    """Drop the points and lines that an intersection leaves where two outlines touch."""
    import shapely

    return shapely.MultiPolygon([part for part in shapely.get_parts(geometry) if part.area])
