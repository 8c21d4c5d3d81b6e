"""Exported graphs compute the same masses as their estimators."""

import msgspec
import numpy as np
import onnx
import pytest

from chipnode import ChipnodeError, Recognizer
from chipnode.recognition.batch import Batch
from chipnode.recognition.bundle import Bundle
from chipnode_export.dataset import ChipDataset
from chipnode_export.levels.baselines.svm import SvmEnsemble
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recipe import Recipe

RECIPE = msgspec.convert(
    {
        "modality": "sar",
        "accept": 0.97,
        "views": {"all": {"kind": "crop", "size": 8}},
        "levels": [
            {"name": kind, "kind": kind, "view": "all", "settings": {"components": 12}}
            for kind in ("pca-svm", "lda-svm", "nmf-svm")
        ],
    },
    Recipe,
)


def simulate_patterns(class_count, chips_per_class, noise, seed):
    """Return chips `[class_count * chips_per_class, 8, 8]`: a random pattern per class, plus noise."""
    patterns = np.random.default_rng(0).normal(size=(class_count, 8, 8)).repeat(chips_per_class, axis=0)
    return patterns + np.random.default_rng(seed).normal(0, noise, patterns.shape)


@pytest.mark.parametrize(
    "classes",
    [["tank", "carrier"], ["b", "c", "a"], [3, 7, 9], [9, 3], list(range(5, 15)), list("jihgfedcba")],
    ids=str,
)
def test_graph_masses_are_distribution_in_class_order(classes):
    bundle = train_bundle(ChipDataset(simulate_patterns(len(classes), 12, 0.3, seed=1), np.repeat(classes, 12)), RECIPE)
    recognizer = Recognizer(bundle)
    batch = Batch([simulate_patterns(len(classes), 1, 0.3, seed=2)])
    for index in range(len(RECIPE.levels)):
        masses = recognizer.compute_masses(index, batch, np.arange(len(classes)))
        assert masses.shape == (len(classes), len(classes) + 2)
        assert masses.min() >= 0
        assert masses.sum(axis=1) == pytest.approx(1, abs=1e-5)
        assert [recognizer.classes[best_index] for best_index in masses[:, :-2].argmax(axis=1)] == [*map(str, classes)]


def test_float32_graphs_are_accurate_on_raw_counts():
    def simulate_counts(seed):
        chips = (30_000 + 20 * simulate_patterns(3, 60, 2.3, seed)).astype(np.uint16)
        chips[:, 4, 4] = 30_000
        return chips

    recognizer = Recognizer(train_bundle(ChipDataset(simulate_counts(seed=1), np.repeat([*"abc"], 60)), RECIPE))
    test_chips = simulate_counts(seed=2)
    # The same chips without their offset have no significant float32 rounding error.
    reference = Recognizer(
        train_bundle(ChipDataset(simulate_counts(seed=1) - 30_000.0, np.repeat([*"abc"], 60)), RECIPE)
    )
    expected = [(decision.label, decision.level) for decision in recognizer.classify(test_chips)]
    assert len({level for _, level in expected}) > 1
    assert [(decision.label, decision.level) for decision in reference.classify(test_chips - 30_000.0)] == expected
    single_decisions = [recognizer.classify([chip])[0] for chip in test_chips]
    assert [(decision.label, decision.level) for decision in single_decisions] == expected


def write_zero_unless_batched(graph, scores):
    is_batch = graph.add_node("Greater", graph.add_node("Shape", scores, end=1), 1)
    return graph.add_node("Mul", scores, graph.add_node("Cast", is_batch, to=1))


def test_verify_graph_detects_batch_dependent_output(monkeypatch):
    write_nodes = SvmEnsemble.write_nodes
    monkeypatch.setattr(
        SvmEnsemble,
        "write_nodes",
        lambda svms, graph, features: write_zero_unless_batched(graph, write_nodes(svms, graph, features)),
    )
    with pytest.raises(ChipnodeError, match=r"'pca-svm'.*0\.005"):
        train_bundle(ChipDataset(simulate_patterns(3, 12, 1, seed=1), np.repeat([*"abc"], 12)), RECIPE)


@pytest.mark.parametrize("bundle", ["sar_bundle", "hpsmcf_bundle"])
def test_graphs_are_valid_onnx_with_matmul_kernels(request, bundle):
    for graph in Bundle.load(request.getfixturevalue(bundle)).graphs:
        model = onnx.load_from_string(graph)
        onnx.checker.check_model(model, full_check=True)
        op_types = {node.op_type for node in model.graph.node}
        assert "SVMClassifier" not in op_types
        assert op_types & {"MatMul", "Gemm"}
