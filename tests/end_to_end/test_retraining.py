"""The retraining loop: an unknown object is rejected, labelled and trained on, then recognized after a reload."""

import csv
import json
import shutil
import signal

import cv2
from playwright.sync_api import expect

from chipnode.recording.reader import read_entries
from chipnode_export.simulation import radar
from tests.browser import start_review
from tests.harness import LONG_BUDGET_ARGS, RawConsumer, RawFeed, run_cli, wait_until


def test_retraining_adds_class_from_extract(start_command, context, hpsmcf_bundle, radar_directory, tmp_path):
    bundle = shutil.copy(hpsmcf_bundle, tmp_path)
    recording_directory = tmp_path / "recording"
    output_directory = tmp_path / "out"
    node = start_command("serve", bundle, "--record", recording_directory, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    feed.send(radar.simulate_chips(radar.UNKNOWN_CLASS, 40, seed=3), 0)
    rejected_count = sum(decision["outcome"] == "cannot_recognize" for decision in consumer.receive_messages(40))
    assert rejected_count >= 36
    wait_until(
        lambda: (
            sum(entry.chip_count for path in recording_directory.glob("*.mcap") for entry in read_entries(path, len))
            == 40
        )
    )

    run_cli(
        "extract",
        recording_directory,
        "--out",
        output_directory,
        "--outcome",
        "cannot_recognize",
        "--include",
        radar_directory,
    )
    with (output_directory / "chips.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert sum(not row["label"] for row in rows) == rejected_count
    with (output_directory / "chips.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"label": row["label"] or radar.UNKNOWN_CLASS} for row in rows)

    run_cli("train", output_directory / "chips.csv", "--recipe", "hpsmcf", "--out", bundle)
    node.popen.send_signal(signal.SIGHUP)
    node.wait_for_log("reloaded")
    for index, class_name in enumerate((radar.UNKNOWN_CLASS, *radar.KNOWN_CLASSES)):
        feed.send(radar.simulate_chips(class_name, 20, seed=4), 40 + 20 * index)
        labels = [decision["label"] for decision in consumer.receive_messages(20)]
        assert set(labels) <= {class_name, None}
        assert labels.count(class_name) >= 15


def test_retraining_adds_class_from_review(start_command, context, page, sar_bundle, tmp_path):
    bundle = shutil.copy(sar_bundle, tmp_path)
    recording_directory = tmp_path / "recording"
    review_directory = tmp_path / "labels"
    node = start_command("serve", bundle, "--record", recording_directory, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    feed = RawFeed(context, node.listen)
    tracks = [f"new-{seq // 10}" for seq in range(120)] + ["old"] * 10
    feed.send(
        [*radar.simulate_chips(radar.UNKNOWN_CLASS, 120, seed=3), *radar.simulate_chips("tank", 10, seed=3)],
        track=tracks,
    )
    assert sum(decision["label"] is None for decision in consumer.receive_messages(130)[:120]) >= 108
    wait_until(
        lambda: (
            sum(entry.chip_count for path in recording_directory.glob("*.mcap") for entry in read_entries(path, len))
            == 130
        )
    )

    page.goto(start_review(start_command, recording_directory, review_directory)[1])
    expect(page.locator(".card .result")).to_have_text(["Cannot recognize"] * 12 + ["Recognized as tank"])
    page.keyboard.type(f"n{radar.UNKNOWN_CLASS}\n" + "4" * 11 + "s")
    expect(page.locator("#progress")).to_have_text("13 cards · 13 of 13 done")

    for directory_name, class_names, count, seed in (
        ("old", radar.KNOWN_CLASSES, 80, 0),
        ("test", (*radar.KNOWN_CLASSES, radar.UNKNOWN_CLASS), 20, 4),
    ):
        for class_name in class_names:
            (tmp_path / directory_name / class_name).mkdir(parents=True)
            for index, chip in enumerate(radar.simulate_chips(class_name, count, seed=seed)):
                cv2.imwrite(str(tmp_path / directory_name / class_name / f"{index}.png"), chip)
    expect(page.locator("#saved code")).to_contain_text("--recipe sar")
    new_bundle = tmp_path / "new.chipnode"
    run_cli(
        "train",
        tmp_path / "old",
        review_directory / "chips.csv",
        "--unknown",
        review_directory / "unknown.csv",
        "--out",
        new_bundle,
    )
    assert json.loads(run_cli("compare", bundle, new_bundle, tmp_path / "test", "--json").stdout)["verdict"] == "better"
    new_bundle.replace(bundle)
    node.popen.send_signal(signal.SIGHUP)
    node.wait_for_log("reloaded")
    feed.send(radar.simulate_chips(radar.UNKNOWN_CLASS, 20, seed=5), 130)
    predicted_labels = [decision["label"] for decision in consumer.receive_messages(20)]
    assert set(predicted_labels) <= {radar.UNKNOWN_CLASS, None}
    assert predicted_labels.count(radar.UNKNOWN_CLASS) >= 15
