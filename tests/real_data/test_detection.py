"""Bounds on the detection metrics, on real data. Those that need a full training are in `benchmarks.detection`."""

import csv
import json

import pytest

from benchmarks import detection
from tests.harness import run_cli

pytestmark = pytest.mark.usefixtures("data")


def test_short_training_detects_and_tracks_street_objects(data, tmp_path):
    with (data / "lists/street-train.csv").open() as source, (boxes := tmp_path / "boxes.csv").open("w") as target:
        reader = csv.DictReader(source)
        writer = csv.DictWriter(target, reader.fieldnames)
        writer.writeheader()
        writer.writerows(row | {"path": data / "lists" / row["path"]} for row in reader if int(row["frame"]) % 20 == 0)
    bundle = tmp_path / "street.chipnode"
    run_cli("train", boxes, "--recipe", "thermal", "--detector-effort", 0.1, "--out", bundle)
    metrics = json.loads(run_cli("evaluate", bundle, data / "lists/street-test.csv", "--json").stdout)
    assert metrics["found_f1"] >= 0.58
    assert metrics["idf1"] >= 0.27
    assert metrics["objects_tracked"] >= 0.62
    assert metrics["tracks_per_object"] <= 2


def test_chip_bundle_classifies_vehicles_in_radar_scenes():
    metrics = detection.evaluate_vehicles()
    assert metrics.correct_rate >= 0.75
    assert metrics.wrong_rate <= 0.01
    assert metrics.duplicate_rate <= 0.02
    assert metrics.false_alarms_per_scene <= 0.05


def test_prescreener_proposes_ships():
    metrics = detection.evaluate_ships()
    assert metrics.recall >= 0.90
    assert metrics.proposals_per_scene <= 50
