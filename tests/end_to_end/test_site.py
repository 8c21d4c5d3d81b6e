"""`chipnode run`, with real child processes."""

import json
import os
import re
import shutil
import signal
import socket
from pathlib import Path
from urllib.request import urlopen

import pytest

from chipnode_export.simulation import video
from tests.harness import TIMEOUT_S, find_free_port, run_cli, run_cli_expecting_error, wait_until
from tests.receivers import WebhookServer

PASSWORD = "hunter 2"


@pytest.fixture(autouse=True)
def private_state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def write_site(tmp_path, video_bundle):
    """A function that writes a site file beside `sky.chipnode` and `drone.avi`, after a [serve] table."""
    shutil.copy(video_bundle, tmp_path / "sky.chipnode")
    frames = video.render_frames([video.Trajectory("drone", (60, 80), (2, 0.5), 26)], 45)
    video.write_video(tmp_path / "drone.avi", (image for image, _ in frames))

    def write_file(text, name="site.toml"):
        (tmp_path / name).write_text(f'[serve]\nbundles = ["sky.chipnode"]\n{text}')
        return tmp_path / name

    return write_file


def get_child_pids(site, name):
    return [int(pid) for pid in re.findall(rf"started \[{name}\] with process id (\d+)", "".join(site.log))]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_run_delivers_file_events_and_exits(write_site, start_command):
    with WebhookServer(status=503) as webhook:
        feeds = '[detect.gate]\nsources = ["drone.avi"]\n[detect.yard]\nsources = "drone.avi"\n'
        site = start_command("run", write_site(f'{feeds}[alerts]\njson = true\nwebhook = "{webhook.url}"'))
        site.wait_for_log(r"\[serve\] stopped")
        webhook.status = 200
        assert site.wait() == 0, site.log

    events = [json.loads(line) for line in site.output]
    assert sorted((event["sensors"], event["event"], event["label"]) for event in events) == [
        ([sensor], kind, "drone") for sensor in ("gate", "yard") for kind in ("end", "start")
    ]
    assert [event["id"] for event in webhook.events] == [event["id"] for event in events]
    assert all(re.match(r"chipnode: |\[(serve|alerts|detect\.gate|detect\.yard)\] ", line) for line in site.log)


def test_run_fails_if_file_is_truncated_or_event_is_undelivered(write_site, tmp_path):
    clip = (tmp_path / "drone.avi").read_bytes()
    (tmp_path / "cut.avi").write_bytes(clip[: len(clip) // 3])
    feeds = '[detect.whole]\nsources = ["drone.avi"]\n[detect.cut]\nsources = ["cut.avi"]\n'
    with WebhookServer(status=503) as webhook:
        result = run_cli("run", write_site(f'{feeds}[alerts]\nwebhook = "{webhook.url}"\ndrain_s = 0.1'), check=False)

    assert result.returncode == 1
    assert re.findall(r"\[[\w.]+\]", result.stderr.splitlines()[-1]) == ["[alerts]", "[detect.cut]"]
    assert result.stderr.count("started [detect.cut]") == 1


def test_run_supervises_live_site(write_site, start_command, tmp_path):
    camera = f"rtsp://admin:{PASSWORD}@127.0.0.1:{find_free_port()}/stream"
    path = write_site(f'[detect.gate]\nsources = ["{camera}"]\n[alerts]\n[console]\nhttp = 0')
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(TIMEOUT_S)
        site = start_command("run", path, env=os.environ | {"NOTIFY_SOCKET": str(tmp_path / "notify")})
        site.wait_for_log(r"started \[detect")
        wait_until(lambda: systemd.recv(100) == b"READY=1")
        assert systemd.recv(100) == b"WATCHDOG=1"
    assert re.findall(r"started \[(.*)\]", "".join(site.log)) == ["serve", "alerts", "console", "detect.gate"]
    for pid in get_child_pids(site, ".*"):
        assert b"hunter" not in Path(f"/proc/{pid}/cmdline").read_bytes() + Path(f"/proc/{pid}/environ").read_bytes()
    assert str(path) in run_cli_expecting_error("run", path)

    for name in ("serve", "console"):
        os.kill(get_child_pids(site, name)[0], signal.SIGKILL)
    for pattern in (r"\[serve\] serving .*", r"\[console\] .* at (http\S+)"):
        wait_until(lambda pattern=pattern: len(re.findall(pattern, "".join(site.log))) == 2)
        (address,) = set(re.findall(pattern, "".join(site.log)))
    with urlopen(address) as response:
        assert response.status == 200

    run_cli("reload", site.popen.pid)
    for name in ("serve", "detect.gate"):
        site.wait_for_log(rf"\[{name}\] reloaded")
    (tmp_path / "sky.chipnode").write_text("not a bundle")
    assert "[serve]" in run_cli_expecting_error("reload", site.popen.pid)

    assert site.stop() == 0
    log = "".join(site.log)
    assert log.index("[detect.gate] frames 0") < log.index("[serve] stopped")
    assert len(get_child_pids(site, "detect.gate")) == 1
    assert "hunter" not in log + "".join(site.output)
    assert not any(map(is_running, get_child_pids(site, ".*")))


def test_run_leaves_no_orphan_and_shares_host(write_site, start_command):
    text = '[detect.gate]\nsources = ["tcp://127.0.0.1:*"]\n[alerts]\n'
    sites = [start_command("run", write_site(text, name)) for name in ("north.toml", "south.toml")]
    for site in sites:
        site.wait_for_log("the site is running")
    pids = get_child_pids(sites[0], ".*")
    assert len(pids) == 3
    os.kill(pids[0], signal.SIGSTOP)

    sites[0].stop(signal.SIGKILL)

    wait_until(lambda: not any(map(is_running, pids)))
    assert sites[1].stop() == 0


def test_run_alerts_in_zone_and_records_zones_and_bearings(write_site, tmp_path):
    camera = 'sources = ["drone.avi"]\ncamera_pose = "90,0,60"\n'
    site_path = write_site(
        f'record = "recordings"\n[detect.gate]\n{camera}zone = ["gate=120,0,320,0,320,256,120,256"]\n'
        '[alerts]\njson = true\nzone = "gate"'
    )
    start, end = map(json.loads, run_cli("run", site_path).stdout.splitlines())
    assert (start["event"], start["zones"], end["event"]) == ("start", ["gate"], "end")
    assert start["box"][0] + start["box"][2] / 2 >= 120
    assert 81 < start["location"]["bearing_deg"] < end["location"]["bearing_deg"] < 90
    replay = run_cli("replay", tmp_path / "recordings", "--model", tmp_path / "sky.chipnode", "--json", "--tracks")
    tracks = [json.loads(line) for line in replay.stdout.splitlines()]
    assert (tracks[0]["zones"], tracks[-1]["zones"], tracks[-1]["location"]) == ([], ["gate"], end["location"])
