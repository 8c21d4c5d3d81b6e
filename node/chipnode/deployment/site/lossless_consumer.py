"""The consumer that a lossless node requires. `alerts` and the console do not count as one."""

import threading

from chipnode.deployment.site.plan import NodeConnection
from chipnode.protocol.messages import HEALTH_TOPIC, TRACK_TOPIC, HealthMessage
from chipnode.transport.subscriber import Subscriber

_RECEIVE_TIMEOUT_S = 0.1


class LosslessConsumer(threading.Thread):
    """A thread that discards a lossless node's track messages, and reports when its queue is empty.

    Args:
        connection: The node's output endpoint and keys.
    """

    def __init__(self, connection: NodeConnection) -> None:
        super().__init__(daemon=True)
        self.idle_report_count = 0
        """The number of health messages so far that reported an empty queue."""
        self._subscriber = Subscriber(connection.endpoint, topics=(TRACK_TOPIC, HEALTH_TOPIC), keys=connection.keys)
        self._stop_requested = threading.Event()

    def run(self) -> None:
        """Receive messages until `close` is called."""
        with self._subscriber as subscriber:
            while not self._stop_requested.is_set():
                message = subscriber.receive(_RECEIVE_TIMEOUT_S)
                if isinstance(message, HealthMessage) and not message.waiting:
                    self.idle_report_count += 1

    def close(self) -> None:
        """Make the thread disconnect and exit, without waiting for it."""
        self._stop_requested.set()
