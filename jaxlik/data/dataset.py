"""The rows that a fit uses: complete, weighted, and divided into sources by `by` or `over`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from typing import Any

import jax
import numpy as np

from jaxlik.data.copies import Copies, opened
from jaxlik.data.tables import Column, is_all_finite
from jaxlik.engine.arrays import Array, as_run, is_all, namespace, record, repeated, run_sums, widened
from jaxlik.engine.runtime.backend import Backend


@record(static="is_ragged length longest is_even", host="rows")
class Part:
    """Some sources. Arrays are (sources or 1, n, ...), or (1, all their rows) if they are ragged."""

    lengths: Array
    is_ragged: bool
    length: int  # of the arrays
    longest: int
    is_even: bool  # whether all the sources are that long
    over: dict[str, Array]
    count: Array | None  # type: ignore[assignment]
    weight: Array | None
    cluster: Array | None
    rows: Any = None  # of the dataset: a slice or an index

    def total(self, values: Array) -> Array:
        """(sources,): each source's sum."""
        if self.is_ragged and not self.is_even:
            return run_sums(values[0], self.lengths)
        values = values.reshape(len(self.lengths), self.longest) if self.is_ragged else values
        return namespace(values).broadcast_to(values.sum(axis=1), len(self.lengths))

    def spread(self, values: Array) -> Array:
        """A value for each source, on each of its rows."""
        return repeated(values, self.lengths, self.length)[None] if self.is_ragged else values[:, None]

    def from_dense(self, dense: Array) -> Array:
        """(sources or 1, n, ...) values for each source's rows, padded at the end, in this layout."""
        if not self.is_ragged:
            return dense[:, : self.length]
        xp = namespace(self.lengths)
        row = xp.arange(self.length) - self.spread(xp.cumsum(self.lengths) - self.lengths)
        return xp.asarray(dense)[self.spread(xp.arange(len(self.lengths))) % len(dense), row]

    @cached_property
    def sizes(self) -> Array:
        """(sources,): n, the number of rows that count."""
        return self.lengths.astype(float) if self.count is None else self.total(self.count)


def _weighed(has_gaps: bool, has_zeros: bool, unit: float | None, part: Part) -> Part:
    """With the counts and the weights that follow from the frequencies, the raw weights and the gaps in `over`."""
    part = opened(part)
    over, count, weight, xp = dict(part.over), part.count, part.weight, namespace(*jax.tree.leaves(part))
    if has_gaps:
        # Each NaN becomes a value of the same member, in a row that does not count.
        names = [name for name, one in over.items() if one.ndim == 2 and one.dtype.kind == "f"]
        is_complete = ~reduce(xp.logical_or, (xp.isnan(over[name]) for name in names))
        for name in names:
            filler = xp.take_along_axis(over[name], is_complete.argmax(axis=1)[:, None], axis=1)
            over[name] = xp.where(is_complete, over[name], xp.where(xp.isnan(filler), 1.0, filler))
        count = xp.where(is_complete, 1.0 if count is None else count, 0.0)
        weight = None if weight is None else xp.nan_to_num(weight, nan=1.0)
    if weight is not None and has_zeros:
        count = (weight > 0) * (1.0 if count is None else count)
    part = replace(part, over=over if has_gaps else {}, count=count, cluster=None)
    if weight is None or unit is not None:
        return replace(part, weight=None if weight is None else weight / unit)
    means = part.total(weight if count is None else weight * count) / xp.maximum(part.sizes, 1e-300)
    is_shared = not part.is_ragged and len(weight) == 1 and (count is None or len(count) == 1)
    return replace(part, weight=weight / part.spread(xp.where(means > 0, means, 1.0)[: 1 if is_shared else None]))


@dataclass(frozen=True, eq=False)
class Dataset:
    """Complete rows, in the order of their groups."""

    columns: dict[str, Column]
    length: int
    lengths: np.ndarray  # (sources,)
    total_rows: int  # before any were left out
    positions: Array | None = None  # where each row stood in the data, if they have moved
    keys: np.ndarray | None = None  # None for a single data set
    is_grouped: bool = False
    over: Mapping[str, Any] = field(default_factory=dict)  # (M, total_rows, ...), read a few members at a time
    weights: str | None = None  # these three name entries of `columns` or `over`
    frequency: str | None = None
    cluster: Array | None = None  # codes from 0 within each source. These and `positions` may be on a device
    cluster_labels: Column | None = None
    lags: int | None = None
    weight_unit: float | None = None  # what sampling weights are divided by, if not each source's own mean
    is_whole: bool = False  # whether the density reads whole columns
    is_block: bool = False  # whether these rows are only a part of their source

    def __getstate__(self) -> dict[str, Any]:
        on_host = lambda one: np.asarray(one) if isinstance(one, jax.Array) else one
        state = {one.name: on_host(getattr(self, one.name)) for one in fields(self)}
        return state | {"over": {name: on_host(one) for name, one in self.over.items()}}

    def copies(self, backend: Backend | None) -> Copies | None:
        """Its arrays on an accelerator; None where the host does the work."""
        return self._copies.setdefault(backend, Copies(backend)) if backend and backend.is_resident else None

    @cached_property
    def _copies(self) -> dict[Backend, Copies]:
        return {}

    @property
    def clusters(self) -> int:
        """How many there are in all, or 0."""
        return 0 if self.cluster is None else len(self.cluster_labels.levels)  # type: ignore[union-attr, arg-type]

    @cached_property
    def first(self) -> Part:
        return self.part(np.zeros(1, int))

    @cached_property
    def starts(self) -> np.ndarray:
        """(sources,): each source's first row."""
        return np.cumsum(self.lengths) - self.lengths if self.is_grouped else np.zeros(len(self.lengths), int)

    def position(self, rows: np.ndarray | slice) -> np.ndarray:
        """Where some rows stood in the user's data."""
        return (np.arange(self.length) if self.positions is None else np.asarray(self.positions))[rows]

    def rows_of(self, sources: np.ndarray) -> slice | np.ndarray:
        if not self.is_grouped:
            return slice(0, self.length)
        if isinstance(as_run(sources), slice):
            return slice(self.starts[sources[0]], self.starts[sources[-1]] + self.lengths[sources[-1]])
        lengths = self.lengths[sources]
        return np.arange(lengths.sum()) + np.repeat(self.starts[sources] - np.cumsum(lengths) + lengths, lengths)

    def part(self, sources: np.ndarray, is_ragged: bool = False, copies: Copies | None = None) -> Part:
        """The sources, which may repeat. Several groups must be `is_ragged`. Otherwise a lone source is shared.

        With `copies`, its arrays are on their device, or are views there.
        """
        distinct = sources[:1] if not is_ragged and sources.min() == sources.max() else sources
        rows = self.rows_of(distinct)
        over = {name: self._read(one, distinct, copies) for name, one in self.over.items()}
        lengths: Any = self.lengths[as_run(sources) if is_ragged else sources[:1]]
        longest, length = int(lengths.max()), int(lengths.sum())
        if is_even := length == longest * len(lengths):
            lengths = np.broadcast_to(longest, len(sources))
        if copies is None:
            has_gaps = any(x.ndim == 2 and not is_all_finite(x) and np.isnan(x).any() for x in over.values())
        else:
            has_gaps = not all(x.is_finite or over[name].ndim > 2 for name, x in copies.survey(over).items())

        def read(name: str | None) -> Array:
            if name in over:
                return over[name].astype(float) if copies is None else copies.view(over[name], None, float)
            return None if name is None else laid_out(self.columns[name].stored, rows, copies, float)

        cluster = None if self.cluster is None else laid_out(self.cluster, rows, copies)
        views = over if copies is None else {name: copies.view(one) for name, one in over.items()}
        lengths = lengths if copies is None else copies.view(lengths if is_even else copies.backend.send(lengths))
        shape = lengths, is_ragged, length, longest, is_even
        part = Part(*shape, views, read(self.frequency), read(self.weights), cluster, rows)
        if not has_gaps and self.weights is None:
            return part
        # Rows without weight are left out when a table is read, unless its columns are wanted whole.
        may_have_zeros = part.weight is not None and (self.weights in over or self.is_whole)
        settings = has_gaps, may_have_zeros and (copies is not None or not np.all(part.weight)), self.weight_unit
        found = _weighed(*settings, part) if copies is None else copies.backend.run(_weighed, *settings, part, static=3)
        return replace(part, over=found.over or views, count=found.count, weight=found.weight)

    def _read(self, matrix: Any, members: np.ndarray, copies: Copies | None) -> Array:
        with jax.enable_x64(True):
            block = matrix if is_all(members, matrix.shape[0]) else matrix[as_run(members)]
        if copies is not None and self.positions is None and not hasattr(block, "toarray"):
            return block if block is matrix else copies.backend.send(block)
        block = widened(block.toarray() if hasattr(block, "toarray") else np.asarray(block))
        block = block if self.positions is None else np.take(block, self.positions, axis=1)
        return block if copies is None else copies.backend.send(block)


def laid_out(array: Array, rows: slice | np.ndarray, copies: Copies | None, dtype: Any = None) -> Array:
    """Some rows of an array that all members share, as (1, rows, ...)."""
    if copies is not None:
        return copies.view(array, rows, dtype)
    values = widened(np.asarray(array)[rows][None])
    return values if dtype is None else values.astype(dtype, copy=False)
