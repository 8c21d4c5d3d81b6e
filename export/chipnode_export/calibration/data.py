"""The held-out masses that a bundle stores, so that its thresholds can be set again without a refit."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from chipnode.imaging.arrays import BoolArray, IndexArray, MassArray
from chipnode.recognition.bundle import Bundle
from chipnode_export.calibration.attachments import attach_arrays, load_arrays
from chipnode_export.confidence_intervals import nest_ids
from chipnode_export.dataset import FingerprintArray, compute_fingerprints

ATTACHMENT_NAME = "held-out.npz"

MIN_UNKNOWN_GROUPS = 10
"""The minimum number of groups of unknown examples for estimating the rejection rate from them alone."""


class CalibrationSample(NamedTuple):
    """Every level's masses for a set of held-out chips."""

    evidence: MassArray
    """Each level's masses, `[levels, n, classes + 2]`."""
    labels: IndexArray
    """Each chip's class index; 0 for every unknown example."""
    groups: IndexArray
    """Each chip's group id. Chips with the same id are near duplicates."""
    tracks: IndexArray
    """Each chip's track id. Chips with the same id show one object; a chip with no track has an id of its own."""

    def get_object_ids(self) -> IndexArray:
        """Return an id for each chip's object. The untracked chips of one group and class may all show one object."""
        is_tracked = np.bincount(self.tracks)[self.tracks] > 1
        return nest_ids(nest_ids(self.groups, self.labels), np.where(is_tracked, self.tracks + 1, 0))

    def select(self, mask: BoolArray) -> Self:
        """Return the chips for which `mask` is true."""
        return type(self)(self.evidence[:, mask], self.labels[mask], self.groups[mask], self.tracks[mask])


@dataclass(frozen=True)
class CalibrationData:
    """The held-out data from which thresholds are set: masses, labels and hashes, but no pixels."""

    gates: list[float | None]
    """Each level's open-set gate, `max_other`, before error limits changed it."""
    known: CalibrationSample
    left_out_classes: CalibrationSample | None = None
    """Known chips as unknown samples: each is scored by levels that were fitted without its class."""
    unknown_examples: CalibrationSample | None = None
    """The user's unknown examples, which should be rejected."""
    training_fingerprints: FingerprintArray = field(default_factory=lambda: compute_fingerprints([]))
    """Hashes of the training chips. Empty if the bundle's version does not store them."""
    calibration_fingerprints: FingerprintArray = field(default_factory=lambda: compute_fingerprints([]))
    """Hashes of the new chips that have replaced the cross-validated ones, if any."""

    @property
    def unknown_samples(self) -> list[CalibrationSample]:
        """The samples on which `max_unknown` can be measured."""
        return [sample for sample in (self.left_out_classes, self.unknown_examples) if sample]

    @property
    def can_estimate_unknown_rate(self) -> bool:
        """Whether there are enough samples to estimate the acceptance rate of unknown samples."""
        return bool(
            self.left_out_classes
            or (self.unknown_examples and len(np.unique(self.unknown_examples.groups)) >= MIN_UNKNOWN_GROUPS)
        )

    def attach_to(self, bundle: Bundle) -> Bundle:
        """Return a copy of `bundle` with this data as its attachment `ATTACHMENT_NAME`."""
        samples = {"known": self.known, "left_out": self.left_out_classes, "examples": self.unknown_examples}
        arrays = {
            f"{name}.{field_name}": array
            for name, sample in samples.items()
            if sample
            for field_name, array in sample._asdict().items()
        }
        arrays |= {"trained_on": self.training_fingerprints, "calibrated_on": self.calibration_fingerprints}
        return attach_arrays(bundle, ATTACHMENT_NAME, {"gates": np.array(self.gates, float)} | arrays)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self | None:
        """Load the data that `attach_to` stored in `bundle`. Return `None` for a bundle from release 0.1."""
        if (arrays := load_arrays(bundle, ATTACHMENT_NAME)) is None:
            return None

        def load_sample(name: str) -> CalibrationSample:
            labels = arrays[f"{name}.labels"]
            # Release 0.2 stored no tracks.
            tracks = arrays.get(f"{name}.tracks", np.arange(len(labels)))
            return CalibrationSample(arrays[f"{name}.evidence"], labels, arrays[f"{name}.groups"], tracks)

        return cls(
            [None if np.isnan(gate) else float(gate) for gate in arrays["gates"]],
            load_sample("known"),
            load_sample("left_out") if "left_out.labels" in arrays else None,
            load_sample("examples") if "examples.labels" in arrays else None,
            arrays["trained_on"],
            arrays["calibrated_on"],
        )
