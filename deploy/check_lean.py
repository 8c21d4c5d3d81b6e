"""Install chipnode without extras, from a built wheel and from the clone's git URL, and measure each install.

Usage: python deploy/check_lean.py BUNDLE DATA. The git URL installs the last commit, not the working tree.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from chipnode import Publisher, Subscriber
from chipnode.deployment.kit.wheels import build_wheel
from chipnode.files.datasets import list_chips, read_chips
from chipnode.imaging.arrays import ImageArray
from chipnode.utils.child_process import ChildNode

PROJECT_ROOT = Path(__file__).resolve().parents[1]
RUN_COUNT = 5


def measure_help_time(command: Path) -> float:
    """Return the wall time of `command --help`, in seconds."""
    started_at = time.monotonic()
    subprocess.run([command, "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started_at


def measure_node(command: Path, bundle: Path, chips: list[ImageArray]) -> tuple[float, float]:
    """Serve `chips`, and return the seconds from node start to the first decision and the peak resident MB."""
    started_at = time.monotonic()
    with (
        ChildNode(bundle, program=[command]) as node,
        Publisher(node.listen) as publisher,
        Subscriber(node.publish) as subscriber,
    ):
        decisions = iter(subscriber.wait_for_nodes())
        publisher.send(chips[0])
        next(decisions)
        first_decision_s = time.monotonic() - started_at
        for chip in chips:
            publisher.send(chip)
        for _ in chips:
            next(decisions)
        status = Path(f"/proc/{node.popen.pid}/status").read_text()
    return first_decision_s, int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def measure_install(name: str, requirement: str, bundle: Path, chips: list[ImageArray]) -> None:
    """Install `requirement` in a new virtual environment in the directory `name`, and print its measurements."""
    venv.create(venv_directory := Path(name).resolve(), symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", venv_directory / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", requirement], check=True)
    for library in ("matplotlib", "scipy", "sklearn"):
        assert not any(venv_directory.glob(f"lib/*/site-packages/{library}")), f"{library} is installed"
    size_mb = sum(path.lstat().st_size for path in venv_directory.rglob("*")) / 1e6
    command = venv_directory / "bin/chipnode"
    first_decision_times_s, peaks_mb = zip(
        *(measure_node(command, bundle, chips) for _ in range(RUN_COUNT)), strict=True
    )
    print(
        f"{name}: {size_mb:.0f} MB installed; --help in "
        f"{statistics.median(measure_help_time(command) for _ in range(RUN_COUNT)):.2f} s; "
        f"first decision in {statistics.median(first_decision_times_s):.2f} s; at most {max(peaks_mb):.0f} MB resident"
    )


def main(bundle: str, data: str) -> None:
    """Measure both installs with the bundle file `bundle` and the chips in `data`."""
    bundle_path = Path(bundle).resolve()
    chips = read_chips(list_chips(data))
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        measure_install("wheel", str(build_wheel(PROJECT_ROOT, Path(temporary_directory))), bundle_path, chips)
        measure_install("git", f"git+{PROJECT_ROOT.as_uri()}", bundle_path, chips)


if __name__ == "__main__":
    main(*sys.argv[1:])
