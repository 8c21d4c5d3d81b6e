"""The conversion of decoded frames to grey arrays, at full bit depth and with their declared geometry."""

import logging
from collections.abc import Callable
from functools import cache

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from chipnode.files.video.layouts import count_telemetry_rows, has_counts_below_image
from chipnode.imaging.arrays import ImageArray

log = logging.getLogger(__name__)

_LUMA_FORMATS = {"gray", "nv12", "yuv420p", "yuv422p", "yuv444p", "yuvj420p", "yuvj422p", "yuvj444p"}
"""The 8-bit formats whose luma plane is returned as stored. Bundles are trained on these values, so a limited colour
range is not expanded. Other 8-bit formats are converted through BGR, according to their declared range."""

_MAX_ASPECT_RATIO = 4
"""A sample aspect ratio beyond this, or below its reciprocal, is invalid metadata and is ignored."""


class FrameConverter:
    """A converter for consecutive frames of one size and pixel format.

    Args:
        first_frame: The first of those frames. It determines the orientation and the telemetry rows.
        sample_aspect_ratio: A stored pixel's width divided by its height, or 0 if it is unknown.
    """

    def __init__(self, first_frame: av.VideoFrame, sample_aspect_ratio: float) -> None:
        self._reformatter = VideoReformatter()
        self._height = first_frame.height
        self._has_two_images = False
        self._to_grey = self._select_conversion(first_frame.format)
        self._width = first_frame.width
        if 1 / _MAX_ASPECT_RATIO <= sample_aspect_ratio <= _MAX_ASPECT_RATIO:
            self._width = max(round(first_frame.width * sample_aspect_ratio), 1)
        if self._width != first_frame.width:
            _log_once(f"resizing frames from {first_frame.width} to {self._width} px wide, to square their pixels")
        self._orientation = _read_orientation(first_frame)
        if row_count := count_telemetry_rows(self._to_grey(first_frame)):
            self._height -= row_count
            _log_once(f"cropping {row_count} rows of telemetry below the image")

    def convert(self, frame: av.VideoFrame) -> ImageArray:
        """Return `frame` as a `[height, width]` array: upright, with square pixels, in stored units."""
        pixels = self._to_grey(frame)[: self._height]
        if pixels.shape[1] != self._width:
            pixels = cv2.resize(pixels, (self._width, len(pixels)), interpolation=cv2.INTER_CUBIC)
        if self._orientation is None:
            return pixels
        is_transposed, x_step, y_step = self._orientation
        return (pixels.T if is_transposed else pixels)[::y_step, ::x_step].copy()

    def _select_conversion(self, pixel_format: av.VideoFormat) -> Callable[[av.VideoFrame], ImageArray]:
        name = pixel_format.name
        bit_depth = max(component.bits for component in pixel_format.components)
        byte_order = ">" if pixel_format.is_big_endian else "<"
        if name in _LUMA_FORMATS:
            return lambda frame: _view_plane(frame, 0, "u1")
        if name == "yuyv422":
            return self._convert_yuyv
        if bit_depth <= 8:
            return self._convert_through_bgr
        if name.startswith("grayf32"):
            return lambda frame: _view_plane(frame, 0, f"{byte_order}f4").astype(np.float32, copy=False)
        is_integer = bit_depth <= 16 and "f16" not in name
        if is_integer and pixel_format.is_rgb and pixel_format.is_planar:
            return lambda frame: _convert_planar_rgb(frame, f"{byte_order}u2")
        if pixel_format.is_rgb:
            return lambda frame: _convert_planar_rgb(self._reformat(frame, "gbrp16le"), "<u2")
        if is_integer and (pixel_format.is_planar or name.startswith("gray")):
            return lambda frame: _view_plane(frame, 0, f"{byte_order}u2").astype(np.uint16, copy=False)
        return lambda frame: _view_plane(self._reformat(frame, "gray16le"), 0, "<u2")

    def _reformat(self, frame: av.VideoFrame, format_name: str) -> av.VideoFrame:
        return self._reformatter.reformat(frame, format=format_name, threads=1)

    def _convert_through_bgr(self, frame: av.VideoFrame) -> ImageArray:
        return cv2.cvtColor(self._reformat(frame, "bgr24").to_ndarray(), cv2.COLOR_BGR2GRAY)

    def _convert_yuyv(self, frame: av.VideoFrame) -> ImageArray:
        # Every frame is tested, because these cameras send blank frames while they start.
        if not self._has_two_images and has_counts_below_image(_view_plane(frame, 0, "<u2")):
            self._has_two_images = True
            self._height = frame.height // 2
            _log_once(f"each frame is an image above its raw counts; reading the upper {self._height} rows")
        return self._convert_through_bgr(frame)


@cache
def _log_once(message: str) -> None:
    """Log `message` once in the process, as a polled camera has a new converter for every frame."""
    log.info("%s", message)


def _view_plane(frame: av.VideoFrame, plane_index: int, dtype: str) -> ImageArray:
    plane = frame.planes[plane_index]
    if plane.line_size < 0:
        # Uncompressed AVI stores its rows bottom-up, which only PyAV's own conversion can address.
        return frame.to_ndarray().view(dtype).reshape(-1, frame.width)[: frame.height]
    # The view is read-only, because the decoder predicts later frames from the same buffer.
    buffer = memoryview(plane).toreadonly()
    return np.ndarray((frame.height, frame.width), dtype, buffer, 0, (plane.line_size, int(dtype[-1])))


def _convert_planar_rgb(frame: av.VideoFrame, dtype: str) -> ImageArray:
    green, blue, red = (_view_plane(frame, index, dtype).astype(np.uint16, copy=False) for index in range(3))
    return cv2.cvtColor(cv2.merge([blue, green, red]), cv2.COLOR_BGR2GRAY)


def _read_orientation(frame: av.VideoFrame) -> tuple[bool, int, int] | None:
    """Return the display matrix, if any, as a transposition, followed by a step of 1 or -1 along x and along y."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return None
    x_from_x, y_from_x, _, x_from_y, y_from_y = np.frombuffer(side_data, np.int32)[:5].tolist()
    is_transposed = abs(y_from_x) > abs(x_from_x)
    x_scale = x_from_y if is_transposed else x_from_x
    y_scale = y_from_x if is_transposed else y_from_y
    return is_transposed, -1 if x_scale < 0 else 1, -1 if y_scale < 0 else 1
