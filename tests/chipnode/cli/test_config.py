import pytest

from chipnode.cli.app import get_command_arguments, make_app
from chipnode.cli.config import read_settings
from chipnode.utils.errors import ChipnodeError
from chipnode_export.training.recipe import load_recipe

NESTING_DEPTH = 5000


@pytest.mark.parametrize(
    "text",
    [
        f"a = {'[' * NESTING_DEPTH}{']' * NESTING_DEPTH}",
        f"a = {'{a = ' * NESTING_DEPTH}1{'}' * NESTING_DEPTH}",
        f"{'a.' * 900}a = 1",
    ],
    ids=["arrays", "inline tables", "dotted keys"],
)
def test_toml_readers_reject_deep_nesting(tmp_path, text):
    path = tmp_path / "deep.toml"
    path.write_text(text)
    with pytest.raises(ChipnodeError, match=r"deep\.toml"):
        read_settings(path, get_command_arguments("detect"))
    with pytest.raises(ChipnodeError, match=r"deep\.toml"):
        load_recipe(path)


def test_apply_config_resolves_paths_against_config_directory(tmp_path):
    (tmp_path / "7").mkdir()
    addresses = ["rtsp://127.0.0.1:9/one", "@tcp://127.0.0.1:9", "0", "/dev/video63"]
    path = tmp_path / "detect.toml"
    path.write_text(f"sources = {['clips/a.mp4', '7', *addresses]}\nmodel = '~old.chipnode'\ndraw = 'out'\nkeys = 'k'")
    _, bound_arguments, _ = make_app({"Streaming": {"detect": ""}}).parse_args(["detect", "--config", str(path)])
    options = bound_arguments.arguments
    assert options["sources"] == (str(tmp_path / "clips/a.mp4"), str(tmp_path / "7"), *addresses)
    assert options["model"] == tmp_path / "~old.chipnode"
    assert options["draw"] == tmp_path / "out"
    assert options["security"].keys == tmp_path / "k"
