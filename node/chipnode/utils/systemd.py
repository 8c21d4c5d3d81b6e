"""Notifications and watchdog pings to systemd, or to `chipnode run`."""

import contextlib
import os
import socket

from chipnode.utils.interval_timer import IntervalTimer


def notify_systemd(*states: str) -> None:
    """Send `states`, such as "READY=1", as sd_notify(3) does. Never block; do nothing without `NOTIFY_SOCKET`."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        send_datagram("\n".join(states), "\0" + address[1:] if address.startswith("@") else address)


def send_datagram(text: str, address: str) -> None:
    """Send `text` to the Unix socket at `address`, without blocking. It is dropped if nothing can receive it."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(text.encode(errors="replace"), socket.MSG_DONTWAIT, address)


class Watchdog:
    """A sender of systemd watchdog pings. Call `tick` from the service's main loop, so that they stop if it stalls."""

    def __init__(self) -> None:
        # At least four pings in each watchdog period, which systemd gives in microseconds, and one each second.
        self._timer = IntervalTimer(min(1.0, int(os.environ.get("WATCHDOG_USEC", 10**9)) / 4e6))

    def tick(self, now: float) -> None:
        """Send a ping if one is due at `now`, in monotonic seconds."""
        if self._timer.poll(now):
            notify_systemd("WATCHDOG=1")

    def close(self) -> None:
        """Notify systemd that the service is stopping."""
        notify_systemd("STOPPING=1")
