"""The sweep of `detect` on scenes behind a coastline: GeoTIFFs with the layout of a Sentinel-1 GRD, and SICD."""

import json

import numpy as np
import rasterio
from rasterio.control import GroundControlPoint
from rasterio.windows import Window

from benchmarks.sweep.bundles import get_chip_bundle
from benchmarks.sweep.measurement import Row, iter_rows, measure_call
from benchmarks.sweep.simulated_sicd import write_sicd
from benchmarks.sweep.video import measure_feed
from benchmarks.utils import measure_command
from chipnode import Detector

SCENE_SIZES = (3_500, 2_400), (11_000, 7_600)
FULL_SCENE_SIZES = (7_900, 5_400), (25_000, 17_000)
"""The second is the size of a Sentinel-1 GRD."""
ARCHIVE_SCENE_SIZE = 512, 512
ARCHIVE_SCENE_COUNT = 20
BLOCK_HEIGHT = 512
COAST_VERTEX_COUNTS = 10_000, 100_000
LAYOUTS = {
    "strips": {"blockysize": 1},
    "compressed strips": {"compress": "zstd", "zstd_level": 1},
    "compressed tiles": {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "zstd", "zstd_level": 1},
}


def simulate_block(width):
    """Return `BLOCK_HEIGHT` rows of Rayleigh clutter, with a bright target every 2,000 columns."""
    block = np.random.default_rng(0).rayleigh(60, (BLOCK_HEIGHT, width)).astype(np.uint16) + 1
    for left in range(100, width, 2000):
        block[100:108, left : left + 20] += 1500
    return block


def write_scene(directory, size, layout):
    """Write a GeoTIFF that repeats `simulate_block`, with 210 control points."""
    width, height = size
    block = simulate_block(width)
    control_points = [
        GroundControlPoint(y * height, x * width, 2 + 3.5 * x + 0.4 * y, 53 - 1.5 * y + 0.4 * x)
        for y in np.linspace(0, 1, 10)
        for x in np.linspace(0, 1, 21)
    ]
    profile = {"dtype": "uint16", "crs": "EPSG:4326", "gcps": control_points, **LAYOUTS[layout]}
    with (
        rasterio.Env(GDAL_CACHEMAX=64 << 20),
        rasterio.open(path := directory / "scene.tif", "w", "GTiff", width, height, 1, **profile) as dataset,
    ):
        for top in range(0, height, BLOCK_HEIGHT):
            rows = block[: height - top]
            dataset.write(rows, 1, window=Window(0, top, width, len(rows)))
    return path


def write_land(directory, vertex_count):
    """Write a polygon that covers about the eastern half of a scene, behind a jagged coast. Return its path."""
    lat = np.linspace(51, 54, vertex_count)
    lon = 4 + 0.3 * np.sin(9 * lat) + 0.01 * np.sin(vertex_count / 50 * lat)
    coast = np.column_stack([lon, lat]).tolist()
    path = directory / "land.geojson"
    path.write_text(json.dumps({"type": "Polygon", "coordinates": [[*coast, [30, 54], [30, 51], coast[0]]]}))
    return path


def get_scene_bundle(workspace):
    """Return the path of a SAR bundle of one linear band."""
    return workspace.sar_bundle or get_chip_bundle(workspace, "sar")


def measure_mapping(workspace, scene_paths, land_path, *options):
    """Return the usage of `detect --geojson` with `options`, with the polygon in `land_path` ignored."""
    output_path = workspace.directory / "objects.geojson"
    arguments = "--model", get_scene_bundle(workspace), "--ignore", land_path, "--geojson", output_path, *options
    usage = measure_command("detect", *scene_paths, *arguments)
    assert json.loads(output_path.read_text())["features"]
    return usage


def iter_layout_rows(workspace, sizes=FULL_SCENE_SIZES, layouts=LAYOUTS):
    directory = workspace.directory
    land_path = write_land(directory, COAST_VERTEX_COUNTS[-1])
    for layout in layouts:
        options = "--draw", directory / "drawn.tif"
        usages = [
            measure_mapping(workspace, [write_scene(directory, size, layout)], land_path, *options) for size in sizes
        ]
        yield Row(f"{layout}: `--geojson` and `--draw`", "kpx", _count_kilopixels(sizes), usages)


def iter_scene_rows(workspace):
    directory = workspace.directory
    bundle = get_scene_bundle(workspace)

    def measure_interfaces(size):
        path = write_scene(directory, size, "strips")
        land_path = write_land(directory, COAST_VERTEX_COUNTS[-1])
        return {
            "Python": measure_call(Detector.load(bundle, ignore=[land_path]).detect, path),
            "`--geojson`": measure_mapping(workspace, [path], land_path),
            **measure_feed(bundle, [path], "--ignore", land_path),
        }

    yield from iter_rows("strips", "kpx", _count_kilopixels(SCENE_SIZES), map(measure_interfaces, SCENE_SIZES))
    yield from iter_layout_rows(workspace, SCENE_SIZES, ["compressed tiles"])
    paths = [write_scene(directory, ARCHIVE_SCENE_SIZE, "strips")] * ARCHIVE_SCENE_COUNT
    usages = [measure_mapping(workspace, paths, write_land(directory, count)) for count in COAST_VERTEX_COUNTS]
    yield Row(f"{ARCHIVE_SCENE_COUNT} small scenes: `--geojson`", "vertices", COAST_VERTEX_COUNTS, usages)


def iter_sicd_rows(workspace):
    def measure_interfaces(size):
        width, height = size
        path = write_sicd(workspace.directory / "scene.nitf", np.resize(simulate_block(width), (height, width)))
        land_path = write_land(workspace.directory, COAST_VERTEX_COUNTS[-1])
        return {
            "Python": measure_call(Detector.load(get_scene_bundle(workspace)).detect, path),
            "`--geojson`": measure_mapping(workspace, [path], land_path),
        }

    yield from iter_rows("SICD", "kpx", _count_kilopixels(SCENE_SIZES), map(measure_interfaces, SCENE_SIZES))


def _count_kilopixels(sizes):
    return [width * height / 1000 for width, height in sizes]
