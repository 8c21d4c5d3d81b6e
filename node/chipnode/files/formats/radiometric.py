"""Radiometric JPEG: a preview in false colour, with the sensor's counts in the file's metadata segments."""

import struct
from collections.abc import Iterator

import numpy as np

from chipnode.files.formats.bands import apply_orientation
from chipnode.files.formats.opencv import PNG_MAGIC, decode_with_opencv, read_orientation
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import check_size
from chipnode.utils.errors import ChipnodeError

_APP1 = 0xE1
_APP3 = 0xE3
_START_OF_SCAN = 0xDA
_FLIR_SEGMENT = b"FLIR\0\1"
_FLIR_SEGMENT_HEADER_BYTES = 8
_RAW_DATA = 1
_RAW_HEADER_BYTES = 32


def read_radiometric_counts(jpeg: bytes, max_pixels: int) -> ImageArray | None:
    """Return the 16-bit counts `[h, w]` of the FLIR radiometric `jpeg`, or `None` for a plain JPEG.

    Raises:
        ChipnodeError: The radiometric data is corrupt, has more than `max_pixels` pixels, or is in DJI's format.
    """
    segments = list(_iter_segments(jpeg))
    app1 = [payload for marker, payload in segments if marker == _APP1]
    if records := b"".join(part[_FLIR_SEGMENT_HEADER_BYTES:] for part in app1 if part.startswith(_FLIR_SEGMENT)):
        try:
            counts = _decode_raw_record(_find_raw_record(records), max_pixels)
            return apply_orientation(counts, read_orientation(jpeg))
        except ChipnodeError:
            raise
        except IndexError, StopIteration, ValueError, struct.error:
            raise ChipnodeError("the FLIR radiometric data is corrupt or missing") from None
    if any(marker == _APP3 for marker, _ in segments) and any(b"DJI" in part for part in app1):
        raise ChipnodeError(
            "a DJI radiometric JPEG decodes only to a preview; convert it to TIFF with DJI's Thermal SDK"
        )
    return None


def _iter_segments(jpeg: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and the payload of each segment of `jpeg` before the start of scan."""
    start = 2
    while len(jpeg) >= start + 4 and jpeg[start] == 0xFF and jpeg[start + 1] != _START_OF_SCAN:
        end = start + 2 + int.from_bytes(jpeg[start + 2 : start + 4])
        yield jpeg[start + 1], jpeg[start + 4 : end]
        start = end


def _find_raw_record(records: bytes) -> bytes:
    """Return the raw data record. Hand-held cameras write the index big-endian, and drone cameras little-endian."""
    byte_order = ">" if records[0x14] == 0 else "<"
    start, count = struct.unpack_from(f"{byte_order}II", records, 0x18)
    entries = struct.iter_unpack(f"{byte_order}H10xII12x", records[start : start + 32 * count])
    return next(records[offset : offset + length] for kind, offset, length in entries if kind == _RAW_DATA)


def _decode_raw_record(record: bytes, max_pixels: int) -> ImageArray:
    width, height = struct.unpack_from(("<" if record[0] else ">") + "2xHH", record)
    check_size(height, width, max_pixels)
    if record.startswith(PNG_MAGIC, _RAW_HEADER_BYTES):
        counts = decode_with_opencv(record[_RAW_HEADER_BYTES:], max_pixels).astype(np.uint16)
    else:
        counts = np.frombuffer(record, "<u2", height * width, _RAW_HEADER_BYTES).reshape(height, width).copy()
    # Most cameras byte-swap their PNG, and no field records it. The wrong order looks like noise.
    return min(counts, counts.byteswap(), key=lambda image: np.abs(np.diff(image.astype(np.int32))).sum())
