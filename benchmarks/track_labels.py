"""Labels of tracks on video: `python -m benchmarks.track_labels`, with CHIPNODE_DATA set.

It measures a site with few cameras (`street-nine`, tested on five other scenes), the wrong labels on `video-test`, and
simulated insects over real sky. It fails if a metric is outside `BOUNDS`.
"""

from collections import Counter, defaultdict

import cv2
import numpy as np

from benchmarks import bundles
from benchmarks.utils import exit_on_violations, get_list_path, print_table
from chipnode import Detector, Recognizer
from chipnode.files.annotations import read_boxes
from chipnode.files.video import DEFAULT_FPS
from chipnode.geometry.boxes import to_pixel_box, xywh_to_cxcywh
from chipnode.tracking.debouncing import LabelDebouncer
from chipnode_export import train
from chipnode_export.annotated_boxes import group_by_file, match_detections, stack_cxcywh
from chipnode_export.dataset import ChipDataset
from chipnode_export.evaluation.detection import detect_clip
from chipnode_export.evaluation.evaluator import evaluate_chips
from chipnode_export.frame_loader import crop_labelled_chips, iter_clip_frames

OTHER_SCENES = {"seq01", "seq07", "seq10", "seq16", "seq19"}
"""The groups of `street-train` and `street-test` that are not in `street-nine`."""

INSECT_SPEEDS = (3, 4, 5, 6, 8) * 2
"""Each insect's mean speed, in pixels a frame."""
INSECT_FRAME_COUNT = 90

BOUNDS = {
    "street-nine chip coverage": (0.5, 1),
    "street-nine chip wrong": (0, 0.07),
    "street-nine track coverage": (0.5, 1),
    "street-nine track wrong": (0, 0.07),
    "video-test track wrong": (0, 0.05),
    "labelled insects": (0, 2),
}
"""The minimum and maximum of each metric."""


def read_other_scenes():
    """Return the annotated frames of `OTHER_SCENES`."""
    frames = read_boxes(get_list_path("street-train")) + read_boxes(get_list_path("street-test"))
    return [frame for frame in frames if frame.group in OTHER_SCENES]


def measure_chips(recognizer, frames):
    """Return the coverage and the wrong fraction of the chips in the annotated boxes."""
    dataset = ChipDataset.from_entries(*crop_labelled_chips(frames, "thermal"))
    metrics = evaluate_chips(recognizer, dataset).compute_metrics()
    return {"chip coverage": metrics.accepted, "chip wrong": 1 - (metrics.precision or 0)}


def measure_tracks(recognizer, frames):
    """Return the coverage and the wrong fraction of `track_label`, over the detections that match an annotated box."""
    detector = Detector(recognizer)
    counts = Counter()
    for clip in group_by_file(frames):
        by_frame = detect_clip(detector, clip).by_frame
        for frame in clip:
            detections = by_frame.get(frame.frame, [])
            cxcywh = xywh_to_cxcywh([classified.detection.box for classified in detections])
            for index, box in match_detections(frame.boxes, cxcywh).items():
                label = detections[index].label
                counts.update(matched=1, labelled=label is not None, correct=label == box.label)
    return {
        "track coverage": counts["labelled"] / counts["matched"],
        "track wrong": 1 - counts["correct"] / max(counts["labelled"], 1),
    }


def load_empty_sky(clip):
    """Return the first annotated frame of `clip`, with its objects inpainted."""
    frame, annotations = next(pair for pair in iter_clip_frames(clip) if pair[1])
    mask = np.zeros(frame.pixels.shape, np.uint8)
    for cxcywh in stack_cxcywh(annotations.boxes).tolist():
        left, top, width, height = to_pixel_box(*cxcywh, mask.shape)
        mask[top : top + height, left : left + width] = 1
    return cv2.inpaint(frame.pixels, mask, 3, cv2.INPAINT_TELEA)


def render_insect(sky, speed, rng):
    """Yield frames of `sky` with a blurred spot that turns at random, and that spot's position."""
    position = np.array(sky.shape[::-1]) * (0.5, 0.4)
    heading = rng.uniform(0, 2 * np.pi)
    blur_sigma = rng.uniform(1.5, 3)
    for _ in range(INSECT_FRAME_COUNT):
        heading += rng.normal(0, 0.5)
        step = speed * rng.uniform(0.5, 1.5) * np.array([np.cos(heading), np.sin(heading)])
        if (np.abs((position + step) / sky.shape[::-1] - (0.5, 0.45)) > (0.44, 0.35)).any():
            heading += np.pi
            step = -step
        streak = np.zeros(sky.shape, np.float32)
        cv2.line(streak, position.astype(int).tolist(), (position + step).astype(int).tolist(), 1, 2)
        streak = cv2.GaussianBlur(streak, (0, 0), blur_sigma)
        position = position + step
        yield (sky + 70 * streak / streak.max() + rng.normal(0, 1, sky.shape)).clip(0, 255).astype(np.uint8), position


def is_insect_labelled(detector, sky, speed, rng):
    """Return whether a track on the insect gets a confirmed label, which would raise an alert."""
    images, positions = zip(*render_insect(sky, speed, rng), strict=True)
    debouncers = defaultdict(LabelDebouncer)
    for records, position in zip(detector.track(images, DEFAULT_FPS), positions, strict=True):
        for record in records:
            left, top, width, height = record.box
            if np.hypot(*(position - (left + width / 2, top + height / 2))) < max(width, height):
                debouncer = debouncers[record.track]
                debouncer.update(record.track_label, record.time_s, is_timed=True)
                if debouncer.try_confirm(record.time_s) and debouncer.label:
                    return True
    return any(debouncer.confirm_short_track() for debouncer in debouncers.values())


def count_labelled_insects(recognizer):
    rng = np.random.default_rng(0)
    detector = Detector(recognizer)
    clips = group_by_file(read_boxes(get_list_path("video-test")))[::4]
    return sum(
        is_insect_labelled(detector, load_empty_sky(clip), speed, rng)
        for clip, speed in zip(clips, INSECT_SPEEDS, strict=False)
    )


def main():
    site = Recognizer(train(get_list_path("street-nine"), recipe="thermal"))
    frames = read_other_scenes()
    site_metrics = measure_chips(site, frames) | measure_tracks(site, frames)
    metrics = {f"street-nine {key}": value for key, value in site_metrics.items()}
    sky = bundles.load_recognizer("video", "thermal")
    sky_metrics = measure_tracks(sky, read_boxes(get_list_path("video-test")))
    metrics |= {f"video-test {key}": value for key, value in sky_metrics.items()}
    metrics["labelled insects"] = count_labelled_insects(sky)
    print_table(("Default settings", "Measured"), ((key, f"{value:.3g}") for key, value in metrics.items()))
    exit_on_violations("track labels", metrics, BOUNDS)


if __name__ == "__main__":
    main()
