"""`CardIndex`: grouping a recording's chips into cards, and querying them."""

import tracemalloc
from contextlib import ExitStack, closing

import numpy as np
import pytest

from chipnode.protocol.messages import DecisionMessage
from chipnode.recording.entry import BundleSummary
from chipnode.server.tracks.message_builder import TrackMessageBuilder
from chipnode.web.review import cards
from chipnode.web.review.card_index import PAGE_SIZE, CardFilter, CardIndex
from tests.recordings import NOON_NS, make_entry, write_recording

ACCEPTED = [DecisionMessage("recognized", "tank", "tank")]
REJECTED = [DecisionMessage("cannot_recognize", None, "truck", reason="unfamiliar")]


@pytest.fixture
def open_index():
    """Yield a function that opens a `CardIndex`, which is closed after the test."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(CardIndex(*args, **options)))


def make_chip(pattern_seed, noise_seed=0, side=24):
    """Return the random block pattern `pattern_seed`, plus weak noise that depends on `noise_seed`."""
    pattern = np.random.default_rng(pattern_seed).uniform(100, 200, (6, 6)).repeat(side // 6, 0).repeat(side // 6, 1)
    return np.random.default_rng([pattern_seed, noise_seed]).normal(pattern, 2).astype(np.uint16)


def list_all_cards(card_index, excluded_keys=(), **filter_fields):
    listed_cards = []
    while page := card_index.get_page(
        CardFilter(**filter_fields), excluded_keys, listed_cards[-1].key if listed_cards else None
    ):
        listed_cards += page
    assert len(listed_cards) == card_index.count_cards(CardFilter(**filter_fields), excluded_keys)
    return listed_cards


def read_seqs(card_index, card):
    return [card_index.read_chip(chip.location).message.seq for chip in card.sample]


def test_card_index_groups_tracks_and_sorts_unrecognized_first(open_index, tmp_path):
    observations = [
        ("accepted", "mast", 0, ACCEPTED),
        ("late", "mast", 1, ()),
        (7, "mast", 2, ACCEPTED),
        ("7", "gate", 3, REJECTED),
        (7, "mast", 4, REJECTED),
        ("accepted", "mast", 5, ACCEPTED),
        ("accepted", "mast", 500, REJECTED),
    ]
    entries = [
        make_entry(seq, sensor, at_s=at_s, pixels=make_chip(seq), decisions=decisions, track=track)
        for seq, (track, sensor, at_s, decisions) in enumerate(observations)
    ]
    warnings = []
    card_index = open_index(write_recording(tmp_path, [*entries, make_entry(9, track="blank")]), warnings.append)
    listed_cards = list_all_cards(card_index)
    assert [(card.track, card.outcome, card.sensors, read_seqs(card_index, card)) for card in listed_cards] == [
        ("7", "cannot_recognize", ["mast", "gate"], [2, 3, 4]),
        ("accepted", "cannot_recognize", ["mast"], [6]),
        ("late", "undecided", ["mast"], [1]),
        ("accepted", "recognized", ["mast"], [0, 5]),
    ]
    assert card_index.catalog.get_classes(None) == ["tank", "truck"]
    [warning] = warnings
    assert "1 chips" in warning
    noon_ms = NOON_NS / 1e6
    assert list_all_cards(card_index, sensor="gate") == listed_cards[:1]
    assert list_all_cards(card_index, outcome="recognized") == listed_cards[3:]
    assert list_all_cards(card_index, start_ms=noon_ms + 3500, end_ms=noon_ms + 9000) == [
        listed_cards[0],
        listed_cards[3],
    ]
    assert list_all_cards(card_index, excluded_keys=[listed_cards[1].key]) == [listed_cards[0], *listed_cards[2:]]


def make_scored_decision(label, tank_mass, confidence):
    masses = {"tank": tank_mass, "truck": 1 - tank_mass, "<other>": 0.0, "<frame>": 0.0}
    outcome = "recognized" if label else "cannot_recognize"
    best = "tank" if tank_mass > 0.5 else "truck"
    return DecisionMessage(
        outcome,
        label,
        best,
        confidence,
        1,
        reason=None if label else "ambiguous",
        masses=masses,
        threshold=0.3,
        track=1,
    )


def test_card_result_is_track_result_not_majority(open_index, tmp_path):
    decisions = [make_scored_decision("tank", 0.99, 0.99)] * 2 + [make_scored_decision(None, 0.55, 0.18)] * 3
    entries = [
        make_entry(seq, at_s=seq / 30, pixels=make_chip(seq), decisions=[decision], track=1)
        for seq, decision in enumerate(decisions)
    ]
    [card] = list_all_cards(open_index(write_recording(tmp_path, entries), len))
    assert (card.outcome, card.best) == ("recognized", TrackMessageBuilder().build_messages(decisions, 0)[-1].label)


def test_card_index_separates_objects_that_share_track_id(open_index, tmp_path):
    decisions = {"north": make_scored_decision("tank", 0.99, 0.99), "south": make_scored_decision("truck", 0.01, 0.99)}
    entries = [
        make_entry(seq, sensor, pixels=make_chip(seq), decisions=[decisions[sensor]], track=1)
        for seq, sensor in enumerate([*decisions] * 3)
    ]
    listed_cards = list_all_cards(open_index(write_recording(tmp_path, entries), len))
    assert [(card.sensors, card.best) for card in listed_cards] == [(["north"], "tank"), (["south"], "truck")]


def test_card_index_separates_modalities(open_index, tmp_path):
    entries = [
        make_entry(seq, sensor, pixels=make_chip(seq), track=1) for seq, sensor in enumerate(["radar", "camera"] * 2)
    ]
    entries[1].modality = "Thermal"
    entries[2].bundle = BundleSummary("sar", ("tank", "truck"))
    entries[2].decisions = ACCEPTED
    card_index = open_index(write_recording(tmp_path, entries), len)
    actual = {card.modality: read_seqs(card_index, card) for card in list_all_cards(card_index)}
    assert actual == {"sar": [0, 2], "thermal": [1, 3]}
    assert [card_index.catalog.get_classes(modality) for modality in actual] == [[], ["tank", "truck"]]


@pytest.mark.parametrize(
    ("bundle_ids", "default_modalities", "expected"),
    [("aa", [], False), ("ab", [], True), ("ab", ["0=sar"], True), ("ab", ["0=sar", "thermal"], False)],
)
def test_catalog_reports_ambiguous_modality(open_index, tmp_path, bundle_ids, default_modalities, expected):
    entries = [
        make_entry(seq, str(seq), pixels=make_chip(seq), decisions=[DecisionMessage("cannot_recognize", model=model)])
        for seq, model in enumerate(bundle_ids)
    ]
    card_index = open_index(write_recording(tmp_path, entries), len, default_modalities=default_modalities)
    assert card_index.catalog.is_unknown_modality_ambiguous() == expected


def test_card_keeps_saved_key_after_first_chips_are_deleted(open_index, tmp_path):
    entries = [make_entry(seq, pixels=make_chip(seq), track=1) for seq in range(4)]
    [card] = list_all_cards(open_index(write_recording(tmp_path / "whole", entries), len))
    saved_keys = {chip.id: card.key for chip in card.sample}
    [later_card] = list_all_cards(open_index(write_recording(tmp_path / "rotated", entries[2:]), len, saved_keys))
    assert (later_card.key, [chip.id for chip in later_card.sample]) == (card.key, [*saved_keys][2:])


def test_clustering_tolerates_defective_pixel(open_index, tmp_path):
    chips = np.array([make_chip(seq % 3, seq) for seq in range(30)])
    chips[:, 5, 5] = 16383
    entries = [
        make_entry(0, pixels=chips),
        make_entry(30, pixels=make_chip(0, side=48)),
        make_entry(31, "other", pixels=chips[0]),
    ]
    card_index = open_index(write_recording(tmp_path, entries), len)
    clusters = sorted(
        (card.chip_count, {seq % 3 for seq in read_seqs(card_index, card)}) for card in list_all_cards(card_index)
    )
    assert [count for count, _ in clusters] == [1, 1, 10, 10, 10]
    assert {pattern_seed for _, [pattern_seed] in clusters[2:]} == {0, 1, 2}


def test_card_sample_keeps_outliers_and_drops_duplicates(open_index, tmp_path):
    rare_pattern_by_seq = {3: 1, 50: 2, 51: 3, 199: 4}
    varying_entries = [
        make_entry(seq, at_s=seq / 30, pixels=make_chip(rare_pattern_by_seq.get(seq, 0), seq), track=1)
        for seq in range(200)
    ]
    identical_entries = [make_entry(seq, at_s=9, pixels=make_chip(0), track=2) for seq in range(200, 220)]
    card_index = open_index(write_recording(tmp_path, varying_entries + identical_entries, per_chunk=50), len)
    diverse_seqs, duplicate_seqs = (read_seqs(card_index, card) for card in list_all_cards(card_index))
    assert (len(diverse_seqs), set(diverse_seqs) > set(rare_pattern_by_seq), duplicate_seqs) == (8, True, [200])


@pytest.mark.parametrize("is_tracked", [True, False])
def test_card_index_memory_is_bounded(open_index, tmp_path, monkeypatch, is_tracked):
    monkeypatch.setattr(cards, "MAX_TRACKS", 100)
    monkeypatch.setattr(cards, "_MAX_OPEN_CLUSTERS", 100)
    peak_bytes = []
    for count in 10 * PAGE_SIZE, 80 * PAGE_SIZE:
        entries = [make_entry(seq, pixels=make_chip(seq), track=seq if is_tracked else None) for seq in range(count)]
        files = write_recording(tmp_path / str(count), entries, per_chunk=20)
        tracemalloc.start()
        card_index = open_index(files, len)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len({card.key for card in list_all_cards(card_index)}) == count
    assert peak_bytes[1] < 1.5 * peak_bytes[0]
