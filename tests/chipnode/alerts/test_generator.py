"""`EventGenerator`: object events, outage events and restarts."""

import pytest

from chipnode.alerts.active_objects import OBJECT_TIMEOUT_S
from chipnode.alerts.filters import ObjectFilter
from chipnode.alerts.generator import EventGenerator
from chipnode.monitoring.outages import OutageMonitor
from chipnode.protocol.messages import ConfirmedTrackMessage, HealthMessage, Outage, SensorHealth, StatusMessage

NORTH_ENDPOINT = "ipc://north"
SOUTH_ENDPOINT = "ipc://south"


def make_track_message(label="tank", id="run-1", track="a", **fields):
    default_fields = {"confidence": 0.9, "sensors": ["mast"], "box": None, "time_ns": 1, "node": "north"}
    return ConfirmedTrackMessage(id=id, track=track, label=label, looks=5, **default_fields | fields)


def make_health(stale=False, name="mast", **counts):
    sensors = {name: SensorHealth(counts, 0, stale)}
    empty_fields = {"exits": {}, "latency_edges_ms": [], "latency_counts": []}
    return HealthMessage(node="north", started_ns=0, budget_ms=50, waiting=0, sensors=sensors, **empty_fields)


def make_status(node="north", **fields):
    return StatusMessage(node=node, models=[], counts={}, **fields)


def process_messages(generator, *messages, endpoint=NORTH_ENDPOINT):
    return [event for message in messages for event in generator.process_message(message, endpoint, 0)]


def process_one_per_second(generator, start_s, messages, endpoint=NORTH_ENDPOINT):
    events = []
    for now, message in enumerate(messages, start_s):
        events += generator.process_message(message, endpoint, now) + generator.tick(now)
    return events


def get_kinds_and_labels(events):
    return [(event.event, event.label) for event in events]


def get_outage_fields(events):
    return [(event.event, event.node, event.sensors, event.reason) for event in events]


def test_generator_deduplicates_repeated_messages():
    tank = make_track_message()
    truck = make_track_message("truck")
    ended = make_track_message("truck", ended=True)
    events = process_messages(EventGenerator([], 0), tank, tank, truck, truck, ended, ended)
    assert get_kinds_and_labels(events) == [("start", "tank"), ("update", "truck"), ("end", "truck")]
    assert len({event.id for event in events}) == 3
    assert len({event.object for event in events}) == 1
    assert [event.id for event in process_messages(EventGenerator([], 0), tank, truck, ended)] == [
        event.id for event in events
    ]


def test_generator_separates_same_track_id_by_node():
    generator = EventGenerator([], 0)
    assert (
        len(
            process_messages(generator, make_track_message())
            + process_messages(generator, make_track_message(id="other-1"), endpoint=SOUTH_ENDPOINT)
        )
        == 2
    )


def test_label_filter_applies_only_to_start():
    generator = EventGenerator([], 0, object_filter=ObjectFilter(labels={"tank"}))
    assert (
        process_messages(
            generator,
            make_track_message(None, "run-2", "b"),
            make_track_message(None, "run-2", "b", ended=True),
            make_track_message(None),
        )
        == []
    )
    events = process_messages(
        generator, make_track_message(), make_track_message("truck"), make_track_message("truck", ended=True)
    )
    assert get_kinds_and_labels(events) == [("start", "tank"), ("update", "truck"), ("end", "truck")]


def test_generator_restart_emits_only_missed_events():
    ended_earlier = make_track_message(ended=True)
    still_active = make_track_message(id="run-2", track="b")
    ending = make_track_message(id="run-3", track="c")
    history = process_messages(EventGenerator([], 0), ended_earlier, still_active, ending)
    ended_during_restart = make_track_message(id="run-3", track="c", ended=True)
    missed_during_restart = make_track_message(id="run-4", track="d", ended=True)
    events = process_messages(
        EventGenerator([], 0, previous_events=history),
        ended_earlier,
        ended_during_restart,
        missed_during_restart,
        still_active,
    )
    assert [(event.event, event.track) for event in events] == [("end", "c"), ("start", "d"), ("end", "d")]


def test_generator_ignores_tracks_ended_before_first_run():
    generator = EventGenerator([], 0, since=-10)
    assert process_messages(generator, make_track_message(ended=True, silent_s=11)) == []
    assert len(process_messages(generator, make_track_message(id="run-2", ended=True, silent_s=9))) == 2


def test_object_persists_across_node_restart():
    events = process_messages(
        EventGenerator([], 0),
        make_track_message(),
        make_track_message(id="next-1"),
        make_track_message(id="next-1", ended=True),
    )
    assert [(event.event, event.object) for event in events] == [("start", "run-1"), ("end", "run-1")]


def test_lost_object_reappears_with_new_ids():
    generator = EventGenerator([], 0)
    events = (
        process_messages(generator, make_track_message())
        + generator.tick(OBJECT_TIMEOUT_S - 1)
        + generator.tick(OBJECT_TIMEOUT_S + 1)
    )
    events += process_messages(
        generator, make_track_message(), make_track_message(ended=True), make_track_message(ended=True)
    )
    assert [event.reason or event.event for event in events] == ["start", "lost", "start", "gone"]
    assert len({event.id for event in events}) == 4


@pytest.mark.parametrize("endpoint", [NORTH_ENDPOINT, f"@{NORTH_ENDPOINT}"])
def test_unresponsive_node_goes_offline(endpoint):
    generator = EventGenerator([endpoint], 0)
    assert generator.tick(4) == []
    assert get_outage_fields(generator.tick(6) + generator.tick(7)) == [("offline", endpoint, [], "silent")]
    assert get_kinds_and_labels(process_one_per_second(generator, 8, [make_status()] * 9, endpoint)) == [
        ("online", None)
    ]
    assert get_outage_fields(generator.tick(30)) == [("offline", "north", [], "silent")]


def test_sensor_outage_persists_across_restart():
    history = process_one_per_second(
        original_generator := EventGenerator([NORTH_ENDPOINT], 0), 0, [make_health(), make_health(stale=True)]
    )
    assert get_outage_fields(history) == [("offline", "north", ["mast"], "silent")]
    for generator in original_generator, EventGenerator([NORTH_ENDPOINT], 0, previous_events=history):
        assert process_one_per_second(generator, 2, [make_health(name="other")] * 30) == []
        assert [event.event for event in process_one_per_second(generator, 32, [make_health()])] == ["online"]


def test_sensor_missing_after_node_restart_goes_offline():
    generator = EventGenerator([NORTH_ENDPOINT], 0)
    assert process_one_per_second(generator, 0, [make_health(), *[make_health(name="other")] * 5, make_health()]) == []
    assert get_outage_fields(process_one_per_second(generator, 7, [make_health(name="other")] * 12)) == [
        ("offline", "north", ["mast"], "silent")
    ]


def test_sensor_missing_after_power_failure_goes_offline():
    generator = EventGenerator(
        [NORTH_ENDPOINT],
        0,
        sensors=[(NORTH_ENDPOINT, "mast"), (NORTH_ENDPOINT, "other"), (SOUTH_ENDPOINT, "no longer watched")],
    )
    assert get_outage_fields(process_one_per_second(generator, 0, [make_health(name="other")] * 12)) == [
        ("offline", "north", ["mast"], "silent")
    ]


def test_sensor_missing_after_fuse_restart_goes_offline():
    def iter_fuse_statuses(*names):
        """Yield the statuses of a newly started `fuse` that receives one node's sensors `names`."""
        monitor = OutageMonitor([SOUTH_ENDPOINT], 0)
        for now in range(12):
            for name in names:
                monitor.record_message(make_health(name=name), SOUTH_ENDPOINT, now)
            yield make_status("fuse", outages=monitor.get_outages(now), sensors=monitor.get_sensors(now))

    running_generator = EventGenerator([NORTH_ENDPOINT], 0)
    assert process_one_per_second(running_generator, 0, iter_fuse_statuses("mast", "other")) == []
    for generator in (
        running_generator,
        EventGenerator([NORTH_ENDPOINT], 12, sensors=[(SOUTH_ENDPOINT, "mast"), (SOUTH_ENDPOINT, "other")]),
    ):
        statuses = list(iter_fuse_statuses("other"))
        assert process_one_per_second(generator, 12, statuses[:10]) == []
        assert get_outage_fields(process_one_per_second(generator, 22, statuses[10:])) == [
            ("offline", SOUTH_ENDPOINT, ["mast"], "silent")
        ]
        assert get_kinds_and_labels(
            process_one_per_second(generator, 24, [*iter_fuse_statuses("mast", "other")][10:])
        ) == [("online", None)]


def test_sensor_with_only_late_chips_goes_offline():
    generator = EventGenerator([NORTH_ENDPOINT], 0)
    assert (
        process_one_per_second(generator, 0, [make_health(recognized=second // 5, late=second) for second in range(30)])
        == []
    )
    events = process_one_per_second(
        generator, 30, [make_health(recognized=5, late=30 + second) for second in range(15)]
    )
    assert get_outage_fields(events) == [("offline", "north", ["mast"], "unusable")]
    assert get_kinds_and_labels(process_one_per_second(generator, 45, [make_health(recognized=6, late=50)])) == [
        ("online", None)
    ]


def test_generator_forwards_fuse_outages():
    outage = Outage(SOUTH_ENDPOINT, "south", None, "silent")
    statuses = [make_status("fuse", outages=outages) for outages in ([], [outage], None, [])]
    assert get_outage_fields(process_one_per_second(EventGenerator([NORTH_ENDPOINT], 0), 0, statuses)) == [
        ("offline", "south", [], "silent"),
        ("online", "south", [], "silent"),
    ]


def test_sensor_goes_offline_with_reason_from_feed():
    blind_health = make_health(recognized=1)
    blind_health.sensors["mast"].offline_reason = "frozen"
    healths = [make_health(), blind_health, blind_health, make_health(recognized=1)]
    assert get_outage_fields(process_one_per_second(EventGenerator([NORTH_ENDPOINT], 0), 0, healths)) == [
        ("offline", "north", ["mast"], "frozen"),
        ("online", "north", ["mast"], "frozen"),
    ]


def test_finished_sensor_is_not_expected_after_restart():
    finished_health = make_health()
    finished_health.sensors["mast"].finished = True
    generator = EventGenerator([NORTH_ENDPOINT], 0)
    assert process_one_per_second(generator, 0, [finished_health, *[make_health(name="other")] * 12]) == []
    generator = EventGenerator([NORTH_ENDPOINT], 0, sensors=[(NORTH_ENDPOINT, "mast")], state=generator.get_state())
    assert process_one_per_second(generator, 0, [make_health(name="other")] * 12) == []
