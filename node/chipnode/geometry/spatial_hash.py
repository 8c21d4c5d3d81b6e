"""A spatial hash, which makes the cost of comparing boxes with their neighbours linear in their number."""

from collections.abc import Iterable
from itertools import product

_CELL_SIDE = 128
"""The side of a hash cell, in pixels: large enough that most boxes lie in one cell."""


class SpatialHash[T]:
    """A spatial hash of items. Every method takes a box as its centre, width and height."""

    def __init__(self) -> None:
        self._cells: dict[tuple[float, float], list[T]] = {}

    def add(self, item: T, x: float, y: float, width: float, height: float) -> None:
        """Insert `item` into every cell that its box overlaps."""
        for cell in _list_cells(x, y, width, height):
            self._cells.setdefault(cell, []).append(item)

    def query(self, x: float, y: float, width: float, height: float) -> list[T]:
        """Return a superset of the items that overlap the box. It may contain duplicates."""
        return [item for cell in _list_cells(x, y, width, height) for item in self._cells.get(cell, ())]


def _list_cells(x: float, y: float, width: float, height: float) -> Iterable[tuple[float, float]]:
    left = (x - width / 2) // _CELL_SIDE
    top = (y - height / 2) // _CELL_SIDE
    right = (x + width / 2) // _CELL_SIDE
    bottom = (y + height / 2) // _CELL_SIDE
    if left == right and top == bottom:
        return [(left, top)]
    return product(range(int(left), int(right) + 1), range(int(top), int(bottom) + 1))
