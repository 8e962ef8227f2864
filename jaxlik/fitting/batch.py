"""Many fits of one bound model. They differ in their data, their row counts, or which coordinates are free."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.data.dataset import Dataset
from jaxlik.engine.passes.derivatives import is_forward, local_derivatives
from jaxlik.engine.passes.rows import Tiling, grid_tiling, group_tiling
from jaxlik.engine.runtime.backend import Backend, take
from jaxlik.engine.runtime.threads import require_unforked
from jaxlik.engine.solve.descent import Descent
from jaxlik.errors import InputError
from jaxlik.fitting.layout import Layout

_LARGE = 2**18  # members × rows, and more for each 10 parameters
_MANY_PARAMETERS = 1000
_MOST_FOR_MATRICES = 5000


class Redrawn(NamedTuple):
    """Changes to the data of m members, as (m, n, ...) arrays over the rows of each member's source."""

    count: Any = None  # multiplies each row's count
    response: np.ndarray | None = None


class Penalty(NamedTuple):
    """`function(beta, *arguments)`, a JAX function of one member's β, is subtracted from its log-likelihood."""

    function: Callable[..., Any]  # compiled code is cached on its hash
    arguments: tuple[np.ndarray, ...] = ()  # (m or 1, ...)


class Init(NamedTuple):
    """A user's start for one parameter, on the link scale. NaN leaves a coordinate to the usual start."""

    level: np.ndarray | None = None  # (m or 1, size): the same in every row
    coordinates: np.ndarray | None = None  # (m or 1, its part of β)


@dataclass(frozen=True, eq=False)
class Batch:
    layout: Layout
    backend: Backend
    source: np.ndarray  # (m,) which of the data set's sources each member reads
    keep: np.ndarray | None = None  # (m or 1, P) the coordinates of β that are estimated
    held: np.ndarray | None = None  # (m or 1, P) the values of the others, if not 0
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)  # (m, ...) values of fixed arguments
    redraw: Callable[[np.ndarray, int], Redrawn] | None = None  # of some members' `ids`, and n; must be repeatable
    ids: np.ndarray | None = None  # (m,)
    penalty: Penalty | None = None
    init: Mapping[str, Init] = field(default_factory=dict)
    start: np.ndarray | None = None  # (m or 1, P) a β that is tried before any other start
    starts: int = 1
    seed: int = 0
    checks_leverage: bool = False
    pinned: Tiling | None = None  # the tile of another batch, whose compiled code is then shared
    is_selected: bool = False  # whether the members came out of a selection, which their errors ignore
    descent: Descent | None = None  # an optimiser that runs before Newton's method

    def __len__(self) -> int:
        return len(self.source)

    @property
    def dataset(self) -> Dataset:
        return self.layout.binding.dataset

    def take(self, index: np.ndarray) -> "Batch":
        """Some of the members, in any order and with repeats."""
        names = ("keep", "held", "constants", "init", "start")
        changes = dict(zip(names, take([getattr(self, name) for name in names], index)))
        penalty = self.penalty and self.penalty._replace(arguments=take(self.penalty.arguments, index))
        ids = None if self.ids is None else self.ids[index]
        return replace(self, source=self.source[index], ids=ids, penalty=penalty, **changes)

    @cached_property
    def lengths(self) -> np.ndarray:
        """(m,) the rows of each member's source."""
        return self.dataset.lengths[self.source]

    @cached_property
    def has_one_source(self) -> bool:
        return bool((self.source == self.source[0]).all())

    @property
    def is_ragged(self) -> bool:
        return self.dataset.is_grouped and not self.has_one_source

    @cached_property
    def is_large(self) -> bool:
        work = max(self.layout.size // 10, self._loop_work, 1)
        return int(self.lengths.sum()) * self.starts * work >= _LARGE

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
        with computing(self.backend):
            return not is_forward(self.layout.likelihood)

    def no_matrices(self) -> InputError:
        return InputError(
            f"With {self.layout.size:,} parameters no k × k matrix is formed, and this needs one. The criteria, "
            "predictions and se(names=[...]) do not."
        )

    @cached_property
    def _row_numbers(self) -> tuple[int, int]:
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
        return total, own + (self.redraw is not None or own > 0)

    @cached_property
    def tiling(self) -> Tiling:
        if self.pinned is not None:
            return self.pinned
        likelihood, members = self.layout.likelihood, len(self) * self.starts
        total, own = self._row_numbers
        # Cheap rows go in large tiles, to spread the cost of a call. Wide or intricate ones need the cache.
        work = 2 * likelihood.size if self.layout.query is None else 4.0
        if self.layout.query is None and likelihood.size and is_forward(likelihood):
            # A pass holds an array for each first and second derivative. Past 32 MB, each call takes fresh pages.
            count = len(likelihood.locals)
            work = max(min(len(local_derivatives(likelihood).nodes) / 40, 4), (count + 1) ** 2 / 4)
        cost = max(0.8 * (total if members < 8 else own), work, self._loop_work, 1)
        elements = max(self.backend.tile_elements >> int(np.log2(cost)), 1024)
        if self.is_ragged:
            return group_tiling(self.lengths, self.starts, elements, 8 + likelihood.size**2 / (2 + total))
        return grid_tiling(members, max(int(self.lengths[0]), 1), elements, is_whole=not likelihood.rowwise)

    def chunks(self) -> Iterator[np.ndarray]:
        """The members, in parts whose rows and matrices fit in memory together."""
        budget, own = self.backend.chunk_elements, self._row_numbers[1]
        matrices = self.starts * (4 * self.layout.size**2 + 16)
        lengths, start = self.lengths, 0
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


@contextmanager
def computing(backend: Backend) -> Iterator[None]:
    """Float64 on the chosen device, for this thread alone. Failure is a status, so NumPy stays quiet."""
    require_unforked()
    with jax.enable_x64(True), jax.default_device(backend.devices[0]), np.errstate(all="ignore"):
        yield
