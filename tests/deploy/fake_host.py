"""A fake target host: a root directory with a fake `systemctl`."""

import hashlib
import os
import shutil
import subprocess
import sys
from functools import cache

from tests.harness import PROJECT_ROOT

FAKE_SYSTEMCTL_SCRIPT = f"""\
#!/bin/sh
echo "$*" >>"$HOST_ROOT/systemctl.log"
case $1 in
restart | enable) exec "$PYTHON" "{PROJECT_ROOT}/tests/deploy/start_unit.py" "$@" ;;
esac
"""


class FakeHost:
    """A directory for `install.sh --root`, in which systemd appears to be running."""

    def __init__(self, root):
        self.root = root
        self.config_directory = root / "etc/chipnode"
        self.releases_directory = root / "opt/chipnode/releases"
        self.current_release = root / "opt/chipnode/current"
        self.executable = root / "usr/local/bin/chipnode"
        (root / "run/systemd/system").mkdir(parents=True, exist_ok=True)
        (root / "run/systemctl").write_text(FAKE_SYSTEMCTL_SCRIPT)
        (root / "run/systemctl").chmod(0o755)

    def install(self, kit):
        """Run the installer of `kit` in an empty network namespace, if available. pip has no index either way."""
        path = f"{self.root / 'run'}{os.pathsep}{os.defpath}"
        env = {"PATH": path, "HOST_ROOT": str(self.root), "PYTHON": sys.executable}
        command = [*_get_offline_command_prefix(), kit / "install.sh", "--root", self.root]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)

    def run_cli(self, *arguments):
        return subprocess.run([self.executable, *arguments], cwd=self.root, capture_output=True, text=True)

    def pop_systemctl_log(self):
        """Return and clear the `systemctl` log. Each call that starts a unit is followed by its result."""
        log = self.root / "systemctl.log"
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return lines


def copy_kit_with_changes(kit, directory, files, update_checksums=True):
    """Copy `kit` to `directory` and replace `files`. A `None` content deletes the file.

    With `update_checksums`, SHA256SUMS is regenerated.
    """
    shutil.copytree(kit, directory, copy_function=os.link)
    for name, content in files.items():
        (directory / name).unlink(missing_ok=True)
        if content is not None:
            (directory / name).write_bytes(content)
    if update_checksums:
        (directory / "SHA256SUMS").unlink()
        paths = [path for path in directory.rglob("*") if path.is_file()]
        checksum_lines = [
            f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(directory)}\n" for path in paths
        ]
        (directory / "SHA256SUMS").write_text("".join(checksum_lines))
    return directory


@cache
def _get_offline_command_prefix():
    prefix = ["unshare", "--map-root-user", "--net"]
    is_supported = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    assert is_supported or not os.environ.get("CI"), "CI must install with no network"
    return prefix if is_supported else []
