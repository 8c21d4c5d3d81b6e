"""The identifiers that other programs and stored files depend on. New ones may be added, but none may be removed."""

from typing import get_args

import pytest
from msgspec.structs import fields

from chipnode.alerts.events import Event, EventKind
from chipnode.cli.app import get_command_arguments
from chipnode.cli.config import read_settings
from chipnode.protocol.chips import ChipMessage
from chipnode.protocol.messages import CHIP_TOPIC, MESSAGE_TYPE_BY_TOPIC, FrameBox, Outage, SensorHealth
from chipnode.recognition.bundle import Manifest, ManifestLevel
from chipnode.recognition.cascade import ExitPolicy, ExitThresholds
from chipnode.recognition.track_policy import TrackEvidence, TrackPolicy
from chipnode.recognition.views import AnyView

COMMAND_FLAGS = {
    "demo": "--modality --data --frames --console",
    "train": "--out --recipe --max-wrong --max-unknown --unknown --accept --scale",
    "evaluate": "--unknown --looks --json --report",
    "calibrate": "--out --max-wrong --max-unknown --unknown --accept",
    "compare": "--unknown --json",
    "classify": "--json --explain --threads --provider",
    "inspect": "--json",
    "bench": "--rate --seconds --json --threads --provider",
    "serve": (
        "--bundles --config --keys --insecure --listen --connect --imagezmq --gnuradio --gnuradio-shape "
        "--gnuradio-dtype --publish --budget-ms --pull --name --sensor --route --stale-s --track-expiry-s "
        "--settle-looks --http --record --record-split-mb --record-cap-mb --republish --threads --provider"
    ),
    "reload": "--wait-s",
    "detect": (
        "--sources --model --to --json --draw --sensor --ignore --fps --publish --push --config --keys --insecure"
    ),
    "send": "--to --rate --sensor --modality --tracks --push --wait-s --nodes --keys --insecure",
    "watch": "--connect --json --sensor --tracks --status --count --keys --insecure",
    "alerts": (
        "--connect --mqtt --webhook --json --label --unknown --home-assistant --mqtt-password-file "
        "--webhook-token-file --ca-file --state --max-waiting --config --keys --insecure"
    ),
    "fuse": "--connect --publish --name --track-expiry-s --settle-looks --config --keys --insecure",
    "console": "--connect --http --host-name --config --keys --insecure",
    "keygen": "--client",
    "record": "--out --connect --listen --split-mb --cap-mb --keys --insecure",
    "replay": (
        "--to --speed --loop --max-pause-s --push --wait-s --nodes --model --route --json --changed --tracks "
        "--track-expiry-s --cluster --sensor --start --end --keys --insecure"
    ),
    "extract": "--out --outcome --reason --label --limit --include --sensor --start --end",
    "review": "--out --http",
    "kit": "--arch --out --python --settings --source",
}
MESSAGE_FIELDS = {
    b"decision/": (
        "outcome label best confidence level fused reason detail masses threshold v sensor seq stream time_ns track "
        "meta box node decision_seq latency_ms model"
    ),
    b"track/": "v track outcome label best confidence conflict looks sensors reason box node",
    b"sample-track/": "v track outcome label best confidence conflict looks sensors reason box node",
    b"sighting/": "v id track label confidence looks sensors box time_ns silent_s ended picture node",
    b"picture/": "v track label score picture",
    b"status/": "v node models counts unrecorded stale problems uptime_s outages sensors",
    b"health/": (
        "v node started_ns budget_ms waiting sensors exits latency_edges_ms latency_counts refused_latency_counts "
        "classes"
    ),
    b"sample/": "v decision thumbnail levels fused_masses why",
    b"frame/": "v sensor time_ns width height picture boxes",
}
STRUCT_FIELDS = {
    ChipMessage: (
        "v sensor seq stream shape dtype data time_ns modality track budget_ms meta box bands last_seq first_seq"
    ),
    Outage: "source node sensor reason",
    SensorHealth: "counts silent_s stale idle_s",
    FrameBox: "box track",
    Event: "id event track label time_ns sensors box object confidence looks reason node source count picture",
    Manifest: (
        "format version modality classes views levels policy training scale bands source_bands background "
        "chip_side_range attachments tracks"
    ),
    ManifestLevel: "name view graph sha256",
    ExitPolicy: "exits mu class_thresholds",
    TrackPolicy: "thresholds max_turning motion_coefficients",
    TrackEvidence: "thresholds masses excluded",
    ExitThresholds: "alone fused max_other",
}
VIEW_FIELDS = {
    "crop": "size",
    "overview": "size zoom",
    "target": "size binning",
    "portrait": "threshold",
    "profile": "threshold length",
    "thumbnail": "size zoom halo",
    "resize": "size channels mean deviation white",
}


def assert_encoded_names(struct_type, expected):
    """Assert that `struct_type` encodes the space-separated names `expected` in order: the bundle id depends on it."""
    expected_names = expected.split()
    names = [field.encode_name for field in fields(struct_type)]
    assert [name for name in names if name in expected_names] == expected_names


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_command_keeps_flags_and_toml_keys(command, tmp_path):
    arguments = get_command_arguments(command)
    flags = set(COMMAND_FLAGS[command].split())
    assert flags - {name for argument in arguments for name in argument.names} == set()
    if "--config" in flags:
        keys = {flag.removeprefix("--") for flag in flags} - {"config"}
        config_path = tmp_path / "config.toml"
        config_path.write_text("".join(f"{key.replace('-', '_')} = '1'\n" for key in keys))
        assert read_settings(config_path, arguments).keys() == keys


@pytest.mark.parametrize("topic", MESSAGE_FIELDS)
def test_topic_keeps_prefix_and_message_fields(topic):
    assert_encoded_names(MESSAGE_TYPE_BY_TOPIC[topic], MESSAGE_FIELDS[topic])


def test_chip_topic_keeps_prefix():
    assert CHIP_TOPIC == b"chip/"


@pytest.mark.parametrize("struct_type", STRUCT_FIELDS)
def test_struct_keeps_encoded_field_names(struct_type):
    assert_encoded_names(struct_type, STRUCT_FIELDS[struct_type])


def test_event_keeps_kinds():
    assert set(get_args(EventKind)) >= {"start", "update", "end", "offline", "online", "dropped"}


@pytest.mark.parametrize("kind", VIEW_FIELDS)
def test_view_keeps_kind_and_field_names(kind):
    [view_type] = [view_type for view_type in get_args(AnyView) if view_type.__struct_config__.tag == kind]
    assert view_type.__struct_config__.tag_field == "kind"
    assert_encoded_names(view_type, VIEW_FIELDS[kind])
