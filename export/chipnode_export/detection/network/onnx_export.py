"""Export of the trained detector to ONNX."""

from onnx import TensorProto, helper

from chipnode.detection.convolutional import INPUT_NAME, MAP_COUNT, OUTPUT_NAME
from chipnode_export.detection.network.model import HEAD_BLOCK_SIZE, LAYERS
from chipnode_export.network.layers import BatchStatistics, Layer, Parameters
from chipnode_export.network.onnx_export import write_convolution, write_layers
from chipnode_export.onnx_graph import GraphBuilder


def export_network(parameters: Parameters, statistics: BatchStatistics) -> bytes:
    """Serialize the graph that `ConvolutionalDetector` runs.

    Args:
        parameters: The trained weights.
        statistics: The moments by which each layer is normalized at inference.

    Returns:
        An ONNX model whose input has a variable height and width.
    """
    graph = GraphBuilder()
    features = write_layers(graph, INPUT_NAME, LAYERS, parameters, statistics)
    head = Layer(MAP_COUNT * HEAD_BLOCK_SIZE**2, kernel_size=1)
    blocks = write_convolution(graph, features, head, parameters.head_kernel, parameters.head_bias)
    graph.nodes.append(helper.make_node("DepthToSpace", [blocks], [OUTPUT_NAME], blocksize=HEAD_BLOCK_SIZE, mode="CRD"))
    return graph.serialize_model(
        helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, [1, 1, "height", "width"]),
        helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, [1, MAP_COUNT, "rows", "columns"]),
    )
