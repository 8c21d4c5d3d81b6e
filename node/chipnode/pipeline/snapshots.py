"""Snapshots: JPEG images of a whole frame with one object's box, which that object's alerts show."""

import cv2

from chipnode.geometry.boxes import Box
from chipnode.imaging.display import to_display_image
from chipnode.imaging.windowed import Raster
from chipnode.protocol.validation import MAX_SNAPSHOT_BYTES

MAX_SNAPSHOTS_PER_FRAME = 500
"""The number of snapshots that share `_MAX_FRAME_BYTES` at 12 kB each, below which an image is of little use."""

_MAX_FRAME_BYTES = 6_000_000
"""The limit on the total size of one frame's snapshots. A node discards snapshots while more than 8 MiB are queued."""
_MAX_SIDE = 960
_JPEG_QUALITY = 75
_SHRINK_FACTOR = 0.75
_BOX_BGR = 0, 170, 255
_BOX_THICKNESS_PX = 2
_BOX_PADDING_PX = 4
"""The box is drawn this far outside the object, so that it hides none of it, and is visible in a reduced scene."""


class SnapshotEncoder:
    """An encoder of one frame's snapshots. It converts and reduces the frame once for all of them.

    Args:
        pixels: The frame or scene, of any type that a source yields.
        snapshot_count: The number of snapshots that will be encoded, from 1 to `MAX_SNAPSHOTS_PER_FRAME`.
    """

    def __init__(self, pixels: Raster, snapshot_count: int) -> None:
        self._frame_shape = pixels.shape
        self._image = to_display_image(pixels, _MAX_SIDE)
        self._max_bytes = min(MAX_SNAPSHOT_BYTES, _MAX_FRAME_BYTES // snapshot_count)

    def encode(self, box: Box) -> bytes:
        """Return a JPEG of the frame with `box`, in the frame's pixels, of at most `MAX_SNAPSHOT_BYTES`."""
        while len(jpeg := self._encode_at_current_size(box)) > self._max_bytes:
            size = [max(1, int(length * _SHRINK_FACTOR)) for length in reversed(self._image.shape)]
            self._image = cv2.resize(self._image, size, interpolation=cv2.INTER_AREA)
        return jpeg

    def _encode_at_current_size(self, box: Box) -> bytes:
        image = cv2.cvtColor(self._image, cv2.COLOR_GRAY2BGR)
        scale_x = image.shape[1] / self._frame_shape[1]
        scale_y = image.shape[0] / self._frame_shape[0]
        x, y, width, height = box
        top_left = round(x * scale_x) - _BOX_PADDING_PX, round(y * scale_y) - _BOX_PADDING_PX
        bottom_right = round((x + width) * scale_x) + _BOX_PADDING_PX, round((y + height) * scale_y) + _BOX_PADDING_PX
        cv2.rectangle(image, top_left, bottom_right, _BOX_BGR, _BOX_THICKNESS_PX)
        return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()
