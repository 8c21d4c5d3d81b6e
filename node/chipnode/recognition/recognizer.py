"""Classification of chips with a bundle's cascade."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from msgspec import UNSET

from chipnode.imaging.arrays import FloatArray, ImageArray, IndexArray, MassArray
from chipnode.recognition import cascade
from chipnode.recognition.batch import Batch, iter_batches
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.cascade import AdmissionFunction, CascadeResults, ResultCode
from chipnode.recognition.decision import FRAME_KEY, OTHER_KEY, OUTCOME_BY_CODE, UNSCORED_OUTCOME_BY_CODE, Decision
from chipnode.recognition.evidence import OTHER, with_other_mass
from chipnode.recognition.preprocessing.cleaning import ChipFormat
from chipnode.recognition.session import CPU_PROVIDER, OnnxSession
from chipnode.recognition.track_policy import Motion
from chipnode.utils.errors import ChipnodeError


class Recognizer:
    """A loaded bundle that classifies chips. Evaluation, replay and the node all use it.

    Args:
        bundle: The trained model.
        threads: The number of onnxruntime intra-op threads per level.
        provider: The name of the onnxruntime execution provider.

    Raises:
        ChipnodeError: `provider` is unavailable, or a level fails to run or outputs invalid masses.
    """

    def __init__(self, bundle: Bundle, *, threads: int = 1, provider: str = CPU_PROVIDER) -> None:
        self.bundle = bundle
        self.manifest = bundle.manifest
        self.classes = bundle.manifest.classes
        self.policy = bundle.manifest.policy
        self.chip_format = ChipFormat(self.manifest.modality, self.manifest.scale, self.manifest.bands)
        self.views = [bundle.manifest.views[level.view] for level in bundle.manifest.levels]
        """The input view of each level."""
        self._sessions = [OnnxSession(graph, threads, provider) for graph in bundle.graphs]
        self._thresholds = [
            [self.policy.get_thresholds(index + 1, fused) for fused in (False, True)]
            for index in range(len(self.views))
        ]
        track_policy = self.manifest.tracks
        self._track_evidence = track_policy.build_evidence(self.classes) if track_policy else UNSET
        self._validate_levels()

    @classmethod
    def load(cls, path: str | Path, *, threads: int = 1, provider: str = CPU_PROVIDER) -> Self:
        """Load a bundle file.

        Args:
            path: A file written by `chipnode train`.
            threads: The number of onnxruntime intra-op threads per level.
            provider: The name of the onnxruntime execution provider.

        Returns:
            A recognizer whose levels have each been run once.

        Raises:
            ChipnodeError: `path` is not a valid bundle, or its levels cannot run on `provider`.
        """
        bundle = Bundle.load(path)
        try:
            return cls(bundle, threads=threads, provider=provider)
        except ChipnodeError as error:
            raise ChipnodeError(f"cannot use {path}: {error}") from None

    def classify(self, chips: Sequence[ImageArray] | ImageArray, *, masses: bool = False) -> list[Decision]:
        """Classify chips, as in `[decision] = recognizer.classify([read_chip("chip.png")])`.

        Args:
            chips: A sequence of arrays `[h, w]` or `[h, w, 2]` of any sizes, or one stack of them.
            masses: Also set each decision's `masses` and `threshold`, which track fusion requires.

        Returns:
            One decision per chip, in input order.

        Raises:
            ChipnodeError: `chips` is a single image, or a chip has an unsupported shape, dtype or size.
        """
        decision_by_index: dict[int, Decision] = {}
        for indices, batch in iter_batches(chips):
            results = self.infer_batch(batch)
            decisions = self.build_decisions(results, Decision, range(len(batch)) if masses else ())
            decision_by_index.update(zip(indices, decisions, strict=True))
        return [decision_by_index[index] for index in range(len(decision_by_index))]

    def infer_batch(self, batch: Batch, admit: AdmissionFunction | None = None) -> CascadeResults:
        """Clean a batch and run the cascade on it.

        Args:
            batch: The chips to classify.
            admit: Selects the rows that have enough budget for each level. By default all rows are admitted.

        Returns:
            The results for every row of `batch`, including the invalid ones.
        """
        return self._run_cascade(
            len(batch), self.find_errors(batch), lambda index, rows: self.compute_masses(index, batch, rows), admit
        )

    def find_errors(self, batch: Batch) -> dict[int, ResultCode]:
        """Clean `batch`, unless that is done, and return the error code of each row that cannot be classified."""
        error_codes = batch.clean(self.chip_format)
        if self.manifest.chip_side_range and (outliers := batch.find_size_outliers(*self.manifest.chip_side_range)):
            return dict.fromkeys(outliers, ResultCode.SIZE_OUT_OF_RANGE) | error_codes
        return error_codes

    def get_view(self, index: int, batch: Batch, rows: IndexArray) -> FloatArray:
        """Return the input of the level at `index` for `rows` of `batch`."""
        return batch.get_view(self.views[index], rows)

    def compute_masses(self, index: int, batch: Batch, rows: IndexArray) -> MassArray:
        """Run the level at `index` on `rows` of `batch`."""
        return self.run_level(index, self.get_view(index, batch, rows))

    def run_level(self, index: int, view: FloatArray) -> MassArray:
        """Run the level at `index` on `view`. A row with non-finite output gets all its mass on `other`."""
        masses = self._sessions[index](view).astype(np.float64)
        if not math.isfinite(np.add.reduce(masses, None)):
            masses[~np.isfinite(masses).all(axis=1)] = np.eye(masses.shape[1])[OTHER]
        return masses

    def build_decisions[D: Decision](
        self, results: CascadeResults, decision_type: type[D], with_masses: Sequence[int] = ()
    ) -> list[D]:
        """Convert cascade results to decisions.

        Args:
            results: The output of `infer_batch`. Rows of the background class are rejected in place.
            decision_type: `Decision` or a subclass of it.
            with_masses: The rows whose decisions also get `masses` and `threshold`.

        Returns:
            One decision per row.
        """
        if self.manifest.background:
            reject_class(results, self.classes.index(self.manifest.background))
        decisions = []
        for code, index, confidence, level, fused in zip(
            results.code.tolist(),
            results.best.tolist(),
            results.confidence.tolist(),
            results.level.tolist(),
            results.fused.tolist(),
            strict=True,
        ):
            outcome, reason, detail = OUTCOME_BY_CODE[code] if level else UNSCORED_OUTCOME_BY_CODE[code]
            best = self.classes[index] if level else None
            decisions.append(
                decision_type(outcome, None if code else best, best, confidence, level, fused, reason, detail)
            )
        if with_masses:
            evidence = with_other_mass(results.masses, results.other).tolist()
            for row in with_masses:
                if (decision := decisions[row]).level:
                    decision.masses = self.to_mass_dict(evidence[row])
                    decision.threshold = self._compute_effective_threshold(
                        decision, int(results.best[row]), evidence[row][OTHER]
                    )
                    decision.track_evidence = self._track_evidence
        return decisions

    def add_motion_evidence(self, decision: Decision, motion: Motion | None) -> None:
        """Add a chip's `motion` to the `track_evidence` of its `decision`, if it has both."""
        if motion and decision.track_evidence and self.manifest.tracks:
            decision.track_evidence = self.manifest.tracks.build_evidence(self.classes, motion)

    def to_mass_dict(self, masses: Iterable[float]) -> dict[str, float]:
        """Convert one chip's mass vector to the format of `Decision.masses`."""
        return dict(zip((*self.classes, OTHER_KEY, FRAME_KEY), masses, strict=True))

    def _run_cascade(
        self,
        chip_count: int,
        error_codes: dict[int, ResultCode],
        compute_masses: Callable[[int, IndexArray], MassArray],
        admit: AdmissionFunction | None,
    ) -> CascadeResults:
        results = CascadeResults(chip_count, len(self.classes), len(self.views))
        rows = np.arange(chip_count)
        if error_codes:
            results.code[[*error_codes]] = [*error_codes.values()]
            rows = np.delete(rows, [*error_codes])
        cascade.run_cascade(self.policy, results, rows, compute_masses, admit)
        return results

    def _compute_effective_threshold(self, decision: Decision, class_index: int, other: float) -> float:
        """Return the exit test's threshold for the best class, increased if `other` exceeds the open-set threshold."""
        min_confidence, max_other = self._thresholds[decision.level - 1][decision.fused]
        min_confidence = max(min_confidence, self.policy.get_class_threshold(class_index))
        return max(min_confidence, decision.confidence / (1 - other) * (1 - max_other) if other < 1 else 1.0)

    def _validate_levels(self) -> None:
        """Run each level on probe chips, so that invalid output is detected at load time."""
        batch = Batch([make_probe_chips(2, bands=self.manifest.bands)])
        rows = np.arange(2)
        for index, level in enumerate(self.manifest.levels):
            masses = self._sessions[index](batch.get_view(self.views[index], rows))
            if masses.shape != (2, len(self.classes) + 2) or not np.allclose(masses.sum(axis=1), 1, atol=1e-3):
                raise ChipnodeError(
                    f"the level {level.name!r} does not output {len(self.classes) + 2} masses per chip "
                    "that sum to 1; train the bundle again"
                )


def reject_class(results: CascadeResults, index: int) -> None:
    """Reject as unfamiliar the rows whose best class is `index`, and move all their mass to `other`."""
    rows = (results.best == index) & (results.level > 0) & (results.code != ResultCode.BUDGET)
    results.code[rows] = ResultCode.UNFAMILIAR
    results.other[rows] = 1
    results.confidence[rows] = 0


def make_probe_chips(count: int, side: int = 128, bands: int = 1) -> ImageArray:
    """Generate deterministic chips with a bright patch on noise, for validating and timing levels.

    Args:
        count: The number of chips.
        side: Their height and width.
        bands: The number of polarisations.

    Returns:
        A uint8 stack `[count, side, side]`, with a last axis of `bands` if that exceeds 1.
    """
    chips = np.random.default_rng(0).integers(0, 64, (count, side, side), np.uint8)
    chips[:, side * 7 // 16 : side * 9 // 16, side * 3 // 8 : side * 5 // 8] += 160
    return chips if bands == 1 else np.stack([chips] * bands, axis=-1)
