"""The sweep of alerts: objects with snapshots from a feed to a webhook or to MQTT, and the journal."""

import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.sweep.bundles import get_chip_bundle
from benchmarks.sweep.measurement import SCALES, ProcessMeter, iter_rows, measure_call
from benchmarks.sweep.simulated_frames import render_objects
from benchmarks.utils import LONG_BUDGET_ARGS
from chipnode import Publisher
from chipnode.alerts.events import Event
from chipnode.alerts.journal.journal import EventJournal
from chipnode.pipeline.snapshots import SnapshotEncoder
from chipnode_export.simulation import radar
from tests.harness import CliProcess, NodeProcess, wait_until
from tests.receivers import PASSWORD, MqttBroker, WebhookServer, decode_payloads

OBJECTS_PER_BURST = 100
OBSERVATIONS_PER_OBJECT = 16
EVENTS_PER_TRANSACTION = 10
RECEIVERS = {"webhook": "a webhook"}


def encode_snapshot():
    """Return the snapshot of an object in a simulated 640×512 frame."""
    image, [(_, _, box)] = next(render_objects((640, 512), 1, 1))
    return SnapshotEncoder(image, 1).encode(box)


def generate_transactions(event_count):
    """Return lists of `event_count` events in total: a `start` with a snapshot and an `end`, from 24 sensors."""
    snapshot = encode_snapshot()
    first_time_ns = time.time_ns() - event_count * 10**9
    events = [
        Event(
            id=str(index),
            event="end" if index % 2 else "start",
            object=str(index // 2),
            track=index // 2,
            label=radar.KNOWN_CLASSES[index // 2 % len(radar.KNOWN_CLASSES)],
            time_ns=first_time_ns + index * 10**9,
            sensors=[f"camera-{index // 2 % 24}"],
            snapshot=None if index % 2 else snapshot,
        )
        for index in range(event_count)
    ]
    return [events[start : start + EVENTS_PER_TRANSACTION] for start in range(0, event_count, EVENTS_PER_TRANSACTION)]


@contextmanager
def open_webhook(_directory):
    """Start a receiver. Yield the options of `alerts` for it, and a function that returns the events received."""
    with WebhookServer() as webhook:
        yield ("--webhook", webhook.url), lambda: webhook.events


@contextmanager
def open_broker(directory):
    """Start Mosquitto on loopback with a subscriber, and yield as `open_webhook` does."""
    events = []

    def read_events():
        new_messages = [messages.pop(0) for _ in range(len(messages))]
        events.extend(decode_payloads(new_messages, "chipnode/event/"))
        return events

    (password_path := directory / "password").write_text(PASSWORD)
    with MqttBroker(directory) as broker, broker.subscribe() as messages:
        yield ("--mqtt", broker.url, "--mqtt-password-file", password_path), read_events


def measure_delivery(bundle, open_receiver, object_count):
    """Return the usages of a node and of `alerts` for `object_count` objects, each with a snapshot."""
    observations = [radar.simulate_chips(name, OBSERVATIONS_PER_OBJECT, seed=1) for name in radar.KNOWN_CLASSES]
    snapshot = encode_snapshot()
    with (
        tempfile.TemporaryDirectory() as directory,
        NodeProcess(bundle, *LONG_BUDGET_ARGS) as node,
        open_receiver(Path(directory)) as (options, read_events),
        CliProcess("alerts", "--connect", node.publish, *options, "--state", Path(directory, "state")) as service,
        Publisher(node.listen, "radar", wait_s=60) as publisher,
    ):

        def wait_for_ends(count):
            wait_until(lambda: sum(event["event"] == "end" for event in read_events()) == count, "every `end`")

        service.wait_for_event("node_connected")
        meters = {"the node": ProcessMeter(node), "`alerts`": ProcessMeter(service)}
        for tracks in np.arange(object_count).reshape(-1, OBJECTS_PER_BURST).tolist():
            for track in tracks:
                publisher.send(observations[track % len(observations)], track=track)
                publisher.send_snapshot(snapshot, track)
            publisher.end_tracks(tracks)
            wait_for_ends(tracks[-1] + 1)
        assert any(event.get("snapshot") for event in read_events())
        return {name: meter.read_usage() for name, meter in meters.items()}


def measure_journal(event_count):
    """Return the usages of storing a backlog of `event_count` events, of reopening it, and of reading it."""

    def store_events():
        with closing(EventJournal(directory, RECEIVERS)) as journal:
            for events in transactions:
                journal.append(events)

    def reopen_journal():
        with closing(EventJournal(directory, RECEIVERS)) as journal:
            journal.read_events()

    def drain_backlog(journal):
        while pending := journal.wait_for_event("webhook", 0):
            journal.mark_delivered("webhook", pending[0])

    transactions = generate_transactions(event_count)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        usages = {"storing": measure_call(store_events), "reopening": measure_call(reopen_journal)}
        with closing(EventJournal(directory, RECEIVERS)) as journal:
            return usages | {"draining": measure_call(drain_backlog, journal)}


def iter_alert_rows(workspace):
    counts = [OBJECTS_PER_BURST * scale for scale in SCALES]
    for title, open_receiver in ("To a webhook", open_webhook), ("To MQTT", open_broker):
        usages = [measure_delivery(get_chip_bundle(workspace, "sar"), open_receiver, count) for count in counts]
        yield from iter_rows(title, "objects", counts, usages)
    counts = [1000 * scale for scale in SCALES]
    yield from iter_rows("The journal's backlog", "events", counts, map(measure_journal, counts))
