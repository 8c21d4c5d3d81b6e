"""Evaluation metrics, and the HTML report as a browser renders it."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import msgspec
import numpy as np
import pytest
from playwright.sync_api import expect

from chipnode import Recognizer
from chipnode.files.annotations import LabelledBox, LabelledFrame
from chipnode.pipeline.api import Detector
from chipnode_export.calibration.data import CalibrationData
from chipnode_export.calibration.threshold_selection import AcceptanceMetrics, apply_limits
from chipnode_export.dataset import ChipDataset
from chipnode_export.evaluation.detection import evaluate_detection
from chipnode_export.evaluation.evaluator import evaluate_chips
from chipnode_export.evaluation.report import evaluate_alternative_limits, render_report
from chipnode_export.simulation import radar
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recipe import Recipe
from tests.browser import assert_no_overflow
from tests.harness import PROJECT_ROOT, run_cli

LABELS = [label for label in radar.KNOWN_CLASSES for _ in range(20)]


@pytest.fixture(scope="module")
def evaluation(sar_bundle, radar_chips):
    """Three carriers are labelled as tanks, one truck is blank, and five tanks are among the unknown."""
    chips = [*radar_chips[:60], np.zeros((9, 9))]
    labels = ["tank"] * 3 + LABELS[3:] + ["truck"]
    return evaluate_chips(
        Recognizer.load(sar_bundle), ChipDataset(chips, labels), ChipDataset([*radar_chips[60:], *radar_chips[20:25]])
    )


@pytest.fixture
def open_report(page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))

    def open_report(evaluation, title="a title", unknown_label="crane", groups=None, detection=None):
        names = [Path(label, f"{row}.png") for row, label in enumerate(evaluation.dataset.labels)]
        known = ChipDataset(evaluation.dataset.chips, evaluation.dataset.labels, groups, names)
        count = len(evaluation.unknown_dataset)
        unknown = ChipDataset(
            evaluation.unknown_dataset.chips, [unknown_label] * count, names=[f"{unknown_label}.png"] * count
        )
        html = render_report(replace(evaluation, dataset=known, unknown_dataset=unknown), title, detection=detection)
        (tmp_path / "report.html").write_text(html)
        page.goto((tmp_path / "report.html").as_uri())
        assert_no_overflow(page, exempt=".scroll, svg text")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert "nan%" not in page.inner_text("body")
        return page

    yield open_report
    assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_metrics_match_recognizer_decisions(evaluation):
    decisions = evaluation.recognizer.classify(evaluation.dataset.chips)
    assert evaluation.known.decisions == decisions
    accepted_is_correct = [
        decision.label == label
        for decision, label in zip(decisions, evaluation.dataset.labels, strict=True)
        if decision.label
    ]
    metrics = evaluation.compute_metrics()
    assert metrics.accuracy == pytest.approx(57 / 61)
    assert metrics.balanced_accuracy == pytest.approx((1 + 20 / 23 + 20 / 21) / 3)
    assert (metrics.accepted, metrics.precision) == pytest.approx(
        (len(accepted_is_correct) / 61, np.mean(accepted_is_correct))
    )
    assert metrics.rejected == [decision.label for decision in evaluation.unknown.decisions].count(None) / 25
    assert sum(metrics.exit_fractions) == pytest.approx(60 / 61)
    assert metrics.level_accuracies[-1] == pytest.approx(57 / 61)


def test_evaluate_chips_keeps_order_of_mixed_sizes(sar_bundle, radar_chips):
    chips = [chip[row % 3 :] for row, chip in enumerate([*radar_chips[:60]] * 5)]
    assert (
        min(evaluate_chips(Recognizer.load(sar_bundle), ChipDataset(chips, LABELS * 5)).compute_level_accuracies())
        > 0.95
    )


def test_report_limits_table_matches_calibrate(open_report, tmp_path):
    def read_percentages(row):
        return [float(text.rstrip("%")) for text in row.locator(".number").all_inner_texts()]

    def approximate_percentages(metrics):
        fractions = metrics.accepted, 1 - metrics.precision, 1 - metrics.rejected
        return pytest.approx([100 * fraction for fraction in fractions], abs=0.011)

    evaluation = evaluate_synthetic_classes(list("abcd"), unknown=40, count=60, noise=2.5)
    evaluation.recognizer.bundle.save(tmp_path / "old")
    page = open_report(evaluation)
    assert read_percentages(page.locator("#limits .current"))[3:] == approximate_percentages(
        evaluation.compute_metrics()
    )
    alternative_row = page.locator("#limits tbody tr", has_text="--max-wrong 0.2")
    assert read_percentages(alternative_row)[0] > read_percentages(page.locator("#limits .current"))[0]
    options = " ".join(alternative_row.locator("code").all_inner_texts()).split()
    run_cli("calibrate", tmp_path / "old", *options, "--out", tmp_path / "new")
    calibrated = Recognizer.load(tmp_path / "new")
    assert read_percentages(alternative_row)[:3] == approximate_percentages(
        SimpleNamespace(**calibrated.manifest.training["cross_validation"])
    )
    calibrated_evaluation = evaluate_chips(calibrated, evaluation.dataset, evaluation.unknown_dataset)
    assert read_percentages(alternative_row)[3:] == approximate_percentages(calibrated_evaluation.compute_metrics())


def test_alternative_limits_reject_background_class(evaluation):
    recognizer = Recognizer(evaluation.recognizer.bundle.replace_manifest_fields(background="carrier"))
    evaluation = evaluate_chips(recognizer, evaluation.dataset)
    [row] = (row for row in evaluate_alternative_limits(evaluation) if row.is_current)
    assert row.test_metrics.accepted == evaluation.compute_metrics().accepted < 0.7


def test_alternative_limits_separate_stored_background_chips_as_calibrate_does(evaluation):
    # A bundle from release 0.2.0 stores its background class among the known chips.
    bundle = evaluation.recognizer.bundle.replace_manifest_fields(background="carrier")
    row = evaluate_alternative_limits(evaluate_chips(Recognizer(bundle), evaluation.dataset))[-1]
    record = apply_limits(bundle, CalibrationData.from_bundle(bundle), row.limits).manifest.training
    assert row.held_out_metrics == msgspec.convert(record["cross_validation"], AcceptanceMetrics)


def test_report_shows_accept_of_old_bundle(open_report, radar_chips):
    recognizer = Recognizer.load(PROJECT_ROOT / "tests/stored/bundle-v1.chipnode")
    page = open_report(evaluate_chips(recognizer, ChipDataset(radar_chips[:2], recognizer.classes[:2])))
    assert f"--accept {recognizer.manifest.training['recipe']['accept']}" in page.inner_text("#no-limits")
    assert f"> {recognizer.policy.exits[0].alone:.3g}" in page.inner_text("#levels")


def test_report_lists_all_errors_and_samples_each_confusion_and_group(open_report, sar_bundle, radar_chips):
    """Sixty carrier chips in two groups are labelled as trucks, one tank as a truck, and one truck as a tank."""
    chips = [*radar_chips[:20]] * 3 + [radar_chips[20], radar_chips[40]]
    groups = ["many"] * 59 + ["one", "", ""]
    page = open_report(
        evaluate_chips(Recognizer.load(sar_bundle), ChipDataset(chips, ["truck"] * 61 + ["tank"])), groups=groups
    )
    assert page.inner_text("#wrong-count").startswith("62 known chips")
    assert page.locator("#wrong summary").all_inner_texts()[0] == "truck → carrier: 60"
    listed_paths = page.locator("#wrong li code").all_text_contents()
    assert sorted(int(Path(path).stem) for path in listed_paths) == [*range(62)]
    assert set(page.locator("#wrong .file").all_inner_texts()[:4]) > {"59.png", "60.png", "61.png"}


def test_report_shows_confusion_levels_and_errors(open_report, evaluation):
    page = open_report(evaluation)
    assert page.inner_text("#accuracy b") == f"{57 / 61:.2%}"
    rows = [row.locator("td").all_inner_texts() for row in page.locator("#confusion tbody tr").all()]
    assert rows == [["17", "", "", ""], ["3", "20", "", ""], ["", "", "20", "1"]]
    assert page.locator("#confusion thead th").last.inner_text() == "no class"
    rejected_rows = [row for row, decision in enumerate(evaluation.known.decisions) if decision.label is None]
    listed_paths = page.locator("#rejected-chips li code").all_text_contents()
    assert sorted(int(Path(path).stem) for path in listed_paths) == rejected_rows
    limit_rows = [tuple(row.locator(".number").all_inner_texts()) for row in page.locator("#limits tbody tr").all()]
    assert len({*limit_rows}) == len(limit_rows)
    page.set_viewport_size({"width": 390, "height": 700})
    assert page.eval_on_selector_all(".scroll", "boxes => boxes.every(box => box.scrollWidth == box.clientWidth)")
    assert f"{evaluation.compute_metrics().exit_fractions[0]:.2%}" in page.inner_text("#levels")
    files = page.locator("#wrong .file").all_inner_texts()
    assert sorted(files) == ["0.png", "1.png", "2.png", "60.png"]
    assert "accepted as tank" in page.inner_text("#accepted-unknown")


def test_report_renders_when_all_chips_are_rejected(open_report, sar_bundle):
    chips = [np.zeros((8, 8)), np.full((1, 900), np.nan)]
    page = open_report(
        evaluate_chips(Recognizer.load(sar_bundle), ChipDataset(chips, ["tank", "tank"]), ChipDataset(chips))
    )
    assert page.inner_text("#precision b") == "n/a"


def evaluate_synthetic_classes(classes, unknown=0, count=5, noise=0.3):
    """Return an evaluation of synthetic classes, each a random pattern plus noise. The test labels are reversed."""
    rng = np.random.default_rng(0)
    patterns = rng.normal(20, 1, (len(classes), 8, 8)).repeat(count, axis=0)
    labels = np.repeat(classes, count).tolist()
    level = {"name": classes[0], "kind": "pca-svm", "view": "all"}
    recipe = {"modality": "sar", "views": {"all": {"kind": "crop", "size": 8}}, "levels": [level]}
    bundle = train_bundle(ChipDataset(rng.normal(patterns, noise), labels), msgspec.convert(recipe, Recipe))
    chips = rng.normal(patterns, noise)
    return evaluate_chips(Recognizer(bundle), ChipDataset(chips, labels[::-1]), ChipDataset(chips[:unknown]))


def test_report_keeps_class_names_visible_with_70_classes(open_report):
    page = open_report(evaluate_synthetic_classes([f"vehicle {index}" for index in range(70)]))
    assert page.locator("#confusion tbody tr").count() == 70
    assert page.eval_on_selector(".scroll", "box => box.scrollWidth == box.clientWidth")
    assert "--unknown" in page.inner_text(".note")
    page.set_viewport_size({"width": 390, "height": 700})
    corner = page.locator("#confusion tbody tr:last-child td:last-child")
    corner.evaluate("cell => cell.scrollIntoView({block: 'end', inline: 'end'})")
    for name in page.locator("#confusion thead th").last, page.locator("#confusion tbody th").last:
        expect(name).to_be_in_viewport()


def test_report_shows_detection_errors_first(open_report, evaluation, tmp_path):
    """Annotate two copies of a frame: one with exactly its detections, and one with only an empty corner."""
    directory = PROJECT_ROOT / "tests/stored/release-0.2.0"
    recognizer = Recognizer.load(directory / "detector.chipnode")
    image = cv2.imread(str(directory / "still.png"), cv2.IMREAD_UNCHANGED)
    boxes = tuple(LabelledBox(*detection.box, "object") for detection in Detector(recognizer).detect(image))
    frames = [
        LabelledFrame(tmp_path / "found.png", None, "", boxes),
        LabelledFrame(tmp_path / "missed.png", None, "", (LabelledBox(0, 0, 2, 2, "object"),)),
    ]
    for frame in frames:
        cv2.imwrite(str(frame.path), image)
    page = open_report(evaluation, detection=evaluate_detection(recognizer, frames))
    recall = len(boxes) / (len(boxes) + 1)
    assert page.locator(".tile b").all_inner_texts()[:2] == [f"{recall:.2%}", "50.00%"]
    assert page.locator("#missed .file").all_inner_texts() == ["missed.png"]
    assert page.locator("#false .file").all_inner_texts() == ["missed.png"] * len(boxes)
    assert page.get_attribute("#missed rect.error", "width") == "2"
    assert f"{100 * recall:.2f},50.00" in page.get_attribute("#curve polyline", "points").split()


def test_report_escapes_user_text(open_report):
    markup = "\"><i id=injected>{{ 7 * 7 }} & '" + "long" * 40
    evaluation = evaluate_synthetic_classes([markup, "plain\u202e"], unknown=1)
    page = open_report(evaluation, title=markup, unknown_label=markup)
    assert "\u202e" not in page.content()
    assert page.locator("#confusion tbody th").last.text_content() == "plain\\u202e"
    assert page.inner_text("header p").endswith("· 1 unknown chip")
    assert page.locator("#injected").count() == 0
    assert page.title() == page.locator("#confusion tbody th").first.text_content() == markup
