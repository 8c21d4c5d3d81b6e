"""Kernel ridge over k-means centres, in a metric learned from neighbouring chips."""

import copy
from typing import Self

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin
from sklearn.preprocessing import normalize

from chipnode.imaging.arrays import BoolArray, FloatArray, IndexArray
from chipnode_export.levels.base import UNKNOWN_LABEL, LabelArray, TrainingExamples
from chipnode_export.levels.open_set import PrototypeGate
from chipnode_export.levels.ridge import KernelRidge, compute_whitening
from chipnode_export.onnx_graph import GraphBuilder

_GAMMA = 7.0
"""The kernel is exp(γ (cosine − 1)), an RBF kernel on the unit sphere."""

_RIDGE_PENALTY = 0.01
"""The ridge penalty. It is small, as the metric and the few basis vectors also regularize."""
_JITTER = 0.1
"""The value that is added to the penalty matrix's diagonal."""

_GATE = PrototypeGate(similarity_weight=1 / _GAMMA, best_weight=0.04, second_weight=-0.04, unknown_weight=0.5)
"""The open-set score: the cosine to the nearest prototype, plus 0.04 times the margin between the two best classes."""

_RARE_CLASS_BIAS = 0.075
"""Added to a class's score for each factor of e by which it has fewer chips than half the largest class.

Balanced weights are not enough: most aspects of a rare class lie far from its chips, where every score is low.
"""

_NEIGHBOUR_COUNT = 7
"""The number of same-class neighbours, mostly at nearby aspects, whose distances the metric reduces."""
_MAX_METRIC_CHIPS = 500
"""The approximate maximum number of chips of a class in the neighbour search, which keeps its time linear."""
_SHRINKAGE = 0.1
"""The metric's shrinkage: this fraction of the mean variance is added in every direction."""
_SHRINKAGE_CHIP_COUNT = 180
"""With fewer chips per class than this, the shrinkage grows in inverse proportion to their number."""


class PrototypeRidge:
    """A classifier with class scores from kernel ridge, and an open-set score from the nearest prototype."""

    def __init__(self, examples: TrainingExamples, prototypes_per_class: int, basis_size: int) -> None:
        """Fit the classifier.

        Args:
            examples: Training data whose views are features, `[n, d]`.
            prototypes_per_class: The maximum number of k-means centres per class.
            basis_size: The number of kernel basis vectors, over all classes. If there are more prototypes, those are
                used.
        """
        self.class_count = examples.class_count
        self.mean = examples.views.mean(axis=0)
        self.metric = _fit_metric(examples, self.mean)
        points = self._embed_features(examples.views)
        labels = examples.labels

        def fit_class_centres(count: int) -> tuple[FloatArray, LabelArray]:
            parts = [_fit_centres(points[labels == label], count) for label in np.unique(labels)]
            return np.vstack(parts), np.repeat(np.unique(labels), [len(part) for part in parts])

        prototypes, centre_labels = fit_class_centres(prototypes_per_class)
        self.prototypes = prototypes[centre_labels != UNKNOWN_LABEL]
        self.prototype_labels = centre_labels[centre_labels != UNKNOWN_LABEL]
        vectors_per_class = basis_size // self.class_count
        vectors, self.vector_labels = (
            fit_class_centres(vectors_per_class)
            if vectors_per_class > prototypes_per_class
            else (prototypes, centre_labels)
        )
        self.vectors = vectors
        self.ridge = KernelRidge(lambda x: np.exp(_GAMMA * (x @ vectors.T - 1)), vectors, points, labels, _JITTER)
        self.equations = self.ridge.build_equations(np.ones(len(labels), np.bool_))
        self.weights = self.ridge.solve(self.equations, _RIDGE_PENALTY, np.ones(len(vectors), np.bool_))
        chip_counts = np.bincount(labels[examples.is_original & (labels != UNKNOWN_LABEL)])
        self.bias = np.zeros(self.weights.shape[1])
        self.bias[: self.class_count] = _RARE_CLASS_BIAS * np.log(np.maximum(chip_counts.max() / 2 / chip_counts, 1))

    def drop_classes(self, mask: BoolArray, classes: LabelArray) -> Self:
        """Return a copy without `classes`, whose examples are `mask`. Only the regression is solved again."""
        reduced = copy.copy(self)
        vector_mask = ~np.isin(self.vector_labels, classes)
        weights = self.ridge.solve(self.equations - self.ridge.build_equations(mask), _RIDGE_PENALTY, vector_mask)
        reduced.class_count = self.class_count - len(classes)
        reduced.weights = np.delete(weights, classes, axis=1)
        reduced.bias = np.delete(self.bias, classes)
        reduced.prototypes = self.prototypes[~np.isin(self.prototype_labels, classes)]
        return reduced

    def write_nodes(self, graph: GraphBuilder, features: str) -> tuple[str, str, str]:
        """Add the nodes that score the tensor `features` to `graph`.

        Returns:
            The names of the class scores, the open-set score, and the similarity to each prototype.
        """
        points = graph.add_node(
            "LpNormalization", graph.add_node("Gemm", features, self.metric, -self.mean @ self.metric)
        )
        similarities = graph.add_node("MatMul", points, _GAMMA * self.vectors.T)
        outputs = graph.add_node("Gemm", graph.add_node("Exp", similarities), self.weights * np.exp(-_GAMMA), self.bias)
        if len(self.prototypes) < len(self.vectors):
            similarities = graph.add_node("MatMul", points, _GAMMA * self.prototypes.T)
        max_similarity = graph.add_node("ReduceMax", similarities, [1])
        return *_GATE.write_nodes(
            graph, outputs, max_similarity, self.class_count, self.weights.shape[1] > self.class_count
        ), similarities

    def find_nearest_examples(self) -> IndexArray:
        """Return the index of the nearest training example to each prototype."""
        rows: IndexArray = pairwise_distances_argmin(self.prototypes, self.ridge.points)
        return rows

    def _embed_features(self, features: FloatArray) -> FloatArray:
        points: FloatArray = normalize((features - self.mean) @ self.metric)
        return points


def _fit_metric(examples: TrainingExamples, mean: FloatArray) -> FloatArray:
    """Return a linear map that shrinks the directions of variation between same-class neighbours.

    Those differ mainly in speckle, centring error and aspect.
    """
    differences = []
    for label in range(examples.class_count):
        in_class = examples.labels == label
        chips = examples.views[in_class & examples.is_original] - mean
        sample = examples.views[in_class][:: len(chips) // _MAX_METRIC_CHIPS + 1] - mean
        count = min(_NEIGHBOUR_COUNT, len(chips))
        nearest = np.argpartition(sample @ normalize(chips).T, -count)[:, -count:]
        differences.append(np.concatenate(sample[:, None] - chips[nearest]))
    covariance = np.sum([part.T @ part for part in differences], axis=0) / sum(map(len, differences))
    chips_per_class = np.count_nonzero(examples.is_original & (examples.labels != UNKNOWN_LABEL)) / examples.class_count
    shrinkage = _SHRINKAGE * max(_SHRINKAGE_CHIP_COUNT / chips_per_class, 1)
    return compute_whitening(covariance, shrinkage).astype(np.float32)


def _fit_centres(points: FloatArray, count: int) -> FloatArray:
    """Return at most `count` k-means centres of `points`, at unit length."""
    centres: FloatArray = np.unique(points, axis=0)
    if len(centres) > count:
        kmeans = KMeans(count, max_iter=50, random_state=0).fit(centres)
        centres = normalize(kmeans.cluster_centers_)
    return centres
