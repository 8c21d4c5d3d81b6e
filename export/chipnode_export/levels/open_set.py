"""Open-set scores, which measure a chip's similarity to the training chips."""

import sys
from dataclasses import dataclass
from typing import get_args

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from chipnode.imaging.arrays import FloatArray
from chipnode.recognition.views.vector import GatePart, VectorView
from chipnode_export.levels.base import GATED_SCORE, UNKNOWN_LABEL, LabelArray, TrainingExamples
from chipnode_export.onnx_graph import GraphBuilder

_CHIPS_PER_TEMPLATE = 8
"""The approximate minimum number of chips that a template averages, so that their speckle cancels."""

_CLASS_PASS_FACTOR = 0.8
"""In every class, at least this factor times `pass_fraction` must pass a fixed gate."""

_MAX_TEMPLATE_VALUES = 4096
"""The maximum number of values of a view that a template holds. A larger view is sampled evenly."""


@dataclass(frozen=True)
class PrototypeGate:
    """An open-set score for kernel ridge: a weighted sum of the top prototype similarity and the top two scores."""

    similarity_weight: float
    best_weight: float
    second_weight: float
    unknown_weight: float
    """The weight with which the output for unknown examples, if there is one, is subtracted."""

    def write_nodes(
        self, graph: GraphBuilder, outputs: str, max_similarity: str, class_count: int, has_unknown: bool
    ) -> tuple[str, str]:
        """Add the gate's nodes to `graph`.

        Args:
            graph: The graph to extend.
            outputs: The name of the regression's outputs.
            max_similarity: The name of the similarity to the nearest prototype, `[n, 1]`.
            class_count: The number of class outputs.
            has_unknown: Whether an output for unknown examples follows those.

        Returns:
            The names of the class scores and of the open-set score.
        """
        scores = graph.slice_columns(outputs, slice(0, class_count)) if has_unknown else outputs
        top_scores, _ = graph.add_multi_output_node("TopK", 2, scores, [2])
        open_set_score = graph.add_node(
            "Gemm", top_scores, [[self.best_weight], [self.second_weight]], max_similarity, beta=self.similarity_weight
        )
        if has_unknown:
            unknown_score = graph.add_node("Relu", graph.slice_columns(outputs, slice(class_count, None)))
            open_set_score = graph.add_node("Gemm", unknown_score, [[-self.unknown_weight]], open_set_score)
        return scores, open_set_score


class TemplateGate:
    """An open-set score for any classifier: the view's highest correlation with a mean of training views.

    Class scores are insufficient, as a classifier is often most confident on out-of-distribution input.

    Args:
        views: The training views.
        labels: Each view's class index. Views with `UNKNOWN_LABEL` are ignored.
        per_class: The maximum number of templates per class.
    """

    def __init__(self, views: FloatArray, labels: LabelArray, per_class: int = 12) -> None:
        values = views.reshape(len(views), -1)
        centres = []
        self.stride = -(-values.shape[1] // _MAX_TEMPLATE_VALUES)
        for label in np.unique(labels[labels != UNKNOWN_LABEL]):
            flat = values[labels == label, :: self.stride].astype(np.float64)
            points = np.unique(_standardize_rows(flat), axis=0)
            kmeans = KMeans(min(len(points) // _CHIPS_PER_TEMPLATE + 1, per_class), max_iter=10, random_state=0)
            centres.append(kmeans.fit(points).cluster_centers_ if per_class > 1 else flat.mean(axis=0))
        self.templates = _standardize_rows(np.vstack(centres))

    def write_nodes(self, graph: GraphBuilder, view: str) -> str:
        """Add the nodes that score the tensor `view` to `graph`. Return the score's name, `[n, 1]`."""
        flat = graph.add_node("Flatten", view)
        if self.stride > 1:
            flat = graph.add_node("Slice", flat, [0], [sys.maxsize], [1], [self.stride])
        points = graph.add_node("LpNormalization", graph.add_node("Sub", flat, graph.add_node("ReduceMean", flat, [1])))
        return graph.add_node("ReduceMax", graph.add_node("MatMul", points, self.templates.T), [1])


def select_fixed_gate(examples: TrainingExamples, pass_fraction: float) -> GatePart | None:
    """Select the strictest fixed gate that the training chips pass.

    Args:
        examples: The training data, whose view defines the available gates.
        pass_fraction: The fraction of the known chips that must pass. Each class needs `_CLASS_PASS_FACTOR` times that.

    Returns:
        The gate, or the most lenient one if none qualifies. `None` if the view has no gate, or if most chips of a
        class resemble white noise.
    """
    view = examples.view
    if not isinstance(view, VectorView):
        return None
    is_known_original = examples.is_original & (examples.labels != UNKNOWN_LABEL)
    labels = examples.labels[is_known_original]
    available_gates: list[GatePart] = [gate for gate in get_args(GatePart) if gate in view.part_slices]
    for gate in available_gates:
        gate_values = examples.views[is_known_original, view.part_slices[gate].start]
        min_class_fraction = (np.bincount(labels, gate_values) / np.bincount(labels)).min()
        if gate_values.mean() >= pass_fraction and min_class_fraction >= _CLASS_PASS_FACTOR * pass_fraction:
            return gate
    return None if gate == "has structure" and min_class_fraction < 0.5 else gate


def write_fixed_gate(graph: GraphBuilder, open_set_score: str, passed: str) -> str:
    """Add nodes that output `open_set_score` where `passed` is positive, and `GATED_SCORE` elsewhere."""
    return graph.add_node("Where", graph.add_node("Greater", passed, 0.0), open_set_score, GATED_SCORE)


def _standardize_rows(rows: FloatArray) -> FloatArray:
    """Return `rows` with zero mean and unit length, so that the dot product of two is their correlation."""
    standardized: FloatArray = normalize(rows - rows.mean(axis=1, keepdims=True))
    return standardized
