"""K-fold cross-validation. The folds of all candidates and keys are members of a few batches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxlik.engine.runtime.progress import Progress
from jaxlik.engine.solve.driver import Status
from jaxlik.fitting.solve import solve
from jaxlik.selection.batches import CandidateBatch, CandidateFits
from jaxlik.selection.losses import losses_of
from jaxlik.selection.resampling import Piece, Resample, in_groups, matches, partition


def held_out_losses(batches: Sequence[CandidateBatch], folds: int, seed: int) -> list[np.ndarray]:
    """For each batch, (m,): the loss of every row under the fit to the other folds, summed.

    A fold's fit is used wherever it stopped, so one that separates its rows pays for it on the rest.
    """
    fitted = CandidateFits(batches)
    dataset, ranked = fitted.dataset, [np.flatnonzero(x.solution.outcome.is_ranked) for x in batches]
    members = np.bincount(fitted.source[fitted.is_verified], minlength=len(dataset.lengths))
    totals, is_split = [np.zeros(len(one.batch)) for one in batches], members > 0

    def pairs() -> Iterator[tuple[Piece, ...]]:
        for source in np.flatnonzero(members).tolist():
            whole = Piece.whole(dataset, source)
            count = min(folds, whole.units)
            for rest, part in partition(whole, np.full(count, 1 / count), dataset.lags, seed):
                is_split[source] &= len(rest.rows) > 0
                if len(rest.rows) and len(part.rows):
                    # The folds are made, and nothing else here depends on clusters.
                    yield rest._replace(cluster=None), part._replace(cluster=None)

    with Progress(int(members.sum()) * folds, "Cross-validating") as progress:
        for group in in_groups(pairs(), members):
            training, test = (Resample.of(replace(dataset, lags=None), pieces) for pieces in zip(*group))
            # Each fold's weights were scaled to mean 1, and its loss is wanted on the scale of all the rows.
            scale = np.array([1.0 if x.weight is None else np.average(x.weight, weights=x.count) for _, x in group])
            for candidates, usable, total in zip(batches, ranked, totals):
                index, piece = matches(candidates.batch.source[usable], training.parents)
                if not len(index):
                    continue
                member = usable[index]
                batch, outcome = candidates.batch.take(member), candidates.solution.outcome
                batch = replace(batch, checks_leverage=False, pinned=None)
                if batch.layout.size and not (outcome.at_edge | outcome.is_lost)[member].any():
                    batch = replace(batch, start=outcome.beta[member], effort=batch.effort._replace(starts=1))
                elif batch.effort.starts > 1:
                    batch = replace(batch, start=outcome.beta[member])
                found = solve(training.moved(batch, piece), progress, keep=False).outcome
                np.add.at(total, member[found.status == Status.INVALID], np.nan)
                for some, losses in losses_of(test.moved(batch, piece), found.beta):
                    np.add.at(total, member[some], losses.total * scale[piece[some]])
    return [np.where(is_split[one.batch.source], total, np.nan) for one, total in zip(batches, totals)]
