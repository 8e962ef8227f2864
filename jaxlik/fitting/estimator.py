"""A fit as a pure JAX function of its arrays, row weights and hyperparameters."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.data.binding import Inputs, prepare
from jaxlik.engine.arrays import Array
from jaxlik.engine.passes.derivatives import Terms
from jaxlik.engine.passes.likelihood import Tile
from jaxlik.engine.passes.problem import Members, Problem
from jaxlik.engine.passes.rows import Rows
from jaxlik.engine.passes.tiling import Tiling
from jaxlik.engine.solve.driver import Status
from jaxlik.engine.solve.implicit import maximiser, moving_root
from jaxlik.errors import InputError, did_you_mean
from jaxlik.fitting.api import Options
from jaxlik.fitting.audit import Altered, audit, flags
from jaxlik.fitting.batch import Penalty
from jaxlik.fitting.objective import TiledData
from jaxlik.fitting.penalties import penalty_value
from jaxlik.fitting.results.messages import STATUS_NAMES
from jaxlik.fitting.search import Search, find
from jaxlik.model.density import arguments_of
from jaxlik.model.links import Elementwise
from jaxlik.model.model import Model

Arrays = Mapping[str, Array] | None


class Estimate(NamedTuple):
    """JAX arrays, with the meanings of `Fit`'s attributes. `status` is a position in `Estimator.statuses`."""

    estimate: Array
    loglik: Array
    J: Array
    K: Array
    tic: Array
    status: Array


class _Data(NamedTuple):
    arrays: dict[str, Array]
    weights: Array
    hyper: dict[str, Array]


def estimator(
    model: Model, data: Any, *, penalty: Callable[..., Any] | None = None, init: Mapping[str, Any] | None = None
) -> "Estimator":
    """The fit of `model` as a function that composes with `jax.jit`, `vmap`, `grad` and `jacfwd`.

    `data` fixes the coding of formulas, the start, and the default arrays. `penalty(params, ...)` also receives the
    hyperparameters that it names.
    """
    _require_float64()
    return Estimator(model, data, penalty, init)


def _require_float64() -> None:
    if not jax.enable_x64.value:
        raise InputError(
            "jl.estimator runs inside your own JAX transformations, so it needs float64 switched on: call "
            "jax.config.update('jax_enable_x64', True) first."
        )


class Estimator:
    """Call it with any of `arrays`, `weights` and `hyper`. The rest keep the values that it was made with.

    arrays:  replaces entries of `self.arrays`: the model's columns, and each column of each design.
    weights: (n,) sampling weights.
    hyper:   values of the model's `fixed` floats, and of the penalty's further arguments.
    """

    statuses = tuple(STATUS_NAMES.tolist())

    def __init__(self, model: Model, data: Any, penalty: Callable[..., Any] | None, init: Any) -> None:
        options = Options(init=init, missing="raise")
        (model,), dataset = prepare([model], data, options.sampling(), backend := options.backend.from_host)
        batch = replace(options.batch(model, dataset), backend=backend)
        layout = self._layout = batch.layout
        if not layout.size:
            raise InputError(f"{model!r} has no free parameters.")
        self._penalty, self._rows = penalty, dataset.length
        self.names = list(layout.names)
        with batch.backend.computing():
            # The data's own R conditions the problem. Another data set may identify what this one does not.
            source = np.zeros(1, int)
            tiled = TiledData.of(replace(batch, penalty=Penalty(lambda beta: 0.0)))
            search = Search.of(tiled, batch, source)[0]
            maximum = find(tiled, batch, source)[2].maximum if penalty is None and batch.effort.starts > 1 else None
            start = search.start() if maximum is None or maximum.status[0] else maximum.position
            try:
                audit(batch, search.problem, start, np.zeros(1, np.int8))
            except Altered:
                self._layout = replace(layout, is_edited=False)
        triangles, upper = tiled.whitening
        self._backend, self._backward = backend, np.eye(layout.size) if upper is None else upper[0]
        self._forward, self._inverses = np.linalg.inv(self._backward), [np.linalg.inv(one[0]) for one in triangles]
        self.arrays, self._reads = self._named_arrays(tiled.inputs)
        self._solve = maximiser(self._objective, self._problem, start, search.is_whole)
        self._run = jax.jit(self._estimate)

    def _named_arrays(self, inputs: Inputs) -> tuple[dict[str, np.ndarray], dict[str, tuple[str, ...]]]:
        """Each array by the text that makes it, and the columns that it is made from."""
        binding, found = self._layout.binding, {}
        for name, one in binding.columns.items():
            found[one.text] = inputs.columns[name][0], one.variables
        for name, one in binding.offsets.items():
            found[f"offset{one.text}"] = inputs.offsets[name][0], one.variables
        for design, columns in zip(binding.distinct_designs, inputs.designs):
            for term in design.terms:
                reads = design.variables_of(term)
                found |= {design.names[j]: (columns[j][0], reads) for j in term.columns}
        return {name: np.array(x) for name, (x, _) in found.items()}, {name: x for name, (_, x) in found.items()}

    def _data(self, arrays: Arrays, weights: Array | None, hyper: Arrays) -> _Data:
        _require_float64()
        arrays, hyper = dict(arrays or {}), dict(hyper or {})
        for name, values in arrays.items():
            if stale := [x for x, reads in self._reads.items() if name in reads and x not in arrays]:
                raise InputError(f"The model also reads {name!r} through {stale[0]!r}. Give that array too.")
            if name not in self.arrays:
                raise InputError(f"The estimator has no array {name!r}. {did_you_mean(name, self.arrays)}")
            arrays[name] = _shaped(values, self.arrays[name].shape, repr(name))
        wanted = {} if self._penalty is None else dict(list(arguments_of(self._penalty).items())[1:])
        known = [*self._layout.traced.constants, *wanted]
        for name in hyper.keys() - set(known):
            raise InputError(
                f"{name!r} is neither a fixed float nor an argument of the penalty. {did_you_mean(name, known)}"
            )
        for name, one in wanted.items():
            if name not in hyper and one.default is one.empty:
                raise InputError(f"The penalty needs hyper={{{name!r}: ...}}.")
        weights = jnp.ones(self._rows) if weights is None else _shaped(weights, (self._rows,), "weights").astype(float)
        weights = jnp.where(weights >= 0, weights, np.nan) * ((weights > 0).sum() / weights.sum())
        return _Data(self.arrays | arrays, weights, {name: jnp.asarray(one, float) for name, one in hyper.items()})

    def _terms(self, phi: Array, data: _Data) -> Terms:
        layout, arrays = self._layout, data.arrays
        binding, traced = layout.binding, layout.traced
        columns = [arrays[binding.columns[name].text] for name in traced.columns]
        columns += [arrays[f"offset{one.text}"] for one in binding.offsets.values()]
        types = layout.likelihood.program.input_types[len(layout.blocks) + len(traced.constants) + traced.arrays :]
        designs = [
            arrays[binding.columns[one].text].T if isinstance(one, str) else jnp.stack([arrays[x] for x in one.names])
            for one in layout.designs
        ]
        changes = {
            name: self._constant(name, data.hyper[name])[None] for name in traced.constants if name in data.hyper
        }
        tile = Tile(
            tuple(_typed(column, kind.dtype)[None] for column, kind in zip(columns, types, strict=True)),
            tuple((inverse.T @ design)[None] for inverse, design in zip(self._inverses, designs)),
            jnp.ones((1, self._rows)),
            data.weights[None],
        )
        return Terms(layout.likelihood, phi[None], tuple(map(jnp.asarray, layout.constants(changes))), tile)

    def _constant(self, name: str, natural: Array) -> Array:
        declared = self._layout.model.fixed[name].declared
        if declared is None:
            return natural
        natural = jnp.broadcast_to(natural, declared.shape)
        entries = jnp.stack([natural[entry] for entry in declared.link.entries(declared.shape)])
        return declared.argument(declared.link.from_reported(entries, declared.shape), jnp)

    def _penalty_at(self, phi: Array, hyper: Mapping[str, Array]) -> Array:
        if self._penalty is None:
            return jnp.zeros(())
        return penalty_value(self._layout, self._penalty, self._forward @ phi, hyper)

    def _values(self, phi: Array, data: _Data) -> Array:
        return self._terms(phi, data).value()[0]

    def _objective(self, phi: Array, data: _Data) -> Array:
        return self._values(phi, data) @ data.weights - self._penalty_at(phi, data.hyper)

    def _problem(self, data: _Data) -> Problem:
        terms, lead = self._terms(jnp.zeros(0), data), lambda tree: jax.tree.map(lambda one: one[None], tree)
        rows = Rows(lead(terms.tile), Tiling(1, self._rows), False, self._rows, 1)
        members = Members(np.ones((1, self._layout.size), bool), terms.constants, penalty=(lead(data.hyper),))
        penalty = None if self._penalty is None else self._penalty_at
        has_kinks = self._layout.traced.has_kinks or penalty is not None
        return Problem(terms.likelihood, rows, jnp.zeros(1, int), members, self._backend, penalty, has_kinks=has_kinks)

    def _convert(self, vector: Array, *, to_reported: bool) -> Array:
        """Between β and the reported coordinates."""
        parts = []
        for name, one in self._layout.model.parameters.items():
            part = vector[self._layout.slices[name]]
            if one.formula is None and one.link != Elementwise("identity"):
                part = (
                    one.link.reported(part, one.shape, jnp) if to_reported else one.link.from_reported(part, one.shape)
                )
            parts.append(part)
        return jnp.concatenate(parts)

    def _phi(self, estimate: Array) -> Array:
        return self._backward @ self._convert(estimate, to_reported=False)

    def _estimate(self, data: _Data) -> Estimate:
        phi, status, at_edge, has_value = self._solve(data)
        if (traced := self._layout.traced).indices is not None:
            terms = self._terms(*jax.lax.stop_gradient((phi, data)))
            terms = replace(terms, likelihood=replace(terms.likelihood, program=flags(traced, False)))
            is_sound = terms.value()[0, :, 0] @ (data.weights > 0) == 0
            status, has_value = jnp.where(is_sound, status, int(Status.INVALID)), has_value & is_sound
        n, estimate = (data.weights > 0).sum(), self._convert(self._forward @ phi, to_reported=True)
        scores = jax.jacfwd(self._values)(phi, data) * data.weights[:, None]
        scores = jnp.where(data.weights[:, None] > 0, scores - scores.sum(axis=0) / n, 0.0)
        information = -jax.jacfwd(jax.jacfwd(self._objective))(phi, data)
        trace = ((scores @ moving_root(information, at_edge, status)) ** 2).sum() + at_edge.sum()
        loglik = jnp.where(has_value, self._values(phi, data) @ data.weights, np.nan)
        chain = jax.jacfwd(self._phi)(estimate) * jnp.where(at_edge | (status > Status.BOUNDARY), np.nan, 1.0)
        J, K = (chain.T @ matrix @ chain / n for matrix in (information, scores.T @ scores))
        return Estimate(
            jnp.where(status == Status.INVALID, np.nan, estimate), loglik, J, K, 2 * (trace - loglik), status
        )

    def __call__(self, arrays: Arrays = None, weights: Array | None = None, hyper: Arrays = None) -> Estimate:
        return self._run(self._data(arrays, weights, hyper))

    def logpdf(self, estimate: Array, arrays: Arrays = None, hyper: Arrays = None) -> Array:
        """(n,): each row's log-density at any value of the reported coordinates."""
        return self._values(self._phi(jnp.asarray(estimate, float)), self._data(arrays, None, hyper))

    def scores(self, estimate: Array, arrays: Arrays = None, hyper: Arrays = None) -> Array:
        """(n, k): the gradient of `logpdf`."""
        return jax.jacfwd(self.logpdf)(jnp.asarray(estimate, float), arrays, hyper)

    def information(self, estimate: Array, arrays: Arrays = None, hyper: Arrays = None) -> Array:
        """(n, k, k): minus the Hessian of `logpdf`."""
        return -jax.jacfwd(self.scores)(jnp.asarray(estimate, float), arrays, hyper)


def _shaped(values: Array, shape: tuple[int, ...], label: str) -> Array:
    if np.shape(values) != shape:
        raise InputError(f"{label} must have shape {shape}, not {np.shape(values)}. For many data sets, use jax.vmap.")
    return jnp.asarray(values)


def _typed(column: Array, dtype: np.dtype) -> Array:
    if jnp.issubdtype(column.dtype, jnp.floating) and dtype != np.float64:
        raise InputError("An array that held integers now holds floats. Make the estimator from float data.")
    return jnp.asarray(column, dtype)
