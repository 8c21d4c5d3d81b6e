"""Measuring a bundle on labelled chips, through the same cascade that a node runs."""

import copy
import logging
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field
from msgspec.structs import asdict

from chipnode.imaging.arrays import BoolArray, FloatArray, ImageArray, IndexArray, MassArray
from chipnode.recognition.batch import MAX_BATCH_CHIPS, Batch, iter_batches
from chipnode.recognition.cascade import CascadeResults, ExitPolicy, ExitThresholds, replay_cascade
from chipnode.recognition.decision import Decision
from chipnode.recognition.evidence import CLASSES
from chipnode.recognition.recognizer import Recognizer
from chipnode.recognition.training_record import ClassMetrics
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.progress import iter_with_progress
from chipnode_export.calibration.data import CalibrationData
from chipnode_export.dataset import EMPTY_DATASET, ChipDataset, FingerprintArray, compute_fingerprints
from chipnode_export.detection.scoring import DetectionMetrics
from chipnode_export.metrics import (
    ClassificationMetrics,
    PredictionOutcomes,
    TrackMetrics,
    compute_exit_fractions,
    compute_track_metrics,
)

log = logging.getLogger(__name__)


class ChipMetrics(ClassificationMetrics, frozen=True, kw_only=True):
    """A bundle's metrics on single chips, including those of `ClassificationMetrics`."""

    chip_count: int = field(name="chips")
    """The number of chips of known classes."""
    unknown_chip_count: int = field(name="unknown_chips")
    """The number of chips that should be rejected."""
    seen_chip_count: int | None = field(name="trained_on")
    """The number of chips that the bundle was trained or calibrated on; `None` if it does not record them."""
    exit_fractions: list[float] = field(name="exits")
    """For each level, the fraction of known chips that exit there."""
    level_accuracies: list[float] = field(name="alone")
    """Each level's accuracy when it classifies every known chip by itself."""
    by_class: dict[str, ClassMetrics]
    """The metrics of each class, by name."""


class EvaluationResult(Struct, frozen=True):
    """The metrics of one bundle on one data set. A part that was not measured is `None`."""

    chips: ChipMetrics | None = None
    """The metrics of classifying single chips."""
    tracks: TrackMetrics | None = None
    """The metrics of tracks, if `looks` was passed."""
    detection: DetectionMetrics | None = None
    """The metrics of detection and tracking, if the data has boxes."""

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics under the keys of `evaluate --json`."""
        tracks = {"tracks": msgspec.to_builtins(self.tracks)} if self.tracks else {}
        return {**msgspec.to_builtins(self.chips or {}), **msgspec.to_builtins(self.detection or {}), **tracks}


@dataclass
class Predictions:
    """The results of every level on a set of chips, regardless of early exits."""

    decisions: list[Decision]
    """The decisions that a node would publish for the chips."""
    evidence: MassArray
    """Each level's masses, `[levels, n, classes + 2]`, with zeros for a chip that is blank or not finite."""
    level_times_s: FloatArray
    """Each level's processor time. A view counts towards the first level that takes it."""
    fingerprints: FingerprintArray


@dataclass
class Evaluation:
    """A bundle's decisions on chips of known classes, and on unknown samples."""

    recognizer: Recognizer
    dataset: ChipDataset
    unknown_dataset: ChipDataset
    known: Predictions
    unknown: Predictions

    def compute_level_accuracies(self) -> list[float]:
        """Return each level's accuracy when it classifies every known chip by itself."""
        class_masses = self.known.evidence[..., CLASSES]
        is_correct = (
            np.array(self.recognizer.classes)[class_masses.argmax(axis=2)] == self.dataset.labels
        ) & class_masses.any(axis=2)
        return [float(level_row.mean()) for level_row in is_correct]

    def get_outcomes(self) -> PredictionOutcomes:
        """Return whether each chip is correct and accepted."""
        return PredictionOutcomes.from_predictions(self.known.decisions, self.dataset.labels, self.unknown.decisions)

    def find_seen_chips(self) -> BoolArray | None:
        """Return whether the bundle was trained or calibrated on each chip, known chips first.

        The result is `None` if the bundle has no fingerprints that can tell.
        """
        if (held_out := CalibrationData.from_bundle(self.recognizer.bundle)) is None:
            return None
        fingerprints = np.append(self.known.fingerprints, self.unknown.fingerprints)
        is_seen = np.isin(fingerprints, np.append(held_out.training_fingerprints, held_out.calibration_fingerprints))
        return is_seen if held_out.training_fingerprints.size or is_seen.any() else None

    def compute_metrics(self) -> ChipMetrics:
        """Return the metrics of the known and the unknown chips."""
        outcomes = self.get_outcomes()
        is_seen = self.find_seen_chips()
        exit_levels = [decision.level for decision in self.known.decisions]
        return ChipMetrics(
            **asdict(outcomes.compute_metrics()),
            chip_count=len(self.dataset),
            unknown_chip_count=len(self.unknown_dataset),
            seen_chip_count=None if is_seen is None else int(is_seen.sum()),
            exit_fractions=compute_exit_fractions(exit_levels, len(self.recognizer.views)),
            level_accuracies=self.compute_level_accuracies(),
            by_class=outcomes.compute_class_metrics(),
        )

    def compute_track_metrics(self, observation_count: int) -> TrackMetrics:
        """Measure tracks of `observation_count` observations. `evaluate_chips` must have been given `masses=True`."""
        return compute_track_metrics(
            *(self.known.decisions, self.dataset.labels, self.dataset.get_object_keys()),
            *(self.unknown.decisions, self.unknown_dataset.labels, self.unknown_dataset.get_object_keys()),
            observation_count,
        )


def evaluate_chips(
    recognizer: Recognizer,
    dataset: ChipDataset,
    unknown: ChipDataset = EMPTY_DATASET,
    *,
    masses: bool = False,
    other_classes: Collection[str] = (),
) -> Evaluation:
    """Run every level of a bundle on every chip.

    Args:
        recognizer: The bundle to run.
        dataset: Labelled chips of the bundle's classes.
        unknown: Chips that should be rejected.
        masses: Whether the decisions carry their masses, which track metrics need.
        other_classes: Further labels that `dataset` may have. The bundle can only misclassify their chips.

    Raises:
        ChipnodeError: A label is in neither the bundle's classes nor `other_classes`.
    """
    if invalid_labels := sorted({*dataset.labels} - {*recognizer.classes, *other_classes}):
        raise ChipnodeError(
            f"the bundle has no class {invalid_labels[0]!r}, only {', '.join(recognizer.classes)}; "
            "correct the label, or pass chips of other classes with --unknown"
        )
    known_predictions = _predict_chips(recognizer, dataset.chips, "Evaluating known chips", masses)
    unknown_predictions = _predict_chips(recognizer, unknown.chips, "Evaluating unknown chips", masses)
    return Evaluation(recognizer, dataset, unknown, known_predictions, unknown_predictions)


def _predict_chips(recognizer: Recognizer, chips: Sequence[ImageArray], title: str, masses: bool) -> Predictions:
    """Run every level on every chip. `chips` is read once, a batch at a time, so it may stay on disk."""
    level_count = len(recognizer.views)
    evidence = np.zeros((level_count, len(chips), len(recognizer.classes) + 2), np.float32)
    level_times_s = np.zeros(level_count)
    fingerprints = np.zeros(len(chips), np.uint64)
    decisions: dict[int, Decision] = {}
    for start in iter_with_progress(range(0, len(chips), MAX_BATCH_CHIPS), title):
        chunk = list(chips[start : start + MAX_BATCH_CHIPS])
        fingerprints[start : start + len(chunk)] = compute_fingerprints(chunk)
        for positions, batch in iter_batches(chunk):
            rows = [start + position for position in positions]
            full_results = _run_every_level(recognizer, batch, level_times_s)
            evidence[:, rows] = full_results.evidence
            results = replay_cascade(recognizer.policy, full_results.evidence)
            # A chip on which no level ran keeps the error code from preprocessing.
            results.code = np.where(results.level, results.code, full_results.code)
            batch_decisions = recognizer.build_decisions(results, Decision, range(len(batch) if masses else 0))
            decisions.update(zip(rows, batch_decisions, strict=True))
    if causes := Counter(decision.detail for decision in decisions.values() if decision.outcome == "invalid"):
        log.warning("%d of %d chips are invalid: %s", causes.total(), len(chips), causes.most_common(1)[0][0])
    return Predictions([decisions[row] for row in range(len(chips))], evidence, level_times_s, fingerprints)


def _run_every_level(recognizer: Recognizer, batch: Batch, level_times_s: FloatArray) -> CascadeResults:
    """Run the cascade on `batch` with no early exits. Add each level's processor time to `level_times_s`."""
    start_times = []

    def record_start_time(index: int, rows: IndexArray) -> IndexArray:
        start_times.append(time.thread_time())
        return rows

    exhaustive_recognizer = copy.copy(recognizer)
    exhaustive_recognizer.policy = ExitPolicy((ExitThresholds(),) * len(recognizer.views))
    results = exhaustive_recognizer.infer_batch(batch, record_start_time)
    level_times_s[: len(start_times)] += np.diff([*start_times, time.thread_time()])
    return results
