"""Tests of the install without extras, as a kit creates it: from a built wheel, outside the checkout."""

import json
import subprocess

import pytest

from tests.harness import run_cli

LARGE_LIBRARIES = {"cv2", "numpy", "onnxruntime", "zmq"}


def test_lean_install_has_no_training_libraries(installed_host):
    packages = {path.name for path in installed_host.current_release.glob("lib/*/site-packages/*")}
    assert packages >= LARGE_LIBRARIES
    assert not packages & {"matplotlib", "onnx", "pip", "scipy", "skl2onnx", "sklearn"}


def test_lean_install_matches_full_install_decisions(installed_host, sar_bundle, radar_directory):
    def parse_decisions(result):
        decisions = map(json.loads, result.stdout.splitlines())
        return [(decision["outcome"], decision["best"], decision["level"]) for decision in decisions]

    arguments = "classify", sar_bundle, radar_directory, "--json"
    assert parse_decisions(installed_host.run_cli(*arguments)) == parse_decisions(run_cli(*arguments)) != []


@pytest.mark.parametrize("command", ["train", "evaluate", "demo"])
def test_training_command_names_missing_extra(installed_host, command):
    result = installed_host.run_cli(command)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert 'pip install ".[train]"' in result.stderr


def test_lean_install_imports_all_runtime_commands(installed_host):
    program = (
        "from importlib import import_module; from chipnode.cli.commands import COMMANDS as groups;"
        "groups.pop('Training');"
        "[import_module('chipnode.cli.commands.' + name) for group in groups.values() for name in group]"
    )
    subprocess.run([installed_host.current_release / "bin/python", "-I", "-c", program], check=True)


def test_help_imports_no_large_library(installed_host):
    command = [installed_host.current_release / "bin/python", "-I", "-X", "importtime", "-m", "chipnode", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "serve" in result.stdout
    assert "cyclopts" in imported
    assert not imported & LARGE_LIBRARIES
