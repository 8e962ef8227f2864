"""Solve a batch a chunk at a time, keep a few numbers for each member, and return to the maxima on request."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.passes.problem import Problem
from jaxlik.engine.passes.sums import Order
from jaxlik.engine.passes.whiten import ALIASED
from jaxlik.engine.runtime.backend import as_run, take
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.engine.runtime.progress import Progress
from jaxlik.engine.runtime.threads import one_blas_thread
from jaxlik.engine.solve.driver import Maximum, Status, assign
from jaxlik.errors import InputError
from jaxlik.fitting.batch import Batch, computing
from jaxlik.fitting.large import solve_member
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.objective import Coordinates, Ground
from jaxlik.fitting.search import Search, order_of
from jaxlik.fitting.starts import Starts


class Outcome(NamedTuple):
    """What is kept of each member. Arrays are (m,) or (m, P)."""

    status: np.ndarray
    beta: np.ndarray  # where the solver stopped
    loglik: np.ndarray
    n: np.ndarray
    trace: np.ndarray  # tr(J⁻¹K), with 1 for each coordinate at an edge
    variance: np.ndarray  # of the reported coordinates, by the default covariance
    model_variance: np.ndarray
    is_active: np.ndarray  # the coordinates that count in k
    is_aliased: np.ndarray  # those of them that the design or the density leaves undetermined
    at_edge: np.ndarray
    blame: np.ndarray  # ±1 for the coordinates at fault: the way that they run
    clusters: np.ndarray
    maxima: np.ndarray  # how many distinct ones the starts met
    needs_exact: np.ndarray  # whether gammaln met a negative argument
    is_leveraged: np.ndarray  # these two are filled in where the batch `checks_leverage` and it may be high
    loo_charge: np.ndarray
    trace_error: np.ndarray  # the Monte Carlo error of a trace that is estimated without matrices

    @classmethod
    def blank(cls, members: int, size: int) -> "Outcome":
        require_memory(members * (28.0 * size + 56), f"The results of {members:,} fits")
        number, vector = (lambda: np.full(members, np.nan)), (lambda: np.full((members, size), np.nan, order="F"))
        flags = lambda dtype=bool: np.zeros((members, size), dtype, order="F")
        status, counts = np.full(members, Status.INVALID, np.int8), np.zeros(members, np.int32)
        first = status, vector(), number(), number(), number(), vector(), vector(), flags(), flags(), flags()
        return cls(*first, flags(np.int8), number(), counts, counts != 0, counts != 0, number(), np.zeros(members))


@dataclass(frozen=True, eq=False)
class Solution:
    batch: Batch
    outcome: Outcome
    faults: dict[int, str]  # why a source's data cannot be used
    kept: list[Maxima] | None = field(default=None, repr=False)  # if they are small enough to keep

    def __len__(self) -> int:
        return len(self.batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return Solution, (self.batch, self.outcome, self.faults)

    def take(self, index: np.ndarray) -> "Solution":
        return Solution(self.batch.take(index), Outcome(*(one[index] for one in self.outcome)), self.faults)

    def all_maxima(self) -> Iterator[Maxima]:
        """The members that have usable data, a chunk at a time. Call it under `computing`."""
        if self.kept is not None:
            yield from self.kept
            return
        batch, outcome = self.batch, self.outcome
        if batch.is_matrix_free:
            raise batch.no_matrices()
        if outcome.needs_exact.any():
            batch = replace(batch, layout=replace(batch.layout, is_fast=False))
        for index, part, _, problem, coordinates in _posed(batch, None):
            phi, at_edge, status = coordinates.phi(outcome.beta[index]), outcome.at_edge[index], outcome.status[index]
            held = replace(problem, members=problem.members._replace(free=coordinates.is_free & ~at_edge))
            maxima = Maxima(
                part, index, problem, coordinates, _at(held, phi, status, at_edge, order_of(batch)), outcome.n[index]
            )
            change = np.abs(maxima.maximum.value + maxima.penalty[0] - outcome.loglik[index])
            if (maxima.is_ranked & ~(change <= 1e-4 + 1e-9 * np.abs(outcome.loglik[index]))).any():
                raise InputError("The data, or a value that the density reads, have changed since the fit. Fit again.")
            yield maxima

    def require_same_density(self) -> None:
        """Refuse to go on if a value that the density reads from outside has changed the likelihood."""
        layout = replace(self.batch.layout)
        with computing(self.batch.backend):
            if layout.traced is not self.batch.layout.traced and not self.batch.is_matrix_free:
                for _ in replace(self, batch=replace(self.batch, layout=layout), kept=None).all_maxima():
                    pass

    def with_leave_one_out(self, wanted: np.ndarray) -> np.ndarray:
        """`loo_charge`, filled in for the `wanted` members too."""
        outcome = self.outcome
        is_due = wanted & np.isnan(outcome.loo_charge) & (outcome.status <= Status.BOUNDARY)
        if is_due.any():
            due = np.flatnonzero(is_due)
            solution, position = (self, np.arange(len(self))) if self.kept or is_due.all() else (self.take(due), due)
            with computing(self.batch.backend):
                for maxima in solution.all_maxima():
                    members = position[maxima.index]
                    outcome.is_leveraged[members], outcome.loo_charge[members] = maxima.leave_one_out()
        return outcome.loo_charge


def _at(problem: Problem, phi: np.ndarray, status: np.ndarray, at_edge: np.ndarray, order: Order) -> Maximum:
    if phi.shape[1]:
        value, _, information, meat, peak = problem.sums(phi, order)
    else:
        value, peak = problem.sums(phi, Order.VALUE).value, None
        information = meat = np.zeros((len(phi), 0, 0))
    return Maximum(phi, status, value, information, meat, peak, at_edge, np.zeros_like(phi))


def _posed(batch: Batch, record: Solution | None) -> Iterator[tuple[np.ndarray, Batch, Starts, Problem, Coordinates]]:
    """Each chunk's usable members. The others are noted in `record`."""
    starts = None
    for index in batch.chunks():
        part = batch if len(index) == len(batch) and (np.diff(index) == 1).all() else batch.take(index)
        if not part.lengths.any():
            if record is not None:
                record.faults.update(dict.fromkeys(part.source.tolist(), "It has no complete rows."))
                record.outcome.n[index] = 0
            continue
        if starts is None or not starts.ground.serves(part):
            starts = None  # frees the last chunk's rows first
            starts = Starts(Ground.of(part, batch.tiling, batch.is_ragged))
        ground = starts.ground
        problem, coordinates = ground.pose(part, batch.is_large)
        if record is not None:
            record.faults.update({int(ground.sources[i]): text for i, text in ground.inputs.faults.items()})
            record.outcome.n[index] = ground.sizes[problem.source]
            record.outcome.is_active[index] = coordinates.is_active
        if ground.inputs.faults:
            usable = np.flatnonzero(~np.isin(problem.source, list(ground.inputs.faults)))
            if not len(usable):
                continue
            index, part, problem, coordinates = (
                index[usable],
                part.take(usable),
                problem.take(usable),
                take(coordinates, usable),
            )
        yield index, part, starts, problem, coordinates


def solve(batch: Batch, progress: Progress | None = None, *, keep: bool = True) -> Solution:
    """Fit every member. With `keep`, a batch of one chunk holds on to its tiles, for later questions."""
    solution = Solution(batch, Outcome.blank(len(batch), batch.layout.size), {})
    outcome, kept, done = solution.outcome, [], 0
    blas: Any = one_blas_thread if batch.layout.size < 200 else nullcontext()
    with computing(batch.backend), blas, progress or Progress(len(batch)) as progress:
        if batch.is_matrix_free:
            return _solve_without_matrices(solution, progress)
        for index, part, starts, problem, coordinates in _posed(batch, solution):
            problem = replace(problem, on_pass=progress.refresh)
            if batch.layout.size:
                maximum, outcome.maxima[index], needs_exact = Search(part, starts, problem, coordinates).run()
                outcome.needs_exact[index] = needs_exact
            else:
                none = np.zeros((len(index), 0))
                maximum = _at(problem, none, np.zeros(len(index), np.int8), none != 0, Order.VALUE)
                maximum.status[~np.isfinite(maximum.value)] = Status.INVALID
            if outcome.needs_exact[index].any():
                problem = replace(problem, likelihood=replace(batch.layout, is_fast=False).likelihood)
            maxima = Maxima(part, index, problem, coordinates, maximum, outcome.n[index])
            _record(outcome, maxima, take(starts.ground.upper, problem.source))
            kept = [maxima.without_progress()] if keep and not done else []
            done += len(index)
            progress.advance(len(index))
        progress.advance(len(batch) - done)
    return replace(solution, kept=kept or None)


def _solve_without_matrices(solution: Solution, progress: Progress) -> Solution:
    for member, source in enumerate(solution.batch.source.tolist()):
        fields = solve_member(solution.batch.take(np.array([member])), progress.refresh)
        if isinstance(fields, str):
            solution.faults[source], fields = fields, {"n": 0}
        for name, value in fields.items():
            getattr(solution.outcome, name)[member] = value
        progress.advance(1)
    return solution


def _record(outcome: Outcome, maxima: Maxima, upper: np.ndarray | None) -> None:
    maximum, coordinates, index = maxima.maximum, maxima.coordinates, maxima.index
    is_aliased = np.broadcast_to(coordinates.is_active & ~coordinates.is_free, maximum.position.shape)
    maximum.status[is_aliased.any(axis=1) & (maximum.status != Status.INVALID)] = Status.SINGULAR
    (meat, clusters), spread = maxima.default_meat, maxima.spread
    trace = np.where(maxima.is_ranked, linalg.diagonal(meat).sum(axis=1) + maximum.at_edge.sum(axis=1), np.nan)
    # Rounding can leave a variance that is truly 0 just below it.
    variance = np.maximum((linalg.product(spread, meat) * spread).sum(axis=2), 0.0)
    loglik = np.where(maximum.status == Status.INVALID, np.nan, maximum.value + maxima.penalty[0])
    fields = maximum.status, maxima.beta, loglik, None, trace, variance, (spread * spread).sum(axis=2), None
    where = as_run(index)
    assign(outcome[:12], where, (*fields, is_aliased, maximum.at_edge, None, clusters))  # type: ignore[arg-type]
    troubled = np.flatnonzero(maximum.status)
    if len(troubled):
        outcome.blame[index[troubled]] = _blame(
            take(coordinates, troubled), take(upper, troubled), maximum.direction[troubled]
        )
    if maxima.batch.checks_leverage and len(doubtful := np.flatnonzero(maxima.may_be_leveraged())):
        outcome.is_leveraged[index[doubtful]], outcome.loo_charge[index[doubtful]] = maxima.take(
            doubtful
        ).leave_one_out()


def _blame(coordinates: Coordinates, upper: np.ndarray | None, direction: np.ndarray) -> np.ndarray:
    """The coordinates of β that account for a direction in φ, or else for the aliased columns."""
    norms = 1.0 if upper is None else np.sqrt((upper * upper).sum(axis=1))
    is_aliased = np.broadcast_to(coordinates.is_active & ~coordinates.is_free, direction.shape)
    change = linalg.apply(coordinates.forward, np.nan_to_num(direction * coordinates.is_free)) * norms
    blame = np.sign(change) * (np.abs(change) >= 0.1 * np.abs(change).max(axis=1, keepdims=True))
    partners = is_aliased
    if upper is not None:
        # Each aliased column is a combination of earlier ones, with these weights.
        mix = is_aliased * (1.5 + np.cos(np.arange(direction.shape[1]))) / np.where(norms > 0, norms, 1.0)
        partners = is_aliased | (
            np.abs(linalg.apply(coordinates.forward, linalg.apply(coordinates.backward, mix)) * norms) > ALIASED**0.5
        )
    return np.where(is_aliased.any(axis=1, keepdims=True), partners, blame)
