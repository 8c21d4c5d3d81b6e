"""The held-out tracks that a bundle stores if it was trained or calibrated on video."""

from typing import NamedTuple, Self

from chipnode.imaging.arrays import BoolArray, FloatArray, IndexArray, MassArray
from chipnode.recognition.bundle import Bundle
from chipnode_export.calibration.attachments import attach_arrays, load_arrays
from chipnode_export.calibration.data import CalibrationSample

ATTACHMENT_NAME = "held-out-tracks.npz"


class HeldOutTracks(NamedTuple):
    """The observations of the tracker's tracks, each scored by models that were not fitted to its group."""

    evidence: MassArray
    """Each level's masses, `[levels, n, classes + 2]`."""
    labels: IndexArray
    groups: IndexArray
    objects: IndexArray
    """The id of the annotated object, which may have several tracks."""
    tracks: IndexArray
    """The id of the tracker's track. The observations of each are in order of time."""
    times_s: FloatArray
    motion_masses: FloatArray
    """`[n, classes]`: the `masses` of each observation's `TrackEvidence`, or zeros if it has none."""
    is_excluded: BoolArray
    """`[n, classes]`: the classes that each observation's motion excludes."""
    left_out_evidence: MassArray | None = None
    """`evidence` from levels that were fitted without the observation's class."""

    def get_sample(self, evidence: MassArray) -> CalibrationSample:
        """Return the observations as a sample of chips, with `evidence` as their masses."""
        return CalibrationSample(evidence, self.labels, self.groups, self.objects)

    def attach_to(self, bundle: Bundle) -> Bundle:
        """Return a copy of `bundle` with these tracks as its attachment `ATTACHMENT_NAME`."""
        return attach_arrays(bundle, ATTACHMENT_NAME, self._asdict())

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self | None:
        """Load the tracks that `attach_to` stored in `bundle`, or return `None` if it has none."""
        arrays = load_arrays(bundle, ATTACHMENT_NAME)
        return None if arrays is None else cls(**arrays)
