"""Test clips encoded by the `ffmpeg` program, which is independent of the reader under test."""

import shutil
import subprocess

import cv2
import numpy as np

from tests.harness import require_tool

H264_ARGS = "-c:v libx264 -preset ultrafast -threads 1 -pix_fmt yuv420p"


def get_ffmpeg_command():
    return [require_tool(shutil.which("ffmpeg"), "ffmpeg"), "-nostdin", "-v", "error", "-y"]


def run_ffmpeg(*args, stdin=None):
    return subprocess.run([*get_ffmpeg_command(), *args], input=stdin, stdout=subprocess.PIPE, check=True).stdout


def encode_video(path, frames, output_args, pixel_format="gray", fps=30, size=None):
    """Encode the raw `frames` into `path`. `size` is WxH, if it is not that of the arrays."""
    size = size or f"{frames[0].shape[1]}x{frames[0].shape[0]}"
    input_args = f"-f rawvideo -pix_fmt {pixel_format} -s {size} -r {fps} -i -"
    run_ffmpeg(*input_args.split(), *output_args.split(), path, stdin=np.asarray(frames).tobytes())
    return path


def create_scene(seed=0, width=64, height=48):
    """Return a smooth 8-bit texture."""
    return cv2.resize(np.random.default_rng(seed).integers(40, 200, (6, 8), np.uint8), (width, height))
