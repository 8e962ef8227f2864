"""Any function of a row, at given coordinates, on a fit's own rows or on new data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlik.data.binding import Binding
from jaxlik.engine.arrays import Array, take
from jaxlik.engine.passes.derivatives import Terms, matmul
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.errors import InputError
from jaxlik.fitting.audit import audit
from jaxlik.fitting.batch import Batch, Effort
from jaxlik.fitting.objective import TiledData
from jaxlik.fitting.tracing import Query
from jaxlik.model.density import arguments_of


def _values(terms: Terms) -> tuple[Array, Array]:
    return terms.plain_value(), jnp.broadcast_to(terms.tile.count > 0, terms.shape)


def _values_and_slopes(terms: Terms) -> tuple[Array, Array, Array]:
    return *_values(terms), terms.along_coordinates(terms.value)(terms.theta)


def _values_and_variances(terms: Terms, covariance: Array) -> tuple[Array, Array, Array]:
    value, is_counted, slopes = _values_and_slopes(terms)
    flat = slopes.reshape(len(slopes), -1, slopes.shape[-1])
    return value, is_counted, (matmul(flat, covariance) * flat).sum(axis=2).reshape(value.shape)


def asking(batch: Batch, query: Query, leading: Sequence[Array]) -> Batch:
    """The same members, with the query in place of the log-density."""
    query = query._replace(leading=tuple((one.shape[2:], one.dtype) for one in leading))
    layout = replace(batch.layout, query=query)
    return replace(batch, layout=layout, effort=Effort(), redrawn=None, penalty=None, init={})


def evaluate(
    batch: Batch,
    query: Query,
    beta: np.ndarray,
    leading: Sequence[np.ndarray] = (),
    *,
    slopes: bool = False,
    covariance: np.ndarray | None = None,
) -> Any:
    """(m, n, ...): the query on each member's rows at its β, padded at the end, and NaN in rows that do not count.

    `leading` are the query's first arguments, (m or 1, n, ...). With `slopes`, the derivatives in β come too,
    (m, n, ..., P). With the `covariance` of β instead, the values' variances by the delta method come too.
    """
    batch = asking(batch, query, leading)
    layout = batch.layout
    kernel: Any = _values_and_slopes if slopes else _values if covariance is None else _values_and_variances
    with batch.backend.computing():
        shape = layout.likelihood.program.types[layout.likelihood.program.outputs[0]].shape
        shape = (len(batch), int(batch.lengths.max()), *shape[0 if layout.likelihood.rowwise else 1 :])
        shapes = [shape, (*shape, layout.size)] if slopes else [shape] * (1 + (covariance is not None))
        require_memory(16.0 * sum(np.prod(one, dtype=float) for one in shapes), "A value for every row")
        results = [np.full(one, np.nan) for one in shapes]
        for index in batch.chunks():
            part = batch.take(index)
            if not (longest := int(part.lengths.max())):
                continue
            problem = TiledData.of(part, batch, whitens=False, leading=take(leading, index)).problem(part)
            arrays = (beta[index],) if covariance is None else (beta[index], covariance[index])
            misread = index[list(audit(part, problem, beta[index]))]
            value, is_counted, *rest = problem.collect(kernel, *arrays)
            for result, found in zip(results, [value, *rest]):
                result[index, :longest] = np.where(
                    is_counted.reshape(found.shape[:2] + (1,) * (found.ndim - 2)), found, np.nan
                )
                result[misread] = np.nan
    return tuple(results) if len(results) > 1 else results[0]


def on_new_data(batch: Batch, data: Any, *queries: Query) -> Batch:
    """The same members, all reading the rows of `data`, which need hold only what the queries take."""
    arguments = {name for query in queries for name in list(arguments_of(query.function))[query.takes_response :]}
    if any(query.takes_response for query in queries):
        arguments.add(batch.layout.model.response)
    layout = replace(batch.layout, binding=batch.layout.binding.on(data, arguments))
    return Batch(layout, batch.backend, np.zeros(len(batch), int), constants=batch.constants)


def in_data_order(binding: Binding, values: np.ndarray) -> np.ndarray:
    """(m, rows kept, ...) values of one data set as (m, all its rows, ...), with NaN in those that were left out."""
    dataset = binding.dataset
    if dataset.positions is None:
        return values
    whole = np.full((len(values), dataset.total_rows, *values.shape[2:]), np.nan)
    whole[:, np.asarray(dataset.positions)] = values
    return whole


def unknown_rows(batch: Batch, new: Binding, *, refuse: bool) -> np.ndarray:
    """(m or 1, n): the rows of new data with a level that a member's own rows lack."""
    binding, is_unknown = batch.layout.binding, np.zeros((1, new.dataset.length), bool)
    if binding.dataset.keys is None or not any(design.levels for design in binding.designs.values()):
        return is_unknown
    is_unknown = np.repeat(is_unknown, len(batch), axis=0)
    with batch.backend.computing():
        chunks = [index for index in batch.chunks() if batch.lengths[index].any()]
    for index in chunks:
        for (design, factor), is_present in binding.inputs(batch.source[index], batch.is_ragged).present.items():
            codes = new.encoded(design).codes[factor]
            is_unknown[index] |= ~is_present[:, codes]
            if refuse and is_unknown.any():
                level = design.levels[factor][codes[is_unknown.any(axis=0).argmax()]]
                raise InputError(f"{factor} has the level {level!r}, which this fit's own rows lack.")
    return is_unknown
