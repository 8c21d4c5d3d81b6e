import cv2
import numpy as np
import pytest

from chipnode import Recognizer
from chipnode.utils.errors import ChipnodeError
from chipnode_export.dataset import ChipDataset
from chipnode_export.evaluation.explanation import draw_explanation, save_explanation
from chipnode_export.simulation import radar, thermal
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recipe import load_recipe

FRIGATE = thermal.simulate_chips("frigate", 1, seed=1)[0]


def train_on_ships(recipe, classes):
    chips = np.concatenate([thermal.simulate_chips(label, 5) for label in classes])
    return Recognizer(train_bundle(ChipDataset(chips, np.repeat(classes, 5)), load_recipe(recipe)))


def draw_panels(recognizer, chip):
    return {axes.get_title(): axes for axes in draw_explanation(recognizer, chip, "").axes}


def read_bars(axes):
    return {
        tick_label.get_text(): bar.get_width()
        for tick_label, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)
    }


def test_explanation_shows_views_and_masses_before_and_after_fusion():
    recognizer = train_on_ships("svm-dtw", thermal.KNOWN_CLASSES)
    panels = draw_panels(recognizer, FRIGATE)
    assert {"Silhouette", "View of level 1 (svm)", "View of level 2 (dtw)", "Nearest prototype: frigate"} <= {*panels}
    [decision] = recognizer.classify([FRIGATE], masses=True)
    assert read_bars(panels["Masses after fusion"])["frigate"] == pytest.approx(decision.masses["frigate"])
    assert read_bars(panels["Masses of level 1, before fusion"])["frigate"] < decision.masses["frigate"]


def test_explanation_merges_minor_classes_into_one_bar():
    panels = draw_panels(train_on_ships("thermal", [*thermal.KNOWN_CLASSES, *"abcdef"]), FRIGATE)
    masses = read_bars(panels["Masses of level 1, before fusion"])
    assert next(iter(masses)) == "frigate"
    assert "(3 more)" in masses
    assert sum(masses.values()) == pytest.approx(1, abs=1e-4)
    assert "Nearest prototype: frigate" in panels


@pytest.mark.parametrize("bundle", ["sar_bundle", "hpsmcf_bundle"])
def test_explanation_has_row_per_level_that_ran(bundle, request):
    recognizer = Recognizer.load(request.getfixturevalue(bundle))
    chip = radar.simulate_chips(radar.UNKNOWN_CLASS, 1)[0]
    view_panels = [axes for title, axes in draw_panels(recognizer, chip).items() if title.startswith("View")]
    assert len(view_panels) == recognizer.classify([chip])[0].level > 1
    assert all(axes.images for axes in view_panels)


@pytest.mark.parametrize("label", radar.KNOWN_CLASSES)
def test_explanation_prototype_correlates_with_view(sar_bundle, label):
    panels = draw_panels(Recognizer.load(sar_bundle), radar.simulate_chips(label, 1, seed=9)[0])
    view, prototype = (
        panels[title].images[0].get_array() for title in ("View of level 1 (pixels)", f"Nearest prototype: {label}")
    )
    assert np.corrcoef(view.ravel(), prototype.ravel())[0, 1] > 0.8


@pytest.mark.filterwarnings("error::UserWarning")
def test_save_explanation_draws_names_literally(tmp_path):
    save_explanation(train_on_ships("thermal", [r"$\frac{$", "船\n"]), FRIGATE, tmp_path / "out", "$^$ \udcff" * 99)
    assert cv2.imread(str(tmp_path / "out")).std() > 10


@pytest.mark.parametrize("chip", [np.zeros((9, 9)), np.full((9, 9), np.nan), np.eye(2), np.dstack([FRIGATE] * 3)])
def test_save_explanation_accepts_degenerate_chips(thermal_bundle, chip, tmp_path):
    save_explanation(Recognizer.load(thermal_bundle), chip, tmp_path / "out.png", "odd")
    assert cv2.imread(str(tmp_path / "out.png")).std() > 10


def test_save_explanation_raises_for_unwritable_path(thermal_bundle, tmp_path):
    with pytest.raises(ChipnodeError, match=r"out\.png"):
        save_explanation(Recognizer.load(thermal_bundle), FRIGATE, tmp_path / "missing" / "out.png", "")
