"""Candidates on new samples, and their mean losses there. Arrays are (S, C, ...): samples by candidates."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlik.data.dataset import Dataset
from jaxlik.engine.passes.sums import Order
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.objective import TiledData


def rebound(batch: Batch, dataset: Dataset) -> Batch:
    """Every member of `batch` on every source of `dataset`.

    Levels and the state of transforms are kept, so that a coefficient means the same in every sample.
    """
    sources, count = len(dataset.lengths), len(batch)
    layout = replace(batch.layout, binding=replace(batch.layout.binding, dataset=dataset, shared={}))
    members = batch.take(np.tile(np.arange(count), sources))
    return replace(members, layout=layout, source=np.repeat(np.arange(sources), count))


class Expansion(NamedTuple):
    """The mean loss of a row around some β, to second order."""

    loss: np.ndarray
    score: np.ndarray
    information: np.ndarray

    def change(self, step: np.ndarray) -> np.ndarray:
        curved = np.einsum("...ij,...j->...i", self.information, step)
        return ((curved / 2 - self.score) * step).sum(axis=-1)


class Losses:
    """The tiled rows of a `rebound` batch."""

    def __init__(self, batch: Batch) -> None:
        batch, sources = replace(batch, penalty=None), len(batch.dataset.lengths)
        self._shape, self._n = (sources, len(batch) // sources), int(batch.lengths[0])
        with batch.backend.computing():
            self._problem = replace(TiledData.of(batch, whitens=False).problem(batch), is_large=True)

    def _means(self, beta: np.ndarray, order: Order, shift: int = 0) -> list[np.ndarray]:
        problem = replace(self._problem, source=(self._problem.source + shift) % self._shape[0])
        beta = np.broadcast_to(beta, (*self._shape, beta.shape[-1])).reshape(len(problem), beta.shape[-1])
        with problem.backend.computing():
            sums = problem.sums(beta, order)
        return [one.reshape(self._shape + one.shape[1:]) / self._n for one in sums if one is not None]

    def at(self, beta: np.ndarray, shift: int = 0) -> np.ndarray:
        """The mean loss of each β, on the sample `shift` places on. It is infinite outside the support."""
        loss = -self._means(beta, Order.VALUE, shift)[0]
        return np.where(np.isnan(loss), np.inf, loss)

    def around(self, beta: np.ndarray) -> Expansion:
        if not beta.shape[-1]:
            return Expansion(self.at(beta), np.zeros((*self._shape, 0)), np.zeros((*self._shape, 0, 0)))
        value, score, information = self._means(beta, Order.NEWTON)
        return Expansion(-value, score, information)
