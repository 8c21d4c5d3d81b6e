"""Training chips for the levels that a box list does not give directly: clutter, and an imported detector's boxes."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from chipnode.detection.prescreener import DEFAULT_PRESCREENER_CONFIGS, Prescreener
from chipnode.detection.storage import LoadedDetector
from chipnode.files.annotations import LabelledBox, LabelledFrame
from chipnode.geometry.boxes import CENTER, SIZE, is_inside_any, xywh_to_cxcywh
from chipnode.imaging.windowed import Raster
from chipnode.recognition.bundle import Modality, Scale
from chipnode_export.annotated_boxes import match_detections, stack_cxcywh, stack_xywh
from chipnode_export.dataset import ChipDataset
from chipnode_export.frame_loader import crop_labelled_chips, iter_annotated_frames, select_evenly

CLUTTER_LABEL = "clutter"
"""The background class that is added when all boxes have one label, as a bundle needs two classes."""

_MAX_CLUTTER_COUNT = 300


def mine_clutter_boxes(frames: Sequence[LabelledFrame], modality: Modality, scale: Scale) -> list[LabelledFrame]:
    """Return a sample of `frames` whose boxes are the prescreener's strongest detections outside the annotated boxes.

    Each box has the label `CLUTTER_LABEL`, and the median size of the annotated boxes.
    """
    config = DEFAULT_PRESCREENER_CONFIGS[modality]
    prescreener = Prescreener(replace(config, min_contrast=config.min_contrast / 2), modality, scale)
    sampled_frames = select_evenly(frames, _MAX_CLUTTER_COUNT)
    width, height = np.median(stack_xywh(box for frame in frames for box in frame.boxes)[:, SIZE], axis=0).tolist()
    clutter_frames = []
    for frame, image in iter_annotated_frames(sampled_frames, "Mining clutter"):
        centers = xywh_to_cxcywh(prescreener.detect(image, 0).xywh)[:, CENTER]
        excluded_cxcywh = stack_cxcywh([*frame.boxes, *frame.ignored])
        excluded_cxcywh[:, SIZE] += width, height
        centers = centers[~is_inside_any(excluded_cxcywh, centers)][: _MAX_CLUTTER_COUNT // len(sampled_frames)]
        boxes = (LabelledBox(x - width / 2, y - height / 2, width, height, CLUTTER_LABEL) for x, y in centers.tolist())
        clutter_frames.append(frame._replace(boxes=tuple(boxes)))
    return clutter_frames


def crop_detected_chips(frames: Sequence[LabelledFrame], modality: Modality, detector: LoadedDetector) -> ChipDataset:
    """Crop the chips in the boxes that `detector` finds in `frames`, each with the label of the box that it matches.

    A detector that was trained on other annotations may draw its boxes tighter or looser than these.
    """

    def select_detected_boxes(frame: LabelledFrame, image: Raster) -> Iterator[LabelledBox]:
        xywh = detector.still_detector.detect(image, detector.score_threshold).xywh
        for index, box in match_detections(frame.boxes, xywh_to_cxcywh(xywh)).items():
            x, y, width, height = xywh[index].tolist()
            yield box._replace(x=x, y=y, w=width, h=height)

    return ChipDataset.from_entries(*crop_labelled_chips(frames, modality, select_detected_boxes))
