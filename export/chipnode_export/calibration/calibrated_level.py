"""Calibration of a level's scores to masses, fitted to its held-out scores.

It does not depend on the error limits, so `calibrate` can change those without changing the graphs.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, softmax

from chipnode.imaging.arrays import FloatArray, MassArray
from chipnode_export.levels.base import GATED_SCORE, UNKNOWN_LABEL, LabelArray, Level, LevelScores
from chipnode_export.levels.temperature import fit_class_factors, fit_inverse_temperature
from chipnode_export.onnx_graph import GraphBuilder

_MIN_ERROR_COUNT = 20
"""With fewer held-out errors than this, all classes use one temperature, which saves two graph nodes."""

_OTHER_MASS_AT_THRESHOLD = 0.5
"""The mass on `other` of a chip whose open-set score equals the threshold."""

_MAX_OTHER_MASS = 0.999
"""The maximum mass on `other`. The classes keep the remainder, so that every chip has a `best`."""


@dataclass(eq=False, repr=False)
class CalibratedLevel:
    """A level that outputs masses: temperature scaling for classes, an open-set score sigmoid for `other`."""

    level: Level
    open_set_quantile: float
    """The fraction of known chips that fall below the open-set threshold."""
    steepness: float
    """The log-odds against `other` of the median known chip. A higher value gives a sharper sigmoid."""

    def fit(self, scores: LevelScores, labels: LabelArray, groups: LabelArray) -> Self:
        """Fit the calibration, and return `self`.

        Args:
            scores: The level's held-out scores.
            labels: Each chip's class index. Chips with `UNKNOWN_LABEL` are ignored.
            groups: Each chip's group id.
        """
        if self.level.outputs_masses:
            return self
        is_known = labels != UNKNOWN_LABEL
        scores = scores.select(is_known)
        labels = labels[is_known]
        error_count = np.count_nonzero(scores.class_scores.argmax(axis=1) != labels)
        self.inverse_temperatures_ = np.full(
            scores.class_scores.shape[1], fit_inverse_temperature(scores.class_scores, labels)
        )
        if error_count >= _MIN_ERROR_COUNT:
            self.inverse_temperatures_ *= fit_class_factors(
                scores.class_scores * self.inverse_temperatures_, labels, groups[is_known]
            )
        # The mass on the frame is the level's error rate, by Laplace's rule so that it is never 0.
        self.frame_mass_ = (error_count + 1) / (len(labels) + 2)
        self.has_open_set_score_ = scores.open_set_scores is not None
        if scores.open_set_scores is not None:
            ungated_scores = scores.open_set_scores[scores.open_set_scores > GATED_SCORE]
            ungated_scores = ungated_scores if ungated_scores.size else np.zeros(1)
            # Weibull's plotting position: k / (n + 1) of new chips fall below the k-th lowest of n.
            self.threshold_ = float(np.quantile(ungated_scores, self.open_set_quantile, method="weibull"))
            median_offset = float(np.median(ungated_scores)) - self.threshold_
            self.slope_ = self.steepness / max(median_offset, 1e-3 * abs(self.threshold_), 1e-6)
        return self

    def transform(self, views: FloatArray) -> MassArray:
        """Run the level on `views`, and return the masses, `[n, classes + 2]`."""
        return self.compute_masses(self.level.compute_scores(views))

    def compute_masses(self, scores: LevelScores) -> MassArray:
        """Convert the level's `scores` to masses, `[n, classes + 2]`."""
        if self.level.outputs_masses:
            return scores.class_scores
        other_mass = np.zeros((len(scores.class_scores), 1))
        if scores.open_set_scores is not None:
            other_mass[:, 0] = _MAX_OTHER_MASS * expit((self.threshold_ - scores.open_set_scores) * self.slope_)
        logits = scores.class_scores * self.inverse_temperatures_[scores.class_scores.argmax(axis=1), None]
        masses = np.hstack([softmax(logits, axis=1) * (1 - other_mass), other_mass])
        return np.pad(masses * (1 - self.frame_mass_), ((0, 0), (0, 1)), constant_values=self.frame_mass_)

    def write_nodes(self, graph: GraphBuilder, view: str) -> str:
        """Add the nodes that compute `transform` of the tensor `view` to `graph`. Return the name of the masses."""
        scores, open_set_score = self.level.write_nodes(graph, view)
        if self.level.outputs_masses:
            return scores
        inverse_temperature = self.inverse_temperatures_[0]
        if np.ptp(self.inverse_temperatures_):
            inverse_temperature = graph.add_node(
                "Gather", self.inverse_temperatures_, graph.add_node("ArgMax", scores, axis=1)
            )
        probabilities = graph.add_node("Softmax", graph.add_node("Mul", scores, inverse_temperature))
        committed_mass = 1 - self.frame_mass_
        if open_set_score is None:
            remaining_masses = graph.add_node("Pad", graph.add_node("Mul", probabilities, committed_mass), [0, 0, 0, 1])
            return graph.add_node("Pad", remaining_masses, [0, 0, 0, 1], self.frame_mass_)
        # Gemm scales and offsets in one node. The node count dominates the latency of a single chip.
        unknown_probability = graph.add_node(
            "Sigmoid", graph.add_node("Gemm", open_set_score, [[-self.slope_]], [self.threshold_ * self.slope_])
        )
        max_other_mass = committed_mass * _MAX_OTHER_MASS
        known_mass = graph.add_node("Gemm", unknown_probability, [[-max_other_mass]], [committed_mass])
        remaining_masses = graph.add_node("Gemm", unknown_probability, [[max_other_mass, 0]], [0, self.frame_mass_])
        return graph.add_node("Concat", graph.add_node("Mul", probabilities, known_mass), remaining_masses, axis=1)

    @property
    def max_other(self) -> float | None:
        """The mass on `other` at the open-set threshold; `None` if the level has no open-set score."""
        if self.level.outputs_masses:
            return self.level.max_other
        return (
            float(_OTHER_MASS_AT_THRESHOLD * _MAX_OTHER_MASS * (1 - self.frame_mass_))
            if self.has_open_set_score_
            else None
        )
