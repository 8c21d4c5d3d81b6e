"""The sink that prints the results of `chipnode detect`."""

import logging
import sys

from chipnode.cli.formatting import escape_control_characters, format_decision, format_position, print_json
from chipnode.files.text import path_to_text
from chipnode.pipeline.pipeline import DetectionSink, FrameDetections
from chipnode.pipeline.records import DetectionRecord, build_records
from chipnode.recognition.bundle import Bundle

log = logging.getLogger(__name__)


class DetectionPrinter(DetectionSink):
    """A sink that prints one line for each detection.

    Args:
        as_json: Print JSON instead of text.
        model_id: The bundle's id.
        include_empty: Also print a line for each frame without detections.
    """

    needs_labels = True

    def __init__(self, as_json: bool, model_id: str, include_empty: bool) -> None:
        self._as_json = as_json
        self._model_id = model_id
        self._include_empty = include_empty

    def write_frame(self, result: FrameDetections) -> None:
        for record in build_records(result, self._model_id):
            if self._as_json:
                print_json(record)
            else:
                print(_format_location(result), _format_record(record), sep="  ")
        if self._include_empty and not result.detections:
            self._print_empty_frame(result)
        if result.frame.source.is_live:
            sys.stdout.flush()

    def set_bundle(self, bundle: Bundle) -> None:
        self._model_id = bundle.id

    def _print_empty_frame(self, result: FrameDetections) -> None:
        frame = result.frame
        if self._as_json:
            line = {"path": path_to_text(frame.source.name), "frame": frame.index, "box": None, "time_s": frame.time_s}
            print_json(line | {"sensor": frame.sensor, "file": frame.file and path_to_text(frame.file)})
        else:
            print(_format_location(result), "no detections", sep="  ")


class EmptyImageLogger(DetectionSink):
    """A sink that logs each still image without detections, which leaves no trace in any other output."""

    def write_frame(self, result: FrameDetections) -> None:
        if not (result.detections or result.frame.source.fps):
            log.info("no detections in %s", _format_location(result))


def _format_location(result: FrameDetections) -> str:
    frame = result.frame
    if frame.source.fps:
        return f"{escape_control_characters(frame.sensor)} frame {frame.index}"
    return escape_control_characters(frame.file)


def _format_record(record: DetectionRecord) -> str:
    text = f"{','.join(map(str, record.box)):<16} {format_decision(record)}"
    if record.track:
        text += f"  track {record.track}: {escape_control_characters(record.track_label or 'no label')}"
    return text + format_position(record.zones or (), record.location or {})
