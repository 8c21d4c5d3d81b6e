"""The sink of `detect --draw`: videos and images with each object's box, track and label."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import cv2

from chipnode.files.georeferencing import encode_geotiff, read_georeference
from chipnode.files.images import is_chip_file
from chipnode.files.video import count_video_packets
from chipnode.geometry.boxes import Box
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.display import reduce_scene, to_display_image
from chipnode.imaging.windowed import Raster
from chipnode.pipeline.classifier import ClassifiedDetection
from chipnode.pipeline.output_file import reserve_file_name
from chipnode.pipeline.pipeline import DetectionSink, FrameDetections
from chipnode.sources.base import Frame, FrameSource
from chipnode.utils.errors import ChipnodeError, is_extra_installed, require_extra, translate_write_errors

_CODEC_BY_SUFFIX = {".mp4": "mp4v", ".mkv": "mp4v", ".mov": "mp4v", ".avi": "MJPG"}
_TIFF_SUFFIXES = (".tif", ".tiff")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", *_TIFF_SUFFIXES)

_MIN_SIDE = 640
"""A frame whose longer side is shorter than this is enlarged, so that text fits."""
_MAX_SIDE = 4096
"""A scene whose longer side exceeds this is reduced."""

_LABELLED_BGR = 80, 220, 80
_UNLABELLED_BGR = 0, 170, 255

_FONT = cv2.FONT_HERSHEY_SIMPLEX


@dataclass
class _VideoOutput:
    path: Path
    writer: cv2.VideoWriter
    size: tuple[int, int]
    source: FrameSource
    frame_count: int = 0

    def write_frame(self, image: ImageArray) -> None:
        self.frame_count += 1
        # A camera may reconnect with another frame size, and the writer silently drops such frames.
        if not self.writer.write(cv2.resize(image, self.size)):
            raise self._make_write_error()

    def close(self) -> None:
        """Finalize the file and read it back, as OpenCV reports no error from its final flush."""
        if self.writer.isOpened():
            self.writer.release()
            if not self.path.is_fifo() and count_video_packets(self.path) < self.frame_count:
                raise self._make_write_error()

    def _make_write_error(self) -> ChipnodeError:
        return ChipnodeError(f"cannot write all frames to {self.path}; free disk space or change --draw")


class DrawingSink(DetectionSink):
    """A sink that draws the detections on their frames.

    Args:
        output_path: A video, an image, or a directory that gets one file for each video or still image. A TIFF
            keeps a scene's georeference, so a directory gets a TIFF for such a scene, and a PNG for other images.
        sources: The sources, none of which may be overwritten.

    Raises:
        ChipnodeError: `output_path` is a source, or is a single file that cannot hold the output of `sources`.
    """

    needs_labels = True

    def __init__(self, output_path: Path, sources: Sequence[FrameSource]) -> None:
        self._output_path = output_path
        self._videos: dict[str, _VideoOutput] = {}
        self._still_numbers = count(1)
        self._used_names: set[str] = set()
        self._source_paths = {Path(source.name).resolve() for source in sources}
        self._check_is_not_source(output_path)
        self._is_directory = output_path.is_dir() or not output_path.suffix
        suffixes = _CODEC_BY_SUFFIX if sources[0].fps else _IMAGE_SUFFIXES
        fits_one_file = len(sources) == 1 and sources[0].is_single and output_path.suffix.lower() in suffixes
        if not (self._is_directory or fits_one_file):
            raise ChipnodeError(
                f"cannot write --draw {output_path}; pass a directory, or for one video a file in "
                f"{', '.join(_CODEC_BY_SUFFIX)}, or for one image a file in {', '.join(_IMAGE_SUFFIXES)}"
            )
        # A georeference that cannot be read, and so would be lost, raises an error here.
        if self.file_suffix.lower() in _TIFF_SUFFIXES and read_georeference(sources[0].files[0]):
            require_extra("geo", f"georeferencing --draw {output_path}")
        (output_path if self._is_directory else output_path.parent).mkdir(parents=True, exist_ok=True)

    def write_frame(self, result: FrameDetections) -> None:
        frame = result.frame
        if frame.source.fps:
            self._append_to_video(frame, frame.source.fps, draw_detections(frame.pixels, result.classified))
            return
        georeference = frame.georeference if is_extra_installed("geo") else None
        path = self._build_drawing_path(frame, ".tif" if georeference else ".png")
        if georeference and path.suffix.lower() in _TIFF_SUFFIXES:
            # A GIS enlarges the image itself.
            image = draw_detections(frame.pixels, result.classified, min_side=1)
            content = encode_geotiff(image, georeference, (frame.pixels.shape[1], frame.pixels.shape[0]))
        else:
            content = cv2.imencode(path.suffix, draw_detections(frame.pixels, result.classified))[1].tobytes()
        with translate_write_errors(path):
            path.write_bytes(content)

    @property
    def file_suffix(self) -> str:
        """The suffix of `output_path` if it is one file, or else an empty string."""
        return "" if self._is_directory else self._output_path.suffix

    def write_drawing(self, frame: Frame, suffix: str, content: bytes) -> None:
        """Store the `content` of a finished drawing, of type `suffix`, of the still image or the video of `frame`."""
        path = self._build_drawing_path(frame, suffix)
        with translate_write_errors(path):
            path.write_bytes(content)

    def close(self) -> None:
        with ExitStack() as stack:
            for video in self._videos.values():
                stack.callback(video.close)

    def _append_to_video(self, frame: Frame, fps: float, image: ImageArray) -> None:
        if frame.sensor not in self._videos:
            for video in self._videos.values():
                if video.source.ended:
                    video.close()
            path = self._build_drawing_path(frame, ".mp4").absolute()
            size = image.shape[1], image.shape[0]
            codec = cv2.VideoWriter.fourcc(*_CODEC_BY_SUFFIX[path.suffix.lower()])
            writer = cv2.VideoWriter(str(path), codec, fps, size)
            if not writer.isOpened():
                raise ChipnodeError(f"cannot write {path}; pass --draw a writable path")
            self._videos[frame.sensor] = _VideoOutput(path, writer, size, frame.source)
        self._videos[frame.sensor].write_frame(image)

    def _build_drawing_path(self, frame: Frame, suffix: str) -> Path:
        """Return the next output file. A sensor's name may come from the network, and must not escape the directory."""
        if frame.source.fps:
            name = f"{frame.sensor}-drawn{suffix}"
        else:
            name = f"{next(self._still_numbers):04}-{Path(frame.file or '').stem}{suffix}"
        path = self._output_path / self._reserve_name(name) if self._is_directory else self._output_path
        self._check_is_not_source(path)
        return path

    def _reserve_name(self, name: str) -> str:
        """Sanitize `name`, and number it if another output of this run has the same name, in any letter case."""
        sanitized = Path(re.sub(r"[^\w.-]|^\.", "_", name)[-200:])
        return reserve_file_name(sanitized.stem, sanitized.suffix, self._used_names)

    def _check_is_not_source(self, path: Path) -> None:
        target = path.resolve()
        is_source_image = is_chip_file(target) and target.exists() and self._source_paths & {*target.parents}
        if target in self._source_paths or is_source_image:
            raise ChipnodeError(f"{path} is a source, and would be overwritten; pass --draw another path")


def draw_detections(pixels: Raster, detections: Sequence[ClassifiedDetection], min_side: int = _MIN_SIDE) -> ImageArray:
    """Return `pixels` as a BGR image with a box for each of `detections`: green with a label, or else amber.

    An image whose longer side is under `min_side` is enlarged, and one over `_MAX_SIDE` is reduced.
    """
    image = reduce_scene(pixels, _MAX_SIDE) if max(pixels.shape) > _MAX_SIDE else to_display_image(pixels, _MAX_SIDE)
    if (zoom := -(-min_side // max(image.shape))) > 1:
        image = cv2.resize(image, None, fx=zoom, fy=zoom)
    image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    scale = image.shape[1] / pixels.shape[1]
    for classified in detections:
        caption = classified.label or "?"
        if track_number := classified.detection.track_number:
            caption += f" #{track_number}"
        x, y, width, height = (round(value * scale) for value in classified.detection.box)
        _draw_box(image, (x, y, width, height), caption, _LABELLED_BGR if classified.label else _UNLABELLED_BGR)
    return image


def _draw_box(image: ImageArray, box: Box, caption: str, color: tuple[int, int, int]) -> None:
    """Draw `box`, with `caption` above it on a solid background, shifted to stay inside `image`."""
    font_scale = max(0.45, max(image.shape) / 2400)
    cv2.rectangle(image, box, color, round(2 * font_scale))
    (width, height), descent = cv2.getTextSize(caption, _FONT, font_scale, 1)
    left = max(min(box[0], image.shape[1] - width - 4), 0)
    top = max(box[1] - height - descent - 2, 0)
    cv2.rectangle(image, (left, top, width + 4, height + descent + 2), color, cv2.FILLED)
    cv2.putText(image, caption, (left + 2, top + height + 1), _FONT, font_scale, (0, 0, 0), 1, cv2.LINE_AA)
