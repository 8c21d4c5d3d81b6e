"""Chip cleaning: margins, no-data values, stripes, masks, decibels and band counts."""

import re

import cv2
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from chipnode import ChipnodeError, Recognizer
from chipnode.recognition.batch import Batch, clean_chips
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.cascade import ResultCode
from chipnode.recognition.decision import UNSCORED_OUTCOME_BY_CODE
from chipnode.recognition.preprocessing.cleaning import ChipFormat
from chipnode_export.simulation import radar, thermal
from tests.harness import PROJECT_ROOT

STORED_BUNDLE_DIRECTORY = PROJECT_ROOT / "tests/stored/recipes-v1"
RNG = np.random.default_rng(0)

SKY = RNG.normal(60, 2, (40, 50)) + np.linspace(0, 10, 40)[:, None]
UINT8_CHIP = (SKY + cv2.GaussianBlur(np.pad(np.full((8, 14), 150.0), ((16, 16), (18, 18))), (0, 0), 1)).astype(np.uint8)
UINT16_CHIP = UINT8_CHIP.astype(np.uint16) + 7900
RADAR_CHIP = radar.simulate_chips(radar.KNOWN_CLASSES[0], 1)[0]


def clean_chip(chip, modality="thermal"):
    return clean_chips([chip], ["chip"], modality, "linear")[0][0]


def summarize_decisions(decisions):
    return [
        (decision.outcome, decision.best, decision.level, pytest.approx(decision.confidence, abs=1e-3))
        for decision in decisions
    ]


@pytest.fixture(scope="module")
def recognizers():
    return {name: Recognizer.load(STORED_BUNDLE_DIRECTORY / f"{name}.chipnode") for name in ("sar", "thermal")}


@pytest.mark.parametrize("widths", [1, 30, ((0, 2), (0, 0)), ((0, 0), (9, 0)), ((3, 0), (0, 5))], ids=str)
@pytest.mark.parametrize(
    ("chip", "value", "modality"),
    [
        *((UINT16_CHIP, value, "thermal") for value in (0, 16383, 65535)),
        *((UINT8_CHIP, value, "thermal") for value in (0, 114, 255)),
        *((UINT8_CHIP / np.float32(10), value, "thermal") for value in (0, -9999, np.nan, -np.inf)),
        (RADAR_CHIP, 0, "sar"),
        (np.dstack([RADAR_CHIP, RADAR_CHIP[::-1]]), 0, "sar"),
        *((RADAR_CHIP.astype(np.float32), value, "sar") for value in (-9999, 3e38, np.nan)),
    ],
    ids=lambda value: getattr(value, "dtype", value).__str__(),
)
def test_clean_chips_crops_margin(chip, value, modality, widths):
    padded = np.pad(chip, [*np.broadcast_to(widths, (2, 2)), (0, 0)][: chip.ndim], constant_values=value)
    np.testing.assert_array_equal(clean_chip(padded, modality), chip, strict=True)


def test_clean_chips_crops_nested_margins():
    np.testing.assert_array_equal(clean_chip(np.pad(np.pad(UINT16_CHIP, 1, constant_values=16383), 4)), UINT16_CHIP)


@pytest.mark.parametrize("degrees", [5, 20, 45])
@pytest.mark.parametrize("chip", [UINT16_CHIP, UINT8_CHIP], ids=["counts", "bytes"])
def test_clean_chips_fills_corners_of_rotated_chip(chip, degrees):
    rotation = cv2.getRotationMatrix2D((25, 20), degrees, 1)
    result = clean_chip(cv2.warpAffine(chip, rotation, (50, 40)))
    expected = cv2.warpAffine(chip, rotation, (50, 40), borderMode=cv2.BORDER_REPLICATE)
    assert cv2.absdiff(result, expected).max() < 15


@pytest.mark.parametrize("value", [0, 65535])
@pytest.mark.parametrize("region", [np.s_[5:10, 30:36], np.s_[:, 7:10], np.s_[:2, :2]], ids=str)
def test_clean_chips_fills_dead_pixels_in_raw_counts(region, value):
    chip = UINT16_CHIP.copy()
    chip[region] = value
    assert cv2.absdiff(clean_chip(chip), UINT16_CHIP).max() < 15


@pytest.mark.parametrize("value", [0, 16383, 65535])
@pytest.mark.parametrize("has_stuck_pixel", [False, True])
def test_clean_chips_preserves_saturated_object(value, has_stuck_pixel):
    expected = np.random.default_rng(0).normal(7000, 10, (16, 16)).astype(np.uint16)
    expected[4:12, 2:14] = value
    chip = expected.copy()
    if has_stuck_pixel:
        chip[14, 7] = value
    assert cv2.absdiff(clean_chip(chip), expected).max() < 50


def test_clean_chips_removes_masked_pixels():
    mask = np.pad(np.zeros(UINT8_CHIP.shape, bool), ((2, 0), (0, 0)), constant_values=True)
    mask[8:12, 4:9] = True
    chip = np.where(mask, RNG.integers(0, 256, mask.shape, np.uint8), np.pad(UINT8_CHIP, ((2, 0), (0, 0))))
    assert cv2.absdiff(clean_chip(np.ma.masked_array(chip, mask)), UINT8_CHIP).max() < 15


def make_disc(background, value):
    return np.where(np.hypot(*np.ogrid[-20:20, -25:25]) < 14, value, background).astype(np.uint8)


def make_inscribed_ellipse(value):
    return (np.hypot(*np.ogrid[-1:1:80j, -1:1:96j]) < 1) * np.uint8(value)


SHADOWED_CHIP = RADAR_CHIP.copy()
SHADOWED_CHIP[:30, :20] = SHADOWED_CHIP[60:, 40:55] = 0
SCENES = {
    "a silhouette": (make_disc(0, 255), "thermal"),
    "a black silhouette": (make_disc(255, 0), "thermal"),
    "a square silhouette with a thin border": (np.pad(np.full((30, 30), 255, np.uint8), 1), "thermal"),
    "a small silhouette with a soft rim": (
        cv2.resize(make_inscribed_ellipse(255), (32, 27), interpolation=cv2.INTER_AREA),
        "thermal",
    ),
    "a grey silhouette that fills most of its chip": (make_inscribed_ellipse(200), "thermal"),
    "a grey bar": (np.pad(np.full((8, 30), 180, np.uint8), 10), "thermal"),
    "a cut-out": (make_disc(0, UINT8_CHIP), "thermal"),
    "a cut-out on a transparent background": (np.ma.masked_equal(make_disc(0, UINT8_CHIP), 0), "thermal"),
    "a sky clipped to black": (cv2.subtract(UINT8_CHIP, 66), "thermal"),
    "a slope down to black": (np.maximum(UINT8_CHIP - np.arange(0, 200, 5)[:, None], 0).astype(np.uint8), "thermal"),
    "a pole": (np.where(np.arange(50) // 2 == 20, 200, UINT8_CHIP), "thermal"),
    "a standardized radar chip": (((RADAR_CHIP - RADAR_CHIP.mean()) / RADAR_CHIP.std()).astype(np.float32), "sar"),
    "radar shadows": (SHADOWED_CHIP, "sar"),
    "radar shadows in floats": (SHADOWED_CHIP / np.float32(255), "sar"),
}


@pytest.mark.parametrize("scene", SCENES)
def test_clean_chips_preserves_valid_scene(scene):
    chip, modality = SCENES[scene]
    np.testing.assert_array_equal(clean_chip(chip, modality), np.asarray(chip), strict=True)


@pytest.mark.parametrize("offsets", [RNG.normal(0, 15, 50), np.arange(50) % 2 * 15, (np.arange(50) % 8 == 3) * 15])
@pytest.mark.parametrize("orient", [np.asarray, np.transpose], ids=["columns", "rows"])
def test_clean_chips_removes_stripes(offsets, orient):
    result = orient(clean_chip(orient(UINT16_CHIP + offsets).astype(np.uint16)))
    assert np.diff(result - UINT16_CHIP.astype(float)).std() < np.diff(offsets).std() / 5
    assert result.dtype == np.uint16


def test_classify_ignores_zero_padding(recognizers):
    ships = [
        chip.astype(np.uint16) + 7900
        for class_name in thermal.KNOWN_CLASSES
        for chip in thermal.simulate_chips(class_name, 2, seed=1)
    ]
    chips = [*ships, (SKY + 7900).astype(np.uint16), np.full((40, 50), 7900, np.uint16)]
    unpadded_decisions, padded_decisions = (
        recognizers["thermal"].classify([np.pad(chip, padding) for chip in chips]) for padding in (0, 1)
    )
    assert padded_decisions == unpadded_decisions
    assert any(decision.label for decision in unpadded_decisions[:-2])
    assert [decision.label for decision in unpadded_decisions[-2:]] == [None, None]


def test_classify_keeps_order_when_some_chips_are_cropped(recognizers, radar_chips):
    stack = radar_chips[::10].copy()
    stack[1::3, :5] = stack[4] = 0
    cropped_chips = [chip[5:] if index % 3 == 1 else chip for index, chip in enumerate(stack)]
    assert summarize_decisions(recognizers["sar"].classify(stack)) == summarize_decisions(
        recognizers["sar"].classify([chip])[0] for chip in cropped_chips
    )


@pytest.mark.parametrize(("scale", "convert"), [("db", lambda values: 20 * np.log10(values)), ("power", np.square)])
def test_classify_applies_scale_to_real_values_only(recognizers, radar_chips, scale, convert):
    linear = recognizers["sar"]
    scaled = Recognizer(Bundle(msgspec.structs.replace(linear.manifest, scale=scale), linear.bundle.graphs))
    amplitudes = radar_chips[::8] / 255
    expected = summarize_decisions(linear.classify(amplitudes))
    with np.errstate(divide="ignore"):
        assert summarize_decisions(scaled.classify(convert(amplitudes))) == expected
    assert (
        summarize_decisions(scaled.classify(np.pad(convert(amplitudes + 1e-9), ((0, 0), (3, 3), (3, 3))))) == expected
    )
    assert summarize_decisions(scaled.classify(amplitudes * 1j)) == expected


@pytest.mark.parametrize("offset", [0, 10])
def test_classify_rejects_decibels_for_linear_bundle(recognizers, offset):
    chip = 20 * np.log10((RADAR_CHIP + 1.0) / 256) + offset
    [decision] = recognizers["sar"].classify([chip])
    assert (decision.outcome, decision.reason) == ("invalid", "unsupported")
    assert "--scale db" in decision.detail
    with pytest.raises(ChipnodeError, match="--scale db"):
        clean_chip(chip, "sar")


def test_classify_rejects_wrong_band_count(recognizers):
    two_band_chip = np.dstack([RADAR_CHIP, RADAR_CHIP])
    rejected_decision, scored_decision = recognizers["sar"].classify([two_band_chip, RADAR_CHIP])
    assert (rejected_decision.outcome, scored_decision.level > 0) == ("invalid", True)
    assert rejected_decision.detail == UNSCORED_OUTCOME_BY_CODE[ResultCode.TWO_BANDS][2]
    with pytest.raises(ChipnodeError, match=re.escape(str(two_band_chip.shape))):
        recognizers["sar"].classify(two_band_chip)
    with pytest.raises(ChipnodeError, match="third"):
        clean_chips([two_band_chip, two_band_chip, RADAR_CHIP], ["first", "second", "third"], "sar", "linear")


@given(
    arrays.arrays(st.sampled_from(["u1", "u2", "f4"]), arrays.array_shapes(min_dims=2, max_dims=2, max_side=14)),
    st.integers(0, 3),
    st.integers(-14, 14),
    st.builds(ChipFormat, bands=st.just(1), scale=st.sampled_from(["linear", "power", "db"])),
)
def test_batch_clean_passes_only_finite_non_constant_chips(chip, padding, diagonal, chip_format):
    batch = Batch([np.pad(np.tril(chip, diagonal), padding)[None]])
    error_codes = batch.clean(chip_format)
    [[result]] = batch.stacks
    assert error_codes or (np.isfinite(result).all() and result.min() < result.max())
