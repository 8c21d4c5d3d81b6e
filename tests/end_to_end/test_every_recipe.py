"""Training and serving with each built-in recipe, through the command line."""

import cv2
import pytest

from chipnode import Recognizer, read_chip
from chipnode_export.simulation import radar, thermal
from tests.harness import RawConsumer, run_cli


def write_chips(directory, simulator, count, seed):
    for label in simulator.KNOWN_CLASSES:
        (directory / label).mkdir(parents=True)
        for index, chip in enumerate(simulator.simulate_chips(label, count, seed=seed)):
            cv2.imwrite(str(directory / label / f"{index:02}.png"), chip)
    return directory


@pytest.mark.parametrize(
    ("recipe", "simulator", "count"),
    [("sar", radar, 40), ("hpsmcf", radar, 40), ("thermal", thermal, 15), ("svm-dtw", thermal, 15)],
)
def test_served_decisions_match_in_process_decisions(start_command, context, tmp_path, recipe, simulator, count):
    training_directory = write_chips(tmp_path / "train", simulator, count, 0)
    test_directory = write_chips(tmp_path / "test", simulator, 5, 1)
    bundle = tmp_path / "model.chipnode"
    run_cli("train", training_directory, "--recipe", recipe, "--accept", 0.97, "--out", bundle)
    node = start_command("serve", bundle, "--pull")
    consumer = RawConsumer(context, node.publish)
    run_cli("send", test_directory, "--to", node.listen, "--push", "--wait-s", 60)

    served_decisions = consumer.receive_messages(5 * len(simulator.KNOWN_CLASSES))
    expected_decisions = Recognizer.load(bundle).classify(
        [read_chip(decision["meta"]["path"]) for decision in served_decisions]
    )
    assert [(decision["label"], decision["level"]) for decision in served_decisions] == [
        (decision.label, decision.level) for decision in expected_decisions
    ]
    assert sum(decision["best"] == decision["meta"]["label"] for decision in served_decisions) >= 0.7 * len(
        served_decisions
    )
