"""The history of events that the journal writes for the console."""

import random
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import msgpack
import pytest

from chipnode.alerts.events import Event
from chipnode.alerts.history import queries
from chipnode.alerts.history.file import HISTORY_FILE_NAME, is_history_current, open_history
from chipnode.alerts.history.queries import EventQuery
from chipnode.alerts.history.store import UNKNOWN_LABEL, HistoryStore
from chipnode.alerts.journal.journal import EventJournal
from tests.chipnode.alerts.helpers import make_events

RELEASED_DIRECTORY = Path(__file__).parents[2] / "stored/release-0.2.0/alerts"


def open_journal(directory, max_history_bytes=1e6):
    return closing(EventJournal(directory, {}, max_history_bytes=max_history_bytes))


def read_rows(directory):
    with closing(open_history(directory)) as database:
        return queries.read_events(database, EventQuery(limit=1000))[::-1]


def read_ids(directory):
    return [int(row.record.event.id) for row in read_rows(directory)]


@pytest.fixture
def database():
    with closing(sqlite3.connect(":memory:")) as database:
        yield database


def test_history_has_every_event_and_image_of_released_journal(tmp_path):
    directory = shutil.copytree(RELEASED_DIRECTORY, tmp_path / "state?#")
    with closing(sqlite3.connect(directory / "alerts.sqlite")) as database:
        events = [msgpack.unpackb(data) for (data,) in database.execute("SELECT event FROM events")]
    with open_journal(directory), closing(open_history(directory)) as database:
        assert queries.count_events(database, EventQuery()) == len(events) == 7
        assert [queries.read_image(database, event["id"], "thumbnail") for event in events] == [
            event["picture"] for event in events
        ]


def test_history_is_bounded_in_bytes_and_keeps_newest_images(tmp_path):
    with open_journal(tmp_path) as journal:
        journal.append(make_events(550))
        for index in range(550, 600):
            journal.append(make_events(1, index, snapshot=bytes(100_000)))
    with open_journal(tmp_path):  # The journal still has the evicted events, which must not return.
        assert read_ids(tmp_path) == [*range(100, 600)]
    assert [row.image_kind for row in read_rows(tmp_path)[-20::5]] == [None, None, None, "snapshot"]
    assert (tmp_path / f"{HISTORY_FILE_NAME}-wal").stat().st_size < 5e6
    with closing(sqlite3.connect(tmp_path / HISTORY_FILE_NAME)) as database:
        database.execute("PRAGMA wal_checkpoint")
    assert (tmp_path / HISTORY_FILE_NAME).stat().st_size <= 1e6


def test_history_catches_up_after_failed_write(tmp_path, caplog):
    with open_journal(tmp_path) as journal:
        with closing(sqlite3.connect(tmp_path / HISTORY_FILE_NAME)) as other_writer:
            other_writer.execute("BEGIN IMMEDIATE")
            journal.append(make_events(2))
        assert (is_history_current(tmp_path), "cannot write" in caplog.text) == (False, True)
        with closing(open_history(tmp_path)) as suspended_reader:
            suspended_reader.executescript("BEGIN; SELECT * FROM events")
            journal.append(make_events(1, 2))
        assert (is_history_current(tmp_path), read_ids(tmp_path)) == (True, [0, 1, 2])


def test_damaged_history_is_rebuilt_from_journal(tmp_path, caplog):
    with open_journal(tmp_path) as journal:
        journal.append(make_events(3))
    for path in tmp_path.glob(f"{HISTORY_FILE_NAME}*"):
        path.write_bytes(b"\xa5" * 5000)
    with open_journal(tmp_path):
        assert (read_ids(tmp_path), "is damaged" in caplog.text) == ([0, 1, 2], True)


@pytest.mark.parametrize("filters", [{}, {"sensor": "gate"}, {"label": UNKNOWN_LABEL, "zone": "road"}])
def test_count_objects_matches_direct_count(database, filters):
    rng = random.Random(0)
    events = [
        Event(
            id=str(index),
            event="update",
            object=str(rng.randrange(60)),
            time_ns=(10**6 + 100 * index) * 10**9,
            label=rng.choice(["bird", "drone", None]),
            sensors=rng.sample(["gate", "yard", "mast"], 2),
            zones=rng.choice([[], ["road"]]),
        )
        for index in range(200)
    ]
    HistoryStore(database, 1e6).add_events(events, ())
    matching_events = [
        event for event in events if {*filters.values()} <= {*event.sensors, *event.zones, event.label or UNKNOWN_LABEL}
    ]
    labels = {event.object: event.label or UNKNOWN_LABEL for event in matching_events}
    first_times_s = {event.object: event.time_ns // 10**9 for event in reversed(matching_events)}
    expected = Counter((time_s - (time_s + 1800) % 3600, labels[key]) for key, time_s in first_times_s.items())
    query = EventQuery(**filters, utc_offset_s=19_800)
    counts = queries.count_objects(database, query)
    assert {(hour, label): counts[hour][label] for hour in counts for label in counts[hour]} == expected
    assert queries.count_events(database, query) == len(matching_events)


@pytest.mark.parametrize(
    ("outage_source", "outage_sensors", "object_sensors", "is_hidden"),
    [
        ("north", [], ["gate"], True),
        ("north", ["gate"], ["gate"], True),
        ("north", ["gate"], ["gate", "yard"], False),
        ("south", [], ["gate"], False),
    ],
)
@pytest.mark.parametrize("object_source", ["north", "fuse"])
def test_end_has_outage_as_cause_only_if_it_hides_object(
    database, outage_source, outage_sensors, object_sensors, is_hidden, object_source
):
    outage_fields = {"source": outage_source, "sensors": outage_sensors, "reason": "silent"}
    end_fields = {"event": "end", "source": object_source, "sensors": object_sensors, "reason": "gone", "time_ns": 0}
    events = [
        Event(id="offline", event="offline", time_ns=5 * 10**9, **outage_fields),
        Event(id="during", **end_fields),
        Event(id="online", event="online", time_ns=6 * 10**9, **outage_fields),
        Event(id="after", **end_fields),
    ]
    HistoryStore(database, 1e6).add_events(events, {("north", "gate"), ("north", "yard"), ("south", "mast")})
    records = {row.record.event.id: row.record for row in queries.read_events(database, EventQuery())}
    assert (records["during"].cause, records["during"].time_s) == ((events[0], 5) if is_hidden else (None, 0))
    assert records["after"].cause is None
