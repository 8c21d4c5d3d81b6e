"""A typed view of a manifest's `training`, which `inspect` prints. A field that 0.1.0 did not write has a default."""

from typing import Self

import msgspec
from msgspec import Struct, field
from msgspec.structs import force_setattr

from chipnode.recognition.bundle import Manifest
from chipnode.utils.errors import ChipnodeError


class ClassMetrics(Struct, frozen=True):
    """The metrics of one class, as a true label and as a predicted label."""

    chip_count: int = field(name="chips")
    """The number of chips whose true label is the class."""
    accuracy: float | None
    """The fraction of those chips whose best class is correct, whether accepted or not."""
    accepted: float | None
    """The fraction of those chips that get any label."""
    precision: float | None
    """The fraction of the `predicted_count` chips whose true label is the class."""
    predicted_count: int | None = None
    """The number of known chips that get the class as their label. Release 0.2.0 did not store it."""

    def __post_init__(self) -> None:
        if self.predicted_count is None:
            # Release 0.2.0 stored another quantity as `precision`: the accuracy on the class's accepted chips.
            force_setattr(self, "precision", None)


class DetectorSummary(Struct, frozen=True, omit_defaults=True):
    """The origin of a bundle's detector."""

    box_count: int | None = field(name="boxes", default=None)
    """The number of boxes on which it was trained."""
    held_out_f1: float | None = field(name="found_f1", default=None)
    step_count: int | None = field(name="steps", default=None)
    imported_from: str | None = None
    """The id of the bundle that it was copied from, or the kind of file."""


class StoredMetrics(Struct, frozen=True, kw_only=True):
    """The held-out metrics of chips or of tracks, which docs/how-to/train.md defines."""

    accuracy: float | None = None
    accepted: float | None = None
    precision: float | None = None
    rejected: float | None = None


class StoredTrackMetrics(StoredMetrics, frozen=True, kw_only=True):
    """The held-out metrics of tracks of `observation_count` observations."""

    observation_count: int = field(name="looks")


class StoredChipMetrics(StoredMetrics, frozen=True, kw_only=True):
    """The metrics of the chips on which the thresholds were selected."""

    exit_fractions: list[float] = field(name="exits")
    chip_count: int = field(name="chips", default=0)
    group_count: int = field(name="groups", default=0)
    effective_size: float | None = None
    is_recalibrated: bool = field(name="fresh", default=False)
    by_class: dict[str, ClassMetrics] = {}
    tracks: StoredTrackMetrics | None = None


class AlternativeLimits(StoredMetrics, frozen=True, kw_only=True):
    """The held-out metrics that `calibrate` would give with `options`."""

    options: str


class StoredLimits(Struct, frozen=True):
    """The error limits, and the name of the one that bounds the coverage."""

    max_wrong: float
    max_unknown: float
    accept: float
    binding_limit: str | None = field(name="bound")


class StoredRecipe(Struct, frozen=True):
    """The keys of the recipe that a summary shows."""

    name: str | None = None
    policy: str | None = None
    accept: float | None = None


class TrainingRecord(Struct, frozen=True, kw_only=True):
    """How a bundle was trained, and its held-out metrics."""

    recipe: StoredRecipe = StoredRecipe()
    choices: dict[str, str] = {}
    chip_counts: list[int] = field(name="chips", default_factory=list)
    """The number of training chips of each class."""
    unknown_chip_count: int = field(name="unknown_chips", default=0)
    detector: DetectorSummary | None = None
    limits: StoredLimits | None = None
    metrics: StoredChipMetrics | None = field(name="cross_validation", default=None)
    other_limits: list[AlternativeLimits] = []
    notes: list[str] = []

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Convert `manifest.training`, ignoring unknown keys.

        Raises:
            ChipnodeError: A value has the wrong type.
        """
        try:
            return msgspec.convert(manifest.training, cls)
        except msgspec.ValidationError as error:
            raise ChipnodeError(f"cannot read `training` in the bundle's manifest ({error}); train it again") from None
