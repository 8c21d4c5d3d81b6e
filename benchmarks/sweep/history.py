"""The sweep of the event history: storing it, and the console's queries."""

import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.sweep.alerts import generate_transactions
from benchmarks.sweep.bundles import get_chip_bundle
from benchmarks.sweep.measurement import SCALES, ProcessMeter, iter_rows, measure_call
from benchmarks.sweep.pages import open_page
from chipnode.alerts.history.file import DEFAULT_MAX_HISTORY_MEGABYTES, HistoryWriter
from tests.harness import NodeProcess

REQUEST_COUNT = 5


def measure_history(bundle, event_count):
    """Return the usages of storing `event_count` events, and of `REQUEST_COUNT` of the console's queries on them."""

    def store_events(writer):
        for number, events in enumerate(transactions):
            writer.copy_events("journal", number, lambda _, events=events: events, ())

    transactions = generate_transactions(event_count)
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(HistoryWriter(Path(directory), DEFAULT_MAX_HISTORY_MEGABYTES * 1e6)) as writer,
        NodeProcess(bundle) as node,
    ):
        usages = {"storing": measure_call(store_events, writer)}
        with open_page("console", "--connect", node.publish, "--alerts-state", directory) as (server, request_json):
            for path in "/events", "/events?sensor=camera-1&label=tank":
                meter = ProcessMeter(server)
                assert all(request_json("GET", path)["rows"] for _ in range(REQUEST_COUNT))
                usages[f"{REQUEST_COUNT} of `GET {path}`"] = meter.read_usage()._replace(startup_s=None)
        return usages


def iter_history_rows(workspace):
    counts = [2000 * scale for scale in SCALES]
    usages = [measure_history(get_chip_bundle(workspace, "sar"), count) for count in counts]
    yield from iter_rows("The history", "events", counts, usages)
