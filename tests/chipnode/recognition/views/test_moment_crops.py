"""The views that need no segmentation."""

import cv2
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from chipnode.recognition.views.radar import Overview
from chipnode.recognition.views.resize import Resize
from chipnode.recognition.views.thermal import Thumbnail
from chipnode_export.simulation import radar, thermal

SHIPS = thermal.simulate_chips("frigate", 4)


def compute_part(view, name, chips):
    return view.compute_batch([chip[None] for chip in chips])[:, view.part_slices[name]]


def make_disc(radius, side):
    return cv2.circle(np.full((side, side), 50, np.uint8), (side // 2,) * 2, radius, 200, -1)


@pytest.mark.parametrize("view", [Thumbnail(), Thumbnail(size=32, zoom=1.3, halo=False)])
def test_thumbnail_is_invariant_to_polarity_and_gain_and_mirrors_with_chip(view):
    transformed = 8000 - 3 * SHIPS[:, :, ::-1].astype(np.uint16)
    np.testing.assert_allclose(view(transformed), view.mirror_views(view(SHIPS)), atol=0.02)


@pytest.mark.parametrize("view", [Thumbnail(), Overview()])
def test_compute_batch_matches_individual_views(view):
    stacks = [SHIPS, SHIPS[:2, 10:70], np.eye(3, dtype=np.float32)[None], make_disc(40, 300)[None]]
    individual_views = [view(chip[None]) for stack in stacks for chip in stack]
    np.testing.assert_allclose(view.compute_batch(stacks), np.vstack(individual_views), atol=1e-5)


def test_thumbnail_size_measures_object():
    sizes = np.exp(compute_part(Thumbnail(), "size", [make_disc(10, 48), make_disc(10, 120), make_disc(30, 120)]))
    # A disc's radius of gyration, and the root of its area.
    np.testing.assert_allclose(sizes, np.outer([10, 10, 30], [0.5**0.5, np.pi**0.5]), rtol=0.15)


@pytest.mark.parametrize("side", [64, 100, 128, 300])
def test_thumbnail_ignores_hot_pixel_cluster(side):
    chip = cv2.resize(SHIPS[0], (side, side)).astype(np.uint16) + 7900
    corrupted = chip.copy()
    corrupted[11:13, 21:23] = 16_000
    np.testing.assert_allclose(*(compute_part(Thumbnail(), "scene", [image]) for image in (chip, corrupted)), atol=0.05)


def test_thumbnail_area_scales_with_zoom_and_size():
    views = Thumbnail(), Thumbnail(zoom=1.3), Thumbnail(size=48)
    default_area, zoomed_area, upsampled_area = (
        compute_part(view, "close-up", [make_disc(20, 96)]).sum() for view in views
    )
    assert (zoomed_area / default_area, upsampled_area / default_area) == pytest.approx((1.3**2, 4), rel=0.05)


def test_thumbnail_faint_border_affects_only_halo_crop():
    core = make_disc(8, 96)
    with_faint_border = np.maximum(core, cv2.circle(np.zeros_like(core), (48, 48), 20, 95, -1))
    close_up, halo = (
        (compute_part(Thumbnail(), name, [core, with_faint_border]) > 0.7).sum(axis=1) for name in ("close-up", "halo")
    )
    assert close_up[1] == pytest.approx(close_up[0], rel=0.15)
    assert halo[1] < halo[0] / 2


def test_structure_flag_separates_objects_from_noise():
    rng = np.random.default_rng(0)
    noise = [rng.normal(size=(side, side)).astype(np.float32) for side in (8, 20, 64, 300) for _ in range(25)]
    assert compute_part(Thumbnail(), "has structure", SHIPS).all()
    assert not compute_part(Thumbnail(), "has structure", noise).any()
    assert compute_part(Overview(), "has structure", radar.simulate_chips("tank", 9)).all()
    assert not compute_part(Overview(), "has structure", rng.rayleigh(size=(50, 96, 96)).astype(np.float32)).any()


@given(
    arrays(
        np.float32,
        st.tuples(st.just(1), st.integers(1, 30), st.integers(1, 110)),
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
    ),
    st.sampled_from([Thumbnail(), Overview()]),
)
def test_moment_crop_view_is_finite_for_finite_chip(stack, view):
    stack.flags.writeable = False
    output = view(stack)
    assert output.dtype == np.float32
    assert np.isfinite(output).all()


def test_resize_normalizes_each_channel():
    view = Resize(size=8, channels=3, mean=(0.1, 0.2, 0.3), deviation=(0.5, 0.25, 0.1))
    for chip in np.full((5, 30), 102, np.uint8), np.full((9, 9), 102 * 257, np.uint16), np.full((4, 4), 0.4, "f4"):
        output = view(chip[None])
        assert (output.shape, output.dtype) == ((1, 3, 8, 8), np.float32)
        np.testing.assert_allclose(output[0, :, 4, 4], [0.6, 0.8, 1.0], rtol=1e-5)


def test_resize_rejects_mismatched_mean_length():
    with pytest.raises(msgspec.ValidationError, match=r"`mean`.* 3 "):
        msgspec.convert({"kind": "resize", "channels": 3, "mean": [0.5, 0.5]}, Resize)
