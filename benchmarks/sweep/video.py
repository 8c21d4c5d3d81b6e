"""The sweep of `detect` on video: by frame size, by the number of objects or of cameras, and by output."""

from benchmarks.sweep.bundles import get_video_bundle
from benchmarks.sweep.measurement import ProcessMeter, iter_rows, measure_call
from benchmarks.sweep.simulated_frames import write_clip
from benchmarks.utils import LONG_BUDGET_ARGS, measure_command
from chipnode import Detector
from chipnode.sources.video import VideoFileSource
from tests.harness import NodeProcess, wait_until_finished

FRAME_COUNT = 30


def measure_feed(bundle, paths, *options):
    """Return the usages of `detect --to` with `options` and of its node. The chips have snapshots."""
    sensors = [f"camera-{index}" for index in range(len(paths))]
    sensor_options = [f"--sensor={sensor}" for sensor in sensors]
    with NodeProcess(bundle, *LONG_BUDGET_ARGS) as node:
        meter = ProcessMeter(node)
        usage = measure_command("detect", *paths, "--model", bundle, "--to", node.listen, *sensor_options, *options)
        wait_until_finished(node.publish, *sensors)
        return {"`--to`": usage, "its node": meter.read_usage()}


def measure_interfaces(workspace, size, object_count, camera_count=1):
    """Return the usage of each interface, for `camera_count` clips of `FRAME_COUNT` frames."""
    bundle = get_video_bundle(workspace)
    path = write_clip(workspace.directory, size, object_count, FRAME_COUNT)
    paths = [path] * camera_count
    detector = Detector.load(bundle)
    frames = [frame.pixels.copy() for frame in VideoFileSource(str(path), path.stem) if frame]
    return {
        "Python, without decoding": measure_call(lambda: [[*detector.track(frames)] for _ in paths]),
        "`--json`": measure_command("detect", *paths, "--model", bundle, "--json"),
        **measure_feed(bundle, paths),
    }


def iter_frame_size_rows(workspace):
    for sizes in ((160, 120), (640, 512)), ((1280, 720), (3840, 2160)):
        title = " → ".join(f"{width}×{height}" for width, height in sizes)
        kilopixel_counts = [FRAME_COUNT * width * height / 1000 for width, height in sizes]
        yield from iter_rows(title, "kpx", kilopixel_counts, [measure_interfaces(workspace, size, 2) for size in sizes])


def iter_object_count_rows(workspace):
    for size, counts in ((640, 512), (1, 10)), ((1920, 1080), (20, 200)):
        usages = [measure_interfaces(workspace, size, count) for count in counts]
        title = f"{counts[0]} → {counts[1]} objects in {size[0]}×{size[1]}"
        yield from iter_rows(title, "boxes", [FRAME_COUNT * count for count in counts], usages)


def iter_camera_count_rows(workspace):
    counts = 1, 24
    usages = [measure_interfaces(workspace, (320, 256), 3, count) for count in counts]
    yield from iter_rows("1 → 24 cameras of 320×256", "frames", [FRAME_COUNT * count for count in counts], usages)


def iter_output_rows(workspace):
    """Yield the cost of `detect` with each output file, and with a camera pose. `--json` alone is the baseline."""
    directory = workspace.directory
    options_by_title = {
        "`--json`": ("--json",),
        "`--json --camera-pose`": ("--json", "--camera-pose", "90,10,40"),
        "`--coco`": ("--coco", directory / "results.json"),
        "`--mot`": ("--mot", directory / "results.txt"),
        "`--draw`": ("--draw", directory / "drawn.mp4"),
    }

    def measure_outputs(object_count):
        clip = write_clip(directory, (1920, 1080), object_count, FRAME_COUNT)
        arguments = "detect", clip, "--model", get_video_bundle(workspace)
        return {title: measure_command(*arguments, *options) for title, options in options_by_title.items()}

    counts = 20, 200
    box_counts = [FRAME_COUNT * count for count in counts]
    yield from iter_rows("20 → 200 objects in 1920×1080", "boxes", box_counts, map(measure_outputs, counts))
