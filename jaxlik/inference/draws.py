"""Random numbers that depend only on a stream's number and a position in it.

A replicate's draws are then the same whichever others it is computed with.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import Array, namespace, owners

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SPARSE = 100  # with more copies than this for each row, drawing the copies one by one costs more than binomials


def mixed(bits: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014), a bijection of uint64 arrays."""
    bits = bits + _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def streams(seed: int, *labels: np.ndarray) -> np.ndarray:
    """One stream for each combination of whole-number labels."""
    state = np.array([seed % 2**64], np.uint64)
    for label in labels:
        state = mixed(state) ^ label.astype(np.uint64)
    return mixed(state)


def bits(stream: Array, length: int) -> Array:
    """(m, length) int64, 0 or above."""
    positions = namespace(stream).arange(length, dtype=np.uint64)
    return (mixed(stream[:, None] + positions * _GOLDEN) >> np.uint64(11)).view(np.int64)


def uniform(stream: np.ndarray, length: int) -> np.ndarray:
    """(m, length), strictly between 0 and 1."""
    return (bits(stream, length) | 1) * 2.0**-53


def resampled(stream: Array, copies: Array) -> Array:
    """(m, n): how often each unit is drawn, with replacement, from a pool that has `copies`, (m or 1, n), of each.

    Within a program, there must be at most one copy of each.
    """
    if namespace(stream) is jnp:
        ends, units = jnp.cumsum(copies > 0, axis=1), copies.shape[1]
        picks = (uniform(stream, units) * ends[:, -1:]).astype(int)
        picks = owners(ends[0], picks) if len(ends) == 1 else jax.vmap(owners)(ends, picks)
        where = jnp.arange(len(stream))[:, None], jnp.where(jnp.arange(units) < ends[:, -1:], picks, units)
        return jnp.zeros(picks.shape, np.int32).at[where].add(1).astype(float)  # whole numbers add up in any order
    is_sparse = copies.sum(axis=1) > _SPARSE * (copies > 0).sum(axis=1)
    if not is_sparse.any() or is_sparse.all():
        return (_by_binomials if is_sparse.any() else _one_by_one)(stream, copies)
    drawn = np.empty(copies.shape)
    for where in (is_sparse, ~is_sparse):
        drawn[where] = resampled(stream[where], copies[where])
    return drawn


def _one_by_one(stream: np.ndarray, copies: np.ndarray) -> np.ndarray:
    (pools, units), whole = copies.shape, np.rint(copies).astype(np.int64)
    totals = whole.sum(axis=1, keepdims=True)
    longest, drawn = int(totals.max()), np.empty((len(stream), units))
    step = max(2**16 // max(longest, 1), 1)  # what a cache holds
    shared = np.repeat(np.arange(units), whole[0]) if pools == 1 and (whole != 1).any() else None
    for start in range(0, len(stream), step):
        part = slice(start, start + step)
        total = totals if pools == 1 else totals[part]
        picks = (uniform(stream[part], longest) * total).astype(np.int64)
        if pools == 1:
            picks = (picks if shared is None else shared[picks]) + units * np.arange(len(picks))[:, None]
        else:
            pool = np.repeat(np.arange(whole[part].size), whole[part].ravel())
            picks = pool[(picks + np.cumsum(total)[:, None] - total)[np.arange(longest) < total]]
        drawn[part] = np.bincount(picks.ravel(), minlength=drawn[part].size).reshape(-1, units)
    return drawn


def _by_binomials(stream: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Each unit takes a binomial share of the draws that the earlier ones left."""
    from scipy.stats import binom

    drawn, ahead = uniform(stream, copies.shape[1]), np.cumsum(copies[:, ::-1], axis=1)[:, ::-1]
    left = np.broadcast_to(ahead[:, 0], len(stream))
    for unit in range(copies.shape[1]):
        drawn[:, unit] = binom.ppf(drawn[:, unit], left, copies[:, unit] / np.maximum(ahead[:, unit], 1))
        left = left - drawn[:, unit]
    return drawn
