"""End-to-end tests of a node process over TCP."""

import json
import signal
import subprocess
import sys

import msgpack
import numpy as np
import pytest

from chipnode import ChipnodeError, Publisher, Recognizer, Subscriber, read_chip
from chipnode.monitoring.counters import MAX_SENSORS
from chipnode_export.simulation import thermal
from tests.harness import (
    EPHEMERAL_ENDPOINT,
    LONG_BUDGET_ARGS,
    PROJECT_ROOT,
    RawConsumer,
    RawFeed,
    find_free_port,
    make_chip_map,
    run_cli,
    run_cli_expecting_error,
    wait_until_finished,
)

DECISION_KEYS = ("outcome", "label", "best", "level", "fused", "reason")


def sort_by_seq(decisions):
    return sorted(decisions, key=lambda decision: decision["seq"])


def test_serve_matches_in_process_decisions(start_command, context, sar_bundle, radar_chips):
    node = start_command("serve", sar_bundle, *LONG_BUDGET_ARGS, "--name", "north")
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    dtypes = ("uint8", "uint16", "int16", "float32", "float64", "complex64")
    single_chips = [np.pad(chip, seq % 3, "reflect").astype(dtypes[seq % 6]) for seq, chip in enumerate(radar_chips)]
    for seq, chip in enumerate(single_chips):
        feed.send(chip, seq)
    chip_stack = np.tile(radar_chips, (4, 1, 1))
    feed.send(chip_stack, len(single_chips))

    recognizer = Recognizer.load(sar_bundle)
    expected = recognizer.classify([*single_chips, *chip_stack])
    decisions = consumer.receive_messages(len(expected))
    assert [decision["decision_seq"] for decision in decisions] == list(range(len(expected)))
    for seq, (decision, expected_decision) in enumerate(zip(sort_by_seq(decisions), expected, strict=True)):
        assert [decision[key] for key in DECISION_KEYS] == [getattr(expected_decision, key) for key in DECISION_KEYS]
        assert decision["confidence"] == pytest.approx(expected_decision.confidence, abs=1e-3)
        assert [decision[key] for key in ("v", "seq", "node", "model")] == [1, seq, "north", recognizer.bundle.id]
    accepted_count = sum(decision.label is not None for decision in expected)
    assert 0 < accepted_count < len(expected)
    status = consumer.wait_for_status(lambda status: status["counts"]["received"] == len(expected))
    assert (status["counts"]["recognized"], status["models"]) == (accepted_count, [recognizer.bundle.id])


def test_serve_threads_keeps_decisions_and_stops_workers(start_command, context, thermal_bundle):
    node = start_command("serve", thermal_bundle, *LONG_BUDGET_ARGS, "--threads", 2)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    chips = [
        chip
        for label in (*thermal.KNOWN_CLASSES, thermal.UNKNOWN_CLASS)
        for chip in thermal.simulate_chips(label, 30, seed=1)
    ]
    for seq, chip in enumerate(chips):
        feed.send(chip, seq)
    decisions = sort_by_seq(consumer.receive_messages(len(chips)))
    expected = Recognizer.load(thermal_bundle).classify(chips)
    assert [[decision[key] for key in DECISION_KEYS] for decision in decisions] == [
        [getattr(decision, key) for key in DECISION_KEYS] for decision in expected
    ]
    # `stop` returns only when the log's pipe closes, which also requires the worker process to exit.
    assert node.stop() == 0
    assert "worker process" not in "".join(node.log)


def test_serve_copies_chip_keys_to_decision(start_command, context, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish, ["decision/mast%201%2Fb/"])
    fields = {"stream": b"\x00\xff", "time_ns": [5, 6], "track": ["t", None], "meta": [{"box": [1, 2]}, None]}
    message = make_chip_map(radar_chips[:2], 7, "mast 1/b", **fields)
    RawFeed(context, node.listen).socket.send_multipart([b"chip/mast%201%2Fb/", msgpack.packb(message)])
    first, second = sort_by_seq(consumer.receive_messages(2))
    assert [first[key] for key in ("seq", *fields)] == [7, b"\x00\xff", 5, "t", {"box": [1, 2]}]
    assert [second[key] for key in ("seq", *fields, "masses")] == [8, b"\x00\xff", 6, None, None, None]
    assert max(first["masses"], key=first["masses"].get) == first["best"]


def test_serve_rejects_malformed_message_and_serves_next_chip(start_command, context, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    large_chip = np.pad(radar_chips[0].astype(np.uint16), 464)
    valid_payload = msgpack.packb(make_chip_map(radar_chips[0], sensor="other"))
    topic = b"chip/other/"
    malformed_messages = [
        [topic, b"\xdd\xff\xff\xff\xff"],
        [topic, valid_payload[: len(valid_payload) // 2]],
        [topic, valid_payload + b"\x00"],
        [topic, b"\x81\xa4meta" + b"\x91" * 100_000],
        [topic],
        [valid_payload],
        [topic, valid_payload, valid_payload, valid_payload, valid_payload],
    ]
    for seq, frames in enumerate(malformed_messages):
        feed.socket.send_multipart(frames)
        (rejected,) = consumer.receive_messages(1)
        assert (rejected["outcome"], rejected["reason"], rejected["level"]) == ("invalid", "malformed", 0)
        assert rejected["detail"]
        feed.send(large_chip, seq)
        assert consumer.receive_messages(1)[0]["best"] == "carrier"
    feed.send(np.stack([radar_chips[0], radar_chips[0] * np.nan, radar_chips[0] * 0]), len(malformed_messages))
    assert [decision["reason"] for decision in consumer.receive_messages(3)] == [None, "malformed", "unfamiliar"]
    counts = consumer.wait_for_status(lambda status: status["counts"]["received"] == 2 * len(malformed_messages) + 3)[
        "counts"
    ]
    assert (counts["invalid"], counts["lost"]) == (len(malformed_messages) + 1, 0)


def test_serve_rejects_sensors_over_limit(start_command, context, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    for index in range(MAX_SENSORS + 1):
        feed.send(np.zeros((2, 2), np.uint8), sensor=f"s{index}")
    rejected = [decision for decision in consumer.receive_messages(MAX_SENSORS + 1) if decision["outcome"] == "invalid"]
    assert [(decision["sensor"], decision["reason"]) for decision in rejected] == [(f"s{MAX_SENSORS}", "too_large")]


@pytest.mark.parametrize("node_binds", [True, False])
def test_publisher_loses_no_chip_at_startup(start_command, context, hpsmcf_bundle, radar_chips, node_binds):
    address = f"tcp://127.0.0.1:{find_free_port()}"
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS, "--listen" if node_binds else "--connect", address)
    consumer = RawConsumer(context, node.publish)
    for _ in range(30):
        with Publisher(address if node_binds else f"@{address}") as feed:
            for chip in radar_chips[:10]:
                feed.send(chip)
        assert [decision["seq"] for decision in sort_by_seq(consumer.receive_messages(10))] == list(range(10))
    assert consumer.wait_for_status(lambda status: status["counts"]["received"] == 300)["counts"]["lost"] == 0


def test_serve_routes_chip_to_matching_bundle(start_command, context, hpsmcf_bundle, thermal_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, thermal_bundle, *LONG_BUDGET_ARGS, "--route", "mast=thermal")
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    thermal_chip = thermal.simulate_chips(thermal.KNOWN_CLASSES[0], 1, seed=1)[0]

    def classify_chip(chip, **fields):
        feed.send(chip, **fields)
        (decision,) = consumer.receive_messages(1)
        return decision["best"] or decision["detail"]

    assert classify_chip(radar_chips[0], modality="sar") == classify_chip(radar_chips[0], modality="SAR") == "carrier"
    assert (
        classify_chip(thermal_chip, modality="thermal")
        == classify_chip(thermal_chip, sensor="mast")
        == thermal.KNOWN_CLASSES[0]
    )
    assert "--route" in classify_chip(thermal_chip)
    assert "'sonar'" in classify_chip(thermal_chip, modality="sonar")
    detail = classify_chip(thermal_chip, sensor="mast", modality="sar")
    assert "'sar'" in detail
    assert "'thermal'" in detail


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_serve_decides_every_chip_on_signal(start_command, context, hpsmcf_bundle, radar_chips, signal_number):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    feed.send(np.tile(radar_chips, (25, 1, 1)))
    consumer.receive_messages(1)
    assert node.stop(signal_number) == 0
    consumer.receive_messages(1999)
    consumer.wait_for_status(lambda status: status["counts"]["received"] == 2000)


def test_watch_prints_decisions_for_sent_files(start_command, hpsmcf_bundle, radar_directory):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    json_watch = start_command("watch", "--connect", node.publish, "--json", "--count", 90)
    text_watch = start_command("watch", "--connect", node.publish)
    for watcher in (json_watch, text_watch):
        watcher.wait_for_log("watching")
    run_cli("send", radar_directory, "--to", node.listen, "--rate", 2000)
    assert json_watch.wait() == 0
    decisions = sort_by_seq(map(json.loads, json_watch.output))
    expected = Recognizer.load(hpsmcf_bundle).classify([read_chip(decision["meta"]["path"]) for decision in decisions])
    assert [decision["label"] for decision in decisions] == [decision.label for decision in expected]
    assert len({decision["meta"]["path"] for decision in decisions}) == 90
    assert text_watch.stop(signal.SIGINT) == 0
    assert "files #0" in text_watch.output[0]
    wait_until_finished(node.publish, "files")


def test_subscriber_receives_decisions_for_published_chips(start_command, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    with Subscriber(node.publish).wait_for_nodes() as consumer, Publisher(node.listen, "mast") as feed:
        assert [feed.send(radar_chips[:2]), feed.send(radar_chips[20], meta={"at": np.float32(1.5)})] == [0, 2]
        decisions = [decision for _, decision in zip(range(3), consumer, strict=False)]
        assert [decision.best for decision in decisions] == ["carrier", "carrier", "tank"]
        assert decisions[2].meta == {"at": 1.5}
        assert (consumer.receive(0), consumer.missed) == (None, 0)
        with pytest.raises(ChipnodeError, match="shape"):
            feed.send(np.zeros(5))


def test_example_feed_and_consumer_work_with_node(start_command, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    feed, consumer = (PROJECT_ROOT / "docs/examples" / name for name in ("feed.py", "consumer.py"))
    with subprocess.Popen(
        [sys.executable, consumer, node.publish], stdout=subprocess.PIPE, text=True
    ) as consumer_process:
        try:
            assert consumer_process.stdout.readline().startswith("status/")
            subprocess.run([sys.executable, feed, node.listen], check=True)
            lines = (line for line in consumer_process.stdout if line.startswith("decision/"))
            assert [next(lines) for _ in range(10)] == ["decision/mast/ unfamiliar\n"] * 10
        finally:
            consumer_process.kill()


def test_serve_and_send_report_usage_errors_on_one_line(start_command, hpsmcf_bundle, radar_directory):
    used_endpoint = start_command("serve", hpsmcf_bundle).listen
    serve_args = ("serve", hpsmcf_bundle, "--publish", EPHEMERAL_ENDPOINT, "--listen")
    assert used_endpoint in run_cli_expecting_error(*serve_args, used_endpoint)
    assert "5555" in run_cli_expecting_error(*serve_args, "5555")
    assert "--budget-ms" in run_cli_expecting_error(*serve_args, EPHEMERAL_ENDPOINT, "--budget-ms", 0)
    assert "'thermal'" in run_cli_expecting_error(*serve_args, EPHEMERAL_ENDPOINT, "--route", "mast=thermal")
    assert "bundle" in run_cli_expecting_error("serve").lower()
    unused_endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    assert unused_endpoint in run_cli_expecting_error("send", radar_directory, "--to", unused_endpoint, "--wait-s", 0.1)
