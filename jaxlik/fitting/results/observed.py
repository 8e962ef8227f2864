"""A single fit's own rows, and its density of the response averaged over them."""

from typing import NamedTuple

import numpy as np

from jaxlik.errors import InputError
from jaxlik.fitting.evaluate import evaluate, on_new_data
from jaxlik.fitting.results.fits import Fit, Fits
from jaxlik.fitting.tracing import Query

_MOST_AVERAGED = 2048


class Observed(NamedTuple):
    """The rows that a fit used, in the order of its `residuals()`."""

    label: str  # the response, as the model spells it
    response: np.ndarray  # codes, if there are `levels`
    levels: np.ndarray | None
    share: np.ndarray  # each row's weight; they sum to 1
    position: np.ndarray  # in the data, from 0
    columns: dict[str, np.ndarray]
    clusters: np.ndarray | None  # the labels, in the order of `influence(clusters=True)`


def response_levels(fit: Fit | Fits) -> np.ndarray | None:
    """What the codes of a response with categories stand for."""
    return fit._layout.binding.columns[fit.model.response].levels


def observed(fit: Fit) -> Observed:
    batch, name = fit._batch, fit.model.response
    dataset, binding = batch.dataset, batch.layout.binding
    inputs = binding.inputs(batch.source, batch.is_ragged)
    part, response = inputs.part, inputs.columns[name][0]
    mass = np.prod([np.ones(len(response)), *(x[0] for x in (part.count, part.weight) if x is not None)], axis=0)
    is_used = mass > 0
    rows = np.arange(dataset.length)[part.rows][is_used]
    columns = {key: one.take(rows).labels for key, one in dataset.columns.items()}
    columns |= {key: one[0, is_used] for key, one in part.over.items()}
    clusters = None
    if part.cluster is not None and dataset.cluster_labels is not None:
        clusters = np.full(part.cluster.max() + 1, None)
        clusters[part.cluster[0]] = dataset.cluster_labels.take(part.rows).labels
    encoder, share = binding.columns[name], mass[is_used] / mass.sum()
    return Observed(encoder.text, response[is_used], encoder.levels, share, dataset.position(rows), columns, clusters)


def marginal_density(fit: Fit, rows: Observed, points: np.ndarray) -> np.ndarray:
    """The fitted density or mass at `points`, averaged over the rows' covariates, or over a sample of many rows."""
    density = fit.model.density
    if density.censoring or not density.rowwise or rows.response.ndim > 1:
        raise InputError("A density over the data needs uncensored, independent rows with one number each.")
    share, chosen = rows.share, np.arange(len(rows.share))
    if len(share) > _MOST_AVERAGED:
        chosen = np.random.default_rng(0).choice(len(share), _MOST_AVERAGED, p=share)
        share = np.full(_MOST_AVERAGED, 1 / _MOST_AVERAGED)
    query = Query(density.logpdf, takes_response=False)
    batch = on_new_data(
        fit._batch, {key: one[chosen] for key, one in rows.columns.items()}, query._replace(takes_response=True)
    )
    # Each point is one member of a batch, which reads it in place of every row's response.
    members, beta = np.zeros(len(points), int), np.nan_to_num(fit._outcome.beta)
    responses = np.repeat(points.astype(rows.response.dtype)[:, None], len(chosen), axis=1)
    values = np.nan_to_num(np.exp(evaluate(batch.take(members), query, beta[members], [responses]))) @ share
    return values if density.domain is None else values * density.domain.contains(points)
