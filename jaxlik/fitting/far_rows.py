"""A covariate's value that is far beyond all others, such as a code for missing, can pass for separation.

Whitened, the other rows' values then differ only by rounding, and the far row's pull fades as a separated one's does.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlik.engine.arrays import members_of, put
from jaxlik.engine.solve.driver import Status
from jaxlik.fitting.batch import Batch, Effort, Redrawn
from jaxlik.fitting.outcome import Outcome

_FAR = 1e4  # typical distances from the median


def _far_rows(batch: Batch) -> np.ndarray:
    dataset, binding = batch.dataset, batch.layout.binding
    is_far, response = np.zeros(dataset.length, bool), binding.columns[binding.model.response].variables
    encoders = [*binding.columns.values(), *binding.designs.values()]
    for name in {name for one in encoders for name in one.variables if name in dataset.columns} - set(response):
        if (column := dataset.columns[name]).levels is None:
            values = np.asarray(column.values, float)
            distance = np.abs(values - np.median(values[:: len(values) // 2**16 | 1], axis=0))
            some = distance[:: len(values) // 2**16 | 1]
            typical = np.median(some[some > 0]) if some.any() else np.inf
            is_far |= (distance > _FAR * typical).reshape(len(values), -1).any(axis=1)
    return is_far


def rescued(batch: Batch, outcome: Outcome, solve: Callable[..., Any]) -> tuple[Batch, Outcome] | None:
    """Fit troubled members without their far rows, and from there with them, unwhitened. None if that gains nothing."""
    is_troubled = ((outcome.status > Status.BOUNDARY) & (outcome.status < Status.INVALID)) | (outcome.limits > 0)
    is_usable = batch.layout.binding.sample is None and batch.layout.model.density.rowwise and not batch.is_matrix_free
    if not (is_usable and is_troubled.any() and (is_far := _far_rows(batch)).any()):
        return None
    starts, seen = batch.dataset.starts[batch.source], np.concatenate([[0], np.cumsum(is_far)])
    members = np.flatnonzero(is_troubled & (seen[starts + batch.lengths] > seen[starts]))
    plain, found = replace(batch, layout=replace(batch.layout, whitens=False)), None
    step = max(batch.backend.chunk_elements // (4 * int(batch.lengths.max())), 1)
    for index in np.split(members, range(step, len(members), step)) if len(members) else ():
        some = replace(batch.take(index), pinned=None)
        rows = np.minimum(starts[index, None] + np.arange(some.lengths.max()), len(is_far) - 1)
        near = solve(replace(some, redrawn=Redrawn(1.0 * ~is_far[rows])), keep=False).outcome
        again = replace(some, layout=plain.layout, start=np.nan_to_num(near.beta), effort=Effort())
        again = solve(again, keep=False).outcome
        is_better = (again.status <= Status.BOUNDARY) & ~(again.loglik < outcome.loglik[index] - 1e-6)
        if is_better.any():
            better = members_of(again, np.flatnonzero(is_better))
            found = put(found or jax.tree.map(np.array, outcome), index[is_better], better)
    return found and (plain, found)
