"""The Wald, score and likelihood-ratio statistics of some members, and their p-values."""

from typing import TYPE_CHECKING

import numpy as np
import scipy

from jaxlik.engine import linalg
from jaxlik.fitting import robust
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.results.covariances import why_model_fails
from jaxlik.fitting.results.quantities import Quantities
from jaxlik.fitting.results.restricted import Refits, held_at
from jaxlik.fitting.results.score import score_statistic
from jaxlik.inference import significance
from jaxlik.inference.meat import whitener

if TYPE_CHECKING:
    from jaxlik.fitting.results.fits import Results
_FAR = 30.0  # on a log or logit scale, as good as the edge


def tested(
    results: "Results", maxima: Maxima, quantities: Quantities, targets: np.ndarray, method: str, kind: str | None
) -> np.ndarray:
    """(m, 3 + r): the statistic, its degrees of freedom, the p-value and the eigenvalues."""
    values, slopes = quantities.at(maxima, with_lost=True)
    is_void, is_robust, places = np.isnan(slopes).any(axis=2), results._is_robust(kind), np.arange(len(quantities))
    is_lost = np.isnan(quantities.at(maxima)[1]).any(axis=2) & ~is_void if maxima.limits.any() else is_void & False
    at_edge = is_void if quantities.positions is None else maxima.maximum.at_edge[:, quantities.positions]
    # Where an estimate or a null has run off, no quadratic is a guide, and only the likelihood ratio has a meaning.
    is_beyond = (at_edge | is_lost | np.isinf(targets)).any(axis=1)
    is_far = is_beyond & (quantities.program is None and method != "score" and not why_model_fails(maxima.batch))
    by_ratio = is_far | (method == "lr")
    # A level that a member lacks drops out of its term.
    is_void = is_void | (is_beyond & ~is_far)[:, None]
    values, slopes = np.where(is_void, targets, values), np.where(is_void[:, :, None], 0.0, slopes)
    white, df = whitener(slopes @ linalg.transpose(slopes))
    rows, meat = white @ slopes, results._meat(kind)(maxima)
    if maxima.limits.any() and not is_robust and kind != "model":
        meat = meat + robust.unseen(maxima) * (maxima.limits > 0)[:, None, None]
    spread = linalg.congruence(rows, meat)
    weights = np.where(places < df[:, None], np.linalg.eigvalsh(np.nan_to_num(spread))[:, ::-1].clip(0.0), 1.0)
    degrees = np.where(df > 0, results._degrees(kind)(maxima, rows[:, None])[:, 0], np.inf)
    statistic = np.full(len(maxima), np.nan)
    if method == "wald":
        statistic = significance.quadratic_form(linalg.apply(white, values - targets), spread, df)
    elif len(near := np.flatnonzero((df > 0) & ~is_far)):
        chosen = np.broadcast_to(places, (len(near), len(places)))
        beta, loglik = Refits(maxima, quantities, near, chosen, values[near], slopes[near]).at(targets[near])
        statistic[near] = np.maximum(2 * (maxima.maximum.value[near] - loglik), 0.0)
        if method == "score" and len(solved := np.flatnonzero(np.isfinite(loglik))):
            statistic[near[solved]] = score_statistic(maxima.take(near[solved]), quantities, beta[solved], kind)
    if len(far := np.flatnonzero(is_far)):
        df = df + at_edge.sum(axis=1) * is_far
        statistic[far] = _far_ratio(maxima, far, quantities, targets[far], (~is_void | at_edge)[far])
    if is_robust and maxima.clusters:  # the model's variance is no stand-in for that of clusters which are too few
        statistic[(df >= maxima.default_meat[1]) & ~by_ratio] = np.nan
    statistic[df == 0], weights = np.nan, weights * (places < df[:, None])

    tail = significance.hotelling_tail if is_robust else significance.chi2_tail
    # The score's variance is estimated under the null, which bounds the statistic much as F would.
    pvalue = tail(statistic, df, degrees + (np.inf if method == "score" else 0))
    if by_ratio.any():
        flattening = robust.flattening(maxima, rows[:, None])[:, 0] if is_robust else np.zeros(len(df))
        raised = np.where(flattening > 0, np.expm1(np.minimum(flattening * statistic, 600)) / flattening, statistic)
        # The χ² with the same tail, which few degrees of freedom then make heavier, as they do Wald's.
        square = scipy.special.chdtri(df, significance.weighted_chi2_tail(raised, weights))
        square = np.where(np.isinf(square) | (df == 1), raised / weights[:, 0], square)
        ratio = tail(square, df, degrees)
        # With a null on an edge, half of the estimates lie there too, at no cost (Self and Liang, 1987).
        fewer = np.where(df > 1, tail(square, np.maximum(df - 1, 1), degrees), 0.0)
        mixed = np.where(statistic < 1e-3, 1.0, (ratio + fewer) / 2)
        pvalue = np.where(by_ratio, np.where(np.isinf(targets).any(axis=1), mixed, ratio), pvalue)
    return np.column_stack([statistic, df, pvalue, np.where(places < df[:, None], weights, np.nan)])


def _far_ratio(
    maxima: Maxima, members: np.ndarray, quantities: Quantities, targets: np.ndarray, is_real: np.ndarray
) -> np.ndarray:
    beta, is_held = maxima.beta[members], np.zeros((len(members), maxima.size), bool)
    side, positions = np.sign(targets), quantities.positions
    beyond = side * (np.maximum(side * beta[:, positions], 0.0) + _FAR)
    is_held[:, positions], beta[:, positions] = is_real, np.where(np.isinf(targets), beyond, targets)
    return np.maximum(2 * (maxima.maximum.value[members] - held_at(maxima, members, is_held, beta)), 0.0)
