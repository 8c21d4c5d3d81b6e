"""Endpoints and socket creation. All sockets are opened here, so that none is accidentally exposed without CURVE."""

import errno
import fcntl
import ipaddress
import os
import re
import select
import socket as stdlib_socket
import stat
import termios
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import zmq

from chipnode.transport import curve
from chipnode.transport.curve import HANDSHAKE_TIMEOUT_MS, ZapAuthenticator
from chipnode.utils.errors import ChipnodeError

Socket = zmq.Socket[bytes]

DEFAULT_LISTEN_ENDPOINT = "tcp://127.0.0.1:5555"
DEFAULT_PUBLISH_ENDPOINT = "tcp://127.0.0.1:5556"

HEARTBEAT_OPTIONS = {"heartbeat_ivl": 2000, "heartbeat_timeout": 8000}
"""ZeroMQ options that detect a dead connection within 10 s. Use them only on a socket that is read continuously."""

_KEEPALIVE_OPTIONS = {"tcp_keepalive": 1, "tcp_keepalive_idle": 10, "tcp_keepalive_intvl": 5, "tcp_keepalive_cnt": 4}

send_frame = zmq.backend.Socket.send
"""`Socket.send` without pyzmq's Python wrapper, which doubles the cost of a send."""
SEND_MORE = int(zmq.SNDMORE)
NOWAIT = int(zmq.DONTWAIT)


class Endpoint(NamedTuple):
    """A ZeroMQ address, and whether to bind or connect to it."""

    address: str
    binds: bool

    @classmethod
    def parse(cls, text: str, binds: bool) -> Self:
        """Parse `tcp://HOST:PORT` or `ipc://PATH`.

        Args:
            text: The endpoint. A leading `@` forces a bind, and a leading `>` forces a connect.
            binds: Whether to bind if `text` has neither prefix.

        Raises:
            ChipnodeError: `text` is not a valid endpoint.
        """
        address = text.lstrip("@>").replace("tcp://localhost:", "tcp://127.0.0.1:")
        match = re.fullmatch(r"tcp://.+:(\d{1,5}|\*)|ipc://.+", address)
        if not match or (match[1] not in (None, "*") and int(match[1]) > 65535):
            raise ChipnodeError(f"{text!r} is not an endpoint; write tcp://HOST:PORT or ipc://PATH")
        return cls(address, text[0] == "@" or (binds and text[0] != ">"))

    @property
    def is_local(self) -> bool:
        """Whether the address is an ipc path or a loopback IP address."""
        host = self.address.removeprefix("tcp://").rpartition(":")[0].strip("[]")
        try:
            return self.address.startswith("ipc://") or ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False


class SocketFactory:
    """A ZeroMQ context that opens and owns sockets.

    Args:
        keys: The CURVE key directory, or `None` for no encryption.
        insecure: The endpoints that are exempt from CURVE. Without `keys`, only these may bind a non-local address.
    """

    def __init__(self, keys: str | Path | None = None, insecure: Sequence[str] = ()) -> None:
        self._key_directory = None if keys is None else Path(keys)
        self._insecure_addresses = {Endpoint.parse(text, True).address for text in insecure}
        self._context: zmq.Context[Socket] = zmq.Context()
        self._authenticator: ZapAuthenticator | None = None

    def open(self, socket_type: int, endpoint: Endpoint, events: int = 0, **options: int | bytes) -> Socket:
        """Create a socket, and bind or connect it.

        Args:
            socket_type: The ZeroMQ socket type, such as `zmq.SUB`.
            endpoint: The endpoint to bind or connect to.
            events: A mask of monitor events, which are queued for a later call of `get_monitor_socket`.
            **options: ZeroMQ socket options, in lower case.

        Raises:
            ChipnodeError: The endpoint is in use or invalid, it would be exposed without CURVE, or a key is unreadable.
        """
        socket = self._context.socket(socket_type)
        defaults = {"linger": 0, "ipv6": "[" in endpoint.address, **_KEEPALIVE_OPTIONS}
        for name, value in (defaults | options).items():
            setattr(socket, name, value)
        if events:
            socket.get_monitor_socket(events).rcvhwm = 0  # A full monitor would block all of ZeroMQ.
        self._prepare_socket(socket, endpoint)
        try:
            (socket.bind if endpoint.binds else socket.connect)(endpoint.address)
        except zmq.ZMQError as error:
            remedy = (
                "stop the process that uses it, or choose another endpoint"
                if error.errno == zmq.EADDRINUSE
                else "check the endpoint"
            )
            action = "bind" if endpoint.binds else "connect to"
            raise ChipnodeError(
                f"cannot {action} {endpoint.address}: {zmq.strerror(error.errno or 0)}; {remedy}"
            ) from None
        return socket

    def check_endpoint(self, endpoint: Endpoint) -> None:
        """Check the keys, the exposure and the ipc path of `endpoint`, without binding or connecting.

        Raises:
            ChipnodeError: `open` would fail for one of these causes.
        """
        with self._context.socket(zmq.PAIR) as socket:
            self._prepare_socket(socket, endpoint)

    def close(self) -> None:
        """Close every socket. Block while a socket with a linger period has unsent messages."""
        self._context.destroy()

    def _prepare_socket(self, socket: Socket, endpoint: Endpoint) -> None:
        if endpoint.address not in self._insecure_addresses:
            self._configure_security(socket, endpoint)
        if endpoint.binds and endpoint.address.startswith("ipc://"):
            _check_path_is_free(endpoint.address)

    def _configure_security(self, socket: Socket, endpoint: Endpoint) -> None:
        if self._key_directory is None:
            if endpoint.binds and not endpoint.is_local:
                raise ChipnodeError(
                    f"{endpoint.address} would accept unauthenticated network connections; pass --keys DIR for CURVE "
                    f"(see `chipnode keygen`), or allow it with --insecure {endpoint.address}"
                )
        elif endpoint.binds:
            socket.curve_publickey, socket.curve_secretkey = curve.read_key(self._key_directory, curve.SERVER_KEY_FILE)
            socket.curve_server = True
            socket.handshake_ivl = HANDSHAKE_TIMEOUT_MS
            self._authenticator = self._authenticator or ZapAuthenticator(self._context, self._key_directory)
        else:
            socket.curve_publickey, socket.curve_secretkey = curve.read_key(self._key_directory, curve.CLIENT_KEY_FILE)
            socket.curve_serverkey = curve.read_key(self._key_directory, curve.REMOTE_KEY_FILE)[0]


class UnsentTracker:
    """The total weight of the tracked messages that ZeroMQ has yet to write to their slowest subscriber."""

    def __init__(self) -> None:
        self._trackers: list[tuple[zmq.MessageTracker, int]] = []

    def track(self, payload: bytes, weight: int) -> zmq.Frame:
        """Return a tracked frame to send instead of `payload`, which counts as `weight` until it has been sent.

        Tracking one message costs as much as sending ten.
        """
        frame = zmq.Frame(payload, track=True, copy=False)
        assert frame.tracker
        self._trackers.append((frame.tracker, weight))
        return frame

    def get_total_weight(self) -> int:
        """Discard the trackers of sent messages, and return the total weight of the rest."""
        self._trackers = [(tracker, weight) for tracker, weight in self._trackers if not tracker.done]
        return sum(weight for _, weight in self._trackers)


def has_unsent_bytes(descriptor: int) -> bool:
    """Return whether the connection on `descriptor` is open and has bytes in its kernel send buffer."""
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    try:
        return not poller.poll(0) and any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))
    except OSError:
        return False


def _check_path_is_free(address: str) -> None:
    """Raise `ChipnodeError` unless the ipc path is absent or a stale socket. ZeroMQ deletes the path before binding."""
    path = Path(address.removeprefix("ipc://"))
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise ChipnodeError(f"cannot bind {address}: {path} exists and is not a socket; choose another path")
    with stdlib_socket.socket(stdlib_socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise ChipnodeError(
                f"cannot bind {address}: it is in use; stop the process that uses it, or choose another endpoint"
            )


def get_bound_address(socket: Socket) -> str:
    """Return the last endpoint of `socket`, with the assigned port if it was bound to `*`."""
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def parse_host_port(address: str) -> tuple[str, int]:
    """Parse an HTTP server's `HOST:PORT` into the host and the port. The host defaults to loopback.

    Raises:
        ChipnodeError: The port is not an integer from 0 to 65535.
    """
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ChipnodeError(f"{address!r} is not an address; write HOST:PORT, or PORT alone for loopback")
    return host.strip("[]") or "127.0.0.1", int(port)
