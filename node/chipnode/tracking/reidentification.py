"""Matching of a new track to an object whose track was interrupted, as by a restart or a lost connection."""

import itertools
import math
from collections.abc import Iterable, Sequence

MAX_INTERRUPTION_S = 30.0
"""The longest time between two tracks of one object."""
MAX_CANDIDATES = 256
"""The number of objects that a new track is compared with. It bounds the cost of a burst of tracks."""
_MAX_DISTANCE_SIDES = 2.0
"""The maximum distance between the centres of two boxes of one object, as a multiple of the shorter of their longest
sides."""


def find_nearest_object[T](
    box: Sequence[float] | None, candidates: Iterable[tuple[Sequence[float] | None, T]]
) -> T | None:
    """Return the candidate that is nearest to `box`, or `None` if none is near enough to be the same object.

    Args:
        box: The new track's `[x, y, w, h]`. Without one, nothing matches.
        candidates: Each object's last box, and the value to return for it. Only the first `MAX_CANDIDATES` are read.
    """
    if box is None:
        return None
    nearest = None
    min_distance = math.inf
    for other_box, candidate in itertools.islice(candidates, MAX_CANDIDATES):
        if other_box is not None:
            distance = math.dist(_compute_center(box), _compute_center(other_box))
            if distance < min_distance and distance <= _MAX_DISTANCE_SIDES * min(max(box[2:]), max(other_box[2:])):
                nearest = candidate
                min_distance = distance
    return nearest


def _compute_center(box: Sequence[float]) -> tuple[float, float]:
    x, y, width, height = box
    return x + width / 2, y + height / 2
