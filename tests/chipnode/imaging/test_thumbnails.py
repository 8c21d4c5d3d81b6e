import cv2
import numpy as np
import pytest

from chipnode.imaging.thumbnails import THUMBNAIL_SIDE, encode_thumbnail, stretch_contrast


def decode_png(png):
    return cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_GRAYSCALE)


def make_sky(side):
    """Return a square image of raw 14-bit counts with sensor noise."""
    return np.random.default_rng(0).normal(7900, 3, (side, side)).astype(np.float32)


@pytest.mark.parametrize(
    ("bad_pixels", "min_contrast"),
    [
        ([(([1, 5, 9, 28, 30], [3, 27, 8, 2, 29]), [16383, 16383, 0, 12000, 0])], 180),
        ([(np.s_[:, 5], 0)], 180),
        ([(np.s_[:, 0], 0), (np.s_[7], 0)], 180),
        ([(np.s_[:3, :3], np.nan), (np.s_[30, 30], np.inf)], 180),
        ([(np.s_[:, :4], 0), (np.s_[26:29, 26:29], 16383)], 50),
    ],
    ids=["five pixels", "a dead column", "an edge and a row", "not finite", "dead and saturated patches"],
)
def test_encode_thumbnail_keeps_contrast_with_bad_pixels(bad_pixels, min_contrast):
    chip = make_sky(32)
    chip[12:20, 12:20] += 60
    for index, value in bad_pixels:
        chip[index] = value
    thumbnail = decode_png(encode_thumbnail(chip))
    assert thumbnail[12:20, 12:20].mean() - np.median(thumbnail) > min_contrast


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("noise", [0, 1])
def test_encode_thumbnail_preserves_small_dark_target(size, noise):
    chip = make_sky(96) if noise else np.full((96, 96), 7900.0)
    chip[40 : 40 + size, 40 : 40 + size] -= 60
    assert (decode_png(encode_thumbnail(chip)) < 100).sum() == size**2


@pytest.mark.parametrize("gain", [1e-20, 1, 1e30])
def test_stretch_contrast_is_linear_without_outliers(gain):
    ramp = np.arange(256).repeat(2)[None].repeat(4, axis=0)
    assert np.array_equal(stretch_contrast(gain * (1000 + 3.0 * ramp)), ramp)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "chip",
    [
        np.zeros((1, 1)),
        np.full((9, 9), np.nan),
        np.eye(500, 3) * 1e300,
        np.array([[3e38, -3e38, 0, 1, 2]], np.float32),
        np.eye(200) * 1j,
    ],
)
def test_encode_thumbnail_accepts_degenerate_chips(chip):
    assert 0 < max(decode_png(encode_thumbnail(chip)).shape) <= THUMBNAIL_SIDE


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize("sign", [1, -1])
def test_stretch_contrast_shows_one_pixel_object(dtype, sign):
    chip = make_sky(32)
    chip[16, 16] += sign * 60
    values = sign * stretch_contrast(chip.astype(dtype)).astype(int)
    assert values[16, 16] - np.sort(values, axis=None)[-2] > 100
