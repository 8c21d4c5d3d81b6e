"""The `chipnode kit` command."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from chipnode.cli.app import get_command_arguments
from chipnode.cli.config import read_settings
from chipnode.cli.options import PathList, StringList
from chipnode.cli.site.tables import read_site_settings
from chipnode.deployment.kit.archive import build_kit, find_clone
from chipnode.deployment.kit.services import ServiceConfig, get_command_name

Arch = Literal["x86_64", "x86-64", "amd64", "aarch64", "arm64"]
_ARCH_ALIASES = {"x86-64": "x86_64", "amd64": "x86_64", "arm64": "aarch64"}


def kit(
    bundles: Annotated[list[Path], Parameter(required=True)],
    /,
    *,
    arch: Arch,
    out: Path | None = None,
    python: StringList = (),
    settings: PathList = (),
    source: Path | None = None,
) -> None:
    """Build an archive that installs a node as a systemd service on an offline Linux host.

    Args:
        bundles: Files from `chipnode train`.
        arch: The output of `uname -m` on the target host.
        out: The archive to write. Default: chipnode-ARCH.tar.gz.
        python: The target's Python version, such as 3.14. Default: the version running this command. Repeatable.
        settings: A --config file to install as a service. Its name selects the command: detect-NAME.toml, alerts.toml,
            fuse.toml, console.toml, or any other NAME.toml for a node. A file with a [serve] table is a site file,
            for `chipnode run`. Repeatable.
        source: A clone of chipnode. Default: the clone that this command was installed from.
    """
    machine = _ARCH_ALIASES.get(arch, arch)
    out = out or Path(f"chipnode-{machine}.tar.gz")
    python_versions = python or [f"{sys.version_info.major}.{sys.version_info.minor}"]
    clone = find_clone(source)
    config_paths = settings or [clone / "deploy/main.toml"]
    services = [_read_service_config(path) for path in config_paths]
    build_kit(out, clone, machine, python_versions, bundles, services)
    print(f"Wrote {out} ({out.stat().st_size / 1e6:.0f} MB) for {machine}, Python {' or '.join(python_versions)}.")
    print(f"On the target host, unpack it with `tar xf` and run: sudo chipnode-{machine}/install.sh")


def _read_service_config(path: Path) -> ServiceConfig:
    if (command := get_command_name(path)) != "run":
        return ServiceConfig(path, read_settings(path, get_command_arguments(command)))
    tables = read_site_settings(path).values()
    bundle_paths = {key: [value for table in tables for value in table.get(key, ())] for key in ("bundles", "model")}
    return ServiceConfig(path, {key: values for key, values in bundle_paths.items() if values})
