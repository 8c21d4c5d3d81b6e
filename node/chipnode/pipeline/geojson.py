"""The output of `detect --geojson`: an RFC 7946 FeatureCollection with one Point for each object."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from chipnode.pipeline.output_file import OutputFile
from chipnode.pipeline.pipeline import DetectionSink, FrameDetections
from chipnode.pipeline.records import DetectionRecord, build_records
from chipnode.recognition.bundle import Bundle
from chipnode.sources.base import FrameSource
from chipnode.sources.images import ImageSource
from chipnode.utils.errors import ChipnodeError, require_extra

log = logging.getLogger(__name__)


class GeoJsonWriter(OutputFile):
    """A streaming writer of a FeatureCollection, with one feature a line.

    Raises:
        ChipnodeError: From any method, if `path` cannot be created or written.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._separator = b"\n"
        self._write(b'{"type":"FeatureCollection","features":[')

    def write_records(self, records: Iterable[DetectionRecord]) -> None:
        """Append a feature for each of `records`. Its geometry is null if the record has no longitude."""
        lines = []
        for record in records:
            location = record.location or {}
            point = {"type": "Point", "coordinates": [location["lon"], location["lat"]]} if "lon" in location else None
            lines += [
                self._separator,
                msgspec.json.encode({"type": "Feature", "geometry": point, "properties": record}),
            ]
            self._separator = b",\n"
        self._write(b"".join(lines))

    def _get_footer(self) -> bytes:
        return b"\n]}\n"


class GeoJsonSink(DetectionSink):
    """A sink that writes the detections of georeferenced scenes, and reports the other images as errors.

    The file is created at the first georeferenced scene, so an empty collection always means that nothing was found.

    Args:
        path: The file to create or overwrite.
        model_id: The bundle's id.
        sources: The sources, which must be image files.

    Raises:
        ChipnodeError: The extra `geo` is missing, or a source is a video or a camera.
    """

    needs_labels = True

    def __init__(self, path: Path, model_id: str, sources: Sequence[FrameSource]) -> None:
        require_extra("geo", "--geojson")
        for source in sources:
            if not isinstance(source, ImageSource):
                raise ChipnodeError(
                    f"--geojson needs georeferenced scenes, and {source.name} is a video or a camera; use --json"
                )
        self._path = path
        self._model_id = model_id
        self._writer: GeoJsonWriter | None = None
        self._unreferenced_files: list[Path | None] = []

    def write_frame(self, result: FrameDetections) -> None:
        if result.frame.georeference is None:
            log.warning("%s has no usable georeference, and is left out of --geojson", result.frame.file)
            self._unreferenced_files.append(result.frame.file)
        else:
            self._writer = self._writer or GeoJsonWriter(self._path)
            self._writer.write_records(build_records(result, self._model_id))

    def set_bundle(self, bundle: Bundle) -> None:
        self._model_id = bundle.id

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def check_complete(self) -> None:
        """Raise `ChipnodeError` if any image was left out."""
        if self._unreferenced_files:
            raise ChipnodeError(
                f"--geojson {self._path} {'is incomplete' if self._writer else 'was not written'}: "
                f"{len(self._unreferenced_files)} image(s) have no usable georeference, first "
                f"{self._unreferenced_files[0]}; pass GeoTIFF or SICD files, or use --json for boxes in pixels"
            )
