"""The assignment and the Kalman filter, against reference implementations."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from chipnode.tracking.association import CandidatePair, solve_assignment
from chipnode.tracking.config import TrackerConfig
from chipnode.tracking.kalman import SIZE_OFFSET_PX, BoxKalmanFilter, BoxMeasurement


def test_solve_assignment_reaches_the_optimum_of_scipy():
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = random.integers(1, 12, 2)
        gains = random.uniform(-1, 3, shape) * (random.random(shape) < random.random())
        pairs = [CandidatePair(row, column, 3 - gain, False) for (row, column), gain in np.ndenumerate(gains) if gain]
        matches = solve_assignment(pairs, max_cost=3)
        expected = gains.clip(0)[linear_sum_assignment(gains.clip(0), maximize=True)].sum()
        assert len({pair.track for pair in matches}) == len({pair.box_index for pair in matches}) == len(matches)
        assert sum(gains[pair.track, pair.box_index] for pair in matches) == pytest.approx(expected)


def test_box_kalman_filter_matches_the_matrix_form():
    config = TrackerConfig(maneuver_noise=0)
    scale = 20 + SIZE_OFFSET_PX
    noise = (config.position_noise * scale) ** 2
    kalman_filter = BoxKalmanFilter(BoxMeasurement(0, 0, 20, 20, 1), config)
    mean = np.zeros(2)
    covariance = np.diag([noise, (config.initial_speed * scale) ** 2])
    for dt, x in [(0.1, 3.0), (0.03, 4.5), (0.5, 18.0), (0.2, 25.0)]:
        transition = np.array([[1, dt], [0, 1]])
        process_noise = (config.acceleration_noise * scale) ** 2 * np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]])
        mean = transition @ mean
        covariance = transition @ covariance @ transition.T + process_noise
        gain = covariance[0] / (covariance[0, 0] + noise)
        mean += gain * (x - mean[0])
        covariance -= np.outer(gain, covariance[0])

        kalman_filter.predict(dt, config)
        kalman_filter.correct(BoxMeasurement(x, 0, 20, 20, 1), dt, False, config)
        assert [kalman_filter.x.center, kalman_filter.x.velocity] == pytest.approx(mean)
        assert kalman_filter.x.center_variance == pytest.approx(covariance[0, 0])
