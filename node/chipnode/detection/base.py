"""The signature of every detector."""

from typing import Protocol

from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.imaging.windowed import Raster


class BoxDetector(Protocol):
    """A stateless detector: a frame in, scored boxes out."""

    def detect(self, image: Raster, min_score: float) -> ScoredBoxes:
        """Detect the objects in a frame or a scene.

        Args:
            image: `[h, w]` or `[h, w, 2]`, in the bundle's scale. NaN and masked pixels are nodata.
            min_score: The lowest score to return, from 0 to 1.

        Returns:
            The boxes, in descending order of score.
        """
