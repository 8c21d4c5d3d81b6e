"""Delivery to real webhook servers, and the sinks' handling of URLs and secrets."""

import base64
import email.utils
import re
import time

import pytest

from chipnode import ChipnodeError
from chipnode.alerts.credentials import read_secret
from chipnode.alerts.events import Event
from chipnode.alerts.mqtt import MqttSink
from chipnode.alerts.sink import DeliveryError
from chipnode.alerts.webhook import WebhookSink, create_webhook_sinks
from chipnode.cli.formatting import format_event
from tests.chipnode.alerts.helpers import SPECIAL_CHARACTER_NAME, THUMBNAIL, get_ids, make_events, run_workers
from tests.harness import wait_until
from tests.receivers import WebhookServer, make_certificate

pytestmark = pytest.mark.usefixtures("short_retry_delays")


def summarize_events(received_events):
    """Return each event's id, or the reason and count of a `dropped` event."""
    return [
        (event["reason"], event["count"]) if event["event"] == "dropped" else event["id"] for event in received_events
    ]


def test_worker_delivers_bounded_backlog_after_restart(tmp_path):
    with WebhookServer(status=503) as server:
        sink = WebhookSink(server.url)
        with run_workers(sink, directory=tmp_path, max_pending_events=3) as journal:
            journal.append(make_events(10))
            wait_until(lambda: server.requests)
        server.status = 200
        for _ in range(2):
            with run_workers(sink, directory=tmp_path, max_pending_events=3):
                pass
    assert summarize_events(server.events) == [("overflow", 7), "7", "8", "9"]
    assert server.events[1]["label"] == SPECIAL_CHARACTER_NAME
    assert base64.b64decode(server.events[1]["picture"]) == THUMBNAIL


def test_blocked_sink_does_not_delay_other_sinks():
    with WebhookServer() as blocked_server, WebhookServer() as responsive_server:
        blocked_server.response_gate.clear()
        with run_workers(*create_webhook_sinks([blocked_server.url, responsive_server.url])) as journal:
            journal.append(make_events(20))
            wait_until(lambda: len(responsive_server.events) == 20)
            assert blocked_server.events == []
            blocked_server.response_gate.set()
    assert get_ids(blocked_server.events) == get_ids(responsive_server.events) == [str(number) for number in range(20)]


@pytest.mark.parametrize("status", [400, 500])
def test_worker_drops_rejected_event_once_later_one_is_accepted(status):
    with (
        WebhookServer(status=lambda event: status if event["id"] in ("0", "1") else 204) as server,
        run_workers(WebhookSink(server.url)) as journal,
    ):
        journal.append(make_events(5))
        wait_until(lambda: len(server.events) == 5)
    assert summarize_events(server.events) == ["2", ("rejected", 1), "3", ("rejected", 1), "4"]


@pytest.mark.parametrize("rejection_count", range(30, 35))
def test_worker_loses_nothing_while_sink_rejects_everything(rejection_count):
    with WebhookServer(status=lambda _: 400 if len(server.requests) <= rejection_count else 200) as server:
        sink = WebhookSink(server.url)
        with run_workers(sink, max_pending_events=3) as journal:
            journal.append(make_events(4, picture=None))
            wait_until(lambda: not journal.get_progress(sink.id).pending_count and not journal.get_notice(sink.id))
    summary = summarize_events(server.events)
    summary.remove(("overflow", 1))
    assert summary[-3:] == ["1", "2", "3"]


def test_worker_delivers_events_while_notice_is_rejected():
    with WebhookServer(status=lambda event: 400 if event["event"] == "dropped" else 200) as server:
        sink = WebhookSink(server.url)
        with run_workers(sink, max_pending_events=2) as journal:
            journal.append(make_events(3))
            wait_until(lambda: len(server.events) == 2)
            server.status = 200
            wait_until(lambda: len(server.events) == 3)
    assert summarize_events(server.events) == ["1", "2", ("overflow", 1)]


@pytest.mark.parametrize("status", [413, 400])
def test_worker_omits_snapshot_that_sink_rejects(status, caplog):
    with (
        WebhookServer(status=lambda event: status if event["snapshot"] else 200) as server,
        run_workers(WebhookSink(server.url)) as journal,
    ):
        journal.append(make_events(3, snapshot=b"jpeg"))
        wait_until(lambda: len(server.events) == 3)
    assert get_ids(server.events) == ["0", "1", "2"]
    assert all(event["picture"] for event in server.events)
    assert caplog.text.count("snapshot") == 1


def test_webhook_sink_extends_timeout_for_slow_server(monkeypatch):
    monkeypatch.setattr("chipnode.alerts.webhook._MIN_RESPONSE_TIMEOUT_S", 0.02)
    with WebhookServer(status=lambda _: time.sleep(0.05) or 200) as server:
        sink = WebhookSink(server.url)
        with run_workers(sink) as journal:
            journal.append(make_events(3))
            wait_until(lambda: not journal.get_progress(sink.id).pending_count)
    assert {*get_ids(server.events)} == {"0", "1", "2"}


def test_worker_obeys_retry_after():
    request_times = []
    with WebhookServer(status=lambda _: request_times.append(time.monotonic()) or 429) as server:
        server.response_headers["Retry-After"] = "1"
        with run_workers(WebhookSink(server.url)) as journal:
            journal.append(make_events(1))
            wait_until(lambda: len(request_times) == 2)
    first_time, second_time = request_times
    assert second_time - first_time >= 1


def test_webhook_sink_parses_retry_after():
    date = email.utils.formatdate(time.time() + 1000, usegmt=True)
    with WebhookServer(status=503) as server:
        for value, expected_delay_s in (date, 1000), ("9" * 400, 3600), ("-1", 0), ("nan", 0), ("soon", 0):
            server.response_headers["Retry-After"] = value
            with pytest.raises(DeliveryError) as error:
                WebhookSink(server.url).deliver(*make_events(1))
            assert error.value.retry_after_s == pytest.approx(expected_delay_s, rel=0.1)


def test_webhook_sink_id_depends_on_path_but_not_credentials():
    urls = ["http://127.0.0.1/a", "http://me:secret@127.0.0.1:80/a", "http://127.0.0.1/b", "http://127.0.0.1/a?key=1"]
    ids = [WebhookSink(url).id for url in urls]
    assert ids[0] == ids[1]
    assert len({*ids}) == len(create_webhook_sinks(urls)) == 3


def test_format_event_shows_end_time_and_last_observation():
    start, end = (format_event(Event(id="", event=kind, track=1, time_ns=10**18)) for kind in ("start", "end"))
    assert end[:19] > start[:19]
    assert end.endswith(f"until {start[:19]}")


def test_format_event_distinguishes_drops():
    upstream_drop = Event(id="", event="dropped", time_ns=0, node="north", sensors=["gate"], count=7, reason="feed")
    journal_drop = Event(id="", event="dropped", time_ns=0, count=None, reason="journal_damaged")
    assert format_event(upstream_drop).endswith("7 chips or objects at node north, from gate (feed)")
    assert format_event(journal_drop).endswith("an unknown number of events (journal_damaged)")


def test_webhook_sink_handles_tls_credentials_and_redirects(tmp_path):
    [event] = make_events(1)
    certificate = make_certificate(tmp_path)
    with WebhookServer(certificate) as server:
        for url, ca_file in (
            (server.url, None),
            (server.url.replace("127.0.0.1", "localhost"), certificate[0]),
        ):
            with pytest.raises(DeliveryError, match="--ca-file"):
                WebhookSink(url, "token", ca_file).deliver(event)
        WebhookSink(f"{server.url}/a b/é?key=1%2B", "token", certificate[0]).deliver(event)
        server.status = 307
        with pytest.raises(DeliveryError, match=r"307.*--webhook"):
            WebhookSink(server.url.replace("//", "//me:p%40ss@"), None, certificate[0]).deliver(event)
    assert [(path, headers["Authorization"]) for path, headers in server.requests] == [
        ("/a%20b/%C3%A9?key=1%2B", "Bearer token"),
        ("/", "Basic " + base64.b64encode(b"me:p@ss").decode()),
    ]


def test_create_webhook_sinks_numbers_duplicates_and_restricts_token():
    urls = ["http://127.0.0.1:1/secret-a", "http://me:secret@127.0.0.1:1/secret-b"]
    assert [sink.name for sink in create_webhook_sinks(urls, "token")] == [
        "http://127.0.0.1:1",
        "http://127.0.0.1:1 #2",
    ]
    with pytest.raises(ChipnodeError, match=r"http://127\.0\.0\.1:1, http://127\.0\.0\.1:2"):
        create_webhook_sinks([*urls, "http://127.0.0.1:2"], "token")


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1/secret",
        "ftp://me:secret@127.0.0.1",
        "{}://me:secret/x@127.0.0.1",
        "{}://me:1#secret@127.0.0.1",
        "{}://me:1/secret@127.0.0.1",
        "{}://me:1?secret@127.0.0.1",
        "{}://me:a@secret/b@127.0.0.1",
        "{}://me:secret@",
        "{}://me:secret@[::1",
        "{}://me:secret@127.0.0.1:99999",
    ],
)
@pytest.mark.parametrize(("sink_class", "scheme"), [(WebhookSink, "http"), (MqttSink, "mqtt")])
def test_sink_rejects_invalid_url_without_leaking_it(url, sink_class, scheme):
    with pytest.raises(ChipnodeError, match=f"{scheme}://HOST") as error:
        sink_class(url.format(scheme))
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("content", [b"pa ss", b"pa ss\n", b"\xef\xbb\xbfpa ss\r\n\r\n"])
def test_read_secret_strips_bom_and_newlines(tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    assert read_secret(tmp_path / "secret", "UNUSED") == "pa ss"


@pytest.mark.parametrize("content", [b"", b"one\ntwo", "secret".encode("utf-16")])
def test_read_secret_rejects_invalid_content(tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    with pytest.raises(ChipnodeError, match=re.escape(str(tmp_path / "secret"))):
        read_secret(tmp_path / "secret", "UNUSED")
