import threading
from contextlib import closing

import cv2
import numpy as np
import pytest

from chipnode import ChipnodeError
from chipnode.files.video import read_frames
from chipnode.geometry.zones import parse_geometry_settings
from chipnode.pipeline.drawing import DrawingSink, draw_detections
from chipnode.pipeline.pipeline import FrameDetections
from chipnode.sources.base import Frame, FrameSource
from chipnode.sources.factory import get_sensor_names, open_sources
from chipnode.sources.multiplexer import multiplex_frames
from chipnode_export.simulation.video import write_video
from tests.ffmpeg import H264_ARGS, create_scene, encode_video


def create_counts(seed):
    return cv2.resize(np.random.default_rng(seed).integers(7000, 9000, (12, 16), np.uint16), (160, 120))


def write_images(path, images):
    path.mkdir()
    for index, image in enumerate(images):
        cv2.imwrite(str(path / f"frame-{index}.png"), image)
    return str(path)


class BurstSource(FrameSource):
    """A source that sends all its frames at once."""

    fps = 1000.0

    def __init__(self, sensor, frame_count, is_live):
        super().__init__(sensor, sensor)
        self.is_live = is_live
        self.frame_count = frame_count
        self.sent = threading.Event()

    def iter_frames(self):
        yield from (Frame(self, self.sensor, index, np.zeros((2, 2))) for index in range(self.frame_count))
        self.sent.set()


def test_multiplexer_skips_live_frames_only():
    camera = BurstSource("camera", 500, is_live=True)
    video = BurstSource("video", 20, is_live=False)
    indices = {"camera": [], "video": []}
    for frame in filter(None, multiplex_frames([camera, video], paced=True)):
        assert camera.sent.wait(60)
        indices[frame.sensor].append(frame.index)
    assert indices["video"] == list(range(20))
    assert indices["camera"][-1] == 499
    assert len(indices["camera"]) == 500 - camera.counts["skipped"] <= 2


def test_multiplexer_raises_reader_error_in_main_thread():
    with pytest.raises(TypeError):
        list(multiplex_frames([BurstSource("camera", None, is_live=True)], paced=False))


def test_image_source_reads_sequence_in_natural_order(tmp_path):
    frames = [create_counts(0) + index for index in range(12)]
    [source] = open_sources([write_images(tmp_path / "gate", frames)], (), None)
    (tmp_path / "gate/frame-7.png").write_bytes(b"broken")
    read_back = list(source)
    assert (source.fps, source.sensor, source.counts["damaged"]) == (30, "gate", 1)
    assert [frame.index for frame in read_back] == [*range(7), *range(8, 12)]
    for frame in read_back:
        np.testing.assert_array_equal(frame.pixels, frames[frame.index], strict=True)


@pytest.mark.parametrize(
    ("seeds", "requested_fps", "fps"), [((0, 1, 2), None, None), ((0, 1, 2), 25, 25), ((0, 0), 0, None)]
)
def test_open_sources_reads_unrelated_images_as_stills(tmp_path, seeds, requested_fps, fps):
    [source] = open_sources([write_images(tmp_path / "scenes", map(create_counts, seeds))], (), requested_fps)
    assert source.fps == fps


def test_open_sources_assigns_distinct_sensors(tmp_path):
    clip = str(write_video(tmp_path / "gate.mkv", [create_counts(0)]))
    addresses = [clip, clip, "rtsp://admin:a@b/c@127.0.0.1:9/one", "rtsp://127.0.0.1:9/two", "/dev/video63"]
    sources = open_sources(addresses, (), None)
    assert [source.sensor for source in sources] == ["gate", "gate-2", "127.0.0.1:9/one", "127.0.0.1:9/two", "video63"]
    assert [source.is_live for source in sources] == [False, False, True, True, True]


def test_open_sources_avoids_collision_with_suffixed_sensor(tmp_path):
    clips = [str(write_video(tmp_path / f"{name}.mkv", [create_counts(0)])) for name in ("gate", "gate-3", "gate")]
    assert len({source.sensor for source in open_sources(clips, (), None)}) == 3


def test_draw_detections_accepts_two_8_bit_bands():
    assert draw_detections(np.random.default_rng(0).integers(0, 256, (480, 640, 2), np.uint8), []).shape == (
        480,
        640,
        3,
    )


def test_draw_detections_keeps_bright_object_in_reduced_scene_of_two_8_bit_bands():
    scene = np.full((20, 4200, 2), 60, np.uint8)
    scene[:, 2000:2200] = 200
    image = draw_detections(scene, [])
    assert image[5, 1050, 0] > image[5, 100, 0]


def test_drawing_never_overwrites_a_source(tmp_path):
    def draw_sources(output_path, *addresses):
        sources = open_sources([str(address) for address in addresses], (), None)
        with closing(DrawingSink(output_path, sources)) as drawing:
            for frame in multiplex_frames(sources, paced=False):
                drawing.write_frame(FrameDetections(frame, []))

    clips = [write_video(tmp_path / name, [np.zeros((48, 64), np.uint8)] * 3) for name in ("a.mp4", "b.mp4")]
    original_contents = [clip.read_bytes() for clip in clips]
    draw_sources(tmp_path, *clips)
    assert [clip.read_bytes() for clip in clips] == original_contents
    assert [len(list(read_frames(tmp_path / f"{name}-drawn.mp4"))) for name in "ab"] == [3, 3]
    with pytest.raises(ChipnodeError, match="overwritten"):
        draw_sources(tmp_path, clips[0], tmp_path / "a-drawn.mp4")
    with pytest.raises(ChipnodeError, match="overwritten"):
        draw_sources(tmp_path / "scenes/frame-0.png", write_images(tmp_path / "scenes", [create_counts(0)]))


def test_video_file_reports_truncation(tmp_path, caplog):
    clip = write_video(tmp_path / "gate.mkv", [create_counts(seed) for seed in range(20)])
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    [source] = open_sources([str(clip)], (), None)
    assert 5 < len(list(source)) == 20 - source.counts["damaged"] < 15
    assert "gate.mkv" in source.problem
    assert source.problem in caplog.text


def test_video_file_without_timestamps_takes_requested_fps(tmp_path):
    clip = encode_video(tmp_path / "gate.h264", [create_scene()] * 3, H264_ARGS)
    frames = list(open_sources([str(clip)], (), 2)[0])
    assert [frame.time_s for frame in frames] == [0, 0.5, 1]
    assert frames[2].time_ns - frames[0].time_ns == 10**9


@pytest.mark.parametrize("name", ["boxes.csv", "coco.JSON", "train.txt"])
def test_open_sources_rejects_list_files(tmp_path, name):
    (tmp_path / name).write_text("path,label\n")
    with pytest.raises(ChipnodeError, match="is a list or an annotation file"):
        open_sources([str(tmp_path / name)], (), None)


def test_drawing_writes_one_file_per_source_when_sanitized_names_collide(tmp_path):
    frame_counts = {"gate 1": 2, "gate_1": 3, "Gate+1": 4}
    clips = [
        str(write_video(tmp_path / f"{name}.mkv", [create_counts(0)] * count)) for name, count in frame_counts.items()
    ]
    sources = open_sources(clips, (), None)
    with closing(DrawingSink(tmp_path / "out", sources)) as drawing:
        for frame in multiplex_frames(sources, paced=False):
            drawing.write_frame(FrameDetections(frame, []))
    written_counts = {path.name: len(list(read_frames(path))) for path in (tmp_path / "out").iterdir()}
    assert written_counts == {"gate_1-drawn.mp4": 2, "gate_1-drawn-2.mp4": 3, "Gate_1-drawn-3.mp4": 4}


@pytest.mark.parametrize(
    ("addresses", "sensors", "regions", "cause"),
    [
        (["nowhere.mp4"], (), (), "does not exist"),
        (["admin:hunter2@cam/one"], (), (), "^cam/one does not exist"),
        (["rtps://admin:hunter2@cam"], (), (), "URL rtps://cam has"),
        (["rtsp://admin:12#34@127.0.0.1:9/one"], (), (), "%23"),
        (["/dev/video63"], ("a", "b"), (), "--sensor has 2"),
        (["/dev/video62", "/dev/video63"], ("a", "a"), (), "--sensor .*'a'"),
        (["/dev/video63"], (), ("1,2,3",), "--ignore '1,2,3'"),
        (["/dev/video63"], (), ("1,2,0,4",), "--ignore '1,2,0,4'"),
        (["/dev/video63"], ("gate",), ("gaet=1,2,3,4",), "'gaet'.* gate"),
    ],
)
def test_open_sources_names_invalid_argument(addresses, sensors, regions, cause):
    with pytest.raises(ChipnodeError, match=cause):
        parse_geometry_settings(ignored=regions, sensors=get_sensor_names(open_sources(addresses, sensors, None)))
