"""Image files, as instruments and users save them."""

import io
import os
import struct
import tracemalloc

import cv2
import numpy as np
import pytest
import scipy.io
import tifffile
from PIL import Image, ImageOps

from chipnode import ChipnodeError, read_chip
from chipnode.files.images import decode_image, read_scene
from chipnode.utils.errors import TooLargeError
from tests.images import capture_bytes, encode_npy, encode_phoenix, encode_tiff, encode_with_pillow

RNG = np.random.default_rng(0)
BYTES = RNG.integers(0, 256, (200, 240), np.uint8)
COUNTS = BYTES.astype(np.uint16) + 7900
SMOOTH = cv2.blur(COUNTS, (5, 5))
COMPLEX = COUNTS * np.exp(1j * BYTES)
DUAL = np.dstack([COUNTS, COUNTS[::-1]])
IQ = RNG.normal(0, 300, (40, 50, 4)).astype(np.int16)
IQ_JOINED = (IQ[..., ::2] + 1j * IQ[..., 1::2]).astype(np.complex64)


def write_tiff_with_overview(file):
    with tifffile.TiffWriter(file) as writer:
        writer.write(COUNTS)
        writer.write(COUNTS[::2, ::2], subfiletype=1)


def encode_multiband_tiff(pixels, planarconfig="contig", **options):
    return encode_tiff(pixels, photometric="minisblack", planarconfig=planarconfig, **options)


def encode_mat(**variables):
    return capture_bytes(lambda file: scipy.io.savemat(file, variables))


def encode_phoenix_scene(magnitudes):
    header = encode_phoenix(magnitudes, native_header_length=512)[: -8 * magnitudes.size]
    return header + bytes(512) + np.stack([magnitudes, magnitudes[::-1]]).astype(">u2").tobytes()


def encode_jpeg_with_segments(*segments, pixels=BYTES):
    parts = [struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload for marker, payload in segments]
    return b"\xff\xd8" + b"".join(parts) + encode_with_pillow(pixels, "JPEG")[2:]


def encode_flir(raw):
    record = struct.pack("<HHH26x", 2, *COUNTS.shape[::-1]) + raw
    records = b"FFF\0".ljust(0x18, b"\0") + struct.pack(">II32xH10xII12x", 64, 1, 1, 96, len(record)) + record
    parts = [records[start : start + 60_000] for start in range(0, len(records), 60_000)]
    return encode_jpeg_with_segments(
        *[(0xE1, b"FLIR\0\1" + bytes([index, len(parts) - 1]) + part) for index, part in enumerate(parts)]
    )


VALID_FILES = {
    "png": (encode_with_pillow(BYTES), BYTES),
    "16-bit png": (encode_with_pillow(COUNTS), COUNTS),
    **{f"{mode} png": (encode_with_pillow(BYTES, mode=mode), BYTES) for mode in ("P", "LA", "RGB", "RGBA")},
    "bmp": (encode_with_pillow(BYTES, "BMP"), BYTES),
    "lzw tiff": (encode_with_pillow(BYTES, "TIFF", compression="tiff_lzw"), BYTES),
    **{
        f"{order}{kind} tiff": (encode_tiff(COUNTS.astype(kind), byteorder=order), COUNTS.astype(kind))
        for order in "<>"
        for kind in ("u2", "i2", "f4", "f8")
    },
    "bigtiff": (encode_tiff(COUNTS, bigtiff=True, byteorder=">", compression="zlib", tile=(64, 64)), COUNTS),
    "tiff with an overview": (capture_bytes(write_tiff_with_overview), COUNTS),
    **{f"{codec} tiff": (encode_tiff(COUNTS, compression=codec, predictor=True), COUNTS) for codec in ("zstd", "lzma")},
    "12-bit tiff": (encode_tiff(COUNTS - 7000, bitspersample=12), COUNTS - 7000),
    "half-float tiff": (encode_tiff(BYTES.astype("f2")), BYTES.astype("f2")),
    "complex tiff": (encode_tiff(COMPLEX.astype("c8")), COMPLEX.astype("c8")),
    "16-bit palette tiff": (encode_tiff(COUNTS, colormap=RNG.integers(0, 1 << 16, (3, 1 << 16), np.uint16)), COUNTS),
    **{f"{mode} tiff": (encode_with_pillow(BYTES, "TIFF", mode), BYTES) for mode in ("P", "LA", "RGB", "RGBA")},
    "min-is-white tiff": (encode_tiff(255 - BYTES, photometric="miniswhite"), BYTES),
    "translucent tiff": (encode_tiff(np.dstack([BYTES] * 3 + [BYTES // 2 + 1]), extrasamples=["unassalpha"]), BYTES),
    "16-bit colour tiff in planes": (
        encode_tiff(np.stack([COUNTS] * 3), photometric="rgb", planarconfig="separate"),
        COUNTS,
    ),
    "two polarisations": (encode_multiband_tiff(DUAL), DUAL),
    "two polarisations in planes": (encode_multiband_tiff(DUAL.transpose(2, 0, 1), "separate"), DUAL),
    "two polarisations in decibels": (encode_multiband_tiff(DUAL / -512), DUAL / -512),
    "two polarisations npy": (encode_npy(DUAL), DUAL),
    "three bands": (encode_multiband_tiff(np.dstack([DUAL, COUNTS])), np.dstack([DUAL, COUNTS])),
    "I and Q": (encode_multiband_tiff(IQ[..., :2]), IQ_JOINED[..., 0]),
    "I and Q of two polarisations": (encode_multiband_tiff(IQ), IQ_JOINED),
    "I and Q that claim to be colours": (encode_tiff(IQ, photometric="rgb"), IQ_JOINED),
    "I and Q npy": (encode_npy(IQ), IQ_JOINED),
    "mat": (encode_mat(anything=COUNTS, azimuth=30.0, name="t72", turn=np.eye(3)), COUNTS),
    "mat of two images": (encode_mat(complex_img_unshifted=COMPLEX[::-1], complex_img=COMPLEX), COMPLEX),
    "phoenix scene": (encode_phoenix_scene(COUNTS), COUNTS),
    "flir": (encode_flir(SMOOTH.tobytes()), SMOOTH),
    "flir png": (encode_flir(encode_with_pillow(SMOOTH)), SMOOTH),
    "flir png, bytes swapped": (encode_flir(encode_with_pillow(SMOOTH.byteswap())), SMOOTH),
    "big-endian npy": (encode_npy(COUNTS.astype(">u2")), COUNTS),
    "complex npy": (encode_npy(COMPLEX.astype(">c16")), COMPLEX),
    "fortran npy": (encode_npy(np.asfortranarray(COUNTS)), COUNTS),
    "npy with axes of 1": (encode_npy(COUNTS[None, None]), COUNTS),
    "phoenix": (encode_phoenix(COUNTS[:37, :53] / 8), (COUNTS[:37, :53] / 8).astype(np.float32)),
}


@pytest.mark.parametrize("case", VALID_FILES)
def test_read_chip_keeps_values_and_dtype_regardless_of_suffix(save_file, case):
    content, expected = VALID_FILES[case]
    np.testing.assert_array_equal(read_chip(save_file("chip.jpg", content)), expected, strict=True)


def test_read_chip_applies_png_palette(save_file):
    image = Image.fromarray(BYTES).convert("P")
    image.putpalette([255 - index for index in range(256) for _ in "rgb"])
    np.testing.assert_array_equal(
        read_chip(save_file("a.png", capture_bytes(lambda file: image.save(file, "PNG")))), 255 - BYTES
    )


COMPLETE_FILES = {
    "png": encode_with_pillow(BYTES),
    "jpeg": encode_with_pillow(BYTES, "JPEG"),
    "progressive jpeg": encode_with_pillow(BYTES, "JPEG", progressive=True),
    "tiff": encode_tiff(COUNTS),
    "zstd tiff": encode_tiff(COUNTS, compression="zstd"),
    "npy": encode_npy(COUNTS),
    "mat": encode_mat(chip=COUNTS),
    "phoenix": encode_phoenix(COUNTS),
}


@pytest.mark.parametrize("kept_fraction", [0, 0.0002, 0.5, 0.99])
@pytest.mark.parametrize("case", COMPLETE_FILES)
def test_read_chip_rejects_truncated_file_without_printing(save_file, capfd, case, kept_fraction):
    assert read_chip(save_file("whole", COMPLETE_FILES[case])).shape == BYTES.shape
    with pytest.raises(ChipnodeError, match="half-copied"):
        read_chip(save_file("half-copied", COMPLETE_FILES[case][: int(len(COMPLETE_FILES[case]) * kept_fraction)]))
    assert capfd.readouterr().err == ""


INVALID_FILES = {
    "multi-page tiff": ("TIFF.*pages", encode_tiff(np.stack([COUNTS] * 5))),
    "multi-page bigtiff": ("TIFF.*pages", encode_tiff(np.stack([COUNTS] * 2), bigtiff=True, byteorder=">")),
    "correlated bands": ("I and Q", encode_multiband_tiff(IQ[..., [0, 0]])),
    "stack of chips": (r"\(5, 200, 240\)", encode_npy(np.stack([COUNTS] * 5))),
    "object dtype": ("object", encode_npy(np.array([[{}]]))),
    "string dtype": ("<U1", encode_npy(np.array([["a"]]))),
    "mat with two images": ("hh, vv", encode_mat(hh=COUNTS, vv=COUNTS)),
    "mat without image": ("5×5", encode_mat(azimuth=30.0)),
    "mat version 7.3": ("-v7", b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(512)),
    "dji jpeg": ("DJI", encode_jpeg_with_segments((0xE1, b"Exif\0\0DJI"), (0xE3, bytes(60_000)))),
    "truncated flir": ("FLIR", encode_flir(COUNTS[:9].tobytes())),
    "unknown colormap": ("rainbow", encode_with_pillow(cv2.applyColorMap(BYTES, cv2.COLORMAP_HSV) // 2)),
    "truncated phoenix chip": ("200×240", encode_phoenix(COUNTS)[:-1]),
    "truncated phoenix scene": ("200×240", encode_phoenix_scene(COUNTS)[:-1]),
    "phoenix with invalid rows": ("NumberOfRows", encode_phoenix(COUNTS, NumberOfRows="100*2")),
    "phoenix with invalid columns": ("NumberOfColumns", encode_phoenix(COUNTS, NumberOfColumns=-1)),
}
"""Maps a case to a pattern of the values that its error must name, and to its input."""


@pytest.mark.parametrize("case", INVALID_FILES)
def test_read_chip_rejects_invalid_file(save_file, case):
    pattern, content = INVALID_FILES[case]
    with pytest.raises(ChipnodeError, match=pattern):
        read_chip(save_file("chip", content))


HEADERS = {
    **{kind: encode_with_pillow(BYTES, kind)[:700] for kind in ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP")},
    **{case: COMPLETE_FILES[case][:700] for case in ("tiff", "npy", "mat", "phoenix")},
    "flir": encode_flir(b""),
}


@pytest.mark.parametrize("case", HEADERS)
def test_decoders_reject_oversized_image_from_header(case):
    with pytest.raises(TooLargeError, match=r"200×240.*47,999"):
        decode_image(HEADERS[case], BYTES.size - 1)
    with pytest.raises(ChipnodeError) as error_info:
        decode_image(HEADERS[case], BYTES.size)
    assert not isinstance(error_info.value, TooLargeError)


def test_read_scene_accepts_scene_under_higher_limit(save_file):
    scene = np.zeros((2100, 8200), np.uint8)
    scene[5, 8199] = 9
    path = save_file("scene.png", cv2.imencode(".png", scene)[1].tobytes())
    with pytest.raises(TooLargeError, match=r"scene\.png"):
        read_chip(path)
    assert np.array_equal(read_scene(path), scene)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_read_chip_applies_orientation_like_pillow(save_file, image_format, orientation):
    (exif := Image.Exif())[274] = orientation
    content = encode_with_pillow(BYTES[:16, :24], image_format, exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(content))), int)
    np.testing.assert_allclose(read_chip(save_file("chip", content)), expected, atol=1)


@pytest.mark.parametrize("colormap", [cv2.COLORMAP_JET, cv2.COLORMAP_TURBO, cv2.COLORMAP_RAINBOW])
@pytest.mark.parametrize(("image_format", "tolerance"), [("PNG", 1), ("TIFF", 1), ("JPEG", 5)])
def test_read_chip_inverts_rainbow_colormap(save_file, colormap, image_format, tolerance):
    values = cv2.normalize(cv2.GaussianBlur(BYTES, (0, 0), 8), None, 0, 255, cv2.NORM_MINMAX)
    chip = read_chip(
        save_file("chip", encode_with_pillow(cv2.applyColorMap(values, colormap)[..., ::-1], image_format))
    )
    assert cv2.absdiff(chip, values).mean() < tolerance


@pytest.mark.parametrize("colours", [cv2.applyColorMap(BYTES, cv2.COLORMAP_INFERNO), np.dstack([DUAL, BYTES])])
def test_read_chip_converts_other_colours_to_luminance(save_file, colours):
    rgb = colours.astype(np.uint8)[..., ::-1]
    np.testing.assert_allclose(
        read_chip(save_file("chip", encode_with_pillow(rgb))), rgb @ [0.299, 0.587, 0.114], atol=1
    )


IS_TRANSPARENT = np.tri(*BYTES.shape, -150, bool)
MASKED_FILES = {
    "png with alpha": encode_with_pillow(np.dstack([BYTES, ~IS_TRANSPARENT * np.uint8(255)])),
    "tiff with alpha": encode_multiband_tiff(
        np.dstack([BYTES, ~IS_TRANSPARENT * np.uint8(255)]), extrasamples=["unassalpha"]
    ),
    **{
        f"no-data {value}": encode_tiff(
            np.where(IS_TRANSPARENT, value, BYTES.astype("f4")), extratags=[(42113, "s", 0, str(value))]
        )
        for value in (-9999, np.nan)
    },
}


@pytest.mark.parametrize("case", MASKED_FILES)
def test_read_chip_masks_transparent_and_nodata_pixels(save_file, case):
    chip = read_chip(save_file("chip", MASKED_FILES[case]))
    np.testing.assert_array_equal(chip.mask, IS_TRANSPARENT)
    np.testing.assert_array_equal(chip.data[~IS_TRANSPARENT], BYTES[~IS_TRANSPARENT])


def test_read_scene_allocates_memory_in_proportion_to_a_pipe_content():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, encode_npy(BYTES[:20]))
    os.close(write_descriptor)
    tracemalloc.start()
    try:
        image = read_scene(f"/dev/fd/{read_descriptor}")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        os.close(read_descriptor)
    assert np.array_equal(image, BYTES[:20])
    assert peak_bytes < 16 << 20
