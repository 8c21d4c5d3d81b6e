"""Error limits on trained bundles: the recorded metrics and notes, and recalibration."""

import re

import numpy as np
import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from chipnode import ChipnodeError, Recognizer
from chipnode.cli.summary import format_bundle_summary
from chipnode.recognition.bundle import Bundle
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.dataset import ChipDataset
from chipnode_export.evaluation.evaluator import evaluate_chips
from chipnode_export.evaluation.report import evaluate_alternative_limits
from chipnode_export.simulation import radar, thermal
from chipnode_export.training.bundling import build_bundle, train_bundle
from chipnode_export.training.fitting import fit_levels
from chipnode_export.training.recalibration import recalibrate_bundle
from chipnode_export.training.recipe import load_recipe
from tests.harness import PROJECT_ROOT

OLD_BUNDLE_PATH = PROJECT_ROOT / "tests/stored/recipes-v1/sar.chipnode"
RECIPE = load_recipe("hpsmcf")
RECIPE = replace(RECIPE, levels=[replace(level, search={"components": [12]}) for level in RECIPE.levels[:2]])


def simulate_vehicles(chips_per_class, seed, classes=radar.KNOWN_CLASSES):
    return [chip for label in classes for chip in radar.simulate_chips(label, chips_per_class, seed)], np.repeat(
        classes, chips_per_class
    ).tolist()


TRAINING_DATA = simulate_vehicles(30, 0)
TEST_DATA = simulate_vehicles(30, 1)
UNKNOWN_CHIPS = list(radar.simulate_chips(radar.UNKNOWN_CLASS, 30, 1))


def recalibrate(bundle, limits, chips=(), labels=(), unknown=()):
    evaluation = evaluate_chips(Recognizer(bundle), ChipDataset(chips, labels), ChipDataset(unknown))
    return recalibrate_bundle(evaluation, limits)


def measure_bundle(bundle, chips=TEST_DATA, unknown=UNKNOWN_CHIPS):
    return evaluate_chips(Recognizer(bundle), ChipDataset(*chips), ChipDataset(unknown)).compute_metrics()


def format_summary(bundle):
    return " ".join(format_bundle_summary(bundle).split())


@pytest.fixture(scope="module")
def fit_result():
    return fit_levels(ChipDataset(*TRAINING_DATA), RECIPE)


@pytest.fixture(scope="module")
def bundle(fit_result):
    return build_bundle(fit_result, RECIPE)


def test_recalibrate_matches_training_and_is_reversible(fit_result, bundle):
    strict = recalibrate(bundle, ErrorLimits(0.02, 0.01, 0.6))
    trained = build_bundle(fit_result, replace(RECIPE, max_wrong=0.02, max_unknown=0.01, accept=0.6))
    assert strict.manifest.policy == trained.manifest.policy != bundle.manifest.policy
    assert strict.graphs == trained.graphs == bundle.graphs
    assert recalibrate(strict, ErrorLimits()).id == bundle.id


def test_recalibrate_preserves_manifest_and_attachments(bundle):
    recalibrated = recalibrate(
        bundle.replace_manifest_fields(scale="db").with_attachment("more", b"kept"), ErrorLimits(0.1, 0.5)
    )
    assert (recalibrated.manifest.scale, recalibrated.manifest.version, recalibrated.attachments["more"]) == (
        "db",
        3,
        b"kept",
    )


def test_alternative_limits_match_calibrate_and_evaluate(bundle):
    bundle = recalibrate(bundle, current_limits := ErrorLimits(0.01, 0.05, 0.7))
    rows = evaluate_alternative_limits(
        evaluate_chips(Recognizer(bundle), ChipDataset(*TEST_DATA), ChipDataset(UNKNOWN_CHIPS))
    )
    assert [row.limits for row in rows if row.is_current] == [current_limits]
    assert len({row.test_metrics.accepted for row in rows}) > 1
    for row, recorded in list(zip(rows, bundle.manifest.training["other_limits"], strict=True))[::2]:
        recalibrated = recalibrate(bundle, row.limits)
        assert to_builtins(row.held_out_metrics).items() <= recalibrated.manifest.training["cross_validation"].items()
        assert to_builtins(row.held_out_metrics).items() <= recorded.items()
        assert to_builtins(row.test_metrics).items() <= to_builtins(measure_bundle(recalibrated)).items()


def test_recalibrate_metrics_match_recognizer_decisions(bundle):
    chips = [*TEST_DATA[0], np.zeros((64, 64))]
    labels = [*TEST_DATA[1], "carrier"]
    recalibrated = recalibrate(bundle, ErrorLimits(1, 1, 0.8), chips, labels)
    reported = recalibrated.manifest.training["cross_validation"]
    decisions = Recognizer(recalibrated).classify(chips)
    assert reported["accepted"] == np.mean([decision.label is not None for decision in decisions])
    assert reported["accepted"] == pytest.approx(0.8, abs=0.01)
    assert reported["by_class"] == to_builtins(measure_bundle(recalibrated, (chips, labels)).by_class)


def test_held_out_metrics_count_gated_chips_as_rejected():
    chips = [chip for label in thermal.KNOWN_CLASSES for chip in thermal.simulate_chips(label, 16)]
    for row in range(0, len(chips), 2):
        chips[row] = np.random.default_rng(row).normal(100, 3, (96, 96))
    labels = np.repeat(thermal.KNOWN_CLASSES, 16).tolist()
    bundle = train_bundle(ChipDataset(chips, labels), replace(load_recipe("svm-dtw"), accept=0.97))
    assert bundle.manifest.training["cross_validation"]["accepted"] <= 0.5
    assert measure_bundle(bundle, (chips, labels)).accepted <= 0.5
    assert "chipnode classify --explain" in format_summary(bundle)


def test_recalibrate_ignores_training_chips_of_any_dtype(bundle, caplog):
    mixed_data = (
        [*TEST_DATA[0], *(chip.astype(np.float64) for chip in TRAINING_DATA[0][:7])],
        TEST_DATA[1] + TRAINING_DATA[1][:7],
    )
    assert (measure_bundle(bundle).seen_chip_count, measure_bundle(bundle, mixed_data).seen_chip_count) == (0, 7)
    assert recalibrate(bundle, ErrorLimits(), *mixed_data).id == recalibrate(bundle, ErrorLimits(), *TEST_DATA).id
    assert "7 chips of DATA" in caplog.text
    with pytest.raises(ChipnodeError, match="DATA"):
        recalibrate(bundle, ErrorLimits(), *TRAINING_DATA)


def test_recalibrate_requires_new_chips_for_old_bundle():
    old_bundle = Bundle.load(OLD_BUNDLE_PATH)
    assert measure_bundle(old_bundle).seen_chip_count is None
    assert "--accept 0.97" in format_summary(old_bundle)
    with pytest.raises(ChipnodeError, match="DATA"):
        recalibrate(old_bundle, ErrorLimits())
    conservative = recalibrate(old_bundle, ErrorLimits(), *TEST_DATA)
    assert "--max-unknown 1" in format_summary(conservative)
    assert 0.5 < measure_bundle(conservative).accepted < 0.8
    with_unknown = recalibrate(conservative, ErrorLimits(), unknown=UNKNOWN_CHIPS)
    metrics = measure_bundle(
        with_unknown, simulate_vehicles(30, 2), list(radar.simulate_chips(radar.UNKNOWN_CLASS, 30, 2))
    )
    assert min(metrics.accepted, metrics.precision) > 0.85
    assert metrics.rejected >= 0.7
    assert with_unknown.graphs == old_bundle.graphs


def test_two_classes_get_conservative_gate_and_note():
    bundle = train_bundle(ChipDataset(*simulate_vehicles(20, 0, radar.KNOWN_CLASSES[:2])), RECIPE)
    assert bundle.manifest.training["cross_validation"]["accepted"] == 0.75
    assert all(text in format_summary(bundle) for text in ("two classes", "75%", "--max-unknown 1"))


@pytest.mark.parametrize(
    ("labels", "groups", "cause"),
    [
        (np.random.default_rng(0).permutation(TRAINING_DATA[1]), None, "over 5%"),
        (TRAINING_DATA[1], np.arange(90) // 15, "6 groups"),
    ],
)
def test_zero_coverage_note_gives_cause_and_working_limits(labels, groups, cause):
    bundle = train_bundle(ChipDataset(TRAINING_DATA[0], labels, groups), RECIPE)
    assert measure_bundle(bundle).accepted == 0
    assert cause in format_summary(bundle)
    options, coverage_percent = re.search(
        r"`chipnode calibrate` with (.*) would accept (\d+)%", format_summary(bundle)
    ).groups()
    option_values = {name: float(value) for name, value in re.findall(r"--(\S+) (\S+)", options)}
    relaxed = recalibrate(
        bundle, ErrorLimits.from_options(*map(option_values.get, ("max-wrong", "max-unknown", "accept")))
    )
    assert 30 <= int(coverage_percent) == round(100 * relaxed.manifest.training["cross_validation"]["accepted"])


def test_note_counts_missing_objects_by_class(bundle):
    chips, labels = (column[::12] for column in TEST_DATA)
    recalibrated = recalibrate(bundle, ErrorLimits(), chips, labels)
    missing_objects = recalibrated.manifest.training["missing_objects"]
    assert missing_objects.keys() == {*labels}
    assert all(f"{count} more of {label}" in format_summary(recalibrated) for label, count in missing_objects.items())
    assert bundle.manifest.training["missing_objects"] == {}


def test_chips_far_from_training_sizes_get_no_label(bundle):
    chip = TRAINING_DATA[0][0]
    chips = [np.pad(chip, 752, "reflect"), chip, chip[44:52, 44:52], np.pad(chip, ((0, 0), (752, 752)), "reflect")]
    scene, regular, tiny, strip = Recognizer(bundle).classify(chips)
    assert regular.level
    for decision in scene, tiny, strip:
        assert (decision.outcome, decision.reason, decision.best) == ("cannot_recognize", "unfamiliar", None)
        assert "size" in decision.detail
