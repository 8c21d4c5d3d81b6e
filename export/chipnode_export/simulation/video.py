"""Simulated thermal video of aircraft over trees and lamps, with burned-in text. Every object has an identity."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from chipnode.geometry.boxes import Box, to_pixel_box
from chipnode.imaging.arrays import FloatArray, ImageArray

KNOWN_CLASSES = ("airplane", "drone", "helicopter")
UNKNOWN_CLASS = "balloon"

FRAME_SIZE = 320, 256
FPS = 30

_CODEC_BY_SUFFIX = {".avi": "MJPG", ".mkv": "FFV1", ".mp4": "mp4v"}

_STROKES: dict[str, list[tuple[float, ...]]] = {
    "airplane": [(-0.45, 0, 0.45, 0, 0.12), (-0.42, 0, -0.48, -0.2, 0.07), (0.1, 0, -0.15, 0.2, 0.08)],
    "drone": [(-0.42, -0.06, 0.42, -0.06, 0.07), (-0.08, 0.04, 0.08, 0.04, 0.22), (-0.42, -0.16, -0.42, 0.02, 0.12),
              (0.42, -0.16, 0.42, 0.02, 0.12)],
    "helicopter": [(0.05, 0.08, 0.3, 0.08, 0.3), (-0.48, -0.02, 0, 0.05, 0.07), (-0.2, -0.2, 0.5, -0.2, 0.04),
                   (0.15, -0.2, 0.15, 0, 0.07)],
    "balloon": [(0, -0.2, 0, -0.15, 0.55), (0, 0.1, 0, 0.4, 0.05), (0, 0.42, 0, 0.42, 0.16)],
}  # fmt: skip
"""Each class as line segments: the x and y of both endpoints, and the thickness, in units of the object's length."""
_SUPERSAMPLING = 4
"""Objects are drawn at this multiple of the resolution, so that an edge can cover part of a pixel."""


class Trajectory(NamedTuple):
    """An object with a constant velocity, in pixels a frame. `start` is its centre in the first frame."""

    label: str
    start: tuple[float, float]
    velocity: tuple[float, float] = 0.0, 0.0
    length: float = 20.0
    hidden_frames: range = range(0)


class GroundTruthObject(NamedTuple):
    """One object in one frame. `identity` is the index of its `Trajectory`."""

    identity: int
    label: str
    box: Box


type FrameIterator = Iterator[tuple[ImageArray, list[GroundTruthObject]]]


def simulate_frames(frame_count: int, seed: int = 0, labels: Sequence[str] = KNOWN_CLASSES) -> FrameIterator:
    """Render `frame_count` frames in which one object of each of `labels` crosses the sky, and the camera may pan."""
    rng = np.random.default_rng([seed, 1])
    trajectories = []
    for label in labels:
        start, end = rng.uniform((20, 35), (300, 150), (2, 2))
        velocity = (end - start) / max(frame_count, 60)
        trajectories.append(Trajectory(label, (start[0], start[1]), (velocity[0], velocity[1]), rng.uniform(14, 30)))
    return render_frames(trajectories, frame_count, seed, pan=rng.choice((-30, 0, 30)) / frame_count)


def render_frames(
    trajectories: Sequence[Trajectory],
    frame_count: int,
    seed: int = 0,
    pan: float = 0.0,
    size: tuple[int, int] = FRAME_SIZE,
) -> FrameIterator:
    """Render white-hot uint8 frames.

    Args:
        trajectories: The objects.
        frame_count: The number of frames.
        seed: Selects the background and the noise.
        pan: The camera's motion to the right, in pixels a frame.
        size: The width and height of a frame.

    Yields:
        Each frame, and the objects that are visible in it.
    """
    rng = np.random.default_rng(seed)
    width, height = size
    margin = round(abs(pan) * frame_count) + 1
    background = _render_background(width + 2 * margin, height, rng)
    intensities = rng.uniform(180, 245, len(trajectories))
    for index in range(frame_count):
        view_center = (width - 1) / 2 + margin + pan * index, (height - 1) / 2
        frame: ImageArray = cv2.getRectSubPix(background, size, view_center)
        objects = []
        for identity, (label, (start_x, start_y), (vx, vy), length, hidden_frames) in enumerate(trajectories):
            x = start_x + (vx - pan) * index
            y = start_y + vy * index
            if index not in hidden_frames and 0 <= x < width and 0 <= y < height:
                box = _draw_object(frame, label, x, y, length * (-1 if vx < 0 else 1), intensities[identity])
                objects.append(GroundTruthObject(identity, label, box))
        image = (frame + 2 * rng.standard_normal(frame.shape, np.float32)).clip(0, 255).astype(np.uint8)
        cv2.putText(image, f"CAM {seed % 10}  12:00:{index / FPS:05.2f}", (8, 16), 0, 0.4, (255,), 1, cv2.LINE_AA)
        yield image, objects


def write_video(path: Path, frames: Iterable[ImageArray], fps: float = FPS) -> Path:
    """Encode grey or BGR `frames` to `path`, and return it. Only `.mkv` is lossless, and takes 16 bits."""
    frames = iter(frames)
    first_frame = next(frames)
    depth = cv2.CV_16U if first_frame.dtype == np.uint16 else cv2.CV_8U
    options = [cv2.VIDEOWRITER_PROP_DEPTH, depth, cv2.VIDEOWRITER_PROP_IS_COLOR, int(first_frame.ndim == 3)]
    codec = cv2.VideoWriter.fourcc(*_CODEC_BY_SUFFIX[path.suffix])
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, fps, first_frame.shape[1::-1], options)
    for frame in chain([first_frame], frames):
        writer.write(frame)
    writer.release()
    return path


def write_clips(directory: Path, seeds: Iterable[int], frame_count: int) -> Path:
    """Write one clip for each of `seeds` into `directory`, and return the path of their box list."""
    list_path = directory / "boxes.csv"
    with list_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "frame", "track", "x", "y", "w", "h", "label"])
        for seed in seeds:
            frames = list(simulate_frames(frame_count, seed))
            clip_path = write_video(directory / f"clip-{seed}.avi", (image for image, _ in frames))
            for index, (_, objects) in enumerate(frames):
                writer.writerows((clip_path.name, index, identity, *box, label) for identity, label, box in objects)
    return list_path


def _render_background(width: int, height: int, rng: np.random.Generator) -> ImageArray:
    def generate_texture(cell_size: int) -> ImageArray:
        noise = rng.standard_normal((height // cell_size + 2, width // cell_size + 2), np.float32)
        return cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)

    rows = np.arange(height, dtype=np.float32)[:, None]
    sky = 50 + 30 * rows / height + 14 * np.maximum(generate_texture(48) + 0.3 * generate_texture(12), 0)
    horizon = height * rng.uniform(0.75, 0.85) + 5 * generate_texture(24)[0] + 2 * generate_texture(3)[0]
    background = np.where(rows < horizon, sky, 150 + 12 * generate_texture(4) + 10 * generate_texture(16))
    for lamp_x, lamp_y in rng.uniform((0.1 * width, 0.66 * height), (0.9 * width, 0.7 * height), (2, 2)):
        cv2.circle(background, (round(lamp_x), round(lamp_y)), int(rng.integers(1, 4)), (240,), -1)
    blurred: ImageArray = cv2.GaussianBlur(background, (0, 0), 0.8)
    return blurred


def _draw_object(frame: ImageArray, label: str, x: float, y: float, length: float, intensity: float) -> Box:
    """Draw an object, mirrored if `length` is negative, and return its box."""
    left, top, width, height = to_pixel_box(x, y, 1.3 * abs(length), 1.3 * abs(length), frame.shape)
    mask = np.zeros((height * _SUPERSAMPLING, width * _SUPERSAMPLING), np.float32)
    for *endpoints, thickness in _STROKES[label]:
        points: FloatArray = np.reshape(endpoints, (2, 2)) * (length, abs(length)) + (x - left, y - top)
        start, end = (points * _SUPERSAMPLING).astype(int).tolist()
        cv2.line(mask, start, end, (1,), max(round(thickness * abs(length) * _SUPERSAMPLING), 1))
    opacity = cv2.GaussianBlur(cv2.resize(mask, (width, height), interpolation=cv2.INTER_AREA), (0, 0), 0.6)
    region = frame[top : top + height, left : left + width]
    region += opacity * (intensity - region)
    return to_pixel_box(x, y, 1.2 * abs(length), (1.2 if label == UNKNOWN_CLASS else 0.75) * abs(length), frame.shape)
