"""From a wrapper's methods, which take a dict of values, to a `Density`, whose functions have named arguments."""

import inspect
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxlik.errors import InputError
from jaxlik.model.density import Function, Support
from jaxlik.model.links import Array
from jaxlik.model.model import Model
from jaxlik.model.wrappers import numeric
from jaxlik.model.wrappers.part import REQUIRED, Arguments, Part, Values


def fresh(name: str, taken: Collection[str]) -> str:
    """`name`, with as many trailing underscores as it needs to be new."""
    return fresh(name + "_", taken) if name in taken else name


def need_model(model: Any, wrapper: str) -> None:
    if not isinstance(model, Model):
        raise InputError(f"{wrapper} takes a model, such as jl.families.normal('y') or a jl.Model, not {model!r}.")


class Named:
    """`body(first, values)`, or `body(values)` if `first` is None, as a function of named arguments."""

    def __init__(
        self,
        body: Function,
        first: str | None,
        arguments: Arguments,
        name: str,
        made_of: Iterable[Function],
        wrapper: Any = None,
    ) -> None:
        self.made_of = tuple(made_of)  # every density's function that the body may call
        self.wrapper = wrapper  # whose method it is
        self.body, self.first, self.__name__ = body, first and fresh(first, arguments), name
        kind: Any = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(self.first, kind)] if self.first else []
        for argument, default in arguments.items():
            if default is REQUIRED and parameters and parameters[-1].default is not REQUIRED:
                kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(argument, kind, default=default))
        self.__signature__ = inspect.Signature(parameters)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        values = dict(self.__signature__.bind(*positional, **named).arguments)
        return self.body(values.pop(self.first), values) if self.first else self.body(values)


@dataclass(frozen=True)
class Wrapper:
    """A distribution built from `parts`. A subclass gives `logpdf` and `log_tail`; the rest follow numerically."""

    name: str
    parts: tuple[Part, ...]
    added: tuple[str, ...]  # the wrapper's own arguments, which come last
    domain: Support
    reads_tails = False  # whether its log-density does

    @property
    def part(self) -> Part:
        return self.parts[0]

    def arguments_of(self, function: str) -> Arguments:
        """What that function of any part takes."""
        found: Arguments = {}
        for part in self.parts:
            for name, default in part.arguments(getattr(part.density, function)).items():
                found[name] = REQUIRED if found.get(name) is REQUIRED else default
        return found

    def all_have(self, function: str) -> bool:
        return all(getattr(part.density, function) is not None for part in self.parts)

    def logpdf(self, y: Array, values: Values) -> Array:
        raise NotImplementedError

    def log_tail(self, x: Array, values: Values, *, is_upper: bool) -> Array:
        raise NotImplementedError

    def start(self, y: Array, values: Values) -> dict[str, Array]:
        raise NotImplementedError

    def logcdf(self, x: Array, values: Values) -> Array:
        return _at_most_zero(self.log_tail(x, values, is_upper=False))

    def logsf(self, x: Array, values: Values) -> Array:
        return _at_most_zero(self.log_tail(x, values, is_upper=True))

    def bound_to(self, values: Values) -> numeric.Distribution:
        return numeric.Distribution(self.domain, self.logpdf, self.logcdf, self.logsf, values)

    def quantile(self, p: Array, values: Values) -> Array:
        return numeric.quantile(self.bound_to(values), p)

    def mean(self, values: Values) -> Array:
        return numeric.mean(self.bound_to(values))

    def sample(self, key: Array, values: Values) -> Array:
        return self.quantile(jax.random.uniform(key, minval=jnp.finfo(jnp.result_type(float)).tiny), values)

    def function(self, method: str) -> Function:
        """That method with named arguments. Equal wrappers give the identical function."""
        return _function(self, method, tuple(one for part in self.parts for one in part.density.functions))

    def functions(self, *, has_mean: bool = False, has_sample: bool = False) -> dict[str, Any]:
        """The keywords of `Density`, apart from `start`, that the parts make possible. Tails give all of them."""
        has_tails = all(part.has_tails for part in self.parts)
        possible = dict.fromkeys(("logcdf", "logsf", "quantile"), has_tails)
        possible |= {"logpdf": True, "mean": has_mean, "sample": has_sample or has_tails}
        return {method: self.function(method) for method, is_possible in possible.items() if is_possible}

    def inherited(self, **changes: Any) -> dict[str, Any]:
        """The keywords of `Density` that follow from the parts' own, with `changes`."""
        densities = [part.density for part in self.parts]
        censoring = dict.fromkeys(dict(part.names)[name] for part in self.parts for name in part.density.censoring)
        return {
            "starts": densities[0].starts,
            "censoring": tuple(censoring),
            "normalised": all(one.normalised for one in densities),
            "portable": all(one.portable or (one.start is None and not one.requires) for one in densities),
        } | changes

    def start_function(self, *columns: str) -> Function:
        arguments = self.arguments_of("start") | dict.fromkeys(columns, REQUIRED) | {"regress": None}
        return Rule(self, "start", arguments)


class Rule(Named):
    """A wrapper's `method(*bound, y, values)` as a start or a test. Equal rules share compiled code."""

    def __init__(self, wrapper: Wrapper, method: str, arguments: Arguments, *bound: Any) -> None:
        super().__init__(partial(getattr(wrapper, method), *bound), wrapper.part.response, arguments, method, ())
        # Wrappers are equal if their likelihoods are, whatever their parts' starts and tests.
        inner = tuple((part.trend, part.density.start, *part.density.requires.values()) for part in wrapper.parts)
        self.key = wrapper, method, bound, inner

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


@lru_cache(maxsize=1024)
def _function(wrapper: Wrapper, method: str, inner: tuple[Function, ...]) -> Function:
    first = {"mean": None, "quantile": "p", "sample": "key"}.get(method, wrapper.part.response)
    arguments = wrapper.arguments_of("logpdf") | dict.fromkeys(wrapper.added, REQUIRED)
    name = wrapper.name if method == "logpdf" else method
    return Named(getattr(wrapper, method), first, arguments, name, inner, wrapper)


def _at_most_zero(log_probability: Array) -> Array:
    return jnp.where(log_probability > 0, 0.0, log_probability)
