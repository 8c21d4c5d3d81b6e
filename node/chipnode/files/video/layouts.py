"""The detection of non-image data that thermal cameras append to their frames without declaring it."""

import numpy as np

from chipnode.imaging.arrays import ImageArray

_NEUTRAL_CHROMA = 128

_CHROMA_TOLERANCE = 2
"""The largest difference between two chroma bytes that count as equal."""

_MAX_TELEMETRY_ROWS = 4

_MIN_TELEMETRY_STEP = 8
"""The minimum step from the image to a telemetry row, as a multiple of the step between adjacent image rows."""


def has_counts_below_image(words: ImageArray) -> bool:
    """Return `True` if a YUYV frame is a grey image above the same scene as 16-bit counts.

    The upper half then has neutral chroma. In the lower half the chroma bytes are the counts' high bytes, so they are
    not neutral, and U equals V. In a real image, that would be a half of pure green or magenta.

    Args:
        words: The frame as `[height, width]` little-endian words, each with luma in its low byte.
    """
    if len(words) % 2 or words.shape[1] % 2:
        return False
    upper, lower = ((half[::8] >> 8).astype(np.int16) for half in np.split(words, 2))
    return bool(
        np.abs(upper - _NEUTRAL_CHROMA).max() <= _CHROMA_TOLERANCE
        and np.median(np.abs(lower - _NEUTRAL_CHROMA)) > _CHROMA_TOLERANCE
        and np.median(np.abs(lower[:, ::2] - lower[:, 1::2])) <= _CHROMA_TOLERANCE
    )


def count_telemetry_rows(pixels: ImageArray) -> int:
    """Return the number of telemetry rows at the bottom of `pixels`.

    Sensor heights are multiples of 8, so only the rows beyond such a multiple are candidates. They are telemetry if
    none of them continues the image above.
    """
    row_count = len(pixels) % 8
    if not 0 < row_count <= _MAX_TELEMETRY_ROWS or len(pixels) < 8:
        return 0
    image_rows, extra_rows = np.split(pixels[-8 - row_count :].astype(np.float32), [8])
    image_step = max(float(np.median(np.abs(np.diff(image_rows, axis=0)))), 1.0)
    extra_steps = np.median(np.abs(extra_rows - image_rows[-1]), axis=1)
    return row_count if extra_steps.min() > _MIN_TELEMETRY_STEP * image_step else 0
