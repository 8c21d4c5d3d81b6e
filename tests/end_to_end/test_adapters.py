"""The input adapters, with real imagezmq senders and bytes captured from GNU Radio's ZMQ PUB Sink."""

import re

import cv2
import imagezmq
import numpy as np
import pytest
import zmq

from chipnode import Recognizer
from chipnode.recording.reader import list_recording_files, read_entries
from tests.harness import (
    EPHEMERAL_ENDPOINT,
    LONG_BUDGET_ARGS,
    TIMEOUT_S,
    RawConsumer,
    RawFeed,
    find_free_port,
    run_cli_expecting_error,
    wait_until,
)

# From GNU Radio 3.10.5: the complex samples k + kj, for k from 0 to 11, without and with "pass tags".
SAMPLE_BYTES = bytes.fromhex(
    "00000000000000000000803f0000803f0000004000000040000040400000404000008040000080400000a0400000a040"
    "0000c0400000c0400000e0400000e0400000004100000041000010410000104100002041000020410000304100003041"
)
TAGGED_SAMPLE_BYTES = bytes.fromhex("f05f0100000000000000000000000000000000") + SAMPLE_BYTES


@pytest.fixture
def make_sender():
    """A factory of real imagezmq senders with a receive timeout."""
    senders = []

    def make_sender(address, **options):
        senders.append(imagezmq.ImageSender(address, **options))
        senders[-1].zmq_socket.rcvtimeo = TIMEOUT_S * 1000
        senders[-1].zmq_socket.linger = 0
        return senders[-1]

    yield make_sender
    for image_sender in senders:
        image_sender.close()


def encode_jpeg(image):
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 100])[1].tobytes()


def test_imagezmq_input_accepts_raw_and_jpeg_images(start_command, context, make_sender, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, "--imagezmq", EPHEMERAL_ENDPOINT, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    bow_sender = make_sender(node.inputs[1])
    stern_sender = make_sender(node.inputs[1])
    chip = radar_chips[25]
    expected = Recognizer.load(hpsmcf_bundle).classify([chip])[0]
    assert expected.label == "tank"
    colour_image = cv2.cvtColor(chip, cv2.COLOR_GRAY2BGR)
    for seq, image in enumerate([chip, colour_image, np.asfortranarray(chip), *map(chip.astype, (">u2", "f2", "i8"))]):
        bow_sender.send_image("bow", image)
        [decision] = consumer.receive_messages(1)
        assert (decision["sensor"], decision["seq"], decision["label"]) == ("bow", seq, "tank")
        assert decision["confidence"] == pytest.approx(expected.confidence, abs=1e-4)
    for seq, image in enumerate([chip, colour_image]):
        stern_sender.send_jpg("stern", encode_jpeg(image))
        [decision] = consumer.receive_messages(1)
        assert (decision["sensor"], decision["seq"], decision["label"]) == ("stern", seq, "tank")
    bow_sender.send_image({"frame": 1 << 70}, chip)
    [decision] = consumer.receive_messages(1)
    assert (decision["sensor"], decision["meta"]) == ("imagezmq", {"msg": f'{{"frame":{1 << 70}}}'})


def test_imagezmq_input_replies_to_invalid_messages(start_command, context, make_sender, hpsmcf_bundle, radar_chips):
    node = start_command("serve", hpsmcf_bundle, "--imagezmq", EPHEMERAL_ENDPOINT, *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)
    camera = make_sender(node.inputs[1])
    valid_jpeg = encode_jpeg(radar_chips[25])
    for content in (b"not a JPEG", b"", valid_jpeg[: len(valid_jpeg) // 2], valid_jpeg):
        assert camera.send_jpg("camera", content) == b"OK"
    decisions = sorted(consumer.receive_messages(4), key=lambda decision: decision["seq"])
    assert [decision["outcome"] for decision in decisions] == ["invalid", "invalid", "invalid", "recognized"]

    headers = [
        b"\xff",
        b"[" * 5000,
        b'{"dtype": "object", "shape": [1, 1]}',
        b'{"dtype": "uint7", "shape": [2, 4]}',
        b'{"dtype": "uint8", "shape": [3, 3]}',
        b'{"dtype": "uint8", "shape": [-1, 4]}',
        b'{"dtype": "uint8", "shape": [1, 1, 8]}',
        b'{"dtype": "uint8", "shape": [99999999999999999999999, 1]}',
    ]
    for frames in [[b"{}"], [b"{}", valid_jpeg, b""], *([header, bytes(8)] for header in headers)]:
        camera.zmq_socket.send_multipart(frames)
        assert camera.zmq_socket.recv() == b"OK"
        assert consumer.receive_messages(1)[0]["outcome"] == "invalid"
    # Only the header of a PNG of 8192×8192, so any attempt to decode it would end as `malformed`.
    camera.send_jpg("camera", cv2.imencode(".png", np.zeros((8192, 8192), np.uint8))[1].tobytes()[:200])
    camera.send_image("camera", np.zeros((1, 8193), np.uint8))
    assert [decision["reason"] for decision in consumer.receive_messages(2)] == ["too_large", "too_large"]
    camera.send_jpg("camera", valid_jpeg)
    assert consumer.receive_messages(1)[0]["label"] == "tank"
    assert consumer.wait_for_status(lambda status: status["counts"]["received"] == 17)["counts"]["lost"] == 0


def test_imagezmq_input_subscribes_to_pub_sender(start_command, context, make_sender, hpsmcf_bundle, radar_chips):
    camera = make_sender(address := f"tcp://127.0.0.1:{find_free_port()}", REQ_REP=False)
    node = start_command("serve", hpsmcf_bundle, "--imagezmq", f">{address}", *LONG_BUDGET_ARGS)
    consumer = RawConsumer(context, node.publish)

    def send_and_check_recognized(status):
        # A PUB sender cannot detect the node's subscription, so send until a chip is recognized.
        camera.send_image("camera", radar_chips[25])
        return status["counts"]["recognized"]

    consumer.wait_for_status(send_and_check_recognized)
    assert consumer.receive_messages(1)[0]["label"] == "tank"


def test_gnuradio_input_splits_stream_into_chips(start_command, context, hpsmcf_bundle, tmp_path):
    sink = RawFeed(context, EPHEMERAL_ENDPOINT, bind=True)
    options = ("--gnuradio-shape", "2x3", "--gnuradio-dtype", "complex64", "--record", tmp_path, *LONG_BUDGET_ARGS)
    node = start_command("serve", hpsmcf_bundle, "--gnuradio", sink.address, *options)
    consumer = RawConsumer(context, node.publish)
    sink.wait_for_node()

    sink.socket.send_multipart([b"radar", SAMPLE_BYTES])
    assert [(decision["sensor"], decision["seq"]) for decision in consumer.receive_messages(2)] == [
        ("radar", 0),
        ("radar", 1),
    ]
    sink.socket.send(TAGGED_SAMPLE_BYTES)
    assert "pass tags" in consumer.receive_messages(1)[0]["detail"]
    for frame in (SAMPLE_BYTES[:8], SAMPLE_BYTES[8:56], SAMPLE_BYTES[56:] + SAMPLE_BYTES[:16]):
        sink.socket.send(frame)
    assert [(decision["sensor"], decision["seq"]) for decision in consumer.receive_messages(2)] == [
        ("gnuradio", 0),
        ("gnuradio", 1),
    ]
    node.wait_for_log(rf"{re.escape(sink.address)} .* 6\n")

    # Restart the flowgraph. The incomplete chip of its first run must not misalign the new chips.
    sink.socket.close(linger=0)
    restarted_sink = context.socket(zmq.XPUB)
    wait_until(lambda: try_bind(restarted_sink, sink.address))
    assert restarted_sink.poll(TIMEOUT_S * 1000)
    restarted_sink.send(SAMPLE_BYTES)
    consumer.receive_messages(2)
    node.stop()
    entries = [entry for entry in read_entries(list_recording_files(tmp_path)[0], pytest.fail) if entry.data]
    samples = np.concatenate([entry.get_pixels() for entry in entries])
    np.testing.assert_array_equal(samples, np.tile(np.arange(12) * (1 + 1j), 3).reshape(6, 2, 3))


def try_bind(socket, address):
    """Bind `socket`, or return `None` if that fails. A closed socket releases its port asynchronously."""
    try:
        return socket.bind(address)
    except zmq.ZMQError:
        return None


def test_gnuradio_input_requires_shape_and_dtype(hpsmcf_bundle):
    options = ("--gnuradio", f"@{EPHEMERAL_ENDPOINT}", "--gnuradio-shape", "64", "--publish", EPHEMERAL_ENDPOINT)
    assert "--gnuradio-shape" in run_cli_expecting_error("serve", hpsmcf_bundle, *options)
