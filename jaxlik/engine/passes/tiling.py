"""The shape of a tile. One shape serves a whole batch, so one compiled pass does."""

import math
from typing import NamedTuple

import numpy as np

from jaxlik.engine.arrays import size_class


class Tiling(NamedTuple):
    members: int
    rows: int

    def shared_by(self, devices: int, *, may_pad_rows: bool) -> "Tiling":
        """A tile that divides evenly among the devices: by members, or by rows where members are few."""
        if self.members >= devices or not may_pad_rows:
            return self._replace(members=-(-self.members // devices) * devices) if self.members > 1 else self
        return self._replace(rows=-(-self.rows // devices) * devices)


def _whole_vectors(rows: int) -> int:
    """A CPU takes the rows that do not fill a vector one at a time, which costs more than padding."""
    unit = 4 if rows <= 4 else 8 if rows <= 24 else 16
    return -(-rows // unit) * unit


def grid_tiling(members: int, rows: int, elements: int, *, is_whole: bool, is_costly: bool) -> Tiling:
    """The tile for members that all have `rows` rows. With `is_whole`, rows are neither cut nor padded."""
    is_small = members * rows <= elements // 4
    if is_whole:
        length = rows
    elif is_small and is_costly:
        length = size_class(rows, 2)
    elif is_small:
        # Small jobs share a few shapes, since compiling costs far more than padding.
        length = max(size_class(rows, 1 if rows <= 4096 else 2), 1024 // size_class(members), 16)
    else:
        longest = max(elements // size_class(members), 2 * math.isqrt(elements))
        length = size_class(-(-rows // -(-rows // longest)), 8)
        length = length if is_costly and length < 16 else _whole_vectors(length)
    blocks = -(-members // max(elements // length, 1))
    return Tiling(size_class(-(-members // blocks), 1 if is_small and not is_costly else 4), length)


def group_tiling(lengths: np.ndarray, repeats: int, elements: int, overhead: float, *, is_costly: bool) -> Tiling:
    """The tile that costs least for ragged groups, if each piece of a group costs `overhead` rows beyond its own."""
    counts = np.bincount(lengths)
    sizes, counts = np.flatnonzero(counts), counts[counts > 0]
    choices = np.array([1, 2, 3] * is_costly + [_whole_vectors(x << shift) for shift in range(1, 12) for x in (2, 3)])
    choices = choices[choices <= max(elements // 8, 4)]
    pieces = np.maximum(-(-sizes // choices[:, None]), 1) @ counts
    best = np.argmin(pieces * (choices + (0.01 if is_costly else overhead)))
    length = int(choices[best])
    members = size_class(int(pieces[best]) * repeats, 4 if is_costly else 1)
    return Tiling(min(members, size_class(elements // length + 1) // 2), length)
