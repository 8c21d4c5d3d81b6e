"""A burst of short tracks through a node and `alerts`: `python -m benchmarks.track_burst BUNDLE`.

BUNDLE must be trained on simulated radar chips. Every track must get a `start`, or be counted in a `dropped` event.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.utils import print_table
from chipnode import Publisher
from chipnode.monitoring.drops import REPORT_INTERVAL_S
from chipnode_export.simulation import radar
from tests.harness import CliProcess, NodeProcess, wait_until_finished

OBSERVATIONS_PER_TRACK = 3


def send_burst(bundle_path, track_count, node_options):
    """Send `track_count` tracks at full speed, and return the events that `alerts` prints for them."""
    chips = radar.simulate_chips("tank", OBSERVATIONS_PER_TRACK, seed=5)
    with (
        TemporaryDirectory() as directory,
        NodeProcess(bundle_path, *node_options) as node,
        CliProcess("alerts", "--connect", node.publish, "--json", "--state", directory) as alerts,
    ):
        alerts.wait_for_event("node_connected")
        with Publisher(node.listen, "radar", wait_s=60) as publisher:
            for track in range(track_count):
                publisher.send(chips, track=track)
            publisher.finish()
        wait_until_finished(node.publish, "radar")
        # Drops are reported at intervals, so the events are complete only after a longer silence.
        line_count = -1
        while line_count < len(alerts.output):
            line_count = len(alerts.output)
            time.sleep(REPORT_INTERVAL_S + 2)
    return [json.loads(line) for line in alerts.output]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are passed to `chipnode serve`.")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--tracks", type=int, default=30_000)
    arguments, node_options = parser.parse_known_args()
    events = send_burst(arguments.bundle, arguments.tracks, node_options)
    started_count = len({event["track"] for event in events if event["event"] == "start"})
    drop_counts = Counter()
    for event in events:
        if event["event"] == "dropped":
            drop_counts[event["reason"]] += event["count"] or 0
    rows = [*Counter(event["event"] for event in events).items(), *drop_counts.items()]
    print_table(("Event, or reason for a drop", "Count"), rows)
    unreported_count = arguments.tracks - started_count - drop_counts.total()
    assert unreported_count <= 0, f"{unreported_count} tracks got no start, and are in no dropped event"


if __name__ == "__main__":
    main()
