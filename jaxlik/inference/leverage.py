"""Leverage, the step that leaves out a row or cluster, and what such steps add to −2 loglik.

For a row or cluster with information I and score u, solve I v = λ H v with vᵀHv = 1, where H is the total information.
Its leverage is the largest λ. With c = vᵀu and d = max(1 − λ, 0.05), leaving it out costs Σ c² (2/d + λ/d²), and 2 more
for each λ above 0.95, which is a parameter that rests on it alone.
"""

from itertools import combinations
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.derivatives import Terms, matmul
from jaxlik.engine.likelihood import Likelihood
from jaxlik.engine.linalg import Array, namespace

HIGH_LEVERAGE = 0.2  # above this, TIC charges too little
SOLE_SUPPORT = 0.95
_SWEEPS = 4  # the error is squared, or better, by each
_LOST = 1e-4  # a leverage this close to 1 is 1, to within the accuracy of the maximum


def leverage_and_charge(information: Array, scores: Array) -> tuple[Array, Array]:
    """From (k, q, q) informations and (k, q) scores, in coordinates where H is the identity."""
    xp = namespace(information)
    shares, axes = _eigen(information)
    loadings = _times(linalg.transpose(axes), scores)
    rest = xp.maximum(1 - shares, 1 - SOLE_SUPPORT)
    charges = loadings**2 * (2 / rest + shares / rest**2) + 2 * (shares > SOLE_SUPPORT)
    return shares.max(axis=1), charges.sum(axis=1)


def _eigen(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues, and the eigenvectors as columns. For tiny matrices, Jacobi's rotations act on all at once."""
    xp, order = namespace(matrix), range(matrix.shape[1])
    if len(order) > 3:
        return xp.linalg.eigh(xp.nan_to_num(matrix))
    entries = {(i, j): matrix[:, i, j] for i in order for j in order if i <= j}
    axes = {(i, j): xp.full(len(matrix), float(i == j)) for i in order for j in order}
    if len(order) == 3:
        sweep = lambda state: (state[0] + 1, *_sweep(state[1], state[2], 3))
        _, entries, axes = linalg.loop(lambda state: state[0] < _SWEEPS, sweep, (0, entries, axes))
    else:
        entries, axes = _sweep(entries, axes, len(order))
    vectors = xp.stack([xp.stack([axes[i, j] for j in order], axis=1) for i in order], axis=1)
    return xp.stack([entries[i, i] for i in order], axis=1), vectors


def _sweep(entries: dict, axes: dict, size: int) -> tuple[dict, dict]:
    """Rotate each entry above the diagonal to 0, in turn."""
    entries, axes, xp = dict(entries), dict(axes), namespace(entries[0, 0])
    for p, q in combinations(range(size), 2):
        gap, cross = (entries[q, q] - entries[p, p]) / 2, entries[p, q]
        tangent = cross / (gap + xp.where(gap < 0, -1.0, 1.0) * (xp.sqrt(gap * gap + cross * cross) + 1e-150))
        cosine = 1 / xp.sqrt(1 + tangent * tangent)
        entries[p, p], entries[q, q] = entries[p, p] - tangent * cross, entries[q, q] + tangent * cross
        entries[p, q] = xp.zeros_like(cross)
        turned = [(axes, (i, p), (i, q)) for i in range(size)]
        turned += [(entries, (min(i, p), max(i, p)), (min(i, q), max(i, q))) for i in range(size) if i not in (p, q)]
        for table, a, b in turned:
            table[a], table[b] = cosine * (table[a] - tangent * table[b]), cosine * (table[b] + tangent * table[a])
    return entries, axes


def _times(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[:, None, :]).sum(axis=2)


def deletion_step(information: Array, scores: Array) -> Array:
    """(1 − I)⁻¹u, where H is the identity. It is 0 along a direction that nothing else identifies."""
    xp = namespace(information)
    shares, axes = _eigen(information)
    is_lost = xp.abs(1 - shares) < _LOST
    return _times(axes, _times(linalg.transpose(axes), scores) * ~is_lost / xp.where(is_lost, 1.0, 1 - shares))


def sole_directions(information: Array) -> Array:
    """As columns, the directions that rest on this row or cluster alone. The other columns are 0."""
    shares, axes = _eigen(information)
    return axes * (shares > SOLE_SUPPORT)[:, None]


class _Local(NamedTuple):
    """One copy of each row of a tile, flat, in its few local values. L Lᵀ is H⁻¹ in those values."""

    information: Array  # Lᵀ I L
    scores: Array  # Lᵀ u
    gradient: Array  # u
    pull: Array  # I L

    @classmethod
    def of(cls, terms: Terms, covariance: Array) -> "_Local":
        spread = terms.local_covariance(covariance)
        size, weight = spread.shape[-1], 1.0 if terms.tile.weight is None else terms.tile.weight[..., None]
        root = linalg.cholesky(spread.reshape(-1, size, size) * (1 + 1e-12 * np.eye(size)) + 1e-200 * np.eye(size))
        information = (terms.local_information() * jnp.asarray(weight)[..., None]).reshape(-1, size, size)
        gradient, back = (terms.local_gradient() * weight).reshape(-1, size), linalg.transpose(root)
        pull = linalg.product(information, root)
        return cls(linalg.product(back, pull), _times(back, gradient), gradient, pull)


def of_rows(terms: Terms, covariance: Array) -> tuple[Array, Array]:
    """A kernel: the leverage and charge of one copy of each row, (m, T), given H⁻¹ in θ."""
    found = leverage_and_charge(*_Local.of(terms, covariance)[:2])
    leverage, charge = (jnp.where(terms.tile.count > 0, one.reshape(terms.shape), 0.0) for one in found)
    return leverage, charge


def counted_leverages(terms: Terms, covariance: Array) -> tuple[Array, Array]:
    """A kernel: each row's leverage and count."""
    return of_rows(terms, covariance)[0], jnp.broadcast_to(terms.tile.count, terms.shape)


def _summed_outer(terms: Terms, local: Array) -> Array:
    """(m, P²): the outer products in θ of each row's local derivatives, (m T, ..., q), added up."""
    count = terms.tile.count[..., None, None]
    vectors = terms.spread(local.reshape(*terms.shape, -1, local.shape[-1]))
    vectors = jnp.where(count > 0, vectors * jnp.sqrt(count), 0.0).reshape(len(vectors), -1, vectors.shape[-1])
    return matmul(linalg.transpose(vectors), vectors).reshape(len(vectors), -1)


def jackknife_totals(terms: Terms, covariance: Array) -> Array:
    """A kernel: Σ g gᵀ, where H⁻¹g is the Newton step that leaves out a row. Woodbury's identity gives g."""
    local = _Local.of(terms, covariance)
    return _summed_outer(terms, local.gradient + _times(local.pull, deletion_step(local.information, local.scores)))


def sole_totals(terms: Terms, covariance: Array) -> Array:
    """A kernel: the part of H that lies in directions that rest on one row."""
    local = _Local.of(terms, covariance)
    return _summed_outer(terms, linalg.transpose(linalg.product(local.pull, sole_directions(local.information))))


def row_totals(terms: Terms, covariance: Array) -> Array:
    """A kernel: the number of rows with high leverage, and the total charge, (m, 2)."""
    leverage, charge = of_rows(terms, covariance)
    return jnp.stack([(leverage > HIGH_LEVERAGE).sum(axis=1), (charge * terms.tile.count).sum(axis=1)], axis=1)


def cluster_bounds(terms: Terms, covariance: Array) -> Array:
    """A kernel whose sum over a cluster's rows is at least the cluster's leverage."""
    return jnp.maximum(of_rows(terms, covariance)[0], 0.0) * terms.tile.count


def leverage_bound(likelihood: Likelihood, peak: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """(m,): at least the largest leverage of any row, from `Sums.peak` and H⁻¹ in θ."""
    blocks = [np.abs(covariance[:, start:stop, start:stop]) for _, start, stop in likelihood.locals]
    reach = np.sqrt(np.stack([block.sum(axis=2).max(axis=1) for block in blocks], axis=1))
    return (peak * linalg.outer(reach, reach)).sum(axis=(1, 2))
