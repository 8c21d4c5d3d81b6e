"""Association of detections with tracks: gating, costs and optimal assignment.

The cost is a likelihood of centre and size, not IoU, which is zero for a 3 px object that has moved 3 px.
"""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

import lap
import numpy as np
from msgspec import Struct

from chipnode.tracking.config import TrackerConfig
from chipnode.tracking.kalman import SIZE_OFFSET_PX, BoxMeasurement, Point
from chipnode.tracking.track import Track

_GATE_DEVIATIONS = 4.0
"""The half-width of a track's gate, in standard deviations of its innovation."""
_MIN_GATE = 0.75
"""The minimum half-width of a gate, in box sizes, which admits a sudden maneuver."""
_DEGREES_OF_FREEDOM = 4.0
"""The innovation has a Student's t distribution, whose heavy tails also allow for maneuvers."""
_UNCOMPENSATED_COST = 2.0
"""The cost of assuming that a track is fixed in the image, as burned-in text is, and not in the scene."""


class CandidatePair(Struct, gc=False):
    """A track, and a detection inside its gate."""

    track: Track
    box_index: int
    cost: float
    """The negative log-likelihood that the detection is of the track's object."""
    is_uncompensated: bool
    """Whether the pair is more likely without the compensation for camera motion."""


def find_candidate_pairs(
    tracks: Sequence[Track], boxes: Sequence[BoxMeasurement], camera_offset: Point, config: TrackerConfig
) -> list[CandidatePair]:
    """Gate detections against tracks and compute the cost of each pair, without a dense matrix.

    Args:
        tracks: The tracks, predicted to the time of the detections.
        boxes: The detections.
        camera_offset: The scene's translation at that time.
        config: The noise levels.

    Returns:
        The pairs, in the order of `tracks`.
    """
    centers = sorted([(box.x, box.y, index) for index, box in enumerate(boxes)])
    columns = [center[0] for center in centers]
    pairs = []
    for track in tracks:
        x = track.filter.x
        y = track.filter.y
        x_variance = x.center_variance + x.compute_measurement_variance(config)
        y_variance = y.center_variance + y.compute_measurement_variance(config)
        track_width = x.size + SIZE_OFFSET_PX
        track_height = y.size + SIZE_OFFSET_PX
        x_shift = camera_offset[0] - track.camera_offset[0]
        y_shift = camera_offset[1] - track.camera_offset[1]
        x_gate = max(_GATE_DEVIATIONS * math.sqrt(x_variance), _MIN_GATE * track_width) + abs(x_shift)
        y_gate = max(_GATE_DEVIATIONS * math.sqrt(y_variance), _MIN_GATE * track_height) + abs(y_shift)
        top = y.center - y_gate
        bottom = y.center + y_gate
        for column, row, index in centers[bisect(columns, x.center - x_gate) : bisect(columns, x.center + x_gate)]:
            if not top <= row <= bottom:
                continue
            dx = column - x.center
            dy = row - y.center
            cost = _compute_offset_cost(dx * dx / x_variance + dy * dy / y_variance)
            is_uncompensated = False
            if x_shift or y_shift:
                squared_distance = (dx + x_shift) ** 2 / x_variance + (dy + y_shift) ** 2 / y_variance
                uncompensated_cost = _compute_offset_cost(squared_distance) + _UNCOMPENSATED_COST
                is_uncompensated = uncompensated_cost < cost
                cost = min(cost, uncompensated_cost)
            width = boxes[index].width + SIZE_OFFSET_PX
            height = boxes[index].height + SIZE_OFFSET_PX
            # The density's normalization makes a track with a wide gate lose against one that predicted closely.
            cost += 0.5 * math.log(x_variance * y_variance / (width * height) ** 2)
            size_change = math.hypot(math.log(width / track_width), math.log(height / track_height))
            cost += 0.5 * (size_change / config.size_noise) ** 2
            pairs.append(CandidatePair(track, index, cost, is_uncompensated))
    return pairs


def solve_assignment(pairs: Sequence[CandidatePair], max_cost: float) -> list[CandidatePair]:
    """Select pairs that share no track and no detection, so that the sum of `max_cost − cost` is highest.

    Args:
        pairs: The candidates, no two of which have the same track and detection.
        max_cost: The cost of leaving a track and a detection unmatched.

    Returns:
        The selected pairs.
    """
    pairs = [pair for pair in pairs if pair.cost < max_cost]
    best_pairs = {pair.track: pair for pair in sorted(pairs, key=attrgetter("cost"), reverse=True)}
    # Usually each track has another best detection, and no assignment can be better than that.
    if len({pair.box_index for pair in best_pairs.values()}) == len(best_pairs):
        return list(best_pairs.values())
    track_degrees = Counter(pair.track for pair in pairs)
    box_degrees = Counter(pair.box_index for pair in pairs)
    selected_pairs = []
    contested_pairs = {}
    rows: dict[Track, int] = {}
    columns: dict[int, int] = {}
    for pair in pairs:
        if track_degrees[pair.track] == box_degrees[pair.box_index] == 1:
            selected_pairs.append(pair)
        else:
            position = rows.setdefault(pair.track, len(rows)), columns.setdefault(pair.box_index, len(columns))
            contested_pairs[position] = pair
    costs = np.zeros((max(len(rows), len(columns)),) * 2)
    for position, pair in contested_pairs.items():
        costs[position] = pair.cost - max_cost
    positions = enumerate(lap.lapjv(costs, return_cost=False)[0].tolist())
    return selected_pairs + [contested_pairs[position] for position in positions if position in contested_pairs]


def _compute_offset_cost(squared_distance: float) -> float:
    """Return the negative log-likelihood of an innovation with this squared Mahalanobis distance."""
    return (_DEGREES_OF_FREEDOM / 2 + 1) * math.log1p(squared_distance / _DEGREES_OF_FREEDOM)
