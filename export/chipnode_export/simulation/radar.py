"""Simulated radar chips of vehicles: point scatterers and a shadow on speckled ground."""

import zlib

import cv2
import numpy as np

from chipnode.imaging.arrays import ImageArray

KNOWN_CLASSES = ("carrier", "tank", "truck")
UNKNOWN_CLASS = "crane"

_SCATTERER_COUNT = 14


def simulate_chips(label: str, count: int, seed: int = 0, side: int = 96) -> ImageArray:
    """Simulate chips of one vehicle class at random aspect angles.

    Args:
        label: Any class name. It seeds the vehicle's shape.
        count: The number of chips.
        seed: The seed of the poses and the speckle.
        side: A chip's width and height, in pixels.

    Returns:
        A uint8 array `[count, side, side]`.
    """
    shape_rng = np.random.default_rng(zlib.crc32(label.encode()))
    half_extent = shape_rng.uniform((12, 5), (20, 10))
    points = shape_rng.uniform(-half_extent, half_extent, (_SCATTERER_COUNT, 2))
    strengths = shape_rng.uniform(0.5, 1.5, _SCATTERER_COUNT)
    orientations = shape_rng.uniform(0, 2 * np.pi, _SCATTERER_COUNT)
    corners = half_extent * [(-1, -1), (-1, 1), (1, 1), (1, -1)]
    shadow_offset = (0, -shape_rng.uniform(10, 24))

    rng = np.random.default_rng([seed, zlib.crc32(label.encode())])
    chips = np.empty((count, side, side), np.uint8)
    for chip in chips:
        aspect = rng.uniform(0, np.pi / 2)
        rotation = np.array([[np.cos(aspect), np.sin(aspect)], [-np.sin(aspect), np.cos(aspect)]])
        centre = side / 2 + rng.uniform(-1, 1, 2)
        body = corners @ rotation + centre
        ground = np.ones((side, side), np.float32)
        cv2.fillConvexPoly(ground, cv2.convexHull(np.vstack([body, body + shadow_offset]).astype(np.int32)), 0.15)
        cv2.fillConvexPoly(ground, body.astype(np.int32), 2.0)
        speckle = ground * (rng.normal(size=(side, side)) + 1j * rng.normal(size=(side, side)))

        offsets = np.arange(side) - (points @ rotation + centre)[:, :, None]
        x_profiles, y_profiles = np.exp(-np.square(offsets) / 4).transpose(1, 0, 2)
        scatterer_amplitudes = (
            16 * strengths * (1 + 0.4 * np.cos(aspect - orientations)) * rng.lognormal(0, 0.15, _SCATTERER_COUNT)
        )
        image = np.abs(speckle + (y_profiles.T * scatterer_amplitudes) @ x_profiles)
        chip[:] = np.minimum(image / np.quantile(image, 0.995), 1) * 255
    return chips
