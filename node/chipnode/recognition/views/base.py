"""The view interface, which maps chips of any size to arrays of a fixed shape."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta, Struct

from chipnode.imaging.arrays import FloatArray, ImageArray

SideLength = Annotated[int, Meta(ge=4, le=1024)]
"""A view's size, in pixels or points."""


class View(Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind", tag=str.lower):
    """The base class of views. In a recipe, a view is a table whose `kind` is the class name in lower case."""

    takes_bands: ClassVar[bool] = False
    """Whether the view accepts two polarisations as `[n, h, w, 2]`. Otherwise it receives their combined amplitude."""

    def __call__(self, stack: ImageArray) -> FloatArray:
        """Compute the view of each chip, independently of the other chips.

        Args:
            stack: Chips `[n, h, w]` of dtype uint8, uint16 or float32. They are finite and not constant, and may be
                read-only.

        Returns:
            A float32 array `[n, ...]`, whose other dimensions do not depend on the chip size.
        """
        raise NotImplementedError

    def compute_batch(self, stacks: Sequence[ImageArray]) -> FloatArray:
        """Return the concatenated views of `stacks`, which may differ in shape. Subclasses override this for speed."""
        parts = [self(stack) for stack in stacks]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
