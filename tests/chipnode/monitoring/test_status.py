import msgpack
import pytest

from chipnode.monitoring.status import MAX_STALE_SENSORS, StatusPublisher


class FakeSocket:
    def __init__(self):
        self.subscription_count = 0
        self.sent_messages = []

    def try_send(self, topic, payload):
        self.sent_messages.append((topic, msgpack.unpackb(payload)))
        return True


@pytest.mark.parametrize("publish_on_subscribe", [True, False])
def test_poll_is_true_once_per_second_and_optionally_on_subscription(publish_on_subscribe):
    socket = FakeSocket()
    publisher = StatusPublisher(socket, "north", 0, publish_on_subscribe=publish_on_subscribe)
    assert sum(publisher.poll(step / 8) for step in range(81)) == 11
    socket.subscription_count += 1
    assert [publisher.poll(10), publisher.poll(10)] == [publish_on_subscribe, False]


def test_publish_sets_node_and_uptime_and_truncates_stale():
    socket = FakeSocket()
    stale = [str(index) for index in range(100)]
    StatusPublisher(socket, "north", 100).publish(103, models=["a"], counts={"lost": 1}, problems=[], stale=stale)
    [(topic, status)] = socket.sent_messages
    assert (topic, status["node"], status["uptime_s"], status["counts"]) == (b"status/", "north", 3, {"lost": 1})
    assert status["stale"] == stale[:MAX_STALE_SENSORS]
