"""Street cameras under `chipnode run`, from RTSP to alerts: `python -m benchmarks.speed_cameras [--cameras N...]`.

It needs CHIPNODE_DATA, mediamtx and ffmpeg. Each camera plays the clips of `street-test` in a loop, from another clip,
at 30 frames a second. ffmpeg copies the stored H.264 stream to mediamtx on loopback, and both share the site's cores.
"""

import argparse
import json
import math
import re
import socket
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.request import urlopen

import numpy as np

from benchmarks import bundles
from benchmarks.camera_rig import ExternalProgram, SiteChild, write_rtsp_server_config
from benchmarks.utils import exit_on_violations, get_list_path, get_process_cpu_s, print_table
from chipnode.files.annotations import read_boxes
from chipnode.files.video import DEFAULT_FPS
from tests.harness import CliProcess, find_free_port, wait_until

REQUIRED_CAMERA_COUNT = 8
MAX_SKIPPED_RATE = 0.01
"""The benchmark fails if a site of up to `REQUIRED_CAMERA_COUNT` cameras skips this fraction of its frames."""
WARM_UP_S = 3


class SiteMetrics(NamedTuple):
    """The totals of one site over the measured interval."""

    frame_rate: float
    """The frames processed in a second, for each camera."""
    skipped_rate: float
    """The fraction of the frames played that `detect` did not process, wherever they were lost."""
    start_count: int
    cpu_us: dict[str, float]
    """By program, the CPU time for each frame processed."""


def start_cameras(stack, directory, camera_count):
    """Start mediamtx, and one ffmpeg that publishes every camera. Return both programs, and the cameras' URLs."""
    port = find_free_port()
    server = ExternalProgram("mediamtx", write_rtsp_server_config(directory, port), cwd=directory)
    stack.enter_context(closing(server))
    clip_paths = list(dict.fromkeys(frame.path.resolve() for frame in read_boxes(get_list_path("street-test"))))
    urls = [f"rtsp://127.0.0.1:{port}/camera{index}" for index in range(camera_count)]
    inputs = []
    outputs = []
    for index, url in enumerate(urls):
        first = index * len(clip_paths) // camera_count
        playlist = directory / f"camera{index}.txt"
        playlist.write_text("".join(f"file '{path}'\n" for path in clip_paths[first:] + clip_paths[:first]))
        inputs += ["-re", "-stream_loop", -1, "-f", "concat", "-safe", 0, "-i", playlist]
        outputs += ["-map", index, "-c", "copy", "-f", "rtsp", "-rtsp_transport", "tcp", url]
    wait_for_port(port)
    publisher = stack.enter_context(closing(ExternalProgram("ffmpeg", "-nostdin", *inputs, *outputs)))
    return [server, publisher], urls


def wait_for_port(port):
    def is_listening():
        with socket.socket() as connection:
            return not connection.connect_ex(("127.0.0.1", port))

    wait_until(is_listening, "mediamtx")


def read_frame_count(metrics_url):
    """Return the number of frames that the `detect` process at `metrics_url` has processed, and the time."""
    with urlopen(metrics_url) as response:
        count = re.search(r"^chipnode_detect_frames_total\S* (\S+)", response.read().decode(), re.MULTILINE)[1]
    return float(count), time.monotonic()


def measure_site(bundle_path, camera_count, duration_s):
    """Run a site with `camera_count` cameras, and return its `SiteMetrics` over `duration_s`."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        programs, urls = start_cameras(stack, directory, camera_count)
        tables = [f'[serve]\nbundles = ["{bundle_path}"]', '[alerts]\nstate = "state"\njson = true']
        tables += [f'[detect.c{index}]\nsources = ["{url}"]\nhttp = "127.0.0.1:0"' for index, url in enumerate(urls)]
        (directory / "site.toml").write_text("\n".join(tables))
        site = stack.enter_context(CliProcess("run", directory / "site.toml"))
        site.wait_for_log("the site is running")
        names = [f"detect.c{index}" for index in range(camera_count)]
        metrics_urls = [site.wait_for_log(rf"\[{name}\].*(http://\S+/metrics)")[1] for name in names]
        for url in metrics_urls:
            wait_until(lambda url=url: read_frame_count(url)[0], "a camera's first frame")
        time.sleep(WARM_UP_S)
        pids = {
            "`detect`": [SiteChild(site, name).get_pid() for name in names],
            "Node": [SiteChild(site, "serve").get_pid()],
            "`alerts`": [SiteChild(site, "alerts").get_pid()],
            "`run`": [site.popen.pid],
            "mediamtx and ffmpeg": [program.popen.pid for program in programs],
        }

        def read_totals():
            cpu_s = {title: sum(map(get_process_cpu_s, group)) for title, group in pids.items()}
            return np.array([read_frame_count(url) for url in metrics_urls]), cpu_s, len(site.output)

        initial_counts, initial_cpu_s, event_index = read_totals()
        time.sleep(duration_s)
        final_counts, final_cpu_s, _ = read_totals()
        frame_count, camera_time_s = (final_counts - initial_counts).sum(axis=0)
        return SiteMetrics(
            frame_rate=frame_count / camera_time_s,
            skipped_rate=max(1 - frame_count / camera_time_s / DEFAULT_FPS, 0),
            start_count=sum(json.loads(line)["event"] == "start" for line in site.output[event_index:]),
            cpu_us={title: 1e6 * (final_cpu_s[title] - initial_cpu_s[title]) / frame_count for title in pids},
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cameras", type=int, nargs="+", default=[REQUIRED_CAMERA_COUNT, 12, 16, 24], metavar="N")
    parser.add_argument("--seconds", type=float, default=30, help="the duration of each measurement")
    parser.add_argument("--bundle", type=Path, help="the default is one trained on street-train")
    options = parser.parse_args()
    bundle_path = (options.bundle or bundles.get_bundle_path("street", "thermal")).resolve()
    results = {count: measure_site(bundle_path, count, options.seconds) for count in options.cameras}
    cpu_titles = [f"{title}, µs a frame" for title in results[options.cameras[0]].cpu_us]
    print_table(
        ("Cameras", "Frames a second", "Skipped", "`start`s", *cpu_titles),
        (
            (count, f"{rate:.1f}", f"{skipped_rate:.1%}", start_count, *(f"{cost:,.0f}" for cost in cpu_us.values()))
            for count, (rate, skipped_rate, start_count, cpu_us) in results.items()
        ),
    )
    bounds = {"skipped_rate": (0, MAX_SKIPPED_RATE), "start_count": (1, math.inf)}
    for count, metrics in results.items():
        if count <= REQUIRED_CAMERA_COUNT:
            exit_on_violations(f"{count} cameras", metrics._asdict(), bounds)


if __name__ == "__main__":
    main()
