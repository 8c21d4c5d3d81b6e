"""The output of every detector."""

from typing import Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class ScoredBoxes(Struct, frozen=True, gc=False):
    """The boxes that a detector found in one frame, in descending order of score."""

    xywh: NDArray[np.float64]
    """`[n, 4]`: left, top, width and height, in pixels of the frame."""
    scores: NDArray[np.float64]
    """`[n]`: the detector's confidence that each box is an object, from 0 to 1."""
    dropped_count: int = 0
    """The number of further candidates that the detector discarded, because the frame exceeded its limit."""

    @classmethod
    def create_empty(cls) -> Self:
        """Return the result for a frame without boxes."""
        return cls(np.empty((0, 4)), np.empty(0))

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, selection: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        """Return the boxes that `selection`, a mask or an index array, selects."""
        return type(self)(self.xywh[selection], self.scores[selection], self.dropped_count)
