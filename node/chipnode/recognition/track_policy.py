"""The part of a bundle that applies to tracks: their thresholds, and the model of their motion."""

import math
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from chipnode.recognition.cascade import UnitInterval

MAX_MOTION = 1e6

_MOTION_OFFSET = 0.05
"""Added to each motion feature before its logarithm is taken. It is about the jitter of a stationary box."""

_Rate = Annotated[float, Meta(ge=0, le=MAX_MOTION)]

Motion = tuple[_Rate, _Rate, _Rate]
"""A track's speed and turning, in box sizes a second, and its change of shape, in log aspect ratio a second."""
TURNING = 1
"""The index of turning in a `Motion`: the mean distance of the velocity from its own running mean."""


class TrackEvidence(Struct, frozen=True, omit_defaults=True, gc=False):
    """What track fusion needs from a bundle. Each tracked decision carries it, so `fuse` needs no bundle."""

    thresholds: dict[str, UnitInterval]
    """For each class, the confidence that a track must exceed if all its recent observations were accepted."""
    masses: dict[str, UnitInterval] | None = None
    """Each class's mass from the track's motion, if the feed sent that and the bundle has a model of it."""
    excluded: tuple[str, ...] = ()
    """The classes that never turned as much in training as this track does."""


class TrackPolicy(Struct, frozen=True, omit_defaults=True):
    """A bundle's track thresholds and its model of motion. Each tuple is in the order of its classes."""

    thresholds: tuple[UnitInterval, ...]
    max_turning: tuple[float, ...] = ()
    """The turning above which a class is excluded. Empty if the bundle was not trained on video."""
    motion_coefficients: tuple[tuple[float, float, float, float], ...] = ()
    """A logistic regression on `transform_motion`, with the intercept last. Empty if motion gains too little."""

    def check_class_count(self, class_count: int) -> None:
        """Raise `ValueError` unless each tuple has `class_count` entries, or is optional and empty."""
        for name in "thresholds", "max_turning", "motion_coefficients":
            count = len(getattr(self, name))
            if count != class_count and (count or name == "thresholds"):
                raise ValueError(f"`tracks.{name}` has {count} entries for {class_count} classes")

    def build_evidence(self, classes: Sequence[str], motion: Motion | None = None) -> TrackEvidence:
        """Return the thresholds of the bundle's `classes`, with the masses and exclusions that `motion` gives."""
        masses = None
        excluded: tuple[str, ...] = ()
        if motion and self.motion_coefficients:
            speed, turning, shape_change = transform_motion(motion)
            logits = [
                row[0] * speed + row[1] * turning + row[2] * shape_change + row[3] for row in self.motion_coefficients
            ]
            masses = dict(zip(classes, _compute_softmax(logits), strict=True))
        if motion and self.max_turning:
            limits = zip(classes, self.max_turning, strict=True)
            excluded = tuple([name for name, limit in limits if motion[TURNING] > limit])
        return TrackEvidence(dict(zip(classes, self.thresholds, strict=True)), masses, excluded)


def transform_motion(motion: Sequence[float]) -> list[float]:
    """Return the logarithms of the features in `motion`, which are the inputs of the motion model."""
    return [math.log(value + _MOTION_OFFSET) for value in motion]


def _compute_softmax(logits: Sequence[float]) -> list[float]:
    max_logit = max(logits)
    odds = [math.exp(logit - max_logit) for logit in logits]
    total = sum(odds)
    return [value / total for value in odds]
