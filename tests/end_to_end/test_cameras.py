"""`chipnode detect` on real sources: files, imagezmq senders, and an RTSP server on loopback."""

import functools
import http.server
import json
import shutil
import subprocess
import threading

import cv2
import imagezmq
import numpy as np
import pytest

from chipnode.files.video import read_frames
from chipnode_export.simulation.video import write_video
from tests.harness import (
    EPHEMERAL_ENDPOINT,
    RawConsumer,
    find_free_port,
    require_tool,
    run_cli,
    run_cli_expecting_error,
    wait_until,
)

FRAME_COUNT = 30


def get_center(index):
    return 40 + 2 * index, 60


def create_frame(index, is_empty=False):
    """Return 16-bit counts of a noisy sky, with a warm object at `get_center(index)` unless `is_empty`."""
    sky = np.random.default_rng(index).normal(8000, 3, (120, 160))
    if not is_empty:
        cv2.ellipse(sky, get_center(index % FRAME_COUNT), (6, 3), 0, 0, 360, 8200, cv2.FILLED)
    return cv2.GaussianBlur(sky, (0, 0), 0.7).astype(np.uint16)


def contains_point(box, point):
    return all(start <= value <= start + length for start, length, value in zip(box, box[2:], point, strict=False))


def parse_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(
        tmp_path_factory.mktemp("clips") / "sky.mkv", [create_frame(index) for index in range(FRAME_COUNT)]
    )


def test_detect_prints_and_draws_video_detections(thermal_bundle, clip, tmp_path):
    records = parse_lines(run_cli("detect", clip, "--model", thermal_bundle, "--json", "--draw", tmp_path / "out.mp4"))
    assert len(records) >= FRAME_COUNT - 5
    assert all(contains_point(line["box"], get_center(line["frame"])) for line in records)
    assert len({line["track"] for line in records} - {None}) == 1
    assert {(line["path"], line["sensor"]) for line in records} == {(str(clip), "sky")}
    assert {"outcome", "label", "best", "confidence", "track_label"} <= records[0].keys()
    assert len(list(read_frames(tmp_path / "out.mp4"))) == FRAME_COUNT


def test_detect_applies_ignored_regions_by_sensor(thermal_bundle, clip):
    options = ("--sensor", "left", "--sensor", "right", "--ignore", "left=0,0,160,120", "--ignore", "0,0,70,120")
    records = parse_lines(run_cli("detect", clip, clip, "--model", thermal_bundle, "--json", *options))
    assert {line["sensor"] for line in records} == {"right"}
    assert min(get_center(line["frame"])[0] for line in records) >= 68


def test_detect_continues_after_unreadable_file(thermal_bundle, tmp_path):
    (tmp_path / "bad.mp4").write_bytes(b"not a video")
    cv2.imwrite(str(tmp_path / "still.png"), create_frame(0))
    sources = (tmp_path / "bad.mp4", tmp_path / "still.png")
    result = run_cli("detect", *sources, "--model", thermal_bundle, "--json", "--draw", tmp_path / "out", check=False)
    [line] = parse_lines(result)
    assert (line["frame"], line["track"], line["track_label"]) == (0, None, None)
    assert contains_point(line["box"], get_center(0))
    assert result.returncode == 1
    assert "bad.mp4" in result.stderr.splitlines()[-1]
    assert np.ptp(cv2.imread(str(tmp_path / "out/0001-still.png")), axis=2).any(), "a coloured box is drawn"


def test_detect_fails_when_file_job_is_interrupted(start_command, thermal_bundle, clip):
    detect = start_command("detect", *[clip] * 500, "--model", thermal_bundle, "--json")
    wait_until(lambda: detect.output)
    assert detect.stop() == 130


def test_detect_rejects_drawing_over_source(thermal_bundle, clip):
    assert "overwritten" in run_cli_expecting_error("detect", clip, "--model", thermal_bundle, "--draw", clip)


def test_detect_redacts_password_in_usage_error(thermal_bundle):
    assert "hunter2" not in run_cli_expecting_error(
        "detect", "--model", thermal_bundle, "--fps", "rtsp://admin:hunter2@127.0.0.1:9"
    )


def test_detect_reads_file_url_once(thermal_bundle, clip):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=clip.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = run_cli("detect", f"http://127.0.0.1:{server.server_port}/{clip.name}", "--model", thermal_bundle)
        server.shutdown()
    assert f"frames {FRAME_COUNT}, skipped 0" in result.stderr


def test_detect_matches_node_decisions(start_command, context, thermal_bundle, clip):
    node = start_command("serve", thermal_bundle, "--budget-ms", 60_000)
    consumer = RawConsumer(context, node.publish)
    local_records = parse_lines(run_cli("detect", clip, "--model", thermal_bundle, "--to", node.listen, "--json"))
    sent_count = consumer.wait_for_status(lambda status: status["counts"]["received"] > 10)["counts"]["received"]
    decisions = consumer.receive_messages(sent_count)
    records_by_frame = {record["frame"]: record for record in local_records}
    keys = ("sensor", "box", "track", "label", "best")
    for decision in decisions:
        record = records_by_frame[decision["meta"]["frame"]]
        assert [decision[key] for key in keys] == [record[key] for key in keys]
        assert decision["confidence"] == pytest.approx(record["confidence"], abs=1e-4)


def test_detect_sends_heartbeats_only_for_working_senders(start_command, context, thermal_bundle):
    node = start_command("serve", thermal_bundle, "--stale-s", 2.5)
    detect = start_command(
        "detect", EPHEMERAL_ENDPOINT, "--model", thermal_bundle, "--to", node.listen, "--publish", EPHEMERAL_ENDPOINT
    )
    hub = detect.wait_for_log(r"imagezmq frames on (\S+)")[1]
    console = RawConsumer(context, detect.wait_for_log(r"console on (\S+)")[1], ["frame/"])
    consumer = RawConsumer(context, node.publish, ["health/"])
    done = threading.Event()

    def send_frames():
        with imagezmq.ImageSender(hub) as sender:
            for index in range(10):
                sender.send_image("failing", create_frame(index))
            while not done.wait(0.1):
                sender.send_image("empty", create_frame(0, is_empty=True))

    camera = threading.Thread(target=send_frames, daemon=True)
    camera.start()

    def get_expected_sensors():
        sensors = consumer.receive_messages(1, "health/")[0]["sensors"]
        return (
            sensors
            if sensors.get("failing", {}).get("stale") and not sensors.get("empty", {"stale": True})["stale"]
            else None
        )

    assert not any(wait_until(get_expected_sensors)["empty"]["counts"].values())
    console.wait_for_status(lambda status: "'failing'" in "".join(status["problems"]))
    done.set()
    camera.join()
    previews = {message["sensor"]: message for topic, message in console.unread if topic.startswith("frame/")}
    assert (previews["empty"]["width"], previews["empty"]["height"], previews["empty"]["boxes"]) == (160, 120, [])
    assert cv2.imdecode(np.frombuffer(previews["empty"]["picture"], np.uint8), 0).shape == (120, 160)
    assert detect.stop() == 0


def test_detect_reports_missing_device_to_node(start_command, context, thermal_bundle):
    node = start_command("serve", thermal_bundle, "--stale-s", 1.5)
    start_command(
        "detect", "/dev/v4l/by-id/no-such-camera", "--sensor", "gate", "--model", thermal_bundle, "--to", node.listen
    )
    RawConsumer(context, node.publish).wait_for_status(lambda status: status["stale"] == ["gate"])


@pytest.fixture
def rtsp(tmp_path):
    """The URL of a mediamtx server that requires a password, and a function that starts its camera."""
    server, ffmpeg = (require_tool(shutil.which(name), name) for name in ("mediamtx", "ffmpeg"))
    address = f"127.0.0.1:{find_free_port()}"
    processes = []
    user = {"user": "admin", "pass": "hunter2", "permissions": [{"action": "publish"}, {"action": "read"}]}
    settings = {"rtspAddress": address, "rtspTransports": ["tcp"], "authInternalUsers": [user], "paths": {"sky": {}}}
    settings |= dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
    (tmp_path / "server.yml").write_text(json.dumps(settings))
    with (log := tmp_path / "server.log").open("w") as file:
        processes.append(subprocess.Popen([server, tmp_path / "server.yml"], stdout=file))
    wait_until(lambda: address in log.read_text())
    clip = write_video(
        tmp_path / "sky.mkv", [(create_frame(index) - 7950).astype(np.uint8) for index in range(FRAME_COUNT)]
    )
    url = f"rtsp://admin:hunter2@{address}/sky"

    def start_camera():
        output_args = ["-c:v", "libx264", "-preset", "ultrafast", "-pix_fmt", "yuv420p", "-g", "10", "-threads", "1"]
        input_args = [ffmpeg, "-nostdin", "-loglevel", "quiet", "-re", "-stream_loop", "-1", "-i", clip]
        processes.append(subprocess.Popen([*input_args, *output_args, "-f", "rtsp", "-rtsp_transport", "tcp", url]))
        return processes[-1]

    yield url, start_camera
    for process in processes:
        process.kill()
        process.wait()


def test_detect_reconnects_to_rtsp_camera_and_redacts_password(start_command, thermal_bundle, rtsp):
    url, start_camera = rtsp
    camera = start_camera()
    detect = start_command("detect", url, "--model", thermal_bundle, "--json")
    wait_until(lambda: len(detect.output) > 5)
    camera.kill()
    detect.wait_for_log("is offline")
    initial_line_count = len(detect.output)
    start_camera()
    wait_until(lambda: len(detect.output) > initial_line_count + 5)
    assert detect.stop() == 0
    records = [json.loads(line) for line in detect.output]
    assert {line["path"] for line in records} == {url.replace("admin:hunter2@", "")}
    assert [line["frame"] for line in records] == sorted(line["frame"] for line in records)
    assert "sending frames again" in "".join(detect.log)
    assert "hunter2" not in "".join(detect.log + detect.output)


def test_detect_sends_url_credentials_only_to_the_camera(start_command, context, thermal_bundle, clip, tmp_path):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    node = start_command("serve", thermal_bundle, "--budget-ms", 60_000, "--record", tmp_path)
    consumer = RawConsumer(context, node.publish)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=clip.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        location = f"127.0.0.1:{server.server_port}/{clip.name}"
        url = f"http://SECRET@{location}?u=SECRET&p=S3&SECRET"
        result = run_cli("detect", url, "--model", thermal_bundle, "--json", "--to", node.listen)
        server.shutdown()
    decisions = consumer.receive_messages(10)
    node.stop()
    assert requests[0].endswith("?u=SECRET&p=S3&SECRET")
    assert {decision["meta"]["path"] for decision in decisions} == {f"http://{location}"}
    recording = b"".join(path.read_bytes() for path in tmp_path.glob("*.mcap")).decode("latin-1")
    assert location in recording
    assert "SECRET" not in result.stdout + result.stderr + recording + "".join(node.log)
