"""Export of trained layers to ONNX, with batch normalization folded into the convolutions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from chipnode_export.network.layers import BATCH_NORM_EPSILON, BatchStatistics, Layer, Parameters
from chipnode_export.onnx_graph import GraphBuilder


def write_layers(
    graph: GraphBuilder, features: str, layers: Sequence[Layer], parameters: Parameters, statistics: BatchStatistics
) -> str:
    """Add the nodes that compute `apply_layers` at inference.

    Args:
        graph: The graph to extend.
        features: The name of the input, `[n, channels, h, w]`.
        layers: The architecture.
        parameters: The trained weights.
        statistics: The moments by which each layer is normalized.

    Returns:
        The name of the last layer's output.
    """
    outputs: list[str] = []
    for index, layer in enumerate(layers):
        deviation = np.sqrt(np.asarray(statistics.variances[index]) + BATCH_NORM_EPSILON)
        multiplier = np.asarray(parameters.gains[index]) / deviation
        kernel = np.asarray(parameters.kernels[index]) * multiplier
        bias = np.asarray(parameters.biases[index]) - np.asarray(statistics.means[index]) * multiplier
        features = graph.add_node("Relu", write_convolution(graph, features, layer, kernel, bias))
        if layer.skip_index is not None:
            # onnxruntime keeps its blocked layout through a Resize only with these modes.
            features = graph.add_node(
                "Resize",
                features,
                "",
                [1.0, 1.0, 2.0, 2.0],
                mode="nearest",
                coordinate_transformation_mode="asymmetric",
                nearest_mode="floor",
            )
            features = graph.add_node("Add", features, outputs[layer.skip_index])
        outputs.append(features)
    return features


def write_convolution(graph: GraphBuilder, features: str, layer: Layer, kernel: ArrayLike, bias: ArrayLike) -> str:
    """Add a Conv node for `layer`, with a `kernel` in the layout of `Parameters.kernels`. Return its output's name."""
    hwio = np.asarray(kernel).reshape(layer.kernel_size, layer.kernel_size, -1, layer.channel_count)
    return graph.add_node(
        "Conv",
        features,
        hwio.transpose(3, 2, 0, 1),
        bias,
        strides=[layer.stride] * 2,
        dilations=[layer.dilation] * 2,
        pads=[layer.padding] * 4,
    )
