"""New data sets made of a data set's rows: folds, splits and bootstrap replicates, each a source of its own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxlik.data.binding import Binding
from jaxlik.data.dataset import Dataset
from jaxlik.data.encoders import Encoded
from jaxlik.data.tables import Column
from jaxlik.engine.arrays import members_of
from jaxlik.errors import InputError
from jaxlik.fitting.batch import Batch
from jaxlik.inference import draws

_MOST_ROWS = 2**20  # in one resample
_MOST_MEMBERS = 2**17
_MOST_REPEATED = 2**24  # copies of rows that are spelt out to be shuffled


class Piece(NamedTuple):
    """Some rows of one source, in any order and with repeats."""

    source: int
    rows: np.ndarray  # of the data set
    count: np.ndarray | None = None  # type: ignore[assignment]
    weight: np.ndarray | None = None
    cluster: np.ndarray | None = None

    @classmethod
    def whole(cls, dataset: Dataset, source: int) -> "Piece":
        """The rows that count. Their weights have mean 1, and their clusters are numbered from 0."""
        part, start = dataset.part(np.array([source])), dataset.starts[source]
        arrays = (None if one is None else one[0] for one in (part.count, part.weight, part.cluster))
        piece = cls(source, np.arange(start, start + dataset.lengths[source]), *arrays)
        piece = piece if piece.count is None else piece.take(np.flatnonzero(piece.count))
        return piece if dataset.frequency is not None else piece._replace(count=None)

    def take(self, index: np.ndarray) -> "Piece":
        rows, count, weight, cluster = (None if one is None else one[index] for one in self[1:])
        codes = None if cluster is None else np.unique(cluster, return_inverse=True)[1]
        return Piece(self.source, rows, count, weight, codes)  # type: ignore[arg-type]

    def counted(self, count: np.ndarray) -> "Piece":
        return self._replace(count=count.astype(float)).take(np.flatnonzero(count))

    @property
    def size(self) -> int:
        return len(self.rows) if self.count is None else int(self.count.sum())

    @property
    def units(self) -> int:
        """How many rows or clusters can be moved on their own."""
        return self.size if self.cluster is None else int(self.cluster.max(initial=-1)) + 1


def is_streamed(batch: Batch) -> bool:
    return batch.layout.binding.sample is not None


def need_memory(batch: Batch, what: str) -> None:
    if is_streamed(batch):
        raise InputError(f"{what} needs the rows in memory, and these are streamed. Read them with jl.read_table.")


def need_rows(batches: Iterable[Batch], what: str) -> None:
    for batch in batches:
        need_memory(batch, what)
        if not batch.layout.model.density.rowwise:
            raise InputError(f"{what} would split or reorder rows, and a density with rowwise=False reads them whole.")


def partition(piece: Piece, shares: np.ndarray, lags: int | None, seed: int) -> Iterator[tuple[Piece, Piece]]:
    """Deal the rows at random into parts with these shares. Yields the rest, and the part, for each.

    Clusters stay whole, and the copies of a row with a frequency do not. A series is cut into runs, and the rest
    stays `lags` rows away from the part.
    """
    rng, units = np.random.default_rng(seed), piece.units
    is_copied = piece.count is not None and piece.cluster is None
    if is_copied and units > _MOST_REPEATED:
        assert piece.count is not None
        for count in rng.multinomial(piece.count.astype(np.int64), shares).T:
            yield piece.counted(piece.count - count), piece.counted(count)
        return
    place = rng.permutation(units) if lags is None else np.arange(units)
    label = np.searchsorted(np.cumsum(shares)[:-1] * units, place + 0.5)
    label, rows = label if piece.cluster is None else label[piece.cluster], np.arange(len(piece.rows))
    for number in range(len(shares)):
        is_in = label == number
        if is_copied:
            assert piece.count is not None
            count = np.bincount(np.repeat(rows, piece.count.astype(int))[is_in], minlength=len(rows))
            yield piece.counted(piece.count - count), piece.counted(count)
        else:
            part = rows[is_in]
            is_near = (rows >= part[0] - lags) & (rows <= part[-1] + lags) if lags and len(part) else is_in
            yield piece.take(rows[~is_near]), piece.take(part)


def replicates(piece: Piece, lags: int | None, streams: np.ndarray) -> Iterator[Piece]:
    """A bootstrap sample of rows or clusters for each stream. Each copy of a cluster is a cluster of its own.

    A series is drawn in circular blocks (Politis and Romano, 1992).
    """
    units, is_counted = piece.units, piece.count is not None and piece.cluster is None
    copies: Any = piece.count if is_counted else np.ones(units)
    for some in np.array_split(streams, min(len(streams) * len(copies) // _MOST_ROWS + 1, len(streams))):
        if lags:
            length = min(max(2 * lags + 1, round(units ** (1 / 3))), max(units // 2, 1))
            for starts in (draws.uniform(some, -(-units // length)) * units).astype(int):
                yield piece.take(((starts[:, None] + np.arange(length)) % units).ravel()[:units])
            continue
        for count in draws.resampled(some, copies[None]).astype(int):
            yield piece.counted(count) if is_counted else _repeated(piece, np.repeat(np.arange(units), count))


def _repeated(piece: Piece, drawn: np.ndarray) -> Piece:
    if piece.cluster is None:
        return piece.take(drawn)
    index, copy = matches(piece.cluster, drawn)
    return piece._replace(cluster=None).take(index)._replace(cluster=copy)


def in_groups(items: Iterable[tuple[Piece, ...]], members: np.ndarray) -> Iterator[list[tuple[Piece, ...]]]:
    """As many items at a time as should be fitted together, given the number of `members` that each source has."""
    group: list[tuple[Piece, ...]] = []
    rows = count = 0
    for item in items:
        group.append(item)
        length, fits = sum(len(piece.rows) for piece in item), int(members[item[0].source])
        rows, count = rows + length, count + fits
        # Many members on a lone source share its design, which is several times quicker.
        if rows >= _MOST_ROWS or count >= _MOST_MEMBERS or (fits >= 64 and fits * length >= 2**17):
            yield group
            group, rows, count = [], 0, 0
    if group:
        yield group


@dataclass(frozen=True, eq=False)
class Resample:
    """A data set whose sources are pieces of another's."""

    dataset: Dataset
    parents: np.ndarray  # (pieces,) the source that each came from
    rows: np.ndarray  # where each row came from

    @classmethod
    def of(cls, origin: Dataset, pieces: Sequence[Piece], *, has_keys: bool = True) -> "Resample":
        parents, lengths = np.array([one.source for one in pieces]), np.array([len(one.rows) for one in pieces])
        rows, count, weight, cluster = (
            None if arrays[0] is None else np.concatenate(arrays) for arrays in list(zip(*pieces))[1:]
        )
        assert rows is not None
        columns = {name: one.take(rows) for name, one in origin.columns.items()}
        if origin.over:
            sources, owner = np.unique(parents, return_inverse=True)
            cells = np.repeat(owner, lengths), rows
            columns |= {name: Column(matrix[cells]) for name, matrix in origin.part(sources).over.items()}
        roles = {"frequency": count, "weights": weight}
        columns |= {f"({role})": Column(values) for role, values in roles.items() if values is not None}
        names: Any = {role: None if values is None else f"({role})" for role, values in roles.items()}
        dataset = replace(
            origin,
            columns=columns,
            length=len(rows),
            lengths=lengths,
            positions=origin.position(rows),
            keys=np.arange(len(pieces)) if has_keys else None,
            is_grouped=True,
            over={},
            cluster=cluster,
            cluster_labels=origin.cluster_labels and origin.cluster_labels.take(rows),
            **names,
        )
        return cls(dataset, parents, rows)

    def moved(self, batch: Batch, source: np.ndarray) -> Batch:
        """Members of a batch on the origin, now reading these sources. Levels and knots stay as they were learnt."""
        return replace(batch, layout=replace(batch.layout, binding=self.bound(batch.layout.binding)), source=source)

    def bound(self, binding: Binding) -> Binding:
        shared = {
            encoder: Encoded(members_of(arrays, self.rows), members_of(dict(codes), self.rows))
            for encoder, (arrays, codes) in binding.shared.items()
        }
        return replace(binding, dataset=self.dataset, shared=shared)


def matches(source: np.ndarray, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of a position in `source` and one in `parents` that hold the same number."""
    order = np.argsort(source, kind="stable")
    first, last = (np.searchsorted(source[order], parents, side=side) for side in ("left", "right"))  # type: ignore[call-overload]
    piece = np.repeat(np.arange(len(parents)), last - first)
    return order[first[piece] + np.arange(len(piece)) - np.searchsorted(piece, piece)], piece
