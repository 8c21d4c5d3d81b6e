"""The sink that logs what `detect` drops."""

import logging
from collections.abc import Mapping

from chipnode.pipeline.pipeline import DetectionSink
from chipnode.pipeline.statistics import SensorStatistics
from chipnode.utils.interval_timer import IntervalTimer

log = logging.getLogger(__name__)

_LOG_INTERVAL_S = 10.0
"""The minimum time between two lines about the same drops."""
_CHECK_INTERVAL_S = 1.0


class DropLogger(DetectionSink):
    """A sink that logs each sensor's totals of dropped chips and detections in `statistics`, while they increase."""

    def __init__(self, statistics: Mapping[str, SensorStatistics]) -> None:
        self._statistics = statistics
        self._logged_counts: dict[tuple[str, str], int] = {}
        self._check_timer = IntervalTimer(_CHECK_INTERVAL_S)
        self._log_timer = IntervalTimer(_LOG_INTERVAL_S)

    def tick(self, now: float) -> None:
        if self._check_timer.poll(now) and self._log_timer.is_due(now) and self._log_new_drops():
            self._log_timer.restart(now)

    def close(self) -> None:
        self._log_new_drops()

    def _log_new_drops(self) -> bool:
        """Log each total that has increased, and return whether there was one."""
        has_new_drops = False
        for sensor, totals in self._statistics.items():
            for count, description in (
                (totals.unsent_chip_count, "chips, because no node was ready for them; check the node at --to"),
                (totals.candidates.over_limit, "detections, because one frame had too many; mask some with --ignore"),
            ):
                if count > self._logged_counts.get((sensor, description), 0):
                    self._logged_counts[sensor, description] = count
                    log.warning("the sensor %r has dropped %d %s", sensor, count, description)
                    has_new_drops = True
        return has_new_drops
