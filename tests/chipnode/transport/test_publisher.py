"""`Publisher`, against plain ZeroMQ sockets."""

import threading
from contextlib import suppress

import msgpack
import numpy as np
import pytest
import zmq

from chipnode import Publisher
from chipnode.transport import blocking_socket
from tests.harness import EPHEMERAL_ENDPOINT, TIMEOUT_S

CHIP = np.eye(32, dtype=np.uint8)


def bind_receiver(context, socket_type, endpoint=EPHEMERAL_ENDPOINT, **options):
    socket = context.socket(socket_type)
    for name, value in ({"rcvtimeo": TIMEOUT_S * 1000} | options).items():
        setattr(socket, name, value)
    socket.bind(endpoint)
    return socket, socket.last_endpoint.decode()


class FakeNode(threading.Thread):
    """A thread that collects messages up to the first heartbeat with `last_seq >= 0`.

    A SUB socket sends its subscription only while it is being read, so the reading needs its own thread.
    """

    def __init__(self, context, push=False):
        super().__init__(daemon=True)
        self.socket, self.address = bind_receiver(context, zmq.PULL if push else zmq.SUB)
        if not push:
            self.socket.subscribe("")
        self.messages = []
        self.start()

    def run(self):
        while not self.messages or self.messages[-1][1].get("last_seq", -1) < 0:
            topic, payload = self.socket.recv_multipart()
            self.messages.append((topic, msgpack.unpackb(payload)))


@pytest.mark.parametrize("push", [False, True])
@pytest.mark.parametrize("sent_frame_count", [0, 1, 2])
def test_send_recovers_from_interrupt_between_frames(context, monkeypatch, push, sent_frame_count):
    node = FakeNode(context, push)
    original_send = blocking_socket.send_frame
    frames = []

    def send_then_interrupt(*arguments):
        if len(frames) < sent_frame_count:
            frames.append(original_send(*arguments))
        if len(frames) == sent_frame_count:
            raise KeyboardInterrupt

    with Publisher(node.address, push=push, heartbeat=False, wait_s=TIMEOUT_S) as publisher:
        publisher.send(CHIP)
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(blocking_socket, "send_frame", send_then_interrupt)
            publisher.send(CHIP)
        publisher.heartbeat()
        publisher.send(CHIP)
    node.join()
    assert [message.get("seq") for _, message in node.messages] == [0, *[1] * (1 + sent_frame_count // 2), None]


def test_publisher_numbers_chips_and_heartbeats_per_sensor(context):
    node = FakeNode(context)
    with Publisher(node.address, "bow", heartbeat=False).wait_for_nodes(TIMEOUT_S) as publisher:
        publisher.heartbeat("mast")
        assert [publisher.send(CHIP), publisher.send(CHIP, sensor="stern"), publisher.send(CHIP, box=np.arange(4))] == [
            0,
            0,
            1,
        ]
        publisher.heartbeat("stern")
        node.join()
    topics, messages = zip(*node.messages, strict=True)
    assert topics == (b"chip/mast/", b"chip/bow/", b"chip/stern/", b"chip/bow/", b"chip/stern/")
    assert (messages[0]["last_seq"], messages[3]["box"], messages[4]["last_seq"]) == (-1, [0, 1, 2, 3], 0)


def test_close_delivers_all_chips_under_ipc_backpressure(context, tmp_path):
    socket, address = bind_receiver(context, zmq.PULL, f"ipc://{tmp_path}/in", rcvhwm=4)
    publisher = Publisher(address, push=True, heartbeat=False)
    for _ in range(60):
        publisher.send(CHIP)
    (close_thread := threading.Thread(target=publisher.close)).start()
    close_thread.join(0.3)
    assert [msgpack.unpackb(socket.recv_multipart()[1]).get("seq") for _ in range(61)] == [*range(60), None]
    close_thread.join()


def test_publisher_limits_queue_by_bytes(context, monkeypatch):
    monkeypatch.setattr(blocking_socket, "MAX_UNSENT_BYTES", 8 << 20)
    socket, address = bind_receiver(context, zmq.SUB, rcvhwm=1, rcvbuf=65536)
    socket.subscribe("")
    large_chip = np.zeros((1024, 1024), np.uint8)
    with Publisher(address, wait_s=0, heartbeat=False) as publisher:
        publisher.send(CHIP)
        while not socket.poll(10):
            publisher.send(CHIP)
        for _ in range(100):
            publisher.send(large_chip)
        large_count = 0
        while large_count < 8 or socket.poll(200):
            large_count += len(socket.recv_multipart()[1]) > large_chip.nbytes
    assert large_count < 30
