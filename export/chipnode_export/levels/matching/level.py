"""The default radar levels: features of a centred target, matched against prototypes of each class."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Self

import numpy as np
from msgspec import Meta, field, structs

from chipnode.imaging.arrays import BoolArray
from chipnode.utils.errors import ChipnodeError
from chipnode_export.levels.base import UNKNOWN_LABEL, Level, LevelScores, PositiveInt, TrainingExamples
from chipnode_export.levels.matching.features import (
    AmplitudeFeature,
    LowContrastPenalty,
    ScattererFeature,
    TextureFeature,
)
from chipnode_export.levels.matching.prototypes import PrototypeRidge
from chipnode_export.levels.sampling import sample_balanced
from chipnode_export.onnx_graph import GraphBuilder, run_nodes

_MAX_FEATURE_VIEWS = 4000
"""The maximum number of views, including augmented ones, that the features are fitted to."""

_MIN_CHIPS_TO_REUSE_FEATURES = 600
"""The chip count from which cross-validation reuses the features, which are expensive and use no labels.

With fewer chips they overfit each chip's speckle, and must be refitted without the held-out chips.
"""


class PixelMatch(Level):
    """A radar level that feeds the view's principal components to kernel ridge regression."""

    components: Annotated[int, Meta(ge=2)] = 48
    """The number of principal components of each feature."""
    taper: Annotated[float, Meta(ge=0, le=20)] = 0.5
    """The exponent of a Gaussian window: the view's edge, which is mostly ground, has the weight exp(−taper)."""
    prototypes_per_class: PositiveInt = field(default=50, name="prototypes")
    """The number of prototypes per class. With more, more variants of a known class are rejected."""
    basis_size: Annotated[int, Meta(ge=0)] = field(default=0, name="support")
    """The classifier's kernel basis vectors, for all classes together. With 0, the prototypes are the basis."""

    feature_types: ClassVar[tuple[type[AmplitudeFeature], ...]] = (AmplitudeFeature,)

    def select_augmentations(self, requested: Sequence[str] | None) -> Sequence[str]:
        return ("shifted", "turned", "mirrored") if requested is None else requested

    def fit(self, examples: TrainingExamples) -> Self:
        views = examples.views
        labels = examples.labels
        if views.ndim < 3:
            raise ChipnodeError(
                "`pixel-match` and `texture-match` require a view of kind `target` or `crop`, "
                f"not one of shape {views.shape[1:]}"
            )
        self.contrast_penalty_ = LowContrastPenalty().fit(views[examples.is_original & (labels != UNKNOWN_LABEL)])
        sample = views[sample_balanced(views, labels, _MAX_FEATURE_VIEWS)]
        self.features_ = [feature_type(self.components, self.taper).fit(sample) for feature_type in self.feature_types]
        self.examples_ = replace(examples, views=run_nodes(self._write_features, views))
        self.classifier_ = PrototypeRidge(self.examples_, self.prototypes_per_class, self.basis_size)
        self.prototype_views_ = views[self.classifier_.find_nearest_examples()]
        return self

    def score_held_out(self, examples: TrainingExamples, left_out: BoolArray) -> LevelScores:
        dropped_classes = np.setdiff1d(range(examples.class_count), examples.labels[~left_out])
        # Scale the prototype count, so that each represents as many chips as in the full fit.
        prototype_count = (
            self.prototypes_per_class
            if dropped_classes.size
            else max(int(self.prototypes_per_class * np.mean(~left_out)), 1)
        )
        if examples.is_original.sum() < _MIN_CHIPS_TO_REUSE_FEATURES:
            level = structs.replace(self, prototypes_per_class=prototype_count).fit(examples[~left_out])
        else:
            level = self.copy_fitted()
            level.classifier_ = (
                self.classifier_.drop_classes(left_out, dropped_classes)
                if dropped_classes.size
                else PrototypeRidge(self.examples_[~left_out], prototype_count, self.basis_size)
            )
        return level.compute_scores(examples.views[left_out & examples.is_original])

    def write_nodes(self, graph: GraphBuilder, view: str) -> tuple[str, str]:
        scores, open_set_score, similarities = self.classifier_.write_nodes(graph, self._write_features(graph, view))
        graph.store_prototypes(similarities, self.prototype_views_, self.classifier_.prototype_labels)
        return scores, graph.add_node("Sub", open_set_score, self.contrast_penalty_.write_nodes(graph, view))

    def _write_features(self, graph: GraphBuilder, view: str) -> str:
        parts = [feature.write_nodes(graph, view) for feature in self.features_]
        return graph.add_node("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]


class TextureMatch(PixelMatch):
    """A radar level that adds scatterer and texture features to `PixelMatch`, to separate similar classes."""

    feature_types = (AmplitudeFeature, ScattererFeature, TextureFeature)
