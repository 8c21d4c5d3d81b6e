"""MSTAR's Phoenix format: a text header, then big-endian magnitudes, then phases."""

import re

import numpy as np

from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import MAX_PIXELS, check_size
from chipnode.utils.errors import ChipnodeError

MAGIC = b"[PhoenixHeaderVer"


def read_phoenix(content: bytes, max_pixels: int = MAX_PIXELS) -> ImageArray:
    """Decode the magnitudes in `content` as `[h, w]`: float32 for a chip, and uint16 for a full scene.

    Raises:
        ChipnodeError: The header is invalid, the data is truncated, or the image has more than `max_pixels` pixels.
    """
    header, end_marker, _ = content.partition(b"[EndofPhoenixHeader]")
    if not end_marker:
        raise ChipnodeError("the file is truncated: the Phoenix header has no end marker")
    native_header_bytes = _parse_header_integer(header, "native_header_length", default=0)
    start = _parse_header_integer(header, "PhoenixHeaderLength") + native_header_bytes
    height = _parse_header_integer(header, "NumberOfRows")
    width = _parse_header_integer(header, "NumberOfColumns")
    if start < len(header):
        raise ChipnodeError(f"PhoenixHeaderLength is {start}, but the header has {len(header)} bytes")
    check_size(height, width, max_pixels)
    # Only a full scene has a native header, and nothing else in the file indicates its dtype.
    dtype = np.dtype(np.uint16 if native_header_bytes and len(content) < start + height * width * 8 else np.float32)
    expected_bytes = start + height * width * 2 * dtype.itemsize
    if len(content) < expected_bytes:
        raise ChipnodeError(
            f"the file is truncated: {len(content):,} bytes, where {height}×{width} needs {expected_bytes:,}"
        )
    return np.frombuffer(content, dtype.newbyteorder(">"), height * width, start).astype(dtype).reshape(height, width)


def _parse_header_integer(header: bytes, key: str, default: int | None = None) -> int:
    if match := re.search(rb"^%b=[ \t]*(\d{1,9})\s*$" % key.encode(), header, re.MULTILINE):
        return int(match[1])
    if default is None:
        raise ChipnodeError(f"the Phoenix header has no integer value for {key}")
    return default
