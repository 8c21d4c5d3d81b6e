"""TIFF, read by tifffile with the codecs of imagecodecs."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from chipnode.files.formats.bands import (
    SAMPLE_SIDE,
    TRANSPOSING_ORIENTATIONS,
    BandNumbers,
    apply_orientation,
    find_stored_window,
)
from chipnode.files.formats.tiff_samples import SampleConverter
from chipnode.files.formats.tiff_windows import TiffWindowReader
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import (
    MAX_PIXELS,
    MAX_SCENE_PIXELS,
    MAX_WINDOWED_PIXELS,
    check_size,
)
from chipnode.imaging.windowed import WindowedImage
from chipnode.utils.errors import ChipnodeError, TooLargeError

if TYPE_CHECKING:
    from tifffile import TiffPage

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_MAX_PIXEL_BYTES = 16
"""The maximum decoded bytes per pixel for an image at the size limit: two polarisations as float32 I and Q."""

_MAX_PAGES = 64
"""The maximum number of TIFF pages inspected. All but the first must be overviews or masks."""

# tifffile logs warnings about a corrupt file, which duplicate the error raised here.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def read_tiff(file: BinaryIO, max_pixels: int, bands: BandNumbers = ()) -> ImageArray:
    """Decode `bands` of the TIFF `file`, applying its orientation.

    Returns:
        An array `[h, w]` or `[h, w, bands]`. Transparent pixels, GDAL's no-data value and the pixels of an internal
        mask are masked.

    Raises:
        ChipnodeError: The file is corrupt, has several images, lacks a band, or has more than `max_pixels` pixels.
    """
    with parse_tiff(file) as page:
        converter = SampleConverter(page, bands)
        samples = _read_samples(page, max_pixels)
        mask_page = _find_mask_page(page)
        mask = _read_samples(mask_page, max_pixels) if mask_page else None
        samples = samples.take(converter.sample_indices, axis=2) if bands else samples
        return apply_orientation(converter.convert(samples, mask, is_whole_image=True), get_orientation(page))


def open_tiff(file: BinaryIO, bands: BandNumbers) -> WindowedImage | None:
    """Open a large TIFF, whose windows are then those of `read_tiff`. Return `None` for a small one.

    Raises:
        ChipnodeError: As for `read_tiff`, with the limit `MAX_WINDOWED_PIXELS`.
    """
    with parse_tiff(file) as page:
        height = page.imagelength
        width = page.imagewidth
        if height * width <= MAX_PIXELS and page.nbytes <= MAX_PIXELS * _MAX_PIXEL_BYTES:
            return None
        converter = SampleConverter(page, bands)
        reader = _create_window_reader(file, page, converter.sample_indices)
        mask_page = _find_mask_page(page)
        mask_reader = _create_window_reader(file, mask_page, [0]) if mask_page else None
        if mask_reader or converter.depends_on_content:
            overview = (slice(None, None, height // SAMPLE_SIDE + 1), slice(None, None, width // SAMPLE_SIDE + 1))
            mask = WindowedImage(height, width, mask_reader.read_window)[overview] if mask_reader else None
            converter.convert(WindowedImage(height, width, reader.read_window)[overview], mask, is_whole_image=True)
        orientation = get_orientation(page)
    shape = (width, height) if orientation in TRANSPOSING_ORIENTATIONS else (height, width)

    def read_window(rows: slice, columns: slice) -> ImageArray:
        window = find_stored_window(rows, columns, shape, orientation)
        mask = mask_reader.read_window(*window) if mask_reader else None
        return apply_orientation(converter.convert(reader.read_window(*window), mask), orientation)

    return WindowedImage(*shape, read_window)


@contextmanager
def parse_tiff(file: BinaryIO) -> Iterator[TiffPage]:
    """Yield the only image of the TIFF `file`, which stays open.

    Raises:
        ChipnodeError: The file has several images, or is corrupt. Any other exception of the block counts as that.
    """
    import tifffile  # Deferred, because the import takes 0.1 s.

    try:
        with tifffile.TiffFile(file) as tiff:
            first_page, *other_pages = (page.aspage() for page in islice(tiff.pages, _MAX_PAGES))
            if first_page.imagedepth > 1 or any(not (page.is_reduced or page.is_mask) for page in other_pages):
                raise ChipnodeError("the TIFF has several pages; save one chip per file")
            yield first_page
    except ChipnodeError:
        raise
    except Exception as error:  # A corrupt field can make the parser or a codec raise any exception.
        raise ChipnodeError(f"the TIFF is corrupt ({error!r})") from None


def get_orientation(page: TiffPage) -> int:
    """Return the orientation tag of `page`, for `apply_orientation`."""
    return int(page.tags.valueof("Orientation", 1))


def _find_mask_page(page: TiffPage) -> TiffPage | None:
    for other_page in (frame.aspage() for frame in islice(page.parent.pages, 1, _MAX_PAGES)):
        if other_page.is_mask and not other_page.is_reduced:
            if (mask_shape := other_page.shaped[2:4]) != page.shaped[2:4]:
                raise ChipnodeError(f"the mask has shape {mask_shape}, but the image has {page.shaped[2:4]}")
            return other_page
    return None


def _check_page(page: TiffPage, max_pixels: int) -> None:
    check_size(page.imagelength, page.imagewidth, max_pixels)
    max_tile_pixels = min(max(max_pixels, MAX_PIXELS), MAX_SCENE_PIXELS)
    check_size(page.tilelength, page.tilewidth * page.samplesperpixel, max_tile_pixels)
    if page.nbytes > max_pixels * _MAX_PIXEL_BYTES:
        raise TooLargeError(f"the {page.samplesperpixel} bands decode to {page.nbytes >> 20} MiB; save fewer bands")
    if max(np.add(page.dataoffsets, page.databytecounts)) > page.parent.filehandle.size:
        raise ChipnodeError("the TIFF is truncated: its pixel data extends past the end of the file")


def _read_samples(page: TiffPage, max_pixels: int) -> ImageArray:
    """Check the size of `page`, and decode it as `[h, w, bands]`."""
    _check_page(page, max_pixels)
    samples = page.asarray(maxworkers=1, buffersize=1 << 24).reshape(page.shaped)
    return np.moveaxis(samples, 0, -1).reshape(page.imagelength, page.imagewidth, -1)


def _create_window_reader(file: BinaryIO, page: TiffPage, sample_indices: list[int]) -> TiffWindowReader:
    _check_page(page, MAX_WINDOWED_PIXELS)
    if not page.is_final and (sample_count := math.prod(page.chunks)) > MAX_SCENE_PIXELS:
        raise TooLargeError(
            f"one strip has {sample_count:,} samples, over the limit of {MAX_SCENE_PIXELS:,}; "
            "convert the file with `gdal_translate -co TILED=YES`"
        )
    return TiffWindowReader(file, page, sample_indices)
