"""Rows that stay in their files. One pass counts them, fixes the levels and draws a sample."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlik.data.dataset import Dataset
from jaxlik.data.files.parquet import ParquetSource
from jaxlik.data.sampling import Sampling, read_dataset, report_missing
from jaxlik.data.tables import Column, Table
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.engine.runtime.processes import exchange
from jaxlik.errors import InputError, did_you_mean

LOADED = 2**25  # up to this many numbers are simply read into memory
_SAMPLE = 2**17
_MOST_LEVELS = 5000
_BLOCK = 2**22  # numbers


def _not_in_memory(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "This needs the rows themselves, and the data are read from Parquet a block at a time. Estimates, criteria, "
        "the sandwich, clustered and model-based covariances and predictions work without them."
    )


class _Unread(dict):
    """The names of columns whose values are not in memory."""

    __getitem__ = get = values = items = _not_in_memory


@dataclass(frozen=True, eq=False, kw_only=True)
class Stream(Dataset):
    """It has a data set's counts and roles, but no rows."""

    source: ParquetSource
    sampling: Sampling
    sample: Dataset  # evenly drawn rows, and one of each level
    size: float  # n
    mean_weight: float
    labels: pa.Array | None  # of the clusters, in the order of their codes

    part = rows_of = position = _not_in_memory

    def blocks(self, width: int, unit: int) -> Iterator[Dataset]:
        """This process's rows, in blocks that suit a design of `width` columns and tiles of `unit` rows."""
        names, plain = list(self.columns), replace(self.sampling, cluster=None)
        for block, start in self.source.blocks(names, max(_BLOCK // (width + len(names)) // unit, 1) * unit):
            table, kept, _ = _complete(block, self.sampling)
            if len(table):
                rows = read_dataset(Table(table), names, plain)
                codes = None if self.labels is None else pc.index_in(table[self.sampling.cluster], self.labels)
                cluster = None if codes is None else codes.to_numpy().astype(np.int64)
                yield replace(
                    rows, positions=start + kept, cluster=cluster, weight_unit=self.mean_weight, is_block=True
                )


def _complete(block: pa.Table, sampling: Sampling) -> tuple[pa.Table, np.ndarray, Counter]:
    """The rows that count, their positions, and how many rows are incomplete: in all under "", and by column."""
    gaps = {name: pc.is_null(block[name], nan_is_null=True) for name in block.column_names}
    masks = {name: gap.to_numpy() for name, gap in gaps.items() if pc.any(gap).as_py()}
    is_kept = ~np.logical_or.reduce(list(masks.values())) if masks else np.ones(len(block), bool)
    counts = Counter({"": int(len(block) - is_kept.sum())} | {name: int(mask.sum()) for name, mask in masks.items()})
    for name in filter(None, (sampling.weights, sampling.frequency)):
        is_kept &= block[name].to_numpy() != 0
    kept = np.flatnonzero(is_kept)
    return block if len(kept) == len(block) else block.take(kept), kept, counts


@dataclass
class _Survey:
    """What one process learns from its rows."""

    missing: Counter = field(default_factory=Counter)
    rows: int = 0
    size: float = 0.0
    weight: float = 0.0
    sample: list[pa.Table] = field(default_factory=list)
    positions: list[np.ndarray] = field(default_factory=list)
    labels: list[pa.Array] = field(default_factory=list)


def _survey(source: ParquetSource, names: Sequence[str], sampling: Sampling) -> _Survey:
    survey = _Survey()
    seen = {name: pa.array([], source.schema.field(name).type) for name in names}
    seen = {name: values for name, values in seen.items() if not pa.types.is_nested(values.type)}
    for block, start in source.blocks(names, max(_BLOCK // len(names), 1)):
        table, kept, missing = _complete(block, sampling)
        survey.missing.update(missing)
        if not len(table):
            continue
        roles = read_dataset(Table(table), (), replace(sampling, cluster=None))
        count, weight = (1.0 if x is None else roles.columns[x].values for x in (roles.frequency, roles.weights))
        survey.rows += len(table)
        survey.size += np.broadcast_to(count, len(table)).sum()
        survey.weight += np.broadcast_to(count * weight, len(table)).sum()
        drawn = [np.flatnonzero(np.random.default_rng(start).random(len(table)) * source.rows < _SAMPLE)]
        # Any column with few values may be a factor, so the sample gets a row of each value.
        for name in list(seen):
            values = pc.unique(table[name])
            new = values.filter(pc.invert(pc.is_in(values, seen[name]))).slice(0, _MOST_LEVELS + 1)
            seen[name] = pa.concat_arrays([seen[name], new])
            if len(seen[name]) > _MOST_LEVELS and pa.types.is_floating(values.type):
                del seen[name]
            elif len(new):
                drawn.append(pc.index_in(new, table[name].combine_chunks()).to_numpy())
                if len(seen[name]) > _MOST_LEVELS:
                    del seen[name]
        rows = np.unique(np.concatenate(drawn))
        survey.sample.append(table.take(rows))
        survey.positions.append(start + kept[rows])
        if sampling.cluster is not None:
            survey.labels.append(pc.unique(table[sampling.cluster]))
            if sum(map(len, survey.labels)) > 2 * len(survey.labels[0]):
                survey.labels = [pc.unique(pa.concat_arrays(survey.labels))]
    return survey


def read_parquet(source: ParquetSource, variables: Sequence[str], sampling: Sampling, *, is_whole: bool) -> Dataset:
    """The rows in memory if they are few or must be there, and otherwise a `Stream`."""
    names = [name for name in dict.fromkeys([*variables, *sampling.names]) if name not in (sampling.over or ())]
    for name in set(names) - set(source.schema.names):
        raise InputError(f"The data have no column {name!r}. {did_you_mean(name, source.schema.names)}")
    needs_rows = is_whole or len(sampling.names) < len(sampling.roles)
    needs_rows |= any(one is not None for one in (sampling.by, sampling.over, sampling.lags))
    if jax.process_count() > 1 and needs_rows:
        raise InputError("Across processes, Parquet data cannot take by, over, lags, rowwise=False or array options.")
    if jax.process_count() == 1 and (needs_rows or source.rows * len(names) <= LOADED):
        require_memory(24.0 * source.rows * len(names), "Reading these columns whole, as by, over and lags must,")
        tables = [table for table, _ in source.blocks(names, max(source.rows, 1))] if names else []
        return read_dataset(
            Table(tables[0] if tables else dict.fromkeys(names, ())), variables, sampling, is_whole=is_whole
        )
    return _stream(source, names, variables, sampling)


def _stream(source: ParquetSource, names: Sequence[str], variables: Sequence[str], sampling: Sampling) -> Stream:
    surveys = exchange(lambda: _survey(source, names, sampling))
    missing: Mapping[str, int] = sum((one.missing for one in surveys), Counter())
    if missing:
        by_column = {name: count for name, count in missing.items() if name}
        report_missing(missing[""], source.rows, by_column, sampling.missing, is_whole=False)
    rows, size = sum(one.rows for one in surveys), sum(one.size for one in surveys)
    if not rows:
        raise InputError("No rows are left to fit." if source.rows else "The data have no rows.")
    positions = np.concatenate([part for one in surveys for part in one.positions])
    order = np.argsort(positions)
    table = pa.concat_tables([part for one in surveys for part in one.sample]).take(order)
    sample = replace(read_dataset(Table(table), variables, sampling), positions=positions[order], is_block=True)
    labels = pc.unique(pa.concat_arrays([x for one in surveys for x in one.labels])) if sampling.cluster else None
    if labels is not None and len(labels) < 2:
        raise InputError("Clustered errors need at least 2 clusters, and all rows are in one.")
    levels = None if labels is None else Column(np.zeros(0, int), levels=labels.to_numpy(zero_copy_only=False))
    return Stream(
        _Unread(dict.fromkeys(names)),
        rows,
        np.array([rows]),
        source.rows,
        weights=sample.weights,
        frequency=sample.frequency,
        cluster=sample.cluster,
        cluster_labels=levels,
        source=source,
        sampling=sampling,
        sample=sample,
        size=size,
        mean_weight=sum(one.weight for one in surveys) / size,
        labels=labels,
    )
