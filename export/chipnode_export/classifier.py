"""`ChipClassifier`, which wraps a recipe as a scikit-learn classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from chipnode.imaging.arrays import FloatArray, ImageArray
from chipnode.recognition.bundle import Scale
from chipnode.recognition.decision import Decision
from chipnode.recognition.recognizer import Recognizer
from chipnode.utils.errors import ChipnodeError
from chipnode_export.dataset import ChipDataset
from chipnode_export.training.bundling import train_bundle
from chipnode_export.training.recipe import load_recipe

ChipArrays = Sequence[ImageArray] | ImageArray
"""A list of arrays `[h, w]` or `[h, w, 2]` of any sizes, or a stack of them."""


@dataclass(eq=False, repr=False)
class ChipClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier that trains as `chipnode train` does, and predicts through a node's cascade."""

    recipe: str | Path = "sar"
    """A built-in recipe's name, or a TOML file."""
    accept: float | None = None
    """The maximum fraction of known chips that get a label. It disables the error limits that are not set."""
    unknown_label: Any = None
    """The label that `predict` returns for a rejected chip. With `None`, it returns the best class."""
    max_wrong: float | None = None
    """The maximum error rate of each predicted label, on chips of known classes."""
    max_unknown: float | None = None
    """The maximum fraction of unknown samples that get a label."""
    scale: Scale | None = None
    """A radar chip's unit: amplitude, power or decibels. This and the limits default to the recipe's."""
    estimator: BaseEstimator | None = None
    """A scikit-learn classifier for the recipe's level of kind `estimator`, or else to replace the recipe's levels."""

    # With scikit-learn's metadata routing on, `fit` gets these without a call to `set_fit_request`.
    __metadata_request__fit = {"groups": True, "unknown": True}  # noqa: RUF012

    def fit(self, X: ChipArrays, y: ArrayLike, groups: ArrayLike | None = None, unknown: ChipArrays = ()) -> Self:
        """Train a bundle, store it as `bundle_`, and return `self`.

        Args:
            X: The training chips.
            y: Each chip's label, of any type.
            groups: Each chip's group. A group stays in one cross-validation fold.
            unknown: Chips that should be rejected.

        Raises:
            ChipnodeError: A parameter or a chip is invalid, or a class has too few chips.
        """
        recipe = load_recipe(self.recipe).apply_overrides(self.max_wrong, self.max_unknown, self.accept, self.scale)
        recipe = recipe.apply_estimator(self.estimator)
        labels = column_or_1d(y)
        dataset = ChipDataset(list(X), labels, None if groups is None else column_or_1d(groups))
        unknown_dataset = ChipDataset(list(unknown), names=[f"unknown chip {index}" for index in range(len(unknown))])
        self.bundle_ = train_bundle(dataset, recipe, unknown_dataset)
        self.classes_ = np.unique(labels)
        return self

    def classify(self, X: ChipArrays, *, masses: bool = False) -> list[Decision]:
        """Return the decisions that a node would publish for the chips `X`, with labels as strings.

        With `masses`, each decision includes its masses.
        """
        check_is_fitted(self)
        # An onnxruntime session cannot be pickled, so the Recognizer is not cached.
        return Recognizer(self.bundle_).classify(X, masses=masses)

    def predict(self, X: ChipArrays) -> NDArray[Any]:
        """Return one label per chip of `X`, of the type that was passed to `fit`.

        Raises:
            ChipnodeError: A chip is blank or invalid, and `unknown_label` is `None`.
        """
        decisions = self.classify(X)
        labels = {str(label): label for label in self.classes_}
        if self.unknown_label is not None:
            predictions = [labels.get(decision.label or "", self.unknown_label) for decision in decisions]
            # With a mix of strings and numbers, NumPy would convert every label to a string.
            has_mixed_types = isinstance(self.unknown_label, str) != isinstance(self.classes_[0], str)
            return np.array(predictions, object if has_mixed_types else None)
        for index, decision in enumerate(decisions):
            if decision.best is None:
                cause = f"invalid: {decision.detail}" if decision.detail else "blank"
                raise ChipnodeError(f"chip {index} is {cause}; remove it, or set unknown_label")
        return np.array([labels[str(decision.best)] for decision in decisions], self.classes_.dtype)

    def score(self, X: ChipArrays, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of `predict(X)` against `y`, weighted by `sample_weight`.

        Unlike scikit-learn's default, this allows `unknown_label` to differ in type from the other labels.
        """
        is_correct = self.predict(X).astype(object) == np.asarray(y, object).ravel()
        return float(
            np.average(is_correct, weights=None if sample_weight is None else np.asarray(sample_weight, float))
        )

    def predict_proba(self, X: ChipArrays) -> FloatArray:
        """Return the class probabilities of the chips `X`, `[n, classes]`, in the order of `classes_`.

        Mass that is assigned to no class is divided equally among the classes.
        """
        decisions = self.classify(X, masses=True)
        class_masses = np.zeros((len(decisions), len(self.classes_)))
        for row, decision in zip(class_masses, decisions, strict=True):
            if decision.masses:
                row[:] = [decision.masses[str(label)] for label in self.classes_]
        unassigned_masses = np.maximum(1 - class_masses.sum(axis=1, keepdims=True), 0)
        probabilities: FloatArray = class_masses + unassigned_masses / len(self.classes_)
        return probabilities

    def save(self, path: str | Path) -> None:
        """Write the fitted bundle to `path`, for `chipnode serve` to load."""
        check_is_fitted(self)
        self.bundle_.save(path)
