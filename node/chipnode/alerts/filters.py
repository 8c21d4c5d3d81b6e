"""The options of `chipnode alerts` that select the objects to alert on."""

from msgspec import Struct

from chipnode.protocol.messages import ConfirmedTrackMessage


class ObjectFilter(Struct, frozen=True, kw_only=True):
    """The conditions for an object's `start` event. The defaults accept every object."""

    labels: frozenset[str | None] = frozenset()
    """If not empty, an object starts only once its label is among these. `None` means unknown."""
    min_duration_s: float = 0.0
    """An object starts only once it has been observed for this long, in capture time."""
    moving_only: bool = False
    """Whether an object whose feed reports it as stationary starts only once it has moved."""
    zones: frozenset[str] = frozenset()
    """If not empty, an object starts when it enters one of these, and ends when it has left them all."""

    def accepts_track(self, message: ConfirmedTrackMessage) -> bool:
        """Return `True` if `message` meets every condition."""
        return (
            (not self.labels or message.label in self.labels)
            and message.duration_s >= self.min_duration_s
            and not (self.moving_only and message.moving is False)
            and self.is_in_zones(message)
        )

    def is_in_zones(self, message: ConfirmedTrackMessage) -> bool:
        """Return `True` if `zones` is empty, or has one of the zones of `message`."""
        return not (self.zones and self.zones.isdisjoint(message.zones or ()))
