"""The losses of many fixed densities, as one batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlik.engine.runtime.memory import require_memory
from jaxlik.errors import InputError, check_choice, did_you_mean
from jaxlik.fitting.api import Options
from jaxlik.fitting.layout import Layout
from jaxlik.fitting.results.fits import Results
from jaxlik.selection.batches import CandidateBatch
from jaxlik.selection.losses import losses_of
from jaxlik.selection.problem import SelectionProblem


def losses(densities: Any, data: Any, params: Mapping[str, Any] | None = None, **options: Any) -> np.ndarray:
    """(M, n): −log q(row) for M densities, plain or conditional, on the complete rows of `data`.

    Args:
        densities: `Fits` to other rows; or a model with `params`; or candidates with nothing left to estimate, such as
            a `grid` of every parameter, in which the last keyword varies fastest.
        params: Each parameter's M values, or one for all, as in `Fit.params`.
        options: `missing` and `device`, as in `fit`.
    """
    for name in options:
        check_choice("option", name, ("missing", "device"))
    if isinstance(densities, Results):
        found = -np.atleast_2d(densities.logpdf(data))
        return found[:, ~np.isnan(found).all(axis=0)]
    plans, parts = SelectionProblem.of(densities, data, Options.of(options)).plans, []
    if any(plan.search for plan in plans) or (params is not None and (len(plans) > 1 or plans[0].axes)):
        raise InputError("params gives the values of one model, and a search has no fixed densities.")
    for plan in plans:
        batch = CandidateBatch.crossing(plan.name, plan.base, plan.axes).batch
        beta = _beta(batch.layout, params or {})
        index = np.arange(max(len(batch), len(beta)))
        require_memory(16.0 * len(index) * batch.lengths[0], "A loss for every density and row")
        parts.append(np.empty((len(index), batch.lengths[0])))
        for some, block in losses_of(batch.take(index % len(batch)), beta[index % len(beta)]):
            parts[-1][some] = block.values
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _beta(layout: Layout, params: Mapping[str, Any]) -> np.ndarray:
    """(M or 1, P)"""
    parameters, parts = layout.model.parameters, [np.zeros((1, 0))]
    for name in params.keys() - parameters.keys():
        raise InputError(f"params names {name!r}, which is not a parameter. {did_you_mean(name, parameters)}")
    for name, parameter in parameters.items():
        if name not in params:
            raise InputError(f"A fixed density needs a value for {name}. Give it in params=, jl.fixed or jl.grid.")
        if parameter.formula is None:
            parts.append(parameter.to_free(params[name], name).reshape(-1, parameter.size))
            continue
        values, shape = np.asarray(params[name], float), (*parameter.shape, layout.widths[name])
        if values.shape[-len(shape) :] != shape or not np.isfinite(values).all():
            raise InputError(f"{name} needs finite coefficients of shape (M, {str(shape)[1:-1].rstrip(',')}).")
        parts.append(values.reshape(-1, int(np.prod(shape))))
    if len(counts := {len(one) for one in parts} - {1}) > 1:
        raise InputError(f"The values in params differ in number: {sorted(counts)}.")
    count = max(counts, default=1)
    return np.hstack([np.broadcast_to(one, (count, one.shape[1])) for one in parts])
