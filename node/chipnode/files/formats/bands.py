"""Steps shared by the decoders: selecting bands, joining I and Q bands, and applying an orientation tag."""

from collections.abc import Sequence

import numpy as np

from chipnode.imaging.arrays import FloatArray, ImageArray
from chipnode.imaging.chips import MAX_BANDS, MultibandArray
from chipnode.utils.errors import ChipnodeError

type BandNumbers = tuple[int, ...]
"""The bands to read from a file, in order, numbered from 1 as GDAL does. If it is empty, all are read."""

TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_VERTICAL_FLIPS = (3, 4, 7, 8)
_HORIZONTAL_FLIPS = (2, 3, 6, 7)
"""The values of an orientation tag that need each step. A flip follows any transposition."""

_NEGATIVE_FRACTION_RANGE = (0.25, 0.75)
"""The range of the fraction of negative values in an I or Q band. It is about 0.5, because phase is uniform."""

_MAX_CORRELATION = 0.5
"""I and Q are uncorrelated. Two polarisations in decibels may also be half negative, but they are correlated."""

SAMPLE_SIDE = 256
"""The maximum number of rows and of columns that are sampled to detect I and Q."""


def validate_band_numbers(bands: Sequence[int]) -> BandNumbers:
    """Return `bands` as a tuple.

    Raises:
        ChipnodeError: They are not one band, two bands or two pairs of I and Q, distinct and numbered from 1.
    """
    if min(bands, default=1) < 1 or len(set(bands)) < len(bands) or len(bands) not in (0, 1, 2, 4):
        raise ChipnodeError(
            f"{format_band_options(bands)} is invalid; pass one band, two polarisations or two pairs of I and Q, "
            "as distinct numbers from 1"
        )
    return tuple(bands)


def format_band_options(bands: Sequence[int]) -> str:
    """Return the command-line options that select `bands`."""
    return " ".join(f"--band {number}" for number in bands)


def get_band_indices(bands: BandNumbers, band_count: int) -> list[int]:
    """Return the indices, from 0, that `bands` selects in an image of `band_count` bands.

    Raises:
        ChipnodeError: The image lacks one of `bands`.
    """
    if max(bands, default=1) > band_count:
        raise ChipnodeError(
            f"the image has {band_count} band(s), but --band or the bundle selects band {max(bands)}; "
            "pass --band with the number that this band has in the file"
        )
    return [number - 1 for number in bands or range(1, band_count + 1)]


def check_video_bands(name: str, bands: BandNumbers) -> None:
    """Raise `ChipnodeError` if `bands` selects another band than the only one of the video or camera `name`."""
    if bands not in ((), (1,)):
        raise ChipnodeError(
            f"{name} is a video or a camera, which is read as one grey band, but --band or the bundle selects band "
            f"{max(bands)}; pass --band 1 if grey is right"
        )


def select_bands(image: ImageArray, bands: BandNumbers) -> ImageArray:
    """Return `bands` of `image` as `[h, w, bands]`, or `image` itself if `bands` is empty.

    Raises:
        ChipnodeError: As for `get_band_indices`.
    """
    if not bands:
        return image
    image = np.atleast_3d(image)
    return image.take(get_band_indices(bands, image.shape[2]), axis=2)


def mark_multiband(image: ImageArray) -> ImageArray:
    """Return `image` as a `MultibandArray` if it has more than two bands, so that they are not treated as colour."""
    return image.view(MultibandArray) if image.shape[2:] > (MAX_BANDS,) else image


def has_iq_bands(image: ImageArray) -> bool:
    """Return `True` if `image` is `[h, w, 2]` or `[h, w, 4]` with pairs of I and Q bands.

    Raises:
        ChipnodeError: The bands are half negative but correlated, so they may also be decibels.
    """
    if image.shape[2:] not in ((2,), (4,)) or image.dtype.kind not in "if" or not (image < 0).any():
        return False
    step = max(image.shape) // SAMPLE_SIDE + 1
    signs = np.sign(image[::step, ::step].reshape(-1, image.shape[2]))
    signs = signs[(np.abs(signs) == 1).all(axis=1)]
    if not len(signs) or not all(
        _NEGATIVE_FRACTION_RANGE[0] < fraction < _NEGATIVE_FRACTION_RANGE[1] for fraction in (signs < 0).mean(axis=0)
    ):
        return False
    if np.abs((signs[:, ::2] * signs[:, 1::2]).mean(axis=0)).max() > _MAX_CORRELATION:
        raise ChipnodeError(
            "the bands may be I and Q, or polarisations in decibels; save complex numbers or linear amplitudes"
        )
    return True


def join_iq(image: ImageArray) -> ImageArray:
    """Convert the pairs of I and Q bands of `image` to a complex64 array `[h, w]` or `[h, w, 2]`."""
    joined: ImageArray = np.ascontiguousarray(image, np.float32).view(np.complex64)
    return joined[..., 0] if joined.shape[2] == 1 else joined


def apply_orientation(image: ImageArray, orientation: int) -> ImageArray:
    """Return `image` rotated and mirrored upright, by its TIFF or EXIF `orientation` from 1 to 8."""
    if orientation in TRANSPOSING_ORIENTATIONS:
        image = image.swapaxes(0, 1)
    return image[:: -1 if orientation in _VERTICAL_FLIPS else 1, :: -1 if orientation in _HORIZONTAL_FLIPS else 1]


def find_stored_window(rows: slice, columns: slice, shape: tuple[int, int], orientation: int) -> tuple[slice, slice]:
    """Return the stored rows and columns that `apply_orientation` moves to `rows` and `columns`.

    `shape` is the height and width of the upright image.
    """
    if orientation in _VERTICAL_FLIPS:
        rows = slice(shape[0] - rows.stop, shape[0] - rows.start)
    if orientation in _HORIZONTAL_FLIPS:
        columns = slice(shape[1] - columns.stop, shape[1] - columns.start)
    return (columns, rows) if orientation in TRANSPOSING_ORIENTATIONS else (rows, columns)


def build_orientation_matrix(stored_shape: tuple[int, ...], orientation: int) -> FloatArray:
    """Return the 3×3 matrix from `[x, y, 1]` in the upright image to the same point in the stored one."""
    is_transposed = orientation in TRANSPOSING_ORIENTATIONS
    height, width = stored_shape[1::-1] if is_transposed else stored_shape[:2]
    x_row = [-1, 0, width] if orientation in _HORIZONTAL_FLIPS else [1, 0, 0]
    y_row = [0, -1, height] if orientation in _VERTICAL_FLIPS else [0, 1, 0]
    return np.array([y_row, x_row, [0, 0, 1]] if is_transposed else [x_row, y_row, [0, 0, 1]], np.float64)
