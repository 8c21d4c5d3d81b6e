"""The decision on one chip, and the mapping from result codes to outcomes and reasons."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from chipnode.recognition.cascade import ResultCode
from chipnode.recognition.track_policy import TrackEvidence

Outcome = Literal["recognized", "cannot_recognize", "late", "invalid"]
OUTCOMES: tuple[Outcome, ...] = ("recognized", "cannot_recognize", "late", "invalid")
Reason = Literal[
    "unfamiliar", "ambiguous", "conflict", "budget", "overload", "malformed", "unsupported", "too_large", "internal"
]


class Decision(Struct, gc=False):
    """The classification of one chip: its label, or the reason for rejection."""

    outcome: Outcome
    """`recognized`, `cannot_recognize`, `late` or `invalid`."""
    label: str | None = None
    """The class if the chip is recognized, or else `None`."""
    best: str | None = None
    """The highest-scoring class, even if the chip is rejected; `None` if no level ran."""
    confidence: float = 0.0
    """The margin between the two leading classes, reduced for an unfamiliar chip. It is from 0 to 1."""
    level: int = 0
    """The deepest level that ran, from 1; 0 if none ran."""
    fused: bool = False
    """Whether the last exit test was on the fused masses of several levels."""
    reason: str | None = None
    """Why the chip has no label, such as `unfamiliar`, `ambiguous` or `budget`."""
    detail: str | None = None
    """For an invalid or oversized chip, a description of the problem."""
    masses: dict[str, float] | None = None
    """The mass of each class by name, followed by those of `<other>` and `<frame>`."""
    threshold: float | None = None
    """The confidence that the chip had to exceed. It is sent with `masses`, for track fusion to use."""
    track_evidence: TrackEvidence | UnsetType = UNSET
    """Sent with `masses` if the bundle has track thresholds."""


OTHER_KEY = "<other>"
FRAME_KEY = "<frame>"

OutcomeTable = dict[int, tuple[Outcome, str | None, str | None]]
"""A decision's outcome, reason and detail, by `ResultCode`."""

OUTCOME_BY_CODE: OutcomeTable = {
    ResultCode.RECOGNIZED: ("recognized", None, None),
    ResultCode.UNFAMILIAR: ("cannot_recognize", "unfamiliar", None),
    ResultCode.AMBIGUOUS: ("cannot_recognize", "ambiguous", None),
    ResultCode.CONFLICT: ("cannot_recognize", "conflict", None),
    ResultCode.BUDGET: ("cannot_recognize", "budget", None),
}
UNSCORED_OUTCOME_BY_CODE: OutcomeTable = {
    ResultCode.UNFAMILIAR: ("cannot_recognize", "unfamiliar", None),
    ResultCode.SIZE_OUT_OF_RANGE: (
        "cannot_recognize",
        "unfamiliar",
        "its size is far from that of the training chips; for a whole scene, use `chipnode detect`",
    ),
    ResultCode.BUDGET: ("late", "budget", None),
    ResultCode.NOT_FINITE: ("invalid", "malformed", "some pixels are NaN, infinite or too large for float32"),
    ResultCode.DECIBELS: ("invalid", "unsupported", "its values are negative, as decibels are; train with --scale db"),
    ResultCode.ONE_BAND: ("invalid", "unsupported", "it has one band, and the training chips have two"),
    ResultCode.TWO_BANDS: (
        "invalid",
        "unsupported",
        "it has two bands, and the training chips have one; give one polarisation, or I and Q as complex numbers",
    ),
}
"""The outcome, reason and detail for each `ResultCode`, for a chip on which no level ran."""
