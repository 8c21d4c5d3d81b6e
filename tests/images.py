"""Image encoders for tests. Where possible they use a different library from the reader under test."""

import io

import numpy as np
import tifffile
from PIL import Image


def capture_bytes(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def encode_with_pillow(pixels, kind="PNG", mode=None, **options):
    image = Image.fromarray(pixels)
    return capture_bytes(lambda file: (image.convert(mode) if mode else image).save(file, kind, **options))


def encode_tiff(pixels, **options):
    return capture_bytes(lambda file: tifffile.imwrite(file, pixels, **options))


def encode_npy(array):
    return capture_bytes(lambda file: np.save(file, array))


def encode_phoenix(magnitudes, **keys):
    keys = {"NumberOfColumns": magnitudes.shape[1], "NumberOfRows": len(magnitudes)} | keys
    lines = "".join(f"{key}= {value}\n" for key, value in keys.items())
    header = "\n[PhoenixHeaderVer01.04]\nPhoenixHeaderLength= {:05}\n" + lines + "[EndofPhoenixHeader]\n"
    pixels = np.stack([magnitudes, np.ones_like(magnitudes)]).astype(">f4")
    return header.format(len(header.format(0))).encode() + pixels.tobytes()
