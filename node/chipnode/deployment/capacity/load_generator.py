"""Load generation against a node in a child process, with throughput and latency measurement."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from msgspec import Struct, field

from chipnode.imaging.arrays import ImageArray
from chipnode.protocol.messages import DecisionMessage
from chipnode.tracking.fusion import DEADLINE_REASONS
from chipnode.transport.publisher import Publisher
from chipnode.transport.subscriber import Subscriber
from chipnode.utils.child_process import ChildNode
from chipnode.utils.errors import ChipnodeError

_WINDOW_CHIPS = 128
"""The maximum number of chips in flight during a throughput measurement: enough to saturate a node, not overload it."""
_WINDOW_BYTES = 32 << 20
"""The maximum total size of those chips. At least two are in flight, whatever their size."""
_MAX_IN_FLIGHT_CHIPS = 4096
"""A latency measurement stops sending at this many chips in flight, so that its subscriber drops no decisions."""
_DECISION_TIMEOUT_S = 60.0
"""The timeout for a decision, after which the node is considered unresponsive."""


class ThroughputResult(Struct):
    """The throughput of a node that is saturated and has no deadline."""

    chips_per_s: float
    exit_fractions: dict[int, float] = field(name="exits")
    """The fraction of chips that exited at each level."""
    generator_utilization: float = field(name="feed_busy")
    """The load generator's CPU time over the elapsed time. Near 1, the generator was the bottleneck, not the node."""


class LatencyResult(Struct):
    """The latency at a constant rate, from each chip's scheduled send time until its decision is received."""

    chips_per_s: float
    chip_count: int = field(name="chips")
    p50_ms: float
    p99_ms: float
    deadline_miss_rate: float = field(name="out_of_time")
    """The fraction of chips that were late, or whose budget expired between levels."""


class LoadGenerator:
    """A client that sends chips to one node, one per message, and times the decisions.

    Args:
        publisher: A publisher connected to the node's input.
        subscriber: A subscriber connected to the node's output.
        chips: The chips to send, which are repeated as needed.
    """

    def __init__(self, publisher: Publisher, subscriber: Subscriber, chips: Sequence[ImageArray]) -> None:
        self._publisher = publisher
        self._subscriber = subscriber
        self._chips = itertools.cycle(chips)
        chips_within_byte_limit = _WINDOW_BYTES * len(chips) // sum(chip.nbytes for chip in chips)
        self._window_size = min(max(chips_within_byte_limit, 2), _WINDOW_CHIPS)

    def measure_throughput(self, seconds: float) -> ThroughputResult:
        """Measure throughput in a closed loop, sending one chip for each decision received.

        Args:
            seconds: The duration of sending. The chips still in flight are then awaited and counted.

        Raises:
            ChipnodeError: The node timed out, or reported a chip as invalid.
        """
        exit_counts: Counter[int] = Counter()
        started_at = time.monotonic()
        start_cpu_s = time.thread_time()
        in_flight_count = 0
        while (is_sending := time.monotonic() < started_at + seconds or not exit_counts) or in_flight_count:
            if is_sending and in_flight_count < self._window_size:
                self._publisher.send(next(self._chips))
                in_flight_count += 1
            else:
                exit_counts[self._wait_for_decision().level] += 1
                in_flight_count -= 1
        elapsed_s = time.monotonic() - started_at
        chip_count = exit_counts.total()
        exit_fractions = {level: count / chip_count for level, count in sorted(exit_counts.items())}
        return ThroughputResult(chip_count / elapsed_s, exit_fractions, (time.thread_time() - start_cpu_s) / elapsed_s)

    def measure_latency(self, rate: float, seconds: float) -> LatencyResult:
        """Measure latency in an open loop, sending on a fixed schedule as a sensor does.

        Args:
            rate: The send rate in chips per second.
            seconds: The duration of the schedule. At least one chip is sent.

        Raises:
            ChipnodeError: The node timed out, or reported a chip as invalid.
        """
        chip_count = max(round(rate * seconds), 1)
        started_at = time.monotonic()
        schedule = deque(started_at + index / rate for index in range(chip_count))
        scheduled_at_by_seq: dict[int | None, float] = {}
        latencies_ms = []
        deadline_miss_count = 0
        while schedule or scheduled_at_by_seq:
            can_send = schedule and len(scheduled_at_by_seq) < _MAX_IN_FLIGHT_CHIPS
            timeout_s = schedule[0] - time.monotonic() if can_send else _DECISION_TIMEOUT_S
            if timeout_s <= 0:
                scheduled_at_by_seq[self._publisher.send(next(self._chips))] = schedule.popleft()
            elif not scheduled_at_by_seq:
                time.sleep(timeout_s)
            elif decision := self._receive_decision(timeout_s) if can_send else self._wait_for_decision():
                latencies_ms.append((time.monotonic() - scheduled_at_by_seq.pop(decision.seq)) * 1000)
                deadline_miss_count += decision.reason in DEADLINE_REASONS
        p50_ms, p99_ms = np.percentile(latencies_ms, (50, 99)).tolist()
        return LatencyResult(rate, chip_count, p50_ms, p99_ms, deadline_miss_count / chip_count)

    def _wait_for_decision(self) -> DecisionMessage:
        if not (decision := self._receive_decision(_DECISION_TIMEOUT_S)):
            raise ChipnodeError(
                f"the node sent no decision for {_DECISION_TIMEOUT_S:g} s; check the host's free memory"
            )
        return decision

    def _receive_decision(self, timeout_s: float) -> DecisionMessage | None:
        decision = self._subscriber.receive(timeout_s)
        if not isinstance(decision, DecisionMessage):
            return None
        if decision.outcome == "invalid":
            raise ChipnodeError(f"the node reported an invalid chip: {decision.detail}; pass other chips as DATA")
        return decision


@contextmanager
def start_node_with_load(
    arguments: Sequence[str], budget_ms: float, chips: Sequence[ImageArray]
) -> Iterator[LoadGenerator]:
    """Run `chipnode serve` on free loopback ports for the duration of the context.

    Args:
        arguments: The bundle path and any other arguments of `chipnode serve`.
        budget_ms: The node's `--budget-ms`.
        chips: The chips to send.

    Yields:
        A load generator connected to the node.

    Raises:
        ChipnodeError: The node did not start.
    """
    with (
        ChildNode(*arguments, "--budget-ms", budget_ms) as node,
        Publisher(node.listen, "bench") as publisher,
        Subscriber(node.publish) as subscriber,
    ):
        yield LoadGenerator(publisher, subscriber.wait_for_nodes(_DECISION_TIMEOUT_S), chips)
