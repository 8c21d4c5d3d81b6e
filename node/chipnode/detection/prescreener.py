"""The prescreener: a detector of high-contrast blobs that needs no training, for bundles trained on chips."""

import math
from functools import partial
from typing import Annotated, Any

import cv2
import numpy as np
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from chipnode.detection.frames import split_linear_plane
from chipnode.detection.proposals import Proposals, find_proposals
from chipnode.detection.pyramid import CONTEXT_OCTAVES, ImagePyramid
from chipnode.detection.tiling import detect_tiled
from chipnode.geometry.boxes import cxcywh_to_xywh, suppress_non_maxima
from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.windowed import Raster
from chipnode.recognition.bundle import Modality, Scale
from chipnode.tracking.config import TrackerConfig

TILE_SIZE = 2048
"""The maximum side of a tile's core, in pixels. A tile then needs about 200 MB."""

_TILE_MARGIN_TOP_PIXELS = 5
"""A tile's margin, in pixels of the pyramid's top octave. It covers the background of the largest object."""
_MAX_TILE_MARGIN = 512
"""The maximum margin in pixels, which bounds a tile's memory."""

_BLOB_RADIUS = 10
"""The maximum distance from a blob's peak to its edge, in pixels of its octave."""
_BLOB_PADDING = 2
"""The pixels of its octave that are added to each side of a blob, to include an object's fainter edge."""
_MAX_CROWDING = 2.5
"""A thermal blob is clutter, such as text, if equally bright pixels nearby cover this multiple of its area."""

type _Octave = Annotated[int, Meta(ge=0, le=7)]


class Thresholds(Struct, frozen=True):
    """Thresholds on a raw score: the prescreener's contrast, or the discriminator's log-odds."""

    candidate: float
    """The minimum for a detection that continues a track."""
    still: float
    """The minimum for a detection in a still image."""
    moving: float
    """The minimum mean for a moving track."""
    stationary: float = field(name="resting")
    """The minimum mean for a stationary track."""


class PrescreenerConfig(Struct, frozen=True):
    """The prescreener's parameters. A bundle with a discriminator stores them as `detector.json`."""

    first_octave: _Octave
    last_octave: _Octave
    min_contrast: Annotated[float, Meta(gt=0)]
    """The minimum contrast of a proposal."""
    thresholds: Thresholds


DEFAULT_PRESCREENER_CONFIGS: dict[Modality, PrescreenerConfig] = {
    # Only motion distinguishes a blob from a lamp or a letter, so a stationary track is never reported.
    "thermal": PrescreenerConfig(0, 5, 4.5, Thresholds(candidate=4.5, still=6.0, moving=6.0, stationary=math.inf)),
    "sar": PrescreenerConfig(1, 3, 1.7, Thresholds(candidate=1.7, still=1.7, moving=2.0, stationary=2.0)),
}


class Prescreener:
    """A `BoxDetector` that grows each proposal into a blob, and scores it by its contrast.

    Args:
        config: The octaves and thresholds.
        modality: Selects local contrast of either sign, or CFAR.
        scale: The unit of the pixel values.
    """

    def __init__(self, config: PrescreenerConfig, modality: Modality, scale: Scale) -> None:
        self._config = config
        self._modality = modality
        self._scale = scale
        self._tile_margin = min(_TILE_MARGIN_TOP_PIXELS << (config.last_octave + CONTEXT_OCTAVES), _MAX_TILE_MARGIN)

    @property
    def score_threshold(self) -> float:
        """The score from which a detection in a still image is reported."""
        return float(self._normalize_scores(self._config.thresholds.still))

    def build_tracker_config(self) -> TrackerConfig:
        """Return the tracker's parameters for this detector's thresholds."""
        thresholds = self._config.thresholds
        moving = min(thresholds.moving, thresholds.stationary)
        is_stationary_reported = math.isfinite(thresholds.stationary)
        return TrackerConfig(
            candidate_threshold=float(self._normalize_scores(min(thresholds.candidate, moving))),
            moving_threshold=float(self._normalize_scores(moving)),
            stationary_threshold=float(self._normalize_scores(thresholds.stationary))
            if is_stationary_reported
            else None,
            hysteresis=0.5,
            # A blob is measured at one of several octaves, so its size can double from one frame to the next.
            size_noise=0.5,
            located_hysteresis=0.5,
            coast_s=0,
            located_coast_s=0,
        )

    def detect(self, image: Raster, min_score: float) -> ScoredBoxes:
        """Implement `BoxDetector.detect`. A large image is processed in tiles."""
        detect_tile = partial(self._detect_tile, min_score=min_score)
        return suppress_non_maxima(detect_tiled(detect_tile, image, TILE_SIZE, self._tile_margin))

    def _detect_tile(self, tile: ImageArray, min_score: float) -> ScoredBoxes:
        config = self._config
        plane, is_valid = split_linear_plane(tile, self._scale)
        pyramid = ImagePyramid(plane, config.last_octave, is_valid)
        octaves = range(config.first_octave, config.last_octave + 1)
        proposals = find_proposals(pyramid, self._modality, octaves, config.min_contrast)
        if proposals is None:
            return ScoredBoxes.create_empty()
        boxes = self._score_proposals(pyramid, proposals)
        if proposals.excess_contrasts:
            # One object has a proposal in several octaves, and one of low contrast is probably noise.
            min_contrast = DEFAULT_PRESCREENER_CONFIGS[self._modality].thresholds.still
            dropped_count = max(int((contrasts >= min_contrast).sum()) for contrasts in proposals.excess_contrasts)
            boxes = replace(boxes, dropped_count=dropped_count)
        return boxes.select(boxes.scores >= min_score)

    def _normalize_scores(self, raw_scores: Any) -> Any:
        """Map a contrast, or an array of them, to the range 0 to 1. The threshold for still images becomes 0.5."""
        return raw_scores / (raw_scores + self._config.thresholds.still)

    def _score_proposals(self, pyramid: ImagePyramid, proposals: Proposals) -> ScoredBoxes:
        """Return the bounding box of each proposal's blob at half its peak height. The result is not sorted."""
        cxcywh = []
        contrasts = []
        for octave, indices in proposals.octave_slices.items():
            image = pyramid.blurred_images[octave]
            background_image = pyramid.images[octave + CONTEXT_OCTAVES]
            pixel_width, pixel_height = pyramid.pixel_sizes[octave].tolist()
            positions = proposals.positions[indices].tolist()
            for (x, y), contrast in zip(positions, proposals.contrasts[indices].tolist(), strict=True):
                left = max(x - _BLOB_RADIUS, 0)
                top = max(y - _BLOB_RADIUS, 0)
                window = image[top : y + _BLOB_RADIUS + 1, left : x + _BLOB_RADIUS + 1]
                peak = image.item(y, x)
                background = background_image.item(y >> CONTEXT_OCTAVES, x >> CONTEXT_OCTAVES)
                half_level = (peak + background) / 2
                mask = (window >= half_level if peak >= background else window <= half_level).view(np.uint8)
                area, _, _, (column, row, width, height) = cv2.floodFill(mask, None, (x - left, y - top), 2, flags=8)
                is_truncated = min(column, row, window.shape[1] - column - width, len(window) - row - height) == 0
                if self._modality == "thermal" and (is_truncated or cv2.countNonZero(mask) > _MAX_CROWDING * area):
                    continue
                center = (left + column + width / 2) * pixel_width, (top + row + height / 2) * pixel_height
                size = (width + 2 * _BLOB_PADDING) * pixel_width, (height + 2 * _BLOB_PADDING) * pixel_height
                cxcywh.append((*center, *size))
                contrasts.append(contrast)
        return ScoredBoxes(cxcywh_to_xywh(cxcywh), self._normalize_scores(np.array(contrasts)))
