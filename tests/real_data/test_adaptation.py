"""Minimum accuracy of the recipes on data unlike MSTAR. `python -m benchmarks.adaptation` has the slow cases."""

import pytest

from benchmarks.adaptation import CASES
from benchmarks.bundles import load_recognizer
from benchmarks.error_limits import measure_error_rates
from benchmarks.utils import load_chips
from chipnode import Recognizer
from chipnode_export.calibration.data import CalibrationData
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.calibration.threshold_selection import apply_limits

pytestmark = pytest.mark.usefixtures("data")


@pytest.mark.parametrize("case", ["`ground`", "`air`", "`shapes`", "`aircraft`"])
def test_recipes_reach_min_accuracy_without_tuning(case):
    measure_accuracy, min_accuracy = CASES[case]
    assert measure_accuracy() >= min_accuracy


@pytest.fixture(scope="module")
def ground_rates():
    """The error rates on `ground-test` with `max_unknown` disabled."""
    bundle = load_recognizer("ground", "thermal").bundle
    recognizer = Recognizer(
        apply_limits(bundle, CalibrationData.from_bundle(bundle), ErrorLimits.from_options(None, 1, None))
    )
    return measure_error_rates(recognizer, load_chips("ground-test"))[0]


def test_ground_wrong_rate_is_low(ground_rates):
    assert ground_rates.wrong_rate <= 0.07


def test_ground_coverage_is_high(ground_rates):
    assert ground_rates.coverage >= 0.6


def test_adaptation_keeps_sar_views_on_mstar():
    assert set(load_recognizer("ten", "sar").manifest.views) == {"target"}
