"""The detect suite of `make bench`: video from decoding to labels, against the network of YOLO26n alone.

Both are timed in CPU seconds, so that a second thread gives neither an advantage.
"""

import sys
from functools import partial

import numpy as np

from benchmarks.baselines import load_predictor
from benchmarks.bundles import get_bundle_path
from benchmarks.utils import get_list_path, measure_cpu_s
from chipnode import Detector
from chipnode.files.annotations import read_boxes
from chipnode.pipeline.pipeline import PipelineOptions, write_to_sinks
from chipnode.sources.factory import open_sources
from chipnode.sources.multiplexer import multiplex_frames
from chipnode.utils.allocator import keep_freed_memory
from tests.harness import PROJECT_ROOT

YOLO_PATH = PROJECT_ROOT / "build/yolo26n.onnx"
YOLO_INPUT_SHAPE = 1, 3, 256, 320
YOLO_FRAME_COUNT = 50

CLIP_STEPS = {"street": 2, "video": 6}
"""For each data set, the stride at which its test clips are sampled."""

YOLO_TITLE = "YOLO26n's network alone"
DETECT_TITLE = "detect on {}-test, from decoding to labels"
MIN_SPEEDUPS = {DETECT_TITLE.format("street"): 10, DETECT_TITLE.format("video"): 20}
COMPARISONS = [(title, YOLO_TITLE) for title in MIN_SPEEDUPS]


def measure_frame_rate(detector, clip_paths):
    """Return the frames per CPU second at which `detector` decodes, tracks and classifies `clip_paths`."""
    sources = open_sources(clip_paths, (), None)
    results = detector.process(multiplex_frames(sources, paced=False), PipelineOptions(batched=True))
    cpu_s = measure_cpu_s(write_to_sinks, results, ())
    return sum(source.counts["frames"] for source in sources) / cpu_s


def measure_yolo_rate(predict, frame):
    """Return the frames per CPU second of `predict`, after one call that warms the caches."""
    predict(frame)
    return YOLO_FRAME_COUNT / sum(measure_cpu_s(predict, frame) for _ in range(YOLO_FRAME_COUNT))


def build_benchmarks(_stack):
    """Return, by title, functions that measure frames per CPU second."""
    if not YOLO_PATH.exists():
        sys.exit(f"{YOLO_PATH} does not exist; run `make build/yolo26n.onnx`.")
    keep_freed_memory()
    frame = np.random.default_rng(0).random(YOLO_INPUT_SHAPE, np.float32)
    benchmarks = {YOLO_TITLE: partial(measure_yolo_rate, load_predictor(YOLO_PATH.read_bytes()), frame)}
    for name, clip_step in CLIP_STEPS.items():
        clip_paths = list(dict.fromkeys(str(frame.path) for frame in read_boxes(get_list_path(f"{name}-test"))))
        detector = Detector.load(get_bundle_path(name, "thermal"))
        benchmarks[DETECT_TITLE.format(name)] = partial(measure_frame_rate, detector, clip_paths[::clip_step])
    return benchmarks
