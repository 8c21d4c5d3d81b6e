"""Tests of `chipnode calibrate` and `chipnode compare`, run as subprocesses."""

import json
import re
import shutil

import cv2

from chipnode_export.simulation import radar
from tests.harness import PROJECT_ROOT, run_cli, run_cli_expecting_error

RELEASED_BUNDLE = PROJECT_ROOT / "tests/stored/recipes-v1/sar.chipnode"


def test_compare_reports_lower_coverage_as_worse(sar_bundle, radar_directory, tmp_path):
    low_coverage_bundle = shutil.copy(sar_bundle, tmp_path)
    summary = run_cli("calibrate", low_coverage_bundle, "--accept", 0.5, "--out", low_coverage_bundle).stdout
    assert "--max-wrong 1, --max-unknown 1, --accept 0.5 (binding)" in summary
    assert all(expected in summary for expected in ("50.0% accepted", "as tracks", "tank", "--max-wrong 0.01"))

    result = run_cli("compare", sar_bundle, low_coverage_bundle, radar_directory, "--json", check=False)
    comparison = json.loads(result.stdout)
    assert (result.returncode, comparison["verdict"], result.stderr) == (1, "worse", "")
    assert comparison["new"] == json.loads(run_cli("evaluate", low_coverage_bundle, radar_directory, "--json").stdout)
    assert comparison["changes"]["score"]["high"] < 0
    assert set(comparison["by_class"]) == set(radar.KNOWN_CLASSES)


def test_compare_handles_new_class_and_warns_about_training_chips(radar_directory, tmp_path):
    for directory, label in ("extra/crane", radar.UNKNOWN_CLASS), ("unknown", "bulldozer"):
        (tmp_path / directory).mkdir(parents=True)
        for index, chip in enumerate(radar.simulate_chips(label, 12)):
            cv2.imwrite(str(tmp_path / directory / f"{index}.png"), chip)
    new_bundle = tmp_path / "new.chipnode"
    options = ("--recipe", "hpsmcf", "--unknown", tmp_path / "unknown")
    summary = run_cli(
        "train", radar_directory, tmp_path / "extra", *options, "--max-wrong", 0.1, "--out", new_bundle
    ).stdout
    assert all(expected in summary for expected in ("carrier, crane, tank, truck\n", "12 unknown", "--max-wrong 0.1"))

    result = run_cli("compare", RELEASED_BUNDLE, new_bundle, tmp_path / "extra", "--unknown", tmp_path / "unknown")
    assert re.search(r"new\.chipnode.* 24 of .*24 chips", result.stderr)
    assert str(RELEASED_BUNDLE) in result.stderr
    assert "verdict: same" in result.stdout


def test_calibrate_rejects_limit_given_as_percentage(sar_bundle, tmp_path):
    assert "--max-wrong" in run_cli_expecting_error(
        "calibrate", sar_bundle, "--max-wrong", 5, "--out", tmp_path / "new"
    )
