import socket
import tomllib

import pytest

from chipnode.cli.site.planning import plan_site
from chipnode.transport import curve
from chipnode.utils.errors import ChipnodeError
from chipnode_export.simulation import video

CAMERA = '[detect.gate]\nsources = ["rtsp://127.0.0.1:1/stream"]\n'
SERVE = '[serve]\nbundles = ["sky.chipnode"]\n'


@pytest.fixture
def plan_text(tmp_path, video_bundle, monkeypatch):
    """A function that plans a site file with the given text, beside `sky.chipnode`, `clip.avi` and `junk.mp4`."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "sky.chipnode").symlink_to(video_bundle)
    (tmp_path / "junk.mp4").write_text("junk")
    video.write_video(tmp_path / "clip.avi", (image for image, _ in video.simulate_frames(2)))

    def plan_file(text):
        (tmp_path / "site.toml").write_text(text)
        return plan_site(tmp_path / "site.toml", tmp_path / "runtime")

    return plan_file


@pytest.mark.parametrize(
    ("text", "table", "key"),
    [
        (CAMERA, "[serve]", "bundles"),
        (f'[serve]\nbundles = ["junk.mp4"]\n{CAMERA}', "[serve]", "bundles"),
        (f"{SERVE}budget_ms = -1\n{CAMERA}", "[serve]", "budget_ms"),
        (f'{SERVE}publish = "tcp://0.0.0.0:*"\n{CAMERA}', "[serve]", "publish"),
        (f'{SERVE}route = "gate=sar"\n{CAMERA}', "[serve]", "route"),
        (f'{SERVE}sensor = "yard"\n{CAMERA}', "[serve]", "sensor"),
        (f'{SERVE}record = "junk.mp4/recordings"\n{CAMERA}', "[serve]", "record"),
        (f'{SERVE}keys = "missing"\n{CAMERA}', "[serve]", "keys"),
        (SERVE, "[serve]", "listen"),
        (f"{SERVE}{CAMERA}[alert]", "[alerts]", "alert"),
        (f'{SERVE}[detect]\nsources = ["clip.avi"]', "[detect]", "sources"),
        (f"{SERVE}[detect.gate]", "[detect.gate]", "sources"),
        (f'{SERVE}[detect.gate]\nsources = ["missing.mp4"]', "[detect.gate]", "sources"),
        (f'{SERVE}[detect.gate]\nsources = ["junk.mp4"]', "[detect.gate]", "sources"),
        (f'{SERVE}[detect.gate]\nsources = ["rtps://admin:hunter 2@127.0.0.1/"]', "[detect.gate]", "sources"),
        (f'{SERVE}{CAMERA}fps = "rtsp://admin:hunter 2@127.0.0.1/"', "[detect.gate]", "fps"),
        (f"{SERVE}{CAMERA}colour = 1", "[detect.gate]", "colour"),
        (f'{SERVE}{CAMERA}ignore = "1,2,3"', "[detect.gate]", "ignore"),
        (f'{SERVE}{CAMERA}zone = "door=1,2,3,4"', "[detect.gate]", "zone"),
        (f'{SERVE}{CAMERA}camera_pose = "0,0,0"', "[detect.gate]", "camera_pose"),
        (f"{SERVE}{CAMERA}camera_pose = [270, -5, 42]", "[detect.gate]", "camera_pose"),
        (f'{SERVE}{CAMERA}zone = "door=0,0,9,0,0,9"\n[alerts]\nzone = "dor"', "[alerts]", "zone"),
        (f'{SERVE}{CAMERA}model = "missing.chipnode"', "[detect.gate]", "model"),
        (f"{SERVE}{CAMERA}push = true", "[detect.gate]", "push"),
        (f'{SERVE}{CAMERA}[detect.yard]\nsources = "clip.avi"\nsensor = "gate"', "[detect.yard]", "sensor"),
        (f'{SERVE}{CAMERA}[alerts]\nwebhook = "ftp://127.0.0.1"', "[alerts]", "webhook"),
        (f'{SERVE}{CAMERA}[alerts]\nmqtt = "127.0.0.1"', "[alerts]", "mqtt"),
        (f'{SERVE}{CAMERA}[alerts]\nmqtt_password_file = "missing"', "[alerts]", "mqtt_password_file"),
        (f'{SERVE}{CAMERA}[alerts]\nca_file = "junk.mp4"', "[alerts]", "ca_file"),
        (f'{SERVE}{CAMERA}[alerts]\njson = "maybe"', "[alerts]", "json"),
        (f'{SERVE}{CAMERA}[console]\nhttp = "web"', "[console]", "http"),
        (f'{SERVE}{CAMERA}[console]\nhost_name = "gate*"', "[console]", "host_name"),
        (f'{SERVE}publish = "ipc://a"\n{CAMERA}publish = "ipc://a"', "[detect.gate]", "publish"),
    ],
)
def test_plan_site_names_table_and_key_of_error(plan_text, text, table, key):
    with pytest.raises(ChipnodeError) as error:
        plan_text(text)
    assert table in str(error.value)
    assert f"`{key}`" in str(error.value)
    assert "hunter" not in str(error.value)


def test_plan_site_rejects_port_in_use(plan_text):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(ChipnodeError, match=r"\[serve\] `http`"):
        plan_text(f"{SERVE}http = {server.getsockname()[1]}\n{CAMERA}")


def test_plan_site_connects_processes(plan_text, tmp_path):
    plan = plan_text(f'{SERVE}publish = "tcp://127.0.0.1:*"\n{CAMERA}[alerts]\n[console]\nhttp = 0')
    node, alerts, console, feed = (
        tomllib.loads(process.format_config()) for process in (plan.node, *plan.consumers, *plan.feeds)
    )
    assert (feed["sensor"], feed["model"], feed["to"]) == ("gate", str(tmp_path / "sky.chipnode"), node["listen"])
    assert node["publish"].rpartition(":")[2].isdecimal()
    assert alerts["connect"] == node["publish"]
    assert console["connect"] == [node["publish"], feed["publish"]]
    assert console["alerts-state"] == alerts["state"]


def test_plan_site_gives_feed_its_routed_bundle(plan_text, tmp_path, sar_bundle):
    serve = f'[serve]\nbundles = ["{sar_bundle}", "sky.chipnode"]\n'
    with pytest.raises(ChipnodeError, match=r"\[detect.gate\] `model`"):
        plan_text(serve + CAMERA)
    (feed,) = plan_text(f'{serve}route = "gate=thermal"\n{CAMERA}').feeds
    assert feed.settings["model"] == [str(tmp_path / "sky.chipnode")]


def test_plan_site_requires_client_keys_for_curve_output(plan_text, tmp_path):
    curve.generate_keys(tmp_path / "keys")
    client_keys = curve.generate_keys(tmp_path / "keys", "alerts")
    text = f'{SERVE}keys = "keys"\npublish = "tcp://127.0.0.1:*"\n{CAMERA}[alerts]\n'
    with pytest.raises(ChipnodeError, match=r"\[alerts\] `keys`"):
        plan_text(text)
    (alerts,) = plan_text(f'{text}keys = "{client_keys}"').consumers
    assert "insecure" not in alerts.settings


@pytest.mark.parametrize(("extra_text", "is_lossless"), [("", True), (CAMERA, False), ("[console]\nhttp = 0", False)])
def test_plan_site_is_lossless_for_files_without_console(plan_text, extra_text, is_lossless):
    plan = plan_text(f'{SERVE}[detect.clip]\nsources = "clip.avi"\n{extra_text}')
    assert bool(plan.lossless_connection) == is_lossless
    assert plan.feeds[0].settings["push"] == [str(is_lossless)]


def test_plan_site_resolves_geojson_against_site_file(plan_text, tmp_path):
    (tmp_path / "land.geojson").write_text('{"type": "Polygon", "coordinates": [[[0, 0], [1, 0], [0, 1], [0, 0]]]}')
    settings = 'zone = "port=land.geojson"\nignore = ["land.geojson", "gate=1,2,3,4"]\n[alerts]\nzone = "port"'
    plan = plan_text(f"{SERVE}{CAMERA}{settings}")
    assert plan.feeds[0].settings["zone"] == [f"port={tmp_path / 'land.geojson'}"]
    assert plan.feeds[0].settings["ignore"] == [str(tmp_path / "land.geojson"), "gate=1,2,3,4"]
    assert plan.consumers[0].settings["zone"] == ["port"]
