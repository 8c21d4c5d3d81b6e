"""The thermal suite of `make bench`: chips, against the baseline CNNs."""

from functools import partial

import numpy as np

from benchmarks import baselines, networks
from benchmarks.bundles import get_bundle_path
from benchmarks.client import pack_stream
from benchmarks.utils import LONG_BUDGET_ARGS, load_shuffled, measure_batch_rate, start_node
from chipnode.recognition.views.vector import downscale_image

SHAPES_CHIP_COUNT = 350
"""The number of `shapes` chips in a round. They are large, and half of them reach level 2."""
COMPARISONS = [
    ("thermal on air, 1 a message", "small CNN, in process"),
    ("thermal on ground, 1 a message", "small CNN, in process"),
    ("thermal on shapes, 1 a message", "small CNN, in process"),
    ("thermal on shapes at 128 px, 1 a message", "small CNN, in process"),
    ("thermal on air, 1 a message", "tiny CNN, in process"),
    ("thermal on air, 1 a message", "ResNet-18, in process"),
    ("thermal on air, 1 a message, two threads", "thermal on air, 1 a message"),
]


def build_benchmarks(stack):
    """Start the nodes on the `ExitStack` `stack`. Return, by title, functions that measure items per second."""
    rng = np.random.default_rng(0)
    small_inputs = rng.random((640, 1, 32, 32), np.float32)
    large_inputs = rng.random((32, 3, 128, 128), np.float32)
    measure_resnet = partial(measure_batch_rate, baselines.load_predictor(networks.build_resnet18(4)), large_inputs)
    benchmarks = {
        "tiny CNN, in process": partial(
            measure_batch_rate, baselines.load_predictor(networks.build_plain_cnn(4, 16)), small_inputs
        ),
        "small CNN, in process": partial(
            measure_batch_rate, baselines.load_predictor(networks.build_plain_cnn(4, 32)), small_inputs
        ),
        "ResNet-18, in process": measure_resnet,
    }
    air, ground, shapes = (load_shuffled(f"{name}-test")[0] for name in ("air", "ground", "shapes"))
    shapes = shapes[:SHAPES_CHIP_COUNT]
    for title, name, chips, thread_count in (
        ("air, 1 a message", "air", air, 1),
        ("air, 1 a message, two threads", "air", air, 2),
        ("ground, 1 a message", "ground", ground, 1),
        ("shapes, 1 a message", "shapes", shapes, 1),
        ("shapes at 128 px, 1 a message", "shapes", [downscale_image(chip, 128) for chip in shapes], 1),
    ):
        bundle = get_bundle_path(name, "thermal")
        node = stack.enter_context(start_node(bundle, *LONG_BUDGET_ARGS, "--threads", thread_count))
        benchmarks[f"thermal on {title}"] = partial(measure_tcp_rate, node, pack_stream(chips))
    return benchmarks


def measure_tcp_rate(client, messages):
    """Return the chips per second that the node of `client` classifies."""
    return client.measure_throughput(messages)[0]
