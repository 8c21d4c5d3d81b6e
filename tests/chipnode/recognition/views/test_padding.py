"""Views of differently sized chips in one padded stack."""

import numpy as np
import pytest

from chipnode.recognition.views.radar import Target


@pytest.mark.parametrize("view", [Target(), Target(20, 1), Target(48, 3)], ids=str)
@pytest.mark.parametrize("bands", [(), (2,)], ids=str)
def test_target_compute_batch_matches_unpadded_views(view, bands):
    rng = np.random.default_rng(0)
    stacks = []
    for index in range(60):
        stack = rng.integers(0, 60, (1 + index % 3, *rng.integers(9, 200, 2), *bands), np.uint8)
        # A target at the bottom or right edge lies next to the padding.
        top, left = (rng.choice([side - 5, rng.integers(side)]) for side in stack.shape[1:3])
        stack[:, top : top + 12, left : left + 12] += 150
        stacks.append(stack.astype(np.float32) if index % 4 else stack)
    np.testing.assert_allclose(view.compute_batch(stacks), np.concatenate([view(stack) for stack in stacks]), atol=1e-3)


@pytest.mark.parametrize("bands", [(), (2,)], ids=str)
def test_target_compute_batch_of_one_chip_shape_matches_single_stack(bands):
    chips = np.random.default_rng(0).integers(0, 255, (6, 70, 45, *bands), np.uint8)
    assert np.array_equal(Target().compute_batch([chips[:1], chips[1:4], chips[4:]]), Target()(chips))
