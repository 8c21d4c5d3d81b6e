"""Simulated thermal chips of ships: a warm hull and deckhouses, in side view against sea and sky."""

import zlib

import cv2
import numpy as np

from chipnode.imaging.arrays import FloatArray, ImageArray

KNOWN_CLASSES = ("ferry", "frigate", "tanker")
UNKNOWN_CLASS = "dredger"

Block = tuple[float, float, float]
"""A deck structure's start and end, from stern to bow, and its height, as fractions of the ship's length."""

_DECK_HEIGHT = 0.07
_BLOCKS: dict[str, list[Block]] = {
    "ferry": [(0.04, 0.86, 0.14), (0.14, 0.78, 0.2), (0.28, 0.38, 0.27)],
    "frigate": [(0.22, 0.68, 0.12), (0.3, 0.38, 0.18), (0.52, 0.64, 0.18), (0.55, 0.58, 0.32)],
    "tanker": [(0.03, 0.2, 0.17), (0.05, 0.1, 0.24), (0.55, 0.58, 0.13)],
    "dredger": [(0.06, 0.13, 0.42), (0.06, 0.42, 0.13), (0.68, 0.76, 0.38), (0.76, 0.92, 0.22)],
}  # fmt: skip

_SUPERSAMPLING = 4
"""The supersampling factor, which lets an edge cover part of a pixel."""


def simulate_chips(label: str, count: int, seed: int = 0, side: int = 96) -> ImageArray:
    """Simulate white-hot chips of one ship class. Range, aspect, heading, roll, intensity and horizon vary.

    Args:
        label: Any class name. One that is not built in seeds a random ship.
        count: The number of chips.
        seed: The seed of the poses and the noise.
        side: A chip's width and height, in pixels.

    Returns:
        A uint8 array `[count, side, side]`.
    """
    label_seed = zlib.crc32(label.encode())
    blocks = _BLOCKS.get(label) or _generate_blocks(np.random.default_rng(label_seed))
    hull = np.array([(0.02, 0), (0.93, 0), (1, _DECK_HEIGHT + 0.015), (0.8, _DECK_HEIGHT), (0, _DECK_HEIGHT)])
    polygons = [
        hull,
        *(
            np.array([(start, _DECK_HEIGHT), (end, _DECK_HEIGHT), (end, top), (start, top)])
            for start, end, top in blocks
        ),
    ]
    rng = np.random.default_rng([seed, label_seed])
    return np.array([_render_chip(polygons, side, rng) for _ in range(count)], np.uint8).reshape(count, side, side)


def _generate_blocks(rng: np.random.Generator) -> list[Block]:
    starts, widths, tops = rng.uniform((0.02, 0.04, 0.11), (0.68, 0.24, 0.36), (4, 3)).T
    return list(zip(starts, starts + widths, tops, strict=True))


def _render_chip(polygons: list[FloatArray], side: int, rng: np.random.Generator) -> FloatArray:
    length = side * rng.uniform(0.6, 0.85)
    roll = rng.normal(0, 0.025)
    x_scale = rng.choice((-1, 1)) * rng.uniform(0.85, 1)
    pose = length * np.diag([x_scale, -1]) @ [[np.cos(roll), np.sin(roll)], [-np.sin(roll), np.cos(roll)]]
    waterline = side * rng.uniform((0.47, 0.56), (0.53, 0.66))

    rows, columns = np.mgrid[: side * _SUPERSAMPLING, : side * _SUPERSAMPLING] / _SUPERSAMPLING
    horizon = waterline[1] - length * rng.uniform(0.02, 0.3) + roll * (columns - side / 2)
    scene = np.where(rows < horizon, rng.uniform(40, 100), rng.uniform(40, 70))
    intensity = rng.uniform(170, 220)
    for polygon in polygons:
        corners = ((polygon - (0.5, 0)) @ pose + waterline) * _SUPERSAMPLING
        cv2.fillPoly(scene, [corners.astype(np.int32)], intensity + rng.uniform(-12, 12))
    image = cv2.GaussianBlur(cv2.resize(scene, (side, side), interpolation=cv2.INTER_AREA), (0, 0), 0.6)
    noisy: FloatArray = np.clip(image + rng.normal(0, 3, image.shape), 0, 255)
    return noisy
