"""Classification metrics, for chips and for tracks. docs/how-to/train.md defines each.

Each struct is encoded under the keys of `evaluate --json`. A fraction with a denominator of 0 is `None`.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from msgspec import Struct, field
from msgspec.structs import asdict
from numpy.typing import ArrayLike, NDArray

from chipnode.imaging.arrays import BoolArray, FloatArray, IndexArray
from chipnode.recognition.cascade import CascadeResults, ResultCode
from chipnode.recognition.decision import Decision
from chipnode.recognition.training_record import ClassMetrics
from chipnode.tracking.fusion import Observation, TrackEstimate, TrackFusion
from chipnode.utils.errors import ChipnodeError


class ClassificationMetrics(Struct, frozen=True, kw_only=True):
    """The metrics of a set of known chips or tracks, and of a set of unknown samples."""

    accuracy: float | None
    """The fraction of known chips or tracks whose best class is correct, whether accepted or not."""
    balanced_accuracy: float | None
    """`accuracy`, averaged over classes."""
    accepted: float | None
    """The coverage: the fraction of known chips or tracks that get a label."""
    precision: float | None
    """The fraction of those labels that are correct."""
    rejected: float | None
    """The fraction of unknown chips or tracks that get no label."""


class TrackMetrics(ClassificationMetrics, frozen=True):
    """The `ClassificationMetrics` of tracks of `observation_count` observations each."""

    observation_count: int = field(name="looks")
    """The number of observations in each track."""


class Prediction(Protocol):
    """A chip's decision, or a track's estimate."""

    @property
    def best(self) -> str | None: ...
    @property
    def label(self) -> str | None: ...


class PredictionOutcomes(NamedTuple):
    """The outcome for each known and each unknown chip, from which every metric is computed."""

    labels: NDArray[Any]
    is_correct: BoolArray
    """Whether the best class is the true one, accepted or not."""
    is_accepted: BoolArray
    is_unknown_accepted: BoolArray
    best: NDArray[Any]
    """Each known chip's best class, in the encoding of `labels`. It is the predicted label where `is_accepted`."""

    @classmethod
    def from_predictions(
        cls, known: Sequence[Prediction], labels: ArrayLike, unknown: Sequence[Prediction] = ()
    ) -> Self:
        """Score predictions. `labels` are the true class names of `known`."""
        true_labels = np.asarray(labels)
        is_correct = [prediction.best == label for prediction, label in zip(known, true_labels.tolist(), strict=True)]
        best = np.array([prediction.best or "" for prediction in known], np.str_)
        return cls(true_labels, np.array(is_correct, np.bool_), _find_accepted(known), _find_accepted(unknown), best)

    @classmethod
    def from_cascade_results(
        cls, known: CascadeResults, labels: IndexArray, unknown: CascadeResults | None = None
    ) -> Self:
        """Score the cascade's results. `labels` are the true class indices of `known`."""
        is_unknown_accepted = _find_accepted([]) if unknown is None else unknown.code == ResultCode.RECOGNIZED
        is_correct = (known.best == labels) & (known.level > 0)
        return cls(labels, is_correct, known.code == ResultCode.RECOGNIZED, is_unknown_accepted, known.best)

    def compute_metrics(self) -> ClassificationMetrics:
        """Return the metrics over all chips."""
        return ClassificationMetrics(
            accuracy=compute_fraction(self.is_correct),
            balanced_accuracy=compute_balanced_fraction(self.is_correct, self.labels),
            accepted=compute_fraction(self.is_accepted),
            precision=compute_fraction(self.is_correct[self.is_accepted]),
            rejected=compute_fraction(~self.is_unknown_accepted),
        )

    def compute_class_metrics(self) -> dict[str, ClassMetrics]:
        """Return the metrics of the known chips, for each class that is a true or a predicted label."""
        metrics = {}
        for label in np.union1d(self.labels, self.best[self.is_accepted]):
            in_class = self.labels == label
            is_predicted = self.is_accepted & (self.best == label)
            metrics[str(label)] = ClassMetrics(
                chip_count=int(in_class.sum()),
                accuracy=compute_fraction(self.is_correct[in_class]),
                accepted=compute_fraction(self.is_accepted[in_class]),
                precision=compute_fraction(self.is_correct[is_predicted]),
                predicted_count=int(is_predicted.sum()),
            )
        return metrics


def compute_fraction(flags: BoolArray) -> float | None:
    """Return the fraction of `flags` that are true; `None` if there are none."""
    return float(flags.mean()) if len(flags) else None


def compute_class_fractions(flags: BoolArray, labels: NDArray[Any]) -> FloatArray:
    """Return the fraction of `flags` that are true for each distinct value of `labels`, in sorted order."""
    classes = np.unique(labels, return_inverse=True)[1]
    return np.asarray(np.bincount(classes, flags) / np.bincount(classes), np.float64)


def compute_balanced_fraction(flags: BoolArray, labels: NDArray[Any]) -> float | None:
    """Return the mean of `compute_class_fractions`; `None` if `flags` is empty."""
    return float(compute_class_fractions(flags, labels).mean()) if len(flags) else None


def compute_exit_fractions(exit_levels: Sequence[int] | NDArray[Any], level_count: int) -> list[float]:
    """Return the fraction of chips that exit at each level. `exit_levels` are numbered from 1."""
    counts = np.bincount(exit_levels, minlength=level_count + 1)
    return [float(count / counts.sum()) for count in counts[1:]]


def compute_track_metrics(
    decisions: Sequence[Decision],
    labels: Sequence[str],
    groups: Sequence[Hashable],
    unknown_decisions: Sequence[Decision],
    unknown_labels: Sequence[str],
    unknown_groups: Sequence[Hashable],
    observation_count: int,
) -> TrackMetrics:
    """Measure tracks of `observation_count` observations, through the fusion that a node runs.

    The decisions must carry their masses. `sample_tracks` describes how `labels` and `groups` form tracks.

    Raises:
        ChipnodeError: `observation_count` is less than 1.
    """
    if observation_count < 1:
        raise ChipnodeError(f"--looks is {observation_count}; pass 1 or more")
    known_tracks = sample_tracks(decisions, labels, groups, observation_count)
    unknown_tracks = sample_tracks(unknown_decisions, unknown_labels, unknown_groups, observation_count)
    metrics = PredictionOutcomes.from_predictions(known_tracks, labels, unknown_tracks).compute_metrics()
    return TrackMetrics(observation_count, **asdict(metrics))


def sample_tracks(
    decisions: Sequence[Decision], labels: Sequence[str], groups: Sequence[Hashable], observation_count: int
) -> list[TrackEstimate]:
    """Return one track estimate per chip. Each track ends with its chip, after random others of its object.

    Args:
        decisions: Each chip's decision, with masses.
        labels: Each chip's true class.
        groups: Each chip's group. Chips with the same label and group are one object.
        observation_count: The track length. An object with fewer chips gives shorter tracks.
    """
    rng = np.random.default_rng(0)
    estimates = {}
    for indices in group_indices_by_object(labels, groups):
        for position, index in enumerate(indices):
            other_positions = rng.choice(len(indices) - 1, min(observation_count, len(indices)) - 1, replace=False)
            other_positions += other_positions >= position
            track = [*(decisions[indices[other_position]] for other_position in other_positions), decisions[index]]
            estimates[index] = fuse_observations(track)[-1]
    return [estimates[index] for index in range(len(decisions))]


def group_indices_by_object(labels: Sequence[str], groups: Sequence[Hashable]) -> list[list[int]]:
    """Return the chip indices of each object: those of one group, or of one label where there is no group."""
    indices: dict[Hashable, list[int]] = {}
    for index, key in enumerate(zip(labels, groups, strict=True)):
        indices.setdefault(key, []).append(index)
    return list(indices.values())


def fuse_observations(decisions: Sequence[Decision]) -> list[TrackEstimate]:
    """Return the track estimate after each of one sensor's observations of one object, with no time between them."""
    return TrackFusion().update([Observation("object", "sensor", decision) for decision in decisions], now=0.0)


def _find_accepted(predictions: Sequence[Prediction]) -> BoolArray:
    return np.array([prediction.label is not None for prediction in predictions], np.bool_)
