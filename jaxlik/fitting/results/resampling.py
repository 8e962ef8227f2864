"""Bootstrap replicates, as a batch whose members redraw their row counts or their responses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.runtime.backend import as_run
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.engine.runtime.progress import Progress
from jaxlik.engine.solve.driver import Status
from jaxlik.errors import FitWarning, InputError, check_whole, did_you_mean, warn
from jaxlik.fitting.batch import Batch, Redrawn
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.results import queries
from jaxlik.fitting.results.covariances import degrees, dense_rows, why_rows_are_tied
from jaxlik.fitting.results.prediction import simulated
from jaxlik.fitting.results.restricted import copies_of
from jaxlik.fitting.solve import Solution, solve
from jaxlik.inference import draws

_KINDS = ("rows", "clusters", "parametric")


@dataclass(eq=False)
class Resampler:
    """Refits the members of a batch, and counts the replicates that fail."""

    kind: str
    replicates: int
    seed: int
    failures: np.ndarray  # (m,)
    tried: int = 0

    @classmethod
    def of(cls, batch: Batch, kind: str | None, replicates: int, seed: int) -> "Resampler":
        check_whole("replicates", replicates, 2)
        check_whole("seed", seed, 0)
        dataset = batch.dataset
        kind = ("rows" if dataset.cluster is None else "clusters") if kind is None else kind
        if kind not in _KINDS:
            raise InputError(f"There is no bootstrap {kind!r}. {did_you_mean(kind, _KINDS)}")
        dataset.rows_of(batch.source[:1])  # refuses rows that are not in memory
        if kind == "parametric":
            if dataset.weights is not None:
                raise InputError(
                    "With sampling weights the model does not describe the sample, so it cannot simulate it."
                )
            if dataset.frequency in dataset.over:
                raise InputError("A frequency that differs by member cannot be simulated. Repeat the rows instead.")
            queries.sample(batch.layout.model.density)
        elif reason := why_rows_are_tied(batch):
            raise InputError(f"With {reason} the rows are a series, and cannot be resampled. Use the Wald intervals.")
        elif kind == "clusters" and dataset.cluster is None:
            raise InputError("The 'clusters' bootstrap needs a fit with cluster=.")
        return cls(kind, replicates, seed, np.zeros(len(batch), int))

    def work(self, size: int) -> float:
        """The numbers that one member's replicates take."""
        return self.replicates * (6.0 * size + 16)

    def degrees(self, clusters: np.ndarray) -> np.ndarray:
        return degrees(clusters, "cluster" if self.kind == "clusters" else "sandwich")

    def refit(self, maxima: Maxima, function: Callable[[Solution], np.ndarray]) -> np.ndarray:
        """(m, replicates, ...): a function of the solved replicates, which is NaN for those without a maximum."""
        require_memory(8 * len(maxima) * self.work(maxima.phi.shape[1]), f"{self.replicates:,} replicates")
        parts = []
        with Progress(len(maxima) * self.replicates, "Bootstrap") as progress:
            for owner, batch in self._batches(maxima):
                solution = solve(batch, progress)
                parts.append(function(solution))
                has_failed = solution.outcome.status > Status.BOUNDARY
                parts[-1][has_failed] = np.nan
                np.add.at(self.failures, owner[has_failed], 1)
        self.tried += len(maxima) * self.replicates
        return np.concatenate(parts).reshape(len(maxima), self.replicates, *parts[0].shape[1:])

    def _batches(self, maxima: Maxima) -> Iterator[tuple[np.ndarray, Batch]]:
        """The replicates in order, as many at a time as memory holds the draws of; and the member that owns each."""
        batch, count, tiling = maxima.batch, self.replicates, None
        if self.kind == "parametric":
            batch = _with_real_response(_with_rows_repeated(batch), maxima.beta)
        longest = int(batch.lengths.max())
        step = max(batch.backend.chunk_elements // (4 * longest), 1)
        step = -(-count // -(-count // step))  # equal parts waste no tile
        for index, piece in maxima.pieces(4.0 * longest * (count + maxima.phi.shape[1])):
            scores = None if self.kind == "parametric" else piece.scores()
            for first in range(0, count, step):
                owner, replicate = np.meshgrid(index, np.arange(first, min(first + step, count)), indexing="ij")
                owner, streams = owner.ravel(), draws.streams(self.seed, batch.source[owner.ravel()], replicate.ravel())
                # From the edge of its domain, a parameter would feel no pull back.
                copies = copies_of(batch, owner, np.where(maxima.maximum.at_edge, 0.0, maxima.beta))
                if scores is None:
                    drawn = Redrawn(response=np.nan_to_num(simulated(copies, maxima.beta[owner], streams)))
                else:
                    drawn = Redrawn(self._counts(piece.batch, scores[1], streams))
                    copies = replace(copies, start=copies.start + _first_steps(piece, *scores, drawn.count))
                copies = replace(copies, redraw=partial(_stored, drawn), ids=np.arange(len(owner)))
                # All parts share the first one's compiled code.
                tiling = tiling or copies.tiling
                yield maxima.index[owner], replace(copies, pinned=tiling)

    def _counts(self, batch: Batch, copies: np.ndarray, streams: np.ndarray) -> np.ndarray:
        """(replicates of all members, n): the factor on each row's count, given those (m, n) `copies`."""
        spread = lambda values: values if len(values) == 1 else np.repeat(values, len(streams) // len(batch), axis=0)
        if self.kind == "rows":
            copies = spread(copies[:1] if (copies == copies[0]).all() else copies)
            drawn = draws.resampled(streams, copies)
            return drawn if batch.dataset.frequency is None else drawn / np.maximum(copies, 1)
        codes = np.broadcast_to(batch.dataset.cluster[dense_rows(batch)], copies.shape)  # type: ignore[index]
        is_present = np.zeros((len(copies), codes.max() + 1))
        is_present[np.nonzero(copies)[0], codes[copies > 0]] = 1
        return np.take_along_axis(draws.resampled(streams, spread(is_present)), spread(codes), axis=1)

    def warn(self) -> None:
        if failed := int(self.failures.sum()):
            warn(
                f"{failed:,} of {self.tried:,} bootstrap replicates have no verified maximum, and are left out, so the "
                "rest may understate the spread. The usual cause is a rare level or outcome that a replicate lacks.",
                FitWarning,
            )


def _stored(drawn: Redrawn, ids: np.ndarray, length: int) -> Redrawn:
    rows = as_run(ids)
    return Redrawn(*(None if one is None else one[rows, :length] for one in drawn))


def _first_steps(maxima: Maxima, scores: np.ndarray, copies: np.ndarray, factors: Any) -> np.ndarray:
    """Each replicate's first-order change in β. One product of matrices saves them all a pass over the data."""
    standard = factors.reshape(len(maxima), -1, factors.shape[1]) @ (scores * copies[:, :, None])
    return (standard @ linalg.transpose(maxima.root_beta)).reshape(len(factors), -1)


def _on(batch: Batch, **changes: object) -> Batch:
    binding = replace(batch.layout.binding, dataset=replace(batch.dataset, **changes), shared={})  # type: ignore[arg-type]
    return replace(batch, layout=replace(batch.layout, binding=binding))


def _with_rows_repeated(batch: Batch) -> Batch:
    """Each copy of a row gets a response of its own, so each must be a row."""
    dataset = batch.dataset
    if dataset.frequency is None:
        return batch
    copies = dataset.columns[dataset.frequency].values.astype(np.int64)
    require_memory(8.0 * copies.sum() * (len(dataset.columns) + 2), "A row for every copy")
    rows, ends = np.repeat(np.arange(dataset.length), copies), np.concatenate([[0], np.cumsum(copies)])
    return _on(
        batch,
        columns={name: column.take(rows) for name, column in dataset.columns.items()},
        length=len(rows),
        lengths=ends[dataset.starts + dataset.lengths] - ends[dataset.starts],
        positions=dataset.position(rows),
        frequency=None,
        cluster=None if dataset.cluster is None else dataset.cluster[rows],
    )


def _with_real_response(batch: Batch, beta: np.ndarray) -> Batch:
    """A continuous response may have been recorded as integers, which its simulated values are not."""
    binding, dataset = batch.layout.binding, batch.dataset
    response = binding.model.response
    if binding.row_types[response][1].kind == "f":
        return batch
    if not (simulated(batch.take(np.zeros(1, int)), beta[:1], draws.streams(0)) % 1 > 0).any():
        return batch
    names = binding.columns[response].variables
    columns = {name: one._replace(values=one.values * 1.0) for name, one in dataset.columns.items() if name in names}
    over = {name: one * 1.0 if name in names else one for name, one in dataset.over.items()}
    return _on(batch, columns=dataset.columns | columns, over=over)
