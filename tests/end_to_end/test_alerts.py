"""`chipnode alerts` end to end, with real nodes, webhook servers and MQTT brokers."""

import base64
import json
import os
import signal
from contextlib import closing

import cv2
import msgpack
import numpy as np
import zmq

from chipnode.alerts.journal.journal import EventJournal
from chipnode_export.simulation import radar
from tests.harness import (
    EPHEMERAL_ENDPOINT,
    LONG_BUDGET_ARGS,
    RawConsumer,
    RawFeed,
    run_cli_expecting_error,
    wait_until,
)
from tests.receivers import PASSWORD, USER, MqttBroker, WebhookServer, decode_payloads


def send_track(feed, class_name, track, **fields):
    feed.send(radar.simulate_chips(class_name, 20, seed=5), track=track, **fields)


def start_alerts(start_command, *arguments, **options):
    alerts = start_command("alerts", *arguments, **options)
    alerts.wait_for_log("watching")
    return alerts


def parse_printed_events(process):
    return [json.loads(line) for line in list(process.output)]


def get_track_history(events, track):
    """Return the kind and label of each of the events of `track`, deduplicated by id."""
    events_by_id = {event["id"]: event for event in events if event["track"] == track}
    return [(event["event"], event["label"]) for event in events_by_id.values()]


def decode_thumbnail(event):
    return cv2.imdecode(np.frombuffer(base64.b64decode(event["picture"]), np.uint8), cv2.IMREAD_UNCHANGED)


def test_alerts_sends_one_start_and_end_to_every_sink(start_command, context, sar_bundle, tmp_path):
    node = start_command("serve", sar_bundle, *LONG_BUDGET_ARGS, "--track-expiry-s", 2, "--stale-s", 1)
    with MqttBroker(tmp_path) as broker, broker.subscribe() as messages, WebhookServer(status=503) as server:
        (tmp_path / "password").write_text(f"{PASSWORD}\n")
        (tmp_path / "alerts.toml").write_text(
            f'connect = "{node.publish}"\nmqtt = "mqtts://{USER}@127.0.0.1:{broker.tls_port}"\n'
            f'mqtt_password_file = "password"\nca_file = "certificate.pem"\n'
            f'webhook = "{server.url}/s3cret"\nlabel = ["tank", "Truck"]\nunknown = true\n'
        )
        environment = os.environ | {"CHIPNODE_WEBHOOK_TOKEN": "s3cret", "XDG_STATE_HOME": str(tmp_path)}
        alerts = start_alerts(start_command, "--config", tmp_path / "alerts.toml", "--json", env=environment)
        alerts.wait_for_log("--label 'Truck'")
        feed = RawFeed(context, node.listen)
        feed.send(np.zeros((20, 64, 64), np.uint8), track="blank")
        send_track(feed, "truck", "filtered")
        send_track(feed, "tank", 7, box=[1, 2, 30, 40], time_ns=1_700_000_000 * 10**9)
        send_track(feed, radar.UNKNOWN_CLASS, "a/#")
        alerts.wait_for_log("HTTP 503")
        server.status = 200
        wait_until(
            lambda: len(server.events) == len(decode_payloads(messages, "chipnode/event/")) == len(alerts.output) == 5
        )

        events = parse_printed_events(alerts)
        assert get_track_history(events, 7) == [("start", "tank"), ("end", "tank")]
        assert get_track_history(events, "a/#") == [("start", None), ("end", None)]
        assert [event["sensors"] for event in events if event["event"] == "offline"] == [["radar"]]
        assert (events[0]["box"], events[0]["sensors"], events[0]["time_ns"]) == (
            [1, 2, 30, 40],
            ["radar"],
            17 * 10**17,
        )
        assert server.events == decode_payloads(messages, "chipnode/event/")
        assert [{key: event[key] for key in event if key != "picture"} for event in server.events] == events
        assert all(decode_thumbnail(event).std() > 5 for event in server.events if event["track"])

        wait_until(lambda: decode_payloads(messages, "chipnode/status")[-1]["outages"])
        alerts.stop(signal.SIGKILL)
        wait_until(lambda: decode_payloads(messages, "chipnode/status")[-1] == {"online": False})
    assert "s3cret" not in "".join(alerts.log)
    assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.glob("chipnode/alerts-*/*"))


def test_alerts_delivers_once_across_restarts(start_command, context, sar_bundle, tmp_path):
    serve_arguments = (sar_bundle, *LONG_BUDGET_ARGS, "--stale-s", 600, "--publish", f"ipc://{tmp_path}/out")
    node = start_command("serve", *serve_arguments, "--track-expiry-s", 1)
    feed = RawFeed(context, node.listen)
    consumer = RawConsumer(context, node.publish)
    with WebhookServer(status=503) as server:
        arguments = ("--connect", node.publish, "--webhook", server.url, "--state", tmp_path / "state")
        alerts = start_alerts(start_command, *arguments)
        send_track(feed, "tank", "before")
        alerts.wait_for_log("HTTP 503")
        alerts.stop(signal.SIGKILL)

        send_track(feed, "truck", "meanwhile")
        consumer.receive_messages(40)
        final_status = consumer.wait_for_status(lambda status: status["counts"]["received"] == 40)
        consumer.wait_for_status(lambda status: status["uptime_s"] > final_status["uptime_s"] + 1.5)
        server.status = 200
        alerts = start_alerts(start_command, *arguments)
        wait_until(lambda: len(server.events) == 4)

        # The node stops before the track is confirmed.
        feed.send(radar.simulate_chips("tank", 3, seed=5), track="across")
        consumer.receive_messages(3)
        node.stop()
        wait_until(lambda: get_track_history(server.events, "across"))
        node = start_command("serve", *serve_arguments, "--track-expiry-s", 1)
        send_track(RawFeed(context, node.listen), "tank", "across")
        wait_until(lambda: len(get_track_history(server.events, "across")) == 2)
        assert alerts.stop() == 0
    for track, label in ("before", "tank"), ("meanwhile", "truck"), ("across", "tank"):
        assert get_track_history(server.events, track) == [("start", label), ("end", label)]
    assert len({event["id"] for event in server.events}) == len(server.events)
    assert any("start" in line and "meanwhile" in line and "truck" in line for line in alerts.output)
    with closing(EventJournal(tmp_path / "state", {})) as journal:
        assert journal.sensors == {(node.publish, "radar")}


def test_alerts_without_receiver_does_not_repeat_start(start_command, context, sar_bundle):
    node = start_command("serve", sar_bundle, *LONG_BUDGET_ARGS, "--stale-s", 600, "--track-expiry-s", 600)
    feed = RawFeed(context, node.listen)
    for track in "before", "after":
        alerts = start_alerts(start_command, "--connect", node.publish, "--json")
        send_track(feed, "tank", track)
        wait_until(lambda: any(track in line for line in list(alerts.output)))  # noqa: B023
        assert alerts.stop() == 0
        assert [event["track"] for event in parse_printed_events(alerts) if event["event"] == "start"] == [track]


def test_fuse_forwards_thumbnails_ends_and_outages(start_command, context, sar_bundle):
    node = start_command(
        "serve", sar_bundle, *LONG_BUDGET_ARGS, "--stale-s", 1, "--name", "north", "--settle-looks", 1000
    )
    fuse = start_command("fuse", "--connect", node.publish, "--publish", EPHEMERAL_ENDPOINT, "--track-expiry-s", 1)
    fuse_endpoint = fuse.wait_for_log(r"tracks on (.*)\n")[1]
    consumer = RawConsumer(context, fuse_endpoint, ["sighting/"])
    alerts = start_alerts(start_command, "--connect", fuse_endpoint, "--json")
    consumer.wait_for_status(lambda status: status["models"])
    send_track(RawFeed(context, node.listen), "tank", "a")
    wait_until(lambda: len(alerts.output) == 3)
    assert get_track_history(parse_printed_events(alerts), "a") == [("start", "tank"), ("end", "tank")]
    (outage,) = [event for event in parse_printed_events(alerts) if event["track"] is None]
    assert (outage["event"], outage["node"], outage["sensors"]) == ("offline", "north", ["radar"])
    assert consumer.receive_messages(1, "sighting/")[0]["picture"].startswith(b"\x89PNG")


def test_alerts_does_not_count_as_lossless_consumer(start_command, context, sar_bundle):
    node = start_command("serve", sar_bundle, "--pull")
    alerts = start_alerts(start_command, "--connect", node.publish, "--json")
    feed = RawFeed(context, node.listen, kind=zmq.PUSH)
    for track in range(100):
        send_track(feed, "tank", track, seq=20 * track)
    node.wait_for_log("waiting for a consumer")
    consumer = RawConsumer(context, node.publish, [""])
    assert [decision["seq"] for decision in consumer.receive_messages(2000)] == list(range(2000))
    wait_until(lambda: sum(event["event"] == "start" for event in parse_printed_events(alerts)) >= 100)
    assert sorted(event["track"] for event in parse_printed_events(alerts) if event["track"] is not None) == list(
        range(100)
    )
    # A subscription to all topics does not enable the on-demand ones.
    assert not any(topic.startswith("picture/") for topic, _ in consumer.unread)


def test_alerts_warns_of_unknown_label_once_per_class_change(start_command, context, tmp_path):
    alerts = start_command("alerts", "--connect", f"@ipc://{tmp_path}/in", "--label", "drone", "--label", "typo")
    feed = RawFeed(context, f"ipc://{tmp_path}/in")
    health = {"started_ns": 0, "budget_ms": 50, "waiting": 0, "sensors": {}, "exits": {}}
    health |= {"latency_edges_ms": [], "latency_counts": []}
    while feed.socket.recv() != b"\x01status/":
        pass
    for name, classes in [("sky", ["drone"]), ("yard", ["tank"])] * 3 + [("sea", ["ship"])]:
        feed.socket.send_multipart([b"health/", msgpack.packb(health | {"node": name, "classes": classes})])
    alerts.wait_for_log("--label.*ship")
    assert [sum(f"label {label!r}" in line for line in alerts.log) for label in ("drone", "typo")] == [0, 3]


def test_alerts_rejects_home_assistant_without_mqtt(tmp_path):
    assert "--mqtt" in run_cli_expecting_error("alerts", "--connect", f"ipc://{tmp_path}/node", "--home-assistant")
