"""Kernels for the sandwich that is corrected for leverage, and for its degrees of freedom.

Each group of local values (`Likelihood.groups`) is treated as a regression of its own, weighted by its part of the
rows' information. V is the inverse of the information within the groups, and a row's hat value in a group is the trace
of V times its information there. Arrays by group are (groups, m, T).
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import Array, namespace
from jaxlik.engine.passes.derivatives import Terms, is_forward, matmul
from jaxlik.engine.passes.sums import contracted, quadratic
from jaxlik.engine.special.vectorised import together

LEAST_REST = 0.02  # with less than this left of 1 − h, a residual is no guide, and the model's variance takes over


def correction(hat: Array) -> tuple[Array, Array]:
    """The factor on a score, and the share of the unit's information that is added to its square."""
    xp = namespace(hat)
    rest = xp.clip(1 - hat, 0.0, 1.0)
    return 1 / xp.sqrt(xp.maximum(rest, LEAST_REST)), xp.maximum(1 - rest / LEAST_REST, 0.0)


def _membership(terms: Terms) -> np.ndarray:
    """(groups, q)"""
    likelihood = terms.likelihood
    labels = np.array(likelihood.groups) if likelihood.rowwise else likelihood.coordinate_groups
    return (labels == np.arange(labels.max() + 1)[:, None]) * 1.0


def _counted(terms: Terms, values: Array) -> Array:
    return jnp.where(terms.tile.count > 0, values, 0.0)


def _within(terms: Terms) -> dict[tuple[int, int], Array]:
    """A forward pass's information, times the sampling weight, between local values of one group."""
    groups, weight = terms.likelihood.groups, 1.0 if terms.tile.weight is None else terms.tile.weight
    return {(a, b): one * weight for (a, b), one in terms.forward[2].items() if groups[a] == groups[b]}


def _stacked_within(terms: Terms) -> Array:
    """The same for any pass, (m, T, q, q)."""
    members, weight = _membership(terms), 1.0 if terms.tile.weight is None else terms.tile.weight[..., None, None]
    return terms.local_information() * (members.T @ members) * weight


def _by_group(terms: Terms, products: dict[tuple[int, int], Array]) -> list[Array]:
    groups = terms.likelihood.groups
    totals: dict[int, Array] = {}
    for (a, b), one in products.items():
        totals[groups[a]] = totals.get(groups[a], 0.0) + one * (1 + (a != b))
    return [totals[group] for group in sorted(totals)]


def _hats(terms: Terms, covariance: Array) -> list[Array] | Array:
    if not is_forward(terms.likelihood):
        products = (_stacked_within(terms) * terms.local_covariance(covariance)).sum(axis=-1)
        return jnp.einsum("gq,mtq->gmt", _membership(terms), products)
    return _by_group(terms, {pair: one * quadratic(terms, *pair, covariance) for pair, one in _within(terms).items()})


def meat(terms: Terms, covariance: Array) -> Array:
    """A kernel: the corrected meat in θ, packed as the information is."""
    tile, groups, hats = terms.tile, terms.likelihood.groups, _hats(terms, covariance)
    weight = 1.0 if tile.weight is None else tile.weight
    if is_forward(terms.likelihood):
        (factors, shares), within = zip(*map(correction, hats)), _within(terms)
        scores = [one * weight * factors[group] for one, group in zip(terms.forward[1], groups)]
        entries = {(a, b): scores[a] * scores[b] for a, b in terms.forward[2]}
        entries |= {pair: entries[pair] + shares[groups[pair[0]]] * one for pair, one in within.items()}
        return contracted(terms, entries)
    factors, shares = correction(jnp.einsum("gq,gmt->mtq", _membership(terms), hats))
    is_counted, root = tile.count[..., None] > 0, jnp.sqrt(tile.count)[..., None]
    scores = terms.spread(jnp.where(is_counted, terms.local_gradient() * factors * root, 0.0))
    scores = scores * (1.0 if tile.weight is None else tile.weight[..., None])
    # What such a row adds is found among the directions that no score sees.
    return matmul(jnp.swapaxes(scores, 1, 2), scores).reshape(len(scores), -1)


def _shares(terms: Terms, contrasts: Array) -> Array:
    """By group, each row's part of the model's variance of some (m, r, P) directions in θ, added up."""
    likelihood = terms.likelihood

    def of_one(direction: Array) -> Array:
        if is_forward(likelihood):
            a = [terms.predictor(one.design, direction[:, one.start : one.stop]) for one in likelihood.locals]
            return jnp.stack(_by_group(terms, {(i, j): one * a[i] * a[j] for (i, j), one in _within(terms).items()}))
        a = terms.local_change(direction)
        products = (_stacked_within(terms) * a[:, :, None]).sum(axis=-1) * a
        return jnp.einsum("gq,mtq->gmt", _membership(terms), products)

    total = jax.vmap(of_one, 1)(contrasts).sum(axis=0) * (1.0 if terms.tile.weight is None else terms.tile.weight)
    return _counted(terms, jnp.maximum(total, 0.0))


def shares_by_row(terms: Terms, contrasts: Array) -> Array:
    """A kernel: (m, T, c), for (m, c, r, P) contrasts."""
    shares = jax.lax.map(lambda one: _shares(terms, one).sum(axis=0), jnp.swapaxes(contrasts, 0, 1))
    return jnp.moveaxis(shares * terms.tile.count, 0, -1)


def _moments(terms: Terms, covariance: Array, contrasts: Array, is_exact: bool) -> Array:
    hats, count = _counted(terms, jnp.clip(jnp.asarray(_hats(terms, covariance)), 0.0, 1.0)), terms.tile.count
    is_seen, groups = hats < 1 - LEAST_REST, terms.likelihood.groups

    def of_one(contrast: Array) -> Array:
        shares = _shares(terms, contrast)
        seen = jnp.where(is_seen, shares, 0.0)
        raised = seen / jnp.maximum(1 - hats, LEAST_REST if is_exact else 0.5)
        # Bell and McCaffrey's sum over pairs of rows. Those of two rows come from a matrix, or else from a bound.
        own = seen.sum(axis=0) ** 2 + (-((raised * hats) ** 2) if is_exact else seen * raised * hats).sum(axis=0)
        parts = [(one * count).sum(axis=1, keepdims=True) for one in together([shares.sum(axis=0), own])]
        if is_exact:
            entries = {pair: raised[groups[pair[0]]] * one for pair, one in _within(terms).items()}
            parts.append(contracted(terms, dict.fromkeys(terms.forward[2], 0 * own) | entries))
        return jnp.concatenate(parts, axis=1)

    return jnp.swapaxes(jax.lax.map(of_one, jnp.swapaxes(contrasts, 0, 1)), 0, 1).reshape(len(terms.theta), -1)


def moments(terms: Terms, covariance: Array, contrasts: Array) -> Array:
    """A kernel for a forward pass. For each contrast: its variance, a term of the variance of that variance's estimate,
    and a packed matrix in θ whose squared norm is the other term."""
    return _moments(terms, covariance, contrasts, True)


def bounded_moments(terms: Terms, covariance: Array, contrasts: Array) -> Array:
    """The same for any pass, and at less cost, with no matrix."""
    return _moments(terms, covariance, contrasts, False)


def pulled(terms: Terms, directions: Array) -> Array:
    """A kernel: (m, T, P), each row's information within groups times its cluster's direction in θ, of (m, G, P)."""
    own = jnp.take_along_axis(directions, terms.tile.cluster[..., None], axis=1, mode="clip")  # type: ignore[index]
    own = jnp.broadcast_to(own, (*terms.shape, own.shape[-1]))
    local = jax.linear_transpose(terms.spread, terms.local_gradient())(own)[0]
    return terms.spread((_stacked_within(terms) * local[:, :, None]).sum(axis=-1)) * terms.tile.count[..., None]
