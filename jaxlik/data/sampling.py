"""From a table to a data set: which rows are used, and how they divide into groups and clusters."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlik.data.copies import Copies, Survey
from jaxlik.data.dataset import Dataset
from jaxlik.data.tables import MOST_COPIED, Column, Table, as_column, as_factor, as_frame, is_pandas
from jaxlik.engine.arrays import Array, can_be_sent, widened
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
        shapes = ", ".join(f"{name!r} is {matrix.shape}" for name, matrix in over.items())
        raise InputError(f"over needs (members, rows) arrays with the data's {table.length} rows, but {shapes}.")
    total = max(length or 0 for length in lengths)
    surveys = {} if copies is None or not total else _surveyed(columns, roles.values(), copies)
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
    labels, columns = [columns[name] for name in by], {name: one for name, one in columns.items() if name in needed}
    sizes, surveys = np.broadcast_to(length, 1 if keys is None else len(keys)), surveys if positions is None else {}
    if copies is not None and len(by) == 1 and by[0] in surveys:
        stored = [one.stored for one in columns.values()]
        keys, sizes, _, positions, stored = copies.factor(labels[0].stored, surveys[by[0]], stored)
        columns = {name: one._replace(stored=moved) for (name, one), moved in zip(columns.items(), stored)}
    else:
        keys, sizes, positions = _groups(labels, positions) if by else (keys, sizes, positions)
        columns = columns if positions is None else {name: one.take(positions) for name, one in columns.items()}
    columns = {name: one.without_unused_levels() for name, one in columns.items()}
    clusters = _clusters(columns, roles.get("cluster"), sizes if by else None, surveys, copies)
    layout = columns, length, sizes, total, positions, keys, bool(by), over
    dataset = Dataset(
        *layout, roles.get("weights"), roles.get("frequency"), *clusters, sampling.lags, is_whole=is_whole
    )
    if copies is not None:
        kept = {id(x) for x in (*over.values(), *(one.stored for one in columns.values()))}
        dataset.copies(copies.backend).sent.update({i: x for i, x in copies.sent.items() if i in kept})  # type: ignore[union-attr]
    return dataset


def _surveyed(columns: dict[str, Column], roles: Collection[str], copies: Copies) -> dict[str, Survey]:
    """Look at a lazy table's numbers on the device. A column that is not all finite is read again on the host."""
    is_numbers = lambda one: one.stored.ndim == 1 and one.levels is None and one.missing is None
    unseen = {name: x.stored for name, x in columns.items() if is_numbers(x) and (name in roles or not x.is_finite)}
    surveys = copies.survey(unseen, roles)
    for name, survey in surveys.items():
        columns[name] = columns[name]._replace(is_finite=True) if survey.is_finite else as_column(unseen[name], name)
    return {name: survey for name, survey in surveys.items() if survey.is_finite}


def _clusters(
    columns: Mapping[str, Column], name: str | None, sizes: Any, surveys: Mapping[str, Survey], copies: Copies | None
) -> tuple[Array, Column | None]:
    """Codes that start from 0 in each group, if there are groups of these `sizes`; and the labels."""
    if name is None:
        return None, None
    if copies is not None and name in surveys and sizes is None:
        found = copies.factor(columns[name].stored, surveys[name])
        return found.codes, Column(found.codes, levels=found.levels)
    labels = as_factor(columns[name])
    if sizes is None:
        return labels.values, labels
    lowest = np.repeat(np.arange(len(sizes)) * len(labels.levels), sizes)  # type: ignore[arg-type]
    pairs, combined = np.unique(lowest + labels.values, return_inverse=True)
    return combined - np.searchsorted(pairs, lowest), labels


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
    matrix = matrix if can_be_sent(matrix) else widened(matrix)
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


def _groups(columns: list[Column], positions: np.ndarray | None) -> tuple[Any, ...]:
    """The sorted keys, each group's size, and the kept rows in order. A group with no rows left keeps its key."""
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
    if not (group[1:] >= group[:-1]).all():
        order = np.argsort(group.astype(np.uint16) if len(keys) <= 2**16 else group, kind="stable")
        positions = order if positions is None else positions[order]
    return keys, np.bincount(group, minlength=len(keys)), positions
