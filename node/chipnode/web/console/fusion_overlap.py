"""Removal of the duplicates that arrive when the console is connected both to a node and to its `fuse`."""

from collections.abc import Mapping

from msgspec.structs import replace

from chipnode.alerts.active_objects import OBJECT_TIMEOUT_S
from chipnode.alerts.generator import MAX_ACTIVE_OBJECTS
from chipnode.protocol.messages import ConfirmedTrackMessage, StatusMessage
from chipnode.utils.expiring_dict import ExpiringDict
from chipnode.web.console.node_statistics import NODE_TIMEOUT_S, NodeStatistics


class FusionOverlap:
    """The choice of one source for each object and outage: `fuse` for objects, and the node itself for outages.

    Args:
        nodes: The console's nodes by source id. The caller keeps it current.
    """

    def __init__(self, nodes: Mapping[str, NodeStatistics]) -> None:
        self._nodes = nodes
        self._fused_names = ExpiringDict[str, None](timeout_s=NODE_TIMEOUT_S, max_size=MAX_ACTIVE_OBJECTS)
        self._node_tracks = ExpiringDict[tuple[str, str], None](timeout_s=OBJECT_TIMEOUT_S, max_size=MAX_ACTIVE_OBJECTS)
        """The node and track of each object that was accepted from its node, which then keeps it until its end."""

    def is_fused(self, node_name: str) -> bool:
        """Return `True` if a live `fuse` reports the tracks of the node `node_name`."""
        return node_name in self._fused_names

    def tick(self, now: float) -> None:
        """Forget each `fuse` and each object that has timed out at `now`."""
        self._fused_names.evict(now)
        self._node_tracks.evict(now)

    def filter_status(self, status: StatusMessage, now: float) -> StatusMessage:
        """Record the nodes of a `fuse`, and return its `status` without those that the console receives directly."""
        if not status.nodes:
            return status
        for name in status.nodes.values():
            self._fused_names.put(name, None, now)
        direct_names = {node.name for node in self._nodes.values()}
        direct_sources = {
            source for source, name in status.nodes.items() if source in self._nodes or name in direct_names
        }
        return replace(
            status,
            outages=status.outages and [outage for outage in status.outages if outage.source not in direct_sources],
            sensors={source: names for source, names in status.sensors.items() if source not in direct_sources},
        )

    def accept_track(self, message: ConfirmedTrackMessage, source: str, now: float) -> bool:
        """Return `False` if `message`, from the source id `source`, is about an object that another source reports."""
        track = str(message.track)
        if (sender := self._nodes.get(source)) and sender.status.nodes:
            return not any((name, track) in self._node_tracks for name in sender.status.nodes.values())
        if self.is_fused(message.node) and (message.node, track) not in self._node_tracks:
            return False
        self._node_tracks.put((message.node, track), None, now)
        return True
