"""`detect --cluster`, against a real scheduler and real workers on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import cv2
import dask.config
import pytest
from distributed import Client, LocalCluster

from chipnode import ChipnodeError, Detector
from chipnode.cli.commands.detect import detect
from chipnode.pipeline.archive import job as job_module
from chipnode.pipeline.archive.job import open_archive_job
from chipnode.pipeline.pipeline import PipelineOptions
from chipnode.sources.factory import open_sources
from chipnode.sources.images import ImageSource
from chipnode_export.simulation.video import Trajectory, render_frames, write_video
from tests.harness import PROJECT_ROOT, TIMEOUT_S, run_cli

BUNDLE = PROJECT_ROOT / "tests/stored/release-0.2.0/detector.chipnode"
SCENE_COUNT = 12


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A client of two worker processes, which do not share the tests' working directory."""
    directory = tmp_path_factory.mktemp("dask")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(directory)}
    with (
        LocalCluster(n_workers=0, scheduler_kwargs={"allowed_failures": 1, "dashboard": False}, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--no-nanny", "--nthreads", "1"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        workers = [subprocess.Popen([*command, "--local-directory", directory], cwd=directory) for _ in range(2)]
        try:
            client.wait_for_workers(2, TIMEOUT_S)
            yield client
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


@pytest.fixture(autouse=True)
def archive(tmp_path, monkeypatch):
    """The directory `archive` of scenes, in the working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "archive").mkdir()
    for index in range(SCENE_COUNT):
        write_scene(f"archive/{index}.png", 40 + 20 * index)
    handler = signal.getsignal(signal.SIGTERM)
    yield tmp_path / "archive"
    signal.signal(signal.SIGTERM, handler)


def write_scene(path, x):
    image, _ = next(render_frames([Trajectory("drone", (x, 80), length=24)], 1))
    cv2.imwrite(path, image, [cv2.IMWRITE_PNG_COMPRESSION, 0])


def run_job(client, stop_index=None, on_result=lambda index: None, bundle=None, **options):
    """Return the boxes of each scene, up to `stop_index`, and the number of results that the workers computed."""
    sources = open_sources(["archive"], (), 0)
    boxes = []
    stored_keys = []
    write_result = job_module.ResultStore.write_result
    with (
        pytest.MonkeyPatch.context() as patch,
        open_archive_job(client.scheduler.address, sources, bundle or Detector.load(BUNDLE).recognizer.bundle) as job,
        closing(job.process(PipelineOptions(**options), None)) as results,
    ):
        patch.setattr(
            job_module.ResultStore,
            "write_result",
            lambda *values: (stored_keys.append(values[1]), write_result(*values)),
        )
        for index, result in enumerate(results):
            boxes.append([detection.box for detection in result.detections])
            on_result(index)
            if index == stop_index:
                break
    return boxes, len(stored_keys)


def detect_locally():
    detector = Detector.load(BUNDLE)
    results = detector.process(open_sources(["archive"], (), 0)[0], PipelineOptions())
    return [[detection.box for detection in result.detections] for result in results]


def test_detect_on_cluster_matches_one_process(client, archive, tmp_path, capfd, caplog):
    (archive / "3.png").write_text("junk")
    (archive / "junk.mp4").write_text("junk")
    (archive / "day-2").mkdir()
    for path in (archive / "gate.avi", archive / "day-2/gate.avi"):
        write_video(path, (image for image, _ in render_frames([Trajectory("drone", (60, 80), (2, 0.5), 26)], 12)), 15)
    outputs = []
    for name, address in ("one", None), ("many", client.scheduler.address):
        paths = {option: tmp_path / name / option for option in ("draw", "coco", "mot")}
        geometry = {"zone": ["left=0,0,150,0,150,256,0,256"], "camera_pose": ["90,5,40"], "ignore": ["230,0,20,256"]}
        caplog.clear()
        capfd.readouterr()
        with pytest.raises(ChipnodeError, match="2 of 4 sources") as error:
            detect(
                ["archive"], model=BUNDLE, json=True, include_empty=True, fps=0, cluster=address, **paths, **geometry
            )
        files = sorted(path for path in (tmp_path / name).rglob("*") if path.is_file())
        warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
        outputs.append((capfd.readouterr().out, str(error.value), warnings, {f.name: f.read_bytes() for f in files}))
    assert outputs[0] == outputs[1]
    stdout, _, warnings, contents = outputs[1]
    assert all(text in stdout for text in ('"zones":["left"]', '"bearing_deg"', '"sensor":"day-2/gate"', '"box":null'))
    assert len(warnings) == 2
    assert {"0011-11.png", "gate-drawn.mp4", "mot-gate-2"} <= contents.keys()


def test_archive_job_resumes_and_repeats_only_changed_files(client, archive, state_home):
    _, first_count = run_job(client, stop_index=4)
    assert first_count >= 5
    status = (archive / "0.png").stat()
    write_scene("archive/0.png", 200)
    os.utime(archive / "0.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (archive / "0.png").stat().st_size == status.st_size
    (archive / "1.png.aux.xml").write_text("<PAMDataset/>")
    boxes, second_count = run_job(client)
    assert boxes == detect_locally()
    assert second_count == SCENE_COUNT - first_count + 2


def test_archive_job_does_not_reuse_results_of_other_bundle_or_setting(client, state_home):
    assert run_job(client)[1] == SCENE_COUNT
    assert not list(state_home.rglob("detect-jobs/*"))
    run_job(client, stop_index=4)
    other_bundle = Detector.load(BUNDLE).recognizer.bundle.with_attachment("note", b"retrained")
    assert run_job(client, bundle=other_bundle)[1] == SCENE_COUNT
    assert run_job(client, min_score=0.9)[1] == SCENE_COUNT


def test_archive_job_rejects_worker_with_other_code(client, monkeypatch):
    monkeypatch.setattr(job_module, "compute_code_hash", lambda: "other")
    with pytest.raises(ChipnodeError, match="another version of chipnode"):
        run_job(client)


def test_archive_job_survives_lost_worker(client):
    """This leaves the cluster with one worker."""
    pid, _ = client.run(os.getpid).values()
    boxes, _ = run_job(client, on_result=lambda index: index == 1 and os.kill(pid, signal.SIGKILL))
    assert boxes == detect_locally()
    assert len(client.nthreads()) == 1


class CrashingSource(ImageSource):
    """A source that kills the process that reads it, as the kernel does when memory runs out."""

    def iter_frames(self):
        os.kill(os.getpid(), signal.SIGKILL)


def test_archive_job_reports_file_that_kills_local_worker(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    crashing_source = CrashingSource("archive/0.png", "crash", [Path("archive/0.png")], None)
    [intact_source] = open_sources(["archive/1.png"], (), 0)
    # By default, a worker must restart within 15 s. With 0 s, every restart is as late as on an overloaded host.
    settings = {"distributed.scheduler.allowed-failures": 0, "distributed.deploy.lost-worker-timeout": "0s"}
    bundle = Detector.load(BUNDLE).recognizer.bundle
    with dask.config.set(settings), open_archive_job("local", [crashing_source, intact_source], bundle) as job:
        [result] = job.process(PipelineOptions(), None)
    assert result.frame.source is intact_source
    assert result.detections
    assert crashing_source.counts["damaged"] == 1
    assert crashing_source.problem


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [("/dev/video63", {}, "takes files and directories"), ("archive", {"to": "ipc://node"}, "combined with --to")],
)
def test_detect_rejects_cluster_with_live_input_or_output(source, options, cause):
    with pytest.raises(ChipnodeError, match=cause):
        detect([source], model=BUNDLE, cluster="local", **options)


def test_detect_on_local_cluster_prints_results_and_progress(capfd):
    detect(["archive/0.png"], model=BUNDLE)
    expected_stdout = capfd.readouterr().out
    result = run_cli("detect", "archive/0.png", "--model", BUNDLE, "--cluster", "local")
    assert result.stdout == expected_stdout != ""
    assert result.stderr.splitlines()[:-1] == ["chipnode: finished 1 of 1 files"]
