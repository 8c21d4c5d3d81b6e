"""Chip validation and conversion: size limits, dtypes and bands."""

import numpy as np

from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.colormaps import to_grayscale
from chipnode.imaging.nodata import remove_masked_pixels
from chipnode.utils.errors import ChipnodeError, TooLargeError

MAX_PIXELS = 4096 * 4096
"""The maximum pixel count of a chip."""
MAX_SIDE = 8192
"""The maximum height or width of a chip, in pixels."""

MAX_SCENE_PIXELS = 1 << 29
"""The maximum pixel count of a still image that is decoded whole: about 23,000 pixels per side."""
MAX_WINDOWED_PIXELS = 1 << 32
"""The maximum pixel count of a scene that is read one window at a time: 65,536 pixels per side."""

MAX_BANDS = 2
"""A radar chip may have two polarisations, as `[h, w, 2]`. Three or four channels are interpreted as colour."""

_VIEW_DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "float32")))


class MultibandArray(np.ndarray):
    """An array `[h, w, bands]` whose three or more bands are, according to its file, not colour channels."""


def check_size(height: int, width: int, max_pixels: int = MAX_PIXELS) -> None:
    """Validate an image's dimensions.

    Args:
        height: The number of rows.
        width: The number of columns.
        max_pixels: The maximum pixel count. Above `MAX_PIXELS`, the side limit `MAX_SIDE` scales in proportion.

    Raises:
        TooLargeError: The pixel count or a side exceeds its limit.
    """
    max_side = MAX_SIDE if max_pixels <= MAX_PIXELS else MAX_SIDE * max_pixels // MAX_PIXELS
    if height * width > max_pixels or height > max_side or width > max_side:
        raise TooLargeError(
            f"image size {height:,}×{width:,} is over the limit of {max_pixels:,} pixels or {max_side:,} "
            "per side; crop or downscale it"
        )


def amplitude(pixels: ImageArray) -> ImageArray:
    """Convert `pixels` to a real dtype that views accept.

    Args:
        pixels: A numeric array of any shape. Complex values are replaced by their modulus.

    Returns:
        `pixels` itself if it is uint8, uint16 or float32, otherwise a float32 copy. Overflow gives infinity.
    """
    if pixels.dtype in _VIEW_DTYPES:
        return pixels
    with np.errstate(over="ignore", invalid="ignore"):
        return (np.abs(pixels) if pixels.dtype.kind == "c" else pixels).astype(np.float32, copy=False)


def combine_bands(bands: ImageArray) -> ImageArray:
    """Reduce `bands` of shape `[..., 2]` to one float32 band: the square root of their total power."""
    # NumPy computes a complex modulus several times faster than `hypot`.
    combined: ImageArray = amplitude(np.ascontiguousarray(amplitude(bands), np.float32).view(np.complex64)[..., 0])
    return combined


def to_chip(image: ImageArray, max_pixels: int = MAX_PIXELS) -> ImageArray:
    """Validate an image and convert it to a chip.

    Args:
        image: An array `[h, w]` or `[h, w, channels]`. Colour is in BGR order and is converted to greyscale. The masked
            pixels of a masked array are cropped or filled.
        max_pixels: The maximum pixel count.

    Returns:
        An array `[h, w]`, or `[h, w, 2]` for two polarisations.

    Raises:
        TooLargeError: `image` exceeds the size limit.
        ChipnodeError: `image` has an unsupported dtype, shape, band count or colormap.
    """
    if type(image) is not np.ndarray:
        if isinstance(image, np.ma.MaskedArray):
            chip = to_chip(image.data, max_pixels)
            return remove_masked_pixels(chip, np.atleast_3d(np.ma.getmaskarray(image)).max(axis=2))
        if isinstance(image, MultibandArray) and image.ndim == 3 and image.shape[2] > MAX_BANDS:
            raise ChipnodeError(
                f"image has {image.shape[2]} bands that are not colours; select one, or two polarisations, with --band"
            )
        image = np.asarray(image)
    shape = image.shape
    if image.dtype.kind not in "buifc":
        raise ChipnodeError(f"a chip must hold numbers, not {image.dtype}; convert it to a numeric dtype")
    if 0 in shape or not (len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)):
        raise ChipnodeError(
            f"a chip must be a non-empty 2-D array, or [h, w, 2] for two bands, but its shape is {shape}"
        )
    check_size(shape[0], shape[1], max_pixels)
    if len(shape) == 2 or shape[2] == MAX_BANDS:
        return image
    return image[..., 0] if shape[2] == 1 else to_grayscale(amplitude(image))


def to_single_band(image: ImageArray) -> ImageArray:
    """Convert `image` as `to_chip` does, then combine any two bands, so that the result is `[h, w]`."""
    chip = to_chip(image)
    return chip if chip.ndim == 2 else combine_bands(chip)
