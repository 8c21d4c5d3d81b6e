"""The trackers on simulated trajectories, whose true positions and identities are known."""

import math
from collections import defaultdict

import cv2
import msgspec
import numpy as np
import pytest

from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.tracking.config import TrackerConfig
from chipnode.tracking.keyframes import KeyframeTracker
from chipnode.tracking.tracker import Tracker
from chipnode.utils.errors import ChipnodeError

CONFIG = TrackerConfig()
MOVING_ONLY_CONFIG = TrackerConfig(stationary_threshold=None)
BLANK_FRAME = np.zeros((256, 320), np.uint8)
TEXTURE = cv2.GaussianBlur(np.random.default_rng(0).normal(80, 90, (256, 640)).astype(np.float32), (0, 0), 3)


def make_boxes(centers, size=16, score=0.9):
    centers = np.reshape(centers, (-1, 2)).astype(float)
    return ScoredBoxes(np.hstack([centers - size / 2, np.full_like(centers, size)]), np.full(len(centers), score))


def get_centers(tracks):
    xywh = np.reshape([box.xywh for box in tracks.boxes], (-1, 4))
    return xywh[:, :2] + xywh[:, 2:] / 2


def get_track_ids(tracks):
    return [box.track_id for box in tracks.boxes]


def render_frame(centers, pan=0, has_texture=True):
    """Draw a blob at each centre, over a background that is shifted right by `pan`, with burned-in text."""
    frame = TEXTURE[:, 160 - pan : 480 - pan].copy() if has_texture else np.full((256, 320), 80, np.float32)
    for x, y in centers:
        frame += 140 * np.outer(np.exp(-((np.arange(256) - y) ** 2) / 18), np.exp(-((np.arange(320) - x) ** 2) / 18))
    return cv2.putText(frame.clip(0, 255).astype(np.uint8), "CAM 1", (10, 24), 0, 0.5, (255,))


def collect_track_ids(trajectories, size=16, fps=30, is_visible=lambda time_s: True, duration_s=3, frame=BLANK_FRAME):
    """Track noisy detections of `trajectories(time_s)`, and return the ids that were nearest to each object."""
    random = np.random.default_rng(1)
    tracker = Tracker(CONFIG)
    track_ids = defaultdict(list)
    for time_s in np.arange(0, duration_s, 1 / fps):
        centers = np.array(trajectories(time_s), float)
        detected = random.permutation(centers + random.normal(0, 0.03 * size, centers.shape))
        tracks = tracker.update(frame, time_s, make_boxes(detected if is_visible(time_s) else [], size))
        for track_id, center in zip(get_track_ids(tracks), get_centers(tracks), strict=True):
            (indices,) = np.nonzero(np.hypot(*(centers - center).T) < size)
            if len(indices) < 2:
                track_ids[indices[0] if len(indices) else None].append(track_id)
    return track_ids


def assert_one_track_per_object(track_ids, object_count, min_frame_count):
    assert set(track_ids) == set(range(object_count))
    assert all(len(set(ids)) == 1 and len(ids) >= min_frame_count for ids in track_ids.values())
    assert len({ids[0] for ids in track_ids.values()}) == object_count


@pytest.mark.parametrize("size", [3, 16, 200])
@pytest.mark.parametrize("velocity", [(-3, 0), (0, 2), (1, 0)], ids=["opposite", "perpendicular", "overtaken"])
def test_tracker_keeps_identities_through_a_crossing(size, velocity):
    track_ids = collect_track_ids(lambda time_s: np.array([(3, 0), velocity]) * size * (time_s - 1.5), size)
    assert_one_track_per_object(track_ids, 2, 40)


@pytest.mark.parametrize("size", [3, 200])
def test_tracker_keeps_identities_through_an_occlusion(size):
    track_ids = collect_track_ids(
        lambda time_s: np.array([(2 * time_s, 0), (2 * time_s, 3)]) * size,
        size,
        is_visible=lambda t: not 1 < t < 2,
        frame=np.zeros((800, 1400), np.uint8),
    )
    assert_one_track_per_object(track_ids, 2, 50)
    assert len(track_ids[0]) < 75


@pytest.mark.parametrize("fps", [30, 9, 5, 2, 1, 0.4])
def test_tracker_follows_objects_at_any_frame_rate(fps):
    track_ids = collect_track_ids(lambda time_s: [(20 * time_s, 0), (-15 * time_s, 150)], fps=fps, duration_s=10)
    assert_one_track_per_object(track_ids, 2, math.floor(9.5 * fps) - 1)


@pytest.mark.parametrize(("size", "speed_px"), [(3, 4), (16, 15)])
def test_keyframe_tracker_follows_an_object_that_moves_its_size_in_every_frame(size, speed_px):
    tracker = KeyframeTracker(lambda _: make_boxes([(10 + speed_px * index, 50)], size), CONFIG)
    for index in range(20):
        tracks = tracker.update(BLANK_FRAME, index / 30)
    assert get_track_ids(tracks) == [1]
    assert get_centers(tracks)[0] == pytest.approx([10 + speed_px * 19, 50], abs=1)


def test_tracker_follows_1500_objects():
    grid = np.indices((50, 30)).reshape(2, -1).T * 14.0
    assert_one_track_per_object(collect_track_ids(lambda t: grid + 20 * t, 6, fps=10, duration_s=0.5), 1500, 2)


@pytest.mark.parametrize(("offset", "expected_count"), [(8, 1), (12, 2)])
def test_tracker_starts_no_track_from_a_detection_that_overlaps_a_stronger_one(offset, expected_count):
    tracker = Tracker(CONFIG)
    boxes = ScoredBoxes(make_boxes([(50, 50), (50 + offset, 50)]).xywh, np.array([0.9, 0.8]))
    for index in range(15):
        tracks = tracker.update(BLANK_FRAME, index / 30, boxes)
    assert [box.score for box in tracks.boxes] == pytest.approx(boxes.scores[:expected_count])


@pytest.mark.parametrize("is_located", [True, False])
@pytest.mark.parametrize(("score", "frame_count"), [(0.3, 45), (0.0, 12)], ids=["low_score", "missed"])
def test_tracker_reports_a_weak_track_only_while_it_is_located(score, frame_count, is_located):
    tracker = Tracker(CONFIG)
    for index in range(10 + frame_count):
        boxes = make_boxes([(50, 50)], score=0.9 if index < 10 else score)
        tracks = tracker.update(BLANK_FRAME, index / 30, boxes, {1: (50, 50)} if is_located else None)
    assert len(tracks) == is_located


def test_tracker_continues_but_never_starts_a_track_with_low_scores():
    tracker = Tracker(
        TrackerConfig(candidate_threshold=0.1, moving_threshold=0.4, stationary_threshold=0.4, hysteresis=1)
    )
    for index in range(60):
        score = 0.9 if index < 10 else 0.3
        boxes = make_boxes([(50 + index, 50), (200, 200)])
        tracks = tracker.update(BLANK_FRAME, index / 30, ScoredBoxes(boxes.xywh, np.array([score, 0.2])))
    assert get_track_ids(tracks) == [1]
    assert get_centers(tracks)[0] == pytest.approx([109, 50], abs=0.5)


@pytest.mark.parametrize(
    ("frame", "time_s"),
    [(BLANK_FRAME, 3.0), (BLANK_FRAME, 0.0), (BLANK_FRAME[:200], 1.0)],
    ids=["skipped frames", "time reset", "new shape"],
)
def test_keyframe_tracker_ends_tracks_before_association(frame, time_s):
    tracker = KeyframeTracker(lambda _: make_boxes([(100, 100)]), CONFIG)
    before = [tracker.update(BLANK_FRAME, index / 30) for index in range(30)]
    after = [tracker.update(frame, time_s + index / 30) for index in range(10)]
    assert get_track_ids(before[-1]) == [1]
    assert [tracks.ended_track_ids for tracks in after] == [(1,)] + [()] * 9
    assert {track_id for tracks in after for track_id in get_track_ids(tracks)} == {2}
    assert tracker.end_all_tracks() == (2,)


def test_tracker_ends_a_lost_track_once_after_the_timeout():
    tracker = Tracker(CONFIG)
    results = [tracker.update(BLANK_FRAME, i / 8, make_boxes([(50, 50)] if i <= 8 else [])) for i in range(48)]
    [(index, ended_track_ids)] = [(i, r.ended_track_ids) for i, r in enumerate(results) if r.ended_track_ids]
    assert ended_track_ids == (1,)
    assert 0 < index / 8 - 1 - CONFIG.lost_timeout_s <= 1 / 8


@pytest.mark.parametrize(
    ("before", "after", "delay_frames", "expected_ids"),
    [
        ([(100, 100)], [(125, 90)], 0, [1]),
        ([(100, 100)], [(150, 90)], 0, [2]),
        ([(100, 100)], [(125, 90)], 10, [2]),
        ([(8, 100)], [(8, 127)], 0, [2]),
        ([(100, 100), (200, 110)], [(125, 90), (225, 100)], 0, [1, 2]),
        ([(100, 100), (200, 110)], [(125, 90), (200, 110)], 0, [2, 3]),
    ],
    ids=["jump", "too far", "too late", "at the edge", "all jump", "another continues"],
)
def test_tracker_keeps_an_identity_only_across_an_unambiguous_jump(before, after, delay_frames, expected_ids):
    tracker = Tracker(CONFIG)
    results = [
        tracker.update(BLANK_FRAME, index / 30, make_boxes(centers))
        for index, centers in enumerate([before] * 30 + [[]] * delay_frames + [after] * 90)
    ]
    assert get_track_ids(results[-1]) == expected_ids
    assert all(len(set(get_track_ids(tracks))) == len(tracks) for tracks in results)
    assert [tracks.ended_track_ids for tracks in results if tracks.ended_track_ids] == [(1,)] * (1 not in expected_ids)


def test_tracker_starts_a_new_track_for_an_object_that_enters_after_another_has_left():
    tracker = Tracker(CONFIG)
    leaving = [[(170 + 10 * index, 100)] for index in range(15)]
    entering = [[(310 - 5 * index, 100)] for index in range(15)]
    results = [
        tracker.update(BLANK_FRAME, index / 30, make_boxes(centers, size=60))
        for index, centers in enumerate(leaving + [[]] * 45 + entering)
    ]
    assert (1,) in [tracks.ended_track_ids for tracks in results[15:30]]
    assert get_track_ids(results[-1]) == [2]


def run_keyframe_tracker(config, centers_at, pan_at=lambda index: 0, has_texture=True, convert=lambda frame: frame):
    """Track 60 frames, with jittered detections of the objects and of the text. Yield the centres and the tracks."""
    random = np.random.default_rng(2)

    def detect(_):
        return make_boxes(np.array([*centers, (24, 19)]) + random.normal(0, 0.7, (len(centers) + 1, 2)))

    tracker = KeyframeTracker(detect, config)
    for index in range(60):
        centers = [(x + pan_at(index), y) for x, y in centers_at(index)]
        yield centers, tracker.update(convert(render_frame(centers, pan_at(index), has_texture)), index / 30)


def compute_swing(index):
    """Return the offset of a camera that swings ±50 px at up to 8 px a frame."""
    return round(50 * math.sin(index * 8 / 50))


@pytest.mark.parametrize("pan_at", [lambda _: 0, lambda i: -i, compute_swing], ids=["fixed", "pan", "swing"])
def test_keyframe_tracker_reports_only_moving_objects_without_a_stationary_threshold(pan_at):
    results = list(run_keyframe_tracker(MOVING_ONLY_CONFIG, lambda i: [(80 + 2 * i, 90), (200, 180)], pan_at))
    assert {track_id for _, tracks in results for track_id in get_track_ids(tracks)} == {1}
    for centers, tracks in results[12:]:
        assert get_centers(tracks) == pytest.approx(np.array(centers[:1]), abs=5)


def test_keyframe_tracker_marks_a_lamp_and_text_as_stationary_under_a_pan():
    *_, (_, tracks) = run_keyframe_tracker(CONFIG, lambda i: [(80 + 2 * i, 90), (200, 180)], lambda i: -i)
    assert get_track_ids(tracks) == [1, 2, 3]
    assert [box.is_moving for box in tracks.boxes] == [True, False, False]


@pytest.mark.parametrize("velocity", [(-2, 0), (-1.5, 1.2), (0, 1.5), (0.5, 0)])
def test_keyframe_tracker_keeps_identities_while_two_objects_share_one_detection(velocity):
    def detect(_):
        is_merged = np.abs(centers[0] - centers[1]).max() < 16
        return make_boxes(centers.mean(axis=0) if is_merged else centers)

    tracker = KeyframeTracker(detect, CONFIG)
    for index in range(-35, 35):
        centers = np.array([(2, 0), velocity]) * index + (160, 120)
        tracks = tracker.update(render_frame(centers, has_texture=False), index / 30)
    assert get_track_ids(tracks) == [1, 2]
    assert get_centers(tracks) == pytest.approx(centers, abs=3)


def test_keyframe_tracker_reports_a_slow_drift_as_movement():
    *_, (_, tracks) = run_keyframe_tracker(MOVING_ONLY_CONFIG, lambda i: [(200 + 0.08 * i, 90)])
    assert [box.is_moving for box in tracks.boxes] == [True]


@pytest.mark.parametrize(("object_count", "has_texture"), [(1, False), (1, True), (6, True)])
def test_keyframe_tracker_follows_objects_through_a_camera_swing(object_count, has_texture):
    centers = [(100 + 22 * index, 60 + 30 * index) for index in range(object_count)]
    for true_centers, tracks in list(run_keyframe_tracker(CONFIG, lambda _: centers, compute_swing, has_texture))[8:]:
        assert get_track_ids(tracks) == list(range(1, object_count + 2))
        assert get_centers(tracks)[:-1] == pytest.approx(np.array(true_centers), abs=6)


@pytest.mark.parametrize(("object_count", "max_keyframe_count"), [(1, 12), (6, 22)])
def test_keyframe_tracker_gives_a_box_in_every_frame_with_few_keyframes(object_count, max_keyframe_count):
    results = list(run_keyframe_tracker(CONFIG, lambda i: [(60 + 1.5 * i, 60 + 30 * j) for j in range(object_count)]))
    assert sum(tracks.is_keyframe for _, tracks in results) <= max_keyframe_count
    for centers, tracks in results[10:]:
        assert get_centers(tracks)[:-1] == pytest.approx(np.array(centers), abs=3)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: 255 - frame,
        lambda frame: 50000 + frame.astype(np.uint16),
        lambda frame: frame.astype(np.int32) - 99,
        lambda frame: np.where(np.arange(320) < 9, np.nan, frame / 100),
        lambda frame: np.dstack([frame, frame]),
    ],
    ids=["black hot", "raw counts", "signed", "missing columns", "two bands"],
)
def test_keyframe_tracker_accepts_any_pixel_type(convert):
    results = run_keyframe_tracker(
        MOVING_ONLY_CONFIG, lambda i: [(80 + 2 * i, 90), (200, 180)], lambda i: -i, convert=convert
    )
    assert [get_track_ids(tracks) for _, tracks in results][12:] == [[1]] * 48


def test_keyframe_tracker_accepts_tiny_and_empty_frames():
    tracker = KeyframeTracker(lambda _: make_boxes([(0.5, 0.5)], size=1), CONFIG)
    for start_s, frame in enumerate([np.zeros((1, 1), np.uint8), np.full((3, 700), np.nan), np.zeros((700, 2))]):
        assert len([tracker.update(frame, start_s + index / 10) for index in range(10)][-1]) == 1


def test_keyframe_tracker_rejects_a_time_of_nan():
    with pytest.raises(ChipnodeError, match="time_s=nan"):
        KeyframeTracker(lambda _: make_boxes([]), CONFIG).update(BLANK_FRAME, math.nan)


@pytest.mark.parametrize("score_threshold", [0.05, 0.4, 0.95])
def test_tracker_config_from_score_threshold_requires_more_of_a_stationary_object(score_threshold):
    tracker = Tracker(TrackerConfig.from_score_threshold(score_threshold))
    for index in range(15):
        centers = [(200, 180), (80 + 2 * index, 90)]
        tracks = tracker.update(render_frame(centers), index / 30, make_boxes(centers, score=score_threshold + 0.01))
    assert get_centers(tracks) == pytest.approx(np.array(centers[1:]), abs=1)


def test_tracker_config_round_trips_through_json_and_rejects_unordered_thresholds():
    assert msgspec.json.decode(msgspec.json.encode(MOVING_ONLY_CONFIG), type=TrackerConfig) == MOVING_ONLY_CONFIG
    with pytest.raises(ChipnodeError, match=r"moving_threshold=0\.9"):
        TrackerConfig(moving_threshold=0.9, stationary_threshold=0.5)
