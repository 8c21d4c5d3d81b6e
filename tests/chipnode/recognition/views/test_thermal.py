import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from chipnode.recognition.views.thermal import bad_pixels
from chipnode.recognition.views.thermal.segmentation import segment_target
from chipnode.recognition.views.thermal.shape import DESCRIPTOR_SLICE, Portrait, Profile

ROWS, COLUMNS = np.mgrid[:90, :140]
SHIP = np.zeros(ROWS.shape, np.uint8)
SHIP[52:62, 20:120] = SHIP[38:52, 30:60] = SHIP[26:38, 40:46] = 1

BACKGROUNDS = {
    "plain": 0 * ROWS,
    "mild sky": 0.6 * (ROWS < 45),
    "cold sky": -0.6 * (ROWS < 45),
    "sky hotter than the ship": 1.8 * (ROWS < 45),
    "tilted horizon": 0.5 * (ROWS < 40 + 0.08 * COLUMNS),
    "strip of hot sky": 1.0 * (ROWS < 8),
    "line of glint": 1.0 * (abs(ROWS - 44) < 2),
    "shading": 0.5 * COLUMNS / 140,
    "another ship at the border": 1.0 * ((abs(ROWS - 55) < 5) & (COLUMNS > 132)),
}

parametrize_views = pytest.mark.parametrize("view", [Portrait(), Profile()], ids=["portrait", "profile"])


def render_scene(ship=SHIP, background=0.0):
    noise = np.random.default_rng(0).normal(0, 4, ship.shape)
    return (7900 + 300 * np.where(ship, 1, background) + noise).astype(np.uint16)


def compute_iou(silhouette, expected_mask):
    return (silhouette & expected_mask).sum() / (silhouette | expected_mask).sum()


def compute_relative_error(first, second):
    return np.linalg.norm(first - second) / np.linalg.norm(first)


def test_segment_target_rarely_finds_noise_salient():
    rng = np.random.default_rng(0)

    def count_salient(chips):
        return sum(bool(target and target.is_salient) for target in map(segment_target, chips))

    assert count_salient((rng.random((300, 128, 128)) < 0.05).astype(np.uint8)) == 0
    noise_chips = rng.standard_normal((300, 32, 32), np.float32)
    assert count_salient(cv2.GaussianBlur(chip, (0, 0), 3) for chip in noise_chips) <= 5


def test_segment_target_finds_truncated_ship_salient():
    assert segment_target(render_scene()[:, 35:]).is_salient


@pytest.mark.parametrize("black_hot", [False, True])
@pytest.mark.parametrize("background", BACKGROUNDS)
def test_segment_target_excludes_background(background, black_hot):
    chip = render_scene(background=BACKGROUNDS[background])
    target = segment_target(16383 - chip if black_hot else chip)
    assert compute_iou(target.silhouette, SHIP) > 0.97
    assert target.is_salient


@pytest.mark.parametrize("background", [name for name in BACKGROUNDS if "border" not in name])
def test_segment_target_finds_nothing_salient_in_empty_scene(background):
    target = segment_target(render_scene(0 * SHIP, BACKGROUNDS[background]))
    assert target is None or not target.is_salient


def test_segment_target_allows_object_touching_all_sides():
    disc = cv2.circle(np.zeros((61, 61), np.uint8), (30, 30), 31, 1, cv2.FILLED)
    assert compute_iou(segment_target(render_scene(disc)).silhouette, disc) > 0.97


def test_segment_target_bridges_occluding_post():
    assert compute_iou(segment_target(render_scene(SHIP * (abs(COLUMNS - 75) > 3))).silhouette, SHIP) > 0.97


@parametrize_views
@pytest.mark.parametrize(
    "transform",
    [lambda chip: 16383 - chip, lambda chip: chip + 50_000, lambda chip: (chip * 0.04 - 20).astype(np.float32)],
    ids=["black-hot", "offset", "kelvin"],
)
def test_segmented_view_is_invariant_to_polarity_offset_and_gain(view, transform):
    chip = render_scene(background=BACKGROUNDS["mild sky"])[None]
    assert compute_relative_error(view(chip), view(transform(chip))) < 1e-3


@parametrize_views
def test_segmented_view_tolerates_bad_pixels(view):
    chip = render_scene()
    corrupted = chip.copy()
    corrupted[0, 0] = corrupted[55, 80] = corrupted[70, 9] = 0
    corrupted[:2, 50:52] = corrupted[51, 90] = corrupted[20:22, 100:102] = 65535
    assert compute_relative_error(view(chip[None]), view(corrupted[None])) < 0.02


@parametrize_views
def test_segmented_view_tolerates_translation_and_scale(view):
    enlarged_ship = cv2.resize(np.pad(SHIP, ((0, 30), (40, 0))), None, fx=5, fy=5, interpolation=cv2.INTER_NEAREST)
    assert compute_relative_error(view(render_scene()[None]), view(render_scene(enlarged_ship)[None])) < 0.1


def test_portrait_mirror_views_matches_flipped_chip():
    original_view = Portrait()(render_scene()[None])
    flipped_view = Portrait()(render_scene()[None, :, ::-1])
    assert compute_relative_error(Portrait().mirror_views(original_view), flipped_view) < 0.01
    assert compute_relative_error(original_view, flipped_view) > 0.5


def test_profile_measures_column_heights():
    profile = Profile()(render_scene()[None])[0, DESCRIPTOR_SLICE]
    assert profile.shape == (640,)
    # Bow, deckhouse and mast, in pixels.
    np.testing.assert_allclose(
        np.multiply([*profile[[500, 220]], profile.max()], SHIP.sum() ** 0.5), [10, 24, 36], atol=1
    )


def test_profile_is_invariant_to_rotation_and_flip():
    rotated_ship = cv2.warpAffine(SHIP, cv2.getRotationMatrix2D((70, 50), 15, 1), (140, 90))
    assert (
        compute_relative_error(Profile()(render_scene()[None]), Profile()(render_scene(rotated_ship)[None, :, ::-1]))
        < 0.1
    )


def test_segment_target_threshold_overrides_otsu():
    hull = SHIP * (ROWS >= 52)
    chip = render_scene(hull, 0.6 * SHIP)
    assert compute_iou(segment_target(chip, 0.3).silhouette, SHIP) > 0.97
    assert compute_iou(segment_target(chip, 0.9).silhouette, hull) > 0.97
    assert compute_relative_error(Profile(threshold=0.3)(chip[None]), Profile(threshold=0.9)(chip[None])) > 0.3


@parametrize_views
@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(
    st.sampled_from(["uint8", "uint16", "float32"]).flatmap(
        lambda dtype: arrays(
            dtype,
            array_shapes(min_dims=2, max_dims=2, max_side=12),
            elements={"allow_nan": False, "allow_infinity": False},
        )
    ),
    st.sampled_from([(1, 1), (3, 3), (1, 90), (90, 1)]),
)
def test_segmented_view_is_finite_for_finite_chip(view, cells, zoom):
    chip = cells.repeat(zoom[0], axis=0).repeat(zoom[1], axis=1)
    chip.flags.writeable = False
    output = view(chip[None])
    assert output.shape == (1, sum(view.part_lengths.values()))
    assert np.isfinite(output).all()


def test_segment_target_ignores_jpeg_artifacts():
    skies = np.random.default_rng(0).normal(100, 2, (100, 20, 20)).astype(np.uint8)
    compressed = [cv2.imdecode(cv2.imencode(".jpg", sky, [cv2.IMWRITE_JPEG_QUALITY, 60])[1], 0) for sky in skies]
    assert not any(target and target.is_salient for target in map(segment_target, compressed))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_repair_bad_pixels_in_strips_matches_whole_image(monkeypatch, dtype):
    rng = np.random.default_rng(0)
    chip = np.where(rng.random((50, 40)) < 0.03, 250, rng.uniform(30, 50, (50, 40))).astype(dtype)
    [(expected_chip, expected_fraction)] = bad_pixels.repair_bad_pixels([chip])
    monkeypatch.setattr(bad_pixels, "_STRIP_PIXELS", 7 * 40)
    [(repaired, fraction)] = bad_pixels.repair_bad_pixels([chip])
    assert fraction == expected_fraction > 0
    assert np.array_equal(repaired, expected_chip)


def test_repair_bad_pixels_replaces_only_bad_pixels_of_mixed_chips():
    rng = np.random.default_rng(0)
    scenes = [
        (np.indices(rng.integers(12, 40, 2))[0] // 4 + 20).astype(dtype)
        for dtype in (np.uint8, np.uint8, np.uint8, np.uint16, np.uint16, np.float32, np.uint8)
    ]
    chips = [scene.copy() for scene in scenes]
    bad_counts = [0, 1, 2, 2, 0, 1, 1]
    for chip, bad_count in zip(chips, bad_counts, strict=True):
        chip[5, 5 : 5 + bad_count] = 250
    results = bad_pixels.repair_bad_pixels(chips)
    for (repaired, fraction), scene, bad_count in zip(results, scenes, bad_counts, strict=True):
        assert fraction == bad_count / scene.size
        np.testing.assert_allclose(repaired, scene, atol=1)
