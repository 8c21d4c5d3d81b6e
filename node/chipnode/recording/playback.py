"""Sending a recording to a node, with its recorded timing."""

import time
from collections.abc import Iterable

from chipnode.recording.entry import MAX_TIME_NS, RecordingEntry
from chipnode.transport.publisher import Publisher

_MAX_CATCH_UP_S = 0.1
"""The maximum delay that is recovered by sending faster. Recovering a longer one would overload the node."""


class RecordingPlayer:
    """A player that sends entries with their recorded inter-arrival times.

    Args:
        publisher: The publisher to send through.
        speed: The playback rate, as a multiple of the recorded rate. Infinity sends without pauses.
        max_pause_s: The maximum pause between two entries, before it is divided by `speed`.
    """

    def __init__(self, publisher: Publisher, speed: float, max_pause_s: float) -> None:
        self.sent_count = 0
        self.skipped_count = 0
        """The number of chips skipped because the recording node rejected them, and so recorded no pixels."""
        self._publisher = publisher
        self._speed = speed
        self._max_pause_s = max_pause_s
        self._next_send_at = 0.0
        self._pause_s = min(1.0, max_pause_s)

    def play_entries(self, entries: Iterable[RecordingEntry]) -> None:
        """Send `entries`, and block until done. A later call starts after a pause equal to this call's last pause.

        Raises:
            ChipnodeError: `Publisher.forward` failed.
        """
        previous_arrival_ns = None
        started_streams = set()
        offsets_ns: dict[str, int] = {}
        for entry in entries:
            if entry.data is None:
                self.skipped_count += entry.chip_count
                continue
            if previous_arrival_ns is not None:
                self._pause_s = min(max(entry.arrival_ns - previous_arrival_ns, 0) / 1e9, self._max_pause_s)
            previous_arrival_ns = entry.arrival_ns
            self._next_send_at += self._pause_s / self._speed
            if (sleep_s := self._next_send_at - time.monotonic()) > 0:
                time.sleep(sleep_s)
            self._send_entry(entry, is_first=(entry.sensor, entry.stream) not in started_streams, offsets_ns=offsets_ns)
            started_streams.add((entry.sensor, entry.stream))
            self._next_send_at = max(self._next_send_at, time.monotonic() - (_MAX_CATCH_UP_S if self.sent_count else 0))
            self.sent_count += entry.chip_count

    def _send_entry(self, entry: RecordingEntry, is_first: bool, offsets_ns: dict[str, int]) -> None:
        message = entry.to_message()
        if is_first:
            message.first_seq = message.seq

        # Tracks use capture time, so its intervals are not scaled by `speed`. One offset per sensor moves that sensor's
        # first chip to the current time.
        def shift_time(time_ns: float | None) -> int:
            recorded_ns = entry.arrival_ns if time_ns is None else int(time_ns)
            shifted_ns = recorded_ns + offsets_ns.setdefault(entry.sensor, time.time_ns() - recorded_ns)
            return min(max(shifted_ns, 0), MAX_TIME_NS)

        if isinstance(message.time_ns, list):
            message.time_ns = [shift_time(time_ns) for time_ns in message.time_ns]
        elif message.time_ns is not None or message.track is not None:
            message.time_ns = shift_time(message.time_ns)
        self._publisher.forward(message)
