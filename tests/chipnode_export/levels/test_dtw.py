import numpy as np
import pytest
from dtaidistance import dtw

from chipnode_export.levels.baselines.dtw import write_dtw
from chipnode_export.onnx_graph import run_nodes


def compute_distances(series, prototypes, band):
    return run_nodes(lambda graph, view: write_dtw(graph, view, prototypes, band), series)


def generate_random_walks(count, length, seed):
    return np.random.default_rng(seed).normal(size=(count, length)).cumsum(axis=1)


@pytest.mark.parametrize(
    ("length", "band", "chip_count", "prototype_count"),
    [
        (640, 64, 3, 4),
        (640, 32, 1, 1),
        (50, 0, 2, 3),
        (50, 2, 2, 3),
        (7, 64, 2, 3),
        (8, 8, 2, 3),
        (1, 4, 2, 2),
        (40, 40, 13, 300),
    ],
)
def test_dtw_matches_dtaidistance(length, band, chip_count, prototype_count):
    series = generate_random_walks(chip_count, length, 0)
    references = generate_random_walks(prototype_count, length, 1)
    expected = [
        [dtw.distance(query, reference, window=band + 1, use_c=True) for reference in references] for query in series
    ]
    np.testing.assert_allclose(compute_distances(series, references, band), expected, rtol=1e-5)


def test_dtw_is_shift_invariant_only_within_band():
    pulse = np.zeros((1, 60))
    pulse[0, 20:25] = 1
    assert compute_distances(np.roll(pulse, 6), pulse, 6) == 0
    assert compute_distances(np.roll(pulse, 7), pulse, 6) >= 1


def test_dtw_is_independent_of_batch():
    series = generate_random_walks(20, 64, 0)
    prototypes = generate_random_walks(200, 64, 1)
    np.testing.assert_array_equal(
        compute_distances(series, prototypes, 32)[-1:], compute_distances(series[-1:], prototypes, 32)
    )
