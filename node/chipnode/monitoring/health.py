"""Liveness of nodes and sensors, from the time of their latest message."""

from collections.abc import Mapping


class HealthMonitor[K]:
    """The liveness of a set of peers, each identified by a key. Times are seconds on any monotonic clock.

    Args:
        timeout_s: A peer is stale once more than this has elapsed since its latest heartbeat.
        last_received_at: The initial peers, each with the time of its latest heartbeat.
    """

    def __init__(self, timeout_s: float, last_received_at: Mapping[K, float] | None = None) -> None:
        self._timeout_s = timeout_s
        self._last_received_at = dict(last_received_at or {})

    def __contains__(self, peer: K) -> bool:
        return peer in self._last_received_at

    def __len__(self) -> int:
        return len(self._last_received_at)

    def record_heartbeat(self, peer: K, now: float) -> None:
        """Record a message from `peer` at `now`, adding the peer if it is new."""
        self._last_received_at[peer] = now

    def remove(self, peer: K) -> None:
        """Stop monitoring `peer`, if it is monitored."""
        self._last_received_at.pop(peer, None)

    def get_silence_s(self, peer: K, now: float) -> float:
        """Return the time since the latest heartbeat of `peer`, or 0 if it is not monitored."""
        return now - self._last_received_at.get(peer, now)

    def is_stale(self, peer: K, now: float) -> bool:
        """Return `True` if `peer` is monitored and has timed out."""
        return self.get_silence_s(peer, now) > self._timeout_s

    def get_stale_peers(self, now: float) -> list[K]:
        """Return the peers that have timed out, in the order in which they were added."""
        return [peer for peer in self._last_received_at if self.is_stale(peer, now)]

    def get_live_peers(self, now: float) -> list[K]:
        """Return the peers that have not timed out, in the order in which they were added."""
        return [peer for peer in self._last_received_at if not self.is_stale(peer, now)]
