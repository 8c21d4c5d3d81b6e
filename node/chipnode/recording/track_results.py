"""The node's results for the tracks of a recording, reproduced by the node's own fusion and debouncing."""

from collections.abc import Sequence
from typing import NamedTuple

from chipnode.monitoring.drops import DropCounter
from chipnode.recording.entry import RecordedChip
from chipnode.server.tracks.message_builder import TrackMessageBuilder
from chipnode.server.tracks.objects import ObjectTable
from chipnode.server.tracks.tracked_object import TrackedObject
from chipnode.tracking.debouncing import MIN_OBSERVATIONS
from chipnode.tracking.fusion import TrackEstimate
from chipnode.tracking.store import DEFAULT_TRACK_EXPIRY_S
from chipnode.utils.interval_timer import IntervalTimer

_TICK_INTERVAL_S = 1.0


class TrackResult(NamedTuple):
    """A track's state after one observation."""

    estimate: TrackEstimate
    tracked_object: TrackedObject
    """It is mutable, so its label may still be confirmed after this observation."""

    def get_estimate(self) -> TrackEstimate:
        """Return the track's estimate, or the sensor's own if the track's sensors observe different objects."""
        return (self.estimate.sensors_disagree and self.estimate.sensor_estimate) or self.estimate

    def get_label(self) -> str | None:
        """Return the confirmed label, which alerts report, or else the label of the latest estimate."""
        return self.tracked_object.debouncer.label or self.get_estimate().label


class TrackResultBuilder:
    """Track fusion and label debouncing of recorded decisions, at a node's default settings."""

    def __init__(self) -> None:
        self._builder = TrackMessageBuilder()
        self._objects = ObjectTable(
            DEFAULT_TRACK_EXPIRY_S, MIN_OBSERVATIONS, DropCounter(""), lambda _: None, lambda *_: None
        )
        self._tick_timer = IntervalTimer(_TICK_INTERVAL_S)
        self._now = 0.0
        self._previous_decided_s = 0.0

    def add_chips(self, chips: Sequence[RecordedChip]) -> list[TrackResult | None]:
        """Fuse the decisions of one entry's `chips`. Pass the entries in write order, in which the node fused them.

        Returns:
            The result after each chip, or `None` for one that has no track or no decision.
        """
        decisions = {}
        for index, chip in enumerate(chips):
            if chip.decision and chip.message.track is not None:
                chip.message.copy_keys_to([chip.decision], chip.decision.node)
                decisions[index] = chip.decision
        results: list[TrackResult | None] = [None] * len(chips)
        if not decisions:
            return results
        # The node's clock is monotonic, so a backward step of the recorded Unix time counts as no time.
        decided_s = chips[0].arrival_ns / 1e9 + next(iter(decisions.values())).latency_ms / 1e3
        self._now += max(decided_s - self._previous_decided_s, 0)
        self._previous_decided_s = decided_s
        if self._tick_timer.poll(self._now):
            self._objects.tick(self._now)
        estimates = self._builder.fuse_decisions([*decisions.values()], self._now)
        for (index, decision), estimate in zip(decisions.items(), estimates, strict=True):
            results[index] = TrackResult(estimate, self._objects.add_observation(estimate, decision, self._now))
        return results
