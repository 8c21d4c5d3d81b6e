"""Detection and tracking on simulated video, whose objects have identities. Every clip has burned-in text and lamps."""

from collections import defaultdict

import numpy as np
import pytest

from chipnode import Detector, Recognizer
from chipnode.detection.storage import load_detector
from chipnode.geometry.zones import parse_geometry_settings
from chipnode.pipeline.pipeline import PipelineOptions
from chipnode.sources.base import Frame, FrameSource
from chipnode_export.simulation.video import FPS, KNOWN_CLASSES, Trajectory, render_frames, simulate_frames

DRONE = Trajectory("drone", (60, 80), (2, 0.3))


def process_images(detector, indexed_images, **options):
    source = FrameSource("clip", "camera")
    source.fps = FPS
    frames = (Frame(source, "camera", index, image, time_s=index / FPS) for index, image in indexed_images)
    return list(detector.process(frames, PipelineOptions(**options)))


def collect_track_ids(detector, frames, step=1, transform=lambda image: image, ignored=()):
    """Return the track id of each detection, by the identity of its object, or under `None` if it has none.

    A detection on two objects at once is omitted.
    """
    frames = list(frames)
    images = [(index, transform(image)) for index, (image, _) in enumerate(frames)][::step]
    track_ids = defaultdict(list)
    for result in process_images(detector, images, classify=False, geometry=parse_geometry_settings(ignored=ignored)):
        for detection in result.detections:
            left, top, width, height = detection.box
            identities = [
                identity
                for identity, _, (x, y, w, h) in frames[result.frame.index][1]
                if x - w / 2 <= left + width / 2 <= x + 1.5 * w and y - h / 2 <= top + height / 2 <= y + 1.5 * h
            ]
            if len(identities) < 2:
                track_ids[identities[0] if identities else None].append(detection.track)
    return track_ids


def assert_one_track_per_object(track_ids, object_count, min_frame_count):
    assert set(track_ids) == set(range(object_count))
    assert [len(set(ids)) for ids in track_ids.values()] == [1] * object_count
    assert len({ids[0] for ids in track_ids.values()}) == object_count
    assert min(map(len, track_ids.values())) >= min_frame_count


def simulate_images(frame_count, seed):
    return [image for image, _ in simulate_frames(frame_count, seed)]


@pytest.mark.parametrize(
    "velocity", [(-2, 0), (-1.5, 1.2), (0, 1.5), (0.5, 0)], ids=["opposite", "oblique", "perpendicular", "overtaken"]
)
def test_detector_keeps_tracks_through_a_crossing(thermal_detector, velocity):
    trajectories = [Trajectory("drone", (160 - 40 * vx, 95 - 40 * vy), (vx, vy)) for vx, vy in [(2, 0), velocity]]
    assert_one_track_per_object(collect_track_ids(thermal_detector, render_frames(trajectories, 80, seed=20)), 2, 20)


def test_detector_keeps_track_through_an_occlusion(thermal_detector):
    frames = render_frames([DRONE._replace(hidden_frames=range(25, 55))], 75, seed=21)
    track_ids = collect_track_ids(thermal_detector, frames)
    coasting_ids = track_ids.pop(None, [])
    assert_one_track_per_object(track_ids, 1, 36)
    assert len(track_ids[0]) <= 45
    config = load_detector(thermal_detector.recognizer.bundle).tracker_config
    assert set(coasting_ids) <= set(track_ids[0])
    assert len(coasting_ids) <= config.coast_s * FPS, "a hidden object is reported only while its track coasts"


@pytest.mark.parametrize("pan", [-1.0, 3.0])
def test_detector_ignores_lamps_and_text_while_camera_pans(thermal_detector, pan):
    frames = render_frames([DRONE._replace(start=(150, 80), velocity=(pan + 2, 0.3))], 60, seed=22, pan=pan)
    assert_one_track_per_object(collect_track_ids(thermal_detector, frames), 1, 50)


def test_detector_keeps_track_through_a_camera_jolt(thermal_detector):
    frames = []
    for index, (image, objects) in enumerate(render_frames([DRONE], 50, seed=23)):
        shift = 40 * (index >= 25)
        shifted_objects = [truth._replace(box=(truth.box[0] + shift, *truth.box[1:])) for truth in objects]
        frames.append((np.vstack([image[:20], np.roll(image[20:], shift, axis=1)]), shifted_objects))
    assert_one_track_per_object(collect_track_ids(thermal_detector, frames), 1, 42)


@pytest.mark.parametrize("max_speed", [2, 4, 8])
def test_detector_keeps_track_while_camera_swings(thermal_detector, max_speed):
    amplitude = 50
    frames = []
    for index, (image, objects) in enumerate(
        render_frames([DRONE._replace(start=(140, 80), velocity=(1, 0.3))], 80, seed=32, size=(420, 256))
    ):
        left = amplitude + round(amplitude * np.sin(index * max_speed / amplitude))
        shifted_objects = [truth._replace(box=(truth.box[0] - left, *truth.box[1:])) for truth in objects]
        frames.append((np.vstack([image[:20, :320], image[20:, left : left + 320]]), shifted_objects))
    track_ids = collect_track_ids(thermal_detector, frames)
    # In a fast swing, the prescreener can take a burned-in letter for a moving object.
    track_ids.pop(None, None)
    assert_one_track_per_object(track_ids, 1, 70)


def test_detector_keeps_track_across_skipped_frames(thermal_detector):
    assert_one_track_per_object(collect_track_ids(thermal_detector, render_frames([DRONE], 100, seed=24), 8), 1, 8)


def test_detector_expires_track_before_association(thermal_detector):
    images = [image for image, _ in render_frames([DRONE], 40, seed=24)]
    results = process_images(thermal_detector, [(index + 60 * (index >= 20), images[index]) for index in range(40)])
    [before_gap] = results[19].detections
    [after_gap] = results[39].detections
    assert before_gap.track != after_gap.track


def test_network_reports_stationary_object(network_detector):
    frames = render_frames([Trajectory("drone", (200, 90))], 60, seed=25)
    assert_one_track_per_object(collect_track_ids(network_detector, frames), 1, 55)


def test_detector_reports_slowly_drifting_object(thermal_detector):
    frames = render_frames([Trajectory("drone", (200, 90), (0.03, 0.04))], 90, seed=26)
    assert_one_track_per_object(collect_track_ids(thermal_detector, frames), 1, 50)


def test_detector_ignores_stuck_pixels_and_hot_spots(thermal_detector):
    rows, columns = np.indices((256, 320))

    def add_defects(image):
        image = image + 170 * np.exp(-((rows - 60) ** 2 + (columns - 250) ** 2) / 8)
        image[120, 40] = 255
        image[100:103, 150:153] = 255
        return image.clip(0, 255).astype(np.uint8)

    assert not collect_track_ids(thermal_detector, render_frames([], 60, seed=27), transform=add_defects)


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: 255 - image,
        lambda image: 7900 + image.astype(np.uint16),
        lambda image: image.astype(np.float32) / 10 - 30,
        lambda image: np.where(np.arange(320) < 2, np.nan, image),
        lambda image: np.ma.masked_equal(np.where(np.arange(320) < 2, -9999, image.astype(np.int16)), -9999),
    ],
    ids=["black hot", "raw counts", "degrees", "NaN columns", "masked columns"],
)
def test_detector_is_invariant_to_pixel_units(thermal_detector, transform):
    frames = render_frames([DRONE], 20, seed=28)
    assert_one_track_per_object(collect_track_ids(thermal_detector, frames, transform=transform), 1, 15)


def test_detector_tracks_two_hundred_objects(thermal_detector):
    trajectories = [
        Trajectory(KNOWN_CLASSES[index % 3], (30 + 62 * (index % 20), 50 + 44 * (index // 20)), (1, 0.5))
        for index in range(200)
    ]
    frames = render_frames(trajectories, 9, seed=29, size=(1280, 720))
    assert_one_track_per_object(collect_track_ids(thermal_detector, frames), 200, 3)


def test_detector_reports_nothing_in_ignored_region(thermal_detector):
    frames = render_frames([DRONE, DRONE._replace(start=(60, 140))], 20, seed=30)
    track_ids = collect_track_ids(thermal_detector, frames, ignored=["0,120,320,50"])
    assert_one_track_per_object(track_ids, 1, 15)


def test_track_ids_differ_between_runs(network_detector):
    first, second = (collect_track_ids(network_detector, render_frames([DRONE], 6, seed=31))[0][0] for _ in range(2))
    assert first != second


def test_detector_accepts_blank_tiny_and_resized_frames(thermal_detector):
    shapes = [(256, 320), (1, 1), (3, 700), (61, 77)]
    images = [image for shape in shapes for image in [np.zeros(shape, np.uint8), np.full(shape, np.nan)] * 2]
    assert list(thermal_detector.track(images)) == list(map(thermal_detector.detect, images)) == [[]] * len(images)


def test_track_labels_do_not_depend_on_batching(network_detector):
    images = list(enumerate(simulate_images(45, seed=33)))
    unbatched, batched = (
        [
            classified.track_label
            for result in process_images(network_detector, images, batched=is_batched)
            for classified in result.classified
        ]
        for is_batched in (False, True)
    )
    assert unbatched == batched
    assert set(KNOWN_CLASSES) <= set(batched)


def test_stable_track_is_classified_about_once_a_second(network_detector):
    [(image, _)] = render_frames([Trajectory("drone", (200, 90))], 1, seed=25)
    results = process_images(network_detector, [(index, image) for index in range(15 * FPS)])
    decisions = [classified.decision for result in results[-5 * FPS :] for classified in result.classified]
    assert len(decisions) == 5 * FPS
    assert 4 <= len(set(map(id, decisions))) <= 6


def test_background_class_labels_no_chip_and_no_track(network_detector):
    bundle = network_detector.recognizer.bundle.replace_manifest_fields(background="drone")
    images = simulate_images(30, seed=33)
    before, after = (
        [record for records in detector.track(images) for record in records]
        for detector in (network_detector, Detector(Recognizer(bundle)))
    )
    labels = [record.label for record in before]
    assert [record.label for record in after] == [None if label == "drone" else label for label in labels] != labels
    assert {record.reason for record in after if record.best == "drone"} == {"unfamiliar"}
    assert {record.track_label for record in after} - {None} == {*KNOWN_CLASSES} - {"drone"}
    assert bundle.manifest.version >= 2, "an older node would report the class"
