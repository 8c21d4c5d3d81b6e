"""A limit in bytes on what ZeroMQ queues for a socket's consumers. ZeroMQ's own limit counts messages."""

import logging
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

from chipnode.transport.sockets import UnsentTracker, has_unsent_bytes

log = logging.getLogger(__name__)

MAX_BACKLOG_BYTES = 48 << 20
"""The default limit, for all consumers together: ZeroMQ stores a message once, however many consumers it has."""
_GRACE_PERIOD_S = 0.2
"""The time that ZeroMQ gets to free a disconnected consumer's queue, before another consumer is disconnected.

A consumer that had caught up within this time is not disconnected either.
"""


@dataclass
class _Connection:
    inode: int
    """Identifies the connection, as ZeroMQ may close its file descriptor, and the number may then be reused."""
    last_empty_at: float
    """When its kernel send buffer was last seen empty."""
    is_protected: bool = False


class SendBacklog:
    """The bytes queued for a socket's consumers.

    Args:
        max_bytes: The backlog above which the slowest consumer is disconnected, which frees its queue. That consumer
            reconnects when it resumes reading, and the others lose no messages.
    """

    def __init__(self, max_bytes: int) -> None:
        self.unsent = UnsentTracker()
        self._max_bytes = max_bytes
        self._connections: dict[int, _Connection] = {}
        self._next_disconnect_at = 0.0

    def add_connection(self, descriptor: int, *, is_protected: bool) -> None:
        """Register the connection that a subscription arrived on.

        Args:
            descriptor: The connection's file descriptor.
            is_protected: Whether it must never be disconnected.
        """
        with suppress(OSError):
            inode = os.fstat(descriptor).st_ino
            connection = self._connections.get(descriptor)
            if connection is None or connection.inode != inode:
                connection = _Connection(inode, time.monotonic())
                self._connections[descriptor] = connection
            connection.is_protected |= is_protected

    def enforce_limit(self) -> bool:
        """Disconnect the slowest consumer if the backlog exceeds the limit.

        Returns:
            `False` if the limit is exceeded and only a protected consumer can be the cause.
        """
        backlog_bytes = self.unsent.get_total_weight()
        # Polling from half the limit onward distinguishes a stalled connection from one that just received a burst.
        if backlog_bytes < self._max_bytes / 2:
            return True
        now = time.monotonic()
        blocked_descriptors = self._poll_connections(now)
        if backlog_bytes <= self._max_bytes or now < self._next_disconnect_at:
            return True
        candidates = [
            descriptor
            for descriptor in blocked_descriptors
            if not (connection := self._connections[descriptor]).is_protected
            and now - connection.last_empty_at > _GRACE_PERIOD_S
        ]
        if not candidates:
            return not any(connection.is_protected for connection in self._connections.values())
        slowest_descriptor = min(candidates, key=lambda descriptor: self._connections[descriptor].last_empty_at)
        inode = self._connections.pop(slowest_descriptor).inode
        with suppress(OSError), socket.socket(fileno=os.dup(slowest_descriptor)) as duplicate:
            if os.fstat(duplicate.fileno()).st_ino == inode:
                duplicate.shutdown(socket.SHUT_RDWR)
                log.warning("disconnected a slow consumer: over %d MiB were queued", self._max_bytes >> 20)
        self._next_disconnect_at = now + _GRACE_PERIOD_S
        return True

    def _poll_connections(self, now: float) -> list[int]:
        """Remove closed connections, and return the descriptors of those with unsent bytes."""
        blocked_descriptors = []
        for descriptor, connection in list(self._connections.items()):
            try:
                is_open = os.fstat(descriptor).st_ino == connection.inode
            except OSError:
                is_open = False
            if not is_open:
                del self._connections[descriptor]
            elif has_unsent_bytes(descriptor):
                blocked_descriptors.append(descriptor)
            else:
                connection.last_empty_at = now
        return blocked_descriptors
