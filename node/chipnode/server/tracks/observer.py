"""The connection of a node to its `TrackPublisher`: decisions, thumbnails and feed reports, in order."""

import math
import time
from collections.abc import Mapping

from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import (
    FEED_REPORT_TOPIC,
    FeedReport,
    build_topic,
    encode_message,
)
from chipnode.server.decision_publisher import DecisionBatch, Observer
from chipnode.server.node import Node
from chipnode.server.tracks.feed_reports import FeedReportQueue
from chipnode.server.tracks.publisher import TrackPublisher

_REPORT_BUDGET_S = 0.005
"""The CPU time per tick for applying feed reports."""


class TrackObserver(Observer):
    """An observer that passes a node's decisions and chips to a `TrackPublisher`, which documents the arguments."""

    def __init__(self, node: Node, expiry_s: float, min_observations: int) -> None:
        self._node = node
        self._publisher = TrackPublisher(
            node.output, node.name, expiry_s, min_observations, node.drop_counter, node.clock()
        )
        self._reports = FeedReportQueue()

    def on_decisions(self, batch: DecisionBatch) -> None:
        """Publish the track messages for `batch`, and offer its chips to the thumbnail cache."""
        self._publisher.paused_s = self._node.paused_s
        self._publisher.publish_tracks(batch.decisions, batch.now, self._node.get_incomplete_tracks)
        if not (batch.results and (confirmed_tracks := self._publisher.confirmed_tracks)):
            return
        for request, decisions in batch.iter_by_request():
            if request.message.track is not None:
                for decision, chip in zip(decisions, request.message.get_pixels(), strict=True):
                    if decision.masses:
                        # Accepted chips are ranked by confidence, and rejected chips by pixel count.
                        score = chip.size if decision.label is None else decision.confidence
                        confirmed_tracks.add_thumbnail(
                            str(decision.track), decision.sensor or "", decision.label, score, chip
                        )

    def on_heartbeat(self, heartbeat: ChipMessage, now: float) -> None:
        """Queue the reports in `heartbeat`, for a later tick to apply."""
        self._reports.add_heartbeat(heartbeat, now)
        while self._reports.is_full:
            self._apply_report(next(self._reports.drain_reports({})), now)

    def tick(self, now: float) -> None:
        """Apply the feed reports that are due, call `TrackPublisher.tick`, and update the node's status fields."""
        self._publisher.paused_s = self._node.paused_s
        if self._reports.size_bytes:
            self._apply_reports(self._node.get_earliest_arrivals(), now, _REPORT_BUDGET_S)
        self._publisher.tick(now)
        self._node.end_cursor = self._publisher.end_cursor
        if problem := self._publisher.get_problem(now):
            self._node.problems["confirmed_tracks"] = problem
        else:
            self._node.problems.pop("confirmed_tracks", None)

    def close(self) -> None:
        """Apply the remaining feed reports, and send the pending confirmed tracks."""
        now = self._node.clock()
        self._apply_reports({}, now, math.inf)
        self._publisher.tick(now, is_final=True)
        self._node.end_cursor = self._publisher.end_cursor

    def _apply_reports(self, earliest_arrivals: Mapping[str, float], now: float, budget_s: float) -> None:
        deadline = time.thread_time() + budget_s
        for report in self._reports.drain_reports(earliest_arrivals):
            self._apply_report(report, now)
            if time.thread_time() > deadline:
                break

    def _apply_report(self, report: FeedReport, now: float) -> None:
        self._publisher.apply_report(report, now)
        output = self._node.output
        if output.has_explicit_subscriber(FEED_REPORT_TOPIC):
            frames = build_topic(FEED_REPORT_TOPIC, report.sensor), encode_message(report)
            # On a lossless node, an end must stay behind its decisions, and snapshots must not fill that queue.
            if report.snapshot:
                output.try_send(*frames)
            else:
                output.publish([frames])
