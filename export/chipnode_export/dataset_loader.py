"""Loading a `ChipDataset` from the paths of DATA and `--unknown`."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from chipnode.files.annotations import is_box_list, read_boxes
from chipnode.files.annotations.splits import Split
from chipnode.files.csv_table import CsvTable
from chipnode.files.datasets import ListedChip, list_chips, list_labelled
from chipnode.files.formats.bands import BandNumbers
from chipnode.recognition.bundle import Modality
from chipnode.utils.errors import ChipnodeError
from chipnode_export.dataset import ChipDataset
from chipnode_export.frame_loader import crop_labelled_chips

log = logging.getLogger(__name__)

DataPaths = str | Path | Iterable[str | Path]
"""One path, or several."""


def to_path_list(paths: DataPaths) -> list[Path]:
    """Convert one path or several to a list of `Path`."""
    return [Path(paths)] if isinstance(paths, str | Path) else [*map(Path, paths)]


def load_known_dataset(
    sources: Sequence[Path], modality: Modality, split: Split = "test", bands: BandNumbers = ()
) -> ChipDataset:
    """Load the labelled chips of `sources`.

    Args:
        sources: Class directories, chip lists or box lists.
        modality: The sensor type, which determines how boxes are cropped.
        split: The split to load, of a box data set that defines its own.
        bands: The bands to read from each file.

    Raises:
        ChipnodeError: A source cannot be read.
    """
    dataset = _load_sources(
        _drop_empty_lists(sources) or sources, list_labelled, modality, split, bands, allow_preselected_from=1
    )
    if sources and not (dataset or dataset.frames):
        raise ChipnodeError(f"{sources[0]} lists no {modality} chips; pass a --recipe or a bundle of its `modality`")
    return dataset


def load_unknown_dataset(
    sources: Sequence[Path],
    modality: Modality,
    classes: Collection[str],
    split: Split = "test",
    bands: BandNumbers = (),
) -> ChipDataset:
    """Load chips that should be rejected. They need no labels; a label in `classes` is logged as a warning.

    `load_known_dataset` describes the other arguments and the errors.
    """
    dataset = _load_sources(_drop_empty_lists(sources), list_chips, modality, split, bands, allow_preselected_from=0)
    if sources and not dataset:
        log.warning("--unknown lists no chips")
    if known_labels := sorted({*dataset.labels} & {*classes}):
        log.warning("--unknown has chips labelled %r, a class of the bundle; they count as unknown", known_labels[0])
    return dataset


def load_test_datasets(
    sources: Sequence[Path],
    unknown_sources: Sequence[Path],
    modality: Modality,
    classes: Collection[str],
    bands: BandNumbers = (),
) -> tuple[ChipDataset, ChipDataset]:
    """Load `bands` of the chips on which to test a bundle of `modality` and `classes`.

    Returns:
        The known and the unknown chips. A box whose label is not in `classes` counts as unknown.

    Raises:
        ChipnodeError: A source cannot be read, or a box's label differs from a class only in letter case.
    """
    known_dataset = load_known_dataset(sources, modality, bands=bands)
    unknown = load_unknown_dataset(unknown_sources, modality, classes, bands=bands)
    if not known_dataset.frames:
        return known_dataset, unknown
    other_boxes = known_dataset.select_labels({*known_dataset.labels} - {*classes})
    classes_by_casefold = {name.casefold(): name for name in classes}
    for label in other_boxes.labels:
        if name := classes_by_casefold.get(label.casefold()):
            raise ChipnodeError(f"the label {label!r} differs only in case from the class {name!r}; correct it")
    return known_dataset.select_labels(classes), unknown + other_boxes


def drop_rare_box_classes(dataset: ChipDataset, min_count: int) -> ChipDataset:
    """Return `dataset` without the box classes that have fewer than `min_count` chips, unless all have."""
    counts = Counter(dataset.labels)
    rare_labels = {box.label for frame in dataset.frames for box in frame.boxes if counts[box.label] < min_count}
    if not rare_labels or rare_labels >= counts.keys():
        return dataset
    log.warning(
        "with fewer than %d boxes, these classes are detected but not classified: %s",
        min_count,
        ", ".join(sorted(rare_labels)),
    )
    return dataset.select_labels(counts.keys() - rare_labels)


def _drop_empty_lists(sources: Sequence[Path]) -> list[Path]:
    """Drop each CSV list that has only a header. `review` writes both its lists, even if one is empty."""
    empty_lists = [
        path for path in sources if path.suffix == ".csv" and path.is_file() and not any(CsvTable(path).iter_rows())
    ]
    return [path for path in sources if path not in empty_lists]


def _load_sources(
    sources: Sequence[Path],
    list_entries: Callable[[Path, BandNumbers], list[ListedChip]],
    modality: Modality,
    split: Split,
    bands: BandNumbers,
    allow_preselected_from: int,
) -> ChipDataset:
    """Concatenate `sources`. A box list's chips are cropped from its frames; `list_entries` lists all others.

    The sources from the index `allow_preselected_from` may hold only the selected `bands`, as recorded chips do.
    """
    dataset = ChipDataset.from_entries([])
    for index, source in enumerate(sources):
        if is_box_list(source):
            frames = [frame._replace(bands=bands) for frame in read_boxes(source, split)]
            dataset += ChipDataset.from_entries(*crop_labelled_chips(frames, modality), frames)
        else:
            entries = _select_modality(list_entries(source, bands), modality, source)
            if index >= allow_preselected_from and entries and _has_selected_bands_only(entries[0]):
                log.warning(
                    "the chips of %s lack band %d, so they are read whole, as that selection", source, max(bands)
                )
                entries = [entry._replace(bands=()) for entry in entries]
            dataset += ChipDataset.from_entries(entries)
    return dataset


def _has_selected_bands_only(entry: ListedChip) -> bool:
    """Return `True` if the file lacks a band of `entry.bands`, but has exactly that many bands."""
    if max(entry.bands, default=0) <= len(entry.bands):
        return False
    try:
        band_count: int = np.atleast_3d(entry._replace(bands=()).read_pixels()).shape[2]
    except ChipnodeError:
        return False
    return band_count == len(entry.bands)


def _select_modality(entries: list[ListedChip], modality: Modality, source: Path) -> list[ListedChip]:
    """Drop the `entries` that state another modality, as a list from a node with several bundles has."""
    other_modalities = {*get_args(Modality)} - {modality}
    selected = [entry for entry in entries if entry.modality not in other_modalities]
    if skipped_count := len(entries) - len(selected):
        log.warning("skipping %d chips of %s whose `modality` is not %s", skipped_count, source, modality)
    return selected
