"""The zones that a tracked object occupies, with hysteresis."""

from collections.abc import Iterable

from chipnode.geometry.zones import MAX_ZONE_COUNT

EXIT_DELAY_S = 30.0
"""The capture time for which an object must stay outside a zone to have left it."""


class ZonePresence:
    """An object enters a zone with its first observation there, and leaves it `EXIT_DELAY_S` after its last.

    Attributes:
        names: The occupied zones, in order of entry. The list is replaced and never mutated, as messages share it.
    """

    __slots__ = ("_last_inside_s", "names")

    def __init__(self) -> None:
        self.names: list[str] = []
        self._last_inside_s: dict[str, float] = {}

    def update(self, observed_zones: Iterable[str], time_s: float) -> bool:
        """Record an observation in `observed_zones` at the capture time `time_s`. Return whether `names` changed."""
        self._last_inside_s |= dict.fromkeys(observed_zones, time_s)
        names = [name for name, inside_s in self._last_inside_s.items() if time_s - inside_s < EXIT_DELAY_S]
        del names[:-MAX_ZONE_COUNT]
        if len(names) < len(self._last_inside_s):
            self._last_inside_s = {name: self._last_inside_s[name] for name in names}
        if names == self.names:
            return False
        self.names = names
        return True
