"""The processes of the camera soak: an RTSP camera, two network links, a site and Mosquitto, all on loopback."""

import getpass
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from paho.mqtt.client import CallbackAPIVersion, Client

from chipnode_export.simulation import video
from tests.harness import CliProcess, find_free_port, wait_until

FPS = 10
OBJECT_INTERVAL_S = 8
VISIBLE_S = 6
LANE_ROWS = (50, 90, 130)
"""Object `index` crosses the frame at row `LANE_ROWS[index % 3]`, from `index * OBJECT_INTERVAL_S` for `VISIBLE_S`."""


class ExternalProgram:
    """A program that can be started again after it has been killed."""

    def __init__(self, *command, **options):
        self._command = list(map(str, command))
        self._options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
        self.popen = subprocess.Popen(self._command, **self._options)

    def send_signal(self, signal_number):
        self.popen.send_signal(signal_number)

    def recover(self):
        """Resume the process if it is stopped, or start a new one if it has exited."""
        self.popen.send_signal(signal.SIGCONT)
        if self.popen.poll() is not None:
            self.popen = subprocess.Popen(self._command, **self._options)

    def close(self):
        self.popen.kill()
        self.popen.wait()


class SiteChild:
    """A process of the site, which `chipnode run` restarts itself."""

    def __init__(self, site, table_name):
        self._site = site
        self._pattern = rf"started \[{table_name}\] with process id (\d+)"

    def get_pid(self):
        return int(re.findall(self._pattern, "".join(self._site.log))[-1])

    def send_signal(self, signal_number):
        with suppress(ProcessLookupError):
            os.kill(self.get_pid(), signal_number)

    def recover(self):
        self.send_signal(signal.SIGCONT)


def write_rtsp_server_config(directory, port):
    """Write a configuration with which mediamtx serves only RTSP, on loopback at `port`. Return its path."""
    settings = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "paths": {"all_others": {}}}
    disabled_servers = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
    (directory / "mediamtx.yml").write_text(json.dumps(settings | disabled_servers))
    return directory / "mediamtx.yml"


class Camera(ExternalProgram):
    """mediamtx, and an ffmpeg that publishes the scene to it. The scene follows the clock, even during a fault."""

    def __init__(self, directory, port):
        self._frames = render_cycle()
        super().__init__("mediamtx", write_rtsp_server_config(directory, port), cwd=directory)
        self.started_s = None
        """The Unix time at which the first object appears. The scene is empty while this is `None`."""
        self._is_closed = False
        size = "x".join(map(str, video.FRAME_SIZE))
        arguments = (
            f"-use_wallclock_as_timestamps 1 -f rawvideo -pix_fmt gray -s {size} -r {FPS} -i - -fps_mode passthrough "
            f"-c:v libx264 -preset ultrafast -tune zerolatency -threads 1 -pix_fmt yuv420p -crf 18 -g {FPS} "
            f"-f rtsp -rtsp_transport tcp rtsp://127.0.0.1:{port}/sky"
        )
        self._encoder = ExternalProgram("ffmpeg", *arguments.split(), stdin=subprocess.PIPE, bufsize=0)
        threading.Thread(target=self._stream_frames, daemon=True).start()

    def close(self):
        self._is_closed = True
        self._encoder.close()
        super().close()

    def _stream_frames(self):
        empty_frames = self._frames[VISIBLE_S * FPS : OBJECT_INTERVAL_S * FPS]
        while not self._is_closed:
            frames = self._frames if self.started_s else empty_frames
            frame = frames[int((time.time() - (self.started_s or 0)) * FPS) % len(frames)]
            try:
                self._encoder.popen.stdin.write(frame.tobytes())
            except BrokenPipeError:  # ffmpeg exits when mediamtx does.
                time.sleep(0.5)
                if not self._is_closed:
                    self._encoder.recover()
            time.sleep(-time.time() % (1 / FPS))


def render_cycle():
    """Return the frames in which one object crosses each lane, in turn."""
    frames = []
    frame_count = OBJECT_INTERVAL_S * FPS
    for label, row in zip(video.KNOWN_CLASSES, LANE_ROWS, strict=True):
        trajectory = video.Trajectory(label, (50, row), (3, 0), 26, range(VISIBLE_S * FPS, frame_count))
        frames += [image for image, _ in video.render_frames([trajectory], frame_count)]
    return frames


class CameraRig(ExitStack):
    """The running processes. `events` has each event that reached an MQTT subscriber, by id."""

    def start(self, directory, bundle):
        camera_port, camera_link_port, node_port, node_link_port, broker_port = (find_free_port() for _ in range(5))
        relay_command = (sys.executable, Path(__file__).with_name("tcp_relay.py"))
        (directory / "mosquitto.conf").write_text(
            f"user {getpass.getuser()}\nlistener {broker_port} 127.0.0.1\nallow_anonymous true\n"
        )
        mosquitto = shutil.which("mosquitto") or "/usr/sbin/mosquitto"
        self.camera = self.enter_context(closing(Camera(directory, camera_port)))
        self.targets = {"camera": self.camera}
        for name, command in {
            "camera link": (*relay_command, camera_link_port, camera_port),
            "node link": (*relay_command, node_link_port, node_port),
            "broker": (mosquitto, "-c", directory / "mosquitto.conf"),
        }.items():
            self.targets[name] = self.enter_context(closing(ExternalProgram(*command)))
        self._subscribe(broker_port)
        # With `home_assistant`, events wait for the subscriber to reconnect after the broker's restart.
        (directory / "site.toml").write_text(
            f'[serve]\nbundles = ["{bundle}"]\npublish = "tcp://127.0.0.1:{node_port}"\n'
            f'[detect.gate]\nsources = ["rtsp://127.0.0.1:{camera_link_port}/sky"]\n'
            f'[alerts]\nconnect = ["tcp://127.0.0.1:{node_link_port}"]\nstate = "state"\njson = true\n'
            f'mqtt = "mqtt://127.0.0.1:{broker_port}"\nhome_assistant = true\n'
        )
        self.site = self.enter_context(CliProcess("run", directory / "site.toml"))
        self.site.wait_for_log("the site is running")
        self.children = {name: SiteChild(self.site, name) for name in ("serve", "detect.gate", "alerts")}
        self.targets |= {"node": self.children["serve"], "alerts": self.children["alerts"]}

    def _subscribe(self, broker_port):
        self.events = {}

        def store_event(_client, _data, message):
            event = json.loads(message.payload)
            self.events.setdefault(event["id"], event | {"picture": None, "snapshot": None})

        client = Client(CallbackAPIVersion.VERSION2)
        client.on_connect = lambda *_: client.subscribe("chipnode/event/#", qos=1)
        client.on_message = store_event
        client.reconnect_delay_set(1, 1)
        client.connect_async("127.0.0.1", broker_port)
        client.loop_start()
        self.callback(client.loop_stop)
        self.callback(client.disconnect)
        wait_until(client.is_connected, "Mosquitto")
