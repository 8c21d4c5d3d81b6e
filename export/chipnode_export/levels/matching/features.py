"""Features of a centred radar target. Each is defined once, as graph nodes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from chipnode.imaging.arrays import FloatArray
from chipnode.utils.errors import ChipnodeError
from chipnode_export.onnx_graph import GraphBuilder, run_nodes

_FILTER_COUNT = 16
"""The number of texture filters."""
_PATCH_SIZE = 6
"""The width and height of a texture filter, in pixels."""
_POOL_SIZE = 3
"""The width and height of the blocks over which filter responses are averaged."""

_MAX_FILTER_VIEWS = 100
"""The approximate maximum number of views whose patches the filters are learned from."""

_WHITENING_FLOOR = 0.3
"""The floor on a filter's power in whitening, as a fraction of the mean. Fine filters respond mostly to speckle."""

_CONTRAST_QUANTILE = 0.02
"""The quantile of the training views' contrast that is the reference for low contrast."""
_MIN_CONTRAST_FRACTION = 0.7
"""A view has low contrast if it is below this fraction of the reference."""

_PENALTY_SLOPE = 5
"""The open-set penalty per unit of missing contrast. The mean target has a contrast of 1."""


@dataclass
class AmplitudeFeature:
    """The view's principal components, normalized to unit length for invariance to contrast."""

    components: int
    taper: float

    def fit(self, views: FloatArray) -> Self:
        """Fit the principal axes to `views`, `[n, ..., side, side]`, and return `self`."""
        self.side_ = views.shape[-1]
        self.axes_ = _fit_principal_axes(run_nodes(self._write_maps, views), self.components, self.taper)
        return self

    def write_nodes(self, graph: GraphBuilder, view: str) -> str:
        """Add the nodes that describe the tensor `view`. Return the features' name, `[n, components]`."""
        values = graph.add_node("Flatten", self._write_maps(graph, view))
        return graph.add_node("LpNormalization", graph.add_node("MatMul", values, self.axes_))

    def _write_maps(self, graph: GraphBuilder, view: str) -> str:
        """Add the nodes for the images on which PCA is done, `[n, maps, side, side]`."""
        return graph.add_node("Reshape", view, [0, -1, self.side_, self.side_])


class ScattererFeature(AmplitudeFeature):
    """The principal components of the view's fourth power, which leaves only the brightest scatterers."""

    def _write_maps(self, graph: GraphBuilder, view: str) -> str:
        maps = super()._write_maps(graph, view)
        squared = graph.add_node("Mul", maps, maps)
        return graph.add_node("Mul", squared, squared)


class TextureFeature(AmplitudeFeature):
    """The principal components of pooled filter responses. Pooling makes them robust to small shifts."""

    def fit(self, views: FloatArray) -> Self:
        if views.shape[-1] < _PATCH_SIZE + _POOL_SIZE:
            raise ChipnodeError(
                f"the view's `size` is {views.shape[-1]}; `texture-match` requires {_PATCH_SIZE + _POOL_SIZE} or more"
            )
        patches = sliding_window_view(
            views[:: len(views) // _MAX_FILTER_VIEWS + 1], (_PATCH_SIZE, _PATCH_SIZE), (-2, -1)
        )
        filters = _fit_principal_axes(patches.reshape(-1, _PATCH_SIZE, _PATCH_SIZE), _FILTER_COUNT, taper=0)
        power = np.square(patches.reshape(-1, _PATCH_SIZE**2) @ filters).mean(axis=0)
        whitened = filters / np.sqrt(power + _WHITENING_FLOOR * power.mean())
        self.band_count_ = views[0].size // views.shape[-1] ** 2
        self.filters_ = np.tile(whitened.T.reshape(-1, 1, _PATCH_SIZE, _PATCH_SIZE), (self.band_count_, 1, 1, 1))
        return super().fit(views)

    def _write_maps(self, graph: GraphBuilder, view: str) -> str:
        responses = graph.add_node("Conv", super()._write_maps(graph, view), self.filters_, group=self.band_count_)
        # This is `Abs`, in a form that onnxruntime fuses with the convolution.
        magnitudes = graph.add_node("LeakyRelu", responses, alpha=-1.0)
        return graph.add_node("AveragePool", magnitudes, kernel_shape=[_POOL_SIZE] * 2, strides=[_POOL_SIZE] * 2)


class LowContrastPenalty:
    """A score for the absence of a target: 0 for a view with the usual contrast, and about 2 for pure speckle.

    The features ignore contrast, so with few training chips speckle lies as near a prototype as a vehicle does.
    """

    def fit(self, views: FloatArray) -> Self:
        """Fit the mean target and the minimum contrast to the known chips' `views`, and return `self`."""
        mean = views.mean(axis=0, dtype=np.float64).reshape(-1, 1)
        template = mean - mean.mean()
        self.template_ = template / max(np.square(template).sum(), 1e-12)
        self.min_contrast_ = _MIN_CONTRAST_FRACTION * np.quantile(
            views.reshape(len(views), -1) @ self.template_, _CONTRAST_QUANTILE
        )
        return self

    def write_nodes(self, graph: GraphBuilder, view: str) -> str:
        """Add the nodes that score the tensor `view`. Return the penalty's name, `[n, 1]`."""
        values = graph.add_node("Flatten", view)
        return graph.add_node(
            "Relu",
            graph.add_node("Gemm", values, -_PENALTY_SLOPE * self.template_, [_PENALTY_SLOPE * self.min_contrast_]),
        )


def _fit_principal_axes(maps: FloatArray, count: int, taper: float) -> FloatArray:
    """Return principal axes `[values, count]` for `maps`, `[n, ..., side, side]`, invariant to their mean."""
    taper_weights = np.exp(-taper * np.linspace(-1, 1, maps.shape[-1], dtype=np.float32) ** 2)
    window = np.broadcast_to(np.outer(taper_weights, taper_weights), maps.shape[1:]).ravel()
    values = maps.reshape(len(maps), -1)
    values = normalize((values - values.mean(axis=1, keepdims=True)) * window)
    _, _, components = randomized_svd(values, count, n_iter=3, random_state=0)
    # Centring and tapering are linear, so they are folded into the axes at no inference cost.
    axes = (components * window).T
    centred_axes: FloatArray = axes - axes.mean(axis=0)
    return centred_axes
