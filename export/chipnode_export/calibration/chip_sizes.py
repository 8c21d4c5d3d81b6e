"""The range of chip sizes to which a bundle's error limits extend."""

from collections.abc import Sequence
from statistics import median_high

from chipnode.detection.chips import DEFAULT_MIN_CHIP_SIDES
from chipnode.recognition.bundle import Modality

_MAX_SIDE_RATIO = 8
"""The factor by which a chip's side may exceed the median training chip's, or fall below the smallest one's."""
_LARGEST_SIDE_RATIO = 3
"""The factor by which a chip's side may always exceed the largest training chip's."""
_MAX_SIDE_FLOORS: dict[Modality, int] = {"sar": 1024, "thermal": 0}
"""The side that is always in the range. A radar view locates its target at a fixed scale, whatever surrounds it."""


def select_chip_side_range(training_sides: Sequence[int], modality: Modality) -> tuple[int, int]:
    """Return a manifest's `chip_side_range`: wide enough for other ranges and margins, but not for a whole scene.

    Args:
        training_sides: The longer side of each training chip, in pixels.
        modality: The sensor type. The smallest chip that `detect` crops for it is always in the range.
    """
    return (
        min(min(training_sides) // _MAX_SIDE_RATIO, DEFAULT_MIN_CHIP_SIDES[modality]),
        max(
            _MAX_SIDE_RATIO * median_high(training_sides),
            _LARGEST_SIDE_RATIO * max(training_sides),
            _MAX_SIDE_FLOORS[modality],
        ),
    )
