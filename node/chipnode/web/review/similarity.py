"""Chip similarity, for clustering chips and for selecting a diverse sample of them."""

import cv2
import numpy as np

from chipnode.imaging.arrays import FloatArray, ImageArray
from chipnode.imaging.chips import amplitude, to_single_band
from chipnode.imaging.thumbnails import compute_descriptor

MAX_CHIPS_PER_CARD = 8
"""The sample size per object. Further observations are near duplicates, which add little and slow training."""

_DESCRIPTOR_SIDE = 12
"""The number of cells per side of a descriptor. It resolves an outline in 576 bytes."""
_CELL_SIDE = 4
"""The number of pixels sampled per side of a cell."""
_DUPLICATE_SIMILARITY = 0.99999
"""The correlation at which two descriptors count as the same image."""
DESCRIPTOR_LENGTH = _DESCRIPTOR_SIDE * _DESCRIPTOR_SIDE


def compute_chip_descriptor(chip: ImageArray) -> FloatArray | None:
    """Downsample `chip` to a vector with zero mean and unit norm, so that a dot product is a correlation.

    Returns:
        `DESCRIPTOR_LENGTH` values, or `None` if `chip` is blank or not finite, and so unusable for training.
    """
    pixels = amplitude(to_single_band(chip))
    if not -np.inf < pixels.min() < pixels.max() < np.inf:
        return None
    sampled = cv2.resize(pixels, (_DESCRIPTOR_SIDE * _CELL_SIDE,) * 2, interpolation=cv2.INTER_NEAREST)
    # Without the median filter, a sensor's defective pixels would make all its chips correlate.
    filtered = cv2.medianBlur(sampled, 3).astype(np.float64)
    return compute_descriptor(
        cv2.resize(filtered, (_DESCRIPTOR_SIDE, _DESCRIPTOR_SIDE), interpolation=cv2.INTER_AREA)
    ).astype(np.float32)


class DiverseSampler[T]:
    """A greedy, diverse sample of up to `MAX_CHIPS_PER_CARD` items of a stream.

    Once it is full, a new item replaces one of the most similar pair, if it is less similar than that to every item.
    """

    def __init__(self) -> None:
        self.items: list[T] = []
        self._descriptors: FloatArray = np.empty((0, DESCRIPTOR_LENGTH), np.float32)
        self._closest_pair = (0, 1.0)
        """The higher index of the most similar pair of items, and the pair's correlation."""

    def try_add(self, item: T, descriptor: FloatArray) -> None:
        """Add `item` to `items` if it is no duplicate, and there is a free slot or it increases the diversity.

        Args:
            item: The value to store.
            descriptor: The item's vector from `compute_chip_descriptor`.
        """
        max_similarity = (self._descriptors @ descriptor).max(initial=-1)
        if len(self.items) < MAX_CHIPS_PER_CARD and max_similarity < _DUPLICATE_SIMILARITY:
            self.items.append(item)
            self._descriptors = np.vstack([self._descriptors, descriptor])
        elif len(self.items) == MAX_CHIPS_PER_CARD and max_similarity < self._closest_pair[1]:
            self.items[self._closest_pair[0]] = item
            self._descriptors[self._closest_pair[0]] = descriptor
        else:
            return
        if len(self.items) == MAX_CHIPS_PER_CARD:
            pair_similarities = np.where(
                np.tri(MAX_CHIPS_PER_CARD, k=-1, dtype=bool), self._descriptors @ self._descriptors.T, -1
            )
            self._closest_pair = int(pair_similarities.argmax()) // MAX_CHIPS_PER_CARD, float(pair_similarities.max())
