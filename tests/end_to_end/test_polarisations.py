"""Dual-polarisation chips through training, serving, recording and extraction."""

import numpy as np
import pytest

from chipnode import Recognizer
from chipnode.files.datasets import list_chips, read_chips
from chipnode.recording.reader import read_entries
from chipnode_export.simulation import radar
from tests.harness import RawConsumer, run_cli, wait_until
from tests.images import encode_tiff


@pytest.fixture
def simulated_decibels(tmp_path):
    for split, count, seed in ("train", 20, 0), ("test", 5, 2):
        for label in radar.KNOWN_CLASSES:
            (directory := tmp_path / split / label).mkdir(parents=True)
            amplitudes = radar.simulate_chips(label, count, seed=seed)[..., None] * np.float32([0.3, 1])
            for index, chip in enumerate(20 * np.log10((amplitudes + 1) / 256)):
                (directory / f"{index}.tif").write_bytes(
                    encode_tiff(chip, photometric="minisblack", planarconfig="contig")
                )
    return tmp_path / "train", tmp_path / "test", ["--scale", "dB"], 0.8


@pytest.fixture
def real_ships(data):
    return data / "lists/ships-dual-train.csv", data / "lists/ships-dual-test.csv", [], 0.5


@pytest.mark.parametrize("source", ["simulated_decibels", "real_ships"])
def test_dual_band_chips_round_trip_through_node_and_recording(request, start_command, context, tmp_path, source):
    training_data, test_data, options, min_accuracy = request.getfixturevalue(source)
    bundle = tmp_path / "dual.chipnode"
    recording = tmp_path / "recording"
    output_directory = tmp_path / "out"
    chips = read_chips(list_chips(test_data))

    run_cli("train", training_data, *options, "--out", bundle)
    node = start_command("serve", bundle, "--pull", "--record", recording)
    consumer = RawConsumer(context, node.publish)
    run_cli("send", test_data, "--to", node.listen, "--push", "--wait-s", 60)
    served_decisions = sorted(consumer.receive_messages(len(chips)), key=lambda decision: decision["seq"])

    recognizer = Recognizer.load(bundle)
    assert recognizer.manifest.bands == 2
    assert [(decision["best"], decision["level"]) for decision in served_decisions] == [
        (decision.best, decision.level) for decision in recognizer.classify(chips)
    ]
    assert np.mean([decision["best"] == decision["meta"]["label"] for decision in served_decisions]) > min_accuracy

    wait_until(
        lambda: (
            sum(entry.chip_count for path in recording.glob("*.mcap") for entry in read_entries(path, len))
            == len(chips)
        )
    )
    run_cli("extract", recording, "--out", output_directory)
    for extracted, chip in zip(read_chips(list_chips(output_directory / "chips.csv")), chips, strict=True):
        np.testing.assert_array_equal(extracted, chip, strict=True)
