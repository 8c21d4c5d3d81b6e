"""A stalled consumer must neither affect the other consumers nor cause unbounded memory use."""

from contextlib import closing

import pytest
import zmq

from chipnode.transport.lossless_socket import LosslessPublisherSocket
from chipnode.transport.publisher_socket import PUB_HIGH_WATER_MARK, PublisherSocket
from chipnode.transport.send_backlog import MAX_BACKLOG_BYTES
from chipnode.transport.sockets import Endpoint, SocketFactory
from tests.harness import EPHEMERAL_ENDPOINT, TIMEOUT_S, wait_until


@pytest.fixture
def sockets():
    with closing(SocketFactory()) as sockets:
        yield sockets


def connect_consumer(context, output, *prefixes):
    consumer = context.socket(zmq.SUB)
    consumer.rcvhwm = 1
    consumer.rcvbuf = 65536
    consumer.rcvtimeo = TIMEOUT_S * 1000
    consumer.connect(output.address)
    expected_count = output.subscription_count + len(prefixes)
    for prefix in prefixes:
        consumer.subscribe(prefix)
    wait_until(lambda: output.read_subscriptions() or output.subscription_count == expected_count)
    return consumer


def test_lossless_try_send_is_not_blocked_by_stalled_consumer(context, sockets):
    output = LosslessPublisherSocket(sockets, Endpoint.parse(EPHEMERAL_ENDPOINT, True))
    _stalled_consumer = connect_consumer(context, output, "s")
    consumer = connect_consumer(context, output, "status/")
    assert all(output.try_send(b"sample-track/a/", bytes(100)) for _ in range(2 * PUB_HIGH_WATER_MARK))
    assert output.try_send(b"status/", b"last")
    assert consumer.recv_multipart() == [b"status/", b"last"]


@pytest.mark.parametrize("output_type", [PublisherSocket, LosslessPublisherSocket])
def test_socket_disconnects_only_stalled_consumer_at_byte_limit(context, sockets, output_type):
    output = output_type(sockets, Endpoint.parse(EPHEMERAL_ENDPOINT, True))
    consumer = connect_consumer(context, output, "picture/")
    _stalled_consumer = connect_consumer(context, output, "picture/a/")
    payload = bytes(1 << 20)

    def publish_and_get_subscriptions():
        assert output.try_send(b"picture/a/", payload)
        assert consumer.recv_multipart()[1] == payload
        output.read_subscriptions()
        return output.subscriptions

    for _ in range(MAX_BACKLOG_BYTES // len(payload) - 1):
        assert publish_and_get_subscriptions() == {b"picture/", b"picture/a/"}
    wait_until(lambda: publish_and_get_subscriptions() == {b"picture/"})


def test_lossless_socket_never_disconnects_decision_consumer(context, sockets):
    output = LosslessPublisherSocket(sockets, Endpoint.parse(EPHEMERAL_ENDPOINT, True))
    stalled_consumer = connect_consumer(context, output, "decision/", "picture/")
    payload = bytes(1 << 20)
    limit_count = MAX_BACKLOG_BYTES // len(payload)
    sent_count = sum(output.try_send(b"picture/a/", payload) for _ in range(2 * limit_count))
    assert limit_count <= sent_count < limit_count + 8
    output.publish([(b"decision/a/", b"last")])
    output.flush()
    assert [stalled_consumer.recv_multipart()[0] for _ in range(sent_count + 1)][-2:] == [b"picture/a/", b"decision/a/"]
