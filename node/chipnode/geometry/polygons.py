"""Validated polygons, in pixels or in WGS 84: their parsing from text and GeoJSON files, and containment.

Each function imports shapely itself, so that a process without polygons does not load it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct

from chipnode.imaging.arrays import BoolArray, FloatArray
from chipnode.utils.errors import ChipnodeError

MAX_PIXEL_COORDINATE = 1e9
MAX_GEOJSON_BYTES = 256 << 20
"""The maximum size of a GeoJSON file: about ten million vertices."""

Ring = list[tuple[float, float]]
"""The vertices of a closed outline. The first is not repeated at the end."""

_WGS84_NAME = re.compile(r"(CRS:?84|EPSG.*\D4326)$", re.IGNORECASE)
_Position = Annotated[list[float], Meta(min_length=2)]


@dataclass(frozen=True, eq=False)
class Polygon:
    """An area, which may have holes and several parts. Its boundary belongs to it.

    It is compared and hashed by identity, so that a cache lookup does not read every vertex.

    Attributes:
        geometry: A valid shapely polygon or multipolygon.
        file: The GeoJSON file that it was read from. Its coordinates are then longitude and latitude, and otherwise
            pixels from the frame's top left corner.
    """

    geometry: Any
    file: Path | None = None
    _rings_by_tolerance: dict[float, list[Ring]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_vertices(cls, coordinates: Sequence[float]) -> Self:
        """Create a polygon from the pixel coordinates `X1, Y1, X2, Y2, X3, Y3...`.

        Raises:
            ChipnodeError: They are not three or more finite vertices, or the outline intersects itself.
        """
        if len(coordinates) % 2:
            raise ChipnodeError(f"it has an odd number of coordinates, {len(coordinates)}; pass X,Y for each vertex")
        if not all(abs(coordinate) <= MAX_PIXEL_COORDINATE for coordinate in coordinates):
            raise ChipnodeError(f"a coordinate is not finite, or exceeds {MAX_PIXEL_COORDINATE:g}; pass pixels")
        return cls(_build_polygon([np.reshape(coordinates, (-1, 2)).astype(np.float64)]))

    @classmethod
    def from_box(cls, x: float, y: float, width: float, height: float) -> Self:
        """Create a rectangle from its left edge, top edge, width and height, in pixels.

        Raises:
            ChipnodeError: `width` or `height` is not positive, or a value is not finite.
        """
        if not (width > 0 and height > 0):
            raise ChipnodeError(f"as X,Y,W,H, its size is {width:g} by {height:g}; pass a positive W and H")
        return cls.from_vertices([x, y, x + width, y, x + width, y + height, x, y + height])

    @property
    def is_geographic(self) -> bool:
        """Whether the coordinates are longitude and latitude, rather than pixels."""
        return self.file is not None

    def contains_points(self, points: FloatArray) -> BoolArray:
        """Return a mask of the `points` in the polygon. Their first two columns are x and y, or lon and lat."""
        import shapely

        # The first call builds a spatial index, which pickling drops.
        shapely.prepare(self.geometry)
        is_inside: BoolArray = shapely.intersects_xy(self.geometry, points[:, 0], points[:, 1])
        if self.is_geographic:
            # A polygon may cross the antimeridian with longitudes beyond ±180.
            wrapped_lon = points[:, 0] - np.copysign(360, points[:, 0])
            is_inside |= shapely.intersects_xy(self.geometry, wrapped_lon, points[:, 1])
        return is_inside

    def compute_rings(self, tolerance: float) -> list[Ring]:
        """Return the outlines of all parts and holes, simplified within `tolerance`, for an even-odd fill.

        The result is cached, as simplifying a large polygon takes longer than detection in several frames.
        """
        import shapely

        if tolerance not in self._rings_by_tolerance:
            rings = shapely.get_rings(shapely.get_parts(self.geometry.simplify(tolerance)))
            self._rings_by_tolerance[tolerance] = [list(ring.coords)[:-1] for ring in rings]
        return self._rings_by_tolerance[tolerance]


def parse_numbers(text: str) -> list[float] | None:
    """Return the numbers in `text`, which commas, semicolons or spaces separate; or `None` if it holds other text."""
    try:
        return [float(number) for number in re.findall(r"[^,;\s\[\]()]+", text)]
    except ValueError:
        return None


def parse_polygon(text: str, *, allow_box: bool = False) -> Polygon:
    """Parse a POLYGON argument.

    Args:
        text: `X1,Y1,X2,Y2,X3,Y3...` in pixels, or the path of a GeoJSON file.
        allow_box: Read four numbers as `X,Y,W,H`.

    Raises:
        ChipnodeError: The polygon is invalid, or smaller than a pixel. The message gives the cause, and the caller
            adds the option.
    """
    numbers = parse_numbers(text)
    if numbers is None:
        return read_geojson_polygon(Path(text))
    polygon = Polygon.from_box(*numbers) if allow_box and len(numbers) == 4 else Polygon.from_vertices(numbers)
    if (area := polygon.geometry.area) < 1:
        raise ChipnodeError(
            f"its area is {area:.2g} square pixels; pass pixels, not fractions of the frame, "
            "or a GeoJSON file for longitudes and latitudes"
        )
    return polygon


class _Crs(Struct):
    properties: dict[str, Any] = {}


class _GeoJsonObject(Struct):
    """Any GeoJSON object, with the members that can lead to a polygon."""

    type: str
    coordinates: msgspec.Raw = msgspec.Raw(b"[]")
    geometry: _GeoJsonObject | None = None
    geometries: list[_GeoJsonObject] = []
    features: list[_GeoJsonObject] = []
    crs: _Crs | None = None


def read_geojson_polygon(path: Path) -> Polygon:
    """Read the union of the polygons and multipolygons in a GeoJSON file.

    Args:
        path: A geometry, a feature or a collection of either, in WGS 84.

    Raises:
        ChipnodeError: The file is unreadable, too large or not GeoJSON; is in another CRS; has no polygon; or has an
            invalid polygon or a geometry without area.
    """
    import shapely

    try:
        with path.open("rb") as file:
            content = file.read(MAX_GEOJSON_BYTES + 1)
    except OSError as error:
        raise ChipnodeError(
            f"it is not a list of numbers, or a readable file ({error.strerror}); "
            "pass X1,Y1,X2,Y2,X3,Y3... in pixels, or a GeoJSON file"
        ) from None
    if len(content) > MAX_GEOJSON_BYTES:
        raise ChipnodeError(f"the file exceeds {MAX_GEOJSON_BYTES >> 20} MiB; clip it to the area of your scenes")
    try:
        root = msgspec.json.decode(content.decode("utf-8-sig"), type=_GeoJsonObject)
        rings_by_polygon = [rings for rings in _iter_polygon_rings(root) if rings]
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ChipnodeError(f"the file is not valid GeoJSON ({error}); export it as GeoJSON, in WGS 84") from None
    if not rings_by_polygon:
        raise ChipnodeError("the file has no Polygon or MultiPolygon; export a polygon layer")
    parts = []
    for number, rings in enumerate(rings_by_polygon, start=1):
        try:
            parts.append(_build_polygon([_convert_positions(ring) for ring in rings]))
        except ChipnodeError as error:
            raise ChipnodeError(f"in polygon {number} of {len(rings_by_polygon)}, {error}") from None
    # Neighbouring features may touch or overlap, which the parts of a multipolygon may not.
    geometry = shapely.MultiPolygon(parts)
    return Polygon(geometry if geometry.is_valid else shapely.union_all(parts), path)


def _iter_polygon_rings(item: _GeoJsonObject) -> Iterator[list[list[list[float]]]]:
    if item.crs and not _WGS84_NAME.search(crs_name := str(item.crs.properties.get("name", "EPSG:4326"))):
        raise ChipnodeError(f"the file's CRS is {crs_name!r}; convert it with `ogr2ogr -t_srs EPSG:4326`")
    match item.type:
        case "Polygon":
            yield msgspec.json.decode(item.coordinates, type=list[list[_Position]])
        case "MultiPolygon":
            yield from msgspec.json.decode(item.coordinates, type=list[list[list[_Position]]])
        case "Feature" | "FeatureCollection" | "GeometryCollection":
            for child in filter(None, (item.geometry, *item.features, *item.geometries)):
                yield from _iter_polygon_rings(child)
        case _:
            raise ChipnodeError(f"the file has a {item.type[:40]!r}; expected only Polygon and MultiPolygon geometries")


def _convert_positions(positions: list[list[float]]) -> FloatArray:
    """Return `[n, 2]` longitudes and latitudes, without altitudes."""
    vertices = np.array([position[:2] for position in positions], np.float64).reshape(-1, 2)
    for lon, lat in vertices[(np.abs(vertices) > (360, 90)).any(axis=1)]:
        raise ChipnodeError(f"the position [{lon:g}, {lat:g}] is out of range; expected WGS 84 [longitude, latitude]")
    return vertices


def _build_polygon(rings: Sequence[FloatArray]) -> Any:
    """Return a valid shapely polygon from its exterior ring and its holes, which need not be closed."""
    import shapely

    for ring in rings:
        is_closed = len(ring) > 1 and (ring[0] == ring[-1]).all()
        if (vertex_count := len(ring) - is_closed) < 3:
            raise ChipnodeError(f"the outline has too few vertices, {vertex_count}; a polygon needs at least 3")
    polygon = shapely.Polygon(rings[0], rings[1:])
    if polygon.is_valid:
        return polygon
    if not polygon.convex_hull.area:
        raise ChipnodeError("the vertices are collinear, so the polygon has no area; move one of them")
    cause, _, position = shapely.is_valid_reason(polygon).rstrip("]").partition("[")
    raise ChipnodeError(
        f"the outline is invalid: {cause.lower()} at {position.replace(' ', ',')}; "
        "list the vertices in order around the area, with any holes inside it"
    )
