"""`chipnode console` end to end, with real nodes and Chromium."""

import itertools
import json
import re
import socket
from urllib.error import HTTPError

import cv2
import msgpack
import numpy as np
import pytest
import zmq
from playwright.sync_api import expect

from chipnode import Recognizer
from chipnode.imaging.thumbnails import THUMBNAIL_SIDE
from chipnode.transport.curve import generate_keys
from chipnode.web.console.subscriber import MAX_TRACKS_PER_S
from tests.browser import fetch
from tests.harness import (
    EPHEMERAL_ENDPOINT,
    LONG_BUDGET_ARGS,
    RawConsumer,
    RawFeed,
    run_cli_expecting_error,
    wait_until,
)

TOPICS = b"sample/", b"sample-track/", b"sighting/", b"health/", b"status/"
TRACK_FIELDS = {
    "outcome": "recognized",
    "label": "drone",
    "best": "drone",
    "confidence": 1,
    "conflict": 0,
    "sensors": [],
}


def start_console(start_command, *endpoints, options=()):
    connect_arguments = [argument for endpoint in endpoints for argument in ("--connect", endpoint)]
    console = start_command("console", *connect_arguments, "--http", 0, *options)
    return console, console.wait_for_log(r"(http://\S+)\n")[1]


def fetch_state(url):
    with fetch(url + "state") as response:
        return json.load(response)


def test_console_shows_chips_filters_and_evidence(start_command, context, page, sar_bundle, radar_chips):
    node = start_command("serve", sar_bundle, *LONG_BUDGET_ARGS, "--name", "north")
    page.goto(start_console(start_command, node.publish)[1])
    expect(page.locator("#summary")).to_have_text("1 node live")
    feed = RawFeed(context, node.listen)
    consumer = RawConsumer(context, node.publish)
    tiles = page.locator(".chip")

    feed.send(radar_chips[20], 0, "left", track=2**62 + 1, meta={"raw": b"\xff"})
    feed.send(radar_chips[-1], 0, "right")
    feed.send(radar_chips[0], 5, "right", dtype="float128")
    accepted_decision = next(decision for decision in consumer.receive_messages(3) if decision["sensor"] == "left")
    expect(tiles).to_have_count(3)
    expect(page.locator(".chip.recognized")).to_contain_text(
        f"tankRecognized{accepted_decision['confidence']:.2f} · level {accepted_decision['level']}left"
    )
    expect(page.locator(".chip.recognized img")).to_have_js_property("naturalWidth", THUMBNAIL_SIDE)
    expect(page.locator("#tracks tr")).to_contain_text(f"{2**62 + 1}lefttank")
    expect(page.locator(".outcome-count.lost .number").first).to_have_text("4")
    expect(page.locator("#sensors tr", has_text="right").locator(".loss")).to_have_text("467%")
    expect(page.locator(".node")).to_contain_text("budget 60000 ms")
    expect(page.locator(".node")).to_contain_text(f"bundle {accepted_decision['model']}Level 1")

    page.select_option("#sensor", "right")
    expect(tiles).to_have_count(2)
    page.select_option("#outcome", "cannot_recognize")
    expect(tiles).to_have_text([re.compile("^unfamiliar")])
    tiles.click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"0\.\d\d.*Reasonunfamiliar.*Level 1.*None of these"))
    page.get_by_role("button", name="Close").click()
    page.mouse.move(0, 0)
    feed.send(np.zeros((9, 9)), 6, "right")
    expect(tiles).to_have_count(2)
    tiles.first.click()
    expect(page.locator(".explanation")).to_contain_text("blank")


def test_evidence_dialog_shows_fused_masses(start_command, context, page, hpsmcf_bundle, radar_chips):
    decisions = Recognizer.load(hpsmcf_bundle).classify(radar_chips, masses=True)
    chip_index = next(chip_index for chip_index, decision in enumerate(decisions) if decision.fused)
    node = start_command("serve", hpsmcf_bundle, *LONG_BUDGET_ARGS)
    page.goto(start_console(start_command, node.publish)[1])
    expect(page.locator("#summary")).to_have_text("1 node live")
    RawFeed(context, node.listen).send(radar_chips[chip_index])
    page.click(".chip")
    top_class_bar = page.locator(".block", has_text="Fused").locator(".bar").first
    expect(top_class_bar).to_contain_text(decisions[chip_index].best)
    fraction = top_class_bar.locator("i").evaluate("gauge => gauge.style.getPropertyValue('--fraction')")
    assert float(fraction) == pytest.approx(decisions[chip_index].masses[decisions[chip_index].best], abs=1e-3)


def test_health_reports_idle_time_and_rejection_latency(start_command, context, sar_bundle, radar_chips):
    node = start_command("serve", sar_bundle, *LONG_BUDGET_ARGS)
    feed = RawFeed(context, node.listen)
    consumer = RawConsumer(context, node.publish, ["health/"])
    feed.send(radar_chips[0], 0)
    feed.send(np.full((9, 9), np.nan), 1)
    feed.send(radar_chips[0], 2, dtype="float128")

    def get_health_if_idle():
        feed.send_map({"v": 1, "sensor": "radar", "last_seq": 2})
        [health] = consumer.receive_messages(1, "health/")
        sensor = health["sensors"].get("radar")
        return sensor and sensor["idle_s"] > sensor["silent_s"] + 0.5 and health

    health = wait_until(get_health_if_idle)
    assert (sum(health["latency_counts"]), sum(health["refused_latency_counts"])) == (3, 2)
    assert health["over_budget_count"] == 0


def test_console_subscribes_to_frames_only_while_page_is_open(start_command, context, page, tmp_path):
    detect_feed = RawFeed(context, EPHEMERAL_ENDPOINT, bind=True)
    (tmp_path / "console.toml").write_text(f'connect = ["{detect_feed.address}"]\nhttp = 0\n')
    url = start_command("console", "--config", tmp_path / "console.toml").wait_for_log(r"(http://\S+)\n")[1]
    assert b"\x01frame/" not in {detect_feed.socket.recv() for _ in TOPICS}
    assert not detect_feed.socket.poll(200)
    page.goto(url)
    assert detect_feed.socket.recv() == b"\x01frame/"

    jpeg_bytes = cv2.imencode(".jpg", np.zeros((50, 100), np.uint8))[1].tobytes()
    boxes = [{"box": [20, 50, 40, 25], "track": "t"}, {"box": [0, 0, 9, 9], "track": None}]
    for topic, message in {
        b"status/": {"node": "detect", "models": [], "counts": {"frames": 7}, "stale": ["yard"]},
        b"sighting/t/": TRACK_FIELDS
        | {"id": "a", "track": "t", "sensors": ["gate"], "looks": 3, "box": None, "time_ns": 0},
        b"frame/gate/": {
            "sensor": "gate",
            "time_ns": 0,
            "width": 200,
            "height": 100,
            "picture": jpeg_bytes,
            "boxes": boxes,
        },
    }.items():
        detect_feed.socket.send_multipart([topic, msgpack.packb(message)])
    expect(page.locator(".box")).to_have_text(["drone", ""])
    expect(page.locator(".camera img")).to_have_js_property("naturalWidth", 100)
    expect(page.locator(".node")).to_contain_text("7 frames")
    # One call measures both, because the page replaces the elements each second once the frame is stale.
    view, box = page.evaluate(
        "selectors => selectors.map(selector => document.querySelector(selector).getBoundingClientRect().toJSON())",
        [".view", ".box.recognized"],
    )
    rendered_box = [box["x"] - view["x"], box["y"] - view["y"], box["width"], box["height"]]
    assert np.multiply(rendered_box, 200 / view["width"]) == pytest.approx(boxes[0]["box"], abs=1)
    page.goto("about:blank")
    assert detect_feed.socket.recv() == b"\x00frame/"


def test_console_highlights_stale_sensors_and_nodes(start_command, context, page, sar_bundle, radar_chips):
    north = start_command("serve", sar_bundle, *LONG_BUDGET_ARGS, "--name", "north", "--stale-s", 0.1)
    south = start_command("serve", sar_bundle, *LONG_BUDGET_ARGS, "--name", "south", "--stale-s", 0.1)
    console, url = start_console(start_command, north.publish, south.publish)
    page.goto(url)
    RawFeed(context, north.listen).send(radar_chips[0], sensor="once")
    expect(page.locator("#summary")).to_have_text("2 nodes live · 1 stale sensor: once")
    expect(page.locator("#sensors tr.has-warning")).to_contain_text("once")

    normal_colour = page.locator("#top").evaluate("bar => getComputedStyle(bar).backgroundColor")
    south.stop()
    expect(page.locator("#summary")).to_have_text(re.compile("^1 silent node: south"))
    expect(page.locator(".node.silent h2")).to_have_text(["south"])
    expect(page.locator("#top")).not_to_have_css("background-color", normal_colour)
    expect(page).to_have_title(re.compile("south"))

    start_command("serve", sar_bundle, "--name", "south again", "--publish", south.publish)
    expect(page.locator(".node.live h2")).to_have_text(["north", "south again"])
    assert console.stop() == 0
    expect(page.locator("#summary")).to_contain_text("No response from the console")


def test_console_shows_rare_chip_under_load(start_command, context, page, sar_bundle, radar_chips):
    node = start_command("serve", sar_bundle, *LONG_BUDGET_ARGS)
    url = start_console(start_command, node.publish)[1]
    page.goto(url)
    expect(page.locator("#summary")).to_have_text("1 node live")
    page.select_option("#outcome", "invalid")
    feed = RawFeed(context, node.listen)
    consumer = RawConsumer(context, node.publish)
    seqs = itertools.count(0, 800)

    def send_burst_and_check_page():
        seq = next(seqs)
        feed.send(np.tile(radar_chips[:20], (40, 1, 1)), seq, track=list(range(seq, seq + 800)))
        feed.send(radar_chips[0], sensor="rare", dtype="float128")
        consumer.receive_messages(801)
        return page.locator(".chip").count() and page.locator("#tracks tr").count() > 1

    wait_until(send_burst_and_check_page)
    expect(page.locator(".chip").first).to_contain_text("rare")
    assert len(fetch_state(url)["tracks"]["rows"]) <= 100


def test_console_limits_topics_and_track_rate(start_command, context):
    node = RawFeed(context, EPHEMERAL_ENDPOINT, bind=True)
    console, url = start_console(start_command, node.address)
    assert {node.socket.recv() for _ in TOPICS} == {b"\x01" + topic for topic in TOPICS}
    for frames in [b"status/"], [b"status/", b"\xc1"], [b"health/", msgpack.packb({"node": 1})]:
        node.socket.send_multipart(frames)

    def send_tracks_and_poll():
        for observation_count in range(MAX_TRACKS_PER_S):
            node.socket.send_multipart(
                [b"sample-track/t/", msgpack.packb(TRACK_FIELDS | {"track": "t", "looks": observation_count})]
            )
        return node.socket.poll(0)

    wait_until(send_tracks_and_poll)
    assert [node.socket.recv(), node.socket.recv()] == [b"\x00sample-track/", b"\x01sample-track/"]
    assert [track["track"] for track in fetch_state(url)["tracks"]["rows"]] == ["t"]
    console.wait_for_log("unreadable")
    assert sum("unreadable" in line for line in console.log) == 1


def test_bound_console_accepts_multiple_nodes(start_command, context, tmp_path):
    url = start_console(start_command, f"@ipc://{tmp_path}/in")[1]
    for name in "north", "south":
        node = RawFeed(context, f"ipc://{tmp_path}/in", kind=zmq.XPUB)
        while node.socket.recv() != b"\x01status/":
            pass
        node.socket.send_multipart([b"status/", msgpack.packb({"node": name, "models": [], "counts": {}})])
    wait_until(lambda: sorted(node["name"] for node in fetch_state(url)["nodes"]) == ["north", "south"])


def test_console_uses_curve_and_rejects_invalid_requests(start_command, sar_bundle, tmp_path):
    key_arguments = ("--keys", generate_keys(tmp_path / "keys"))
    node = start_command("serve", sar_bundle, "--name", "encrypted", *key_arguments)
    url = start_console(start_command, node.publish, options=(*key_arguments, "--host-name", "Gate.local:8080"))[1]
    wait_until(lambda: fetch_state(url)["nodes"][0]["name"] == "encrypted")
    with fetch(url, headers={"Host": "gate.local:8080"}) as response:
        assert "default-src 'self'" in response.headers["Content-Security-Policy"]
    for path, options, status in (
        ("state", {"headers": {"Host": "rebound.example"}}, 400),
        ("state?after=soon", {}, 400),
        ("events?limit=0", {}, 400),
        ("setting?option=ignore&sensor=gate&vertices=area.geojson", {}, 400),
        ("image?event=none&kind=snapshot", {}, 404),
        ("state", {"method": "POST"}, 405),
        ("", {"method": "PUT"}, 405),
        ("../state.py", {}, 404),
    ):
        with pytest.raises(HTTPError, match=str(status)):
            fetch(url + path, **options)


def test_console_rejects_invalid_http_address(tmp_path):
    connect_arguments = ("--connect", f"ipc://{tmp_path}/node")
    assert "HOST:PORT" in run_cli_expecting_error("console", *connect_arguments, "--http", "somewhere")
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert "--http" in run_cli_expecting_error(
            "console", *connect_arguments, "--http", occupied_socket.getsockname()[1]
        )


def test_node_publishes_samples_only_on_explicit_subscription(start_command, context, sar_bundle, radar_chips):
    node = start_command("serve", sar_bundle, *LONG_BUDGET_ARGS)
    wildcard_consumer = RawConsumer(context, node.publish, [""])
    feed = RawFeed(context, node.listen)
    feed.send(radar_chips[0], 0)
    wildcard_consumer.wait_for_status(lambda status: status["counts"]["received"])
    sample_consumer = RawConsumer(context, node.publish, ["sample/"])
    feed.send(radar_chips[1], 1)
    for consumer in sample_consumer, wildcard_consumer:
        assert consumer.receive_messages(1, "sample/")[0]["decision"]["seq"] == 1
