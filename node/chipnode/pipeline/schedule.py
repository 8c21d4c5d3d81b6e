"""The schedule on which a track's chips are classified, in this process or by a node."""

import math

from msgspec import Struct

from chipnode.detection.detector import Detection

_INITIAL_OBSERVATION_COUNT = 10
"""This many chips of a new track are classified in consecutive frames."""
_INTERVAL_PER_AGE = 1 / 8
"""After that, the time between two classifications is this fraction of the track's age, within the next two limits."""
_MIN_INTERVAL_S = 0.095
"""Just under three frames at 30 a second. Chips that are closer in time are near duplicates."""
_MAX_INTERVAL_S = 1.0
_MAX_SIZE_CHANGE = math.log(1.3)
"""A track whose width or height has changed by this log ratio has a new appearance, and gets `_MIN_INTERVAL_S`."""


class ChipSchedule(Struct, gc=False):
    """The schedule of one track, whose chips are due less often as it ages. It uses boxes and capture times only."""

    started_at_s: float
    """The capture time of the track's first detection."""
    _observation_count: int = 0
    _classified_at_s: float = 0.0
    _classified_size: tuple[int, ...] = ()

    def poll(self, detection: Detection) -> bool:
        """Return whether the chip of `detection`, the track's next, is due. If so, start the next interval."""
        size = detection.box[2:]
        if self._observation_count >= _INITIAL_OBSERVATION_COUNT:
            elapsed_s = detection.time_s - self._classified_at_s
            if elapsed_s < _MIN_INTERVAL_S:
                return False
            interval_s = min(_INTERVAL_PER_AGE * (self._classified_at_s - self.started_at_s), _MAX_INTERVAL_S)
            size_changes = (abs(math.log(new / old)) for new, old in zip(size, self._classified_size, strict=True))
            if elapsed_s < interval_s and max(size_changes) < _MAX_SIZE_CHANGE:
                return False
        self._observation_count += 1
        self._classified_at_s = detection.time_s
        self._classified_size = size
        return True
