"""End-to-end tests of tracks. The objects are simulated, as no paired radar and thermal data is available."""

import json

import msgpack
import numpy as np
import pytest
import zmq

from chipnode import Recognizer
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.track_policy import TrackPolicy
from chipnode_export.dataset import ChipDataset
from chipnode_export.simulation import radar, thermal, video
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recipe import load_recipe
from tests.harness import EPHEMERAL_ENDPOINT, LONG_BUDGET_ARGS, RawConsumer, RawFeed, run_cli, run_cli_expecting_error

SIMULATORS = {"sar": radar, "thermal": thermal}


@pytest.fixture(scope="module")
def camera_bundle(tmp_path_factory):
    """A thermal bundle that shares `tank` and `truck` with the radar bundle, lacks `carrier`, and adds `ferry`."""
    labels = ("ferry", "tank", "truck")
    path = tmp_path_factory.mktemp("camera") / "camera.chipnode"
    chips = [chip for label in labels for chip in thermal.simulate_chips(label, 20)]
    train_bundle(ChipDataset(chips, np.repeat(labels, 20)), load_recipe("thermal")).save(path)
    return path


def send_observations(feed, modality, label, track, chip_count=4):
    chips = SIMULATORS[modality].simulate_chips(label, chip_count, seed=5)
    feed.send(chips, sensor=modality, modality=modality, track=track)


def start_fuse(start_command, *endpoints):
    connect_args = [argument for endpoint in endpoints for argument in ("--connect", endpoint)]
    fuse = start_command("fuse", *connect_args, "--publish", EPHEMERAL_ENDPOINT)
    return fuse, fuse.wait_for_log(r"tracks on (.*)\n")[1]


def test_node_fuses_radar_and_thermal_observations(start_command, context, sar_bundle, camera_bundle):
    node = start_command("serve", sar_bundle, camera_bundle, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish, ["track/"])
    feed = RawFeed(context, node.listen)
    cases = {
        "in both bundles": ("tank", "tank", "tank", None),
        "in radar bundle": ("carrier", "carrier", "carrier", None),
        "in camera bundle": ("ferry", "ferry", "ferry", None),
        "in neither bundle": ("crane", "crane", None, "unfamiliar"),
        "conflicting": ("tank", "truck", None, "conflict"),
    }
    for track_id, (radar_label, camera_label, expected_label, expected_reason) in cases.items():
        send_observations(feed, "sar", radar_label, None)
        send_observations(feed, "sar", radar_label, track_id)
        send_observations(feed, "thermal", camera_label, track_id)
        tracks = consumer.receive_messages(8, "track/")
        assert [(track["track"], track["looks"]) for track in tracks] == [(track_id, count) for count in range(1, 9)]
        last_message = tracks[-1]
        assert (last_message["label"], last_message["reason"], sorted(last_message["sensors"])) == (
            expected_label,
            expected_reason,
            ["sar", "thermal"],
        )
        assert last_message["outcome"] == ("recognized" if expected_label else "cannot_recognize")
        assert (last_message["conflict"] > 0.5) == (expected_reason == "conflict")


def test_track_rejects_duplicates_and_recovers_after_id_reuse(start_command, context, sar_bundle, radar_chips):
    decisions = Recognizer.load(sar_bundle).classify(radar_chips)
    rejected_chip = radar_chips[
        np.argmax([decision.confidence if decision.label is None else -1 for decision in decisions])
    ]
    node = start_command("serve", sar_bundle, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish, ["track/a%2Fb/"])
    feed = RawFeed(context, node.listen)

    feed.send([rejected_chip] * 100, sensor="sar", track="a/b")
    assert {track["outcome"] for track in consumer.receive_messages(100, "track/")} == {"cannot_recognize"}
    for label in "tank", "truck":
        send_observations(feed, "sar", label, "a/b", chip_count=20)
        assert consumer.receive_messages(20, "track/")[-1]["label"] == label
    feed.send(np.full((8, 8), np.nan), sensor="sar", track="a/b")
    (track,) = consumer.receive_messages(1, "track/")
    assert (track["label"], track["looks"]) == ("truck", 141)


def test_lossless_node_does_not_wait_for_track_consumer(start_command, context, sar_bundle, radar_chips):
    node = start_command("serve", sar_bundle, "--pull")
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen, kind=zmq.PUSH)
    for seq in range(3):
        feed.send(radar_chips[seq], seq, track="a")
        assert consumer.receive_messages(1)[0]["seq"] == seq


def test_fuse_combines_two_nodes_and_reports_stopped_node(start_command, context, sar_bundle, camera_bundle):
    nodes = [start_command("serve", bundle, *LONG_BUDGET_ARGS) for bundle in (sar_bundle, camera_bundle)]
    fuse, fuse_endpoint = start_fuse(start_command, *(node.publish for node in nodes))
    consumer = RawConsumer(context, fuse_endpoint, ["track/"])
    consumer.wait_for_status(lambda status: len(status["models"]) == 2)
    watch = start_command("watch", "--connect", fuse_endpoint, "--tracks", "--json", "--count", 16)
    watch.wait_for_log("watching|still waiting")

    for node, modality, second_label in zip(nodes, SIMULATORS, ("tank", "truck"), strict=True):
        feed = RawFeed(context, node.listen)
        send_observations(feed, modality, "tank", 1)
        send_observations(feed, modality, second_label, 2)
    tracks = consumer.receive_messages(16, "track/")
    latest_by_track = {track["track"]: track for track in tracks}
    assert (latest_by_track[1]["label"], latest_by_track[1]["looks"], len(latest_by_track[1]["sensors"])) == (
        "tank",
        8,
        2,
    )
    assert latest_by_track[2]["reason"] == "conflict"
    assert watch.wait() == 0
    assert [json.loads(line) for line in watch.output] == tracks

    nodes[0].stop()
    status = consumer.wait_for_status(lambda status: len(status["models"]) == 1)
    assert status["counts"]["received"] == 16
    (problem,) = status["problems"]
    assert "1 of 2" in problem
    assert fuse.stop() == 0


def test_fuse_reports_invalid_decision_and_continues(start_command, context):
    external_node = RawFeed(context, EPHEMERAL_ENDPOINT, bind=True)
    _, fuse_endpoint = start_fuse(start_command, external_node.address)
    consumer = RawConsumer(context, fuse_endpoint, ["track/"])
    while external_node.socket.recv() != b"\x01decision/":
        pass
    decision = {"outcome": "recognized", "label": "a", "confidence": 0.9, "sensor": "s", "track": "t"}
    for masses in {"a": -1.0}, {"<frame>": 0.0, "a": 0.95, "<other>": 0.0, "b": 0.05}:
        external_node.socket.send_multipart([b"decision/s/", msgpack.packb(decision | {"masses": masses})])
    assert [track["label"] for track in consumer.receive_messages(2, "track/")] == [None, "a"]
    consumer.wait_for_status(lambda status: any("`masses`" in problem for problem in status["problems"]))


def test_fuse_rejects_invalid_endpoint():
    assert "north-gate" in run_cli_expecting_error("fuse", "--connect", "north-gate", "--publish", EPHEMERAL_ENDPOINT)


def test_evaluate_reports_track_metrics(sar_bundle, radar_directory):
    metrics = json.loads(run_cli("evaluate", sar_bundle, radar_directory, "--looks", 5, "--json").stdout)
    assert metrics["tracks"]["accuracy"] == 1
    assert metrics["tracks"]["accepted"] >= metrics["accepted"]


def test_node_fuse_and_detect_agree_on_tracks_with_motion(start_command, context, video_bundle, tmp_path):
    bundle = Bundle.load(video_bundle)
    classes = bundle.manifest.classes
    # This model overrules the levels in favour of the first class, once the motion has been measured.
    motion_coefficients = ((0.0, 0.0, 0.0, 30.0), *[(0.0,) * 4] * (len(classes) - 1))
    policy = TrackPolicy((0.2,) * len(classes), motion_coefficients=motion_coefficients)
    bundle.replace_manifest_fields(tracks=policy).save(model := tmp_path / "sky.chipnode")
    clip = video.write_video(tmp_path / "clip.avi", (image for image, _ in video.simulate_frames(25, seed=11)))
    node = start_command("serve", model, *LONG_BUDGET_ARGS)
    _, fuse_endpoint = start_fuse(start_command, node.publish)
    node_consumer = RawConsumer(context, node.publish, ["decision/", "track/"])
    fuse_consumer = RawConsumer(context, fuse_endpoint, ["track/"])
    fuse_consumer.wait_for_status(lambda status: status["models"])
    lines = run_cli("detect", clip, "--model", model, "--to", node.listen, "--json").stdout.splitlines()
    records = {(record["track"], record["frame"]): record for record in map(json.loads, lines)}

    decisions = node_consumer.receive_messages(30)
    node_tracks, fuse_tracks = (consumer.receive_messages(30, "track/") for consumer in (node_consumer, fuse_consumer))
    labels = [track["label"] for track in node_tracks]
    assert labels == [track["label"] for track in fuse_tracks]
    assert labels == [records[decision["track"], decision["meta"]["frame"]]["track_label"] for decision in decisions]
    assert decisions[-1]["track_evidence"]["masses"][classes[0]] > 0.99
    assert len({*labels[:9]}) > 1
    assert {track["best"] for track in node_tracks[-3:]} == {classes[0]}
