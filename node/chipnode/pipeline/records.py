"""The flat record of a detection: a line of `detect --json`, and an item of a result of `chipnode.Detector`."""

from msgspec.structs import astuple

from chipnode.files.text import path_to_text
from chipnode.geometry.boxes import Box
from chipnode.geometry.location import Location
from chipnode.pipeline.pipeline import FrameDetections
from chipnode.recognition.decision import Decision


class DetectionRecord(Decision, kw_only=True, gc=False):
    """One object in one frame, with the attributes of its chip's `Decision`."""

    path: str
    """The name of the source."""
    frame: int
    """The frame's index in its source, from 0."""
    box: Box
    """The left, top, width and height, in pixels."""
    score: float
    """The detector's confidence, from 0 to 1. For a track, it is a moving average."""
    track: str | None
    """The track's id; `None` in a still image."""
    track_label: str | None
    """The track's label so far, if it has one."""
    time_s: float
    """The capture time, in seconds from the start of the source."""
    time_ns: int | None
    """The capture time in Unix nanoseconds; `None` unless the source is live."""
    model: str
    """The bundle's id."""
    sensor: str
    """The name of the source's sensor."""
    file: str | None
    """The image file; `None` in a video file or a stream."""
    zones: list[str] | None = None
    """The zones that contain the box's centre; `None` if the sensor has no zone."""
    location: Location | None = None
    """The position of the box's centre: `lat` and `lon`, or `bearing_deg` and `elevation_deg`."""
    size_m: tuple[float, float] | None = None
    """The box's width and height on the ground, in metres; `None` without a georeference."""


def build_records(result: FrameDetections, model_id: str) -> list[DetectionRecord]:
    """Return a record for each classified detection of `result`, which came from the bundle `model_id`."""
    frame = result.frame
    path = path_to_text(frame.source.name)
    file = path_to_text(frame.file) if frame.file else None
    return [
        DetectionRecord(
            *astuple(classified.decision),
            path=path,
            frame=frame.index,
            box=classified.detection.box,
            score=classified.detection.score,
            track=classified.detection.track,
            track_label=classified.track_label,
            time_s=classified.detection.time_s,
            time_ns=frame.time_ns if frame.source.is_live else None,
            model=model_id,
            sensor=frame.sensor,
            file=file,
            zones=classified.detection.zones,
            location=classified.detection.location,
            size_m=classified.detection.size_m,
        )
        for classified in result.classified
    ]
