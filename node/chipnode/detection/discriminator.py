"""The detector in bundles of release 0.2.0: a perceptron that scores the prescreener's proposals and fits their boxes.

Stored graphs depend on every constant that defines a feature or a box.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np

from chipnode.detection.prescreener import Prescreener, PrescreenerConfig
from chipnode.detection.proposals import Proposals
from chipnode.detection.pyramid import CONTEXT_OCTAVES, EPSILON, ImagePyramid
from chipnode.geometry.boxes import cxcywh_to_xywh
from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.imaging.arrays import FloatArray, ImageArray
from chipnode.recognition.bundle import Modality, Scale
from chipnode.recognition.session import OnnxSession

_OFFSET_UNIT = 4.0
_SIZE_UNIT = 10.0
"""The units of the regressed centre offset and size, in pixels of the proposal's octave."""
_MAX_BOX_OUTPUT = 2.0
"""The regression outputs are clipped to this magnitude: few training boxes exceed it."""

_PATCH_SIDE = 11
_CLUTTER_SIDE = 9
"""The sides of a proposal's two patches and of its clutter map, in pixels of their octaves."""
_PATCH_SIZE = _PATCH_SIDE**2
_PATCH_LIMIT = 2
"""A patch, whose peak is 1, saturates softly at this value, so that a much brighter neighbour cannot dominate it."""
_TYPICAL_CONTRAST = 4

_SCORE_TEMPERATURE = 4.0
"""Log-odds are divided by this before the sigmoid, as they often exceed 10, where all scores would round to 1."""
_TIE_BREAKING_SLOPE = 0.01
"""The slope of a capped score, which keeps the ranking that non-maximum suppression needs."""


class _LogScale(NamedTuple):
    """A logarithmic scale that maps a feature to about 0 ± 1."""

    floor: float
    gain: float
    offset: float

    def __call__(self, ratios: FloatArray) -> FloatArray:
        scaled: FloatArray = np.log(ratios + self.floor) * self.gain + self.offset
        return scaled


_LOCAL_CLUTTER_SCALE = _LogScale(0.01, 0.5, 1)
_FRAME_CLUTTER_SCALE = _LogScale(0.001, 1, 2)
_CONTRAST_SCALE = _LogScale(0, 3, 0)


def _build_grid(side: int) -> FloatArray:
    """Return `[2, 1, side²]`: the x and y offsets of a square's pixels from its centre, in row-major order."""
    return np.indices((side, side), np.float32)[::-1].reshape(2, 1, -1) - side // 2


_PATCH_GRID = _build_grid(_PATCH_SIDE)
_CLUTTER_GRID = _build_grid(_CLUTTER_SIDE)


class Discriminator(Prescreener):
    """A `BoxDetector` that scores proposals with a stored graph.

    The graph gives logits for clutter, an object and a spot, and four box outputs. A spot is a featureless blob, which
    may be a distant object or a lamp.

    Args:
        graph: The serialized ONNX graph.
        config: The stored octaves and thresholds.
        modality: Selects local contrast of either sign, or CFAR.
        scale: The unit of the pixel values.
        is_video: Cap the score of a spot below the threshold for stationary tracks, so it is reported only if it moves.

    Raises:
        ChipnodeError: `graph` cannot be loaded.
    """

    def __init__(
        self, graph: bytes, config: PrescreenerConfig, modality: Modality, scale: Scale, is_video: bool
    ) -> None:
        super().__init__(config, modality, scale)
        self._session = OnnxSession(graph)
        self._max_spot_log_odds = (config.thresholds.moving + config.thresholds.stationary) / 2 if is_video else None

    def _normalize_scores(self, raw_scores: Any) -> Any:
        return 0.5 + 0.5 * np.tanh(np.asarray(raw_scores, np.float64) / (2 * _SCORE_TEMPERATURE))

    def _score_proposals(self, pyramid: ImagePyramid, proposals: Proposals) -> ScoredBoxes:
        outputs = self._session(_extract_features(pyramid, proposals))
        clutter_logits, object_logits, spot_logits = outputs[:, :3].T
        log_odds = object_logits - clutter_logits
        if self._max_spot_log_odds is not None:
            capped_log_odds = np.minimum(log_odds, self._max_spot_log_odds + _TIE_BREAKING_SLOPE * log_odds)
            log_odds = np.maximum(capped_log_odds, object_logits - np.logaddexp(clutter_logits, spot_logits))
        box_outputs = outputs[:, 3:7].clip(-_MAX_BOX_OUTPUT, _MAX_BOX_OUTPUT)
        octave_scales = 2.0 ** proposals.octaves[:, None]
        anchors = (proposals.positions + 0.5) * pyramid.pixel_sizes[proposals.octaves]
        centers = anchors + box_outputs[:, :2] * (_OFFSET_UNIT * octave_scales)
        sizes = np.exp(box_outputs[:, 2:]) * (_SIZE_UNIT * octave_scales)
        return ScoredBoxes(cxcywh_to_xywh(np.hstack([centers, sizes])), self._normalize_scores(log_odds))


def _extract_features(pyramid: ImagePyramid, proposals: Proposals) -> FloatArray:
    """Return one row for each proposal: a patch of it, a wider patch of its context, and a map of the clutter there.

    The unit is the proposal's height above its background, so the camera's gain, offset and polarity cancel.
    """
    octaves, positions, contrasts, octave_slices, _ = proposals
    context_scales = pyramid.pixel_sizes[octaves] / pyramid.pixel_sizes[octaves + CONTEXT_OCTAVES]
    context_centers = ((positions + 0.5) * context_scales - 0.5).T.astype(np.float32)[..., None]
    patch_points = positions.T.astype(np.float32)[..., None] + _PATCH_GRID
    context_points = context_centers + _PATCH_GRID
    clutter_points = context_centers + _CLUTTER_GRID
    patches = np.empty((len(positions), 2 * _PATCH_SIZE), np.float32)
    local_clutter = np.empty_like(clutter_points[0])
    peaks, frame_clutter = np.empty((2, len(positions), 1), np.float32)
    for octave, indices in octave_slices.items():
        _, mean_residual = pyramid.get_residuals(octave)
        context_image = pyramid.images[octave + CONTEXT_OCTAVES]
        patches[indices, :_PATCH_SIZE] = _sample_points(
            pyramid.images[octave], patch_points[:, indices], cv2.INTER_NEAREST
        )
        patches[indices, _PATCH_SIZE:] = _sample_points(context_image, context_points[:, indices], cv2.INTER_LINEAR)
        local_clutter[indices] = _sample_points(mean_residual, clutter_points[:, indices], cv2.INTER_LINEAR)
        peaks[indices, 0] = pyramid.blurred_images[octave][positions[indices, 1], positions[indices, 0]]
        frame_clutter[indices] = cv2.mean(mean_residual)[0]

    backgrounds = patches[:, _PATCH_SIZE + _PATCH_SIZE // 2, None].copy()
    signed_heights = peaks - backgrounds
    heights = np.abs(signed_heights) + EPSILON
    patches -= backgrounds
    patches *= np.copysign(_PATCH_LIMIT, signed_heights) / (heights + np.abs(patches))
    features = (
        patches,
        _LOCAL_CLUTTER_SCALE(local_clutter / heights),
        _CONTRAST_SCALE(contrasts[:, None] / _TYPICAL_CONTRAST),
        _FRAME_CLUTTER_SCALE(frame_clutter / heights),
        octaves[:, None] - 1,
    )
    return np.concatenate(features, axis=1, dtype=np.float32)


def _sample_points(image: ImageArray, points: FloatArray, interpolation: int) -> ImageArray:
    return cv2.remap(image, points[0], points[1], interpolation, borderMode=cv2.BORDER_REPLICATE)
