"""Training, export and inference of the convolutional detector, on simulated video."""

import jax
import msgspec
import numpy as np
import onnxruntime
import pytest

from chipnode.detection.convolutional import ConvolutionalConfig, ConvolutionalDetector
from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.utils.errors import ChipnodeError
from chipnode_export.detection.network.dataset import AnnotatedFrame, TrainingTile, load_tiles
from chipnode_export.detection.network.loss import compute_loss, encode_targets
from chipnode_export.detection.network.model import apply_network, initialize_parameters
from chipnode_export.detection.network.onnx_export import export_network
from chipnode_export.detection.network.planning import (
    MAX_STEP_COUNT,
    MIN_STEP_COUNT,
    select_input_scale,
    select_step_count,
)
from chipnode_export.detection.network.sampling import CropSampler
from chipnode_export.detection.network.threshold import (
    THRESHOLDS,
    ThresholdEstimate,
    compute_f1_curve,
    compute_threshold_shift,
    split_tiles,
)
from chipnode_export.detection.network.training import train_detector
from chipnode_export.simulation.video import simulate_frames

CONFIG = ConvolutionalConfig(input_scale=1, max_object_size_px=64, score_threshold=0.35)


def create_frame(image, boxes, group="clip"):
    return AnnotatedFrame(lambda: image, np.array(boxes, float).reshape(-1, 4), group)


def simulate_annotated_frames(seeds, frame_count):
    return [
        create_frame(image, [truth.box for truth in truths], f"clip-{seed}")
        for seed in seeds
        for image, truths in simulate_frames(frame_count, seed)
    ]


def load_silently(frames, config=CONFIG, **options):
    return load_tiles(frames, config, np.random.default_rng(0), lambda *_: None, **options)


def measure_f1(detector, frames, convert_image=np.asarray):
    results = [
        (detector.detect(convert_image(load_image())), np.hstack((xywh[:, :2] + xywh[:, 2:] / 2, xywh[:, 2:])))
        for load_image, xywh, _ in frames
    ]
    return compute_f1_curve(results)[0]


@pytest.fixture(scope="module")
def training_frames():
    return simulate_annotated_frames(range(12), 4)


@pytest.fixture(scope="module")
def unseen_frames():
    return simulate_annotated_frames(range(100, 120), 1)


@pytest.fixture(scope="module")
def trained(training_frames):
    return train_detector(training_frames)


@pytest.fixture(scope="module")
def detector(trained):
    config = msgspec.json.decode(msgspec.json.encode(trained.config), type=ConvolutionalConfig)
    return ConvolutionalDetector(trained.graph, config)


@pytest.mark.parametrize(
    "convert_image",
    [
        np.asarray,
        np.invert,
        lambda image: image.astype(np.uint16) * 3 + 7000,
        lambda image: np.dstack([image] * 3),
        lambda image: np.pad(image.astype(np.float32), ((0, 37), (0, 400)), constant_values=np.nan),
    ],
    ids=["white_hot", "black_hot", "raw_counts", "bgr", "nodata"],
)
def test_detect_locates_unseen_objects(detector, unseen_frames, convert_image):
    assert measure_f1(detector, unseen_frames, convert_image) >= 0.85


def test_detect_applies_pixel_scale(trained, detector, unseen_frames):
    image = unseen_frames[0].load_image()
    decibel_detector = ConvolutionalDetector(trained.graph, msgspec.structs.replace(trained.config, pixel_scale="db"))
    expected = detector.detect(image)
    assert len(expected)
    np.testing.assert_allclose(decibel_detector.detect(20 * np.log10(image + 1.0)).xywh, expected.xywh, atol=0.1)


def test_detect_tiles_a_large_scene(detector, unseen_frames):
    frame = unseen_frames[0]
    scene = np.tile(frame.load_image(), (1, 9))
    assert scene.shape[1] > 2 * detector.config.tile_size
    boxes = np.concatenate([frame.xywh + np.array([320 * index, 0, 0, 0]) for index in range(9)])
    assert measure_f1(detector, [create_frame(scene, boxes)]) >= 0.9


def test_detect_returns_nothing_for_featureless_frames(detector):
    rng = np.random.default_rng(0)
    shape = (256, 320)
    for image in np.zeros(shape), rng.normal(7000, 10, shape).astype(np.uint16), rng.rayleigh(1, shape):
        assert len(detector.detect(image)) == 0


@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (33, 17)])
def test_detect_returns_sorted_boxes_inside_a_small_crop(detector, shape):
    boxes = detector.detect(np.random.default_rng(0).random(shape), min_score=0)
    assert bool(len(boxes)) == (shape != (1, 1))
    assert (boxes.xywh >= 0).all()
    assert (boxes.xywh[:, :2] + boxes.xywh[:, 2:] <= np.add(shape[::-1], 1e-9)).all()
    assert (np.diff(boxes.scores) <= 0).all()


def test_detector_rejects_a_corrupt_graph():
    with pytest.raises(ChipnodeError):
        ConvolutionalDetector(b"not a graph", CONFIG)


def test_export_network_matches_jax():
    rng = np.random.default_rng(0)
    parameters = jax.tree.map(
        lambda values: np.float32(np.asarray(values) + rng.normal(0, 0.1, values.shape)), initialize_parameters(rng)
    )
    image = rng.standard_normal((1, 48, 80), np.float32)
    expected, statistics = jax.jit(apply_network)(parameters, image)
    session = onnxruntime.InferenceSession(export_network(parameters, statistics))
    actual = session.run(None, {"image": image[None]})[0]
    np.testing.assert_allclose(actual.transpose(0, 2, 3, 1), expected, atol=1e-3)


def test_train_detector_is_seeded(training_frames):
    first, repeated, reseeded = (train_detector(training_frames[:1], effort=0.01, seed=seed) for seed in (1, 1, 2))
    assert first == repeated
    assert first.graph != reseeded.graph


def test_train_detector_reports_progress(training_frames):
    calls = []
    train_detector(training_frames[:2], effort=1.5 / MIN_STEP_COUNT, report_progress=lambda *call: calls.append(call))
    assert calls == [("loading", 1, 2), ("loading", 2, 2), ("training", 1, 2), ("training", 2, 2)]


@pytest.mark.parametrize(
    ("boxes", "effort", "message"),
    [([], 1, "has a box"), ([1, 1, 0, 5], 1, "w, h > 0"), ([90, 1, 5, 5], 1, "outside"), ([1, 1, 5, 5], 0, "effort")],
)
def test_train_detector_rejects_bad_input(boxes, effort, message):
    with pytest.raises(ChipnodeError, match=message):
        train_detector([create_frame(np.eye(32), boxes)], effort=effort)


def test_sample_crop_keeps_boxes_on_their_objects():
    image = np.zeros((150, 300), np.uint8)
    image[60:70, 100:130] = 200
    tiles = load_silently([create_frame(image, [100, 60, 30, 10])], msgspec.structs.replace(CONFIG, input_scale=0.75))
    sampler = CropSampler(tiles, np.random.default_rng(0), both_polarities=False)
    errors = []
    for crop, cxcywh, _ in (sampler.sample_crop() for _ in range(200)):
        if len(cxcywh) and np.abs(cxcywh[0, :2] - 64).max() < 40:
            rows, columns = np.nonzero(crop > (np.median(crop) + crop.max()) / 2)
            errors.append((columns.mean() + 0.5, rows.mean() + 0.5, np.ptp(columns) + 1, np.ptp(rows) + 1) - cxcywh[0])
    assert len(errors) > 50
    assert (np.abs(errors).mean(axis=0) < (0.35, 0.35, 1, 1)).all()


def test_sample_crop_replays_difficult_locations():
    image = np.eye(128)
    tiles = load_silently([create_frame(image, [60, 60, 8, 8], "difficult"), create_frame(image, [], "easy")])
    sampler = CropSampler(tiles, np.random.default_rng(0), both_polarities=False)
    crops = [sampler.sample_crop() for _ in range(2200)]
    sampler.record_difficulties(crops, np.array([len(crop.cxcywh) for crop in crops], np.float32))
    replays = [crop for crop in (sampler.sample_crop() for _ in range(400)) if crop.location is None]
    assert 90 < len(replays) < 170
    assert np.mean([len(crop.cxcywh) for crop in replays]) > 0.88


def test_compute_loss_accepts_a_peak_in_any_cell_beside_the_center():
    cells = [(3, 3), (3, 4), (4, 3), (4, 4), (4, 5)]
    maps = np.full((len(cells), 8, 8, 5), -10, np.float32)
    for index, (row, column) in enumerate(cells):
        maps[index, row, column, 0] = 10
    _, difficulties = jax.jit(compute_loss)(maps, encode_targets([np.array([[15.0, 17, 8, 8]])] * len(cells), 32))
    assert max(difficulties[:4]) < 1e-3
    assert difficulties[4] > 5


def test_compute_threshold_shift_grows_with_the_held_out_group_count():
    training = ThresholdEstimate(0.5, 0.9, 100)
    shifts = [compute_threshold_shift(training, ThresholdEstimate(0.4, 0.8, count)) for count in (1, 97)]
    assert shifts == pytest.approx([-0.025, -0.097])


def test_load_tiles_keeps_within_max_bytes(training_frames):
    tiles = load_silently(training_frames, max_bytes=10 * 320 * 256 * 2)
    assert len(tiles) == 10
    assert len({tile.group for tile in tiles}) > 4


@pytest.mark.parametrize("size", [3, 10, 40, 200])
def test_select_input_scale_brings_objects_into_range(size):
    assert 4 <= size * select_input_scale(np.full((5, 2), size)) <= 24


def test_select_step_count_discounts_repeated_boxes():
    stationary = [create_frame(None, [0, 0, 10, 10])] * 1000
    distinct = [create_frame(None, [20 * index, 0, 10, 10]) for index in range(1000)]
    assert select_step_count(stationary) == MIN_STEP_COUNT
    assert select_step_count(distinct) == MAX_STEP_COUNT


def test_split_tiles_holds_out_whole_groups():
    tiles = [TrainingTile(None, np.ones((1, 4)), str(index % 10)) for index in range(100)]
    training, held_out = split_tiles(tiles, np.random.default_rng(0))
    assert (len(training), len(held_out)) == (80, 20)
    assert not {tile.group for tile in training} & {tile.group for tile in held_out}


def test_split_tiles_holds_out_the_end_of_a_single_group():
    tiles = [TrainingTile(index, np.ones((1, 4)), "clip") for index in range(20)]
    assert [tile.pixels for tile in split_tiles(tiles, np.random.default_rng(0))[1]] == [17, 18, 19]


def test_compute_f1_curve_counts_one_detection_per_box():
    detections = ScoredBoxes(np.array([[8, 8, 4, 4], [9, 9, 4, 4], [48, 48, 4, 4]], float), np.array([0.7, 0.5, 0.3]))
    curve = compute_f1_curve([(detections, np.array([[10, 10, 8, 8], [50, 50, 8, 8]], float))])
    np.testing.assert_allclose(np.interp([0.2, 0.4, 0.6, 0.75], THRESHOLDS, curve), [4 / 5, 2 / 4, 2 / 3, 0])
