"""Bundles trained on the evaluation data, cached for all benchmarks and tests.

The cache is the directory CHIPNODE_BUNDLES, if that is set. Empty it when the training code changes.
"""

import atexit
import fcntl
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from benchmarks.utils import get_list_path
from chipnode import Recognizer
from chipnode_export.calibration.data import CalibrationData
from chipnode_export.calibration.error_limits import ErrorLimits
from chipnode_export.calibration.threshold_selection import apply_limits
from tests.harness import run_cli


def get_cache_directory():
    """Return the cache directory. A temporary one is exported to child processes, so that they do not retrain."""
    if not os.environ.get("CHIPNODE_BUNDLES"):
        os.environ["CHIPNODE_BUNDLES"] = directory = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, directory)
    return Path(os.environ["CHIPNODE_BUNDLES"])


def get_bundle_path(name, recipe="sar"):
    """Return the path of the bundle that `chipnode train` builds from the list `NAME-train` with `recipe`."""
    path = get_cache_directory() / f"{name}-{recipe}.chipnode"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            run_cli("train", get_list_path(f"{name}-train"), "--recipe", recipe, "--out", path, timeout=None)
    return path


@cache
def load_recognizer(name, recipe="sar", accept=None):
    """Return a recognizer for `get_bundle_path(name, recipe)`, recalibrated to the coverage `accept` if given."""
    return (
        recalibrate_to_coverage(load_recognizer(name, recipe), accept)
        if accept
        else Recognizer.load(get_bundle_path(name, recipe))
    )


def recalibrate_to_coverage(recognizer, coverage):
    """Return `recognizer` recalibrated as by `--accept COVERAGE`, which disables both error limits."""
    return Recognizer(
        apply_limits(
            recognizer.bundle,
            CalibrationData.from_bundle(recognizer.bundle),
            ErrorLimits.from_options(None, None, coverage),
        )
    )
