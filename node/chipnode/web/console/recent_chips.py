"""A bounded cache of sample chips. Frequent outcomes and sensors are evicted first, so that rare ones remain."""

import itertools
import time
from collections import Counter

from msgspec import UNSET, Struct, json, structs

from chipnode.protocol.messages import SampleMessage
from chipnode.web.server import JsonObject

MAX_STORED_CHIPS = 1000
"""The cache's capacity: about 10 MB of thumbnails."""
MAX_DISPLAYED_CHIPS = 60
"""The number of tiles in the page's grid."""


class ChipQuery(Struct):
    """The filters in a request for sample chips. An empty filter matches every chip."""

    sensor: str = ""
    outcome: str = ""
    after: int = 0
    """The sequence number of the page's newest chip. Only later chips are returned."""


class RecentChips:
    """The recent sample chips, stored as JSON objects with increasing sequence numbers."""

    def __init__(self) -> None:
        self._chips: list[JsonObject] = []
        # Start from the current time, so that the numbers keep increasing for an open page after a console restart.
        self._sequence_numbers = itertools.count(time.time_ns() // 1000)

    def add(self, sample: SampleMessage) -> None:
        """Store `sample`, and evict one chip if the count exceeds `MAX_STORED_CHIPS`."""
        chip = {key: value for key, value in structs.asdict(sample.decision).items() if value is not UNSET}
        # Sent as strings: JavaScript rounds integers above 2**53.
        for key in ("seq", "stream", "time_ns", "track"):
            chip[key] = None if chip[key] is None else str(chip[key])
        if chip["meta"] is not None:
            chip["meta"] = _format_meta(chip["meta"])
        chip |= {
            "number": next(self._sequence_numbers),
            "seen_ms": time.time() * 1000,
            "thumbnail": sample.thumbnail,
            "why": sample.why,
            "levels": sample.levels,
            "fused_masses": sample.fused_masses,
        }
        self._chips.append(chip)
        if len(self._chips) > MAX_STORED_CHIPS:
            self._evict_chip()

    def to_json(self, query: ChipQuery) -> JsonObject:
        """Return the newest chips that match `query`, oldest first, and the latest sequence number."""
        matching_chips = [
            chip
            for chip in self._chips
            if query.after < chip["number"]
            and query.sensor in ("", chip["sensor"])
            and query.outcome in ("", chip["outcome"])
        ]
        return {
            "chips": matching_chips[-MAX_DISPLAYED_CHIPS:],
            "last_chip": self._chips[-1]["number"] if self._chips else 0,
        }

    def get_all(self) -> list[JsonObject]:
        """Return every chip, oldest first. A paused page filters its own copy, which later chips cannot evict."""
        return self._chips

    def _evict_chip(self) -> None:
        """Evict the oldest chip of the most frequent sensor within the most frequent outcome."""
        chips = self._chips
        for key in ("outcome", "sensor"):
            [(most_common_value, _)] = Counter(chip[key] for chip in chips).most_common(1)
            chips = [chip for chip in chips if chip[key] == most_common_value]
        self._chips.remove(chips[0])


def _format_meta(meta: object) -> str:
    """Return the msgpack value `meta` as JSON text, with bytes in base64."""
    try:
        return json.format(json.encode(meta, enc_hook=repr), indent=0).decode()
    except TypeError, RecursionError:
        return "(a value that JSON cannot represent)"
