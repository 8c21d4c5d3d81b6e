"""`LabelStore`: the files in a review's output directory."""

import csv
import errno
import itertools
import os
import re
import shutil
from pathlib import Path

import pytest

from chipnode import ChipnodeError
from chipnode.files.csv_table import CsvTable
from chipnode.files.datasets import list_chips
from chipnode.web.review.label_store import (
    CardLabel,
    DirectoryLockedError,
    LabelConflictError,
    LabelStore,
    compute_version,
    get_common_label,
)
from tests.recordings import make_entry

TRACK_KEY = "track-7-0123456789ab"
CLUSTER_KEY = "alike-0123456789ab"
CHIPS = {f"{seq:012x}": make_entry(seq).get_chip(0) for seq in range(3)}
CHIP_IDS = [*CHIPS]
LABELS = CardLabel("class", "=1+1"), CardLabel("never"), CardLabel("skip")


def save_label(label_store, label, chip_ids=CHIP_IDS, key=TRACK_KEY):
    return label_store.change_card(key, compute_version(label_store.read_card(key)), label, chip_ids, CHIPS.get)


def read_label(label_store):
    return get_common_label(label_store.read_card(TRACK_KEY))


def read_visible_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def test_change_card_replaces_rows_and_files(tmp_path):
    label_store = LabelStore(tmp_path)
    for label, chip_ids in zip(LABELS, (CHIP_IDS, CHIP_IDS[:1], []), strict=True):
        save_label(label_store, label, chip_ids)
        version = compute_version(label_store.read_card(TRACK_KEY))
        for path in tmp_path.glob("*.csv"):
            os.utime(path, (0, 0))  # Simulate an external edit, so that the list is parsed again.
        assert (read_label(label_store), compute_version(label_store.read_card(TRACK_KEY))) == (label, version)
        row_counts = [len((tmp_path / name).read_text().splitlines()) - 1 for name in ("chips.csv", "unknown.csv")]
        assert sum(row_counts) == len([*tmp_path.glob("*.png")]) == len(chip_ids)
        assert ",=" not in (tmp_path / "chips.csv").read_text()


@pytest.mark.parametrize(
    ("old_label", "new_label"), [*itertools.permutations(LABELS, 2), (LABELS[0], CardLabel("class", "b"))]
)
def test_change_card_is_atomic_under_kill(tmp_path, monkeypatch, old_label, new_label):
    """Copy the directory before each rename, which is the state that a kill would leave, and open the copies."""
    label_store = LabelStore(directory := tmp_path / "labels")
    save_label(label_store, old_label, CHIP_IDS[:2])
    copies = []
    replace = Path.replace

    def copy_and_replace(path, target):
        copies.append(shutil.copytree(directory, tmp_path / str(len(copies))))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        save_label(label_store, new_label, CHIP_IDS[1:])
    recovered_labels = set()
    for copy in [*copies, shutil.copytree(directory, tmp_path / "final")]:
        recovered_labels.add(label := read_label(LabelStore(copy)))
        paths = [row.path for path in copy.glob("*.csv") for row in CsvTable(path).iter_rows()]
        assert [path.exists() for path in paths] == [True] * (0 if label.kind == "skip" else 2)
    assert recovered_labels == {old_label, new_label}


@pytest.mark.parametrize("new_label", LABELS)
def test_change_card_keeps_files_if_disk_is_full(tmp_path, monkeypatch, new_label):
    label_store = LabelStore(tmp_path)
    save_label(label_store, CardLabel("class", "boat"), CHIP_IDS[:2])
    expected_files = read_visible_files(tmp_path)
    write_bytes = Path.write_bytes

    def write_until_full(path, content):
        if next(write_indices) >= allowed_count:
            write_bytes(path, content[:5])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    for allowed_count in itertools.count():  # noqa: B007
        write_indices = itertools.count()
        try:
            save_label(label_store, new_label, CHIP_IDS[1:])
            break
        except OSError:
            assert read_visible_files(tmp_path) == expected_files
    assert (allowed_count >= 2, read_label(label_store)) == (True, new_label)


def test_change_card_preserves_spreadsheet_edits(tmp_path):
    label_store = LabelStore(tmp_path)
    path = tmp_path / "chips.csv"
    save_label(label_store, CardLabel("class", "bouy"))
    stale_version = compute_version(label_store.read_card(TRACK_KEY))
    edited_text = path.read_text().replace("bouy", "raft", 1).replace("bouy", "buoy").replace(f",{TRACK_KEY},", ",bay,")
    header, *rows = csv.reader(edited_text.splitlines())
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        edited_rows = [["My labels"], [*map(str.upper, header), "Note"], *([*row, "sure"] for row in rows), []]
        csv.writer(file, delimiter=";").writerows([*edited_rows, ["mine.png", "boat", TRACK_KEY]])
    with pytest.raises(LabelConflictError):
        label_store.change_card(TRACK_KEY, stale_version, None, CHIP_IDS[:2], CHIPS.get)
    save_label(label_store, None, CHIP_IDS[:2])
    assert [(chip.label, chip.group) for chip in list_chips(path)] == [
        ("boat", TRACK_KEY),
        ("raft", "bay"),
        ("buoy", "bay"),
    ]
    assert path.read_text().count("sure") == 2
    with pytest.raises(ChipnodeError, match="no common label"):
        save_label(label_store, None)
    label_store.clear_card(TRACK_KEY, compute_version(label_store.read_card(TRACK_KEY)))
    assert [chip.path.name for chip in list_chips(path)] == ["mine.png"]


def test_undo_change_restores_files_unless_card_has_changed(tmp_path):
    label_store = LabelStore(tmp_path)
    first_token = save_label(label_store, CardLabel("class", "boat"))
    expected_files = read_visible_files(tmp_path)
    tokens = [save_label(label_store, label, CHIP_IDS[:1]) for label in LABELS]
    with pytest.raises(LabelConflictError):
        label_store.undo_change(TRACK_KEY, first_token)
    for token in reversed(tokens):
        label_store.undo_change(TRACK_KEY, token)
    assert read_visible_files(tmp_path) == expected_files


@pytest.mark.parametrize("name", ["", " ", "a\nb", "<other>", "x" * 300, "a\u202eb"])
def test_change_card_rejects_invalid_name_and_keeps_old_label(tmp_path, name):
    label_store = LabelStore(tmp_path)
    save_label(label_store, CardLabel("class", "boat"))
    with pytest.raises(ChipnodeError):
        save_label(label_store, CardLabel("class", name))
    assert read_label(label_store).name == "boat"


@pytest.mark.parametrize("name", ["small\xa0drone", "a\u200db", "=1+1", "'=1"])
def test_label_store_round_trips_class_name(tmp_path, name):
    save_label(LabelStore(tmp_path), CardLabel("class", name), key=CLUSTER_KEY)
    assert {chip.label for chip in list_chips(tmp_path / "chips.csv")} == {name}


def test_label_store_locks_directory(tmp_path):
    LabelStore(tmp_path)
    with pytest.raises(DirectoryLockedError, match=re.escape(str(tmp_path))):
        LabelStore(tmp_path)


def test_label_store_rejects_file_as_directory(tmp_path):
    (path := tmp_path / "chips.csv").touch()
    with pytest.raises(ChipnodeError, match=r"--out .*chips\.csv: it is a file"):
        LabelStore(path)
