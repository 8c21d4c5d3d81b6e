"""Selection of sensors by name or name prefix."""

from collections.abc import Sequence

from chipnode.protocol.messages import CHIP_TOPIC, build_topic


class SensorFilter:
    """A set of sensor names, tested with `in`.

    Args:
        patterns: Exact names, or prefixes that end in `*`, such as `mast-*`. If empty, every name matches.
    """

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._names = {pattern for pattern in patterns if not pattern.endswith("*")}
        self._prefixes = tuple(pattern[:-1] for pattern in patterns or ["*"] if pattern.endswith("*"))

    def __contains__(self, sensor: str) -> bool:
        return sensor.startswith(self._prefixes) or sensor in self._names

    def get_topic_prefixes(self) -> list[bytes]:
        """Return the topic prefixes to subscribe to for the chips of the matching sensors."""
        if "" in self._prefixes:
            # Not `chip/`: ZeroMQ would drop a message with no topic frame before it is counted as invalid.
            return [b""]
        return [build_topic(CHIP_TOPIC, name) for name in self._names] + [
            build_topic(CHIP_TOPIC, prefix)[:-1] for prefix in self._prefixes
        ]
