"""The task of a worker: the detection pipeline on one scene or video, with a result that holds no pixels."""

import logging
import pickle
import tempfile
import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from chipnode.detection.frames import FrameFormatError
from chipnode.pipeline.api import Detector
from chipnode.pipeline.drawing import DrawingSink
from chipnode.pipeline.pipeline import DetectionPipeline, FrameDetections, PipelineOptions
from chipnode.recognition.bundle import Bundle
from chipnode.recognition.recognizer import Recognizer
from chipnode.sources.base import Frame, FrameSource
from chipnode.utils.allocator import keep_freed_memory
from chipnode.utils.errors import ChipnodeError, is_extra_installed

_NO_PIXELS = np.empty((0, 0), np.uint8)

_thread_state = threading.local()
"""The job that a worker thread has loaded. Detectors and prepared polygons are not thread-safe."""


class JobSettings(NamedTuple):
    """Everything but the bundle and the file that determines a task's result."""

    options: PipelineOptions
    drawing_suffix: str | None
    """The suffix of the one file of `--draw`; empty for a directory; or `None` without `--draw`."""
    code_hash: str


@dataclass
class FileResult:
    """The output of the pipeline for one scene or video."""

    results: list[FrameDetections] = field(default_factory=list)
    """Their frames and chips are empty."""
    counts: Counter[str] = field(default_factory=Counter)
    problem: str | None = None
    """The final `counts` and `problem` of the source."""
    over_limit_count: int = 0
    """The number of detections that were dropped because a frame had too many."""
    rejection: tuple[Frame, str] | None = None
    """The first frame that was not in the bundle's format, and its error."""
    error: str | None = None
    """An error that ends the job, as it would in one process."""
    log_lines: list[tuple[int, str]] = field(default_factory=list)
    """The level and the text of each log record."""
    drawing: tuple[str, bytes] | None = None
    """The suffix and the content of the file of `--draw`."""

    @property
    def is_complete(self) -> bool:
        """Whether the whole file was processed. A resumed job retries the others."""
        return not (self.problem or self.rejection or self.error)

    def encode(self) -> bytes:
        """Return the input of `decode_file_result`."""
        return zlib.compress(pickle.dumps(self), 1)


def decode_file_result(payload: bytes) -> FileResult:
    """Invert `FileResult.encode`. Like every Dask message, `payload` is a pickle, and must be trusted."""
    result: FileResult = pickle.loads(zlib.decompress(payload))
    return result


@cache
def compute_code_hash() -> str:
    """Return a hash of the source of the installed `chipnode` package, and of whether it can locate scenes."""
    paths = sorted(Path(__file__).parents[2].rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in paths) + bytes([is_extra_installed("geo")])).hexdigest()


def run_file_task(job: bytes, source: FrameSource) -> tuple[bytes, bool]:
    """Detect the objects in one scene or video.

    Args:
        job: A pickle of the `Bundle` and the `JobSettings`, which each thread loads once.
        source: A source with absolute paths, which has not been iterated.

    Returns:
        The encoded `FileResult`, and its `is_complete`.
    """
    result = FileResult()
    try:
        detector, settings = _load_job(job)
        with _capture_log(result.log_lines), tempfile.TemporaryDirectory(prefix="chipnode-draw-") as directory:
            _process_source(detector, settings, source, Path(directory), result)
    except (ChipnodeError, OSError) as error:
        result.error = str(error)
    result.counts = source.counts
    result.problem = source.problem
    return result.encode(), result.is_complete


def _load_job(job: bytes) -> tuple[Detector, JobSettings]:
    if getattr(_thread_state, "job", None) != job:
        bundle: Bundle
        bundle, settings = pickle.loads(job)
        if settings.code_hash != compute_code_hash():
            raise ChipnodeError(
                "a worker of --cluster has another version of chipnode, or differs in the extra `geo`; "
                "install the same there as here, and restart the worker"
            )
        keep_freed_memory()
        cv2.setNumThreads(1)
        _thread_state.loaded_job = Detector(Recognizer(bundle)), settings
        _thread_state.job = job
    loaded_job: tuple[Detector, JobSettings] = _thread_state.loaded_job
    return loaded_job


def _process_source(
    detector: Detector, settings: JobSettings, source: FrameSource, drawing_directory: Path, result: FileResult
) -> None:
    """Run the pipeline on `source`, and add its output to `result`."""

    def record_rejection(frame: Frame, error: FrameFormatError) -> None:
        result.rejection = result.rejection or (_strip_frame(frame), str(error))

    options = replace(settings.options, on_rejected=record_rejection)
    pipeline = DetectionPipeline(detector.recognizer, detector.loaded_detector, options)
    with ExitStack() as stack:
        drawing_sink = None
        if (suffix := settings.drawing_suffix) is not None:
            drawing_path = drawing_directory / f"drawing{suffix}" if suffix else drawing_directory
            drawing_sink = stack.enter_context(closing(DrawingSink(drawing_path, [source])))
        for frame_result in filter(None, pipeline.process(source)):
            if drawing_sink:
                drawing_sink.write_frame(frame_result)
            for detection in frame_result.detections:
                detection.chip = _NO_PIXELS
            frame = _strip_frame(frame_result.frame)
            result.results.append(FrameDetections(frame, frame_result.detections, frame_result.classified))
    result.over_limit_count = sum(totals.candidates.over_limit for totals in pipeline.statistics.values())
    for path in drawing_directory.iterdir():
        result.drawing = path.suffix, path.read_bytes()


def _strip_frame(frame: Frame) -> Frame:
    return replace(frame, pixels=_NO_PIXELS)


class _ThreadLogHandler(logging.Handler):
    """A handler that appends the level and the text of the creating thread's records to `lines`."""

    def __init__(self, lines: list[tuple[int, str]]) -> None:
        super().__init__()
        self._lines = lines
        self._thread_id = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread_id:
            self._lines.append((record.levelno, record.getMessage()))


@contextmanager
def _capture_log(lines: list[tuple[int, str]]) -> Iterator[None]:
    logger = logging.getLogger("chipnode")
    logger.setLevel(logging.INFO)
    handler = _ThreadLogHandler(lines)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
