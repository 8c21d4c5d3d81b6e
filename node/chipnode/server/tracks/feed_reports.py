"""The queue in which a feed's reports wait for the decisions on the chips that preceded them."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import FeedReport

MAX_SNAPSHOT_QUEUE_BYTES = 8 << 20
"""The size of the queued reports above which new snapshots are discarded."""
MAX_REPORT_QUEUE_BYTES = 16 << 20
"""The size of the queued reports above which they no longer wait for decisions."""
_TRACKS_PER_REPORT = 32
"""The maximum number of ended tracks in one report, so that applying it does not delay other chips."""
_REPORT_OVERHEAD_BYTES = 600
_TRACK_OVERHEAD_BYTES = 60


class _QueuedReport(NamedTuple):
    report: FeedReport
    arrival: float
    size_bytes: int


class FeedReportQueue:
    """Each sensor's reports, in order of arrival. A track must not end while one of its chips awaits a decision."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._reports_by_sensor: dict[str, deque[_QueuedReport]] = {}

    @property
    def is_full(self) -> bool:
        """Whether the queue exceeds `MAX_REPORT_QUEUE_BYTES`."""
        return self.size_bytes > MAX_REPORT_QUEUE_BYTES

    def add_heartbeat(self, heartbeat: ChipMessage, now: float) -> None:
        """Queue the reports in a validated `heartbeat` that arrived at `now`."""
        sensor = heartbeat.sensor
        is_offline = bool(heartbeat.offline_reason or heartbeat.interrupted)
        # Any report shows that the sensor is working, so an empty one is needed only if no other is queued.
        if is_offline or not self._reports_by_sensor.get(sensor):
            self._add_report(FeedReport(sensor=sensor, offline=is_offline), now)
        if heartbeat.snapshot and self.size_bytes < MAX_SNAPSHOT_QUEUE_BYTES:
            self._add_report(FeedReport(sensor=sensor, track=str(heartbeat.track), snapshot=heartbeat.snapshot), now)
        for tracks in itertools.batched(map(str, heartbeat.ended_tracks or ()), _TRACKS_PER_REPORT, strict=False):
            self._add_report(FeedReport(sensor=sensor, ended_tracks=list(tracks)), now)
        if heartbeat.finished and not heartbeat.keep_tracks:
            self._add_report(FeedReport(sensor=sensor, stream=heartbeat.stream, finished=True), now)

    def drain_reports(self, earliest_arrivals: Mapping[str, float]) -> Iterator[FeedReport]:
        """Remove and yield the reports that no undecided chip precedes, and any that exceed the queue's capacity.

        Args:
            earliest_arrivals: By sensor, the arrival time of its oldest chip without a decision.
        """
        for sensor in list(self._reports_by_sensor):
            # A caller that stops early resumes with the next sensor.
            reports = self._reports_by_sensor.pop(sensor)
            self._reports_by_sensor[sensor] = reports
            while reports and (self.is_full or reports[0].arrival < earliest_arrivals.get(sensor, math.inf)):
                report, _, size_bytes = reports.popleft()
                self.size_bytes -= size_bytes
                yield report
            if not reports:
                del self._reports_by_sensor[sensor]

    def _add_report(self, report: FeedReport, now: float) -> None:
        size_bytes = _REPORT_OVERHEAD_BYTES + len(report.snapshot or b"")
        size_bytes += sum(_TRACK_OVERHEAD_BYTES + len(track) for track in report.ended_tracks)
        self._reports_by_sensor.setdefault(report.sensor, deque()).append(_QueuedReport(report, now, size_bytes))
        self.size_bytes += size_bytes
