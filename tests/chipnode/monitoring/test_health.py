from chipnode.monitoring.health import HealthMonitor


def test_health_monitor_marks_peer_stale_until_next_heartbeat():
    monitor = HealthMonitor(5, {"north": 0, "south": 2})
    assert monitor.get_stale_peers(5) == []
    assert (monitor.get_stale_peers(6), monitor.get_live_peers(6)) == (["north"], ["south"])
    monitor.record_heartbeat("north", 7)
    assert (monitor.get_stale_peers(8), monitor.get_silence_s("north", 8)) == (["south"], 1)


def test_health_monitor_does_not_report_removed_peer():
    monitor = HealthMonitor(5, {"north": 0})
    monitor.remove("north")
    assert (monitor.get_stale_peers(100), monitor.is_stale("north", 100)) == ([], False)
