import os
import platform
import subprocess
import sys

import pytest

from tests.deploy.fake_host import FakeHost
from tests.harness import PROJECT_ROOT, run_cli

CONFIG_TEMPLATE = """\
# This comment must be preserved.
listen = ["ipc://@chips-{0}"]
publish = "ipc://@decisions-{0}"
budget_ms = 60000
"""


@pytest.fixture(scope="session")
def kit(get_cached_directory, sar_bundle):
    """An unpacked kit for this host's architecture, built outside the checkout. It needs pip's index."""
    if sys.platform != "linux":
        pytest.skip("kits install on Linux")

    def build_kit(directory):
        (directory / "east.toml").write_text(CONFIG_TEMPLATE.format(os.getpid()))
        (directory / "east.toml").chmod(0o600)
        options = "--arch", platform.machine(), "--settings", "east.toml", "--source", PROJECT_ROOT
        run_cli("kit", sar_bundle, *options, cwd=directory)
        subprocess.run(["tar", "xf", *directory.glob("*.tar.gz")], cwd=directory, check=True)

    return get_cached_directory("kit", build_kit) / f"chipnode-{platform.machine()}"


@pytest.fixture(scope="session")
def installed_host(get_cached_directory, kit):
    """A fake host with the kit installed. It is shared, so tests must not modify it."""

    def install_kit(directory):
        host = FakeHost(directory / "a host's root")
        result = host.install(kit)
        assert result.returncode == 0, result.stderr
        (host.root / "systemctl.log").rename(host.root / "first-install.log")

    return FakeHost(get_cached_directory("host", install_kit) / "a host's root")
