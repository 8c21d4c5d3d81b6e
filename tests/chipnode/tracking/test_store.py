import pytest

from chipnode.tracking.store import TrackStore


@pytest.fixture
def ended_tracks():
    return []


@pytest.fixture
def store(ended_tracks):
    store = TrackStore(expiry_s=10, max_tracks=2, on_end=ended_tracks.append)
    store.start("a", "first", 0)
    store.start("b", "second", 1)
    store.touch("a", 2)
    return store


def test_expire_ends_tracks_without_recent_observation(store, ended_tracks):
    store.expire(12)
    assert (list(store), ended_tracks) == (["a"], ["second"])


def test_start_ends_least_recently_observed_track_when_full(store, ended_tracks):
    assert store.start("c", "third", 3) == "third"
    assert (list(store), ended_tracks) == (["a", "c"], ["second"])


def test_start_ends_track_with_same_id(store, ended_tracks):
    store.start("a", "third", 3)
    assert (dict(store), ended_tracks) == ({"b": "second", "a": "third"}, ["first"])
