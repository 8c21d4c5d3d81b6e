"""The streams of one sensor: chips lost from their sequences, and the status that their feeds report."""

import math
from collections import deque
from typing import Any, NamedTuple

from chipnode.monitoring.queueing_delay import DelayBaseline
from chipnode.protocol.chips import ChipMessage

MAX_STREAMS = 64
"""The number of streams stored per sensor. The least recently used is evicted, and counts as new if it returns."""

MAX_STARTUP_LOSS_CHIPS = 1000
"""The maximum number of chips that a restarted feed can lose while it connects: ZeroMQ's default high-water mark."""

_MAX_HANDOVER_S = 1.0
"""The time for which a restarted feed's messages may be interleaved with the buffered ones of its previous run."""


class FeedStatus(NamedTuple):
    """The combined status of a sensor's feeds. `SensorHealth` describes the first two fields."""

    offline_reason: str | None = None
    finished: bool = False
    models: frozenset[str] = frozenset()
    """The bundle ids that its running feeds report."""
    zones: list[str] | None = None
    """The zones that its running feeds define, or `None` if one of them does not report its zones."""


class StreamState:
    """The state of one run of a feed, within which `seq` increases. `next_seq` is the next expected value."""

    def __init__(self, next_seq: int, now: float) -> None:
        self.next_seq = next_seq
        self.is_seen_from_start = next_seq == 0
        self.delay_baseline = DelayBaseline()
        self.first_received_at = now
        self.last_received_at = now
        self.replaced_at = -math.inf
        """When a later stream was found to be the restart of this one. A later message revokes that."""
        self.is_restart = False
        self.finished_seq: int | None = None
        """The `next_seq` at which the feed finished. A later chip revokes that."""
        self.offline_reason: str | None = None
        self.model: str | None = None
        self.zones: list[str] | None = None
        self.dropped_count = 0


class StreamTable:
    """One sensor's streams. Sequence numbers that precede the node's first message of a stream are not losses."""

    def __init__(self) -> None:
        self.latest = StreamState(0, 0.0)
        """The stream of the latest message."""
        self.dropped_count = 0
        """The total number of chips or objects that the feeds report as dropped."""
        self._streams: dict[Any, StreamState] = {}
        self._has_ended = False
        """Whether the latest message was a heartbeat, on a stream that the node has received from `seq` 0."""

    def count_missing(self, stream_id: Any, seq: int, chip_count: int, now: float, first_seq: int | None = None) -> int:
        """Record a message, and return the number of chips that are missing before it.

        Args:
            stream_id: The message's `stream`, or `None` if it has none.
            seq: The sequence number of its first chip; for a heartbeat, `last_seq + 1`.
            chip_count: Its number of chips; 0 for a heartbeat.
            now: Its arrival time, in seconds on any monotonic clock.
            first_seq: If given, the gap is measured from this number instead of the stream's next expected one.
        """
        if (stream := self._streams.get(stream_id)) is not self.latest:
            self.latest = self._streams.pop(stream_id) if stream else self._create_stream(seq, now)
            self._streams[stream_id] = self.latest
        stream = self.latest
        stream.last_received_at = now
        self._has_ended = not chip_count and stream.is_seen_from_start
        gap = seq - (stream.next_seq if first_seq is None else first_seq)
        # A negative gap means a duplicate. Without a stream id, it is treated as a restart.
        if gap >= 0 or stream_id is None:
            stream.next_seq = seq + chip_count
        return gap if gap > 0 else 0

    def record_heartbeat(self, heartbeat: ChipMessage) -> None:
        """Store the status in a validated `heartbeat`, which must be the message last passed to `count_missing`."""
        stream = self.latest
        stream.offline_reason = heartbeat.offline_reason or None
        stream.model = heartbeat.model
        stream.zones = heartbeat.zones
        stream.finished_seq = stream.next_seq if heartbeat.finished else None
        if (dropped_count := heartbeat.dropped_count) is not None:
            # Without a stream id, a restart shows only as a lower total.
            self.dropped_count += dropped_count - (stream.dropped_count if dropped_count >= stream.dropped_count else 0)
            stream.dropped_count = dropped_count

    def update_status(self, now: float, timeout_s: float) -> FeedStatus:
        """Match the silent streams to their restarts, and return the status of the feeds that remain.

        A silent feed that no later stream replaces is an outage, even while another feed uses the same sensor name.

        Args:
            now: The current time.
            timeout_s: The time without a message after which a stream is silent.
        """
        streams = [
            stream
            for stream in self._streams.values()
            if stream.finished_seq != stream.next_seq and stream.replaced_at < stream.last_received_at
        ]
        if len(self._streams) > 1:
            self._match_restarts([stream for stream in streams if now - stream.last_received_at > timeout_s], now)
            streams = [stream for stream in streams if stream.replaced_at < stream.last_received_at]
        if not streams:
            return FeedStatus(finished=bool(self._streams), zones=self.latest.zones)
        # Silence is relative to the sensor's latest message, because backpressure pauses all of its streams.
        cutoff = self.latest.last_received_at - timeout_s
        live_streams = [stream for stream in streams if stream.last_received_at >= cutoff]
        reasons = [stream.offline_reason for stream in live_streams if stream.offline_reason]
        if len(live_streams) < len(streams):
            reasons.append("silent")
        models = frozenset(stream.model for stream in live_streams if stream.model)
        zones = sorted({name for stream in live_streams for name in stream.zones or ()})
        reports_zones = all(stream.zones is not None for stream in live_streams)
        return FeedStatus(reasons[0] if reasons else None, False, models, zones if reports_zones else None)

    def _match_restarts(self, silent_streams: list[StreamState], now: float) -> None:
        """Mark each of `silent_streams` as replaced, if a distinct stream started after its last message."""
        new_streams = [stream for stream in self._streams.values() if not stream.is_restart]
        candidates = deque(sorted(new_streams, key=lambda stream: stream.first_received_at))
        for stream in sorted(silent_streams, key=lambda stream: stream.last_received_at):
            earliest_start = max(stream.last_received_at - _MAX_HANDOVER_S, stream.first_received_at)
            while candidates and (candidates[0].first_received_at < earliest_start or candidates[0] is stream):
                candidates.popleft()
            if candidates:
                candidates.popleft().is_restart = True
                stream.replaced_at = now

    def _create_stream(self, seq: int, now: float) -> StreamState:
        if len(self._streams) >= MAX_STREAMS:
            del self._streams[next(iter(self._streams))]
        elif self._has_ended and seq <= MAX_STARTUP_LOSS_CHIPS:
            return StreamState(0, now)  # The feed has restarted while the node was listening.
        return StreamState(seq, now)
