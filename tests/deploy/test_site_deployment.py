"""Site files in the kit and in compose."""

import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from chipnode.cli.commands.kit import _read_service_config
from chipnode.utils.errors import ChipnodeError
from tests.harness import PROJECT_ROOT

EXAMPLE_SITE = PROJECT_ROOT / "deploy/site.toml"


def test_kit_adds_its_bundles_to_serve_table(tmp_path):
    _read_service_config(EXAMPLE_SITE).write(tmp_path, [Path("sky.chipnode")])
    expected = tomllib.loads(EXAMPLE_SITE.read_text()) | {"serve": {"bundles": ["bundles/sky.chipnode"]}}
    assert tomllib.loads((tmp_path / "site.toml").read_text()) == expected


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('[serve]\nbundles = ["sky.chipnode"]', "bundles"),
        ('[serve]\n[detect.gate]\nmodel = "other.chipnode"', "model"),
        ("[serve]\n[alerts]\nbudget_ms = 5", "budget_ms"),
    ],
)
def test_kit_rejects_invalid_site(tmp_path, text, key):
    (tmp_path / "yard.toml").write_text(text)
    (tmp_path / "settings").mkdir()
    with pytest.raises(ChipnodeError, match=f"`{key}`"):
        _read_service_config(tmp_path / "yard.toml").write(tmp_path / "settings", [Path("sky.chipnode")])


@pytest.mark.parametrize(
    ("text", "expected_unit"),
    [(EXAMPLE_SITE.read_text(), "chipnode-site@site.service"), ("# [serve]\nthreads = 2", "chipnode@site.service")],
    ids=["site", "node"],
)
def test_installer_selects_unit_by_serve_table(tmp_path, text, expected_unit):
    (tmp_path / "site.toml").write_text(text)
    script = (PROJECT_ROOT / "deploy/install.sh").read_text().replace('\nmain "$@"', "\nget_unit_name site.toml")
    assert subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True).strip() == expected_unit


def test_compose_site_has_writable_socket_and_state_directories():
    service = yaml.safe_load((PROJECT_ROOT / "deploy/compose.site.yaml").read_text())["services"]["site"]
    assert service["command"] == ["run", f"{service['volumes'][0]['target']}/site.toml"]
    assert "/tmp" in service["tmpfs"]
    assert f"events:{service['environment']['XDG_STATE_HOME']}" in service["volumes"]
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
