"""A separate probability for the response 0."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.special.elementary import log_add, log_between, log_sigmoid
from jaxlik.errors import InputError
from jaxlik.model.density import Density, Function, Support, call
from jaxlik.model.links import Array
from jaxlik.model.model import Argument, Model
from jaxlik.model.parameters import unit
from jaxlik.model.wrappers.censoring import beneath_censoring
from jaxlik.model.wrappers.part import Part, Values, complement
from jaxlik.model.wrappers.starts import start_on, trend
from jaxlik.model.wrappers.wrapper import Rule, Wrapper, fresh, need_model


def zero_inflated(model: Model, zero: Argument | None = None) -> Model:
    """With probability `zero` the response is 0; otherwise it comes from `model`, which may give 0 too.

    `zero` is a formula for the logit of that probability, or `fixed(value)`; by default it is one free number.
    """
    need_model(model, "zero_inflated")
    return beneath_censoring(model, partial(_with_zeros, "zero_inflated", zero))


def hurdle(model: Model, zero: Argument | None = None) -> Model:
    """With probability `zero` the response is 0; otherwise it comes from `model`, given that it is not 0.

    `zero` is as in `zero_inflated`. For a continuous `model` the two are the same.
    """
    need_model(model, "hurdle")
    return beneath_censoring(model, partial(_with_zeros, "hurdle", zero))


def _with_zeros(kind: str, zero: Argument | None, model: Model) -> Model:
    part, inner = Part.of(model, kind), model.density
    if inner.support is None:
        raise InputError(
            f"{kind} needs the support of {model.name}, to tell a probability at 0 from a density. "
            "Build the model on jl.Density(logpdf, support='counts') or support='positive'."
        )
    has_zeros = part.domain.kind != "continuous" and bool(part.domain.contains(np.zeros(())))
    drops_zeros = has_zeros and kind == "hurdle"
    if drops_zeros and part.domain.low < 0:
        raise InputError(f"hurdle needs a response that cannot be negative, which that of {model.name} can.")
    name = fresh("zero", model.arguments)
    domain = part.domain if has_zeros else _with_zero(part.domain)
    wrapper = _Zeros(f"{kind}_{model.name}", (part,), (name,), domain, has_zeros, drops_zeros)
    has_sample = inner.sample is not None and not drops_zeros
    density = Density(
        **wrapper.functions(has_mean=inner.mean is not None, has_sample=has_sample),
        support=inner.support if has_zeros else domain,
        start=wrapper.start_function(),
        requires={sentence: wrapper.allowing_zero(test) for sentence, test in inner.requires.items()},
        **wrapper.inherited(),
    )
    return Model(density, **model.declared | {name: unit(link_scale=True)}).update(**{name: zero})


def _with_zero(domain: Support) -> Support:
    description = domain.description if domain.contains(np.zeros(())) else f"0, or {domain.description}"
    if domain.kind == "discrete":
        return replace(domain, description=description, low=min(domain.low, 0), closed=True)
    return replace(domain, description=description, kind="mixed")


@dataclass(frozen=True)
class _Zeros(Wrapper):
    """A mixture of the point 0 and "the rest": the part, without its own zeros if `drops_zeros`."""

    has_zeros: bool
    drops_zeros: bool

    def _log_weights(self, values: Values) -> tuple[Array, Array]:
        logit = values[self.added[0]]
        return log_sigmoid(logit), log_sigmoid(-logit)

    def _log_own_zero(self, values: Values, like: Array = 0) -> Array:
        return self.part.logpdf(jnp.zeros_like(like), values)

    def logpdf(self, y: Array, values: Values) -> Array:
        log_zero, log_rest = self._log_weights(values)
        if self.has_zeros and not self.drops_zeros:
            # Summed in logs, the slope in logit(zero) keeps its relative accuracy as zero → 0.
            return log_add(jnp.where(y == 0, log_zero, -jnp.inf), log_rest + self.part.logpdf(y, values))
        if self.drops_zeros:
            log_rest -= complement(self._log_own_zero(values, y))
        return jnp.where(y == 0, log_zero, log_rest + self.part.logpdf(y, values, y != 0))

    def log_tail(self, x: Array, values: Values, *, is_upper: bool) -> Array:
        log_zero, log_rest = self._log_weights(values)
        if not self.drops_zeros:
            tail = self.part.log_tail(x, values, is_upper=is_upper)
        else:
            own_zero = self._log_own_zero(values)
            at_zero, is_past = (own_zero, complement(own_zero)), x >= 1 if self.domain.kind == "discrete" else x > 0
            at_x = self.part.tails(x, values, is_past)
            tail = (at_x[1] if is_upper else log_between(at_zero, at_x)) - at_zero[1]
            tail = jnp.where(is_past, tail, 0.0 if is_upper else -jnp.inf)
        return log_add(jnp.where(x < 0 if is_upper else x >= 0, log_zero, -jnp.inf), log_rest + tail)

    def mean(self, values: Values) -> Array:
        log_rest = self._log_weights(values)[1]
        if self.drops_zeros:
            log_rest -= complement(self._log_own_zero(values))
        return jnp.exp(log_rest) * self.part.mean(values)

    def sample(self, key: Array, values: Values) -> Array:
        if self.drops_zeros or not self.all_have("sample"):
            return super().sample(key, values)
        choice, draw = jax.random.split(key)
        is_zero = jax.random.logistic(choice) < values[self.added[0]]
        return jnp.where(is_zero, 0, self.part.sample(draw, values))

    def start(self, y: Array, values: Values) -> dict[str, Array]:
        share = ((y == 0).sum(axis=1) + 0.5) / (y.shape[1] + 1)
        if not self.has_zeros:
            return start_on(self.part, y != 0, trend(self.part, y, values), y, values) | {self.added[0]: share}
        return self.part.start(y, values) | {self.added[0]: share if self.drops_zeros else share / 2}

    def allowing_zero(self, test: Function) -> Function:
        # A count density is still evaluated at 0, so its own tests apply there. Those of a wrapper are bounds.
        if self.has_zeros and not isinstance(test, Rule):
            return test
        return Rule(self, "_is_zero_or", self.part.arguments(test), test)

    def _is_zero_or(self, test: Function, y: Array, values: Values) -> Array:
        return (y == 0) | call(test, values, y)
