"""The conversion of decisions to `track/` messages, which a node and an offline replay share."""

from collections.abc import Iterable, Sequence

from chipnode.protocol.messages import DecisionMessage, TrackMessage
from chipnode.tracking.fusion import Observation, TrackEstimate, TrackFusion
from chipnode.tracking.store import DEFAULT_TRACK_EXPIRY_S


class TrackMessageBuilder:
    """A converter from decisions to track messages, by track fusion.

    Args:
        node_name: The `node` field of the messages.
        expiry_s: The time without an observation after which a track ends.
    """

    def __init__(self, node_name: str = "", expiry_s: float = DEFAULT_TRACK_EXPIRY_S) -> None:
        self.fusion = TrackFusion(expiry_s)
        self._node_name = node_name

    def build_messages(self, decisions: Iterable[DecisionMessage], now: float) -> list[TrackMessage]:
        """Fuse `decisions`, and return one message for each that has a track, in order. `now` is in seconds."""
        tracked_decisions = [decision for decision in decisions if decision.track is not None]
        return self.convert_estimates(tracked_decisions, self.fuse_decisions(tracked_decisions, now))

    def fuse_decisions(self, tracked_decisions: Sequence[DecisionMessage], now: float) -> list[TrackEstimate]:
        """Fuse decisions that all have a track and arrived at `now`, and return the estimate after each."""
        if not tracked_decisions:
            return []
        # 7 and "7" share a topic, so they are one track.
        observations = [
            Observation(str(decision.track), decision.sensor or "", decision, decision.time_ns)
            for decision in tracked_decisions
        ]
        return self.fusion.update(observations, now)

    def convert_estimates(
        self, tracked_decisions: Sequence[DecisionMessage], estimates: Sequence[TrackEstimate]
    ) -> list[TrackMessage]:
        """Return the message for each of `tracked_decisions`, from the `estimates` that `fuse_decisions` returned."""
        return [
            TrackMessage(
                track=decision.track,
                outcome="recognized" if (label := estimate.label) is not None else "cannot_recognize",
                label=label,
                best=estimate.best,
                confidence=estimate.confidence,
                conflict=estimate.conflict,
                looks=estimate.observation_count,
                sensors=estimate.sensors,
                reason=estimate.reason,
                box=decision.box,
                zones=decision.zones,
                location=decision.location,
                node=self._node_name,
            )
            for decision, estimate in zip(tracked_decisions, estimates, strict=True)
        ]
