"""Ordered, at-least-once delivery of the journal's events to one sink."""

import logging
import threading
import time

from msgspec.structs import replace

from chipnode.alerts.events import Event
from chipnode.alerts.journal.journal import EventJournal
from chipnode.alerts.sink import AlertSink, AlertStatus, DeliveryError, RejectedError
from chipnode.alerts.warning_limiter import WarningLimiter
from chipnode.utils.interval_timer import IntervalTimer

log = logging.getLogger(__name__)

_EVENT_WAIT_TIMEOUT_S = 0.25
"""The timeout of each wait for an event. The sink's connection and status are refreshed between waits."""
_MIN_RETRY_DELAY_S = 0.25
"""The retry delay after the first failure. It doubles after each further failure, up to `_MAX_RETRY_DELAY_S`."""
_MAX_RETRY_DELAY_S = 5.0
_MAX_REJECTIONS = 5
"""The rejection count from which an event is also tried without images, and later events are tried before it."""


class DeliveryWorker(threading.Thread):
    """A thread that delivers events to one sink, so that a slow sink does not delay the others.

    A sink that rejects every event is down, and loses nothing. So a rejected event is dropped only if the sink accepts
    a later event, called the probe, and then rejects it once more.

    Args:
        sink: The destination. The thread closes it on a normal exit.
        journal: The event queue, in which `sink.id` must be registered.
    """

    def __init__(self, sink: AlertSink, journal: EventJournal) -> None:
        super().__init__(name=sink.name, daemon=True)
        self.sink = sink
        self.alert_status = AlertStatus()
        """The status to publish. The main thread updates it."""
        self.stop_requested = threading.Event()
        """Once this is set, the thread exits when no event is pending, or at the next delivery failure."""
        self.error: Exception | None = None
        """The exception that terminated the thread, such as a full disk or a closed pipe. Never a `DeliveryError`."""
        self._journal = journal
        self._current_number = 0
        self._rejection_count = 0
        """How often the event `_current_number` has been rejected."""
        self._last_probe_number = 0
        self._max_probe_number = 0
        self._has_size_limit = False
        """Whether the latest event with images was accepted only without them."""
        self._notice_retry_timer = IntervalTimer(_MAX_RETRY_DELAY_S)
        self._failure_limiter = WarningLimiter()
        self._warning_limiter = WarningLimiter()

    def run(self) -> None:
        """Deliver events until `stop_requested` is set. Store any fatal exception in `error`."""
        try:
            self._deliver_until_stopped()
            self.sink.close()
        except Exception as error:
            self.error = error

    def _deliver_until_stopped(self) -> None:
        retry_delay_s = _MIN_RETRY_DELAY_S
        is_failing = False
        while True:
            is_stopping = self.stop_requested.is_set()
            try:
                if not self._deliver_next_event(0 if is_stopping else _EVENT_WAIT_TIMEOUT_S) and is_stopping:
                    return
            except DeliveryError as error:
                is_failing = True
                self._log_failure(error)
                if is_stopping:
                    return
                if self.stop_requested.wait(max(retry_delay_s, error.retry_after_s)) and error.retry_after_s:
                    return
                retry_delay_s = min(2 * retry_delay_s, _MAX_RETRY_DELAY_S)
            else:
                if is_failing:
                    log.info("delivery to %s has resumed", self.name)
                    self._failure_limiter = WarningLimiter()
                retry_delay_s = _MIN_RETRY_DELAY_S
                is_failing = False

    def _deliver_next_event(self, timeout_s: float) -> bool:
        """Report any dropped events, then deliver or drop the oldest pending one. Return `False` if none is pending."""
        receiver_id = self.sink.id
        dropped_count = self._journal.get_progress(receiver_id).dropped_count
        self.sink.update_status(replace(self.alert_status, dropped_count=dropped_count))
        self._deliver_notices()
        if not (pending_event := self._journal.wait_for_event(receiver_id, timeout_s)):
            return False
        number, event = pending_event
        if number != self._current_number:
            self._current_number = number
            self._rejection_count = 0
        try:
            self._deliver_event(event)
        except RejectedError:
            self._rejection_count += 1
            if self._rejection_count < _MAX_REJECTIONS or not (probe_number := self._deliver_probe()):
                raise
            try:
                # If this succeeds, the sink was down until the probe, which stays pending to be repeated in order.
                self._deliver_event(event)
            except RejectedError as error:
                log.warning(
                    "dropped event %s, which %s rejects although it accepts others: %s", event.id, self.name, error
                )
                self._journal.mark_delivered(receiver_id, probe_number)
                self._journal.mark_dropped(receiver_id, number, "rejected")
                return True
        self._journal.mark_delivered(receiver_id, number)
        return True

    def _deliver_notices(self) -> None:
        """Deliver the journal's `dropped` events. A rejected one stays pending, without blocking other events."""
        while self._notice_retry_timer.is_due(time.monotonic()) and (notice := self._journal.get_notice(self.sink.id)):
            try:
                self.sink.deliver(notice)
            except RejectedError as error:
                self._notice_retry_timer.restart(time.monotonic())
                self._log_warning(f"cannot report dropped events to {self.name}: {error}")
            else:
                self._journal.mark_reported(self.sink.id)
                log.warning("%s events for %s were dropped (%s)", notice.count or "some", self.name, notice.reason)

    def _deliver_probe(self) -> int | None:
        """Try one event after the current one: the oldest untried, or else each in turn. Return it if accepted."""
        for after in self._max_probe_number, self._last_probe_number, 0:
            if probe := self._journal.wait_for_event(self.sink.id, 0, after=max(after, self._current_number)):
                self._last_probe_number, event = probe
                self._max_probe_number = max(self._max_probe_number, self._last_probe_number)
                try:
                    self._deliver_event(event)
                except RejectedError:
                    return None
                return self._last_probe_number
        return None

    def _deliver_event(self, event: Event) -> None:
        """Deliver `event`. If its size may be why it is rejected, retry without `snapshot`, and then `picture`."""
        image_keys = [key for key in ("snapshot", "picture") if getattr(event, key)]
        for index, key in enumerate(image_keys):
            try:
                self.sink.deliver(event)
            except RejectedError as error:
                is_size_suspected = self._has_size_limit or self._rejection_count >= _MAX_REJECTIONS - 1
                if not (is_size_suspected if error.is_too_large is None else error.is_too_large):
                    raise
                event = replace(event, **{key: None})
            else:
                self._record_omitted_images(image_keys[:index])
                return
        self.sink.deliver(event)
        if image_keys:
            self._record_omitted_images(image_keys)

    def _record_omitted_images(self, image_keys: list[str]) -> None:
        self._has_size_limit = bool(image_keys)
        if image_keys:
            self._log_warning(
                f"{self.name} accepts some events only without their {' and '.join(image_keys)}; raise its size limit"
            )

    def _log_warning(self, message: str) -> None:
        if self._warning_limiter.should_log(message):
            log.warning("%s", message)

    def _log_failure(self, error: DeliveryError) -> None:
        if self._failure_limiter.should_log(str(error)):
            progress = self._journal.get_progress(self.sink.id)
            log.warning("cannot deliver to %s: %s (%d events pending, %d dropped)", self.name, error, *progress)
