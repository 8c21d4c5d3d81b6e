"""Features of images and contours. Each is implemented once, as graph nodes."""

from typing import Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.cluster import kmeans_plusplus
from sklearn.preprocessing import normalize

from chipnode.imaging.arrays import FloatArray
from chipnode.recognition.views.thermal.shape import CONTOUR_POINT_COUNT
from chipnode.recognition.views.vector import reshape_to_square
from chipnode_export.levels.ridge import compute_whitening
from chipnode_export.onnx_graph import GraphBuilder, run_nodes

Pooling = Literal["grid", "whole"]

_CELL_SIGMA = 0.6
"""The standard deviation of a pooling cell's Gaussian, as a fraction of the distance between cells."""


class Feature:
    """A descriptor of one part of a view. Mirroring the part only permutes the descriptor's values."""

    def fit(self, parts: FloatArray) -> Self:
        """Fit the feature to `parts`, `[n, values]`, and return `self`."""
        return self

    def write_nodes(self, graph: GraphBuilder, part: str) -> str:
        """Add the nodes that describe the tensor `part`, `[n, values]`. Return the features' name, `[n, d]`."""
        raise NotImplementedError


class ImageFeature(Feature):
    """Filter responses of a square image, pooled over a grid of `cells` × `cells`."""

    cells: int

    def fit(self, parts: FloatArray) -> Self:
        self.side_ = reshape_to_square(parts).shape[-1]
        return self

    def build_window(self, filter_size: int) -> FloatArray:
        """Return the weight of each filter position along one axis in each Gaussian cell, `[positions, cells]`."""
        side = self.side_
        cell = self.side_ / self.cells
        offsets = np.arange(filter_size // 2, side - filter_size // 2)[:, None] - np.arange((cell - 1) / 2, side, cell)
        window: FloatArray = np.exp(-0.5 * np.square(offsets / (_CELL_SIGMA * cell))).round(4)
        return window


def _write_hellinger_map(graph: GraphBuilder, pooled: str) -> str:
    """Add nodes for the Hellinger map: square roots at unit length, so that no strong response dominates."""
    return graph.add_node("LpNormalization", graph.add_node("Sqrt", graph.add_node("Add", pooled, 1e-6)))


class HogFeature(ImageFeature):
    """A histogram of oriented gradients (HOG) of the image, with signed directions and Gaussian cells."""

    BIN_COUNT = 12
    VOTE_OFFSET = 0.6
    """The fraction of a gradient's magnitude that is subtracted from its votes. It narrows a bin to about ±50°."""

    def __init__(self, cells: int, band: tuple[float, float] | None = None) -> None:
        """Pool over `cells` × `cells` cells. The image's values are first clipped to the range `band`."""
        self.cells = cells
        self.band = band

    def write_nodes(self, graph: GraphBuilder, part: str) -> str:
        part = graph.add_node("Clip", part, *self.band) if self.band else part
        side = self.side_
        # In a flattened image, a neighbour is at a fixed offset. That is faster than a convolution with two filters.
        length = (side - 2) * side - 2
        above, left, right, below = (
            graph.slice_columns(part, slice(start, start + length)) for start in (1, side, side + 2, 2 * side + 1)
        )
        x = graph.add_node("Sub", right, left)
        y = graph.add_node("Sub", below, above)
        squares = graph.add_node("Add", graph.add_node("Mul", x, x), graph.add_node("Mul", y, y))
        gradients = graph.add_node("Concat", x, y, graph.add_node("Sqrt", squares), axis=1)
        angles = np.linspace(0, 2 * np.pi, self.BIN_COUNT, endpoint=False)
        bin_weights = np.column_stack([np.cos(angles), np.sin(angles), np.full_like(angles, -self.VOTE_OFFSET)])
        votes = graph.add_node("Conv", graph.add_node("Reshape", gradients, [0, 3, length]), bin_weights[..., None])
        window = self.build_window(3)
        # The two positions that span the end of a row have no weight.
        weights = np.kron(window, np.pad(window, ((0, 2), (0, 0))))[:length]
        pooled = graph.add_node("MatMul", graph.add_node("Relu", votes), weights)
        return _write_hellinger_map(graph, graph.add_node("Flatten", pooled))


class LearnedFilterFeature(ImageFeature):
    """Pooled responses of filters that spherical k-means learns from whitened patches (Coates and Ng, 2012)."""

    FILTER_COUNT = 12
    """The number of learned filters. Their mirror images are used too."""
    PATCH_SIZE = 5
    PATCH_COUNT = 10_000
    """The number of patches that are sampled for k-means."""
    ITERATION_COUNT = 10
    """The number of k-means iterations."""
    VARIANCE_FLOOR = 0.1
    """The fraction of the images' variance that is added to each patch's, so that flat patches are not amplified."""
    SHRINKAGE = 0.1
    """The shrinkage in whitening. Whitening is partial, as the highest frequencies are mostly noise."""

    def __init__(self, pooling: Pooling, signed: bool) -> None:
        """Pool over a 3 × 3 grid or the whole image, as `pooling` says.

        Unless `signed`, a bright spot or edge and a dark one give the same response.
        """
        self.cells = 3 if pooling == "grid" else 1
        self.signed = signed

    def fit(self, parts: FloatArray) -> Self:
        rng = np.random.default_rng(0)
        windows = sliding_window_view(reshape_to_square(parts), (self.PATCH_SIZE,) * 2, (1, 2))
        patches = windows[*rng.integers(windows.shape[:3], size=(self.PATCH_COUNT, 3)).T].reshape(self.PATCH_COUNT, -1)
        patches = patches - patches.mean(axis=1, keepdims=True)
        patches /= np.sqrt(patches.var(axis=1, keepdims=True) + self.VARIANCE_FLOOR * parts.var() + 1e-12)
        whitening = compute_whitening(patches.T @ patches / len(patches), self.SHRINKAGE)
        points = patches @ whitening
        centres = normalize(rng.normal(size=(self.FILTER_COUNT, self.PATCH_SIZE**2)))
        for _ in range(self.ITERATION_COUNT):
            # A patch belongs to the centre that it matches best, with either sign.
            correlations = points @ centres.T
            correlations *= np.abs(correlations) == np.abs(correlations).max(axis=1, keepdims=True)
            centres = normalize(centres + correlations.T @ points)
        filters = centres @ whitening.T
        filters = normalize(filters - filters.mean(axis=1, keepdims=True)).reshape(-1, self.PATCH_SIZE, self.PATCH_SIZE)
        self.filters_ = np.concatenate([filters, filters[..., ::-1]])
        return super().fit(parts)

    def write_nodes(self, graph: GraphBuilder, part: str) -> str:
        image = graph.add_node("Reshape", part, [0, 1, self.side_, self.side_])
        window = self.build_window(self.PATCH_SIZE)
        # This is `Abs`, in a form that onnxruntime fuses with the convolution.
        magnitudes = graph.add_node("LeakyRelu", graph.add_node("Conv", image, self.filters_[:, None]), alpha=-1.0)
        # Pooling the rows by depthwise convolutions keeps the large tensor in onnxruntime's blocked layout.
        filter_count = len(self.filters_)
        rows = [
            graph.add_node("Conv", magnitudes, np.tile(weights[:, None], (filter_count, 1, 1, 1)), group=filter_count)
            for weights in window.T
        ]
        pooled = graph.add_node("MatMul", graph.add_node("Concat", *rows, axis=2), window)
        if self.signed:
            # The positive and negative parts of x are |x| + x and |x| − x, halved.
            signed_sum = self._write_signed_sums(graph, image, window)
            signed_parts = graph.add_node(
                "Concat", graph.add_node("Add", pooled, signed_sum), graph.add_node("Sub", pooled, signed_sum), axis=1
            )
            # The two sums round differently, so a part that is 0 can be negative, and its square root would be NaN.
            pooled = graph.add_node("Relu", signed_parts)
        return _write_hellinger_map(graph, graph.add_node("Flatten", pooled))

    def _write_signed_sums(self, graph: GraphBuilder, image: str, window: FloatArray) -> str:
        """Add nodes for the pooled signed responses. Both steps are linear, so each cell's pooled patch is filtered."""
        size = self.PATCH_SIZE
        shifted_windows = np.column_stack(
            [np.pad(weights, (shift, size - 1 - shift)) for weights in window.T for shift in range(size)]
        )
        patches = graph.add_node("MatMul", shifted_windows.T, graph.add_node("MatMul", image, shifted_windows))
        return graph.add_node("Conv", patches, self.filters_[:, None], strides=[size, size])


class ContourFragmentFeature(Feature):
    """A shape feature: the similarity of each learned code to the nearest fragment of the contour.

    Matching is invariant to a fragment's index along the contour and to its rotation. So a deformation or an occlusion
    affects only the fragments that cross it, and no start point is needed.
    """

    LENGTHS = (6, 12, 24, 48, 96)
    """The fragment lengths, in contour points."""
    SAMPLE_COUNT = 8
    """The number of points to which a fragment is resampled."""
    STRIDE = 2
    """The number of contour points between the starts of consecutive fragments."""
    CODE_COUNT = 128
    """The number of learned codes of each length. Their mirror images are used too."""
    MAX_CONTOURS = 256
    """The maximum number of contours from which codes are learned."""
    MAX_FRAGMENTS = 6000
    """The maximum number of fragments of each length from which codes are learned."""
    POSITION_WEIGHT = 0.5
    """The weight of a fragment's position on the object, relative to its shape."""

    def fit(self, parts: FloatArray) -> Self:
        rng = np.random.default_rng(0)
        contours = rng.permutation(parts)[: self.MAX_CONTOURS]
        fragments = run_nodes(self._write_fragments, contours).astype(np.float64)
        codes = []
        for candidates in fragments.transpose(1, 0, 3, 2):
            candidates = rng.permutation(candidates.reshape(-1, candidates.shape[2]))[: self.MAX_FRAGMENTS]
            centres, _ = kmeans_plusplus(
                candidates, min(self.CODE_COUNT, len(candidates)), random_state=0, n_local_trials=1
            )
            x, y = np.hsplit(centres, 2)
            reversed_order = [*reversed(range(self.SAMPLE_COUNT)), self.SAMPLE_COUNT]
            codes.append(np.vstack([centres, np.hstack([-x[:, reversed_order], y[:, reversed_order]])]))
        self.codes_ = np.stack(codes)
        self.scales_ = run_nodes(self._write_distances, contours).mean(axis=(0, 2))[:, None] + 1e-6
        return self

    def write_nodes(self, graph: GraphBuilder, part: str) -> str:
        distances = self._write_distances(graph, part)
        return graph.add_node("Flatten", graph.add_node("Exp", graph.add_node("Mul", distances, -1 / self.scales_)))

    def _write_distances(self, graph: GraphBuilder, part: str) -> str:
        """Add nodes for the distance from each code to the nearest fragment of its length, `[n, lengths, codes]`."""
        fragments = self._write_fragments(graph, part)
        squares = graph.add_node("ReduceSum", graph.add_node("Mul", fragments, fragments), [2])
        length_count, code_count, value_count = self.codes_.shape
        extended = graph.add_node(
            "Reshape",
            graph.add_node("Concat", fragments, squares, axis=2),
            [0, length_count * (value_count + 1), -1, 1],
        )
        coefficients = np.pad(2 * self.codes_, ((0, 0), (0, 0), (0, 1)), constant_values=-1)
        # In onnxruntime, a convolution and max pooling are faster than `MatMul` and `ReduceMin`.
        products = graph.add_node("Conv", extended, coefficients.reshape(-1, value_count + 1, 1, 1), group=length_count)
        maxima = graph.add_node("Reshape", graph.add_node("GlobalMaxPool", products), [0, length_count, code_count])
        # The constant keeps the square root from amplifying rounding errors.
        return graph.add_node("Sqrt", graph.add_node("Sub", np.square(self.codes_).sum(axis=2) + 1e-3, maxima))

    def _write_fragments(self, graph: GraphBuilder, part: str) -> str:
        """Add nodes for each fragment at unit size and aligned with x, followed by its offset from the centre.

        The result is `[n, lengths, 2 · (samples + 1), positions]`, with every x before every y.
        """
        point_count = CONTOUR_POINT_COUNT
        ramp = np.linspace(-0.5, 0.5, self.SAMPLE_COUNT)
        offsets = np.rint(np.outer(self.LENGTHS, ramp)).astype(int)
        selectors = np.eye(point_count)[:, (offsets[..., None] + np.arange(0, point_count, self.STRIDE)) % point_count]
        centres = selectors.mean(axis=2, keepdims=True)
        headings = (selectors * ramp[:, None]).sum(axis=2, keepdims=True)
        contour = graph.add_node("Reshape", part, [-1, point_count])

        def write_coordinates(weights: FloatArray) -> list[str]:
            mapped = graph.add_node("MatMul", contour, weights.reshape(point_count, -1))
            mapped = graph.add_node("Reshape", mapped, [-1, 2, *weights.shape[1:]])
            return [graph.add_node("Gather", mapped, axis, axis=1) for axis in (0, 1)]

        def write_normalized(x: str, y: str) -> list[str]:
            squares = graph.add_node("Add", graph.add_node("Mul", x, x), graph.add_node("Mul", y, y))
            size = graph.add_node("Sqrt", graph.add_node("Add", graph.add_node("ReduceSum", squares, [2]), 1e-6))
            return [graph.add_node("Div", x, size), graph.add_node("Div", y, size)]

        shapes = write_normalized(*write_coordinates(selectors - centres))
        positions = write_coordinates(self.POSITION_WEIGHT * centres)
        x, y = (graph.add_node("Concat", *pair, axis=2) for pair in zip(shapes, positions, strict=True))
        cos, sin = write_normalized(*write_coordinates(headings))
        rotated_x = graph.add_node("Add", graph.add_node("Mul", x, cos), graph.add_node("Mul", y, sin))
        rotated_y = graph.add_node("Sub", graph.add_node("Mul", y, cos), graph.add_node("Mul", x, sin))
        return graph.add_node("Concat", rotated_x, rotated_y, axis=2)
