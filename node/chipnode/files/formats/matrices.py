"""Arrays saved by NumPy (.npy) and by MATLAB (.mat)."""

import math
import os
import tokenize
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from chipnode.files.formats.bands import SAMPLE_SIDE, BandNumbers, has_iq_bands, join_iq, mark_multiband, select_bands
from chipnode.files.formats.raw_windows import read_raw_window
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import MAX_BANDS, MAX_PIXELS, MAX_WINDOWED_PIXELS, check_size
from chipnode.imaging.windowed import WindowedImage
from chipnode.utils.errors import ChipnodeError, require_extra

NPY_MAGIC = b"\x93NUMPY"
MAT_MAGIC = b"MATLAB"

_MAX_STORED_BANDS = 16
"""With a longer last axis, an array is more likely to be a stack of chips, or to have its bands first."""

_MAT_NAMES = ("chip", "image", "img", "complex_img")
"""The variable names, in order of precedence, that select the chip in a .mat file with several images."""

_MAT_MIN_SIDE = 5
"""A matrix with a shorter side is a parameter, such as a rotation matrix, and not an image."""

_MAT_NON_NUMERIC_CLASSES = {"cell", "char", "function", "object", "opaque", "sparse", "struct", "unknown"}


def read_npy(file: BinaryIO, max_pixels: int, bands: BandNumbers = ()) -> ImageArray:
    """Decode `bands` of the .npy `file` as `[h, w]` or `[h, w, bands]`, in native byte order.

    Raises:
        ChipnodeError: The file is corrupt, is not one numeric image, lacks a band, or exceeds `max_pixels`.
    """
    shape, fortran_order, dtype = _read_npy_header(file, max_pixels, bands)
    try:
        # `np.load` would parse the header again, which dominates the decoding time.
        values = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype)
        array = values.reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, MemoryError) as error:
        raise ChipnodeError(f"the .npy file is truncated or corrupt ({error})") from None
    return _interpret_bands(array.astype(array.dtype.newbyteorder("=")), bands)


def open_npy(file: BinaryIO, bands: BandNumbers) -> WindowedImage | None:
    """Open a large .npy file, whose windows are then those of `read_npy`.

    Returns:
        `None` if the array is small, is in Fortran order, or has more than two selected bands, which may be colour.

    Raises:
        ChipnodeError: As for `read_npy`, with the limit `MAX_WINDOWED_PIXELS`.
    """
    shape, fortran_order, dtype = _read_npy_header(file, MAX_WINDOWED_PIXELS, bands)
    height, width, stored_band_count = (*shape, 1)[:3]
    band_count = len(bands) or stored_band_count
    if height * width <= MAX_PIXELS or fortran_order or band_count > MAX_BANDS:
        return None
    offset = file.tell()
    if os.fstat(file.fileno()).st_size < offset + math.prod(shape) * dtype.itemsize:
        raise ChipnodeError(f"the .npy file is truncated: it is too short for the shape {shape}")

    def read_bands(rows: slice, columns: slice) -> ImageArray:
        window = select_bands(read_raw_window(file, offset, shape, dtype, rows, columns), bands)
        return window.reshape(window.shape[:2]) if band_count == 1 else window

    image = WindowedImage(height, width, read_bands)
    if band_count > 1 and has_iq_bands(image[:: height // SAMPLE_SIDE + 1, :: width // SAMPLE_SIDE + 1]):
        return WindowedImage(height, width, lambda rows, columns: join_iq(read_bands(rows, columns)))
    return image


def _read_npy_header(
    file: BinaryIO, max_pixels: int, bands: BandNumbers
) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the validated shape, whether the array is in Fortran order, and the dtype."""
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        stored_shape, fortran_order, dtype = read_header(file)
    except (ValueError, EOFError, MemoryError, SyntaxError, tokenize.TokenError) as error:
        raise ChipnodeError(f"the .npy file is truncated or corrupt ({error})") from None
    if dtype.kind not in "buifc":
        raise ChipnodeError(f"the dtype is {dtype}; save a numeric array")
    return _validate_image_shape(stored_shape, max_pixels, bands), fortran_order, dtype


def read_mat(file: BinaryIO, max_pixels: int, bands: BandNumbers = ()) -> ImageArray:
    """Decode `bands` of the image in the .mat `file` as `[h, w]` or `[h, w, bands]`, in native byte order.

    Raises:
        ChipnodeError: The `mat` extra is missing; or the file is corrupt, is of version 7.3, has no unambiguous image,
            or has more than `max_pixels` pixels.
    """
    require_extra("mat", "a .mat file")
    from scipy.io import loadmat, whosmat

    try:
        shapes = {
            name: shape
            for name, shape, kind in whosmat(file)
            if kind not in _MAT_NON_NUMERIC_CLASSES and min(shape[:2]) >= _MAT_MIN_SIDE
        }
        name = _choose_variable(list(shapes))
        shape = _validate_image_shape(shapes[name], max_pixels, bands)
        array = loadmat(file, variable_names=[name])[name].reshape(shape)
    except ChipnodeError:
        raise
    except NotImplementedError:
        raise ChipnodeError("the .mat file has version 7.3; save it again with -v7") from None
    except Exception as error:  # A corrupt field can make the parser raise any exception.
        raise ChipnodeError(f"the .mat file is corrupt ({error!r})") from None
    return _interpret_bands(np.ascontiguousarray(array, array.dtype.newbyteorder("=")), bands)


def _choose_variable(names: list[str]) -> str:
    if not names:
        raise ChipnodeError(
            f"the file has no numeric matrix of at least {_MAT_MIN_SIDE}×{_MAT_MIN_SIDE}; "
            "save the chip as a top-level variable"
        )
    if len(names) > 1 and not (preferred_names := [name for name in _MAT_NAMES if name in names]):
        raise ChipnodeError(f"the file contains several images ({', '.join(names[:5])}); name the one to read `chip`")
    return names[0] if len(names) == 1 else preferred_names[0]


def _validate_image_shape(stored_shape: tuple[int, ...], max_pixels: int, bands: BandNumbers) -> tuple[int, ...]:
    """Return `stored_shape` without leading axes of length 1, checked to be one image of up to `max_pixels`."""
    shape = stored_shape
    while len(shape) > 2 and shape[0] == 1:
        shape = shape[1:]
    if len(shape) not in (2, 3) or shape[2:] > (_MAX_STORED_BANDS if bands else 4,):
        raise ChipnodeError(
            f"the array has shape {stored_shape}; save one chip per file, with any bands last, "
            "and select from over 4 with --band"
        )
    check_size(shape[0], shape[1], max_pixels)
    return shape


def _interpret_bands(array: ImageArray, bands: BandNumbers) -> ImageArray:
    """Select `bands`, and join any I and Q. Bands that are selected or complex are never treated as colour."""
    array = select_bands(array, bands)
    array = join_iq(array) if has_iq_bands(array) else array
    return mark_multiband(array) if bands or array.dtype.kind == "c" else array
