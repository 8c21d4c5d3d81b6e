"""Dempster-Shafer theory, for mass functions whose focal sets are singletons and the frame of discernment."""

import numpy as np

from chipnode.imaging.arrays import BoolArray, FloatArray, MassArray

CLASSES = slice(None, -2)
"""The index of the classes in a mass vector."""
OTHER = -2
"""The index of `other`, the hypothesis that the object belongs to none of the classes."""
FRAME = -1
"""The index of the frame of discernment, whose mass represents ignorance."""

_EPSILON = 1e-300
"""Added to denominators against division by zero. It is too small to change any other result."""


def discount_masses(masses: MassArray, weight: FloatArray | float) -> MassArray:
    """Apply Shafer's discounting.

    Args:
        masses: The masses to discount.
        weight: The fraction of each mass to keep. It broadcasts against `masses` without its last axis.

    Returns:
        A new array, with the discounted mass moved to the frame.
    """
    weight = np.asarray(weight, np.float64)
    discounted: MassArray = masses * weight[..., None]
    discounted[..., FRAME] += 1 - weight
    return discounted


def fuse_masses(sources: MassArray, is_missing: BoolArray | None = None) -> tuple[MassArray, FloatArray]:
    """Combine mass functions by Dempster's rule.

    The rule multiplies plausibilities. A hypothesis's plausibility is its own mass plus the frame's.

    Args:
        sources: The masses, with one source per index of the first axis.
        is_missing: A mask of the classes that each source does not have, which broadcasts against `sources`. A source's
            mass on `other` also supports its missing classes.

    Returns:
        The fused masses and the conflict. The rule is undefined for a conflict of 1; all mass is then on the frame.
    """
    superset_mass = _compute_superset_mass(sources, is_missing)
    superset_product = superset_mass.prod(axis=0)
    fused = (sources + superset_mass).prod(axis=0) - superset_product
    fused[..., FRAME:] = superset_product[..., FRAME:]
    normalizer = fused.sum(axis=-1, keepdims=True)
    fused[..., FRAME:] += normalizer == 0
    fused /= np.where(normalizer == 0, 1, normalizer)
    return fused, np.maximum(1 - normalizer[..., 0], 0)


def compute_conflict(sources: MassArray, is_missing: BoolArray | None = None) -> FloatArray:
    """Measure the disagreement between sources.

    This replaces Dempster's conflict, which is high for uncertain or numerous sources even if they are identical.

    Args:
        sources: As for `fuse_masses`.
        is_missing: As for `fuse_masses`.

    Returns:
        Values from 0, if all sources favour one hypothesis, to 1, if every hypothesis is excluded by some source.
    """
    plausibility = (sources + _compute_superset_mass(sources, is_missing))[..., :FRAME]
    conflict: FloatArray = 1 - (plausibility / plausibility.max(axis=-1, keepdims=True)).prod(axis=0).max(axis=-1)
    return conflict


def compute_margin(masses: MassArray) -> FloatArray:
    """Return (m₁ − m₂) / m₁ for the two largest class masses in each row of `masses`, or 0 if all are 0."""
    sorted_masses = masses[..., CLASSES].copy()
    sorted_masses.sort()
    largest = sorted_masses[..., -1]
    runner_up = sorted_masses[..., -2]
    class_margin: FloatArray = (largest - runner_up) / (largest + _EPSILON)
    return class_margin


def with_other_mass(masses: MassArray, other: FloatArray) -> MassArray:
    """Rescale `masses` so that each row's mass on "none of the classes" equals `other`.

    Fusion with a level that has no open-set score removes that mass, and this restores it.
    """
    rescaled: MassArray = masses * ((1 - other) / (1 - masses[:, OTHER] + _EPSILON))[:, None]
    rescaled[:, OTHER] = other
    return rescaled


def _compute_superset_mass(sources: MassArray, is_missing: BoolArray | None) -> FloatArray:
    """Return each hypothesis's plausibility minus its own mass: the mass on the sets that strictly contain it."""
    frame = sources[..., FRAME:]
    return frame if is_missing is None else frame + is_missing * sources[..., OTHER:FRAME]
