"""The `Level` interface: fit to training examples, and write the fitted model as ONNX nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from msgspec import Meta, Struct, structs
from numpy.typing import NDArray

from chipnode.imaging.arrays import BoolArray, FloatArray
from chipnode.recognition.views import View
from chipnode.utils.progress import iter_with_progress
from chipnode_export.onnx_graph import GraphBuilder, run_nodes

LabelArray = NDArray[np.intp]
"""Each chip's class index, from 0, or `UNKNOWN_LABEL`. Every class occurs."""

PositiveFloat = Annotated[float, Meta(gt=0)]
PositiveInt = Annotated[int, Meta(ge=1)]

UNKNOWN_LABEL = -1
"""The label of an example that should be rejected."""

GATED_SCORE = -1e6
"""The open-set score of a chip that a fixed gate rejects. It is below any threshold."""

_MAX_CLASS_GROUPS = 5
"""With more classes than this, several are left out at a time, which bounds the number of refits."""


class LevelScores(NamedTuple):
    """A level's output before calibration."""

    class_scores: FloatArray
    """Class scores `[n, classes]`, on any scale: higher is more likely."""
    open_set_scores: FloatArray | None = None
    """Open-set scores `[n]`: higher is more similar to the training chips. `None` if the level has none."""

    def select(self, mask: BoolArray) -> LevelScores:
        """Return the scores of the chips for which `mask` is true."""
        return LevelScores(
            self.class_scores[mask], None if self.open_set_scores is None else self.open_set_scores[mask]
        )


@dataclass(frozen=True)
class TrainingExamples:
    """A level's training data: one row per chip, followed by one per augmented chip."""

    view: View
    """The kind of view, with its settings, that produced `views`."""
    views: FloatArray
    labels: LabelArray
    groups: LabelArray
    folds: LabelArray
    """The cross-validation fold that holds each row out. An augmented chip is in its original's fold."""
    is_original: BoolArray
    """Whether each row is an original chip, and not an augmentation."""

    @property
    def class_count(self) -> int:
        return int(self.labels.max()) + 1

    def __getitem__(self, mask: BoolArray) -> Self:
        """Return the examples for which `mask` is true, with the remaining classes reindexed from 0."""
        labels = self.labels[mask]
        class_indices = np.searchsorted(np.unique(labels[labels != UNKNOWN_LABEL]), labels)
        labels = np.where(labels == UNKNOWN_LABEL, UNKNOWN_LABEL, class_indices)
        return type(self)(
            self.view, self.views[mask], labels, self.groups[mask], self.folds[mask], self.is_original[mask]
        )

    def select_known(self) -> Self:
        """Return the examples whose label is not `UNKNOWN_LABEL`."""
        return self[self.labels != UNKNOWN_LABEL]


class Level(Struct, dict=True, eq=False):
    """The base class of a cascade level. A subclass's fields are its settings in a recipe.

    It must implement `fit` and `write_nodes`. Scores come from running the written graph, so training measures exactly
    what a node computes. Overriding `score_held_out` only speeds up cross-validation.
    """

    outputs_masses: ClassVar[bool] = False
    """Whether the level's class scores are already masses, `[n, classes + 2]`, and so are not calibrated."""

    @property
    def max_other(self) -> float | None:
        """With `outputs_masses`, the maximum mass on `other` of an accepted chip; `None` with no open-set score."""
        return None

    @property
    def choices(self) -> dict[str, str]:
        """Descriptions of the choices that `fit` made, by subject, for `inspect` to show."""
        return {}

    def select_augmentations(self, requested: Sequence[str] | None) -> Sequence[str]:
        """Return the augmentations to train with. `requested` is the recipe's list, or `None` if it has none."""
        return requested or ()

    def create_trial(self) -> Self:
        """Return the unfitted level with which a recipe's options are compared."""
        return self

    def copy_fitted(self) -> Self:
        """Return a shallow copy with the fitted attributes, which `copy.copy` of a `Struct` would drop."""
        level = structs.replace(self)
        vars(level).update(vars(self))
        return level

    def fit(self, examples: TrainingExamples) -> Self:
        """Fit the level to `examples`, and return `self`."""
        raise NotImplementedError

    def write_nodes(self, graph: GraphBuilder, view: str) -> tuple[str, str | None]:
        """Add the fitted level's nodes to `graph`, with the tensor `view` as input.

        Returns:
            The names of the class scores, `[n, classes]`, and of the open-set score, `[n, 1]` or `None`.
        """
        raise NotImplementedError

    def compute_scores(self, views: FloatArray) -> LevelScores:
        """Run the level's graph on `views`, and return the uncalibrated scores."""
        return run_scoring_nodes(self.write_nodes, views)

    def score_held_out(self, examples: TrainingExamples, left_out: BoolArray) -> LevelScores:
        """Score held-out chips with a fit to the other rows.

        Args:
            examples: The examples that the level was fitted to. What it learned without their labels may be reused.
            left_out: The mask of the rows to hold out.

        Returns:
            The scores of the original chips in `left_out`, for the classes that remain.
        """
        return (
            structs.replace(self)
            .fit(examples[~left_out])
            .compute_scores(examples.views[left_out & examples.is_original])
        )

    def cross_validate(self, examples: TrainingExamples) -> LevelScores:
        """Return the scores of each original chip of `examples`, from a fit without its fold."""
        folds = np.unique(examples.folds)
        parts = [
            self.score_held_out(examples, examples.folds == fold)
            for fold in iter_with_progress(folds, "Cross-validating")
        ]
        return merge_scores(parts, examples.folds[examples.is_original])

    def score_left_out_classes(self, examples: TrainingExamples) -> LevelScores | None:
        """Score each known chip of `examples` with a fit without its class, to simulate unknown samples.

        Returns:
            Scores in which a left-out class has −∞, or no mass. `None` with two classes, as one would remain.
        """
        if examples.class_count < 3:
            return None
        is_known = examples.labels != UNKNOWN_LABEL
        parts = []
        groups = np.arange(examples.class_count) % _MAX_CLASS_GROUPS
        for group in iter_with_progress(np.unique(groups), "Leaving classes out"):
            scores = self.score_held_out(examples, is_known & (groups[examples.labels] == group))
            is_remaining = np.append(groups != group, [True] * 2) if self.outputs_masses else groups != group
            class_scores = np.full(
                (len(scores.class_scores), len(is_remaining)), 0.0 if self.outputs_masses else -np.inf
            )
            class_scores[:, is_remaining] = scores.class_scores
            parts.append(LevelScores(class_scores, scores.open_set_scores))
        return merge_scores(parts, groups[examples.labels[is_known & examples.is_original]])


def run_scoring_nodes(write: Callable[[GraphBuilder, str], tuple[str, str | None]], inputs: FloatArray) -> LevelScores:
    """Return the scores of `inputs` under the nodes of `write`, a function like `Level.write_nodes`."""
    has_open_set_score = False

    def write_concatenated_scores(graph: GraphBuilder, source: str) -> str:
        nonlocal has_open_set_score
        class_scores, open_set_scores = write(graph, source)
        has_open_set_score = open_set_scores is not None
        return (
            class_scores if open_set_scores is None else graph.add_node("Concat", class_scores, open_set_scores, axis=1)
        )

    columns = run_nodes(write_concatenated_scores, inputs).astype(np.float64)
    return LevelScores(columns[:, :-1], columns[:, -1]) if has_open_set_score else LevelScores(columns)


def merge_scores(parts: Sequence[LevelScores], part_indices: LabelArray) -> LevelScores:
    """Concatenate the scores of `parts`, and restore row order. `part_indices` gives each row's part."""
    order = part_indices.argsort(kind="stable").argsort()
    open_set_scores = [part.open_set_scores for part in parts if part.open_set_scores is not None]
    class_scores = np.concatenate([part.class_scores for part in parts])[order]
    return LevelScores(class_scores, np.concatenate(open_set_scores)[order] if open_set_scores else None)
