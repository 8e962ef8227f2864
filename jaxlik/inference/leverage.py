"""Leverage, the step that leaves out a row or cluster, and what such steps add to −2 loglik.

For a row or cluster with information I and score u, solve I v = λ H v with vᵀHv = 1, where H is the total information.
Its leverage is the largest λ. With c = vᵀu and d = max(1 − λ, 0.05), leaving it out costs Σ c² (2/d + λ/d²), and 2 more
for each λ above 0.95, which is a parameter that rests on it alone.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlik.engine import entrywise, linalg
from jaxlik.engine.arrays import Array, namespace
from jaxlik.engine.entrywise import Matrix
from jaxlik.engine.linalg import transpose
from jaxlik.engine.passes.derivatives import Terms, matmul
from jaxlik.engine.passes.likelihood import Likelihood
from jaxlik.engine.special.vectorised import together

HIGH_LEVERAGE = 0.2  # above this, TIC charges too little
SOLE_SUPPORT = 0.95
LOST = 1e-4  # a leverage this close to 1 is 1, to within the accuracy of the maximum


class Units(NamedTuple):
    """Rows or clusters, in coordinates where H is the identity."""

    shares: Matrix  # the column of λ
    axes: Matrix  # each v as a column
    scores: Matrix  # the column u

    @classmethod
    def of(cls, information: np.ndarray, scores: np.ndarray | None = None) -> "Units":
        """From (k, q, q) informations and (k, q) scores."""
        return cls(
            *entrywise.eigen(entrywise.unstacked(information)),
            None if scores is None else entrywise.unstacked(scores[..., None]),
        )

    def leverage_and_charge(self) -> tuple[Array, Array]:
        def charge(share: Array, loading: Array) -> Array:
            rest = namespace(share).maximum(1 - share, 1 - SOLE_SUPPORT)
            return (loading / rest) ** 2 * (2 * rest + share) + 2 * (share > SOLE_SUPPORT)

        charges = entrywise.each(charge, self.shares, transpose(self.axes) @ self.scores)
        return entrywise.largest(self.shares), charges.sum(axis=(-2, -1))

    def deletion_step(self) -> Matrix:
        """(1 − I)⁻¹u. It is 0 along a direction that nothing else identifies."""

        def step(share: Array, loading: Array) -> Array:
            is_lost = abs(1 - share) < LOST
            return loading * ~is_lost / namespace(share).where(is_lost, 1.0, 1 - share)

        return self.axes @ entrywise.each(step, self.shares, transpose(self.axes) @ self.scores)


class _Local(NamedTuple):
    """One copy of each row of a tile, in its few local values. L Lᵀ is H⁻¹ in those values."""

    units: Units  # with Lᵀ I L and Lᵀ u
    gradient: Matrix  # u
    pull: Matrix  # I L

    @classmethod
    def of(cls, terms: Terms, covariance: Array) -> "_Local":
        weight = 1.0 if terms.tile.weight is None else terms.tile.weight[..., None, None]
        root = entrywise.cholesky(entrywise.unstacked(terms.local_covariance(covariance)))
        gradient = entrywise.unstacked(terms.local_gradient()[..., None] * weight)
        pull = entrywise.unstacked(terms.local_information() * weight) @ root
        return cls(Units(*entrywise.eigen(transpose(root) @ pull), transpose(root) @ gradient), gradient, pull)

    def deletion_score(self) -> Matrix:
        return self.gradient + self.pull @ self.units.deletion_step()


def of_rows(terms: Terms, covariance: Array) -> tuple[Array, Array]:
    """A kernel: the leverage and charge of one copy of each row, (m, T), given H⁻¹ in θ."""
    found = _Local.of(terms, covariance).units.leverage_and_charge()
    leverage, charge = together([jnp.where(terms.tile.count > 0, one, 0.0) for one in found])
    return leverage, charge


def row_charges(terms: Terms, covariance: Array) -> tuple[Array, ...]:
    """A kernel: for one copy of each row, its leverage, its charge and its log-likelihood; and the count."""
    units, weight = _Local.of(terms, covariance).units, 1.0 if terms.tile.weight is None else terms.tile.weight
    found = *units.leverage_and_charge(), terms.plain_value() * weight, terms.tile.count
    return tuple(jnp.broadcast_to(one, terms.shape) for one in found)


def counted_leverages(terms: Terms, covariance: Array) -> tuple[Array, Array]:
    """A kernel: each row's leverage and count."""
    return of_rows(terms, covariance)[0], jnp.broadcast_to(terms.tile.count, terms.shape)


def _summed_outer(terms: Terms, local: Matrix) -> Array:
    """(m, P²): the outer products in θ of the columns of each row's local derivatives, added up."""
    count = terms.tile.count[..., None, None]
    vectors = terms.spread(entrywise.stacked(transpose(local)))
    vectors = jnp.where(count > 0, vectors * jnp.sqrt(count), 0.0).reshape(len(vectors), -1, vectors.shape[-1])
    return matmul(transpose(vectors), vectors).reshape(len(vectors), -1)


def jackknife_totals(terms: Terms, covariance: Array) -> Array:
    """A kernel: Σ g gᵀ, where H⁻¹g is the Newton step that leaves out a row. Woodbury's identity gives g."""
    return _summed_outer(terms, _Local.of(terms, covariance).deletion_score())


def deletion_scores(terms: Terms, covariance: Array) -> Array:
    """A kernel: each row's g, (m, T, P)."""
    return terms.spread(entrywise.stacked(_Local.of(terms, covariance).deletion_score())[..., 0])


def row_totals(terms: Terms, covariance: Array) -> Array:
    """A kernel: the number of rows with high leverage, and the total charge, (m, 2)."""
    leverage, charge = of_rows(terms, covariance)
    return jnp.stack(
        [jnp.where(leverage > HIGH_LEVERAGE, 1.0, 0.0).sum(axis=1), (charge * terms.tile.count).sum(axis=1)], axis=1
    )


def cluster_bounds(terms: Terms, covariance: Array) -> Array:
    """A kernel whose sum over a cluster's rows is at least the cluster's leverage."""
    return jnp.maximum(of_rows(terms, covariance)[0], 0.0) * terms.tile.count


def leverage_bound(likelihood: Likelihood, peak: Array, covariance: Array) -> Array:
    """(m,): at least the largest leverage of any row, from `Sums.peak` and H⁻¹ in θ."""
    blocks = [abs(covariance[:, start:stop, start:stop]) for _, start, stop in likelihood.locals]
    reach = namespace(peak).stack([block.sum(axis=2).max(axis=1) for block in blocks], axis=1) ** 0.5
    return (peak * linalg.outer(reach, reach)).sum(axis=(1, 2))
