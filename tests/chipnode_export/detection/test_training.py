"""`train`, `evaluate`, `calibrate` and `compare` on box lists."""

import json
from collections import Counter

import cv2
import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

import chipnode_export
from chipnode import ChipnodeError, Detector, Recognizer
from chipnode.detection.storage import CONFIG_FILE, GRAPH_FILE, DiscriminatorRecord, StoredDetector
from chipnode.files.annotations import LabelledBox, LabelledFrame, read_boxes
from chipnode.geometry.boxes import is_inside_any, xywh_to_cxcywh
from chipnode.recognition.bundle import Bundle
from chipnode.tracking.config import TrackerConfig
from chipnode_export import frame_loader
from chipnode_export.annotated_boxes import group_by_file, stack_xywh
from chipnode_export.calibration.track_data import HeldOutTracks
from chipnode_export.dataset_loader import drop_rare_box_classes, load_known_dataset
from chipnode_export.detection.chip_mining import mine_clutter_boxes
from chipnode_export.detection.importing import import_detector
from chipnode_export.detection.training import mask_ignored_regions, train_box_detector
from chipnode_export.evaluation.comparison import compare_evaluations
from chipnode_export.evaluation.evaluator import evaluate_chips
from chipnode_export.frame_loader import crop_labelled_chips, iter_clip_frames
from chipnode_export.simulation import video
from tests.harness import PROJECT_ROOT, run_cli


@pytest.fixture(scope="module")
def box_list(tmp_path_factory):
    return video.write_clips(tmp_path_factory.mktemp("clips"), (11, 12), 50)


def write_variant(box_list, name, transform_rows):
    header, *rows = box_list.read_text().splitlines()
    path = box_list.with_name(name)
    path.write_text("\n".join([header, *transform_rows(rows)]))
    return path


def test_evaluate_reports_detection_and_tracking_metrics(video_bundle, box_list):
    metrics = json.loads(run_cli("evaluate", video_bundle, box_list, "--json").stdout)
    assert metrics["found_f1"] > 0.9
    assert metrics["named_f1"] > 0.75
    assert metrics["false_per_frame"] < 0.05
    assert metrics["ap50"] > metrics["map50_95"] > 0
    assert min(metrics["ap50"], metrics["map50"], metrics["idf1"]) > 0.7
    assert metrics["hota"] > 0.5
    box_count = len(box_list.read_text().splitlines()) - 1
    assert [metrics[key] for key in ("frames", "boxes", "chips", "objects")] == [100, box_count, box_count, 6]


def test_evaluate_omits_identity_metrics_without_track_column(video_bundle, box_list):
    path = box_list.with_name("untracked.csv")
    path.write_text(box_list.read_text().replace("track", "note", 1))
    metrics = chipnode_export.evaluate(video_bundle, path).to_dict()
    assert {"ap50", "idf1", "hota"} & metrics.keys() == {"ap50"}


def test_evaluate_measures_only_detection_on_boxes_of_other_classes(thermal_bundle, box_list):
    result = run_cli("evaluate", thermal_bundle, box_list)
    assert float(result.stdout.split()[1]) > 0.8
    assert "only detection" in result.stderr


def test_calibrate_keeps_detector_and_replaces_held_out_tracks(video_bundle, box_list, tmp_path):
    run_cli("calibrate", video_bundle, box_list, "--accept", "0.9", "--out", tmp_path / "new.chipnode")
    detector = StoredDetector.from_bundle(Bundle.load(tmp_path / "new.chipnode"))
    assert detector == StoredDetector.from_bundle(Bundle.load(video_bundle)) is not None
    tracks = HeldOutTracks.from_bundle(Bundle.load(tmp_path / "new.chipnode"))
    assert (len({*tracks.groups}), len({*tracks.objects})) == (2, 6)


def test_compare_evaluations_rejects_bundle_without_detector(video_bundle, box_list):
    bundle = Bundle.load(video_bundle)
    dataset = load_known_dataset([box_list], "thermal").select_indices(range(30))
    old, new = (
        evaluate_chips(Recognizer(candidate), dataset) for candidate in (bundle, bundle.without_attachment(CONFIG_FILE))
    )
    assert compare_evaluations(old, new, dataset.groups, []).outcome == "worse"
    assert compare_evaluations(new, old, dataset.groups, []).outcome == "same"


def test_compare_rejects_bundle_that_detects_nothing(video_bundle, box_list, tmp_path):
    bundle = Bundle.load(video_bundle)
    detector = StoredDetector.from_bundle(bundle)
    tracker_config = TrackerConfig(candidate_threshold=1, moving_threshold=1, stationary_threshold=1)
    StoredDetector(replace(detector.record, tracker=tracker_config), detector.graph).attach_to(bundle, 16).save(
        tmp_path / "new.chipnode"
    )
    result = run_cli("compare", video_bundle, tmp_path / "new.chipnode", box_list, "--json", check=False)
    comparison = json.loads(result.stdout)
    assert (comparison["verdict"], comparison["changes"]["score"]["change"]) == ("worse", 0)
    assert (comparison["old"]["found_f1"] > 0.9, comparison["new"]["found_f1"]) == (True, 0)


def test_train_reuses_detector_on_boxes_of_one_class(video_bundle, box_list):
    path = write_variant(
        box_list, "one-class.csv", lambda rows: [f"{row.rpartition(',')[0]},craft" for row in rows[:30]]
    )
    bundle = chipnode_export.train(path, recipe="thermal", accept=0.97, detector=video_bundle)
    assert bundle.attachments[GRAPH_FILE] == Bundle.load(video_bundle).attachments[GRAPH_FILE]
    assert [*bundle.manifest.training["cross_validation"]["by_class"]] == ["craft"]
    assert bundle.manifest.training["cross_validation"]["accepted"] > 0.8
    assert (bundle.manifest.classes, bundle.manifest.background) == (("clutter", "craft"), "clutter")
    assert bundle.manifest.training["chips"][1] > 30, "the detector's own boxes add chips"
    image, _ = next(video.simulate_frames(50, seed=11))
    assert "craft" in [record.label for record in Detector(Recognizer(bundle)).detect(image)]


def test_train_with_detector_rejects_boxes_outside_their_frames(video_bundle, box_list):
    path = write_variant(box_list, "outside.csv", lambda _: ["clip-11.avi,0,1,1000,1000,9,9,drone"])
    with pytest.raises(ChipnodeError, match="add a class"):
        chipnode_export.train(path, recipe="thermal", detector=video_bundle)


def test_import_detector_accepts_stored_discriminator():
    result = import_detector(PROJECT_ROOT / "tests/stored/release-0.2.0/detector.chipnode", "thermal")
    assert isinstance(result.detector.record, DiscriminatorRecord)


def test_import_detector_rejects_unusable_files(video_bundle, thermal_bundle, box_list):
    for path, modality in [
        (thermal_bundle, "thermal"),
        (video_bundle, "sar"),
        (box_list, "thermal"),
        (box_list.with_name("missing.onnx"), "thermal"),
    ]:
        with pytest.raises(ChipnodeError, match=f"--detector {path}"):
            import_detector(path, modality)


def test_detector_config_of_unknown_kind_is_rejected(video_bundle):
    bundle = Bundle.load(video_bundle)
    config = json.loads(bundle.attachments[CONFIG_FILE])
    with pytest.raises(msgspec.ValidationError, match="kind"):
        msgspec.convert(config, DiscriminatorRecord)  # This is the schema of release 0.2.0.
    with pytest.raises(ChipnodeError, match="future"):
        Detector(Recognizer(bundle.with_attachment(CONFIG_FILE, json.dumps(config | {"kind": "future"}).encode())))


@pytest.mark.parametrize("effort", [0, -1, float("nan")])
def test_train_rejects_invalid_effort(box_list, effort):
    with pytest.raises(ChipnodeError, match=f"--detector-effort.*{effort}"):
        chipnode_export.train(box_list, recipe="thermal", detector_effort=effort)


def test_crop_labelled_chips_samples_video_evenly(box_list, monkeypatch):
    monkeypatch.setattr(frame_loader, "MIN_SAMPLED_CHIPS_PER_CLASS", 1)
    monkeypatch.setattr(frame_loader, "MAX_VIDEO_CHIP_COUNT", 30)
    entries, chips = crop_labelled_chips(read_boxes(box_list), "thermal")
    assert len(chips) == 30
    assert len({entry.group for entry in entries}) == 2
    frame_indices = [int(entry.path.name.partition("#")[2]) for entry in entries if entry.label == "drone"]
    assert np.allclose(frame_indices, [0, 10, 20, 30, 40] * 2, atol=8)


def test_crop_labelled_chips_stratifies_still_images_by_class_and_group(tmp_path, monkeypatch):
    """Each image has nine cars, of widths 20 to 28 px, and three people. Only the first has a kite."""
    monkeypatch.setattr(frame_loader, "MIN_SAMPLED_CHIPS_PER_CLASS", 2)
    boxes = [LabelledBox(30, 30, 20 + index, 20, "car" if index < 9 else "person") for index in range(12)]
    frames = [LabelledFrame(tmp_path / f"{index}.png", None, f"site-{index % 5}", (*boxes,)) for index in range(45)]
    frames[0] = frames[0]._replace(boxes=(*boxes, LabelledBox(0, 0, 20, 20, "kite")))
    for frame in frames:
        cv2.imwrite(frame.path, np.random.default_rng(0).integers(255, size=(96, 96), dtype=np.uint8))
    monkeypatch.setattr(frame_loader, "MAX_STILL_CHIP_COUNT", 541)
    assert len(crop_labelled_chips(frames, "thermal")[0]) == 541

    monkeypatch.setattr(frame_loader, "MAX_STILL_CHIP_COUNT", 61)
    entries, chips = crop_labelled_chips(frames, "thermal")
    expected_counts = {("kite", "site-0"): 1}
    for index in range(5):
        expected_counts |= {("car", f"site-{index}"): 9, ("person", f"site-{index}"): 3}
    assert Counter((entry.label, entry.group) for entry in entries) == expected_counts
    assert len({chip.shape for entry, chip in zip(entries, chips, strict=True) if entry.label == "car"}) > 3
    assert crop_labelled_chips(frames, "thermal")[0] == entries


def test_group_by_file_merges_frames_that_two_lists_annotate(box_list):
    frames = read_boxes(box_list)
    first_list = [frame._replace(boxes=frame.boxes[:2]) for frame in frames]
    second_list = [frame._replace(boxes=frame.boxes[1:]) for frame in frames]
    assert [frame for clip in group_by_file(first_list + second_list) for frame in clip] == frames


def test_mine_clutter_boxes_avoids_annotated_boxes(box_list):
    frames = read_boxes(box_list)[::25]
    for frame, clutter in zip(frames, mine_clutter_boxes(frames, "thermal", "linear"), strict=True):
        assert clutter.boxes
        assert not is_inside_any(
            xywh_to_cxcywh(stack_xywh(frame.boxes)), xywh_to_cxcywh(stack_xywh(clutter.boxes))
        ).any()


def test_mask_ignored_regions_keeps_annotated_boxes(box_list):
    frame = read_boxes(box_list)[0]._replace(
        boxes=(LabelledBox(2, 2, 3, 3, "drone"),), ignored=(LabelledBox(0, 0, 10, 10, "ignore"),)
    )
    assert mask_ignored_regions(np.ones((20, 20), np.uint8), frame).mask.sum() == 100 - 9


def test_drop_rare_box_classes_keeps_their_boxes_for_detector(box_list, caplog):
    path = write_variant(box_list, "rare.csv", lambda rows: [rows[0].rpartition(",")[0] + ",kite", *rows[1:30]])
    dataset = drop_rare_box_classes(load_known_dataset([path], "thermal"), 5)
    assert len(dataset.labels) == len(dataset.load_chips()) == 29
    assert "kite" not in dataset.labels
    assert "kite" in [box.label for box in dataset.frames[0].boxes]
    assert "kite" in caplog.text


def test_train_box_detector_rejects_too_few_boxes(box_list):
    with pytest.raises(ChipnodeError, match=r"\b3\b.*--detector"):
        train_box_detector(read_boxes(box_list)[:1], "thermal", "linear", 1)


def test_iter_clip_frames_rejects_frame_beyond_video(box_list):
    with pytest.raises(ChipnodeError, match=r"\b50\b.*\b90\b"):
        list(iter_clip_frames([read_boxes(box_list)[0]._replace(frame=90)]))


def test_iter_clip_frames_rejects_damaged_frame_only_if_annotated(box_list, tmp_path):
    clip = read_boxes(box_list)[:20]
    content = bytearray(clip[0].path.read_bytes())
    jpeg_offsets = [offset for offset in range(len(content)) if content.startswith(b"\xff\xd8\xff", offset)]
    content[jpeg_offsets[10] : jpeg_offsets[11] - 16] = bytes(jpeg_offsets[11] - 16 - jpeg_offsets[10])
    (tmp_path / "damaged.avi").write_bytes(content)
    clip = [frame._replace(path=tmp_path / "damaged.avi") for frame in clip]
    with pytest.raises(ChipnodeError, match=r"\b10\b"):
        list(iter_clip_frames(clip))
    assert len(list(iter_clip_frames(clip[:10] + clip[11:]))) == 19
