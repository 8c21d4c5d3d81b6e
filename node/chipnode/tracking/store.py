"""The table of active tracks."""

from collections.abc import Callable

from chipnode.utils.expiring_dict import ExpiringDict

DEFAULT_TRACK_EXPIRY_S = 60.0
"""The default time without an observation after which a track ends: several rotations of a slow scanning radar."""
MAX_TRACKS = 10_000
"""The default maximum number of active tracks."""


class TrackStore[T](ExpiringDict[str, T]):
    """The state of each active track, by track id. Times are seconds on any non-decreasing clock.

    A track ends when it expires, or when it is the least recently observed one in a full store. An id that is reused
    after that starts a new track. Record an observation with `store.touch(id, now) or store.start(id, state, now)`.

    Args:
        expiry_s: The time without an observation after which `expire` ends a track.
        max_tracks: The maximum number of active tracks.
        on_end: Called with a track's state when the track ends, after its removal.
    """

    def __init__(
        self,
        expiry_s: float = DEFAULT_TRACK_EXPIRY_S,
        max_tracks: int = MAX_TRACKS,
        on_end: Callable[[T], object] = lambda state: None,
    ) -> None:
        super().__init__(timeout_s=expiry_s, max_size=max_tracks)
        self._on_end = on_end

    def start(self, track_id: str, state: T, now: float) -> T:
        """Start a track, and return `state`. This ends any active track with the same id."""
        if (replaced := self.pop(track_id)) is not None:
            self._on_end(replaced)
        self.put(track_id, state, now)
        if len(self._entries) > self._max_size:
            self._on_end(self.pop_oldest()[1])
        return state

    def expire(self, now: float) -> None:
        """End the tracks whose latest observation is more than `expiry_s` before `now`."""
        for state in self.evict(now):
            self._on_end(state)
