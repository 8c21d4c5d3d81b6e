"""A mapping with a timeout and a size limit."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping

from msgspec import Struct


class _Entry[V](Struct, gc=False):
    value: V
    updated_at: float


class ExpiringDict[K, V](Mapping[K, V]):
    """A mapping ordered from the least to the most recently updated entry.

    Entries are removed only by `evict`, `pop` and `pop_oldest`, so the owner can act on each one. Lookups do not
    change the order. `now` is in seconds on any non-decreasing clock, and may be omitted if there is no timeout.

    Example:
        >>> sensors = ExpiringDict[str, int](timeout_s=5)
        >>> sensors.put("mast", 1, now=0)
        >>> sensors.evict(now=6)
        [1]

    Args:
        timeout_s: `evict` removes entries that were last updated more than this long ago.
        max_size: `evict` removes the least recently updated entries in excess of this count.
    """

    def __init__(self, *, timeout_s: float = math.inf, max_size: float = math.inf) -> None:
        self._timeout_s = timeout_s
        self._max_size = max_size
        self._entries: OrderedDict[K, _Entry[V]] = OrderedDict()

    def __getitem__(self, key: K) -> V:
        return self._entries[key].value

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, key: K, value: V, now: float = 0.0) -> None:
        """Store `value` under `key` as the most recently updated entry."""
        self._entries[key] = _Entry(value, now)
        self._entries.move_to_end(key)

    def touch(self, key: K, now: float = 0.0) -> V | None:
        """Mark `key` as updated at `now`, and return its value, or `None` if it is absent."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.updated_at = now
        self._entries.move_to_end(key)
        return entry.value

    def pop(self, key: K) -> V | None:
        """Remove `key`, and return its value, or `None` if it is absent."""
        entry = self._entries.pop(key, None)
        return None if entry is None else entry.value

    def pop_oldest(self) -> tuple[K, V]:
        """Remove the least recently updated entry, and return its key and value.

        Raises:
            KeyError: The mapping is empty.
        """
        key, entry = self._entries.popitem(last=False)
        return key, entry.value

    def evict(self, now: float = 0.0) -> list[V]:
        """Remove the entries that exceed `timeout_s` or `max_size`, and return their values, oldest first."""
        entries = self._entries
        cutoff = now - self._timeout_s
        evicted = []
        while entries and (len(entries) > self._max_size or next(iter(entries.values())).updated_at < cutoff):
            evicted.append(entries.popitem(last=False)[1].value)
        return evicted
