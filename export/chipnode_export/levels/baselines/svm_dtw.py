"""The FLIR paper's two levels, SVMs and DTW on a `profile`, with the masses that the paper gives them."""

from itertools import combinations
from typing import Annotated, Literal, Self

import numpy as np
from msgspec import Meta, field
from sklearn.svm import SVC

from chipnode.imaging.arrays import BoolArray, FloatArray
from chipnode.recognition.cascade import UnitInterval
from chipnode.recognition.views.thermal.shape import DESCRIPTOR_SLICE, SALIENCY_INDEX
from chipnode.utils.errors import ChipnodeError
from chipnode_export.levels.base import (
    UNKNOWN_LABEL,
    Level,
    LevelScores,
    PositiveFloat,
    PositiveInt,
    TrainingExamples,
    run_scoring_nodes,
)
from chipnode_export.levels.baselines.dtw import write_dtw
from chipnode_export.levels.baselines.svm import SvmEnsemble, encode_one_vs_rest
from chipnode_export.levels.sampling import sample_balanced, select_medoids
from chipnode_export.levels.temperature import fit_inverse_temperature
from chipnode_export.onnx_graph import GraphBuilder, run_nodes

_RESIDUAL_MASS_FRACTION = 1e-3
"""The fraction of its mass that a rejected class keeps, so that the chip still has a best class."""

_MAX_OTHER = 1 - 2 * _RESIDUAL_MASS_FRACTION
"""More mass than this on `other` means that every class was rejected."""

_VOTE_GAIN = 50.0
"""An SVM's vote is tanh(this × decision value): a soft sign, so that rounding near 0 cannot flip a vote."""


class ProfileSvm(Level):
    """A level of binary SVMs. A class's mass is the logistic of its decision value, or its fraction of the votes."""

    strategy: Literal["one-against-all", "one-against-one"] = "one-against-all"
    """`one-against-all` or `one-against-one`."""
    kernel: Literal["linear", "poly", "rbf", "sigmoid"] = "linear"
    """`linear`, `poly`, `rbf` or `sigmoid`."""
    c: PositiveFloat = 1.0
    """The SVMs' regularization parameter C."""
    gamma: PositiveFloat = 1.0
    """The kernel's gamma. Profiles are centred and scaled to a mean square length of 1, so it suits any data."""
    degree: Annotated[int, Meta(ge=1, le=9)] = 3
    """The degree of the `poly` kernel."""
    offset: float = 0.0
    """The constant in the polynomial and sigmoid kernels."""
    max_chips: PositiveInt = field(default=1000, name="chips")
    """The maximum number of training chips. An SVM's training time is quadratic in it."""

    outputs_masses = True

    @property
    def max_other(self) -> float:
        return _MAX_OTHER

    def fit(self, examples: TrainingExamples) -> Self:
        """Fit the SVMs to a class-balanced sample of the standardized profiles."""
        _require_profiles(examples.views)
        indices = sample_balanced(examples.views, examples.labels, self.max_chips)
        profiles = examples.views[indices, DESCRIPTOR_SLICE].astype(np.float64)
        labels = examples.labels[indices]
        self.centre_ = profiles.mean(axis=0)
        self.scale_ = 1 / (np.sqrt(profiles.var(axis=0).sum()) + 1e-9)
        targets = encode_one_vs_rest(labels)
        if self.strategy == "one-against-one":
            self.pairs_ = np.array([first - second for first, second in combinations(np.eye(examples.class_count), 2)])
            targets = (targets > 0) @ self.pairs_.T
        kernel = {"kernel": self.kernel, "degree": self.degree, "gamma": self.gamma, "coef0": self.offset}
        svm = SVC(C=self.c, class_weight="balanced", **kernel)
        self.svms_ = SvmEnsemble(svm, (profiles - self.centre_) * self.scale_, targets)
        return self

    def write_nodes(self, graph: GraphBuilder, view: str) -> tuple[str, None]:
        profiles = graph.add_node(
            "Mul", graph.add_node("Sub", graph.slice_columns(view, DESCRIPTOR_SLICE), self.centre_), self.scale_
        )
        decision_values = self.svms_.write_nodes(graph, profiles)
        is_accepted = graph.add_node("Greater", graph.slice_columns(view, SALIENCY_INDEX), 0.0)
        if self.strategy == "one-against-all":
            probabilities = graph.add_node(
                "Reciprocal", graph.add_node("Add", graph.add_node("Exp", graph.add_node("Neg", decision_values)), 1.0)
            )
            is_accepted = graph.add_node(
                "And", is_accepted, graph.add_node("Greater", graph.add_node("ReduceMax", decision_values, [1]), 0.0)
            )
        else:
            votes = graph.add_node("Tanh", graph.add_node("Mul", decision_values, _VOTE_GAIN))
            probabilities = graph.add_node(
                "Relu", graph.add_node("Gemm", votes, self.pairs_, [len(self.pairs_.T) - 1.0])
            )
        return _write_masses(graph, graph.add_node("LpNormalization", probabilities, p=1), is_accepted), None


class ProfileDtw(Level):
    """A level of DTW against prototypes. A class's mass is exp(−d / τ), d being the distance to its nearest one."""

    prototypes_per_class: PositiveInt = field(default=5, name="patterns")
    """The maximum number of prototypes per class."""
    band: Annotated[int, Meta(ge=0, multiple_of=2)] = 32
    """The maximum offset between two matched positions."""
    extended: bool = False
    """Whether to reject each class whose mean profile is farther than `delta`, and move its mass to `other`."""
    delta: PositiveFloat | None = None
    """The paper's rejection distance δ. By default, the `delta_quantile` of the distances to class means."""
    delta_quantile: UnitInterval = field(default=0.97, name="within")
    """Without `delta`, the fraction of held-out chips that must be within δ of their own class."""

    outputs_masses = True

    def __post_init__(self) -> None:
        if self.delta is not None and not self.extended:
            raise ValueError(f"`delta` is {self.delta}, but `extended` is false; set `extended` or remove `delta`")

    @property
    def max_other(self) -> float | None:
        return _MAX_OTHER if self.extended else None

    def fit(self, examples: TrainingExamples) -> Self:
        """Select prototypes, and fit τ and δ to held-out distances, which are cached for `score_held_out`."""
        _require_profiles(examples.views)
        chips = examples[examples.is_original]
        self.held_out_distances_ = np.zeros((len(chips.labels), 1 + self.extended, examples.class_count))
        for fold in np.unique(chips.folds):
            self._select_prototypes(examples[examples.folds != fold])
            views = chips.views[chips.folds == fold]
            self.held_out_distances_[chips.folds == fold] = run_nodes(
                lambda *arguments: self._write_distances(*arguments)[0], views
            )
        self._select_prototypes(examples)
        distances = self.held_out_distances_[chips.labels != UNKNOWN_LABEL]
        labels = chips.select_known().labels
        self.tau_ = 1 / fit_inverse_temperature(-distances[:, 0], labels)
        centre_distances = distances[np.arange(len(labels)), -1, labels]
        self.delta_ = self.delta or float(np.quantile(centre_distances, self.delta_quantile, method="weibull"))
        return self

    def score_held_out(self, examples: TrainingExamples, left_out: BoolArray) -> LevelScores:
        # A class's prototypes depend on no other class, so leaving one out only drops its distances.
        rows = left_out[examples.is_original]
        is_remaining = np.isin(range(examples.class_count), examples.labels[~left_out])
        distances = self.held_out_distances_[rows][..., is_remaining]

        def write_cached_masses(graph: GraphBuilder, row: str) -> tuple[str, None]:
            unpacked = graph.add_node("Reshape", graph.slice_columns(row, DESCRIPTOR_SLICE), [-1, *distances.shape[1:]])
            return self._write_distance_masses(graph, unpacked, row), None

        saliency = examples.views[left_out & examples.is_original, SALIENCY_INDEX]
        return run_scoring_nodes(write_cached_masses, np.hstack([saliency, distances.reshape(len(distances), -1)]))

    def write_nodes(self, graph: GraphBuilder, view: str) -> tuple[str, None]:
        distances, prototype_distances = self._write_distances(graph, view)
        graph.store_prototypes(graph.add_node("Neg", prototype_distances), self.prototypes_, self.labels_)
        return self._write_distance_masses(graph, distances, view), None

    def _select_prototypes(self, examples: TrainingExamples) -> None:
        class_views = [examples.views[examples.labels == label] for label in range(examples.class_count)]
        medoids = [views[select_medoids(views, self.prototypes_per_class)] for views in class_views]
        self.prototypes_ = np.vstack(medoids)
        self.labels_ = np.repeat(np.arange(len(medoids)), [len(views) for views in medoids])
        self.centres_ = np.array([views.mean(axis=0) for views in class_views])

    def _write_distance_masses(self, graph: GraphBuilder, distances: str, view: str) -> str:
        probabilities = graph.add_node(
            "Softmax", graph.add_node("Mul", graph.add_node("Gather", distances, 0, axis=1), -1 / self.tau_)
        )
        saliency = graph.add_node("Greater", graph.slice_columns(view, SALIENCY_INDEX), 0.0)
        if self.extended:
            is_within_delta = graph.add_node("LessOrEqual", graph.add_node("Gather", distances, 1, axis=1), self.delta_)
            return _write_masses(graph, probabilities, graph.add_node("And", is_within_delta, saliency))
        # Without `extended` there is no mass on `other`, so a chip with no salient object gets it on the frame.
        has_object = graph.add_node("Where", saliency, 1.0, 0.0)
        class_masses = graph.add_node("Pad", graph.add_node("Mul", probabilities, has_object), [0, 0, 0, 1])
        return graph.add_node("Concat", class_masses, graph.add_node("Sub", 1.0, has_object), axis=1)

    def _write_distances(self, graph: GraphBuilder, view: str) -> tuple[str, str]:
        """Add the nodes for the DTW distances to each class and to each prototype, and return their names.

        A class's distance is to its nearest prototype, `[n, 1, classes]`. If `extended`, the distance to its mean
        follows, `[n, 2, classes]`.
        """
        class_count = len(self.centres_)
        prototype_count = len(self.prototypes_)
        references = np.vstack([self.prototypes_, self.centres_]) if self.extended else self.prototypes_
        distances = write_dtw(
            graph, graph.slice_columns(view, DESCRIPTOR_SLICE), references[:, DESCRIPTOR_SLICE], self.band
        )
        # Pad shorter column lists by repetition, which does not change their minimum.
        columns = [np.flatnonzero(self.labels_ == label) for label in range(class_count)]
        columns += [np.array([column]) for column in range(prototype_count, len(references))]
        table = np.array([np.resize(class_columns, max(map(len, columns))) for class_columns in columns])
        grouped = graph.add_node("Gather", distances, table.reshape(-1, class_count, table.shape[1]), axis=1)
        return graph.add_node("ReduceMin", grouped, [3], keepdims=0), graph.slice_columns(
            distances, slice(0, prototype_count)
        )


def _require_profiles(views: FloatArray) -> None:
    if views.ndim != 2:
        raise ChipnodeError(
            f"`profile-svm` and `profile-dtw` require a view of kind `profile`, not one of shape {views.shape[1:]}"
        )


def _write_masses(graph: GraphBuilder, probabilities: str, is_accepted: str) -> str:
    """Add nodes that keep `probabilities` where `is_accepted`, and move the remaining mass to `other`."""
    class_masses = graph.add_node(
        "Mul", probabilities, graph.add_node("Where", is_accepted, 1.0, _RESIDUAL_MASS_FRACTION)
    )
    other_mass = graph.add_node("ReduceSum", graph.add_node("Sub", probabilities, class_masses), [1])
    return graph.add_node("Pad", graph.add_node("Concat", class_masses, other_mass, axis=1), [0, 0, 0, 1])
