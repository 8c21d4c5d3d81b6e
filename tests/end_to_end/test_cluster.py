"""`replay --cluster`, on a real scheduler and real workers."""

import json
import os
import signal
import subprocess
import sys

import pytest
from distributed import Client

from chipnode.protocol.chips import build_chip_message
from chipnode.recording.entry import RecordingEntry
from chipnode.recording.writer import EncodedEntry, RotatingMcapWriter
from chipnode.utils.child_process import ChildProcess
from tests.harness import PROJECT_ROOT, TIMEOUT_S, find_free_port, run_cli, run_cli_expecting_error

BUNDLE = PROJECT_ROOT / "tests" / "stored" / "bundle-v1.chipnode"
FILE_COUNT = 24


@pytest.fixture
def start_dask(tmp_path):
    """A function that starts a dask command on loopback. The processes are killed after the test."""
    processes = []

    def start_dask(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0"]
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(tmp_path)}
        processes.append(subprocess.Popen(command, env=environment))
        return processes[-1]

    yield start_dask
    for process in processes:
        process.kill()
        process.wait()


def test_cluster_replay_matches_local_replay_after_worker_loss(start_dask, radar_chips, tmp_path):
    address = f"tcp://127.0.0.1:{(port := find_free_port())}"
    start_dask("scheduler", "--port", str(port))
    workers = [start_dask("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(2)]
    for index in range(FILE_COUNT):
        writer = RotatingMcapWriter(tmp_path / "archive" / f"node-{index % 2}", 256)
        message = build_chip_message(radar_chips[:, 36:60, 36:60], f"radar-{index % 2}", 80 * index, track=index)
        writer.write_chunk([EncodedEntry.from_entry(RecordingEntry.from_message(message, index * 10**9))])
        writer.close()
    truncated_file = max((tmp_path / "archive").rglob("*.mcap"))
    truncated_file.write_bytes(truncated_file.read_bytes()[:-20])
    options = ["replay", "archive", "--model", str(BUNDLE), "--json"]
    local_result = run_cli(*options, cwd=tmp_path)
    assert len(local_result.stdout.splitlines()) == 80 * FILE_COUNT

    with Client(address, timeout=TIMEOUT_S) as client:
        client.wait_for_workers(2, TIMEOUT_S)
        command = [sys.executable, "-m", "chipnode", *options, "--cluster", address]
        with subprocess.Popen(
            command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as replay:
            # The full pipe blocks the replay, so the worker is killed before all files have been submitted.
            output = [replay.stdout.readline() for _ in range(80 * FILE_COUNT // 2)]
            assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
            workers[0].kill()
            output += replay.stdout
            log = replay.stderr.read()
    assert replay.returncode == 0, log
    assert list(map(json.loads, output)) == list(map(json.loads, local_result.stdout.splitlines()))
    assert truncated_file.name in log
    assert log.endswith(local_result.stderr.split("\n", 1)[1])


def test_replay_rejects_malformed_cluster_address():
    recording = BUNDLE.with_name("recording-v1.mcap")
    assert "dask scheduler" in run_cli_expecting_error(
        "replay", recording, "--model", BUNDLE, "--cluster", "nonsense://"
    )


@pytest.mark.parametrize(
    ("role", "signal_number", "expects_worker_hint"),
    [
        ("scheduler", signal.SIGKILL, False),
        ("scheduler", signal.SIGSTOP, False),
        ("worker", signal.SIGKILL, True),
    ],
)
def test_replay_exits_with_one_error_line_if_cluster_fails(
    start_dask, radar_chips, tmp_path, role, signal_number, expects_worker_hint
):
    address = f"tcp://127.0.0.1:{(port := find_free_port())}"
    processes = {
        "scheduler": start_dask("scheduler", "--port", str(port)),
        "worker": start_dask("worker", address, "--nthreads", "1", "--no-nanny"),
    }
    for index in range(FILE_COUNT):
        writer = RotatingMcapWriter(tmp_path / "archive", 256)
        message = build_chip_message(radar_chips[:, 36:60, 36:60], "radar", 80 * index)
        writer.write_chunk([EncodedEntry.from_entry(RecordingEntry.from_message(message, index))])
        writer.close()
    with Client(address, timeout=TIMEOUT_S) as client:
        client.wait_for_workers(1, TIMEOUT_S)
    script = (
        "import chipnode.cli.commands as cli, chipnode.transport.cluster as cluster; cluster._TIMEOUT_S = 3; cli.main()"
    )
    arguments = "replay", tmp_path / "archive", "--model", BUNDLE, "--json", "--cluster", address
    with ChildProcess(*arguments, program=[sys.executable, "-c", script], stdout=subprocess.PIPE) as replay:
        # The full pipe blocks the replay until the signal has been sent.
        assert replay.popen.stdout.readline(), replay.log
        processes[role].send_signal(signal_number)
        replay.popen.stdout.read()
        assert replay.wait() == 1
    assert len(replay.log) == 1, "".join(replay.log)
    assert address in replay.log[0]
    assert ("`dask worker " in replay.log[0]) == expects_worker_hint


def test_replay_rejects_cluster_address_with_credentials():
    recording = BUNDLE.with_name("recording-v1.mcap")
    message = run_cli_expecting_error("replay", recording, "--model", BUNDLE, "--cluster", "tcp://me:hunter2@127.0.0.1")
    assert "--cluster tcp://127.0.0.1 " in message
    assert "hunter2" not in message
