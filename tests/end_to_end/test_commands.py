"""Tests of the training and classification commands, run as subprocesses."""

import contextlib
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import tempfile
from urllib.error import URLError

import cv2
import numpy as np
import pytest

from chipnode import ChipnodeError, Recognizer, read_chip
from chipnode.cli.commands import demo as demo_command
from chipnode.cli.commands.simulate import simulate
from chipnode.files.video import read_frames
from chipnode_export.simulation import radar, video
from tests.browser import fetch
from tests.harness import run_cli, run_cli_expecting_error, wait_until


@pytest.fixture(scope="module")
def unknown_directory(tmp_path_factory, radar_chips):
    directory = tmp_path_factory.mktemp("unknown")
    for index, chip in enumerate(radar_chips[60:]):
        np.save(directory / f"{index}.npy", chip)
    return directory


def run_cli_with_terminal(*arguments):
    """Run a command with a pseudo-terminal as standard error. Return its standard output and the terminal's text."""
    master_descriptor, slave_descriptor = pty.openpty()
    command = [sys.executable, "-m", "chipnode", *map(str, arguments)]
    terminal_output = b""
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=slave_descriptor, text=True, env=environment
    ) as process:
        os.close(slave_descriptor)
        with contextlib.suppress(OSError), os.fdopen(master_descriptor, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                terminal_output += chunk
        output = process.stdout.read()
    assert process.returncode == 0, terminal_output
    return output, terminal_output.decode()


def test_train_prints_same_summary_as_inspect(radar_directory, tmp_path):
    bundle = tmp_path / "new directory/vehicles.chipnode"
    output, terminal_output = run_cli_with_terminal("train", radar_directory, "--out", bundle, "--accept", 0.9)
    assert "Reading chips" in terminal_output
    assert "Fitting" in terminal_output
    summary = run_cli("inspect", bundle).stdout
    assert summary in output
    assert "carrier, tank, truck" in summary
    manifest = json.loads(run_cli("inspect", bundle, "--json").stdout)
    assert manifest["id"] == Recognizer.load(bundle).bundle.id
    assert manifest["training"]["cross_validation"]["accepted"] == pytest.approx(0.9, abs=0.02)


def test_evaluate_prints_only_json_and_writes_report(sar_bundle, radar_directory, unknown_directory, tmp_path):
    options = "--unknown", unknown_directory, "--looks", 3, "--json", "--report", tmp_path / "out/report.html"
    metrics = json.loads(run_cli("evaluate", sar_bundle, radar_directory, *options).stdout)
    assert (metrics["chips"], metrics["unknown_chips"], metrics["tracks"]["looks"]) == (90, 20, 3)
    for key in "accuracy", "balanced_accuracy", "accepted", "precision", "rejected":
        assert min(metrics[key], metrics["tracks"][key]) > 0.8
    assert sum(metrics["exits"]) == pytest.approx(1)
    assert re.search(r"(?i)tracks of 3 ", (tmp_path / "out/report.html").read_text())


def test_evaluate_prints_table_without_importing_sklearn(sar_bundle, radar_directory):
    result = run_cli("evaluate", sar_bundle, radar_directory, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert re.search(r"accuracy +\d+\.\d\d% +of 90 known chips", result.stdout)
    assert "rejected" not in result.stdout
    assert "onnxruntime" in result.stderr
    assert "sklearn" not in result.stderr


def test_classify_preserves_order_and_continues_after_corrupt_file(sar_bundle, radar_directory, tmp_path):
    (tmp_path / "broken.png").write_bytes((radar_directory / "tank/00.png").read_bytes()[:3000])
    cv2.imwrite(str(tmp_path / "blank.png"), np.zeros((64, 64), np.uint8))
    latin1_path = shutil.copy(radar_directory / "tank/01.png", tmp_path / os.fsdecode(b"cami\xf3n.png"))
    files = [radar_directory / "truck/00.png", tmp_path / "broken.png", tmp_path / "blank.png", latin1_path]
    result = run_cli("classify", sar_bundle, *files, "--json", check=False)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["path"] for line in lines] == [*map(str, files[:3]), str(tmp_path / "cami\ufffdn.png")]
    assert [line["best"] for line in lines] == ["truck", None, None, "tank"]
    assert [line["outcome"] for line in lines[1:3]] == ["invalid", "cannot_recognize"]
    (decision,) = Recognizer.load(sar_bundle).classify([read_chip(files[0])])
    assert lines[0]["confidence"] == pytest.approx(decision.confidence, abs=1e-4)
    assert result.returncode == 1
    assert re.fullmatch(r"chipnode: error: 1 of 4 chips are invalid.*broken\.png.*\n", result.stderr)


def test_classify_separates_results_from_progress_bar(sar_bundle, radar_directory):
    output, terminal_output = run_cli_with_terminal("classify", sar_bundle, radar_directory, radar_directory)
    assert len(output.splitlines()) == 180
    assert "Classifying" in terminal_output


def assert_demo_accuracy(output):
    correct_count, wrong_count = map(int, re.search(r"Known classes: (\d+) correct, (\d+) wrong", output).groups())
    rejected_count, accepted_count = map(
        int, re.search(r"Unknown class: (\d+) rejected, (\d+) wrongly accepted", output).groups()
    )
    assert correct_count > 10 * wrong_count
    assert rejected_count > accepted_count
    assert output.count(" -> ") == int(re.search(r"Summary: (\d+) chips", output)[1])


def test_demo_classifies_simulated_chips():
    output = run_cli("demo").stdout
    assert f"expected to be rejected: {radar.UNKNOWN_CLASS}" in output
    assert_demo_accuracy(output)


def test_demo_raises_alerts_for_simulated_video(monkeypatch, capfd, tmp_path, video_bundle):
    run_command = demo_command._run_command

    def run_command_with_cached_bundle(*arguments, **options):
        # The tutorial's test trains on the same clips.
        if arguments[0] == "train":
            assert arguments[1].is_file()
            shutil.copy(video_bundle, arguments[-1])
        else:
            run_command(*arguments, **options)

    monkeypatch.setattr(demo_command, "_run_command", run_command_with_cached_bundle)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "demo").mkdir()
    with contextlib.ExitStack() as stack:
        demo_command._run_video_demo(stack, tmp_path / "demo", console=False)
    output = capfd.readouterr().out
    assert set(re.findall(r" start +([a-z ]+),", output)) >= set(video.KNOWN_CLASSES)
    assert len(list(read_frames(output.split()[-1].removesuffix(".")))) == 150


def test_simulate_rejects_directory_with_files(tmp_path):
    (tmp_path / "sky.avi").write_bytes(b"a user's video")
    with pytest.raises(ChipnodeError, match="is not empty"):
        simulate(tmp_path)
    assert (tmp_path / "sky.avi").read_bytes() == b"a user's video"


def test_demo_classifies_user_chips(radar_directory):
    output = run_cli("demo", "--data", radar_directory).stdout
    assert "on 48 chips of carrier, tank" in output
    assert "expected to be rejected: truck" in output
    assert_demo_accuracy(output)


def test_demo_stops_console_on_sigterm(start_command, radar_directory):
    demo = start_command("demo", "--data", radar_directory, "--console")
    url = wait_until(lambda: re.search(r"(?s)(http://\S+).* -> ", "".join(demo.output)))[1]
    fetch(url).close()
    assert demo.stop() == 0
    with pytest.raises(URLError, match="refused"):
        fetch(url)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train missing --out new", "missing"),
        ("train chips/tank --out new", "chips/tank"),
        ("train chips --out new --recipe radar", "radar"),
        ("train chips --out new --accept 97", "--accept"),
        ("train chips --out chips", "cannot write chips"),
        ("train chips", "--out"),
        ("evaluate chips/tank/00.png chips", "chips/tank/00.png"),
        ("evaluate bundle cranes.csv", "'crane'"),
        ("evaluate bundle chips --unknown cranes.csv", "crane.png: No such file"),
        ("evaluate bundle chips --report chips", "cannot write chips"),
        ("evaluate bundle chips --looks 0", "--looks"),
        ("classify bundle missing.png", "missing.png: No such file"),
        ("inspect missing", "missing"),
    ],
)
def test_command_reports_invalid_input_in_one_line(sar_bundle, radar_directory, tmp_path, command, expected):
    (tmp_path / "chips").symlink_to(radar_directory)
    (tmp_path / "bundle").symlink_to(sar_bundle)
    (tmp_path / "cranes.csv").write_text("path,label\ncrane.png,crane\n")
    assert expected in run_cli_expecting_error(*command.split(), cwd=tmp_path)
    assert not (tmp_path / "new").exists()


def test_evaluate_does_not_overwrite_input(hpsmcf_bundle, radar_directory):
    content = hpsmcf_bundle.read_bytes()
    error_line = run_cli_expecting_error("evaluate", hpsmcf_bundle, radar_directory, "--report", hpsmcf_bundle)
    assert str(hpsmcf_bundle) in error_line
    assert hpsmcf_bundle.read_bytes() == content


def test_train_warns_about_small_classes(radar_directory, tmp_path):
    assert "30 chips" in run_cli("train", radar_directory, "--max-unknown", 1, "--out", tmp_path / "few").stderr
