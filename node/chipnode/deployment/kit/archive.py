"""Assembly of the kit archive: wheels, bundles, config files, systemd units, checksums and the installer."""

import json
import logging
import re
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from chipnode.deployment.kit.services import ServiceConfig
from chipnode.deployment.kit.wheels import build_wheel, download_wheels
from chipnode.recognition.bundle import Bundle, compute_checksum
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)


def find_clone(source: Path | None) -> Path:
    """Find the chipnode clone to build a kit from.

    Args:
        source: The `--source` directory. If `None`, the clone that pip installed from (PEP 610) is tried, and then the
            current directory.

    Returns:
        The clone's absolute path.

    Raises:
        ChipnodeError: No candidate directory is a clone.
    """
    origin = urlsplit(json.loads(distribution("chipnode").read_text("direct_url.json") or "{}").get("url", ""))
    install_sources = [Path(url2pathname(origin.path))] if origin.scheme == "file" else []
    for directory in [source] if source else [*install_sources, Path.cwd()]:
        if (directory / "deploy/chipnode@.service").is_file():
            return directory.resolve()
    raise ChipnodeError(f"{source or Path.cwd()} is not a clone of chipnode; pass the path of one with --source")


def build_kit(
    output_path: Path,
    clone: Path,
    machine: str,
    python_versions: Sequence[str],
    bundles: Sequence[Path],
    services: Sequence[ServiceConfig],
) -> None:
    """Write a kit archive that unpacks to the directory `chipnode-MACHINE`. A failure leaves no files.

    Args:
        output_path: The `.tar.gz` file to write. It gets mode 600 if any config file is not world-readable.
        clone: The chipnode clone to build from.
        machine: The target architecture, as `uname -m` prints it.
        python_versions: The target Python versions, as MAJOR.MINOR.
        bundles: The bundle files to include.
        services: The config files to include.

    Raises:
        ChipnodeError: An argument is invalid, or pip cannot build or download a wheel.
    """
    for version in python_versions:
        if not re.fullmatch(r"3\.(1[4-9]|[2-9]\d)", version):
            raise ChipnodeError(f"unsupported --python {version!r}; pass 3.14 or later, as MAJOR.MINOR")
    if not output_path.parent.is_dir() or output_path.is_dir():
        raise ChipnodeError(f"cannot write --out {output_path}; pass a file path in an existing directory")
    with tempfile.TemporaryDirectory(dir=output_path.parent, prefix=".chipnode-kit-") as temporary_directory:
        directory = Path(temporary_directory).resolve() / f"chipnode-{machine}"
        _add_bundles(directory / "bundles", bundles)
        (directory / "settings").mkdir()
        for service in services:
            service.write(directory / "settings", bundles)
        log.info("building a wheel from %s", clone)
        wheel = build_wheel(clone, directory / "wheels")
        for version in python_versions:
            log.info("downloading the wheels for Python %s on %s", version, machine)
            download_wheels(wheel, machine, version, clone / "constraints.txt")
        for path in (clone / "deploy/install.sh", *clone.glob("deploy/chipnode*.service*")):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, directory / path.name)
        (directory / "target").write_text(f"{machine} {' '.join(python_versions)}\n")
        archive = _create_archive(directory)
        if any(_is_private(service.path.stat().st_mode) for service in services):
            archive.chmod(0o600)
        archive.replace(output_path)


def _add_bundles(directory: Path, bundles: Sequence[Path]) -> None:
    directory.mkdir(parents=True)
    for path in bundles:
        Bundle.load(path)
        if (directory / path.name).exists() or not path.name.isprintable() or "\\" in path.name:
            raise ChipnodeError(
                f"the bundle name {path.name!r} is duplicated or has special characters; rename the file"
            )
        shutil.copyfile(path, directory / path.name)


def _create_archive(directory: Path) -> Path:
    """Write SHA256SUMS in `directory`, archive it in its parent directory, and return the archive's path."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    checksum_lines = [
        f"{compute_checksum(path.read_bytes())}  {path.relative_to(directory).as_posix()}\n" for path in files
    ]
    (directory / "SHA256SUMS").write_bytes("".join(checksum_lines).encode())
    # Wheels and bundles are compressed already.
    with tarfile.open(path := directory.with_suffix(".tar.gz"), "w:gz", compresslevel=1) as archive:
        archive.add(directory, directory.name, filter=_normalize_tar_member)
    return path


def _normalize_tar_member(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Set `member` to root ownership and standard permissions, independent of the build user and umask."""
    member.uid = 0
    member.gid = 0
    member.uname = "root"
    member.gname = "root"
    if member.name.endswith(".toml") and _is_private(member.mode):
        member.mode = 0o600
    else:
        member.mode = 0o755 if member.isdir() or member.name.endswith("/install.sh") else 0o644
    return member


def _is_private(mode: int) -> bool:
    """Return `True` if `mode` is not world-readable. Such a config file may contain a password, so it stays private."""
    return not mode & stat.S_IROTH
