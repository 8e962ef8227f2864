"""Check numerically that a fitted density integrates to 1."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlik.engine.arrays import padded
from jaxlik.errors import InputError
from jaxlik.fitting.api import Options
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.evaluate import evaluate
from jaxlik.fitting.results.fits import Results
from jaxlik.fitting.results.queries import uncensored
from jaxlik.fitting.solve import Solution
from jaxlik.fitting.tracing import Query
from jaxlik.inference.mass import POINTS, total_mass
from jaxlik.model.density import Support, call
from jaxlik.selection.batches import CandidateFits
from jaxlik.selection.problem import SelectionProblem
from jaxlik.selection.resampling import Piece, Resample, is_streamed

TOLERANCE = 1e-3
_PROBES = 4  # rows, of one fit or of several
_ANCHORS = 64  # responses that show where the mass is
_MOST_CHECKS = 8  # of batches that share a function


@dataclass(frozen=True)
class DensityCheck:
    """The total probability at the row where it is furthest from 1. It lies between `low` and `high`."""

    ok: bool
    total: float
    low: float
    high: float
    message: str

    def __bool__(self) -> bool:
        return self.ok


def check_density(model: Any, data: Any = None, **options: Any) -> DensityCheck:
    """Whether a density integrates, or sums, to 1 over its declared support, at a few rows of a fit.

    Give a `Fit` or `Fits`, or a model with its data and any options of `fit`. A censored model is checked as it is
    before censoring. `ok` is False only if the total is surely more than 0.001 from 1.
    """
    if isinstance(model, Results):
        solution = model._solution
    else:
        problem = SelectionProblem.of([model], data, Options.of(options))
        solution = problem.run(problem.criterion("tic", 2)).batches[0].solution
    model = solution.batch.layout.model
    is_open = uncensored(model.density).domain is None
    if reason := "it declares no support. Give one in jl.Density(support=...)" if is_open else obstacle(solution):
        raise InputError(f"{model.name} cannot be checked: {reason}.")
    return _check(solution)


def require_normalised(fitted: CandidateFits) -> None:
    checked: list[Any] = []
    for candidates in fitted.batches:
        density = candidates.batch.layout.model.density
        is_done = density.normalised or checked.count(density.logpdf) >= _MOST_CHECKS
        if is_done or uncensored(density).domain is None or obstacle(candidates.solution):
            continue
        checked.append(density.logpdf)
        if not (result := _check(candidates.solution)):
            raise InputError(f"The candidate {candidates.labels[0]!r} cannot be compared with others. {result.message}")


def obstacle(solution: Solution) -> str:
    binding = solution.batch.layout.binding
    density = uncensored(binding.model.density)
    reasons = {
        "its rows are streamed": is_streamed(solution.batch),
        "it reads whole columns": not density.rowwise,
        "its response is not one number": binding.row_types[binding.model.response][0] != (),
        "it does its own censoring": bool(density.censoring),
        "the fit has no verified maximum": not solution.outcome.is_ranked.any(),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def totals(solution: Solution, members: np.ndarray, rows: np.ndarray, support: Support) -> tuple[np.ndarray, ...]:
    """A lower bound, an estimate and an upper bound of the total probability, for each member in its row."""
    model, batch = solution.batch.layout.model, replace(solution.batch.take(members), pinned=None)
    density, beta = uncensored(model.density), np.nan_to_num(solution.outcome.beta[members])
    spaced = [_spaced(Piece.whole(batch.dataset, source), _ANCHORS) for source in batch.source]
    anchors = columns_of(_on_rows(batch, spaced))[model.response]
    batch = _on_rows(batch, [np.full(POINTS, row) for row in rows])
    values = {name: one.argument() for name, one in model.fixed.items()} | columns_of(batch)
    values |= {name: one[:, None] for name, one in batch.constants.items() if one.ndim == 1}
    response, query = values[model.response], Query(density.logpdf, takes_response=False)

    def logpdf(points: np.ndarray) -> np.ndarray:
        count = points.shape[1]
        points = points[:, padded(np.arange(count), POINTS)]
        points = points.astype(response.dtype) if support.kind == "discrete" else points
        found = evaluate(batch, query, beta, [points])
        for test in density.requires.values():
            found = np.where(call(test, values, points), found, -np.inf)
        return found[:, :count]

    with np.errstate(all="ignore"):
        return total_mass(logpdf, response[:, 0].astype(float), anchors.astype(float), support)


def _spaced(piece: Piece, count: int) -> np.ndarray:
    return piece.rows[np.linspace(0, len(piece.rows) - 1, count).astype(int)]


def _check(solution: Solution) -> DensityCheck:
    status, batch, model = solution.outcome.status, solution.batch, solution.batch.layout.model
    # At an edge a plainly written density may have lost its digits, so interior maxima come first.
    members = np.flatnonzero(status == status.min())
    members, support = members[np.linspace(0, len(members) - 1, _PROBES).astype(int)], uncensored(model.density).domain
    assert support is not None
    if (levels := batch.layout.binding.columns[model.response].levels) is not None:
        support = replace(support, high=len(levels) - 1)
    rows = np.array([_spaced(Piece.whole(batch.dataset, x), _PROBES)[i] for i, x in enumerate(batch.source[members])])
    low, total, high = totals(solution, members, rows, support)
    excess = np.maximum(low - 1, 1 - high)
    is_ok = not (excess > TOLERANCE).any()
    worst = int(np.nan_to_num(np.abs(total - 1) if is_ok else excess).argmax())
    verb = "sums" if support.kind == "discrete" else "integrates"
    amount = f"{total[worst]:.4g}" if np.isfinite(high[worst]) and high[worst] < 2 * low[worst] else "an unknown total"
    amount = f"over {low[worst]:.4g}" if amount.startswith("an") and low[worst] > 1 else amount
    message = f"At the fit, {model.name} {verb} to {amount} in row {solution.batch.dataset.position(rows)[worst]}."
    if not is_ok:
        message += (
            " Has it dropped a constant? If it holds on only part of its declared support, return -inf elsewhere. "
            "jl.Density(normalised=True) skips this check."
        )
    return DensityCheck(is_ok, float(total[worst]), float(low[worst]), float(high[worst]), message)


def _on_rows(batch: Batch, rows: list[np.ndarray]) -> Batch:
    """Each member on some rows of its own source, equally many."""
    resample = Resample.of(batch.dataset, [Piece(source, some) for source, some in zip(batch.source, rows)])
    return resample.moved(batch, np.arange(len(batch)))


def columns_of(batch: Batch) -> dict[str, np.ndarray]:
    columns = batch.layout.binding.inputs(batch.source, True).columns
    return {name: one.reshape(len(batch), -1, *one.shape[2:]) for name, one in columns.items()}
