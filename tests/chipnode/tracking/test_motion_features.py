import math

import numpy as np
import pytest

from chipnode.protocol.chips import build_chip_message
from chipnode.protocol.messages import encode_message
from chipnode.protocol.validation import InvalidMessageError, decode_chip_message
from chipnode.tracking.motion_features import MotionMeter


def measure_motion(get_position, fps, duration_s=5):
    meter = MotionMeter()
    for index in range(duration_s * fps):
        meter.add_box((*get_position(index / fps), 20, 5), index / fps)
    return meter.motion


@pytest.mark.parametrize("fps", [5, 9, 30, 120])
def test_motion_meter_measures_straight_motion_at_any_frame_rate(fps):
    assert measure_motion(lambda time_s: (30 * time_s, 40 * time_s), fps) == pytest.approx((5, 0, 0), abs=1e-9)


@pytest.mark.parametrize("fps", [9, 30, 120])
def test_motion_meter_measures_turning_of_fast_circle_as_its_speed(fps):
    speed, turning, _ = measure_motion(lambda time_s: (10 * math.cos(6 * time_s), 10 * math.sin(6 * time_s)), fps)
    assert (speed, turning) == pytest.approx((6, 6), rel=0.1)


def test_motion_meter_gives_no_motion_at_low_frame_rate():
    assert measure_motion(lambda time_s: (time_s, 0), fps=2) is None


@pytest.mark.parametrize("motion", [[1, 2], [1, -2, 3], [1, math.nan, 3], [math.inf, 2, 3]])
def test_decode_chip_message_rejects_invalid_motion(motion):
    with pytest.raises(InvalidMessageError, match="motion"):
        decode_chip_message(encode_message(build_chip_message(np.eye(8), "mast", 0, motion=motion)))
