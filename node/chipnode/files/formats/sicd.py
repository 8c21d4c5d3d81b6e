"""SICD: complex radar images in a NITF file."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import MAX_PIXELS, MAX_WINDOWED_PIXELS, check_size
from chipnode.imaging.windowed import WindowedImage
from chipnode.utils.errors import ChipnodeError, require_extra

MAGIC = (b"NITF", b"NSIF")

# The parser logs every header field that deviates from the standard; none of them affects the pixels.
logging.getLogger("jbpy").setLevel(logging.CRITICAL)


def read_sicd(file: BinaryIO, max_pixels: int) -> ImageArray:
    """Decode the SICD `file` as complex64 `[h, w]`.

    Raises:
        ChipnodeError: The `sicd` extra is missing, the file is corrupt, or it has more than `max_pixels` pixels.
    """
    with parse_sicd(file) as reader:
        check_size(*_get_shape(reader), max_pixels)
        return _convert_to_complex(reader, reader.read_image())


def open_sicd(file: BinaryIO) -> WindowedImage | None:
    """Open a large SICD file, whose windows are then those of `read_sicd`. Return `None` for a small one.

    Raises:
        ChipnodeError: As for `read_sicd`, with the limit `MAX_WINDOWED_PIXELS`.
    """
    with parse_sicd(file) as reader:
        height, width = _get_shape(reader)
    check_size(height, width, MAX_WINDOWED_PIXELS)

    def read_window(rows: slice, columns: slice) -> ImageArray:
        return _convert_to_complex(reader, reader.read_sub_image(rows.start, columns.start, rows.stop, columns.stop)[0])

    return WindowedImage(height, width, read_window) if height * width > MAX_PIXELS else None


@contextmanager
def parse_sicd(file: BinaryIO) -> Iterator[Any]:
    """Yield a `sarkit.sicd.NitfReader` of `file`.

    Raises:
        ChipnodeError: The `sicd` extra is missing, or the file is corrupt, as any exception of the block implies.
    """
    require_extra("sicd", "SICD")
    import sarkit.sicd

    try:
        reader = sarkit.sicd.NitfReader(file)
        root = reader.metadata.xmltree.getroot()
        if root.tag[1:].partition("}")[0] not in sarkit.sicd.VERSION_INFO:
            # sarkit accepts only some versions of SICD, but all versions store pixels identically.
            for element in root.iter("{*}*"):
                element.tag = re.sub(r"urn:SICD:[\d.]+", "urn:SICD:1.2.1", element.tag)
        yield reader
    except ChipnodeError:
        raise
    except Exception as error:  # A corrupt field can make the parser raise any exception.
        raise ChipnodeError(f"the file is truncated, corrupt or not SICD ({error!r})") from None


def _get_shape(reader: Any) -> tuple[int, int]:
    image_data = reader.metadata.xmltree.find("{*}ImageData")
    return int(image_data.findtext("{*}NumRows")), int(image_data.findtext("{*}NumCols"))


def _convert_to_complex(reader: Any, image: ImageArray) -> ImageArray:
    if image.dtype.names == ("real", "imag"):
        image = image["real"] + np.complex64(1j) * image["imag"]
    elif image.dtype.names:
        amplitude_table = reader.metadata.xmltree.findall("{*}ImageData/{*}AmpTable/{*}Amplitude")
        amplitudes = [float(entry.text) for entry in sorted(amplitude_table, key=lambda entry: int(entry.get("index")))]
        image = np.array(amplitudes or range(256))[image["amp"]] * np.exp(2j * np.pi * image["phase"] / 256)
    return image.astype(np.complex64, copy=False)
