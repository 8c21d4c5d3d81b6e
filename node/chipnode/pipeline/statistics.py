"""The counts of each stage of `detect`, by sensor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from chipnode.detection.detector import CandidateCounts
from chipnode.sources.base import FrameSource

FORMAT_OFFLINE_REASON = "format"
"""The offline reason of a sensor whose frames have another band count or scale than the bundle takes."""


@dataclass
class SensorStatistics:
    """One sensor's totals since the start. The main thread writes them, and any thread may read them."""

    frame_count: int = 0
    rejected_frame_count: int = 0
    """The number of frames that were not in the bundle's format."""
    is_rejected: bool = False
    """Whether the latest frame was one of those."""
    candidates: CandidateCounts = field(default_factory=CandidateCounts)
    detection_count: int = 0
    sent_chip_count: int = 0
    unsent_chip_count: int = 0
    """The number of chips that were dropped because no node was ready for them."""
    snapshot_count: int = 0


def get_offline_reasons(sources: Iterable[FrameSource], statistics: Mapping[str, SensorStatistics]) -> dict[str, str]:
    """Return the reason for each sensor that is offline: its source's, or else `FORMAT_OFFLINE_REASON`."""
    reasons = {sensor: FORMAT_OFFLINE_REASON for sensor, totals in {**statistics}.items() if totals.is_rejected}
    for source in sources:
        reasons |= source.get_offline_reasons()
    return reasons
