"""The detection of a camera that sends frames but shows nothing: black, saturated, covered or frozen."""

import math
import zlib

import cv2
import numpy as np

from chipnode.imaging.arrays import ImageArray

MIN_OUTAGE_DURATION_S = 6.0
"""The duration after which a blank or frozen image is an outage. A shutter calibration may take half as long."""

_SAMPLE_INTERVAL_S = 0.5

_MARGIN_DIVISOR = 8
"""The top and bottom eighths of a frame are not examined: a burned-in clock there keeps running in a failed camera."""

_THUMBNAIL_SIZE = (80, 48)
"""The width and height to which a sample is reduced. Averaging suppresses noise, but keeps a small object."""

_MIN_CONTRAST = 4.0
"""The smallest difference in a thumbnail, in grey levels, that is content rather than a compression artifact."""

_MIN_CONTRAST_TO_NOISE = 8.0
"""The same, as a multiple of the median step between adjacent thumbnail pixels. Noise alone reaches about 4."""

_RESIZE_ERROR = 1e-5
"""A bound on the relative rounding error of a thumbnail."""

_MIN_MOTION = 16.0
"""The smallest change in a thumbnail, in grey levels, that is motion rather than an encoder's refinement."""

_MAX_BLACK_LEVEL = 20
"""The highest 8-bit level of a black frame. Black is 16 in the limited colour range."""

_MIN_WHITE_LEVEL = 230
"""The lowest 8-bit level of a saturated frame. White is 235 in the limited colour range."""

_DEEP_BIT_DEPTHS = (10, 12, 14, 16)


class CameraHealthMonitor:
    """The health of one camera, from two of its frames a second.

    A uniform frame is `black` or `saturated` by its level. At another level it is `covered`, but only if the camera has
    shown a scene before, because an empty sky may be uniform too.

    A camera is `frozen` if its keyframes repeat exactly. Other frames are no evidence: an encoder repeats them in a
    static scene too, whereas sensor noise makes every keyframe of a working camera different.

    Attributes:
        offline_reason: The condition that has lasted for `MIN_OUTAGE_DURATION_S`, if any.
    """

    def __init__(self) -> None:
        self.offline_reason: str | None = None
        self._sampled_at = -math.inf
        self._keyframe_sampled_at = -math.inf
        self._has_shown_scene = False
        self._uniform_since = math.inf
        self._checksum: int | None = None
        self._keyframe_thumbnail: ImageArray | None = None
        self._repeated_since = 0.0
        self._is_frozen = False

    def update(self, pixels: ImageArray, time_s: float, is_keyframe: bool = True) -> None:
        """Update `offline_reason` with the next frame.

        Args:
            pixels: The frame, of any numeric type.
            time_s: Its capture time.
            is_keyframe: Whether it was encoded without reference to other frames, or not compressed.
        """
        if time_s - (self._keyframe_sampled_at if is_keyframe else self._sampled_at) < _SAMPLE_INTERVAL_S:
            return
        self._sampled_at = time_s
        margin = len(pixels) // _MARGIN_DIVISOR
        region = np.ascontiguousarray(pixels[margin : len(pixels) - margin])
        thumbnail = _create_thumbnail(region)
        if is_keyframe:
            self._compare_keyframe(zlib.crc32(region.data), thumbnail, time_s)
        elif self._keyframe_thumbnail is None or np.abs(thumbnail - self._keyframe_thumbnail).max() > _MIN_MOTION:
            self._checksum = None
            self._is_frozen = False
        uniform_reason = self._classify_uniform_frame(thumbnail, pixels.dtype == np.uint8)
        self._uniform_since = min(self._uniform_since, time_s) if uniform_reason else math.inf
        if time_s - self._uniform_since >= MIN_OUTAGE_DURATION_S:
            self.offline_reason = uniform_reason
        else:
            self.offline_reason = "frozen" if self._is_frozen else None

    def _compare_keyframe(self, checksum: int, thumbnail: ImageArray, time_s: float) -> None:
        if checksum != self._checksum:
            self._repeated_since = time_s
        self._is_frozen = time_s - self._repeated_since >= MIN_OUTAGE_DURATION_S
        self._checksum = checksum
        self._keyframe_thumbnail = thumbnail
        self._keyframe_sampled_at = time_s

    def _classify_uniform_frame(self, thumbnail: ImageArray, is_8_bit: bool) -> str | None:
        """Return `black`, `saturated` or `covered` for a `thumbnail` without content, and otherwise `None`."""
        values = np.sort(thumbnail, axis=None)
        level = float(values[len(values) // 2])
        steps = np.sort(np.abs(np.diff(thumbnail)), axis=None)
        tolerance = _MIN_CONTRAST if is_8_bit else _RESIZE_ERROR * abs(level)
        min_contrast = max(_MIN_CONTRAST_TO_NOISE * float(steps[len(steps) // 2]), tolerance)
        # A scene fills much of the frame. One object in a uniform sky is content, but no scene.
        tail_count = len(values) // 10
        self._has_shown_scene |= bool(values[-tail_count] - values[tail_count] > min_contrast)
        if _has_content(thumbnail, max(values[-1] - level, level - values[0]), min_contrast):
            return None
        if is_8_bit:
            is_black = level <= _MAX_BLACK_LEVEL
            is_saturated = level >= _MIN_WHITE_LEVEL
        else:
            # The bit depth is unknown, so only the exact limits of each depth and colour range count.
            is_constant = values[-1] - values[0] <= tolerance
            level = round(level, 0)
            is_black = is_constant and any(level in (0, 16 << depth - 8) for depth in _DEEP_BIT_DEPTHS)
            is_saturated = is_constant and any(level in (2**depth - 1, 235 << depth - 8) for depth in _DEEP_BIT_DEPTHS)
        if is_black or is_saturated:
            return "black" if is_black else "saturated"
        return "covered" if self._has_shown_scene else None


def _has_content(thumbnail: ImageArray, max_deviation: float, min_contrast: float) -> bool:
    """Return `True` if `thumbnail` has an object, or a texture that persists when it is reduced further."""
    if max_deviation > min_contrast:
        return True
    # A densely textured scene has large steps, like noise. But averaging 4×4 pixels divides only noise by 4.
    coarse_std = cv2.resize(thumbnail, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA).std()
    return bool(coarse_std > max(thumbnail.std() / 2, _MIN_CONTRAST / 2))


def _create_thumbnail(region: ImageArray) -> ImageArray:
    plane = region if region.ndim == 2 else region[..., 0]
    plane = np.abs(plane) if plane.dtype.kind == "c" else plane
    return cv2.resize(plane.astype(np.float32), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
