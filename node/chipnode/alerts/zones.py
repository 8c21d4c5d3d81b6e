"""The checks of `alerts --zone`, so that a mistyped name does not silently suppress every alert."""

import logging
import math
from collections.abc import Iterable

from chipnode.geometry.zones import check_zone_name
from chipnode.monitoring.outages import GRACE_PERIOD_S, MAX_NODES, get_source_id
from chipnode.protocol.messages import ConfirmedTrackMessage, HealthMessage, Message, Outage, StatusMessage
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.expiring_dict import ExpiringDict

log = logging.getLogger(__name__)

UNKNOWN_ZONE_REASON = "unknown_zone"
"""The `reason` of the `offline` event for a zone that no camera defines. Its `source` is `zone NAME`."""


class ZoneMonitor:
    """A check that some sensor defines each of `names`. Times are seconds on any one monotonic clock.

    A missing zone is logged at once, and is an outage after `GRACE_PERIOD_S`, in which other cameras may start. If a
    feed does not report its zones, it may define any: a zone that no object has entered by then is only logged.

    Args:
        names: The values of `--zone`.
        open_outages: The outages that were open when a previous run ended. Those of `names` stay open until the
            sensors' zones show otherwise.
    """

    def __init__(self, names: Iterable[str], open_outages: Iterable[Outage] = ()) -> None:
        self._names = frozenset(names)
        self._zones_by_source = ExpiringDict[str, list[list[str] | None]](max_size=MAX_NODES)
        """By node, the zones of each of its sensors; `None` for one that does not report them."""
        self._entered_names: set[str] = set()
        self._missing_since: dict[str, float] = {}
        self._logged_names: set[str] = set()
        self._node = ""
        for outage in open_outages:
            if outage.reason == UNKNOWN_ZONE_REASON and (name := outage.source.removeprefix("zone ")) in self._names:
                self._missing_since[name] = -math.inf
                self._node = outage.node

    def record_message(self, message: Message, endpoint: str) -> None:
        """Record the zones that `message`, which came from `endpoint`, defines or reports an object in."""
        if not self._names:
            return
        if isinstance(message, ConfirmedTrackMessage):
            self._entered_names |= self._names.intersection(message.zones or ())
            return
        if isinstance(message, HealthMessage):
            sensor_zones = [sensor.zones for sensor in message.sensors.values()]
        elif isinstance(message, StatusMessage) and message.sensors:
            sensor_zones = [None]  # `chipnode fuse` does not forward its nodes' zones.
        else:
            return
        # A node that has just restarted has no sensor yet, which is no evidence.
        if sensor_zones:
            self._node = message.node
            self._zones_by_source.put(get_source_id(endpoint, message.node), sensor_zones)
            self._zones_by_source.evict()

    def get_outages(self, now: float) -> list[Outage]:
        """Log each newly missing zone, and return an outage for each that is certain to be undefined at `now`."""
        sensor_zones = [zones for node_zones in self._zones_by_source.values() for zones in node_zones]
        if not sensor_zones:
            return self._build_outages(self._missing_since)
        is_certain = None not in sensor_zones
        defined_names = {name for zones in sensor_zones for name in zones or ()}
        missing_names = self._names - defined_names - (set() if is_certain else self._entered_names)
        self._missing_since = {name: self._missing_since.get(name, now) for name in sorted(missing_names)}
        overdue_names = [name for name, since in self._missing_since.items() if now - since >= GRACE_PERIOD_S]
        for name in sorted(self._logged_names - missing_names):
            log.info("--zone %r now matches a zone", name)
        self._logged_names &= missing_names
        for name in sorted((missing_names if is_certain else {*overdue_names}) - self._logged_names):
            self._logged_names.add(name)
            log.warning(
                "--zone %r matches no zone so far, and raises no alert until it does; the cameras report %s",
                name,
                sorted(defined_names) or "no zone",
            )
        return self._build_outages(overdue_names) if is_certain else []

    def _build_outages(self, names: Iterable[str]) -> list[Outage]:
        return [Outage(f"zone {name}", self._node, None, UNKNOWN_ZONE_REASON) for name in names]


def check_zone_names(names: Iterable[str]) -> None:
    """Check the values of `alerts --zone`.

    Raises:
        ChipnodeError: One of `names` cannot be a zone's name.
    """
    try:
        for name in names:
            check_zone_name(name)
    except ChipnodeError as error:
        raise ChipnodeError(f"--zone: {error}; define the polygon with `detect --zone NAME=POLYGON`") from None
