"""A wrapped density, made safe to evaluate at any point and in a branch that is not taken."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxlik.engine.special.elementary import log_subtract
from jaxlik.errors import InputError
from jaxlik.model.density import SUPPORTS, Density, Function, Support, arguments_of, call
from jaxlik.model.links import Array
from jaxlik.model.model import Model

Values = Mapping[str, Any]
Arguments = dict[str, Any]  # name -> default value, or REQUIRED
REQUIRED = inspect.Parameter.empty


@jax.custom_jvp
def _gate(is_open: Array, x: Array) -> Array:
    """`x`, through which derivatives pass only if `is_open`.

    With a gate on each input and a `where` on the output, no NaN can leave a branch, in any mode or order. Unlike a
    `where`, a gate leaves the value independent of the row, so work on a parameter alone is still done once.
    """
    return x


_gate.defjvp(lambda inputs, tangents: (_gate(*inputs), jnp.where(inputs[0], tangents[1], 0.0)))
_traced_gate = jax.jit(_gate)  # traced once, so that equal gates can be merged


def gated(is_open: Array, x: Any) -> Any:
    is_traced_float = isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.floating)
    return _traced_gate(is_open, x) if is_traced_float and is_open is not True else x


def complement(log_probability: Array) -> Array:
    return log_subtract(0.0, log_probability)


def with_ends(log_tail: Array, is_below: Array, is_above: Array, *, is_upper: bool) -> Array:
    """A tail that is exactly empty or whole at a point outside the support."""
    lowest, highest = (0.0, -math.inf) if is_upper else (-math.inf, 0.0)
    return jnp.where(is_below, lowest, jnp.where(is_above, highest, log_tail))


@dataclass(frozen=True)
class Part:
    """Two parts are equal if they give the same likelihood, so that wrappers around them can share compiled code."""

    functions: tuple[Function | None, ...]
    domain: Support
    names: tuple[tuple[str, str], ...]  # each argument after the response: its own name, and its name in the wrapper
    name: str = field(compare=False)
    response: str = field(compare=False)
    density: Density = field(compare=False)
    trend: str | None = field(compare=False)  # the parameter whose formula best describes the response

    @classmethod
    def of(cls, model: Model, wrapper: str, renamed: Mapping[str, str] | None = None) -> "Part":
        density = model.density
        if not density.rowwise:
            raise InputError(f"{wrapper} needs a density of one row at a time, but {model.name} has rowwise=False.")
        names = {name: (renamed or {}).get(name, name) for name in list(model.arguments)[1:]}
        trend = next((names[name] for name, one in model.parameters.items() if one.declared_shape == ()), None)
        functions, domain = (density.logpdf, density.logcdf, density.logsf), density.domain or SUPPORTS["real"]
        return cls(functions, domain, tuple(names.items()), model.name, model.response, density, trend)

    @property
    def has_tails(self) -> bool:
        return self.density.logcdf is not None or self.density.logsf is not None

    def need_tails(self, wrapper: str) -> None:
        if not self.has_tails:
            raise InputError(
                f"{wrapper} needs the distribution function of {self.name}, which has neither logcdf nor logsf. "
                "Build the model on jl.Density(logpdf, logcdf=..., logsf=...)."
            )

    def need_numbers(self, wrapper: str) -> None:
        if self.domain.has_levels:
            raise InputError(f"{wrapper} needs a numerical response, but that of {self.name} is a category.")

    def arguments(self, function: Function | None) -> Arguments:
        """What one of the density's functions takes after its first argument, under the wrapper's names."""
        names = dict(self.names)
        found = [] if function is None else list(arguments_of(function).values())[1:]
        return {names.get(one.name, one.name): one.default for one in found}

    def own(self, values: Values) -> dict[str, Any]:
        """The wrapper's values under the density's names."""
        return {inner: values[outer] for inner, outer in self.names if outer in values}

    def _branch(self, function: Any, y: Array, values: Values, is_used: Array) -> Array:
        return call(function, {name: gated(is_used, one) for name, one in self.own(values).items()}, gated(is_used, y))

    def logpdf(self, y: Array, values: Values, is_used: Array = True) -> Array:
        """The log density, or −inf where it is not used."""
        value = self._branch(self.density.logpdf, y, values, is_used)
        return value if is_used is True else jnp.where(is_used, value, -jnp.inf)

    def log_tail(self, x: Array, values: Values, is_used: Array = True, *, is_upper: bool) -> Array:
        """log P(Y > x) if `is_upper`, else log P(Y ≤ x), for any x. Where it is not used, x counts as −inf."""
        domain, density = self.domain, self.density
        if domain.kind == "discrete":
            x = jnp.floor(x)
        is_below = x <= domain.low if domain.kind == "continuous" else x < domain.low
        if domain.kind == "mixed":
            is_below &= x < 0
        is_below, is_above = is_below | jnp.logical_not(is_used), x >= domain.high
        point, is_inside = jnp.asarray(x).astype(int) if domain.has_levels else x, ~(is_below | is_above)
        wanted, other = (density.logsf, density.logcdf) if is_upper else (density.logcdf, density.logsf)
        value = self._branch(wanted or other, point, values, is_inside)
        return with_ends(value if wanted else complement(value), is_below, is_above, is_upper=is_upper)

    def tails(self, x: Array, values: Values, is_used: Array = True) -> tuple[Array, Array]:
        return self.log_tail(x, values, is_used, is_upper=False), self.log_tail(x, values, is_used, is_upper=True)

    def just_below(self, x: Array) -> Array:
        """The point at which P(Y > ·) is P(Y ≥ x)."""
        if self.domain.kind == "discrete":
            return jnp.ceil(x) - 1
        if self.domain.kind == "mixed":
            return jnp.where(x == 0, -jnp.finfo(jnp.result_type(x, float)).tiny, x)
        return x

    def mean(self, values: Values) -> Array:
        return call(self.density.mean, self.own(values))  # type: ignore[arg-type]

    def sample(self, key: Array, values: Values) -> Array:
        return call(self.density.sample, self.own(values), key)  # type: ignore[arg-type]

    def start(self, y: Array, values: Values) -> dict[str, Array]:
        """The density's own starts, under the wrapper's names."""
        if self.density.start is None:
            return {}
        names, own = dict(self.names), self.own(values)
        if "regress" in values:
            own["regress"] = lambda name, z: values["regress"](names.get(name, name), z)
        if isinstance(values.get("shapes"), Mapping):  # and not a column of that name
            own["shapes"] = self.own(values["shapes"])
        return {names.get(name, name): value for name, value in call(self.density.start, own, y).items()}
