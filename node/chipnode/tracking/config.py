"""The tracker's parameters, which a bundle stores."""

from typing import Annotated, Self

from msgspec import Meta, Struct

from chipnode.utils.errors import ChipnodeError

type _Positive = Annotated[float, Meta(gt=0)]
type _NonNegative = Annotated[float, Meta(ge=0)]


class TrackerConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The parameters of `Tracker` and `KeyframeTracker`. Lengths are in box sizes, so they suit objects of any size.

    Raises:
        ChipnodeError: The thresholds are not in ascending order between 0 and 1.
    """

    candidate_threshold: float = 0.15
    """The minimum score of a detection that continues a track."""
    moving_threshold: float = 0.4
    """The minimum score of a detection that starts a track, and the mean score that confirms a moving track."""
    stationary_threshold: float | None = 0.5
    """The mean score that confirms a stationary track. With `None`, stationary tracks are never reported."""
    hysteresis: Annotated[float, Meta(ge=0, le=1)] = 0.1
    """The fraction of `moving_threshold − candidate_threshold` by which a confirmed track's thresholds are lowered."""
    located_hysteresis: Annotated[float, Meta(ge=0, le=1)] = 1.0
    """Replaces `hysteresis` while template matching locates the track, which is evidence beside the detector's."""

    confirmation_s: _NonNegative = 0.13
    """The minimum time from a track's first detection to its confirmation. It also needs at least two detections."""
    coast_s: _NonNegative = 0.2
    """For how long after its last detection a track that the detector has missed is reported at its predicted box."""
    located_coast_s: _NonNegative = 0.6
    """Replaces `coast_s` while template matching locates the track."""
    lost_timeout_s: _Positive = 2.0
    """The time without a detection after which a track ends. At low frame rates it is extended to two frames."""
    score_time_constant_s: _Positive = 0.3
    """The time constant of the moving average of a track's score."""
    size_time_constant_s: _Positive = 0.1
    """The time constant of the moving average of a track's width and height."""

    position_noise: _Positive = 0.06
    """The standard deviation of a detection's centre, in box sizes."""
    size_noise: _Positive = 0.3
    """The standard deviation of the logarithm of a detection's width or height."""
    initial_speed: _Positive = 1.5
    """The standard deviation of a new track's velocity, in box sizes a second."""
    acceleration_noise: _Positive = 0.15
    """The standard deviation of a stationary object's change in velocity over 1 s, in box sizes a second."""
    maneuver_noise: _NonNegative = 0.3
    """What a moving object adds to `acceleration_noise`, as a fraction of its speed."""
    max_association_cost: _Positive = 5.0
    """The negative log-likelihood above which a detection starts a new track instead of continuing one."""

    keyframe_interval_s: _NonNegative = 0.13
    """The time between key frames while boxes are extrapolated. With 0, every frame is a key frame."""
    template_interval_s: _NonNegative = 0.27
    """The time between key frames while template matching locates every reported track, or none is reported."""

    @classmethod
    def from_score_threshold(cls, score_threshold: float) -> Self:
        """Derive the three thresholds from a detector's best threshold for single frames, `score_threshold`.

        A stationary track needs a higher score, because most persistent false detections are parts of the background.
        """
        return cls(
            candidate_threshold=0.45 * score_threshold,
            moving_threshold=score_threshold,
            stationary_threshold=min(1.3 * score_threshold, (1 + score_threshold) / 2),
        )

    def __post_init__(self) -> None:
        stationary = 1 if self.stationary_threshold is None else self.stationary_threshold
        if not 0 <= self.candidate_threshold <= self.moving_threshold <= stationary <= 1:
            raise ChipnodeError(
                f"candidate_threshold={self.candidate_threshold}, moving_threshold={self.moving_threshold} and "
                f"stationary_threshold={self.stationary_threshold} must be in ascending order, from 0 to 1"
            )
