"""Leverage, and what one-step leave-one-out adds to −2 loglik.

For a row or cluster with information I and score u, solve I v = λ H v with vᵀHv = 1, where H is the total information.
Its leverage is the largest λ. With c = vᵀu and d = max(1 − λ, 0.05), leaving it out costs Σ c² (2/d + λ/d²), and 2 more
for each λ above 0.95, which is a parameter that rests on it alone.
"""

import jax.numpy as jnp
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.derivatives import Terms
from jaxlik.engine.likelihood import Likelihood
from jaxlik.engine.linalg import Array, namespace

HIGH_LEVERAGE = 0.2  # above this, TIC charges too little
SOLE_SUPPORT = 0.95


def leverage_and_charge(information: Array, scores: Array) -> tuple[Array, Array]:
    """From (k, q, q) informations and (k, q) scores, in coordinates where H is the identity."""
    xp = namespace(information)
    shares, loadings = _eigen(information, scores)
    rest = xp.maximum(1 - shares, 1 - SOLE_SUPPORT)
    charges = loadings**2 * (2 / rest + shares / rest**2) + 2 * (shares > SOLE_SUPPORT)
    return shares.max(axis=1), charges.sum(axis=1)


def _eigen(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """The eigenvalues, and the vector in the basis of the eigenvectors."""
    xp = namespace(matrix)
    if matrix.shape[1] == 1:
        return matrix[:, 0], vector
    if matrix.shape[1] > 2:
        values, axes = xp.linalg.eigh(xp.nan_to_num(matrix))
        return values, linalg.apply(linalg.transpose(axes), vector)
    mean, gap, cross = (matrix[:, 0, 0] + matrix[:, 1, 1]) / 2, (matrix[:, 0, 0] - matrix[:, 1, 1]) / 2, matrix[:, 0, 1]
    radius, angle = xp.hypot(gap, cross), xp.arctan2(cross, gap) / 2
    cosine, sine, (first, second) = xp.cos(angle), xp.sin(angle), vector.T
    turned = [cosine * first + sine * second, cosine * second - sine * first]
    return xp.stack([mean + radius, mean - radius], axis=1), xp.stack(turned, axis=1)


def of_rows(terms: Terms, covariance: Array) -> tuple[Array, Array]:
    """A kernel: the leverage and charge of one copy of each row, (m, T), given H⁻¹ in θ."""
    # The eigenproblem has only as many dimensions as the row has local values.
    spread = terms.local_covariance(covariance)
    size, weight = spread.shape[-1], 1.0 if terms.tile.weight is None else terms.tile.weight[..., None]
    root = linalg.cholesky(spread.reshape(-1, size, size) * (1 + 1e-12 * np.eye(size)) + 1e-200 * np.eye(size))
    information = (terms.local_information() * jnp.asarray(weight)[..., None]).reshape(-1, size, size)
    scores = (terms.local_gradient() * weight).reshape(-1, size, 1)
    back = linalg.transpose(root)
    found = leverage_and_charge(linalg.congruence(back, information), linalg.product(back, scores)[:, :, 0])
    leverage, charge = (jnp.where(terms.tile.count > 0, one.reshape(terms.shape), 0.0) for one in found)
    return leverage, charge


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
