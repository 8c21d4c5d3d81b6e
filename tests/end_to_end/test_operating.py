"""End-to-end tests of startup, configuration, metrics and keys."""

import re
import resource
import signal
import socket
import stat
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack, closing
from shutil import which

import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from chipnode import ChipnodeError, Publisher, Subscriber
from chipnode.server.node import Node
from chipnode.server.observers.metrics import MetricsObserver
from chipnode.server.observers.status import StatusObserver
from chipnode.server.router import ModelRouter
from chipnode.transport.curve import generate_keys, read_key
from chipnode.transport.publisher_socket import PublisherSocket
from chipnode.transport.sockets import Endpoint, SocketFactory
from chipnode.web.metrics import STALL_TIMEOUT_S
from tests.harness import (
    EPHEMERAL_ENDPOINT,
    LONG_BUDGET_ARGS,
    TIMEOUT_S,
    CliProcess,
    RawConsumer,
    RawFeed,
    require_tool,
    run_cli,
    run_cli_expecting_error,
)


def fetch_url(url, method="GET"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, method=method)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def test_serve_options_override_config_file(start_command, context, hpsmcf_bundle, radar_chips, tmp_path):
    (tmp_path / "model.chipnode").write_bytes(hpsmcf_bundle.read_bytes())
    (tmp_path / "node.toml").write_text(
        f'bundles = ["model.chipnode"]\nlisten = ["{EPHEMERAL_ENDPOINT}"]\npublish = "{EPHEMERAL_ENDPOINT}"\n'
        'budget_ms = 0.001\nname = "from the file"\nsensor = ["mast-*"]\npull = false\nroute = []\n'
    )
    node = start_command("serve", "--config", tmp_path / "node.toml", "--name", "from the option")
    node.wait_for_log("--budget-ms")
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    for sensor in ("keel", "mast-1"):
        feed.send(radar_chips[0], sensor=sensor)
    (decision,) = consumer.receive_messages(1)
    assert [decision[key] for key in ("sensor", "node", "outcome")] == ["mast-1", "from the option", "late"]


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        ("budget_sm = 5", "budget_sm"),
        ("[serve]\nbudget_ms = 5", "`serve`"),
        ('budget_ms = "soon"', "soon"),
        ("budget_ms = -1", "budget.ms"),
        ("budget_ms = [1, 2]", "budget.ms"),
        ("budget_ms = = 5", "line 1"),
    ],
)
def test_serve_names_invalid_config_setting(hpsmcf_bundle, tmp_path, text, expected_pattern):
    (tmp_path / "node.toml").write_text(text)
    endpoint_args = ("--listen", EPHEMERAL_ENDPOINT, "--publish", EPHEMERAL_ENDPOINT)
    message = run_cli_expecting_error("serve", hpsmcf_bundle, *endpoint_args, "--config", tmp_path / "node.toml")
    assert re.search(expected_pattern, message)


@pytest.fixture
def scraped_metrics(start_command, context, hpsmcf_bundle, radar_chips):
    """The URL and metrics text of a node with 10 received and 5 lost chips, whose sensor name needs escaping."""
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS, "--http", 0)
    url = node.wait_for_log(r"metrics on (http://127.0.0.1:\d+)")[1]
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    for seq in (0, 10):
        feed.send(radar_chips[:5], seq, 'mast"} 1\n')
    consumer.wait_for_status(lambda status: status["counts"]["received"] == 10)
    return url, fetch_url(f"{url}/metrics")[1]


def test_metrics_match_node_counts(scraped_metrics):
    url, text = scraped_metrics
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def sum_samples(name, **labels):
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    assert sum_samples("chipnode_chips_total", sensor='mast"} 1\n') == sum_samples("chipnode_exits_total") == 10
    assert sum_samples("chipnode_latency_seconds_count") == 10
    assert sum_samples("chipnode_lost_total", sensor='mast"} 1\n') == 5
    assert sum_samples("chipnode_silent_seconds") > 0
    assert [fetch_url(f"{url}/healthz")[0], fetch_url(f"{url}/x")[0], fetch_url(f"{url}/metrics", "DELETE")[0]] == [
        200,
        404,
        405,
    ]


def test_metrics_pass_promtool(scraped_metrics):
    promtool = require_tool(which("promtool"), "promtool")
    subprocess.run([promtool, "check", "metrics"], input=scraped_metrics[1], text=True, check=True)


def test_healthz_fails_while_loop_is_stalled(hpsmcf_bundle):
    now = 0.0
    with closing(SocketFactory()) as sockets:
        output = PublisherSocket(sockets, Endpoint.parse(EPHEMERAL_ENDPOINT, True))
        node = Node("n", ModelRouter.load([hpsmcf_bundle]), [], output, 50, clock=lambda: now)
        with closing(MetricsObserver(node, StatusObserver(node, 5), "0")) as metrics:
            now += STALL_TIMEOUT_S + 1
            assert fetch_url(f"{metrics.url}/healthz")[0] == 503
            node.step(wait=False)
            assert fetch_url(f"{metrics.url}/healthz")[0] == 200


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "lo", "localhost.example"])
def test_socket_factory_requires_keys_outside_loopback(host):
    with closing(SocketFactory(insecure=["tcp://0.0.0.0:1"])) as sockets, pytest.raises(ChipnodeError, match="--keys"):
        sockets.open(zmq.SUB, Endpoint.parse(f"@tcp://{host}:*", binds=False))


def test_keygen_writes_private_files_and_never_overwrites(tmp_path):
    keys = tmp_path / "keys"
    run_cli("keygen", keys)
    run_cli("keygen", keys, "--client", "camera")
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys.rglob("*") if path.is_file()} == {0o600}
    assert str(keys) in run_cli_expecting_error("keygen", keys)
    assert "camera" in run_cli_expecting_error("keygen", keys, "--client", "camera")
    assert "../camera" in run_cli_expecting_error("keygen", keys, "--client", "../camera")


def test_serve_accepts_only_allowed_keys(start_command, context, hpsmcf_bundle, radar_chips, radar_directory, tmp_path):
    keys = generate_keys(tmp_path / "node")
    other_keys = generate_keys(tmp_path / "other")
    insecure_endpoint = f"ipc://{tmp_path}/camera"
    input_args = ("--listen", EPHEMERAL_ENDPOINT, "--listen", insecure_endpoint, "--insecure", insecure_endpoint)
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS, *input_args, "--keys", keys)
    client_keys = generate_keys(keys, "added-later")
    public_key, secret_key = read_key(other_keys, "client.key_secret")
    unauthorized_options = {
        "curve_publickey": public_key,
        "curve_secretkey": secret_key,
        "curve_serverkey": read_key(keys, "remote.key")[0],
    }

    unauthorized_sockets = []
    for socket_type, address in ((zmq.XPUB, node.listen), (zmq.SUB, node.publish)):
        unauthorized_socket = context.socket(socket_type)
        unauthorized_sockets.append(unauthorized_socket)
        for name, value in unauthorized_options.items():
            setattr(unauthorized_socket, name, value)
        unauthorized_socket.connect(address)
    rejected_key_pattern = re.escape(public_key.decode())
    node.wait_for_log(rejected_key_pattern)
    unauthorized_sockets[0].send_multipart([b"chip/unauthorized/", b"anything"])
    unauthorized_sockets[1].subscribe("")
    with pytest.raises(ChipnodeError, match=re.escape(node.listen)), Publisher(node.listen, wait_s=0.5) as keyless_feed:
        keyless_feed.send(radar_chips[0])

    with Subscriber(node.publish, keys=client_keys).wait_for_nodes() as consumer:
        run_cli("send", radar_directory / "tank/00.png", "--to", node.listen, "--keys", client_keys)
        RawFeed(context, insecure_endpoint).send(radar_chips[0], sensor="camera")
        assert {consumer.receive(60).sensor for _ in range(2)} == {"files", "camera"}
    assert node.stop() == 0
    node.wait_for_log(f"(?s){rejected_key_pattern}.*received 2,")
    assert not any(unauthorized_socket.poll(0) for unauthorized_socket in unauthorized_sockets)


def test_clients_connect_once_their_key_is_allowed(start_command, hpsmcf_bundle, radar_chips, tmp_path):
    keys = generate_keys(tmp_path / "node")
    client_keys = generate_keys(keys, "early")
    key_file = (keys / "allowed/early.key").rename(tmp_path / "early.key")
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS, "--keys", keys)
    with (
        Subscriber(node.publish, keys=client_keys) as consumer,
        Publisher(node.listen, keys=client_keys, wait_s=60) as feed,
    ):
        node.wait_for_log(re.escape(read_key(client_keys, "client.key_secret")[0].decode()))
        assert consumer.receive(0.3) is None
        assert not consumer.statuses
        key_file.rename(keys / "allowed/early.key")
        consumer.wait_for_nodes(TIMEOUT_S)
        feed.send(radar_chips[0])
        assert consumer.receive(TIMEOUT_S).level > 0


def test_idle_http_connections_do_not_block_node(start_command, context, hpsmcf_bundle, radar_chips, tmp_path):
    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    node = start_command(
        "serve", hpsmcf_bundle, *LONG_BUDGET_ARGS, "--http", 0, "--record", tmp_path, preexec_fn=limit_descriptors
    )
    url, port = node.wait_for_log(r"(http://127.0.0.1:(\d+))").groups()
    with ExitStack() as idle_connections:
        for _ in range(300):
            idle_connections.enter_context(socket.create_connection(("127.0.0.1", int(port)), TIMEOUT_S))
        assert fetch_url(f"{url}/healthz")[0] == 200
        consumer = RawConsumer(context, node.publish)
        RawFeed(context, node.listen).send(radar_chips[:5])
        consumer.receive_messages(5)
        assert node.stop() == 0
    node.wait_for_log("recorded 5 chips; unrecorded 0")


@pytest.mark.parametrize("module_name", ["cyclopts", "numpy", "onnxruntime", "chipnode.server.node"])
def test_sigint_during_startup_prints_no_traceback(hpsmcf_bundle, module_name):
    """Send SIGINT after `module_name` is imported, which `-X importtime` logs."""
    importtime_command = [sys.executable, "-X", "importtime", "-m", "chipnode"]
    with CliProcess(
        "serve",
        hpsmcf_bundle,
        "--listen",
        EPHEMERAL_ENDPOINT,
        "--publish",
        EPHEMERAL_ENDPOINT,
        program=importtime_command,
    ) as node:
        node.wait_for_log(rf"\| +{module_name}")
        assert node.stop(signal.SIGINT) in (0, -signal.SIGINT, 128 + signal.SIGINT)
    assert not [line for line in node.log if not line.startswith(("import time:", "chipnode: s"))]


def test_import_disables_onnxruntime_telemetry():
    script = "import chipnode, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], env={}, text=True) == "1 False\n"
