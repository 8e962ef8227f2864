"""Models with thousands of parameters: L-BFGS, then a verdict, the trace and chosen errors without any matrix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlik.engine.passes.sums import Order
from jaxlik.engine.passes.tiling import Tiling
from jaxlik.engine.solve import matrix_free
from jaxlik.engine.solve.descent import Descent, Whole, descend
from jaxlik.engine.solve.driver import Status, maximise
from jaxlik.engine.solve.matrix_free import Curvature, MatrixFree
from jaxlik.errors import InputError
from jaxlik.fitting.audit import audit
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.objective import TiledData
from jaxlik.inference import meat

_PROBES = 32
_SADDLES = 4


def _posed(batch: Batch) -> tuple[MatrixFree, dict[int, str]]:
    """A batch of one member. φ is β itself."""
    if batch.keep is not None or batch.redrawn is not None:
        raise batch.no_matrices()
    batch = replace(batch, backend=batch.backend.from_host, pinned=Tiling(1, int(batch.lengths[0])))
    tiled = TiledData.of(batch, whitens=False)
    return MatrixFree(problem := tiled.problem(batch), Whole.of(problem, 0)), tiled.inputs.faults


def _start(batch: Batch) -> np.ndarray:
    """The user's start. Arrays of reals without one get small random values, since zeros are often a saddle."""
    layout, generator = batch.layout, np.random.default_rng(batch.effort.seed)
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
    signs = lambda count: np.random.default_rng(batch.effort.seed).choice([-1.0, 1.0], (_PROBES, count))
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


def solve_member(batch: Batch) -> dict[str, Any] | str:
    """One member's fields of `Outcome`, or why its data cannot be used."""
    if not batch.lengths[0]:
        return "It has no complete rows."
    (objective, faults), layout, (_, seed, descent) = _posed(batch), batch.layout, batch.effort
    if faults:
        return faults[0]
    start = descend(objective.loss, objective.whole, _start(batch), descent or Descent(), seed)
    is_plain = [one.design is None for one in layout.likelihood.locals for _ in range(one.start, one.stop)]
    for _ in range(_SADDLES):
        found = maximise(objective, start[None], layout.likelihood.saturates[None] & is_plain, Order.NEWTON)
        beta, status, at = found.position[0], found.status[0], objective.holding(found.at_edge).at(found.position[0])
        weak = at.weak_direction() if status <= Status.BOUNDARY else None
        if weak is None or not (curvature := at.along(weak)) < -1e-6 * (weak**2 @ at.scale):
            break
        start = beta + weak / np.sqrt(-curvature)  # off a saddle
    if misread := audit(batch, objective.problem, found.position, found.status):
        return misread[0]
    at_edge, direction = found.at_edge[0], np.nan_to_num(found.direction[0])
    fields = {"beta": beta, "n": at.count.sum(), "is_active": True, "at_edge": at_edge}
    fields["estimate"] = layout.links.reported(found.position)[0] * (np.nan if status == Status.INVALID else 1)
    fields["loglik"] = found.value[0] + float(at.loss.penalty_at(beta, objective.whole))
    fields["blame"] = np.sign(direction) * (abs(direction) > abs(direction).max() / 2)
    if status <= Status.BOUNDARY and weak is None:
        trace, fields["trace_error"] = matrix_free.trace(at, _factors(at, batch))
        fields["trace"], fields["clusters"] = (
            trace + at_edge.sum(),
            np.nan if at.whole.tile.cluster is None else _groups(at),
        )
    status = Status.SINGULAR if status <= Status.BOUNDARY and not np.isfinite(fields.get("trace", np.nan)) else status
    return fields | {"status": status, "maxima": status <= Status.BOUNDARY}


def chosen_variances(batch: Batch, beta: np.ndarray, positions: Sequence[int], kind: str) -> np.ndarray:
    """One member's variances of some reported coordinates, each from one linear solve."""
    if kind not in ("model", "sandwich", "cluster", "hac"):
        raise InputError(f"The {kind!r} covariance needs matrices, which a model of this size does not have.")
    at, slopes = _posed(batch)[0].at(beta), batch.layout.links.gradients(beta, positions)
    solution, is_solved, _ = at.solve(slopes, 1e-7)
    variances = (slopes * solution).sum(axis=1)
    if kind != "model":
        cluster, lags = np.asarray(at.whole.tile.cluster) if kind == "cluster" else None, batch.dataset.lags
        parts = meat.independent_parts(
            at.scores_times(solution), at.count[None], cluster, lags if kind == "hac" else None
        )
        variances = (parts**2).sum(axis=1)
    return np.where(is_solved, variances, np.nan)
