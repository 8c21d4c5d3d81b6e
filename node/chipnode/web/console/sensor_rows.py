"""The rows of the page's sensor table."""

from collections import Counter
from collections.abc import Mapping

from chipnode.protocol.messages import HealthMessage
from chipnode.recognition.decision import OUTCOMES
from chipnode.web.console.counter_history import CounterHistory
from chipnode.web.server import JsonObject

SENSOR_IDLE_TIMEOUT_S = 15.0
"""A connected sensor is shown as `quiet` after this long without a chip."""
RATE_WINDOW_S = 3.0
"""The window over which a rate is measured."""
ERROR_WINDOW_S = 10.0
"""The window over which late, invalid and lost chips are counted."""


def build_sensor_rows(
    health_history: CounterHistory[HealthMessage], outages: Mapping[str, str], age_s: float
) -> list[JsonObject]:
    """Build one node's rows of the page's sensor table.

    Args:
        health_history: The node's health messages. It must not be empty.
        outages: The reason for each offline sensor, by sensor name.
        age_s: The age of the latest health message.

    Returns:
        A row for each sensor of the latest health message, then one for each offline sensor that it omits.
    """
    end_s, health = health_history[-1]
    start_s, rate_baseline = health_history.get_snapshot_before(RATE_WINDOW_S)
    error_baseline = health_history.get_snapshot_before(ERROR_WINDOW_S).totals
    rows: list[JsonObject] = []
    for name, sensor in health.sensors.items():
        outcome_counts = _get_outcome_counts(health, name)
        rate_counts = outcome_counts - _get_outcome_counts(rate_baseline, name)
        recent_counts = outcome_counts - _get_outcome_counts(error_baseline, name)
        idle_s = age_s + sensor.idle_s
        rows.append(
            {
                "name": name,
                "warning": _get_sensor_warning(outages.get(name), recent_counts, idle_s, sensor.finished),
                "reason": outages.get(name),
                "rate": rate_counts.total() / (end_s - start_s) if end_s > start_s else None,
                "error_fractions": {
                    key: recent_counts[key] / recent_counts.total() for key in ("late", "invalid") if recent_counts[key]
                },
                "received": outcome_counts.total(),
                "lost": sensor.counts.get("lost", 0),
                "idle_s": idle_s,
            }
        )
    return rows + [
        build_unmeasured_sensor_row(name, outages[name]) | {"missing": True} for name in outages.keys() - health.sensors
    ]


def build_unmeasured_sensor_row(name: str, outage_reason: str | None, is_finished: bool = False) -> JsonObject:
    """Build the row of the sensor `name`, of which only `outage_reason` and `is_finished` are known."""
    warning = _get_sensor_warning(outage_reason, Counter(), 0, is_finished)
    return {"name": name, "warning": warning, "reason": outage_reason}


def _get_sensor_warning(
    outage_reason: str | None, recent_counts: Counter[str], idle_s: float, is_finished: bool
) -> str | None:
    if outage_reason == "silent":
        return "stale"
    if outage_reason or (recent_counts and recent_counts.keys() <= {"late", "invalid"}):
        return "failing"
    if is_finished:
        return "finished"
    return "quiet" if idle_s > SENSOR_IDLE_TIMEOUT_S else None


def _get_outcome_counts(health: HealthMessage, name: str) -> Counter[str]:
    counts = health.sensors[name].counts if name in health.sensors else {}
    return Counter({outcome: counts.get(outcome, 0) for outcome in OUTCOMES})
