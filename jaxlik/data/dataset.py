"""The rows that a fit uses: complete, weighted, and divided into sources by `by` or `over`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlik.data.copies import Copies, Survey, opened
from jaxlik.data.tables import MOST_COPIED, Column, Table, as_column, as_factor, as_frame, is_all_finite, is_pandas
from jaxlik.engine.arrays import Array, as_run, namespace, record, repeated, run_sums, widened
from jaxlik.engine.runtime.backend import Backend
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
        is_complete = sum(xp.isnan(over[name]) for name in names) == 0
        for name in names:
            filler = xp.take_along_axis(over[name], is_complete.argmax(axis=1)[:, None], axis=1)
            over[name] = xp.where(is_complete, over[name], xp.where(xp.isnan(filler), 1.0, filler))
        count = xp.where(is_complete, 1.0 if count is None else count, 0.0)
        weight = None if weight is None else xp.nan_to_num(weight, nan=1.0)
    if has_zeros:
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
    keeps_zeros: bool = False  # whether rows may have a weight of 0
    is_block: bool = False  # whether these rows are only a part of their source

    def __getstate__(self) -> dict[str, Any]:
        on_host = lambda one: np.asarray(one) if isinstance(one, jax.Array) else one
        return {x.name: on_host(getattr(self, x.name)) for x in fields(self)} | {
            "over": {name: on_host(one) for name, one in self.over.items()}
        }

    def copies(self, backend: Backend | None) -> Copies | None:
        """Its arrays on an accelerator; None where the host does the work."""
        is_resident = backend is not None and backend.is_resident
        return self._copies.setdefault(backend, Copies(backend)) if backend and is_resident else None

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
        if isinstance(run := as_run(sources), slice):
            is_all = len(sources) == len(self.lengths)
            return (
                slice(0, self.length)
                if is_all
                else slice(self.starts[run][0], self.starts[run][-1] + self.lengths[run][-1])
            )
        lengths = self.lengths[sources]
        return np.arange(lengths.sum()) + np.repeat(self.starts[sources] - np.cumsum(lengths) + lengths, lengths)

    def part(self, sources: np.ndarray, is_ragged: bool = False, copies: Copies | None = None) -> Part:
        """The sources, which may repeat. Several groups must be `is_ragged`. Otherwise a lone source is shared.

        With `copies`, its arrays are on their device, or are views there.
        """
        distinct = (
            sources[:1] if not is_ragged and sources[0] == sources[-1] == sources.min() == sources.max() else sources
        )
        rows, over = (
            self.rows_of(distinct),
            {name: self._read(one, distinct, copies) for name, one in self.over.items()},
        )
        lengths = self.lengths[as_run(sources) if is_ragged else sources[:1]]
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
        has_zeros = self.weights in over or (self.weights is not None and self.keeps_zeros)
        settings = has_gaps, has_zeros and (copies is not None or not part.weight.all()), self.weight_unit  # type: ignore[union-attr]
        found = _weighed(*settings, part) if copies is None else copies.backend.run(_weighed, *settings, part, static=3)
        return replace(part, over=found.over or views, count=found.count, weight=found.weight)

    def _read(self, matrix: Any, members: np.ndarray, copies: Copies | None) -> Array:
        with jax.enable_x64(True):
            run = as_run(members)
            block = matrix if isinstance(run, slice) and len(members) == matrix.shape[0] else matrix[run]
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


def read_dataset(
    table: Table, variables: Iterable[str], sampling: Sampling, *, is_whole: bool = False, copies: Copies | None = None
) -> Dataset:
    """The rows in which `variables` are complete. With `is_whole`, no row may be dropped, split off or repeated.

    With `copies`, the table is lazy, and its numbers are surveyed and grouped on their device.
    """
    variables = list(dict.fromkeys(variables))
    if is_whole and (sampling.by is not None or sampling.frequency is not None):
        raise InputError("A density with rowwise=False reads whole columns, so it cannot take by= or frequency=.")
    roles = {role: one if isinstance(one, str) else f"({role})" for role, one in sampling.roles.items()}
    over, keys = _read_over(table, sampling, [*variables, roles.get("weights"), roles.get("frequency")], is_whole)
    over = {name: np.asarray(x) if isinstance(x, jax.Array) and copies is None else x for name, x in over.items()}
    columns = {name: table.column(name) for name in [*variables, *sampling.names] if name not in over}
    columns |= {
        roles[role]: table.adopt(x, role.split()[0]) for role, x in sampling.roles.items() if not isinstance(x, str)
    }
    lengths = {matrix.shape[1] for matrix in over.values()} | {table.length if over else table.any_length()}
    if len(lengths - {None}) > 1:
        sizes = ", ".join(f"{name!r} is {matrix.shape}" for name, matrix in over.items())
        raise InputError(f"over needs (members, rows) arrays with the data's {table.length} rows, but {sizes}.")
    total = max(length or 0 for length in lengths)
    unseen = {
        name: x.stored for name, x in columns.items() if x.stored.ndim == 1 and x.levels is None and x.missing is None
    }
    unseen = {
        name: x for name, x in unseen.items() if len(x) and (name in roles.values() or not columns[name].is_finite)
    }
    surveys = {} if copies is None else copies.survey(unseen, roles.values())
    for name, survey in surveys.items():
        columns[name] = columns[name]._replace(is_finite=True) if survey.is_finite else as_column(unseen[name], name)
    surveys = {name: survey for name, survey in surveys.items() if survey.is_finite}

    is_kept = _complete_rows(columns, total, sampling.missing, is_whole)
    for role, name in roles.items():
        if name in surveys and surveys[name].is_positive and (role != "frequency" or surveys[name].is_whole):
            continue
        _check_role(role, name, columns, over)
        if role in ("weights", "frequency") and name in columns and not is_whole:
            is_kept = (columns[name].values != 0) & (True if is_kept is None else is_kept)
    positions = None if is_kept is None or is_kept.all() else np.flatnonzero(is_kept)
    length = total if positions is None else len(positions)
    if length == 0:
        raise InputError(
            "No rows are left to fit: each has a weight or frequency of 0." if total else "The data have no rows."
        )

    needed = {*variables, *(roles[role] for role in roles if not role.startswith("by"))}
    by = [name for role, name in roles.items() if role.startswith("by")]
    sizes, surveys = np.broadcast_to(length, 1 if keys is None else len(keys)), surveys if positions is None else {}
    labels, columns = [columns[name] for name in by], {name: one for name, one in columns.items() if name in needed}
    if copies is not None and len(by) == 1 and by[0] in surveys:
        found = copies.factor(labels[0].stored, surveys[by[0]], [one.stored for one in columns.values()])
        keys, sizes, positions = found.levels, found.sizes, found.order
        columns = {name: one._replace(stored=moved) for (name, one), moved in zip(columns.items(), found.arrays)}
    else:
        if by:
            keys, group = _groups(labels, positions)
            sizes = np.bincount(group, minlength=len(keys))
            if not (group[1:] >= group[:-1]).all():
                order = np.argsort(group.astype(np.uint16) if len(keys) <= 2**16 else group, kind="stable")
                positions = order if positions is None else positions[order]
        columns = columns if positions is None else {name: one.take(positions) for name, one in columns.items()}
    columns = {name: one.without_unused_levels() for name, one in columns.items()}
    cluster_labels, cluster = _clusters(columns, roles.get("cluster"), sizes if by else None, surveys, copies)
    layout = (
        columns,
        length,
        sizes,
        total,
        positions,
        keys,
        bool(by),
        over,
        roles.get("weights"),
        roles.get("frequency"),
    )
    dataset = Dataset(*layout, cluster, cluster_labels, sampling.lags, keeps_zeros=is_whole)
    if copies is not None:
        kept = {id(x) for x in (*over.values(), *(one.stored for one in columns.values()))}
        dataset._copies[copies.backend] = replace(copies, sent={i: x for i, x in copies.sent.items() if i in kept})
    return dataset


def _clusters(
    columns: Mapping[str, Column], name: str | None, sizes: Any, surveys: Mapping[str, Survey], copies: Copies | None
) -> tuple[Column | None, Array]:
    """The labels, and codes that start from 0 in each of the groups, if there are groups of these `sizes`."""
    if name is None:
        return None, None
    if copies is not None and name in surveys and sizes is None:
        found = copies.factor(columns[name].stored, surveys[name])
        return Column(found.codes, levels=found.levels), found.codes
    labels = as_factor(columns[name])
    if sizes is None:
        return labels, labels.values
    lowest = np.repeat(np.arange(len(sizes)) * len(labels.levels), sizes)  # type: ignore[arg-type]
    pairs, combined = np.unique(lowest + labels.values, return_inverse=True)
    return labels, combined - np.searchsorted(pairs, lowest)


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
        matrix = matrix if hasattr(matrix, "toarray") or isinstance(matrix, jax.Array) else _as_matrix(matrix, name)
        if matrix.ndim < 2 or matrix.dtype.kind not in "biuf" or 0 in matrix.shape:
            raise InputError(f"over[{name!r}] must be (members, rows) numbers, not {matrix.dtype} {matrix.shape}.")
        if (is_whole or sampling.missing == "raise") and np.isnan(float(matrix.min())):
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
    matrix = matrix if matrix.dtype.isnative and matrix.dtype.char not in "Lg" else widened(matrix)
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
        values = over[name].data if hasattr(over[name], "toarray") else np.asarray(over[name])
    else:
        values = columns[name].values if is_weight else columns[name].stored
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
