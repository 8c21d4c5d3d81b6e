"""The sweep of polygons in pixels, as a zone and as an ignored region, on video and on still images."""

import json

from benchmarks.sweep.bundles import get_video_bundle
from benchmarks.sweep.measurement import iter_rows, measure_call
from benchmarks.sweep.simulated_frames import generate_outline, render_objects, write_clip
from benchmarks.sweep.video import FRAME_COUNT, measure_feed
from benchmarks.utils import Usage, measure_command, measure_cpu_s
from chipnode import Detector, Subscriber
from chipnode.protocol.messages import FRAME_TOPIC
from tests.harness import find_free_port

FRAME_SIZE = 640, 512
OBJECT_COUNT = 10
VERTEX_COUNTS = 10_000, 100_000


def measure_interfaces(workspace, vertex_count):
    """Return the usage of each interface for `FRAME_COUNT` frames, with two polygons of `vertex_count` vertices."""
    bundle = get_video_bundle(workspace)
    zone = generate_outline((160, 200), (120, 150), vertex_count)
    region = generate_outline((480, 200), (120, 150), vertex_count)
    images = [image for image, _ in render_objects(FRAME_SIZE, OBJECT_COUNT, FRAME_COUNT)]
    detectors = []
    load_s = measure_cpu_s(lambda: detectors.append(Detector.load(bundle, zones={"gate": zone}, ignore=[region])))
    # A command line cannot hold so many vertices.
    config_path = workspace.directory / "polygons.toml"
    zone_text, region_text = (",".join(map(str, polygon.ravel().tolist())) for polygon in (zone, region))
    config_path.write_text(f"zone = {json.dumps([f'gate={zone_text}'])}\nignore = {json.dumps([region_text])}\n")
    clip = write_clip(workspace.directory, FRAME_SIZE, OBJECT_COUNT, FRAME_COUNT)
    preview_endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    with Subscriber(preview_endpoint, topics=[FRAME_TOPIC]):
        feed_usages = measure_feed(bundle, [clip], "--config", config_path, "--publish", preview_endpoint)
    return {
        "Python, video": Usage(measure_cpu_s(list, detectors[0].track(images)), startup_s=load_s),
        "Python, still images": measure_call(list, map(detectors[0].detect, images)),
        "`--json`": measure_command("detect", clip, "--model", bundle, "--json", "--config", config_path),
        "`--to` and `--publish`": feed_usages["`--to`"],
    }


def iter_polygon_rows(workspace):
    usages = [measure_interfaces(workspace, count) for count in VERTEX_COUNTS]
    yield from iter_rows("A zone and an ignored region", "vertices", VERTEX_COUNTS, usages)
