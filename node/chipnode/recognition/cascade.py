"""The early-exit cascade: levels run in order of cost, and a chip exits at the first test that it passes."""

from collections.abc import Callable
from enum import IntEnum
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, field

from chipnode.imaging.arrays import FloatArray, IndexArray, MassArray
from chipnode.recognition.evidence import CLASSES, OTHER, compute_margin, discount_masses, fuse_masses

UnitInterval = Annotated[float, Meta(ge=0, le=1)]

HIGH_CONFLICT = 0.5
"""A chip that fails a fused test with more Dempster conflict than this gets the reason `conflict`."""


class ExitThresholds(Struct, frozen=True):
    """One level's early-exit thresholds. `None` disables a test."""

    alone: UnitInterval | None = None
    """The confidence that this level's own masses must exceed."""
    fused: UnitInterval | None = None
    """The confidence that the fused masses of this and all earlier levels must exceed."""
    max_other: UnitInterval | None = None
    """The open-set threshold: a chip with more mass than this on `other` fails both tests."""


class ExitPolicy(Struct, frozen=True, omit_defaults=True, dict=True):
    """A bundle's early-exit thresholds, with one entry in `exits` per level."""

    exits: tuple[ExitThresholds, ...]
    mu: UnitInterval = field(default_factory=lambda: 1.0)  # A factory keeps the default in the encoded manifest.
    """The discount factor in fusion: each level's masses are weighted by `mu` relative to the next level's."""
    class_thresholds: tuple[UnitInterval, ...] = ()
    """For each class, the confidence that a chip with that best class must also exceed in every test. May be empty."""

    @cached_property
    def class_threshold_array(self) -> FloatArray | None:
        """`class_thresholds` as an array; `None` if it is empty."""
        return np.array(self.class_thresholds) if self.class_thresholds else None

    @property
    def can_accept(self) -> bool:
        """Whether any exit test can pass. A confidence is at most 1, and must exceed its threshold."""
        return min(self.class_thresholds, default=0) < 1 and any(
            limit is not None and limit < 1 for level in self.exits for limit in (level.alone, level.fused)
        )

    def get_class_threshold(self, class_index: int) -> float:
        """Return the threshold that every test applies to the class at `class_index`; 0 if there is none."""
        return self.class_thresholds[class_index] if self.class_thresholds else 0.0

    def get_thresholds(self, level: int, fused: bool) -> tuple[float, float]:
        """Return the thresholds of one exit test.

        Args:
            level: The level number, from 1.
            fused: Select the fused test instead of the level's own.

        Returns:
            The confidence to exceed, and the `max_other` of the deepest level up to `level` that sets one. Each is 1 if
            it is unset.
        """
        thresholds = self.exits[level - 1]
        confidence = thresholds.fused if fused else thresholds.alone
        other_limits = [earlier.max_other for earlier in self.exits[:level] if earlier.max_other is not None]
        return 1.0 if confidence is None else confidence, other_limits[-1] if other_limits else 1.0


class ResultCode(IntEnum):
    """The reason that a chip exited the cascade, or could not enter it."""

    RECOGNIZED = 0
    UNFAMILIAR = 1
    AMBIGUOUS = 2
    CONFLICT = 3
    BUDGET = 4
    NOT_FINITE = 5
    DECIBELS = 6
    ONE_BAND = 7
    TWO_BANDS = 8
    SIZE_OUT_OF_RANGE = 9


class CascadeResults:
    """The cascade's results for a batch, as one array per field.

    Args:
        chip_count: The number of chips in the batch.
        class_count: The number of classes in the bundle.
        level_count: The number of levels in the bundle.
    """

    def __init__(self, chip_count: int, class_count: int, level_count: int) -> None:
        self.code = np.zeros(chip_count, np.intp)
        self.best = np.zeros(chip_count, np.intp)
        """The index of each chip's class with the largest mass. It is undefined where `level` is 0."""
        self.confidence = np.zeros(chip_count)
        self.level = np.zeros(chip_count, np.intp)
        """The number of the deepest level that ran, from 1, or 0 if none ran."""
        self.fused = np.zeros(chip_count, np.bool_)
        self.other = np.zeros(chip_count)
        """The mass on `other` at the deepest level that has an open-set threshold."""
        self.unfamiliar = np.zeros(chip_count, np.bool_)
        self.masses = np.zeros((chip_count, class_count + 2))
        """The masses of the last test: one level's, or a fusion's."""
        self.evidence = np.zeros((level_count, chip_count, class_count + 2))
        """Each level's own masses; zeros where it did not run."""

    def get_selector(self, rows: IndexArray) -> IndexArray | slice:
        """Return an index that selects `rows`: a slice for the whole batch, which is several times faster."""
        return slice(None) if len(rows) == len(self.code) else rows


AdmissionFunction = Callable[[int, IndexArray], IndexArray]
"""Admission control: maps a level's index and the undecided rows to the rows with enough budget for that level."""


def run_cascade(
    policy: ExitPolicy,
    results: CascadeResults,
    rows: IndexArray,
    compute_masses: Callable[[int, IndexArray], MassArray],
    admit: AdmissionFunction | None = None,
) -> None:
    """Run the levels in order until every row has exited.

    Args:
        policy: The exit thresholds.
        results: The output, which is updated in place.
        rows: The ascending indices of the rows to classify.
        compute_masses: Runs one level, given its index and the rows that are still undecided.
        admit: Selects the rows that may enter each level. The others get `ResultCode.BUDGET`.
    """
    for index, thresholds in enumerate(policy.exits):
        if admit and rows.size:
            requested_rows = rows
            rows = admit(index, rows)
            if len(rows) < len(requested_rows):
                results.code[requested_rows] = ResultCode.BUDGET
        if not rows.size:
            return
        masses = compute_masses(index, rows)
        selector = results.get_selector(rows)
        results.evidence[index, selector] = masses
        results.level[selector] = index + 1
        if thresholds.max_other is not None:
            results.other[selector] = other = masses[:, OTHER]
            results.unfamiliar[selector] = other > thresholds.max_other
        rows = _apply_exit_test(results, rows, masses, thresholds.alone, policy.class_threshold_array)
        if thresholds.fused is not None and rows.size:
            weights = policy.mu ** np.arange(index, -1, -1.0)
            masses, conflict = fuse_masses(discount_masses(results.evidence[: index + 1, rows], weights[:, None]))
            rows = _apply_exit_test(results, rows, masses, thresholds.fused, policy.class_threshold_array, conflict)


def replay_cascade(policy: ExitPolicy, evidence: MassArray) -> CascadeResults:
    """Apply `policy` to precomputed masses.

    Args:
        policy: The exit thresholds.
        evidence: Every level's masses, `[levels, n, classes + 2]`.

    Returns:
        The cascade's results. A row whose first level's masses are all zero gets `ResultCode.UNFAMILIAR`.
    """
    level_count, chip_count, mass_count = evidence.shape
    results = CascadeResults(chip_count, mass_count - 2, level_count)
    rows = np.flatnonzero(evidence[0].any(axis=1))
    results.code[:] = ResultCode.UNFAMILIAR
    run_cascade(policy, results, rows, lambda index, rows: evidence[index, rows].astype(np.float64))
    return results


def _apply_exit_test(
    results: CascadeResults,
    rows: IndexArray,
    masses: MassArray,
    threshold: float | None,
    class_thresholds: FloatArray | None,
    conflict: FloatArray | None = None,
) -> IndexArray:
    """Test `masses` against both thresholds, record the outcome in `results`, and return the undecided rows."""
    selector = results.get_selector(rows)
    class_margin = compute_margin(masses)
    known_mass = 1.0 - results.other[selector]
    results.confidence[selector] = confidence = class_margin * known_mass
    results.masses[selector] = masses
    results.best[selector] = best = masses[:, CLASSES].argmax(1)
    results.fused[selector] = conflict is not None
    results.code[selector] = int(ResultCode.RECOGNIZED)

    is_unfamiliar = results.unfamiliar[selector]
    is_rejected = is_unfamiliar | (confidence <= (1.0 if threshold is None else threshold))
    if class_thresholds is not None:
        is_rejected |= confidence <= class_thresholds[best]
    undecided_rows = rows[is_rejected]
    if undecided_rows.size:
        results.code[undecided_rows] = int(ResultCode.AMBIGUOUS)
        if conflict is not None:
            results.code[rows[is_rejected & (conflict > HIGH_CONFLICT)]] = int(ResultCode.CONFLICT)
        # Confidence is `class_margin * known_mass`, and the smaller factor determines the reason.
        results.code[rows[is_unfamiliar | is_rejected & (known_mass < class_margin)]] = int(ResultCode.UNFAMILIAR)
    return undecided_rows
