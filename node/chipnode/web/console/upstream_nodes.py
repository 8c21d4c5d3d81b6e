"""The cards of the nodes that the console knows only from the status of a `fuse`."""

from collections.abc import Collection

from chipnode.protocol.messages import StatusMessage
from chipnode.web.console.sensor_rows import build_unmeasured_sensor_row
from chipnode.web.server import JsonObject


def build_upstream_cards(status: StatusMessage, is_live: bool, direct_nodes: Collection[str]) -> list[JsonObject]:
    """Build a card for each node of a `fuse`.

    Args:
        status: The latest status of a service. One that is not a `fuse` has no cards.
        is_live: Whether that status is current. If not, the state of its nodes is `unknown`.
        direct_nodes: The names and source ids of the nodes that have a card of their own.

    Returns:
        Cards as from `NodeStatistics.to_json`, without counts.
    """
    cards = []
    for source, name in status.nodes.items():
        if source in direct_nodes or name in direct_nodes:
            continue
        reasons = {outage.sensor: outage.reason for outage in status.outages or () if outage.source == source}
        finished_names = status.finished_sensors.get(source, ())
        state = "silent" if None in reasons else "connecting" if name == source else "live"
        cards.append(
            {
                "kind": "upstream",
                "endpoint": f"through {status.node}",
                "name": name,
                "state": state if is_live else "unknown",
                "silent_s": None,
                "problems": [],
                "has_sensor_list": source in status.sensors,
                "sensors": [
                    build_unmeasured_sensor_row(sensor, reasons.get(sensor), sensor in finished_names)
                    for sensor in sorted({*status.sensors.get(source, ()), *filter(None, reasons)})
                ],
            }
        )
    return cards
