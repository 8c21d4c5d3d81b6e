"""Bearings and elevations, against OpenCV's projection of known directions."""

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from chipnode.geometry.camera_pose import CameraPose


def test_compute_location_inverts_opencv_projection():
    rng = np.random.default_rng(0)
    width = 640
    height = 480
    checked_count = 0
    for heading, tilt, hfov in rng.uniform((-360, -90, 5), (360, 90, 170), (400, 3)).tolist():
        bearing = (heading + rng.uniform(-hfov, hfov) / 2) % 360
        elevation = np.clip(tilt + rng.uniform(-hfov, hfov) / 3, -89, 89)
        # The world's axes are north, east and down. OpenCV's are right, down and forward.
        direction = Rotation.from_euler("ZY", [bearing, elevation], degrees=True).apply([1, 0, 0])
        forward, right, down = Rotation.from_euler("ZY", [heading, tilt], degrees=True).inv().apply(direction)
        focal_length = width / 2 / np.tan(np.radians(hfov / 2))
        camera_matrix = np.array([[focal_length, 0, width / 2], [0, focal_length, height / 2], [0, 0, 1]])
        pixels, _ = cv2.projectPoints(np.array([[right, down, forward]]), np.zeros(3), np.zeros(3), camera_matrix, None)
        x, y = pixels.ravel().tolist()
        if forward > 0 and 0 <= x <= width and 0 <= y <= height:
            location = CameraPose(heading, tilt, hfov).compute_location(x, y, (height, width))
            assert abs((location["bearing_deg"] - bearing + 180) % 360 - 180) < 0.001
            assert abs(location["elevation_deg"] - elevation) < 0.001
            checked_count += 1
    assert checked_count > 300


def test_compute_location_keeps_bearing_below_360():
    assert CameraPose(359.9999, 0, 60).compute_location(50, 50, (100, 100)) == {"bearing_deg": 0, "elevation_deg": 0}
