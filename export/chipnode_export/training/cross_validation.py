"""Validating training chips, assigning them to folds, and computing the examples that a level is fitted to."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

import numpy as np

from chipnode.imaging.arrays import FloatArray, ImageArray, IndexArray
from chipnode.recognition.batch import iter_batches
from chipnode.recognition.decision import FRAME_KEY, OTHER_KEY
from chipnode.recognition.views import View
from chipnode.recognition.views.vector import VectorView
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.progress import iter_with_progress
from chipnode_export.dataset import ChipDataset, compute_fingerprints, encode_groups
from chipnode_export.levels.base import UNKNOWN_LABEL, LabelArray, TrainingExamples
from chipnode_export.levels.sampling import rank_within_key
from chipnode_export.training.augmentation import generate_augmented_views

log = logging.getLogger(__name__)


FOLD_COUNT = 5
MIN_CHIPS_PER_CLASS = 5
"""The minimum number of chips in a class: one for each fold."""
MIN_DISTINCT_CHIPS = 3
"""The minimum number of distinct chips in a class: with one held out, two remain for training."""


def assign_groups(dataset: ChipDataset) -> LabelArray:
    """Return a group id for each chip. The chips of one group share an id, and so do duplicates.

    Raises:
        ChipnodeError: A class has too few chips, or duplicates differ in label.
    """
    labels = dataset.labels
    originals = _find_original_indices(dataset.chips, labels, dataset.names)
    for label in sorted(set(labels) - {""}):
        members = [original for original in originals if labels[original] == label]
        if len(members) < MIN_CHIPS_PER_CLASS or len(set(members)) < MIN_DISTINCT_CHIPS:
            raise ChipnodeError(
                f"the class {label!r} has {len(members)} chips ({len(set(members))} distinct), and training requires "
                f"{MIN_CHIPS_PER_CLASS} ({MIN_DISTINCT_CHIPS} distinct); add chips or remove the class"
            )
    return encode_groups(dataset.groups)[originals]


def assign_folds(labels: Sequence[str], groups: LabelArray) -> LabelArray:
    """Return the fold that holds each chip out. Folds are stratified by class, and keep each group together.

    scikit-learn's `StratifiedGroupKFold` gives other folds, and lacks two guarantees. Here, the groups of rare classes
    are assigned first, so that they are spread over folds. And a class with a single group is split across folds,
    as it would otherwise be missing from the training rows of the fold that holds it out.
    """
    members: dict[str, dict[int, list[int]]] = {label: {} for label in sorted(set(labels))}
    for row, group in enumerate(groups.tolist()):
        members[labels[row]].setdefault(group, []).append(row)

    folds = np.zeros(len(labels), np.intp)
    group_folds: dict[int, int] = {}
    rng = np.random.default_rng(0)
    # A group may span classes. Assign classes with few groups first, or their groups might all be in one fold.
    for label, by_group in sorted(members.items(), key=lambda item: min(len(item[1]), FOLD_COUNT)):
        fold_sizes = np.zeros(FOLD_COUNT, np.intp)
        ordered_groups = sorted(by_group.items(), key=lambda item: (-len(item[1]), rng.random()))
        for group, rows in ordered_groups:
            folds[rows] = group_folds.setdefault(group, int(fold_sizes.argmin()))
            fold_sizes[group_folds[group]] += len(rows)
        if np.count_nonzero(fold_sizes) == 1:
            subject = f"the class {label!r} has" if label else "the unknown examples have"
            log.warning("%s one group only, so cross-validation will be optimistic", subject)
            rows = [row for part in by_group.values() for row in part]
            folds[rows] = np.arange(len(rows)) * FOLD_COUNT // len(rows)
    return folds


def _find_original_indices(chips: Sequence[ImageArray], labels: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return, for each chip, the index of the first chip with the same pixels."""
    first_indices: dict[object, int] = {}
    originals = [
        first_indices.setdefault(fingerprint, row)
        for row, fingerprint in enumerate(compute_fingerprints(chips).tolist())
    ]
    conflicting = {original for row, original in enumerate(originals) if labels[original] != labels[row]}
    duplicate_names: dict[int, list[str]] = {}
    for row, original in enumerate(originals):
        if original in conflicting:
            duplicate_names.setdefault(original, []).append(f"{names[row]} ({labels[row] or 'unknown'})")
    if duplicate_names:
        raise ChipnodeError(
            f"{sum(map(len, duplicate_names.values()))} chips are duplicates in different classes; "
            f"remove those with the wrong label: "
            f"{'; '.join(' and '.join(descriptions) for descriptions in duplicate_names.values())}"
        )
    return originals


@dataclass
class CrossValidationSplit:
    """A validated data set with each chip's class index, group id and fold. The label "" marks an unknown example."""

    dataset: ChipDataset
    classes: tuple[str, ...]
    labels: LabelArray
    groups: LabelArray
    folds: LabelArray
    _examples: dict[object, TrainingExamples] = field(default_factory=dict, init=False)

    @classmethod
    def from_dataset(cls, dataset: ChipDataset) -> Self:
        """Validate `dataset` and assign its folds.

        Raises:
            ChipnodeError: There are too few classes or chips, a class name is invalid, or duplicates differ in label.
        """
        classes = _validate_classes([label for label in dataset.labels if label])
        labels = np.array([classes.index(label) if label else UNKNOWN_LABEL for label in dataset.labels])
        groups = assign_groups(dataset)
        return cls(dataset, classes, labels, groups, assign_folds(dataset.labels, groups))

    def subsample(self, count: int) -> Self:
        """Return a split of about `count` known chips, balanced over classes, then folds, then groups."""
        rows = np.random.default_rng(0).permutation(np.flatnonzero(self.labels != UNKNOWN_LABEL))
        for keys in self.groups, self.folds, 0:
            rows = rows[rank_within_key((keys * len(self.classes) + self.labels)[rows]).argsort(kind="stable")]
        rows = np.sort(rows[: max(count, MIN_CHIPS_PER_CLASS * len(self.classes))])
        dataset = self.dataset.select_indices(rows.tolist())
        return type(self)(dataset, self.classes, self.labels[rows], self.groups[rows], self.folds[rows])

    def compute_examples(self, view: View, augmentations: Sequence[str]) -> TrainingExamples:
        """Return `view` of the chips and of their `augmentations`. The latest result is cached.

        Raises:
            ChipnodeError: A chip is unusable, or an augmentation does not support `view`.
        """
        key = view, *augmentations
        if key not in self._examples:
            self._examples.clear()
            views = compute_view(view, self.dataset.chips, self.dataset.names)
            rows = np.arange(len(self.dataset.chips))
            augmented = generate_augmented_views(
                augmentations,
                self.dataset.chips,
                view,
                views,
                self.labels,
                lambda chips: compute_view(view, chips, self.dataset.names),
            )
            if augmentations:
                rows, views = _concatenate_parts(chain([(rows, views)], augmented), views.shape[1:])
            is_original = np.arange(len(rows)) < len(self.dataset.chips)
            if isinstance(view, VectorView) and "size" in view.part_slices:
                # Augmentation scales, rotates and crops a chip, but the size feature must remain the original's.
                views[:, view.part_slices["size"]] = views[rows, view.part_slices["size"]]
            examples = TrainingExamples(
                view, views, self.labels[rows], self.groups[rows], self.folds[rows], is_original
            )
            self._examples[key] = examples
        return self._examples[key]


def _concatenate_parts(
    parts: Iterable[tuple[IndexArray, FloatArray]], view_shape: tuple[int, ...]
) -> tuple[IndexArray, FloatArray]:
    """Concatenate the rows and the views of `parts`. `np.concatenate` would hold every view twice."""
    row_parts = []

    def iter_views() -> Iterator[FloatArray]:
        for rows, views in parts:
            row_parts.append(rows)
            yield from views

    all_views = np.fromiter(iter_views(), np.dtype((np.float32, view_shape)))
    return np.concatenate(row_parts), all_views


def compute_view(view: View, chips: Sequence[ImageArray], names: Sequence[str]) -> FloatArray:
    """Compute `view` of each of `chips`, in batches.

    Raises:
        ChipnodeError: A chip is blank or not finite. The message identifies it by its entry in `names`.
    """
    views = np.empty(0, np.float32)
    for positions, batch in iter_with_progress(iter_batches(chips), "Preparing chips"):
        is_usable = batch.get_usable_mask()
        if not is_usable.all():
            raise ChipnodeError(f"{names[positions[int(is_usable.argmin())]]} is blank or not finite; remove it")
        part = batch.get_view(view, np.arange(len(batch)))
        views = views if views.size else np.empty((len(chips), *part.shape[1:]), np.float32)
        views[list(positions)] = part
    return views


def _validate_classes(labels: Sequence[str]) -> tuple[str, ...]:
    classes = tuple(sorted(set(labels)))
    if len(classes) < 2:
        raise ChipnodeError(
            f"the chips have the classes {list(classes)}, and training requires at least 2; add a class"
        )
    if reserved := {OTHER_KEY, FRAME_KEY} & {*classes}:
        raise ChipnodeError(f"the class name {min(reserved)} is reserved; rename that class")
    classes_by_casefold: dict[str, str] = {}
    for name in classes:
        if (first_name := classes_by_casefold.setdefault(name.casefold(), name)) != name:
            raise ChipnodeError(f"the classes {first_name!r} and {name!r} differ only in case; use one, or rename one")
    return classes
