"""`chipnode detect` as the feed of a real node and `alerts`: its events, its metrics and its reloading."""

import base64
import itertools
import json
import shutil
import threading
import time
from collections import Counter
from urllib.request import urlopen

import cv2
import imagezmq
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from chipnode.recognition.bundle import Bundle
from chipnode_export.simulation.video import FRAME_SIZE, Trajectory, render_frames, write_video
from tests.harness import (
    EPHEMERAL_ENDPOINT,
    LONG_BUDGET_ARGS,
    TIMEOUT_S,
    RawConsumer,
    run_cli,
    run_cli_expecting_error,
    wait_until,
)
from tests.receivers import WebhookServer

DRONE = Trajectory("drone", (100, 80), (0.5, 0.0), 24)


def render_images(trajectories, frame_count):
    return [image for image, _ in render_frames(trajectories, frame_count)]


def read_metrics(url):
    """Return each sample at `url`, by its name without the common prefix, its sensor and its reason."""
    with urlopen(url, timeout=TIMEOUT_S) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (sample.name.removeprefix("chipnode_detect_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_detect_raises_one_alert_with_snapshot_per_object_of_video_and_still(
    start_command, context, video_bundle, tmp_path
):
    images = render_images([DRONE], 30)
    clip = write_video(tmp_path / "gate.mkv", images)
    cv2.imwrite(str(tmp_path / "still.png"), images[0])
    node = start_command("serve", video_bundle, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish, ["health/"])
    with WebhookServer() as webhook:
        start_command("alerts", "--connect", node.publish, "--webhook", webhook.url).wait_for_event("node_connected")
        run_cli("detect", clip, tmp_path / "still.png", "--model", video_bundle, "--to", node.listen)
        wait_until(lambda: sum(event["event"] == "end" for event in webhook.events) >= 2)
    for sensor in ("gate", "files"):
        events = [event for event in webhook.events if event["sensors"] == [sensor]]
        assert [(event["event"], event["label"]) for event in events] == [("start", "drone"), ("end", "drone")]
        assert events[0]["model"] == Bundle.load(video_bundle).id
        snapshot = cv2.imdecode(np.frombuffer(base64.b64decode(events[0]["snapshot"]), np.uint8), cv2.IMREAD_COLOR)
        assert snapshot.shape[1::-1] == FRAME_SIZE

    def get_finished_sensors():
        sensors = consumer.receive_messages(1, "health/")[0]["sensors"]
        return {name for name, health in sensors.items() if health.get("finished")}

    wait_until(lambda: get_finished_sensors() == {"gate", "files"})


def test_detect_keeps_hovering_object_through_gaps_in_frames(start_command, video_bundle):
    node = start_command("serve", video_bundle, *LONG_BUDGET_ARGS)
    alerts = start_command("alerts", "--connect", node.publish, "--json")
    alerts.wait_for_event("node_connected")
    detect = start_command("detect", EPHEMERAL_ENDPOINT, "--model", video_bundle, "--to", node.listen, "--json")
    frames = itertools.cycle(render_images([DRONE._replace(velocity=(0.0, 0.0))], 20))
    empty_frames = itertools.cycle(render_images([], 20))

    def get_object_events():
        return [event for event in map(json.loads, alerts.output) if event["object"]]

    def count_detections_by_track():
        return Counter(json.loads(line)["track"] for line in detect.output)

    with imagezmq.ImageSender(detect.wait_for_log(r"imagezmq frames on (\S+)")[1]) as sender:

        def send_until(images, condition):
            wait_until(lambda: sender.send_image("gate", next(images)) and condition())

        send_until(frames, get_object_events)
        for gap_count, gap_s in enumerate((2.1, 3), start=1):
            time.sleep(gap_s)  # The gap is the input: an imagezmq frame's capture time is its arrival.
            send_until(frames, lambda index=gap_count: [*count_detections_by_track().values(), 0][index] > 100)
        send_until(empty_frames, lambda: get_object_events()[-1]["event"] == "end")
    assert len(count_detections_by_track()) == 3
    assert [(event["event"], event["label"]) for event in get_object_events()] == [("start", "drone"), ("end", "drone")]


def test_detect_serves_metrics_and_reloads_without_ending_tracks(start_command, video_bundle, sar_bundle, tmp_path):
    bundle = Bundle.load(video_bundle)
    model = shutil.copy(video_bundle, tmp_path / "model.chipnode")
    detect = start_command(
        "detect", EPHEMERAL_ENDPOINT, "--model", model, "--json", "--http", 0, "--ignore", "200,0,120,150"
    )
    url = detect.wait_for_log(r"metrics on (\S+)/metrics")[1]
    hub = detect.wait_for_log(r"imagezmq frames on (\S+)")[1]
    images = render_images([DRONE._replace(velocity=(0.0, 0.0)), Trajectory("drone", (260, 80), length=24)], 10)
    done = threading.Event()

    def send_frames():
        with imagezmq.ImageSender(hub) as sender:
            while not done.is_set():
                for image in images:
                    sender.send_image("gate", image)
                    done.wait(0.05)

    def wait_for_model(model_id):
        line_count = len(detect.output)
        wait_until(lambda: any(json.loads(line)["model"] == model_id for line in detect.output[line_count:]))

    camera = threading.Thread(target=send_frames, daemon=True)
    camera.start()
    wait_for_model(bundle.id)
    model.write_bytes(b"not a bundle")
    assert str(model) in run_cli_expecting_error("reload", detect.popen.pid)
    shutil.copy(sar_bundle, model)
    assert "sar" in run_cli_expecting_error("reload", detect.popen.pid)
    wait_for_model(bundle.id)
    new_bundle = bundle.with_attachment("note.txt", b"retrained")
    new_bundle.save(model)
    run_cli("reload", detect.popen.pid)
    assert new_bundle.id != bundle.id
    wait_for_model(new_bundle.id)
    assert len({json.loads(line)["track"] for line in detect.output}) == 1

    metrics = read_metrics(f"{url}/metrics")
    assert metrics["frames_total", "gate"] >= metrics["detections_total", "gate"] > 0
    assert metrics["tracks_total", "gate"] == 1
    assert metrics["rejected_candidates_total", "ignored", "gate"] > 0
    assert metrics["offline", "", "gate"] == 0
    assert urlopen(f"{url}/healthz", timeout=TIMEOUT_S).status == 200
    done.set()
    camera.join()
    wait_until(lambda: read_metrics(f"{url}/metrics").get(("offline", "silent", "gate")))
    assert detect.stop() == 0


def test_reload_does_not_signal_process_without_bundle(start_command):
    alerts = start_command("alerts", "--connect", "ipc://@chipnode-test-no-node")
    assert str(alerts.popen.pid) in run_cli_expecting_error("reload", alerts.popen.pid)
    wait_until(lambda: alerts.output)
    assert alerts.stop() == 0
