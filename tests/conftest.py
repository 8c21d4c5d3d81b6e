import fcntl
import os
import shutil
import signal
import uuid
from pathlib import Path

import cv2
import numpy as np
import pytest
import zmq
from hypothesis import settings

from chipnode_export.dataset import ChipDataset
from chipnode_export.simulation import radar, thermal, video
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recipe import load_recipe
from tests.harness import CliProcess, NodeProcess, run_cli

pytest_plugins = ["tests.browser"]

# A shell starts a background job with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=150)
settings.register_profile("long", deadline=None, database=None, max_examples=30_000)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """The parent of the test's default `chipnode alerts` journals, so that tests share no history."""
    directory = tmp_path_factory.getbasetemp() / "state" / uuid.uuid4().hex
    monkeypatch.setenv("XDG_STATE_HOME", str(directory))
    return directory


@pytest.fixture(scope="session")
def data():
    """The directory of real evaluation data, from `CHIPNODE_DATA`."""
    if not os.environ.get("CHIPNODE_DATA"):
        pytest.skip("CHIPNODE_DATA is not set to the evaluation data directory")
    return Path(os.environ["CHIPNODE_DATA"]).resolve()


@pytest.fixture(scope="session")
def get_cached_directory(tmp_path_factory):
    """A function of `name` and `populate` that returns a directory, calling `populate` on it once for all workers.

    If `CHIPNODE_TEST_CACHE` is set to a directory, later runs reuse its contents. Empty it after changing training.
    """
    worker_directory = tmp_path_factory.getbasetemp()
    cache_directory = worker_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else worker_directory
    cache_directory = Path(os.environ.get("CHIPNODE_TEST_CACHE", cache_directory))
    cache_directory.mkdir(exist_ok=True)

    def get_or_create_directory(name, populate):
        directory = cache_directory / f"once-{name}"
        completion_marker = cache_directory / f"once-{name}.done"
        with (cache_directory / f"once-{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                populate(directory)
                completion_marker.touch()
        return directory

    return get_or_create_directory


def _train_cached_bundle(get_cached_directory, recipe, simulator, chips_per_class):
    def write_bundle(directory):
        chips = [
            chip
            for class_name in simulator.KNOWN_CLASSES
            for chip in simulator.simulate_chips(class_name, chips_per_class)
        ]
        train_bundle(ChipDataset(chips, np.repeat(simulator.KNOWN_CLASSES, chips_per_class)), load_recipe(recipe)).save(
            directory / f"{recipe}.chipnode"
        )

    return get_cached_directory(recipe, write_bundle) / f"{recipe}.chipnode"


@pytest.fixture(scope="session")
def sar_bundle(get_cached_directory):
    """The default radar recipe, trained on `simulation.radar.KNOWN_CLASSES`."""
    return _train_cached_bundle(get_cached_directory, "sar", radar, 80)


@pytest.fixture(scope="session")
def hpsmcf_bundle(get_cached_directory):
    return _train_cached_bundle(get_cached_directory, "hpsmcf", radar, 60)


@pytest.fixture(scope="session")
def thermal_bundle(get_cached_directory):
    """The default thermal recipe, trained on `simulation.thermal.KNOWN_CLASSES`."""
    return _train_cached_bundle(get_cached_directory, "thermal", thermal, 20)


@pytest.fixture(scope="session")
def video_bundle(get_cached_directory):
    """The thermal recipe with a detector, trained on two box lists from `simulation.video`."""

    def write_bundle(directory):
        annotation_paths = []
        for name, seeds in ("first", range(5)), ("second", range(5, 9)):
            (directory / name).mkdir()
            annotation_paths.append(video.write_clips(directory / name, seeds, 16))
        run_cli(
            "train",
            *annotation_paths,
            "--recipe",
            "thermal",
            "--accept",
            "0.97",
            "--detector-effort",
            2,
            "--out",
            directory / "video.chipnode",
        )

    return get_cached_directory("video-detector", write_bundle) / "video.chipnode"


@pytest.fixture(scope="session")
def radar_chips():
    """A stack of 20 test chips of each known class, followed by 20 of the unknown class."""
    return np.concatenate(
        [radar.simulate_chips(class_name, 20, seed=1) for class_name in (*radar.KNOWN_CLASSES, radar.UNKNOWN_CLASS)]
    )


@pytest.fixture(scope="session")
def radar_directory(tmp_path_factory):
    """A dataset directory with one subdirectory of 30 PNG files per known class."""
    directory = tmp_path_factory.mktemp("chips")
    for class_name in radar.KNOWN_CLASSES:
        (directory / class_name).mkdir()
        for index, chip in enumerate(radar.simulate_chips(class_name, 30, seed=2)):
            cv2.imwrite(str(directory / class_name / f"{index:02}.png"), chip)
    return directory


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)


@pytest.fixture
def start_command():
    """A function that starts a background command, which teardown kills. For `serve`, it waits until ready."""
    processes = []

    def start_process(command, *arguments, **options):
        process = (
            NodeProcess(*arguments, **options) if command == "serve" else CliProcess(command, *arguments, **options)
        )
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        process.popen.kill()
        process.wait()
    assert not any("Traceback" in line for process in processes for line in process.log), [
        process.log for process in processes
    ]
