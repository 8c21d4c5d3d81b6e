"""The report's lists and images of chips that were misclassified or rejected."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from chipnode.files.datasets import ListedChip
from chipnode.recognition.decision import Decision
from chipnode_export.dataset import ChipDataset
from chipnode_export.evaluation.report.sampling import MAX_THUMBNAILS, encode_data_url, interleave_by_key


class GalleryChip(NamedTuple):
    """A chip with its decision. `cause` is what it is grouped by, besides its true class."""

    row: int
    chip: ListedChip
    decision: Decision
    cause: str


class ChipGallery:
    """A selection of a data set's chips, grouped by true class and cause.

    Args:
        dataset: The chips.
        decisions: Each chip's decision.
        get_cause: Takes a chip's true label and decision. It returns the cause, or `None` to omit the chip.
    """

    def __init__(
        self, dataset: ChipDataset, decisions: Sequence[Decision], get_cause: Callable[[str, Decision], str | None]
    ) -> None:
        entries = map(ListedChip, map(Path, dataset.names), dataset.labels, dataset.groups, strict=True)
        items = (
            GalleryChip(row, chip, decision, cause)
            for row, (chip, decision) in enumerate(zip(entries, decisions, strict=True))
            if (cause := get_cause(chip.label, decision)) is not None
        )
        self.items = sorted(items, key=lambda item: (item.decision.label is None, -item.decision.confidence))
        """Every selected chip: accepted before rejected, and then by descending confidence."""
        self.accepted_count = sum(item.decision.label is not None for item in self.items)
        self._chips = dataset.chips

    def group_by_cause(self) -> list[list[GalleryChip]]:
        """Return the chips grouped by true class and cause, the largest group first."""
        groups: dict[tuple[str, str], list[GalleryChip]] = {}
        for item in self.items:
            groups.setdefault((item.chip.label, item.cause), []).append(item)
        return sorted(groups.values(), key=len, reverse=True)

    def select_thumbnails(self) -> list[tuple[GalleryChip, str]]:
        """Return up to `MAX_THUMBNAILS` chips, each with its image as a data URL.

        The selection is round-robin over pairs of class and cause, and within each pair over groups.
        """
        by_group = interleave_by_key(
            self.items, lambda item: (item.chip.label, item.cause, item.chip.group or item.row)
        )
        selected = interleave_by_key(by_group, lambda item: (item.chip.label, item.cause))[:MAX_THUMBNAILS]
        return [(item, encode_data_url(self._chips[item.row])) for item in selected]


def get_wrong_class(label: str, decision: Decision) -> str | None:
    """Return the best class of `decision` if it is not the true `label`."""
    return None if decision.best == label else decision.best or "no class"


def get_accepted_label(label: str, decision: Decision) -> str | None:
    """Return the label of `decision`, which is an error for an unknown chip whatever its `label`."""
    return decision.label


def get_rejection_reason(label: str, decision: Decision) -> str | None:
    """Return the reason of a `decision` that gave no label, whatever the true `label`."""
    return None if decision.label is not None else decision.reason or decision.outcome
