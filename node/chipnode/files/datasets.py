"""Chip data sets (DATA): a directory with a subdirectory per class, or a CSV list with `path`, `label` and `group`."""

import logging
from collections import Counter
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from chipnode.files.annotations import is_box_list
from chipnode.files.csv_table import CsvTable
from chipnode.files.directories import is_split_name, walk_files
from chipnode.files.formats.bands import BandNumbers
from chipnode.files.images import is_chip_file, read_chip
from chipnode.files.text import normalize_label, path_to_text
from chipnode.files.video import is_video_file
from chipnode.imaging.arrays import ImageArray
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.progress import iter_with_progress

log = logging.getLogger(__name__)

_MAX_LISTED_ERRORS = 3
"""The maximum number of unreadable files that an error lists. It only counts the rest."""


class ListedChip(NamedTuple):
    """A chip's file, with the label and group from its list or directory. Both are empty if unspecified."""

    path: Path
    label: str = ""
    group: str = ""
    """Chips of one group, such as the frames of one clip, are near duplicates."""
    track: str = ""
    """The identity of the object, for a chip that was cropped from a video."""
    modality: str = ""
    """The `modality` cell of a chip list, in lower case."""
    bands: BandNumbers = ()
    """The bands to read from the file."""

    def read_pixels(self) -> ImageArray:
        """Decode the chip, as `read_chip` does."""
        return read_chip(self.path, bands=self.bands, allow_multiband=False)


def list_chips(data: str | Path, bands: BandNumbers = ()) -> list[ListedChip]:
    """List every chip of a data set, labelled or not, without decoding it.

    Args:
        data: A directory of class directories, a CSV list, or one image file.
        bands: The bands to read from each file.

    Raises:
        ChipnodeError: `data` is missing or malformed, is a video or a box list, or contains no chips.
    """
    data = Path(data)
    if not data.exists():
        raise ChipnodeError(f"{data} does not exist; pass a directory of class directories, or a CSV list")
    if is_video_file(data):
        raise ChipnodeError(f"{data} is a video, not a chip data set; run `chipnode detect` on it")
    if is_box_list(data):
        raise ChipnodeError(
            f"{data} contains frames with boxes, not chips; pass it to `train` or `evaluate`, "
            "or run `chipnode detect` on the frames"
        )
    if data.is_dir():
        listed_chips = [ListedChip(path, _get_directory_label(path, data)) for path in list_images(data)]
    elif is_chip_file(data):
        listed_chips = [ListedChip(data)]
    else:
        listed_chips = [
            ListedChip(row.path, row.label, row.group, modality=row.cells.get("modality", "").lower())
            for row in CsvTable(data).iter_rows("group")
        ]
    if not listed_chips and data.is_dir() and any(map(is_video_file, walk_files(data))):
        raise ChipnodeError(f"{data} contains videos but no chips; run `chipnode detect` on the videos")
    if not listed_chips:
        raise ChipnodeError(f"{data} contains no chips; pass a directory of class directories, or a CSV list")
    return [chip._replace(bands=bands) for chip in listed_chips] if bands else listed_chips


def list_images(directory: Path, excluded_paths: Container[Path] = ()) -> list[Path]:
    """Return every image file under `directory`, and log a warning that counts the others not in `excluded_paths`.

    Raises:
        ChipnodeError: A directory cannot be listed.
    """
    images = []
    skipped_by_suffix = Counter[str]()
    for path in walk_files(directory):
        if path in excluded_paths:
            continue
        if is_chip_file(path):
            images.append(path)
        else:
            skipped_by_suffix[path_to_text(path.suffix.lower()) or "with no suffix"] += 1
    if skipped_by_suffix:
        summary = ", ".join(f"{count} {suffix}" for suffix, count in skipped_by_suffix.most_common(5))
        log.warning(
            "skipping %d files in %s that are not supported images (%s)", skipped_by_suffix.total(), directory, summary
        )
    return images


def list_labelled(data: str | Path, bands: BandNumbers = ()) -> list[ListedChip]:
    """List the labelled chips of a data set, and log a warning that counts the unlabelled ones.

    Args:
        data: A directory of class directories, or a CSV list.
        bands: The bands to read from each file.

    Raises:
        ChipnodeError: `list_chips` rejects `data`, no chip has a label, or every label is a split name such as `train`.
    """
    listed_chips = list_chips(data, bands)
    labelled = [chip for chip in listed_chips if chip.label]
    if not labelled:
        raise ChipnodeError(
            f"no chip in {data} has a label; put each class in a subdirectory, or fill in a `label` column"
        )
    if all(map(is_split_name, {chip.label for chip in labelled})):
        raise ChipnodeError(
            f"{data} contains splits, not classes; pass one of them, such as {Path(data, labelled[-1].label)}"
        )
    if len(labelled) < len(listed_chips):
        log.warning("skipping %d chips of %s that have no label", len(listed_chips) - len(labelled), data)
    return labelled


def read_chips(listed: Sequence[ListedChip]) -> list[ImageArray]:
    """Decode the chips `listed`, as `list_chips` or `list_labelled` returns them.

    Returns:
        One array per chip, as from `read_chip`, in the same order.

    Raises:
        ChipnodeError: Some files are unreadable. The message lists the first three and counts the rest.
    """
    chips = []
    errors = []
    for entry in iter_with_progress(listed, "Reading chips"):
        try:
            chips.append(entry.read_pixels())
        except ChipnodeError as error:
            errors.append(str(error))
    if errors:
        remainder = f"; and {len(errors) - _MAX_LISTED_ERRORS} more files" if len(errors) > _MAX_LISTED_ERRORS else ""
        raise ChipnodeError(f"{'; '.join(errors[:_MAX_LISTED_ERRORS])}{remainder}; repair or remove these files")
    return chips


class LazyChipSequence(Sequence[ImageArray]):
    """A sequence that decodes a chip of `listed` on each access, so that its memory use stays constant."""

    def __init__(self, listed: Sequence[ListedChip]) -> None:
        self.listed = listed

    def __len__(self) -> int:
        return len(self.listed)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return LazyChipSequence(self.listed[index])
        return self.listed[index].read_pixels()


def _get_directory_label(path: Path, data: Path) -> str:
    return normalize_label(path_to_text("".join(path.parent.relative_to(data).parts[:1])), data)
