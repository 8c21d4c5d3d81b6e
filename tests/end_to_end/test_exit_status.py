"""Exit status 0 means that every input was read and every output was written."""

import json
import os
import re
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest

from chipnode.cli.commands.evaluate import evaluate
from chipnode.cli.recordings import DEFAULT_SELECTION, RecordingInput
from chipnode.utils.errors import ChipnodeError
from chipnode_export.simulation.video import write_video
from tests.harness import PROJECT_ROOT, TIMEOUT_S, run_cli
from tests.recordings import make_entry, write_recording

BUNDLE = PROJECT_ROOT / "tests/stored/recipes-v1/thermal.chipnode"
FRAMES = list(np.random.default_rng(0).integers(90, 110, (3, 48, 64), np.uint8))


def run_classify(tmp_path, stdout):
    cv2.imwrite(str(tmp_path / "chip.png"), FRAMES[0])
    command = [sys.executable, "-m", "chipnode", "classify", BUNDLE, tmp_path / "chip.png", "--json"]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=TIMEOUT_S)


def test_command_reports_full_standard_output(tmp_path):
    with Path("/dev/full").open("w") as full_device:
        result = run_classify(tmp_path, full_device)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert "No space left" in line


def test_command_exits_silently_with_141_on_closed_pipe(tmp_path):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    result = run_classify(tmp_path, write_descriptor)
    os.close(write_descriptor)
    assert (result.returncode, result.stderr) == (141, "")


def test_detect_fails_after_processing_readable_images(tmp_path):
    cv2.imwrite(str(tmp_path / "b.png"), FRAMES[0])
    for name in ("a.png", "c.png"):
        (tmp_path / name).write_bytes(b"not an image")
    result = run_cli("detect", tmp_path, "--model", BUNDLE, check=False)
    assert result.returncode == 1
    assert "frames 1," in result.stderr
    assert re.search(r"\b2 of (the )?3 images", result.stderr.splitlines()[-1])


@pytest.mark.parametrize("name", ["out.mp4", "out.avi"])
def test_detect_fails_if_drawn_video_is_truncated(tmp_path, name):
    clip = write_video(tmp_path / "clip.mkv", FRAMES)
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (8000, 8000))
    options = ("--model", BUNDLE, "--draw", tmp_path / name)
    result = run_cli("detect", clip, *options, check=False, preexec_fn=limit_file_size)
    assert result.returncode == 1
    assert str(tmp_path / name) in result.stderr.splitlines()[-1]


def test_evaluate_names_report_that_cannot_be_written(tmp_path, sar_bundle, radar_directory):
    (tmp_path / "report.html").symlink_to("/dev/full")
    with pytest.raises(ChipnodeError, match=r"cannot write .*report\.html: No space left"):
        evaluate(sar_bundle, radar_directory, report=tmp_path / "report.html")


def record_with_damage(directory, damage):
    """Record three chunks of one chip each, and apply `damage(content, last_chip_offset)` to the file."""
    [path] = write_recording(directory, [make_entry(seq, pixels=pixels) for seq, pixels in enumerate(FRAMES)])
    content = path.read_bytes()
    path.write_bytes(damage(content, content.index(FRAMES[-1].tobytes())))
    return path


def test_recording_without_footer_is_complete(tmp_path):
    recording = RecordingInput(record_with_damage(tmp_path, lambda content, _: content[:-20]), DEFAULT_SELECTION)
    assert len(list(recording.iter_entries())) == 3
    recording.check_complete()


def test_replay_fails_after_deciding_chips_of_truncated_recording(tmp_path):
    path = record_with_damage(tmp_path, lambda content, offset: content[:offset])
    result = run_cli("replay", path, "--model", BUNDLE, "--json", check=False)
    assert result.returncode == 1
    assert [json.loads(line)["seq"] for line in result.stdout.splitlines()] == [0, 1]
    assert str(path) in result.stderr.splitlines()[-1]


def test_extract_fails_after_writing_chips_of_corrupt_recording(tmp_path):
    path = record_with_damage(tmp_path, lambda content, offset: content[:offset] + b"\0" + content[offset + 1 :])
    assert run_cli("extract", path, "--out", tmp_path / "out", check=False).returncode == 1
    assert len(list((tmp_path / "out").glob("*.png"))) == 2
