"""`serve --record` and `chipnode record`."""

import json
import resource
import signal

import msgpack
import numpy as np
import pytest
from mcap.reader import make_reader

from chipnode import Publisher
from chipnode.recording.reader import list_recording_files, read_entries
from tests.harness import (
    EPHEMERAL_ENDPOINT,
    LONG_BUDGET_ARGS,
    RawConsumer,
    RawFeed,
    run_cli,
    run_cli_expecting_error,
    wait_until,
)


def read_with_mcap_library(directory):
    """Return the topic and the map of each message in a recording, read by the mcap library with CRC validation."""
    records = []
    for path in sorted(directory.glob("*.mcap")):
        with path.open("rb") as file:
            messages = make_reader(file, validate_crcs=True).iter_messages()
            records += [(channel.topic, msgpack.unpackb(message.data)) for _, channel, message in messages]
    return records


def read_recorded_seqs(directory):
    """Return the `seq` of each chip written to `directory` so far."""
    entries = (entry for path in sorted(directory.glob("*.mcap")) for entry in read_entries(path, lambda _: None))
    return [chip.message.seq for entry in entries for chip in entry.iter_chips()]


def test_serve_records_chips_with_decisions(start_command, context, hpsmcf_bundle, radar_chips, tmp_path):
    node = start_command(
        "serve", hpsmcf_bundle, "--record", tmp_path / "chips", "--record-split-mb", 0.2, *LONG_BUDGET_ARGS
    )
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    for seq, chip in enumerate(radar_chips):
        feed.send(chip, seq, "a/b", time_ns=seq, meta={"n": seq})
    live_decisions = consumer.receive_messages(80)
    feed.send(radar_chips[0], 80, "a/b", dtype="int4")
    live_decisions += consumer.receive_messages(1)
    assert node.stop() == 0

    assert len(list_recording_files(tmp_path / "chips")) > 3
    topics, entries = zip(*read_with_mcap_library(tmp_path / "chips"), strict=True)
    assert set(topics) == {"chip/a%2Fb/"}
    assert [entry["decisions"] for entry in entries] == [[decision] for decision in live_decisions]
    assert [entry.get("data") for entry in entries] == [*(chip.tobytes() for chip in radar_chips), None]
    assert entries[0]["decisions"][0]["model"] == consumer.status["models"][0]


def test_serve_reads_record_directory_from_config(start_command, hpsmcf_bundle, tmp_path):
    config = tmp_path / "node.toml"
    config.write_text(f'record = "chips"\nlisten = "{EPHEMERAL_ENDPOINT}"\npublish = "{EPHEMERAL_ENDPOINT}"')
    start_command("serve", hpsmcf_bundle, "--config", config)
    assert (tmp_path / "chips").is_dir()


def test_serve_records_pixels_of_late_chips(start_command, context, hpsmcf_bundle, radar_chips, tmp_path):
    node = start_command("serve", hpsmcf_bundle, "--record", tmp_path)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    feed.send(chips := np.concatenate([radar_chips] * 4), budget_ms=1e-6)
    assert {decision["outcome"] for decision in consumer.receive_messages(320)} == {"late"}
    node.stop()
    entries = [entry for _, entry in read_with_mcap_library(tmp_path)]
    assert b"".join(entry["data"] for entry in entries) == chips.tobytes()
    assert [decision["seq"] for entry in entries for decision in entry["decisions"]] == [*range(320)]


@pytest.mark.parametrize("chip_count", [10, 1000])
def test_replay_reads_recording_of_killed_node(
    start_command, context, hpsmcf_bundle, radar_chips, tmp_path, chip_count
):
    node = start_command("serve", hpsmcf_bundle, "--record", tmp_path, *LONG_BUDGET_ARGS)
    feed = RawFeed(context, node.listen)
    for seq in range(chip_count):
        feed.send(radar_chips[seq % 80], seq)
    wait_until(lambda: len(read_recorded_seqs(tmp_path)) == chip_count, "chips to reach the disk with no close")
    node.stop(signal.SIGKILL)
    result = run_cli("replay", tmp_path, "--model", hpsmcf_bundle, "--json")
    assert [json.loads(line)["seq"] for line in result.stdout.splitlines()] == [*range(chip_count)]
    assert str(list_recording_files(tmp_path)[-1]) in result.stderr


def test_serve_counts_unrecorded_chips_and_resumes_after_write_failure(
    start_command, context, hpsmcf_bundle, radar_chips, tmp_path
):
    node = start_command("serve", hpsmcf_bundle, "--record", tmp_path, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    feed.send(radar_chips[:10], 0)
    wait_until(lambda: len(read_recorded_seqs(tmp_path)) == 10)

    limits = resource.prlimit(node.popen.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.popen.pid, resource.RLIMIT_FSIZE, (5000, limits[1]))
    feed.send(radar_chips[10:30], 10)
    assert {decision["outcome"] for decision in consumer.receive_messages(30)} <= {"recognized", "cannot_recognize"}
    status = consumer.wait_for_status(lambda status: status["unrecorded"] == 20)
    assert status["problems"][0].startswith("20 ")
    assert str(tmp_path) in status["problems"][0]

    resource.prlimit(node.popen.pid, resource.RLIMIT_FSIZE, limits)
    feed.send(radar_chips[30:40], 30)
    consumer.receive_messages(10)
    assert node.stop() == 0
    assert read_recorded_seqs(tmp_path) == [*range(10), *range(30, 40)]
    assert len(list_recording_files(tmp_path)) == 2


def test_record_writes_feed_and_counts_lost_and_invalid_chips(
    start_command, context, hpsmcf_bundle, radar_chips, tmp_path
):
    feed = RawFeed(context, EPHEMERAL_ENDPOINT, bind=True)
    recorder = start_command("record", "--connect", feed.address, "--out", tmp_path)
    feed.wait_for_node()
    feed.send(radar_chips[:3], 0, track=["a", "b", None])
    feed.send(radar_chips[3], 3, dtype="int4")
    feed.send_map({"v": 1, "sensor": "radar", "last_seq": 5})
    feed.send(radar_chips[7], 7)
    wait_until(lambda: read_recorded_seqs(tmp_path) == [0, 1, 2, 7])
    assert recorder.stop(signal.SIGINT) == 1
    assert "recorded 4 chips; unrecorded 0, lost 3, invalid 1" in recorder.log[-2]
    assert recorder.log[-1].startswith("chipnode: error: ")
    assert read_with_mcap_library(tmp_path)[0][1]["data"] == radar_chips[:3].tobytes()
    result = run_cli("replay", tmp_path, "--model", hpsmcf_bundle, "--json")
    assert [json.loads(line)["track"] for line in result.stdout.splitlines()] == ["a", "b", None, None]
    assert "(no decision)" in result.stderr


def test_record_writes_republished_chips_over_curve(start_command, hpsmcf_bundle, radar_chips, tmp_path):
    run_cli("keygen", key_directory := tmp_path / "keys")
    node_directory = tmp_path / "inside"
    recorder_directory = tmp_path / "outside"
    node = start_command(
        "serve",
        hpsmcf_bundle,
        "--record",
        node_directory,
        "--republish",
        EPHEMERAL_ENDPOINT,
        "--keys",
        key_directory,
        *LONG_BUDGET_ARGS,
    )
    address = node.wait_for_log(r"republishing chips on (.*)\n")[1]
    recorder = start_command("record", "--connect", address, "--out", recorder_directory, "--keys", key_directory)
    with Publisher(node.listen, keys=key_directory, wait_s=60) as publisher:
        # The first recorded chip is the only indication that the recorder has subscribed.
        wait_until(lambda: publisher.send(radar_chips[0]) and read_recorded_seqs(recorder_directory))
        last_seq = publisher.send(radar_chips) + 79
    wait_until(lambda: read_recorded_seqs(recorder_directory)[-1] == last_seq)
    assert recorder.stop() == node.stop() == 0
    assert "lost 0" in recorder.log[-1]
    recorded, republished = (
        [(entry["data"], entry["decisions"]) for _, entry in read_with_mcap_library(directory)]
        for directory in (node_directory, recorder_directory)
    )
    assert republished == recorded[-len(republished) :]


def test_record_rejects_invalid_arguments(start_command, hpsmcf_bundle, tmp_path):
    node = start_command("serve", hpsmcf_bundle, "--record", tmp_path / "busy")
    assert str(tmp_path / "busy") in run_cli_expecting_error(
        "record", "--listen", EPHEMERAL_ENDPOINT, "--out", tmp_path / "busy"
    )
    assert str(hpsmcf_bundle / "below") in run_cli_expecting_error(
        "record", "--listen", EPHEMERAL_ENDPOINT, "--out", hpsmcf_bundle / "below"
    )
    assert "--connect" in run_cli_expecting_error("record", "--out", tmp_path)
    result = run_cli("record", "--connect", node.publish, "--out", tmp_path / "free", check=False)
    assert result.returncode == 1
    assert "--republish" in result.stderr.splitlines()[-1]
