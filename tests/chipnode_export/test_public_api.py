"""`chipnode_export.train` and `evaluate`, which take the same arguments as the commands."""

import json

import pytest

from chipnode import ChipnodeError, Recognizer
from chipnode.cli.commands.evaluate import evaluate as run_evaluate_command
from chipnode_export import evaluate, train

RECIPE = """modality = "sar"
views.middle = { kind = "crop", size = 32 }
levels = [{ name = "only", kind = "pca-svm", view = "middle", settings = { components = 8 } }]
"""


def test_train_and_evaluate_match_command_output(tmp_path, radar_directory, capsys):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    path = tmp_path / "new" / "model.chipnode"
    bundle = train(str(radar_directory), recipe=tmp_path / "recipe.toml", accept=0.8, out=str(path))
    assert Recognizer.load(path).bundle.id == bundle.id
    assert bundle.manifest.training["limits"]["accept"] == 0.8

    result = evaluate(str(path), str(radar_directory), unknown=str(radar_directory / "tank"), looks=2)
    assert (result.chips.chip_count, result.chips.unknown_chip_count, result.tracks.observation_count) == (90, 30, 2)
    run_evaluate_command(path, radar_directory, unknown=(radar_directory / "tank",), looks=2, json=True)
    assert json.loads(capsys.readouterr().out) == result.to_dict()


@pytest.mark.parametrize("arguments", [{"max_wrong": 5}, {"scale": "loud"}], ids=str)
def test_train_rejects_invalid_argument_by_name(radar_directory, arguments):
    with pytest.raises(ChipnodeError, match=min(arguments)):
        train(radar_directory, **arguments)
