"""The node's event loop: read the inputs, reject expired requests, and serve one batch."""

import itertools
import math
import time
from collections.abc import Sequence

import zmq

from chipnode.monitoring.counters import NodeCounters
from chipnode.monitoring.drops import DropCounter
from chipnode.server.decision_publisher import DecisionPublisher
from chipnode.server.error_log import InternalErrorLog
from chipnode.server.request_receiver import RequestReceiver
from chipnode.server.router import ModelRouter
from chipnode.server.scheduling.cost_model import Clock
from chipnode.server.scheduling.queue import RequestQueue
from chipnode.server.workers import BackgroundWorker, InferenceWorker
from chipnode.transport.input_socket import InputSocket
from chipnode.transport.publisher_socket import PublisherSocket
from chipnode.utils.allocator import HeapTrimmer

TICK_INTERVAL_S = 0.2
"""The interval of periodic maintenance, and of `Observer.tick`."""
SHUTDOWN_GRACE_S = 1.0
"""How long a node continues to serve received chips after `Node.stopping` is set."""

_BUSY_WAIT_S = 0.0003
"""If the previous wait was shorter than this, busy-wait this long: waking from sleep doubles a chip's latency."""
_STALL_S = 2.0
"""A longer interval between two ticks means that the process was suspended, so its sensors could not be received."""
_POLL_TIMEOUT_S = 0.05
"""The timeout of an idle poll. A stall is detected as a poll that overruns, so a shorter stall can be missed."""
_BACKGROUND_POLL_TIMEOUT_S = 0.001
"""The poll timeout while the background worker has a job, whose completion does not wake the loop."""


class Node:
    """A server that classifies chips within a latency budget, and rejects as `late` those that it cannot.

    Args:
        name: The `node` field of the published messages.
        router: The bundles to serve.
        inputs: The sockets to read chips from.
        output: The socket to publish on.
        budget_ms: The default latency budget. It is `None` only for a `LosslessNode`.
        sensors: Sensor names or patterns. If there are any, chips from other sensors are ignored.
        clock: The clock for deadlines and latencies.
    """

    def __init__(
        self,
        name: str,
        router: ModelRouter,
        inputs: Sequence[InputSocket],
        output: PublisherSocket,
        budget_ms: float | None,
        sensors: Sequence[str] = (),
        clock: Clock = time.monotonic,
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.output = output
        self.budget_ms = budget_ms
        self.clock = clock
        self.budget_s = math.inf if budget_ms is None else budget_ms / 1000
        self.problems: dict[str, str] = {}
        """The status message's problem descriptions, keyed by the component that reports each."""
        self.counters = NodeCounters(gaps_are_losses=budget_ms is not None)
        self.drop_counter = DropCounter(name)
        self.end_cursor: tuple[str | None, int | None] = None, None
        """The status message's `run` and `ended_count`."""
        self.decision_publisher = DecisionPublisher(name, output, self.counters, InternalErrorLog(self.problems), clock)
        light_queue = self._make_queue()
        heavy_queue = self._make_queue()
        self.request_receiver = RequestReceiver(
            router, self.counters, self.decision_publisher, (light_queue, heavy_queue), self.budget_s, sensors
        )
        self.last_tick_at = clock()
        self.paused_s = 0.0
        """The total time for which backpressure has blocked queued chips. It does not count towards track expiry."""
        self.stopping = False
        """Set this to make `run` return. A signal handler may set it."""
        self.worker = InferenceWorker(light_queue, self.budget_s, self.decision_publisher, clock)
        self._background_worker = BackgroundWorker(heavy_queue, self.budget_s, self.decision_publisher, clock)
        self._poll_items = [
            (socket, int(zmq.POLLIN)) for socket in (output.socket, *(source.socket for source in inputs))
        ]
        self._has_unread_messages = False
        self._last_wait_s = math.inf
        self._heap_trimmer = HeapTrimmer()

    @property
    def queued_chip_count(self) -> int:
        """The number of chips that have been read and have no decision yet."""
        return (
            self.worker.queue.chip_count
            + self._background_worker.queue.chip_count
            + bool(self._background_worker.running_job)
        )

    def get_incomplete_tracks(self) -> set[str]:
        """Return the ids of the tracks that have a queued observation older than chips already served."""
        overtaken_at = self.worker.scheduler.overtaken_at
        if all(lane[0].arrival > overtaken_at for lane in self.worker.queue.lanes.values()):
            return set()
        return {str(request.message.track) for request in self.worker.queue if request.arrival <= overtaken_at}

    def get_earliest_arrivals(self) -> dict[str, float]:
        """Return, by sensor, the arrival time of its oldest chip that has no decision yet."""
        running_job = self._background_worker.running_job
        running_requests = running_job[0].requests if running_job else ()
        arrivals: dict[str, float] = {}
        for request in itertools.chain(self.worker.queue, self._background_worker.queue, running_requests):
            if request.arrival < arrivals.get(request.sensor.name, math.inf):
                arrivals[request.sensor.name] = request.arrival
        return arrivals

    def run(self) -> None:
        """Serve until `stopping` is set, publish a decision for every chip read, and close the observers."""
        try:
            while not self.stopping:
                self.step()
            deadline = self.clock() + SHUTDOWN_GRACE_S
            self.step(wait=False)
            while (self.queued_chip_count or self._has_unread_messages) and self.clock() < deadline:
                self.step(wait=bool(self._background_worker.running_job))
            self._shut_down()
        finally:
            for observer in self.decision_publisher.observers:
                observer.close()

    def step(self, wait: bool = True) -> None:
        """Run one loop iteration. If `wait` is true, an idle node first blocks briefly for input."""
        self._read_inputs(wait)
        if self.worker.queue.chip_count:
            self.worker.serve_batch()
        background_worker = self._background_worker
        if background_worker.running_job or background_worker.queue.chip_count:
            background_worker.serve_batch()
            running_job = background_worker.running_job
            background_worker.queue.set_running(running_job[0].requests if running_job else ())
        if self.clock() >= self.last_tick_at + TICK_INTERVAL_S:
            self._drain_inputs(self.inputs)
            self._tick()

    def _make_queue(self) -> RequestQueue:
        return RequestQueue.for_budget(self.budget_s)

    def _read_inputs(self, wait: bool) -> None:
        """Receive pending messages, for at most one time slice."""
        now = self.clock()
        ready_sockets = self._poll_sockets(0)
        for source in self.inputs:
            if source.socket not in ready_sockets:
                source.wait_estimator.mark_empty(now)
        was_idle = wait and not ready_sockets and not self.worker.queue.chip_count
        if was_idle:
            ready_sockets = self._wait_for_input(now)
        if self.output.socket in ready_sockets:
            self.output.read_subscriptions()
        sources = [source for source in self.inputs if source.socket in ready_sockets]
        if was_idle:
            # An idle node usually wakes for a single message, and trying to read a second would add latency.
            for source in sources:
                self.request_receiver.receive_message(source, self.clock())
            self._has_unread_messages = bool(sources)
        else:
            self._has_unread_messages = self._read_round_robin(sources, now + self.worker.scheduler.time_slice_s)

    def _read_round_robin(self, sources: list[InputSocket], deadline: float) -> bool:
        """Read `sources` round-robin until `deadline`. Return `True` if any may have unread messages."""
        receive_message = self.request_receiver.receive_message
        clock = self.clock
        while sources:
            now = clock()
            for source in sources:
                if not receive_message(source, now):
                    sources = [other for other in sources if other is not source]
            if now >= deadline:
                break
        self._drain_inputs(sources)
        return bool(sources)

    def _drain_inputs(self, sources: Sequence[InputSocket]) -> None:
        for source in sources:
            self.request_receiver.drain_input(source, self.clock)

    def _wait_for_input(self, started_at: float) -> dict[object, int]:
        """Block until a socket is readable or the poll times out, and return the readable sockets."""
        background_worker = self._background_worker
        if background_worker.running_job:
            timeout_s = _BACKGROUND_POLL_TIMEOUT_S
        else:
            timeout_s = 0 if background_worker.queue.chip_count else _POLL_TIMEOUT_S
        ready_sockets: dict[object, int] = {}
        while self._last_wait_s < _BUSY_WAIT_S and not ready_sockets and self.clock() < started_at + _BUSY_WAIT_S:
            ready_sockets = self._poll_sockets(0)
        ready_sockets = ready_sockets or self._poll_sockets(round(timeout_s * 1000))
        self._last_wait_s = self.clock() - started_at
        for source in self.inputs:
            source.wait_estimator.mark_empty_until(started_at + min(self._last_wait_s, timeout_s))
        return ready_sockets

    def _poll_sockets(self, timeout_ms: int) -> dict[object, int]:
        return dict(zmq.zmq_poll(self._poll_items, timeout_ms))

    def _tick(self) -> None:
        now = self.clock()
        if now - self.last_tick_at > _STALL_S:
            self._exclude_from_silence(now - self.last_tick_at, now)
        self.last_tick_at = now
        self.counters.tick(now)
        self._heap_trimmer.tick(now)
        for model in self.request_receiver.router.models:
            model.decay_costs(TICK_INTERVAL_S)
        for source in self.inputs:
            source.tick()
        for observer in self.decision_publisher.observers:
            try:
                observer.tick(now)
            except Exception as error:
                self.decision_publisher.error_log.log_error(error)

    def _exclude_from_silence(self, duration_s: float, now: float) -> None:
        """Do not count `duration_s`, during which the node read no input, towards any sensor's stale timeout."""
        for sensor in self.counters.sensors.values():
            sensor.last_received_at = min(sensor.last_received_at + duration_s, now)

    def _shut_down(self) -> None:
        self.worker.close()
        self._background_worker.close()
