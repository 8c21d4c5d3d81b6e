"""Publication of the `status/` message, for a node, `chipnode fuse` and `chipnode detect`."""

from collections.abc import Sequence
from typing import Protocol

from chipnode.protocol.messages import STATUS_TOPIC, DropTotal, Outage, StatusMessage, encode_message
from chipnode.utils.interval_timer import IntervalTimer

STATUS_INTERVAL_S = 1.0
MAX_STALE_SENSORS = 16
"""The maximum length of `stale` in a status message, which must stay small. The health message lists every sensor."""


class StatusSocket(Protocol):
    """The part of a publisher socket that `StatusPublisher` uses."""

    subscription_count: int
    """The total number of subscriptions received."""

    def try_send(self, topic: bytes, payload: bytes) -> bool:
        """Send a message without blocking, and return `True` if it was queued."""


class StatusPublisher:
    """The schedule and the encoding of a service's status message. Times are seconds on any monotonic clock.

    Args:
        output: The socket to publish on.
        node_name: The `node` field of the messages.
        started_at: The time from which `uptime_s` is measured.
        publish_on_subscribe: Whether each new subscription also makes a status due.
    """

    def __init__(
        self, output: StatusSocket, node_name: str, started_at: float, *, publish_on_subscribe: bool = True
    ) -> None:
        self.started_at = started_at
        self._output = output
        self._node_name = node_name
        self._publish_on_subscribe = publish_on_subscribe
        self._timer = IntervalTimer(STATUS_INTERVAL_S, fixed_rate=True)
        self._subscription_count = 0

    def poll(self, now: float) -> bool:
        """Return `True` once each time that a status is due. The caller must then call `publish`."""
        has_new_subscription = self._subscription_count != self._output.subscription_count
        self._subscription_count = self._output.subscription_count
        return self._timer.poll(now) or (has_new_subscription and self._publish_on_subscribe)

    def publish(
        self,
        now: float,
        *,
        models: list[str],
        counts: dict[str, int],
        problems: list[str],
        unrecorded: int = 0,
        stale: Sequence[str] = (),
        outages: list[Outage] | None = None,
        sensors: dict[str, list[str]] | None = None,
        finished_sensors: dict[str, list[str]] | None = None,
        drops: Sequence[DropTotal] = (),
        end_cursor: tuple[str | None, int | None] = (None, None),
        nodes: dict[str, str] | None = None,
        cameras: dict[str, str | None] | None = None,
    ) -> None:
        """Send a status without blocking.

        The keyword arguments are the fields of `StatusMessage`. `end_cursor` holds `run` and `ended_count`.
        """
        status = StatusMessage(
            node=self._node_name,
            models=models,
            counts=counts,
            unrecorded=unrecorded,
            stale=list(stale[:MAX_STALE_SENSORS]),
            problems=problems,
            uptime_s=now - self.started_at,
            outages=outages,
            sensors=sensors or {},
            finished_sensors=finished_sensors or {},
            drops=list(drops),
            run=end_cursor[0],
            ended_count=end_cursor[1],
            nodes=nodes or {},
            cameras=cameras or {},
        )
        self._output.try_send(STATUS_TOPIC, encode_message(status))
