"""The messages to a node about one sensor: its chips, snapshots, ended tracks and status."""

import itertools
import secrets
from collections.abc import Iterable, Sequence

from msgspec import Struct

from chipnode.detection.detector import Detection
from chipnode.files.text import path_to_text
from chipnode.geometry.boxes import Box
from chipnode.pipeline.pipeline import FrameDetections
from chipnode.pipeline.schedule import ChipSchedule
from chipnode.pipeline.snapshots import MAX_SNAPSHOTS_PER_FRAME, SnapshotEncoder
from chipnode.pipeline.statistics import SensorStatistics
from chipnode.protocol.validation import MAX_ENDED_TRACKS
from chipnode.recognition.bundle import Modality
from chipnode.sources.base import Frame
from chipnode.tracking.zone_presence import ZonePresence
from chipnode.transport.publisher import Publisher

_STILL_BUDGET_MS = 60_000
"""The latency budget for a still image's chips. They arrive in one burst, and are not urgent."""
_MIN_GAP_S = 0.5
"""A longer time between two frames is a gap, if it is also over twice the previous interval."""
_EXIT_TIMEOUT_S = 4.0
"""A track whose last box was at the frame's edge ends after this long without a box. Its object has left, but weak
detections of other things can keep the track alive in the tracker."""
_EDGE_MARGIN_PX = 2
_SECOND_SNAPSHOT_AGE_S = 0.35
"""The track age of the second snapshot: just before a node confirms a label, and with more of an entering object."""
_SNAPSHOT_AGE_FACTOR = 10
"""Each later snapshot is taken at this multiple of the previous one's track age, so an hour's track has six."""
_MAX_SNAPSHOTS_PER_VIDEO_FRAME = 16
"""Further snapshots wait for the next frames, so that encoding does not stall a camera."""


class _TrackState(Struct, gc=False):
    """What has been sent for one track."""

    schedule: ChipSchedule
    box: Box = (0, 0, 0, 0)
    time_s: float = 0.0
    """The capture time of `box`, the latest one."""
    has_moved: bool = False
    zones: Sequence[str] = ()
    """The zones of the latest chip."""
    presence: ZonePresence | None = None
    next_snapshot_age_s: float = 0.0


class SensorFeed:
    """The sender of one sensor's messages.

    Args:
        publisher: The connection to the node.
        sensor: The sensor's name.
        modality: The `modality` of its chips.
        statistics: The sensor's totals, which this object updates and reports.
        zone_names: The names of the sensor's zones.

    Attributes:
        offline_reason: The reason in the latest status, or `None` if the sensor was working.
    """

    def __init__(
        self,
        publisher: Publisher,
        sensor: str,
        modality: Modality,
        statistics: SensorStatistics,
        zone_names: Sequence[str],
    ) -> None:
        self.offline_reason: str | None = None
        self._publisher = publisher
        self._sensor = sensor
        self._modality = modality
        self._statistics = statistics
        self._zone_names = zone_names
        self._tracks: dict[str, _TrackState] = {}
        self._has_frame = False
        self._previous_time_s = 0.0
        self._previous_interval_s = 0.0
        self._is_connected = True
        """`False` from a dropped status or snapshot until the next status. Snapshots are then not encoded."""

    def send_video_frame(self, result: FrameDetections) -> None:
        """End the tracks that ended at the frame of `result`, and send the chips and snapshots that are due."""
        self._has_frame = True
        self._report_gap(result.frame)
        if result.ended_tracks:
            self._end_tracks([track for track in result.ended_tracks if self._tracks.pop(track, None)])
        due_snapshots = []
        for detection in result.detections:
            track = detection.track or ""
            if (state := self._tracks.get(track)) is None:
                state = _TrackState(ChipSchedule(detection.time_s))
                self._tracks[track] = state
            state.box = detection.box
            state.time_s = result.frame.time_s
            # With `alerts --moving-only`, this chip starts the object, which then needs a current snapshot.
            starts_moving = bool(detection.is_moving) and not state.has_moved
            if starts_moving:
                state.has_moved = True
                state.next_snapshot_age_s = 0.0
            enters_zone = detection.zones is not None and _update_zones(state, detection.zones, detection.time_s)
            if state.schedule.poll(detection) or starts_moving or enters_zone:
                state.zones = detection.zones or ()
                self._send_chip(result.frame, detection, track)
            if detection.time_s - state.schedule.started_at_s >= state.next_snapshot_age_s:
                due_snapshots.append((track, detection))
        if len(self._tracks) > len(result.detections):
            self._end_exited_tracks(result.frame)
        if due_snapshots and self._is_connected:
            self._send_track_snapshots(result.frame, due_snapshots)

    def send_still(self, result: FrameDetections) -> None:
        """Send each detection of `result` as a track of one chip, with its snapshot, and end that track."""
        prefix = secrets.token_hex(6)
        objects = [(f"{prefix}-{number}", detection) for number, detection in enumerate(result.detections, start=1)]
        for track, detection in objects:
            self._send_chip(result.frame, detection, track)
        if objects and self._is_connected:
            self._send_snapshots(result.frame, objects[:MAX_SNAPSHOTS_PER_FRAME])
        self._end_tracks(track for track, _ in objects)

    def report_status(self, offline_reason: str | None, model_id: str) -> None:
        """Send a heartbeat with `offline_reason`, the drop count and the bundle's id. A reason ends every track."""
        self.offline_reason = offline_reason
        is_sent = self._publisher.report_status(
            self._sensor,
            offline_reason=offline_reason,
            dropped_count=self._statistics.candidates.over_limit,
            model=model_id,
            zones=self._zone_names,
        )
        if offline_reason:
            # The node has the reason first, so it lets these objects continue once the sensor is back.
            self._end_tracks(self._tracks)
            self._tracks.clear()
        # A blocking publisher also skips a heartbeat under backpressure.
        self._is_connected = is_sent or not self._publisher.is_lossy
        if not self._is_connected:
            # The next node may be a new process, without the snapshots that this one received.
            for state in self._tracks.values():
                state.next_snapshot_age_s = 0.0

    def report_startup(self) -> None:
        """Report an interruption until a camera's first frame, so that a previous run's objects are not yet absent."""
        if not self._has_frame:
            self._publisher.report_interruption(self._sensor)

    def finish(self) -> None:
        """Report that the sensor's job has ended normally, which ends its tracks."""
        self._publisher.finish(self._sensor)

    def _report_gap(self, frame: Frame) -> None:
        """Report an interruption if a camera's `frame` follows a gap, in which the tracker may have lost objects."""
        interval_s = frame.time_s - self._previous_time_s
        is_gap = interval_s > max(_MIN_GAP_S, 2 * self._previous_interval_s)
        if is_gap and self._tracks and frame.source.is_live:
            self._publisher.report_interruption(self._sensor)
        self._previous_time_s = frame.time_s
        self._previous_interval_s = interval_s

    def _end_exited_tracks(self, frame: Frame) -> None:
        tracks = [
            track
            for track, state in self._tracks.items()
            if frame.time_s - state.time_s > _EXIT_TIMEOUT_S and _is_at_edge(state.box, frame)
        ]
        for track in tracks:
            del self._tracks[track]
        self._end_tracks(tracks)

    def _send_chip(self, frame: Frame, detection: Detection, track: str) -> None:
        self._publisher.send(
            detection.chip,
            sensor=self._sensor,
            time_ns=frame.time_ns,
            modality=self._modality,
            track=track,
            box=detection.box,
            moving=detection.is_moving,
            motion=detection.motion,
            zones=detection.zones,
            location=detection.location,
            budget_ms=None if frame.source.fps else _STILL_BUDGET_MS,
            meta={"path": path_to_text(frame.file or frame.source.name), "frame": frame.index},
        )
        unsent_count = self._publisher.unsent_counts[self._sensor]
        was_sent = unsent_count == self._statistics.unsent_chip_count
        self._statistics.sent_chip_count += was_sent
        self._statistics.unsent_chip_count = unsent_count

    def _send_track_snapshots(self, frame: Frame, due_snapshots: list[tuple[str, Detection]]) -> None:
        due_snapshots.sort(key=lambda pair: self._tracks[pair[0]].next_snapshot_age_s)
        del due_snapshots[_MAX_SNAPSHOTS_PER_VIDEO_FRAME:]
        sent_count = self._send_snapshots(frame, due_snapshots)
        for track, detection in due_snapshots[:sent_count]:
            state = self._tracks[track]
            age_s = detection.time_s - state.schedule.started_at_s
            is_early = age_s < _SECOND_SNAPSHOT_AGE_S
            state.next_snapshot_age_s = _SECOND_SNAPSHOT_AGE_S if is_early else age_s * _SNAPSHOT_AGE_FACTOR

    def _send_snapshots(self, frame: Frame, objects: Sequence[tuple[str, Detection]]) -> int:
        """Send a snapshot for each track and detection in `objects`, until one fails. Return the number sent."""
        encoder = SnapshotEncoder(frame.pixels, len(objects))
        for index, (track, detection) in enumerate(objects):
            if not self._publisher.send_snapshot(encoder.encode(detection.box), track, self._sensor):
                self._is_connected = False
                return index
            self._statistics.snapshot_count += 1
        return len(objects)

    def _end_tracks(self, tracks: Iterable[str]) -> None:
        # The publisher retains a limited number of unsent ids, and a scene may have more objects.
        for batch in itertools.batched(tracks, MAX_ENDED_TRACKS, strict=False):
            self._publisher.end_tracks(batch, self._sensor)


def _update_zones(state: _TrackState, zones: list[str], time_s: float) -> bool:
    """Record a track's `zones`. Return `True` if its latest chip lacked one, so that a brief visit is not missed."""
    state.presence = state.presence or ZonePresence()
    if state.presence.update(zones, time_s) and zones:
        # With `alerts --zone`, this chip starts the object, which then needs a current snapshot.
        state.next_snapshot_age_s = 0.0
    return any(name not in state.zones for name in zones)


def _is_at_edge(box: Box, frame: Frame) -> bool:
    x, y, width, height = box
    frame_height, frame_width = frame.pixels.shape[:2]
    return min(x, y, frame_width - x - width, frame_height - y - height) <= _EDGE_MARGIN_PX
