"""A density without a `support` is taken to be continuous wherever its tails are used. Counts are refused there."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import Array
from jaxlik.engine.passes.derivatives import Terms
from jaxlik.engine.solve.driver import Status
from jaxlik.errors import InputError
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.evaluate import asking
from jaxlik.fitting.objective import TiledData
from jaxlik.fitting.outcome import Outcome
from jaxlik.fitting.tracing import Query
from jaxlik.model.density import Density, arguments_of, call
from jaxlik.model.wrappers.part import REQUIRED, Values
from jaxlik.model.wrappers.wrapper import Named

_STEP = 1 / 64


def _undeclared(density: Density, values: Values, reads_tails: bool) -> Iterator[tuple[Density, Values]]:
    """The densities within this one that have no support, and whose tails are read; with their values."""
    if (wrapper := getattr(density.logpdf, "wrapper", None)) is not None:
        for part in wrapper.parts:
            yield from _undeclared(part.density, part.own(values), reads_tails or wrapper.reads_tails)
    elif reads_tails and density.support is None and density.rowwise and (density.logcdf or density.logsf):
        yield density, values


def _vote(density: Density, y: Array, values: Values) -> Array:
    """1 if the density at y is the step in its distribution function, −1 if it is the slope, and 0 if neither shows."""
    tail = lambda x: jnp.exp(call(density.logcdf or density.logsf, values, x))  # type: ignore[arg-type]
    height = jnp.exp(call(density.logpdf, values, y))
    as_step = abs(abs(tail(y) - tail(y - 1)) / height - 1)
    as_slope = abs(abs(tail(y + _STEP) - tail(y - _STEP)) / (2 * _STEP * height) - 1)
    is_step = (y == jnp.floor(y)) & (as_step < 1e-5) & (as_slope > 10 * as_step + 1e-7)
    return jnp.where(is_step, 1.0, -1.0 * (as_slope < as_step)) * (height > 1e-9)


@lru_cache(maxsize=256)
def _votes(density: Density, reads_tails: bool) -> Query | None:
    if not any(_undeclared(density, {}, reads_tails)):
        return None
    votes = lambda y, values: jnp.stack([_vote(one, y, own) for one, own in _undeclared(density, values, reads_tails)])
    arguments = dict.fromkeys(list(arguments_of(density.logpdf))[1:], REQUIRED)
    return Query(Named(votes, "y", arguments, "tails", density.functions))


def _totals(terms: Terms) -> Array:
    return jnp.where(terms.tile.count[..., None] > 0, terms.value(), 0.0).sum(axis=1)


def require_declared_counts(batch: Batch, outcome: Outcome, *, reads_tails: bool) -> None:
    """With `reads_tails`, the caller is about to; otherwise only censoring and truncation count."""
    binding, member = batch.layout.binding, outcome.status.argmin(keepdims=True)
    model, query = binding.model, _votes(binding.model.density, reads_tails)
    if query is None or binding.row_types[model.response][0] or outcome.status[member] == Status.INVALID:
        return
    known = (binding.sample or binding).shared.get(binding.columns[model.response])
    if known is not None and (np.asarray(known.arrays[0][:100]) % 1 > 0).any():
        return
    one = replace(asking(batch.take(member), query, ()), pinned=None)
    with one.backend.computing():
        problem = TiledData.of(one, whitens=False).problem(one)
        problem, beta = replace(problem, rows=problem.rows.first()), np.nan_to_num(outcome.beta[member])
        # A fit that misreads counts may run off to where nothing shows.
        votes = problem.total(_totals, beta) + problem.total(_totals, 0 * beta)
    if (votes > 0).any():
        raise InputError(
            f"{model.name} gives the probabilities of whole numbers, but declares no support, so its tails would be "
            "read as those of a continuous response. Build it on jl.Density(logpdf, support='counts', ...)."
        )
