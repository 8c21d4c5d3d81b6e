"""Container configuration checks that need no root. `make image` runs the remaining ones."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from chipnode.cli.app import get_command_arguments
from tests.browser import fetch
from tests.harness import PROJECT_ROOT, RawConsumer, RawFeed, require_tool

PROMETHEUS_DIRECTORY = PROJECT_ROOT / "deploy/prometheus"
SERVICES = yaml.safe_load((PROJECT_ROOT / "deploy/compose.yaml").read_text())["services"]


def get_service_command(name):
    """Return the command of the service `name`, with its `${NAME:+...}` arguments included."""
    command = SERVICES[name]["command"]
    return re.sub(r"\$\{\w+:\+(.*?)\}", r"\1", command).split() if isinstance(command, str) else command


def test_compose_exposes_only_curve_ports_beyond_loopback():
    ports = [(name, port) for name, service in SERVICES.items() for port in service.get("ports", [])]
    assert {name for name, _ in ports} == {"node", "console", "fuse", "prometheus"}
    exposed_ports = [(name, re.match(r"\W*(\w+)", port)[1]) for name, port in ports if "127.0.0.1:" not in port]
    assert exposed_ports == [("node", "CHIPS_PORT"), ("node", "DECISIONS_PORT"), ("fuse", "TRACKS_PORT")]
    for name, _ in exposed_ports:
        assert "--keys=/keys" in SERVICES[name]["command"]
        assert not any(argument.startswith("--insecure") for argument in SERVICES[name]["command"])


@pytest.mark.parametrize("name", ["node", "console", "detect", "alerts", "fuse"])
def test_compose_service_uses_valid_options_and_directory_mounts(name):
    """A bind-mounted file keeps its old inode when the host replaces it, so its directory must be mounted."""
    command, *arguments = get_service_command(name)
    options = {option for argument in get_command_arguments(command) for option in argument.names}
    assert {argument.partition("=")[0] for argument in arguments if argument.startswith("--")} <= options
    mounts = [
        volume["target"] if isinstance(volume, dict) else volume.split(":")[1] for volume in SERVICES[name]["volumes"]
    ]
    for file in re.findall(r"(?m)(?:^|=)(/\S*(?:chipnode|toml)\S*)", "\n".join(arguments)):
        assert str(Path(file).parent) in mounts


def test_prometheus_config_and_rules_pass_promtool():
    promtool = require_tool(shutil.which("promtool"), "prometheus")
    subprocess.run([promtool, "check", "config", PROMETHEUS_DIRECTORY / "prometheus.yml"], check=True)
    subprocess.run([promtool, "test", "rules", PROMETHEUS_DIRECTORY / "alerts.test.yml"], check=True)


def test_prometheus_rules_use_exported_metrics(start_command, context, sar_bundle, radar_chips):
    node = start_command("serve", sar_bundle, "--http", "0")
    consumer = RawConsumer(context, node.publish)
    RawFeed(context, node.listen).send(radar_chips[0])
    consumer.receive_messages(1)
    with fetch(node.wait_for_log(r"http://\S+/metrics")[0]) as reply:
        metrics = reply.read().decode()
    rules = (PROMETHEUS_DIRECTORY / "alerts.yml").read_text()
    assert set(re.findall(r"(?<!:)chipnode_\w+", rules)) <= set(re.findall(r"(?m)^\w+", metrics))
    for outcomes in re.findall(r'outcome=~?"(.*?)"', rules):
        assert all(f'outcome="{outcome}",sensor="radar"' in metrics for outcome in outcomes.split("|"))
