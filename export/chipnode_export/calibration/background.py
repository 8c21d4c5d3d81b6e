"""The held-out chips of a background class, which count as unknown samples because no chip gets that label."""

from dataclasses import replace

import numpy as np

from chipnode.recognition.bundle import Manifest
from chipnode.recognition.evidence import CLASSES, OTHER
from chipnode_export.calibration.data import CalibrationData, CalibrationSample

_REJECTED_MASS_FACTOR = 1e-9
"""Scales the masses of a rejected chip. It is not 0, so that the chip's best class is unchanged."""


def separate_background(held_out: CalibrationData, manifest: Manifest) -> CalibrationData:
    """Move the chips of `manifest.background` from the known sample to `left_out_classes`.

    The error limits and the metrics are then those of the real class, and `max_unknown` limits the labelled clutter.
    A bundle with a background has two classes, so it has no left-out classes of its own.
    """
    if not manifest.background:
        return held_out
    index = manifest.classes.index(manifest.background)

    def reject_background(sample: CalibrationSample) -> CalibrationSample:
        """Move all of a level's mass to `other` where the background is its best class.

        This approximates `reject_class`, which a node applies once, to the result of the whole cascade.
        """
        evidence = sample.evidence.copy()
        is_background = evidence[..., CLASSES].argmax(axis=-1) == index
        is_background &= evidence.any(axis=-1) & (evidence[..., OTHER] < 1)
        evidence[is_background] *= _REJECTED_MASS_FACTOR
        evidence[is_background, OTHER] = 1
        return sample._replace(evidence=evidence)

    known = reject_background(held_out.known)
    is_clutter = np.equal(known.labels, index)
    return replace(
        held_out,
        known=known.select(~is_clutter),
        left_out_classes=known.select(is_clutter) if is_clutter.any() else held_out.left_out_classes,
        unknown_examples=held_out.unknown_examples and reject_background(held_out.unknown_examples),
    )
