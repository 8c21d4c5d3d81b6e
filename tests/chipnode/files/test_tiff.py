"""GeoTIFF no-data values and internal masks."""

import numpy as np
import pytest
import tifffile

from chipnode import ChipnodeError, read_chip
from chipnode.imaging.chips import to_chip
from tests.images import encode_tiff

PIXELS = np.random.default_rng(0).integers(0, 20, (24, 32))
IS_MISSING = np.broadcast_to(np.arange(32) < 6, PIXELS.shape)
FLOAT32_MAX = np.finfo(np.float32).max


def encode_geotiff(pixels, tag_text, **options):
    return encode_tiff(pixels, extratags=[(42113, "s", 0, tag_text)], **options)


@pytest.mark.parametrize(
    ("dtype", "nodata", "tag_text"),
    [
        ("f4", FLOAT32_MAX, "3.4028235e38"),
        ("f4", -FLOAT32_MAX, "-3.4028234663852886e+38"),
        ("f4", -FLOAT32_MAX, "-3.40282e+38"),
        ("f4", -3.40282e38, "-3.40282e+38"),
        ("f8", np.finfo(np.float64).min, "-1.797693134862316e+308"),
        ("f4", -np.inf, "-inf"),
        ("f4", -99.9, "-99,9"),
        ("i2", 32767, "32767"),
        ("i2", 9999, " 9999 "),
        ("u2", 65535, "65535.0"),
        ("c8", -9999, "-9999"),
    ],
)
def test_read_chip_masks_declared_nodata_and_keeps_zeros(save_file, dtype, nodata, tag_text):
    chip = read_chip(save_file("chip", encode_geotiff(np.where(IS_MISSING, nodata, PIXELS).astype(dtype), tag_text)))
    np.testing.assert_array_equal(chip.mask, IS_MISSING)
    np.testing.assert_array_equal(to_chip(chip), PIXELS[:, 6:])


@pytest.mark.parametrize(
    ("dtype", "tag_text"), [("u1", "-9999"), ("u1", "256"), ("u2", "0.5"), ("u2", "nan"), ("f4", "1e300"), ("u2", "")]
)
def test_read_chip_masks_nothing_if_dtype_cannot_hold_nodata(save_file, dtype, tag_text):
    assert not np.ma.is_masked(read_chip(save_file("chip", encode_geotiff(PIXELS.astype(dtype), tag_text))))


def test_read_chip_rejects_non_numeric_nodata(save_file):
    with pytest.raises(ChipnodeError, match=r"GDAL_NODATA.*'none'"):
        read_chip(save_file("chip", encode_geotiff(PIXELS.astype("u2"), "none")))


def test_read_chip_recognizes_iq_bands_beside_nodata(save_file):
    bands = np.random.default_rng(0).normal(0, 300, (24, 32, 2)).astype(np.int16)
    bands[:, :20] = -32768
    chip = read_chip(
        save_file("chip", encode_geotiff(bands, "-32768", photometric="minisblack", planarconfig="contig"))
    )
    np.testing.assert_array_equal(to_chip(chip), bands[:, 20:, 0] + 1j * bands[:, 20:, 1])


def write_masked_tiff(path, is_valid):
    """Write the image, its mask, an overview and the overview's mask, as GDAL does."""
    with tifffile.TiffWriter(path) as writer:
        for step in (1, 2):
            writer.write(PIXELS[::step, ::step].astype("u2"), subfiletype=step - 1, metadata=None)
            writer.write(is_valid[::step, ::step], subfiletype=step + 3, photometric="mask", metadata=None)
    return path


def test_read_chip_applies_internal_mask(tmp_path):
    chip = read_chip(write_masked_tiff(tmp_path / "chip.tif", ~IS_MISSING))
    np.testing.assert_array_equal(chip.mask, IS_MISSING)
    np.testing.assert_array_equal(chip.data, PIXELS)


def test_read_chip_rejects_internal_mask_of_another_shape(tmp_path):
    with pytest.raises(ChipnodeError, match=r"\(8, 32\).*\(24, 32\)"):
        read_chip(write_masked_tiff(tmp_path / "chip.tif", ~IS_MISSING[:8]))
