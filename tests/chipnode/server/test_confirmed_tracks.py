import cv2
import numpy as np

from chipnode.monitoring.drops import DropCounter
from chipnode.protocol.messages import DecisionMessage
from chipnode.server.tracks.confirmed_tracks import (
    MAX_ENDED,
    MAX_UNSENT,
    REPEAT_INTERVAL_S,
    ConfirmedTrackQueue,
)
from chipnode.server.tracks.thumbnail_cache import ThumbnailCache
from chipnode.tracking.fusion import TrackEstimate
from chipnode.tracking.store import MAX_TRACKS


def make_chip(width):
    """Return a chip whose `width` identifies it in a thumbnail."""
    return np.random.default_rng(0).integers(0, 255, (8, width), np.uint8)


def get_width(png):
    return cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED).shape[1]


def make_queue(expiry_s, min_observations):
    return ConfirmedTrackQueue("north", expiry_s, min_observations, DropCounter("north"))


def add_observations(queue, label, now, observation_count=20, track="a", has_evidence=True, reason=None, **fields):
    estimate = TrackEstimate(2, ["mast"], None if label else "unfamiliar", now, best=label, confidence=0.9)
    masses = {"tank": 1.0} if has_evidence else None
    decision = DecisionMessage("recognized", reason=reason, masses=masses, sensor="mast", track=track, **fields)
    queue.add_observations([estimate] * observation_count, [decision] * observation_count, now)


def tick_and_drain(queue, now):
    queue.tick(now)
    return list(queue.drain_messages(now))


def test_confirmed_track_queue_sends_start_repeat_and_end_with_best_thumbnail():
    queue = make_queue(expiry_s=30, min_observations=3)
    assert tick_and_drain(queue, 0) == []
    add_observations(queue, "tank", 1, box=[1, 2, 3, 4], time_ns=77)
    for label, score, width in ("tank", 0.5, 10), ("tank", 0.9, 11), ("tank", 0.7, 12), ("truck", 1.0, 13):
        queue.add_thumbnail("a", "mast", label, score, make_chip(width))
    (start,) = tick_and_drain(queue, 1)
    assert (start.label, start.box, start.time_ns, start.ended) == ("tank", [1, 2, 3, 4], 77, False)
    assert get_width(start.picture) == 11
    assert tick_and_drain(queue, 2) == []

    add_observations(queue, "truck", 2)
    (update,) = tick_and_drain(queue, 4.5)
    assert (update.id, update.label, get_width(update.picture), update.box) == (start.id, "truck", 13, [1, 2, 3, 4])
    assert [message.silent_s for message in tick_and_drain(queue, REPEAT_INTERVAL_S + 2)] == [REPEAT_INTERVAL_S]
    end = tick_and_drain(queue, 33)[-1]
    assert (end.id, end.ended) == (start.id, True)

    add_observations(queue, "tank", 40)
    assert {message.id for message in tick_and_drain(queue, 42)} - {start.id}


def test_confirmed_track_queue_ignores_missing_evidence_and_overload():
    queue = make_queue(expiry_s=30, min_observations=3)
    add_observations(queue, None, 0, track="blank", has_evidence=False)
    add_observations(queue, "tank", 0, track="stale", observation_count=1)
    add_observations(queue, "tank", 0, track="stale", has_evidence=False)
    add_observations(queue, "tank", 0)
    add_observations(queue, None, 1, reason="budget")
    assert {(message.track, message.label) for now in (5, 40) for message in tick_and_drain(queue, now)} == {
        ("a", "tank")
    }


def test_confirmed_track_queue_delays_change_until_first_thumbnail():
    queue = make_queue(expiry_s=30, min_observations=3)
    add_observations(queue, "tank", 0)
    assert tick_and_drain(queue, 0.1) == []
    queue.add_thumbnail("a", "mast", "tank", 1, b"from another node")
    assert {message.picture for message in tick_and_drain(queue, 0.2)} == {b"from another node"}


def test_confirmed_track_queue_retains_unsent_message():
    queue = make_queue(expiry_s=30, min_observations=3)
    add_observations(queue, "tank", 0)
    assert next(queue.drain_messages(2)).id == next(queue.drain_messages(2)).id


def test_confirmed_track_queue_repeats_announced_state_before_queued_changes():
    queue = make_queue(expiry_s=3, min_observations=3)
    add_observations(queue, "tank", 0)
    assert len(tick_and_drain(queue, 2)) == 1
    for track in range(100):
        add_observations(queue, "tank", 2, track=track)
    repeat, *changes = tick_and_drain(queue, 20) + list(queue.drain_messages(22))
    assert (repeat.track, repeat.ended) == ("a", False)
    assert [message.ended for message in changes] == [False] * 100 + [True] * 101


def test_confirmed_track_queue_is_bounded_and_counts_drops():
    queue = make_queue(expiry_s=30, min_observations=1)
    track_count = MAX_UNSENT + 50
    for track in range(track_count):
        add_observations(queue, "tank", 0, observation_count=1, track=track)
    queue.tick(2)
    assert len(tick_and_drain(queue, 4)) == MAX_UNSENT
    assert queue.dropped_count == 2 * track_count - MAX_TRACKS - MAX_UNSENT
    queue.requeue_all()
    assert [message.ended for message in queue.drain_messages(4)] == [True] * MAX_ENDED + [False] * MAX_TRACKS


def test_thumbnail_cache_evicts_least_recently_used_beyond_max_bytes():
    cache = ThumbnailCache(max_bytes=1 << 20)
    large_chip = np.zeros((2000, 2000), np.float32)
    for index in range(200):
        cache.try_add(str(index), "tank", 1, large_chip)
        cache.try_add("busy", "tank", 0, large_chip)
        assert cache.size_bytes <= 1 << 20
    assert cache.get_png("0", "tank") is None
    assert get_width(cache.get_png("busy", None)) == 96
    assert cache.get_thumbnails("199")["tank"].image.base is None
