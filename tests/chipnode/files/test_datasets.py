"""Class directories and chip lists, as users save them."""

import os
import re

import cv2
import numpy as np
import pytest

from chipnode import ChipnodeError
from chipnode.files.datasets import LazyChipSequence, list_chips, list_labelled, read_chips
from tests.images import encode_phoenix

COUNTS = np.random.default_rng(0).integers(7900, 8100, (20, 24), np.uint16)


def get_relative_entries(listed, directory):
    return [(chip.path.relative_to(directory).as_posix(), chip.label) for chip in listed]


def test_list_labelled_walks_nested_directories_and_counts_skipped_files(tmp_path, save_file, caplog):
    chips = ["tank/15 deg/a.PNG", "tank/17 deg/a.png", "truck/-rf [1] é.png"]
    hidden = [".git/a.png", "__MACOSX/tank/a.png", "tank/._a.png", "tank/@eaDir/a.png"]
    for name in chips + hidden:
        save_file(name)
    for name in ".DS_Store", "README.md", "tank/Thumbs.db", "tank/desktop.ini", "truck/a.png.aux.xml":
        save_file(name, b"stray")
    save_file("truck/HB03787.015", encode_phoenix(COUNTS))
    (tmp_path / "empty").mkdir()
    (tmp_path / "tank/loop").symlink_to(tmp_path)
    (tmp_path / "tank/latest").symlink_to("gone")
    os.mkfifo(tmp_path / "tank/pipe")
    listed = list_labelled(tmp_path)
    assert get_relative_entries(listed, tmp_path) == [
        (name, name.split("/")[0]) for name in [*chips, "truck/HB03787.015"]
    ]
    assert len(read_chips(listed)) == 4
    assert [record.args for record in caplog.records] == [(4, tmp_path, "2 with no suffix, 1 .md, 1 .xml")]


def test_list_chips_stops_at_directories_that_link_to_each_other(tmp_path, save_file):
    for name, other_name in ("ab", "ba"):
        save_file(f"{name}/{name}.png")
        (tmp_path / name / "link").symlink_to(tmp_path / other_name)
    names = [name for name, _ in get_relative_entries(list_chips(tmp_path), tmp_path)]
    assert names == ["a/a.png", "a/link/b.png", "b/b.png", "b/link/a.png"]


def test_list_labelled_warns_about_chip_outside_class_directories(tmp_path, save_file, caplog):
    save_file("tank/a.png")
    save_file("overview.png")
    assert get_relative_entries(list_labelled(tmp_path), tmp_path) == [("tank/a.png", "tank")]
    assert [record.args for record in caplog.records] == [(1, tmp_path)]
    assert len(list_chips(tmp_path)) == 2


def test_list_labelled_rejects_directory_of_splits(tmp_path, save_file):
    save_file("Train/tank/a.png")
    save_file("test/tank/b.png")
    with pytest.raises(ChipnodeError, match=re.escape(str(tmp_path / "test"))):
        list_labelled(tmp_path)


def test_list_labelled_normalizes_unicode_labels(tmp_path, save_file):
    save_file("camio\u0301n/a.png")
    assert list_labelled(tmp_path)[0].label == "cami\u00f3n"


def test_read_chips_lists_first_unreadable_files_and_counts_rest(tmp_path, save_file):
    for index in range(5):
        save_file(f"tank/{index}.png", b"<html>")
    with pytest.raises(ChipnodeError, match=r"0\.png.*1\.png.*2\.png.*2 more files"):
        read_chips(list_labelled(tmp_path))


def test_lazy_chip_sequence_reads_only_accessed_files(tmp_path, save_file):
    save_file("a.png", b"broken")
    save_file("b.png", cv2.imencode(".png", COUNTS)[1].tobytes())
    np.testing.assert_array_equal(list(LazyChipSequence(list_chips(tmp_path))[1:]), [COUNTS])


@pytest.mark.parametrize(
    "text",
    [
        "path,label,group\nimages/a.png,007,clip\n~1.png,NA,\n",
        "\ufeffPath;Label;Group\r\nimages\\a.png;007;clip\r\n;;\r\n~1.png;NA\r\n",
        "group\tnote\tlabel\tpath\nclip\ta, b\t007\timages/a.png\n\t\tNA\t~1.png",
        'My chips\n\npath, label, group\n"images/a.png", "007", clip \npath,label,group\n~1.png,NA,,\n',
        '"Final" chips\nImage\n"Path";"Label";"Group"\n"images/a.png" ;007;"clip" \n~1.png;NA\n',
        'filename,class,group,note\nimages/a.png,007,clip,"two\nlines, quoted"\n~1.png,NA,,a 5" gun\n',
        "path,label,group,file,class\nimages/a.png,007,clip,x,y\n~1.png,NA\n",
    ],
    ids=[
        "plain",
        "from a spreadsheet",
        "tabs, in another order",
        "typed, with a title",
        "quoted",
        "synonyms",
        "synonyms beside names",
    ],
)
def test_list_labelled_parses_csv_dialects(tmp_path, save_file, text):
    assert [chip[:3] for chip in list_labelled(save_file("lists/list.csv", text.encode()))] == [
        (tmp_path / "lists/images/a.png", "007", "clip"),
        (tmp_path / "lists/~1.png", "NA", ""),
    ]


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (b"a.png,tank\n", "`path`"),
        (b"path,label\n", r"list\.csv"),
        (b"path,kind\na.png,tank\n", "`label`"),
        (b"file,image,label\na.png,b.png,tank\n", "`file`.*`image`"),
        (b'path,label\na.png,tank\n"b.png,tank\nc.png,tank\nd.png,truck\n', "line 3:"),
        (b'path,label\na.png,"tank\n', "line 2:"),
        (b'path,label\n"a.png,tank\nb.png,tank\n"c.png,tank\n', "line 2:"),
        (b'path,label,note\na.png,tank,"gun\nb.png,tank,5"\n', "line 2: .*`note`"),
        (b'path,label,note\na.png,tank,"two\nlines"\n,truck\n', "line 4:.*'truck'.*`path`"),
        (b"path,label,label\na.png,tank,truck\n", "`label`"),
        (b"path,label\na,1.png,tank\n", "line 2: 3 .* 2 "),
        (b"path,label\na.png,tank\n,truck\n", "line 3:.*'truck'.*`path`"),
        ("path,label\na.png,tank\n".encode("utf-16"), "UTF-8"),
        (b"path,label\ngone.png,tank\n", r"gone\.png"),
        (b"path,label\na.png\0,tank\n", r"a\.png"),
    ],
)
def test_invalid_list_raises_error_naming_location(save_file, content, pattern):
    with pytest.raises(ChipnodeError, match=pattern):
        read_chips(list_labelled(save_file("list.csv", content)))


def test_list_chips_merges_spellings_of_one_group(save_file):
    rows = "path,group\na.png,Caf\u00e9 1\nb.png,CAFE\u0301\u00a01\nc.png,Caf\u00e9 2\n"
    assert [chip.group for chip in list_chips(save_file("list.csv", rows.encode()))] == ["Café 1", "Café 1", "Café 2"]


def test_list_chips_unescapes_labels_and_rejects_control_characters(tmp_path):
    (list_path := tmp_path / "list.csv").write_text("path,label\na.png,'=x\nb.png,'quoted\n")
    assert [chip.label for chip in list_chips(list_path)] == ["=x", "'quoted"]
    list_path.write_text('path,label\na.png,"two\nlines"\n')
    with pytest.raises(ChipnodeError, match=r"line 2.*'two\\nlines'"):
        list_chips(list_path)
