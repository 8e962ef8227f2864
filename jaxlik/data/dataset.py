"""The rows that a fit uses: complete, weighted, and divided into sources by `by` or `over`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxlik.data.tables import MOST_COPIED, Column, Table, as_factor, as_frame, is_all_finite, is_pandas, widened
from jaxlik.engine.runtime.backend import as_run
from jaxlik.errors import DataWarning, InputError, did_you_mean, listing, warn


@dataclass(frozen=True, eq=False)
class Sampling:
    """How the rows arose and how they divide into fits. Each of the first four is a column's name or its values."""

    by: Any = None  # or a list of names
    weights: Any = None
    frequency: Any = None
    cluster: Any = None
    lags: int | None = None
    over: Mapping[str, Any] | None = None
    missing: str = "drop"

    def __post_init__(self) -> None:
        if self.missing not in ("drop", "raise"):
            raise InputError(f"missing must be 'drop' or 'raise', not {self.missing!r}.")
        if self.by is not None and self.over is not None:
            raise InputError("Give by= or over=, not both.")
        if self.over is not None and not (isinstance(self.over, Mapping) and self.over):
            raise InputError("over maps a column's name to an (M, N) array, as in over={'y': matrix}.")
        if self.lags is not None:
            if isinstance(self.lags, bool) or not isinstance(self.lags, int | np.integer) or self.lags < 0:
                raise InputError(f"lags must be a whole number, 0 or above, not {self.lags!r}.")
            if self.cluster is not None or self.frequency is not None:
                raise InputError("lags treats the rows as one series, so it cannot go with cluster or frequency.")

    @property
    def roles(self) -> dict[str, Any]:
        """Each column with a role: the role, or "by 0", "by 1", …, to its name or values."""
        is_list = isinstance(self.by, list | tuple) and 0 < len(self.by) <= 8 and all(type(x) is str for x in self.by)
        roles = {f"by {i}": one for i, one in enumerate(self.by if is_list else [self.by])}
        roles |= {"weights": self.weights, "frequency": self.frequency, "cluster": self.cluster}
        return {role: one for role, one in roles.items() if one is not None}

    @property
    def names(self) -> list[str]:
        return [one for one in self.roles.values() if isinstance(one, str)]


@dataclass(frozen=True, eq=False)
class Part:
    """Some sources. Arrays are (sources or 1, n, ...), or (1, all their rows) if they are ragged."""

    rows: slice | np.ndarray  # of the dataset
    lengths: np.ndarray
    is_ragged: bool
    over: dict[str, np.ndarray]
    count: np.ndarray | None
    weight: np.ndarray | None
    cluster: np.ndarray | None

    def total(self, values: np.ndarray) -> np.ndarray:
        """(sources,): each source's sum."""
        if not self.is_ragged:
            return np.broadcast_to(values.sum(axis=1), len(self.lengths))
        totals, has_rows = np.zeros(len(self.lengths)), self.lengths > 0
        if has_rows.any():
            totals[has_rows] = np.add.reduceat(
                values[0], (np.cumsum(self.lengths) - self.lengths)[has_rows], dtype=float
            )
        return totals

    def spread(self, values: np.ndarray) -> np.ndarray:
        """A value for each source, on each of its rows."""
        return np.repeat(values, self.lengths)[None] if self.is_ragged else values[:, None]

    def from_dense(self, dense: np.ndarray) -> np.ndarray:
        """(sources or 1, n, ...) values for each source's rows, padded at the end, in this layout."""
        if not self.is_ragged:
            return dense
        dense = np.broadcast_to(dense, (len(self.lengths), *dense.shape[1:]))
        return dense[np.arange(dense.shape[1]) < self.lengths[:, None]][None]

    @cached_property
    def sizes(self) -> np.ndarray:
        """(sources,): n, the number of rows that count."""
        return self.lengths.astype(float) if self.count is None else self.total(self.count)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Complete rows, in the order of their groups."""

    columns: dict[str, Column]
    length: int
    lengths: np.ndarray  # (sources,)
    total_rows: int  # before any were left out
    positions: np.ndarray | None = None  # where each row stood in the data, if they have moved
    keys: np.ndarray | None = None  # None for a single data set
    is_grouped: bool = False
    over: Mapping[str, Any] = field(default_factory=dict)  # (M, total_rows, ...), read a few members at a time
    weights: str | None = None  # these three name entries of `columns` or `over`
    frequency: str | None = None
    cluster: np.ndarray | None = None  # codes from 0 within each source
    cluster_labels: Column | None = None
    lags: int | None = None
    weight_unit: float | None = None  # what sampling weights are divided by, if not each source's own mean
    is_block: bool = False  # whether these rows are only a part of their source

    @cached_property
    def starts(self) -> np.ndarray:
        """(sources,): each source's first row."""
        return np.cumsum(self.lengths) - self.lengths if self.is_grouped else np.zeros(len(self.lengths), int)

    def position(self, rows: np.ndarray | slice) -> np.ndarray:
        """Where some rows stood in the user's data."""
        return (np.arange(self.length) if self.positions is None else self.positions)[rows]

    def rows_of(self, sources: np.ndarray) -> slice | np.ndarray:
        if not self.is_grouped:
            return slice(0, self.length)
        if (np.diff(sources) == 1).all():
            return slice(self.starts[sources[0]], self.starts[sources[-1]] + self.lengths[sources[-1]])
        lengths = self.lengths[sources]
        return np.arange(lengths.sum()) + np.repeat(self.starts[sources] - np.cumsum(lengths) + lengths, lengths)

    def part(self, sources: np.ndarray, is_ragged: bool = False) -> Part:
        """The sources, which may repeat. Several groups must be `is_ragged`. Otherwise a lone source is shared."""
        distinct = sources[:1] if not is_ragged and (sources == sources[0]).all() else sources
        rows, over = self.rows_of(distinct), {name: self._read(one, distinct) for name, one in self.over.items()}
        count = _fill_missing(over)

        def read(name: str) -> np.ndarray:
            values = over[name] if name in over else self.columns[name].take(rows).values[None]
            return values.astype(np.float64)

        if self.frequency is not None:
            count = read(self.frequency) * (1.0 if count is None else count)
        weight = None if self.weights is None else read(self.weights)
        if weight is not None and not weight.all():
            count = (weight > 0) * (1.0 if count is None else count)
        cluster = None if self.cluster is None else self.cluster[rows][None]
        part = Part(rows, self.lengths[sources], is_ragged, over, count, weight, cluster)
        if weight is None:
            return part
        if self.weight_unit is not None:
            return replace(part, weight=weight / self.weight_unit)
        means = part.total(weight if count is None else weight * count) / np.maximum(part.sizes, 1e-300)
        is_shared = not part.is_ragged and len(weight) == 1 and (count is None or len(count) == 1)
        return replace(part, weight=weight / part.spread(np.where(means > 0, means, 1.0)[: 1 if is_shared else None]))

    def _read(self, matrix: Any, members: np.ndarray) -> np.ndarray:
        block = matrix[as_run(members)]
        block = widened(block.toarray() if hasattr(block, "toarray") else np.asarray(block))
        return block if self.positions is None else np.take(block, self.positions, axis=1)


def _fill_missing(over: dict[str, np.ndarray]) -> np.ndarray | None:
    """Replace each NaN by a value of the same member, and return which rows count, or None if all do."""
    gaps = {name: np.isnan(x) for name, x in over.items() if x.ndim == 2 and not is_all_finite(x)}
    if not any(gap.any() for gap in gaps.values()):
        return None
    is_complete = ~np.logical_or.reduce(list(gaps.values()))
    first = is_complete.argmax(axis=1)[:, None]
    for name in gaps:
        filler = np.take_along_axis(over[name], first, axis=1)
        over[name] = np.where(is_complete, over[name], np.where(np.isnan(filler), 1.0, filler))
    return is_complete.astype(np.float64)


def read_dataset(table: Table, variables: Iterable[str], sampling: Sampling, *, is_whole: bool = False) -> Dataset:
    """The rows in which `variables` are complete. With `is_whole`, no row may be dropped, split off or repeated."""
    variables = list(dict.fromkeys(variables))
    if is_whole and (sampling.by is not None or sampling.frequency is not None):
        raise InputError("A density with rowwise=False reads whole columns, so it cannot take by= or frequency=.")
    roles = {role: one if isinstance(one, str) else f"({role})" for role, one in sampling.roles.items()}
    over, keys = _read_over(table, sampling, [*variables, roles.get("weights"), roles.get("frequency")], is_whole)
    columns = {name: table.column(name) for name in [*variables, *sampling.names] if name not in over}
    columns |= {
        roles[role]: table.adopt(x, role.split()[0]) for role, x in sampling.roles.items() if not isinstance(x, str)
    }
    lengths = {matrix.shape[1] for matrix in over.values()} | {table.length if over else table.any_length()}
    if len(lengths - {None}) > 1:
        sizes = ", ".join(f"{name!r} is {matrix.shape}" for name, matrix in over.items())
        raise InputError(f"over needs (members, rows) arrays with the data's {table.length} rows, but {sizes}.")
    total = max(length or 0 for length in lengths)
    for role, name in roles.items():
        _check_role(role, name, columns, over)

    is_kept = _complete_rows(columns, total, sampling.missing, is_whole)
    for role in {"weights", "frequency"} & roles.keys():
        if roles[role] in columns and not is_whole:
            is_kept = (columns[roles[role]].values != 0) & (True if is_kept is None else is_kept)
    positions = None if is_kept is None or is_kept.all() else np.flatnonzero(is_kept)
    length = total if positions is None else len(positions)
    if length == 0:
        raise InputError(
            "No rows are left to fit: each has a weight or frequency of 0." if total else "The data have no rows."
        )

    sizes_by_source, group = np.full(1 if keys is None else len(keys), length), None
    if sampling.by is not None:
        keys, group = _groups([columns[name] for role, name in roles.items() if role.startswith("by")], positions)
        sizes_by_source = np.bincount(group, minlength=len(keys))
        if not (group[1:] >= group[:-1]).all():
            order = np.argsort(group.astype(np.uint16) if len(keys) <= 2**16 else group, kind="stable")
            positions, group = order if positions is None else positions[order], group[order]
    needed = {*variables, *(roles[role] for role in roles if not role.startswith("by"))}
    rows = slice(None) if positions is None else positions
    columns = {name: one.take(rows).without_unused_levels() for name, one in columns.items() if name in needed}
    labels = as_factor(columns[roles["cluster"]]) if "cluster" in roles else None
    cluster = None if labels is None else labels.values if group is None else _within(group, labels.values)
    weights, frequency, is_grouped = roles.get("weights"), roles.get("frequency"), group is not None
    layout = columns, length, sizes_by_source, total, positions, keys, is_grouped, over
    return Dataset(*layout, weights, frequency, cluster, labels, sampling.lags)


def _read_over(
    table: Table, sampling: Sampling, used: Sequence[str | None], is_whole: bool
) -> tuple[dict[str, Any], np.ndarray | None]:
    over, labels = {}, None
    for name, matrix in (sampling.over or {}).items():
        if name not in used:
            raise InputError(
                f"over names {name!r}, which the model does not use. {did_you_mean(name, filter(None, used))}"
            )
        if is_pandas(matrix, "DataFrame"):
            table.check_order(matrix.columns, name)
            if labels is not None and not labels.equals(matrix.index):
                raise InputError(f"The tables in over label their members differently: see {name!r}.")
            labels = matrix.index
            is_plain = all(isinstance(kind, np.dtype) for kind in set(matrix.dtypes))
            matrix = matrix.to_numpy() if is_plain else matrix.to_numpy(object, na_value=None)
        elif "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(matrix):
            matrix = matrix.tocsr()
        elif hasattr(matrix, "schema"):
            matrix = as_frame(matrix, "over takes arrays or tables").to_numpy()
        elif np.ma.is_masked(matrix):
            matrix = matrix.astype(float).filled(np.nan)
        matrix = matrix if hasattr(matrix, "toarray") else _as_matrix(matrix, name)
        if matrix.ndim < 2 or matrix.dtype.kind not in "biuf" or 0 in matrix.shape:
            raise InputError(f"over[{name!r}] must be (members, rows) numbers, not {matrix.dtype} {matrix.shape}.")
        if (is_whole or sampling.missing == "raise") and np.isnan(matrix.min()):
            raise InputError(f"over[{name!r}] has missing values. " + _why_not_dropped(is_whole))
        over[name] = matrix
    members = {matrix.shape[0] for matrix in over.values()}
    if len(members) > 1:
        raise InputError(f"The arrays in over differ in their number of members: {listing(sorted(members))}.")
    return over, None if not over else np.arange(members.pop()) if labels is None else labels.to_numpy()


def _as_matrix(values: Any, name: str) -> np.ndarray:
    try:
        matrix = np.asarray(values)
    except ValueError:
        raise InputError(f"The members of over[{name!r}] differ in length. Pad them with NaN, or use by=.") from None
    if matrix.dtype == object and matrix.ndim > 1:
        try:
            return matrix.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"over[{name!r}] must hold only numbers ({error}). Labels go in the index.") from None
    return matrix.copy() if matrix.size <= MOST_COPIED else matrix


def _why_not_dropped(is_whole: bool) -> str:
    return "A density with rowwise=False cannot have rows left out." if is_whole else "missing='drop' leaves them out."


def _complete_rows(columns: Mapping[str, Column], total: int, missing: str, is_whole: bool) -> np.ndarray | None:
    gaps = {name: column.missing for name, column in columns.items() if column.missing is not None}
    if not gaps:
        return None
    is_complete = ~np.logical_or.reduce(list(gaps.values()))
    by_column = {name: int(gap.sum()) for name, gap in gaps.items()}
    report_missing(total - int(is_complete.sum()), total, by_column, missing, is_whole=is_whole)
    return is_complete


def report_missing(count: int, total: int, by_column: Mapping[str, int], missing: str, *, is_whole: bool) -> None:
    """Warn that `count` rows are left out, or refuse to leave them out."""
    counts = listing((f"{name}: {number:,}" for name, number in by_column.items()), 30)
    text = f"{count:,} of {total:,} rows have missing values ({counts})."
    if is_whole or missing == "raise":
        raise InputError(f"{text} {_why_not_dropped(is_whole)}")
    if count == total:
        raise InputError(text)
    warn(f"{text} They are left out.", DataWarning)


def _check_role(role: str, name: str, columns: Mapping[str, Column], over: Mapping[str, Any]) -> None:
    is_weight, label = role in ("weights", "frequency"), "" if name == f"({role})" else f" {name!r}"
    if name in over:
        if not is_weight:
            raise InputError(f"{name!r} cannot be both in over and the {role} column.")
        values = over[name].data if hasattr(over[name], "toarray") else over[name]
    else:
        values = columns[name].values
        if values.ndim > 1 or (is_weight and columns[name].levels is not None):
            raise InputError(f"{role.split()[0]}{label} must be one column{' of numbers' * is_weight}.")
    if is_weight and ((values < 0) | np.isinf(values)).any():
        raise InputError(f"The {role}{label} must be finite, and 0 or above.")
    if role == "frequency" and (values % 1 > 0).any():
        raise InputError(f"The frequency{label} counts repeats, so it must be whole. Sampling weights go in weights=.")


def _groups(columns: list[Column], positions: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The sorted keys, and the group of each kept row. A group whose rows were all left out keeps its key."""
    gaps = [column.missing for column in columns if column.missing is not None]
    labelled = np.flatnonzero(~np.logical_or.reduce(gaps)) if gaps else slice(None)
    factors: list[Any] = [as_factor(column.take(labelled)) for column in columns]
    keys, group = factors[0].levels, factors[0].values
    if len(factors) > 1:
        for factor in factors[1:]:
            _, first, group = np.unique(
                group * len(factor.levels) + factor.values, return_index=True, return_inverse=True
            )
        keys = np.fromiter(zip(*(one.levels[one.values[first]].tolist() for one in factors)), object, len(first))
    if positions is not None:
        group = group[positions if isinstance(labelled, slice) else np.searchsorted(labelled, positions)]
    return keys, group


def _within(group: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Codes that start from 0 in each group."""
    width = codes.max() + 1
    pairs, combined = np.unique(group * width + codes, return_inverse=True)
    return combined - np.searchsorted(pairs, group * width)
