"""Decoding the frames of a box list, and cropping the chips in its boxes."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from chipnode.detection.chips import DEFAULT_MIN_CHIP_SIDES, crop_chip
from chipnode.files.annotations import LabelledBox, LabelledFrame
from chipnode.files.annotations.mot import list_sequence_images
from chipnode.files.datasets import ListedChip
from chipnode.files.formats.bands import BandNumbers, check_video_bands
from chipnode.files.images import read_scene
from chipnode.files.video import DEFAULT_FPS
from chipnode.geometry.boxes import to_pixel_box
from chipnode.imaging.arrays import ImageArray
from chipnode.imaging.windowed import Raster
from chipnode.recognition.bundle import Modality
from chipnode.sources.base import Frame, FrameSource
from chipnode.sources.video import VideoFileSource
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.progress import iter_with_progress
from chipnode_export.annotated_boxes import assign_tracks, group_by_file

log = logging.getLogger(__name__)

MAX_VIDEO_CHIP_COUNT = 3000
"""The approximate limit on the chips from the videos of one list. Those of adjacent frames are near duplicates."""
MAX_STILL_CHIP_COUNT = 10_000
"""The approximate limit on the chips from the still images of one list. It bounds the time and memory of fitting."""
MIN_SAMPLED_CHIPS_PER_CLASS = 100
"""Each class may have this many chips in a sample, even if the total then exceeds the sample's limit."""

type BoxSelector = Callable[[LabelledFrame, Raster], Iterable[LabelledBox]]
"""A function from a frame's annotations and pixels to the boxes to crop."""
type _IndexedBox = tuple[int, LabelledBox]
"""The index of a frame, and one of its boxes."""


class _QuietVideoSource(VideoFileSource):
    """A video file whose problems are not logged, as they matter only if they affect an annotated frame."""

    def report_problem(self, problem: str | None) -> None:
        self.problem = problem


def iter_clip_frames(clip: Sequence[LabelledFrame]) -> Iterator[tuple[Frame, LabelledFrame | None]]:
    """Decode a clip from `group_by_file` as `detect` does, up to its last annotated frame.

    Yields:
        Each frame, with its annotations if it is in `clip`.

    Raises:
        ChipnodeError: The file is unreadable, or an annotated frame is damaged or does not exist.
    """
    path = clip[0].path
    source = FrameSource(str(path), path.stem)
    if clip[-1].frame is None:
        yield Frame(source, source.sensor, 0, read_scene(path, clip[0].bands), path), clip[0]
        return
    pending_annotations = {annotations.frame or 0: annotations for annotations in clip}
    if not path.is_dir():
        check_video_bands(source.name, clip[0].bands)
        source = _QuietVideoSource(source.name, source.sensor)
    frame_count = 0
    for frame in _iter_sequence_frames(source, path, clip[0].bands) if path.is_dir() else filter(None, source):
        if (next_index := next(iter(pending_annotations))) < frame.index:
            raise ChipnodeError(
                f"frame {next_index} of {path} is annotated, but is damaged or missing; remove its rows"
            )
        yield frame, pending_annotations.pop(frame.index, None)
        if not pending_annotations:
            return
        frame_count = frame.index + 1
    if source.problem:
        raise ChipnodeError(f"cannot decode the annotated frame {next(iter(pending_annotations))}: {source.problem}")
    # A list that counts frames from 1 exceeds the video by one frame.
    if clip[-1].frame > frame_count:
        raise ChipnodeError(
            f"{path} has {frame_count} frames, but its boxes go on to frame {clip[-1].frame}; check the list"
        )
    log.warning("%s has no frame %d, so its boxes there are omitted; `frame` counts from 0", path, frame_count)


def _iter_sequence_frames(source: FrameSource, directory: Path, bands: BandNumbers) -> Iterator[Frame]:
    source.fps = DEFAULT_FPS
    for index, path in list_sequence_images(directory).items():
        yield Frame(source, source.sensor, index, read_scene(path, bands), path, time_s=index / DEFAULT_FPS)


def iter_annotated_frames(frames: Sequence[LabelledFrame], title: str) -> Iterator[tuple[LabelledFrame, Raster]]:
    """Yield each of `frames` with its pixels, in the order of `group_by_file`. `title` is that of the progress bar."""
    for clip in iter_with_progress(group_by_file(frames), title):
        yield from ((annotations, frame.pixels) for frame, annotations in iter_clip_frames(clip) if annotations)


def select_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` of `items`, evenly spaced."""
    if len(items) <= max_count:
        return list(items)
    return [items[index * len(items) // max_count] for index in range(max_count)]


def sample_class[T](items: Sequence[T], total_count: int, class_count: int) -> list[T]:
    """Return an evenly spaced sample of one class's `items`, if `class_count` classes divide `total_count` equally."""
    return select_evenly(items, max(total_count // class_count, MIN_SAMPLED_CHIPS_PER_CLASS))


def crop_labelled_chips(
    frames: Sequence[LabelledFrame], modality: Modality, select_boxes: BoxSelector = lambda frame, _: frame.boxes
) -> tuple[list[ListedChip], list[ImageArray]]:
    """Crop chips as `detect` does, from a deterministic sample of the boxes. A short list is cropped whole.

    Args:
        frames: The annotations.
        modality: Sets the minimum chip size.
        select_boxes: Replaces a frame's boxes before they are cropped.

    Returns:
        An entry and the pixels for each chip. The path of a chip from a video is `PATH#FRAME`.

    Raises:
        ChipnodeError: As for `iter_clip_frames`.
    """
    entries = []
    chips = []
    empty_count = 0
    for frame, image in iter_annotated_frames(_sample_boxes(assign_tracks(frames)), "Cropping chips"):
        path = frame.path if frame.frame is None else Path(f"{frame.path}#{frame.frame}")
        for x, y, width, height, label, track in select_boxes(frame, image):
            box = to_pixel_box(x + width / 2, y + height / 2, width, height, image.shape)
            chip = crop_chip(image, box, DEFAULT_MIN_CHIP_SIDES[modality])
            if not (-width < x < image.shape[1] and -height < y < image.shape[0]) or (chip == chip[0, 0]).all():
                empty_count += 1
            else:
                entries.append(ListedChip(path, label, frame.group, track))
                chips.append(chip.copy())
    if empty_count:
        log.warning("omitting %d boxes that are blank, or lie outside their frames", empty_count)
    return entries, chips


def _sample_boxes(frames: Sequence[LabelledFrame]) -> list[LabelledFrame]:
    """Return the `frames` that have a box in the sample, each with only those boxes."""
    video_boxes: list[_IndexedBox] = []
    still_boxes: list[_IndexedBox] = []
    for index, frame in enumerate(frames):
        (still_boxes if frame.frame is None else video_boxes).extend((index, box) for box in frame.boxes)
    boxes_by_index = defaultdict(list)
    for index, box in _sample_still_boxes(still_boxes, frames) + _sample_video_boxes(video_boxes):
        boxes_by_index[index].append(box)
    return [frames[index]._replace(boxes=tuple(boxes)) for index, boxes in boxes_by_index.items()]


def _sample_video_boxes(boxes: list[_IndexedBox]) -> list[_IndexedBox]:
    """Return an evenly spaced sample of each class's `boxes`."""
    class_boxes = _group_by_label(boxes)
    return [box for members in class_boxes for box in sample_class(members, MAX_VIDEO_CHIP_COUNT, len(class_boxes))]


def _sample_still_boxes(boxes: list[_IndexedBox], frames: Sequence[LabelledFrame]) -> list[_IndexedBox]:
    """Return about `MAX_STILL_CHIP_COUNT` of `boxes` at most, as a random sample stratified by class and group.

    Each stratum keeps its proportion of the boxes, because a label's error rate depends on the classes' proportions.
    """
    if len(boxes) <= MAX_STILL_CHIP_COUNT:
        return boxes
    rng = random.Random(0)
    sample = []
    for members in _group_by_label(boxes):
        # Without the shuffle, even spacing could select the same position in every image, such as its largest box.
        rng.shuffle(members)
        members.sort(key=lambda member: frames[member[0]].group)
        max_count = max(MAX_STILL_CHIP_COUNT * len(members) // len(boxes), MIN_SAMPLED_CHIPS_PER_CLASS)
        sample += select_evenly(members, max_count)
    log.info("cropping a sample of %d of the %d boxes of still images", len(sample), len(boxes))
    return sample


def _group_by_label(boxes: Iterable[_IndexedBox]) -> list[list[_IndexedBox]]:
    boxes_by_label = defaultdict(list)
    for index, box in boxes:
        boxes_by_label[box.label].append((index, box))
    return [*boxes_by_label.values()]
