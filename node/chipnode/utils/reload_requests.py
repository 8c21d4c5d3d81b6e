"""The protocol of `chipnode reload`: a SIGHUP is the request, and a datagram on a Unix socket is the reply."""

import contextlib
import os
import signal
import socket
from typing import Protocol

from chipnode.utils.errors import ChipnodeError
from chipnode.utils.systemd import send_datagram

_SUCCESS_REPLY = "reloaded"


class Reloadable(Protocol):
    """An object whose main loop reloads its bundles once `reload_requested` is set."""

    reload_requested: bool


def accept_reload_requests() -> None:
    """Let `request_reload` signal this process. A SIGHUP stays pending until `handle_reload_requests` is called."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    marker = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    # The name is taken if a process in another PID namespace has the same id, and then serves for both.
    with contextlib.suppress(OSError):
        marker.bind(_get_marker_address(os.getpid()))
    marker.detach()


def handle_reload_requests(reloadable: Reloadable) -> None:
    """Set `reload_requested` of `reloadable` on each SIGHUP, including one that is pending."""
    signal.signal(signal.SIGHUP, lambda *_: setattr(reloadable, "reload_requested", True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})


def request_reload(pid: int, timeout_s: float) -> None:
    """Send SIGHUP to a process that has called `accept_reload_requests`, and block until it has reloaded its bundles.

    Any other process is sent nothing, because SIGHUP would terminate it.

    Args:
        pid: The process id.
        timeout_s: The maximum time to wait for the reply.

    Raises:
        ChipnodeError: The process has no bundle to reload, it did not reply, or the reload failed.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        if probe.connect_ex(_get_marker_address(pid)):
            raise ChipnodeError(
                f"no process with the id {pid} has a bundle to reload; "
                "pass the process id of a running `chipnode serve`, `detect` or `run`"
            )
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.settimeout(timeout_s)
        try:
            listener.bind(_get_reload_address(pid))
            os.kill(pid, signal.SIGHUP)
            reply = listener.recv(1 << 16).decode(errors="replace")
        except OSError as error:
            raise ChipnodeError(
                f"no reply from the process with the id {pid}: {error.strerror or error}; check the process id"
            ) from None
    if reply != _SUCCESS_REPLY:
        raise ChipnodeError(reply)


def report_reload(error_message: str | None) -> None:
    """Reply to a pending `request_reload`, if any. `error_message` is `None` if the reload succeeded."""
    send_datagram(error_message or _SUCCESS_REPLY, _get_reload_address(os.getpid()))


def _get_reload_address(pid: int) -> str:
    """Return the abstract Unix socket address for the reply of process `pid`. A signal cannot carry a reply."""
    return f"\0chipnode-reload-{pid}"


def _get_marker_address(pid: int) -> str:
    """Return the abstract Unix socket address that process `pid` holds for as long as it accepts reload requests."""
    return f"\0chipnode-reloadable-{pid}"
