"""The georeferences of real products, compared with rasterio and with SICD's stated corners."""

import numpy as np
import pytest
import sarkit.sicd

from chipnode.files.formats import sicd
from chipnode.files.georeferencing import read_georeference
from chipnode.files.images import read_chip, read_scene
from tests.geotiff import locate_with_rasterio, measure_distances_m

POINTS = np.array([[0.5, 0.5], [199, 20], [77, 180]])


@pytest.mark.parametrize("name", ["Spain_7370579_S1Hand", "cog_gcps", "sar_hh", "sar_masked"])
def test_read_georeference_matches_rasterio(data, name):
    path = data / "georeferenced" / f"{name}.tif"
    lon_lat = read_georeference(path).project_to_wgs84(POINTS)
    assert measure_distances_m(lon_lat, locate_with_rasterio(path, POINTS)).max() < 0.01


@pytest.mark.parametrize("name", ["cropped_sicd_120", "sicd_50x50"])
def test_sicd_georeference_puts_scene_center_point_at_its_pixel(data, name):
    path = data / "formats" / "sicd" / f"{name}.nitf"
    with path.open("rb") as file:
        metadata = sarkit.sicd.ElementWrapper(sarkit.sicd.NitfReader(file).metadata.xmltree.getroot())
    image_data = metadata["ImageData"]
    pixel = (image_data["SCPPixel"] - (image_data["FirstRow"], image_data["FirstCol"]))[None, ::-1] + 0.5
    lon_lat = metadata["GeoData"]["SCP"]["LLH"][None, 1::-1]
    georeference = read_georeference(path)
    assert measure_distances_m(georeference.project_to_wgs84(pixel), lon_lat) < 0.1
    np.testing.assert_allclose(georeference.project_to_pixels(georeference.project_to_wgs84(POINTS)), POINTS, atol=0.01)


def test_read_scene_reads_windows_of_sicd(data, monkeypatch):
    monkeypatch.setattr(sicd, "MAX_PIXELS", 100)
    path = data / "formats" / "sicd" / "sicd_50x50.nitf"
    scene = read_scene(path)
    assert not isinstance(scene, np.ndarray)
    np.testing.assert_array_equal(scene[7:31, 20:], read_chip(path)[7:31, 20:])
