"""The input view for generic image networks."""

from typing import Annotated

import cv2
import numpy as np
from msgspec import Meta

from chipnode.imaging.arrays import FloatArray, ImageArray
from chipnode.recognition.views.base import SideLength, View

PositiveFloat = Annotated[float, Meta(gt=0)]


class Resize(View, frozen=True):
    """A view of the whole chip, resized to `[n, channels, size, size]`, as (value / `white` − `mean`) / `deviation`."""

    size: SideLength = 224
    """The side of the resized chip, in pixels."""
    channels: Annotated[int, Meta(ge=1, le=4)] = 1
    """The number of channels. Each is a copy of the greyscale chip."""
    mean: float | tuple[float, ...] = 0.0
    """The value to subtract: one number, or one for each channel."""
    deviation: PositiveFloat | tuple[PositiveFloat, ...] = 1.0
    """The value to divide by: one number, or one for each channel."""
    white: PositiveFloat | None = None
    """The value that maps to 1. The default is the maximum of an integer dtype, or 1 for floats."""

    def __post_init__(self) -> None:
        if {np.size(self.mean), np.size(self.deviation)} - {1, self.channels}:
            raise ValueError(f"`mean` and `deviation` must be one number, or one for each of {self.channels} channels")

    def __call__(self, stack: ImageArray) -> FloatArray:
        white = self.white or (np.iinfo(stack.dtype).max if stack.dtype.kind == "u" else 1)
        interpolation = cv2.INTER_AREA if min(stack.shape[1:]) > self.size else cv2.INTER_LINEAR
        chips = [
            cv2.resize(chip.astype(np.float32), (self.size, self.size), interpolation=interpolation) for chip in stack
        ]
        mean, deviation = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (self.mean, self.deviation))
        view: FloatArray = (np.array(chips)[:, None].repeat(self.channels, axis=1) / white - mean) / deviation
        return view
