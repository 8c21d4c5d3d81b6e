"""End-to-end tests of a node's memory limit."""

import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq

from benchmarks.flood import LARGE_META, MAX_RSS_BYTES, flood_node, read_memory_bytes
from chipnode import Publisher
from tests.harness import EPHEMERAL_ENDPOINT, TIMEOUT_S, RawConsumer, RawFeed


def test_node_memory_is_bounded_under_overload_with_stalled_consumer(start_command, context, thermal_bundle):
    node = start_command("serve", thermal_bundle)
    # RLIMIT_DATA also counts address space that libraries reserve per core, which is never resident.
    limit_bytes = MAX_RSS_BYTES + read_memory_bytes(node, "VmData") - read_memory_bytes(node, "VmRSS")
    resource.prlimit(node.popen.pid, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
    stalled_consumer = RawConsumer(context, node.publish, ("", "sample/", "sighting/"), rcvhwm=1)
    status_consumer = RawConsumer(context, node.publish, topics=())
    feed = RawFeed(context, node.listen)
    for seq in range(0, 112_000, 4000):
        feed.send(np.zeros((4000, 2, 2), np.uint8), seq, meta=LARGE_META)
    status_consumer.wait_for_status(lambda status: status["counts"]["received"] == 112_000)

    with ThreadPoolExecutor() as pool:
        first_future = pool.submit(flood_node, node.listen, "first", ["many chips", "most chips"], 3)
        second_future = pool.submit(flood_node, node.listen, "second", ["one large chip", "small chip"], 3)
    sent_count = 112_000 + first_future.result() + second_future.result()
    status = status_consumer.wait_for_status(
        lambda status: status["counts"]["received"] + status["counts"]["lost"] >= sent_count
    )
    assert status["counts"]["received"] + status["counts"]["lost"] == sent_count
    assert (status["counts"]["invalid"], status["problems"]) == (0, [])
    assert read_memory_bytes(node, "VmHWM") < 0.97 * MAX_RSS_BYTES
    assert stalled_consumer.receive_messages(1)[0]["meta"] == LARGE_META


def test_republish_memory_is_bounded_with_stalled_consumer(start_command, context, hpsmcf_bundle):
    node = start_command("serve", hpsmcf_bundle, "--republish", EPHEMERAL_ENDPOINT)
    stalled_consumer = context.socket(zmq.SUB)
    stalled_consumer.rcvhwm = 1
    stalled_consumer.subscribe = b""
    stalled_consumer.connect(node.wait_for_log(r"republishing chips on (.*)\n")[1])
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    for seq in range(80):
        feed.send(np.zeros((2048, 2048), np.uint16), seq)
        consumer.receive_messages(1)
    assert stalled_consumer.poll(0)
    assert read_memory_bytes(node, "VmHWM") < MAX_RSS_BYTES


@pytest.mark.parametrize("is_lossless", [False, True])
def test_node_memory_is_bounded_under_two_feeds_of_the_largest_chips(
    start_command, context, thermal_bundle, is_lossless
):
    node = start_command("serve", thermal_bundle, *["--pull"] * is_lossless)
    stalled_consumer = RawConsumer(context, node.publish, ("", "sample/"), rcvhwm=1)
    status_consumer = RawConsumer(context, node.publish, topics=())
    chip = np.random.default_rng(0).random((4000, 4000), np.float32)
    chip_count = 3 if is_lossless else 5

    def send_chips(sensor):
        with Publisher(node.listen, sensor, wait_s=TIMEOUT_S, push=is_lossless) as feed:
            for _ in range(chip_count):
                feed.send(chip, budget_ms=1000)

    with ThreadPoolExecutor() as pool:
        list(pool.map(send_chips, ("first", "second")))
    status_consumer.wait_for_status(lambda status: status["counts"]["received"] == 2 * chip_count)
    assert read_memory_bytes(node, "VmHWM") < MAX_RSS_BYTES
    stalled_consumer.socket.close(linger=0)
