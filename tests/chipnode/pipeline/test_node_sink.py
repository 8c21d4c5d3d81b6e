"""What `detect --to` sends, as a plain ZeroMQ subscriber in place of the node receives it."""

import itertools
import logging

import cv2
import msgpack
import numpy as np
import pytest
import zmq

from chipnode import Detector, Publisher
from chipnode.pipeline.drop_logger import DropLogger
from chipnode.pipeline.node_sink import NodeSink
from chipnode.pipeline.pipeline import DetectionPipeline, FrameDetections, PipelineOptions
from chipnode.pipeline.snapshots import MAX_SNAPSHOTS_PER_FRAME, SnapshotEncoder
from chipnode.sources.base import Frame, FrameSource
from chipnode_export.simulation.video import FPS, Trajectory, render_frames
from tests.harness import EPHEMERAL_ENDPOINT, TIMEOUT_S, find_free_port

START_NS = 10**18
HOVERING_DRONE = Trajectory("drone", (150, 80), length=24)


class FakeCamera(FrameSource):
    fps = FPS
    is_live = True
    offline_reason = None

    def get_offline_reasons(self):
        return {self.sensor: self.offline_reason} if self.offline_reason else {}


class FeedRig:
    """A pipeline and a `NodeSink` for `source`, whose clock is the frames' capture time."""

    def __init__(self, detector, source, publisher):
        self.source = source
        self.publisher = publisher
        options = PipelineOptions(classify=False, on_rejected=lambda frame, error: None)
        self.pipeline = DetectionPipeline(detector.recognizer, detector.loaded_detector, options)
        self.sink = NodeSink(publisher, detector.recognizer.bundle, [source], self.pipeline.statistics)

    def process_images(self, images, first_index=0):
        for index, image in enumerate(images, first_index):
            time_s = index / FPS
            frame = Frame(self.source, self.source.sensor, index, image, None, START_NS + round(time_s * 1e9), time_s)
            for result in filter(None, self.pipeline.process([frame])):
                self.sink.write_frame(result)
            self.sink.tick(time_s)


@pytest.fixture(scope="module")
def detector(video_bundle):
    return Detector.load(video_bundle)


@pytest.fixture
def receiver(context):
    socket = context.socket(zmq.SUB)
    socket.rcvhwm = 0
    socket.rcvtimeo = TIMEOUT_S * 1000
    socket.subscribe("chip/")
    socket.bind(EPHEMERAL_ENDPOINT)
    socket.poll(0)
    return socket


@pytest.fixture
def rig(detector, receiver):
    with Publisher(receiver.last_endpoint.decode(), "gate", heartbeat=False) as publisher:
        while not publisher.heartbeat():
            receiver.poll(1)  # A SUB socket sends its subscriptions only while it is in use.
        yield FeedRig(detector, FakeCamera("gate", "gate"), publisher)


def receive_messages(rig, receiver):
    """Return the messages that `rig` has sent so far."""
    rig.publisher.send(np.zeros((8, 8), np.uint8), sensor="end")
    messages = (msgpack.unpackb(receiver.recv_multipart()[1]) for _ in itertools.count())
    return list(itertools.takewhile(lambda message: message["sensor"] != "end", messages))


def select_messages(messages, key):
    return [message for message in messages if message.get(key)]


def render_images(trajectories, frame_count):
    return [image for image, _ in render_frames(trajectories, frame_count)]


def test_node_sink_sends_few_chips_and_snapshots_for_stable_track(rig, receiver, detector):
    rig.process_images(render_images([HOVERING_DRONE._replace(hidden_frames=range(240, 330))], 330))
    messages = receive_messages(rig, receiver)
    chips = select_messages(messages, "data")
    [track] = {chip["track"] for chip in chips}
    assert 20 < len(chips) < 60
    assert all(chip["time_ns"] == START_NS + round(chip["meta"]["frame"] / FPS * 1e9) for chip in chips)
    assert {chip["moving"] for chip in chips} == {False}
    snapshots = select_messages(messages, "snapshot")
    assert [snapshot["track"] for snapshot in snapshots] == [track] * 3
    assert snapshots[0]["last_seq"] == 0
    assert [message["ended_tracks"] for message in select_messages(messages, "ended_tracks")] == [[track]]
    assert messages[-1]["model"] == detector.recognizer.bundle.id


def test_node_sink_reports_start_of_motion_with_snapshot(rig, receiver):
    rig.process_images(render_images([HOVERING_DRONE], 150))
    receive_messages(rig, receiver)
    rig.process_images(render_images([HOVERING_DRONE._replace(velocity=(1.0, 0.0))], 60), 150)
    messages = receive_messages(rig, receiver)
    assert select_messages(messages, "moving")[0]["seq"] == select_messages(messages, "snapshot")[0]["last_seq"]


def test_node_sink_reports_gap_in_frames_before_its_ended_tracks(rig, receiver):
    images = render_images([HOVERING_DRONE], 150)
    rig.process_images(images[:30])
    rig.process_images(images[120:], 120)
    messages = receive_messages(rig, receiver)
    [interruption] = select_messages(messages, "interrupted")
    [end] = select_messages(messages, "ended_tracks")
    assert messages.index(interruption) < messages.index(end)


@pytest.mark.parametrize(("velocity", "is_ended"), [((4, 0), True), ((0, 0), False)])
def test_node_sink_ends_unreported_track_only_if_it_left_at_edge(rig, receiver, velocity, is_ended):
    images = render_images([HOVERING_DRONE._replace(start=(250, 80), velocity=velocity)], 18)
    rig.process_images(images)
    for time_s in 4, 5:
        assert not select_messages(receive_messages(rig, receiver), "ended_tracks")
        rig.sink.write_frame(FrameDetections(Frame(rig.source, "gate", 0, images[0], time_s=time_s), []))
    assert bool(select_messages(receive_messages(rig, receiver), "ended_tracks")) == is_ended


def test_node_sink_reports_interruption_until_first_frame(rig, receiver):
    rig.sink.tick(-10)
    assert select_messages(receive_messages(rig, receiver), "interrupted")
    rig.process_images(render_images([], 2))
    assert not select_messages(receive_messages(rig, receiver), "interrupted")


def test_node_sink_ends_tracks_and_sends_no_chips_while_camera_is_blind(rig, receiver):
    images = render_images([HOVERING_DRONE], 120)
    rig.process_images(images[:30])
    [track] = {chip["track"] for chip in select_messages(receive_messages(rig, receiver), "data")}
    rig.source.offline_reason = "frozen"
    rig.sink.tick(1.0)
    rig.process_images(images[30:90], 30)
    messages = receive_messages(rig, receiver)
    assert {message["offline_reason"] for message in messages} == {"frozen"}
    assert [message["ended_tracks"] for message in select_messages(messages, "ended_tracks")] == [[track]]
    assert not select_messages(messages, "data")
    rig.source.offline_reason = None
    rig.process_images(images[90:], 90)
    messages = receive_messages(rig, receiver)
    assert not select_messages(messages, "offline_reason")
    assert select_messages(messages, "data")
    assert select_messages(messages, "snapshot")


def test_node_sink_reports_frames_of_wrong_format_as_offline(rig, receiver):
    rig.process_images([np.zeros((64, 64, 2), np.uint8)])
    assert receive_messages(rig, receiver)[-1]["offline_reason"] == "format"


@pytest.mark.parametrize(("problem", "expected"), [(None, (True, None)), ("truncated", (None, "unreadable"))])
def test_node_sink_reports_end_of_file(rig, receiver, problem, expected):
    rig.source.is_live = False
    rig.process_images(render_images([HOVERING_DRONE], 15))
    rig.source.problem = problem
    rig.source.ended = True
    rig.sink.report_ended_sources()
    last_message = receive_messages(rig, receiver)[-1]
    assert (last_message.get("finished"), last_message.get("offline_reason")) == expected


def test_node_sink_sends_each_object_of_still_as_ended_track(rig, receiver):
    rig.source.fps = None
    rig.process_images(render_images([HOVERING_DRONE, Trajectory("airplane", (60, 120), length=24)], 1) * 2)
    messages = receive_messages(rig, receiver)
    tracks = [chip["track"] for chip in select_messages(messages, "data")]
    assert len(tracks) == len(set(tracks)) >= 4
    assert [message["track"] for message in select_messages(messages, "snapshot")] == tracks
    assert [track for message in messages for track in message.get("ended_tracks") or ()] == tracks


def test_node_sink_counts_logs_and_reports_chips_dropped_without_node(detector, context, caplog):
    endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    images = render_images([HOVERING_DRONE], 31)
    with Publisher(endpoint, "gate", wait_s=0, heartbeat=False) as publisher:
        rig = FeedRig(detector, FakeCamera("gate", "gate"), publisher)
        rig.process_images(images[:30])
        totals = rig.pipeline.statistics["gate"]
        dropped_count = totals.unsent_chip_count
        assert dropped_count >= 10
        assert totals.sent_chip_count == totals.snapshot_count == 0
        with caplog.at_level(logging.WARNING):
            DropLogger(rig.pipeline.statistics).close()
        assert f"{dropped_count} chips" in caplog.text

        receiver = context.socket(zmq.SUB)
        receiver.subscribe("chip/")
        receiver.bind(endpoint)
        while not publisher.heartbeat():
            receiver.poll(1)
        rig.sink.tick(1.0)
        rig.process_images(images[30:], 30)
        messages = receive_messages(rig, receiver)
    assert select_messages(messages, "snapshot")[0]["dropped_count"] == dropped_count


@pytest.mark.parametrize(("fps", "spacing_px", "columns"), [(None, 14, 50), (FPS, 14, 50), (FPS, 32, 110)])
def test_node_sink_reports_objects_beyond_frame_limits(rig, receiver, thermal_bundle, fps, spacing_px, columns):
    """A dense frame exceeds the prescreener's limit, and a large one the tracker's."""
    image = np.random.default_rng(0).normal(60, 2, (31 * spacing_px, (columns + 1) * spacing_px))
    for row, column in itertools.product(range(1, 31), range(1, columns + 1)):
        cv2.circle(image, (column * spacing_px, row * spacing_px), 2, 220, cv2.FILLED)
    rig.source.fps = fps
    rig = FeedRig(Detector.load(thermal_bundle), rig.source, rig.publisher)
    rig.process_images([cv2.GaussianBlur(image, (0, 0), 0.7).astype(np.uint8)])
    messages = receive_messages(rig, receiver)
    kept_count = len(select_messages(messages, "data")) + rig.pipeline.statistics["gate"].candidates.unconfirmed
    assert kept_count < 30 * columns <= kept_count + messages[-1]["dropped_count"]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2160, 3840), np.uint8), ((960, 960), np.uint8), ((6000, 5000), np.uint16), ((1, 9000), np.uint8)],
)
def test_snapshot_of_noise_is_within_size_limit(shape, dtype):
    pixels = np.random.default_rng(0).integers(0, 2, shape, dtype) * dtype(255)
    assert len(SnapshotEncoder(pixels, 1).encode((0, 0, 5, 1))) <= 150_000
    assert len(SnapshotEncoder(pixels, MAX_SNAPSHOTS_PER_FRAME).encode((0, 0, 5, 1))) <= 12_000


def test_snapshot_shows_whole_scene_with_only_its_own_box():
    pixels = np.ma.masked_greater(np.random.default_rng(0).random((2000, 4000), np.float32), 0.99)
    encoder = SnapshotEncoder(pixels, 2)
    encoder.encode((100, 100, 10, 10))
    image = cv2.imdecode(np.frombuffer(encoder.encode((3000, 500, 10, 10)), np.uint8), cv2.IMREAD_COLOR)
    height, width, _ = image.shape
    assert width / height == pytest.approx(2, abs=0.02)
    rows, columns = np.nonzero(np.ptp(image, axis=2) > 80)
    assert (columns.mean() / width, rows.mean() / height) == pytest.approx((0.75, 0.25), abs=0.01)
