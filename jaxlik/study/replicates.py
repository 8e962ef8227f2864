"""Fit the replicates a chunk at a time, and keep a few numbers for each. Arrays are (R, C, ...)."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.engine.solver import Status
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.fits import Fits
from jaxlik.fitting.progress import Progress
from jaxlik.fitting.solve import Solution, solve
from jaxlik.selection.ranking import Selection
from jaxlik.study.passes import Expansion, Losses, rebound
from jaxlik.study.population import Limit
from jaxlik.study.truth import Columns, Truth

EXTRA, INSIDE = "extra-sample", "in-sample"
_CHUNK_ROWS = 2**18
_TEST_ROWS = 1024
_NEAR = 0.5  # nats: further from the target, its quadratic would add noise instead of removing it


@dataclass(frozen=True)
class Plan:
    """What to draw and to measure."""

    truth: Truth
    replicates: int
    kinds: tuple[str, ...]
    criteria: tuple[str, ...]
    level: float
    cluster: str | None
    lags: int | None


class Record(NamedTuple):
    """The replicates of the candidates of one `Limit`. Losses are means over rows, in nats."""

    status: np.ndarray
    estimate: np.ndarray  # (R, C, P); NaN without a verified maximum, on an edge, or for a level that is lacking
    linear: np.ndarray  # (R, C, P) the mean influence at the target, whose expectation is 0
    se: dict[str, np.ndarray]  # (R, C, P) by kind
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
        return np.concatenate([limit.lineup.labels for limit in self.limits])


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
    truth, variables = plan.truth, list(limits[0].lineup.batch.dataset.columns)
    samples = truth.draw(rng, count, n, design)
    dataset, again = samples.dataset(variables, plan.cluster, plan.lags), None
    if design is None and truth.regressors is not None:
        again = truth.draw(rng, count, n, samples.regressors).dataset(variables)
    lineups = [replace(limit.lineup, batch=rebound(limit.lineup.batch, dataset)) for limit in limits]
    solutions = [solve(lineup.batch) for lineup in lineups]
    records = []
    for limit, solution in zip(limits, solutions):
        redrawn = None if again is None else rebound(limit.lineup.batch, again)
        records.append(_record(limit, solution, plan.kinds, EXTRA if design is None else INSIDE, redrawn))
    ranks = Ranks(OrderedDict(), OrderedDict())  # a tree of plain dicts would come back sorted
    for name in plan.criteria:
        selection = Selection(lineups, solutions, name)
        ranks.value[name] = selection._values / (2 * n)
        ranks.choice[name] = np.where(selection._has_winner, selection._order[:, 0], -1)
    return records, ranks


def _record(limit: Limit, solution: Solution, kinds: Sequence[str], loss: str, redrawn: Batch | None) -> Record:
    def shaped(values: np.ndarray) -> Any:
        return values.reshape(len(values) // len(limit.beta), len(limit.beta), *values.shape[1:])

    outcome, fits, losses = solution.outcome, Fits(solution), Losses(solution.batch)
    is_ranked, at_edge = shaped(outcome.status <= Status.BOUNDARY), shaped(outcome.at_edge)
    # A sample that lacks a level has no prediction for it.
    is_whole = is_ranked & (shaped(outcome.is_active) == limit.is_active).all(axis=2)
    beta, at_target = np.where(is_whole[..., None], shaped(outcome.beta), limit.beta), losses.around(limit.beta)
    with np.errstate(all="ignore"):
        excess = {loss: _excess(limit, losses, at_target, beta, at_edge, int(solution.batch.lengths[0]))}
        if redrawn is not None:
            others = Losses(redrawn)
            excess[INSIDE] = others.at(beta) - others.at(limit.beta)
    is_estimated = is_whole[..., None] & limit.is_active & ~at_edge
    return Record(
        status=shaped(outcome.status),
        estimate=np.where(is_estimated, shaped(fits.estimate), np.nan),
        linear=np.einsum("cij,rcj->rci", limit.spread, np.where(limit.is_moving, at_target.score, 0.0)),
        se=OrderedDict((kind, shaped(fits.se(kind))) for kind in kinds),
        training=shaped(-outcome.loglik / solution.batch.lengths),
        luck=at_target.loss - limit.expansion.loss,
        excess={name: np.where(is_whole, values, np.nan) for name, values in excess.items()},
    )


def _excess(
    limit: Limit, losses: Losses, at_target: Expansion, beta: np.ndarray, at_edge: np.ndarray, n: int
) -> np.ndarray:
    """c(θ̂) − c(θ*): its quadratic, which the population gives, plus a remainder measured on other replicates' rows.

    Those rows are independent of θ̂, so the result is unbiased, and only the cubic remainder carries their noise.
    """
    step = np.where(limit.is_moving & ~at_edge, beta - limit.beta, 0.0)
    step *= (limit.expansion.change(step) < _NEAR)[..., None]
    shifts = range(1, min(-(-_TEST_ROWS // n) + 1, len(beta)))
    tested = Expansion(*(sum(np.roll(one, -shift, axis=0) for shift in shifts) / len(shifts) for one in at_target))  # type: ignore[arg-type]
    measured = sum(losses.at(beta, shift) for shift in shifts) / len(shifts) - tested.loss
    return limit.expansion.change(step) + measured - tested.change(step)
