"""The sink interface and its errors."""

from msgspec import Struct

from chipnode.alerts.events import Event
from chipnode.protocol.messages import Outage

DELIVERY_TIMEOUT_S = 10.0
"""The timeout for connecting to a sink, and for a broker's acknowledgement of a small message."""


class DeliveryError(Exception):
    """A sink is unreachable or misconfigured, so the event stays pending.

    Args:
        message: The cause. It must contain no secret.
        retry_after_s: The minimum delay that the sink requests before the next attempt.
    """

    def __init__(self, message: str, *, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class RejectedError(DeliveryError):
    """A sink is reachable but did not accept an event, possibly because of that event's content.

    Args:
        message: The cause. It must contain no secret.
        is_too_large: Whether the event's size is the cause, or `None` if that is unknown.
    """

    def __init__(self, message: str, *, is_too_large: bool | None = None) -> None:
        super().__init__(message)
        self.is_too_large = is_too_large


class AlertStatus(Struct, frozen=True):
    """The active objects, outages and dropped event count, for a sink that publishes a status."""

    active_labels: list[str | None] = []
    """The label of each object that has started and not ended."""
    outages: list[Outage] = []
    dropped_count: int = 0


class AlertSink:
    """The interface of an event destination. Each sink runs in its own thread, so its methods may block."""

    name: str
    """The sink's name in logs. It must contain no secret."""
    id: str
    """The key of the sink's backlog in the journal. It must differ between destinations, and reveal no secret."""

    def deliver(self, event: Event) -> None:
        """Send `event`, and block until the destination accepts it.

        Raises:
            RejectedError: The destination rejects this event.
            DeliveryError: The destination is unreachable or misconfigured.
        """
        raise NotImplementedError

    def update_status(self, status: AlertStatus) -> None:
        """Maintain the connection and publish `status`. It is called before each event, and periodically when idle.

        Raises:
            DeliveryError: The destination is unreachable or misconfigured.
        """

    def close(self) -> None:
        """Release the connection. No method is called after this."""
