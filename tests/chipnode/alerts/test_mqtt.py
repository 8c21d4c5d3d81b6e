"""Delivery to a real Mosquitto, under each of its limits."""

import base64
import json
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager

import pytest

from chipnode import ChipnodeError
from chipnode.alerts.mqtt import MqttSink
from chipnode.alerts.sink import AlertStatus, DeliveryError
from tests.chipnode.alerts.helpers import SPECIAL_CHARACTER_NAME, get_ids, make_events, run_workers
from tests.harness import require_tool, wait_until
from tests.receivers import PASSWORD, USER, MqttBroker, decode_payloads, make_certificate

pytestmark = pytest.mark.usefixtures("short_retry_delays")

SNAPSHOT = b"\xff\xd8" + bytes(149_998)
EVENT_TOPIC = "chipnode/event/"


@pytest.fixture
def broker(tmp_path):
    with MqttBroker(tmp_path) as broker:
        yield broker


def deliver_events(broker, sink, events):
    """Deliver `events` through `sink`, and return all messages that a subscriber received."""
    with broker.subscribe() as messages, run_workers(sink) as journal:
        journal.append(events)
        wait_until(lambda: len(decode_payloads(messages, EVENT_TOPIC)) == len(events))
    assert get_ids(decode_payloads(messages, EVENT_TOPIC)) == [event.id for event in events]
    return messages


def make_private_ca(directory, common_name):
    """Run the commands of mosquitto-tls(7). Return the paths of the server's certificate and key."""
    openssl = require_tool(shutil.which("openssl"), "openssl")
    key_args = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    for command in (
        f"req -new -x509 -days 2 -extensions v3_ca {key_args} -subj /CN=ca -keyout ca.key -out ca.crt",
        f"req -new {key_args} -subj /CN={common_name} -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out server.crt -days 2",
    ):
        subprocess.run([openssl, *command.split()], cwd=directory, check=True, capture_output=True)
    return directory / "server.crt", directory / "server.key"


@contextmanager
def run_mqtt_311_proxy(broker):
    """Yield the port of a proxy for `broker` that disconnects on an MQTT 5 CONNECT, as some older brokers do."""

    def forward(source, target):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)

    def handle_client(client, *_):
        if b"MQTT\x05" not in client.recv(16, socket.MSG_PEEK):
            with socket.create_connection(("127.0.0.1", broker.port)) as upstream:
                thread = threading.Thread(target=forward, args=(upstream, client))
                thread.start()
                forward(client, upstream)
                thread.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle_client) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def test_mqtt_sink_reports_failure_cause(broker):
    tls_url = f"mqtts://{USER}@127.0.0.1:{broker.tls_port}"
    for url, password, expected_pattern in [
        (broker.url, "wrong", "connection: Not authorized"),
        (f"{broker.url}/forbidden", PASSWORD, "forbidden/event/start: Not authorized"),
        (tls_url, PASSWORD, "--ca-file"),
        (tls_url.replace("mqtts", "mqtt"), PASSWORD, "connection$"),
    ]:
        with pytest.raises(DeliveryError, match=expected_pattern):
            MqttSink(url, password).deliver(*make_events(1))
    with pytest.raises(ChipnodeError, match=r"--mqtt.*\+"):
        MqttSink(f"{broker.url}/a/+", PASSWORD)


def test_mqtt_sink_waits_for_home_assistant(broker, caplog):
    with run_workers(MqttSink(broker.url, PASSWORD, home_assistant=True)) as journal:
        journal.append(make_events(3))
        wait_until(lambda: "no subscriber" in caplog.text)
        with broker.subscribe() as messages:
            wait_until(lambda: get_ids(decode_payloads(messages, EVENT_TOPIC))[-3:] == ["0", "1", "2"])


def test_mqtt_sink_logs_missing_subscriber(broker, caplog):
    sink = MqttSink(broker.url, PASSWORD)
    for event in make_events(2):
        sink.deliver(event)
    sink.close()
    assert caplog.text.count("chipnode/event/start has no subscriber") == 1


def test_mqtt_sink_publishes_jpeg_for_home_assistant(broker):
    events = [*make_events(1, snapshot=SNAPSHOT), *make_events(1, 1)]
    messages = deliver_events(broker, MqttSink(broker.url, PASSWORD, home_assistant=True), events)
    entity = json.loads(messages[0][1])["components"]["picture"]
    snapshot, thumbnail = (payload for topic, payload in messages if topic == entity["image_topic"])
    assert (entity["content_type"], snapshot, thumbnail[:2]) == ("image/jpeg", SNAPSHOT, b"\xff\xd8")
    assert base64.b64decode(decode_payloads(messages, EVENT_TOPIC)[0]["snapshot"]) == SNAPSHOT


def test_mqtt_sink_delivers_although_auxiliary_topics_are_forbidden(tmp_path, caplog):
    with MqttBroker(tmp_path, topic_roots=["chipnode/event"]) as broker:
        deliver_events(broker, MqttSink(broker.url, PASSWORD, home_assistant=True), make_events(3))
    for topic in "config", "chipnode/status", "chipnode/picture":
        assert caplog.text.count(f"{topic}: Not authorized") == 1


@pytest.mark.parametrize(
    ("settings", "expected_images"),
    [
        ("retain_available false", (True, True)),
        ("max_qos 0", (True, True)),
        ("max_qos 0\nretain_available false\nmax_packet_size 5000", (False, True)),
        ("max_packet_size 400", (False, False)),
        ("message_size_limit 5000", (False, True)),
    ],
)
def test_mqtt_sink_follows_broker_limits(tmp_path, settings, expected_images):
    with MqttBroker(tmp_path, settings) as broker:
        sink = MqttSink(broker.url, PASSWORD, home_assistant=True)
        messages = deliver_events(broker, sink, make_events(3, snapshot=SNAPSHOT))
    for event in decode_payloads(messages, EVENT_TOPIC):
        assert (bool(event["snapshot"]), bool(event["picture"])) == expected_images
    assert decode_payloads(messages, "chipnode/status")[0]["online"]


def test_mqtt_sink_falls_back_to_mqtt_311(broker, caplog):
    with run_mqtt_311_proxy(broker) as port:
        deliver_events(broker, MqttSink(f"mqtt://{USER}@127.0.0.1:{port}", PASSWORD), make_events(3))
    assert "3.1.1" in caplog.text


@pytest.mark.parametrize(("host", "other_host"), [("localhost", "127.0.0.1"), ("127.0.0.1", "localhost")])
def test_mqtt_sink_verifies_private_ca(tmp_path, host, other_host):
    with MqttBroker(tmp_path, certificate=make_private_ca(tmp_path, host)) as broker:
        url = f"mqtts://{USER}@{host}:{broker.tls_port}"
        deliver_events(broker, MqttSink(url, PASSWORD, tmp_path / "ca.crt"), make_events(1))
        with pytest.raises(DeliveryError, match=f"not valid for '?{other_host}"):
            MqttSink(url.replace(host, other_host), PASSWORD, tmp_path / "ca.crt").update_status(AlertStatus())
        other_ca_file, _ = make_certificate(tmp_path)
        with pytest.raises(DeliveryError, match="--ca-file"):
            MqttSink(url, PASSWORD, other_ca_file).update_status(AlertStatus())


def test_mqtt_sink_keeps_order_across_broker_restart(broker):
    url = f"mqtts://{USER}@127.0.0.1:{broker.tls_port}/chipnode/gate/"
    sink = MqttSink(url, PASSWORD, broker.certificate, home_assistant=True)
    sent_events = make_events(6)
    with broker.subscribe() as messages:
        with run_workers(sink) as journal:
            journal.append(sent_events[:3])
            wait_until(lambda: len(decode_payloads(messages, "chipnode/gate/event/")) == 3)
            broker.stop()
            journal.append(sent_events[3:])
            broker.start()
            wait_until(lambda: "5" in get_ids(decode_payloads(messages, "chipnode/gate/event/")))
        wait_until(lambda: messages[-1] == ("chipnode/gate/status", b'{"online":false}'))
    received_events = decode_payloads(messages, "chipnode/gate/event/")
    assert list(dict.fromkeys(get_ids(received_events))) == [event.id for event in sent_events]
    assert {event["label"] for event in received_events} == {SPECIAL_CHARACTER_NAME}

    # The topics in the discovery message are exactly those that were published.
    topic, discovery_payload = messages[0]
    assert topic.startswith("homeassistant/device/")
    entities = json.loads(discovery_payload)["components"].values()
    discovery_topics = {entity.get("state_topic") or entity["image_topic"] for entity in entities}
    assert {name.replace("+", "start") for name in discovery_topics} == {name for name, _ in messages} - {topic}
