"""`ChipDataset`, the container of chips for training and evaluation."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from chipnode.files.annotations import LabelledFrame
from chipnode.files.datasets import LazyChipSequence, ListedChip, read_chips
from chipnode.imaging.arrays import ImageArray, IndexArray
from chipnode.imaging.chips import amplitude
from chipnode.utils.errors import ChipnodeError

FingerprintArray = NDArray[np.uint64]


class ChipDataset:
    """Chips, each with a label, a group, a name and a track.

    Args:
        chips: The pixels. A `LazyChipSequence` stays on disk until it is indexed.
        labels: Each chip's class, converted to text. By default, "": no label.
        groups: Chips with the same group are near duplicates. By default, "": no group.
        names: Each chip's name in error messages and reports. By default, its index.
        frames: The annotated frames that the chips were cut from, if they came from boxes.
        tracks: Chips with the same track show one object. By default, "": an object of its own.

    Raises:
        ChipnodeError: `labels`, `groups`, `names` or `tracks` differs in length from `chips`.
    """

    def __init__(
        self,
        chips: Sequence[ImageArray] = (),
        labels: Iterable[object] | None = None,
        groups: Iterable[object] | None = None,
        names: Iterable[object] | None = None,
        frames: Sequence[LabelledFrame] = (),
        tracks: Iterable[object] | None = None,
    ) -> None:
        def convert_column(values: Iterable[object] | None, parameter: str, default: str = "") -> list[str]:
            column = [*map(default.format, range(len(chips)))] if values is None else [*map(str, values)]
            if len(column) != len(chips):
                raise ChipnodeError(f"{parameter} has {len(column)} values for {len(chips)} chips; pass one per chip")
            return column

        self.chips = chips
        self.labels = convert_column(labels, "labels")
        self.groups = convert_column(groups, "groups")
        self.names = convert_column(names, "names", "chip {}")
        self.frames = frames
        self.tracks = convert_column(tracks, "tracks")

    @classmethod
    def from_entries(
        cls,
        entries: Sequence[ListedChip],
        chips: Sequence[ImageArray] | None = None,
        frames: Sequence[LabelledFrame] = (),
    ) -> Self:
        """Create a data set from a chip list.

        Args:
            entries: Each chip's label, group, path and track.
            chips: The pixels. By default, the files of `entries` are read lazily.
            frames: The annotated frames that the chips were cropped from.
        """
        return cls(
            LazyChipSequence(entries) if chips is None else chips,
            [entry.label for entry in entries],
            [entry.group for entry in entries],
            [entry.path for entry in entries],
            frames,
            [entry.track for entry in entries],
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __add__(self, other: ChipDataset) -> Self:
        """Concatenate two data sets. The result loads lazily only if both do."""
        chips: Sequence[ImageArray]
        if isinstance(self.chips, LazyChipSequence) and isinstance(other.chips, LazyChipSequence):
            chips = LazyChipSequence([*self.chips.listed, *other.chips.listed])
        else:
            chips = self.load_chips() + other.load_chips()
        frames = (*self.frames, *other.frames)
        return type(self)(
            chips,
            self.labels + other.labels,
            self.groups + other.groups,
            self.names + other.names,
            frames,
            self.tracks + other.tracks,
        )

    def get_object_keys(self) -> list[str]:
        """Return each chip's track or, if it has none, its group."""
        return [track or group for track, group in zip(self.tracks, self.groups, strict=True)]

    def load_chips(self) -> list[ImageArray]:
        """Return every chip in memory. One `ChipnodeError` reports all the files that cannot be read."""
        return read_chips(self.chips.listed) if isinstance(self.chips, LazyChipSequence) else list(self.chips)

    def select_indices(self, indices: Collection[int]) -> Self:
        """Return the chips at `indices`, in that order, with all of `frames`."""
        return type(self)(
            [self.chips[index] for index in indices],
            [self.labels[index] for index in indices],
            [self.groups[index] for index in indices],
            [self.names[index] for index in indices],
            self.frames,
            [self.tracks[index] for index in indices],
        )

    def select_labels(self, labels: Collection[str]) -> Self:
        """Return the chips whose label is one of `labels`, with all of `frames`."""
        return self.select_indices([index for index, label in enumerate(self.labels) if label in labels])


EMPTY_DATASET = ChipDataset()


def compute_fingerprints(chips: Iterable[ImageArray]) -> FingerprintArray:
    """Hash each chip's pixel values. The hash does not depend on the file's name, its format or the number type."""
    digests = (
        hashlib.sha256(repr(chip.shape).encode() + amplitude(chip).astype("<f4").tobytes()).digest()[:8]
        for chip in chips
    )
    return np.frombuffer(b"".join(digests), "<u8")


def encode_groups(groups: Iterable[object]) -> IndexArray:
    """Return an integer id for each chip's group or track. A chip whose value is "" gets an id of its own."""
    ids: dict[object, int] = {}
    return np.array([ids.setdefault(str(group) or index, len(ids)) for index, group in enumerate(groups)], np.intp)
