"""Members whose likelihood levels off in some directions, while the other rows still identify the rest."""

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import put, zeros
from jaxlik.engine.passes.sums import Order
from jaxlik.engine.solve.driver import Maximum, Status
from jaxlik.fitting.maxima import Maxima

_STEPS = 3  # along a tail, each Newton step leaves 1 / e of the curvature
_FADED = 0.7


def with_limits(maxima: Maxima, index: np.ndarray, order: Order) -> Maximum | None:
    """The maxima, with any of these diverged members marked as limits; or None if none is one."""
    some = maxima.on_host(index)
    problem, is_free = some.problem, np.broadcast_to(some.coordinates.is_free, some.phi.shape)
    here = problem.sums(some.phi, order)
    root = linalg.inverse_root(here.information)
    slope = np.nan_to_num(linalg.apply(linalg.transpose(root), here.gradient))
    ahead = problem.sums(some.phi + _STEPS * np.nan_to_num(linalg.apply(root, slope)), order)
    kept, axes = linalg.eigh(linalg.congruence(linalg.transpose(root), ahead.information))
    has_faded = kept < _FADED
    count, loadings = has_faded.sum(axis=1), linalg.apply(linalg.transpose(axes), slope)
    is_limit = (count > 0) & (count < is_free.sum(axis=1)) & np.isfinite(root).all(axis=(1, 2))
    is_limit &= ((loadings**2 * ~has_faded).sum(axis=1) < 1e-6) & (np.abs(ahead.value - here.value) < 1e-2)
    spread = linalg.product(some.coordinates.forward, root) @ axes
    is_lost = (spread**2 * has_faded[:, None]).sum(axis=2) > 0.5 * (spread**2).sum(axis=2)
    if not (is_limit := is_limit & (is_free & ~is_lost).any(axis=1)).any():
        return None
    # Where the first parameter, the response's level, stays finite, the limit is a proper model of those rows.
    is_proper = ~is_lost[:, problem.likelihood.slices[0]].any(axis=1)
    status = np.where(is_proper, Status.BOUNDARY, Status.DIVERGED)
    maximum, where = maxima.maximum, index[is_limit]
    blank = maximum.status, zeros(maximum.status, maxima.size, dtype=bool), zeros(maximum.status, dtype=np.int32)
    found = put(blank, where, (status[is_limit], is_lost[is_limit], count[is_limit]))
    return maximum._replace(**dict(zip(("status", "is_lost", "limits"), found)))
