"""The score test's statistic, in the unrestricted maximum's standard coordinates."""

from dataclasses import replace

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.passes.derivatives import is_forward, local_derivatives
from jaxlik.engine.passes.sums import Order
from jaxlik.engine.runtime.compiled import compiled
from jaxlik.engine.trace.program import Program
from jaxlik.errors import InputError
from jaxlik.fitting import robust
from jaxlik.fitting.batch import Batch, Redrawn
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.objective import TiledData
from jaxlik.fitting.results import queries
from jaxlik.fitting.results.covariances import meat_of, plain_kind
from jaxlik.fitting.results.prediction import simulated
from jaxlik.fitting.results.quantities import Quantities
from jaxlik.fitting.results.resampling import with_real_response
from jaxlik.inference import draws, significance
from jaxlik.inference.meat import whitener

_DRAWS = 2**16  # responses for each member, from which an expectation is found to about half a percent


def score_statistic(maxima: Maxima, quantities: Quantities, beta: np.ndarray, kind: str | None) -> np.ndarray:
    """At the restricted maxima `beta`."""
    phi, back = maxima.coordinates.phi(beta), linalg.transpose(maxima.root)
    problem = replace(maxima.problem, members=maxima.problem.members._replace(free=maxima.is_moving))
    sums, slopes = problem.sums(phi, Order.MEAT), np.nan_to_num(quantities.at(maxima, beta, with_lost=True)[1])
    white, df = whitener(slopes @ linalg.transpose(slopes))
    is_robust, information = kind in (None, "robust"), sums.information
    if is_robust:
        # At the null, the curvature between a location and a scale is the score itself, which would count twice.
        labels = problem.likelihood.coordinate_groups
        information = np.where(labels == labels[:, None], information, maxima.maximum.information)
    score, curvature = linalg.apply(back, sums.gradient), linalg.congruence(back, information)
    if kind == "model":
        curvature = _expected_information(maxima, beta, curvature)
    rows = significance.efficient_rows(white @ slopes, curvature + np.eye(phi.shape[1]) * ~maxima.is_moving[:, None])
    if kind == "model":
        found = significance.quadratic_form(linalg.apply(rows, score), linalg.congruence(rows, curvature), df)
        # Terrell's (2002) gradient statistic needs no information, and is the same for least squares.
        gradient_form = np.maximum((sums.gradient * (maxima.phi - phi)).sum(axis=1), 0.0)
        return np.where(np.isnan(curvature).any(axis=(1, 2)), gradient_form, found)
    # Under the null a unit's residual is not drawn towards 0 in the directions tested, so it needs no correction.
    null = replace(maxima, maximum=maxima.maximum._replace(position=phi, meat=sums.meat))
    meat = meat_of(maxima.batch, plain_kind(maxima.batch) if is_robust else kind)(null)
    meat = meat + robust.unseen(null) if is_robust else meat
    return significance.quadratic_form(linalg.apply(rows, score), linalg.congruence(rows, meat), df)


def _expected_information(maxima: Maxima, beta: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """In z, under the model at `beta`; or NaN if that cannot be simulated, and the information reads the response."""
    batch, longest = replace(maxima.batch, pinned=None), maxima.longest
    if not _reads_response(batch):
        return observed
    if maxima.problem.rows.is_streamed or not batch.layout.model.density.rowwise:
        return observed * np.nan
    try:
        queries.sample(batch.layout.model.density)
    except InputError:
        return observed * np.nan
    batch, copies, found = with_real_response(batch, beta), -(-_DRAWS // longest), np.empty_like(observed)
    for index, piece in maxima.pieces(4.0 * copies * (longest + maxima.size**2)):
        owner = np.repeat(index, copies)
        streams = draws.streams(0, batch.source[owner], np.tile(np.arange(copies), len(index)))
        redrawn = replace(batch.take(owner), backend=batch.backend.from_host)
        redrawn = replace(redrawn, redrawn=Redrawn(response=np.nan_to_num(simulated(redrawn, beta[owner], streams))))
        sums = TiledData.of(redrawn, whitens=False).problem(redrawn).sums(beta[owner], Order.MEAT)
        mean = sums.information.reshape(len(index), copies, *observed.shape[1:]).mean(axis=1)
        found[index] = linalg.congruence(linalg.transpose(piece.root_beta), mean)
    return found


def _reads_response(batch: Batch) -> bool:
    """Whether a row's information changes with its response, as it does except for canonical links."""
    layout = batch.layout
    if not is_forward(layout.likelihood) or layout.model.response not in layout.traced.columns:
        return True
    program, count = local_derivatives(layout.likelihood), len(layout.likelihood.locals)
    place = count + len(layout.constants({})) + layout.traced.columns.index(layout.model.response)
    point = [np.full(one.shape, 0.3 if i < count else 2, one.dtype) for i, one in enumerate(program.input_types)]
    at = lambda y: compiled(Program.__call__)(program, *point[:place], point[place] * 0 + y, *point[place + 1 :])
    low, high = (np.array(at(y)[1 + count :]) for y in (0, 1))
    return not (np.allclose(low, high, rtol=1e-9, atol=0) and low.any())
