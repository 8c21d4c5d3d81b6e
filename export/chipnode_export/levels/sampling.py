"""Subsampling of training chips, which bounds the cost of training and inference."""

import numpy as np
from sklearn.metrics import euclidean_distances

from chipnode.imaging.arrays import FloatArray, IndexArray
from chipnode_export.levels.base import LabelArray

_MIN_ROWS_PER_CLASS = 5
_MEDOID_CANDIDATES = 512
"""The approximate maximum number of rows that are medoid candidates, which keeps the search linear in the rows."""


def sample_balanced(views: FloatArray, labels: LabelArray, count: int) -> IndexArray:
    """Return the sorted indices of `count` distinct `views`, sampled evenly over `labels`.

    `count` is raised to at least `_MIN_ROWS_PER_CLASS` per class.
    """
    distinct_rows = list({(hash(view.tobytes()), labels[row]): row for row, view in enumerate(views)}.values())
    rows = np.random.default_rng(0).permutation(distinct_rows)
    order = rank_within_key(labels[rows]).argsort(kind="stable")
    return np.sort(rows[order[: max(count, _MIN_ROWS_PER_CLASS * (labels.max() + 1))]])


def rank_within_key(keys: LabelArray) -> LabelArray:
    """Return, for each row, the number of earlier rows with the same key."""
    rows = np.arange(len(keys))
    # This is a stable sort of the keys, several times as fast as `argsort`.
    sorted_keys, order = np.divmod(np.sort(keys.astype(np.int64) * len(keys) + rows), len(keys))
    is_first = np.diff(sorted_keys, prepend=sorted_keys[:1]) != 0
    ranks = np.empty_like(rows)
    ranks[order] = rows - np.maximum.accumulate(rows * is_first)
    return ranks


def select_medoids(views: FloatArray, count: int) -> IndexArray:
    """Return the indices of up to `count` medoids of `views`, chosen greedily to minimize total distance."""
    if len(views) <= count:
        return np.arange(len(views))
    candidates = np.arange(0, len(views), 1 + len(views) // max(_MEDOID_CANDIDATES, 2 * count))
    distances = euclidean_distances(views[candidates], views)
    min_distances = np.full(len(views), np.inf)
    medoids = set()
    for _ in range(count):
        best_index = np.minimum(distances, min_distances).sum(axis=1).argmin()
        min_distances = np.minimum(min_distances, distances[best_index])
        medoids.add(candidates[best_index])
    return np.array(sorted(medoids))
