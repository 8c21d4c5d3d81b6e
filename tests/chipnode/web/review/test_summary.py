"""`SummaryBuilder`: the counts of a review."""

import random
import shutil
from contextlib import closing

import numpy as np

from chipnode.web.review.card_index import CardFilter, CardIndex
from chipnode.web.review.label_store import CardLabel, LabelStore, compute_version
from chipnode.web.review.summary import SummaryBuilder
from tests.recordings import make_entry, write_recording

CHIPS = {f"{seq:012x}": make_entry(seq).get_chip(0) for seq in range(3)}
LABELS = CardLabel("class", "boat"), CardLabel("class", "buoy"), CardLabel("never"), CardLabel("skip"), None


def extract_counts(summary):
    classes = [item for palette in summary.palettes for item in palette.classes]
    class_counts = {item.name: (item.card_count, item.chip_count) for item in classes if item.chip_count}
    return summary.done_count, summary.other_count, summary.unknown_count, summary.skipped_count, class_counts


def test_build_summary_matches_recount_after_changes_and_external_edits(tmp_path):
    rng = random.Random(0)
    pixels = np.random.default_rng(0).integers(255, size=(3, 8, 8), dtype=np.uint8)
    files = write_recording(
        tmp_path / "recording", [make_entry(seq, pixels=pixels[seq], track=seq) for seq in range(3)]
    )
    with closing(CardIndex(files, print)) as card_index:
        keys = [card.key for card in card_index.get_page(CardFilter(), (), None)] + ["alike-0123456789ab"]
        assert len(keys) == 4
        label_store = LabelStore(directory := tmp_path / "labels")
        builder = SummaryBuilder(card_index, label_store)
        for step in range(40):
            key = rng.choice(keys)
            version = compute_version(label_store.read_card(key))
            if label := rng.choice(LABELS):
                label_store.change_card(key, version, label, [*CHIPS][: rng.randint(1, 3)], CHIPS.get)
            else:
                label_store.clear_card(key, version)
            if step % 7 == 6:
                header, *lines = (directory / "chips.csv").read_text().splitlines()
                (directory / "chips.csv").write_text("\n".join([header, *lines[2:]]).replace("boat", "dinghy"))
            copied_store = LabelStore(shutil.copytree(directory, tmp_path / str(step)))
            expected_summary = SummaryBuilder(card_index, copied_store).build_summary()
            assert extract_counts(builder.build_summary()) == extract_counts(expected_summary)
            assert label_store.read_keys() == copied_store.read_keys()
            assert expected_summary.done_count == len(copied_store.read_keys() & {*keys[:-1]})
