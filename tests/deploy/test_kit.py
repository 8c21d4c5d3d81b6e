import re
import shutil
import tomllib
import zipfile
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from chipnode import ChipnodeError
from chipnode.cli.commands.kit import kit as kit_command
from chipnode.deployment.kit.wheels import download_wheels, find_unmet_requirements
from tests.harness import PROJECT_ROOT


def test_kit_contains_bundle_config_checksums_and_installer(kit, sar_bundle):
    listed_files = {line[66:] for line in (kit / "SHA256SUMS").read_text().splitlines()}
    files = {str(path.relative_to(kit)) for path in kit.rglob("*") if path.is_file()}
    assert listed_files == files - {"SHA256SUMS"}
    assert {
        "install.sh",
        "chipnode@.service",
        "chipnode-.service.d/10-common.conf",
        "settings/east.toml",
    } < listed_files
    assert (kit / "bundles/sar.chipnode").read_bytes() == sar_bundle.read_bytes()
    assert tomllib.loads((kit / "settings/east.toml").read_text())["bundles"] == ["bundles/sar.chipnode"]
    assert {path.name for path in kit.parent.iterdir()} == {"east.toml", kit.name, f"{kit.name}.tar.gz"}


def test_kit_preserves_private_config_permissions(kit):
    for path in kit / "settings/east.toml", kit.with_suffix(".tar.gz"):
        assert path.stat().st_mode & 0o077 == 0


def test_kit_contains_pinned_versions(kit):
    wheels = [parse_wheel_filename(path.name) for path in kit.glob("wheels/*.whl")]
    kit_pins = {f"{name}=={version}" for name, version, *_ in wheels if name not in ("chipnode", "pip")}
    assert kit_pins <= set((PROJECT_ROOT / "constraints.txt").read_text().split())
    assert any(pin.startswith("paho-mqtt") for pin in kit_pins)


def test_constraints_pin_every_dependency_within_range():
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values()))
    pins = re.findall(r"(?m)^([\w-]+)==(\S+)", (PROJECT_ROOT / "constraints.txt").read_text())
    for requirement in (requirement for requirement in requirements if requirement.name != "chipnode"):
        versions = [version for name, version in pins if name == canonicalize_name(requirement.name)]
        assert versions and all(version in requirement.specifier for version in versions), (
            f"{requirement}: run `make constraints`"
        )


def test_find_unmet_requirements_evaluates_markers_for_target(tmp_path):
    requirements = [
        "Has.It",
        'old>=2; python_version < "3.15"',
        'arm; platform_machine == "aarch64"',
        'x; extra == "y"',
    ]
    for name, lines in ("top", requirements), ("has_it", []):
        with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-1.dist-info/METADATA", "".join(f"Requires-Dist: {line}\n" for line in lines))
    assert find_unmet_requirements(tmp_path, {"python_version": "3.14", "platform_machine": "aarch64"}) == [
        "old>=2",
        "arm",
    ]
    assert find_unmet_requirements(tmp_path, {"python_version": "3.15", "platform_machine": "x86_64"}) == []


@pytest.mark.parametrize(
    ("extra_bundles", "options", "expected"),
    [
        ([], {"python": ["3.13"]}, "--python '3.13'"),
        ([], {"source": Path()}, "--source"),
        ([], {"out": Path("nowhere/kit.tar.gz")}, "--out nowhere/kit.tar.gz"),
        ([PROJECT_ROOT / "README.md"], {}, "README.md"),
        ([Path("sar.chipnode")], {}, "'sar.chipnode'"),
        ([], {"settings": [Path("two words.toml")]}, "--settings two words.toml"),
        ([], {"settings": [Path("typo.toml")]}, "`budgit`"),
        ([], {"settings": [Path("alerts.toml")]}, "`budget_ms`"),
        ([], {"settings": [Path("detect.toml")]}, "detect-NAME.toml"),
        ([], {"settings": [Path("elsewhere.toml")]}, "['bundles/sar.chipnode']"),
        (
            [PROJECT_ROOT / "tests/stored/bundle-v1.chipnode"],
            {"settings": [PROJECT_ROOT / "deploy/detect-gate.toml"]},
            "`model`",
        ),
    ],
)
def test_kit_rejects_invalid_arguments_without_leaving_files(
    sar_bundle, tmp_path, monkeypatch, extra_bundles, options, expected
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(sar_bundle, tmp_path)
    Path("two words.toml").touch()
    Path("alerts.toml").write_text("budget_ms = 5")
    Path("typo.toml").write_text("budgit = 5")
    Path("elsewhere.toml").write_text('bundles = ["sar.chipnode"]')
    initial_paths = set(tmp_path.iterdir())
    with pytest.raises(ChipnodeError, match=re.escape(expected)):
        kit_command([sar_bundle, *extra_bundles], arch="aarch64", **options)
    assert set(tmp_path.iterdir()) == initial_paths


def write_wheel(directory, name, tag, *requirements):
    path = directory / f"{name}-1-{tag}.whl"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1", "Provides-Extra: mqtt"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}-1.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr(f"{name}-1.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
    return path


def test_download_wheels_names_the_package_without_a_wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    write_wheel(tmp_path, "pip", "py3-none-any")
    write_wheel(tmp_path, "native", "cp314-cp314-manylinux_2_28_x86_64")
    wheel = write_wheel(tmp_path, "application", "py3-none-any", "native>=1")
    constraints = tmp_path / "constraints.txt"
    constraints.write_text("native==1")
    download_wheels(wheel, "x86_64", "3.14", constraints)
    with pytest.raises(ChipnodeError, match=r"Python 3\.15 on x86_64: no wheel of native "):
        download_wheels(wheel, "x86_64", "3.15", constraints)
