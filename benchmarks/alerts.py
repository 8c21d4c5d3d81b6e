"""Alerts from video, through real `detect`, `serve` and `alerts`: `python -m benchmarks.alerts [NAME[=BUNDLE]]...`.

It needs CHIPNODE_DATA. Each NAME selects the list `NAME-test`, and by default a bundle trained on `NAME-train`.
All clips are replayed at full speed through a lossless node, as events depend on capture time only. The delay of an
`end` also depends on the clock, so it is measured on a few clips in real time.
"""

import subprocess
import sys
import threading
import time
from bisect import bisect
from collections import Counter, defaultdict
from contextlib import ExitStack
from operator import itemgetter
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks import bundles
from benchmarks.utils import exit_on_violations, get_list_path, print_table
from chipnode import Subscriber
from chipnode.files.annotations import read_boxes
from chipnode.files.video import DEFAULT_FPS
from chipnode.pipeline.mot import build_mot_paths
from chipnode.protocol.messages import DecisionMessage, HealthMessage
from chipnode.utils.child_process import ChildNode, ChildProcess
from chipnode_export.annotated_boxes import assign_object_ids, group_by_file, has_identities
from chipnode_export.detection.scoring import MIN_TRACK_FRAME_COUNT, match_tracks
from tests.harness import TIMEOUT_S, run_cli, wait_until
from tests.receivers import WebhookServer

REAL_TIME_CLIP_COUNT = 4
MIN_REMAINING_S = 5
"""An object counts for the delay of its `end` if it leaves this long before its clip's end, which ends every track."""

ROWS = {
    "Objects": "{object_count}",
    "Objects with a `start`": "{start_rate:.1%}",
    "`start`s for each such object": "{starts_per_object:.2f}",
    "False `start`s with a label, a minute": "{labelled_false_per_minute:.1f}",
    "All false `start`s, a minute": "{false_per_minute:.1f}",
    "Median delay from first appearance to `start`": "{median_delay_s:.2f} s",
    "First `start`s with the correct label, none, a wrong one": "{correct:.0%}, {unknown:.0%}, {wrong:.0%}",
    "`update`s for each `start`": "{updates_per_start:.2f}",
    "`start`s with a snapshot": "{snapshot_rate:.0%}",
    "Chips sent, of all detections": "{chip_rate:.0%}",
}

BOUNDS = {
    "street": {"start_rate": (0.78, 1), "starts_per_object": (1, 1.3), "labelled_false_per_minute": (0, 2)},
    "video": {
        "start_rate": (0.97, 1),
        "median_delay_s": (0, 1),
        "starts_per_object": (1, 1.07),
        "labelled_false_per_minute": (0, 0.9),
        "false_per_minute": (0, 2),
    },
}
"""By NAME: the benchmark fails if a metric is outside its minimum and maximum."""


class AlertMetrics(NamedTuple):
    """The values in `ROWS`. `correct`, `unknown` and `wrong` are fractions of the objects' first `start` events."""

    object_count: int
    start_rate: float
    starts_per_object: float
    labelled_false_per_minute: float
    false_per_minute: float
    median_delay_s: float
    correct: float
    unknown: float
    wrong: float
    updates_per_start: float
    snapshot_rate: float
    chip_rate: float


class ClipResult(NamedTuple):
    """What one clip produced."""

    detections: list
    """The frame index, box and track number of every detection, whether or not its chip was sent."""
    decisions: list
    """Each decision, with the time at which it was received."""
    events: list
    """Each event, with the time at which it was received as `received_at`."""


class AnnotatedObject(NamedTuple):
    label: str
    first_frame: int
    last_frame: int


def play_clips(bundle_path, clips, *, is_real_time):
    """Play `clips` through `detect`, a node and `alerts`, and return a `ClipResult` for each."""
    sensors = [f"clip{index}" for index in range(len(clips))]
    decisions = defaultdict(list)
    with ExitStack() as stack:
        mot_path = Path(stack.enter_context(TemporaryDirectory())) / "tracks.txt"
        webhook = stack.enter_context(WebhookServer(status=record_arrival))
        node = stack.enter_context(ChildNode(bundle_path, *(() if is_real_time else ("--pull",))))
        alerts_options = ("--connect", node.publish, "--webhook", webhook.url, "--state", mot_path.parent / "state")
        alerts = stack.enter_context(ChildProcess("alerts", *alerts_options, stdout=subprocess.DEVNULL))
        alerts.wait_for_event("node_connected")
        subscriber = stack.enter_context(Subscriber(node.publish, topics=["decision/", "health/"], buffer=0))
        subscriber.wait_for_nodes(TIMEOUT_S)
        receiver = threading.Thread(target=receive_decisions, args=(subscriber, len(sensors), decisions), daemon=True)
        receiver.start()
        options = [argument for sensor in sensors for argument in ("--sensor", sensor)]
        options += ["--model", bundle_path, "--to", node.listen, "--mot", mot_path, *["--push"] * (not is_real_time)]
        run_cli("detect", *(clip[0].path for clip in clips), *options)
        receiver.join()
        wait_until(lambda: Counter(event["event"] for event in webhook.events)["end"] >= count_starts(webhook.events))
        events_by_sensor = defaultdict(list)
        for event in webhook.events:
            events_by_sensor["".join(event["sensors"])].append(event)
        return [
            ClipResult(read_tracks(path), decisions[sensor], events_by_sensor[sensor])
            for sensor, path in zip(sensors, build_mot_paths(mot_path, sensors), strict=True)
        ]


def record_arrival(event):
    """Add `received_at` to an `event` that the webhook receives, and return the HTTP status."""
    event["received_at"] = time.monotonic()
    return 200


def count_starts(events):
    return sum(event["event"] == "start" for event in events)


def receive_decisions(subscriber, sensor_count, decisions):
    """Fill `decisions` by sensor, until the node has twice reported an empty queue, and every feed as finished."""
    report_count = 0
    while report_count < 2:
        message = subscriber.receive(TIMEOUT_S)
        if isinstance(message, DecisionMessage):
            decisions[message.sensor].append((message, time.monotonic()))
        elif isinstance(message, HealthMessage) and not message.waiting:
            report_count += sum(health.finished for health in message.sensors.values()) == sensor_count


def read_tracks(mot_path):
    """Return the `ClipResult.detections` in a MOTChallenge file, which counts frames and pixels from 1."""
    rows = ([float(value) for value in line.split(",")[:6]] for line in mot_path.read_text().splitlines())
    return [(int(frame) - 1, (x - 1, y - 1, width, height), int(track)) for frame, track, x, y, width, height in rows]


def get_track_number(track_id):
    return int(track_id.rpartition("-")[2])


def get_min_frame_count(clip):
    """Return the number of annotated frames below which an object is not missed, and a track is not false."""
    return MIN_TRACK_FRAME_COUNT if has_identities(clip) else 1


def list_objects(clip):
    """Return the `AnnotatedObject` for each object id of `clip` that is scored."""
    appearances = defaultdict(list)
    for frame, object_ids in zip(clip, assign_object_ids(clip), strict=True):
        for box, object_id in zip(frame.boxes, object_ids, strict=True):
            appearances[object_id].append((box.label, frame.frame))
    return {
        object_id: AnnotatedObject(*rows[0], rows[-1][1])
        for object_id, rows in appearances.items()
        if len(rows) >= get_min_frame_count(clip)
    }


def group_events(clip, result, kind):
    """Return the events of `kind` by the object that their track belongs to, or by `None` if false."""
    matches = match_tracks(clip, result.detections)
    min_frame_count = get_min_frame_count(clip)
    events_by_object = defaultdict(list)
    for event in result.events:
        match = matches.get(get_track_number(event["track"])) if event["event"] == kind else None
        if match and (match.object_id is not None or match.frame_count >= min_frame_count):
            events_by_object[match.object_id].append(event)
    return events_by_object


def compute_metrics(clips, results):
    """Compute the `AlertMetrics` of the `results` that `play_clips` returned for `clips`."""
    object_count = 0
    delays_s = []
    start_counts = []
    label_results = []
    false_starts = []
    for clip, result in zip(clips, results, strict=True):
        objects = list_objects(clip)
        starts_by_object = group_events(clip, result, "start")
        frame_by_time_ns = {decision.time_ns: decision.meta["frame"] for decision, _ in result.decisions}
        object_count += len(objects)
        false_starts += starts_by_object[None]
        for object_id, annotated in objects.items():
            if starts := starts_by_object[object_id]:
                start_counts.append(len(starts))
                label = starts[0]["label"]
                label_results.append("unknown" if label is None else "correct" if label == annotated.label else "wrong")
                # An object that is in view before the annotations begin has no known first appearance.
                if annotated.first_frame > clip[0].frame or not clip[0].frame:
                    delays_s.append((frame_by_time_ns[starts[0]["time_ns"]] - annotated.first_frame) / DEFAULT_FPS)
    events = [event for result in results for event in result.events]
    duration_min = sum(map(len, clips)) / DEFAULT_FPS / 60
    return AlertMetrics(
        object_count=object_count,
        start_rate=len(start_counts) / object_count,
        starts_per_object=sum(start_counts) / len(start_counts),
        labelled_false_per_minute=sum(event["label"] is not None for event in false_starts) / duration_min,
        false_per_minute=len(false_starts) / duration_min,
        median_delay_s=median(delays_s),
        **{name: label_results.count(name) / len(label_results) for name in ("correct", "unknown", "wrong")},
        updates_per_start=sum(event["event"] == "update" for event in events) / count_starts(events),
        snapshot_rate=count_starts(event for event in events if event.get("snapshot")) / count_starts(events),
        chip_rate=sum(len(result.decisions) for result in results) / sum(len(result.detections) for result in results),
    )


def load_clips(name):
    return list(group_by_file(read_boxes(get_list_path(f"{name}-test"))))


def measure_alerts(bundle_path, name):
    """Return the `AlertMetrics` of the bundle at `bundle_path` on the list `NAME-test`."""
    clips = load_clips(name)
    return compute_metrics(clips, play_clips(bundle_path, clips, is_real_time=False))


def list_leaving_objects(clip):
    """Return the objects of `clip` that leave at least `MIN_REMAINING_S` before its last annotated frame."""
    max_frame = clip[-1].frame - MIN_REMAINING_S * DEFAULT_FPS
    return {key: annotated for key, annotated in list_objects(clip).items() if annotated.last_frame <= max_frame}


def get_frame_position(result, now):
    """Return a clip's frame position at `now`, from its latest decision by then: a loaded host plays it slowly."""
    decision, received_at = result.decisions[bisect(result.decisions, now, key=itemgetter(1)) - 1]
    return decision.meta["frame"] + (now - received_at) * DEFAULT_FPS


def measure_end_delays_s(bundle_path, name):
    """Return the seconds from each leaving object's last annotated frame to the arrival of its last `end` event.

    It plays the `REAL_TIME_CLIP_COUNT` clips of `NAME-test` that have the most such objects.
    """
    clips = sorted(load_clips(name), key=lambda clip: -len(list_leaving_objects(clip)))[:REAL_TIME_CLIP_COUNT]
    delays_s = []
    for clip, result in zip(clips, play_clips(bundle_path, clips, is_real_time=True), strict=True):
        ends_by_object = group_events(clip, result, "end")
        for object_id, annotated in list_leaving_objects(clip).items():
            if ends := ends_by_object[object_id]:
                position = get_frame_position(result, ends[-1]["received_at"])
                delays_s.append((position - annotated.last_frame) / DEFAULT_FPS)
    return delays_s


def format_end_delays(delays_s):
    return f"{median(delays_s):.1f} s, {max(delays_s):.1f} s ({len(delays_s)})" if delays_s else "No object leaves"


def main():
    columns = {}
    metrics_by_name = {}
    for argument in sys.argv[1:] or ("street", "video"):
        name, _, bundle_path = argument.partition("=")
        bundle_path = bundle_path or bundles.get_bundle_path(name, "thermal")
        metrics = measure_alerts(bundle_path, name)._asdict()
        metrics_by_name[name] = metrics
        columns[f"`{name}-test`"] = [template.format(**metrics) for template in ROWS.values()]
        columns[f"`{name}-test`"].append(format_end_delays(measure_end_delays_s(bundle_path, name)))
    titles = [*ROWS, "From leaving to `end`: median, maximum (objects)"]
    print_table(("", *columns), zip(titles, *columns.values(), strict=True))
    for name, metrics in metrics_by_name.items():
        exit_on_violations(f"{name}-test", metrics, BOUNDS.get(name, {}))


if __name__ == "__main__":
    main()
