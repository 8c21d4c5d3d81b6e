"""The state of one object in the `ObjectTable`."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType

from chipnode.geometry.location import Location
from chipnode.protocol.messages import WireBox
from chipnode.tracking.debouncing import LabelDebouncer
from chipnode.tracking.zone_presence import ZonePresence

_MIN_FEED_SPEED = 0.1
"""The lower bound on a feed's estimated seconds of capture time per second, which bounds a silent track's delay."""


class TrackedObject(Struct, gc=False):
    """The state of one object. Fields that end in `_at` are arrival times, and those that end in `time_s` are
    track times, as in `TrackEstimate.time_s`.
    """

    id: str
    debouncer: LabelDebouncer
    track: str | int
    sensors: list[str]
    """The list is replaced and never mutated, as messages share it."""
    first_time_ns: int
    first_time_s: float
    first_observed_at: float
    absence_cutoff: float
    """`SensorActivity.get_absence_cutoff` at the first observation. An object that was last observed before this time
    had left the view, so it cannot be re-identified as this one."""
    time_ns: int = 0
    time_s: float = 0.0
    last_observed_at: float = 0.0
    observation_count: int = 0
    evidence_count: int = 0
    truncated_count: int = 0
    """The number of observations on which the deadline stopped the cascade after an inconclusive level."""
    has_missed_deadline: bool = False
    stream: Any = None
    model: str | None = None
    box: WireBox | None = None
    """The box of the latest observation that had one."""
    first_box: WireBox | None = None
    moving: bool | None = None
    zone_presence: ZonePresence | None = None
    location: Location | UnsetType = UNSET
    latest_confidence: float = 0.0
    confidence: float = 0.0
    """The track's confidence when its label last matched the confirmed label."""
    indexed_sensor: str | None = None
    """The sensor under which a confirmed object is a candidate for re-identification."""
    ended: bool = False

    @property
    def duration_s(self) -> float:
        """The capture time from the first observation to the latest."""
        return self.time_s - self.first_time_s

    def extrapolate_box(self, time_ns: int) -> list[float] | None:
        """Return the box at the capture time `time_ns` if the object kept its mean velocity; `None` if it has none."""
        if not (self.box and self.first_box and self.duration_s):
            return None
        ratio = (time_ns - self.time_ns) * 1e-9 / self.duration_s
        x, y, width, height = self.box
        return [x + (x - self.first_box[0]) * ratio, y + (y - self.first_box[1]) * ratio, width, height]

    def estimate_time_s(self, now: float) -> float:
        """Extrapolate the track time to `now`. A feed that is slower than real time has advanced less than `now`."""
        elapsed_s = self.last_observed_at - self.first_observed_at
        speed = min(max(self.duration_s / elapsed_s, _MIN_FEED_SPEED), 1) if elapsed_s > 0 else 1
        return self.time_s + (now - self.last_observed_at) * speed
