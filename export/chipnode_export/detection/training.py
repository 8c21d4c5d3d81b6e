"""Training the convolutional detector on a box list."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from chipnode.detection.storage import ConvolutionalRecord, StoredDetector
from chipnode.files.annotations import LabelledFrame
from chipnode.geometry.boxes import to_pixel_box
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.windowed import Raster
from chipnode.recognition.bundle import Manifest, Modality, Scale
from chipnode.recognition.training_record import DetectorSummary
from chipnode.tracking.config import TrackerConfig
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.progress import iter_with_progress
from chipnode_export.annotated_boxes import group_by_file, stack_cxcywh, stack_xywh
from chipnode_export.frame_loader import iter_clip_frames

MIN_BOX_COUNT = 10
"""The minimum number of boxes on which a detector is trained."""

_PROGRESS_TITLES = {"loading": "Loading frames", "training": "Training the detector"}


class DetectorResult(NamedTuple):
    """A trained or imported detector."""

    detector: StoredDetector
    summary: DetectorSummary
    """The value of `training.detector` in the manifest."""
    source: Manifest | None = None
    """The manifest of the bundle that the detector was imported from."""


def train_box_detector(
    frames: Sequence[LabelledFrame], modality: Modality, scale: Scale, effort: float
) -> DetectorResult:
    """Train the network, with a progress bar and a fixed seed, and derive the tracker's thresholds from its own.

    Args:
        frames: The annotations. Their labels are not used.
        modality: A thermal detector is trained on both polarities, and its normalization ignores extreme pixels.
        scale: The unit of the pixel values.
        effort: Multiplies the number of optimizer steps.

    Returns:
        The detector and its summary.

    Raises:
        ChipnodeError: There are under `MIN_BOX_COUNT` boxes, a frame cannot be decoded, or no usable frame has a box.
    """
    if (box_count := sum(len(frame.boxes) for frame in frames)) < MIN_BOX_COUNT:
        raise ChipnodeError(
            f"there are {box_count} boxes, and a detector needs {MIN_BOX_COUNT}; label more, or pass --detector"
        )
    # JAX takes seconds to import, which training on chips need not wait for.
    from chipnode_export.detection.network.dataset import AnnotatedFrame
    from chipnode_export.detection.network.training import train_detector

    reader = _SequentialReader()
    annotated_frames = [
        AnnotatedFrame(partial(reader.read_image, clip, frame), stack_xywh(frame.boxes), frame.group)
        for clip in group_by_file(frames)
        for frame in clip
    ]
    result = train_detector(
        annotated_frames,
        pixel_scale=scale,
        both_polarities=modality == "thermal",
        robust_deviation=modality == "thermal",
        effort=effort,
        report_progress=_ProgressBars().update,
    )
    tracker_config = TrackerConfig.from_score_threshold(result.config.score_threshold)
    return DetectorResult(
        StoredDetector(ConvolutionalRecord(network=result.config, tracker=tracker_config), result.graph),
        DetectorSummary(box_count, result.held_out_f1, result.step_count),
    )


class _SequentialReader:
    """A reader that decodes each clip once, provided that its frames are requested in order."""

    def __init__(self) -> None:
        self._clip: Sequence[LabelledFrame] = ()
        self._images: Iterator[tuple[Raster, LabelledFrame | None]] = iter(())

    def read_image(self, clip: Sequence[LabelledFrame], requested_frame: LabelledFrame) -> ImageArray:
        """Return the pixels of `requested_frame`, which is an item of `clip`, with its ignored regions masked."""
        if clip is not self._clip:
            self._clip = clip
            self._images = ((frame.pixels, annotations) for frame, annotations in iter_clip_frames(clip))
        for image, annotations in self._images:
            if annotations and annotations.frame == requested_frame.frame:
                return mask_ignored_regions(image[:, :], requested_frame)
        # `requested_frame` is one past the end of its video, which is allowed. Training skips a constant image.
        return np.zeros((1, 1), np.uint8)


def mask_ignored_regions(image: ImageArray, frame: LabelledFrame) -> ImageArray:
    """Mask the parts of `frame.ignored` outside `frame.boxes`, so that they are not learned as background."""
    if not frame.ignored:
        return image
    is_ignored = np.zeros(image.shape, np.bool_)
    for boxes, value in (frame.ignored, True), (frame.boxes, False):
        for center_x, center_y, width, height in stack_cxcywh(boxes).tolist():
            left, top, column_count, row_count = to_pixel_box(center_x, center_y, width, height, image.shape)
            is_ignored[top : top + row_count, left : left + column_count] = value
    return np.ma.masked_array(image, is_ignored)


class _ProgressBars:
    """An adapter from the network's progress callback to one bar for each stage."""

    def __init__(self) -> None:
        self._bars: dict[str, Iterator[int]] = {}

    def update(self, stage: str, completed_count: int, total_count: int) -> None:
        """Advance the bar of `stage` by one step, and remove it after the last."""
        if stage not in self._bars:
            self._bars[stage] = iter(iter_with_progress(range(total_count), _PROGRESS_TITLES.get(stage, stage)))
        next(self._bars[stage], None)
        if completed_count == total_count:
            list(self._bars.pop(stage))
