"""The main loop of `chipnode alerts`, which converts node messages to events and stores them in the journal."""

import itertools
import logging
import time
from collections.abc import Sequence

from chipnode.alerts.delivery import DeliveryWorker
from chipnode.alerts.filters import ObjectFilter
from chipnode.alerts.generator import EventGenerator
from chipnode.alerts.journal.journal import DeliveryProgress, EventJournal
from chipnode.alerts.sink import AlertSink, AlertStatus
from chipnode.monitoring.outages import get_source_id
from chipnode.protocol.messages import HealthMessage, Message, StatusMessage
from chipnode.transport.subscriber import Subscriber
from chipnode.utils.child_process import report_to_parent
from chipnode.utils.interval_timer import IntervalTimer
from chipnode.utils.systemd import Watchdog

log = logging.getLogger(__name__)

_RECEIVE_TIMEOUT_S = 0.1
"""The timeout of each receive call. It bounds the delay before `stopping` takes effect."""
_MAX_BATCH_SIZE = 1000
"""The maximum number of messages whose events are stored in one transaction."""
_FINAL_READ_TIMEOUT_S = 1.0
"""How long messages are still read at shutdown, if they keep arriving."""
_DRAIN_TIMEOUT_S = 3.0
"""How long delivery continues at shutdown. Undelivered events stay in the journal for the next run."""
_OBJECT_SAVE_INTERVAL_S = 10.0
"""How often the active objects are saved. With a node's repeat interval, it must not exceed `OBJECT_TIMEOUT_S`."""


class AlertService:
    """The alerts service: it stores each event in the journal, and runs one delivery thread per sink.

    Args:
        subscriber: A subscriber to `EVENT_TOPICS` on `endpoints`.
        endpoints: The endpoints to monitor for outages.
        journal: The event queue, opened with the ids of `sinks`. `run` closes it.
        sinks: The destinations of the events.
        object_filter: The objects to alert on.
    """

    def __init__(
        self,
        subscriber: Subscriber,
        endpoints: Sequence[str],
        journal: EventJournal,
        sinks: Sequence[AlertSink],
        object_filter: ObjectFilter,
    ) -> None:
        self.stopping = False
        self._subscriber = subscriber
        self._journal = journal
        self._labels = object_filter.labels
        now = time.monotonic()
        # A node resends its recent tracks. Those that ended before the journal was created produce no events.
        first_run_time = now - journal.get_age_s()
        self._event_generator = EventGenerator(
            endpoints,
            now,
            object_filter=object_filter,
            previous_events=journal.read_events(),
            sensors=journal.sensors,
            state=journal.get_generator_state(),
            since=first_run_time,
        )
        self._workers = [DeliveryWorker(sink, journal) for sink in sinks]
        self._object_save_timer = IntervalTimer(_OBJECT_SAVE_INTERVAL_S)
        self._upstream_drop_count = 0
        self._connected_endpoints: set[str] = set()
        self._endpoints_without_classes = {*endpoints}
        """The endpoints from which no node has reported its classes yet."""
        self._classes_by_source: dict[str, list[str]] = {}

    def run(self, drain_s: float = 0.0) -> None:
        """Run until `stopping` is set, typically by a signal handler. Re-raise a delivery thread's fatal error.

        Args:
            drain_s: After that, pending events are retried until none has been delivered for this long.
        """
        initial_dropped_count = sum(progress.dropped_count for progress in self._get_progress())
        watchdog = Watchdog()
        self._update_worker_status()
        for worker in self._workers:
            worker.start()
        try:
            while not self.stopping:
                self._process_batch()
                watchdog.tick(time.monotonic())
            # A node that stopped first has sent its last track ends, which may still be in transit.
            deadline = time.monotonic() + _FINAL_READ_TIMEOUT_S + drain_s
            while self._process_batch() and time.monotonic() < deadline:
                watchdog.tick(time.monotonic())
            self._wait_for_delivery(drain_s, watchdog)
        finally:
            watchdog.close()
            self._drain_workers(initial_dropped_count)

    def _get_progress(self) -> list[DeliveryProgress]:
        return [self._journal.get_progress(worker.sink.id) for worker in self._workers]

    def _wait_for_delivery(self, timeout_s: float, watchdog: Watchdog) -> None:
        """Block until no event is pending, or the number of pending events has not changed for `timeout_s`."""
        previous_count = 0
        deadline = 0.0
        while pending_count := sum(progress.pending_count for progress in self._get_progress()):
            if pending_count != previous_count:
                previous_count = pending_count
                deadline = time.monotonic() + timeout_s
            if time.monotonic() >= deadline or any(worker.error for worker in self._workers):
                return
            watchdog.tick(time.monotonic())
            time.sleep(_RECEIVE_TIMEOUT_S)

    def _process_batch(self) -> int:
        """Convert the next messages to events, store those, and return the number of messages."""
        events = []
        message_count = 0
        while message_count < _MAX_BATCH_SIZE and (
            message := self._subscriber.receive(0 if message_count else _RECEIVE_TIMEOUT_S)
        ):
            endpoint = self._subscriber.endpoint
            self._check_node_message(message, endpoint)
            if isinstance(message, HealthMessage):
                self._journal.add_sensors((get_source_id(endpoint, message.node), name) for name in message.sensors)
            elif isinstance(message, StatusMessage):
                self._journal.add_sensors((source, name) for source, names in message.sensors.items() for name in names)
            events += self._event_generator.process_message(message, endpoint, time.monotonic())
            message_count += 1
        if message_count < _MAX_BATCH_SIZE:  # With messages still queued, timeouts would be spurious.
            events += self._event_generator.tick(time.monotonic())
        if events:
            self._journal.append(events)
            self._upstream_drop_count += sum(event.count or 1 for event in events if event.event == "dropped")
            self._update_worker_status()
        if self._object_save_timer.poll(time.monotonic()) and (objects := self._event_generator.active_objects):
            self._journal.update_open_objects(objects)
        self._journal.set_generator_state(self._event_generator.get_state())
        for worker in self._workers:
            if worker.error:
                raise worker.error
        return message_count

    def _update_worker_status(self) -> None:
        status = AlertStatus(
            [event.label for event in self._event_generator.active_objects], self._event_generator.outages
        )
        for worker in self._workers:
            worker.alert_status = status

    def _check_node_message(self, message: Message, endpoint: str) -> None:
        """Log each endpoint's first status, and check the classes in each health message."""
        if isinstance(message, StatusMessage) and endpoint not in self._connected_endpoints:
            self._connected_endpoints.add(endpoint)
            log.info("watching %s", endpoint)
            report_to_parent("node_connected", endpoint=endpoint)
        if isinstance(message, HealthMessage):
            self._check_classes(message.classes, get_source_id(endpoint, message.node), endpoint)

    def _check_classes(self, classes: list[str], source: str, endpoint: str) -> None:
        """Warn of each `--label` that no node has as a class, once all endpoints have reported and on each change."""
        if self._classes_by_source.get(source) == classes:
            return
        self._classes_by_source[source] = classes
        self._endpoints_without_classes.discard(endpoint)
        if not self._endpoints_without_classes:
            known_classes = sorted({*itertools.chain(*self._classes_by_source.values())})
            for label in sorted(self._labels - {*known_classes, None}, key=str):
                log.warning("--label %r matches no class; the nodes' classes are %s", label, known_classes)

    def _drain_workers(self, initial_dropped_count: int) -> None:
        deadline = time.monotonic() + _DRAIN_TIMEOUT_S
        for worker in self._workers:
            worker.stop_requested.set()
        for worker in self._workers:
            worker.join(max(deadline - time.monotonic(), 0))
            pending_count, dropped_count = self._journal.get_progress(worker.sink.id)
            if (pending_count or dropped_count) and not worker.error:
                log.warning(
                    "%d events are pending for %s, and %d were dropped", pending_count, worker.name, dropped_count
                )
        undelivered_count = sum(progress.pending_count + progress.dropped_count for progress in self._get_progress())
        report_to_parent("stopped", lost_count=undelivered_count - initial_dropped_count + self._upstream_drop_count)
        # A thread that is still blocked on its sink may write later. An unclosed journal loses no data.
        if not any(worker.is_alive() for worker in self._workers):
            self._journal.close()
