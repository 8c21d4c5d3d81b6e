"""Files that release 0.2.0 stored still open, and give the same results."""

import csv
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

from chipnode import Recognizer
from chipnode.files.datasets import list_labelled
from tests.browser import fetch, start_review
from tests.harness import find_free_port, run_cli, wait_until
from tests.receivers import WebhookServer

RELEASE_DIRECTORY = Path(__file__).parents[1] / "stored/release-0.2.0"
FLOAT_KEYS = "confidence", "masses", "threshold"


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_same_values(actual, expected):
    """Compare every key of `expected`. A later release may add keys."""
    for key, value in expected.items():
        assert actual[key] == (pytest.approx(value, abs=1e-3) if key in FLOAT_KEYS else value), key


@pytest.mark.parametrize("name", ["thumbnail", "overview", "imported", "two-bands"])
def test_bundle_keeps_id_and_decisions(name):
    recognizer = Recognizer.load(RELEASE_DIRECTORY / f"{name}.chipnode")
    with np.load(RELEASE_DIRECTORY.parent / f"recipes-v1/{recognizer.manifest.modality}-chips.npz") as archive:
        chips = list(archive.values())
    if name == "two-bands":
        chips = [(chip[..., None].astype(np.float32) * np.float32([0.25, 1])) ** 2 for chip in chips]
    expected = json.loads((RELEASE_DIRECTORY / f"{name}-decisions.json").read_text())
    assert recognizer.bundle.id == expected["id"]
    decisions = msgspec.to_builtins(recognizer.classify(chips, masses=True))
    for decision, expected_decision in zip(decisions, expected["decisions"], strict=True):
        assert_same_values(decision, expected_decision)


def run_stored_detector(source):
    return parse_json_lines(
        run_cli("detect", source, "--model", "detector.chipnode", "--json", cwd=RELEASE_DIRECTORY).stdout
    )


def group_by_track(lines):
    """Return the lines of each track by frame. The tracks are ordered by label, as their ids have a random prefix."""
    tracks = {}
    for line in lines:
        tracks.setdefault(line["track"], {})[line["frame"]] = line
    return sorted(tracks.values(), key=lambda track: track[max(track)]["track_label"])


def test_detector_keeps_detections_in_still_image():
    expected_lines = parse_json_lines((RELEASE_DIRECTORY / "detector-still-detections.jsonl").read_text())
    for line, expected in zip(run_stored_detector("still.png"), expected_lines, strict=True):
        assert_same_values(line, expected)


def test_detector_keeps_objects_and_labels_in_video():
    """The tracker differs from that release's, so boxes and confirmation times may differ slightly.

    The stored boxes jitter by up to 3 px around a straight path, and a track is confirmed on a key frame, which can be
    two frames later.
    """
    expected_lines = parse_json_lines((RELEASE_DIRECTORY / "detector-detections.jsonl").read_text())
    tracks = group_by_track(run_stored_detector("clip.mkv"))
    for track, expected_track in zip(tracks, group_by_track(expected_lines), strict=True):
        assert abs(min(track) - min(expected_track)) <= 2
        assert list(track) == list(range(min(track), max(expected_track) + 1))
        for frame_index in track.keys() & expected_track.keys():
            line = track[frame_index]
            expected = expected_track[frame_index]
            assert line["box"] == pytest.approx(expected["box"], abs=3)
            assert_same_values(line, {key: expected[key] for key in ("label", "track_label", "model", "sensor")})


def test_alerts_journal_delivers_backlog(start_command, tmp_path):
    state_directory = shutil.copytree(RELEASE_DIRECTORY / "alerts", tmp_path / "state")
    _, *backlog = parse_json_lines((RELEASE_DIRECTORY / "alerts-events.jsonl").read_text())
    with WebhookServer() as server:
        # The stored backlog belongs to another port, so it is stranded until it is explicitly reassigned.
        node_endpoint = f"tcp://127.0.0.1:{find_free_port()}"
        arguments = ("--connect", node_endpoint, "--webhook", server.url, "--state", state_directory)
        alerts = start_command("alerts", *arguments)
        backlog_id = alerts.wait_for_log(rf"{len(backlog)} events are stranded.*--reassign-backlog (\w+)")[1]
        wait_until(lambda: server.events)
        assert alerts.stop() == 0
        assert (server.events[0]["reason"], server.events[0]["count"]) == ("stranded", len(backlog))
        assert not {event["id"] for event in server.events} & {event["id"] for event in backlog}
        server.events.clear()

        start_command("alerts", *arguments, "--reassign-backlog", backlog_id)
        wait_until(lambda: len(server.events) >= len(backlog))
    for event, expected in zip(server.events, backlog, strict=False):
        assert_same_values(event, expected)
        assert event["picture"] or event["event"] != "start"


def test_review_directory_keeps_labels(start_command, tmp_path):
    output_directory = shutil.copytree(RELEASE_DIRECTORY / "review", tmp_path / "review")
    _, url = start_review(start_command, RELEASE_DIRECTORY / "recording.mcap", output_directory)
    cards = json.load(fetch(f"{url.rstrip('/')}/cards?show=all"))["cards"]
    assert {
        card["key"]: card["label"] | {"looks": [index for index, chip in enumerate(card["chips"]) if chip["label"]]}
        for card in cards
    } == json.loads((RELEASE_DIRECTORY / "review-labels.json").read_text())
    with (output_directory / "unknown.csv").open(newline="") as file:
        assert [row["track"] for row in csv.DictReader(file)] == ["third"]
    labels = sorted(entry.label for entry in list_labelled(output_directory / "chips.csv"))
    assert labels == [*['=fire engine, "red"'] * 2, "tank", "tank"]
