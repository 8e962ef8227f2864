"""What an interval or a test is about: some of the named parameters, or a function of them all."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import padded, size_class
from jaxlik.engine.runtime.compiled import compiled
from jaxlik.engine.trace.program import Array, Program
from jaxlik.errors import InputError, did_you_mean
from jaxlik.fitting import robust
from jaxlik.fitting.layout import Layout
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.penalties import program_of
from jaxlik.fitting.results.covariances import variances
from jaxlik.fitting.results.scales import IDENTITY, LOG, LOGIT, reported_scales, to_scale
from jaxlik.model.links import Elementwise

_LINKS: dict[Elementwise, Callable] = {LOG: jnp.log, LOGIT: jax.scipy.special.logit, IDENTITY: jnp.asarray}


@compiled
def _with_slopes(program: Program, beta: Array, *constants: Array) -> tuple[Array, Array]:
    function = lambda beta: program(beta, *(one[0] for one in constants))[0].ravel()
    return jax.vmap(lambda beta: (function(beta), jax.jacfwd(function)(beta)))(beta)


@compiled
def _values(program: Program, beta: Array, *constants: Array) -> Array:
    return jax.vmap(lambda beta: program(beta, *(one[0] for one in constants))[0].ravel())(beta)


@dataclass(frozen=True, eq=False)
class Quantities:
    """r functions of β, each on a working scale that its entry of `scales` maps to what is reported.

    Without a `program` they are the coordinates of β at `positions`, which a refit can simply hold.
    """

    label: str
    scales: list[Elementwise]
    shape: tuple[int, ...]
    positions: np.ndarray | None = None  # if they are named parameters
    program: Program | None = None
    constants: tuple[np.ndarray, ...] = ()

    def __len__(self) -> int:
        return len(self.scales)

    @classmethod
    def named(cls, layout: Layout, positions: Iterable[int], label: str) -> "Quantities":
        chosen, every = np.fromiter(positions, int), reported_scales(layout)
        scales, parameters = [every[j] for j in chosen], layout.model.parameters
        joint = [name for name, one in parameters.items() if not isinstance(one.link, Elementwise)]
        if not any(layout.slices[name].start <= j < layout.slices[name].stop for name in joint for j in chosen):
            return cls(label, scales, chosen.shape, chosen)

        def working(beta: Array) -> Array:
            values = list(beta)
            for name in joint:
                where = layout.slices[name]
                entries = parameters[name].link.reported(beta[where], parameters[name].shape, jnp)
                values[where] = [_LINKS[scale](entry) for scale, entry in zip(every[where], entries)]
            return jnp.stack([values[j] for j in chosen])

        return cls(label, scales, chosen.shape, chosen, *program_of(working, layout.size, label))

    @classmethod
    def of_function(cls, layout: Layout, function: Callable[[dict], Any]) -> "Quantities":
        if not callable(function):
            raise InputError(
                f"Expected a function of the params dict, such as lambda p: 1 / p['scale'], not {function!r}."
            )

        def value(beta: Array) -> Array:
            params = layout.params(beta, jnp)
            try:
                result = function(params)
            except KeyError as error:
                hint = did_you_mean(error.args[0], params)
                raise InputError(f"The function reads {error}, which is not a key of params. {hint}") from error
            if result is None or isinstance(result, dict | str) or not jnp.asarray(result).size:
                raise InputError(f"The function must return a number or an array, not {type(result).__name__}.")
            return jnp.asarray(result, float)

        program, constants = program_of(value, layout.size, "The function")
        shape, name = program.types[program.outputs[0]].shape, getattr(function, "__name__", "<lambda>")
        label = "the function" if name == "<lambda>" else name
        return cls(label, [IDENTITY] * int(np.prod(shape)), shape, None, program, constants)

    def _run(self, function: Any, beta: np.ndarray) -> Any:
        found = function(self.program, beta[padded(np.arange(len(beta)), size_class(len(beta)))], *self.constants)
        return jax.tree.map(lambda one: np.array(one)[: len(beta)], found)

    def values(self, beta: np.ndarray) -> np.ndarray:
        """(m, r) working values."""
        return beta[:, self.positions] if self.program is None else self._run(_values, beta)

    def at(
        self, maxima: Maxima, beta: np.ndarray | None = None, *, with_lost: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The (m, r) working values at the maximum or at `beta`, and their (m, r, P) derivatives in z.

        A value is NaN if it needs a level that the member lacks. Its derivatives are NaN if it has no standard error,
        unless that is only because it has run off to a limit, and `with_lost`.
        """
        beta, keep = maxima.beta if beta is None else beta, maxima.batch.keep
        is_absent = np.broadcast_to(~maxima.coordinates.is_active & (True if keep is None else keep), beta.shape)
        if self.program is None:
            values, slopes = beta[:, self.positions], maxima.root_beta[:, self.positions]
            is_void = is_absent[:, self.positions]
        else:
            values, in_beta = self._run(_with_slopes, beta)
            is_void = ((in_beta != 0) & is_absent[:, None]).any(axis=2)
            slopes = linalg.product(np.where(maxima.is_moving[:, None], in_beta, 0.0), maxima.root_beta)
        if self.positions is None:
            is_stuck = ~slopes.any(axis=2) & maxima.maximum.at_edge.any(axis=1, keepdims=True)
            if maxima.limits.any() and not with_lost:
                is_unseen = variances(slopes, robust.unseen(maxima)) > (slopes**2).sum(axis=2) / 2
                is_stuck |= is_unseen & (maxima.limits > 0)[:, None]
        else:
            is_stuck = ~(maxima.is_moving if with_lost else maxima.has_error)[:, self.positions]
        return np.where(is_void, np.nan, values), np.where((is_void | is_stuck)[:, :, None], np.nan, slopes)

    def reported(self, working: np.ndarray) -> np.ndarray:
        """(m, r, ...) working values as the user knows them."""
        parts = [np.clip(one.reported(working[:, j], ()), one.low, one.high) for j, one in enumerate(self.scales)]
        return np.stack(parts, axis=1)

    def working(self, reported: np.ndarray, *, with_edges: bool = False) -> np.ndarray:
        """The inverse of `reported`, for values that the user gave. An edge of the domain is infinite."""
        with np.errstate(all="ignore"):
            found = np.stack([to_scale(one, reported[:, j]) for j, one in enumerate(self.scales)], axis=1)
        low, high = np.transpose([(one.low, one.high) for one in self.scales])
        is_edge = ((reported == low) | (reported == high)) & [with_edges and x.name != "identity" for x in self.scales]
        found = np.where(is_edge, np.where(reported == low, -np.inf, np.inf), found)
        if (is_outside := ~np.isfinite(found) & ~is_edge).any():
            raise InputError(f"{reported[is_outside][0]:g} is not inside the domain of {self.label}.")
        return found


def positions_of(layout: Layout, names: str | Iterable[str]) -> list[int]:
    """The coordinates that some names stand for, each once."""
    if not isinstance(names, Iterable) or not (names := [names] if isinstance(names, str) else list(names)):
        raise InputError(f"Expected the name of a parameter or term, or a list of them, not {names!r}.")
    return list(dict.fromkeys(j for name in names for j in _positions(layout, name)))


def _positions(layout: Layout, name: str) -> list[int]:
    """A flat name; a whole parameter, less any intercept; or a term, in one parameter's formula or in all."""
    if name in layout.names:
        return [layout.names.index(name)]
    spelt = lambda text: frozenset(str(text).replace(" ", "").replace("`", "").split(":"))
    is_named, choices = np.zeros(layout.size, bool), list(layout.names)
    for parameter in layout.model.parameters:
        design, flags = layout.binding.designs.get(parameter), np.zeros(layout.widths[parameter], bool)
        flags[:] = name == parameter and design is None
        if design is not None:
            label = str(name).removeprefix(f"{parameter}.")
            flags |= np.array([column == label for column in design.names], bool)
            for term in design.terms:
                is_whole = name == parameter and bool(term.factors)
                flags[list(term.columns)] |= is_whole or spelt(term.label) == spelt(label)
                choices += [term.label] * bool(term.factors)
        is_named |= layout.columns_to_coordinates(parameter, flags)
    if not is_named.any():
        raise InputError(f"There is no parameter or term {name!r}. {did_you_mean(name, choices)}")
    return np.flatnonzero(is_named).tolist()
