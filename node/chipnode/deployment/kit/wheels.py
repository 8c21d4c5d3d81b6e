"""Building the chipnode wheel, and downloading its dependencies for a target host."""

import email
import re
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from chipnode.utils.errors import ChipnodeError

GLIBC_MINOR = 28
"""The minor version of the oldest supported glibc 2.x. onnxruntime has no wheels for older versions."""


def build_wheel(clone: Path, directory: Path) -> Path:
    """Build the chipnode wheel from `clone` into `directory`, and return its path.

    Raises:
        ChipnodeError: pip is missing or the build failed.
    """
    _run_pip(f"cannot build a wheel from {clone}", "wheel", "--no-deps", "--wheel-dir", directory, clone)
    return next(directory.glob("chipnode-*.whl"))


def download_wheels(wheel: Path, arch: str, python_version: str, constraints: Path) -> None:
    """Download pip and the Linux dependencies of `wheel`, with its `mqtt` extra, into the wheel's directory.

    Args:
        wheel: The chipnode wheel.
        arch: The target architecture, as `uname -m` prints it.
        python_version: The target Python version, as MAJOR.MINOR.
        constraints: The pip constraints file that pins the tested versions.

    Raises:
        ChipnodeError: pip is missing, or a wheel cannot be downloaded.
    """
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    options = ["--dest", str(wheel.parent), "--only-binary", ":all:", "--python-version", python_version]
    options += ["--implementation", "cp", *(f"--platform={name}_{arch}" for name in platforms)]
    environment = {
        "os_name": "posix",
        "platform_machine": arch,
        "platform_system": "Linux",
        "python_full_version": f"{python_version}.0",
        "python_version": python_version,
        "sys_platform": "linux",
    }
    # pip selects wheels for the target, but evaluates markers such as `sys_platform` for the build host.
    requirements = [f"{wheel}[mqtt]", "pip"]
    while requirements:
        error_prefix = f"cannot download the wheels for Python {python_version} on {arch}"
        _run_pip(error_prefix, "download", "--constraint", constraints, *options, *requirements)
        requirements = find_unmet_requirements(wheel.parent, environment)


def find_unmet_requirements(directory: Path, environment: dict[str, str]) -> list[str]:
    """Find the requirements of the wheels in `directory` that have no wheel there.

    Args:
        directory: The directory of downloaded wheels.
        environment: The target's PEP 508 marker values. Requirements whose markers are false are ignored.

    Returns:
        Requirement strings without markers, such as `numpy>=2`.
    """
    wheels = sorted(directory.glob("*.whl"))
    downloaded_names = {canonicalize_name(wheel.name.partition("-")[0]) for wheel in wheels}
    missing_requirements = [
        requirement
        for wheel in wheels
        for requirement in _read_requirements(wheel)
        if canonicalize_name(requirement.name) not in downloaded_names
    ]
    return [
        f"{requirement.name}{requirement.specifier}"
        for requirement in missing_requirements
        if not requirement.marker or requirement.marker.evaluate(environment)
    ]


def _read_requirements(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        (dist_info,) = [member for member in zipfile.Path(archive).iterdir() if member.name.endswith(".dist-info")]
        metadata = email.message_from_bytes((dist_info / "METADATA").read_bytes())
    return [Requirement(line) for line in metadata.get_all("Requires-Dist", [])]


def _run_pip(error_prefix: str, *arguments: str | Path) -> None:
    if find_spec("pip") is None:
        raise ChipnodeError("building a kit requires pip, which is not installed; run: python -m ensurepip")
    result = subprocess.run([sys.executable, "-m", "pip", *arguments], capture_output=True, text=True)
    if result.returncode:
        # For a pinned package with no wheel, pip's error line says only "ResolutionImpossible".
        if match := re.search(r"no matching distributions available.*:\n((?: +\S+\n)+)", result.stdout):
            raise ChipnodeError(
                f"{error_prefix}: no wheel of {', '.join(match[1].split())} was found; "
                "check --python and --arch, and pip's index access"
            )
        errors = [line for line in result.stderr.splitlines() if line.lower().startswith("error")]
        cause = (errors or [result.stderr])[-1][-300:]
        raise ChipnodeError(f"{error_prefix} (pip: {cause}); fix that error, and check pip's index access")
