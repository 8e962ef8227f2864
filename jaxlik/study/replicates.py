"""Fit the replicates a chunk at a time, and keep a few numbers for each. Arrays are (R, C, ...)."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.engine.runtime.progress import Progress
from jaxlik.engine.solve.driver import Status
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.results.covariances import plain_kind, why_not
from jaxlik.fitting.results.fits import Fits
from jaxlik.fitting.results.intervals import wald_intervals
from jaxlik.fitting.solve import Solution, solve
from jaxlik.selection.batches import CandidateFits
from jaxlik.selection.criteria import Criterion
from jaxlik.selection.ranking import Ranking
from jaxlik.study.passes import Expansion, Losses, rebound
from jaxlik.study.population import Limit
from jaxlik.study.truth import Columns, Truth

EXTRA, INSIDE = "extra-sample", "in-sample"
_CHUNK_ROWS = 2**18
_TEST_ROWS = 1024
_NEAR = 0.5  # nats: a quadratic that misses a fit's own loss by more would add noise instead of removing it


@dataclass(frozen=True)
class Plan:
    """What to draw and to measure."""

    truth: Truth
    replicates: int
    kinds: tuple[str, ...] | None  # for these two, None is the usual ones
    criteria: tuple[str, ...] | None
    level: float
    cluster: str | None
    lags: int | None


class Record(NamedTuple):
    """The replicates of the candidates of one `Limit`. Losses are means over rows, in nats."""

    status: np.ndarray
    estimate: np.ndarray  # (R, C, P); NaN without a verified maximum, on an edge, or for a level that is lacking
    linear: np.ndarray  # (R, C, P) the mean influence at the target, whose expectation is 0
    se: dict[str, np.ndarray]  # (R, C, P) by kind
    covers: dict[str, np.ndarray]  # (R, C, P) whether each kind's interval holds the target
    training: np.ndarray  # −loglik / n
    luck: np.ndarray  # the target's loss on the sample less its cross-entropy, whose expectation is 0
    excess: dict[str, np.ndarray]  # the fit's true loss less the target's; NaN if there is no fit of every coordinate


class Ranks(NamedTuple):
    """The criteria, over all the candidates."""

    value: dict[str, np.ndarray]  # (R, C) divided by 2n
    choice: dict[str, np.ndarray]  # (R,) −1 if no candidate is ranked


class Cell(NamedTuple):
    """One design at one sample size."""

    design: str
    n: int
    limits: list[Limit]
    records: list[Record]
    ranks: Ranks

    @property
    def loss(self) -> str:
        """The loss on the rows that this design draws."""
        return INSIDE if self.design == "fixed" else EXTRA

    @property
    def labels(self) -> np.ndarray:
        return np.concatenate([limit.candidates.labels for limit in self.limits])


def run(
    plan: Plan, limits: list[Limit], rng: np.random.Generator, n: int, design: Columns | None, progress: Progress
) -> Cell:
    """All the replicates of one cell. `design` holds the regressors if they are fixed."""
    chunks = -(-plan.replicates // max(_CHUNK_ROWS // n, 4))
    parts = []
    for index in np.array_split(np.arange(plan.replicates), chunks):
        parts.append(_chunk(plan, limits, rng, len(index), n, design))
        progress.advance(len(index))
    records, ranks = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    return Cell("redrawn" if design is None else "fixed", n, limits, records, ranks)


def _chunk(
    plan: Plan, limits: Sequence[Limit], rng: np.random.Generator, count: int, n: int, design: Columns | None
) -> tuple[list[Record], Ranks]:
    truth, variables = plan.truth, list(limits[0].candidates.batch.dataset.columns)
    samples = truth.draw(rng, count, n, design)
    dataset, again = samples.dataset(variables, plan.cluster, plan.lags), None
    if design is None and truth.regressors is not None:
        again = truth.draw(rng, count, n, samples.regressors).dataset(variables)
    batches = [rebound(limit.candidates.batch, dataset) for limit in limits]
    solutions = [solve(batch) for batch in batches]
    records = []
    for limit, solution in zip(limits, solutions):
        redrawn = None if again is None else rebound(limit.candidates.batch, again)
        records.append(_record(plan, limit, solution, EXTRA if design is None else INSIDE, redrawn))
    ranks = Ranks(OrderedDict(), OrderedDict())  # a tree of plain dicts would come back sorted
    fitted = CandidateFits([limit.candidates.repeated(solution) for limit, solution in zip(limits, solutions)])
    for name in _usual_criteria(batches, truth) if plan.criteria is None else plan.criteria:
        ranking = Ranking.of(fitted, Criterion.of(name, batches))
        ranks.value[name] = ranking.values[np.lexsort((fitted.candidate, fitted.source))].reshape(count, -1) / (2 * n)
        ranks.choice[name] = np.where(ranking.has_winner, fitted.candidate[ranking.first], -1)
    return records, ranks


def _record(plan: Plan, limit: Limit, solution: Solution, loss: str, redrawn: Batch | None) -> Record:
    def shaped(values: np.ndarray) -> Any:
        return values.reshape(len(values) // len(limit.beta), len(limit.beta), *values.shape[1:])

    outcome, fits, losses = solution.outcome, Fits(solution), Losses(solution.batch)
    is_ranked, at_edge = shaped(outcome.status <= Status.BOUNDARY), shaped(outcome.at_edge)
    # A sample that lacks a level has no prediction for it.
    is_whole = is_ranked & (shaped(outcome.is_active) == limit.is_active).all(axis=2)
    beta, at_target = np.where(is_whole[..., None], shaped(outcome.beta), limit.beta), losses.around(limit.beta)
    n = int(solution.batch.lengths[0])
    training = shaped(-outcome.loglik / n)
    with np.errstate(all="ignore"):
        step = np.where(limit.is_moving & ~at_edge, beta - limit.beta, 0.0)
        step *= (np.abs(at_target.loss + at_target.change(step) - training) < _NEAR)[..., None]
        excess = {loss: _excess(limit, losses, at_target, beta, step, n)}
        if redrawn is not None:
            others = Losses(redrawn)
            excess[INSIDE] = others.at(beta) - others.at(limit.beta)
    is_estimated = is_whole[..., None] & limit.is_active & ~at_edge
    se, covers = OrderedDict(), OrderedDict()
    for kind in _usual_kinds(solution.batch, loss) if plan.kinds is None else plan.kinds:
        se[kind], ends = map(shaped, wald_intervals(fits, plan.level, kind))
        covers[kind] = (ends[..., 0] <= limit.target) & (limit.target <= ends[..., 1])
    return Record(
        status=shaped(outcome.status),
        estimate=np.where(is_estimated, shaped(fits.estimate), np.nan),
        linear=np.einsum("cij,rcj->rci", limit.spread, np.where(limit.is_moving, at_target.score, 0.0)),
        se=se,
        covers=covers,
        training=training,
        luck=at_target.loss - limit.expansion.loss,
        excess={name: np.where(is_whole, values, np.nan) for name, values in excess.items()},
    )


def _usual_kinds(batch: Batch, loss: str) -> list[str]:
    """The covariances that are valid for these fits. The conditional one aims at a fixed design's target."""
    kinds = ["robust", plain_kind(batch), "sandwich", "model", "opg", "jackknife", *["conditional"] * (loss == INSIDE)]
    return [kind for kind in dict.fromkeys(kinds) if not why_not(batch, kind)]


def _usual_criteria(batches: Sequence[Batch], truth: Truth) -> list[str]:
    """The criteria that are valid for all these fits, and need no refits."""
    holds = lambda kind: not any(why_not(batch, kind) for batch in batches)
    has_inside = truth.regressors is not None and holds("conditional")
    return ["auto", "tic", "loo", *["in_sample_tic"] * has_inside, *["aic", "aicc", "bic"] * holds("model")]


def _excess(
    limit: Limit, losses: Losses, at_target: Expansion, beta: np.ndarray, step: np.ndarray, n: int
) -> np.ndarray:
    """c(θ̂) − c(θ*): its quadratic, which the population gives, plus a remainder measured on other replicates' rows.

    Those rows are independent of θ̂, so the result is unbiased whatever `step` the quadratic is taken along. If that
    is θ̂ − θ*, only the cubic remainder carries their noise.
    """
    shifts = range(1, min(-(-_TEST_ROWS // n) + 1, len(beta)))
    tested = Expansion(*(sum(np.roll(one, -shift, axis=0) for shift in shifts) / len(shifts) for one in at_target))  # type: ignore[arg-type]
    measured = sum(losses.at(beta, shift) for shift in shifts) / len(shifts) - tested.loss
    return limit.expansion.change(step) + measured - tested.change(step)
