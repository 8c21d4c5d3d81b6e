"""A cache of byte strings, with a limit on their total size."""

from chipnode.utils.expiring_dict import ExpiringDict

_ENTRY_OVERHEAD_BYTES = 300
"""Python's memory overhead per entry. Counting it also bounds the number of very short values."""


class BytesCache[K]:
    """A cache that evicts the least recently stored values when their total size exceeds `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._values = ExpiringDict[K, bytes]()

    def get(self, key: K) -> bytes | None:
        """Return the value of `key`, or `None` if it is absent."""
        return self._values.get(key)

    def put(self, key: K, value: bytes) -> None:
        """Store `value` under `key`, replacing any previous value."""
        self.pop(key)
        self._values.put(key, value)
        self.size_bytes += len(value) + _ENTRY_OVERHEAD_BYTES
        while self.size_bytes > self._max_bytes:
            self.pop(next(iter(self._values)))

    def pop(self, key: K) -> bytes | None:
        """Remove `key`, and return its value, or `None` if it is absent."""
        if (value := self._values.pop(key)) is not None:
            self.size_bytes -= len(value) + _ENTRY_OVERHEAD_BYTES
        return value
