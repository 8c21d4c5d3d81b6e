import pytest

from chipnode.monitoring.streams import FeedStatus, StreamTable
from chipnode.protocol.chips import ChipMessage

TIMEOUT_S = 5


def send_heartbeat(table, stream, now, **keys):
    table.count_missing(stream, 0, 0, now)
    table.record_heartbeat(ChipMessage(1, "mast", stream=stream, last_seq=-1, **keys))


@pytest.mark.parametrize(
    ("lifetimes", "expected_reason"),
    [
        ([(0, 40), (0, 40)], None),
        ([(0, 10), (0, 40)], "silent"),
        ([(0, 40), (5, 10)], "silent"),
        ([(0, 10), (11, 40)], None),
        ([(0, 10), (0, 40), (25, 40)], None),
        ([(0, 10), (0, 10), (25, 40)], "silent"),
        ([(second, second + 1) for second in range(40)], None),
    ],
)
def test_update_status_reports_silent_feed_until_it_restarts(lifetimes, expected_reason):
    table = StreamTable()
    for now in range(40):
        for stream, (start_s, stop_s) in enumerate(lifetimes):
            if start_s <= now < stop_s:
                send_heartbeat(table, stream, now)
        status = table.update_status(now, TIMEOUT_S)
    assert status.offline_reason == expected_reason


def test_update_status_reports_dark_feed_beside_working_one():
    table = StreamTable()
    send_heartbeat(table, "dark", 0, offline_reason="black", model="old")
    send_heartbeat(table, "working", 1, model="new")
    assert table.update_status(1, TIMEOUT_S) == FeedStatus("black", False, {"old", "new"})
    send_heartbeat(table, "dark", 2)
    assert table.update_status(2, TIMEOUT_S).offline_reason is None


def test_update_status_is_finished_until_next_chip():
    table = StreamTable()
    send_heartbeat(table, "killed", 0)
    send_heartbeat(table, "job", 1, finished=True)
    assert table.update_status(10, TIMEOUT_S) == FeedStatus(finished=True)
    table.count_missing("job", 0, 1, 11)
    assert not table.update_status(11, TIMEOUT_S).finished


def test_record_heartbeat_sums_dropped_counts_of_streams():
    table = StreamTable()
    for stream, dropped_count in ("a", 3), ("b", 4), ("a", 3), ("a", 5), ("b", None), ("b", 4):
        send_heartbeat(table, stream, 0, dropped_count=dropped_count)
    assert table.dropped_count == 9
