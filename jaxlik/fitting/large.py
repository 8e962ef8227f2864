"""Models with thousands of parameters: L-BFGS, then a verdict, the trace and chosen errors without any matrix."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlik.engine.passes.problem import Members, Problem
from jaxlik.engine.passes.rows import Rows, Tiling
from jaxlik.engine.solve import matrix_free
from jaxlik.engine.solve.descent import Descent, Loss, Whole, descend, value_and_gradient
from jaxlik.engine.solve.driver import Status
from jaxlik.engine.solve.matrix_free import Curvature
from jaxlik.errors import InputError
from jaxlik.fitting.batch import Batch
from jaxlik.inference import meat

_PROBES = 32


def _posed(batch: Batch) -> tuple[Loss, Whole, dict[int, str]]:
    """A batch of one member. φ is β itself."""
    if batch.keep is not None or batch.redraw is not None:
        raise batch.no_matrices()
    layout, penalty = batch.layout, batch.penalty
    inputs = layout.binding.inputs(batch.source, False, layout.traced.products.values(), layout.traced.ranges)
    rows = Rows.of(layout.sample(inputs), Tiling(1, int(batch.lengths[0])))
    arguments = () if penalty is None else penalty.arguments
    members = Members(np.ones((1, layout.size), bool), layout.constants(batch.constants), penalty=arguments)
    problem = Problem(layout.likelihood, rows, np.zeros(1, int), members, batch.backend)
    return Loss(layout.likelihood, None if penalty is None else penalty.function), Whole.of(problem, 0), inputs.faults


def _start(batch: Batch) -> np.ndarray:
    """The user's start. Arrays of reals without one get small random values, since zeros are often a saddle."""
    layout, generator = batch.layout, np.random.default_rng(batch.seed)
    beta = np.zeros(layout.size)
    for name, where in layout.slices.items():
        parameter, (level, coordinates) = layout.model.parameters[name], batch.init.get(name, (None, None))
        if parameter.formula is None and parameter.shape:
            beta[where] = 0.1 * generator.normal(size=parameter.size)
        if level is not None:
            beta[where][:: layout.widths[name]] = level[0]
        if coordinates is not None:
            beta[where] = np.where(np.isnan(coordinates[0]), beta[where], coordinates[0])
    return beta


def _factors(at: Curvature, batch: Batch) -> np.ndarray:
    """(probes, n): random factors of the rows' scores, whose sum then has the default meat as its covariance."""
    signs = lambda count: np.random.default_rng(batch.seed).choice([-1.0, 1.0], (_PROBES, count))
    lags, cluster = batch.dataset.lags, at.whole.tile.cluster
    if cluster is not None:
        groups = _groups(at)
        return signs(int(cluster.max()) + 1)[:, np.asarray(cluster[0])] * at.count * np.sqrt(groups / (groups - 1))
    if lags is None:
        return signs(len(at.count)) * np.sqrt(at.count)
    running = np.cumsum(signs(len(at.count) + lags + 2), axis=1)
    time = np.cumsum(at.count > 0)
    return (running[:, time + lags + 1] - running[:, time]) / np.sqrt(lags + 1)


def _groups(at: Curvature) -> int:
    return len(np.unique(np.asarray(at.whole.tile.cluster)[0, at.count > 0]))


def solve_member(batch: Batch, tick: Callable[[], None]) -> dict[str, Any] | str:
    """One member's fields of `Outcome`, or why its data cannot be used."""
    if not batch.lengths[0]:
        return "It has no complete rows."
    batch = replace(batch, layout=replace(batch.layout, is_fast=False))
    loss, whole, faults = _posed(batch)
    if faults:
        return faults[0]
    beta = descend(loss, whole, _start(batch), batch.descent or Descent(), batch.seed, tick)
    at, status = matrix_free.polish(Curvature(loss, whole, beta, tick))
    value, gradient = value_and_gradient(loss, at.phi, whole)
    slope = np.nan_to_num(-np.asarray(gradient) / np.sqrt(at.scale))
    fields = {"beta": at.phi, "n": at.count.sum(), "is_active": True}
    fields["loglik"] = np.nan if status == Status.INVALID else float(loss.penalty_at(at.phi, whole) - value)
    fields["blame"] = np.sign(slope) * (np.abs(slope) > np.abs(slope).max() / 2) * (status == Status.STALLED)
    if status == Status.CONVERGED:
        fields["trace"], fields["trace_error"] = matrix_free.trace(at, _factors(at, batch))
        fields["clusters"] = np.nan if whole.tile.cluster is None else _groups(at)
        status = status if np.isfinite(fields["trace"]) else Status.SINGULAR
    return fields | {"status": status, "maxima": status == Status.CONVERGED}


def chosen_variances(batch: Batch, beta: np.ndarray, positions: Sequence[int], kind: str) -> np.ndarray:
    """One member's variances of some reported coordinates, each from one linear solve."""
    if kind not in ("model", "sandwich", "cluster", "hac"):
        raise InputError(f"The {kind!r} covariance needs matrices, which a model of this size does not have.")
    at = Curvature(*_posed(replace(batch, layout=replace(batch.layout, is_fast=False)))[:2], beta)
    slopes = batch.layout.gradients_of_reported(beta, positions)
    solution, is_solved = at.solve(slopes, 1e-7)
    effects = at.scores_times(solution)
    if kind == "model":
        variances = (slopes * solution).sum(axis=1)
    elif kind == "sandwich":
        variances = effects**2 @ at.count
    elif kind == "hac":
        variances = meat.newey_west(effects[:, at.count > 0, None], batch.dataset.lags or 0)[:, 0, 0]
    else:
        sums = np.array([np.bincount(np.asarray(at.whole.tile.cluster)[0], one * at.count) for one in effects])
        variances = meat.clustered(sums[:, :, None], np.array([_groups(at)]))[:, 0, 0]
    return np.where(is_solved, variances, np.nan)
