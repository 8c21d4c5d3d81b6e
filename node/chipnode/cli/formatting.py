"""Text and JSON formatting of decisions, messages, events and tables."""

import sys
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import starmap
from typing import Any

import msgspec

from chipnode.alerts.events import Event
from chipnode.alerts.zones import UNKNOWN_ZONE_REASON
from chipnode.geometry.location import Location
from chipnode.protocol.messages import DecisionMessage, Message, StatusMessage, TrackMessage
from chipnode.recognition.decision import Decision
from chipnode.recognition.training_record import ClassMetrics
from chipnode.utils.percentages import format_percent

_encode_json = msgspec.json.Encoder(enc_hook=repr).encode
_TEMPLATE_BY_LOCATION_KEY = {
    "lat": "lat {:.6f}",
    "lon": "lon {:.6f}",
    "bearing_deg": "bearing {:.1f}",
    "elevation_deg": "elevation {:.1f}",
}


def print_json(value: Any) -> None:
    """Write `value` to standard output as one line of JSON. Unsupported types are encoded with `repr`."""
    sys.stdout.buffer.write(_encode_json(value) + b"\n")


def escape_control_characters(text: object) -> str:
    """Return `str(text)`, or its `repr` if it is not printable, so untrusted text cannot control the terminal."""
    return str(text) if str(text).isprintable() else repr(str(text))


def format_decision(decision: Decision) -> str:
    """Format `decision` as one line: its label and confidence, or its outcome, reason and best class."""
    exit_level = f"level {decision.level}{', fused' * decision.fused}"
    if decision.label is not None:
        return f"{escape_control_characters(decision.label)}  (confidence {decision.confidence:.2f}, {exit_level})"
    outcome = f"{decision.outcome.replace('_', ' ')}: {escape_control_characters(decision.detail or decision.reason)}"
    if decision.best is None:
        return outcome
    return f"{outcome}  (best class {escape_control_characters(decision.best)}, {exit_level})"


def format_message(message: Message) -> str:
    """Format a decision, track or status `message` as one line. Other messages are formatted with `str`."""
    match message:
        case DecisionMessage():
            sensor = escape_control_characters(message.sensor or "?")
            source = f"{sensor} #{'?' if message.seq is None else message.seq}"
            return f"{source:<14} {message.latency_ms:6.1f} ms  {format_decision(message)}"
        case TrackMessage():
            result = escape_control_characters(message.label or f"cannot recognize: {message.reason}")
            evidence = f"confidence {message.confidence:.2f}, {message.looks} observations"
            return f"track {escape_control_characters(message.track)}  {result}  ({evidence})"
        case StatusMessage():
            fields = [f"{name} {count}" for name, count in message.counts.items()]
            fields += [*(f"{sensor} is stale" for sensor in message.stale), *message.problems]
            return f"{escape_control_characters(message.node)}  {', '.join(map(escape_control_characters, fields))}"
    return escape_control_characters(message)


def format_event(event: Event) -> str:
    """Format an alert `event` as one line: local time, event type, subject and reason."""
    sensors = ", ".join(map(escape_control_characters, event.sensors))
    if event.event == "dropped":
        items = "events" if event.node is None else f"chips or objects at node {escape_control_characters(event.node)}"
        subject = f"{event.count or 'an unknown number of'} {items}{f', from {sensors}' if sensors else ''}"
    elif event.reason == UNKNOWN_ZONE_REASON:
        subject = escape_control_characters(event.source)
    elif event.track is None:
        subject = f"{f'sensor {sensors} of ' if sensors else ''}node {escape_control_characters(event.node)}"
    else:
        label = escape_control_characters(event.label or "unknown object")
        subject = f"{label}, track {escape_control_characters(event.track)}, seen by {sensors}"
        subject += format_position(event.zones or (), event.location or {})
    reason = f" ({escape_control_characters(event.reason)})" if event.reason and event.event != "online" else ""
    timestamp = _format_local_time(event.time_ns)
    if event.event == "end":
        # `time_ns` is the last observation's time. Printing the current time keeps the lines in chronological order.
        subject = f"{subject} until {timestamp}"
        timestamp = _format_local_time(time.time_ns())
    return f"{timestamp}  {event.event:<7}  {subject}{reason}"


def format_position(zones: Sequence[str], location: Location) -> str:
    """Format an object's `zones` and `location` as a suffix such as `, in gate, bearing 91.5, elevation 2.0`."""
    fields = [f"in {' and '.join(map(escape_control_characters, zones))}"] if zones else []
    values: dict[str, Any] = {**location}
    fields += [template.format(values[key]) for key, template in _TEMPLATE_BY_LOCATION_KEY.items() if key in values]
    return "".join(f", {field}" for field in fields)


def _format_local_time(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns / 1e9):%Y-%m-%d %H:%M:%S}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]], left_column_count: int = 1) -> str:
    """Format a plain-text table, with each column as wide as its widest cell.

    Args:
        header: The column titles.
        rows: The cells of each row. Control characters in them are escaped.
        left_column_count: The number of leading columns to align left. The others are aligned right.

    Returns:
        The table, without a trailing newline.
    """
    cells = [[*map(escape_control_characters, row)] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligners = [str.ljust if index < left_column_count else str.rjust for index in range(len(widths))]
    padded_rows = (
        [align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)] for row in cells
    )
    return "\n".join("  ".join(row).rstrip() for row in padded_rows)


def format_class_table(by_class: dict[str, ClassMetrics]) -> str:
    """Format the metrics of each label in `by_class` as a table. The last two columns are of the predicted label."""

    def format_row(label: str, metrics: ClassMetrics) -> list[object]:
        rates = map(format_percent, [metrics.accuracy, metrics.accepted])
        predicted_count = "n/a" if metrics.predicted_count is None else metrics.predicted_count
        return [label, metrics.chip_count, *rates, predicted_count, format_percent(metrics.precision)]

    header = ("class", "chips", "accuracy", "accepted", "predicted", "precision")
    return format_table(header, starmap(format_row, by_class.items()))
