"""What a `Publisher` reports besides chips, through a node and `fuse` to `alerts`."""

import base64
import json

from chipnode import Publisher
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.cascade import ExitPolicy, ExitThresholds
from chipnode_export.simulation import radar
from tests.harness import EPHEMERAL_ENDPOINT, RawConsumer, wait_until
from tests.receivers import WebhookServer


def test_feed_reports_reach_receiver_through_fuse(start_command, context, sar_bundle, tmp_path):
    node = start_command("serve", sar_bundle, "--budget-ms", 60_000, "--stale-s", 2)
    fuse = start_command("fuse", "--connect", node.publish, "--publish", EPHEMERAL_ENDPOINT)
    fuse_endpoint = fuse.wait_for_log(r"tracks on (.*)\n")[1]
    with WebhookServer() as server:
        alerts = start_command(
            "alerts", "--connect", fuse_endpoint, "--webhook", server.url, "--state", tmp_path / "state"
        )
        alerts.wait_for_log("watching")
        consumer = RawConsumer(context, fuse_endpoint)
        (model_id,) = consumer.wait_for_status(lambda status: status["models"])["models"]
        with Publisher(node.listen, "scene") as publisher:
            for track, label in enumerate(["tank", radar.UNKNOWN_CLASS]):
                publisher.send(radar.simulate_chips(label, 1, seed=5), track=track, time_ns=77, moving=False)
                publisher.send_snapshot(b"jpeg", track)
            publisher.end_tracks([0, 1])
            publisher.finish()
        with Publisher(node.listen, "mast").wait_for_nodes() as publisher:
            publisher.report_status(offline_reason="black", dropped_count=7)
            wait_until(lambda: len(server.events) >= 4)
            uptime_s = consumer.wait_for_status(lambda status: status["drops"])["uptime_s"]
            status = consumer.wait_for_status(lambda status: status["uptime_s"] > uptime_s + 2.5)
    assert [outage["sensor"] for outage in status["outages"]] == ["mast"]
    events = {event["event"]: event for event in server.events}
    assert len(events) == len(server.events) == 4
    start_event = events["start"]
    assert [start_event[key] for key in ("label", "model", "first_time_ns", "moving")] == ["tank", model_id, 77, False]
    assert base64.b64decode(start_event["snapshot"]) == b"jpeg"
    assert start_event["picture"]
    assert events["end"]["reason"] == "gone"
    assert (events["offline"]["reason"], events["offline"]["sensors"]) == ("black", ["mast"])
    assert [events["dropped"][key] for key in ("reason", "count", "sensors")] == ["feed", 7, ["mast"]]


def test_alerts_reports_node_restart_during_its_downtime(start_command, sar_bundle, tmp_path):
    endpoint = f"ipc://{tmp_path}/out"

    def start_site():
        node = start_command("serve", sar_bundle, "--publish", endpoint)
        alerts = start_command("alerts", "--connect", endpoint, "--state", tmp_path / "state", "--json")
        alerts.wait_for_log("watching")
        return node, alerts

    node, alerts = start_site()
    with Publisher(node.listen, "scene") as publisher:
        publisher.send(radar.simulate_chips("tank", 1, seed=5), track=0, budget_ms=60_000)
        publisher.finish()
    wait_until(lambda: len(alerts.output) == 2)
    alerts.stop()
    node.stop()
    _, alerts = start_site()
    wait_until(lambda: alerts.output)
    event = json.loads(alerts.output[0])
    assert (event["event"], event["reason"], event["count"]) == ("dropped", "restart", None)


def test_status_reports_bundle_that_cannot_label_and_feed_with_other_bundle(
    start_command, context, sar_bundle, tmp_path
):
    bundle = Bundle.load(sar_bundle)
    policy = ExitPolicy((ExitThresholds(),) * (len(bundle.manifest.levels) - 1) + (ExitThresholds(alone=1.0),))
    bundle.replace_manifest_fields(policy=policy).save(tmp_path / "strict.chipnode")
    node = start_command("serve", tmp_path / "strict.chipnode", "--budget-ms", 60_000)
    node.wait_for_log("the bundle strict can label no chip")
    consumer = RawConsumer(context, node.publish)
    with Publisher(node.listen, "mast").wait_for_nodes() as publisher:
        publisher.report_status(model=bundle.id)
        problems = consumer.wait_for_status(lambda status: len(status["problems"]) == 2)["problems"]
        assert "strict" in problems[0]
        assert bundle.id in problems[1]
        publisher.report_status(model=Bundle.load(tmp_path / "strict.chipnode").id)
        consumer.wait_for_status(lambda status: len(status["problems"]) == 1)
