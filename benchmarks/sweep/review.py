"""The sweep of `chipnode review`: opening a recording, and labelling its cards."""

import tempfile
from pathlib import Path

import cv2
import numpy as np

from benchmarks.sweep.measurement import SCALES, ProcessMeter, iter_rows
from benchmarks.sweep.pages import open_page
from benchmarks.sweep.simulated_chips import simulate_dataset
from benchmarks.utils import Usage, get_child_cpu_s, get_child_peak_mb
from chipnode.protocol.chips import build_chip_message
from chipnode.protocol.messages import DecisionMessage
from chipnode.recording.entry import RecordingEntry
from chipnode.recording.writer import EncodedEntry, RotatingMcapWriter
from chipnode_export.simulation import thermal

CHIPS_PER_LABEL = 200
BATCH_SIZE = 100
CHIPS_PER_TRACK = 5
"""Short tracks are the worst case, because each track is a card."""


def write_recording(path, count):
    """Write `count` chips to `path`: 24×24 px, repeated, 1,000 per second. Batches 0, 10... lack tracks."""
    chips = np.array([cv2.resize(chip, (24, 24)) for chip in simulate_dataset(thermal, 17 * BATCH_SIZE, seed=1)[0]])
    decisions = [DecisionMessage("cannot_recognize", best="bird")] * BATCH_SIZE
    writer = RotatingMcapWriter(path, 256, None)
    for start in range(0, count, BATCH_SIZE):
        tracks = (
            [seq // CHIPS_PER_TRACK for seq in range(start, start + BATCH_SIZE)] if start % (10 * BATCH_SIZE) else None
        )
        message = build_chip_message(chips[start % len(chips) :][:BATCH_SIZE], "camera", start, track=tracks)
        writer.write_chunk([EncodedEntry.from_entry(RecordingEntry.from_message(message, start * 10**6, decisions))])
    writer.close()


def label_cards(request_json, count):
    """Label `count` cards as the page does: fetch cards, label them, and fetch more."""
    while count > 0:
        for card in request_json("GET", "/cards")["cards"][:count]:
            body = {"type": "save", "key": card["key"], "version": card["version"]}
            body["label"] = {"kind": "class", "name": "truck"}
            body["chip_ids"] = [chip["id"] for chip in card["chips"]]
            request_json("PUT", "/labels", body)
            count -= 1


def measure_review(chip_count):
    """Return the usages of opening a recording of `chip_count` chips, and of labelling a fixed fraction of it."""
    with tempfile.TemporaryDirectory() as directory:
        write_recording(recording := Path(directory, "recording"), chip_count)
        with open_page("review", recording, "--out", Path(directory, "labels")) as (server, request_json):
            opening = Usage(get_child_cpu_s(server), get_child_peak_mb(server))
            meter = ProcessMeter(server)
            label_cards(request_json, chip_count // CHIPS_PER_LABEL)
            return {"opening": opening, "labelling": meter.read_usage()._replace(startup_s=None)}


def iter_review_rows(workspace, chip_count=4_000):
    counts = [chip_count * scale for scale in SCALES]
    yield from iter_rows("`review`", "chips", counts, map(measure_review, counts))
