"""Polygons from text and GeoJSON, and the options that take them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.path import Path as MatplotlibPath

from chipnode.geometry.polygons import parse_polygon
from chipnode.geometry.scene_polygons import mask_polygons
from chipnode.geometry.zones import parse_geometry_settings
from chipnode.utils.errors import ChipnodeError

TRIANGLE = "0,0,10,0,0,10"


def make_square(left, bottom, side):
    return [[left, bottom], [left + side, bottom], [left + side, bottom + side], [left, bottom + side], [left, bottom]]


def make_polygon(*rings):
    return {"type": "Polygon", "coordinates": list(rings)}


@pytest.fixture
def parse_geojson(tmp_path):
    def write_and_parse(content):
        (tmp_path / "area.geojson").write_text(content if isinstance(content, str) else json.dumps(content))
        return parse_polygon(str(tmp_path / "area.geojson"))

    return write_and_parse


def test_parse_polygon_matches_matplotlib_on_coastline_of_100_000_vertices(parse_geojson):
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 2 * np.pi, 100_000, endpoint=False)
    radii = 10 + 4 * np.sin(40 * angles) + rng.uniform(0, 0.001, len(angles))
    vertices = np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])
    points = rng.uniform(-15, 15, (300, 2))
    expected = MatplotlibPath(vertices).contains_points(points)
    assert 50 < expected.sum() < 250
    assert np.array_equal(parse_geojson(make_polygon(vertices.tolist())).contains_points(points), expected)


def test_parse_polygon_unites_features_and_keeps_holes(parse_geojson):
    island = {"type": "MultiPolygon", "coordinates": [[make_square(0, 0, 9), make_square(3, 3, 3)]]}
    overlapping_square = make_polygon([[*position, 12.5] for position in make_square(8, 0, 4)])
    geometries = island, overlapping_square, make_polygon(make_square(179, 0, 2)), None
    features = [{"type": "Feature", "properties": {}, "geometry": geometry} for geometry in geometries]
    crs = {"type": "name", "properties": {"name": "urn:ogc:def:crs:OGC:1.3:CRS84"}}
    polygon = parse_geojson({"type": "FeatureCollection", "crs": crs, "features": features})
    expected = {(1, 1): True, (4, 4): False, (8.5, 1): True, (11, 1): True, (11, 8): False, (-179.5, 1): True}
    assert polygon.is_geographic
    assert polygon.contains_points(np.array([*expected], float)).tolist() == [*expected.values()]
    assert len(polygon.compute_rings(0.1)) == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("<kml/>", "not valid GeoJSON"),
        ({"type": "FeatureCollection", "features": []}, "no Polygon"),
        ({"type": "LineString", "coordinates": [[0, 0], [1, 1]]}, "'LineString'"),
        ({"type": "Polygon", "coordinates": make_square(0, 0, 1)}, "not valid GeoJSON"),
        (make_polygon(make_square(500_000, 4_000_000, 10)), "out of range"),
        (make_polygon(make_square(0, 0, 1), make_square(5, 5, 1)), "hole lies outside"),
        (make_polygon([[0, 0], [1, 1], [0, 0]]), "polygon 1 of 1.*too few vertices"),
        (make_polygon(make_square(0, 0, 1)) | {"crs": {"properties": {"name": "EPSG:3857"}}}, "CRS is 'EPSG:3857'"),
    ],
)
def test_parse_polygon_names_cause_of_invalid_geojson(parse_geojson, content, cause):
    with pytest.raises(ChipnodeError, match=cause):
        parse_geojson(content)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"zones": ["gate=0,0,10,10,10,0,0,10"]}, "--zone 'gate=.*self-intersection at 5,5"),
        ({"zones": ["gate=0,0,10,10"]}, "too few vertices, 2"),
        ({"zones": ["gate=0,0,10,0,5"]}, "odd number"),
        ({"zones": ["gate=0,0,5,5,10,10"]}, "collinear"),
        ({"zones": ["gate=0,0,nan,0,0,10"]}, "not finite"),
        ({"zones": ["gate="]}, "too few vertices, 0"),
        ({"zones": [TRIANGLE]}, "no NAME"),
        ({"zones": [f"gate ={TRIANGLE}"]}, "NAME is 'gate '"),
        ({"zones": ["gate=0.1,0.1,0.9,0.1,0.9,0.9"]}, "area is 0.32 square pixels"),
        ({"ignored": ["4.34,51.88,4.35,51.88,4.35,51.89"]}, "GeoJSON file for longitudes"),
        ({"zones": [f"msat=gate={TRIANGLE}"]}, "'msat' is unknown; expected one of mast"),
        ({"zones": [f"{number}={TRIANGLE}" for number in range(65)]}, "65 names"),
        ({"ignored": ["missing.geojson"]}, "--ignore 'missing.geojson'.*No such file"),
        ({"poses": ["90,0"]}, "--camera-pose '90,0'.*three angles"),
        ({"poses": ["90,0,180"]}, "HFOV is 180"),
        ({"poses": ["90,91,60"]}, "TILT is 91"),
        ({"poses": ["nan,0,60"]}, "HEADING is nan"),
        ({"poses": ["mast=0,0,60", "mast=9,0,60"]}, "only one pose"),
    ],
)
def test_parse_geometry_settings_names_option_and_cause(options, cause):
    with pytest.raises(ChipnodeError, match=cause):
        parse_geometry_settings(**options, sensors=["mast"])


def test_parse_geometry_settings_applies_sensor_prefixes(tmp_path):
    land_path = tmp_path / "year=2026.geojson"
    land_path.write_text(json.dumps(make_polygon(make_square(0, 0, 1))))
    settings = parse_geometry_settings(
        [f"all={TRIANGLE}", f"cam?id=1=own={TRIANGLE}", "all=0,0,90,0,0,90"],
        ["(1; 2; 3; 4)", f"cam?id=1={land_path}"],
        ["cam?id=1=10,0,60", "20,0,60"],
    )
    own = settings.select_sensor("cam?id=1")
    other = settings.select_sensor("other")
    points = np.array([[1.0, 1], [30, 30], [99, 99]])
    assert own.find_zones(points) == [["all", "own"], ["all"], []]
    assert other.find_zones(points) == [["all"], ["all"], []]
    assert [polygon.file for polygon in own.ignored] == [None, land_path]
    assert [polygon.geometry.bounds for polygon in other.ignored] == [(1, 2, 4, 6)]
    assert (own.pose.heading_deg, other.pose.heading_deg) == (10, 20)


def test_zones_module_does_not_import_shapely_without_polygons():
    script = "import sys, chipnode.geometry.zones as zones; zones.parse_geometry_settings(poses=['0,0,60'])"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'shapely' not in sys.modules"], check=True)


def test_compute_rings_caches_each_tolerance():
    polygon = parse_polygon("0,0,50,1,100,0,100,100,0,100")
    assert [len(polygon.compute_rings(tolerance)[0]) for tolerance in (0.1, 5, 0.1)] == [5, 4, 5]
    assert polygon.compute_rings(5) is polygon.compute_rings(5)


def test_mask_polygons_clips_to_each_image_size():
    polygons = [parse_polygon("20,20,100,100", allow_box=True)]
    for side in 10, 40, 80:
        masked = mask_polygons(np.ones((side, side), np.uint8), polygons)[:, :]
        assert np.ma.getmaskarray(masked)[-1, -1] == (side > 20)
