"""Every installation method uses the interpreter in .python-version."""

import shutil
import subprocess
import tomllib

from tests.harness import PROJECT_ROOT, require_tool

PYTHON_VERSION = (PROJECT_ROOT / ".python-version").read_text().strip()


def test_python_version_matches_package_image_and_readme():
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f">={PYTHON_VERSION}"
    assert f"FROM python:{PYTHON_VERSION}-" in (PROJECT_ROOT / "deploy/Dockerfile").read_text()
    assert f"python{PYTHON_VERSION} -m venv" in (PROJECT_ROOT / "README.md").read_text()


def test_make_explains_how_to_install_a_missing_interpreter(tmp_path):
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(PROJECT_ROOT / name, tmp_path)
    command = [require_tool(shutil.which("make"), "make"), "demo", "PYTHON=false"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode != 0
    assert f"uv python install {PYTHON_VERSION}" in result.stderr
    assert not (tmp_path / ".venv").exists()
