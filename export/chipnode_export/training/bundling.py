"""Building a bundle from fitted levels: calibration, ONNX export and threshold selection."""

import logging
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec
import numpy as np

from chipnode.imaging.arrays import FloatArray
from chipnode.recognition.bundle import Bundle, Manifest, ManifestLevel, compute_checksum
from chipnode.recognition.cascade import ExitPolicy, ExitThresholds
from chipnode.recognition.session import OnnxSession
from chipnode.utils.errors import ChipnodeError
from chipnode_export.calibration.calibrated_level import CalibratedLevel
from chipnode_export.calibration.chip_sizes import select_chip_side_range
from chipnode_export.calibration.data import CalibrationData, CalibrationSample
from chipnode_export.calibration.error_limits import DEFAULT_ACCEPT, ErrorLimits
from chipnode_export.calibration.threshold_search import fit_mu
from chipnode_export.calibration.threshold_selection import apply_limits
from chipnode_export.dataset import EMPTY_DATASET, ChipDataset
from chipnode_export.levels.base import UNKNOWN_LABEL, Level, LevelScores
from chipnode_export.onnx_graph import export_model
from chipnode_export.training.fitting import FitResult, FittedLevel, fit_levels
from chipnode_export.training.recipe import ADAPTED_FIELDS, LevelConfig, Recipe

log = logging.getLogger(__name__)


TOLERANCE = 5e-3
"""The maximum absolute difference between a graph's float32 masses and its estimator's."""


@dataclass
class ExportedLevel:
    """A calibrated level, and its ONNX graph."""

    estimator: CalibratedLevel
    graph: bytes


def train_bundle(dataset: ChipDataset, recipe: Recipe, unknown: ChipDataset = EMPTY_DATASET) -> Bundle:
    """Fit, calibrate and export the levels of `recipe`. `fit_levels` describes the arguments and errors."""
    return build_bundle(fit_levels(dataset, recipe, unknown), recipe)


def build_bundle(fit: FitResult, recipe: Recipe, background: str | None = None) -> Bundle:
    """Build a bundle from the levels of `fit`, under the policy and the error limits of `recipe`.

    The class `background`, if given, is never output as a label.

    Raises:
        ChipnodeError: A limit is outside (0, 1], or a graph fails `verify_graph`.
    """
    limits = ErrorLimits.from_options(recipe.max_wrong, recipe.max_unknown, recipe.accept)
    recipe = msgspec.structs.replace(recipe, **{key: getattr(fit.recipe, key) for key in ADAPTED_FIELDS})
    exported = [
        export_level(level, fit, recipe, config.name) for level, config in zip(fit.levels, recipe.levels, strict=True)
    ]
    held_out = _build_calibration_data(fit, [level.estimator for level in exported])
    chip_counts = np.bincount(held_out.known.labels)
    if limits.max_unknown == 1 and chip_counts.min() < recipe.recommended_chip_count:
        log.warning(
            "a class has only %d chips; below about %d (`enough_chips`) this recipe accepts many unknown samples, "
            "so add chips or pass --max-unknown",
            *(chip_counts.min(), recipe.recommended_chip_count),
        )
    mu = recipe.mu
    if mu is None:
        mu = fit_mu(held_out.known) if recipe.policy == "hierarchy" else 1.0
    manifest = Manifest(
        modality=recipe.modality,
        scale=fit.chip_format.scale,
        bands=fit.chip_format.bands,
        chip_side_range=select_chip_side_range(fit.chip_sides, recipe.modality),
        classes=fit.classes,
        background=background,
        views=recipe.views,
        levels=tuple(
            ManifestLevel(config.name, config.view, f"level-{number}.onnx", compute_checksum(level.graph))
            for number, (config, level) in enumerate(zip(recipe.levels, exported, strict=True), start=1)
        ),
        policy=ExitPolicy((ExitThresholds(),) * len(exported), mu),
        training={
            "chipnode": version("chipnode"),
            "recipe": msgspec.to_builtins(recipe, enc_hook=repr),
            "settings": [
                _encode_settings(level.level, config) for level, config in zip(fit.levels, recipe.levels, strict=True)
            ],
            "choices": fit.choices,
            "chips": chip_counts.tolist(),
            "unknown_chips": int((fit.labels == UNKNOWN_LABEL).sum()),
        },
    )
    return apply_limits(Bundle(manifest, tuple(level.graph for level in exported)), held_out, limits)


def export_level(fitted: FittedLevel, fit: FitResult, recipe: Recipe, name: str) -> ExportedLevel:
    """Calibrate a level on its held-out scores, export it, and verify the graph.

    Args:
        fitted: The level, one of `fit.levels`.
        fit: The source of the labels, groups and classes.
        recipe: The source of the open-set gate's settings.
        name: The level's name, for the error message.

    Raises:
        ChipnodeError: The graph fails `verify_graph`.
    """
    estimator = CalibratedLevel(fitted.level, (1 - DEFAULT_ACCEPT) * recipe.open_set_fraction, recipe.steepness)
    estimator.fit(fitted.held_out_scores, fit.labels, fit.groups)
    graph = export_model(estimator, fitted.sample_views.shape[1:], len(fit.classes) + 2)
    verify_graph(graph, estimator, fitted.sample_views, name)
    return ExportedLevel(estimator, graph)


def _encode_settings(level: Level, config: LevelConfig) -> dict[str, Any]:
    """Return the settings of `level` that `config` gives or searches over, under their recipe keys."""
    settings = msgspec.to_builtins(level, enc_hook=repr)
    return {key: value for key, value in settings.items() if key in config.settings | config.search}


def _build_calibration_data(fit: FitResult, estimators: list[CalibratedLevel]) -> CalibrationData:
    def compute_evidence(scores: list[LevelScores]) -> FloatArray:
        return np.array(
            [level.compute_masses(level_scores) for level, level_scores in zip(estimators, scores, strict=True)],
            np.float32,
        )

    is_unknown = fit.labels == UNKNOWN_LABEL
    full_sample = CalibrationSample(
        compute_evidence([level.held_out_scores for level in fit.levels]),
        np.where(is_unknown, 0, fit.labels),
        fit.groups,
        fit.tracks,
    )
    known_sample = full_sample.select(~is_unknown)
    left_out_scores = [level.left_out_class_scores for level in fit.levels if level.left_out_class_scores]
    return CalibrationData(
        [level.max_other for level in estimators],
        known_sample,
        known_sample._replace(evidence=compute_evidence(left_out_scores)) if left_out_scores else None,
        full_sample.select(is_unknown) if is_unknown.any() else None,
        fit.fingerprints,
    )


def verify_graph(graph: bytes, estimator: CalibratedLevel, views: FloatArray, name: str) -> None:
    """Check that `graph` gives the masses of `estimator` on `views`, both in a batch and for a single chip.

    Raises:
        ChipnodeError: A mass differs by more than `TOLERANCE`. The message identifies the level by `name`.
    """
    # Blends of two views lie between the classes, where masses are most sensitive to an export error.
    views = np.concatenate([views, (views + views[::-1]) / 2])
    session = OnnxSession(graph)
    expected = estimator.transform(views)
    max_difference = np.abs(np.vstack([session(views) - expected, session(views[:1]) - expected[:1]])).max()
    if not max_difference <= TOLERANCE:
        raise ChipnodeError(
            f"the graph of the level {name!r} differs from its estimator by a mass of {max_difference:.2g}, "
            f"over the limit of {TOLERANCE}; use another kind of level or other settings"
        )
