"""Simulated clips, annotated images and polygons for `make sweep`."""

import math
import os
import shutil

import cv2
import numpy as np

from chipnode_export.simulation import video

_IMAGE_SIZE = 640, 512
_BOXES_PER_IMAGE = 100


def render_objects(size, object_count, frame_count, seed=99):
    """Render `object_count` objects that start on a grid and have random velocities, as `video.render_frames` does."""
    rng = np.random.default_rng(seed)
    column_count = math.ceil(math.sqrt(2 * object_count))
    cells = np.array([(index % column_count, index // column_count) for index in range(object_count)])
    starts = (cells + 0.5) / (cells.max(axis=0) + 1) * (size[0], 0.6 * size[1])
    velocities = rng.uniform(-1, 1, (object_count, 2)) * min(60 / frame_count, 1)
    labels = rng.choice(video.KNOWN_CLASSES, object_count)
    lengths = rng.uniform(16, 28, object_count)
    trajectories = list(map(video.Trajectory, labels, starts, velocities, lengths, strict=True))
    return video.render_frames(trajectories, frame_count, seed, size=size)


def write_clip(directory, size, object_count, frame_count):
    """Write a clip of `render_objects` unless it exists, and return its path."""
    path = directory / f"clip-{size[0]}-{object_count}-{frame_count}.mp4"
    if not path.exists():
        video.write_video(path, (frame for frame, _ in render_objects(size, object_count, frame_count)))
    return path


def write_annotated_images(directory, box_count):
    """Write still images with `box_count` boxes in total unless they exist, and return the path of their box list."""
    list_path = directory / f"images-{box_count}" / "boxes.csv"
    if list_path.exists():
        return list_path
    list_path.parent.mkdir(exist_ok=True)
    lines = ["path,x,y,w,h,label"]
    for seed in range(box_count // _BOXES_PER_IMAGE):
        [(image, objects)] = render_objects(_IMAGE_SIZE, _BOXES_PER_IMAGE, 1, seed)
        cv2.imwrite(list_path.parent / f"{seed}.jpg", image)
        lines += (",".join(map(str, (f"{seed}.jpg", *box, label))) for _, label, box in objects)
    list_path.write_text("\n".join(lines))
    return list_path


def repeat_annotated_images(list_path, copy_count, directory):
    """Link `copy_count` copies of the images of `list_path` into `directory`, and return the path of their box list."""
    header, *rows = list_path.read_text().splitlines()
    for index in range(copy_count):
        shutil.copytree(list_path.parent, directory / str(index), copy_function=os.link)
    lines = (f"{index}/{row}" for index in range(copy_count) for row in rows)
    (path := directory / "boxes.csv").write_text("\n".join([header, *lines]))
    return path


def generate_outline(center, radii, vertex_count):
    """Return the `[vertex_count, 2]` vertices of an ellipse with a jagged outline, like that of an island."""
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    distances = 1 + 0.2 * np.sin(9 * angles) + 0.02 * np.sin(vertex_count // 50 * angles)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    return center + distances[:, None] * directions * radii
