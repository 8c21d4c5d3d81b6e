"""Tests of the kit's installer, run offline against a fake host."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from chipnode.cli.app import get_command_arguments
from chipnode.cli.config import read_settings
from chipnode.deployment.kit.services import ServiceConfig, get_command_name
from chipnode.recognition.bundle import Bundle
from tests.deploy.fake_host import FakeHost, copy_kit_with_changes
from tests.harness import EPHEMERAL_ENDPOINT, PROJECT_ROOT

UNIT = "chipnode@east.service"
AUXILIARY_UNITS = {
    "alerts": "chipnode-alerts",
    "console": "chipnode-console",
    "detect-gate": "chipnode-detect@gate",
    "fuse": "chipnode-fuse",
}


@pytest.fixture
def host(tmp_path, installed_host):
    """A copy of `installed_host`. Release files are hard links, so tests must replace them, not edit them."""
    root = tmp_path / "host"
    shutil.copytree(installed_host.root, root, symlinks=True, copy_function=copy_host_file)
    return FakeHost(root)


def copy_host_file(source, target):
    return os.link(source, target) if "/releases/" in source else shutil.copy2(source, target)


def format_serving_line(bundle):
    return f"serving sar (sar, {Bundle.load(bundle).id})"


def render_example_config(name, directory):
    """Return deploy/`name`.toml as a kit would contain it, with addresses private to the test."""
    path = PROJECT_ROOT / "deploy" / f"{name}.toml"
    ServiceConfig(path, read_settings(path, get_command_arguments(get_command_name(path)))).write(
        directory, [Path("sar.chipnode")]
    )
    text = (directory / path.name).read_text().replace("tcp://127.0.0.1:", f"ipc://@{os.getpid()}-")
    return text.replace(":8080", ":0").replace("rtsp://camera.example/stream", EPHEMERAL_ENDPOINT).encode()


def snapshot_host_files(host):
    files = [
        *host.config_directory.glob("*.toml"),
        *(host.config_directory / "keys").rglob("*.key*"),
        *host.root.glob("var/**/*.mcap"),
    ]
    return {path: (path.read_bytes(), path.stat().st_mode) for path in files}


def assert_install_fails(host, kit, expected):
    initial_state = host.current_release.resolve(), snapshot_host_files(host)
    result = host.install(kit)
    assert result.returncode == 1
    assert expected in result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert (host.current_release.resolve(), snapshot_host_files(host)) == initial_state
    assert list(host.releases_directory.iterdir()) == [host.current_release.resolve()]
    load_script = "import sys, chipnode; chipnode.Recognizer.load(sys.argv[1])"
    subprocess.run(
        [host.current_release / "bin/python", "-I", "-c", load_script, host.config_directory / "bundles/sar.chipnode"],
        check=True,
    )


def test_install_starts_service_and_generates_private_keys(installed_host, sar_bundle):
    log = (installed_host.root / "first-install.log").read_text().splitlines()
    assert log[-2:] == [f"enable --now {UNIT}", format_serving_line(sar_bundle)]
    assert "# This comment must be preserved." in (installed_host.config_directory / "east.toml").read_text()
    assert (installed_host.config_directory / "keys/server.key_secret").stat().st_mode & 0o077 == 0


def test_upgrade_adds_bundles_and_services_and_preserves_host_files(host, kit, hpsmcf_bundle, tmp_path):
    with (host.config_directory / "east.toml").open("a") as settings:
        settings.write('keys = "keys"\n')
    (recording := host.root / "var/lib/chipnode/east/1.mcap").parent.mkdir(parents=True)
    recording.write_bytes(b"chips")
    (host.releases_directory / "obsolete").mkdir()
    previous_release = host.current_release.resolve()
    initial_state = snapshot_host_files(host)
    files = {"bundles/sar.chipnode": hpsmcf_bundle.read_bytes(), "settings/main.toml": b""}
    files |= {f"settings/{name}.toml": render_example_config(name, tmp_path) for name in AUXILIARY_UNITS}

    result = host.install(copy_kit_with_changes(kit, tmp_path / "kit", files))

    assert result.returncode == 0, result.stderr
    expected_starts = [line for unit in AUXILIARY_UNITS.values() for line in (f"enable --now {unit}.service", "ready")]
    assert host.pop_systemctl_log()[-10:] == [f"restart {UNIT}", format_serving_line(hpsmcf_bundle), *expected_starts]
    added_files = dict(snapshot_host_files(host).items() - initial_state.items())
    assert snapshot_host_files(host) == initial_state | added_files
    assert {path.stem: mode & 0o777 for path, (_, mode) in added_files.items()} == dict.fromkeys(AUXILIARY_UNITS, 0o640)
    assert (
        set(host.releases_directory.iterdir())
        == {previous_release, host.current_release.resolve()}
        != {previous_release}
    )


def test_upgrade_rolls_back_if_service_fails(host, kit, sar_bundle, tmp_path):
    unit = (kit / "chipnode@.service").read_bytes()
    broken_kit = copy_kit_with_changes(
        kit, tmp_path / "kit", {"chipnode@.service": unit.replace(b"--config", b"--gone")}
    )
    assert_install_fails(host, broken_kit, f"journalctl -u {UNIT}")
    assert host.pop_systemctl_log()[-5:] == [
        f"restart {UNIT}",
        "failed",
        "daemon-reload",
        f"restart {UNIT}",
        format_serving_line(sar_bundle),
    ]
    assert (host.root / "etc/systemd/system/chipnode@.service").read_bytes() == unit


def test_upgrade_aborts_on_unloadable_bundle(host, kit, tmp_path):
    broken_kit = copy_kit_with_changes(kit, tmp_path / "kit", {"bundles/sar.chipnode": b"PK truncated"})
    assert_install_fails(host, broken_kit, "bundles/sar.chipnode")
    assert host.pop_systemctl_log() == []


def test_upgrade_aborts_on_missing_wheel(host, kit, tmp_path):
    wheel = next(kit.glob("wheels/cyclopts-*")).relative_to(kit)
    assert_install_fails(host, copy_kit_with_changes(kit, tmp_path / "kit", {wheel: None}), "cyclopts")


@pytest.mark.parametrize(
    ("files", "update_checksums", "expected"),
    [
        ({"bundles/sar.chipnode": b"truncated"}, False, "bundles/sar.chipnode: FAILED"),
        ({"wheels/leftover-1-py3-none-any.whl": b""}, False, "SHA256SUMS"),
        ({"SHA256SUMS": None}, False, "`chipnode kit`"),
        ({"target": b"riscv64 3.14\n"}, True, "riscv64"),
        ({"target": f"{platform.machine()} 3.99\n".encode()}, True, "Python 3.99"),
    ],
)
def test_install_rejects_invalid_kit_before_writing(kit, tmp_path, files, update_checksums, expected):
    host = FakeHost(tmp_path / "host")
    result = host.install(copy_kit_with_changes(kit, tmp_path / "kit", files, update_checksums))
    assert result.returncode == 1
    assert expected in result.stderr
    assert [path.name for path in host.root.iterdir()] == ["run"]
