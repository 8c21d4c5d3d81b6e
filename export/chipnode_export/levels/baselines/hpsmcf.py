"""The radar paper's levels: an RBF SVM on PCA, LDA or NMF features."""

import warnings
from typing import Annotated, Self

import numpy as np
from msgspec import Meta, field
from sklearn.decomposition import NMF, PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

from chipnode.imaging.arrays import BoolArray, FloatArray
from chipnode_export.levels.base import (
    UNKNOWN_LABEL,
    LabelArray,
    Level,
    LevelScores,
    PositiveFloat,
    PositiveInt,
    TrainingExamples,
)
from chipnode_export.levels.baselines.svm import SvmEnsemble, encode_one_vs_rest
from chipnode_export.levels.open_set import TemplateGate
from chipnode_export.onnx_graph import GraphBuilder, run_nodes

_PAPER_GAMMA = 1 / 32
"""The paper's RBF gamma. Features are scaled to a total variance of 1/gamma, so it suits chips in any unit."""

_SHRINKAGE = 0.01
"""The shrinkage of LDA's scatter matrix."""
_SPARSE_SHRINKAGE = 0.5
"""The shrinkage with at most two chips per component, or with no within-class variance."""


class PcaSvm(Level):
    """A level with one RBF SVM per class on principal components. Subclasses change the features."""

    components: PositiveInt = 80
    """The number of principal components, or of NMF factors."""
    c: PositiveFloat = 32.0
    """The SVMs' regularization parameter C."""
    gamma: PositiveFloat = _PAPER_GAMMA
    """The RBF kernel's gamma."""
    use_open_set_gate: bool = field(default=False, name="familiarity")
    """Whether to compute an open-set score: the chip's highest correlation with a class's mean chip."""

    def fit(self, examples: TrainingExamples) -> Self:
        pixels = examples.views.reshape(len(examples.views), -1).astype(np.float64)
        self._fit_basis(pixels)
        self.features_ = run_nodes(self._write_projection, pixels).astype(np.float64)
        return self._fit_svms(examples, self.features_)

    def score_held_out(self, examples: TrainingExamples, left_out: BoolArray) -> LevelScores:
        # Reuse the basis: it is expensive to fit, and does not depend on the labels.
        level = self.copy_fitted()._fit_svms(examples[~left_out], self.features_[~left_out])
        return level.compute_scores(examples.views[left_out & examples.is_original])

    def write_nodes(self, graph: GraphBuilder, view: str) -> tuple[str, str | None]:
        features = graph.add_node("Sub", self._write_projection(graph, graph.add_node("Flatten", view)), self.centre_)
        scores = self.svms_.write_nodes(graph, graph.add_node("MatMul", features, self.projection_))
        return scores, self.gate_.write_nodes(graph, view) if self.gate_ else None

    def _fit_basis(self, pixels: FloatArray) -> None:
        component_count = min(self.components, len(pixels) - 1, pixels.shape[1])
        self.pca_ = PCA(component_count, svd_solver="randomized", random_state=0).fit(pixels)

    def _write_projection(self, graph: GraphBuilder, pixels: str) -> str:
        # Subtract the mean first: on raw counts, the float32 product would lose the signal.
        return graph.add_node("MatMul", graph.add_node("Sub", pixels, self.pca_.mean_), self.pca_.components_.T)

    def _fit_directions(self, features: FloatArray, labels: LabelArray) -> FloatArray:
        return np.eye(features.shape[1])

    def _fit_svms(self, examples: TrainingExamples, features: FloatArray) -> Self:
        self.centre_ = features.mean(axis=0)
        is_known = examples.labels != UNKNOWN_LABEL
        directions = self._fit_directions(features[is_known], examples.labels[is_known])
        variance = ((features - self.centre_) @ directions).var(axis=0).sum()
        self.projection_ = directions / np.sqrt(_PAPER_GAMMA * variance)
        points = (features - self.centre_) @ self.projection_
        self.svms_ = SvmEnsemble(SVC(C=self.c, gamma=self.gamma), points, encode_one_vs_rest(examples.labels))
        self.gate_ = TemplateGate(examples.views, examples.labels, per_class=1) if self.use_open_set_gate else None
        return self


class LdaSvm(PcaSvm):
    """An SVM level on linear discriminants of principal components: on raw pixels the scatter matrix is singular."""

    def _fit_directions(self, features: FloatArray, labels: LabelArray) -> FloatArray:
        residuals = features - np.stack([features[labels == label].mean(axis=0) for label in np.unique(labels)])[labels]
        shrinkage = _SHRINKAGE if len(features) > 2 * features.shape[1] and residuals.any() else _SPARSE_SHRINKAGE
        lda = LinearDiscriminantAnalysis(solver="eigen", shrinkage=shrinkage).fit(features, labels)
        directions: FloatArray = lda.scalings_[:, : labels.max()]
        return directions


class NmfSvm(PcaSvm):
    """An SVM level on non-negative matrix factorisation, solved by a fixed number of multiplicative updates."""

    updates: Annotated[int, Meta(ge=1, le=200)] = 20
    """The number of multiplicative updates for each chip."""

    def _fit_basis(self, pixels: FloatArray) -> None:
        self.min_value_ = pixels.min()
        self.scale_ = (pixels - self.min_value_).mean()
        nmf = NMF(min(self.components, *pixels.shape), init="nndsvda", solver="mu", max_iter=150, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            nmf.fit(((pixels - self.min_value_) / self.scale_).astype(np.float32))
        self.basis_ = normalize(nmf.components_.astype(np.float64))
        self.gram_ = self.basis_ @ self.basis_.T

    def _write_projection(self, graph: GraphBuilder, pixels: str) -> str:
        shifted = graph.add_node("Relu", graph.add_node("Sub", pixels, self.min_value_))
        weights = correlations = graph.add_node("MatMul", shifted, self.basis_.T / self.scale_)
        gram = graph.add_constant(self.gram_)
        epsilon = graph.add_constant([1e-9])
        for _ in range(self.updates):
            weights = graph.add_node(
                "Div", graph.add_node("Mul", weights, correlations), graph.add_node("Gemm", weights, gram, epsilon)
            )
        return weights
