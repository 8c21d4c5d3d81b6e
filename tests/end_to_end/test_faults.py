"""End-to-end tests of a node with feeds and consumers that overload it, stall, restart or send invalid messages."""

import re
import select
import signal
import socket
import threading
import time
from collections import Counter

import msgpack
import numpy as np
import pytest

from chipnode import ChipnodeError, Publisher, Subscriber
from chipnode.protocol.validation import MAX_MESSAGE_BYTES
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.decision import OUTCOMES
from chipnode.transport.input_socket import MAX_FRAME_BYTES
from tests.harness import EPHEMERAL_ENDPOINT, LONG_BUDGET_ARGS, RawConsumer, RawFeed, find_free_port, wait_until


def wait_for_counts(consumer, sent_count):
    """Wait until the status accounts for `sent_count` chips, check that it does so exactly, and return its counts."""
    status = consumer.wait_for_status(
        lambda status: status["counts"]["received"] + status["counts"]["lost"] >= sent_count
    )
    counts = status["counts"]
    assert sum(counts[outcome] for outcome in OUTCOMES) + counts["lost"] == sent_count
    return counts


def test_node_accounts_for_every_chip_under_overload(start_command, context, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, "--budget-ms", 5)
    consumer = RawConsumer(context, node.publish)
    with Publisher(node.listen, wait_s=0) as feed:
        feed.wait_for_nodes()
        feed.send(radar_chips[0])
        consumer.receive_messages(1)
        # Suspending the node guarantees that ZeroMQ drops chips at its high-water marks.
        node.popen.send_signal(signal.SIGSTOP)
        for seq in range(1, 20_000):
            feed.send(radar_chips[seq % 80])
            if seq == 10_000:
                node.popen.send_signal(signal.SIGCONT)
        counts = wait_for_counts(consumer, 20_000)
    assert counts["lost"] > 0
    decisions = consumer.receive_messages(counts["received"] - 1)
    assert len({decision["seq"] for decision in decisions}) == len(decisions)
    assert Counter(decision["outcome"] for decision in decisions)["late"] in (counts["late"], counts["late"] - 1)


def test_node_counts_gaps_restarts_and_trailing_loss(start_command, context, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    for stream, seqs in (("first", (0, 1, 4)), ("second", (2, 3))):
        for seq in seqs:
            feed.send(radar_chips[0], seq, stream=stream, dtype="uint8" if seq else "bad")
        feed.send_map({"v": 1, "sensor": "radar", "stream": stream, "last_seq": 9})
    counts = wait_for_counts(consumer, 20)
    assert (counts["received"], counts["invalid"]) == (5, 1)


def test_node_does_not_starve_slow_sensor(start_command, context, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    small_chips = np.random.default_rng(0).integers(0, 256, (4000, 8, 8), np.uint8)
    for index in range(5):
        feed.send(small_chips, index * len(small_chips), "fast")
    feed.send(radar_chips[0], 0, "slow")
    sensor_order = [decision["sensor"] for decision in consumer.receive_messages(20_001)]
    assert sensor_order.index("slow") < 10_000


def test_stalled_consumer_blocks_neither_other_consumers_nor_shutdown(start_command, context, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    stalled_consumer = RawConsumer(context, node.publish, rcvhwm=1, rcvbuf=4096)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    for index in range(5):
        feed.send(np.zeros((1000, 2, 2), np.uint8), index * 1000, meta={"padding": "x" * 4000})
    consumer.receive_messages(5000)
    assert node.stop() == 0
    assert stalled_consumer.receive_messages(1)[0]["seq"] == 0


@pytest.mark.parametrize("size", [MAX_MESSAGE_BYTES, MAX_FRAME_BYTES])
def test_node_serves_chips_after_oversized_frame(start_command, context, hpsmcf_bundle, radar_chips, size):
    feed = RawFeed(context, EPHEMERAL_ENDPOINT, bind=True, xpub_verbose=True)
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS, "--connect", feed.address)
    consumer = RawConsumer(context, node.publish)
    feed.wait_for_node()
    feed.send(radar_chips[0], 0)
    consumer.receive_messages(1)
    feed.send(np.zeros((1, size), np.uint8), 1)
    if size == MAX_FRAME_BYTES:
        feed.wait_for_node()
    else:
        assert [(rejected["seq"], rejected["reason"]) for rejected in consumer.receive_messages(1)] == [
            (1, "too_large")
        ]
    feed.send(radar_chips[0], 2)
    assert consumer.receive_messages(1)[0]["best"] == "carrier"
    wait_for_counts(consumer, 3)


class TcpProxy:
    """A TCP proxy to `target`. `stop_forwarding` simulates a link failure: open connections stay open but idle."""

    def __init__(self, target):
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._server.getsockname()[1]}"
        self._peers = {}
        self._sockets = [self._server]
        self._is_running = True
        self._thread = threading.Thread(target=self._forward_data)

    def stop_forwarding(self):
        self._peers = {}

    def _forward_data(self):
        while self._is_running:
            for ready_socket in select.select([self._server, *self._peers], [], [], 0.05)[0]:
                if ready_socket is self._server:
                    client_socket = ready_socket.accept()[0]
                    target_socket = socket.create_connection(self._target)
                    self._peers |= {client_socket: target_socket, target_socket: client_socket}
                    self._sockets += [client_socket, target_socket]
                elif (peer := self._peers.get(ready_socket)) and (data := ready_socket.recv(65536)):
                    peer.sendall(data)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._is_running = False
        self._thread.join()
        for connection in self._sockets:
            connection.close()


def test_node_reports_stale_sensor_and_reconnects_after_link_failure(
    start_command, context, hpsmcf_bundle, radar_chips
):
    feed = RawFeed(context, EPHEMERAL_ENDPOINT, bind=True, xpub_verbose=True)
    with TcpProxy(feed.address) as proxy:
        node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS, "--connect", proxy.address, "--stale-s", 2)
        consumer = RawConsumer(context, node.publish)
        feed.wait_for_node()
        feed.send(radar_chips[0], 0)
        consumer.receive_messages(1)
        proxy.stop_forwarding()
        consumer.wait_for_status(lambda status: status["stale"] == ["radar"])
        feed.wait_for_node()
        feed.send(radar_chips[0], 1)
        assert consumer.receive_messages(1)[0]["seq"] == 1
        consumer.wait_for_status(lambda status: not status["stale"])


def test_connection_survives_suspension_of_either_peer(start_command, context, hpsmcf_bundle, radar_directory):
    """Suspend each peer, with chips in transit, for four status intervals of an independent node."""
    reference_consumer = RawConsumer(context, start_command("serve", hpsmcf_bundle).publish)
    address = f"tcp://127.0.0.1:{find_free_port()}"
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS, "--connect", address)
    with Subscriber(node.publish).wait_for_nodes() as consumer:
        sender = start_command("send", radar_directory, "--to", f"@{address}", "--rate", 15)
        seqs = []
        for suspended_process in (sender, node):
            seqs.append(consumer.receive(60).seq)
            suspended_process.popen.send_signal(signal.SIGSTOP)
            while reference_consumer.socket.poll(0):
                reference_consumer.wait_for_status(lambda status: True)
            for _ in range(4):
                reference_consumer.wait_for_status(lambda status: True)
            suspended_process.popen.send_signal(signal.SIGCONT)
        seqs += [consumer.receive(60).seq for _ in range(88)]
    assert sorted(seqs) == list(range(90))


def test_reload_loses_no_chip_and_keeps_old_bundle_on_error(
    start_command, context, hpsmcf_bundle, sar_bundle, radar_chips, tmp_path
):
    path = tmp_path / "live.chipnode"
    path.write_bytes(hpsmcf_bundle.read_bytes())
    old_bundle = Bundle.load(hpsmcf_bundle)
    new_bundle = Bundle.load(sar_bundle)
    node = start_command("serve", path, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    decisions = []

    def send_and_get_model_id():
        for seq in range(len(decisions), len(decisions) + 20):
            feed.send(radar_chips[0], seq)
        decisions.extend(consumer.receive_messages(20))
        return decisions[-1]["model"]

    path.write_bytes(b"truncated file")
    node.popen.send_signal(signal.SIGHUP)
    (problem,) = consumer.wait_for_status(lambda status: status["problems"])["problems"]
    assert path.name in problem
    node.wait_for_log(re.escape(problem))
    assert send_and_get_model_id() == old_bundle.id

    new_bundle.save(path)
    node.popen.send_signal(signal.SIGHUP)
    wait_until(lambda: send_and_get_model_id() == new_bundle.id)
    assert sorted(decision["seq"] for decision in decisions) == list(range(len(decisions)))
    assert {decision["best"] for decision in decisions} == {"carrier"}
    assert not consumer.wait_for_status(lambda status: status["models"] == [new_bundle.id])["problems"]


def test_publisher_close_raises_if_chips_are_unsent(start_command, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle)
    feed = Publisher(node.listen, wait_s=0.2).wait_for_nodes(60)
    node.popen.send_signal(signal.SIGSTOP)
    for _ in range(100):
        feed.send(np.zeros((1000, 1000), np.uint8))
    with pytest.raises(ChipnodeError, match=re.escape(node.listen)):
        feed.close()


def test_publisher_close_reports_last_seq_after_dropping(start_command, context, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish, topics=())
    with Publisher(node.listen, wait_s=0).wait_for_nodes(60) as feed:
        node.popen.send_signal(signal.SIGSTOP)
        for _ in range(5000):
            feed.send(radar_chips[0])
        node.popen.send_signal(signal.SIGCONT)
    assert wait_for_counts(consumer, 5000)["lost"] > 0


def test_node_charges_own_stall_but_not_upstream_delay(start_command, context, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, "--budget-ms", 500)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    for seq, delay_s in enumerate(np.random.default_rng(0).uniform(1, 30, 50)):
        feed.send(radar_chips[0], seq, "relayed", time_ns=time.time_ns() - int(delay_s * 1e9))
        assert consumer.receive_messages(1)[0]["outcome"] == "recognized"

    feed.send(radar_chips[0], 0, time_ns=time.time_ns())
    consumer.receive_messages(1)
    node.popen.send_signal(signal.SIGSTOP)
    for seq in range(1, 301):
        feed.send(radar_chips[0], seq, time_ns=time.time_ns())
    time.sleep(2)
    node.popen.send_signal(signal.SIGCONT)
    assert {decision["outcome"] for decision in consumer.receive_messages(300)} == {"late"}
    feed.send(radar_chips[0], 301, time_ns=time.time_ns())
    assert consumer.receive_messages(1)[0]["outcome"] == "recognized"


def test_node_queues_large_messages_for_their_own_budget(start_command, context, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    chips = np.resize(radar_chips, (200, *radar_chips.shape[1:])).astype(np.uint16)
    for seq in range(0, 4000, 200):
        feed.send(chips, seq, budget_ms=60_000)
    counts = wait_for_counts(consumer, 4000)
    assert (counts["late"], counts["lost"]) == (0, 0)


def test_watch_exits_with_1_if_it_missed_a_decision(start_command, context):
    node = RawFeed(context, EPHEMERAL_ENDPOINT, bind=True)
    watch = start_command("watch", "--connect", node.address, "--count", 2)
    while node.socket.recv() != b"\x01decision/":
        pass
    for decision_seq in (0, 4):
        decision = {"outcome": "late", "sensor": "radar", "decision_seq": decision_seq}
        node.socket.send_multipart([b"decision/radar/", msgpack.packb(decision)])
    assert watch.wait() == 1
    assert re.search(r"\b3\b", watch.log[-1])
