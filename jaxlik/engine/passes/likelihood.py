"""What the engine knows about a model, and the block of data that it sees at one time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxlik.engine.trace.cost import operations
from jaxlik.engine.trace.program import Array, Program

_COSTLY = 2**12  # numbers computed for one unit


class Block(NamedTuple):
    """One parameter. Each of its local values is a linear predictor, or else a coordinate itself."""

    saturates: tuple[bool, ...]  # for each local value, whether it is on a scale such as log or logit
    design: int | None = None  # a position in `Tile.designs`
    width: int = 1  # the design's columns

    @property
    def size(self) -> int:
        return len(self.saturates)


class Local(NamedTuple):
    """One of the few values through which a row's log-density depends on the coordinates θ."""

    design: int | None
    start: int
    stop: int


@dataclass(frozen=True)
class Likelihood:
    """`program` maps each block's local values, the constants and the columns, in that order, to a log-density.

    It sees one row if `rowwise`. Otherwise columns and linear predictors are whole, and so is its result.
    """

    program: Program
    blocks: tuple[Block, ...]
    rowwise: bool = True
    curves: tuple[tuple[int, ...], ...] = ()  # sets of blocks that act on a row together, as one nonlinear predictor

    @cached_property
    def locals(self) -> tuple[Local, ...]:
        found: list[Local] = []
        for block in self.blocks:
            start = found[-1].stop if found else 0
            ends = range(start, start + block.size * block.width, block.width)
            found += [Local(block.design, end, end + block.width) for end in ends]
        return tuple(found)

    @cached_property
    def groups(self) -> tuple[int, ...]:
        """For each local value, a number from 0 that it shares with the others of its curve."""
        curve_of = {block: curve for curve in self.curves for block in curve}
        keys = [curve_of.get(i, (i, j, None)) for i, block in enumerate(self.blocks) for j in range(block.size)]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return tuple(map(numbers.__getitem__, keys))

    @cached_property
    def coordinate_groups(self) -> np.ndarray:
        """(P,)"""
        return np.repeat(self.groups, [one.stop - one.start for one in self.locals])

    @cached_property
    def slices(self) -> tuple[slice, ...]:
        """Each block's coordinates: local value by local value, and column by column within each."""
        ends = np.cumsum([0, *(block.size * block.width for block in self.blocks)]).tolist()
        return tuple(map(slice, ends[:-1], ends[1:]))

    @property
    def size(self) -> int:
        """The number of coordinates, P."""
        return self.slices[-1].stop if self.blocks else 0

    @cached_property
    def saturates(self) -> np.ndarray:
        """(P,): which coordinates are on a scale such as log or logit."""
        return np.array([flag for block in self.blocks for flag in block.saturates for _ in range(block.width)], bool)

    @property
    def is_reversible(self) -> bool:
        """Whether reverse mode suits it. A while loop has none, and a recursion would store every step."""
        return self.rowwise and "while" not in self.program.operations

    @cached_property
    def is_costly(self) -> bool:
        """Whether a unit is so much work, as a series or a matrix is, that padding would cost more than compiling."""
        return self.rowwise and operations(self.program) > _COSTLY


class Tile(NamedTuple):
    """T rows for each of m members. An array that the members share has a leading axis of 1."""

    columns: tuple[Array, ...]  # (m, T, ...)
    designs: tuple[Array, ...]  # (m, p, T)
    count: Array  # (m, T): how often each row occurs; 0 for padding and missing rows
    weight: Array | None = None  # (m, T): sampling weights
    cluster: Array | None = None  # (m, T): codes from 0 within each member

    @property
    def mass(self) -> Array:
        """Each row's factor in the log-likelihood."""
        return self.count if self.weight is None else self.count * self.weight

    def along_rows(self, function: Callable[..., Array], *others: "Tile") -> "Tile":
        """`function(axis, array, ...)` of each array, with the axis on which its rows lie."""
        axes = jax.tree.map(lambda _: 1, self)._replace(designs=(2,) * len(self.designs))
        return jax.tree.map(function, axes, self, *others)


class Sums(NamedTuple):
    """Sums over the rows of each of m members. Those that were not asked for are None."""

    value: Array  # (m,) the log-likelihood
    gradient: Array  # (m, P)
    information: Array  # (m, P, P) minus the Hessian
    meat: Array  # (m, P, P) the outer products of the scores
    peak: Array  # (m, q, q) at least the largest |h_ab| ‖x_a‖ ‖x_b‖ of any row, which bounds its leverage
