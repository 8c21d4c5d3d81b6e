"""Detection accuracy: `python -m benchmarks.detection`, with CHIPNODE_DATA set.

It trains four detectors at default settings, which takes most of an hour, and fails if a metric is outside `BOUNDS`.
"""

import tempfile
from collections import Counter
from typing import NamedTuple

import cv2
import numpy as np
from msgspec.structs import asdict

from benchmarks import bundles
from benchmarks.utils import exit_on_violations, get_list_path, measure_command, print_table
from chipnode import Detector, Recognizer
from chipnode.files.annotations import read_boxes
from chipnode.geometry.boxes import compute_containment, xywh_to_cxcywh
from chipnode_export import train
from chipnode_export.annotated_boxes import stack_xywh
from chipnode_export.evaluation.detection import detect_clip, evaluate_detection

TRUE_SCALE_CLASSES = {"BMP2", "BRDM2", "BTR60", "BTR70", "T72"}
"""The classes of `scenes-vehicles` at their original scale. The others were downscaled before being pasted in."""

SCENE_SIDE = 16_000

RECIPES = {"street": "thermal", "aerial": "thermal", "sea": "sar", "video": "thermal"}
"""The recipe for each pair of box lists, `NAME-train` and `NAME-test`."""

BOUNDS = {
    "street-test found_f1": (0.82, 1),
    "aerial-test found_f1": (0.62, 1),
    "sea-test found_f1": (0.87, 1),  # The target is 0.90.
    "sea-test ap50": (0.87, 1),
    "video-test found_f1": (0.92, 1),
    "street-test idf1": (0.55, 1),
    "street-test objects_tracked": (0.78, 1),  # The target is 0.80.
    "street-test tracks_per_object": (1, 1.3),
    "street-test false_tracks_per_minute": (0, 6),
    "video-test named_f1": (0.81, 1),
    "street-test named_f1 / found_f1": (0.9, 1),
    "sea-test named_f1 / found_f1": (0.9, 1),
    "video-test objects_tracked": (0.85, 1),
    "video-test tracks_per_object": (1, 1.5),
    "video-test false_tracks_per_minute": (0, 2),
    "scenes-ships, trained on itself, found_f1": (0.65, 1),
}
"""The minimum and maximum of each headline metric."""


class VehicleMetrics(NamedTuple):
    """Rates per labelled vehicle, and counts per scene, on `scenes-vehicles`."""

    correct_rate: float
    wrong_rate: float
    duplicate_rate: float
    downscaled_wrong_rate: float
    false_alarms_per_scene: float
    proposals_per_scene: float


class ShipMetrics(NamedTuple):
    """The prescreener's recall and proposal counts on `scenes-ships`."""

    recall: float
    proposals_per_scene: float
    max_proposals_per_scene: int


class SceneCost(NamedTuple):
    """The resources that `chipnode detect` uses on one scene."""

    cpu_s: float
    peak_mb: float
    proposal_count: int


def load_bundle(name, recipe):
    return bundles.load_recognizer(name, recipe).bundle


def evaluate_list(name, model):
    """Return the metrics of `chipnode evaluate` for the bundle `model` on the box list `name`."""
    return asdict(evaluate_detection(Recognizer(model), read_boxes(get_list_path(name))).metrics)


def detect_scenes(name, model):
    """Yield each scene's labelled boxes, its classified detections, and their `[box, detection]` containment."""
    detector = Detector(Recognizer(model))
    for scene in read_boxes(get_list_path(name)):
        detections = detect_clip(detector, [scene]).by_frame[0]
        yield (
            scene.boxes,
            detections,
            compute_containment(
                xywh_to_cxcywh(stack_xywh(scene.boxes)),
                xywh_to_cxcywh([classified.detection.box for classified in detections]),
            ),
        )


def evaluate_vehicles():
    counts = Counter()
    for boxes, detections, containment in detect_scenes("scenes-vehicles", load_bundle("ten", "sar")):
        labels = np.array([classified.label or "" for classified in detections])
        counts.update(scenes=1, proposals=len(detections), clutter=np.count_nonzero(labels[~containment.any(axis=0)]))
        for box, in_box in zip(boxes, containment, strict=True):
            box_labels = [label for label in labels[in_box] if label]
            is_wrong = any(box_label != box.label for box_label in box_labels)
            if box.label in TRUE_SCALE_CLASSES:
                counts.update(
                    true_scale=1, correct=box.label in box_labels, wrong=is_wrong, duplicate=len(box_labels) > 1
                )
            else:
                counts.update(downscaled=1, downscaled_wrong=is_wrong)
    return VehicleMetrics(
        correct_rate=counts["correct"] / counts["true_scale"],
        wrong_rate=counts["wrong"] / counts["true_scale"],
        duplicate_rate=counts["duplicate"] / counts["true_scale"],
        downscaled_wrong_rate=counts["downscaled_wrong"] / counts["downscaled"],
        false_alarms_per_scene=counts["clutter"] / counts["scenes"],
        proposals_per_scene=counts["proposals"] / counts["scenes"],
    )


def evaluate_ships():
    containments = [containment for _, _, containment in detect_scenes("scenes-ships", load_bundle("ships", "sar"))]
    return ShipMetrics(
        recall=np.concatenate([containment.any(axis=1) for containment in containments]).mean(),
        proposals_per_scene=np.mean([containment.shape[1] for containment in containments]),
        max_proposals_per_scene=max(containment.shape[1] for containment in containments),
    )


def measure_large_scene():
    """Run `chipnode detect` on a mosaic of the vehicle scenes, and return its `SceneCost`."""
    tiles = [
        cv2.imread(str(scene.path), cv2.IMREAD_GRAYSCALE)[:500, :400]
        for scene in read_boxes(get_list_path("scenes-vehicles"))
    ]
    mosaic = np.tile(np.vstack([np.hstack(tiles[row * 10 : row * 10 + 10]) for row in range(8)]), (4, 4))
    assert mosaic.shape == (SCENE_SIDE, SCENE_SIDE)
    with tempfile.TemporaryDirectory() as directory:
        cv2.imwrite(scene := f"{directory}/scene.tif", mosaic, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
        load_bundle("ten", "sar").save(model := f"{directory}/ten.chipnode")
        usage = measure_command("detect", scene, "--model", model, "--json", output=(lines := []))
    return SceneCost(usage.cpu_s, usage.peak_mb, len(lines))


def print_metrics(title, metrics):
    print_table((title, "value"), ((key, f"{value:.4g}") for key, value in metrics.items() if value is not None))


def measure_trained_detectors():
    """Train on each list of `RECIPES`. Print its test list's metrics, and return them under the keys of `BOUNDS`."""
    all_metrics = {}
    for name, recipe in RECIPES.items():
        model = load_bundle(name, recipe)
        test_name = f"{name}-test"
        metrics = evaluate_list(test_name, model)
        metrics["named_f1 / found_f1"] = metrics["named_f1"] / metrics["found_f1"]
        print_metrics(f"{test_name}, trained on {name}-train", metrics)
        all_metrics |= {f"{test_name} {key}": value for key, value in metrics.items()}
    return all_metrics


def main():
    metrics = measure_trained_detectors()
    # The prescreener alone scores under 0.3 on these scenes.
    ship_metrics = evaluate_list("scenes-ships", train(get_list_path("scenes-ships")))
    metrics["scenes-ships, trained on itself, found_f1"] = ship_metrics["found_f1"]
    print_metrics("sea-test-inshore", evaluate_list("sea-test-inshore", load_bundle("sea", "sar")))
    print_metrics(
        "video-test, trained on the chips of air-train", evaluate_list("video-test", load_bundle("air", "thermal"))
    )
    print_metrics("scenes-vehicles", evaluate_vehicles()._asdict())
    print_metrics("scenes-ships", evaluate_ships()._asdict())
    print_metrics(f"a scene of {SCENE_SIDE:,} px a side", measure_large_scene()._asdict())
    print_table(
        ("Default settings", "Measured", "Minimum", "Maximum"),
        ((key, f"{metrics[key] or 0:.3f}", *bounds) for key, bounds in BOUNDS.items()),
    )
    exit_on_violations("detection", metrics, BOUNDS)


if __name__ == "__main__":
    main()
