"""The meaning of a TIFF's samples: bands, colour, I and Q, transparency and no-data."""

import math
from decimal import Decimal
from typing import TYPE_CHECKING

import numpy as np

from chipnode.files.formats.bands import BandNumbers, get_band_indices, has_iq_bands, join_iq, mark_multiband
from chipnode.imaging.arrays import BoolArray, ImageArray
from chipnode.imaging.chips import MAX_BANDS, amplitude
from chipnode.imaging.colormaps import apply_inverse_colormap, detect_rainbow_colormap
from chipnode.imaging.windowed import mask_pixels
from chipnode.utils.errors import ChipnodeError

if TYPE_CHECKING:
    from tifffile import TiffPage


class SampleConverter:
    """A converter from the samples of `page`, or of any window of it, to the pixels of `bands`.

    Attributes:
        sample_indices: The samples that `convert` takes, from 0.
        depends_on_content: Whether `convert` must first see the whole image, or an overview of it.

    Raises:
        ChipnodeError: `page` lacks one of `bands`.
    """

    def __init__(self, page: TiffPage, bands: BandNumbers) -> None:
        from tifffile import EXTRASAMPLE, PHOTOMETRIC

        self.sample_indices = get_band_indices(bands, page.samplesperpixel)
        kind = np.dtype(page.dtype).kind
        self._has_alpha = bool({EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA} & {*page.extrasamples[-1:]})
        if bands:
            # Writers tag any four bands as RGBA by default.
            self._has_alpha &= kind == "u" and page.samplesperpixel not in bands
            self.sample_indices += [page.samplesperpixel - 1] * self._has_alpha
        self._nodata_text = str(page.tags.valueof("GDAL_NODATA", "")).strip()
        self._is_rgb = not bands and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        # With more than 8 bits the samples are a sensor's counts, and a palette is only for display.
        self._palette = None
        if page.bitspersample <= 8 and page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
            self._palette = (page.colormap[::-1].T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        is_inverted = page.bitspersample <= 8 and page.photometric == PHOTOMETRIC.MINISWHITE
        self._black_value = (1 << page.bitspersample) - 1 if is_inverted else None
        may_be_iq = kind in "if" and len(self.sample_indices) > 1
        self.depends_on_content = may_be_iq or self._has_alpha or self._is_rgb or self._palette is not None
        self._is_iq = False
        self._is_mask_ignored = False
        self._colormap: int | None = None

    def convert(self, samples: ImageArray, mask: ImageArray | None, is_whole_image: bool = False) -> ImageArray:
        """Convert samples to pixels.

        Args:
            samples: `[h, w, len(sample_indices)]`.
            mask: The file's internal mask there, `[h, w, 1]`, in which 0 is a missing pixel.
            is_whole_image: Decide from these samples, for all later windows too, whether the bands are I and Q,
                whether colour has a rainbow colormap, and whether the mask is valid.

        Returns:
            `[h, w]` or `[h, w, 2]`, with missing pixels masked; or a `MultibandArray`.

        Raises:
            ChipnodeError: The no-data tag is invalid, the bands are ambiguous, or a colormap cannot be inverted.
        """
        bands = samples[..., :-1] if self._has_alpha else samples
        missing = np.zeros(samples.shape[:2], np.bool_) if mask is None else ~mask.any(axis=2)
        if self._nodata_text:
            missing |= _match_nodata(bands, self._nodata_text).all(axis=2)
        if is_whole_image:
            # A negative no-data value would bias the signs by which I and Q are recognized.
            self._is_iq = samples.shape[2] > 1 and has_iq_bands(_zero_missing(samples, missing))
        if self._is_iq:  # Writers tag four bands as RGBA by default, even if they are I and Q.
            pixels = join_iq(_zero_missing(samples, missing))
        elif samples.dtype.kind == "c":
            pixels = samples
        else:
            if self._has_alpha:
                missing |= samples[..., -1] == 0
            pixels = self._convert_photometric(bands, is_whole_image)
        if pixels.shape[2:] > (MAX_BANDS,):
            return mark_multiband(pixels)
        pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
        if is_whole_image:
            # Some tools write a mask that covers every pixel.
            self._is_mask_ignored = bool(missing.all()) and (self._has_alpha or mask is not None)
        return pixels if self._is_mask_ignored else mask_pixels(pixels, missing)

    def _convert_photometric(self, bands: ImageArray, is_whole_image: bool) -> ImageArray:
        if self._is_rgb:
            bgr = amplitude(bands[..., 2::-1])
        elif self._palette is not None:
            bgr = self._palette.take(bands[..., 0], axis=0)
        else:
            return bands if self._black_value is None else self._black_value - bands.astype(np.uint8)
        if is_whole_image:
            self._colormap = detect_rainbow_colormap(bgr)
        return apply_inverse_colormap(bgr, self._colormap)


def _zero_missing(samples: ImageArray, missing: BoolArray) -> ImageArray:
    return np.where(missing[..., None], samples.dtype.type(0), samples) if missing.any() else samples


def _match_nodata(samples: ImageArray, tag_text: str) -> BoolArray:
    """Flag the samples that equal the GDAL_NODATA tag. `TiffPage.nodata` is unusable: it is 0 for many valid tags."""
    number_text = tag_text.replace(",", ".")
    try:
        nodata = float(number_text)
    except ValueError:
        raise ChipnodeError(f"the GDAL_NODATA tag {tag_text[:40]!r} is not a number; correct or remove it") from None
    if math.isnan(nodata):
        return np.isnan(samples)
    if samples.dtype.kind in "fc":
        limit = math.copysign(np.finfo(samples.dtype).max, nodata)
        # Writers round the type's limit to as few as six digits. Rounded up, that of float64 overflows a `float`.
        if math.isclose(Decimal(number_text) / Decimal(limit), 1, rel_tol=1e-5):
            is_limit: BoolArray = (samples.real == limit) | (samples.real == min(nodata, limit, key=abs))
            return is_limit
    with np.errstate(over="ignore"):
        is_nodata: BoolArray = samples == nodata
    return is_nodata
