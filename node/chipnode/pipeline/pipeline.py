"""The one detection loop: detect and track in each frame, classify in batches, and write the results to sinks."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from chipnode.detection.detector import Detection, SourceDetector
from chipnode.detection.frames import FrameFormatError
from chipnode.detection.storage import LoadedDetector
from chipnode.geometry.zones import GeometrySettings, SensorGeometry
from chipnode.imaging.windowed import WindowReadError
from chipnode.pipeline.classifier import ClassifiedDetection, DetectionClassifier
from chipnode.pipeline.locating import locate_detections, log_zones_outside_frame, project_geometry
from chipnode.pipeline.statistics import SensorStatistics
from chipnode.recognition.batch import MAX_BATCH_CHIPS, MAX_BATCH_PIXELS
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.recognizer import Recognizer
from chipnode.sources.base import Frame, FrameSource

_MAX_PENDING_CHIPS = 4 * MAX_BATCH_CHIPS
_MAX_PENDING_PIXELS = 4 * MAX_BATCH_PIXELS
"""The limits on the frames that await classification. They exceed a batch's, as few of a track's chips are due."""


@dataclass
class FrameDetections:
    """A frame and its detections."""

    frame: Frame
    detections: list[Detection]
    classified: list[ClassifiedDetection] = field(default_factory=list)
    """The same detections with their labels, if the pipeline classifies them."""
    ended_tracks: Sequence[str] = ()
    """The sensor's tracks that ended at this frame."""
    geometry: SensorGeometry = field(default_factory=SensorGeometry)
    """The zones and ignored regions that applied to the frame, in its pixels."""


class DetectionSink:
    """The base class of a consumer of detections, such as a node, a printer or a result file."""

    needs_labels = False
    """Whether `write_frame` reads `FrameDetections.classified`."""

    def write_frame(self, result: FrameDetections) -> None:
        """Consume one frame's detections. It is called for a frame without detections too."""

    def set_bundle(self, bundle: Bundle) -> None:
        """Record that `bundle` has been reloaded, and produces the results from now on."""

    def tick(self, now: float) -> None:
        """Do periodic work. It is called after every frame, and a few times a second while no frame arrives."""

    def close(self) -> None:
        """Finish the output, after the last frame."""


@dataclass(frozen=True, kw_only=True)
class PipelineOptions:
    """The options of one run of the pipeline."""

    geometry: GeometrySettings = field(default_factory=GeometrySettings)
    """The sensors' zones, ignored regions and poses."""
    min_score: float | None = None
    """The lowest score to report in a still image. The default is the bundle's threshold."""
    classify: bool = True
    recognized_only: bool = False
    """Drop the detections without a label. It implies `classify`."""
    batched: bool = False
    """Delay frames until their chips fill a batch, which classifies them several times as fast."""
    repeatable_track_ids: bool = False
    """Derive track ids from the source's path and sensor, so that every run on a file has the same output."""
    on_rejected: Callable[[Frame, FrameFormatError], None] | None = None
    """Called for a frame that is corrupt or not in the bundle's format, which is skipped. By default, it is raised."""


class _SensorState(NamedTuple):
    source: FrameSource
    detector: SourceDetector
    classifier: DetectionClassifier
    geometry: SensorGeometry


class DetectionPipeline:
    """The state of one run: a tracker and a classifier for each sensor, and the frames that await classification.

    Attributes:
        statistics: The totals of each sensor.
    """

    def __init__(self, recognizer: Recognizer, detector: LoadedDetector, options: PipelineOptions) -> None:
        self.statistics = defaultdict[str, SensorStatistics](SensorStatistics)
        self._recognizer = recognizer
        self._detector = detector
        self._options = options
        self._sensors: dict[str, _SensorState] = {}
        self._pending: list[FrameDetections] = []
        self._pending_chip_count = 0

    def process(self, frames: Iterable[Frame | None]) -> Iterator[FrameDetections | None]:
        """Yield the detections of each frame in order, and `None` for each `None` or rejected frame in `frames`."""
        for frame in frames:
            if frame and self._pending and self._pending[0].frame.sensor != frame.sensor:
                yield from self._flush_pending()
            if not (frame and self._detect_frame(frame)):
                yield None
            elif self._should_flush():
                yield from self._flush_pending()
            # Free a large scene before the next is read.
            del frame
        yield from self._flush_pending()

    def replace_model(self, recognizer: Recognizer, detector: LoadedDetector) -> None:
        """Use another bundle's `recognizer` and `detector` from the next frame. Tracks continue, and are relabelled."""
        self._recognizer = recognizer
        self._detector = detector
        for sensor, state in self._sensors.items():
            state.detector.replace_detector(detector, recognizer.manifest)
            self._sensors[sensor] = state._replace(classifier=DetectionClassifier(recognizer))

    def _detect_frame(self, frame: Frame) -> bool:
        """Add the frame's detections to the pending batch. Return `False` if the frame was rejected."""
        state = self._sensors.get(frame.sensor) or self._add_sensor(frame)
        detector = state.detector
        totals = self.statistics[frame.sensor]
        try:
            geometry = project_geometry(state.geometry, frame)
            detector.ignored_regions = geometry.ignored
            if frame.source.fps:
                detections = detector.track_frame(frame.pixels[:, :], frame.time_s)
            else:
                detections = detector.detect_still(frame.pixels, self._options.min_score)
        except (FrameFormatError, WindowReadError) as error:
            named_error = FrameFormatError(f"cannot detect objects in {frame.file or frame.source.name}: {error}")
            if self._options.on_rejected is None:
                raise named_error from None
            self._options.on_rejected(frame, named_error)
            totals.rejected_frame_count += 1
            totals.is_rejected = True
            return False
        totals.is_rejected = False
        totals.frame_count += 1
        totals.detection_count += len(detections)
        locate_detections(detections, geometry, frame)
        self._pending.append(FrameDetections(frame, detections, [], detector.ended_tracks, geometry))
        self._pending_chip_count += len(detections)
        return True

    def _add_sensor(self, frame: Frame) -> _SensorState:
        self._sensors = {sensor: state for sensor, state in self._sensors.items() if not state.source.ended}
        geometry = self._options.geometry.select_sensor(frame.sensor)
        if frame.source.fps:
            log_zones_outside_frame(geometry, frame)
        counts = self.statistics[frame.sensor].candidates
        track_prefix = _hash_source(frame) if self._options.repeatable_track_ids else None
        detector = SourceDetector(self._detector, self._recognizer.manifest, counts, track_prefix)
        classifier = DetectionClassifier(self._recognizer)
        self._sensors[frame.sensor] = _SensorState(frame.source, detector, classifier, geometry)
        return self._sensors[frame.sensor]

    def _should_flush(self) -> bool:
        pixel_count = len(self._pending) * self._pending[-1].frame.pixels.size
        has_capacity = 0 < self._pending_chip_count < _MAX_PENDING_CHIPS and pixel_count < _MAX_PENDING_PIXELS
        return not (self._options.batched and has_capacity)

    def _flush_pending(self) -> list[FrameDetections]:
        results = self._pending
        if self._pending_chip_count and (self._options.classify or self._options.recognized_only):
            classifier = self._sensors[results[0].frame.sensor].classifier
            classified = iter(classifier.classify([detection for result in results for detection in result.detections]))
            for result in results:
                result.classified = list(islice(classified, len(result.detections)))
        for result in results:
            if self._options.recognized_only:
                result.classified = [classified for classified in result.classified if classified.label]
                result.detections = [classified.detection for classified in result.classified]
            result.frame.source.counts.update(frames=1, detections=len(result.detections))
        self._pending = []
        self._pending_chip_count = 0
        return results


def _hash_source(frame: Frame) -> str:
    return sha256(ascii((str(Path(frame.source.name).absolute()), frame.sensor)).encode()).hexdigest()[:12]


def write_to_sinks(results: Iterable[FrameDetections | None], sinks: Sequence[DetectionSink]) -> None:
    """Pass each result of `DetectionPipeline.process` to every sink, and call each sink's `tick` after it."""
    for result in results:
        for sink in sinks:
            if result:
                sink.write_frame(result)
            sink.tick(time.monotonic())
        # Free a large scene before the next is read.
        del result
