"""Image decoding from a file or from bytes. The format is detected from the content, not from the name.

Every decoder checks the size in the header before it decodes any pixel.
"""

import io
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from chipnode.files.formats import matrices, opencv, phoenix, radiometric, sicd, tiff
from chipnode.files.formats.bands import BandNumbers, get_band_indices, select_bands, validate_band_numbers
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import MAX_PIXELS, MAX_SCENE_PIXELS, MultibandArray, to_chip
from chipnode.imaging.windowed import Raster, WindowedImage
from chipnode.utils.errors import ChipnodeError, TooLargeError

IMAGE_SUFFIXES = {
    *(".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    *(".mat", ".nitf", ".npy", ".ntf", ".sicd"),
}

LIST_SUFFIXES = (".csv", ".json", ".tsv", ".xml", ".yaml", ".yml")
"""Suffixes of chip lists and annotation files."""

_MAX_PIXEL_BYTES = 32
"""The maximum file size per pixel: two complex bands in double precision."""

_PIPE_CHUNK_BYTES = 1 << 20

_MAGIC_BYTES = 64
"""Every format's signature lies within this many bytes of the start."""


def is_chip_file(path: Path) -> bool:
    """Return whether `path` has an image suffix or, since Phoenix files have no fixed suffix, a Phoenix header."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return phoenix.MAGIC in file.read(_MAGIC_BYTES)


def read_chip(path: str | Path, *, bands: Sequence[int] = (), allow_multiband: bool = True) -> ImageArray:
    """Decode the chip in an image file, keeping its stored values and dtype.

    Colour is converted to greyscale, and pairs of I and Q bands to complex numbers.

    Args:
        path: The file, in any supported format.
        bands: The bands to read, numbered from 1, as with `--band`. By default, all are read.
        allow_multiband: Whether to accept more bands than a bundle supports.

    Returns:
        An array `[h, w]` or `[h, w, bands]`. It is a masked array if the file marks pixels as transparent or no-data.

    Raises:
        ChipnodeError: The file is unreadable, too large or not a single image, or lacks one of `bands`.
    """
    bands = validate_band_numbers(bands)
    with translate_read_errors(path), Path(path).open("rb") as file:
        return _read_file(file, MAX_PIXELS, bands, allow_multiband)


def read_scene(path: str | Path, bands: BandNumbers = ()) -> Raster:
    """Open a frame or a scene, whose pixels are those that `read_chip` would give.

    Args:
        path: The file, in any supported format.
        bands: The bands to read.

    Returns:
        `[h, w]` or `[h, w, 2]`. A TIFF, SICD or .npy file of more than `MAX_PIXELS` gives a `WindowedImage`, which
        keeps the file open, and any other file an array.

    Raises:
        TooLargeError: The image exceeds `MAX_WINDOWED_PIXELS`, or `MAX_SCENE_PIXELS` if it must be decoded whole.
        ChipnodeError: The file is unreadable or is not a single image, or lacks one of `bands`.
    """
    with translate_read_errors(path), ExitStack() as stack:
        file = stack.enter_context(Path(path).open("rb"))
        if not file.seekable() or (image := _open_windowed(file, bands)) is None:
            return _read_file(file, MAX_SCENE_PIXELS, bands, allow_multiband=False)
        to_chip(image[:1, :1])  # It rejects unsupported bands.
        weakref.finalize(image, stack.pop_all().close)
        return image


def decode_image(content: bytes | memoryview, max_pixels: int = MAX_PIXELS) -> ImageArray:
    """Decode `content`, the bytes of an image file, as `read_chip` does, but without a mask.

    Raises:
        TooLargeError: The image has more than `max_pixels` pixels.
        ChipnodeError: The content is not a single image.
    """
    return np.asarray(_decode_image_file(io.BytesIO(content), max_pixels, (), allow_multiband=False))


@contextmanager
def translate_read_errors(path: str | Path) -> Iterator[None]:
    """Raise any `OSError` or `ValueError` of the block as a `ChipnodeError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise ChipnodeError(f"cannot read {path}: {error.strerror}") from None
    except TooLargeError as error:
        raise TooLargeError(f"cannot read {path}: {error}") from None
    except ValueError as error:  # A `ChipnodeError` from a decoder, or an invalid file name.
        raise ChipnodeError(f"cannot read {path}: {error}") from None


def read_magic(file: BinaryIO) -> bytes:
    """Return the first bytes of `file`, which identify its format, and rewind it."""
    header = file.read(_MAGIC_BYTES)
    file.seek(0)
    return header


def _open_windowed(file: BinaryIO, bands: BandNumbers) -> WindowedImage | None:
    """Return a `WindowedImage` of `file`; or rewind it and return `None` if it is to be decoded whole."""
    header = read_magic(file)
    image = None
    if header.startswith(tiff.MAGIC):
        image = tiff.open_tiff(file, bands)
    elif header.startswith(matrices.NPY_MAGIC):
        image = matrices.open_npy(file, bands)
    elif header.startswith(sicd.MAGIC):
        get_band_indices(bands, 1)
        image = sicd.open_sicd(file)
    file.seek(0)
    return image


def _read_file(file: BinaryIO, max_pixels: int, bands: BandNumbers, allow_multiband: bool) -> ImageArray:
    if os.fstat(file.fileno()).st_size > (max_bytes := max_pixels * _MAX_PIXEL_BYTES):
        raise TooLargeError(f"the file exceeds the limit of {max_bytes >> 20} MiB; crop the image")
    if not file.seekable():
        # `read(max_bytes)` would allocate the whole limit, which for a scene exceeds a small host's memory.
        chunks = iter(partial(file.read, _PIPE_CHUNK_BYTES), b"")
        file = io.BytesIO(b"".join(islice(chunks, max_bytes // _PIPE_CHUNK_BYTES)))
    return _decode_image_file(file, max_pixels, bands, allow_multiband)


def _decode_image_file(file: BinaryIO, max_pixels: int, bands: BandNumbers, allow_multiband: bool) -> ImageArray:
    image = _decode_as_stored(file, max_pixels, bands)
    if isinstance(image, np.ma.MaskedArray) or (allow_multiband and isinstance(image, MultibandArray)):
        return image
    return to_chip(image, max_pixels)


def _decode_as_stored(file: BinaryIO, max_pixels: int, bands: BandNumbers) -> ImageArray:
    header = read_magic(file)
    if header.startswith(tiff.MAGIC):
        return tiff.read_tiff(file, max_pixels, bands)
    if header.startswith(matrices.NPY_MAGIC):
        return matrices.read_npy(file, max_pixels, bands)
    if header.startswith(matrices.MAT_MAGIC):
        return matrices.read_mat(file, max_pixels, bands)
    if header.startswith(sicd.MAGIC):
        return select_bands(sicd.read_sicd(file, max_pixels), bands)
    content = file.read()
    if phoenix.MAGIC in header:
        return select_bands(phoenix.read_phoenix(content, max_pixels), bands)
    if (
        header.startswith(opencv.JPEG_MAGIC)
        and (counts := radiometric.read_radiometric_counts(content, max_pixels)) is not None
    ):
        return select_bands(counts, bands)
    return opencv.decode_with_opencv(content, max_pixels, bands)
