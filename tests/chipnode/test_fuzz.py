"""Fuzz tests: for any input, each decoder returns a valid result or raises `ChipnodeError`.

`make fuzz` runs many more examples.
"""

import contextlib
import io
import json
import zipfile

import msgpack
import msgspec
import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from chipnode import ChipnodeError, Recognizer
from chipnode.files.formats.phoenix import read_phoenix
from chipnode.monitoring.queueing_delay import SocketWaitEstimator
from chipnode.protocol import chips, validation
from chipnode.protocol.messages import MESSAGE_TYPE_BY_TOPIC, encode_message
from chipnode.recognition.bundle import Bundle
from chipnode.server.node import Node
from chipnode.server.observers.samples import SampleObserver
from chipnode.server.observers.status import StatusObserver
from chipnode.server.router import ModelRouter
from chipnode.server.tracks.observer import TrackObserver
from chipnode.transport.input_socket import InputSocket
from chipnode.transport.publisher_socket import PublisherSocket
from chipnode.transport.sockets import Endpoint, SocketFactory
from tests.harness import EPHEMERAL_ENDPOINT, PROJECT_ROOT, make_chip_map

VALID_CHIP_MAP = make_chip_map(np.ones((2, 3, 4), np.uint8), stream="s", time_ns=[1, 2], track="t", meta={"a": [1]})
VALID_CHIP_MAP["box"] = [[1, 2, 3, 4], None]
BUNDLE_BYTES = min((PROJECT_ROOT / "tests/stored").glob("*.chipnode")).read_bytes()
PHOENIX_HEADER = b"\n[PhoenixHeaderVer01.04]\nPhoenixHeaderLength= 00128\nNumberOfColumns= 3\nNumberOfRows= 2\n"
PHOENIX_BYTES = (PHOENIX_HEADER + b"[EndofPhoenixHeader]\n").ljust(128) + np.arange(12, dtype=">f4").tobytes()

scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=300)
json_values = st.recursive(
    scalars, lambda children: st.lists(children) | st.dictionaries(st.text(), children), max_leaves=6
)
msgpack_values = (
    json_values | st.binary() | st.lists(st.integers(-1, 5), max_size=4) | st.dictionaries(scalars, scalars)
)


@st.composite
def corrupt_bytes(draw, original):
    """Draw a copy of `original` with up to four byte ranges replaced, and optionally truncated."""
    content = bytearray(original)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, 200) | st.integers(-400, -1) | st.integers(0, len(original)))
        patch = draw(st.binary(max_size=6))
        content[start : start + draw(st.just(len(patch)) | st.integers(0, 6))] = patch
    return bytes(content[: draw(st.none() | st.integers(0, len(content)))])


boundary_numbers = st.sampled_from(
    [0, 1, 2, -1, 2**32, 2**62, 2**64 - 1, 1.0, 2.0**62, 1e-300, 1e19, 1e308, np.inf, np.nan]
)
boundary_numbers |= st.builds(msgpack.Timestamp, st.integers(-(2**63), 2**63 - 1), st.integers(0, 10**9 - 1))
plausible_values = boundary_numbers | st.lists(
    boundary_numbers | st.none() | st.lists(boundary_numbers, min_size=4, max_size=4), max_size=4
)
plausible_values |= st.sampled_from([[2, 3, 2, 2], [3, 4, 2], [4, 6], "SAR", "float32"])
key_overrides = st.dictionaries(
    st.sampled_from(chips.ChipMessage.__struct_fields__), plausible_values | msgpack_values, max_size=3
)


@given(
    st.binary()
    | corrupt_bytes(msgpack.packb(VALID_CHIP_MAP))
    | key_overrides.map(lambda overrides: msgpack.packb(VALID_CHIP_MAP | overrides))
)
def test_decode_chip_message_returns_valid_message_or_rejects(payload):
    try:
        message = validation.decode_chip_message(payload)
        validation.validate_chip_message(message)
    except validation.InvalidMessageError as error:
        message = error.message
        assert error.reason in {"malformed", "too_large", "unsupported"}
    else:
        if message.data is None:
            assert message.last_seq is not None
            return
        assert message.get_pixels().shape == (message.chip_count, *message.chip_shape)
    # The keys that a decision echoes must be decodable with msgpack's default settings.
    last_chip = message.slice_chips(message.chip_count - 1, message.chip_count)
    echoed_values = [last_chip.sensor, last_chip.seq, last_chip.stream, last_chip.track, last_chip.meta, last_chip.box]
    assert len(msgpack.unpackb(encode_message(echoed_values))) == len(echoed_values)


class FakeInputSocket(InputSocket):
    """An input without a socket, which always decodes `payload`."""

    def __init__(self, payload):
        self.wait_estimator = SocketWaitEstimator(0)
        self.last_message_bytes = len(payload)
        self._frames = [b"chip/radar/", payload]

    def read_messages(self):
        return self.decode([zmq.Frame(frame) for frame in self._frames])


class ValidatingPublisherSocket(PublisherSocket):
    """A socket that checks that each payload decodes with both msgpack and msgspec, instead of sending it."""

    def try_send(self, topic, payload):
        msgpack.unpackb(payload)
        msgspec.msgpack.decode(payload, type=MESSAGE_TYPE_BY_TOPIC[topic.partition(b"/")[0] + b"/"])
        return True

    def publish(self, messages):
        for topic, payload in messages:
            self.try_send(topic, payload)


@pytest.fixture(scope="module")
def node():
    with contextlib.closing(SocketFactory()) as sockets:
        output = ValidatingPublisherSocket(sockets, Endpoint.parse(EPHEMERAL_ENDPOINT, binds=True))
        output.subscriptions = {*MESSAGE_TYPE_BY_TOPIC}
        output.confirmed_track_subscription_count = 1
        node = Node("fuzzed", ModelRouter.load([PROJECT_ROOT / "tests/stored/bundle-v1.chipnode"]), [], output, 1000)
        node.decision_publisher.observers += [
            TrackObserver(node, 60, 1),
            SampleObserver(output),
            StatusObserver(node, 5),
        ]
        yield node


@given(st.lists(key_overrides, min_size=1, max_size=4))
def test_node_survives_arbitrary_message_values(node, override_list):
    for overrides in override_list:
        node.request_receiver.receive_message(
            FakeInputSocket(msgpack.packb(VALID_CHIP_MAP | {"data": bytes(range(24))} | overrides)), node.clock()
        )
    node.last_tick_at = -np.inf
    node.output.subscription_count += 1
    node.step(wait=False)
    while node.queued_chip_count:
        node.step(wait=False)
    assert node.problems == {}


@given(corrupt_bytes(BUNDLE_BYTES))
def test_bundle_read_rejects_or_recovers_corrupt_bytes(content):
    with contextlib.suppress(ChipnodeError):
        assert Bundle.read(io.BytesIO(content), "fuzzed") == Bundle.read(io.BytesIO(BUNDLE_BYTES), "fuzzed")


@given(st.data(), json_values | st.integers(-2, 70))
def test_bundle_read_rejects_or_runs_mutated_manifest(data, value):
    original = zipfile.ZipFile(io.BytesIO(BUNDLE_BYTES))
    mutated_zip = io.BytesIO()
    manifest = json.loads(original.read("manifest.json"))
    container = manifest
    while True:
        key = data.draw(st.sampled_from([*container] if isinstance(container, dict) else range(len(container))))
        if not (container[key] and isinstance(container[key], (dict, list)) and data.draw(st.integers(0, 4))):
            break
        container = container[key]
    container[key] = value
    with zipfile.ZipFile(mutated_zip, "w") as archive:
        for name in original.namelist():
            archive.writestr(name, json.dumps(manifest) if name == "manifest.json" else original.read(name))
    with contextlib.suppress(ChipnodeError):
        recognizer = Recognizer(Bundle.read(io.BytesIO(mutated_zip.getvalue()), "fuzzed"))
        assert 0 <= recognizer.classify([np.eye(40)])[0].confidence <= 1


@given(corrupt_bytes(PHOENIX_BYTES))
def test_read_phoenix_rejects_or_decodes_corrupt_bytes(content):
    with contextlib.suppress(ChipnodeError):
        magnitudes = read_phoenix(content)
        assert magnitudes.ndim == 2
        assert 2 * magnitudes.nbytes <= len(content)
