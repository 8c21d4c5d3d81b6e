"""PNG, JPEG and the other common formats, decoded by OpenCV."""

import io

import cv2
import imagesize
import numpy as np

from chipnode.files.formats.bands import BandNumbers, mark_multiband, select_bands
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import MAX_PIXELS, check_size, to_chip
from chipnode.imaging.windowed import mask_pixels
from chipnode.utils.errors import ChipnodeError

JPEG_MAGIC = b"\xff\xd8"
PNG_MAGIC = b"\x89PNG"
_PNG_END = b"IEND\xaeB`\x82"

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


def decode_with_opencv(content: bytes, max_pixels: int, bands: BandNumbers = ()) -> ImageArray:
    """Decode `content` as greyscale at its full bit depth, applying its EXIF orientation.

    If there are `bands`, they select from red, green, blue and alpha instead.

    Returns:
        An array `[h, w]` or `[h, w, 2]`, with any fully transparent pixels masked.

    Raises:
        ChipnodeError: The content is corrupt, is in an unknown format, or has more than `max_pixels` pixels.
    """
    decode_error = ChipnodeError("the file is corrupt, or not a PNG, JPEG, TIFF, .npy, .mat, Phoenix or SICD image")
    width, height = imagesize.get(io.BytesIO(content))
    if min(width, height) < 1:
        raise decode_error
    check_size(height, width, max_pixels)
    # libpng would print its own error to stderr.
    if content.startswith(PNG_MAGIC) and content.rfind(_PNG_END) < 0:
        raise ChipnodeError("the PNG is truncated: it has no IEND chunk")
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), _choose_imread_flags(content, height * width, bands))
    except cv2.error:
        raise decode_error from None
    if image is None:
        raise decode_error
    if bands:
        rgba = image if image.ndim == 2 else image[..., (2, 1, 0, 3)[: image.shape[2]]]
        chip = to_chip(mark_multiband(select_bands(rgba, bands)), max_pixels)
    else:
        chip = to_chip(image, max_pixels)
    # Some tools write an alpha channel of zeros, which is ignored.
    return mask_pixels(chip, image[..., 3] == 0) if image.shape[2:] == (4,) and image[..., 3].any() else chip


def read_orientation(content: bytes) -> int:
    """Return the EXIF orientation of the image `content`, from 1 to 8."""
    return int(imagesize.get_info(io.BytesIO(content)).rotation or 1)


def _choose_imread_flags(content: bytes, pixel_count: int, bands: BandNumbers) -> int:
    if pixel_count > MAX_PIXELS and not bands:  # A scene in colour would take three times the memory.
        return cv2.IMREAD_ANYDEPTH
    # OpenCV either applies the EXIF orientation or keeps the alpha channel.
    has_exif = content.startswith(JPEG_MAGIC) or b"eXIf" in content or b"EXIF" in content
    return cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR if has_exif else cv2.IMREAD_UNCHANGED
