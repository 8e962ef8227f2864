"""Arrays with a row for each member of a solution: its criteria, and any function of its maximum."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import as_run
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.engine.runtime.threads import one_blas_thread
from jaxlik.fitting import robust
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.results.covariances import Conditional, Regressors, regressors_of, why_not
from jaxlik.fitting.solve import Solution


def gather(solution: Solution, function: Callable[[Maxima], np.ndarray], *shape: int, work: float = 0) -> np.ndarray:
    """(m, *shape): a function of the ranked maxima. It is NaN for other members, and where a result is shorter.

    Members come a few at a time, if the result or the `work` for each takes many numbers.
    """
    numbers = float(np.prod(shape, dtype=float))
    require_memory(16 * len(solution) * numbers, "This result")
    result = np.full((len(solution), *shape), np.nan)
    if result.size == 0:
        return result
    with solution.batch.backend.computing():
        for maxima in solution.on_host():
            if maxima.is_ranked.any():
                ranked = maxima if maxima.is_ranked.all() else maxima.take(np.flatnonzero(maxima.is_ranked))
                for _, piece in ranked.pieces(max(numbers, work)):
                    values = function(piece)
                    values = values[(slice(None), *map(slice, shape))]  # the rest is padding
                    where: Any = piece.index, *map(slice, values.shape[1:])
                    result[where] = values
    return result


def fetched(solution: Solution, function: Callable[[Maxima], Any], *, needs_n: bool = False) -> np.ndarray:
    """(m, P): a function of `robust`, computed where the rows are. It is NaN for members that are not ranked."""
    result = np.full(solution.outcome.beta.shape, np.nan, order="F")
    blas: Any = one_blas_thread if result.shape[1] < 200 else nullcontext()
    with solution.batch.backend.computing(), blas:
        for maxima in solution.all_maxima() if result.size and solution.outcome.is_ranked.any() else ():
            count, most = len(maxima.index), max(solution.batch.backend.chunk_elements // robust.work(maxima), 1)
            for index in np.array_split(np.arange(count), -(-count // most)):
                result[as_run(maxima.index[index])] = maxima.fetch(function, index, needs_n=needs_n)
    return result


def in_sample_criterion(solution: Solution, regressors: Regressors | None = None) -> np.ndarray:
    """(m,): −2 loglik + 2 tr(J⁻¹K_c). To compare candidates, give them all `regressors_of(*their bindings)`."""
    if why_not(solution.batch, "conditional"):
        return np.full(len(solution), np.nan)
    meat = Conditional(regressors_of(solution.batch.layout.binding) if regressors is None else regressors)
    trace = gather(solution, lambda one: linalg.diagonal(meat(one)).sum(axis=1) + one.edges)
    return 2 * (trace - solution.outcome.loglik)


def criterion(solution: Solution, name: str) -> np.ndarray:
    """(m,): "tic", "loo", "aic" or "bic". It is NaN for a member without a verified maximum."""
    outcome, batch = solution.outcome, solution.batch
    if name in ("tic", "loo"):
        return -2 * outcome.loglik + (2 * outcome.trace if name == "tic" else outcome.loo_charge)
    is_valid = outcome.is_ranked & (batch.dataset.weights is None and batch.penalty is None)
    cost = 2.0 if name == "aic" else np.log(np.maximum(outcome.n, 1))
    return np.where(is_valid, -2 * outcome.loglik + cost * outcome.is_active.sum(axis=1), np.nan)
