"""The sinks of `detect --coco` and `detect --mot`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from chipnode.detection.detector import Detection
from chipnode.files.text import path_to_text
from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.pipeline.coco import CocoResultsWriter
from chipnode.pipeline.mot import MotWriter, build_mot_paths
from chipnode.pipeline.pipeline import DetectionSink, FrameDetections
from chipnode.sources.base import FrameSource
from chipnode.utils.errors import ChipnodeError


class CocoSink(DetectionSink):
    """A sink that writes COCO results to `path`. A box's category is 1 plus the index of `best` in `classes`."""

    needs_labels = True

    def __init__(self, path: Path, classes: Sequence[str]) -> None:
        self._writer = CocoResultsWriter(path, {label: index + 1 for index, label in enumerate(classes)})

    def write_frame(self, result: FrameDetections) -> None:
        frame = result.frame
        self._writer.write_image(
            path_to_text(frame.file or frame.source.name),
            None if frame.file else frame.index,
            _to_scored_boxes(result.detections),
            [classified.decision.best for classified in result.classified],
        )

    def close(self) -> None:
        self._writer.close()


class MotSink(DetectionSink):
    """A sink that writes one MOTChallenge file for each of `sources`, at the paths that `build_mot_paths` selects.

    Raises:
        ChipnodeError: A file cannot be created, or a source has several cameras.
    """

    def __init__(self, path: Path, sources: Sequence[FrameSource]) -> None:
        for source in sources:
            if source.is_live and not source.is_single:
                raise ChipnodeError(f"--mot {path} holds one camera, and {source.name} may send several; use --json")
        names = [source.sensor if source.fps else source.name for source in sources]
        self._paths = dict(zip(sources, build_mot_paths(path, names), strict=True))
        self._writers: dict[FrameSource, MotWriter] = {}
        for source_path in self._paths.values():
            MotWriter(source_path).close()

    def write_frame(self, result: FrameDetections) -> None:
        source = result.frame.source
        if source not in self._writers:
            # Only active sources keep a file open, as there may be more sources than file descriptors.
            for ended_source in [other for other in self._writers if other.ended]:
                self._writers.pop(ended_source).close()
            self._writers[source] = MotWriter(self._paths[source])
        track_numbers = [detection.track_number or 0 for detection in result.detections] if source.fps else None
        self._writers[source].write_frame(result.frame.index, _to_scored_boxes(result.detections), track_numbers)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()


def _to_scored_boxes(detections: Sequence[Detection]) -> ScoredBoxes:
    xywh = np.array([detection.box for detection in detections], np.float64).reshape(-1, 4)
    return ScoredBoxes(xywh, np.array([detection.score for detection in detections], np.float64))
