"""Averages over the candidates, by their weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.fitting.results.fits import Fits
from jaxlik.selection.batches import CandidateBatch
from jaxlik.selection.candidates.subsets import coordinates_of
from jaxlik.selection.losses import BLOCK
from jaxlik.selection.ranking import Ranking

_NEGLIGIBLE = 1e-9  # the most weight that a source's prediction leaves out


def predict(ranking: Ranking, data: Any) -> np.ndarray:
    """(S, rows, ...), and NaN for a source without a winner."""
    fitted, weight, total = ranking.fitted, ranking.weight, None
    entries = np.flatnonzero(weight > _NEGLIGIBLE / np.bincount(fitted.source)[fitted.source])
    if not len(entries):
        raise InputError("No candidate is ranked, so there is nothing to average.")
    for candidates, where, members in fitted.split(entries):
        start, size = 0, 16
        while start < len(members):
            some = slice(start, start + size)
            means, owners = Fits(candidates.solution.take(members[some])).predict(data, "mean"), entries[where[some]]
            total = np.zeros((len(ranking.names), *means.shape[1:])) if total is None else total
            np.add.at(total, fitted.source[owners], (means.T * weight[owners]).T)
            start, size = start + size, max(BLOCK // means[0].size, 1)
    assert total is not None
    used = np.bincount(fitted.source[entries], weight[entries], len(total))
    return (total.T / np.where(used > 0, used, np.nan)).T


def term_weights(ranking: Ranking) -> Any:
    import pandas as pd

    fitted, totals = ranking.fitted, {}  # type: ignore[var-annotated]
    for candidates, entries, members in fitted.split(np.arange(len(fitted.source))):
        is_kept = candidates.is_kept(members)
        for label, coordinate in _terms(candidates):
            shares = ranking.weight[entries] * is_kept[:, coordinate]
            totals[label] = totals.get(label, 0.0) + np.bincount(candidates.batch.source, shares, len(ranking.names))
    weights = np.array(list(totals.values())).reshape(len(totals), len(ranking.names)).T
    weights = np.where(ranking.has_winner[:, None], np.minimum(weights, 1.0), np.nan)
    order, keys = np.argsort(-weights, axis=1, kind="stable"), fitted.dataset.keys
    columns = {} if keys is None else {"key": np.repeat(keys, len(totals))}
    columns["term"] = np.array(list(totals), object)[order].ravel()
    return pd.DataFrame(columns | {"weight": np.take_along_axis(weights, order, axis=1).ravel()})


def _terms(candidates: CandidateBatch) -> Iterator[tuple[str, int]]:
    """Each term's label and first coordinate. Families name their first parameter differently, so it goes unnamed."""
    layout, keep = candidates.batch.layout, candidates.batch.keep
    for number, (name, where) in enumerate(layout.slices.items()):
        if name in layout.binding.designs:
            for term in layout.binding.designs[name].terms:
                if term.factors and term.columns:
                    yield f"{name} ~ " * (number > 0) + term.label, coordinates_of(layout, name, term)[0]
        elif keep is not None and not keep[:, where].all():
            yield from zip(layout.names[where], range(where.start, where.stop))
