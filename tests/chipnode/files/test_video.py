import re
import subprocess
import sys
from contextlib import closing

import cv2
import numpy as np
import pytest

from chipnode import ChipnodeError
from chipnode.files.video import read_frames
from chipnode.files.video.reader import open_video_file
from chipnode_export.simulation.video import write_video
from tests.ffmpeg import H264_ARGS, create_scene, encode_video, run_ffmpeg


def read_pixels(path):
    return [pixels for _, pixels in read_frames(path)]


def read_with_damage_count(path):
    with closing(open_video_file(path)) as reader:
        return list(filter(None, reader.iter_frames())), reader.damaged_count


def create_numbered_frames(frame_count):
    """Return noise frames whose top rows have the level 2 × their index."""
    frames = np.random.default_rng(0).integers(0, 256, (frame_count, 48, 64), np.uint8)
    frames[:, :16] = 2 * np.arange(frame_count)[:, None, None]
    return frames


@pytest.mark.parametrize(
    ("pixel_format", "sample_count", "max_count"),
    [("gray16le", 1, 7600), ("gray16be", 1, 7600), ("gray12le", 1, 4000), ("yuv420p10le", 1.5, 1000),
     ("yuv444p16le", 3, 7600), ("gbrp16le", 3, 7600)],
)  # fmt: skip
def test_read_frames_keeps_full_bit_depth(tmp_path, pixel_format, sample_count, max_count):
    counts = np.random.default_rng(0).integers(max_count - 600, max_count, (48, 62), np.uint16)
    planes = np.resize(counts, int(counts.size * sample_count)).astype(">u2" if "be" in pixel_format else "<u2")
    path = tmp_path / "counts.nut"
    input_args = f"-f rawvideo -pix_fmt {pixel_format} -s 62x48 -i - -c:v rawvideo"
    run_ffmpeg(*input_args.split(), path, stdin=planes.tobytes())
    np.testing.assert_array_equal(read_pixels(path)[0], counts, strict=True)


def test_read_frames_converts_colour_to_grey(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (2, 48, 64, 3), np.uint8)
    expected = [cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY) for frame in frames]
    np.testing.assert_array_equal(read_pixels(write_video(tmp_path / "colour.mkv", frames)), expected)


def test_read_frames_returns_stored_luma(tmp_path):
    path = encode_video(tmp_path / "clip.mp4", [create_scene()], H264_ARGS)
    stored = np.frombuffer(run_ffmpeg("-i", path, "-f", "rawvideo", "-"), np.uint8)
    np.testing.assert_array_equal(read_pixels(path)[0].ravel(), stored[: 48 * 64])


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_read_frames_applies_rotation(tmp_path, degrees):
    path = encode_video(tmp_path / "clip.mp4", [create_scene()], H264_ARGS)
    content = bytearray(path.read_bytes())
    cosine, sine = (round(65536 * function(np.radians(degrees))) for function in (np.cos, np.sin))
    matrix_offset = content.index(b"tkhd") + 44
    content[matrix_offset : matrix_offset + 20] = np.array([cosine, sine, 0, -sine, cosine], ">i4").tobytes()
    path.write_bytes(content)
    [pixels] = read_pixels(path)
    assert pixels.shape == ((48, 64) if degrees == 180 else (64, 48))
    assert pixels.tobytes() == run_ffmpeg("-i", path, "-f", "rawvideo", "-")[: 48 * 64]


def test_read_frames_applies_sample_aspect_ratio(tmp_path):
    path = encode_video(tmp_path / "clip.mp4", [create_scene()], f"{H264_ARGS} -vf setsar=2")
    assert read_pixels(path)[0].shape == (48, 128)


@pytest.mark.parametrize("codec_args", [f"{H264_ARGS} -qp 5 -flags +ildct", "-c:v rawvideo -pix_fmt yuv420p"])
def test_read_frames_deinterlaces(tmp_path, codec_args):
    fields = np.full((12, 48, 128), 30, np.uint8)
    for index, field in enumerate(fields):
        field[:, 8 * index : 8 * index + 24] = 220
    args = f"-vf tinterlace=interleave_top,setfield=tff -field_order tt {codec_args}"
    frames = read_pixels(encode_video(tmp_path / "clip.mkv", fields, args))
    assert len(frames) == 6
    comb = np.abs(np.diff(np.array(frames[1:-1], int), axis=1))[:, 2:-2]
    assert comb.mean() < 2, "without deinterlacing it is about 20"


def test_read_frames_follows_size_change(tmp_path):
    parts = [
        encode_video(tmp_path / "a.ts", [create_scene(0, side, side)] * 3, H264_ARGS).read_bytes() for side in (32, 64)
    ]
    (tmp_path / "both.ts").write_bytes(b"".join(parts))
    frames, damaged_count = read_with_damage_count(tmp_path / "both.ts")
    assert [(frame.index, len(frame.pixels)) for frame in frames] == list(enumerate([32] * 3 + [64] * 3))
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(6) / 30)
    assert damaged_count == 0


@pytest.mark.parametrize(("has_counts", "expected_height"), [(True, 48), (False, 96)])
def test_read_frames_crops_counts_below_yuyv_image(tmp_path, has_counts, expected_height):
    image_words = create_scene().astype("<u2") + (128 << 8)
    lower_words = create_scene().astype("<u2") + 19000 if has_counts else image_words
    path = encode_video(tmp_path / "usb.avi", [np.vstack([image_words, lower_words])], "-c:v copy", "yuyv422")
    assert read_pixels(path)[0].shape == (expected_height, 64)


@pytest.mark.parametrize(("has_telemetry", "expected_height"), [(True, 48), (False, 50)])
def test_read_frames_crops_telemetry_rows(tmp_path, has_telemetry, expected_height):
    counts = create_scene(height=50).astype(np.uint16) + 7000
    if has_telemetry:
        counts[48:] = 0
        counts[48, :20] = np.random.default_rng(0).integers(0, 65536, 20)
    np.testing.assert_array_equal(read_pixels(write_video(tmp_path / "a.mkv", [counts]))[0], counts[:expected_height])


def test_read_frames_skips_only_the_damaged_frame(tmp_path):
    path = write_video(tmp_path / "ramp.avi", [np.full((48, 64), 10 * index, np.uint8) for index in range(20)])
    content = bytearray(path.read_bytes())
    start, end = [match.start() for match in re.finditer(b"\xff\xd8", content)][7:9]
    content[start : end - 10] = bytes(end - 10 - start)
    path.write_bytes(content)
    levels = {index: round(pixels.mean() / 10) for index, pixels in read_frames(path)}
    assert levels == {index: index for index in range(20) if index != 7}


@pytest.mark.parametrize("damage", ["zeroed", "truncated"])
@pytest.mark.parametrize("suffix", [".ts", ".mkv", ".mp4", ".avi"])
def test_reader_counts_and_skips_lost_frames(tmp_path, suffix, damage):
    args = "-c:v libx264 -preset ultrafast -pix_fmt yuvj420p -qp 4 -g 1 -movflags +faststart -cluster_size_limit 9000"
    path = encode_video(tmp_path / f"clip{suffix}", create_numbered_frames(120), args)
    content = bytearray(path.read_bytes())
    start = len(content) // 2
    if damage == "zeroed":
        content[start : start + len(content) // 12] = bytes(len(content) // 12)
    else:
        del content[start:]
    path.write_bytes(content)
    frames, damaged_count = read_with_damage_count(path)
    assert sum(frame.index != round(frame.pixels[:8].mean() / 2) for frame in frames) <= 1
    # A transport stream declares no length, so only its incomplete last frame shows a truncation.
    expected_count = 120 - len(frames) if (suffix, damage) != (".ts", "truncated") else 1
    assert damaged_count > 0
    assert damaged_count == pytest.approx(expected_count, abs=2)


def test_reader_numbers_variable_frame_rate_consecutively(tmp_path):
    args = "-vf select='lt(n,20)+gt(n,55)' -fps_mode passthrough -c:v ffv1"
    frames, damaged_count = read_with_damage_count(encode_video(tmp_path / "a.mkv", create_numbered_frames(60), args))
    assert [frame.index for frame in frames] == list(range(24))
    assert [frame.time_s for frame in frames] == pytest.approx(np.r_[:20, 56:60] / 30, abs=0.001)
    assert damaged_count == 0


def test_reader_accepts_overstated_duration(tmp_path):
    path = encode_video(tmp_path / "clip.mkv", create_numbered_frames(10), "-c:v ffv1 -write_crc32 0")
    content = bytearray(path.read_bytes())
    duration_offset = content.index(b"\x44\x89\x88") + 3
    content[duration_offset : duration_offset + 8] = np.array(60_000, ">f8").tobytes()
    path.write_bytes(content)
    frames, damaged_count = read_with_damage_count(path)
    assert (len(frames), damaged_count) == (10, 0)


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), (b"not a video", "no video")])
def test_read_frames_names_unreadable_file_and_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(ChipnodeError, match=f"clip.mp4: .*{cause}"):
        next(read_frames(tmp_path / "clip.mp4"))


def test_detect_command_does_not_import_pyav():
    code = "import sys, chipnode.cli.commands.detect; sys.exit('av' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
