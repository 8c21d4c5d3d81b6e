"""The journal: its limits, its receivers, its default directory, and recovery from damage."""

import random
import re
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chipnode import ChipnodeError
from chipnode.alerts.events import Event
from chipnode.alerts.journal.directory import choose_default_directory, get_named_directory
from chipnode.alerts.journal.journal import EventJournal
from chipnode.alerts.journal.records import Backlog
from chipnode.alerts.journal.registration import parse_reassignments
from chipnode.alerts.journal.store import JournalLockedError
from tests.chipnode.alerts.helpers import THUMBNAIL, make_events

RELEASED_DIRECTORY = Path(__file__).parents[2] / "stored/release-0.2.0/alerts"
RELEASED_ORIGIN = "http://127.0.0.1:34891"
PAGE_BYTES = 4096


def open_journal(directory, receiver_ids, **options):
    """Open a journal whose receivers share one name, as the webhooks of one host do."""
    return closing(EventJournal(directory, dict.fromkeys(receiver_ids, RELEASED_ORIGIN), **options))


def take_events(journal, receiver_id):
    """Remove and return the receiver's pending events, and its reported losses by reason."""
    events = []
    while pending_event := journal.wait_for_event(receiver_id, 0):
        events.append(pending_event[1])
        journal.mark_delivered(receiver_id, pending_event[0])
    losses = {}
    while notice := journal.get_notice(receiver_id):
        losses[notice.reason] = notice.count
        journal.mark_reported(receiver_id)
    return events, losses


def find_stranded_ids(caplog):
    return re.findall(r"--reassign-backlog (\w+) to", caplog.text)


@given(st.sets(st.integers(1, 20)), st.sets(st.integers(1, 20)), st.lists(st.integers(0, 21)))
def test_backlog_matches_set(first_numbers, second_numbers, removed_numbers):
    backlog = Backlog()
    for number in sorted(first_numbers):
        backlog.append(number)
    backlog.merge(Backlog([(number, number + 1) for number in sorted(second_numbers)]))
    expected = first_numbers | second_numbers
    for number in removed_numbers:
        assert (number in backlog) == backlog.discard(number) == (number in expected)
        expected.discard(number)
        assert backlog.find_next(number) == min((other for other in expected if other > number), default=None)
    assert (list(backlog), len(backlog)) == (sorted(expected), len(expected))


def test_journal_is_locked_to_one_process(tmp_path):
    with open_journal(tmp_path, "a"), pytest.raises(JournalLockedError, match=re.escape(str(tmp_path))):
        EventJournal(tmp_path, {})


def test_backlog_stays_with_its_receiver(tmp_path, caplog):
    with open_journal(tmp_path, "ab") as journal:
        journal.append(make_events(3))
        take_events(journal, "b")
    with open_journal(tmp_path, "cba") as journal:
        assert [journal.get_progress(receiver_id).pending_count for receiver_id in "abc"] == [3, 0, 0]
    assert not caplog.text
    with open_journal(tmp_path, "bd") as journal:
        journal.append(make_events(1, 3))
        assert take_events(journal, "b") == (make_events(1, 3), {})
        assert take_events(journal, "d") == (make_events(1, 3), {"stranded": 3})
    assert find_stranded_ids(caplog) == ["a"]
    with open_journal(tmp_path, "a") as journal:
        assert take_events(journal, "a") == (make_events(3), {})


def test_reassigned_backlog_is_delivered_once(tmp_path):
    with open_journal(tmp_path, "a") as journal:
        journal.append(make_events(2))
    with open_journal(tmp_path, "b") as journal:
        journal.append(make_events(1, 2))
        take_events(journal, "b")
        journal.append(make_events(1, 3))
    for expected_events in [*make_events(2), *make_events(1, 3)], []:
        with open_journal(tmp_path, "b", reassignments={"a": "b"}) as journal:
            assert take_events(journal, "b") == (expected_events, {})


def test_parse_reassignments_requires_unambiguous_receiver():
    stranded_id, first_id, second_id, unknown_id = (digit * 8 for digit in "abcd")
    remote_ids = [first_id, second_id]
    assert parse_reassignments([stranded_id], [first_id]) == {stranded_id: first_id}
    assert parse_reassignments([f"{stranded_id}={second_id}"], remote_ids) == {stranded_id: second_id}
    for value in stranded_id, f"{stranded_id}={unknown_id}", f"{first_id}={second_id}", "http://127.0.0.1/secret":
        with pytest.raises(ChipnodeError, match="--reassign-backlog") as error:
            parse_reassignments([value], remote_ids)
        assert "secret" not in str(error.value)


def test_default_directory_follows_receivers(caplog):
    def open_default_journal(receiver_ids, **options):
        names_by_id = {receiver_id: f"http://{receiver_id}" for receiver_id in receiver_ids}
        with choose_default_directory(names_by_id, options.get("reassignments", {})) as directory:
            return closing(EventJournal(directory, names_by_id, **options))

    with open_default_journal("a") as journal, open_default_journal("z") as concurrent_journal:
        journal.append(make_events(2))
        assert concurrent_journal.directory != journal.directory
    with open_default_journal("ba") as journal:
        assert journal.get_progress("a").pending_count == 2
    assert not caplog.text
    with open_default_journal("c") as journal:
        assert take_events(journal, "c") == ([], {})
    assert find_stranded_ids(caplog) == ["a"]
    with open_default_journal("c", reassignments={"a": "c"}):
        pass
    with open_default_journal("c") as journal:
        assert take_events(journal, "c") == (make_events(2), {})


def test_history_keeps_open_objects_and_outages(tmp_path, monkeypatch):
    monkeypatch.setattr("chipnode.alerts.journal.journal._MIN_RETAINED_EVENTS", 4)
    open_events = [*make_events(1), Event(id="outage", event="offline", time_ns=0, sensors=["gate"])]
    with open_journal(tmp_path, "a", max_pending_events=4) as journal:
        journal.append([*open_events, *make_events(10, 1), *make_events(10, 1, event="end")])
    with open_journal(tmp_path, "a", max_pending_events=4) as journal:
        assert journal.read_events() == [*open_events, *make_events(4, 7, event="end", picture=None)]
        journal.append([*make_events(1, event="end"), Event(id="", event="online", time_ns=0, sensors=["gate"])])
        assert [event.event for event in journal.read_events()] == ["end", "end", "end", "online"]


@pytest.mark.parametrize("clock_step_s", [-86_400, -60, 0])
def test_journal_age_is_never_underestimated(tmp_path, monkeypatch, clock_step_s):
    EventJournal(tmp_path, {}).close()
    wall_time = time.time() + 100 + clock_step_s
    monotonic_time = time.monotonic() + 100
    with open_journal(tmp_path, "") as journal, monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: wall_time)
        patch.setattr(time, "monotonic", lambda: monotonic_time)
        age_s = journal.get_age_s()
    assert age_s >= 100
    assert clock_step_s or age_s < 200


def test_overflow_keeps_count_of_upstream_drop():
    with open_journal(None, "a", max_pending_events=1) as journal:
        journal.append([Event(id="", event="dropped", time_ns=0, reason="upstream", count=500), *make_events(3)])
        assert journal.get_notice("a") == journal.get_notice("a")
        assert take_events(journal, "a") == (make_events(1, 2), {"upstream": 500, "overflow": 2})


def test_size_limit_drops_images_before_events(tmp_path, caplog):
    with open_journal(tmp_path, "a", max_bytes=1e6) as journal:
        journal.append(make_events(40, snapshot=bytes(150_000)))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.2e6
    assert "--max-state-mb 1" in caplog.text
    with open_journal(tmp_path, "a", max_bytes=1e6) as journal:
        events, losses = take_events(journal, "a")
        assert ([event.picture for event in events], losses) == ([THUMBNAIL] * 40, {})
        assert [bool(event.snapshot) for event in events] == [False] * 34 + [True] * 6

        journal.append(make_events(500, event="end", label="x" * 3000))
        events, losses = take_events(journal, "a")
    assert (len(events) + losses["overflow"], events[-1].id, events[0].picture) == (500, "499", None)


def write_backlog(directory):
    """Write a journal in which the receiver `a` has taken 5 events, and return the 25 pending ones."""
    events = make_events(30, event="end")
    with open_journal(directory, "a") as journal:
        journal.add_sensors([("node", "gate")])
        journal.append(events[:5])
        take_events(journal, "a")
        journal.append(events[5:])
    return events[5:]


def assert_loss_is_reported(journal, pending_events):
    """Check that each pending event is intact or reported, and that the journal still works. Return the losses."""
    journal.append(make_events(1, 100))
    (*events, new_event), losses = take_events(journal, "a")
    assert [new_event] == make_events(1, 100)
    for event in events:
        event.picture = event.picture or THUMBNAIL
    assert events == [event for event in pending_events if event in events]
    if losses != {"journal_damaged": None}:
        assert len(events) + losses.get("journal_damaged", 0) == len(pending_events)
    return losses


def test_journal_recovers_from_any_damaged_page(tmp_path, caplog):
    pending_events = write_backlog(tmp_path / "intact")
    content = (tmp_path / "intact/alerts.sqlite").read_bytes()
    losses_by_page = []
    for offset in range(0, len(content), PAGE_BYTES):
        caplog.clear()
        damaged_content = content[:offset] + b"\xa5" * PAGE_BYTES + content[offset + PAGE_BYTES :]
        (tmp_path / "alerts.sqlite").write_bytes(damaged_content)
        with open_journal(tmp_path, "a") as journal:
            losses_by_page.append(assert_loss_is_reported(journal, pending_events))
        assert (tmp_path / "alerts.sqlite.damaged").read_bytes() == damaged_content
        assert "alerts.sqlite.damaged" in caplog.text
    # Only the first page, which has the schema, makes the count unknown.
    assert losses_by_page[0] == {"journal_damaged": None} not in losses_by_page[1:]
    assert any(0 < losses.get("journal_damaged", 0) < 25 for losses in losses_by_page[1:])


def test_journal_recovers_from_damaged_byte(tmp_path):
    pending_events = write_backlog(tmp_path / "intact")
    content = (tmp_path / "intact/alerts.sqlite").read_bytes()
    used_offsets = [offset for offset, value in enumerate(content) if value]
    for offset in [16, 18, 19, 47, content.index(b"INTEGER PRIMARY"), *random.Random(0).sample(used_offsets, 15)]:
        damaged_content = bytearray(content)
        damaged_content[offset] ^= 0xFF
        (tmp_path / "alerts.sqlite").write_bytes(damaged_content)
        with open_journal(tmp_path, "a") as journal:
            assert_loss_is_reported(journal, pending_events)


def test_journal_recovers_from_damage_while_open(tmp_path):
    pending_events = write_backlog(tmp_path)
    with open_journal(tmp_path, "a") as journal:
        journal._store.execute("UPDATE event_records SET data = zeroblob(9) WHERE number = 10")
        assert assert_loss_is_reported(journal, pending_events) == {"journal_damaged": 1}
        assert journal.sensors == {("node", "gate")}
        with pytest.raises(JournalLockedError):
            EventJournal(tmp_path, {})


def test_migration_preserves_released_default_journal(caplog):
    released_directory = shutil.copytree(RELEASED_DIRECTORY, get_named_directory([RELEASED_ORIGIN]))
    names_by_id = {"a": RELEASED_ORIGIN, "added": "mqtt://127.0.0.1/chipnode"}
    with choose_default_directory(names_by_id, ()) as directory:
        EventJournal(directory, names_by_id).close()
    with open_journal(released_directory, "a") as journal:
        assert journal.sensors == {("tcp://127.0.0.1:43931", "north")}
        history_ids = [event.id for event in journal.read_events()]
        events, losses = take_events(journal, "a")
    assert (len(history_ids), [event.id for event in events], losses) == (7, history_ids[1:], {})
    assert all(event.picture.startswith(b"\x89PNG") for event in events)
    assert not caplog.text
    assert [path.name for path in released_directory.iterdir()] == ["alerts.sqlite"]


@pytest.mark.parametrize(("second_offset", "expected_count"), [(1, 6), (4, 0)])
def test_migration_strands_ambiguous_backlogs(tmp_path, caplog, second_offset, expected_count):
    directory = shutil.copytree(RELEASED_DIRECTORY, tmp_path / "state")
    with closing(sqlite3.connect(directory / "alerts.sqlite", autocommit=True)) as database:
        database.execute("INSERT INTO receivers VALUES (?, ?, 0, 0)", [f"{RELEASED_ORIGIN} #2", second_offset])
    with open_journal(directory, "ab") as journal:
        assert [journal.get_progress(receiver_id).pending_count for receiver_id in "ab"] == [expected_count] * 2
    assert len(find_stranded_ids(caplog)) == (0 if expected_count else 2)


def test_migration_recovers_from_any_damaged_page(tmp_path):
    content = (RELEASED_DIRECTORY / "alerts.sqlite").read_bytes()
    for offset in range(0, len(content), PAGE_BYTES):
        (tmp_path / "alerts.sqlite").write_bytes(content[:offset] + bytes(PAGE_BYTES) + content[offset + PAGE_BYTES :])
        with open_journal(tmp_path, "a") as journal:
            events, losses = take_events(journal, "a")
        assert losses == {"journal_damaged": None} or len(events) + losses.get("journal_damaged", 0) == 6
