"""`chipnode review` in a real browser."""

import csv
import json
import shlex
import signal
from datetime import datetime
from urllib.error import HTTPError

import pytest
from playwright.sync_api import expect

from chipnode import read_chip
from chipnode.protocol.messages import DecisionMessage
from chipnode.recording.entry import BundleSummary
from chipnode_export.dataset_loader import load_known_dataset, load_unknown_dataset
from tests.browser import MARKUP, assert_no_overflow, fetch, start_review
from tests.harness import run_cli_expecting_error
from tests.recordings import NOON_NS, make_entry, write_recording

TRACK_COUNT = 25
LONG_MARKUP_NAME = MARKUP + "W" * 150


@pytest.fixture(scope="module")
def recording(tmp_path_factory, radar_chips):
    """A recording with three observations per track. Track 0 is an accepted tank; the last has HTML in its names."""
    entries = []
    for seq, chip in enumerate(radar_chips[: 3 * TRACK_COUNT]):
        is_last_track = seq // 3 == TRACK_COUNT - 1
        track = LONG_MARKUP_NAME if is_last_track else seq // 3
        sensor = LONG_MARKUP_NAME if is_last_track else "mast"
        decision = (
            DecisionMessage("cannot_recognize", None, "truck")
            if track
            else DecisionMessage("recognized", *["tank"] * 2)
        )
        entries.append(
            make_entry(seq, sensor, pixels=chip, decisions=[decision], track=track, box=[seq, 2, 9, 9], meta={"n": seq})
        )
    return write_recording(tmp_path_factory.mktemp("recording"), entries)[0]


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_review_saves_keyboard_labels_across_sigkill(start_command, page, recording, radar_chips, tmp_path):
    tmp_path /= "Jo's labels"
    review, url = start_review(start_command, recording, tmp_path)
    page.goto(url)
    expect(page.locator("#progress")).to_have_text(f"Card 1 of {TRACK_COUNT} · 0 of {TRACK_COUNT} done")
    expect(page.locator("#classes button")).to_have_text(["1 tank", "2 truck"])
    page.locator(".chip-toggle").nth(1).click()
    page.keyboard.type("2xsn")
    page.keyboard.type("fire engine\n")
    page.keyboard.type("31un")
    page.keyboard.type("TRUCK\n")
    expect(page.locator(".badge").nth(5)).to_have_text("truck")
    review.stop(signal.SIGKILL)

    class_rows = read_rows(tmp_path / "chips.csv")
    assert [(row["track"], row["label"]) for row in class_rows] == [
        *[("1", "truck")] * 2,
        *[("4", "fire engine")] * 3,
        *[("5", "fire engine")] * 3,
        *[("6", "truck")] * 3,
    ]
    assert ([row["seq"] for row in class_rows[:2]], len({row["group"] for row in class_rows})) == (["3", "5"], 4)
    assert [(row["track"], row["label"]) for row in read_rows(tmp_path / "unknown.csv")] == [("2", "")] * 3
    for row in class_rows:
        seq = int(row["seq"])
        assert (read_chip(tmp_path / row["path"]) == radar_chips[seq]).all()
        assert (json.loads(row["box"]), json.loads(row["meta"])) == ([seq, 2, 9, 9], {"n": seq})

    page.keyboard.type("11")
    expect(page.locator("#error")).to_contain_text("no answer")
    expect(page.locator("#progress")).to_have_text(f"Card 7 of {TRACK_COUNT} · 6 of {TRACK_COUNT} done")

    page.goto(start_review(start_command, recording, tmp_path)[1])
    expect(page.locator(".card h2").first).to_have_text("Track 7")
    expect(page.locator("#progress")).to_have_text(f"Card 1 of {TRACK_COUNT - 6} · 6 of {TRACK_COUNT} done")
    expect(page.locator("#classes button")).to_have_text(["1 tank", "2 truck", "3 fire engine"])
    expect(page.locator("#saved tr:has(td)")).to_have_text(["tank00", "truck25", "fire engine26Rename"])
    page.keyboard.type("u")
    expect(page.locator("#notice")).to_contain_text("Nothing to undo")
    page.select_option("[name=show]", "all")
    expect(page.locator(".badge:not(:empty)")).to_have_text(
        ["truck", "unknown", "skipped", "fire engine", "fire engine", "truck"]
    )
    expect(page.locator(".chip-toggle[aria-checked=false]")).to_have_count(1)
    page.keyboard.type("x" * (TRACK_COUNT + 3))
    expect(page.locator("#progress")).to_have_text(f"{TRACK_COUNT} cards · {TRACK_COUNT} of {TRACK_COUNT} done")
    assert (len(read_rows(tmp_path / "chips.csv")), len(read_rows(tmp_path / "unknown.csv"))) == (
        0,
        3 * TRACK_COUNT - 1,
    )
    assert str(tmp_path / "chips.csv") in shlex.split(page.inner_text("#saved code"))


def test_review_filters_escapes_names_and_rejects_cross_origin(start_command, page, recording, tmp_path):
    url = start_review(start_command, recording, tmp_path)[1]
    page.goto(url)
    page.select_option("[name=outcome]", "recognized")
    expect(page.locator(".card h2")).to_have_text(["Track 0"])
    page.select_option("[name=outcome]", "")
    page.click("#time-range")
    page.fill("[name=start]", datetime.fromtimestamp(NOON_NS / 1e9 + 3 * TRACK_COUNT - 5).isoformat())
    page.reload()
    expect(page.locator(".card h2")).to_have_text([f"Track {TRACK_COUNT - 2}", f"Track {LONG_MARKUP_NAME}"])
    page.select_option("[name=sensor]", LONG_MARKUP_NAME)
    expect(page.locator(".card")).to_have_count(1)
    page.keyboard.type(f"n{LONG_MARKUP_NAME}\n")
    expect(page.locator(".badge")).to_have_text(LONG_MARKUP_NAME)
    expect(page.locator(".chip img").first).to_have_js_property("naturalWidth", 96)
    assert_no_overflow(page, exempt="select, option, input")
    assert page.locator("#injected").count() == 0

    initial_rows = read_rows(tmp_path / "chips.csv")
    [card] = (
        card
        for card in json.load(fetch(f"{url}cards?show=all&start_ms={NOON_NS // 10**6 + 70_000}"))["cards"]
        if card["label"]
    )
    change = json.dumps({"type": "clear", "key": card["key"], "version": card["version"]}).encode()
    for options, expected_status in (
        ({"method": "PUT", "headers": {"Origin": "http://other.example"}}, 403),
        ({"method": "PUT", "headers": {"Host": "rebound.example", "Origin": "http://rebound.example"}}, 400),
        ({"method": "POST"}, 405),
        ({"method": "OPTIONS"}, 405),
    ):
        with pytest.raises(HTTPError, match=str(expected_status)):
            fetch(f"{url}labels", data=change, **options)
    assert read_rows(tmp_path / "chips.csv") == initial_rows
    with fetch(url) as response:
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


def expect_badges(page, expected):
    expect(page.locator(".badge:not(:empty)")).to_have_text(expected)


def test_review_labels_nothing_by_accident(start_command, page, recording, tmp_path):
    page.goto(start_review(start_command, recording, tmp_path)[1] + "?show=all")
    truck_button = page.get_by_role("button", name="truck")
    truck_button.dblclick()
    expect_badges(page, ["truck"])
    page.keyboard.press("Enter")
    page.keyboard.press("Space")
    page.locator(".chip img").first.click()
    expect(page.locator("#progress")).to_contain_text("Card 1 of")

    page.focus("[name=sensor]")
    page.keyboard.type("mastx1")
    expect(page.locator("#filter-notice")).to_be_visible()
    expect(page.locator("#progress")).to_contain_text(f"of {TRACK_COUNT - 1} ")
    page.keyboard.press("Escape")
    page.click("#time-range")
    page.keyboard.type("12x\n")

    page.locator("#saved").scroll_into_view_if_needed()
    page.keyboard.type("x")
    expect(page.locator("#error")).to_contain_text("out of view")
    assert [row["label"] for row in read_rows(tmp_path / "chips.csv")] == ["truck"] * 3
    assert (read_rows(tmp_path / "unknown.csv"), (tmp_path / "skipped.txt").read_text()) == ([], "")

    page.keyboard.type("e")
    for key in "ArrowRight", "ArrowRight", "e":
        page.keyboard.press(key)
    expect(page.locator("#notice")).to_have_text("Saved. Track 1: truck (2 chips)")
    assert [row["seq"] for row in read_rows(tmp_path / "chips.csv")] == ["3", "5"]

    second_page = page.context.browser.new_page()
    second_page.goto(page.url)
    second_page.get_by_role("button", name="tank").click()
    expect_badges(second_page, ["tank"])
    page.keyboard.type("x")
    expect(page.locator("#error")).to_contain_text("another tab")
    expect_badges(page, ["tank"])
    page.keyboard.press("ArrowUp")
    expect(page.locator("#error")).to_be_hidden()
    page.keyboard.type("u")
    expect(page.locator("#error")).to_contain_text("another tab")
    second_page.close()
    assert [row["label"] for row in read_rows(tmp_path / "chips.csv")] == ["tank"] * 2


def test_review_matches_chips_by_identity_as_recording_changes(start_command, page, radar_chips, tmp_path):
    output_directory = tmp_path / "labels"
    entries = [make_entry(seq, "mast\u202e", pixels=radar_chips[seq], track=1) for seq in range(40)]
    [first_file] = write_recording(tmp_path / "recording", entries[:8])
    review, url = start_review(start_command, tmp_path / "recording", output_directory)
    page.goto(url)
    expect(page.locator(".card header")).to_contain_text("Unknown modality · mast\\u202e")
    page.locator(".chip-toggle").nth(2).click()
    page.keyboard.type("nBOat\n")
    page.get_by_role("button", name="Rename").click()
    page.keyboard.type("boat\n")
    expect(page.locator("#notice")).to_have_text("Renamed BOat to boat")
    review.stop(signal.SIGKILL)
    expected_rows = read_rows(output_directory / "chips.csv")
    assert [(row["seq"], row["label"]) for row in expected_rows] == [(seq, "boat") for seq in "0134567"]

    [_, second_file] = write_recording(tmp_path / "recording", entries[8:])
    page.goto(start_review(start_command, tmp_path / "recording", output_directory)[1] + "?show=all")
    expect(page.locator("#classes button")).to_have_text(["1 boat"])
    first_file.unlink()
    second_file.unlink()
    page.keyboard.type("xusu")
    expect(page.locator("#notice")).to_have_text("Undone. Track 1: boat (7 chips)")
    page.reload()
    expect(page.locator(".placeholder").first).to_have_text("Deleted from the recording")
    expect(page.locator(".chip img")).to_have_count(7)
    assert read_rows(output_directory / "chips.csv") == expected_rows
    for row in expected_rows:
        assert (read_chip(output_directory / row["path"]) == radar_chips[int(row["seq"])]).all()


def test_review_keeps_modalities_apart(start_command, page, radar_chips, tmp_path):
    bundles = BundleSummary("sar", ("ship", "tank"), "db"), BundleSummary("thermal", ("bird", "drone"), "linear", True)
    entries = [make_entry(seq, f"sensor-{seq % 2}", pixels=radar_chips[seq], track=seq) for seq in range(4)]
    for entry in entries:
        entry.bundle = bundles[entry.seq % 2]
        entry.decisions = [DecisionMessage("cannot_recognize", best=entry.bundle.classes[0])]
    entries.append(make_entry(4, "feed", pixels=radar_chips[4]))
    page.goto(start_review(start_command, write_recording(tmp_path, entries)[0], tmp_path / "labels")[1])
    expect(page.locator("#classes button")).to_have_text(["1 ship", "2 tank"])
    page.keyboard.type("1")
    expect(page.locator("#classes button")).to_have_text(["1 bird", "2 drone"])
    page.keyboard.type("1xxx")
    expect(page.locator("#error")).to_contain_text("--modality")
    expect_badges(page, ["ship", "bird", "unknown", "unknown"])
    expect(page.locator("#saved code")).to_contain_text(["--recipe sar --scale db", "--recipe thermal --detector"])
    for modality, expected_label in ("sar", "ship"), ("thermal", "bird"):
        assert load_known_dataset([tmp_path / "labels/chips.csv"], modality).labels == [expected_label]
        assert len(load_unknown_dataset([tmp_path / "labels/unknown.csv"], modality, ())) == 1


def test_review_rejects_host_in_http_option(recording, tmp_path):
    assert "--http" in run_cli_expecting_error("review", recording, "--out", tmp_path, "--http", "localhost:0")
