"""Candidates on new samples, and their mean losses there. Arrays are (S, C, ...): samples by candidates."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlik.data.dataset import Dataset
from jaxlik.engine.passes.problem import Members, Problem
from jaxlik.engine.passes.rows import Rows
from jaxlik.engine.passes.sums import Order
from jaxlik.fitting.batch import Batch, computing
from jaxlik.fitting.layout import Layout


def rebound(batch: Batch, dataset: Dataset) -> Batch:
    """Every member of `batch` on every source of `dataset`.

    Levels and the state of transforms are kept, so that a coefficient means the same in every sample.
    """
    sources, count = len(dataset.lengths), len(batch)
    layout = Layout(replace(batch.layout.binding, dataset=dataset, shared={}))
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
        layout, sources = replace(batch.layout, is_fast=False), np.arange(len(batch.dataset.lengths))
        self._shape, self._n = (len(sources), len(batch) // len(sources)), int(batch.lengths[0])
        with computing(batch.backend):
            sample = layout.sample(layout.binding.inputs(sources, batch.is_ragged))
            rows = Rows.of(sample, batch.tiling).placed(batch.backend)
            members = Members(np.ones((1, layout.size), bool), layout.constants(batch.constants))
            self._problem = Problem(layout.likelihood, rows, batch.source, members, batch.backend, is_large=True)

    def _means(self, beta: np.ndarray, order: Order, shift: int = 0) -> list[np.ndarray]:
        problem = replace(self._problem, source=(self._problem.source + shift) % self._shape[0])
        beta = np.broadcast_to(beta, (*self._shape, beta.shape[-1])).reshape(len(problem), beta.shape[-1])
        with computing(problem.backend):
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
