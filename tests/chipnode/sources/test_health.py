from contextlib import closing

import numpy as np
import pytest

from chipnode.files.video.reader import open_video_file
from chipnode.sources.health import CameraHealthMonitor
from tests.ffmpeg import H264_ARGS, create_scene, encode_video

FPS = 5
SCENE = create_scene(0, 168, 126)
UNIFORM = np.zeros_like(SCENE)


def create_frames(image, duration_s, noise=2.0, dtype=np.uint8):
    noise_frames = np.random.default_rng(duration_s).normal(0, noise, (duration_s * FPS, *image.shape))
    return list(np.clip(image + noise_frames, 0, np.iinfo(dtype).max).astype(dtype))


def collect_reasons(frames):
    monitor = CameraHealthMonitor()
    reasons = []
    for index, frame in enumerate(frames):
        monitor.update(frame, index / FPS)
        reasons.append(monitor.offline_reason)
    return reasons


@pytest.mark.parametrize(
    ("image", "noise", "dtype", "expected"),
    [
        (UNIFORM + 16, 1, np.uint8, "black"),
        (UNIFORM, 0, np.uint16, "black"),
        (UNIFORM + 255, 0, np.uint8, "saturated"),
        (UNIFORM + 16383.0, 0, np.uint16, "saturated"),
        (UNIFORM + 120, 25, np.uint8, "covered"),
        (UNIFORM + 8000.0, 3, np.uint16, "covered"),
        (SCENE, 0, np.uint8, "frozen"),
    ],
)
def test_monitor_reports_outage_and_recovery(image, noise, dtype, expected):
    scene_frames = create_frames(SCENE, 1, dtype=dtype)
    reasons = collect_reasons(scene_frames + create_frames(image, 8, noise, dtype) + scene_frames)
    assert set(reasons[: 6 * FPS]) == {None}
    assert (reasons[9 * FPS - 1], reasons[-1]) == (expected, None)


def test_monitor_ignores_clock_overlay_on_black_frames():
    frames = create_frames(UNIFORM, 8, noise=0)
    for index, frame in enumerate(frames):
        frame[4:12, index : index + 30] = 255
    assert collect_reasons(frames)[-1] == "black"


def test_monitor_accepts_shutter_freezes():
    assert set(collect_reasons((create_frames(SCENE, 1) + [SCENE] * 3 * FPS) * 4)) == {None}


def test_monitor_accepts_sky_that_was_always_uniform():
    assert set(collect_reasons(create_frames(UNIFORM + 8000.0, 8, dtype=np.uint16))) == {None}


@pytest.mark.parametrize("level", [0, 120])
def test_monitor_accepts_small_object_in_uniform_sky(level):
    sky = UNIFORM + level
    sky[60:63, 80:83] += 60
    assert set(collect_reasons(create_frames(SCENE, 1) + create_frames(sky, 8))) == {None}


@pytest.mark.parametrize(("noise", "keyframe_interval_s", "expected"), [(1, 1, None), (1, 11, None), (0, 1, "frozen")])
def test_monitor_distinguishes_static_from_frozen_h264(tmp_path, noise, keyframe_interval_s, expected):
    args = f"{H264_ARGS} -crf 32 -g {keyframe_interval_s * FPS}"
    path = encode_video(tmp_path / "clip.mkv", create_frames(SCENE, 14, noise), args, fps=FPS)
    monitor = CameraHealthMonitor()
    reasons = {None}
    with closing(open_video_file(path)) as reader:
        for frame in filter(None, reader.iter_frames()):
            monitor.update(frame.pixels, frame.time_s, frame.is_keyframe)
            reasons.add(monitor.offline_reason)
    assert reasons == {None, expected}
