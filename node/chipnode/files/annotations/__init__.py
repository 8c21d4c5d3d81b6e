"""Box annotations (BOXES): a CSV list, COCO JSON, a YOLO data set, Pascal VOC or MOT."""

from collections.abc import Iterator
from pathlib import Path

from chipnode.files.annotations import coco, csv_list, mot, voc, yolo
from chipnode.files.annotations.model import Annotation, LabelledBox, LabelledFrame, group_into_frames
from chipnode.files.annotations.splits import Split
from chipnode.files.csv_table import CsvTable
from chipnode.files.directories import is_split_name, walk_files
from chipnode.files.images import IMAGE_SUFFIXES, is_chip_file
from chipnode.files.video import is_video_file
from chipnode.utils.errors import ChipnodeError

__all__ = ["LabelledBox", "LabelledFrame", "is_box_list", "read_boxes"]


def is_box_list(data: str | Path) -> bool:
    """Return whether the file or directory `data` annotates boxes in frames, as opposed to whole chips.

    Raises:
        ChipnodeError: `data` is unreadable, or is a text file without a valid CSV header.
    """
    return _open_annotations(Path(data), "train") is not None


def read_boxes(data: str | Path, split: Split = "train") -> list[LabelledFrame]:
    """Read the annotated frames of a box list, in any supported format.

    Args:
        data: An annotation file, or the directory of a data set.
        split: The split to read, if `data` is a YOLO or VOC data set that defines splits.

    Returns:
        The frames, with boxes in pixels. Files keep their order, and each file's frames ascend.

    Raises:
        ChipnodeError: `data` is not a box list, is malformed, or has no frames.
    """
    if (annotations := _open_annotations(Path(data), split)) is None:
        raise ChipnodeError(f"{data} is not a box list; pass a CSV with path,x,y,w,h,label, or COCO, YOLO, VOC or MOT")
    if not (frames := group_into_frames(annotations)):
        raise ChipnodeError(f"{data} lists no frames; check that its images exist")
    boxes = [box for frame in frames for box in frame.boxes]
    if all(max(box[:4]) <= 1 for box in boxes) and any(value % 1 for box in boxes for value in box[:4]):
        raise ChipnodeError(f"the boxes of {data} are fractions of the image size; convert them to pixels")
    return frames


def _open_annotations(data: Path, split: Split) -> Iterator[Annotation] | None:
    """Return a lazy iterator over the annotations of `data`, or `None` if it is not a box list."""
    if data.is_dir():
        return _open_directory(data, split)
    if not data.is_file() or is_chip_file(data) or is_video_file(data):
        return None
    if data.suffix.lower() == ".json":
        return coco.read_coco(data)
    if data.suffix.lower() == ".xml":
        return voc.read_voc([data])
    if data.suffix.lower() in yolo.CONFIG_SUFFIXES:
        return yolo.read_config(data, split)
    if mot.is_ground_truth(data):
        return mot.read_mot([data])
    if voc.is_image_set(data):
        return voc.read_image_set(data)
    return csv_list.read_csv_boxes(data) if csv_list.get_box_columns(CsvTable(data)) else None


def _open_directory(directory: Path, split: Split) -> Iterator[Annotation] | None:
    files = list(walk_files(directory))
    if configs := [path for path in files if path.parent == directory and yolo.is_config(path)]:
        return _read_single_yolo_config(configs, split)
    if sequences := [path for path in files if mot.is_ground_truth(path) and path.parent.name.lower() == "gt"]:
        return _read_single_split(directory, sequences, mot.read_mot(sequences))
    if voc_files := list(filter(voc.is_voc, files)):
        if voc.find_image_sets(directory):
            return voc.read_split(directory, split)
        return _read_single_split(directory, voc_files, voc.read_voc(voc_files))
    if coco_files := list(filter(coco.is_coco, files)):
        return _read_single_coco_file(directory, coco_files)
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    return _read_single_split(directory, images, yolo.read_yolo(images)) if any(map(yolo.has_labels, images)) else None


def _read_single_split(directory: Path, files: list[Path], annotations: Iterator[Annotation]) -> Iterator[Annotation]:
    """Yield `annotations`, after checking that `files` do not span several splits of `directory`."""
    splits = {part for path in files for part in path.relative_to(directory).parts[:-1] if is_split_name(part)}
    if len(splits) > 1:
        raise ChipnodeError(f"{directory} contains the splits {', '.join(sorted(splits))}; pass one of them")
    yield from annotations


def _read_single_yolo_config(configs: list[Path], split: Split) -> Iterator[Annotation]:
    """Read a directory's data.yaml, or else its only YOLO configuration file."""
    candidates = [path for path in configs if path.name.lower() == "data.yaml"] or configs
    if len(candidates) > 1:
        names = ", ".join(path.name for path in candidates)
        raise ChipnodeError(f"{candidates[0].parent} contains the YOLO data sets {names}; pass one of these files")
    yield from yolo.read_config(candidates[0], split)


def _read_single_coco_file(directory: Path, coco_files: list[Path]) -> Iterator[Annotation]:
    if len(coco_files) > 1:
        raise ChipnodeError(
            f"{directory} contains {len(coco_files)} COCO files; pass one of them, such as {coco_files[0]}"
        )
    yield from coco.read_coco(coco_files[0])
