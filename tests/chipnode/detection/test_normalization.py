"""The convolutional detector's input is the same for every encoding of a scene."""

import re

import numpy as np
import pytest

from chipnode.detection.normalization import normalize_image
from chipnode.utils.errors import ChipnodeError

SCENE = np.random.default_rng(0).normal(100, 10, (96, 128)).round().astype(np.uint8)
AMPLITUDE = SCENE.astype(np.float32) / 1000
EXPECTED = normalize_image(SCENE, "linear", 1)


def test_normalize_image_standardizes_gaussian_noise():
    standardized = (SCENE - 100.0) / 10
    np.testing.assert_allclose(EXPECTED, standardized / (1 + np.abs(standardized) / 8), atol=0.15)


@pytest.mark.parametrize(
    ("image", "pixel_scale"),
    [
        (SCENE.astype(np.uint16) + 6900, "linear"),
        (np.dstack([SCENE] * 3), "linear"),
        (np.dstack([SCENE] * 4).astype(np.uint16) * 257, "linear"),
        (SCENE[..., None], "linear"),
        (SCENE / 10 - 30, "linear"),
        (AMPLITUDE * (0.6 + 0.8j), "db"),
        (AMPLITUDE**2, "power"),
        (20 * np.log10(AMPLITUDE), "db"),
        (20 * np.log10(np.dstack([0.6 * AMPLITUDE, 0.8 * AMPLITUDE])), "db"),
    ],
    ids=["counts", "bgr", "bgra16", "one_band", "celsius", "complex", "power", "db", "two_band_db"],
)
@pytest.mark.parametrize("robust_deviation", [True, False])
def test_normalize_image_is_independent_of_encoding(image, pixel_scale, robust_deviation):
    np.testing.assert_allclose(normalize_image(image, pixel_scale, 1, robust_deviation), EXPECTED, atol=0.1)


@pytest.mark.parametrize("nodata", [np.nan, np.inf, np.finfo(np.float32).min, -9999, 0, np.ma.masked])
@pytest.mark.parametrize("robust_deviation", [True, False])
def test_normalize_image_excludes_nodata(nodata, robust_deviation):
    image = SCENE.astype(np.float32) + 6900
    if nodata is np.ma.masked:
        image = np.ma.array(image)
    image[:, 40:] = nodata
    normalized = normalize_image(image, "linear", 1, robust_deviation)
    np.testing.assert_allclose(normalized[:, :40], EXPECTED[:, :40], atol=0.2)
    assert not normalized[:, 40:].any()


def test_normalize_image_keeps_contrast_beside_a_saturated_object():
    image = SCENE.astype(np.uint16) + 6900
    image[:20, :20] = 16383
    normalized = normalize_image(image, "linear", 1)
    assert normalized[20:].std() > 0.6 * EXPECTED.std()
    assert normalized[:20, :20].min() > 7


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_normalize_image_includes_targets_in_a_non_robust_deviation(dtype):
    image = (SCENE // 5).astype(dtype)
    image[:10, :10] = 250
    standardized = (image - np.median(image)) / image.std()
    expected = standardized / (1 + np.abs(standardized) / 8)
    np.testing.assert_allclose(normalize_image(image, "linear", 1, robust_deviation=False), expected, atol=0.06)


def test_normalize_image_limits_a_corrupt_pixel_in_a_non_robust_deviation():
    image = AMPLITUDE.copy()
    image[0, 0] = 1e10
    assert normalize_image(image, "linear", 1, robust_deviation=False)[1:].std() > EXPECTED.std() / 3


@pytest.mark.parametrize("background", [0, 0.25])
def test_normalize_image_keeps_an_object_on_a_constant_background(background):
    image = np.full((200, 200), background, np.float32)
    image[51:54, 51:54] = 1
    normalized = normalize_image(image, "linear", 1)
    assert normalized[52, 52] > 5
    assert normalized[0, 0] == 0


@pytest.mark.parametrize("value", [np.uint8(9), np.uint16(7000), np.float32(0), np.float32("nan")])
def test_normalize_image_returns_none_for_a_constant_image(value):
    assert normalize_image(np.full((20, 20), value), "linear", 1) is None


@pytest.mark.parametrize("shape", [(0, 8), (8, 8, 5), (2, 8, 8, 1)])
def test_normalize_image_rejects_unsupported_shapes(shape):
    with pytest.raises(ChipnodeError, match=re.escape(str(shape))):
        normalize_image(np.zeros(shape), "linear", 1)
