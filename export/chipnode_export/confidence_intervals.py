"""Confidence bounds for samples that are correlated within tracks and within groups."""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betaincinv, stdtrit

from chipnode.imaging.arrays import BoolArray, FloatArray, IndexArray

CONFIDENCE_LEVEL = 0.75
"""The probability that the true rate is below the result of `compute_upper_bound`."""

_PRIOR_CLUSTER_COUNT = 4
"""The weight of a prior correlation, as a number of tracks or groups that contain an event."""


class Correlation(NamedTuple):
    """The intraclass correlation of a binary event, such as an error, at two nested levels."""

    within_track: float
    """The correlation between two samples of one track."""
    within_group: float
    """The correlation between two samples of one group and of different tracks."""

    @classmethod
    def estimate(cls, events: BoolArray, groups: IndexArray, tracks: IndexArray, prior: Correlation) -> Self:
        """Measure the correlation of `events`, shrunk towards `prior` if few tracks or groups contain one.

        Each estimate compares the mean product of residuals over a cluster's pairs with that over independent pairs,
        which removes the bias from estimating the rate. With a single group, its tracks are taken as independent.

        Args:
            events: Whether the event occurred for each sample.
            groups: Each sample's group id.
            tracks: Each sample's track id. A track lies within one group.
            prior: The result if there are no events.
        """
        residuals = events - events.mean()
        track_pairs = _sum_pair_products(residuals, tracks)
        group_pairs = _sum_pair_products(residuals, groups) - track_pairs
        independent_pairs = _sum_pair_products(residuals, np.zeros_like(groups)) - group_pairs - track_pairs
        has_one_group = not independent_pairs[1]
        baseline_sum, baseline_count = group_pairs if has_one_group else independent_pairs

        def estimate_level(pairs: FloatArray, clusters: IndexArray, prior_value: float) -> float:
            product_sum, pair_count = pairs
            weight = min(np.count_nonzero(np.bincount(clusters, flags)) for flags in (events, ~events))
            if not (weight and pair_count and baseline_count):
                return prior_value
            baseline = baseline_sum / baseline_count
            value = np.clip((product_sum / pair_count - baseline) / (residuals.var() - baseline), 0, 1)
            return float((weight * value + _PRIOR_CLUSTER_COUNT * prior_value) / (weight + _PRIOR_CLUSTER_COUNT))

        within_group = 0.0 if has_one_group else estimate_level(group_pairs, groups, prior.within_group)
        return cls(max(estimate_level(track_pairs, tracks, prior.within_track), within_group), within_group)

    def compute_design_effect(self, track_peers: FloatArray, group_peers: FloatArray) -> FloatArray:
        """Return the variance of a rate relative to that among independent samples.

        Args:
            track_peers: The mean number of other samples in a sample's track.
            group_peers: The same for its group, including those of its track.
        """
        return 1 + self.within_track * track_peers + self.within_group * (group_peers - track_peers)

    def compute_effective_size(self, groups: IndexArray, tracks: IndexArray) -> float:
        """Return the number of independent samples that estimate a rate as precisely as these samples do."""
        return len(groups) / float(self.compute_design_effect(_count_peers(tracks), _count_peers(groups)).mean())


DEFAULT_CORRELATION = Correlation(within_track=0.5, within_group=0.05)
"""The prior with no data. A long track counts as 2 independent samples, and a group of many tracks as 20."""


def _count_peers(clusters: IndexArray) -> FloatArray:
    """Return, for each sample, the number of other samples with its id in `clusters`."""
    return np.bincount(clusters)[clusters] - 1.0


def nest_ids(outer_ids: IndexArray, inner_ids: IndexArray) -> IndexArray:
    """Return consecutive ids for the distinct pairs of an outer and an inner id, which are not negative."""
    return np.unique(outer_ids * (inner_ids.max(initial=0) + 1) + inner_ids, return_inverse=True)[1]


def _sum_pair_products(values: FloatArray, clusters: IndexArray) -> FloatArray:
    """Return the sum of the products of `values` over the ordered pairs within `clusters`, and the number of pairs."""
    return np.array([np.square(np.bincount(clusters, values)).sum() - values @ values, _count_peers(clusters).sum()])


def compute_upper_bound(rate: float, effective_size: float) -> float:
    """Return the Jeffreys upper bound on a rate, at `CONFIDENCE_LEVEL`.

    Args:
        rate: The observed rate.
        effective_size: The number of independent samples that the observations are worth.
    """
    return float(betaincinv(rate * effective_size + 0.5, (1 - rate) * effective_size + 0.5, CONFIDENCE_LEVEL))


class ConfidenceInterval(NamedTuple):
    """An estimate, and the half-width of its confidence interval."""

    mean: float
    margin: float

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin


def compute_mean_interval(values: FloatArray, groups: IndexArray, confidence: float = 0.95) -> ConfidenceInterval:
    """Return Student's interval for the mean of `values`, with a cluster-robust standard error.

    Args:
        values: One value per chip.
        groups: Each chip's group id. With a single group, the margin is infinite.
        confidence: The probability that the interval contains the true mean.
    """
    mean = float(values.mean())
    group_count = len(np.unique(groups))
    if group_count < 2:
        return ConfidenceInterval(mean, math.inf)
    standard_error = math.sqrt(
        np.square(np.bincount(groups, values - mean)).sum() * group_count / (group_count - 1)
    ) / len(values)
    return ConfidenceInterval(mean, float(stdtrit(group_count - 1, (1 + confidence) / 2)) * standard_error)
