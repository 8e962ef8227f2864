"""Bootstrap replicates, as a batch whose members redraw their row counts or their responses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array, namespace
from jaxlik.engine.passes.derivatives import Terms
from jaxlik.engine.passes.problem import Problem
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.engine.runtime.progress import Progress
from jaxlik.engine.runtime.transfer import Packed
from jaxlik.engine.solve.driver import Status
from jaxlik.errors import FitWarning, InputError, check_whole, did_you_mean, warn
from jaxlik.fitting.batch import Batch, Redrawn
from jaxlik.fitting.evaluate import asking
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.objective import TiledData
from jaxlik.fitting.results import queries
from jaxlik.fitting.results.covariances import degrees, why_rows_are_tied
from jaxlik.fitting.results.prediction import simulated
from jaxlik.fitting.results.restricted import copies_of
from jaxlik.fitting.solve import Solution, solve
from jaxlik.fitting.support import require_declared_counts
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
    def of(cls, solution: Solution, kind: str | None, replicates: int, seed: int) -> "Resampler":
        check_whole("replicates", replicates, 2)
        check_whole("seed", seed, 0)
        batch, dataset = solution.batch, solution.batch.dataset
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
            if queries.sample(batch.layout.model.density).reads_tails:
                require_declared_counts(batch, solution.outcome, reads_tails=True)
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
                parts.append(np.array(function(solution)[: len(owner)]))
                has_failed = solution.outcome.status[: len(owner)] > Status.BOUNDARY
                parts[-1][has_failed] = np.nan
                np.add.at(self.failures, owner[has_failed], 1)
        self.tried += len(maxima) * self.replicates
        return np.concatenate(parts).reshape(len(maxima), self.replicates, *parts[0].shape[1:])

    def _batches(self, maxima: Maxima) -> Iterator[tuple[np.ndarray, Batch]]:
        """The replicates in order, as many at a time as memory holds the draws of; and the member that owns each."""
        batch, count, tiling, backend = maxima.batch, self.replicates, None, maxima.batch.backend
        if self.kind == "parametric":
            batch = with_real_response(_with_rows_repeated(batch), maxima.beta)
        longest = int(batch.lengths.max())
        step = max(backend.chunk_elements // (4 * longest), 1)
        step = -(-count // -(-count // step))  # equal parts waste no tile, and share their compiled code
        # A row with a frequency is drawn as so many copies, which only the host can do.
        drawer = backend.from_host if batch.dataset.frequency is not None and self.kind == "rows" else backend
        for index, piece in maxima.pieces(4.0 * longest * (count + maxima.size), backend.chunk_elements):
            for first in range(0, count, step):
                owner, replicate = np.repeat(index, step), np.tile(np.arange(first, first + step), len(index))
                streams = draws.streams(self.seed, batch.source[owner], np.minimum(replicate, count - 1))
                # From the edge of its domain, a parameter would feel no pull back.
                copies = copies_of(batch, owner, np.where(maxima.maximum.at_edge, 0.0, maxima.beta))
                if self.kind == "parametric":
                    copies = replace(copies, redrawn=Redrawn(response=_responses(copies, maxima.beta[owner], streams)))
                else:
                    factors, steps = drawer.run(_drawn, self.kind == "clusters", piece, streams, static=1)
                    copies = replace(copies, redrawn=Redrawn(factors), start=copies.start + steps.read())
                tiling = tiling or copies.tiling
                yield maxima.index[owner[replicate < count]], replace(copies, pinned=tiling)

    def warn(self) -> None:
        if failed := int(self.failures.sum()):
            warn(
                f"{failed:,} of {self.tried:,} bootstrap replicates have no verified maximum, and are left out, so the "
                "rest may understate the spread. The usual cause is a rare level or outcome that a replicate lacks.",
                FitWarning,
            )


def _cluster_codes(terms: Terms) -> Array:
    return jnp.broadcast_to(terms.tile.cluster, terms.shape)  # type: ignore[arg-type]


def _drawn(by_cluster: bool, maxima: Maxima, streams: Array) -> tuple[Array, Packed]:
    """For the replicates of all members: the factor on each row's count, and the first-order change in β.

    That one product of matrices saves them all a pass over the data.
    """
    xp, (scores, count) = namespace(streams), maxima.scores(by_cluster=by_cluster)
    scores, copies = (scores, (count > 0) * 1.0) if by_cluster else (scores * count[:, :, None], count)
    spread = lambda values: values if len(values) == 1 else xp.repeat(values, len(streams) // len(maxima), axis=0)
    copies = spread(copies[:1] if xp is np and (copies == copies[0]).all() else copies)
    factors = draws.resampled(streams, copies)
    factors = factors if xp is jnp or copies.max() <= 1 else factors / np.maximum(copies, 1)
    steps = factors.reshape(len(maxima), -1, factors.shape[1]) @ scores @ linalg.transpose(maxima.root_beta)
    if by_cluster:
        factors = xp.take_along_axis(factors, spread(maxima.problem.collect(_cluster_codes, maxima.phi)), axis=1)
    return factors, Packed.of(steps.reshape(len(factors), -1))


def _responses(batch: Batch, beta: np.ndarray, streams: np.ndarray) -> Array:
    """(m, n, ...) simulated responses, left where the rows are."""
    length, binding = int(batch.lengths.max()), batch.layout.binding
    bits = batch.backend.run(_bits, length, streams, static=1)
    batch = asking(batch, queries.sample(binding.model.density), [bits])
    problem = TiledData.of(batch, whitens=False, leading=[bits]).problem(batch)
    responses, has_fractions = batch.backend.run(_simulated, problem, beta)
    if binding.row_types[binding.model.response][1].kind != "f" and has_fractions.read():
        raise InputError("The response is stored as integers, which its simulated values are not. Make it float.")
    return responses


def _bits(length: int, streams: Array) -> Array:
    return draws.bits(streams, length)


def _simulated(problem: Problem, beta: Array) -> tuple[Array, Packed]:
    responses = namespace(beta).nan_to_num(problem.collect(Terms.plain_value, beta))
    return responses, Packed.of(responses.dtype.kind == "f" and (responses != responses.round()).any())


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
        cluster=None if dataset.cluster is None else np.asarray(dataset.cluster)[rows],
    )


def with_real_response(batch: Batch, beta: np.ndarray) -> Batch:
    """A continuous response may have been recorded as integers, which its simulated values are not."""
    binding, dataset = batch.layout.binding, batch.dataset
    response = binding.model.response
    support = binding.model.density.domain
    if binding.row_types[response][1].kind == "f" or (support is not None and support.kind == "discrete"):
        return batch
    if not (simulated(batch.take(np.zeros(1, int)), beta[:1], draws.streams(0)) % 1 > 0).any():
        return batch
    names = binding.columns[response].variables
    columns = {name: one._replace(stored=one.values * 1.0) for name, one in dataset.columns.items() if name in names}
    over = {name: one.astype(float) if name in names else one for name, one in dataset.over.items()}
    return _on(batch, columns=dataset.columns | columns, over=over)
