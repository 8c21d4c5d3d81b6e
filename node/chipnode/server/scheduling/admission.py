"""Admission control: which chips of a batch may enter each level of the cascade, given their deadlines."""

import numpy as np

from chipnode.imaging.arrays import IndexArray
from chipnode.server.scheduling.cost_model import Clock, CostModel, LevelRun
from chipnode.server.scheduling.queue import Request, RequestQueue
from chipnode.server.scheduling.scheduler import Scheduler

_LIGHT_SENSOR_RATIO = 0.25
"""A sensor is lightly loaded if its `served_s` is below this fraction of the mean over the queue's lanes."""


class AdmissionController:
    """Admission control for one batch. The cascade calls it before each level, so it also times the levels.

    Args:
        cost_model: Predicts the duration of each level.
        requests: The batch, in row order.
        clock: The clock of the deadlines.
        scheduler: Detects overload. If `None`, only the batch's deadlines apply, and another thread may make the calls.
    """

    def __init__(
        self, cost_model: CostModel, requests: list[Request], clock: Clock, scheduler: Scheduler | None
    ) -> None:
        self._cost_model = cost_model
        self._requests = requests
        self._clock = clock
        self._scheduler = scheduler
        self._earliest_deadline = min([request.deadline for request in requests])
        self._level_runs: list[LevelRun] = []
        self._level_started_at = clock()

    def __call__(self, level_index: int, rows: IndexArray) -> IndexArray:
        """Return the subset of the undecided `rows` that may enter the level at `level_index`."""
        now = self._clock()
        cost_model = self._cost_model
        scheduler = self._scheduler
        if level_index:
            self._level_runs[-1].duration_s = now - self._level_started_at
            self._level_started_at = now
            self._level_runs[-1].recognized_count = self._level_runs[-1].chip_count - len(rows)
        cost = cost_model.costs[level_index]
        # Level 1's cost includes the validation and preprocessing done since the batch started.
        started_at = self._level_started_at
        expected_end = started_at + cost.fixed_s + cost.per_chip_s * len(rows)
        if level_index >= cost_model.overload_depth and scheduler and scheduler.is_overloaded(cost_model, expected_end):
            rows = self._select_light_sensor_rows(rows, scheduler.queue)
        if expected_end > self._earliest_deadline:
            deadlines = self._repeat_per_chip([request.deadline for request in self._requests])[rows]
            latest_first = np.argsort(-deadlines, kind="stable")
            end_times = started_at + cost.fixed_s + cost.per_chip_s * np.arange(1, len(rows) + 1)
            meets_deadline = deadlines[latest_first] >= end_times
            rows = np.sort(rows[latest_first[meets_deadline]])
        self._level_runs.append(LevelRun(len(rows)))
        return rows

    def report_costs(self, inferred_at: float, publishing_s: float, recognized_count: int) -> None:
        """Update the cost model with each level's measured duration and exit count.

        Args:
            inferred_at: The time at which the cascade finished.
            publishing_s: The time taken to publish the batch's decisions.
            recognized_count: The number of chips recognized at any level.
        """
        if self._level_runs:
            *earlier_runs, last_run = self._level_runs
            last_run.duration_s = inferred_at - self._level_started_at
            last_run.recognized_count = recognized_count - sum([run.recognized_count for run in earlier_runs])
            # Every chip is published, so that time is attributed to level 1.
            self._level_runs[0].duration_s += publishing_s
            self._cost_model.update(self._level_runs if last_run.chip_count else earlier_runs)

    def _select_light_sensor_rows(self, rows: IndexArray, queue: RequestQueue) -> IndexArray:
        """Return the `rows` of lightly loaded sensors, which keep every level when another sensor causes overload."""
        queued_served_s = [sensor.served_s for sensor, _ in queue.lanes]
        row_served_s = self._repeat_per_chip([request.sensor.served_s for request in self._requests])[rows]
        light_rows: IndexArray = rows[row_served_s < _LIGHT_SENSOR_RATIO * sum(queued_served_s) / len(queued_served_s)]
        return light_rows

    def _repeat_per_chip(self, request_values: list[float]) -> np.ndarray:
        return np.repeat(request_values, [request.chip_count for request in self._requests])
