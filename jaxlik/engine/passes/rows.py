"""Data cut into tiles of one shape, so that one compiled pass serves any number of members and rows.

A *source* is one data set: a group, or one row of `over`. Several members may read the same source.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.engine.linalg import Array
from jaxlik.engine.passes.likelihood import Tile
from jaxlik.engine.runtime.backend import Backend, aligned_empty, padded, power_of_two, take_rows
from jaxlik.engine.runtime.threads import in_order
from jaxlik.errors import InputError


class Tiling(NamedTuple):
    members: int
    rows: int


def _size_class(count: int, steps: int) -> int:
    """`count` rounded up to one of `steps` sizes in each doubling."""
    unit = max(power_of_two(count) // (2 * steps), 1)
    return -(-count // unit) * unit


def _whole_vectors(rows: int) -> int:
    """A CPU takes the rows that do not fill a vector one at a time, which costs more than padding."""
    unit = 4 if rows <= 4 else 8 if rows <= 24 else 16
    return -(-rows // unit) * unit


def grid_tiling(members: int, rows: int, elements: int, *, is_whole: bool = False) -> Tiling:
    """The tile for members that all have `rows` rows. With `is_whole`, rows are neither cut nor padded."""
    if is_whole:
        length = rows
    elif members * rows <= elements // 4:
        # Small jobs share a few shapes, since compiling costs far more than padding.
        length = max(_size_class(rows, 1 if rows <= 4096 else 2), 1024 // power_of_two(members), 16)
    else:
        longest = max(elements // power_of_two(members), 2 * math.isqrt(elements))
        length = _whole_vectors(_size_class(-(-rows // -(-rows // longest)), 8))
    most = max(elements // length, 1)
    blocks = -(-members // most)
    return Tiling(_size_class(-(-members // blocks), 1 if members * rows <= elements // 4 else 4), length)


def group_tiling(lengths: np.ndarray, repeats: int, elements: int, overhead: float) -> Tiling:
    """The tile that costs least for ragged groups, if each piece of a group costs `overhead` rows beyond its own."""
    sizes, counts = np.unique(lengths, return_counts=True)
    choices = np.array([_whole_vectors(base << shift) for shift in range(1, 12) for base in (2, 3)])
    choices = choices[choices <= max(elements // 8, 4)]
    pieces = np.maximum(-(-sizes // choices[:, None]), 1) @ counts
    best = np.argmin(pieces * (choices + overhead))
    length = int(choices[best])
    return Tiling(min(power_of_two(int(pieces[best]) * repeats), power_of_two(elements // length + 1) // 2), length)


class Sample(NamedTuple):
    """Data before tiling. Arrays are (sources or 1, N, ...); ragged sources lie end to end in one row of (1, N)."""

    columns: Sequence[np.ndarray]
    designs: Sequence[Sequence[np.ndarray]]  # each is a list of its columns
    count: Any  # (sources or 1, N), or None if every row counts once
    weight: np.ndarray | None
    cluster: np.ndarray | None
    lengths: np.ndarray  # (sources,)
    is_ragged: bool = False

    def every(self, step: int) -> "Sample":
        """Evenly spaced rows of sources that are not ragged."""
        spaced = jax.tree.map(lambda array: array[:, ::step], self._replace(lengths=None, is_ragged=None))  # type: ignore[arg-type]
        return spaced._replace(lengths=-(-self.lengths // step), is_ragged=False)


@dataclass(frozen=True, eq=False)
class Rows:
    """Every source has one entry in each slab, or, if they are ragged, a run of entries (pieces) in the only slab."""

    slabs: Iterable[Tile]
    lengths: np.ndarray  # (sources,) rows, counted or not
    tiling: Tiling
    first: np.ndarray | None = None  # (sources + 1,) where each ragged source's pieces begin
    combine: Callable[[Callable[[], Any]], Any] | None = None  # computes sums and adds those of other processes
    pilot: "Rows | None" = None  # a sample of rows that are read afresh for each pass

    @classmethod
    def of(cls, sample: Sample, tiling: Tiling, transforms: Sequence[Sequence[np.ndarray]] = ()) -> "Rows":
        if not sample.is_ragged:
            return cls(cut_grid(sample, tiling.rows, transforms), sample.lengths, tiling)
        first = np.concatenate([[0], np.cumsum(np.maximum(-(-sample.lengths // tiling.rows), 1))])
        return cls([_cut_groups(sample, first, tiling.rows)], sample.lengths, tiling, first)

    def entries(self, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The entries that the members read, and which member reads each."""
        if self.first is None or self.first[-1] == len(self.lengths):
            return source, np.arange(len(source))
        pieces = self.first[source + 1] - self.first[source]
        owner = np.repeat(np.arange(len(source)), pieces)
        return np.arange(len(owner)) + (self.first[source] - np.cumsum(pieces) + pieces)[owner], owner

    @cached_property
    def source_of_entry(self) -> np.ndarray:
        return self.entries(np.arange(len(self.lengths)))[1]

    def positions(self, slab: int, entry: np.ndarray) -> np.ndarray:
        """(entries or 1, T): the row of its source that each cell holds."""
        self._require_order()
        piece = np.array([slab]) if self.first is None else entry - self.first[self.source_of_entry[entry]]
        return piece[:, None] * self.tiling.rows + np.arange(self.tiling.rows)

    def by_source(self, function: Callable[[Tile], np.ndarray]) -> np.ndarray:
        """Add up a NumPy function of a slab, (entries or 1, ...), over each source: (sources or 1, ...)."""
        total = self.combined(lambda: sum(function(slab) for slab in self.slabs))
        if self.first is not None and self.first[-1] > len(self.lengths):
            total = np.add.reduceat(total, self.first[:-1], axis=0)
        return total

    def combined(self, compute: Callable[[], Any]) -> Any:
        """Sums over these rows, with those over the rows of other processes added."""
        return compute() if self.combine is None else self.combine(compute)

    def _require_order(self) -> None:
        if not isinstance(self.slabs, list):
            raise InputError("This needs a value for every row, and the data are read a block at a time.")

    def whole(self, source: int) -> Tile:
        """All of one source's rows as one tile."""
        self._require_order()
        entry = self.entries(np.array([source]))[0]
        tiles = [
            jax.tree.map(np.asarray, gather(slab, entry[i : i + 1])) for slab in self.slabs for i in range(len(entry))
        ]
        if self.first is not None:  # a few lengths serve all groups
            tiles += [tiles[0]._replace(count=0 * tiles[0].count)] * (power_of_two(len(tiles)) - len(tiles))
        designs = tuple(np.concatenate(parts, axis=2) for parts in zip(*(tile.designs for tile in tiles)))
        rest = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *(one._replace(designs=()) for one in tiles))
        return rest._replace(designs=designs)

    def thinned(self) -> "Rows | None":
        """A share of the slabs, if there are enough rows for that to stand in for the rest."""
        if not isinstance(self.slabs, list):
            return self.pilot
        if len(self.slabs) < 16 or self.lengths[0] < 2**16:
            return None
        return replace(self, slabs=self.slabs[:: max(8, len(self.slabs) // 16)])

    def placed(self, backend: Backend) -> "Rows":
        """These rows on the backend's devices, unless they are read afresh for each pass."""
        if not backend.is_resident or not isinstance(self.slabs, list):
            return self
        return replace(self, slabs=[place(slab, backend, self.tiling) for slab in self.slabs])

    def blocks(self, source: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray, int]]:
        """For each block of `size` entries, padded: the entries, their members, and how many are real."""
        entry, owner = self.entries(source)
        cuts = [slice(start, start + size) for start in range(0, len(entry), size)]
        return [(padded(entry[cut], size), padded(owner[cut], size), len(entry[cut])) for cut in cuts]


def is_split_by_rows(backend: Backend, tiling: Tiling) -> bool:
    devices = len(backend.devices)
    return devices > 1 and tiling.members % devices != 0 and tiling.rows % devices == 0


def place(slab: Tile, backend: Backend, tiling: Tiling) -> Tile:
    if not is_split_by_rows(backend, tiling):
        return backend.put(slab)
    designs = jax.device_put(slab.designs, backend.sharding(2))
    return jax.device_put(slab._replace(designs=()), backend.sharding(1))._replace(designs=designs)


def gather(slab: Tile, entry: np.ndarray) -> Tile:
    """The tile of some entries of a slab."""
    if all(len(array) == 1 for array in jax.tree.leaves(slab)):
        return slab
    is_run = entry[-1] - entry[0] == len(entry) - 1 and (len(entry) < 3 or (np.diff(entry) == 1).all())

    def one(array: Array) -> Array:
        if len(array) == 1:
            return array
        if not isinstance(array, np.ndarray):
            return take_rows(array, entry)
        if is_run:
            return array[entry[0] : entry[-1] + 1]
        return np.take(
            array, entry, axis=0, out=aligned_empty((len(entry), *array.shape[1:]), array.dtype), mode="clip"
        )

    return jax.tree.map(one, slab)


def cut_grid(sample: Sample, length: int, transforms: Sequence[Sequence[np.ndarray]] = ()) -> list[Tile]:
    """Slabs of `length` rows. The last is padded with copies of a real row.

    `transforms` has, for each design, matrices that multiply it in turn, while it is still in the cache.
    """
    rows = int(sample.lengths[0])
    starts = range(0, rows, length)

    def fill(out: np.ndarray, array: Any, start: int) -> None:
        real = min(length, rows - start)
        out[:, :real] = array[:, start : start + real]
        if real < length:
            out[:, real:] = array[:, -1:]

    def room(array: np.ndarray | None) -> Any:
        shape = () if array is None else (len(starts), len(array), length, *array.shape[2:])
        return None if array is None else aligned_empty(shape, array.dtype)

    count = np.broadcast_to(1.0, (1, rows)) if sample.count is None else sample.count
    arrays = [*sample.columns, count, sample.weight, sample.cluster]
    rooms = [room(array) for array in arrays]
    designs = [aligned_empty((len(starts), max(map(len, x)), len(x), length), np.float64) for x in sample.designs]

    def cut(number: int) -> Tile:
        parts: list[Any] = [None if out is None else out[number] for out in rooms]
        for part, array in zip(parts, arrays):
            if part is not None:
                fill(part, array, starts[number])
        for design, columns, matrices in zip_longest(designs, sample.designs, transforms):
            raw = np.empty_like(design[number]) if matrices else design[number]
            for j, column in enumerate(columns):
                fill(raw[:, j], column, starts[number])
            if matrices:
                np.matmul(matrices[-1], reduce(lambda x, matrix: matrix @ x, matrices[:-1], raw), out=design[number])
        parts[-3][:, rows - starts[number] :] = 0
        return Tile(tuple(parts[:-3]), tuple(design[number] for design in designs), *parts[-3:])

    is_large = sum(out.size for out in [*rooms, *designs] if out is not None) >= 2**20
    return list((in_order if is_large else map)(cut, range(len(starts))))


def _cut_groups(sample: Sample, first: np.ndarray, length: int) -> Tile:
    pieces, index = int(first[-1]), None
    is_full = pieces * length == sample.lengths.sum()
    count = aligned_empty((1 if is_full and sample.count is None else pieces, length), np.float64)
    if is_full:
        count[...] = 1
    else:
        source = np.repeat(np.arange(len(sample.lengths)), np.diff(first))
        position = ((np.arange(pieces) - first[source]) * length)[:, None] + np.arange(length)
        count[...] = position < sample.lengths[source, None]
        ends = np.cumsum(sample.lengths)[source, None]
        index = np.minimum(position + (ends - sample.lengths[source, None]), ends - 1)

    def cut(array: np.ndarray | None, out: np.ndarray | None = None) -> Any:
        if array is None:
            return None
        out = aligned_empty((pieces, length, *array.shape[2:]), array.dtype) if out is None else out
        out[...] = array[0].reshape(out.shape) if index is None else np.take(array[0], index, axis=0)
        return out

    designs = tuple(aligned_empty((pieces, len(columns), length), np.float64) for columns in sample.designs)
    for design, columns in zip(designs, sample.designs):
        for j, column in enumerate(columns):
            cut(column, design[:, j])
    if sample.count is not None:
        count *= cut(sample.count)
    return Tile(tuple(map(cut, sample.columns)), designs, count, cut(sample.weight), cut(sample.cluster))
