"""`chipnode replay` and `chipnode extract`, on one recording of a live node."""

import csv
import json
import re
from collections import Counter
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import pytest
import zmq

from chipnode import read_chip
from chipnode.protocol.chips import build_chip_message
from chipnode.transport.blocking_socket import BlockingSendSocket
from chipnode.transport.publisher import Publisher
from tests.harness import (
    LONG_BUDGET_ARGS,
    STORED_DIRECTORY,
    NodeProcess,
    RawConsumer,
    RawFeed,
    run_cli,
    run_cli_expecting_error,
    wait_until_finished,
)

OTHER_BUNDLE = STORED_DIRECTORY / "bundle-v1.chipnode"


class LiveRun(NamedTuple):
    directory: Path
    decisions: list
    tracks: list


@pytest.fixture(scope="module")
def live_run(hpsmcf_bundle, radar_chips, tmp_path_factory):
    """A recording of 80 tracked chips from `bow`, and then one late and one invalid chip from `stern`."""
    directory = tmp_path_factory.mktemp("recording")
    context = zmq.Context()
    node = NodeProcess(hpsmcf_bundle, "--record", directory, "--record-split-mb", 0.3, *LONG_BUDGET_ARGS)
    try:
        consumer = RawConsumer(context, node.publish, ("decision/", "track/"))
        feed = RawFeed(context, node.listen)
        decisions = []
        for seq, chip in enumerate(radar_chips):
            feed.send(chip, seq, "bow", stream="s", time_ns=10**18 + seq, track=seq // 20, meta={"n": seq})
            decisions += consumer.receive_messages(1)
        tracks = consumer.receive_messages(80, "track/")
        feed.send(radar_chips[0], 0, "stern", budget_ms=1e-6)
        decisions += consumer.receive_messages(1)
        feed.send(radar_chips[0], 1, "stern", dtype="int4")
        return LiveRun(directory, decisions + consumer.receive_messages(1), tracks)
    finally:
        node.stop()
        context.destroy(linger=0)


def parse_json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def make_comparable(message, *ignored_keys):
    """Drop the run-specific keys of `message`, and make floats approximate, as rounding depends on batch size."""
    return {
        key: pytest.approx(value, abs=1e-4) if key in ("confidence", "masses") and value else value
        for key, value in message.items()
        if key not in ("node", "latency_ms", *ignored_keys)
    }


def test_replay_reproduces_live_decisions_deterministically(live_run, hpsmcf_bundle):
    result = run_cli("replay", live_run.directory, "--model", hpsmcf_bundle, "--json")
    replayed = parse_json_lines(result)
    assert [message.keys() for message in replayed] == [decision.keys() for decision in live_run.decisions]
    for message, decision in zip(replayed, live_run.decisions, strict=True):
        if decision["outcome"] == "late":
            assert message["label"] == "carrier"
        else:
            assert make_comparable(decision).items() <= message.items()
    assert re.search(r"late +recognized carrier +1 +changed\n1 of 82 ", result.stderr)
    assert run_cli("replay", live_run.directory, "--model", hpsmcf_bundle, "--json").stdout == result.stdout


def test_replay_reports_changes_with_other_bundle(live_run):
    def format_outcome(decision):
        return " ".join(filter(None, (decision["outcome"], decision["label"])))

    replayed = parse_json_lines(run_cli("replay", live_run.directory, "--model", OTHER_BUNDLE, "--json"))
    transitions = [
        (format_outcome(recorded_outcome), format_outcome(replayed_outcome))
        for recorded_outcome, replayed_outcome in zip(live_run.decisions, replayed, strict=True)
    ]
    result = run_cli("replay", live_run.directory, "--model", OTHER_BUNDLE, "--json", "--changed")
    rows = [re.split(r"  +", line) for line in result.stderr.splitlines()[1:-1]]
    assert {
        (recorded_outcome, replayed_outcome): int(count) for recorded_outcome, replayed_outcome, count, *_ in rows
    } == Counter(transitions)
    changed_metas = [
        message["meta"]
        for message, (recorded_outcome, replayed_outcome) in zip(replayed, transitions, strict=True)
        if recorded_outcome != replayed_outcome
    ]
    assert [message["meta"] for message in parse_json_lines(result)] == changed_metas
    assert len(changed_metas) > 1


def test_replay_tracks_match_live_tracks(live_run, hpsmcf_bundle):
    replayed = parse_json_lines(run_cli("replay", live_run.directory, "--model", hpsmcf_bundle, "--json", "--tracks"))
    keys = ("track", "outcome", "label", "looks", "sensors")
    assert [[message[key] for key in keys] for message in replayed] == [
        [message[key] for key in keys] for message in live_run.tracks
    ]
    assert [message["label"] for message in replayed if message["looks"] == 20] == ["carrier", "tank", "truck", None]


def test_replay_to_node_reproduces_live_decisions(start_command, context, live_run, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    result = run_cli("replay", live_run.directory, "--to", node.listen, "--speed", 2, "--wait-s", 60)
    # 81 chips are sent, and the one without pixels is skipped.
    assert re.search(r"(?s) 81\b.* 1\b", result.stderr)
    replayed = [message for message in consumer.receive_messages(81) if message["sensor"] == "bow"]
    for message, decision in zip(sorted(replayed, key=itemgetter("seq")), live_run.decisions[:80], strict=True):
        assert make_comparable(decision, "time_ns", "decision_seq").items() <= message.items()
        assert message["time_ns"] > 1.7e18
    wait_until_finished(node.publish, "bow", "stern")


def test_replay_loop_runs_until_stopped_without_loss(start_command, context, live_run, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, "--pull")
    consumer = RawConsumer(context, node.publish)
    options = ("--push", "--loop", "--speed", 0, "--sensor", "bow", "--wait-s", 60)
    replay = start_command("replay", live_run.directory, "--to", node.listen, *options)
    assert [message["seq"] for message in consumer.receive_messages(200)] == [*range(80), *range(80), *range(40)]
    assert replay.stop() == 0
    assert consumer.wait_for_status(lambda status: status["counts"]["received"] >= 200)["counts"]["lost"] == 0


def test_publisher_interrupt_at_stream_restart_counts_no_loss(
    start_command, context, hpsmcf_bundle, radar_chips, monkeypatch
):
    node = start_command("serve", hpsmcf_bundle, "--pull")
    consumer = RawConsumer(context, node.publish)
    original_send = BlockingSendSocket.send

    def send_and_interrupt(*arguments):
        monkeypatch.undo()
        original_send(*arguments)
        raise KeyboardInterrupt

    with Publisher(node.listen, push=True) as publisher:
        publisher.forward(build_chip_message(radar_chips[:10], "bow", 0, stream="s", first_seq=0))
        monkeypatch.setattr(BlockingSendSocket, "send", send_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            publisher.forward(build_chip_message(radar_chips[0], "bow", 0, stream="s", first_seq=0))
    assert consumer.wait_for_status(lambda status: status["counts"]["received"] == 11)["counts"]["lost"] == 0


def test_extract_filters_chips_and_never_overwrites(live_run, radar_chips, tmp_path):
    options = ("--outcome", "cannot_recognize", "--outcome", "late", "--out", tmp_path)
    run_cli("extract", live_run.directory, *options)
    with (tmp_path / "chips.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    expected_decisions = [
        message for message in live_run.decisions if message["outcome"] in ("cannot_recognize", "late")
    ]
    assert [(row["sensor"], int(row["seq"])) for row in rows] == [
        (message["sensor"], message["seq"]) for message in expected_decisions
    ]
    assert all((read_chip(tmp_path / row["path"]) == radar_chips[int(row["seq"])]).all() for row in rows)
    assert str(tmp_path) in run_cli_expecting_error("extract", live_run.directory, *options)
    assert "unfamiliar" in run_cli_expecting_error(
        "extract", live_run.directory, "--reason", "unfamilar", "--out", tmp_path / "none"
    )

    run_cli("extract", live_run.directory, "--label", "tank", "--limit", 2, "--out", tmp_path / "tanks")
    tank_seqs = [message["seq"] for message in live_run.decisions if message["label"] == "tank"]
    assert sorted(path.name for path in (tmp_path / "tanks").glob("*.png")) == [
        f"00000{index + 1}-bow-{seq}.png"
        for index, seq in enumerate((tank_seqs[0], tank_seqs[(len(tank_seqs) + 1) // 2]))
    ]


@pytest.mark.parametrize(
    ("options", "expected_pattern"),
    [
        ((), "--to"),
        (("--model", OTHER_BUNDLE, "--loop"), "--model|--loop"),
        (("--model", OTHER_BUNDLE, "--model", STORED_DIRECTORY / "recipes-v1/sar.chipnode"), r"\b2\b.*\bsar\b"),
        (("--model", OTHER_BUNDLE, "--model", STORED_DIRECTORY / "recipes-v1/thermal.chipnode"), "modality|--route"),
        (("--model", OTHER_BUNDLE, "--sensor", "mast"), r"/recording\d+"),
        (("--model", OTHER_BUNDLE, "--start", "9", "--end", "3"), "--end"),
    ],
)
def test_replay_rejects_invalid_options(live_run, options, expected_pattern):
    assert re.search(expected_pattern, run_cli_expecting_error("replay", live_run.directory, *options))


def test_replay_fails_if_no_entry_is_readable(live_run, tmp_path):
    (tmp_path / "cut.mcap").write_bytes(min(live_run.directory.glob("*.mcap")).read_bytes()[:200])
    result = run_cli("replay", tmp_path, "--model", OTHER_BUNDLE, check=False)
    assert result.returncode == 1
    assert re.search(rf"(?s)cut\.mcap.*error: .*{re.escape(str(tmp_path))}", result.stderr)


def test_replay_and_extract_reject_non_recording(tmp_path):
    assert str(tmp_path) in run_cli_expecting_error("replay", tmp_path, "--model", OTHER_BUNDLE)
    assert str(OTHER_BUNDLE) in run_cli_expecting_error("extract", OTHER_BUNDLE, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
