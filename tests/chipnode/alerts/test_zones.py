"""`alerts --zone`: from decisions to events on a simulated clock, and the check of zone names."""

import pytest

from chipnode.alerts.filters import ObjectFilter
from chipnode.alerts.generator import EventGenerator
from chipnode.alerts.zones import ZoneMonitor
from chipnode.monitoring.outages import GRACE_PERIOD_S
from chipnode.protocol.messages import HealthMessage, SensorHealth
from chipnode.server.tracks import confirmed_tracks
from chipnode.tracking.zone_presence import EXIT_DELAY_S
from tests.chipnode.server.test_track_events import ENDPOINT, EPOCH_NS, Site


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(confirmed_tracks, "_THUMBNAIL_TIMEOUT_S", 0)
    return Site(object_filter=ObjectFilter(zones={"gate"}))


def get_events(site):
    return [(event.event, event.zones, event.reason) for event in site.events if event.object]


def make_health(**zones_by_sensor):
    sensors = {name: SensorHealth({}, 0, False, zones=zones) for name, zones in zones_by_sensor.items()}
    keys = {"exits": {}, "latency_edges_ms": [], "latency_counts": []}
    return HealthMessage(node="north", started_ns=0, budget_ms=None, waiting=0, sensors=sensors, **keys)


def test_zone_alert_starts_on_entry_with_location(site):
    site.observe_for(3, "person", zones=["road"], location={"bearing_deg": 10.0})
    assert not get_events(site)
    site.observe_for(0.2, "person", zones=["gate", "road"], location={"bearing_deg": 20.0})
    assert get_events(site) == [("start", ["road", "gate"], None)]
    assert site.events[-1].location == {"bearing_deg": 20}


def test_zone_alert_is_raised_once_for_walk_along_edge(site):
    for duration_s in (0.1, 0.1, 2, 0.3, 12, 0.1, 25):
        site.observe_for(0.1, "person", zones=["gate"])
        site.observe_for(duration_s, "person", zones=[])
    site.send_heartbeat(ended_tracks=["a"])
    site.advance(1)
    assert get_events(site) == [("start", ["gate"], None), ("end", ["gate"], "gone")]


def test_zone_alert_ends_after_exit_and_restarts_on_return(site):
    site.observe_for(1, "person", zones=["gate"])
    site.observe_for(EXIT_DELAY_S + 1, "person", zones=[])
    site.observe_for(6, "person", zones=["gate"])
    assert get_events(site) == [("start", ["gate"], None), ("end", [], "left"), ("start", ["gate"], None)]
    assert len({event.id for event in site.events}) == len(site.events)


def test_zone_alert_reports_brief_visit_in_fast_replay(site):
    for time_s in range(100):
        site.observe("person", time_ns=EPOCH_NS + time_s * 10**9, zones=["gate"] if time_s == 20 else [])
    site.advance(2)
    assert get_events(site) == [("start", ["gate"], None), ("end", [], "left")]


def test_zone_alert_ignores_feed_without_zones(site):
    site.observe_for(2, "person")
    assert not get_events(site)


def test_alert_without_zone_filter_is_updated_on_entry(site):
    site = Site()
    site.observe_for(2, "person", zones=[])
    site.observe_for(1, "person", zones=["gate"])
    assert get_events(site) == [("start", [], None), ("update", ["gate"], None)]


def test_generator_reports_undefined_zone_until_camera_defines_it(site, caplog):
    for zones in (["gaet"], ["gate"]):
        for _ in range(round(GRACE_PERIOD_S) + 2):
            site.generator.process_message(make_health(mast=zones, yard=[]), ENDPOINT, site.now)
            site.advance(1)
    assert [(event.event, event.source, event.reason) for event in site.events] == [
        (kind, "zone gate", "unknown_zone") for kind in ("offline", "online")
    ]
    assert caplog.text.count("--zone 'gate' matches no zone") == 1
    assert "['gaet']" in caplog.text


def test_generator_keeps_undefined_zone_offline_across_restart(site):
    for _ in range(2):
        site.generator = EventGenerator(
            [ENDPOINT], site.now, previous_events=site.events, object_filter=ObjectFilter(zones={"gate"})
        )
        site.advance(GRACE_PERIOD_S + 2)  # The cameras start after `alerts`.
        for _ in range(round(GRACE_PERIOD_S) + 2):
            site.generator.process_message(make_health(mast=["gaet"]), ENDPOINT, site.now)
            site.advance(1)
    assert [event.event for event in site.events if event.source == "zone gate"] == ["offline"]


def test_zone_monitor_only_logs_if_feed_does_not_report_zones(caplog):
    monitor = ZoneMonitor(["gate"])
    monitor.record_message(make_health(mast=[], radar=None), ENDPOINT)
    assert not monitor.get_outages(0)
    assert not caplog.text
    assert not monitor.get_outages(GRACE_PERIOD_S)
    assert "--zone 'gate'" in caplog.text
