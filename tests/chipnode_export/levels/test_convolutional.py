"""The level kind `convolutional`, and the layers that it shares with the detector."""

from functools import partial

import jax
import numpy as np
import pytest

from chipnode import ChipnodeError
from chipnode.recognition.views.radar import Target
from chipnode.recognition.views.resize import Resize
from chipnode.recognition.views.thermal import Profile
from chipnode_export.levels.base import TrainingExamples
from chipnode_export.levels.convolutional.level import ConvolutionalLevel
from chipnode_export.network.layers import Layer, apply_layers, draw_parameters
from chipnode_export.network.onnx_export import write_layers
from chipnode_export.onnx_graph import run_nodes


def create_examples(view, chips):
    labels = np.arange(len(chips)) // 20
    return TrainingExamples(view, view(chips), labels, labels, labels, labels >= 0)


@pytest.mark.parametrize("side", [12, 13])
def test_write_layers_matches_jax_forward_pass(side):
    rng = np.random.default_rng(0)
    layers = (Layer(4, kernel_size=4, stride=2), Layer(5, kernel_size=4, stride=2), Layer(6))
    parameters = draw_parameters(layers, 3, np.zeros(2), rng)
    images = rng.normal(size=(5, 3, side, side)).astype(np.float32)
    expected, statistics = jax.jit(partial(apply_layers, layers))(parameters, images.transpose(0, 2, 3, 1))
    actual = run_nodes(lambda graph, source: write_layers(graph, source, layers, parameters, statistics), images)
    np.testing.assert_allclose(actual.transpose(0, 2, 3, 1), expected, atol=1e-4)


def test_convolutional_level_learns_radar_view(radar_chips):
    examples = create_examples(Target(size=16, binning=4), radar_chips[:60])
    scores = ConvolutionalLevel(width=8, step_count=40).fit(examples).compute_scores(examples.views)
    assert np.mean(scores.class_scores.argmax(axis=1) == examples.labels) > 0.9


@pytest.mark.parametrize(
    ("view", "use_size", "message"),
    [(Profile(), False, "view with an image"), (Target(), True, "`size` true"), (Resize(100), False, "`size` 100")],
    ids=["no_image", "no_size", "large_image"],
)
def test_convolutional_level_rejects_unsuitable_view(radar_chips, view, use_size, message):
    with pytest.raises(ChipnodeError, match=message):
        ConvolutionalLevel(use_size=use_size).fit(create_examples(view, radar_chips[:2]))
