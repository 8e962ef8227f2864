"""Data cut into tiles of one shape.

A *source* is one data set: a group, or one row of `over`. Several members may read the same source. A *slab* is one
tile's worth of rows for all the sources.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import Array, aligned_empty, as_run, namespace, record, repeated, run_sums, size_class
from jaxlik.engine.passes.likelihood import Tile
from jaxlik.engine.passes.tiling import Tiling
from jaxlik.engine.runtime.threads import in_order
from jaxlik.errors import InputError

Transforms = Sequence[Array | None]  # for each design, a matrix that multiplies it


class Sample(NamedTuple):
    """Data before tiling. Arrays are (sources or 1, N, ...); ragged sources lie end to end in one row of (1, N)."""

    columns: Sequence[Array]
    designs: Sequence[Sequence[Array]]  # each is a list of its columns
    count: Array  # how often each row occurs, as floats; or True throughout, if each does once
    weight: Array | None
    cluster: Array | None

    def every(self, step: int) -> "Sample":
        """Evenly spaced rows of sources that are not ragged."""
        return jax.tree.map(lambda array: array[:, ::step], self)


@record(static="tiling is_ragged capacity entries clusters", host="lengths combine pilot")
class Rows:
    """Every source has one entry in each slab, or, if they are ragged, a run of entries (pieces) in the only slab.

    On the host, `slabs` is a list of tiles, or reads them afresh. On a device it is one tile, with an axis of slabs.
    """

    slabs: Any
    tiling: Tiling
    is_ragged: bool
    capacity: int  # the rows of the longest source, with its padding
    entries: int
    pieces: Array | None = None  # (sources,) how many each has, unless all have one
    clusters: int = 0  # how many cluster codes a source can have
    lengths: Any = None  # (sources,) rows, counted or not
    combine: Callable[[Callable[[], Any]], Any] | None = None  # computes sums and adds those of other processes
    pilot: "Rows | None" = None  # a sample of rows that are read afresh for each pass

    @classmethod
    def plan(cls, lengths: np.ndarray, tiling: Tiling, is_ragged: bool, clusters: int = 0) -> "Rows":
        """Everything but the slabs."""
        most = max(-(-int(lengths.max() if is_ragged else lengths[0]) // tiling.rows), 1)
        pieces = np.maximum(-(-lengths // tiling.rows), 1) if is_ragged and most > 1 else None
        entries = len(lengths) if pieces is None else int(pieces.sum())
        return cls(None, tiling, is_ragged, most * tiling.rows, entries, pieces, clusters, lengths)

    def filled(self, sample: Sample, lengths: Array, transforms: Transforms = ()) -> "Rows":
        """With the slabs of a sample whose sources have these `lengths`. Only a grid on the host takes `transforms`."""
        is_traced = namespace(*jax.tree.leaves(sample)) is jnp
        if self.is_ragged:
            slab = self._cut_groups(sample, lengths)
            return replace(self, slabs=jax.tree.map(lambda leaf: leaf[None], slab) if is_traced else [slab])
        cut = _stack_grid(sample, self.tiling.rows) if is_traced else cut_grid(sample, self.tiling.rows, transforms)
        return replace(self, slabs=cut)

    @property
    def is_on_device(self) -> bool:
        return isinstance(self.slabs, Tile)

    @property
    def is_streamed(self) -> bool:
        return not isinstance(self.slabs, list | Tile)

    def entries_of(self, source: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The entries that the members read, which member reads each, and which of its pieces each is."""
        if self.pieces is None:
            return source, np.arange(len(source)), np.zeros(len(source), int)
        pieces = self.pieces[source]
        owner = np.repeat(np.arange(len(source)), pieces)
        piece = np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner]
        return (np.cumsum(self.pieces) - self.pieces)[source][owner] + piece, owner, piece

    def by_entry(self, values: Array) -> Array:
        """(sources or 1, ...) values for each of their entries."""
        return values if self.pieces is None or len(values) == 1 else repeated(values, self.pieces, self.entries)

    def by_source(self, function: Callable[[Tile], Array]) -> Array:
        """Add up a function of a slab, (entries or 1, ...), over each source: (sources or 1, ...)."""
        if self.is_on_device:
            total = jax.vmap(function)(self.slabs).sum(axis=0)
        else:
            total = self.combined(lambda: sum(function(slab) for slab in self.slabs))
        return total if self.pieces is None else run_sums(total, self.pieces)

    def combined(self, compute: Callable[[], Any]) -> Any:
        """Sums over these rows, with those over the rows of other processes added."""
        return compute() if self.combine is None else self.combine(compute)

    def require_order(self) -> None:
        if self.is_streamed:
            raise InputError("This needs a value for every row, and the data are read a block at a time.")

    def whole(self, source: int) -> Tile:
        """All of one source's rows, which are on the host, as one tile."""
        self.require_order()
        entry = self.entries_of(np.array([source]))[0]
        tiles = [gather(slab, entry[i : i + 1]) for slab in self.slabs for i in range(len(entry))]
        if self.is_ragged:  # a few lengths serve all groups
            tiles += [tiles[0]._replace(count=0 * tiles[0].count)] * (size_class(len(tiles)) - len(tiles))
        return tiles[0].along_rows(lambda axis, *parts: np.concatenate(parts, axis), *tiles[1:])

    @property
    def has_thinned(self) -> bool:
        """Whether there are enough rows for a share of the slabs to stand in for the rest."""
        return self.is_streamed or (not self.is_ragged and self.capacity >= max(16 * self.tiling.rows, 2**16))

    def thinned(self) -> "Rows":
        return self.pilot or self._with(lambda slabs: slabs[:: max(8, len(slabs) // 16)])

    def first(self) -> "Rows":
        """The first slab alone."""
        return (self.pilot or self)._with(lambda slabs: slabs[:1])

    def _with(self, some: Callable[[Any], Any]) -> "Rows":
        return replace(self, slabs=jax.tree.map(some, self.slabs) if self.is_on_device else some(self.slabs))

    def _cut_groups(self, sample: Sample, lengths: Array) -> Tile:
        is_counted = sample.count.dtype != bool
        xp, shape = namespace(lengths), (self.entries, self.tiling.rows)
        index, is_real = None, np.ones((1, shape[1]), bool)
        if sample.count.shape[1] != shape[0] * shape[1]:
            ends, entry = xp.cumsum(lengths), xp.arange(shape[0])
            piece = 0 if self.pieces is None else entry - self.by_entry(xp.cumsum(self.pieces) - self.pieces)
            index = (self.by_entry(ends - lengths) + piece * shape[1])[:, None] + np.arange(shape[1])
            last = self.by_entry(ends)[:, None] - 1
            index, is_real = xp.minimum(index, last), index <= last

        def cut(array: Array) -> Array:
            return array[0].reshape(*shape, *array.shape[2:]) if index is None else xp.take(array[0], index, axis=0)

        def stored(*parts: Array, dtype: Any = None) -> Array:
            """Stacked on a second axis."""
            size = (len(parts[0]), len(parts), *parts[0].shape[1:])
            room = {"out": aligned_empty(size, dtype or parts[0].dtype)} if xp is np else {"dtype": dtype}
            return xp.stack(parts, axis=1, **room)

        one = lambda array: None if array is None else stored(cut(array))[:, 0]
        designs = tuple(stored(*map(cut, columns), dtype=float) for columns in sample.designs)
        count = stored(is_real * cut(sample.count) if is_counted else is_real, dtype=float)[:, 0]
        return Tile(tuple(map(one, sample.columns)), designs, count, one(sample.weight), one(sample.cluster))


def gather(slab: Tile, entry: np.ndarray) -> Tile:
    """The tile of some entries of a slab on the host."""
    if all(len(array) == 1 for array in jax.tree.leaves(slab)):
        return slab
    run = as_run(entry)

    def one(array: np.ndarray) -> np.ndarray:
        if len(array) == 1 or isinstance(run, slice):
            return array if len(array) == 1 else array[run]
        room = aligned_empty((len(entry), *array.shape[1:]), array.dtype)
        return np.take(array, entry, axis=0, out=room, mode="clip")

    return jax.tree.map(one, slab)


def _stack_grid(sample: Sample, length: int) -> Tile:
    """`cut_grid` on a device."""
    rows = sample.count.shape[1]

    def cut(array: Array, mode: str = "edge") -> Array:
        array = jnp.pad(array, [(0, 0), (0, -rows % length)] + [(0, 0)] * (array.ndim - 2), mode)
        return array.reshape(len(array), -1, length, *array.shape[2:]).swapaxes(0, 1)

    columns, designs, weight, cluster = jax.tree.map(cut, (sample.columns, sample.designs, *sample[3:]))
    designs = tuple(jnp.stack(jnp.broadcast_arrays(*one), axis=2, dtype=float) for one in designs)
    return Tile(tuple(columns), designs, cut(sample.count, "constant").astype(float), weight, cluster)


def cut_grid(sample: Sample, length: int, transforms: Transforms = ()) -> list[Tile]:
    """Slabs of `length` rows. The last is padded with copies of a real row. Designs are transformed while in cache."""
    rows = sample.count.shape[1]
    starts = range(0, rows, length)

    def fill(out: np.ndarray, array: Any, start: int) -> None:
        real = min(length, rows - start)
        out[:, :real] = array[:, start : start + real]
        if real < length:
            out[:, real:] = array[:, -1:]

    def room(array: np.ndarray | None) -> Any:
        shape = () if array is None else (len(starts), len(array), length, *array.shape[2:])
        return None if array is None else aligned_empty(shape, float if array is sample.count else array.dtype)

    arrays = [*sample.columns, *sample[2:]]
    rooms = [room(array) for array in arrays]
    designs = [aligned_empty((len(starts), max(map(len, x)), len(x), length), np.float64) for x in sample.designs]

    def cut(number: int) -> Tile:
        parts: list[Any] = [None if out is None else out[number] for out in rooms]
        for part, array in zip(parts, arrays):
            if part is not None:
                fill(part, array, starts[number])
        for design, columns, matrix in zip_longest(designs, sample.designs, transforms):
            raw = design[number] if matrix is None else np.empty_like(design[number])
            for j, column in enumerate(columns):
                fill(raw[:, j], column, starts[number])
            if matrix is not None:
                np.matmul(matrix, raw, out=design[number])
        parts[-3][:, rows - starts[number] :] = 0
        return Tile(tuple(parts[:-3]), tuple(design[number] for design in designs), *parts[-3:])

    is_large = sum(out.size for out in [*rooms, *designs] if out is not None) >= 2**20
    return list((in_order if is_large else map)(cut, range(len(starts))))
