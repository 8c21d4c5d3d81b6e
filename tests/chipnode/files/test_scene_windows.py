"""Band selection, and reading large scenes by windows."""

import numpy as np
import pytest
import rasterio
import tifffile

from chipnode import ChipnodeError, read_chip
from chipnode.files.formats import matrices, tiff, tiff_windows
from chipnode.files.images import read_scene
from chipnode.imaging import windowed
from chipnode.imaging.windowed import WindowedImage, WindowReadError
from chipnode.utils.errors import TooLargeError
from tests.images import encode_npy, encode_tiff, encode_with_pillow

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

BANDS = np.random.default_rng(0).integers(1, 200, (70, 90, 5)).astype(np.uint16)
IQ = np.random.default_rng(0).normal(0, 300, (70, 90, 2)).astype(np.int16)
WINDOWS = [np.s_[:, :], np.s_[15:49, 31:66], np.s_[60:999, 80:999], np.s_[::7, 3::4], np.s_[5:5, :]]


@pytest.fixture
def small_limits(monkeypatch):
    """Make every image large, and its cache and blocks smaller than the image."""
    monkeypatch.setattr(tiff, "MAX_PIXELS", 1000)
    monkeypatch.setattr(matrices, "MAX_PIXELS", 1000)
    monkeypatch.setattr(tiff_windows, "_MAX_CACHE_BYTES", 4000)
    monkeypatch.setattr(windowed, "BLOCK_PIXELS", 2000)


def assert_windows_equal(image, expected):
    assert isinstance(image, WindowedImage)
    assert (image.shape, image.dtype) == (expected.shape, expected.dtype)
    for window in WINDOWS:
        np.testing.assert_array_equal(np.ma.getmaskarray(image[window]), np.ma.getmaskarray(expected[window]))
        np.testing.assert_array_equal(np.ma.filled(image[window], 0), np.ma.filled(expected[window], 0))


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"endianness": "big"},
        {"blockysize": 8, "compress": "lzw", "predictor": 2},
        {"tiled": True, "blockxsize": 32, "blockysize": 16},
        {"tiled": True, "blockxsize": 32, "blockysize": 16, "compress": "zstd", "sparse_ok": True},
    ],
    ids=str,
)
def test_read_scene_windows_equal_gdal(tmp_path, small_limits, options, interleave):
    pixels = BANDS.copy()
    pixels[:40, :40] = 999
    path = tmp_path / "scene.tif"
    with rasterio.open(
        path, "w", "GTiff", 90, 70, 5, dtype="uint16", nodata=999, interleave=interleave, **options
    ) as f:
        f.write(np.moveaxis(pixels, 2, 0))
    with rasterio.open(path) as dataset:
        assert_windows_equal(read_scene(path, (4,)), dataset.read(4, masked=True))
        assert_windows_equal(read_scene(path, (5, 2)), dataset.read([5, 2], masked=True).transpose(1, 2, 0))


LARGE_FILES = {
    **{
        f"orientation {value}": encode_tiff(BANDS[..., 0], extratags=[(274, "H", 1, value)], tile=(32, 32))
        for value in range(2, 9)
    },
    "iq": encode_tiff(IQ, photometric="minisblack", planarconfig="contig"),
    "rgb": encode_tiff(BANDS[..., :3].astype(np.uint8), compression="jpeg", tile=(32, 32)),
    "alpha": encode_with_pillow(np.where(np.arange(90)[:, None] < 50, 0, BANDS[..., :4]).astype(np.uint8), "TIFF"),
    "npy": encode_npy(BANDS[..., 0].astype(">f4")),
    "npy iq": encode_npy(IQ),
}


@pytest.mark.parametrize("case", LARGE_FILES)
def test_read_scene_windows_equal_whole_image(save_file, small_limits, case):
    path = save_file("scene", LARGE_FILES[case])
    assert_windows_equal(read_scene(path), read_chip(path))


def test_read_scene_applies_internal_mask_to_windows(tmp_path, small_limits):
    is_valid = np.indices((70, 90)).sum(axis=0) > 60
    with rasterio.open(tmp_path / "scene.tif", "w", "GTiff", 90, 70, 1, dtype="uint16") as dataset:
        dataset.write(BANDS[..., 0], 1)
        dataset.write_mask(is_valid)
    assert_windows_equal(read_scene(tmp_path / "scene.tif"), np.ma.masked_array(BANDS[..., 0], ~is_valid))


def test_read_scene_reports_corrupt_tile_only_when_it_is_read(save_file, small_limits):
    content = encode_tiff(BANDS[..., 0], compression="zlib", tile=(32, 32))
    image = read_scene(save_file("scene", content[:-200] + bytes(200)))
    np.testing.assert_array_equal(image[:32, :32], BANDS[:32, :32, 0])
    with pytest.raises(WindowReadError, match="rows 60 to 69"):
        image[60:, :]


@pytest.mark.parametrize(("side", "is_accepted"), [(65_536, True), (65_537, False)])
def test_read_scene_limits_size_from_header(tmp_path, side, is_accepted):
    path = tmp_path / "scene.tif"
    options = {"tiled": True, "blockxsize": 2048, "blockysize": 2048, "sparse_ok": True}
    rasterio.open(path, "w", "GTiff", side, side, 1, dtype="uint8", **options).close()
    if is_accepted:
        assert read_scene(path)[-3:, -2:].shape == (3, 2)
    else:
        with pytest.raises(TooLargeError, match="65,537×65,537"):
            read_scene(path)


MULTIBAND_FILES = {
    "tiff": encode_tiff(BANDS, photometric="minisblack", planarconfig="contig"),
    "rgba tiff": encode_tiff(BANDS[..., :4].astype(np.float32), photometric="rgb"),
    "npy": encode_npy(BANDS),
    "png": encode_with_pillow(BANDS[..., :3].astype(np.uint8)),
}


@pytest.mark.parametrize("case", MULTIBAND_FILES)
def test_read_chip_selects_bands_in_order(save_file, case):
    path = save_file("chip", MULTIBAND_FILES[case])
    np.testing.assert_array_equal(read_chip(path, bands=[1]), BANDS[..., 0])
    np.testing.assert_array_equal(read_chip(path, bands=[3, 2]), BANDS[..., [2, 1]])
    with pytest.raises(ChipnodeError, match="selects band 6"):
        read_chip(path, bands=[6])


@pytest.mark.parametrize("bands", [[0], [2, 2], [1, 2, 3]], ids=str)
def test_read_chip_rejects_invalid_band_numbers(save_file, bands):
    with pytest.raises(ChipnodeError, match=f"--band {bands[-1]} is invalid"):
        read_chip(save_file("chip", MULTIBAND_FILES["tiff"]), bands=bands)


def test_read_scene_asks_for_band_of_large_multiband_file(tmp_path, small_limits):
    tifffile.imwrite(tmp_path / "scene.tif", BANDS, photometric="minisblack", planarconfig="contig")
    with pytest.raises(ChipnodeError, match=r"5 bands.*--band"):
        read_scene(tmp_path / "scene.tif")
