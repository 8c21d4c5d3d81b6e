"""Kernel ridge on one feature of a view, invariant to a horizontal flip."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from scipy.linalg import block_diag
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from chipnode.imaging.arrays import BoolArray, FloatArray, IndexArray
from chipnode_export.levels.base import UNKNOWN_LABEL, LabelArray, TrainingExamples
from chipnode_export.levels.ridge import KernelRidge, compute_whitening
from chipnode_export.onnx_graph import GraphBuilder, run_nodes

_SHRINKAGE = 0.5
"""Shrinkage of the within-class scatter. It is large, as frames of one clip vary less than their number suggests."""

_MIN_CHIPS_PER_COMPONENT = 5
"""With fewer chips than this for each principal component, whitening treats all classes as one.

It is fitted once for all folds, and would otherwise leak the labels of held-out chips.
"""

_JITTER = 0.01
"""Added to the kernel matrix's diagonal, to keep it nonsingular when prototypes are near duplicates."""

_MIN_AXIS_RATIO = 1e-4
"""A principal axis shorter than this fraction of the longest is rounding error."""


class FlipInvariantRidge:
    """A kernel ridge regression whose RBF kernel is summed over each prototype and its mirror image.

    Its inputs, or points, are the feature's principal components, whitened within classes and at unit length, and
    optionally the object's size. A held-out prediction is a row of the outputs, followed by the similarity to the
    nearest known prototype.
    """

    def __init__(
        self,
        write_feature: Callable[[GraphBuilder, str], str],
        write_size: Callable[[GraphBuilder, str], str] | None,
        gamma: float,
    ):
        """Create an unfitted regression.

        Args:
            write_feature: Adds the nodes that compute the feature from a view, and returns their output's name.
            write_size: The same for the object's size, if it is used.
            gamma: The RBF kernel's gamma, in units of the mean square distance between two points.
        """
        # Points at unit length are a mean square distance of 2 apart.
        self.gamma = gamma / 2
        self.write_feature = write_feature
        self.write_size = write_size

    def fit(
        self,
        examples: TrainingExamples,
        prototype_indices: IndexArray,
        mirrored: FloatArray,
        components: int,
        ridge_penalties: Sequence[float],
    ) -> None:
        """Fit the regression, and store its held-out predictions as `held_out_outputs`.

        Args:
            examples: The training data.
            prototype_indices: The rows of `examples` that are the kernel's basis.
            mirrored: The horizontally flipped views of those rows.
            components: The maximum number of principal components.
            ridge_penalties: The candidates, of which the one with the lowest held-out error is used.
        """
        self.is_original = examples.is_original
        self.prototype_indices = prototype_indices
        self.is_known = examples.labels[prototype_indices] != UNKNOWN_LABEL
        symmetric_count = self._fit_axes(examples.views[prototype_indices], mirrored, components)
        has_enough_chips = examples.is_original.sum() >= _MIN_CHIPS_PER_COMPONENT * components
        labels = examples.labels if has_enough_chips else np.zeros_like(examples.labels)
        points = self._fit_whitening(run_nodes(self._write_components, examples.views), labels, symmetric_count)
        if self.write_size:
            points = np.hstack([points, run_nodes(self.write_size, examples.views)])
        flipped = points[prototype_indices]
        self.odd_columns = slice(symmetric_count, self.axes.shape[1])
        flipped[:, self.odd_columns] *= -1
        self.vectors = np.vstack([points[prototype_indices], flipped])
        self.ridge = KernelRidge(self._compute_kernel, points[prototype_indices], points, examples.labels, _JITTER)

        folds = [examples.folds == fold for fold in np.unique(examples.folds)]
        fold_equations = [self.ridge.build_equations(fold) for fold in folds]
        self.equations = reduce(np.add, fold_equations)
        targets = self.ridge.targets[self.is_original]
        weights = self.ridge.row_weights[self.is_original]
        predictions = np.zeros((len(ridge_penalties), len(targets), targets.shape[1] + 1))
        for fold, equations in zip(folds, fold_equations, strict=True):
            predictions[:, fold[self.is_original]] = self._predict_without(fold, equations, ridge_penalties)
        best_index = int((np.square(predictions[..., :-1] - targets) * weights).sum(axis=(1, 2)).argmin())
        self.ridge_penalty = ridge_penalties[best_index]
        self.held_out_outputs = predictions[best_index]
        self.weights = self.ridge.solve(self.equations, self.ridge_penalty, np.ones(len(prototype_indices), np.bool_))

    def predict_held_out(self, left_out: BoolArray) -> FloatArray:
        """Return the predictions for the chips in `left_out`, from a refit without them and their prototypes."""
        return self._predict_without(left_out, self.ridge.build_equations(left_out), [self.ridge_penalty])[0]

    def write_nodes(self, graph: GraphBuilder, view: str) -> tuple[str, str]:
        """Add the nodes that score the tensor `view` to `graph`.

        Returns:
            The names of the outputs, and of the similarity to each known prototype.
        """
        points = graph.add_node("LpNormalization", self._write_components(graph, view))
        if self.write_size:
            points = graph.add_node("Concat", points, self.write_size(graph, view), axis=1)
        original, mirrored = self._write_kernels(graph, points)
        similarities = graph.add_node("Max", original, mirrored)
        if not self.is_known.all():
            similarities = graph.add_node("Gather", similarities, np.flatnonzero(self.is_known), axis=1)
        return graph.add_node("MatMul", graph.add_node("Add", original, mirrored), self.weights), similarities

    def _fit_axes(self, prototypes: FloatArray, mirrors: FloatArray, components: int) -> int:
        """Fit principal axes that are symmetric, then antisymmetric, under a flip. Return the symmetric count."""
        # In float32 the minor axes would be rounding error, and have no symmetry.
        features = run_nodes(self.write_feature, np.vstack([prototypes, mirrors])).astype(np.float64)
        self.centre = features.mean(axis=0)
        original, mirrored = np.vsplit(features - self.centre, 2)
        axes = []
        for half in original + mirrored, original - mirrored:
            _, singular_values, directions = randomized_svd(half, (components + 1) // 2, n_iter=2, random_state=0)
            axes.append(directions[singular_values >= _MIN_AXIS_RATIO * singular_values[0]])
        self.axes = np.vstack(axes).T
        return len(axes[0])

    def _fit_whitening(self, components: FloatArray, labels: LabelArray, symmetric_count: int) -> FloatArray:
        """Fold the whitening into the axes, and return the examples' points."""
        even, odd = np.hsplit(components, [symmetric_count])
        # With mirror images, a class has zero mean on antisymmetric axes, and those are uncorrelated with the rest.
        classes, class_indices = np.unique(labels, return_inverse=True)
        even = even - np.array([even[labels == label].mean(axis=0) for label in classes])[class_indices]
        mean_variance = float(np.square(even).sum() + np.square(odd).sum()) / components.size
        whitening = block_diag(
            *(compute_whitening(half.T @ half / len(half), _SHRINKAGE, mean_variance) for half in (even, odd))
        )
        self.axes = self.axes @ whitening
        points: FloatArray = normalize(components @ whitening).astype(np.float32)
        return points

    def _write_components(self, graph: GraphBuilder, view: str) -> str:
        return graph.add_node("MatMul", graph.add_node("Sub", self.write_feature(graph, view), self.centre), self.axes)

    def _write_kernels(self, graph: GraphBuilder, points: str) -> list[str]:
        """Add the nodes for `_compute_similarities`.

        A mirror image differs only in the sign of `odd_columns`, so the two exponents are the sum and the difference
        of the same two products. That halves the work.
        """
        vectors = np.vsplit(self.vectors, 2)[0]
        even_columns = np.delete(np.arange(vectors.shape[1]), self.odd_columns)
        even_points = graph.add_node(
            "Concat",
            graph.add_node("Gather", points, even_columns, axis=1),
            graph.add_node("ReduceSumSquare", points, [1]),
            axis=1,
        )
        coefficients = np.vstack([2 * vectors[:, even_columns].T, -np.ones(len(vectors))])
        offsets = -np.square(vectors).sum(axis=1)
        even = graph.add_node("Gemm", even_points, self.gamma * coefficients, self.gamma * offsets)
        odd_points = graph.slice_columns(points, self.odd_columns)
        odd = graph.add_node("MatMul", odd_points, 2 * self.gamma * vectors[:, self.odd_columns].T)
        return [graph.add_node("Exp", graph.add_node(operator, even, odd)) for operator in ("Add", "Sub")]

    def _compute_similarities(self, points: FloatArray) -> list[FloatArray]:
        """Return the RBF kernel from `points` to each prototype, and to each prototype's mirror image."""
        return np.hsplit(rbf_kernel(points, self.vectors, self.gamma), 2)

    def _compute_kernel(self, points: FloatArray) -> FloatArray:
        original, mirrored = self._compute_similarities(points)
        return original + mirrored

    def _predict_without(
        self, left_out: BoolArray, equations: FloatArray, ridge_penalties: Sequence[float]
    ) -> list[FloatArray]:
        vector_mask = ~left_out[self.prototype_indices]
        original, mirrored = self._compute_similarities(self.ridge.points[left_out & self.is_original])
        max_similarity = np.maximum(original, mirrored).max(axis=1, where=vector_mask & self.is_known, initial=0)
        solutions = (self.ridge.solve(self.equations - equations, penalty, vector_mask) for penalty in ridge_penalties)
        return [np.column_stack([(original + mirrored) @ weights, max_similarity]) for weights in solutions]
