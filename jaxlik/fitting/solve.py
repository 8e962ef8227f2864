"""Solve a batch a chunk at a time, keep a few numbers for each member, and return to the maxima on request."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxlik.engine.arrays import as_run, is_all, members_of, put
from jaxlik.engine.passes.sums import Order
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.engine.runtime.progress import Progress
from jaxlik.engine.runtime.threads import one_blas_thread
from jaxlik.engine.solve.driver import Maximum, Status
from jaxlik.errors import InputError
from jaxlik.fitting.audit import Altered, audit
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.deletion import beyond_one_step
from jaxlik.fitting.far_rows import rescued
from jaxlik.fitting.large import solve_member
from jaxlik.fitting.limits import with_limits
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.objective import TiledData
from jaxlik.fitting.outcome import Outcome, outcome_of
from jaxlik.fitting.search import find, order_of
from jaxlik.fitting.support import require_declared_counts


@dataclass(frozen=True, eq=False)
class Solution:
    """A record of plain arrays, and a handle on the data for whatever is computed on request."""

    batch: Batch
    outcome: Outcome
    faults: dict[int, str]  # why a source's data cannot be used
    is_selected: bool = False  # whether the members came out of a selection, which their errors ignore
    # The maxima, with their tiles, once they are made; None if they are too large to keep.
    kept: list[Maxima] | None = field(default_factory=list, repr=False)
    origin: tuple[Maxima, np.ndarray] | None = field(default=None, repr=False)  # maxima that include these, and where

    def __len__(self) -> int:
        return len(self.batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return Solution, (self.batch, self.outcome, self.faults, self.is_selected)

    def take(self, index: np.ndarray) -> "Solution":
        origin = self.origin and (self.origin[0], self.origin[1][index])
        if self.kept and is_all(self.kept[0].index, len(self)):
            origin = self.kept[0], index
        batch, outcome = self.batch.take(index), members_of(self.outcome, index)
        return Solution(batch, outcome, self.faults, self.is_selected, origin=origin)

    def all_maxima(self) -> Iterator[Maxima]:
        """The members that have usable data, a chunk at a time, wherever they are. Call it while `computing`."""
        if self.origin is not None and self.kept == []:
            self.kept.append(replace(Maxima.on_host(*self.origin), batch=self.batch, index=np.arange(len(self))))
        if self.kept:
            yield from self.kept
            return
        batch, outcome, count = self.batch, self.outcome, 0
        if batch.is_matrix_free:
            raise batch.no_matrices()
        for index, part, tiled, source in _chunks(batch):
            maxima = _at(tiled, part, source, index, members_of(outcome, index))
            change = np.abs(maxima.maximum.value + maxima.penalty[0] - outcome.loglik[index])
            if (maxima.is_ranked & ~(change <= 1e-4 + 1e-9 * np.abs(outcome.loglik[index]))).any():
                raise InputError("The data have changed since the fit. Fit again.")
            count += 1
            yield maxima
        if self.kept is not None and count == 1:
            self.kept.append(maxima)

    def on_host(self) -> Iterator[Maxima]:
        """The same in NumPy."""
        if self.kept:
            self.kept[0] = self.kept[0].on_host()
        return self.all_maxima()

    def with_leave_one_out(self, wanted: np.ndarray) -> np.ndarray:
        """`loo_charge`, filled in for the `wanted` members too."""
        outcome = self.outcome
        is_due = wanted & np.isnan(outcome.loo_charge) & outcome.is_ranked
        if len(due := np.flatnonzero(is_due)):
            solution, position = (self, np.arange(len(self))) if self.kept or is_due.all() else (self.take(due), due)
            with self.batch.backend.computing():
                for maxima in solution.all_maxima():
                    _leave_one_out(outcome, maxima, position[maxima.index], is_due[position[maxima.index]])
        return outcome.loo_charge


def _leave_one_out(outcome: Outcome, maxima: Maxima, members: np.ndarray, is_due: np.ndarray) -> None:
    due, size = np.flatnonzero(is_due), maxima.size
    most = max(maxima.problem.backend.chunk_elements // (4 * maxima.clusters * size**2 + size**2 + 1), 1)
    for index in np.array_split(due, -(-len(due) // most)) if len(due) else ():
        found = maxima.fetch(Maxima.leave_one_out, index)
        outcome.is_leveraged[members[index]], outcome.loo_charge[members[index]] = found
        if len(high := index[found[0]]):
            outcome.loo_charge[members[high]] += beyond_one_step(maxima.on_host(high), solve)


def _at(tiled: TiledData, part: Batch, source: np.ndarray, index: np.ndarray, known: Outcome) -> Maxima:
    """The maxima where they are `known` to be."""
    problem, coordinates, _ = tiled.pose(part, source, on_host=True)
    phi, none = coordinates.phi(known.beta), np.zeros((len(part), 0, 0))
    sums = problem.holding(known.at_edge).sums(phi, order_of(part) if phi.shape[1] else Order.VALUE)
    information, meat = (sums.information, sums.meat) if phi.shape[1] else (none, none)
    status = np.where(np.isfinite(sums.value) | (phi.shape[1] > 0), known.status, np.int8(Status.INVALID))
    limits = (known.is_lost, known.limits) if known.limits.any() else ()
    maximum = Maximum(phi, status, sums.value, information, meat, sums.peak, known.at_edge, 0 * phi, *limits)
    return Maxima.of(part, index, problem, coordinates, maximum, tiled.inputs.sizes[source])


def _chunks(batch: Batch, note: Callable[..., None] = lambda *_: None) -> Iterator[tuple]:
    """Each chunk's usable members: their positions, their batch, their data, and which source each reads.

    `note` hears of any faults, with the chunk's positions, and its n and active coordinates.
    """
    tiled = None
    for index in batch.chunks():
        part = batch if is_all(index, len(batch)) else batch.take(index)
        if not (part.lengths[0] or part.lengths.any()):
            note(dict.fromkeys(part.source.tolist(), "It has no complete rows."), index, 0, False)
            continue
        if tiled is None or not tiled.serves(part):
            tiled = None  # frees the last chunk's rows first
            tiled = TiledData.of(part, batch)
        source = tiled.source_of(part)
        if tiled.inputs.faults:
            faults = {int(tiled.sources[i]): text for i, text in tiled.inputs.faults.items()}
            note(faults, index, tiled.inputs.sizes[source], tiled.is_active(part, source))
            if not len(usable := np.flatnonzero(~np.isin(source, list(tiled.inputs.faults)))):
                continue
            index, part, source = index[usable], replace(part, redrawn=None).take(usable), source[usable]
        yield index, part, tiled, source


def solve(batch: Batch, progress: Progress | None = None, *, keep: bool = True) -> Solution:
    """Fit every member. With `keep`, a batch of one chunk holds on to its tiles, for later questions."""
    with progress or Progress(len(batch)) as progress:
        try:
            found = _solve(batch, progress, keep)
        except Altered:
            found = _solve(replace(batch, layout=replace(batch.layout, is_edited=False)), progress, keep)
    if batch.start is None and batch.redrawn is None:
        if found.outcome.status.any() and (better := rescued(found.batch, found.outcome, solve)):
            found = Solution(*better, found.faults, kept=[] if keep else None)
        require_declared_counts(batch, found.outcome, reads_tails=False)
    return found


def _solve(batch: Batch, progress: Progress, keep: bool) -> Solution:
    count, size = len(batch), batch.layout.size
    require_memory(count * (36.0 * size + 56), f"The results of {count:,} fits")
    blank, outcome, faults, kept, done = cache(lambda: Outcome.blank(count, size)), None, {}, [], 0

    def note(found: dict[int, str], index: np.ndarray, n: Any, is_active: Any) -> None:
        faults.update(found)
        blank().n[index], blank().is_active[index] = n, is_active

    blas: Any = one_blas_thread if size < 200 else nullcontext()
    with batch.backend.computing(), blas:
        if batch.is_matrix_free:
            return _solve_without_matrices(Solution(batch, blank(), faults), progress)
        for index, part, tiled, source in _chunks(batch, note):
            maxima, found = _solve_chunk(tiled, part, source, index, faults)
            outcome = found if part is batch else put(blank(), as_run(index), found)
            if batch.checks_leverage and batch.redrawn is None:
                _leave_one_out(outcome, maxima, index, found.is_leveraged)
            kept, done = [maxima] * (not done), done + len(index)
            progress.advance(len(index))
        progress.advance(count - done)
    return Solution(batch, outcome or blank(), faults, kept=kept if keep else None)


def _solve_chunk(
    tiled: TiledData, part: Batch, source: np.ndarray, index: np.ndarray, faults: dict[int, str]
) -> tuple[Maxima, Outcome]:
    backend, count, some, met = part.backend, len(part), part, None
    sizes = tiled.inputs.sizes[as_run(source)]
    if not part.layout.size:
        maxima = _at(tiled, part, source, index, Outcome.blank(count, 0)._replace(status=np.zeros(count, np.int8)))
    else:
        # Members that are not one to a source come in any number, so they are padded to share compiled code.
        padded = None if count == len(tiled.sources) else backend.padded(np.arange(count))
        some = part if padded is None or len(padded) == count else replace(part, redrawn=None).take(padded)
        problem, coordinates, (maximum, met) = find(tiled, some, source if some is part else source[padded])
        maxima = Maxima.of(part, index, problem, coordinates, maximum, sizes if some is part else sizes[padded])
    # A refit reads rows that have passed.
    if part.start is None and (misread := audit(part, maxima.problem, maxima.phi, maxima.maximum.status)):
        faults.update((int(part.source[member]), text) for member, text in misread.items())
        status = put(maxima.maximum.status, np.array(list(misread)), Status.INVALID)
        maxima = replace(maxima, maximum=maxima.maximum._replace(status=status))

    def finished(maxima: Maxima) -> tuple[Maxima, Outcome]:
        arguments = maxima.for_program, tiled.whitening.upper, some.keep, met
        found, status = backend.run(outcome_of, part.checks_leverage, *arguments, static=1)
        found = jax.tree.map(lambda one: one[:count], found.read()).complete(sizes)
        return replace(maxima, maximum=maxima.maximum._replace(status=status)), found

    maxima, found = finished(maxima)
    is_level = (found.status == Status.DIVERGED) & (part.start is None)
    if is_level.any() and len(level := np.flatnonzero(is_level & np.isfinite(found.loglik))):
        limits = with_limits(maxima, level, order_of(part))
        return (maxima, found) if limits is None else finished(replace(maxima, maximum=limits))
    return maxima, found


def _solve_without_matrices(solution: Solution, progress: Progress) -> Solution:
    for member, source in enumerate(solution.batch.source.tolist()):
        fields = solve_member(solution.batch.take(np.array([member])))
        if isinstance(fields, str):
            solution.faults[source], fields = fields, {}
        for name, value in fields.items():
            getattr(solution.outcome, name)[member] = value
        progress.advance(1)
    return solution
