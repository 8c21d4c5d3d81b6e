import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chipnode.utils.urls import redact_url, redact_urls_in_text

SECRETS = st.text("Z7@/?#&:;=% ", max_size=8).map(lambda text: f"Z{text}Z")
"""Passwords with unescaped delimiters. The letter Z occurs nowhere else in a test's URL."""


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://cam:554/one", "rtsp://cam:554/one"),
        ("rtsp://admin:hunter2@[::1]:554/one", "rtsp://[::1]:554/one"),
        ("rtsp://admin:a@b/c@cam/one", "rtsp://cam/one"),
        ("rtsp://admin:a#b?c&d@cam/one", "rtsp://cam/one"),
        ("rtsp://me@example.org:hunter2@cam/one", "rtsp://cam/one"),
        ("http://TOKEN==@cam/", "http://cam/"),
        ("http://cam/video?u=admin&p=SECRET", "http://cam/video"),
        ("http://10.0.0.2:81/video?password=S3&CR@ET", "http://10.0.0.2:81/video"),
        ("http://cam:81/video?password=S3&CR@ET", "http://[redacted]"),
        ("rtsp://admin:12/x?k=v@cam/one", "rtsp://[redacted]"),
        ("rtsp://admin:12/x@cam/one", "rtsp://cam/one"),
        ("http://cam/video#SECRET", "http://cam/video"),
        ("rtsp://cam/user=admin&password=S3&CRET", "rtsp://cam/user"),
        ("http://cam/video;session=SECRET", "http://cam/video"),
        ("srt://cam:9000?passphrase=hunter2", "srt://cam:9000"),
        ("https://hooks.example.org/a@b/c", "https://hooks.example.org/a@b/c"),
        ("rtsp://admin:a@b#c@cam/one", "rtsp://[redacted]"),
        ("rtsp://admin:hunter2", "rtsp://[redacted]"),
        ("ipc://@node", "ipc://@node"),
    ],
)
def test_redact_url_keeps_only_scheme_host_port_and_path(url, expected):
    assert redact_url(url) == expected
    assert redact_url(expected) == expected


@given(SECRETS, st.sampled_from(["rtsp://me:{0}@cam/a", "http://cam:81/a?p={0}", "http://me:{0}@cam/a?p={0}"]))
def test_redaction_leaks_no_part_of_a_password(secret, template):
    url = template.format(secret)
    assert "Z" not in redact_url(url)
    assert "Z" not in redact_urls_in_text(f"Unused: [{url!r}].")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["chipnode", url])
        assert "Z" not in redact_urls_in_text(f"cannot read {url}: no such file")


def test_redact_urls_in_text_redacts_argument_without_scheme(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["chipnode", "me:hunter2@cam/one"])
    assert redact_urls_in_text("Unused: ['me:hunter2@cam/one']") == "Unused: ['cam/one']"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Unused: rtsp://a:b@one and rtsp://c:d@two", "Unused: rtsp://one and rtsp://two"),
        ('cannot convert "http://cam/a?p=b c" to float', 'cannot convert "http://cam/a" to float'),
        (f"cannot read {Path('http://TOKEN@cam/a?p=b')}: no file", "cannot read http:/cam/a: no file"),
        *[(text, text) for text in ("clips/token=3/a@b.mp4", "write tcp://HOST:PORT or http://HOST[:PORT]/PATH; or")],
    ],
)
def test_redact_urls_in_text_preserves_surrounding_text(text, expected):
    assert redact_urls_in_text(text) == expected
