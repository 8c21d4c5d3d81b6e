"""The console's subscription to one endpoint. Its traffic is bounded, whatever the node's chip rate."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import override

from chipnode.alerts.generator import EVENT_TOPICS
from chipnode.protocol.messages import FRAME_TOPIC, SAMPLE_TOPIC, SAMPLE_TRACK_TOPIC, Message, TrackMessage
from chipnode.transport.sockets import HEARTBEAT_OPTIONS, Endpoint
from chipnode.transport.subscriber import Subscriber
from chipnode.utils.interval_timer import IntervalTimer

log = logging.getLogger(__name__)

MAX_TRACKS_PER_S = 1000
"""The maximum number of track messages received from one endpoint per second."""
_MAX_BATCH_SIZE = 2000
"""The maximum number of messages per `read_messages` call, so that HTTP requests are not delayed."""
_MAX_MESSAGE_BYTES = 4 << 20


class ConsoleSubscriber(Subscriber):
    """A subscriber to one endpoint, with a rate limit on track messages.

    A node sends a track message for every observation. After `MAX_TRACKS_PER_S` of them, this subscriber unsubscribes
    from that topic for the rest of the second, so that a busy node does not send them at all.

    Args:
        endpoint: The endpoint to connect to, or to bind.
        keys: The directory of CURVE keys, or `None` for no encryption.
        insecure: The endpoints that are exempt from CURVE.
    """

    def __init__(self, endpoint: Endpoint, keys: str | Path | None, insecure: Sequence[str]) -> None:
        self.name = f"@{endpoint.address}" if endpoint.binds else endpoint.address
        self.rate_limited_at = -math.inf
        """The last time that track messages reached the rate limit."""
        self._track_quota = MAX_TRACKS_PER_S
        self._quota_timer = IntervalTimer(1.0)
        self._has_warned = False
        super().__init__(
            self.name, topics=(SAMPLE_TOPIC, SAMPLE_TRACK_TOPIC, *EVENT_TOPICS), keys=keys, insecure=insecure
        )

    def set_frames_enabled(self, enabled: bool) -> None:
        """Subscribe to frames, or unsubscribe. `detect` encodes them only while they have a subscriber."""
        self.set_subscribed(FRAME_TOPIC, enabled)

    def read_messages(self, now: float) -> Iterator[Message]:
        """Yield the messages that have already arrived, without blocking. `now` is in seconds on a monotonic clock."""
        if self._quota_timer.poll(now):
            self._track_quota = MAX_TRACKS_PER_S
            self.set_subscribed(SAMPLE_TRACK_TOPIC, True)
        for message in self.receive_pending(_MAX_BATCH_SIZE):
            if isinstance(message, TrackMessage) and self._track_quota:
                self._track_quota -= 1
                if not self._track_quota:
                    self.set_subscribed(SAMPLE_TRACK_TOPIC, False)
                    self.rate_limited_at = now
            yield message
        # Any number of nodes may connect to a bound endpoint. The console keeps its own bounded table of statuses.
        self.statuses.clear()

    @override
    def _get_socket_options(self, endpoint: Endpoint) -> dict[str, int]:
        # The console never stops reading, so heartbeats cannot drop a healthy connection.
        return {"maxmsgsize": _MAX_MESSAGE_BYTES, **({} if endpoint.binds else HEARTBEAT_OPTIONS)}

    @override
    def _report_malformed_message(self, error: ValueError) -> None:
        if not self._has_warned:
            log.warning("skipping unreadable messages from %s: %r", self.name, str(error))
        self._has_warned = True
