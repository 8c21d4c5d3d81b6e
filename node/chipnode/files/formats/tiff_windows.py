"""Windows of a TIFF page, for which only the strips or tiles that they overlap are decoded."""

import math
import os
from collections import OrderedDict
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from chipnode.files.formats.raw_windows import read_raw_window
from chipnode.imaging.arrays import ImageArray

if TYPE_CHECKING:
    from tifffile import TiffPage

_MAX_CACHE_BYTES = 192 << 20
"""The limit on decoded segments. Neighbouring windows share strips: 2,700 rows of 25,000 uint16 pixels are 135 MB."""


class TiffWindowReader:
    """A reader of some of the samples of one page.

    Args:
        file: The open TIFF file.
        page: One of its pages, whose offsets have been checked against the file's size.
        sample_indices: The samples to read, from 0, in order.
    """

    def __init__(self, file: BinaryIO, page: TiffPage, sample_indices: Sequence[int]) -> None:
        self._file = file
        self._page = page
        self._sample_indices = list(sample_indices)
        self._dtype = np.dtype(page.dtype)
        self._is_planar = page.shaped[0] > 1
        self._segment_height = page.tilelength or min(page.rowsperstrip, page.imagelength)
        self._segment_width = page.tilewidth or page.imagewidth
        self._segments = OrderedDict[int, ImageArray]()

    def read_window(self, rows: slice, columns: slice) -> ImageArray:
        """Return the samples in `rows` and `columns`, as `[h, w, samples]`."""
        read_plane = self._read_raw_plane if self._page.is_final else self._decode_plane
        if not self._is_planar:
            return read_plane(0, rows, columns)
        return np.concatenate([read_plane(index, rows, columns) for index in self._sample_indices], axis=2)

    def _select_samples(self, samples: ImageArray) -> ImageArray:
        is_selected = self._is_planar or self._sample_indices == [*range(samples.shape[2])]
        return samples if is_selected else samples.take(self._sample_indices, axis=2)

    def _read_raw_plane(self, plane: int, rows: slice, columns: slice) -> ImageArray:
        shape = self._page.shaped[2:]
        dtype = self._dtype.newbyteorder(self._page.parent.byteorder)
        offset = self._page.dataoffsets[0] + plane * math.prod(shape) * dtype.itemsize
        return self._select_samples(read_raw_window(self._file, offset, shape, dtype, rows, columns))

    def _decode_plane(self, plane: int, rows: slice, columns: slice) -> ImageArray:
        height = self._segment_height
        width = self._segment_width
        grid_height = math.ceil(self._page.imagelength / height)
        grid_width = math.ceil(self._page.imagewidth / width)
        sample_count = 1 if self._is_planar else len(self._sample_indices)
        window = np.empty((rows.stop - rows.start, columns.stop - columns.start, sample_count), self._dtype)
        for top, left in product(
            range(rows.start // height * height, rows.stop, height),
            range(columns.start // width * width, columns.stop, width),
        ):
            segment = self._get_segment((plane * grid_height + top // height) * grid_width + left // width)
            segment_rows, window_rows = _find_overlap(top, height, rows)
            segment_columns, window_columns = _find_overlap(left, width, columns)
            window[window_rows, window_columns] = segment[segment_rows, segment_columns]
        return window

    def _get_segment(self, index: int) -> ImageArray:
        """Return the strip or tile `index`, `[h, w, samples]`, from a least-recently-used cache."""
        if index not in self._segments:
            segment = self._decode_segment(index)
            while self._segments and (len(self._segments) + 1) * segment.nbytes > _MAX_CACHE_BYTES:
                self._segments.popitem(last=False)
            self._segments[index] = segment
        self._segments.move_to_end(index)
        return self._segments[index]

    def _decode_segment(self, index: int) -> ImageArray:
        page = self._page
        offset = page.dataoffsets[index]
        byte_count = page.databytecounts[index]
        content = os.pread(self._file.fileno(), byte_count, offset) if offset and byte_count else None
        segment, _, shape = page.decode(content, index, jpegtables=page.jpegtables, _fullsize=page.is_tiled)
        # A sparse file omits the segments that hold only its no-data value.
        return self._select_samples(np.full(shape[1:], page.nodata, self._dtype) if segment is None else segment[0])


def _find_overlap(segment_start: int, segment_length: int, window: slice) -> tuple[slice, slice]:
    """Return the overlap of a segment and a window along one axis, relative to the start of each."""
    start = max(segment_start, window.start)
    stop = min(segment_start + segment_length, window.stop)
    return slice(start - segment_start, stop - segment_start), slice(start - window.start, stop - window.start)
