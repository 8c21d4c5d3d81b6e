import json
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from chipnode import Publisher, Subscriber
from chipnode.recognition.bundle import Bundle
from chipnode.transport.curve import generate_keys
from chipnode.utils.systemd import notify_systemd
from tests.harness import (
    EPHEMERAL_ENDPOINT,
    PROJECT_ROOT,
    TIMEOUT_S,
    RawConsumer,
    RawFeed,
    require_tool,
    run_cli_expecting_error,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="systemd requires Linux")


@pytest.fixture
def notify_socket():
    """A datagram socket that replaces systemd's `NOTIFY_SOCKET`."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")
        listener.settimeout(TIMEOUT_S)
        yield listener


def make_service_environment(notify_socket):
    return os.environ | {"NOTIFY_SOCKET": f"@{notify_socket.getsockname()[1:].decode()}", "WATCHDOG_USEC": "400000"}


def receive_notification(notify_socket):
    """Receive the next notification other than WATCHDOG=1."""
    return next(text for text in iter(lambda: notify_socket.recv(256).decode(), None) if text != "WATCHDOG=1")


def test_serve_notifies_ready_watchdog_reloading_and_stopping(
    start_command, notify_socket, context, sar_bundle, radar_chips
):
    node = start_command("serve", sar_bundle, env=make_service_environment(notify_socket))
    assert [notify_socket.recv(256) for _ in range(4)] == [b"READY=1", *[b"WATCHDOG=1"] * 3]

    node.popen.send_signal(signal.SIGHUP)
    assert receive_notification(notify_socket).startswith("RELOADING=1\nMONOTONIC_USEC=")
    assert receive_notification(notify_socket) == "READY=1"

    consumer = RawConsumer(context, node.publish)
    RawFeed(context, node.listen).send(radar_chips[0], budget_ms=60_000)
    assert consumer.receive_messages(1)[0]["level"] > 0
    node.popen.terminate()
    assert receive_notification(notify_socket) == "STOPPING=1"
    assert node.wait() == 0


def test_unit_reload_fails_for_invalid_or_incompatible_bundle(
    start_command, notify_socket, context, sar_bundle, hpsmcf_bundle, thermal_bundle, radar_chips, tmp_path
):
    bundle = Path(shutil.copy(sar_bundle, tmp_path))
    node = start_command("serve", bundle, env=make_service_environment(notify_socket))
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    exec_reload = re.search(
        r"(?m)^ExecReload=\S+/chipnode (.*)", (PROJECT_ROOT / "deploy/chipnode@.service").read_text()
    )[1]
    assert receive_notification(notify_socket) == "READY=1"
    for content, expected_error, expected_bundle in [
        (b"damaged", bundle.name, sar_bundle),
        (thermal_bundle.read_bytes(), "thermal", sar_bundle),
        (hpsmcf_bundle.read_bytes(), "", hpsmcf_bundle),
    ]:
        bundle.write_bytes(content)
        reload_process = start_command(*exec_reload.replace("$MAINPID", str(node.popen.pid)).split())
        # A failed reload must also send READY=1, or systemd would kill the node.
        assert [receive_notification(notify_socket).split()[0] for _ in range(2)] == ["RELOADING=1", "READY=1"]
        assert reload_process.wait() == bool(expected_error)
        assert expected_error in "".join(reload_process.log)
        feed.send(radar_chips[0], budget_ms=60_000, modality="sar")
        assert consumer.receive_messages(1)[0]["model"] == Bundle.load(expected_bundle).id


def test_reload_fails_for_missing_process():
    pid_above_kernel_limit = 2**22 + 1
    assert str(pid_above_kernel_limit) in run_cli_expecting_error("reload", pid_above_kernel_limit)


def test_unit_umask_grants_group_access_to_ipc_socket(start_command, sar_bundle, tmp_path):
    umask = re.search(r"(?m)^UMask=(\d+)", (PROJECT_ROOT / "deploy/chipnode@.service").read_text())[1]
    start_command("serve", sar_bundle, "--listen", f"ipc://{tmp_path}/chips", umask=int(umask, 8))
    assert stat.filemode((tmp_path / "chips").stat().st_mode) == "srwxrwx---"


def test_serve_does_not_notify_ready_after_failed_start(notify_socket, sar_bundle):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        endpoint = f"tcp://127.0.0.1:{occupied_socket.getsockname()[1]}"
        run_cli_expecting_error(
            "serve",
            sar_bundle,
            "--listen",
            endpoint,
            "--publish",
            EPHEMERAL_ENDPOINT,
            env=make_service_environment(notify_socket),
        )
    notify_socket.setblocking(False)
    with pytest.raises(BlockingIOError):
        notify_socket.recv(256)


def test_notify_systemd_never_blocks_on_full_or_closed_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as unread_socket:
        unread_socket.bind("notify")
        for _ in range(5000):
            notify_systemd("WATCHDOG=1")
        assert unread_socket.recv(256) == b"WATCHDOG=1"
    notify_systemd("WATCHDOG=1")


@pytest.mark.parametrize(
    "name",
    [
        "chipnode@main",
        "chipnode-site@yard",
        "chipnode-detect@gate",
        "chipnode-alerts",
        "chipnode-fuse",
        "chipnode-console",
    ],
)
def test_unit_passes_systemd_analyze(tmp_path, name):
    tool = require_tool(shutil.which("systemd-analyze"), "systemd")
    shutil.copytree(PROJECT_ROOT / "deploy/chipnode-.service.d", tmp_path / "chipnode-.service.d")
    text = (PROJECT_ROOT / "deploy" / f"{re.sub('@.*', '@', name)}.service").read_text()
    # `verify` requires the executable to exist, and it is not installed here.
    unit = tmp_path / f"{name}.service"
    unit.write_text(text.replace("/opt/chipnode/current/bin/chipnode", shutil.which("true")))
    result = subprocess.run([tool, "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "chipnode" not in result.stderr
    subprocess.run([tool, "security", "--offline=true", "--threshold=20", unit], check=True)


def test_detect_unit_loads_video_module_before_start():
    unit_section = (PROJECT_ROOT / "deploy/chipnode-detect@.service").read_text().partition("[Service]")[0]
    assert {"Wants=modprobe@videodev.service", "After=modprobe@videodev.service"} <= {*unit_section.splitlines()}


def test_accelerator_drop_in_lifts_device_restrictions(tmp_path):
    tool = require_tool(shutil.which("systemd-analyze"), "systemd")
    unit = shutil.copy(PROJECT_ROOT / "deploy/chipnode@.service", tmp_path / "chipnode@main.service")

    def list_restrictions():
        command = [tool, "security", "--offline=true", "--json=short", unit]
        checks = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return {check["name"] for check in checks if check["set"]}

    default_restrictions = list_restrictions()
    (tmp_path / "chipnode@main.service.d").mkdir()
    shutil.copy(PROJECT_ROOT / "deploy/accelerator.conf", tmp_path / "chipnode@main.service.d")
    assert default_restrictions - list_restrictions() >= {
        "MemoryDenyWriteExecute=",
        "PrivateDevices=",
        "ProtectClock=",
        "ProtectHome=",
        "SupplementaryGroups=",
    }


def test_default_config_binds_only_loopback():
    settings = tomllib.loads((PROJECT_ROOT / "deploy/main.toml").read_text())
    assert all("127.0.0.1:" in text for text in (*settings["listen"], settings["publish"], settings["http"]))


def test_default_config_works_with_commented_options_enabled(start_command, sar_bundle, radar_chips, tmp_path):
    text = re.sub(r"(?m)^# (\w+ = )", r"\1", (PROJECT_ROOT / "deploy/main.toml").read_text())
    (tmp_path / "main.toml").write_text(text.replace("/var/lib/chipnode/main", "recordings"))
    keys = generate_keys(tmp_path / "keys")
    endpoint_arguments = "--listen", EPHEMERAL_ENDPOINT, "--publish", EPHEMERAL_ENDPOINT, "--http", "0"
    node = start_command("serve", sar_bundle, "--config", tmp_path / "main.toml", *endpoint_arguments)
    with Subscriber(node.publish, keys=keys) as consumer, Publisher(node.listen, keys=keys) as feed:
        consumer.wait_for_nodes(TIMEOUT_S)
        feed.send(radar_chips[0])
        assert consumer.receive(TIMEOUT_S)
    assert node.stop() == 0
    assert list(tmp_path.glob("recordings/*.mcap"))
