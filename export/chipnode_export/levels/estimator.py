"""A level that fits a user's scikit-learn classifier, and exports it with skl2onnx."""

import warnings
from typing import Any, Self

import numpy as np
from msgspec import field
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.pipeline import Pipeline

from chipnode.imaging.arrays import FloatArray
from chipnode.utils.errors import ChipnodeError
from chipnode_export.levels.base import Level, TrainingExamples
from chipnode_export.levels.onnx_model import OnnxClassifier, are_probabilities
from chipnode_export.levels.open_set import TemplateGate
from chipnode_export.onnx_graph import OPSET, GraphBuilder

_CHECKED_ROW_COUNT = 100
"""The maximum number of training rows on which the exported graph is compared with the classifier."""

_MIN_AGREEMENT = 0.9
"""The fraction of those rows whose best class must be the classifier's prediction.

It allows for float32 rounding, and for classifiers such as `SVC` that predict by votes and not by their scores.
"""

_REMEDY = "replace that step, or register a converter with skl2onnx.update_registered_converter"


class EstimatorLevel(Level):
    """A level that fits a clone of a scikit-learn classifier to the flattened view, `[n, values]`."""

    estimator: Any = None
    """The classifier, which `Recipe.apply_estimator` sets."""
    use_open_set_gate: bool = field(default=True, name="familiarity")
    """Whether to compute an open-set score: the view's highest correlation with a training template."""

    def fit(self, examples: TrainingExamples) -> Self:
        known = examples.select_known()
        rows = known.views.reshape(len(known.views), -1)
        classifier = clone(self.estimator).fit(rows, known.labels)
        sample = np.random.default_rng(0).choice(rows, min(len(rows), _CHECKED_ROW_COUNT), replace=False)
        self.model_ = _export_classifier(classifier, sample)
        self.outputs_probabilities_ = are_probabilities(self.model_.run(sample))
        self.gate_ = TemplateGate(known.views, known.labels) if self.use_open_set_gate else None
        self.is_negated_ = False
        scores = self.compute_scores(sample).class_scores
        agreement = np.mean(scores.argmax(axis=1) == classifier.predict(sample))
        if known.class_count == 2 and agreement < 0.5:
            # skl2onnx exports the decision values of a two-class SVC with the opposite sign.
            self.is_negated_ = True
            agreement = 1 - agreement
        if scores.shape[1] != known.class_count or agreement < _MIN_AGREEMENT:
            raise ChipnodeError(
                f"skl2onnx exports `estimator` incorrectly: the graph has {scores.shape[1]} scores for "
                f"{known.class_count} classes, and matches {agreement:.0%} of its predictions; use another classifier"
            )
        return self

    def write_nodes(self, graph: GraphBuilder, view: str) -> tuple[str, str | None]:
        logits = self.model_.write_logits(graph, self.model_.write_nodes(graph, view), self.outputs_probabilities_)
        if self.is_negated_:
            logits = graph.add_node("Neg", logits)
        return logits, self.gate_.write_nodes(graph, view) if self.gate_ else None


def validate_estimator(estimator: object) -> None:
    """Check `estimator` as far as is possible without fitting it.

    Raises:
        ChipnodeError: It is not a scikit-learn classifier, or skl2onnx has no converter for it or for a pipeline step.
    """
    if not isinstance(estimator, BaseEstimator) or not is_classifier(estimator):
        raise ChipnodeError(
            f"`estimator` is {estimator!r}; pass an instance of a scikit-learn classifier, such as LogisticRegression()"
        )
    _check_converters(estimator)


def _check_converters(estimator: BaseEstimator) -> None:
    # skl2onnx imports most of scikit-learn, which the built-in levels do not need, and some of those modules warn.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        from skl2onnx import get_model_alias

    try:
        get_model_alias(type(estimator))
    except RuntimeError:
        raise ChipnodeError(
            f"`estimator` cannot be exported: skl2onnx has no converter for {type(estimator).__name__}; {_REMEDY}"
        ) from None
    if isinstance(estimator, Pipeline):
        for _, step in estimator.steps:
            if isinstance(step, BaseEstimator):
                _check_converters(step)


def _export_classifier(classifier: BaseEstimator, sample: FloatArray) -> OnnxClassifier:
    from skl2onnx import to_onnx

    try:
        # The converters read attributes that scikit-learn deprecates, which a user cannot change.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model = to_onnx(classifier, sample[:1], target_opset={"": OPSET, "ai.onnx.ml": 1})
        return OnnxClassifier(model, None, sample[:2], 1.0)
    except Exception as error:  # The errors of skl2onnx's converters share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise ChipnodeError(f"`estimator` cannot be exported ({type(error).__name__}: {cause}); {_REMEDY}") from error
