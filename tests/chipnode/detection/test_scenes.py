"""Detection in still scenes: tiles, input formats and nodata."""

import tracemalloc

import numpy as np
import pytest
import tifffile

from chipnode import Detector, Recognizer
from chipnode.detection import prescreener
from chipnode.detection.chips import crop_chip
from chipnode.detection.detector import SourceDetector
from chipnode.detection.frames import FrameFormatError, check_frame_format, to_linear_plane
from chipnode.detection.storage import load_detector
from chipnode.files.images import read_scene
from chipnode.geometry.boxes import compute_clearances, cxcywh_to_xywh, suppress_non_maxima, xywh_to_cxcywh
from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.imaging.chips import MAX_PIXELS
from chipnode.imaging.nodata import fill_nodata
from chipnode.recognition.bundle import Bundle
from chipnode_export.simulation import radar
from chipnode_export.simulation.video import Trajectory, render_frames
from tests.harness import PROJECT_ROOT

TILE_SIZE = 256
POSITIONS = [
    (TILE_SIZE * column + offset, TILE_SIZE * row - offset)
    for row, offset in ((1, 0), (2, 5), (3, -11))
    for column in (1, 2, 3)
]
"""On the corners of the tiles of a scene of 1024 pixels a side, and just off them."""
LABELS = radar.KNOWN_CLASSES * 3


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(prescreener, "TILE_SIZE", TILE_SIZE)


@pytest.fixture(scope="module")
def scene():
    """Speckle with a vehicle of each of `LABELS` at `POSITIONS`."""
    pixels = np.random.default_rng(0).rayleigh(1, (1100, 1100)).astype(np.float32)
    for index, ((x, y), label) in enumerate(zip(POSITIONS, LABELS, strict=True)):
        chip = radar.simulate_chips(label, 1, seed=50 + index)[0]
        pixels[y - 48 : y + 48, x - 48 : x + 48] = (chip + 0.5) * (pixels.mean() / chip[-8:].mean())
    return pixels[:1024, :1024]


@pytest.fixture(scope="module")
def stored_thermal_detector():
    return Detector.load(PROJECT_ROOT / "tests/stored/recipes-v1/thermal.chipnode")


def get_centers(detections):
    return xywh_to_cxcywh([detection.box for detection in detections])[:, :2]


def create_source_detector(bundle_path, **manifest_fields):
    bundle = Bundle.load(bundle_path).replace_manifest_fields(**manifest_fields)
    return SourceDetector(load_detector(bundle), bundle.manifest)


def to_decibels(pixels):
    return 20 * np.log10(pixels) - 60


def test_detector_labels_each_vehicle_at_a_seam_once(sar_bundle, scene):
    records = [record for record in Detector.load(sar_bundle).detect(scene) if record.label]
    indices = np.linalg.norm(get_centers(records)[:, None] - POSITIONS, axis=2).argmin(axis=1).tolist()
    assert len(set(indices)) == len(indices) >= len(POSITIONS) - 2
    assert [record.label for record in records] == [LABELS[index] for index in indices]
    assert all(record.track is None and record.track_label is None for record in records)


def test_prescreener_gives_same_boxes_with_and_without_tiles(sar_bundle, scene, monkeypatch):
    detector = create_source_detector(sar_bundle)
    tiled_boxes = sorted(detection.box for detection in detector.detect_still(scene))
    monkeypatch.setattr(prescreener, "TILE_SIZE", 2048)
    assert tiled_boxes == sorted(detection.box for detection in detector.detect_still(scene))
    assert len(tiled_boxes) >= len(POSITIONS)


@pytest.mark.parametrize(
    ("manifest_fields", "transform"),
    [
        ({"scale": "db"}, to_decibels),
        ({"scale": "power"}, np.square),
        ({}, lambda pixels: pixels * np.exp(1j * pixels)),
        ({"bands": 2}, lambda pixels: np.dstack([0.6 * pixels, 0.8 * pixels])),
    ],
    ids=["decibels", "power", "complex", "two bands"],
)
@pytest.mark.parametrize("bundle_name", ["sar_bundle", "video_bundle"])
def test_detector_gives_same_boxes_in_any_format(request, scene, bundle_name, manifest_fields, transform):
    bundle_path = request.getfixturevalue(bundle_name)
    pixels = scene[:400, :600]
    if bundle_name == "video_bundle":
        pixels = next(render_frames([Trajectory("drone", (100, 90))], 1))[0].astype(np.float32)
    expected = [detection.box for detection in create_source_detector(bundle_path).detect_still(pixels)]
    detections = create_source_detector(bundle_path, **manifest_fields).detect_still(transform(pixels))
    assert [detection.box for detection in detections] == expected != []


@pytest.mark.parametrize(
    ("manifest_fields", "transform", "expected_text"),
    [
        ({}, to_decibels, "--scale db"),
        ({"scale": "power"}, to_decibels, "--scale db"),
        ({}, lambda pixels: np.where(np.arange(200) < 150, 0, to_decibels(pixels)), "--scale db"),
        ({}, lambda pixels: np.dstack([pixels, pixels]), r"\b2\b.*\b1\b"),
        ({"bands": 2}, lambda pixels: pixels, r"\b1\b.*\b2\b"),
        ({"scale": "db"}, lambda pixels: pixels / 50, "--scale"),
        ({"scale": "db"}, lambda pixels: (pixels * 1000).astype(np.uint16), "--scale"),
    ],
)
def test_detector_rejects_scene_in_another_format(sar_bundle, scene, manifest_fields, transform, expected_text):
    with pytest.raises(FrameFormatError, match=expected_text):
        create_source_detector(sar_bundle, **manifest_fields).detect_still(transform(scene[:200, :200]))


@pytest.mark.parametrize(
    "transform",
    [lambda pixels: np.where(np.arange(200) < 150, -9999, pixels), lambda pixels: pixels - pixels.mean()],
    ids=["undeclared nodata", "standardized"],
)
def test_check_frame_format_accepts_negative_values_that_are_not_decibels(sar_bundle, scene, transform):
    assert check_frame_format(transform(scene[:200, :200]), Bundle.load(sar_bundle).manifest) is None


@pytest.mark.parametrize(
    ("dtype", "nodata", "is_declared"),
    [("f4", np.nan, False), ("f4", np.nan, True), ("f4", -9999, True), ("i2", -9999, True), ("u2", 65535, True)],
)
def test_detector_labels_vehicle_beside_nodata(sar_bundle, scene, tmp_path, dtype, nodata, is_declared):
    detector = Detector.load(sar_bundle)
    pixels = (100 * scene[128:384, 128:384]).astype(dtype)
    [expected] = [record for record in detector.detect(pixels) if record.label]
    rows, columns = np.indices(pixels.shape)
    pixels[columns + rows / 4 > 128 + 32 + 24] = nodata
    tags = [("GDAL_NODATA", "s", 0, str(nodata))] * is_declared
    tifffile.imwrite(tmp_path / "scene.tif", pixels, extratags=tags)
    [record] = [record for record in detector.detect(read_scene(tmp_path / "scene.tif")) if record.label]
    assert record.label == expected.label
    assert np.allclose(get_centers([record]), get_centers([expected]), atol=4)


def test_read_scene_keeps_nodata_mask_of_large_scene(tmp_path):
    pixels = np.ones((4100, 4100), np.uint8)
    pixels[:, :10] = 7
    tifffile.imwrite(tmp_path / "scene.tif", pixels, extratags=[("GDAL_NODATA", "s", 0, "7")])
    assert pixels.size > MAX_PIXELS
    assert np.array_equal(np.ma.getmaskarray(read_scene(tmp_path / "scene.tif")[:, :]), pixels == 7)


def test_prescreener_chip_excludes_brighter_neighbour(sar_bundle):
    pixels = np.random.default_rng(0).rayleigh(1, (200, 200)).astype(np.float32)
    pixels[95:105, 75:85] += 40
    pixels[97:103, 105:111] += 12
    bright, faint = create_source_detector(sar_bundle).detect_still(pixels)
    assert np.allclose(get_centers([bright, faint]), [(80, 100), (108, 100)], atol=3)
    assert bright.chip.shape == (56, 56)
    assert faint.chip.max() < 20


def test_detector_finds_thermal_objects_at_seams_once(thermal_detector):
    trajectories = [Trajectory("helicopter", position) for position in POSITIONS]
    [(pixels, _)] = render_frames(trajectories, 1, seed=40, size=(1536, 1536))
    distances = np.linalg.norm(get_centers(thermal_detector.detect(pixels))[:, None] - POSITIONS, axis=2)
    assert (distances < 25).sum(axis=0).tolist() == [1] * len(POSITIONS)


@pytest.mark.parametrize("region", [np.s_[:, :1], np.s_[:32], np.s_[:20, :30], np.s_[:, 40], np.s_[20, 30]], ids=str)
@pytest.mark.parametrize(("dtype", "nodata"), [("u2", 0), ("u2", 65535), ("f4", -9999)])
def test_prescreener_ignores_nodata_among_raw_counts(stored_thermal_detector, dtype, nodata, region):
    y, x = np.indices((128, 160))
    spot = 60 * np.exp(-((x - 90) ** 2 + (y - 70) ** 2) / 18)
    frame = np.random.default_rng(0).normal(7900 + 0.3 * y + spot, 3).astype(dtype)
    frame[region] = nodata
    [record] = stored_thermal_detector.detect(frame)
    assert np.allclose(get_centers([record]), (90, 70), atol=3)


@pytest.mark.parametrize("value", [16383, 65535, 0])
def test_prescreener_finds_saturated_object_but_not_stuck_pixels(stored_thermal_detector, value):
    frame = np.random.default_rng(0).normal(7000, 10, (128, 160)).astype(np.uint16)
    frame[66:74, 84:96] = value
    frame[20, 30] = value
    [record] = stored_thermal_detector.detect(frame)
    assert np.allclose(get_centers([record]), (90, 70), atol=3)


@pytest.mark.parametrize("region", [np.s_[:, :6], np.s_[:40], np.s_[120]], ids=str)
@pytest.mark.parametrize("nodata", [0, 16383])
def test_network_ignores_nodata_among_raw_counts(network_detector, nodata, region):
    [(image, _)] = render_frames([Trajectory("drone", (100, 90))], 1)
    frame = 7000 + 4 * image.astype(np.uint16)
    frame[region] = nodata
    [record] = network_detector.detect(frame)
    assert np.allclose(get_centers([record]), (100, 90), atol=3)


@pytest.mark.parametrize("value", [16383, 65535, 0])
def test_network_finds_saturated_object_but_not_stuck_pixels(network_detector, value):
    frame = np.random.default_rng(0).normal(7000, 10, (256, 320)).astype(np.uint16)
    frame[66:74, 84:96] = value
    frame[20, 30] = value
    [record] = network_detector.detect(frame)
    assert np.allclose(get_centers([record]), (90, 70), atol=3)


@pytest.mark.parametrize("region", [np.s_[:, 38:44], np.s_[:9], np.s_[[0, 20, 22, 90], [5, 30, 33, 159]]], ids=str)
def test_to_linear_plane_fills_nodata_as_for_a_chip(region):
    frame = np.random.default_rng(0).integers(7900, 8000, (128, 160), np.uint16)
    frame[region] = 0
    assert np.array_equal(to_linear_plane(frame, "linear"), fill_nodata(frame, frame == 0))


def test_prescreener_memory_does_not_grow_with_scene(sar_bundle):
    pixels = np.random.default_rng(0).integers(20, 60, (3000, 3000), np.uint8)
    detector = Detector(Recognizer.load(sar_bundle))
    tracemalloc.start()
    detector.detect(pixels)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < pixels.nbytes


def test_suppress_non_maxima_matches_brute_force():
    rows = np.random.default_rng(0).uniform((0, 0, 2, 2, 0), (300, 300, 60, 60, 1), (400, 5))
    retained = []
    for row in rows[np.argsort(-rows[:, 4])]:
        gaps = [(2 * np.abs(row[:2] - other[:2]), other[2:4]) for other in retained]
        if not any((gap <= row[2:4]).all() or (gap <= other_size).all() for gap, other_size in gaps):
            retained.append(row)
    boxes = suppress_non_maxima(ScoredBoxes(cxcywh_to_xywh(rows[:, :4]), rows[:, 4]))
    assert boxes.scores.tolist() == [row[4] for row in retained]


def test_compute_clearances_matches_brute_force():
    cxcywh = np.random.default_rng(0).uniform((-50, -50, 2, 2), (2000, 2000, 300, 100), (200, 4))
    gaps = (2 * np.abs(cxcywh[:, None, :2] - cxcywh[:, :2]) - cxcywh[:, 2:]).max(axis=2)
    expected = [gaps[index, :index].min(initial=56) for index in range(len(cxcywh))]
    assert list(compute_clearances(cxcywh.tolist(), 56)) == expected


def test_crop_chip_adds_margin_and_clips_to_image():
    image = np.arange(100 * 200).reshape(100, 200)
    assert np.array_equal(crop_chip(image, (50, 40, 40, 20), 16), image[37:63, 44:96])
    assert np.array_equal(crop_chip(image, (0, 96, 4, 4), 16), image[90:, :10])
