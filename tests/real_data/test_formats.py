"""Files written by real instruments and third-party programs."""

import re

import numpy as np
import pytest
from PIL import Image

from chipnode import ChipnodeError, read_chip
from chipnode.files.annotations import read_boxes
from chipnode.files.datasets import list_chips

FILES = {
    **{f"phoenix/HB03787.{suffix}": ((128, 128), "float32") for suffix in ("000", "001", "002", "004", "015")},
    "phoenix/HB14931.015": ((54, 54), "float32"),
    "sicd/cropped_sicd_120.nitf": ((5, 5), "complex64"),
    "sicd/sicd_50x50.nitf": ((50, 50), "complex64"),
    "thermal/fieldscale/0000.tiff": ((512, 640), "uint16"),
    "thermal/fieldscale/0050.tiff": ((512, 640), "uint16"),
    "thermal/fieldscale/thermal_14bit.png": ((512, 640), "uint16"),
    "thermal/flirpy/example_radiometric.tiff": ((512, 640), "uint16"),
    "thermal/read_thermal/ax8.jpg": ((60, 80), "uint16"),
    "thermal/read_thermal/flir_example.jpg": ((320, 240), "uint16"),
    "thermal/read_thermal/zenmuse_xtr.jpg": ((512, 640), "uint16"),
}


@pytest.fixture
def formats_directory(data):
    return data / "formats"


def test_list_chips_skips_licence_files(formats_directory):
    assert [entry.path for entry in list_chips(formats_directory)] == [formats_directory / name for name in FILES]


@pytest.mark.parametrize("name", FILES)
def test_read_chip_keeps_shape_and_dtype(formats_directory, name):
    chip = read_chip(formats_directory / name)
    assert (chip.shape, chip.dtype) == FILES[name]
    assert np.isfinite(chip).all()


@pytest.mark.parametrize("name", FILES)
def test_read_chip_rejects_truncated_file(formats_directory, name, tmp_path):
    content = (formats_directory / name).read_bytes()
    (tmp_path / "truncated").write_bytes(content[: len(content) // 10])
    with pytest.raises(ChipnodeError, match=re.escape(str(tmp_path / "truncated"))):
        read_chip(tmp_path / "truncated")


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith((".png", ".tiff"))])
def test_read_chip_matches_pillow_on_thermal_counts(formats_directory, name):
    with Image.open(formats_directory / name) as image:
        np.testing.assert_array_equal(read_chip(formats_directory / name), image)


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith(".jpg")])
def test_read_chip_detects_radiometric_byte_order(formats_directory, name):
    def compute_roughness(counts):
        return np.abs(np.diff(counts.astype(float))).mean()

    counts = read_chip(formats_directory / name)
    assert 10 * compute_roughness(counts) < compute_roughness(counts.byteswap())


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith("phoenix/HB03787")])
def test_read_chip_decodes_phoenix_with_bright_center(formats_directory, name):
    chip = read_chip(formats_directory / name)
    assert chip.min() >= 0
    assert chip[56:72, 56:72].mean() > 2 * chip.mean()


@pytest.mark.parametrize(("band_count", "shape"), [(2, (61, 61)), (4, (53, 53, 2))])
def test_read_chip_joins_iq_bands(data, band_count, shape):
    chip = read_chip(data / f"sar-ships/complex/complex-as-{band_count}-bands.tif")
    assert (chip.shape, chip.dtype) == (shape, np.complex64)


def test_read_chip_keeps_polarization_order(data):
    for entry in list_chips(data / "lists/ships-dual-test.csv"):
        vv_chip = read_chip(str(entry.path).replace("/dual/", "/vv/"))
        np.testing.assert_array_equal(read_chip(entry.path)[..., 1], vv_chip)


def test_read_boxes_agrees_between_voc_and_coco(data):
    voc, coco = (
        {frame.path.resolve(): (set(frame.boxes), set(frame.ignored)) for frame in read_boxes(data / name)}
        for name in ("box-files", "box-files/val.json")
    )
    # The data set's COCO file copies `xmin` and `xmax - xmin`, where VOC's corners are 1-based and inclusive.
    coco = {
        path: tuple(
            {box._replace(x=box.x - 1, y=box.y - 1, w=box.w + 1, h=box.h + 1) for box in boxes} for boxes in box_sets
        )
        for path, box_sets in coco.items()
    }
    assert voc == coco
    assert np.sum([list(map(len, box_sets)) for box_sets in voc.values()], axis=0).tolist() == [76, 1]
