import numpy as np
import pytest

from chipnode.sources.capture_clock import CaptureClock


def schedule_frames(arrivals, timestamps):
    """Return the capture and release times. A frame is not read before the previous one is released."""
    clock = CaptureClock()
    times = [(0.0, 0.0)]
    for arrival, timestamp in zip(arrivals, timestamps, strict=True):
        times.append(clock.schedule_frame(max(arrival, times[-1][1]), timestamp))
    return np.array(times[1:]).T


def test_capture_clock_spreads_segments():
    timestamps = np.arange(900) / 30
    captured, released = schedule_frames(6 + timestamps // 6 * 6, timestamps)
    assert np.diff(released).min() == pytest.approx(1 / 60)
    assert np.diff(captured[180:]) == pytest.approx(1 / 30)
    assert (captured <= released).all()


@pytest.mark.parametrize("fps", [1, 5, 20, 40])
def test_capture_clock_overrides_false_timestamps(fps):
    captured, _ = schedule_frames(np.arange(100) / fps, np.arange(100) / 25)
    assert np.diff(captured[40:]) == pytest.approx(1 / fps, rel=0.01)


@pytest.mark.parametrize("decoding_s", [0, 0.07])
def test_capture_clock_keeps_capture_times_of_stalled_frames(decoding_s):
    timestamps = np.arange(500) / 10
    arrivals = np.where((timestamps > 5) & (timestamps < 14), 14, timestamps)
    for index in range(1, len(arrivals)):
        arrivals[index] = max(arrivals[index], arrivals[index - 1] + decoding_s)
    assert schedule_frames(arrivals, timestamps)[0] == pytest.approx(timestamps, abs=0.1)


def test_capture_clock_follows_clock_after_timestamps_pause():
    timestamps = np.arange(100) / 10
    arrivals = timestamps + 9 * (timestamps > 5)
    assert schedule_frames(arrivals, timestamps)[0][80:] == pytest.approx(arrivals[80:], abs=0.1)


def test_capture_clock_stops_pacing_a_permanent_backlog():
    arrivals = np.arange(1200) / 30
    assert schedule_frames(arrivals, np.arange(1200.0))[1][-1] == arrivals[-1]
