import msgpack
import pytest

from chipnode.monitoring.counters import EVICTION_TIMEOUT_S, LATENCY_EDGES_MS, MAX_SENSORS, NodeCounters
from chipnode.monitoring.streams import MAX_STREAMS
from chipnode.protocol.chips import ChipMessage


def count_lost(*arrivals):
    """Return the `lost` count after `arrivals`, each `(stream, seq, chip_count[, first_seq])`.

    A `chip_count` of 0 is a heartbeat whose `last_seq` is `seq - 1`.
    """
    counters = NodeCounters()
    for stream, seq, chip_count, *first_seq in arrivals:
        fields = {"seq": seq, "shape": (chip_count, 1, 1), "data": b"x"} if chip_count else {"last_seq": seq - 1}
        counters.record_message(
            ChipMessage(1, "radar", stream=stream, first_seq=min(first_seq, default=None), **fields), 0
        )
    return msgpack.unpackb(msgpack.packb(counters.get_totals()))["lost"]


def interleave_streams(stream_count):
    """Return the arrivals of `stream_count` feeds of one sensor that each send a chip and a heartbeat, ten times."""
    return [
        (stream, seq + 1 - chip_count, chip_count)
        for seq in range(10)
        for stream in range(stream_count)
        for chip_count in (1, 0)
    ]


@pytest.mark.parametrize(
    ("arrivals", "expected"),
    [
        pytest.param([("a", 0, 3), ("a", 5, 1)], 2, id="a gap"),
        pytest.param([("a", 900, 1), ("a", 901, 1)], 0, id="joining late"),
        pytest.param([("a", 900, 1), ("b", 700, 1), ("b", 702, 1)], 1, id="joining two streams"),
        pytest.param([("a", 900, 0), ("b", 700, 0)], 0, id="joining two idle streams"),
        pytest.param([("a", 0, 1), ("a", 1, 0), ("b", 50_000, 1)], 0, id="joining a second stream later"),
        pytest.param([("a", 0, 1), ("a", 10, 0)], 9, id="trailing loss"),
        pytest.param([("a", 0, 1), ("a", 10, 0), ("a", 10, 0), ("a", 10, 1)], 9, id="a repeated heartbeat"),
        pytest.param([("a", 50, 1), ("b", 0, 1)], 0, id="a restart"),
        pytest.param([("a", 0, 1), ("a", 1, 0), ("b", 4, 1)], 4, id="a restart with initial loss"),
        pytest.param(interleave_streams(9), 0, id="nine feeds"),
        pytest.param(interleave_streams(MAX_STREAMS + 1), 0, id="more feeds than MAX_STREAMS"),
        pytest.param([("a", 0, 5), ("a", 2, 1), ("a", 5, 1)], 0, id="a repeat"),
        pytest.param([(None, 50, 1), (None, 0, 1), (None, 3, 1)], 2, id="a restart with no stream"),
        pytest.param([("r", 1000, 1, 1000), ("r", 1004, 1)] * 2, 6, id="a replay in a loop"),
        pytest.param([(run, 19 * 10**17 + run, 1) for run in range(12)], 0, id="timestamps as sequence numbers"),
        pytest.param([(None, 0, 1), (None, 1 << 62, 1)] * 12, 0, id="an implausibly large gap"),
    ],
)
def test_record_message_counts_only_known_losses(arrivals, expected):
    assert count_lost(*arrivals) == expected


def test_tick_evicts_idle_sensors_and_keeps_their_counts():
    counters = NodeCounters()
    for index in range(MAX_SENSORS):
        counters.get_or_create_sensor(str(index), 0).counts["late"] += 1
    assert counters.get_or_create_sensor("new", 1) is counters.unnamed_sensor
    counters.tick(EVICTION_TIMEOUT_S + 1)
    assert counters.get_or_create_sensor("new", EVICTION_TIMEOUT_S + 1) is not counters.unnamed_sensor
    assert counters.get_totals()["received"] == MAX_SENSORS


def test_add_latencies_counts_each_in_the_bucket_of_its_inclusive_upper_edge():
    counters = NodeCounters()
    counters.add_latencies([20.0, 9000.0, 0.0, 20.5, 10.5, 5000.0, 6000.0])
    counts = dict(zip((*LATENCY_EDGES_MS, None), counters.latency_counts, strict=True))
    assert {edge: count for edge, count in counts.items() if count} == {0.25: 1, 20.0: 2, 30.0: 1, 5000.0: 1, None: 2}
    assert counters.latency_sum_ms == 20051
