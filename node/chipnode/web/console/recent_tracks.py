"""The latest estimate of each active track, for the console's track table."""

import heapq
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from msgspec import to_builtins

from chipnode.alerts.events import Event
from chipnode.protocol.messages import TrackMessage
from chipnode.tracking.store import DEFAULT_TRACK_EXPIRY_S, MAX_TRACKS
from chipnode.utils.expiring_dict import ExpiringDict
from chipnode.web.server import JsonObject

MAX_DISPLAYED_TRACKS = 100


class _TrackRow(NamedTuple):
    """A track's latest message, and the receipt times of its first and latest messages."""

    first_received_at: float
    last_received_at: float
    message: TrackMessage


class RecentTracks:
    """The tracks with an observation in the last `DEFAULT_TRACK_EXPIRY_S`."""

    def __init__(self) -> None:
        self._rows = ExpiringDict[tuple[str, str], _TrackRow](timeout_s=DEFAULT_TRACK_EXPIRY_S, max_size=MAX_TRACKS)
        """The rows by node and track id, least recently updated first."""

    def add(self, message: TrackMessage, now: float) -> None:
        """Store `message` as its track's latest, received at `now`, and evict expired tracks."""
        self._rows.evict(now)
        key = message.node, str(message.track)
        previous_row = self._rows.get(key)
        self._rows.put(key, _TrackRow(previous_row.first_received_at if previous_row else now, now, message), now)

    def to_json(
        self,
        now: float,
        is_rate_limited: bool,
        active_objects: Iterable[Event],
        silent_nodes: Collection[str],
        is_fused: Callable[[str], bool],
    ) -> JsonObject:
        """Serialize the `MAX_DISPLAYED_TRACKS` most recently updated tracks.

        Args:
            now: The current time, on the clock passed to `add`.
            is_rate_limited: Whether track messages were recently skipped, so that the count is a lower bound.
            active_objects: The objects in view. Their confirmed labels may differ from their tracks' estimates.
            silent_nodes: The names of the nodes whose tracks are out of date.
            is_fused: Whether a `fuse` reports the tracks of the node with a given name. Those are listed only once.

        Returns:
            The rows and the total count. Rows are sorted by start time, so that their order is stable.
        """
        self._rows.evict(now)
        labels = {(event.node, str(event.track)): event.label for event in active_objects}
        rows = [row for row in self._rows.values() if not is_fused(row.message.node)]
        displayed_rows = heapq.nlargest(MAX_DISPLAYED_TRACKS, rows, key=lambda row: row.last_received_at)
        return {
            "rows": [
                to_builtins(message)
                | {
                    "track": (track := str(message.track)),
                    "seen_ms": (time.time() - now + last_received_at) * 1000,
                    "is_confirmed": (message.node, track) in labels,
                    "confirmed_label": labels.get((message.node, track)),
                    "is_node_silent": message.node in silent_nodes,
                }
                for _, last_received_at, message in sorted(displayed_rows, key=lambda row: -row.first_received_at)
            ],
            "count": len(rows),
            "sampled": is_rate_limited or len(self._rows) >= MAX_TRACKS,
        }
