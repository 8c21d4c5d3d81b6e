"""Baseline CNNs as ONNX models. Their weights are random, which does not affect inference time."""

import numpy as np
from onnx import TensorProto, helper

from chipnode_export.onnx_graph import OPSET, GraphBuilder


class NetworkBuilder:
    """Builds a CNN layer by layer. `output` names the latest feature maps, which have `depth` channels."""

    def __init__(self, depth, side):
        self.graph = GraphBuilder()
        self.output = "input"
        self.depth = depth
        self._shape = [None, depth, side, side]
        self._rng = np.random.default_rng(0)

    def add_convolution(self, filter_count, side, stride=1, padded=True):
        """Add a convolution of `output` and return its name. Batch normalization is folded into the weights."""
        weights = self._rng.normal(0, (self.depth * side * side) ** -0.5, (filter_count, self.depth, side, side))
        pads = [side // 2 * padded] * 4
        return self.graph.add_node(
            "Conv", self.output, weights, np.zeros(filter_count), strides=[stride] * 2, pads=pads
        )

    def add_layer(self, filter_count, side, stride=1, padded=True, shortcut=None):
        feature_maps = self.add_convolution(filter_count, side, stride, padded)
        self.output = self.graph.add_node(
            "Relu", self.graph.add_node("Add", feature_maps, shortcut) if shortcut else feature_maps
        )
        self.depth = filter_count

    def add_pool(self, side, pad=0):
        self.output = self.graph.add_node(
            "MaxPool", self.output, kernel_shape=[side] * 2, strides=[2, 2], pads=[pad] * 4
        )

    def build_model(self, class_count, side=None):
        """Add the classifier, and return the serialized model.

        The classifier is a convolution with kernel size `side` or, if that is `None`, global average pooling and a
        linear layer.
        """
        graph = self.graph
        self.output = self.output if side else self.graph.add_node("GlobalAveragePool", self.output)
        scores = graph.add_node(
            "Softmax", graph.add_node("Flatten", self.add_convolution(class_count, side or 1, padded=False))
        )
        inputs = [helper.make_tensor_value_info("input", TensorProto.FLOAT, self._shape)]
        outputs = [helper.make_tensor_value_info(scores, TensorProto.FLOAT, None)]
        body = helper.make_graph(graph.nodes, "baseline", inputs, outputs, graph.constants)
        return helper.make_model(body, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=9).SerializeToString()


def build_a_convnets(class_count):
    """Build the CNN of Chen, Wang, Xu and Jin (2016), for 88×88 radar chips."""
    network = NetworkBuilder(1, 88)
    for filter_count, side in ((16, 5), (32, 5), (64, 6)):
        network.add_layer(filter_count, side, padded=False)
        network.add_pool(2)
    network.add_layer(128, 5, padded=False)
    return network.build_model(class_count, side=3)


def build_plain_cnn(class_count, width):
    """Build five 3×3 convolutions for 32×32 chips. The first has `width` channels: 16 (tiny) or 32 (small)."""
    network = NetworkBuilder(1, 32)
    for multiplier, stride in ((1, 1), (2, 2), (2, 1), (4, 2), (4, 2)):
        network.add_layer(width * multiplier, 3, stride)
    return network.build_model(class_count)


def build_resnet18(class_count):
    """Build the residual network of He, Zhang, Ren and Sun (2016), for 3×128×128 chips."""
    network = NetworkBuilder(3, 128)
    network.add_layer(64, 7, 2)
    network.add_pool(3, pad=1)
    for filter_count, stride in ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)):
        shortcut = network.output if stride == 1 else network.add_convolution(filter_count, 1, stride)
        network.add_layer(filter_count, 3, stride)
        network.add_layer(filter_count, 3, shortcut=shortcut)
    return network.build_model(class_count)
