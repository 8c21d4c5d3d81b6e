import csv
import re
import unicodedata

from hypothesis import example, given
from hypothesis import strategies as st

from chipnode.files.datasets import ListedChip, list_chips
from chipnode.recording import extraction

CHARACTERS = st.sampled_from("'\"=+-@,;|\\ 1a\xa0\u200d\u2028\x85") | st.characters(min_codepoint=32, codec="utf-8")
LABELS = st.text(CHARACTERS, min_size=1, max_size=6).map(lambda text: unicodedata.normalize("NFC", text))


@given(labels=st.lists(LABELS, min_size=1, max_size=10))
@example(labels=["small\xa0drone", "a\u200db", "=1+1", "'=1", " =1", "tank ", "' a'", "'", "-3", "'-3", r"a\xa0"])
def test_extracted_list_round_trips_labels_and_contains_no_formula(tmp_path_factory, labels):
    output_directory = tmp_path_factory.mktemp("list")
    extraction.extract_chips([], output_directory, [ListedChip(output_directory / "a.png", label) for label in labels])
    list_path = output_directory / extraction.CHIP_LIST_NAME
    assert [chip.label for chip in list_chips(list_path)] == labels
    with list_path.open(newline="", encoding="utf-8") as file:
        cells = [row["label"] for row in csv.DictReader(file)]
    assert all(re.fullmatch(r"[+-]\d+", cell) for cell in cells if cell.lstrip().startswith(tuple("=+-@")))
