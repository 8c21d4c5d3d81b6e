"""The journal's stored records: the header, with each receiver's backlog, and events with their images."""

import math
import time
import uuid
from collections.abc import Iterator

from msgspec import UNSET, Struct, field, msgpack
from msgspec.structs import replace

from chipnode.alerts.events import Event, GeneratorState
from chipnode.alerts.journal.store import JournalDamagedError, RecordStore, Table

JOURNAL_FILE_NAME = "alerts.sqlite"
DAMAGED_REASON = "journal_damaged"
"""The `reason` of a `dropped` event for events that a damaged journal lost."""
_MAX_CLOCK_DIFFERENCE_S = 2.0
"""The wall clock counts as unchanged if it agrees with the monotonic clock to within this time."""


class Backlog(Struct, array_like=True):
    """A set of event numbers, stored as sorted, disjoint, half-open ranges."""

    ranges: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    def __iter__(self) -> Iterator[int]:
        for start, stop in self.ranges:
            yield from range(start, stop)

    def __contains__(self, number: int) -> bool:
        return self.find_next(number - 1) == number

    def find_next(self, after: int = 0) -> int | None:
        """Return the smallest number that is greater than `after`, or `None`."""
        return next((max(start, after + 1) for start, stop in self.ranges if stop > after + 1), None)

    def append(self, number: int) -> None:
        """Add `number`, which must exceed every number in the set."""
        start = self.ranges.pop()[0] if self.ranges and self.ranges[-1][1] == number else number
        self.ranges.append((start, number + 1))

    def merge(self, other: Backlog) -> None:
        """Add every number of `other`."""
        numbers = sorted({*self, *other})
        self.ranges = []
        for number in numbers:
            self.append(number)

    def discard(self, number: int) -> bool:
        """Remove `number`. Return `False` if it was not in the set."""
        for index, (start, stop) in enumerate(self.ranges):
            if start <= number < stop:
                parts = (start, number), (number + 1, stop)
                self.ranges[index : index + 1] = [part for part in parts if part[0] < part[1]]
                return True
        return False


class Receiver(Struct):
    """The delivery state of one destination."""

    name: str
    is_configured: bool = True
    """Whether the latest run had this receiver. If not, its backlog is stranded, and gains no events."""
    is_origin_only: bool = False
    """Whether it was migrated from release 0.2.0, which stored no more of a webhook's URL than `name`."""
    backlog: Backlog = field(default_factory=Backlog)
    dropped_count: int = 0
    """The cumulative count of events that the journal will never deliver to it."""
    unreported_counts: dict[str, int] = {}
    """The losses that no notice covers yet, by reason. A count of 0 means that the size of the loss is unknown."""
    notice: Event | None = None
    """The undelivered `dropped` event. It is stored, so that each retry has the same id and count."""

    def record_loss(self, reason: str, count: int) -> None:
        """Add `count` to the unreported losses for `reason`."""
        self.unreported_counts[reason] = self.unreported_counts.get(reason, 0) + count


class JournalHeader(Struct):
    """The journal's identity and its receivers. The defaults describe a new journal."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    created_s: float = field(default_factory=time.time)
    created_monotonic_s: float = field(default_factory=time.monotonic)
    opened_s: float = 0.0
    """The Unix time of the latest run's start."""
    last_number: int = 0
    trimmed_number: int = 0
    """Events up to this number are deleted, except those that open an object or an outage that has not ended."""
    receivers: dict[str, Receiver] = {}
    """The configured and stranded receivers, by id."""
    has_unknown_loss: bool = False
    """Whether this journal replaces a damaged one whose loss cannot be counted, and no receiver has been told."""
    generator_state: GeneratorState = field(default_factory=GeneratorState)

    def get_age_s(self) -> float:
        """Return the time since the journal's creation, or infinity if a reboot or a clock change hides it."""
        age_s = time.monotonic() - self.created_monotonic_s
        return age_s if abs(time.time() - self.created_s - age_s) < _MAX_CLOCK_DIFFERENCE_S else math.inf


def write_header(store: RecordStore, header: JournalHeader) -> None:
    """Write both copies of `header` to `store`."""
    data = msgpack.encode(header)
    store.put(Table.HEADER, 0, data)
    store.put(Table.HEADER_COPY, 0, data)


def read_header(store: RecordStore, table: Table = Table.HEADER) -> JournalHeader:
    """Read the header's copy in `table`. Raise `JournalDamagedError` if it is missing or damaged."""
    return msgpack.decode(_get_required_record(store, table, 0), type=JournalHeader)


def write_event(store: RecordStore, number: int, event: Event) -> None:
    """Write `event` under `number`. Its images are separate records, so that they can be deleted without it."""
    if isinstance(event.picture, bytes):
        store.put(Table.THUMBNAILS, number, event.picture)
    if isinstance(event.snapshot, bytes):
        store.put(Table.SNAPSHOTS, number, event.snapshot)
    store.put(Table.EVENTS, number, msgpack.encode(remove_images(event)))


def read_event(store: RecordStore, number: int, *, with_images: bool = False) -> Event:
    """Read the event `number`, and its remaining images if `with_images`.

    Raises:
        JournalDamagedError: The event is missing, or a record is damaged.
    """
    event = msgpack.decode(_get_required_record(store, Table.EVENTS, number), type=Event)
    if with_images:
        event.picture = store.get(Table.THUMBNAILS, number) or event.picture
        event.snapshot = store.get(Table.SNAPSHOTS, number) or event.snapshot
    return event


def remove_images(event: Event) -> Event:
    """Return `event` with `None` in place of each image that it has."""
    return replace(
        event,
        picture=UNSET if event.picture is UNSET else None,
        snapshot=UNSET if event.snapshot is UNSET else None,
    )


def _get_required_record(store: RecordStore, table: Table, number: int) -> bytes:
    if (data := store.get(table, number)) is None:
        raise JournalDamagedError(f"record {number} of {table} is missing")
    return data
