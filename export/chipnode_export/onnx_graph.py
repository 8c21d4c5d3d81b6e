"""Building ONNX graphs node by node, and running them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, Protocol

import numpy as np
import onnx
from numpy.typing import ArrayLike

from chipnode.imaging.arrays import FloatArray
from chipnode.recognition.batch import MAX_BATCH_CHIPS
from chipnode.recognition.session import OnnxSession

OPSET = 18
IR_VERSION = 8
"""The ONNX file format version for `OPSET`. Older releases of onnxruntime would reject a newer one."""


class GraphBuilder:
    """A builder of an ONNX graph. `graph.add_node("MatMul", x, weights)` adds a node and returns its output name."""

    def __init__(self, name_counter: Iterator[int] | None = None) -> None:
        """Create an empty graph. A subgraph takes its parent's `name_counter`, so that names stay unique."""
        self.name_counter = name_counter or count()
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.metadata: dict[str, str] = {}

    def add_node(self, op_type: str, *inputs: ArrayLike, **attributes: Any) -> str:
        """Add a node with one output, and return the output's name.

        Args:
            op_type: The ONNX operator.
            inputs: Tensor names, or arrays and numbers, which become constants.
            attributes: The operator's attributes.
        """
        return self.add_multi_output_node(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, output_count: int, *inputs: ArrayLike, **attributes: Any
    ) -> list[str]:
        """Add a node as `add_node` does, and return the names of its `output_count` outputs."""
        input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output_names = [self.create_name(op_type) for _ in range(output_count)]
        self.nodes.append(onnx.helper.make_node(op_type, input_names, output_names, **attributes))
        return output_names

    def add_constant(self, value: ArrayLike) -> str:
        """Add `value` as an initializer, and return its name. float64 is converted to float32."""
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(onnx.numpy_helper.from_array(array, self.create_name("constant")))
        return self.constants[-1].name

    def create_name(self, prefix: str) -> str:
        """Return a unique tensor name that starts with `prefix`."""
        return f"{prefix}_{next(self.name_counter)}"

    def add_loop(
        self, iteration_count: ArrayLike, states: Sequence[ArrayLike], write_step: Callable[..., Sequence[str]]
    ) -> list[str]:
        """Add a Loop node, and return the names of its final states.

        Args:
            iteration_count: A number, or the name of a tensor that holds it.
            states: The initial float states.
            write_step: Called as `write_step(body, iteration, *states)` to add the body's nodes. It returns the names
                of the next states.
        """
        body = GraphBuilder(self.name_counter)
        iteration, condition, *input_states = (body.create_name("loop") for _ in range(2 + len(states)))
        output_states = write_step(body, iteration, *input_states)
        make_value_info = onnx.helper.make_tensor_value_info
        data_types = onnx.TensorProto
        inputs = [
            make_value_info(iteration, data_types.INT64, []),
            make_value_info(condition, data_types.BOOL, []),
            *map(_declare_float_tensor, input_states),
        ]
        outputs = [
            make_value_info(body.add_node("Identity", condition), data_types.BOOL, []),
            *map(_declare_float_tensor, output_states),
        ]
        subgraph = onnx.helper.make_graph(body.nodes, body.create_name("body"), inputs, outputs, body.constants)
        return self.add_multi_output_node("Loop", len(states), iteration_count, True, *states, body=subgraph)

    def slice_columns(self, source: str, columns: slice) -> str:
        """Add a node for `source[:, columns]`, and return its output's name."""
        return self.add_node("Slice", source, [columns.start], [columns.stop or sys.maxsize], [1])

    def add_rbf_kernel(self, points: str, vectors: FloatArray, gamma: float) -> str:
        """Add nodes for the RBF kernel exp(−γ‖x − v‖²), and return its name, `[n, m]`.

        Args:
            points: The name of the tensor of points x, `[n, d]`.
            vectors: The vectors v, `[m, d]`.
            gamma: The inverse squared length scale γ.
        """
        # With x extended by ‖x‖² and 1, the whole exponent is one product.
        squared = self.add_node("ReduceSumSquare", points, [1])
        extended = self.add_node("Pad", self.add_node("Concat", points, squared, axis=1), [0, 0, 0, 1], 1.0)
        coefficients = np.vstack([2 * vectors.T, -np.ones(len(vectors)), -np.square(vectors).sum(axis=1)])
        return self.add_node("Exp", self.add_node("MatMul", extended, gamma * coefficients))

    def store_prototypes(self, similarity: str, prototypes: FloatArray, labels: ArrayLike) -> None:
        """Store prototypes in the model, so that `classify --explain` can draw the nearest one.

        No graph node reads them, so they add no time to inference.

        Args:
            similarity: The name of the tensor of similarities to each prototype, `[n, m]`.
            prototypes: The views, `[m, ...]`.
            labels: Each prototype's class index.
        """
        self.metadata = {
            "likeness": similarity,
            "patterns": self.add_constant(prototypes.astype(np.float16)),
            "pattern_classes": self.add_constant(labels),
        }

    def serialize_model(self, source: onnx.ValueInfoProto, result: onnx.ValueInfoProto) -> bytes:
        """Return the graph as the content of an ONNX file, with the input `source` and the output `result`."""
        body = onnx.helper.make_graph(self.nodes, "level", [source], [result], self.constants)
        _name_nodes(body)
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [onnx.helper.make_opsetid("", OPSET), *(onnx.helper.make_opsetid(domain, 1) for domain in domains)]
        model = onnx.helper.make_model(body, ir_version=IR_VERSION, opset_imports=opsets, producer_name="chipnode")
        onnx.helper.set_model_props(model, self.metadata)
        content: bytes = model.SerializeToString()
        return content


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Name each node after its output. Some releases of onnxruntime reject a graph with unnamed nodes."""
    for node in graph.node:
        node.name = max(node.output)
        for attribute in node.attribute:
            _name_nodes(attribute.g)


def _declare_float_tensor(name: str, shape: Sequence[int | None] | None = None) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def run_nodes(write: Callable[[GraphBuilder, str], str], inputs: FloatArray) -> FloatArray:
    """Build a graph and run it, so that training needs no NumPy duplicate of a graph's computation.

    Args:
        write: Called as `write(graph, input_name)` to add the nodes. It returns the output's name.
        inputs: The input rows, which are converted to float32 and run in batches.

    Returns:
        One output row per input row.
    """
    graph = GraphBuilder()
    result = write(graph, "input")
    session = OnnxSession(graph.serialize_model(_declare_float_tensor("input"), _declare_float_tensor(result)))
    batches = np.split(inputs.astype(np.float32), range(MAX_BATCH_CHIPS, len(inputs), MAX_BATCH_CHIPS))
    return np.concatenate([session(batch) for batch in batches])


class Exportable(Protocol):
    """A fitted estimator that can write itself as ONNX nodes."""

    def write_nodes(self, graph: GraphBuilder, view: str) -> str:
        """Add the nodes that compute the output from the tensor `view` to `graph`. Return the output's name."""


def export_model(estimator: Exportable, view_shape: tuple[int, ...], width: int) -> bytes:
    """Serialize `estimator` as an ONNX model.

    The input is float32 `view`, `[n, *view_shape]`. The output is float32 `masses`, `[n, width]`.
    """
    graph = GraphBuilder()
    result = estimator.write_nodes(graph, "view")
    graph.nodes.append(onnx.helper.make_node("Identity", [result], ["masses"]))
    return graph.serialize_model(
        _declare_float_tensor("view", [None, *view_shape]), _declare_float_tensor("masses", [None, width])
    )
