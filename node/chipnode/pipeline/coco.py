"""A streaming writer of detections in the COCO results format, which `COCO.loadRes` reads."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from chipnode.geometry.scored_boxes import ScoredBoxes
from chipnode.pipeline.output_file import OutputFile

UNKNOWN_CATEGORY_ID = 0
"""The category of a box without a label in `category_ids`. COCO data sets number their categories from 1."""


class CocoResultsWriter(OutputFile):
    """A writer of one JSON array with an object for each box, for any number of sources.

    Each object has the standard `image_id`, `category_id`, `bbox` and `score`. It also has `file_name`, `frame` and
    `label`, which evaluators ignore, so that ids can be mapped to those of any annotation file afterwards.

    A still image with a numeric stem has that number as its `image_id`, as in COCO, unless the number is in use. Other
    images, and video frames, are numbered from 1 in the order written.

    Args:
        path: The file to create or overwrite.
        category_ids: The category id of each label.

    Raises:
        ChipnodeError: The file cannot be created.
    """

    def __init__(self, path: Path, category_ids: Mapping[str, int]) -> None:
        super().__init__(path)
        self._category_ids = category_ids
        self._reserved_ids: set[int] = set()
        self._last_sequential_id = 0
        self._is_empty = True

    def write_image(
        self, file_name: str, frame_index: int | None, boxes: ScoredBoxes, labels: Sequence[str | None]
    ) -> None:
        """Append the boxes of one image. Call it for an image without boxes too, which takes an id.

        Args:
            file_name: The image's or the video's name.
            frame_index: The frame's index in its video, from 0; `None` for a still image.
            boxes: The boxes, in pixels from 0.
            labels: The most likely label of each box.

        Raises:
            ChipnodeError: The file cannot be written.
        """
        image_id = self._assign_image_id(file_name, frame_index)
        lines = []
        for xywh, score, label in zip(boxes.xywh.round(2).tolist(), boxes.scores.tolist(), labels, strict=True):
            result = {
                "image_id": image_id,
                "category_id": self._category_ids.get(label or "", UNKNOWN_CATEGORY_ID),
                "bbox": xywh,
                "score": round(score, 5),
                "file_name": file_name,
                "frame": frame_index,
                "label": label,
            }
            lines.append(("[\n" if self._is_empty else ",\n") + json.dumps(result))
            self._is_empty = False
        self._write("".join(lines).encode())

    def _get_footer(self) -> bytes:
        return b"[]\n" if self._is_empty else b"\n]\n"

    def _assign_image_id(self, file_name: str, frame_index: int | None) -> int:
        if frame_index is None and (stem := PurePath(file_name).stem).isdecimal():
            stem_id = int(stem)
            if stem_id not in self._reserved_ids and not 0 < stem_id <= self._last_sequential_id:
                self._reserved_ids.add(stem_id)
                return stem_id
        self._last_sequential_id += 1
        while self._last_sequential_id in self._reserved_ids:
            self._last_sequential_id += 1
        return self._last_sequential_id
