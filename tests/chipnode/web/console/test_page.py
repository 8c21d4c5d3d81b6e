"""The console's page in a real browser, with a simulated node and clock, so that no test waits for real time."""

import re
import shlex
import time
import tomllib
from contextlib import closing
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect
from starlette.requests import Request

from chipnode.alerts.events import create_outage_event
from chipnode.geometry.zones import parse_geometry_settings
from chipnode.protocol.messages import FrameBox, FrameZone, Outage
from chipnode.utils.errors import ChipnodeError
from chipnode.web.console.routes import build_routes
from tests.browser import MARKUP, assert_no_overflow
from tests.chipnode.web.console.simulation import (
    JPEG,
    SimulatedNode,
    make_confirmed_track,
    make_detect_status,
    make_frame,
    make_fuse_status,
    make_sample,
    make_track_message,
)
from tests.harness import CliProcess

LONG_NAME_PREFIX = "harbour-north-perimeter-radar-0"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """The URL of a real console, which serves the page's static files."""
    with CliProcess("console", "--connect", f"ipc://{tmp_path_factory.mktemp('ipc')}/none", "--http", 0) as console:
        yield console.wait_for_log(r"(http://\S+)\n")[1]


@pytest.fixture
def node(page, url):
    """A simulated node, whose console's real routes respond to the page's requests."""

    def handle_request(route):
        url_parts = urlsplit(route.request.url)
        try:
            # The handlers never suspend, so one step completes them.
            handlers[url_parts.path](Request({"type": "http", "query_string": url_parts.query.encode()})).send(None)
        except StopIteration as result:
            route.fulfill(status=result.value.status_code, body=result.value.body, content_type=result.value.media_type)
        except ChipnodeError as error:
            route.fulfill(status=400, body=str(error))

    node = SimulatedNode()
    handlers = {route.path: route.endpoint for route in build_routes(node.dashboard, lambda: node.now)}
    page.route(re.compile(rf"({'|'.join(handlers)})\?"), handle_request)
    page.add_init_script("{ const schedule = setTimeout; setTimeout = (callback, ms) => schedule(callback, ms / 4); }")
    page.add_init_script("delete Navigator.prototype.clipboard")  # As on plain HTTP, other than to loopback.
    page.goto(url)
    expect(page.locator("#events")).to_have_text("No events.")
    with closing(node.history):
        yield node
        page.unroute_all(behavior="ignoreErrors")


def test_page_wraps_long_names_at_every_width(page, node):
    names = [f"{LONG_NAME_PREFIX}{index}" for index in (1, 2, 3)] + [MARKUP + "W" * 150]
    node.problems = ["the recording stopped: there is no space left on the device " * 2]
    node.advance_time(1, {name: {"recognized": 1} for name in names})
    node.advance_time(6, {})
    expect(page.locator("#summary")).to_contain_text("4 stale sensors")  # Frames are kept only while a page polls.
    for name in names:
        node.publish_messages(
            make_sample(0, name, name),
            make_track_message(f"track-of-{name}", name),
            make_confirmed_track(name, name, 0, sensors=[name], zones=[name]),
            make_frame(name, zones=[FrameZone(name, [[(500, 9), (600, 9), (600, 90)]])]),
        )
    for selector in "#summary", "#chips", "#tracks", "#sensors", "#sensor", "#events", "#hours", "#cameras":
        expect(page.locator(selector)).to_contain_text(names[-1])
    assert_no_overflow(page)
    page.locator(".chip").first.click()
    expect(page.get_by_role("dialog")).to_contain_text(names[-1])
    assert_no_overflow(page)
    assert page.locator("#injected").count() == 0


def test_chip_grid_freezes_on_hover_and_focus(page, node):
    node.advance_time(1, {"radar": {"recognized": 1}})
    node.publish_messages(*(make_sample(seq, f"kind {seq}") for seq in range(60)))
    tiles = page.locator(".chip")
    tiles.nth(2).hover()
    initial_box = tiles.nth(2).bounding_box()
    node.problems = ["a problem whose words make the card above the grid taller " * 9]
    node.advance_time(1, {"radar": {"recognized": 1}})
    node.publish_messages(*(make_sample(seq) for seq in range(60, 90)))
    expect(page.locator(".problem")).to_be_visible()
    assert tiles.nth(2).bounding_box() == pytest.approx(initial_box, abs=1)
    page.mouse.dblclick(initial_box["x"] + 60, initial_box["y"] + 60)
    expect(page.get_by_role("dialog")).to_contain_text("Seq57")
    page.get_by_role("button", name="Close").click()
    page.mouse.move(0, 0)
    expect(tiles.nth(30)).to_contain_text("kind 59")

    page.locator("#pause").press("Tab")
    node.publish_messages(*(make_sample(seq, "newer") for seq in range(100)))
    node.problems = []
    node.advance_time(1, {"radar": {"recognized": 1}})
    expect(page.locator(".problem")).to_have_count(0)
    expect(tiles.first).to_be_focused()
    page.keyboard.press("ArrowRight")
    expect(tiles.nth(1)).to_be_focused()
    page.keyboard.press("ArrowDown")
    focused_box = page.locator(":focus").bounding_box()
    previous_box = tiles.nth(1).bounding_box()
    assert (focused_box["x"], focused_box["y"] > previous_box["y"]) == (previous_box["x"], True)
    page.keyboard.press("Escape")
    expect(tiles.first).to_contain_text("newer")


def test_rare_chips_and_filters_survive_burst_and_reload(page, node):
    node.advance_time(1, {"radar": {"recognized": 1}})
    node.publish_messages(*(make_sample(seq, None) for seq in range(5)))
    page.select_option("#sensor", "radar")
    page.select_option("#outcome", "cannot_recognize")
    node.publish_messages(*(make_sample(seq, sensor=f"sensor {seq}") for seq in range(1200)))
    page.reload()
    expect(page.locator(".chip")).to_have_text([re.compile("^unfamiliar")] * 5)
    assert (page.input_value("#sensor"), page.input_value("#outcome")) == ("radar", "cannot_recognize")


def test_summary_lists_idle_stale_and_failing_sensors(page, node):
    healthy_counts = {"recognized": 5}
    summary = page.locator("#summary")
    node.advance_time(2, {"mast": healthy_counts, "gate": healthy_counts})
    node.advance_time(45, {"mast": healthy_counts, "gate": {}})
    expect(summary).to_have_text("1 node live · 1 quiet sensor: gate")
    expect(page.locator("#sensors tr").first).to_have_text("gate0.00quiet45 s ago")

    node.advance_time(2, {"mast": healthy_counts, "gate": {"invalid": 1}})
    expect(summary).to_have_text("1 node live · 1 failing sensor: gate · 1 problem")
    node.advance_time(12, {"mast": healthy_counts})
    expect(summary).to_have_text("1 node live · 1 stale sensor: gate")
    node.restart()
    node.advance_time(2, {"mast": healthy_counts})
    expect(page.locator("#sensors tr").first).to_contain_text("gateno message since the node restarted")
    expect(summary).to_have_text("1 node live · 1 stale sensor: gate")

    node.advance_time(12, {"mast": {"invalid": 5}, "gate": {"late": 5}})
    expect(summary).to_have_text("1 node live · 2 failing sensors: gate, mast · 2 problems")
    expect(page.locator("#sensors .has-warning .error-rate")).to_have_text(["100% late", "100% invalid"])
    node.advance_time(12, {"mast": healthy_counts, "gate": healthy_counts})
    expect(summary).to_have_text("1 node live")


def test_throughput_chart_shows_stall_as_gap(page, node):
    steady_counts = {"radar": {"recognized": 20}}
    columns = page.locator(".history i:not(.zero, .gap)")
    node.advance_time(6, steady_counts)
    node.advance_time(15, steady_counts, is_polled=False)
    node.advance_time(2, steady_counts)
    expect(columns).to_have_count(22)
    assert (
        columns.evaluate_all("columns => columns.map(column => column.style.getPropertyValue('--fraction'))")
        == ["1"] * 22
    )

    node.now += 14
    node.advance_time(1, {"radar": {"late": 280, "recognized": 20}})
    node.advance_time(3, steady_counts)
    expect(page.locator(".history .gap")).to_have_count(15)
    expect(page.locator(".node")).to_contain_text(re.compile("280 late in 18 s.*20 chips/s decided.*15 s unreported"))


def test_latency_block_states_whether_budget_is_met(page, node):
    latency = page.locator(".block", has_text="Latency").locator(".metric-value")
    node.advance_time(31, {"radar": {"recognized": 1, "invalid": 200}})
    expect(latency).to_have_text("Budget met 100% on time, median ≤ 20 ms")
    node.over_budget_count += 3
    node.advance_time(1, {"radar": {"recognized": 1}})
    expect(latency).to_have_text("Budget missed 90% on time, median ≤ 20 ms")
    node.budget_ms = 0.5
    node.advance_time(31, {"radar": {"late": 10}})
    expect(latency).to_have_text("Budget missed 0% on time, median late")
    first_box, second_box = (page.locator(".axis span", has_text=text).bounding_box() for text in ("1 ms", "budget"))
    assert first_box["x"] + first_box["width"] < second_box["x"]


def test_table_counts_include_hidden_rows(page, node):
    node.advance_time(1, {f"sensor {index:03}": {"recognized": 1} for index in range(210)})
    node.advance_time(6, {})
    node.publish_messages(*map(make_track_message, range(160)))
    expect(page.locator("#summary")).to_contain_text("210 stale sensors: sensor 000, sensor 001, sensor 002 and 207")
    expect(page.locator("#sensors-note")).to_have_text("200 of 210")
    expect(page.locator("#tracks-note")).to_have_text("100 of 160")
    expect(page.locator("#events-note")).to_have_text("30 of 210")
    page.click("#more-events")
    expect(page.locator("#events-note")).to_have_text("60 of 210")


def test_pause_keeps_chips_and_layout(page, node):
    node.advance_time(1, {"radar": {"recognized": 1}})
    node.publish_messages(make_sample(0), make_sample(1, None), make_track_message("first"))
    expect(page.locator(".chip")).to_have_count(2)
    for width in 390, 768, 1440:
        page.set_viewport_size({"width": width, "height": 900})
        page.locator("#pause").scroll_into_view_if_needed()
        initial_box = page.locator("#pause").bounding_box()
        page.click("#pause")
        expect(page.locator("#recent .paused")).to_have_text(re.compile(r"paused at \d\d:\d\d:\d\d"))
        assert page.locator("#pause").bounding_box() == initial_box
        if width < 1440:
            page.click("#pause")
            expect(page.locator("#recent .paused")).to_be_empty()

    # These chips evict the paused ones from the server.
    page.select_option("#outcome", "cannot_recognize")
    expect(page.locator(".chip")).to_have_text([re.compile("^unfamiliar")])
    node.publish_messages(*(make_sample(seq, "newer") for seq in range(1100)), make_track_message("second"))
    page.select_option("#outcome", "recognized")
    expect(page.locator(".chip")).to_have_text([re.compile("^tank")])
    expect(page.locator("#tracks tr")).to_have_text([re.compile(r"first.*\d\d:\d\d:\d\d")])
    page.click("#pause")
    expect(page.locator(".chip.recognized")).to_have_count(60)
    expect(page.locator("#tracks tr")).to_have_count(2)


def test_event_table_lists_newest_first(page, node):
    node.advance_time(1, {"radar": {"recognized": 1}})
    node.publish_messages(
        make_confirmed_track("a", None, 1),
        make_confirmed_track("a", "tank", 2),
        make_confirmed_track("a", "tank", 3, ended=True),
    )
    node.advance_time(6, {})
    expect(page.locator("#events .name")).to_contain_text(
        [
            "radar is silent",
            "tank is gone",
            "tank was relabelled from unknown",
            "Unknown object appearedradar · track a",
        ]
    )
    expect(page.locator("#events img").last).to_have_js_property("naturalWidth", 8)


def test_event_table_names_undefined_zone(page, node):
    node.history.add_events([create_outage_event("offline", Outage("zone gate", "north", None, "unknown_zone"))], ())
    expect(page.locator("#events .name")).to_have_text("zone gate is defined by no camera")


def test_event_panel_filters_and_counts_objects(page, node):
    now_s = int(time.time())
    location = {"bearing_deg": 91.54, "elevation_deg": 0.0}
    node.publish_messages(
        make_confirmed_track(
            "a&b #", "drone", now_s, snapshot=JPEG, sensors=["gate"], zones=["road"], location=location
        ),
        make_confirmed_track("c", "drone", now_s - 7200),
        make_confirmed_track("d", "drone", now_s - 7200),
        make_confirmed_track("e", None, now_s - 7200, sensors=["gate"]),
    )
    rows = page.locator("#events .name")
    counts = page.locator("#hours .label-counts")
    expect(page.locator("#events a.snapshot img")).to_have_js_property("naturalWidth", 64)
    expect(rows.first).to_contain_text("in road · bearing 91.5° · elevation 0.0°")
    expect(counts).to_have_text(["drone 1", "drone 2Unknown object 1"])
    page.select_option("[name=camera]", "gate")
    expect(counts).to_have_text(["drone 1", "Unknown object 1"])
    page.select_option("[name=label]", label="Unknown object")
    page.select_option("#outcome", "late")
    page.reload()
    expect(rows).to_have_text(["Unknown object appearedgate · track e"])
    page.select_option("[name=zone]", "road")
    expect(page.locator("#events")).to_have_text("No event matches these filters.")


def test_page_reports_lost_contact_and_explains_track_label(page, node):
    node.advance_time(1, {"radar": {"recognized": 1}})
    location = {"lat": 0.0, "lon": -3.5}
    node.publish_messages(make_confirmed_track("a", None, 1), make_track_message("a", location=location))
    expect(page.locator("#tracks")).to_contain_text(
        re.compile(r"lat\s0\.000000, lon\s-3\.500000.*tank.*still confirmed as an unknown object")
    )
    node.advance_silently(10)
    expect(page.locator("#tracks")).to_contain_text("its node is silent")
    node.advance_silently(70)
    expect(page.locator("#events .name").first).to_contain_text("contact lostThe node north is silent")


def test_page_shows_nodes_behind_fuse(page, node):
    nodes = {"tcp://a": "east", "tcp://b": "west"}
    node.publish_messages(make_fuse_status(nodes))
    expect(page.locator("#sensors")).to_have_text("Unknown: no node has reported its sensors.")
    outages = [Outage("tcp://b", "west", None, "silent")]
    node.publish_messages(make_fuse_status(nodes, outages=outages, sensors={"tcp://a": ["gate"], "tcp://b": ["yard"]}))
    expect(page.locator("#summary")).to_have_text("1 silent node: west")
    expect(page.locator("body")).to_have_attribute("data-level", "alarm")
    expect(page.locator("#sensors tr")).to_have_text(
        [re.compile(r"^gateeast\D*$"), re.compile(r"^yardwest\D*node silent")]
    )


def test_camera_tiles_state_what_is_unknown(page, node):
    boxes = [FrameBox([9, 99, 50, 50], "t", "drone")]
    expect(page.locator("#summary")).to_have_text("Connecting…")
    node.publish_messages(make_detect_status({"gate": None, "yard": "silent"}), make_frame(boxes=boxes))
    expect(page.locator(".camera").last).to_contain_text("No frameyard is silent")
    expect(page.locator(".camera").first).to_contain_text("Labels are unknown")
    expect(page.locator("#summary")).to_have_text("1 detector live · 1 unlabelled camera: gate")
    node.publish_messages(make_frame(boxes=boxes, has_labels=True))
    expect(page.locator(".box")).to_have_text(["drone"])
    expect(page.locator("#summary")).to_have_text("1 detector live")
    page.set_viewport_size({"width": 390, "height": 900})
    assert page.locator("#cameras").bounding_box()["y"] < page.locator("#nodes").bounding_box()["y"]


def test_page_escapes_bidirectional_override_and_formats_meta(page, node):
    name = "gate\u202e1"
    node.advance_time(1, {name: {"late": 1}})
    node.advance_time(1, {name: {"late": 1}})
    node.publish_messages(make_sample(0, name, name, meta={"night": True, "lens": None}), make_track_message(name))
    expect(page.locator("#summary")).to_contain_text(r"gate\u202e1")
    page.select_option("#sensor", name)
    page.click(".chip")
    expect(page.get_by_role("dialog")).to_contain_text('{"night": true, "lens": null}')
    assert "\u202e" not in page.locator("body").text_content()


def test_polygon_editor_copies_setting_that_detect_accepts(page, node):
    def click_frame(x, y):
        box = page.locator("#editor-frame").bounding_box()
        page.mouse.click(box["x"] + x * box["width"] / 640, box["y"] + y * box["height"] / 480)

    def copy_and_paste(button_name):
        page.get_by_role("button", name=button_name).click()
        expect(page.locator("#editor-message")).to_have_text("Copied.")
        page.evaluate("editor.append(Object.assign(document.createElement('textarea'), {className: 'pasted'}))")
        page.locator(".pasted").last.press("Control+V")
        return page.locator(".pasted").last.input_value()

    sensor = 'it\'s $(gate)="1"'
    zones = [FrameZone("road", [[(64, 48), (320, 48), (320, 240)]])]
    node.publish_messages(make_frame(sensor, zones=zones, ignored=[[[(0, 0), (64, 0), (64, 48)]]]))
    expect(page.locator(".polygon-name")).to_have_text(["ignored", "road"])
    view_box, zone_box = page.evaluate(
        "['.view', 'path.zone'].map(selector => document.querySelector(selector).getBoundingClientRect().toJSON())"
    )
    offsets = [zone_box["x"] - view_box["x"], zone_box["y"] - view_box["y"], zone_box["width"], zone_box["height"]]
    assert np.multiply(offsets, 640 / view_box["width"]) == pytest.approx([64, 48, 256, 192], abs=3)

    page.click(".draw")
    for vertex in (2, 100), (500, 100), (100, 400), (500, 400):
        click_frame(*vertex)
    expect(page.locator("#editor-message")).to_contain_text("self-intersection")
    expect(page.locator(".copy").first).to_be_disabled()
    page.click("[name=undo]")
    page.fill("#editor [name=zone]", "north gate")
    expect(page.locator("#command_line")).to_have_value(re.compile("north gate"))
    assert_no_overflow(page)
    option, value = shlex.split(copy_and_paste("Copy the option"))
    [(name, polygon)] = parse_geometry_settings([value], sensors=[sensor]).select_sensor(sensor).zones
    assert (option, name) == ("--zone", "north gate")
    assert np.array(sorted(polygon.compute_rings(0)[0])) == pytest.approx(
        np.array([(0, 100), (100, 400), (500, 100)]), abs=2
    )

    page.select_option("[name=option]", "ignore")
    expect(page.locator("#toml")).to_have_value(re.compile("^ignore"))
    ignored = tomllib.loads(copy_and_paste("Copy the TOML line"))["ignore"]
    assert len(parse_geometry_settings(ignored=ignored, sensors=[sensor]).select_sensor(sensor).ignored) == 1
