"""The loss, −log density, of each row under fitted candidates, a block of candidates at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlik.data.dataset import Dataset
from jaxlik.fitting.batch import Batch, Effort
from jaxlik.fitting.evaluate import evaluate
from jaxlik.fitting.tracing import Query
from jaxlik.inference.meat import independent_parts
from jaxlik.selection.resampling import need_memory

BLOCK = 2**21  # numbers in one block


class Losses(NamedTuple):
    """Arrays are (m or 1, n), over the rows of each member's source, and 0 in those that do not count."""

    values: np.ndarray  # infinite where the density is 0 or undefined
    count: np.ndarray  # type: ignore[assignment]
    weight: np.ndarray | None
    cluster: np.ndarray | None

    @property
    def mass(self) -> np.ndarray:
        return self.count if self.weight is None else self.count * self.weight

    @property
    def total(self) -> np.ndarray:
        return (self.values * self.mass).sum(axis=1)

    def deviations(self, lags: int | None) -> np.ndarray:
        """(m, ·): independent parts of the error in `total`, so that their products sum to its covariances."""
        centred = self.values - (self.total / self.mass.sum(axis=1))[:, None]
        centred *= 1.0 if self.weight is None else self.weight
        return independent_parts(centred, self.count, self.cluster, lags)


def blocks(lengths: np.ndarray, costs: np.ndarray | int = 1) -> Iterator[np.ndarray]:
    """Positions in `lengths`, like with like, so that an array of positions × cost × length is about a block."""
    order, start = np.argsort(lengths, kind="stable"), 0
    lengths, costs = np.maximum(lengths[order], 1), np.broadcast_to(costs, len(order))[order]
    while start < len(order):
        ahead = slice(start, start + BLOCK // lengths[start] + 1)
        sizes = np.arange(1, len(lengths[ahead]) + 1) * np.maximum.accumulate(costs[ahead]) * lengths[ahead]
        stop = start + max(int(np.searchsorted(sizes, BLOCK, side="right")), 1)
        yield np.sort(order[start:stop])
        start = stop


def losses_of(batch: Batch, beta: np.ndarray) -> Iterator[tuple[np.ndarray, Losses]]:
    """Some members' positions, and their losses at β. An undetermined coordinate counts as 0."""
    need_memory(batch, "Comparing losses row by row")
    query = Query(batch.layout.model.density.logpdf)
    # One tile for all the blocks means one compiled pass.
    batch = replace(batch, effort=Effort())
    batch = replace(batch, pinned=batch.tiling)
    for index in blocks(batch.lengths):
        logpdf = evaluate(batch.take(index), query, np.nan_to_num(beta[index]))
        count, weight, cluster = _dense(batch.dataset, batch.source[index])
        values = np.where(count > 0, np.where(np.isnan(logpdf), np.inf, -logpdf), 0.0)
        yield index, Losses(values, count, weight, cluster)


def _dense(dataset: Dataset, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """The counts, weights and clusters of the sources' rows."""
    distinct, owner = np.unique(sources, return_inverse=True)
    part = dataset.part(distinct, dataset.is_grouped)
    is_real = np.arange(part.lengths.max()) < part.lengths[: None if part.is_ragged else 1, None]

    def dense(values: np.ndarray) -> np.ndarray:
        if part.is_ragged:
            values, flat = np.zeros(is_real.shape, values.dtype), values
            values[is_real] = flat[0]
        return values if len(values) == 1 else values[owner]

    count = dense(np.ones((1, is_real.sum())) if part.count is None else part.count)
    return count, *(None if one is None else dense(one) for one in (part.weight, part.cluster))  # type: ignore[return-value]
