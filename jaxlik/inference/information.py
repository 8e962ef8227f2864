"""White's information-matrix test, in the outer-product form of Chesher (1983) and Lancaster (1984).

Each row has indicators, the distinct entries of u uᵀ − I, with mean 0 if the model is right. The statistic is the
explained sum of squares when a column of ones is regressed on the scores and the indicators.
"""

import jax.numpy as jnp
import numpy as np
import scipy

from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array
from jaxlik.engine.passes.derivatives import Terms, matmul
from jaxlik.inference.meat import whitener


def indicator_totals(terms: Terms, root: Array) -> Array:
    """A kernel: the Gram matrix of ones, scores and indicators, flat, in the coordinates that `root` maps to θ."""
    scores, count = matmul(terms.scores(), root), terms.tile.count[..., None]
    information = matmul(linalg.transpose(matmul(terms.information(), root[:, None])), root[:, None])
    first, second = np.triu_indices(scores.shape[2])
    indicators = scores[..., first] * scores[..., second] - information[..., first, second]
    columns = jnp.concatenate([jnp.ones_like(scores[..., :1]), scores, indicators], axis=2)
    columns = jnp.where(count > 0, columns * jnp.sqrt(count), 0.0)
    return matmul(linalg.transpose(columns), columns).reshape(len(columns), -1)


def outer_product_test(totals: np.ndarray, size: int, free: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The statistic, its degrees of freedom and its p-value. Indicators that repeat others, or the scores, drop out."""
    gram = totals.reshape(len(totals), 1 + size * (size + 3) // 2, -1)
    white, rank = whitener(gram[:, 1:, 1:])
    statistic = np.where(rank > free, (linalg.apply(white, gram[:, 0, 1:]) ** 2).sum(axis=1), np.nan)
    return statistic, rank - free, scipy.special.chdtrc(rank - free, statistic)
