from collections import defaultdict
from fractions import Fraction
from itertools import product
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chipnode.recognition.evidence import compute_margin, discount_masses, fuse_masses, with_other_mass


@st.composite
def draw_sources(draw):
    """Draw equal-length mass vectors of exact fractions, each with a discount weight."""
    width = draw(st.integers(4, 7))
    vector = st.lists(st.integers(0, 9), min_size=width, max_size=width).filter(any)
    return [
        ([Fraction(part, sum(parts)) for part in parts], Fraction(draw(st.integers(0, 10)), 10))
        for parts in draw(st.lists(vector, min_size=1, max_size=4))
    ]


def apply_dempster_rule(sources):
    """Return the fused masses and the conflict by Shafer's definition over sets, in exact arithmetic."""
    frame = frozenset(range(len(sources[0][0]) - 1))
    focal_sets = [*(frozenset([hypothesis]) for hypothesis in sorted(frame)), frame]
    assignments = [
        [*((subset, mass * weight) for subset, mass in zip(focal_sets, masses, strict=True)), (frame, 1 - weight)]
        for masses, weight in sources
    ]
    joint_masses = defaultdict(Fraction)
    for choice in product(*assignments):
        joint_masses[frame.intersection(*(subset for subset, _ in choice))] += prod(mass for _, mass in choice)
    conflict = joint_masses[frozenset()]
    return None if conflict == 1 else [float(joint_masses[subset] / (1 - conflict)) for subset in focal_sets], float(
        conflict
    )


@given(draw_sources())
def test_fuse_masses_matches_set_based_dempster_rule(sources):
    masses, weights = (np.array(part, float) for part in zip(*sources, strict=True))
    fused, conflict = fuse_masses(discount_masses(masses[:, None], weights[:, None]))
    expected, expected_conflict = apply_dempster_rule(sources)
    assert conflict[0] == pytest.approx(expected_conflict, abs=1e-9)
    assert fused[0] == pytest.approx(expected or np.eye(masses.shape[1])[-1], abs=1e-9)


def test_fuse_masses_maps_total_conflict_to_frame():
    fused, conflict = fuse_masses(np.array([[[1.0, 0, 0, 0]], [[0, 1.0, 0, 0]]]))
    assert fused.tolist() == [[0, 0, 0, 1]]
    assert conflict.tolist() == [1]


def test_compute_margin_is_relative_gap_between_top_classes():
    masses = np.array([[0.2, 0.5, 0.1, 0.1, 0.1], [0.3, 0.3, 0, 0.4, 0], [0, 0, 0, 0.5, 0.5]])
    assert compute_margin(masses) == pytest.approx([0.6, 0, 0])


def test_with_other_mass_rescales_proportionally():
    assert with_other_mass(np.array([[0.6, 0.2, 0.0, 0.2]]), np.array([0.5]))[0] == pytest.approx([0.3, 0.1, 0.5, 0.1])
