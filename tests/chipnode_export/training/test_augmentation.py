"""Augmented chips, as a level's view receives them."""

import numpy as np
import pytest

from chipnode.recognition.views.radar.crop import Crop
from chipnode.recognition.views.resize import Resize
from chipnode_export.simulation import thermal
from chipnode_export.training.augmentation import generate_augmented_views
from chipnode_export.training.cross_validation import compute_view

CHIP_AUGMENTATIONS = ["bent", "hidden", "tilted", "cropped", "distant", "cloudy", "noisy", "mixed"]


def compute_original_and_augmented_views(view, chips, augmentations):
    def compute_views(images):
        return compute_view(view, images, ["chip"] * len(images))

    originals = compute_views(chips)
    labels = np.zeros(len(chips), np.intp)
    return originals, [
        views for _, views in generate_augmented_views(augmentations, chips, view, originals, labels, compute_views)
    ]


@pytest.mark.parametrize("view", [Resize(size=32), Resize(size=32, white=255), Crop(size=96)], ids=str)
@pytest.mark.parametrize(("dtype", "gain"), [(np.uint8, 1), (np.uint16, 200), (np.float32, 0.01)])
def test_augment_keeps_intensity_scale_of_raw_pixel_views(view, dtype, gain):
    chips = list(thermal.simulate_chips("ferry", 8).astype(dtype) * gain)
    originals, augmented = compute_original_and_augmented_views(view, chips, CHIP_AUGMENTATIONS)
    for name, views in zip(CHIP_AUGMENTATIONS, augmented, strict=True):
        assert not np.array_equal(views, originals), name
        assert views.mean() == pytest.approx(originals.mean(), rel=0.25), name


def test_augment_keeps_resolution_of_large_chips_for_crop_view():
    chips = list(thermal.simulate_chips("ferry", 1, side=256))
    originals, [noisy] = compute_original_and_augmented_views(Crop(size=128), chips, ["noisy"])
    assert np.corrcoef(originals.ravel(), noisy.ravel())[0, 1] > 0.95
