"""From annotated frames to a convolutional detector."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from chipnode.detection.convolutional import ConvolutionalConfig, ConvolutionalDetector
from chipnode.recognition.bundle import Scale
from chipnode.utils.errors import ChipnodeError
from chipnode_export.detection.network.dataset import AnnotatedFrame, load_tiles
from chipnode_export.detection.network.model import initialize_parameters
from chipnode_export.detection.network.onnx_export import export_network
from chipnode_export.detection.network.optimization import Trainer
from chipnode_export.detection.network.planning import select_input_scale, select_step_count
from chipnode_export.detection.network.sampling import CropSampler
from chipnode_export.detection.network.threshold import (
    THRESHOLDS,
    compute_threshold_shift,
    estimate_threshold,
    split_tiles,
)

type ProgressCallback = Callable[[str, int, int], None]
"""Takes the stage, `"loading"` or `"training"`, and its completed and total counts."""

_VALIDATION_PROGRESS = 0.5
"""The held-out tiles are evaluated after this fraction of the steps. The remaining steps train on them too."""

_MAX_SIZE_HEADROOM = 1.25
"""Objects may be this much larger than the 99th percentile of the training boxes, and still be whole in one tile."""


class TrainedDetector(NamedTuple):
    """The result of training. `ConvolutionalDetector(graph, config)` runs it."""

    graph: bytes
    config: ConvolutionalConfig
    step_count: int
    held_out_f1: float | None
    """Single-frame F1 on the held-out tiles halfway through training, or `None` if none could be held out."""


def train_detector(
    frames: Sequence[AnnotatedFrame],
    *,
    pixel_scale: Scale = "linear",
    both_polarities: bool = True,
    robust_deviation: bool = True,
    effort: float = 1.0,
    seed: int = 0,
    report_progress: ProgressCallback = lambda stage, completed_count, total_count: None,
) -> TrainedDetector:
    """Train a class-agnostic detector, and select its input scale and score threshold.

    Args:
        frames: The data set, with the frames of each video in order.
        pixel_scale: Whether the pixels are amplitudes, powers or decibels.
        both_polarities: Also train on inverted images, so that white-hot and black-hot both work. Pass `False` for SAR.
        robust_deviation: Normalize by a deviation that ignores a few extreme pixels. Pass `False` for SAR.
        effort: Multiplies the number of steps, and with it the training time.
        seed: The same frames and seed give the same detector on the same CPU.
        report_progress: Called after every loaded frame and every step.

    Returns:
        The ONNX graph and its configuration.

    Raises:
        ChipnodeError: `effort` is not positive, a box is not finite or has no area, or no usable frame has a box.
    """
    if not 0 < effort < math.inf:
        raise ChipnodeError(f"effort is {effort}; pass a positive number, such as 0.5 for half the training time")
    sizes = _collect_box_sizes(frames)
    config = ConvolutionalConfig(
        input_scale=select_input_scale(sizes),
        max_object_size_px=math.ceil(_MAX_SIZE_HEADROOM * np.percentile(sizes.max(axis=1), 99)),
        score_threshold=0.5,  # Replaced after training.
        pixel_scale=pixel_scale,
        robust_deviation=robust_deviation,
    )
    rng = np.random.default_rng(seed)
    tiles = load_tiles(frames, config, rng, partial(report_progress, "loading"))
    if not any(len(tile.cxcywh) for tile in tiles):
        raise ChipnodeError(
            f"each of the {len(sizes)} boxes is outside its image, or in a constant image; "
            "check that the boxes are x, y, w, h in pixels"
        )
    training_tiles, held_out_tiles = split_tiles(tiles, rng)
    step_count = math.ceil(effort * select_step_count(frames))
    trainer = Trainer(initialize_parameters(rng), step_count)
    sampler = CropSampler(training_tiles, rng, both_polarities)
    held_out = None
    threshold_shift = 0.0
    for step_index in range(step_count):
        if held_out_tiles and step_index == int(_VALIDATION_PROGRESS * step_count):
            graph = export_network(trainer.parameters, trainer.estimate_statistics(sampler))
            detector = ConvolutionalDetector(graph, config)
            held_out = estimate_threshold(detector, held_out_tiles)
            threshold_shift = compute_threshold_shift(estimate_threshold(detector, training_tiles), held_out)
            sampler = CropSampler(tiles, rng, both_polarities)
        trainer.run_step(sampler)
        report_progress("training", step_index + 1, step_count)
    graph = export_network(trainer.parameters, trainer.estimate_statistics(sampler))
    threshold = estimate_threshold(ConvolutionalDetector(graph, config), tiles).threshold + threshold_shift
    config = replace(config, score_threshold=round(float(np.clip(threshold, THRESHOLDS[0], THRESHOLDS[-1])), 2))
    return TrainedDetector(graph, config, step_count, held_out.f1 if held_out else None)


def _collect_box_sizes(frames: Sequence[AnnotatedFrame]) -> np.ndarray:
    """Return the width and height of every box, after validating the boxes."""
    xywh = np.concatenate([np.empty((0, 4)), *(frame.xywh for frame in frames)])
    if not len(xywh):
        raise ChipnodeError(f"none of the {len(frames)} frames has a box; annotate the objects to detect")
    is_valid = np.isfinite(xywh).all(axis=1) & (xywh[:, 2:] > 0).all(axis=1)
    if not is_valid.all():
        raise ChipnodeError(f"a box has x, y, w, h = {xywh[~is_valid][0].tolist()}; give finite values and w, h > 0")
    return xywh[:, 2:]
