"""`chipnode.Detector`: detection, tracking and classification as a Python class."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from chipnode.detection.storage import load_detector
from chipnode.files.images import read_scene
from chipnode.geometry.zones import GeometrySettings, parse_geometry_settings
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.chips import MAX_WINDOWED_PIXELS, to_chip
from chipnode.pipeline.pipeline import DetectionPipeline, FrameDetections, PipelineOptions
from chipnode.pipeline.records import DetectionRecord, build_records
from chipnode.recognition.recognizer import Recognizer
from chipnode.sources.base import Frame, FrameSource
from chipnode.sources.images import try_read_georeference
from chipnode.utils.errors import ChipnodeError

_ARRAY_SOURCE_NAME = "array"
"""The `path` and `sensor` of detections in images that are passed as arrays."""

PolygonLike = str | Path | ArrayLike
"""A polygon: its vertices or their coordinates, or the text or GeoJSON path that `detect --zone` takes."""


class Detector:
    """A loaded bundle that detects, tracks and classifies objects. `chipnode detect` and `evaluate` use it too.

    Example:
        >>> detector = Detector.load("street.chipnode")
        >>> for detection in detector.detect(cv2.imread("gate.png")):
        ...     print(detection.box, detection.score, detection.label)

    Raises:
        ChipnodeError: The detector in the bundle of `recognizer` is damaged, or needs a later release.
    """

    def __init__(self, recognizer: Recognizer, geometry: GeometrySettings | None = None) -> None:
        self.geometry = geometry or GeometrySettings()
        self.recognizer = recognizer
        self.loaded_detector = load_detector(recognizer.bundle)

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        zones: Mapping[str, PolygonLike] | None = None,
        ignore: Iterable[PolygonLike] = (),
        camera_pose: str | Sequence[float] | None = None,
    ) -> Self:
        """Load the bundle at `path`. One that was trained on chips alone detects with the prescreener.

        Args:
            path: A file from `chipnode train`.
            zones: Polygons by name. Each detection's `zones` then lists those that contain its centre. A polygon is
                `[(x1, y1), (x2, y2), (x3, y3), ...]` in pixels, or any POLYGON of `detect --zone`.
            ignore: Polygons, or boxes `(x, y, w, h)`, in which nothing is reported.
            camera_pose: The heading, tilt and horizontal field of view, in degrees, as for `detect --camera-pose`.
                Each detection's `location` then has `bearing_deg` and `elevation_deg`.

        Raises:
            ChipnodeError: The file is not a usable bundle, or a polygon or the pose is invalid.
        """
        geometry = parse_geometry_settings(
            [f"{name}={_format_setting(polygon)}" for name, polygon in (zones or {}).items()],
            [*map(_format_setting, [ignore] if isinstance(ignore, (str, Path)) else ignore)],
            [] if camera_pose is None else [_format_setting(camera_pose)],
            [_ARRAY_SOURCE_NAME],
        )
        return cls(Recognizer.load(path), geometry)

    @property
    def score_threshold(self) -> float:
        """The score from which a detection in a still image is reported."""
        return self.loaded_detector.score_threshold

    def detect(
        self, image: ImageArray | str | Path, *, min_score: float | None = None, band: Sequence[int] = ()
    ) -> list[DetectionRecord]:
        """Detect and classify the objects in a still image, or in a scene of any size.

        Args:
            image: `[h, w]`, two SAR bands `[h, w, 2]`, or BGR or BGRA. NaN and masked pixels are nodata. It may also
                be the path of an image file, whose georeference then gives each detection a `location` and a `size_m`.
            min_score: The lowest score to return. The default is `score_threshold`.
            band: The bands to read from a file, numbered from 1. The default is the bands of training.

        Returns:
            The detections, in descending order of score. Their attributes are the keys of `detect --json`.

        Raises:
            ChipnodeError: `image` is not such an array or a readable file, or has another band count or scale than the
                bundle takes; or `band` is given with an array.
        """
        options = PipelineOptions(geometry=self.geometry, min_score=min_score)
        if isinstance(image, (str, Path)):
            pixels = read_scene(image, self.recognizer.manifest.resolve_bands(band))
            source = FrameSource(str(image), "files")
            frame = Frame(
                source, source.sensor, 0, pixels, Path(image), georeference=try_read_georeference(Path(image))
            )
            [records] = self._iter_records([frame], options)
        elif band:
            raise ChipnodeError(f"band is {band}, but image is an array; pass a path, or index the array's last axis")
        else:
            [records] = self._process_arrays([image], None, options)
        return records

    def track(self, frames: Iterable[ImageArray], fps: float = 30) -> Iterator[list[DetectionRecord]]:
        """Track and classify the objects in a video. Each call starts new tracks.

        Args:
            frames: The images in order, as for `detect`. Each result is yielded before the next image is requested.
            fps: The frame rate, which gives each frame its capture time.

        Returns:
            An iterator with one list of detections for each frame.

        Raises:
            ChipnodeError: `fps` is not a positive number; or, while iterating, as for `detect`.
        """
        if not 0 < fps < math.inf:
            raise ChipnodeError(f"fps is {fps}; pass a positive number of frames a second")
        return self._process_arrays(frames, fps, PipelineOptions(geometry=self.geometry))

    def process(self, frames: Iterable[Frame | None], options: PipelineOptions) -> Iterator[FrameDetections | None]:
        """Run a new `DetectionPipeline` with `options` on `frames`, which may come from several sources."""
        return DetectionPipeline(self.recognizer, self.loaded_detector, options).process(frames)

    def _process_arrays(
        self, images: Iterable[ImageArray], fps: float | None, options: PipelineOptions
    ) -> Iterator[list[DetectionRecord]]:
        source = FrameSource(_ARRAY_SOURCE_NAME, _ARRAY_SOURCE_NAME)
        source.fps = fps
        frames = (
            Frame(source, source.sensor, index, _validate_image(image), time_s=index / fps if fps else 0.0)
            for index, image in enumerate(images)
        )
        return self._iter_records(frames, options)

    def _iter_records(self, frames: Iterable[Frame], options: PipelineOptions) -> Iterator[list[DetectionRecord]]:
        return (build_records(result, self.recognizer.bundle.id) for result in self.process(frames, options) if result)


def _format_setting(value: PolygonLike) -> str:
    """Return `value` as the command line gives it."""
    return str(value) if isinstance(value, (str, Path)) else ",".join(map(str, np.ravel(value).tolist()))


def _validate_image(image: ImageArray) -> ImageArray:
    """Convert `image` as the file readers do: colour becomes grey, a palette is undone, and a mask is kept."""
    if not isinstance(image, np.ma.MaskedArray):
        return to_chip(image, MAX_WINDOWED_PIXELS)
    pixels = to_chip(image.data, MAX_WINDOWED_PIXELS)
    is_nodata = np.atleast_3d(np.ma.getmaskarray(image)).any(axis=2, keepdims=True)
    is_nodata = is_nodata if pixels.ndim == 3 else is_nodata[..., 0]
    return np.ma.masked_array(pixels, np.broadcast_to(is_nodata, pixels.shape))
