"""Fitting a recipe's levels to labelled chips. Its choices and settings are selected by grouped cross-validation."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from chipnode.imaging.arrays import FloatArray
from chipnode.recognition.batch import clean_chips
from chipnode.recognition.preprocessing.cleaning import ChipFormat
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.progress import iter_with_progress
from chipnode_export.dataset import EMPTY_DATASET, ChipDataset, FingerprintArray, compute_fingerprints, encode_groups
from chipnode_export.levels.accuracy import SIGNIFICANT_Z_SCORE, AccuracyScorer
from chipnode_export.levels.base import GATED_SCORE, LabelArray, Level, LevelScores
from chipnode_export.training.cross_validation import CrossValidationSplit
from chipnode_export.training.recipe import LevelConfig, Recipe

_MAX_TRIAL_CHIPS = 1200
"""The maximum number of chips on which an option is evaluated, which bounds the time of adaptation."""

_SUFFICIENT_ACCURACY = 0.97
"""The first level's balanced accuracy from which the recipe's options are not evaluated."""

_MIN_LEVEL_GAIN = 0.01
"""The minimum gain in balanced accuracy for which an optional level is kept."""
_GATED_FRACTION_MARGIN = 0.05
"""The difference in the fraction of gated chips that by itself keeps or drops an optional level."""


_SAMPLE_VIEW_COUNT = 64
"""The approximate number of training views that are kept to verify a level's exported graph."""


@dataclass
class FittedLevel:
    """A level fitted to every chip, with the scores that its calibration needs."""

    level: Level
    held_out_scores: LevelScores
    """The scores of each chip and unknown example, from a fit without its fold."""
    left_out_class_scores: LevelScores | None
    """The scores of each known chip, from a fit without its class. `None` with two classes."""
    sample_views: FloatArray
    """Some training views, on which to check the exported graph."""


@dataclass
class FitResult:
    """A recipe's levels, fitted but not yet calibrated."""

    recipe: Recipe
    """The recipe, as training adapted it to the chips."""
    choices: dict[str, str]
    classes: tuple[str, ...]
    labels: LabelArray
    """Each chip's class index, followed by `UNKNOWN_LABEL` for each unknown example."""
    groups: LabelArray
    """Each chip's and unknown example's group id. Near duplicates have the same id."""
    levels: list[FittedLevel]
    fingerprints: FingerprintArray
    chip_format: ChipFormat
    tracks: LabelArray
    """Each chip's and unknown example's track id. Chips of one object have the same id."""
    chip_sides: list[int]
    """The longer side of each known chip, in pixels."""


def fit_levels(dataset: ChipDataset, recipe: Recipe, unknown: ChipDataset = EMPTY_DATASET) -> FitResult:
    """Fit and cross-validate the levels: the expensive part of training, which does not depend on the error limits.

    Args:
        dataset: Labelled chips of the classes to learn.
        recipe: The levels to fit, and the choices to make.
        unknown: Examples that should be rejected. Their labels are ignored.

    Raises:
        ChipnodeError: A chip is unusable or unlabelled, a class has too few chips, or the recipe does not suit them.
    """
    if "" in dataset.labels:
        raise ChipnodeError(f"{dataset.names[dataset.labels.index('')]} has an empty label; set its label")
    chips = dataset.load_chips() + unknown.load_chips()
    names = dataset.names + unknown.names
    cleaned, chip_format = clean_chips(chips, names, recipe.modality, recipe.scale)
    labels = dataset.labels + [""] * len(unknown)
    split = CrossValidationSplit.from_dataset(ChipDataset(cleaned, labels, dataset.groups + unknown.groups, names))
    recipe, choices, levels = _adapt_and_fit_levels(recipe, split)
    fingerprints = compute_fingerprints(chips)
    tracks = encode_groups(dataset.tracks + unknown.tracks)
    sides = [max(chip.shape[:2]) for chip in cleaned[: len(dataset)]]
    return FitResult(
        recipe, choices, split.classes, split.labels, split.groups, levels, fingerprints, chip_format, tracks, sides
    )


def _adapt_and_fit_levels(
    recipe: Recipe, split: CrossValidationSplit
) -> tuple[Recipe, dict[str, str], list[FittedLevel]]:
    """Adapt `recipe` and fit its levels. Return the adapted recipe, the choices made, and the kept levels."""
    first_level = _fit_level(recipe.levels[0], recipe, split)
    scorer = AccuracyScorer(split.labels, split.groups)
    choices = {choice.name: choice.default for choice in recipe.choices}
    if choices and should_adapt_recipe(first_level.held_out_scores.class_scores, scorer):
        adapted, choices = adapt_recipe(recipe, split)
        if adapted is not recipe:
            recipe = adapted
            first_level = _fit_level(adapted.levels[0], adapted, split)
    configs = recipe.levels[:1]
    levels = [first_level]
    for config in iter_with_progress(recipe.levels[1:], "Fitting further levels"):
        level = _fit_level(config, recipe, split)
        if config.optional and not should_keep_level(level.held_out_scores, levels[-1].held_out_scores, scorer):
            choices[f"level `{config.name}`"] = "left out, as it gains too little"
        else:
            configs.append(config)
            levels.append(level)
    for number, level in enumerate(levels, start=1):
        choices |= {f"level {number} {subject}": choice for subject, choice in level.level.choices.items()}
    views = {config.view: recipe.views[config.view] for config in configs}
    return replace(recipe, views=views, levels=configs, choices=[]), choices, levels


def _fit_level(config: LevelConfig, recipe: Recipe, split: CrossValidationSplit) -> FittedLevel:
    """Fit a level for each combination of `config.search`, and return the most accurate one."""
    examples = split.compute_examples(recipe.views[config.view], recipe.get_augmentations(config))
    scorer = AccuracyScorer(split.labels, split.groups)
    trials = (
        (level, level.fit(examples).cross_validate(examples))
        for level in iter_with_progress(config.create_candidates(), f"Settings of {config.name}")
    )
    level, held_out = max(trials, key=lambda trial: scorer.compute_accuracy(trial[1].class_scores))
    sample = examples.views[: len(split.labels) : max(1, len(split.labels) // _SAMPLE_VIEW_COUNT)].copy()
    return FittedLevel(level, held_out, level.score_left_out_classes(examples), sample)


def should_adapt_recipe(held_out_scores: FloatArray, scorer: AccuracyScorer) -> bool:
    """Return whether the first level's `held_out_scores` allow a gain, with enough errors to measure it."""
    return scorer.has_enough_errors(held_out_scores) and scorer.compute_accuracy(held_out_scores) < _SUFFICIENT_ACCURACY


def adapt_recipe(recipe: Recipe, split: CrossValidationSplit) -> tuple[Recipe, dict[str, str]]:
    """Make each of `recipe.choices` in order, by cross-validating the first level on a sample of `split`.

    An option is selected only if its gain exceeds its standard error by `min_gain`.

    Returns:
        The adapted recipe, and the selected option's name for each choice.
    """
    split = split.subsample(_MAX_TRIAL_CHIPS)
    selected_options = {}
    scorer = AccuracyScorer(split.labels, split.groups)

    def cross_validate_recipe(recipe: Recipe) -> FloatArray:
        config = recipe.levels[0]
        examples = split.compute_examples(recipe.views[config.view], recipe.get_augmentations(config))
        return config.create_candidates()[0].create_trial().fit(examples).cross_validate(examples).class_scores

    scores = cross_validate_recipe(recipe)
    for choice in iter_with_progress(recipe.choices, "Adapting the recipe"):
        baseline = (recipe, scores)
        selected_options[choice.name] = choice.default
        best_gain = choice.min_gain
        for name, option in iter_with_progress(choice.options.items(), f"Choosing {choice.name}"):
            candidate = baseline[0].apply_option(option)
            candidate_scores = cross_validate_recipe(candidate)
            gain, standard_error = scorer.compute_gain(baseline[1], candidate_scores)
            if gain - standard_error > best_gain:
                recipe = candidate
                scores = candidate_scores
                selected_options[choice.name] = name
                best_gain = gain - standard_error
    return recipe, selected_options


def should_keep_level(scores: LevelScores, previous_scores: LevelScores, scorer: AccuracyScorer) -> bool:
    """Return whether an optional level justifies its cost.

    If there are too few errors to measure a gain, the level is kept, as it also helps to reject unknown samples. But
    its fixed gate is final, so the known chips that the gate rejects count against the level.

    Args:
        scores: The level's held-out scores.
        previous_scores: Those of the level before it.
        scorer: The scorer for the chips' labels and groups.
    """
    gated_increase = _compute_gated_fraction(scores, scorer) - _compute_gated_fraction(previous_scores, scorer)
    if gated_increase < -_GATED_FRACTION_MARGIN or not scorer.has_enough_errors(previous_scores.class_scores):
        return gated_increase < _GATED_FRACTION_MARGIN
    gain, standard_error = scorer.compute_gain(previous_scores.class_scores, scores.class_scores)
    return gain - SIGNIFICANT_Z_SCORE * standard_error - max(gated_increase, 0) > _MIN_LEVEL_GAIN


def _compute_gated_fraction(scores: LevelScores, scorer: AccuracyScorer) -> float:
    """Return the fraction of known chips that a fixed gate rejects: a noise test that no threshold affects."""
    return (
        0.0
        if scores.open_set_scores is None
        else float(np.mean(scores.open_set_scores[scorer.is_known] == GATED_SCORE))
    )
