"""End-to-end tests of `serve --pull`, which applies backpressure instead of dropping chips."""

import json
import signal
import subprocess
import threading
import time

import numpy as np
import pytest
import zmq

from chipnode import Publisher, Subscriber
from chipnode.utils.child_process import ChildProcess
from tests.harness import TIMEOUT_S, RawConsumer, RawFeed, wait_until

BLANK_CHIPS = np.zeros((100, 16, 16), np.uint8)


def start_push_thread(node, chips, **fields):
    def send_chips():
        with Publisher(node.listen, push=True, wait_s=TIMEOUT_S) as feed:
            for chip in chips:
                feed.send(chip, **fields)

    thread = threading.Thread(target=send_chips, daemon=True)
    thread.start()
    return thread


def wait_for_problem(status_consumer, substring):
    """Return the first status with a problem that contains `substring`."""
    return status_consumer.wait_for_status(lambda status: any(substring in problem for problem in status["problems"]))


def test_lossless_node_waits_for_absent_or_slow_consumer(start_command, context, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, "--pull", "--budget-ms", 0.001)
    status_consumer = RawConsumer(context, node.publish, topics=())

    def send_chips():
        with Publisher(node.listen, push=True, wait_s=60) as feed:
            for seq in range(6000):
                feed.send(radar_chips[seq % 80], budget_ms=0.001, meta={"padding": "x" * 4000})

    push_thread = threading.Thread(target=send_chips)
    push_thread.start()
    blocked_counts = status_consumer.wait_for_status(lambda status: status["counts"]["received"])["counts"]
    assert status_consumer.wait_for_status(lambda status: True)["counts"] == blocked_counts
    assert push_thread.is_alive()
    decisions = RawConsumer(context, node.publish, rcvhwm=1, rcvbuf=65536).receive_messages(6000)
    push_thread.join()
    assert [decision["seq"] for decision in decisions] == list(range(6000))
    assert {decision["reason"] for decision in decisions} <= {None, "unfamiliar", "ambiguous", "conflict"}


def test_send_push_waits_until_chips_are_sent(start_command, context, hpsmcf_bundle, tmp_path):
    for index in range(500):
        np.save(tmp_path / f"{index}.npy", np.zeros((256, 256), np.uint8))
    node = start_command("serve", hpsmcf_bundle, "--pull")
    sender = start_command("send", tmp_path, "--to", node.listen, "--push", "--wait-s", 2)
    status_consumer = RawConsumer(context, node.publish, topics=())
    assert node.publish in status_consumer.wait_for_status(lambda status: status["problems"])["problems"][0]
    for _ in range(5):
        status_consumer.wait_for_status(lambda status: True)
    # The consumer does not subscribe to this rejection's topic, and it must not block later decisions.
    RawFeed(context, node.listen, kind=zmq.PUSH).socket.send(b"junk")
    assert len(RawConsumer(context, node.publish, ["decision/files/"]).receive_messages(500)) == 500
    assert sender.wait() == 0


def test_lossless_node_never_sheds_large_chips(start_command, context, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, "--pull")
    push_thread = start_push_thread(node, [np.pad(radar_chips[0].astype(np.uint16), 464)] * 200)
    wait_for_problem(RawConsumer(context, node.publish, topics=()), node.publish)
    assert {decision["best"] for decision in RawConsumer(context, node.publish).receive_messages(200)} == {"carrier"}
    push_thread.join()


def test_lossless_node_counts_track_subscriber_but_not_console_as_consumer(start_command, context, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, "--pull")
    status_consumer = RawConsumer(context, node.publish, topics=())
    start_command("console", "--connect", node.publish, "--http", 0)
    # The node publishes this topic only once the console has subscribed to it, after subscribing to tracks.
    RawConsumer(context, node.publish, ["health"]).receive_messages(1, "health/")
    start_push_thread(node, [BLANK_CHIPS] * 2, track="a").join()
    wait_for_problem(status_consumer, node.publish)
    push_thread = start_push_thread(node, [BLANK_CHIPS] * 48, track="a")
    tracks = RawConsumer(context, node.publish, ["track/"], rcvhwm=1).receive_messages(5000, "track/")
    assert [track["looks"] for track in tracks] == list(range(1, 5001))
    push_thread.join()


def test_lossless_node_tolerates_pause_longer_than_heartbeat_timeout(start_command, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, "--pull")
    with Subscriber(node.publish).wait_for_nodes(TIMEOUT_S) as consumer:
        push_thread = start_push_thread(node, [BLANK_CHIPS] * 100)
        time.sleep(11)
        assert [consumer.receive(TIMEOUT_S).seq for _ in range(10_000)] == list(range(10_000))
    push_thread.join()


def test_lossless_node_bounds_and_reports_loss_to_disconnected_consumer(start_command, context, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, "--pull")
    status_consumer = RawConsumer(context, node.publish, topics=())
    with Subscriber(node.publish).wait_for_nodes(TIMEOUT_S):
        push_thread = start_push_thread(node, [BLANK_CHIPS] * 200)
        assert wait_for_problem(status_consumer, "stopped reading")["counts"]["received"] < 4000
    wait_for_problem(status_consumer, "`seq`")
    next_consumer = RawConsumer(context, node.publish)
    first_seq = next_consumer.receive_messages(1)[0]["seq"]
    assert first_seq < 4000
    decisions = next_consumer.receive_messages(19_999 - first_seq)
    assert [decision["seq"] for decision in decisions] == list(range(first_seq + 1, 20_000))
    push_thread.join()


def test_lossless_node_does_not_count_sequence_gaps_as_lost(start_command, context, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, "--pull")
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen, kind=zmq.PUSH)
    for seq in range(0, 2000, 200):
        feed.send(BLANK_CHIPS, seq)
    consumer.receive_messages(1000)
    assert node.stop(signal.SIGINT) == 0
    assert "received 1000, recognized 0, cannot_recognize 1000, late 0, invalid 0, lost 0" in node.log[-1]


@pytest.fixture
def start_blocked_watch():
    """Return a function that starts `watch` on a node, with a standard output that is not read."""
    processes = []

    def start_watch(node):
        processes.append(ChildProcess("watch", "--json", "--connect", node.publish, stdout=subprocess.PIPE))
        wait_until(lambda: processes[-1].log, "watch to start")
        return processes[-1]

    yield start_watch
    for process in processes:
        process.stop(signal.SIGKILL)
        process.popen.stdout.close()


def test_watch_loses_no_decision_on_sigterm(start_command, context, start_blocked_watch, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, "--pull")
    watch = start_blocked_watch(node)
    push_thread = start_push_thread(node, [BLANK_CHIPS] * 80)
    RawConsumer(context, node.publish, topics=()).wait_for_status(lambda status: status["counts"]["received"] > 1500)
    watch.popen.terminate()
    seqs = [json.loads(line)["seq"] for line in watch.popen.stdout]
    assert watch.wait() == 0
    assert 0 < len(seqs) < 8000
    with Subscriber(node.publish) as next_consumer:
        seqs += [next_consumer.receive(TIMEOUT_S).seq for _ in range(8000 - len(seqs))]
    push_thread.join()
    assert seqs == list(range(8000))
    assert node.stop() == 0
    assert node.log[-1].endswith("lost 0, undelivered 0\n")


def test_lossless_node_reports_a_killed_watch(start_command, context, start_blocked_watch, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, "--pull")
    watch = start_blocked_watch(node)
    # These decisions fit in the consumer's buffers, so only its missing acknowledgement shows the loss.
    start_push_thread(node, [BLANK_CHIPS] * 8).join()
    status_consumer = RawConsumer(context, node.publish, topics=())
    status_consumer.wait_for_status(lambda status: status["counts"]["received"] == 800)
    watch.stop(signal.SIGKILL)
    wait_for_problem(status_consumer, "`seq`")
    assert node.stop() == 1
    lost_count = 800 - watch.popen.stdout.read().count("\n")
    assert 0 < lost_count <= int(node.wait_for_log(r"stopped;.* undelivered (\d+)")[1]) <= 800


def test_lossless_node_exits_with_1_if_it_never_had_a_consumer(start_command, context, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, "--pull")
    start_push_thread(node, [BLANK_CHIPS[:1]]).join()
    RawConsumer(context, node.publish, topics=()).wait_for_status(lambda status: status["counts"]["received"])
    assert node.stop() == 1
    assert "--pull" in node.log[-1]
    node.wait_for_log(r"undelivered 1\n")


def test_lossless_node_keeps_tracks_and_sensors_alive_while_blocked(start_command, context, sar_bundle, radar_chips):
    node = start_command("serve", sar_bundle, "--pull", "--track-expiry-s", 1.5, "--stale-s", 1.5)
    alerts = RawConsumer(context, node.publish, ["sighting/"])
    feed = RawFeed(context, node.listen, kind=zmq.PUSH)
    feed.send(radar_chips[:8], 0, track="a")
    (first_message,) = alerts.receive_messages(1, "sighting/")
    feed.send(np.zeros((3000, 2, 2), np.uint8), 8)
    feed.send(radar_chips[:8], 3008, track="a")
    blocked_at_s = alerts.wait_for_status(lambda status: True)["uptime_s"]
    assert alerts.wait_for_status(lambda status: status["uptime_s"] > blocked_at_s + 3)["stale"] == []
    RawConsumer(context, node.publish).receive_messages(3016)
    wait_until(
        lambda: alerts.receive_messages(1, "sighting/")[0].items() >= {"id": first_message["id"], "looks": 16}.items()
    )
