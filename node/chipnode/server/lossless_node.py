"""Lossless mode, for batch jobs: the node has no deadlines, and applies backpressure instead of dropping chips."""

import logging
from collections.abc import Sequence

from chipnode.recognition.batch import MAX_BATCH_CHIPS
from chipnode.server.node import TICK_INTERVAL_S, Node
from chipnode.server.router import ModelRouter
from chipnode.server.scheduling.queue import RequestQueue
from chipnode.transport.input_socket import PULL_HIGH_WATER_MARK, InputSocket
from chipnode.transport.lossless_socket import LosslessPublisherSocket
from chipnode.utils.errors import ChipnodeError

log = logging.getLogger(__name__)

READ_AHEAD_CHIPS = 2048
"""The queue length above which the node stops reading. A smaller job can be pushed before its consumer starts."""
READ_AHEAD_BYTES = 32 << 20
"""The queue size above which the node stops reading."""

_STALL_TIMEOUT_S = 2.0
"""A consumer is reported as stalled if no pending message could be sent for this long."""
_RETRY_MS = 1
"""The interval between send attempts. A publisher socket cannot be polled for writability."""
_NO_CONSUMER_RETRY_MS = 10
"""The interval between send attempts while there is no consumer."""


class LosslessNode(Node):
    """A node that propagates backpressure from its consumers to its feeds.

    The arguments are those of `Node`, without a latency budget or a clock.
    """

    output: LosslessPublisherSocket

    def __init__(
        self,
        name: str,
        router: ModelRouter,
        inputs: Sequence[InputSocket],
        output: LosslessPublisherSocket,
        sensors: Sequence[str] = (),
    ) -> None:
        super().__init__(name, router, inputs, output, None, sensors)
        self._last_sent_count = 0
        self._last_progress_at = self.clock()
        self._last_step_at = self.clock()
        self._input_blocked_s = 0.0
        """The time since the last tick in which backpressure kept the node from reading."""

    def step(self, wait: bool = True) -> None:
        """Run one loop iteration. While output is pending, retry sending it instead of serving a batch."""
        if self.output.pending_messages:
            self.output.socket.poll(_RETRY_MS if self.output.has_consumer else _NO_CONSUMER_RETRY_MS)
            self._read_inputs(wait=False)
            self._record_pause(self.clock() - self._last_step_at)
            if self.clock() >= self.last_tick_at + TICK_INTERVAL_S:
                self._tick()
        else:
            super().step(wait)
        self._last_step_at = self.clock()
        if self.output.pending_messages:
            self.output.flush()

    def check_complete(self) -> None:
        """Check, after shutdown, that every chip was decided and recorded, and every decision delivered.

        Raises:
            ChipnodeError: A chip was late or unrecorded, or a message undelivered. The error has the counts.
        """
        counts = {
            "chips were not decided before the node stopped": self.counters.get_totals()["late"],
            "decisions or track messages may not have reached a consumer": self.output.undelivered_count,
            "chips were not recorded": self.counters.unrecorded_count,
        }
        if failures := [f"{count} {description}" for description, count in counts.items() if count]:
            raise ChipnodeError(
                f"the --pull job is incomplete: {', and '.join(failures)}; "
                "find the missing chips by their `seq`, and resend them"
            )

    def _is_input_blocked(self) -> bool:
        queue = self.worker.queue
        return (
            queue.used_bytes > READ_AHEAD_BYTES
            or max(queue.chip_count, len(self.output.pending_messages)) > READ_AHEAD_CHIPS
        )

    def _record_pause(self, duration_s: float) -> None:
        """Exclude `duration_s` of backpressure from the timeouts of the tracks and sensors that it blocks."""
        is_input_blocked = self._is_input_blocked()
        if is_input_blocked:
            self._input_blocked_s += duration_s
        if is_input_blocked or self.queued_chip_count:
            self.paused_s += duration_s

    def _make_queue(self) -> RequestQueue:
        return RequestQueue(READ_AHEAD_BYTES, READ_AHEAD_CHIPS)

    def _read_round_robin(self, sources: list[InputSocket], deadline: float) -> bool:
        queue = self.worker.queue
        round_count = 0
        while sources and not self._is_input_blocked():
            now = self.clock()
            round_count = round_count + 1
            sources = [source for source in sources if self.request_receiver.receive_message(source, now)]
            if now >= deadline:
                break
            # ZeroMQ's receive buffer holds less than a batch. If it was full, more messages are in transit.
            if not sources and round_count > PULL_HIGH_WATER_MARK // 2 and queue.chip_count < MAX_BATCH_CHIPS:
                ready = self._poll_sockets(_RETRY_MS)
                sources = [source for source in self.inputs if source.socket in ready]
        return bool(sources)

    def _drain_inputs(self, sources: Sequence[InputSocket]) -> None:
        """Do nothing: a lossless node drops no message, so unread messages stay in ZeroMQ's buffers."""

    def _tick(self) -> None:
        output = self.output
        now = self.clock()
        if not output.pending_messages or output.sent_count != self._last_sent_count:
            self._last_sent_count = output.sent_count
            self._last_progress_at = now
            self.problems.pop("output", None)
        elif not output.has_consumer:
            self._report_problem("output", f"waiting for a consumer of decisions at {output.address}")
        elif now - self._last_progress_at > _STALL_TIMEOUT_S:
            self._report_problem("output", "waiting for a consumer that has stopped reading; the feeds are blocked")
        if output.undelivered_count:
            self._report_problem(
                "undelivered",
                f"a consumer disconnected with unread messages, and up to {output.undelivered_count} are lost; "
                "find them by the gap in `seq`, and resend those chips",
            )
        if self._input_blocked_s:
            self._exclude_from_silence(self._input_blocked_s, now)
            self._input_blocked_s = 0.0
        output.send_checkpoints()
        super()._tick()

    def _shut_down(self) -> None:
        """Serve every queued chip, with no timeout while a consumer is connected, and flush the output."""
        output = self.output
        while self.queued_chip_count and output.has_consumer:
            self.worker.serve_batch()
        # Chips that are still in the sockets get a `late` decision, so that the counts show an unfinished job.
        super()._read_round_robin(list(self.inputs), self.clock())
        super()._shut_down()
        output.finish()

    def _report_problem(self, key: str, problem: str) -> None:
        if self.problems.get(key) != problem:
            self.problems[key] = problem
            log.warning("%s", problem)
