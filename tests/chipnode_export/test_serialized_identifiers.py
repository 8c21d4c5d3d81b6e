"""The keys and names in recipes, bundles and JSON output. Released files and users' programs depend on each."""

import io
import json
from typing import get_args

import cv2
import msgspec
import numpy as np
import pytest

from chipnode.cli.commands.calibrate import calibrate
from chipnode.cli.commands.compare import compare
from chipnode.cli.commands.evaluate import evaluate
from chipnode.cli.commands.train import train
from chipnode.cli.options import LimitOptions
from chipnode.recognition.bundle import Bundle
from chipnode_export.levels import LEVEL_KINDS
from chipnode_export.levels.feature_ridge.level import FeatureName
from chipnode_export.simulation import radar
from chipnode_export.training.augmentation import Augmentation
from chipnode_export.training.recipe import LevelConfig, Recipe, RecipeChoice, RecipeOption

SVM_SETTINGS = "components c gamma familiarity"
LEVEL_SETTINGS = {
    "pixel-match": "components taper prototypes support",
    "texture-match": "components taper prototypes support",
    "likeness": "cues patterns components gamma ridges pooling size_weight gate_share balance",
    "convolutional": "width steps size",
    "estimator": "estimator familiarity",
    "onnx": "file output scale familiarity",
    "pca-svm": SVM_SETTINGS,
    "lda-svm": SVM_SETTINGS,
    "nmf-svm": f"{SVM_SETTINGS} updates",
    "profile-svm": "strategy kernel c gamma degree offset chips",
    "profile-dtw": "patterns band extended delta within",
}
RECIPE_KEYS = (
    "name modality policy scale max_wrong max_unknown accept unfamiliar_share steepness enough_chips mu copies views "
    "levels choices"
)
LEVEL_KEYS = "name kind view settings search copies exit_share optional"
METRIC_KEYS = "accuracy balanced_accuracy accepted precision rejected"
CLASS_KEYS = "chips accuracy accepted precision predicted_count"
EVALUATION_KEYS = f"chips unknown_chips trained_on {METRIC_KEYS} exits alone by_class"
RECIPE = """modality = "sar"
views.middle = { kind = "crop", size = 32 }
levels = [{ name = "only", kind = "pca-svm", view = "middle", settings = { components = 8, familiarity = true } }]
"""


def assert_keys(actual, expected):
    assert sorted(actual) == sorted(expected.split())


def list_serialized_fields(struct_type):
    return [field.encode_name for field in msgspec.inspect.type_info(struct_type).fields]


@pytest.fixture(scope="module")
def directory(tmp_path_factory, radar_directory):
    """A directory with `unknown` chips, and the bundles `trained` and `calibrated`."""
    directory = tmp_path_factory.mktemp("serialized")
    (directory / "recipe.toml").write_text(RECIPE)
    (directory / "unknown").mkdir()
    for index, chip in enumerate(radar.simulate_chips(radar.UNKNOWN_CLASS, 5)):
        cv2.imwrite(str(directory / f"unknown/{index}.png"), chip)
    limits = LimitOptions(unknown=(directory / "unknown",))
    train(radar_directory, out=directory / "trained", recipe=str(directory / "recipe.toml"), limits=limits)
    calibrate(directory / "trained", out=directory / "calibrated")
    return directory


@pytest.mark.parametrize(
    ("struct_type", "keys"),
    [
        (Recipe, RECIPE_KEYS),
        (LevelConfig, LEVEL_KEYS),
        (RecipeChoice, "name options default min_gain"),
        (RecipeOption, "views settings copies levels"),
    ],
)
def test_recipe_keys_are_stable(struct_type, keys):
    assert_keys(list_serialized_fields(struct_type), keys)


@pytest.mark.parametrize("kind", LEVEL_SETTINGS)
def test_level_settings_are_stable(kind):
    assert_keys(list_serialized_fields(LEVEL_KINDS[kind]), LEVEL_SETTINGS[kind])


def test_level_augmentation_and_feature_names_are_stable():
    assert LEVEL_KINDS.keys() == LEVEL_SETTINGS.keys()
    augmentations = "bent hidden tilted rotated cropped distant cloudy noisy mixed shifted turned mirrored"
    assert_keys(get_args(Augmentation), augmentations)
    assert_keys(get_args(FeatureName), "gradients halo texture scene grey outline")


@pytest.mark.parametrize("name", ["trained", "calibrated"])
def test_held_out_archive_keys_are_stable(directory, name):
    with np.load(io.BytesIO(Bundle.load(directory / name).attachments["held-out.npz"])) as archive:
        samples = " ".join(
            f"{key}.evidence {key}.labels {key}.groups {key}.tracks" for key in ("known", "left_out", "examples")
        )
        assert_keys(archive, f"gates trained_on calibrated_on {samples}")


@pytest.mark.parametrize("name", ["trained", "calibrated"])
def test_training_record_keys_are_stable(directory, name):
    record = Bundle.load(directory / name).manifest.training
    keys = "chipnode recipe settings choices chips unknown_chips limits cross_validation other_limits notes"
    assert_keys(record, f"{keys} missing_objects")
    assert_keys(record["recipe"], RECIPE_KEYS)
    assert_keys(record["recipe"]["levels"][0], LEVEL_KEYS)
    assert {"components", "familiarity"} <= record["settings"][0].keys() <= set(SVM_SETTINGS.split())
    assert_keys(record["limits"], "max_wrong max_unknown accept bound")
    assert_keys(record["other_limits"][0], "options accepted precision rejected")
    assert_keys(
        record["cross_validation"], f"{METRIC_KEYS} chips groups effective_size fresh exits alone by_class tracks"
    )
    assert_keys(record["cross_validation"]["by_class"]["tank"], CLASS_KEYS)
    assert_keys(record["cross_validation"]["tracks"], f"looks {METRIC_KEYS}")


def test_evaluate_json_keys_are_stable(directory, radar_directory, capsys):
    evaluate(directory / "trained", radar_directory, looks=2, json=True)
    output = json.loads(capsys.readouterr().out)
    assert_keys(output, f"{EVALUATION_KEYS} tracks")
    assert_keys(output["by_class"]["tank"], CLASS_KEYS)
    assert_keys(output["tracks"], f"looks {METRIC_KEYS}")


def test_compare_json_keys_are_stable(directory, radar_directory, capsys):
    compare(
        directory / "trained", directory / "calibrated", radar_directory, unknown=(directory / "unknown",), json=True
    )
    output = json.loads(capsys.readouterr().out)
    assert_keys(output, "old new verdict reason changes by_class")
    assert_keys(output["old"], EVALUATION_KEYS)
    assert_keys(output["new"], EVALUATION_KEYS)
    assert_keys(output["changes"], "score right_names wrong_names accuracy unknown_named")
    assert_keys(output["changes"]["score"], "change low high")
    assert_keys(output["by_class"]["tank"], "change low high")
