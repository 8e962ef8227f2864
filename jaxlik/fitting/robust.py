"""The default covariance: the sandwich, corrected for leverage, with the model's variance where no score sees.

For a linear predictor these are Bell and McCaffrey's (2002) HC2 and CR2, and their degrees of freedom. Everything here
runs on the host or within a program alike.
"""

from typing import NamedTuple

import numpy as np

from jaxlik.engine import entrywise, linalg
from jaxlik.engine.arrays import Array, namespace, updated, zeros
from jaxlik.engine.linalg import congruence, product, transpose
from jaxlik.engine.passes.derivatives import is_forward
from jaxlik.engine.passes.sums import symmetric
from jaxlik.fitting.maxima import Maxima
from jaxlik.inference import hats

_MOST_FOR_CLUSTERS = 2**22  # rows × P², up to which each cluster's information is formed
_MOST_FOR_PAIRS = 2**24  # rows × P², up to which degrees of freedom are exact
_MOST_FOR_ANY = 2**28  # rows × (local values)², up to which they allow for leverage at all


class _Groups(NamedTuple):
    """Coordinates in which the information within the groups is the identity."""

    to_theta: Array
    to_standard: Array  # takes a score in these coordinates to z, and by its transpose a contrast from z

    @classmethod
    def of(cls, maxima: Maxima) -> "_Groups":
        labels = maxima.problem.likelihood.coordinate_groups
        xp, both = namespace(maxima.phi), linalg.outer(maxima.is_moving, maxima.is_moving)
        information = xp.where(both & (labels == labels[:, None]), maxima.maximum.information, np.eye(len(labels)))
        root = linalg.inverse_root(information) * both
        to_standard = product(transpose(maxima.root), product(information, root))
        return cls(product(maxima.problem.members.basis, root), to_standard)

    @property
    def covariance(self) -> Array:
        return product(self.to_theta, transpose(self.to_theta))


def work(maxima: Maxima) -> int:
    """About how many numbers a member needs."""
    size = maxima.size
    return size**3 + 8 * size**2 + maxima.clusters * 4 * size * (size if _has_small_clusters(maxima) else 1) + 1


def _has_small_clusters(maxima: Maxima) -> bool:
    return max(maxima.problem.rows.capacity, maxima.clusters) * maxima.size**2 <= _MOST_FOR_CLUSTERS


def unseen(maxima: Maxima) -> Array:
    """(m, P, P): the projection, in z, on the directions in which the scores are all 0."""
    xp, identity = namespace(maxima.phi), np.eye(maxima.size)
    plain = xp.nan_to_num(maxima.default_meat[0])
    least = 1e-9 + 1e-7 * linalg.diagonal(plain).sum(axis=1) / maxima.size + 1e-3 * (maxima.limits > 0)
    plain = plain + identity * (~maxima.is_moving * (1 + 2 * least[:, None]))[:, None]
    has_any = ~(linalg.diagonal(linalg.cholesky(plain - least[:, None, None] * identity)) > 0).all(axis=1)

    def projection(_: Array, __: Array, plain: Array, least: Array) -> Array:
        values, axes = linalg.eigh(plain)
        return product(axes * (values < least[:, None])[:, None], transpose(axes))

    return updated(has_any, projection, zeros(plain, maxima.size, maxima.size), plain, least)


def meat(maxima: Maxima) -> Array:
    """(m, P, P) in z."""
    if maxima.lags is not None:
        found = maxima.default_meat[0]
    elif maxima.clusters:
        found = _of_clusters(maxima, _Groups.of(maxima))
    else:
        totals = maxima.problem.total(hats.meat, maxima.phi, _Groups.of(maxima).covariance)
        found = maxima.centred(congruence(transpose(maxima.root_theta), symmetric(maxima.problem.likelihood, totals)))
    blind = unseen(maxima)
    if namespace(blind) is np and not blind.any():
        return found
    # A penalty's part of the information does not vary with the data.
    held = 0 * found if maxima.problem.penalty is None else maxima.problem.penalty_at(maxima.phi)[2]
    return found + blind - congruence(blind, found + congruence(transpose(maxima.root), held))


def errors(maxima: Maxima) -> Array:
    """(m, P): of the reported coordinates."""
    xp = namespace(maxima.phi)
    return xp.sqrt(xp.maximum((product(maxima.spread, meat(maxima)) * maxima.spread).sum(axis=2), 0.0))


def _cluster_hats(maxima: Maxima, groups: _Groups) -> tuple[Array, Array]:
    """The eigenvalues, (m, G, P), and eigenvectors of each cluster's share of the information within the groups."""
    labels, size = maxima.problem.likelihood.coordinate_groups, maxima.size
    root = groups.to_theta[:, None]
    shares = transpose(root) @ (maxima.information_by_cluster() * (labels == labels[:, None])) @ root
    values, axes = map(entrywise.stacked, entrywise.eigen(entrywise.unstacked(shares.reshape(-1, size, size))))
    return namespace(values).clip(values, 0.0, 1.0).reshape(shares.shape[:3]), axes.reshape(shares.shape)


def _of_clusters(maxima: Maxima, groups: _Groups) -> Array:
    xp, identity = namespace(maxima.phi), np.eye(maxima.size)
    # The inverse of `to_standard`, with the coordinates that do not move left at 0.
    back = product(transpose(groups.to_theta), _to_theta_scores(maxima))
    scores = maxima.scores(by_cluster=True)[0] @ transpose(back)
    if _has_small_clusters(maxima):
        values, axes = _cluster_hats(maxima, groups)
        factors, shares = hats.correction(values)
        scores = (axes * (factors * (axes * scores[..., None]).sum(axis=2))[:, :, None]).sum(axis=3)
        extra = (axes * shares[:, :, None] @ transpose(axes)).sum(axis=1)
    else:
        # (1 − S)^−½ u to first order about u's own Rayleigh quotient in each group, from one more pass.
        pulled = maxima.problem.collect(hats.pulled, maxima.phi, scores @ transpose(groups.to_theta), by_cluster=True)
        labels, pulled = maxima.problem.likelihood.coordinate_groups, pulled @ groups.to_theta
        squares, products = ((one * scores) @ (1.0 * (labels == labels[:, None])) for one in (scores, pulled))
        share = products / xp.where(squares > 0, squares, 1.0)
        factor, extra = hats.correction(share)[0], 0 * identity
        scores = factor * scores + xp.minimum(factor**3 / 2, 2.0) * (pulled - share * scores)
    return congruence(groups.to_standard, transpose(scores) @ scores + extra)


def _to_theta_scores(maxima: Maxima) -> Array:
    """From a score in z to one in θ."""
    both = linalg.outer(maxima.is_moving, maxima.is_moving)
    information = namespace(maxima.phi).where(both, maxima.maximum.information, 0.0)
    return product(maxima.problem.members.basis, product(information, maxima.root))


def degrees(maxima: Maxima, slopes: Array) -> Array:
    """(m, c): the degrees of freedom of the variances of c sets of r values, with (m, c, r, P) derivatives in z.

    Several values are to be orthonormal in z. Their covariance is then matched to a Wishart's, conservatively.
    """
    xp, (members, count, _, size) = namespace(slopes), slopes.shape
    if maxima.lags is not None:
        return xp.full((members, count), np.inf)
    problem, likelihood, groups = maxima.problem, maxima.problem.likelihood, _Groups.of(maxima)
    slopes, rows = xp.nan_to_num(slopes), problem.rows.capacity
    rank = slopes.any(axis=3).sum(axis=2)
    contrasts = (slopes.reshape(members, -1, size) @ transpose(maxima.root_theta)).reshape(slopes.shape)
    most = maxima.default_meat[1] - 1 if maxima.clusters else maxima.sizes - maxima.is_moving.sum(axis=1) + 1
    if rows * (len(likelihood.locals) if likelihood.rowwise else size) ** 2 > _MOST_FOR_ANY and size > 6:
        total, spread = xp.ones((members, count)), xp.zeros((members, count))
    elif maxima.clusters and _has_small_clusters(maxima):
        total, spread = _cluster_moments(maxima, groups, slopes)
    elif maxima.clusters:
        shares = problem.collect(hats.shares_by_row, maxima.phi, contrasts, by_cluster=True)
        total = shares.sum(axis=1)
        spread = (shares**2 / xp.maximum(1 - shares / total[:, None], 0.5)).sum(axis=1)
    else:
        is_exact = is_forward(likelihood) and rows * size**2 <= _MOST_FOR_PAIRS
        kernel = hats.moments if is_exact else hats.bounded_moments
        found = problem.total(kernel, maxima.phi, groups.covariance, contrasts).reshape(members, count, -1)
        total, spread = found[..., 0], found[..., 1]
        if is_exact:
            matrices = symmetric(likelihood, found[..., 2:].reshape(members * count, -1))
            root = xp.repeat(transpose(groups.to_theta), count, axis=0)
            spread = spread + (congruence(root, matrices) ** 2).sum(axis=(1, 2)).reshape(members, count)
    found = (rank + 1) / (2 * xp.maximum(rank, 1)) * total**2 / xp.maximum(spread, 1e-300)
    return xp.where(rank > 0, xp.maximum(xp.fmin(found, most[:, None]), 1.0), np.nan)


def _cluster_moments(maxima: Maxima, groups: _Groups, slopes: Array) -> tuple[Array, Array]:
    xp, (members, count, rank, size) = namespace(slopes), slopes.shape
    values, axes = _cluster_hats(maxima, groups)
    contrasts = slopes.reshape(members, -1, size) @ groups.to_standard
    loadings = (contrasts[:, None] @ axes).reshape(members, -1, count, rank, size)
    values = values[:, :, None, None]
    seen = loadings * (values < 1 - hats.LEAST_REST)
    pulls = (seen * values * hats.correction(values)[0]).reshape(members, -1, count * rank, size) @ transpose(axes)
    pulls = pulls.reshape(loadings.shape)
    across = xp.moveaxis(pulls, 2, 1).reshape(members, count, -1, size)
    pairs = ((transpose(across) @ across) ** 2).sum(axis=(2, 3)) - ((pulls @ transpose(pulls)) ** 2).sum(axis=(1, 3, 4))
    return (loadings**2 * values).sum(axis=(1, 3, 4)), ((seen**2 * values).sum(axis=(3, 4)) ** 2).sum(axis=1) + pairs


def own_degrees(maxima: Maxima) -> Array:
    """(m, P): of the reported coordinates."""
    spread = maxima.spread / namespace(maxima.phi).sqrt((maxima.spread**2).sum(axis=2, keepdims=True))
    return degrees(maxima, spread[:, :, None])


def flattening(maxima: Maxima, slopes: Array) -> Array:
    """(m, c): κ, such that a likelihood ratio is about log(1 + κ W) / κ where Wald's statistic is W.

    A free scale or shape absorbs part of the misfit under a restriction, as a normal model's does with κ = 1 / n. That
    already allows for its uncertainty, which degrees of freedom must not do again.
    """
    likelihood = maxima.problem.likelihood
    is_scale = maxima.is_moving & likelihood.saturates & (np.arange(maxima.size) >= likelihood.slices[0].stop)
    axes = np.nan_to_num(maxima.root / np.sqrt((maxima.root**2).sum(axis=2, keepdims=True))) * is_scale[:, :, None]
    slopes = np.nan_to_num(slopes / np.sqrt((slopes**2).sum(axis=3, keepdims=True)))
    own = ((slopes @ transpose(axes)[:, None]) ** 2).max(axis=(2, 3))
    return (1 - own) * (is_scale.any(axis=1) / maxima.sizes)[:, None]
