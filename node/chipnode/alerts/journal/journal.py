"""The journal: recent events, each receiver's backlog and the known sensors."""

import functools
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Concatenate, NamedTuple

from msgspec import msgpack

from chipnode.alerts.events import Event, GeneratorState
from chipnode.alerts.history.file import HistoryWriter
from chipnode.alerts.journal.directory import lock_journal_directory
from chipnode.alerts.journal.records import (
    JOURNAL_FILE_NAME,
    Receiver,
    read_event,
    read_header,
    write_event,
    write_header,
)
from chipnode.alerts.journal.recovery import open_store, rebuild_store
from chipnode.alerts.journal.registration import register_receivers
from chipnode.alerts.journal.store import JournalDamagedError, Table
from chipnode.monitoring.outages import MAX_SENSORS, SensorKey
from chipnode.utils.interval_timer import IntervalTimer

log = logging.getLogger(__name__)

DEFAULT_MAX_PENDING_EVENTS = 10_000
DEFAULT_MAX_MEGABYTES = 256
"""The default size limit. It holds 10,000 events with their thumbnails, and at least 1,000 snapshots."""
_MIN_RETAINED_EVENTS = 10_000
"""The number of events retained even after delivery, so that a restart recognizes the tracks that a node resends."""
_OVERFLOW_REASON = "overflow"
_IMAGE_TABLES = (Table.SNAPSHOTS, Table.THUMBNAILS)
"""In the order in which they are emptied when the journal is full."""
_LIMIT_LOG_INTERVAL_S = 600.0


class DeliveryProgress(NamedTuple):
    """One receiver's event counts."""

    pending_count: int
    dropped_count: int
    """The cumulative count of events that the journal will never deliver to the receiver."""


def _synchronize[**P, R](
    method: Callable[Concatenate[EventJournal, P], R],
) -> Callable[Concatenate[EventJournal, P], R]:
    """Run `method` under the journal's lock. If it finds damage, rebuild the file and run it again."""

    @functools.wraps(method)
    def run_method(journal: EventJournal, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with journal._condition:
            try:
                return method(journal, *args, **kwargs)
            except JournalDamagedError as error:
                journal._recover(error)
                return method(journal, *args, **kwargs)

    return run_method


class EventJournal:
    """A durable, bounded event queue with a backlog per receiver. It is thread-safe, and locked to one process.

    A damaged file is rebuilt from its readable records. Every method raises `ChipnodeError` if the file cannot be
    written, as on a full disk.

    Args:
        directory: The directory of `alerts.sqlite`, or `None` for an in-memory journal.
        names_by_id: The configured receivers. Any other stored receiver keeps its backlog, but gains no events.
        max_pending_events: The limit per receiver, above which its oldest pending events are dropped.
        max_bytes: The size above which the oldest snapshots are dropped, then thumbnails, and then events.
        reassignments: The id of the receiver that takes over each stranded backlog, by the backlog's id.
        max_history_bytes: The size limit of the history in `directory`, which gets a copy of each event. 0 disables it.

    Raises:
        JournalLockedError: Another process has the journal open.
    """

    def __init__(
        self,
        directory: Path | None,
        names_by_id: Mapping[str, str],
        max_pending_events: int = DEFAULT_MAX_PENDING_EVENTS,
        max_bytes: float = DEFAULT_MAX_MEGABYTES * 1e6,
        reassignments: Mapping[str, str] | None = None,
        max_history_bytes: float = 0,
    ) -> None:
        self.directory = directory
        self._names_by_id = names_by_id
        self._max_pending_events = max_pending_events
        self._max_bytes = max_bytes
        self._condition = threading.Condition()
        self._limit_log_timer = IntervalTimer(_LIMIT_LOG_INTERVAL_S)
        self._lock_descriptor = lock_journal_directory(directory) if directory else None
        self._store = open_store(directory / JOURNAL_FILE_NAME if directory else None)
        self._history = HistoryWriter(directory, max_history_bytes) if directory and max_history_bytes else None
        try:
            self._load_state(reassignments or {})
        except JournalDamagedError as error:
            self._recover(error, reassignments)

    def get_age_s(self) -> float:
        """Return the time since the journal's creation, or infinity if a reboot or a clock change hides it."""
        return self._header.get_age_s()

    @_synchronize
    def read_events(self) -> list[Event]:
        """Return the retained events, oldest first, whether delivered or not.

        They include the latest event of each object and outage that has not ended, however old. Only those have images.
        """
        return [
            read_event(self._store, number, with_images=number in self._open_numbers)
            for number in self._store.iter_numbers(Table.EVENTS)
        ]

    @_synchronize
    def append(self, events: Sequence[Event]) -> None:
        """Store `events` in one transaction, and add them to each configured receiver's backlog."""
        header = self._header
        with self._open_transaction():
            for event in events:
                header.last_number += 1
                write_event(self._store, header.last_number, event)
                for receiver_id in self._names_by_id:
                    header.receivers[receiver_id].backlog.append(header.last_number)
                self._update_open_events(header.last_number, event)
                self._enforce_limits()
        self._update_history()
        self._condition.notify_all()

    @_synchronize
    def update_open_objects(self, latest_events: Sequence[Event]) -> None:
        """Copy each object's track, sensors, time and box from `latest_events` to its latest stored event.

        The next run re-identifies the object by these. An event that is still pending is not changed.
        """
        with self._open_transaction(durable=False):
            for latest in latest_events:
                number = self._open_numbers_by_subject.get(("object", latest.object))
                if number and not self._is_pending(number):
                    event = read_event(self._store, number)
                    event.track = latest.track
                    event.sensors = latest.sensors
                    event.time_ns = latest.time_ns
                    event.box = latest.box
                    write_event(self._store, number, event)

    def get_generator_state(self) -> GeneratorState:
        """Return the state last passed to `set_generator_state`, in this run or an earlier one."""
        return self._header.generator_state

    @_synchronize
    def set_generator_state(self, state: GeneratorState) -> None:
        """Store `state` if it has changed. It is flushed only for a new source, whose restart must be detectable."""
        if state != self._header.generator_state:
            with self._open_transaction(durable=state.sources != self._header.generator_state.sources):
                self._header.generator_state = state

    @_synchronize
    def add_sensors(self, sensors: Iterable[SensorKey]) -> None:
        """Store those of `sensors` that are new, unless `MAX_SENSORS` are already stored."""
        if len(self.sensors) < MAX_SENSORS and (new_sensors := {*sensors} - self.sensors):
            with self._open_transaction():
                first_number = max(self._store.iter_numbers(Table.SENSORS), default=0) + 1
                for number, sensor in enumerate(new_sensors, first_number):
                    self._store.put(Table.SENSORS, number, msgpack.encode(sensor))
            self.sensors |= new_sensors

    @_synchronize
    def wait_for_event(self, receiver_id: str, timeout_s: float, after: int = 0) -> tuple[int, Event] | None:
        """Block until an event is pending. The event stays pending until `mark_delivered` or `mark_dropped` is called.

        Args:
            receiver_id: The receiver whose backlog is read.
            timeout_s: The maximum time to block.
            after: Only events with a greater number are considered.

        Returns:
            The oldest such event's number and the event, or `None` on timeout.
        """
        number = self._condition.wait_for(
            lambda: self._header.receivers[receiver_id].backlog.find_next(after), timeout_s
        )
        return (number, read_event(self._store, number, with_images=True)) if number else None

    @_synchronize
    def mark_delivered(self, receiver_id: str, number: int) -> None:
        """Remove the event `number` from the backlog of `receiver_id`."""
        receiver = self._header.receivers[receiver_id]
        # Within a backlog, a flush per event would limit the delivery rate. Without it, a power failure causes repeats.
        with self._open_transaction(durable=len(receiver.backlog) <= 1):
            if receiver.backlog.discard(number):
                self._delete_unused_records(number)
            elif overflow_count := receiver.unreported_counts.pop(_OVERFLOW_REASON, 0):
                # The event was counted as dropped during its delivery.
                receiver.dropped_count -= 1
                if overflow_count > 1:
                    receiver.record_loss(_OVERFLOW_REASON, overflow_count - 1)

    @_synchronize
    def mark_dropped(self, receiver_id: str, number: int, reason: str) -> None:
        """Remove the event `number` from the backlog of `receiver_id`, and queue a notice with `reason`."""
        with self._open_transaction():
            self._drop_event(self._header.receivers[receiver_id], number, reason)

    @_synchronize
    def get_notice(self, receiver_id: str) -> Event | None:
        """Return the next `dropped` event for `receiver_id`, or `None`. It is the same until `mark_reported`."""
        receiver = self._header.receivers[receiver_id]
        if not receiver.notice and receiver.unreported_counts:
            with self._open_transaction():
                reason = next(iter(receiver.unreported_counts))
                receiver.notice = Event(
                    id=f"{uuid.uuid4().hex}-dropped",
                    event="dropped",
                    time_ns=time.time_ns(),
                    reason=reason,
                    count=receiver.unreported_counts.pop(reason) or None,
                )
        return receiver.notice

    @_synchronize
    def mark_reported(self, receiver_id: str) -> None:
        """Record that `receiver_id` has accepted the result of `get_notice`."""
        with self._open_transaction():
            self._header.receivers[receiver_id].notice = None

    @_synchronize
    def get_progress(self, receiver_id: str) -> DeliveryProgress:
        """Return the pending and dropped event counts of `receiver_id`."""
        receiver = self._header.receivers[receiver_id]
        return DeliveryProgress(len(receiver.backlog), receiver.dropped_count)

    def close(self) -> None:
        """Close the file, and release the directory's lock."""
        self._store.close()
        if self._history:
            self._history.close()
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)

    def _load_state(self, reassignments: Mapping[str, str]) -> None:
        """Read the header, the sensors and the open events from the file, and register the receivers."""
        store = self._store
        self._header = read_header(store)
        self.sensors: set[SensorKey] = {
            msgpack.decode(data, type=SensorKey)
            for number in store.iter_numbers(Table.SENSORS)
            if (data := store.get(Table.SENSORS, number))
        }
        """The sensors of all runs, so that one that does not reappear after a power failure is reported."""
        self._open_numbers_by_subject: dict[tuple[str | None, ...], int] = {}
        """The number of the latest event of each object and outage that has not ended. These are never deleted."""
        self._open_numbers: set[int] = set()
        self._update_history()  # It precedes the deletion of delivered images, which a migrated journal still has.
        with self._open_transaction():
            self._header.opened_s = time.time()
            register_receivers(self._header, self._names_by_id, reassignments)
            for number in [*store.iter_numbers(Table.EVENTS)]:
                self._update_open_events(number, read_event(store, number))
                self._delete_unused_records(number)

    def _update_history(self) -> None:
        if self._history:
            self._history.copy_events(self._header.id, self._header.last_number, self._iter_events_after, self.sensors)

    def _iter_events_after(self, offset: int) -> Iterator[Event]:
        for number in self._store.iter_numbers(Table.EVENTS, after=offset):
            yield read_event(self._store, number, with_images=True)

    def _recover(self, damage: JournalDamagedError, reassignments: Mapping[str, str] | None = None) -> None:
        if not self.directory:
            raise damage
        self._store = rebuild_store(self._store, self.directory / JOURNAL_FILE_NAME, damage)
        self._load_state(reassignments or {})

    @contextmanager
    def _open_transaction(self, *, durable: bool = True) -> Iterator[None]:
        """Commit the block's writes together with the header."""
        with self._store.open_transaction(durable=durable):
            yield
            write_header(self._store, self._header)

    def _update_open_events(self, number: int, event: Event) -> None:
        if event.event == "dropped":
            return
        is_outage = event.event in ("offline", "online")
        subject = ("outage", event.source, *event.sensors) if is_outage else ("object", event.object)
        if (previous_number := self._open_numbers_by_subject.pop(subject, None)) is not None:
            self._open_numbers.remove(previous_number)
            self._delete_unused_records(previous_number)
        if event.event not in ("end", "online"):
            self._open_numbers_by_subject[subject] = number
            self._open_numbers.add(number)

    def _is_pending(self, number: int) -> bool:
        return any(number in receiver.backlog for receiver in self._header.receivers.values())

    def _delete_unused_records(self, number: int) -> None:
        """Delete the images of the event `number` unless it is open or pending; and also the event, if trimmed."""
        if number in self._open_numbers or self._is_pending(number):
            return
        for table in _IMAGE_TABLES:
            self._store.delete(table, number)
        if number <= self._header.trimmed_number:
            self._store.delete(Table.EVENTS, number)

    def _enforce_limits(self) -> None:
        header = self._header
        for receiver in header.receivers.values():
            while len(receiver.backlog) > self._max_pending_events:
                self._drop_event(receiver, next(iter(receiver.backlog)), _OVERFLOW_REASON)
        while header.last_number - header.trimmed_number > max(self._max_pending_events, _MIN_RETAINED_EVENTS):
            self._trim_oldest_event()
        while self._store.get_used_bytes() > self._max_bytes and header.trimmed_number < header.last_number - 1:
            if self._limit_log_timer.poll(time.monotonic()):
                log.warning(
                    "the journal has reached --max-state-mb %g, so it drops the oldest images, and then events",
                    self._max_bytes / 1e6,
                )
            if not any(self._delete_oldest_record(table) for table in _IMAGE_TABLES):
                self._trim_oldest_event()

    def _delete_oldest_record(self, table: Table) -> bool:
        """Delete the first record of `table`. Return `False` if it is empty."""
        if (number := next(self._store.iter_numbers(table), None)) is not None:
            self._store.delete(table, number)
        return number is not None

    def _trim_oldest_event(self) -> None:
        self._header.trimmed_number += 1
        for receiver in self._header.receivers.values():
            is_dropped = self._drop_event(receiver, self._header.trimmed_number, _OVERFLOW_REASON)
            if is_dropped and not receiver.is_configured and not receiver.backlog:
                log.warning("newer events have displaced the stranded backlog of %s", receiver.name)
        self._delete_unused_records(self._header.trimmed_number)

    def _drop_event(self, receiver: Receiver, number: int, reason: str) -> bool:
        """Remove the event `number` from the backlog of `receiver` as a loss. Return `False` if it is not pending."""
        if not receiver.backlog.discard(number):
            return False
        receiver.dropped_count += 1
        event = read_event(self._store, number)
        if event.event == "dropped":  # The loss that it reports must still reach the receiver.
            receiver.record_loss(event.reason or reason, event.count or 0)
        else:
            receiver.record_loss(reason, 1)
        self._delete_unused_records(number)
        return True
