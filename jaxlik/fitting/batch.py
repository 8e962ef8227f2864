"""Many fits of one bound model. They differ in their data, their row counts, or which coordinates are free."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.data.dataset import Dataset
from jaxlik.engine.arrays import Array, as_run, take
from jaxlik.engine.passes.derivatives import is_forward, local_derivatives
from jaxlik.engine.passes.tiling import Tiling, grid_tiling, group_tiling
from jaxlik.engine.runtime.backend import Backend
from jaxlik.engine.solve.descent import Descent
from jaxlik.errors import InputError
from jaxlik.fitting.layout import Layout

_LARGE = 2**18  # members × rows, and more for each 10 parameters
_SMALL = 2**13
_MANY_PARAMETERS = 1000
_MOST_FOR_MATRICES = 5000


class Redrawn(NamedTuple):
    """A change to the data of m members, as an (m, n, ...) array over the rows of each member's source."""

    count: Any = None  # multiplies each row's count
    response: Array = None


class Penalty(NamedTuple):
    """`function(beta, *arguments)`, a JAX function of one member's β, is subtracted from its log-likelihood."""

    function: Callable[..., Any]  # compiled code is cached on its hash
    arguments: tuple[np.ndarray, ...] = ()  # (m or 1, ...)
    has_kinks: bool = False


class Init(NamedTuple):
    """A user's start for one parameter, on the link scale. NaN leaves a coordinate to the usual start."""

    level: np.ndarray | None = None  # (m or 1, size): the same in every row
    coordinates: np.ndarray | None = None  # (m or 1, its part of β)


class Effort(NamedTuple):
    """How widely to look for a maximum."""

    starts: int = 1
    seed: int = 0
    descent: Descent | None = None  # an optimiser that runs before Newton's method


@dataclass(frozen=True, eq=False)
class Batch:
    layout: Layout
    backend: Backend
    source: np.ndarray  # (m,) which of the data set's sources each member reads
    keep: np.ndarray | None = None  # (m or 1, P) the coordinates of β that are estimated; the rest are `start`'s, or 0
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)  # (m, ...) values of fixed arguments
    redrawn: Redrawn | None = None
    penalty: Penalty | None = None
    init: Mapping[str, Init] = field(default_factory=dict)
    start: np.ndarray | None = None  # (m or 1, P) a β that is tried before any other start
    effort: Effort = field(default_factory=Effort)
    checks_leverage: bool = False
    pinned: Tiling | None = None  # the tile of another batch, whose compiled code is then shared

    def __len__(self) -> int:
        return len(self.source)

    @property
    def dataset(self) -> Dataset:
        return self.layout.binding.dataset

    def take(self, index: np.ndarray) -> "Batch":
        """Some of the members, in any order and with repeats."""
        keep, constants, init, start = take((self.keep, self.constants, self.init, self.start), index)
        penalty = self.penalty and self.penalty._replace(arguments=take(self.penalty.arguments, index))
        redrawn = jax.tree.map(lambda one: np.asarray(one)[as_run(index)], self.redrawn)
        changes = self.source[index], keep, constants, redrawn, penalty, init, start
        return Batch(self.layout, self.backend, *changes, self.effort, self.checks_leverage, self.pinned)

    @cached_property
    def lengths(self) -> np.ndarray:
        """(m,) the rows of each member's source."""
        dataset = self.dataset
        return (
            dataset.lengths[as_run(self.source)] if dataset.is_grouped else np.broadcast_to(dataset.length, len(self))
        )

    @cached_property
    def has_one_source(self) -> bool:
        return self.source[0] == self.source[-1] and bool((self.source == self.source[0]).all())

    @property
    def is_ragged(self) -> bool:
        return self.dataset.is_grouped and not self.has_one_source

    @cached_property
    def is_large(self) -> bool:
        work = max(self.layout.size // 10, self._loop_work, 1)
        return int(self.lengths.sum()) * self.effort.starts * work >= _LARGE

    @cached_property
    def is_small(self) -> bool:
        """Whether a pass costs little more than calling it does."""
        return int(self.lengths.sum()) < _SMALL and not self.is_large

    @property
    def has_kinks(self) -> bool:
        return self.layout.traced.has_kinks or (self.penalty is not None and self.penalty.has_kinks)

    @property
    def _loop_work(self) -> int:
        """A loop in a row, such as an integral, costs as much as many plain rows."""
        likelihood = self.layout.likelihood
        return 16 if likelihood.rowwise and likelihood.program.has_loop else 0

    @cached_property
    def is_matrix_free(self) -> bool:
        """Whether a Hessian would cost too much. That of a few linear predictors is one quick product."""
        if not _MANY_PARAMETERS <= self.layout.size <= _MOST_FOR_MATRICES:
            return self.layout.size > _MOST_FOR_MATRICES
        with self.backend.computing():
            return not is_forward(self.layout.likelihood)

    def no_matrices(self) -> InputError:
        return InputError(
            f"With {self.layout.size:,} parameters no k × k matrix is formed, and this needs one. The criteria, "
            "predictions and se(names=[...]) do not."
        )

    @cached_property
    def row_numbers(self) -> tuple[int, int]:
        """How many numbers one row holds: in all, and of those that members cannot share."""
        layout, dataset, binding = self.layout, self.dataset, self.layout.binding
        sizes: list[tuple[int, Any]] = [
            (int(np.prod(binding.row_types[name][0])), one) for name, one in binding.columns.items()
        ]
        sizes += [(len(design.names), design) for design in layout.designs if not isinstance(design, str)]
        total = 1 + sum(size for size, _ in sizes)
        if self.is_ragged:
            return total, total
        own = sum(size for size, one in sizes if not self.has_one_source and dataset.over.keys() & set(one.variables))
        return total, own + (self.redrawn is not None or own > 0)

    @cached_property
    def tiling(self) -> Tiling:
        if self.pinned is not None:
            return self.pinned
        likelihood, members = self.layout.likelihood, len(self) * self.effort.starts
        total, own = self.row_numbers
        # Cheap rows go in large tiles, to spread the cost of a call. Wide or intricate ones need the cache.
        work = 2 * likelihood.size if self.layout.query is None else 4.0
        if self.layout.query is None and likelihood.size and is_forward(likelihood):
            # A pass holds an array for each first and second derivative. Past 32 MB, each call takes fresh pages.
            count = len(likelihood.locals)
            work = max(min(len(local_derivatives(likelihood).nodes) / 40, 4), (count + 1) ** 2 / 4)
        cost = max(0.8 * (total if members < 8 else own), work, self._loop_work, 1)
        elements = max(self.backend.tile_elements >> int(np.log2(cost)), 1024)
        if members < 8 and self.backend.is_resident and not self.backend.is_cpu:
            elements = max(elements, self.backend.scratch // (16 * total))  # one slab needs no slicing
        is_whole, is_costly = not likelihood.rowwise, likelihood.is_costly
        if self.is_ragged:
            overhead = 8 + likelihood.size**2 / (2 + total)
            tiling = group_tiling(self.lengths, self.effort.starts, elements, overhead, is_costly=is_costly)
        else:
            tiling = grid_tiling(
                members, max(int(self.lengths[0]), 1), elements, is_whole=is_whole, is_costly=is_costly
            )
        return tiling.shared_by(len(self.backend.devices), may_pad_rows=not is_whole)

    def chunks(self) -> Iterator[np.ndarray]:
        """The members, in parts whose rows and matrices fit in memory together."""
        budget, own = self.backend.chunk_elements, self.row_numbers[1]
        matrices = self.effort.starts * (4 * self.layout.size**2 + 16)
        lengths, start, dataset = self.lengths, 0, self.dataset
        if self.backend.is_resident and (dataset.cluster is not None or dataset.lags is not None):
            # A program holds the scores of all its members' clusters, or rows.
            matrices += 2 * min(dataset.clusters or dataset.length, int(lengths.max())) * (self.layout.size + 1)
        is_rising = self.is_ragged and lengths.max() > 2 * lengths.mean()
        order = np.argsort(lengths, kind="stable") if is_rising else np.arange(len(self))
        while start < len(self):
            longest, stop = lengths.max(), len(self)
            if is_rising:
                # Like lengths go together, so that an array of members × rows is never mostly padding.
                ahead = lengths[order[start:]]
                is_dense = ahead * np.arange(1, len(ahead) + 1) <= 3 * np.cumsum(ahead) + 2**14
                stop = start + (len(ahead) if is_dense.all() else int(is_dense.argmin()))
                longest = lengths[order[stop - 1]]
            size = max(budget // (matrices + own * int(longest)), 1)
            size -= size % self.tiling.members if size > self.tiling.members else 0
            yield from np.split(order[start:stop], range(size, stop - start, size))
            start = stop
