"""How sure the winner is, from the rows' losses: errors of differences, Vuong's test and the confidence set."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlik.errors import InputError, check_probability, check_whole
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.results.per_member import gather
from jaxlik.inference import allowances
from jaxlik.inference.contenders import elimination_p_values
from jaxlik.inference.meat import cluster_parts, independent_parts
from jaxlik.inference.significance import weighted_chi2_tail
from jaxlik.selection.batches import CandidateBatch, CandidateFits
from jaxlik.selection.losses import blocks, losses_of
from jaxlik.selection.ranking import Ranking

MOST_CONTENDERS = 4096
_SAME_DENSITY = 1e-2  # a standard error on the criterion's scale, below which two fits differ by rounding alone


def _deviations(fitted: CandidateFits, entries: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Positions in `entries`, and the independent parts of the error in their −2 loglik."""
    for candidates, where, members in fitted.split(entries):
        for index, losses in losses_of(candidates.batch.take(members), candidates.solution.outcome.beta[members]):
            yield where[index], 2 * losses.deviations(fitted.dataset.lags)


def _places(ranking: Ranking) -> np.ndarray:
    """For each ranked entry, in order: how many of its source's come before it."""
    source = ranking.fitted.source[ranking.ranked]
    return np.arange(len(source)) - np.searchsorted(source, source)


def _against_winners(ranking: Ranking, entries: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """As `_deviations`, less those of each entry's winner."""
    fitted = ranking.fitted
    sources, owner = np.unique(fitted.source[entries], return_inverse=True)
    longest = int(fitted.dataset.lengths[sources].max())
    winners = np.zeros((len(sources), longest + min(fitted.dataset.lags or 0, longest)))
    for where, parts in _deviations(fitted, ranking.first[sources]):
        winners[where, : parts.shape[1]] = parts
    for where, parts in _deviations(fitted, entries):
        yield where, parts - winners[owner[where], : parts.shape[1]]


def differences(ranking: Ranking, top: int | None) -> Any:
    from scipy.special import ndtr

    if top is not None:
        check_whole("top", top, 1)
    fitted, entries = ranking.fitted, ranking.ranked[_places(ranking) < (top or np.inf)]
    se, sources = np.zeros(len(entries)), np.flatnonzero(ranking.has_winner)
    is_rival = entries != ranking.first[fitted.source[entries]]
    for block in blocks(fitted.dataset.lengths[sources]):
        if len(due := np.flatnonzero(np.isin(fitted.source[entries], sources[block]) & is_rival)):
            for where, parts in _against_winners(ranking, entries[due]):
                se[due[where]] = np.sqrt((parts * parts).sum(axis=1))
    delta, is_nested = ranking.delta[entries], _is_nested(fitted, entries, ranking.first[fitted.source[entries]])
    z = delta / np.where(se > _SAME_DENSITY, se, np.nan)
    pvalue, apart = np.where(is_rival, 1.0, np.nan), np.flatnonzero(np.isfinite(z))
    pvalue[apart] = np.maximum(2 * ndtr(-z[apart]), _variance_test(ranking, entries[apart], se[apart]))
    return ranking.frame(entries, delta=delta, se=se, z=z, pvalue=pvalue, nested=is_nested & is_rival)


def _scores(fitted: CandidateFits, entries: np.ndarray, size: int, length: int) -> np.ndarray:
    """(entries, length, size): the independent parts of their scores, where the information is the identity."""
    found = np.zeros((len(entries), length, size))
    for candidates, where, members in fitted.split(entries):
        solution, lags = candidates.solution.take(members), fitted.dataset.lags

        def parts(maxima: Maxima, lags: int | None = lags) -> np.ndarray:
            scores, count = maxima.scores(by_cluster=maxima.clusters > 0)
            return (
                cluster_parts(scores, (count > 0).sum(axis=1))
                if maxima.clusters
                else independent_parts(scores, count, None, lags)
            )

        found[where] = np.nan_to_num(gather(solution, parts, length, size)) if solution.batch.layout.size else 0.0
    return found


def _variance_test(ranking: Ranking, entries: np.ndarray, se: np.ndarray) -> np.ndarray:
    """Vuong's first step: the p-value of the same density being each entry's target and its winner's.

    Then a difference is not normal, and n times its variance is Σ λ² χ², with λ from the two models' scores.
    """
    fitted, pvalue = ranking.fitted, np.zeros(len(entries))
    winners, trace = ranking.first[fitted.source[entries]], fitted.outcome("trace")
    size = max(max(one.batch.layout.size for one in fitted.batches), 1)
    # No |λ| exceeds either trace, so beyond this the p-value is under 1e-20.
    due = np.flatnonzero(se**2 / 4 < np.maximum(trace[entries], trace[winners]) ** 2 * (100 + 6 * size))
    due = due[np.argsort(winners[due], kind="stable")]
    if any(one.batch.is_matrix_free for one in fitted.batches):
        pvalue[due] = np.nan
        return pvalue
    lengths = fitted.dataset.lengths[fitted.source[entries[due]]]
    for block in (due[one] for one in blocks(lengths, size)):
        longest = int(fitted.dataset.lengths[fitted.source[entries[block]]].max())
        length = longest + min(fitted.dataset.lags or 0, longest)
        distinct, owner = np.unique(winners[block], return_inverse=True)
        both = np.concatenate(
            [_scores(fitted, entries[block], size, length), _scores(fitted, distinct, size, length)[owner]], 2
        )
        values, axes = np.linalg.eigh(both.swapaxes(1, 2) @ both)
        root = axes * np.sqrt(values.clip(0.0))[:, None]
        weights = np.linalg.eigvalsh(root.swapaxes(1, 2) * np.repeat([1.0, -1.0], size) @ root) ** 2
        pvalue[block] = weighted_chi2_tail(se[block] ** 2 / 4, weights + 1e-30)
    return pvalue


def _is_nested(fitted: CandidateFits, entries: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether one of each pair is the other with some coordinates held, as far as their names and values show."""
    is_nested = np.zeros(len(entries), bool)
    for right, where, theirs in fitted.split(others):
        for left, within, mine in fitted.split(entries[where]):
            models = left.batch.layout.model, right.batch.layout.model
            if models[0].density.logpdf is not models[1].density.logpdf or models[0].columns != models[1].columns:
                continue
            (one, fixed), (other, counterpart) = _free(left, mine), _free(right, theirs[within])
            agree = np.ones(len(mine), bool)
            for name in fixed.keys() & counterpart.keys():
                is_equal = np.asarray(fixed[name] == counterpart[name])
                agree &= is_equal.reshape(len(is_equal), -1).all(axis=1)
            # How many coordinates each estimates and the other does not.
            extra = [sum(x & ~b.get(name, np.False_) for name, x in a.items()) for a, b in ((one, other), (other, one))]
            is_nested[where[within]] = agree & (extra[0] * extra[1] == 0)
    return is_nested


def _free(candidates: CandidateBatch, members: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """By name: which members estimate each coordinate, and their values of each fixed argument."""
    batch, layout = candidates.batch.take(members), candidates.batch.layout
    names = (name.removesuffix(".Intercept") for name in layout.names)
    fixed = {name: np.asarray(one.argument())[None] for name, one in layout.model.fixed.items()}
    return dict(zip(names, candidates.is_kept(members).T)), fixed | dict(batch.constants)


def confidence_set(ranking: Ranking, level: float, draws: int, seed: int) -> Any:
    check_probability("level", level)
    check_whole("draws", draws, 100)
    check_whole("seed", seed, 0)
    fitted, entries, places = ranking.fitted, ranking.ranked, _places(ranking)
    counts = np.bincount(fitted.source[entries], minlength=len(ranking.names))
    if counts.max() > MOST_CONTENDERS:
        raise InputError(
            f"A confidence set compares every pair of candidates, and {counts.max():,} are over the limit of "
            f"{MOST_CONTENDERS:,}. Use max_terms or keep, or look at term_weights() or differences(top=...)."
        )
    pvalue, sources = np.ones(len(entries)), np.flatnonzero(counts > 1)
    lengths = fitted.dataset.lengths[sources]
    for block in blocks(np.maximum(lengths, draws // 2), counts[sources]):
        due = np.flatnonzero(np.isin(fitted.source[entries], sources[block]))
        some, cells = entries[due], (np.searchsorted(sources[block], fitted.source[entries[due]]), places[due])
        width = min(int(lengths[block].max()) + (fitted.dataset.lags or 0), allowances.MOST_PARTS)
        values = np.full((len(block), counts[sources[block]].max()), np.nan)
        parts, sizes = np.zeros((*values.shape, width)), np.zeros(values.shape, int)
        values[cells], sizes[cells] = ranking.delta[some], fitted.k[some]
        for where, found in _against_winners(ranking, some):
            found = allowances.sketched(found, seed)
            parts[cells[0][where], cells[1][where], : found.shape[1]] = found
        pvalue[due] = elimination_p_values(values, parts, sizes, draws, seed)[cells]
    return ranking.frame(entries, delta=ranking.delta[entries], pvalue=pvalue, included=pvalue > 1 - level)
