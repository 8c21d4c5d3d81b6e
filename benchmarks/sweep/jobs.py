"""The sweep of jobs on files that start further processes: `chipnode run` and `detect --cluster local`.

Each CPU time is that of all the processes, with their start-up.
"""

import json
import os
import resource
import tempfile
from pathlib import Path

from benchmarks.sweep.bundles import get_video_bundle
from benchmarks.sweep.measurement import SCALES, Row, iter_rows
from benchmarks.sweep.simulated_frames import write_clip
from benchmarks.utils import Usage
from tests.harness import run_cli

FRAME_SIZE = 640, 512
OBJECT_COUNT = 10
FRAME_COUNT = 60


def measure_process_tree(directory, *arguments):
    """Run `chipnode` with its state in `directory`. Return the `Usage` of it and its descendants, and its output."""

    def read_children_cpu_s():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    variables = dict.fromkeys(("XDG_STATE_HOME", "DASK_TEMPORARY_DIRECTORY"), str(directory))
    initial_cpu_s = read_children_cpu_s()
    output = run_cli(*arguments, env=os.environ | variables | {"OPENCV_FOR_THREADS_NUM": "1"}).stdout
    assert output
    return Usage(read_children_cpu_s() - initial_cpu_s), output


def link_clips(workspace, directory, count):
    """Return `count` links in `directory` to one clip."""
    clip = write_clip(workspace.directory, FRAME_SIZE, OBJECT_COUNT, FRAME_COUNT)
    paths = [directory / f"camera-{index}{clip.suffix}" for index in range(count)]
    for path in paths:
        path.hardlink_to(clip)
    return paths


def iter_site_rows(workspace):
    def measure_site(camera_count):
        with tempfile.TemporaryDirectory(dir=workspace.directory) as name:
            directory = Path(name).absolute()
            tables = [f'[serve]\nbundles = ["{get_video_bundle(workspace).absolute()}"]', "[alerts]\njson = true"]
            paths = link_clips(workspace, directory, camera_count)
            tables += (f'[detect.{path.stem}]\nsources = ["{path}"]' for path in paths)
            (directory / "site.toml").write_text("\n".join(tables))
            usage, output = measure_process_tree(directory, "run", directory / "site.toml")
        sensors = {sensor for line in output.splitlines() for sensor in json.loads(line).get("sensors") or ()}
        assert len(sensors) == camera_count, sensors
        return usage

    counts = 1, 24
    yield Row("1 → 24 files: `run`", "frames", [FRAME_COUNT * count for count in counts], [*map(measure_site, counts)])


def iter_cluster_rows(workspace):
    def measure_archive(file_count):
        with tempfile.TemporaryDirectory(dir=workspace.directory) as name:
            paths = link_clips(workspace, Path(name), file_count)
            arguments = "detect", *paths, "--model", get_video_bundle(workspace), "--json"
            single_usage, expected_output = measure_process_tree(name, *arguments)
            cluster_usage, output = measure_process_tree(name, *arguments, "--cluster", "local")
        assert sorted(output.splitlines()) == sorted(expected_output.splitlines())
        return {"one process": single_usage, "`--cluster local`": cluster_usage}

    counts = [2 * scale for scale in SCALES]
    yield from iter_rows("Clips of 640×512", "files", counts, map(measure_archive, counts))
