"""Decision publication: every decision is counted, published and passed to the observers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chipnode.monitoring.counters import NodeCounters
from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import DecisionMessage, encode_message
from chipnode.recognition.cascade import CascadeResults
from chipnode.recognition.decision import Outcome
from chipnode.recognition.recognizer import Recognizer
from chipnode.server.error_log import InternalErrorLog
from chipnode.server.scheduling.cost_model import Clock
from chipnode.server.scheduling.queue import Request
from chipnode.transport.publisher_socket import PublisherSocket


class DecisionBatch(NamedTuple):
    """A batch of published decisions. `decisions` has one entry per chip of `requests`, in order."""

    requests: Sequence[Request]
    decisions: Sequence[DecisionMessage]
    now: float
    """The time of publication, in seconds on the node's clock."""
    recognizer: Recognizer | None = None
    results: CascadeResults | None = None
    """`None`, like `recognizer`, if the chips were rejected without a cascade result."""

    def iter_by_request(self) -> Iterator[tuple[Request, Sequence[DecisionMessage]]]:
        """Yield each request with the decisions for its chips."""
        row = 0
        for request in self.requests:
            yield request, self.decisions[row : (row := row + request.chip_count)]


class Observer:
    """A plug-in that receives a node's decisions. It runs in the node's loop, so it must never block."""

    def on_decisions(self, batch: DecisionBatch) -> None:
        """Handle the decisions in `batch`. Each chip is passed exactly once.

        Do not retain `batch`: it keeps the pixels of all its chips in memory.
        """

    def on_heartbeat(self, heartbeat: ChipMessage, now: float) -> None:
        """Handle a validated `heartbeat` that arrived at `now`. Earlier chips of its sensor may still be queued."""

    def tick(self, now: float) -> None:
        """Do periodic work. The node calls this several times a second, with its clock's time in `now`."""

    def close(self) -> None:
        """Release resources. The node calls this after it has published its last decision."""


class DecisionPublisher:
    """The last stage for every chip: it fills in the decision's metadata, counts it and publishes it.

    Args:
        node_name: The `node` field of the decisions.
        output: The socket to publish on.
        counters: The node's counters, updated for each decision.
        error_log: Receives the exceptions that observers raise.
        clock: The clock on which `latency_ms` is measured.
    """

    def __init__(
        self, node_name: str, output: PublisherSocket, counters: NodeCounters, error_log: InternalErrorLog, clock: Clock
    ) -> None:
        self.observers: list[Observer] = []
        self.error_log = error_log
        self._node_name = node_name
        self._output = output
        self._counters = counters
        self._clock = clock

    def publish_rejections(
        self, requests: Sequence[Request], outcome: Outcome, reason: str, detail: str | None = None
    ) -> None:
        """Publish a decision without a cascade result for every chip in `requests`.

        Args:
            requests: The rejected requests.
            outcome: `late` or `invalid`.
            reason: The machine-readable cause, such as `overload`.
            detail: A human-readable description of the cause.
        """
        chip_count = sum([request.chip_count for request in requests])
        decisions = [DecisionMessage(outcome, reason=reason, detail=detail) for _ in range(chip_count)]
        self._publish_batch(DecisionBatch(requests, decisions, self._clock()))

    def publish_results(self, requests: Sequence[Request], recognizer: Recognizer, results: CascadeResults) -> None:
        """Publish the cascade's decision for every chip in `requests`.

        Args:
            requests: The requests of one batch, in the row order of `results`.
            recognizer: The recognizer that produced `results`.
            results: The cascade's output, with one row per chip.
        """
        tracked_rows: list[int] = []
        row = 0
        for request in requests:
            if request.message.track is not None:
                tracked_rows += range(row, row + request.chip_count)
            row += request.chip_count
        decisions = recognizer.build_decisions(results, DecisionMessage, tracked_rows)
        batch = DecisionBatch(requests, decisions, self._clock(), recognizer, results)
        for request, request_decisions in batch.iter_by_request() if tracked_rows else ():
            if motion := request.message.motion:
                for decision in request_decisions:
                    recognizer.add_motion_evidence(decision, motion)
        self._publish_batch(batch)
        exit_counts = self._counters.exits[recognizer.bundle.id]
        for decision in decisions:
            exit_counts[decision.level] += 1

    def notify_heartbeat(self, heartbeat: ChipMessage, now: float) -> None:
        """Pass a validated `heartbeat` that arrived at `now` to the observers."""
        for observer in self.observers:
            try:
                observer.on_heartbeat(heartbeat, now)
            except Exception as error:
                self.error_log.log_error(error)

    def _publish_batch(self, batch: DecisionBatch) -> None:
        requests, all_decisions, now, recognizer, _ = batch
        node_name = self._node_name
        counters = self._counters
        model_id = recognizer.bundle.id if recognizer else None
        topics: list[bytes] = []
        latencies_ms: list[float] = []
        row = 0
        # This loop is most of the cost of a late chip, so it makes as few calls as possible.
        for request in requests:
            sensor = request.sensor
            latency_ms = (now - request.arrival) * 1000
            decisions = all_decisions[row : (row := row + request.chip_count)]
            request.message.copy_keys_to(decisions, node_name)
            for decision in decisions:
                decision.decision_seq = sensor.decision_seq
                decision.latency_ms = latency_ms
                decision.model = model_id
                topics.append(sensor.topic)
                latencies_ms.append(latency_ms)
                sensor.decision_seq += 1
                sensor.counts[decision.outcome] += 1
        if reasons := [decision.reason for decision in all_decisions if decision.reason]:
            counters.reasons.update(reasons)
        counters.add_latencies(latencies_ms)
        # Encoding first keeps the sends back to back, so that ZeroMQ's I/O thread is woken less often.
        payloads = [*map(encode_message, all_decisions)]
        self._output.publish(zip(topics, payloads, strict=True))
        for observer in self.observers:
            try:
                observer.on_decisions(batch)
            except Exception as error:
                self.error_log.log_error(error)
