"""`detect` on georeferenced scenes: locations, GeoJSON, drawings, land masks and bands."""

import json
import shutil
import subprocess

import msgspec
import numpy as np
import pytest
import rasterio
import tifffile

from chipnode import ChipnodeError, Detector
from chipnode.cli.commands import detect as detect_command
from chipnode.files.formats import tiff
from chipnode.pipeline import drawing
from chipnode.recognition.bundle import Bundle
from chipnode.utils import errors
from chipnode_export import evaluate, train
from chipnode_export.dataset_loader import load_known_dataset
from tests.geotiff import PROFILES, SIDE, locate_with_rasterio, measure_distances_m, write_geotiff
from tests.harness import PROJECT_ROOT, require_tool

TARGETS = [(60, 300), (330, 80)]


@pytest.fixture(scope="module")
def sea():
    pixels = np.random.default_rng(0).rayleigh(50, (SIDE, SIDE)).astype(np.uint16) + 1
    for x, y in TARGETS:
        pixels[y - 4 : y + 4, x - 4 : x + 4] += 900
    return pixels


@pytest.fixture
def run_detect(sar_bundle, capsys, monkeypatch):
    """Return a function that runs the command in this process, and returns its JSON lines."""
    for name in ("keep_freed_memory", "handle_reload_requests", "signal.signal"):
        monkeypatch.setattr(f"{detect_command.__name__}.{name}", lambda *_: None)

    def run_command(*paths, model=sar_bundle, **options):
        detect_command.detect(tuple(map(str, paths)), model=model, json=True, **options)
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run_command


def get_centers(lines):
    return [(x + width / 2, y + height / 2) for x, y, width, height in (line["box"] for line in lines)]


def write_polygon(path, scene_path, vertices):
    ring = locate_with_rasterio(scene_path, [*vertices, vertices[0]]).tolist()
    path.write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    return str(path)


@pytest.mark.parametrize("case", ["rotated utm", "control points across 180"])
def test_detect_writes_geojson_and_georeferenced_drawing(run_detect, sea, tmp_path, monkeypatch, case):
    monkeypatch.setattr(drawing, "_MAX_SIDE", 150)
    path = write_geotiff(tmp_path / "scene.tif", sea, **PROFILES[case])
    lines = run_detect(path, geojson=tmp_path / "objects.geojson", draw=tmp_path / "drawn.tif")
    assert np.allclose(sorted(get_centers(lines)), TARGETS, atol=2)
    features = json.loads((tmp_path / "objects.geojson").read_text())["features"]
    assert [feature["properties"] for feature in features] == lines
    points = [feature["geometry"]["coordinates"] for feature in features]
    assert points == [[line["location"]["lon"], line["location"]["lat"]] for line in lines]
    assert measure_distances_m(points, locate_with_rasterio(path, get_centers(lines))).max() < 0.01
    assert np.allclose(lines[0]["size_m"], 10 * np.array(lines[0]["box"][2:]), rtol=0.15)
    with rasterio.open(tmp_path / "drawn.tif") as dataset:
        assert (dataset.count, *dataset.shape) == (3, 134, 134)
    drawn_points = locate_with_rasterio(tmp_path / "drawn.tif", np.multiply(get_centers(lines), 134 / SIDE))
    assert measure_distances_m(points, drawn_points).max() < 0.01


def test_detect_geojson_opens_in_ogrinfo(run_detect, sea, tmp_path):
    require_tool(shutil.which("ogrinfo"), "ogrinfo")
    run_detect(write_geotiff(tmp_path / "scene.tif", sea, **PROFILES["feet"]), geojson=tmp_path / "objects.geojson")
    summary = subprocess.check_output(["ogrinfo", "-so", "-al", tmp_path / "objects.geojson"], text=True)
    for expected_text in ("Geometry: Point", "Feature Count: 2", "WGS 84", "score: Real"):
        assert expected_text in summary


def test_detect_geojson_reports_scene_without_georeference(run_detect, sea, tmp_path):
    output_path = tmp_path / "objects.geojson"
    tifffile.imwrite(tmp_path / "a.tif", sea)
    with pytest.raises(ChipnodeError, match=r"not written.*a\.tif"):
        run_detect(tmp_path / "a.tif", geojson=output_path)
    assert not output_path.exists()
    write_geotiff(tmp_path / "b.tif", sea, **PROFILES["feet"])
    with pytest.raises(ChipnodeError, match=r"incomplete.*a\.tif"):
        run_detect(tmp_path, geojson=output_path)
    assert len(json.loads(output_path.read_text())["features"]) == len(TARGETS)


def test_detect_without_extra_gives_no_location(run_detect, sea, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(errors._MODULE_BY_EXTRA, "geo", "uninstalled_module")
    path = write_geotiff(tmp_path / "scene.tif", sea, **PROFILES["feet"])
    assert [line["location"] for line in run_detect(path)] == [None, None]
    assert "extra `geo`" in caplog.text
    for options in {"geojson": tmp_path / "objects.geojson"}, {"draw": tmp_path / "drawn.tif"}:
        with pytest.raises(ChipnodeError, match="extra `geo`"):
            run_detect(path, **options)


def test_detect_gives_same_lines_for_windowed_scene_as_detector(run_detect, sar_bundle, sea, tmp_path, monkeypatch):
    path = write_geotiff(tmp_path / "scene.tif", sea, tiled=True, compress="deflate", **PROFILES["control points"])
    records = Detector.load(sar_bundle).detect(path)
    assert all(record.location for record in records)
    monkeypatch.setattr(tiff, "MAX_PIXELS", 1000)
    assert run_detect(path) == json.loads(msgspec.json.encode(records))


def test_detect_keeps_masked_land_out_of_clutter_statistics(run_detect, sea, tmp_path):
    """A target 4 pixels from bright land is lost in its clutter, unless the land is masked."""
    pixels = sea.copy()
    pixels[:, 68:200] = np.random.default_rng(1).rayleigh(3000, (SIDE, 132))
    path = write_geotiff(tmp_path / "scene.tif", pixels, **PROFILES["control points"])
    assert not any(x < 68 for x, _ in get_centers(run_detect(path)))
    land = write_polygon(tmp_path / "land.json", path, [(67, -9), (202, -9), (202, 409), (67, 409)])
    port = write_polygon(tmp_path / "port.json", path, [(300, 50), (360, 50), (330, 120)])
    lines = sorted(run_detect(path, ignore=[land], zone=[f"port={port}"]), key=lambda line: line["box"])
    assert np.allclose(get_centers(lines), TARGETS, atol=2)
    assert [line["zones"] for line in lines] == [[], ["port"]]


@pytest.mark.parametrize(("offset_deg", "is_swapped"), [(0, False), (10, False), (0, True)])
def test_detect_warns_only_of_polygon_with_swapped_axes(run_detect, sea, tmp_path, caplog, offset_deg, is_swapped):
    path = write_geotiff(tmp_path / "scene.tif", sea, **PROFILES["rotated utm"])
    ring = locate_with_rasterio(path, [(300, 50), (360, 50), (330, 120)]) + offset_deg
    coordinates = [(ring[:, ::-1] if is_swapped else ring).tolist()]
    (tmp_path / "land.json").write_text(json.dumps({"type": "Polygon", "coordinates": coordinates}))
    run_detect(path, ignore=[str(tmp_path / "land.json")])
    assert ("axes swapped" in caplog.text) == is_swapped


def test_detector_warns_once_of_zone_outside_frame(sar_bundle, sea, caplog):
    zones = {"inside": [(390, 0), (900, 0), (900, 90)], "outside": [(500, 0), (900, 0), (900, 90)]}
    list(Detector.load(sar_bundle, zones=zones).track([sea, sea]))
    assert [message.split()[1] for message in caplog.messages] == ["'outside'"]


def test_detector_finds_nothing_in_clutter_beside_nodata(sar_bundle):
    """Filling nodata with one value, here that of the dark majority, would lower the clutter estimate beside it."""
    pixels = np.random.default_rng(0).rayleigh(50, (SIDE, SIDE)).astype(np.float32)
    pixels[:, 200:] = np.nan
    pixels[100:130, 300:330] = np.random.default_rng(1).rayleigh(150, (30, 30))
    assert Detector.load(sar_bundle).detect(pixels) == []


def test_detect_reads_bands_of_training_by_default(run_detect, sar_bundle, sea, tmp_path, caplog):
    model = tmp_path / "band-2.chipnode"
    Bundle.load(sar_bundle).replace_manifest_fields(source_bands=(2,)).save(model)
    path = write_geotiff(tmp_path / "scene.tif", np.dstack([sea.T, sea, sea.T]), **PROFILES["feet"])
    assert np.allclose(sorted(get_centers(run_detect(path, model=model))), TARGETS, atol=2)
    assert np.allclose(sorted(get_centers(run_detect(path, model=model, band=(3,)))), [(80, 330), (300, 60)], atol=2)
    assert "trained with --band 2" in caplog.text
    with pytest.raises(ChipnodeError, match=r"1 band.*selects band 2"):
        Detector.load(model).detect(write_geotiff(tmp_path / "single.tif", sea, **PROFILES["feet"]))


def test_load_known_dataset_accepts_reduced_chips_only_as_further_data(sea, tmp_path):
    for name, pixels in ("products", np.dstack([sea.T, sea])), ("recorded", sea):
        (tmp_path / name / "ship").mkdir(parents=True)
        np.save(tmp_path / name / "ship" / "chip.npy", pixels)
    chips = load_known_dataset([tmp_path / "products", tmp_path / "recorded"], "sar", bands=(2,)).load_chips()
    np.testing.assert_array_equal(chips, [sea, sea])
    with pytest.raises(ChipnodeError, match="selects band 2"):
        load_known_dataset([tmp_path / "recorded"], "sar", bands=(2,)).load_chips()


def test_train_stores_band_that_evaluate_then_reads(tmp_path):
    rng = np.random.default_rng(0)
    for label, region in ("wide", np.s_[21:27, 14:34]), ("square", np.s_[17:31, 17:31]):
        (directory := tmp_path / "chips" / label).mkdir(parents=True)
        for index in range(10):
            chip = rng.rayleigh(1, (48, 48, 3))
            chip[(*region, 1)] *= 8
            np.save(directory / f"{index}.npy", chip)
    model = tmp_path / "model.chipnode"
    bundle = train(tmp_path / "chips", out=model, band=[2], recipe=PROJECT_ROOT / "tests/stored/tiny.toml")
    assert bundle.manifest.source_bands == (2,)
    assert evaluate(model, tmp_path / "chips").chips.accuracy == 1
    assert evaluate(model, tmp_path / "chips", band=[1]).chips.accuracy < 0.9


def test_detect_continues_after_scene_with_corrupt_window(run_detect, sea, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tiff, "MAX_PIXELS", 1000)
    tifffile.imwrite(tmp_path / "b.tif", sea, compression="zlib", tile=(128, 128))
    (tmp_path / "a.tif").write_bytes((tmp_path / "b.tif").read_bytes()[:-200] + bytes(200))
    with pytest.raises(ChipnodeError, match=r"a\.tif.*corrupt"):
        run_detect(tmp_path)
    assert capsys.readouterr().out.count("b.tif") == len(TARGETS)
