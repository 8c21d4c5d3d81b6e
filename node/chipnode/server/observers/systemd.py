"""The node's systemd watchdog."""

from chipnode.server.decision_publisher import Observer
from chipnode.utils.systemd import Watchdog


class WatchdogObserver(Watchdog, Observer):
    """An observer that pings systemd's watchdog from the node's loop."""
