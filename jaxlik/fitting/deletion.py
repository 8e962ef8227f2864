"""Refits without each row or cluster of high leverage, where one Newton step fails."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import Array, take
from jaxlik.engine.passes.derivatives import Terms
from jaxlik.engine.solve.driver import Status
from jaxlik.fitting.batch import Batch, Effort, Redrawn
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.search import order_of
from jaxlik.inference import leverage

_MOST_WORK = 2**36  # rows × P², over one member's refits


class Deletions(NamedTuple):
    """Some units, and the fit without one copy of each."""

    owner: np.ndarray
    unit: np.ndarray
    phi: np.ndarray  # NaN where it has no maximum
    is_interior: np.ndarray
    value: np.ndarray  # the unit's log-likelihood there


def _cluster_codes(terms: Terms) -> tuple[Array, Array]:
    assert terms.tile.cluster is not None
    return jnp.broadcast_to(terms.tile.cluster, terms.shape), jnp.broadcast_to(terms.tile.count, terms.shape)


def deletions(maxima: Maxima, shares: np.ndarray, count: np.ndarray, solve: Callable[..., Any]) -> Deletions:
    """For the units whose leverage, of (m, units) `shares`, is high. The maxima are on the host."""
    batch, longest = maxima.batch, maxima.longest
    # Without a unit that holds all of some information there is no maximum, nor is there one beside a limit.
    is_due = (shares > leverage.HIGH_LEVERAGE) & (np.abs(shares - 1) > leverage.LOST) & (maxima.limits == 0)[:, None]
    most = 0 if maxima.problem.rows.is_streamed else _MOST_WORK // (longest * maxima.size**2)
    if is_due.sum(axis=1).max() > most:
        is_due &= np.argsort(np.argsort(-shares * is_due, axis=1), axis=1) < most
    owner, unit = np.nonzero(is_due)
    found = Deletions(owner, unit, np.empty((len(owner), maxima.size)), owner < 0, np.empty(len(owner)))
    codes = maxima.problem.collect(_cluster_codes, maxima.phi)[0] if maxima.clusters and len(owner) else None
    start, own = np.where(maxima.maximum.at_edge, 0.0, maxima.beta), maxima.problem.rows.tiling
    batch = replace(batch, start=start, effort=Effort(), pinned=None)
    step = max(batch.backend.chunk_elements // (4 * longest), 1)
    for index in np.split(np.arange(len(owner)), range(step, len(owner), step)) if len(owner) else ():
        members, units = owner[index], unit[index]
        copies: Batch = batch.take(members)
        length = int(copies.lengths.max())
        if codes is None:
            factors = 1 - (np.arange(length) == units[:, None]) / count[members, units, None]
        else:
            factors = 1.0 * (codes[members, :length] != units[:, None])
        # A tile of the fit's own shape needs no compiling.
        pinned = own if own.members == 1 and len(index) <= 48 and not copies.is_ragged else None
        outcome = solve(replace(copies, redrawn=Redrawn(factors), pinned=pinned), keep=False).outcome
        phi, problem = take(maxima.coordinates, members).phi(np.nan_to_num(outcome.beta)), maxima.problem.take(members)
        whole = problem.sums(phi, order_of(batch)).value + (problem.penalty_at(phi)[0] if problem.penalty else 0.0)
        found.phi[index] = np.where((outcome.status <= Status.BOUNDARY)[:, None], phi, np.nan)
        found.is_interior[index] = outcome.status == Status.CONVERGED
        found.value[index] = np.where(outcome.status <= Status.BOUNDARY, whole - outcome.loglik, np.nan)
    return found


def beyond_one_step(maxima: Maxima, solve: Callable[..., Any]) -> np.ndarray:
    """(m,): what refits without the units of high leverage add to the one-step leave-one-out loss."""

    def of_piece(piece: Maxima) -> np.ndarray:
        shares, charge, value, count = piece.unit_charges()
        found = deletions(piece, shares, count, solve)
        where = found.owner, found.unit
        change = np.where(np.isfinite(found.value), 2 * (value[where] - found.value) - charge[where], 0.0)
        return np.bincount(found.owner, change * count[where], len(piece)).astype(float)

    return maxima.by_pieces(6 * maxima.longest + 4 * maxima.clusters * maxima.size**2, of_piece)
