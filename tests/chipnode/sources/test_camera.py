"""`CameraSource` against HTTP and HTTPS servers on loopback."""

import http.server
import shutil
import socket
import ssl
import subprocess
import threading
import time
from contextlib import ExitStack, closing
from itertools import count, islice

import cv2
import imagezmq
import numpy as np
import pytest

from chipnode import ChipnodeError
from chipnode.protocol.validation import MAX_NAME_LENGTH
from chipnode.sources import camera
from chipnode.sources import imagezmq as imagezmq_source
from chipnode.sources.factory import open_sources
from chipnode.sources.multiplexer import multiplex_frames
from tests.ffmpeg import H264_ARGS, create_scene, encode_video
from tests.harness import find_free_port, require_tool, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:The demuxer did not use these options")


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(camera, "RECONNECT_DELAY_S", 0.01)
    monkeypatch.setattr(camera, "POLL_INTERVAL_S", 0.01)


@pytest.fixture
def serve():
    """A function that starts a server, and returns its HOST:PORT. `respond` takes each request's handler."""
    with ExitStack() as stack:

        def start_server(respond, tls_context=None):
            methods = {"do_GET": respond, "log_message": lambda *_: None}
            handler = type("Handler", (http.server.BaseHTTPRequestHandler,), methods)
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
            if tls_context:
                server.socket = tls_context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"127.0.0.1:{server.server_port}"

        yield start_server


def send_body(handler, body, has_length=True, content_type="application/octet-stream"):
    handler.send_response(200)
    handler.send_header("Content-Type", content_type)
    if has_length:
        handler.send_header("Content-Length", len(body))
    handler.end_headers()
    handler.wfile.write(body)


def encode_jpeg(seed=0):
    return cv2.imencode(".jpg", create_scene(seed))[1].tobytes()


def take_frames(source, frame_count):
    return list(islice(filter(None, islice(source, 200)), frame_count))


def test_camera_stays_live_when_a_reconnect_returns_a_file(serve, tmp_path):
    frames = [create_scene(seed) for seed in range(4)]
    stream = encode_video(tmp_path / "live.mp4", frames, f"{H264_ARGS} -g 2 -movflags frag_keyframe+empty_moov")
    file = encode_video(tmp_path / "file.mp4", frames, f"{H264_ARGS} -movflags +faststart")
    requests = count()

    def respond(handler):
        is_file = next(requests) == 1
        send_body(handler, (file if is_file else stream).read_bytes(), has_length=is_file)

    [source] = open_sources([f"http://{serve(respond)}/live.mp4"], (), None)
    received = take_frames(source, 14)
    assert (len(received), source.is_live) == (14, True)
    assert np.diff([(frame.index, frame.time_s) for frame in received], axis=0).min() > 0


@pytest.mark.parametrize(("path", "has_length"), [("snapshot.jpg", True), ("cgi?chn=1", True), ("cgi", False)])
def test_camera_polls_a_jpeg_url(serve, caplog, path, has_length):
    seeds = count()
    host = serve(lambda handler: send_body(handler, encode_jpeg(next(seeds)), has_length, "image/jpeg"))
    [source] = open_sources([f"http://{host}/{path}"], (), None)
    frames = take_frames(source, 4)
    assert [frame.index for frame in frames] == [0, 1, 2, 3]
    assert len({frame.pixels.tobytes() for frame in frames}) == 4
    assert (source.is_live, source.problem) == (True, None)
    assert "offline" not in caplog.text


def test_camera_times_mjpeg_by_the_clock(serve):
    def respond(handler):
        send_body(handler, b"", False, "multipart/x-mixed-replace;boundary=frame")
        for seed in range(8):
            jpeg = encode_jpeg(seed)
            headers = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
            handler.wfile.write(headers + jpeg + b"\r\n")
            time.sleep(0.15)

    [source] = open_sources([f"http://{serve(respond)}/video"], (), None)
    frames = take_frames(source, 8)
    assert frames[-1].time_s - frames[0].time_s > 0.4, "the declared 25 frames a second would give 0.28"


def test_camera_reads_a_recording_once(serve, tmp_path):
    clip = encode_video(tmp_path / "clip.mkv", [create_scene()] * 5, "-c:v ffv1", fps=10)
    [source] = open_sources([f"http://{serve(lambda handler: send_body(handler, clip.read_bytes()))}/a"], (), None)
    assert [frame.time_s for frame in take_frames(source, 6)] == [0, 0.1, 0.2, 0.3, 0.4]
    assert (source.is_live, source.ended, source.problem) == (False, True, None)


@pytest.mark.parametrize(("password", "is_accepted"), [("a#b/c", True), ("a%23b%2Fc", True), ("wrong#", False)])
def test_camera_sends_password_with_raw_delimiters(serve, caplog, password, is_accepted):
    def respond(handler):
        if handler.headers["Authorization"] == "Basic YWRtaW46YSNiL2M=":
            return send_body(handler, encode_jpeg())
        handler.send_response(401)
        handler.send_header("WWW-Authenticate", 'Basic realm="camera"')
        return handler.end_headers()

    [source] = open_sources([f"http://admin:{password}@{serve(respond)}/a"], (), None)
    assert bool(next(iter(source))) == is_accepted
    assert ("401" in caplog.text) != is_accepted
    assert password not in caplog.text


@pytest.mark.parametrize("name", ["clip.ts", "live.m3u8"])
def test_camera_verifies_certificate_with_ca_file(serve, tmp_path, name):
    encode_video(tmp_path / name, [create_scene()] * 10, H264_ARGS)
    openssl = require_tool(shutil.which("openssl"), "openssl")
    args = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=camera -keyout key.pem -out ca.pem"
    subprocess.run([openssl, *args.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    host = serve(lambda handler: send_body(handler, (tmp_path / handler.path[1:]).read_bytes()), context)
    url = f"https://{host}/{name}"
    [untrusted] = open_sources([url], (), None)
    assert next(iter(untrusted)) is None
    assert "--ca-file" in untrusted.problem
    [trusted] = open_sources([url], (), None, ca_file=tmp_path / "ca.pem")
    assert len(take_frames(trusted, 11)) == 10
    with pytest.raises(ChipnodeError, match=r"--ca-file .*key\.pem"):
        open_sources([url], (), None, ca_file=tmp_path / "key.pem")


def test_camera_is_independent_of_blocked_cameras(serve, monkeypatch):
    monkeypatch.setattr(camera, "OPEN_TIMEOUT_S", 600)
    working_url = f"http://{serve(lambda handler: send_body(handler, encode_jpeg()))}/a"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        silent_urls = [f"rtsp://127.0.0.1:{listener.getsockname()[1]}/{index}" for index in range(3)]
        sources = open_sources([*silent_urls, working_url], (), None)
        with closing(multiplex_frames(sources, paced=False)) as frames:
            assert [frame.source for frame in islice(filter(None, frames), 3)] == [sources[3]] * 3
            monkeypatch.setattr(camera, "FRAME_TIMEOUT_S", 0)
            assert (sources[0].problem, sources[0].get_offline_reasons()) == (None, {sources[0].sensor: "silent"})
            listener.close()


def test_camera_reports_black_image(serve, monkeypatch):
    monkeypatch.setattr("chipnode.sources.health.MIN_OUTAGE_DURATION_S", 0)
    jpeg = cv2.imencode(".jpg", np.zeros((48, 64), np.uint8))[1].tobytes()
    [source] = open_sources([f"http://{serve(lambda handler: send_body(handler, jpeg))}/a"], ["gate"], None)
    take_frames(source, 1)
    assert source.get_offline_reasons() == {"gate": "black"}
    assert "black" in source.problem


def test_camera_reports_missing_device(caplog, monkeypatch):
    [source] = open_sources(["/dev/v4l/by-id/no-such-camera"], ["gate"], None)
    assert next(iter(source)) is None
    assert "no-such-camera" in source.problem
    assert source.problem in caplog.text
    monkeypatch.setattr(camera, "SILENCE_TIMEOUT_S", 0)
    assert source.get_offline_reasons() == {"gate": "silent"}


def test_imagezmq_source_is_silent_until_a_sender_connects(monkeypatch):
    monkeypatch.setattr(imagezmq_source, "SILENCE_TIMEOUT_S", 0)
    endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    [source] = open_sources([endpoint], ["gate"], None)
    with closing(multiplex_frames([source], paced=False)) as frames, imagezmq.ImageSender(endpoint) as sender:
        next(frames)
        assert wait_until(source.get_offline_reasons) == {"gate": "silent"}
        sender.send_image("left", create_scene())
        wait_until(lambda: source.get_offline_reasons() == {"gate/left": "silent"})


def test_imagezmq_source_drops_frames_whose_prefixed_sensor_exceeds_the_protocol_limit():
    endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    [source] = open_sources([endpoint], ["gate"], None)
    longest_name = "x" * (MAX_NAME_LENGTH - len("gate/"))
    with closing(multiplex_frames([source], paced=False)) as frames, imagezmq.ImageSender(endpoint) as sender:
        next(frames)
        sender.send_image(f"{longest_name}x", create_scene())
        sender.send_image(longest_name, create_scene())
        assert next(filter(None, frames)).sensor == f"gate/{longest_name}"
    assert source.counts["damaged"] == 1


def test_camera_paces_live_hls_segments(serve, tmp_path):
    args = f"{H264_ARGS} -g 6 -hls_time 0.2 -hls_flags omit_endlist"
    encode_video(tmp_path / "live.m3u8", [create_scene(seed) for seed in range(12)], args)
    host = serve(lambda handler: send_body(handler, (tmp_path / handler.path[1:]).read_bytes()))
    [source] = open_sources([f"http://{host}/live.m3u8"], (), None)
    frames = take_frames(source, 4)
    assert source.is_live
    assert np.abs(frames[0].pixels - (16 + create_scene(6) * (219 / 255))).mean() < 5, "the latest segment is first"
    assert np.diff([frame.time_s for frame in frames]).min() > 0.016
