"""Georeferences, and WGS 84 polygons on scenes, compared with rasterio."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import shapely
import tifffile
from rasterio import Affine

from chipnode import ChipnodeError
from chipnode.files.georeferencing import read_georeference
from chipnode.files.images import read_scene
from chipnode.geometry.polygons import Polygon
from chipnode.geometry.scene_polygons import mask_polygons, project_polygon
from chipnode.imaging.windowed import WindowedImage
from tests.geotiff import PROFILES, SIDE, locate_with_rasterio, measure_distances_m, write_geotiff

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

PIXELS = np.ones((SIDE, SIDE), np.uint8)
POINTS = np.array([[0.5, 0.5], [390, 20], [15, 380], [399.5, 399.5], [120, 250]])


@pytest.fixture(params=PROFILES)
def scene_path(request, tmp_path):
    return write_geotiff(tmp_path / "scene.tif", PIXELS, **PROFILES[request.param])


def test_georeference_matches_rasterio_in_both_directions(scene_path):
    georeference = pickle.loads(pickle.dumps(read_georeference(scene_path)))
    lon_lat = georeference.project_to_wgs84(POINTS)
    assert (np.abs(lon_lat) <= (180, 90)).all()
    assert measure_distances_m(lon_lat, locate_with_rasterio(scene_path, POINTS)).max() < 0.01
    np.testing.assert_allclose(georeference.project_to_pixels(lon_lat), POINTS, atol=0.01)


def test_measure_boxes_matches_geodesic_distance(scene_path):
    midpoints = locate_with_rasterio(scene_path, [(150, 120), (250, 120), (200, 100), (200, 140)])
    [size_m] = read_georeference(scene_path).measure_boxes(np.array([[150.0, 100, 100, 40]]))
    np.testing.assert_allclose(size_m, measure_distances_m(midpoints[::2], midpoints[1::2]), atol=0.01)


def test_project_polygon_masks_the_pixels_in_a_global_coastline(scene_path):
    """The land is all that lies north of a wavy line around the Earth, except for a lake."""
    (_, coast_lat), lake_center = locate_with_rasterio(scene_path, [(230, 230), (90, 60)])
    lon = np.linspace(-180, 180, 1000)
    coast = np.column_stack([lon, coast_lat + 0.002 * np.sin(100 * lon)])
    lake_center[0] = (lake_center[0] + 180) % 360 - 180
    land = shapely.Polygon([*coast, (180, 90), (-180, 90)]) - shapely.Point(lake_center).buffer(0.003)
    polygon = project_polygon(Polygon(land, Path("land.json")), read_georeference(scene_path), (SIDE, SIDE))
    actual = np.ma.getmaskarray(mask_polygons(PIXELS, [polygon])[:, :])[::4, ::4].ravel()
    centers = np.indices((SIDE, SIDE))[::-1, ::4, ::4].reshape(2, -1).T + 0.5
    lon, lat = locate_with_rasterio(scene_path, centers).T
    shapely.prepare(land)
    expected = shapely.intersects_xy(land, (lon + 180) % 360 - 180, lat)
    assert 0 < expected.mean() < 1
    assert shapely.distance(polygon.geometry.boundary, shapely.points(centers[actual != expected])).max(initial=0) < 1
    assert actual[expected].mean() > 0.99


def test_project_polygon_is_empty_for_distant_polygon(scene_path):
    polygon = Polygon(shapely.box(-100, -60, -80, -40), Path("land.json"))
    projected = project_polygon(polygon, read_georeference(scene_path), (SIDE, SIDE))
    assert mask_polygons(PIXELS, [projected]) is PIXELS
    assert projected.compute_rings(1) == []


def test_mask_polygons_does_not_read_fully_masked_window():
    windows = []
    scene = WindowedImage(SIDE, SIDE, lambda *window: windows.append(window) or PIXELS[window])
    masked = mask_polygons(scene, [Polygon.from_box(0, 0, 200, SIDE)])
    windows.clear()
    assert masked[:100, :100].mask.all()
    assert not np.ma.is_masked(masked[:100, 300:])
    assert windows == [np.s_[0:100, 300:SIDE]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_georeference_follows_orientation_tag(tmp_path, orientation):
    pixels = np.zeros((30, 50), np.uint8)
    pixels[7, 11] = 1
    tags = [
        (274, "H", 1, orientation),
        (33550, "d", 3, (0.5, 0.25, 0)),
        (33922, "d", 6, (0, 0, 0, 10, 50, 0)),
        (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 2, 2048, 0, 1, 4326)),
    ]
    tifffile.imwrite(path := tmp_path / "scene.tif", pixels, extratags=tags)
    center = np.argwhere(read_scene(path))[:, ::-1] + 0.5
    np.testing.assert_allclose(read_georeference(path).project_to_wgs84(center), [[10 + 11.5 / 2, 50 - 7.5 / 4]])


def test_read_georeference_reads_sidecar_of_png(tmp_path):
    path = write_geotiff(tmp_path / "scene.png", PIXELS, "PNG", **PROFILES["rotated utm"])
    np.testing.assert_allclose(read_georeference(path).project_to_wgs84(POINTS), locate_with_rasterio(path, POINTS))


@pytest.mark.parametrize("profile", [{}, {"crs": "EPSG:4326"}], ids=str)
def test_read_georeference_returns_none_without_transform(tmp_path, profile):
    assert read_georeference(write_geotiff(tmp_path / "scene.tif", PIXELS, **profile)) is None


@pytest.mark.parametrize(
    ("profile", "expected_text"),
    [
        ({"transform": Affine(10, 0, 5000, 0, -10, 9000)}, "no coordinate reference system"),
        ({"crs": "EPSG:4326", "transform": Affine(10, 0, 593_000, 0, -10, 5_749_000)}, "WGS 84"),
        ({"crs": 'LOCAL_CS["site",UNIT["metre",1]]', "transform": Affine(2, 0, 0, 0, -2, 0)}, "WGS 84"),
        ({"crs": "EPSG:4326", "gcps": PROFILES["control points"]["gcps"][:5]}, "collinear"),
    ],
)
def test_read_georeference_rejects_unusable_georeference(tmp_path, profile, expected_text):
    with pytest.raises(ChipnodeError, match=rf"scene\.tif.*{expected_text}"):
        read_georeference(write_geotiff(tmp_path / "scene.tif", PIXELS, **profile))
