"""The assignment of zones and locations to a frame's detections."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chipnode.detection.detector import Detection
from chipnode.detection.frames import FrameFormatError
from chipnode.geometry.boxes import xywh_to_cxcywh
from chipnode.geometry.georeference import Georeference
from chipnode.geometry.polygons import Polygon
from chipnode.geometry.scene_polygons import has_swapped_axes, project_polygon
from chipnode.geometry.zones import SensorGeometry, Zone
from chipnode.sources.base import Frame
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

_DEGREE_DECIMALS = 8
"""About a millimetre on the ground."""


def locate_detections(detections: Sequence[Detection], geometry: SensorGeometry, frame: Frame) -> None:
    """Set the `zones`, `location` and `size_m` of `detections`. The first two refer to the centres of their boxes.

    Args:
        detections: The detections of one frame. They are modified in place.
        geometry: The sensor's zones, in pixels, and its pose. A key stays `None` without its setting.
        frame: Their frame. Its georeference takes precedence over a pose.
    """
    if geometry.zones and detections:
        centers = xywh_to_cxcywh([detection.box for detection in detections])
        for detection, names in zip(detections, geometry.find_zones(centers), strict=True):
            detection.zones = names
    if frame.georeference and detections:
        _locate_on_earth(detections, frame.georeference)
    elif geometry.pose:
        for detection in detections:
            x, y, width, height = detection.box
            detection.location = geometry.pose.compute_location(x + width / 2, y + height / 2, frame.pixels.shape)


def _locate_on_earth(detections: Sequence[Detection], georeference: Georeference) -> None:
    xywh = np.array([detection.box for detection in detections], np.float64)
    lon_lat = georeference.project_to_wgs84(xywh[:, :2] + xywh[:, 2:] / 2).round(_DEGREE_DECIMALS)
    table = np.hstack([lon_lat, georeference.measure_boxes(xywh).round(2)])
    for index in np.flatnonzero(np.isfinite(table).all(axis=1)).tolist():
        lon, lat, width_m, height_m = table[index].tolist()
        detections[index].location = {"lat": lat, "lon": lon}
        detections[index].size_m = (width_m, height_m)


def log_zones_outside_frame(geometry: SensorGeometry, frame: Frame) -> None:
    """Warn of each zone in pixels that lies outside `frame`, as when it was drawn on a stream of another size."""
    height, width = frame.pixels.shape[:2]
    for name, polygon in geometry.zones:
        if not (polygon.is_geographic or polygon.geometry.intersects(Polygon.from_box(0, 0, width, height).geometry)):
            message = "--zone %r lies outside the %d x %d pixels of %s, so no object can enter it"
            log.warning(message, name, width, height, frame.sensor)


def project_geometry(geometry: SensorGeometry, frame: Frame) -> SensorGeometry:
    """Return `geometry` with each of its WGS 84 polygons projected to the pixels of `frame`.

    Raises:
        FrameFormatError: There is such a polygon, and `frame` is an image file without a georeference.
        ChipnodeError: There is such a polygon, and `frame` is from another source, which never has a georeference.
    """

    def project_to_frame(polygon: Polygon) -> Polygon:
        if not polygon.is_geographic:
            return polygon
        if frame.georeference is None:
            raise (FrameFormatError if frame.file else ChipnodeError)(
                f"{polygon.file} is in WGS 84, but {frame.file or frame.source.name} has no georeferencing; "
                "pass the polygon in pixels, as X1,Y1,X2,Y2,X3,Y3..."
            )
        size = (frame.pixels.shape[1], frame.pixels.shape[0])
        projected = project_polygon(polygon, frame.georeference, size)
        if projected.geometry.is_empty and has_swapped_axes(polygon, frame.georeference, size):
            log.warning(
                "%s misses %s, but would reach it with its axes swapped; GeoJSON positions are [longitude, latitude]",
                polygon.file,
                frame.file,
            )
        return projected

    if not geometry.zones and not geometry.ignored:
        return geometry
    zones = [Zone(name, project_to_frame(polygon)) for name, polygon in geometry.zones]
    return replace(geometry, zones=zones, ignored=[*map(project_to_frame, geometry.ignored)])
