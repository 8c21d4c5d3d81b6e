"""A level that fits one kernel ridge regression to each feature, and takes their weighted mean."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Annotated, Literal, Self

import numpy as np
from msgspec import Meta, field, structs
from scipy.optimize import nnls

from chipnode.imaging.arrays import BoolArray, FloatArray, IndexArray
from chipnode.recognition.cascade import UnitInterval
from chipnode.recognition.views.vector import Part, VectorView
from chipnode.utils.errors import ChipnodeError
from chipnode_export.levels.accuracy import SIGNIFICANT_Z_SCORE, AccuracyScorer
from chipnode_export.levels.base import (
    UNKNOWN_LABEL,
    Level,
    LevelScores,
    PositiveFloat,
    PositiveInt,
    TrainingExamples,
    run_scoring_nodes,
)
from chipnode_export.levels.class_offsets import estimate_class_means, fit_balancing_offsets
from chipnode_export.levels.feature_ridge.features import (
    ContourFragmentFeature,
    Feature,
    HogFeature,
    LearnedFilterFeature,
    Pooling,
)
from chipnode_export.levels.feature_ridge.flip_invariant_ridge import FlipInvariantRidge
from chipnode_export.levels.open_set import PrototypeGate, select_fixed_gate, write_fixed_gate
from chipnode_export.levels.sampling import sample_balanced
from chipnode_export.onnx_graph import GraphBuilder

FeatureName = Literal["gradients", "halo", "texture", "scene", "grey", "outline"]

_CLOSE_UP_RANGE = (0.0, 2.0)
"""The range to which a close-up is clipped before HOG, as fractions of its peak above the background."""
_HALO_RANGE = (0.08, 2.0)
"""The clip range for the wider `halo`, whose background noise would lower a faint object's open-set score."""

_FEATURES: dict[FeatureName, tuple[Part, Callable[[Pooling], Feature]]] = {
    "gradients": ("close-up", lambda _: HogFeature(cells=4, band=_CLOSE_UP_RANGE)),
    "halo": ("halo", lambda _: HogFeature(cells=4, band=_HALO_RANGE)),
    "scene": ("scene", lambda pooling: LearnedFilterFeature(pooling, signed=True)),
    "texture": ("close-up", lambda pooling: LearnedFilterFeature(pooling, signed=False)),
    "grey": ("portrait", lambda _: HogFeature(cells=6)),
    "outline": ("outline", lambda _: ContourFragmentFeature()),
}
"""For each feature, the part of a view that it describes, and its factory.

A close-up is framed less exactly than a portrait, so its HOG has fewer and wider cells.
"""

_MIN_WEIGHT = 0.25
"""A feature's minimum weight, relative to an equal one. Clean chips underweight features that resist noise."""

_MIN_GAIN = 0.01
"""The gain in accuracy at which learned feature weights replace equal ones. It allows for their overfitting."""

_COMPACT_CLASS_PENALTY = 2.0
"""A class's mean open-set score is lowered by this multiple of the amount by which it exceeds the overall mean.

Otherwise an unknown object that resembles a compact class would outscore the chips of a varied class. With two classes
of equal size, this factor equalizes their means. No class is raised, as a varied class attracts unknown objects.
"""

_PIVOT_QUANTILE = 0.025
"""The fraction of known chips whose open-set score is not lowered. It is about where the default gate rejects.

Lowering those too would loosen that gate for the other classes, and admit noise and unknown objects as them.
"""
_MIN_CLASS_SCALE = 0.1
"""The minimum factor on a class's open-set scores, so that its chips keep their order."""

_UNKNOWN_WEIGHT = 2.0
"""The weight with which the output for unknown examples lowers the open-set score.

The best class score has weight 1.
"""


class FeatureRidge(Level):
    """A level that averages one kernel ridge regression for each feature. It is invariant to a horizontal flip."""

    features: Annotated[tuple[FeatureName, ...], Meta(min_length=1)] = field(default=("grey", "outline"), name="cues")
    """The names of the features to use."""
    max_prototypes: PositiveInt = field(default=1024, name="patterns")
    """The maximum number of training views that are kept as the kernel's basis. It bounds inference time."""
    components: PositiveInt = 128
    """The number of principal components of each feature."""
    gamma: PositiveFloat = 1.0
    """The RBF kernel's gamma, in units of the mean square distance between two prototypes."""
    ridge_penalties: Annotated[tuple[Annotated[float, Meta(ge=1e-3)], ...], Meta(min_length=1)] = field(
        default=(0.003, 0.05, 1.0), name="ridges"
    )
    """The candidate regularization strengths. Each feature's regression selects one by cross-validation."""
    pooling: Pooling = "grid"
    """How the features `texture` and `scene` are pooled: on a grid, or over the whole image."""
    size_weight: Annotated[float, Meta(ge=0)] = 0.0
    """The weight of the logarithm of the object's size, relative to a feature of unit length."""
    gate_pass_fraction: UnitInterval = field(default=0.9, name="gate_share")
    """The fixed gate is the strictest that this fraction of the training chips pass."""
    balance: bool = False
    """Whether to offset the class scores, so that cross-validation predicts every class about equally often."""

    @property
    def choices(self) -> dict[str, str]:
        weights = (f"{name} {weight:.0%}" for name, weight in zip(self.regressions_, self.weights_, strict=True))
        gate = f"the object {self.fixed_gate_}" if self.fixed_gate_ else "none"
        return {"features": ", ".join(weights), "fixed gate": gate}

    def create_trial(self) -> Self:
        # The offsets add no evidence, so they must not affect the choice between features.
        return structs.replace(self, balance=False)

    def fit(self, examples: TrainingExamples) -> Self:
        self.view_ = self._validate_view(examples)
        prototype_indices = sample_balanced(examples.views, examples.labels, self.max_prototypes)
        self.prototypes_ = examples.views[prototype_indices]
        self.labels_ = examples.labels[prototype_indices]
        self.classes_ = np.arange(examples.class_count)
        self.regressions_ = {name: self._fit_regression(name, examples, prototype_indices) for name in self.features}
        self._fit_weights(examples)
        self._fit_gates(examples)
        return self

    def cross_validate(self, examples: TrainingExamples) -> LevelScores:
        predictions = [regression.held_out_outputs for regression in self.regressions_.values()]
        return self._score_predictions(predictions, examples.views[examples.is_original], self.classes_)

    def score_held_out(self, examples: TrainingExamples, left_out: BoolArray) -> LevelScores:
        dropped_classes = np.setdiff1d(self.classes_, examples.labels[~left_out])
        predictions = [
            np.delete(regression.predict_held_out(left_out), dropped_classes, axis=1)
            for regression in self.regressions_.values()
        ]
        return self._score_predictions(
            predictions, examples.views[left_out & examples.is_original], np.delete(self.classes_, dropped_classes)
        )

    def write_nodes(self, graph: GraphBuilder, view: str) -> tuple[str, str]:
        def write_weighted_mean(parts: Sequence[str]) -> str:
            terms = (graph.add_node("Mul", part, weight) for part, weight in zip(parts, self.weights_, strict=True))
            return reduce(lambda total, term: graph.add_node("Add", total, term), terms) if len(parts) > 1 else parts[0]

        is_known = self.labels_ != UNKNOWN_LABEL
        outputs, similarities = zip(
            *(regression.write_nodes(graph, view) for regression in self.regressions_.values()), strict=True
        )
        graph.store_prototypes(write_weighted_mean(similarities), self.prototypes_[is_known], self.labels_[is_known])
        max_similarity = write_weighted_mean([graph.add_node("ReduceMax", part, [1]) for part in similarities])
        return self._write_gates(graph, view, write_weighted_mean(outputs), max_similarity, self.classes_)

    def _validate_view(self, examples: TrainingExamples) -> VectorView:
        view = examples.view
        required_parts = {_FEATURES[name][0] for name in self.features} | ({"size"} if self.size_weight else set())
        if not isinstance(view, VectorView) or not required_parts <= set(view.part_slices):
            kind = "portrait" if required_parts <= {"portrait", "outline"} else "thumbnail"
            raise ChipnodeError(
                f"a `likeness` level with `cues` {[*self.features]} and `size_weight` {self.size_weight:g} "
                f"requires a view of kind `{kind}`; change its view"
            )
        return view

    def _fit_regression(
        self, name: FeatureName, examples: TrainingExamples, prototype_indices: IndexArray
    ) -> FlipInvariantRidge:
        parts = self.view_.part_slices
        (part, create_feature) = _FEATURES[name]
        feature = create_feature(self.pooling).fit(self.prototypes_[:, parts[part]])

        def write_feature(graph: GraphBuilder, view: str) -> str:
            return feature.write_nodes(graph, graph.slice_columns(view, parts[part]))

        def write_size(graph: GraphBuilder, view: str) -> str:
            return graph.add_node("Mul", graph.slice_columns(view, parts["size"]), self.size_weight)

        regression = FlipInvariantRidge(write_feature, write_size if self.size_weight else None, self.gamma)
        regression.fit(
            examples,
            prototype_indices,
            self.view_.mirror_views(self.prototypes_),
            self.components,
            self.ridge_penalties,
        )
        return regression

    def _fit_weights(self, examples: TrainingExamples) -> None:
        """Weight the features equally, unless non-negative least squares is significantly more accurate."""
        ridge = next(iter(self.regressions_.values())).ridge
        targets = ridge.targets[examples.is_original]
        sqrt_weights = np.sqrt(ridge.row_weights[examples.is_original])
        outputs = np.stack([regression.held_out_outputs[:, :-1] for regression in self.regressions_.values()])
        weights = nnls((outputs * sqrt_weights).reshape(len(outputs), -1).T, (targets * sqrt_weights).ravel())[0] + 1e-9
        equal_weights = np.full(len(weights), 1 / len(weights))
        learned_weights = weights / weights.sum() * (1 - _MIN_WEIGHT) + _MIN_WEIGHT * equal_weights
        scorer = AccuracyScorer(examples.labels[examples.is_original], examples.groups[examples.is_original])
        gain, standard_error = scorer.compute_gain(
            np.tensordot(equal_weights, outputs, 1), np.tensordot(learned_weights, outputs, 1)
        )
        self.weights_ = (
            learned_weights if gain > max(_MIN_GAIN, SIGNIFICANT_Z_SCORE * standard_error) else equal_weights
        )

    def _fit_gates(self, examples: TrainingExamples) -> None:
        """Fit the gates, and the class offsets.

        The open-set score sums the best class score and the top similarity, at equal variance. Its excess over
        `pivot_score_` is scaled by the best class's entry in `class_scales_`.
        """
        labels = examples.labels[examples.is_original]
        is_known = labels != UNKNOWN_LABEL
        predictions = np.tensordot(
            self.weights_, [regression.held_out_outputs[is_known] for regression in self.regressions_.values()], 1
        )
        scores = predictions[:, : examples.class_count]
        self.balancing_offsets_ = fit_balancing_offsets(scores, labels[is_known]) if self.balance else None
        best_classes = scores.argmax(axis=1)
        best_scores = scores.max(axis=1)
        similarities = predictions[:, -1]
        score_means = estimate_class_means(best_scores, best_classes, examples.class_count)
        similarity_means = estimate_class_means(similarities, best_classes, examples.class_count)
        similarity_deviation = max((similarities - similarity_means[best_classes]).std(), 1e-3)
        score_deviation = (best_scores - score_means[best_classes]).std()
        similarity_weight = float(score_deviation / similarity_deviation)
        self.gate_ = PrototypeGate(
            similarity_weight=similarity_weight, best_weight=1.0, second_weight=0.0, unknown_weight=_UNKNOWN_WEIGHT
        )
        penalties = _COMPACT_CLASS_PENALTY * (
            np.maximum(score_means - best_scores.mean(), 0)
            + similarity_weight * np.maximum(similarity_means - similarities.mean(), 0)
        )
        self.fixed_gate_ = select_fixed_gate(examples, self.gate_pass_fraction)
        open_set_scores = best_scores + similarity_weight * similarities
        if self.fixed_gate_:
            gate_values = examples.views[examples.is_original, self.view_.part_slices[self.fixed_gate_].start]
            is_passed = gate_values[is_known] > 0
            open_set_scores = open_set_scores[is_passed] if is_passed.any() else open_set_scores
        self.pivot_score_ = float(np.quantile(open_set_scores, _PIVOT_QUANTILE))
        mean_excesses = score_means + similarity_weight * similarity_means - self.pivot_score_
        self.class_scales_ = (1 - penalties / mean_excesses.clip(min=1e-6)).clip(min=_MIN_CLASS_SCALE)

    def _write_gates(
        self, graph: GraphBuilder, view: str, outputs: str, max_similarity: str, classes: IndexArray
    ) -> tuple[str, str]:
        """Add the nodes that derive the class scores and the open-set score from the `outputs` for `classes`."""
        scores, open_set_score = self.gate_.write_nodes(
            graph, outputs, max_similarity, len(classes), UNKNOWN_LABEL in self.labels_
        )
        scale = graph.add_node("Gather", self.class_scales_[classes], graph.add_node("ArgMax", scores, axis=1))
        excess = graph.add_node("Sub", open_set_score, self.pivot_score_)
        open_set_score = graph.add_node("Min", excess, graph.add_node("Mul", excess, scale))
        if self.balancing_offsets_ is not None:
            scores = graph.add_node("Add", scores, self.balancing_offsets_[classes])
        if self.fixed_gate_ is None:
            return scores, open_set_score
        return scores, write_fixed_gate(
            graph, open_set_score, graph.slice_columns(view, self.view_.part_slices[self.fixed_gate_])
        )

    def _score_predictions(
        self, predictions: Sequence[FloatArray], views: FloatArray, classes: IndexArray
    ) -> LevelScores:
        """Return the level's scores for `views`, from the held-out `predictions` of its regressions."""

        def write_cached_scores(graph: GraphBuilder, row: str) -> tuple[str, str]:
            outputs = graph.slice_columns(row, slice(views.shape[1], -1))
            max_similarity = graph.slice_columns(row, slice(-1, None))
            return self._write_gates(graph, row, outputs, max_similarity, classes)

        return run_scoring_nodes(
            write_cached_scores, np.hstack([views, np.tensordot(self.weights_, predictions, 1)], dtype=np.float32)
        )
