"""A level that embeds a user's ONNX classifier in its graph."""

import logging
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import onnx
import onnx.inliner
from msgspec import field
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from chipnode.imaging.arrays import BoolArray, FloatArray
from chipnode.recognition.batch import MAX_BATCH_CHIPS
from chipnode.recognition.session import OnnxSession
from chipnode.utils.errors import ChipnodeError
from chipnode_export.levels.base import UNKNOWN_LABEL, LabelArray, Level, LevelScores, PositiveFloat, TrainingExamples
from chipnode_export.levels.open_set import TemplateGate
from chipnode_export.onnx_graph import OPSET, GraphBuilder, run_nodes

log = logging.getLogger(__name__)

_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)

_MIN_PROBABILITY = 1e-6


class OnnxClassifier:
    """An adapter that gives a user's model the input `[n, ...]` and the float32 output `[n, width]`."""

    def __init__(self, model: onnx.ModelProto, output: str | None, sample: FloatArray, scale: float) -> None:
        """Prune the model to its scores, and test whether it supports batches.

        Args:
            model: The ONNX model, which is modified.
            output: The name of the score output. By default, the first that is not a label.
            sample: Two views on which to test the model.
            scale: The factor by which views are multiplied.

        Raises:
            ChipnodeError: The model has no scores, or does not match the views.
        """
        self.scale = scale
        _prune_model(model, output)
        source = model.graph.input[0].type.tensor_type
        self.element_type = source.elem_type
        self.shape = _resolve_input_shape(source.shape, sample.shape[1:])
        source.ClearField("shape")
        self.session = OnnxSession(model.SerializeToString())
        self.graph = _convert_opset(model).graph
        single_outputs = np.vstack([self._run_batch(view[None]) for view in sample])
        self.width = single_outputs.shape[1]
        # The declared batch size is unreliable: many models exported for one chip accept any number.
        try:
            self.supports_batches = np.allclose(self._run_batch(sample), single_outputs, rtol=1e-3, atol=1e-4)
        except ValueError:
            self.supports_batches = False

    def run(self, views: FloatArray) -> FloatArray:
        """Return the model's outputs for `views`, `[n, width]`.

        Raises:
            ChipnodeError: An output is NaN or infinite.
        """
        batch_size = MAX_BATCH_CHIPS if self.supports_batches else 1
        outputs = np.vstack(
            [self._run_batch(views[start : start + batch_size]) for start in range(0, len(views), batch_size)]
        )
        if not np.isfinite(outputs).all():
            raise ChipnodeError(
                f"its scores include NaN or infinity; check the level's view and `scale` ({self.scale:g})"
            )
        return outputs

    def write_nodes(self, graph: GraphBuilder, views: str) -> str:
        """Add the model's nodes to `graph`, with the tensor `views` as input. Return the output's name."""
        if self.supports_batches:
            scores = self._write_call(graph, views)
        else:
            body = GraphBuilder(graph.name_counter)
            view = graph.create_name("view")
            value_infos = [
                [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)]
                for name in (view, self._write_call(body, view))
            ]
            subgraph = onnx.helper.make_graph(
                body.nodes, body.create_name("body"), value_infos[0], value_infos[1], body.constants
            )
            scores = graph.add_node("Scan", views, body=subgraph, num_scan_inputs=1)
        return graph.add_node("Reshape", scores, [-1, self.width])

    def write_logits(self, graph: GraphBuilder, outputs: str, is_probability: bool) -> str:
        """Add nodes that convert the model's `outputs` to one logit per class. Return the logits' name.

        A single column scores the second of two classes.
        """
        if self.width == 1:
            complement = graph.add_node("Sub", float(is_probability), outputs)
            outputs = graph.add_node("Concat", complement, outputs, axis=1)
        if is_probability:
            return graph.add_node("Log", graph.add_node("Max", outputs, _MIN_PROBABILITY))
        return graph.add_node("Identity", outputs)

    def _run_batch(self, views: FloatArray) -> FloatArray:
        inputs = (
            (views * self.scale)
            .reshape(-1, *self.shape)
            .astype(onnx.helper.tensor_dtype_to_np_dtype(self.element_type))
        )
        return self.session(inputs).reshape(len(views), -1).astype(np.float32)

    def _write_call(self, graph: GraphBuilder, views: str) -> str:
        imported = onnx.compose.add_prefix_graph(self.graph, graph.create_name("imported") + "_")
        reshaped = graph.add_node("Reshape", graph.add_node("Mul", views, self.scale), [-1, *self.shape])
        graph.nodes += [
            onnx.helper.make_node("Cast", [reshaped], [imported.input[0].name], to=self.element_type),
            *imported.node,
        ]
        graph.constants += imported.initializer
        return graph.add_node("Cast", imported.output[0].name, to=onnx.TensorProto.FLOAT)


def _load_model(file: str) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(onnx.load(file, format="protobuf"))
    except OSError as error:
        raise ChipnodeError(f"{error.strerror}; set `file` to a path relative to the recipe") from None
    except Exception as error:  # The errors of protobuf and onnx share no base class.
        raise ChipnodeError(f"it is not a valid ONNX model ({error}); export it again") from None


def _prune_model(model: onnx.ModelProto, output: str | None) -> None:
    """Prune `model` in place to one input and one score tensor."""
    graph = model.graph
    weights = {weight.name for weight in graph.initializer}
    inputs = [source for source in graph.input if source.name not in weights]
    if len(inputs) != 1:
        raise ChipnodeError(f"it has {len(inputs)} inputs; export a model that takes only the view")

    scores = _find_score_tensor(graph, output)
    required_names = {scores}
    nodes = []
    for node in reversed(graph.node):
        if required_names.intersection(node.output):
            nodes.append(node)
            required_names |= _collect_input_names(node)
    initializers = [weight for weight in graph.initializer if weight.name in required_names]
    graph.CopyFrom(onnx.helper.make_graph(nodes[::-1], "own", inputs, [onnx.ValueInfoProto(name=scores)], initializers))


def _find_score_tensor(graph: onnx.GraphProto, output: str | None) -> str:
    score_outputs = [
        result.name
        for result in graph.output
        if result.type.HasField("sequence_type") or result.type.tensor_type.elem_type in _FLOAT_TYPES
    ]
    if not score_outputs:
        raise ChipnodeError("it outputs only labels; export it with its scores or probabilities")
    name = output or score_outputs[0]
    if name not in score_outputs:
        raise ChipnodeError(f"it has no scores named {name!r}; set `output` to one of {', '.join(score_outputs)}")
    # skl2onnx wraps its probabilities in a list of maps, on which no further node can compute.
    for node in reversed(graph.node):
        if node.op_type in ("Identity", "ZipMap") and node.output[0] == name:
            name = node.input[0]
    return str(name)


def _collect_input_names(node: onnx.NodeProto) -> set[str]:
    """Return the names that a node reads. The body of an If or a Loop may read any from outside it."""
    subgraph_inputs = (
        _collect_input_names(inner_node) for attribute in node.attribute for inner_node in attribute.g.node
    )
    return set(node.input).union(*subgraph_inputs)


def _convert_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert `model` to `OPSET`."""
    try:
        return onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ChipnodeError(f"its opset cannot be converted ({error}); export it with opset {OPSET}") from None


def _resolve_input_shape(declared_shape: onnx.TensorShapeProto, view_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the input shape for one chip. Dynamic axes of `declared_shape` take their lengths from `view_shape`."""
    lengths = [axis.dim_value for axis in declared_shape.dim[1:]] or [0] * len(view_shape)
    unused_lengths = [math.prod(view_shape)] if len(lengths) == 1 else list(view_shape)
    shape = [length if length > 0 else unused_lengths.pop() if unused_lengths else 1 for length in reversed(lengths)][
        ::-1
    ]
    if math.prod(shape) != math.prod(view_shape):
        raise ChipnodeError(f"it takes {shape} values per chip, but the view has {[*view_shape]}; change the view")
    return tuple(shape)


class OnnxModelLevel(Level):
    """A level that wraps a user's ONNX model. Training fits only the column of each class, and a gate."""

    file: str
    """The path of the ONNX model."""
    output: str | None = None
    """The name of the score output. By default, the first that is not a label."""
    scale: PositiveFloat = 1.0
    """The factor by which the view is multiplied to give the model's input."""
    use_open_set_gate: bool = field(default=True, name="familiarity")
    """Whether to compute an open-set score: the view's highest correlation with a training template."""

    def select_augmentations(self, requested: Sequence[str] | None) -> Sequence[str]:
        return ()

    def fit(self, examples: TrainingExamples) -> Self:
        views = examples.views
        labels = examples.labels
        try:
            self.model_ = OnnxClassifier(_load_model(self.file), self.output, views[:2], self.scale)
            outputs = self.model_.run(views)
            self.outputs_probabilities_ = are_probabilities(outputs)
            logits = run_nodes(self._write_logits, outputs).astype(np.float64)
            self.columns_ = _match_columns(logits, labels)
        except ChipnodeError as error:
            raise ChipnodeError(f"{self.file} cannot be used as a level: {error}") from None
        self.scores_ = logits[:, self.columns_]
        is_known = labels != UNKNOWN_LABEL
        self._warn_of_suspect_accuracy(
            float(np.mean(self.scores_.argmax(axis=1) == labels, where=is_known)), int(is_known.sum())
        )
        self.gate_ = TemplateGate(views, labels) if self.use_open_set_gate else None
        return self

    def score_held_out(self, examples: TrainingExamples, left_out: BoolArray) -> LevelScores:
        is_remaining = np.isin(range(examples.class_count), examples.labels[~left_out])
        scores = self.scores_[left_out][:, is_remaining]
        if not self.use_open_set_gate:
            return LevelScores(scores)
        gate = TemplateGate(examples.views, np.where(left_out, UNKNOWN_LABEL, examples.labels))
        return LevelScores(scores, run_nodes(gate.write_nodes, examples.views[left_out])[:, 0])

    def write_nodes(self, graph: GraphBuilder, view: str) -> tuple[str, str | None]:
        logits = self._write_logits(graph, self.model_.write_nodes(graph, view))
        scores = graph.add_node("Gather", logits, self.columns_, axis=1)
        return scores, self.gate_.write_nodes(graph, view) if self.gate_ else None

    def _write_logits(self, graph: GraphBuilder, outputs: str) -> str:
        return self.model_.write_logits(graph, outputs, self.outputs_probabilities_)

    def _warn_of_suspect_accuracy(self, accuracy: float, chip_count: int) -> None:
        if accuracy == 1:
            log.warning(
                f"{self.file} classifies all {chip_count} chips correctly. If it was trained on them, the thresholds "
                "will be too strict and the held-out metrics optimistic; train the bundle on other chips"
            )
        elif accuracy < (1 + 1 / len(self.columns_)) / 2:
            log.warning(
                f"{self.file} classifies only {accuracy:.0%} of the chips correctly; "
                "check that the level's view and `scale` match its training inputs"
            )


def are_probabilities(outputs: FloatArray) -> bool:
    """Return whether each row of `outputs` is a distribution, or the probability of the second of two classes."""
    sums_to_one = outputs.shape[1] == 1 or np.allclose(outputs.sum(axis=1), 1, atol=0.01)
    return bool(sums_to_one and outputs.min() > -1e-4 and outputs.max() < 1 + 1e-4)


def _match_columns(scores: FloatArray, labels: LabelArray) -> LabelArray:
    """Return each class's column in `scores`: the assignment that maximizes the mean probability of `labels`."""
    class_count = labels.max() + 1
    if scores.shape[1] != class_count:
        raise ChipnodeError(
            f"it scores {scores.shape[1]} classes, but the chips have {class_count}; train on chips of its classes"
        )
    probabilities = softmax(scores, axis=1)
    means = [probabilities[labels == label].mean(axis=0) for label in range(class_count)]
    columns: LabelArray = linear_sum_assignment(means, maximize=True)[1]
    return columns
